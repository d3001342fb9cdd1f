"""Gradient clipping."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Number, Values
from jaxops._core.shapes import Output
from jaxops.backward import clip as backward
from jaxops.forward import clip as forward

_CLIP = Method(
    forward.clip_by_global_norm,
    backward.clip_by_global_norm_bp,
    argnums=(0, 1),
    residuals=forward.squares,
    precision="own",
)


@op(tree=Values(FLOAT, tree=True), max_norm=Number())
def clip_by_global_norm(tree: Any, max_norm: float | Array) -> tuple[Any, Array]:
    """Scale all the arrays of a pytree by one factor, so that their joint Euclidean norm is at most `max_norm`.

    This is gradient clipping (Pascanu et al., 2013) with the values of Optax's `clip_by_global_norm`, even where the
    squares would leave the float range. A NaN in one array spreads to all.

    Args:
        tree: A pytree of float arrays, whose dtypes may differ. A list of plain numbers counts as one array.
        max_norm: A number from 0 to inf. It may be traced, and then has a gradient, and gives NaN if it is negative.

    Returns:
        The clipped tree, with its shapes and dtypes; and its norm before clipping, in float32 or wider.

    Gradient:
        Return the gradient of `tree`, with its structure.

        `grad` is that of the clipped tree, or a pair for both outputs in which None is a zero.

    Kinks:
        A norm of exactly `max_norm` counts as clipped, so the gradient has no part along the tree. At a tree of zeros,
        the norm has gradient 0.

    Examples:
        >>> clip_by_global_norm({"w": [3e20], "b": 4e20}, 10.0)[0]["w"].round(4).tolist()
        [6.0]
        >>> clip_by_global_norm_bp({"w": [0.0, 2.0]}, {"w": [1.0, 1.0]}, 1.0)["w"].tolist()
        [0.5, 0.0]
    """
    norm = Output((), dtype=jnp.result_type(jnp.float32, *jax.tree.leaves(tree)))
    return _CLIP(tree, max_norm, out=(jax.tree.map(Output.like, tree), norm))
