"""Nearest neighbours: searched in a table, or read from distances that the user already has."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import validate
from jaxops._numerics.rows import add_at, iota, map_blocks, take
from jaxops.tsne import _checks as checks
from jaxops.tsne import _search
from jaxops.tsne._search.nearest import DISTANCE_TILE, smallest, spread
from jaxops.tsne._shards import Shards
from jaxops.tsne._space import METRICS, Space


class Neighbors(NamedTuple):
    """A neighbour graph: `indices` and `distances` of shape (n, k).

    In a graph that you pass in, a row's own index, an index of -1 and an infinite distance are ignored.
    """

    indices: Array
    distances: Array


def nearest_neighbors(
    x: Any, k: int, *, metric: str = "euclidean", search: str = "auto", recall: float = 0.995
) -> Neighbors:
    """Find the `k` nearest other rows of each row of `x`, nearest first.

    Args:
        x: An array, a list or a SciPy sparse matrix, of shape (n, columns).
        k: From 1 to n - 1. A row is never its own neighbour, though its duplicates are.
        metric: "euclidean", "cosine", "correlation" or "manhattan". A row of zeros has no cosine distance and a
            constant row no correlation distance; both are refused.
        search: "exact", "approximate", or "auto" for approximate on large tables. Sparse data are searched exactly.
        recall: The share of the true neighbours that an approximate search aims for. It measures itself on a sample,
            and searches wider, up to exactly, as far as the data need.

    Examples:
        >>> indices, distances = nearest_neighbors([[0.0], [1.0], [3.0]], 1)
        >>> indices.tolist(), distances.tolist()
        ([[1], [0], [1]], [[1.0], [1.0], [2.0]])
    """
    op = "nearest_neighbors"
    x, k = checks.table(op, "x", x), checks.count(op, "k", k, 1)
    checks.eager(op, x)
    if k >= x.shape[0]:
        raise ValueError(f"{op}: k must be less than the {x.shape[0]} rows of x, got {k}")
    checks.edge_count(op, x.shape[0], k)
    checks.choice(op, "search", search, _search.METHODS)
    recall = checks.number(op, "recall", recall, within=(0, 1))
    space, points = Space.fit(op, x, checks.choice(op, "metric", metric, METRICS))
    indices, spreads = _in_input_order(_search.search(points, space, k, search, recall, Shards()))
    return Neighbors(indices, space.distances(spreads))


@jax.jit
def _in_input_order(found: _search.Found) -> tuple[Array, Array]:
    n, order = len(found.order), jnp.asarray(found.order)
    rows = add_at(n, order, iota(n))
    spreads, indices = lax.sort((take(found.spreads, rows), take(found.indices, rows)), num_keys=1)
    return take(order, indices), spreads


def is_graph(x: Any) -> bool:
    return isinstance(x, Neighbors) or (isinstance(x, tuple) and len(x) == 2 and getattr(x[0], "ndim", 0) == 2)


def checked_indices(op: str, name: str, indices: Any, n: int | None = None) -> Any:
    """Rows of indices below `n`, which is by default the number of rows."""
    indices = checks.table(op, name, validate.as_indices(op, name, indices), min_rows=2 if n is None else 1)
    n = len(indices) if n is None else n
    checks.edge_count(op, *indices.shape)
    indices = indices.astype(np.int32 if isinstance(indices, Array) else np.int64)
    checks.require(op, name, indices, lambda i: (i >= -1) & (i < n), f"row numbers below {n}, or -1")
    return indices.astype(np.int32)


def _padded(spreads: Any, indices: Any, *, loops: bool) -> tuple[Any, Any]:
    """Mark missing neighbours and, unless `loops` are allowed, each row's own index, by a spread of inf."""
    ignored = indices < 0 if loops else (indices < 0) | (indices == np.arange(len(indices), dtype=np.int32)[:, None])
    return checks.namespace(spreads if isinstance(spreads, Array) else indices).where(ignored, np.inf, spreads), indices


def _narrowed(distances: Any) -> Any:
    """Only the ratios within a row matter, so a float64 row is scaled to fit float32."""
    if isinstance(distances, Array):
        return distances.astype(jnp.promote_types(distances.dtype, jnp.float32))
    distances = np.asarray(distances, np.result_type(distances.dtype, np.float32))
    top = distances.max(1, keepdims=True, where=np.isfinite(distances), initial=0)
    return (distances / np.where(top > 0, top, 1)).astype(np.float32)


def from_graph(op: str, graph: Any, fitted: int | None = None) -> tuple[Any, Any]:
    """The spreads and indices of a graph among its own rows, or from new rows to `fitted` ones."""
    indices = checked_indices(op, "indices", graph[0], fitted)
    distances = checks.table(op, "distances", graph[1], min_rows=1)
    validate.check_shape(op, "distances", distances, indices.shape, "that of indices")
    checks.require(op, "distances", distances, lambda d: d >= 0, "0 or more")
    return _padded(_narrowed(distances), indices, loops=fitted is not None)


def checked_matrix(op: str, name: str, matrix: Any, fitted: int | None = None) -> Any:
    """A matrix of finite values of 0 or more: square, or with a column for each of `fitted` rows."""
    matrix = checks.floats(op, name, checks.table(op, name, matrix, min_rows=2 if fitted is None else 1))
    rows, reason = matrix.shape[0], "a square matrix" if fitted is None else "a column for each fitted row"
    validate.check_shape(op, name, matrix, (rows, fitted or rows), reason)
    checks.require(op, name, matrix, lambda values: values >= 0, "0 or more")
    return matrix


def from_matrix(op: str, matrix: Any, k: int, fitted: int | None = None) -> tuple[Any, Any]:
    """The `k` smallest in each row of a distance matrix. In a sparse one, only the stored entries are neighbours."""
    matrix, loops = checked_matrix(op, "a precomputed x", matrix, fitted), fitted is not None
    if not checks.is_sparse(matrix):
        return _smallest_in_rows(_narrowed(matrix), k, loops)
    n, entries = matrix.shape[0], matrix.tocoo()
    rows, columns, values = (x[loops | (entries.row != entries.col)] for x in (entries.row, entries.col, entries.data))
    order = np.lexsort((values, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept, width = ranks < k, min(k, ranks.max(initial=0) + 1)
    indices, distances = np.full((n, width), -1, np.int32), np.full((n, width), np.inf)
    indices[rows[kept], ranks[kept]], distances[rows[kept], ranks[kept]] = columns[order[kept]], values[order[kept]]
    return _narrowed(distances), indices


@partial(jax.jit, static_argnums=(1, 2))
def _smallest_in_rows(matrix: Array, k: int, loops: bool) -> tuple[Array, Array]:
    def block(rows: Array) -> tuple[Array, Array]:
        return smallest(
            jnp.where((rows[:, None] == iota(matrix.shape[1])) & (not loops), jnp.inf, take(matrix, rows)), k
        )

    return map_blocks(block, DISTANCE_TILE.now() // matrix.shape[1], iota(len(matrix)))


def to_fitted(op: str, x: Any, fitted: int, k: int) -> tuple[Any, Any]:
    """The spreads and indices from new rows to fitted ones, given a graph or a matrix of distances."""
    spreads, indices = from_graph(op, x, fitted) if is_graph(x) else from_matrix(op, x, k, fitted)
    if (row := checks.first_row((spreads == np.inf).all(1))) is not None:
        raise ValueError(f"{op}: row {row} of x has no fitted neighbour, so nothing places it")
    return spreads, indices


def measured(points: Array, indices: Any, space: Space) -> tuple[Any, Any]:
    """The spreads along given edges, differentiable in `points`."""
    return _padded(_spreads_along(points, indices, space.metric == "manhattan"), indices, loops=False)


@partial(jax.jit, static_argnums=2)
def _spreads_along(points: Array, indices: Array, manhattan: bool) -> Array:
    # Recomputed in the backward pass, or it would keep an (n, k, columns) array.
    @jax.checkpoint
    def block(own: Array, indices: Array) -> Array:
        # Traced indices cannot be checked, so one that is too large shows as NaN.
        others = points.at[jnp.maximum(indices, 0)].get(mode="fill", fill_value=jnp.nan)
        return spread(own[:, None] - others, manhattan).sum(-1)

    return map_blocks(block, DISTANCE_TILE.now() // (indices.shape[1] * points.shape[1]), points, indices)
