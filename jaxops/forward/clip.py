"""The kernel that clips a whole tree of arrays by one norm.

What it does to each leaf is written in `lax`, which traces faster than `jax.numpy`.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._core.convert import Tree
from jaxops._numerics.moments import inverse_root
from jaxops._numerics.scales import fixed_scales, rescaled, square_limits


def widened(tree: Tree) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    dtype = jnp.result_type(jnp.float32, *{x.dtype for x in leaves})
    return [x if x.dtype == dtype else x.astype(dtype) for x in leaves]


def _sum_of_squares(x: Array) -> Array:
    return lax.reduce_sum(lax.square(x), range(x.ndim))


@jax.jit
def _scaled_squares(x: Array, scales: Sequence[Array]) -> list[Array]:
    """Leaves of one shape share its trace."""
    return [_sum_of_squares(rescaled(x, scale)) for scale in scales]


def _total(terms: Iterable[Array]) -> Array:
    return reduce(lax.add, terms)


def _measured(leaves: list[Array]) -> tuple[Array, Array]:
    """One branch serves all the leaves, however many. Its sums do not wait for the plain one, so a GPU reads once."""
    plain = _total(map(_sum_of_squares, leaves))
    needs = [jnp.isinf(plain), plain < square_limits(plain.dtype)[0]]
    scales = fixed_scales(plain.dtype)

    def careful() -> Array:
        sums = zip(*(_scaled_squares(x, scales) for x in leaves), strict=True)
        return jnp.select(needs, list(map(_total, sums)), plain)

    scale = jnp.select(needs, scales, 1)
    return scale, shortcut(scale == 1, lambda: plain, careful)


def squares(tree: Tree, max_norm: Array) -> tuple[Array, Array]:
    """A power of two, and the sum of squares at that scale."""

    def at_chosen_scale(leaves: list[Array]) -> tuple[Array, Array]:
        scale, _ = _measured(lax.stop_gradient(leaves))
        return scale, _total(_sum_of_squares(rescaled(x, scale)) for x in leaves)

    return with_derivatives_of(at_chosen_scale, _measured)(widened(tree) or [jnp.float32(0)])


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
