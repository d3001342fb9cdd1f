"""The second stage: each row's nearest rows, which `search` finds in a table and `given` reads from distances."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.basics import add_at, ceil_div, iota, take_clamped
from jaxops.tsne._input import checks, options, source
from jaxops.tsne._input.graph import Graph, Neighbors
from jaxops.tsne._input.source import Distances, Features, Source
from jaxops.tsne._neighbors import given
from jaxops.tsne._neighbors.search import Found, among_themselves, exact
from jaxops.tsne._progress import Report, silent
from jaxops.tsne._shards import SPLIT, Shards, to_host
from jaxops.tsne._types import Table, TableLike, namespace


def nearest_neighbors(
    x: TableLike, k: int, *, metric: str = "euclidean", search: str = "auto", recall: float = 0.995
) -> Neighbors:
    """Find the `k` nearest other rows of each row of `x`, nearest first.

    Args:
        x: An array, a list or a SciPy sparse matrix, of shape (n, columns).
        k: From 1 to n - 1. A row is never its own neighbour, though its duplicates are.
        metric: "euclidean", "cosine", "correlation" or "manhattan". A row of zeros has no cosine distance and a
            constant row no correlation distance. With a warning, they lie at 0 from their like and 1 from the rest.
        search: "exact", "approximate", or "auto" for approximate on large tables. Sparse data are searched exactly.
        recall: The share of the true neighbours that an approximate search aims for. It measures itself on a sample,
            and searches wider, up to exactly, as far as the data need.

    Returns:
        A `Neighbors` of int32 `indices` and float32 `distances`, both of shape (n, k).

    Examples:
        >>> indices, distances = nearest_neighbors([[0.0], [1.0], [3.0]], 1)
        >>> indices.tolist(), distances.tolist()
        ([[1], [0], [1]], [[1.0], [1.0], [2.0]])
    """
    op = "nearest_neighbors"
    search = checks.choice(op, "search", search, options.SEARCHES)
    recall = checks.number(op, "recall", recall, within=(0, 1))
    (space, points, _), k = source.for_search(op, x, k, metric)
    indices, spreads = _in_input_order(among_themselves(points, space, k, search, recall, Shards()))
    return Neighbors(indices, space.distances(spreads))


def find(rows: Source, search: str, recall: float, shards: Shards, report: Report = silent) -> Found:
    """The neighbours of the rows among themselves, with a share of the rows on each device."""
    data, n = rows.data, rows.n
    if isinstance(data, Features):
        if data.fixed is None:
            return among_themselves(data.points, data.space, rows.k, search, recall, shards, report)
        data = given.along_edges(data.points, data.fixed, data.space)
    elif isinstance(data, Distances):
        data = given.in_matrix(data.matrix, rows.k, rows.perplexities, loops=False)
    if shards.mesh is not None:
        spare = ((0, ceil_div(n, shards.count) * shards.count - n), (0, 0))
        data = Graph(*(shards.put(np.pad(to_host(x), spare), SPLIT) for x in data))
    return Found(*data, np.arange(n, dtype=np.int32))


def among_fitted(new: Source, fitted: Table) -> Graph:
    """The exact neighbours of new rows. The `fitted` points are read only if the new rows are points too."""
    data = new.data
    if isinstance(data, Features):
        spreads, indices = (x[: new.n] for x in exact(fitted, data.points, data.space, new.k, Shards()))
        return Graph(namespace(spreads).where(spreads < data.space.blur, 0, spreads), indices)
    return given.in_matrix(data.matrix, new.k, new.perplexities, loops=True) if isinstance(data, Distances) else data


@jax.jit
def _in_input_order(found: Found) -> tuple[Array, Array]:
    n, (spreads, indices, order) = len(found.order), map(jnp.asarray, found)
    rows = add_at(n, order, iota(n))
    spreads, indices = lax.sort((take_clamped(spreads, rows), take_clamped(indices, rows)), num_keys=1)
    return take_clamped(order, indices), spreads
