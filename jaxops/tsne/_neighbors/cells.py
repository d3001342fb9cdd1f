"""Approximate neighbour search in near-linear time.

The points are sorted into small cells: the leaves of a PCA tree, rounded off by k-means. Each group of consecutive
points votes for the cells near its members, and searches a fixed budget of points from the best of them by one matrix
product. A sample of exact neighbours sets the budget, and then checks the result.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.basics import PRECISE, add_at, ceil_div, iota, map_blocks, run_ids, starts, take_clamped
from jaxops.tsne._neighbors.nearest import DISTANCE_TILE, by_differences, by_products, nearest, smallest

GROUP = 64
_POWER_ITERATIONS = 3
_KMEANS_ITERATIONS = 3
_KMEANS_CELLS = 32
_SAMPLE = 256

_einsum = partial(jnp.einsum, precision=PRECISE)


class Index(NamedTuple):
    """`points` is the data in `order`; cell i has its mean in `centers[i]` and holds `cell_p[i]:cell_p[i + 1]`.

    Padding comes last, and is in no cell.
    """

    order: Array
    points: Array
    centers: Array
    cell_p: Array


def _tree_order(points: Array) -> Array:
    """Halve every node along its principal axis until the leaves hold `GROUP` points. Padding repeats a point."""
    leaves = ceil_div(len(points), GROUP)
    leaf = iota(leaves)

    def split(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        order, low, high = state

        def per_node(sums: Array) -> Array:
            return take_clamped(add_at(leaves, low, sums), low)

        def improve(_: Array, axis: Array) -> Array:
            return per_node(_einsum("lg,lgd->ld", _einsum("lgd,ld->lg", x, unit(axis)), x))

        def unit(axis: Array) -> Array:
            return axis / (jnp.abs(axis).max(1, keepdims=True) + 1e-30)

        x = take_clamped(points, order).reshape(leaves, GROUP, -1)
        x -= (per_node(x.mean(1)) / (high - low)[:, None])[:, None]
        axis = unit(
            lax.fori_loop(
                0, _POWER_ITERATIONS, improve, take_clamped(x[:, 0], low) - take_clamped(x[:, -1], high - 1) / 2
            )
        )
        keys = jnp.repeat(low, GROUP), _einsum("lgd,ld->lg", x, axis).ravel()
        middle = (low + high) // 2
        order = lax.sort((*keys, order), num_keys=2)[2]
        return order, jnp.where(leaf < middle, low, middle), jnp.where(leaf < middle, middle, high)

    state = iota(leaves * GROUP), jnp.zeros_like(leaf), jnp.full_like(leaf, leaves)
    return lax.fori_loop(0, (leaves - 1).bit_length(), split, state)[0]


@jax.jit
def build(points: Array, count: Array) -> Index:
    n, order, tile = len(points), _tree_order(points), DISTANCE_TILE.now()
    x = take_clamped(points, order).reshape(-1, GROUP, points.shape[1])
    leaves, real, means = len(x), (order < count).reshape(x.shape[:2]), x.mean(1)
    rivals = min(_KMEANS_CELLS, leaves)
    nearby = map_blocks(lambda m: smallest(by_products(m, means), rivals)[1], tile // leaves, means)
    nearby = jnp.concatenate([iota(leaves)[:, None], nearby], 1)

    def refine(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def assign(x: Array, mean: Array, nearby: Array) -> Array:
            squared = by_products(x - mean[:, None], take_clamped(state[1], nearby) - mean[:, None])
            # Ties and rounding favour a point's own leaf, or duplicates would all crowd into one cell.
            stays = squared[..., 0] <= squared.min(-1) + 1e-10 * (mean * mean).sum(1, keepdims=True)
            return jnp.take_along_axis(nearby, jnp.where(stays, 0, squared.argmin(-1)), 1)

        cells = jnp.where(real, map_blocks(assign, tile // (GROUP * x.shape[2]), x, means, nearby), leaves)
        counts = add_at(leaves, cells, jnp.ones_like(cells))
        return cells, jnp.where(counts[:, None] > 0, add_at(leaves, cells, x) / counts[:, None], state[1]), counts

    state = jnp.zeros(real.shape, jnp.int32), means, jnp.zeros(leaves, jnp.int32)
    cells, centers, counts = lax.fori_loop(0, _KMEANS_ITERATIONS, refine, state)
    order = lax.sort((cells.ravel(), order), num_keys=1)[1][:n]
    return Index(order, take_clamped(points, order), centers, starts(counts))


def _votes(voters: Array, centers: Array, empty: Array) -> Array:
    """Each voter favours cells steeply by their distance relative to its fifth nearest, so outliers count as much."""
    squared = jnp.where(empty, jnp.inf, jnp.maximum(by_products(voters, centers), 0) + 1e-30)
    fifth = smallest(squared, min(5, len(centers)))[0][:, -1:]
    return jnp.where(empty, -1, (jnp.minimum(fifth / squared, 2) ** 6).sum(0))


def _ranked_cells(index: Index, first: Array, count: int) -> Array:
    """The best `count` cells for the group that begins at row `first`, best first."""
    queries, empty = take_clamped(index.points, first + iota(GROUP)), jnp.diff(index.cell_p) == 0
    cells = iota(len(empty))
    if 2 * count < len(cells):
        own = (index.cell_p[:-1] < first + GROUP) & (index.cell_p[1:] > first) & ~empty
        origin = queries[0]
        scouts = _votes(queries[:: (GROUP - 1) // 3] - origin, index.centers - origin, empty)
        cells = smallest(jnp.where(own, -jnp.inf, -scouts), count)[1]
    votes = _votes(queries - queries[0], take_clamped(index.centers, cells) - queries[0], take_clamped(empty, cells))
    return lax.sort((-votes, cells), num_keys=1)[1][:count]


def search(start: Array, index: Index, *, block: int, budget: int, k: int, manhattan: bool) -> tuple[Array, Array]:
    """The neighbours of a block of the sorted points, as positions among them."""
    count = min(max(3 * budget // GROUP, k + 1), len(index.centers))

    def candidates_of(first: Array) -> Array:
        cells = _ranked_cells(index, first, count)
        begins = take_clamped(index.cell_p, cells)
        offsets = starts(take_clamped(index.cell_p, cells + 1) - begins)
        runs = run_ids(offsets, budget)
        return jnp.where(runs < count, take_clamped(begins - offsets[:-1], runs) + iota(budget), -1)

    rows = (start + iota(block)).reshape(-1, GROUP)
    candidates, queries = jax.vmap(candidates_of)(rows[:, 0]), take_clamped(index.points, rows)
    excluded = (candidates[:, None] == rows[..., None]) | (candidates[:, None] < 0)
    spreads, picked = nearest(queries, take_clamped(index.points, candidates), excluded, k, manhattan, queries[:, :1])
    return spreads.reshape(block, k), jax.vmap(take_clamped)(candidates, picked).reshape(block, k)


class Sample(NamedTuple):
    """Evenly spaced rows, the spreads of their true k-th neighbours, and the budget that finds each true one."""

    rows: Array
    radius: Array
    budgets: Array


@partial(jax.jit, static_argnames=("k", "manhattan"))
def sample(index: Index, *, k: int, manhattan: bool) -> Sample:
    n, count, sizes = len(index.points), index.cell_p[-1], jnp.diff(index.cell_p)
    cell_of = run_ids(index.cell_p, n)

    def reach(row: Array) -> Array:
        cells = _ranked_cells(index, row - row % GROUP, len(sizes))
        return take_clamped(add_at(len(sizes), cells, starts(take_clamped(sizes, cells))[1:]), cell_of)

    def examine(rows: Array) -> tuple[Array, Array]:
        spreads = by_differences(take_clamped(index.points, rows), index.points, manhattan)
        spreads = jnp.where((rows[:, None] == iota(n)) | (iota(n) >= count), jnp.inf, spreads)
        radius = smallest(spreads, k)[0][:, -1]
        # Any point within the radius will do, which matters where there are ties.
        return radius, smallest(jnp.where(spreads <= radius[:, None], jax.vmap(reach)(rows), jnp.inf), k)[0]

    rows = ((iota(_SAMPLE) + 0.5) * (count / _SAMPLE)).astype(jnp.int32)
    return Sample(rows, *map_blocks(examine, max(DISTANCE_TILE.now() // n, 16), rows))


def recall(sample: Sample, found: np.ndarray) -> float:
    """The share of the spreads found for the sampled rows that are as small as the true ones, to rounding."""
    return float((found <= np.asarray(sample.radius)[:, None] * (1 + 1e-5)).mean())
