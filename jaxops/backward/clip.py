"""The rule that goes with clipping a tree by one norm."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._numerics.moments import inverse_root
from jaxops.forward.clip import shrinkage, widened


def clip_by_global_norm_bp(
    tree: Tree, max_norm: Array, grad: Tree, *, saved: tuple[Array, Array]
) -> tuple[Tree, Array]:
    """Where the tree is clipped, `grad` loses its part along the tree, and shrinks as the tree did."""
    (scale, total), (of_tree, of_norm), (clipped, first, second) = saved, grad, shrinkage(saved, max_norm)
    over = inverse_root(total)
    units = [x * scale * over for x in widened(tree)]
    grads = jax.tree.leaves(jax.tree.map(lambda _, g: 0 if g is None else g, tree, of_tree))
    along = jnp.where(clipped, sum((g * unit).sum() for g, unit in zip(grads, units, strict=True)), 0)
    gradients = [
        (g - unit * along) * second * first + (0 if of_norm is None else unit * of_norm)
        for g, unit in zip(grads, units, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(tree), gradients), jnp.where(max_norm >= 0, along, jnp.nan)
