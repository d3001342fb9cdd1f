"""The kernel that clips a whole tree of arrays by one norm.

What it does to each leaf is written in `lax`, which traces faster than `jax.numpy`.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._core.convert import Tree
from jaxops._numerics.moments import inverse_root, square_limits


def widened(tree: Tree) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    dtype = jnp.result_type(jnp.float32, *{x.dtype for x in leaves})
    return [x if x.dtype == dtype else x.astype(dtype) for x in leaves]


def _sum_of_squares(x: Array) -> Array:
    return lax.reduce_sum(lax.square(x), range(x.ndim))


def squares(tree: Tree, max_norm: Array) -> tuple[Array, Array]:
    """A power of two, and the sum of squares at that scale. One branch serves all the leaves, however many."""
    leaves = widened(tree)

    def total(leaves: list[Array]) -> Array:
        return reduce(lax.add, map(_sum_of_squares, leaves)) if leaves else jnp.float32(0)

    plain = total(leaves)
    floor, up = square_limits(plain.dtype)
    scale = lax.stop_gradient(jnp.select([plain < floor, jnp.isinf(plain)], [up, 1 / up], 1).astype(plain.dtype))
    return scale, shortcut(scale == 1, lambda: plain, lambda: total([lax.mul(x, scale) for x in leaves]))


def shrinkage(saved: tuple[Array, Array], max_norm: Array) -> tuple[Array, Array, Array]:
    """Whether the tree is clipped, and two factors that do it. Their product may be out of range."""
    scale, total = saved
    max_norm = jnp.where(max_norm < 0, jnp.nan, max_norm).astype(total.dtype)
    clipped = ~(jnp.sqrt(total) < max_norm * scale)
    factor = jnp.where(clipped, max_norm, 0) * inverse_root(total)
    return clipped, jnp.where(clipped, scale, 1), jnp.where(clipped, factor, 1)


def clip_by_global_norm(tree: Tree, max_norm: Array) -> tuple[tuple[list[Array], Array], tuple[Array, Array]]:
    scale, total = saved = squares(tree, max_norm)
    _, first, second = shrinkage(saved, max_norm)
    return ([lax.mul(lax.mul(x, first), second) for x in widened(tree)], jnp.sqrt(total) * (1 / scale)), saved
