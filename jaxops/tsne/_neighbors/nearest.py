"""The nearest of a list of candidates, for dense points."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import PRECISE, iota, take_clamped
from jaxops.tsne._types import Dense

# Elements in one block of distances.
DISTANCE_TILE = ByBackend(cpu=2**21, accelerator=2**27)
# Distances are first cut down by the minimum of this many, where `top_k` amounts to a full sort.
_TOP_K_GROUP = ByBackend(cpu=1, accelerator=8)
# Dot products err by about 1e-7 of the squared norms. Past this ratio to the k-th spread, they misrank neighbours.
_MAX_NORM_RATIO = 1e4

_take_each = jax.vmap(take_clamped)


def smallest(values: Array, k: int) -> tuple[Array, Array]:
    """The `k` smallest along the last axis, ascending, and their positions."""
    size, group = values.shape[-1], _TOP_K_GROUP.now()
    if group > 1 and size >= 4 * group * k:
        # The k smallest values lie in the k groups with the smallest minima.
        values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -size % group)], constant_values=jnp.inf)
        groups = smallest(values.reshape(*values.shape[:-1], -1, group).min(-1), k)[1]
        positions = (group * groups[..., None] + iota(group)).reshape(*groups.shape[:-1], -1)
        found, among = smallest(jnp.take_along_axis(values, positions, -1, mode="clip"), k)
        return found, jnp.take_along_axis(positions, among, -1, mode="clip")
    # XLA's fast CPU kernel needs rank 2, and the barriers stop later slices from turning it back into a sort. One
    # barrier around both results aborts the compiler inside shard_map.
    negated, positions = map(lax.optimization_barrier, lax.top_k(-values.reshape(-1, size), k))
    return -negated.reshape(*values.shape[:-1], k), positions.reshape(*values.shape[:-1], k)


def spread(difference: Array, manhattan: bool) -> Array:
    return jnp.abs(difference) if manhattan else difference * difference


def by_products(queries: Array, candidates: Array) -> Array:
    """Squared distances (..., q, c) from shapes (..., q, d) and (..., c, d). Accurate only near the origin."""
    products = jnp.einsum("...qd,...cd->...qc", queries, candidates, precision=PRECISE)
    return (queries * queries).sum(-1)[..., None] + (candidates * candidates).sum(-1)[..., None, :] - 2 * products


def by_differences(queries: Array, candidates: Array, manhattan: bool) -> Array:
    """Spreads with no cancellation. A few columns at a time, so that no (q, c, d) array exists."""

    def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        terms = (spread(q[..., None] - c[..., None, :], manhattan) for q, c in zip(*column, strict=True))
        return sum(terms, total), None

    def columns(x: Array) -> Array:
        x = jnp.moveaxis(x, -1, 0)
        return jnp.pad(x, [(0, -len(x) % width)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, width, *x.shape[1:])

    width = min(queries.shape[-1], 10)
    zeros = jnp.zeros((*queries.shape[:-1], candidates.shape[-2]), queries.dtype)
    return lax.scan(add, zeros, (columns(queries), columns(candidates)))[0]


def is_unsure(squared_norm: Dense, farthest: Dense) -> Dense:
    """Whether products may have misranked a query's neighbours, given the spread of the farthest that they picked."""
    return (farthest > 0) & (squared_norm > _MAX_NORM_RATIO * farthest)


def nearest(
    queries: Array, candidates: Array, excluded: Array, k: int, manhattan: bool, origin: Array | None = None
) -> tuple[Array, Array]:
    """The spreads and the positions of each query's `k` nearest candidates, in no certain order.

    Shapes are (groups, q, d), (groups, c, d) and (groups, q, c). Dot products about `origin` pick the neighbours and
    differences measure them. A query too far from `origin` for that is searched again by differences alone.
    """

    def carefully() -> tuple[Array, Array]:
        return smallest(jnp.where(excluded, jnp.inf, by_differences(queries, candidates, manhattan)), k)

    if manhattan:
        return carefully()
    moved = (queries, candidates) if origin is None else (queries - origin, candidates - origin)
    picked = smallest(jnp.where(excluded, jnp.inf, by_products(*moved)), k)[1]
    quick = spread(queries[:, :, None] - _take_each(candidates, picked), False).sum(-1), picked
    unsure = is_unsure((moved[0] ** 2).sum(-1), quick[0].max(-1))[..., None]
    return lax.cond(unsure.any(), lambda: jax.tree.map(partial(jnp.where, unsure), carefully(), quick), lambda: quick)


def among_all(
    start: Array, operands: tuple[Array, Array, Array | None], *, block: int, k: int, manhattan: bool
) -> tuple[Array, Array]:
    """Exact search among the first `count` points, for a block of the queries or else of the points themselves."""
    (points, count, queries), rows = operands, start + iota(block)
    excluded = (rows[:, None] == iota(len(points))) & (queries is None) | (iota(len(points)) >= count)
    found = nearest(
        take_clamped(points if queries is None else queries, rows)[None], points[None], excluded[None], k, manhattan
    )
    return found[0][0], found[1][0]
