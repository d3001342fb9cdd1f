"""Experts.

Products in which each row has its own matrix.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.op import op
from jaxops._core.roles import Index, Integer, Values


@op(x=Values(FLOAT), w=Values(FLOAT), group_sizes=Integer())
def grouped_matmul(x: ArrayLike, w: ArrayLike, group_sizes: ArrayLike) -> Array:
    return lax.ragged_dot(x, w, group_sizes)


@op(x=Values(FLOAT), experts=Index(), weights=Values(FLOAT), gate=Values(FLOAT), up=Values(FLOAT), down=Values(FLOAT))
def mixture_of_experts(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: Callable[[Array], Array] = jax.nn.silu,
) -> Array:
    gates, ups = (jnp.einsum("...d,...kdf->...kf", x, w[experts]) for w in (gate, up))
    return jnp.einsum("...k,...kf,...kfd->...d", weights, activation(gates) * ups, down[experts])
