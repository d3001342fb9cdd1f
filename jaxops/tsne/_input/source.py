"""The data of a call, checked and in the form that the neighbour stage takes."""

import math
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxops._core import check, convert
from jaxops.tsne._input import checks, distances, frames, graph, table
from jaxops.tsne._input.frames import Names
from jaxops.tsne._input.graph import Graph, GraphLike
from jaxops.tsne._input.options import Recipe
from jaxops.tsne._input.space import METRICS, Space
from jaxops.tsne._types import Dense, DenseLike, Table, TableLike, is_sparse

_PRECOMPUTED = "a precomputed x"
# An impossible perplexity is lowered to one that links all pairs of rows. With more pairs, nobody can have meant that.
_MAX_LOWERED_EDGES = 2**27


class Features(NamedTuple):
    """Rows as points of a space. `fixed` holds their neighbours' indices, if those are not to be searched."""

    space: Space
    points: Table
    fixed: Dense | None = None


class Distances(NamedTuple):
    matrix: Table


class Source(NamedTuple):
    """`n` rows, each of which is to get `k` neighbours."""

    n: int
    k: int
    perplexities: tuple[float, ...]
    data: Features | Distances | Graph
    recipe: Recipe | None = None

    @property
    def power(self) -> int:
        """The power of the spreads that is proportional to the squared distance."""
        return self.data.space.power if isinstance(self.data, Features) else 2


def converted(op: str, x: TableLike | GraphLike, metric: str) -> tuple[Table | Graph, Names | None]:
    """Tells the number of rows before a table is scanned, so that the settings can be checked first."""
    if graph.is_graph(x):
        return graph.checked(op, x), None
    x, names = frames.opened(op, x)
    if metric == "precomputed" and getattr(x, "ndim", 2) == 1 and not is_sparse(x):
        x = distances.squared_up(op, np.asarray(x))
    return table.converted(op, "x", x), names


def checked_metric(op: str, metric: str) -> str:
    return checks.choice(op, "metric", metric, (*METRICS, "precomputed"))


def has_features(x: Table | Graph, metric: str) -> bool:
    return metric != "precomputed" and not isinstance(x, Graph)


def for_search(op: str, x: TableLike, k: int, metric: str) -> tuple[Features, int]:
    """A table in which to find exactly `k` neighbours, and that number."""
    x, k = table.converted(op, "x", x), checks.count(op, "k", k, 1)
    checks.eager(op, x)
    if k >= (n := x.shape[0]):
        raise ValueError(f"{op}: k must be less than the {n} rows of x, got {k}")
    checks.edge_count(op, n, k)
    return Features(*Space.fit(op, table.fetched_if_small(x), checks.choice(op, "metric", metric, METRICS))), k


def for_affinities(
    op: str,
    x: Table | Graph,
    perplexities: tuple[float, ...],
    *,
    metric: str,
    n_neighbors: int | None = None,
    neighbors: DenseLike | GraphLike | None = None,
    reduce_to: int | None = None,
    names: Names | None = None,
    devices: int = 1,
) -> Source:
    """Scan `converted` data. This comes after the other checks, since `reduce_to` makes it costly."""
    is_table, n, asked = has_features(x, metric), x.shape[0], perplexities
    if not is_table and (neighbors is not None or reduce_to is not None):
        raise ValueError(f"{op}: neighbors and reduce_to need a table of features, got precomputed distances")
    if n_neighbors is not None and (neighbors is not None or isinstance(x, Graph)):
        raise ValueError(f"{op}: n_neighbors cannot be combined with given neighbours; slice their columns instead")
    if isinstance(x, Graph):
        perplexities = _reachable(op, perplexities, x.degrees(), x.shape[1])
        return Source(n, x.shape[1], perplexities, _narrowed(x, perplexities))
    if neighbors is not None:
        fixed = _fixed_neighbors(op, x, neighbors)
        features = Features(*Space.fit(op, x, metric), fixed)
        degrees, k = jnp.sum(~graph.ignored(fixed, loops=False), 1), fixed.shape[1]
        return Source(n, k, _reachable(op, perplexities, degrees, k), features)
    checks.eager(op, x)
    x = table.fetched_if_small(x)
    if n_neighbors is None:
        k = neighbor_count(op, n, perplexities, math.ceil(3 * max(perplexities)), devices)
        perplexities = _lowered(op, perplexities, n - 1, max((n - 1) / 3, 1))
    else:
        k = neighbor_count(op, n, perplexities, checks.count(op, "n_neighbors", n_neighbors, 1), devices)
    recipe = Recipe(asked, metric, k, reduce_to)
    if is_table:
        return Source(
            n, k, _lowered(op, perplexities, k), Features(*Space.fit(op, x, metric, reduce_to, names)), recipe
        )
    matrix = distances.mirrored(graph.checked_matrix(op, _PRECOMPUTED, x, advice=distances.SIMILARITIES))
    distances.warn_of_similarities(op, matrix)
    return Source(
        n, k, _reachable(op, perplexities, graph.matrix_degrees(matrix, k, loops=False), k), Distances(matrix), recipe
    )


def neighbor_count(op: str, n: int, perplexities: tuple[float, ...], wanted: int, devices: int = 1) -> int:
    """How many neighbours each of `n` rows gets, if the graph can be built."""
    k = min(wanted, n - 1)
    if max(perplexities) >= n and n * k > _MAX_LOWERED_EDGES:
        raise ValueError(f"{op}: perplexity must be less than the {n:,} rows, got {max(perplexities):g}; 30 is usual")
    checks.edge_count(op, n, k, devices)
    if devices == 1:
        checks.memory_for_edges(op, n, k)
    return k


def for_placement(op: str, x: TableLike | GraphLike, perplexity: float, space: Space | None, fitted: int) -> Source:
    """New rows, whose neighbours are among the `fitted` rows of a map."""
    checks.eager(op, x)
    perplexity = checks.number(op, "perplexity", perplexity, within=(1, math.inf))
    k, perplexities = min(math.ceil(3 * perplexity), fitted), (min(perplexity, max(fitted / 3, 1)),)
    data: Graph | Distances
    if graph.is_graph(x):
        data = _narrowed(graph.checked(op, x, fitted), perplexities)
        degrees = data.degrees()
    elif space is None:
        matrix = graph.checked_matrix(op, _PRECOMPUTED, table.converted(op, _PRECOMPUTED, x, min_rows=1), fitted)
        data, degrees = Distances(matrix), graph.matrix_degrees(matrix, k, loops=True)
    else:
        x, names = frames.opened(op, x)
        points = space.points(op, table.converted(op, "x", x, min_rows=1), names)
        return Source(points.shape[0], k, perplexities, Features(space, points))
    if (row := checks.first_row(np.asarray(degrees) == 0)) is not None:
        raise ValueError(f"{op}: row {row} of x has no fitted neighbour, so nothing places it")
    return Source(len(degrees), k, perplexities, data)


def _narrowed(x: Graph, perplexities: tuple[float, ...]) -> Graph:
    return Graph(distances.narrowed(x.spreads, perplexities), x.indices)


def _fixed_neighbors(op: str, x: Table, neighbors: DenseLike | GraphLike) -> Dense:
    if is_sparse(x):
        raise TypeError(f"{op}: neighbors needs a dense x; for sparse data, pass the Neighbors graph as x")
    given = neighbors[0] if graph.is_graph(neighbors) else cast(DenseLike, neighbors)
    indices = graph.checked_indices(op, "neighbors", given, len(x))
    check.shape(f"{op}: neighbors", indices, (len(x), indices.shape[1]), "a row for each row of x")
    return indices


def _reachable(op: str, perplexities: tuple[float, ...], degrees: Dense, k: int) -> tuple[float, ...]:
    """The perplexities that a typical row of a graph can reach. Traced rows are taken to have all `k` neighbours."""
    if not convert.is_traced(degrees):
        degrees = np.asarray(degrees)
        if not degrees.any():
            raise ValueError(f"{op}: the graph must have an edge between two different rows, got none")
        k = int(np.median(degrees[degrees > 0]))
    return _lowered(op, perplexities, k)


def _lowered(op: str, perplexities: tuple[float, ...], k: int, limit: float | None = None) -> tuple[float, ...]:
    """Lower to k / 3 what exceeds `limit` or, by default, what `k` neighbours could reach only by being all alike."""
    usable = max(k / 3, 1.0)
    result = tuple(usable if (p >= k if limit is None else p > limit) else p for p in perplexities)
    if result != perplexities:
        checks.warn(f"{op}: perplexity {max(perplexities):g} is too high for {k} neighbours; using {usable:.4g}")
    return result
