"""The joint probabilities P that a t-SNE map reproduces."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxops._core import validate
from jaxops._numerics import chunking
from jaxops._numerics.rows import ceil_div
from jaxops.ops.sparse import barnes_symmetrized
from jaxops.tsne import _checks as checks
from jaxops.tsne import _graph, _neighbors, _search
from jaxops.tsne._shards import SPLIT, Shards, to_host
from jaxops.tsne._space import METRICS, Space

# The neighbours that a search misses first are the farthest, which carry the least weight.
_RECALL = 0.99


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Affinities:
    """A symmetric sparse matrix that sums to 1, as a pytree. Get one from `affinities` or `from_matrix`."""

    _graph: chunking.Chunks
    # Row i of the graph is point `_order[i]`. Neighbours then lie close in memory, and mostly on one device.
    _order: Array

    @property
    def shape(self) -> tuple[int, int]:
        return (self._order.shape[-1],) * 2

    def __repr__(self) -> str:
        return f"Affinities(shape={self.shape})"

    @classmethod
    def from_matrix(cls, matrix: Any) -> "Affinities":
        """Symmetrise and normalise a dense or SciPy sparse matrix of similarities. Its diagonal is ignored."""
        import scipy.sparse

        op = "Affinities.from_matrix"
        checks.eager(op, matrix)
        matrix = _neighbors.checked_matrix(op, "matrix", matrix)
        matrix = scipy.sparse.csr_array(matrix if checks.is_sparse(matrix) else np.asarray(matrix), dtype=np.float64)
        matrix = matrix - scipy.sparse.diags_array(matrix.diagonal())
        if not matrix.nnz or not matrix.data.any():
            raise ValueError(f"{op}: matrix must have a positive entry off its diagonal, got none")
        values = matrix.data / matrix.data.max()
        row_p, col_p, val_p = barnes_symmetrized(matrix.indptr, matrix.indices, np.float32(values / values.sum()))
        graph = chunking.from_csr(row_p, col_p, val_p, chunking.shape_for(int(chunking.count(row_p))))
        return cls(graph, jnp.arange(matrix.shape[0], dtype=jnp.int32))

    def to_scipy(self) -> Any:
        """The matrix as a `scipy.sparse.csr_array`."""
        import scipy.sparse

        (rows, columns, values), order = map(to_host, self._graph), to_host(self._order)
        stored = values != 0
        rows = np.broadcast_to(rows[:, None], values.shape)
        return scipy.sparse.csr_array((values[stored], (order[rows[stored]], order[columns[stored]])), self.shape)


def affinities(
    x: Any,
    perplexity: float | Sequence[float] = 30.0,
    *,
    metric: str = "euclidean",
    n_neighbors: int | None = None,
    neighbors: Any = None,
    search: str = "auto",
    mesh: Mesh | None = None,
) -> Affinities:
    """Return the affinities of the rows of `x`: a Gaussian over each row's neighbours, symmetrised.

    Args:
        x: An array, a list or a SciPy sparse matrix of shape (n, columns); or a `Neighbors` graph; or, with
            `metric="precomputed"`, a dense or sparse (n, n) matrix of distances, such as scanpy's `obsp["distances"]`.
        perplexity: The effective number of neighbours, 1 or more. With several, their distributions are averaged. It is
            lowered, with a warning, where there are too few neighbours for it.
        metric: As for `nearest_neighbors`, or "precomputed".
        n_neighbors: How many neighbours each row has; 3 times the largest perplexity by default.
        neighbors: Fixed neighbours of a dense `x`: (n, k) indices, or a `Neighbors`. Nothing is searched, so the call
            works under jit and is differentiable in `x`. The same holds for the distances of a graph given as `x`.
        search: As for `nearest_neighbors`.
        mesh: Search and build by rows on all the devices of this mesh, and leave each its share of the edges.

    Examples:
        >>> p = affinities([[0.0], [1.0], [3.0], [7.0]], perplexity=1.0)
        >>> round(float(p.to_scipy().sum()), 5)
        1.0
    """
    op, shards = "affinities", Shards.over(mesh)
    with shards.active():
        source = read(op, x, perplexity, shards, metric=metric, n_neighbors=n_neighbors, neighbors=neighbors)
        return build(source, checks.choice(op, "search", search, _search.METHODS), shards)


class Source(NamedTuple):
    """Checked input: points that have yet to be searched, neighbours that are known, or both."""

    n: int
    k: int
    perplexities: tuple[float, ...]
    space: Space | None = None
    points: Any = None
    found: _search.Found | None = None


def read(
    op: str,
    x: Any,
    perplexity: Any,
    shards: Shards,
    *,
    metric: str,
    n_neighbors: int | None,
    neighbors: Any = None,
    reduce_to: int | None = None,
) -> Source:
    perplexities = checked_perplexities(op, perplexity)
    checks.choice(op, "metric", metric, (*METRICS, "precomputed"))
    is_table = not (_neighbors.is_graph(x) or metric == "precomputed")
    if not is_table and (neighbors is not None or reduce_to is not None):
        raise ValueError(f"{op}: neighbors and reduce_to need a table of features, got precomputed distances")
    if n_neighbors is not None and (neighbors is not None or _neighbors.is_graph(x)):
        raise ValueError(f"{op}: n_neighbors cannot be combined with given neighbours; slice their columns instead")
    if _neighbors.is_graph(x):
        return _known(op, _neighbors.from_graph(op, x), perplexities)
    x = checks.table(op, "x", x)
    n = x.shape[0]
    if neighbors is not None:
        if checks.is_sparse(x):
            raise TypeError(f"{op}: neighbors needs a dense x; for sparse data, pass the Neighbors graph as x")
        indices = neighbors[0] if _neighbors.is_graph(neighbors) else neighbors
        indices, (space, points) = _neighbors.checked_indices(op, "neighbors", indices, n), Space.fit(op, x, metric)
        validate.check_shape(op, "neighbors", indices, (n, indices.shape[1]), "a row for each row of x")
        return _known(op, _neighbors.measured(points, indices, space), perplexities)._replace(space=space)
    checks.eager(op, x)
    if n_neighbors is None:
        perplexities = lowered(op, perplexities, n - 1, max((n - 1) / 3, 1))
        k = min(math.ceil(3 * max(perplexities)), n - 1)
    else:
        k = min(checks.count(op, "n_neighbors", n_neighbors, 1), n - 1)
    checks.edge_count(op, n, k, shards.count)
    if not is_table:
        return _known(op, _neighbors.from_matrix(op, x, k), perplexities)
    return Source(n, k, lowered(op, perplexities, k), *Space.fit(op, x, metric, reduce_to))


def _known(op: str, graph: tuple[Any, Any], perplexities: tuple[float, ...]) -> Source:
    (n, k), counts = graph[0].shape, (graph[0] != np.inf).sum(1)
    if not validate.is_traced(counts):
        if not counts.any():
            raise ValueError(f"{op}: the graph must have an edge between two different rows, got none")
        k = int(np.median(counts[counts > 0]))
    return Source(n, k, lowered(op, perplexities, k), found=_search.Found(*graph, np.arange(n, dtype=np.int32)))


def checked_perplexities(op: str, perplexity: Any) -> tuple[float, ...]:
    values = [perplexity] if np.ndim(perplexity) == 0 else list(perplexity)
    if not values:
        raise ValueError(f"{op}: perplexity must be a number or a sequence of at least one, got an empty one")
    return tuple(checks.number(op, "perplexity", value, within=(1, math.inf)) for value in values)


def lowered(op: str, perplexities: tuple[float, ...], k: int, limit: float | None = None) -> tuple[float, ...]:
    """Lower to k / 3 what exceeds `limit` or, by default, what `k` neighbours could reach only by being all alike."""
    usable = max(k / 3, 1.0)
    result = tuple(usable if (p >= k if limit is None else p > limit) else p for p in perplexities)
    if result != perplexities:
        checks.warn(f"{op}: perplexity {max(perplexities):g} is too high for {k} neighbours; using {usable:.4g}")
    return result


def build(source: Source, search: str, shards: Shards, report: _search.Report = _search.silent) -> Affinities:
    n, space, found = source.n, source.space, source.found
    if found is None:
        assert space is not None
        found = _search.search(source.points, space, source.k, search, _RECALL, shards, report)
    elif shards.mesh is not None:
        spare = ((0, ceil_div(n, shards.count) * shards.count - n), (0, 0))
        spreads, indices = (shards.put(np.pad(to_host(x), spare), SPLIT) for x in found[:2])
        found = _search.Found(spreads, indices, found.order)
    power = 2 if space is None else space.power
    return Affinities(_graph.build(*found[:2], n, power, source.perplexities, shards), shards.put(found.order))
