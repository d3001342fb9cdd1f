"""Neighbours that need no search: the smallest entries of a distance matrix, or edges that only lack their lengths."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._numerics.basics import iota, map_blocks, take_clamped
from jaxops.tsne._input.distances import narrowed
from jaxops.tsne._input.graph import Graph, padded
from jaxops.tsne._input.space import Space
from jaxops.tsne._neighbors.nearest import DISTANCE_TILE, smallest, spread
from jaxops.tsne._types import Dense, Table, is_sparse


def in_matrix(matrix: Table, k: int, perplexities: tuple[float, ...], *, loops: bool) -> Graph:
    """The `k` smallest in each row of a distance matrix. In a sparse one, only the stored entries are neighbours."""
    if isinstance(matrix, Array):
        spreads, indices = _smallest_in_rows(matrix, k, loops)
        return Graph(narrowed(spreads, perplexities), indices)
    if not is_sparse(matrix):
        return Graph(*_smallest_in_rows(narrowed(matrix, perplexities), k, loops))
    n, entries = matrix.shape[0], matrix.tocoo()
    rows, columns, values = (x[loops | (entries.row != entries.col)] for x in (entries.row, entries.col, entries.data))
    order = np.lexsort((values, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept, width = ranks < k, min(k, ranks.max(initial=0) + 1)
    indices, distances = np.full((n, width), -1, np.int32), np.full((n, width), np.inf)
    indices[rows[kept], ranks[kept]], distances[rows[kept], ranks[kept]] = columns[order[kept]], values[order[kept]]
    return Graph(narrowed(distances, perplexities), indices)


@partial(jax.jit, static_argnums=(1, 2))
def _smallest_in_rows(matrix: Array, k: int, loops: bool) -> tuple[Array, Array]:
    def block(rows: Array) -> tuple[Array, Array]:
        return smallest(
            jnp.where((rows[:, None] == iota(matrix.shape[1])) & (not loops), jnp.inf, take_clamped(matrix, rows)), k
        )

    return map_blocks(block, DISTANCE_TILE.now() // matrix.shape[1], iota(len(matrix)))


def along_edges(points: Dense, indices: Dense, space: Space) -> Graph:
    """The spreads along given edges, differentiable in `points`."""
    return padded(_spreads_along(points, indices, space.metric == "manhattan"), indices, loops=False)


@partial(jax.jit, static_argnums=2)
def _spreads_along(points: Array, indices: Array, manhattan: bool) -> Array:
    # Recomputed in the backward pass, or it would keep an (n, k, columns) array.
    @jax.checkpoint
    def block(own: Array, indices: Array) -> Array:
        # Traced indices cannot be checked, so one that is too large shows as NaN.
        others = points.at[jnp.maximum(indices, 0)].get(mode="fill", fill_value=jnp.nan)
        return spread(own[:, None] - others, manhattan).sum(-1)

    return map_blocks(block, DISTANCE_TILE.now() // (indices.shape[1] * points.shape[1]), points, indices)
