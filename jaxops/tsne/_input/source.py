"""The data of a call, checked and in the form that the neighbour stage takes."""

import math
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxops._core import validate
from jaxops.tsne._input import checks, graph, table
from jaxops.tsne._input.graph import Graph, GraphLike
from jaxops.tsne._input.space import METRICS, Space
from jaxops.tsne._types import Dense, DenseLike, Table, TableLike, is_sparse

_PRECOMPUTED = "a precomputed x"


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

    @property
    def power(self) -> int:
        """The power of the spreads that is proportional to the squared distance."""
        return self.data.space.power if isinstance(self.data, Features) else 2


def converted(op: str, x: TableLike | GraphLike) -> Table | Graph:
    """Tells the number of rows before a table is scanned, so that the settings can be checked first."""
    return graph.checked(op, x) if graph.is_graph(x) else table.converted(op, "x", x)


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
    return Features(*Space.fit(op, x, checks.choice(op, "metric", metric, METRICS))), k


def for_affinities(
    op: str,
    x: Table | Graph,
    perplexities: tuple[float, ...],
    *,
    metric: str,
    n_neighbors: int | None = None,
    neighbors: DenseLike | GraphLike | None = None,
    reduce_to: int | None = None,
    devices: int = 1,
) -> Source:
    """Scan `converted` data. This comes after the other checks, since `reduce_to` makes it costly."""
    is_table, n = has_features(x, metric), x.shape[0]
    if not is_table and (neighbors is not None or reduce_to is not None):
        raise ValueError(f"{op}: neighbors and reduce_to need a table of features, got precomputed distances")
    if n_neighbors is not None and (neighbors is not None or isinstance(x, Graph)):
        raise ValueError(f"{op}: n_neighbors cannot be combined with given neighbours; slice their columns instead")
    if isinstance(x, Graph):
        return Source(n, x.shape[1], _reachable(op, perplexities, x.degrees(), x.shape[1]), x)
    if neighbors is not None:
        fixed = _fixed_neighbors(op, x, neighbors)
        features = Features(*Space.fit(op, x, metric), fixed)
        degrees, k = jnp.sum(~graph.ignored(fixed, loops=False), 1), fixed.shape[1]
        return Source(n, k, _reachable(op, perplexities, degrees, k), features)
    checks.eager(op, x)
    if n_neighbors is None:
        perplexities = _lowered(op, perplexities, n - 1, max((n - 1) / 3, 1))
        k = min(math.ceil(3 * max(perplexities)), n - 1)
    else:
        k = min(checks.count(op, "n_neighbors", n_neighbors, 1), n - 1)
    checks.edge_count(op, n, k, devices)
    if is_table:
        return Source(n, k, _lowered(op, perplexities, k), Features(*Space.fit(op, x, metric, reduce_to)))
    matrix = graph.checked_matrix(op, _PRECOMPUTED, x)
    return Source(
        n, k, _reachable(op, perplexities, graph.matrix_degrees(matrix, k, loops=False), k), Distances(matrix)
    )


def for_placement(op: str, x: TableLike | GraphLike, perplexity: float, space: Space | None, fitted: int) -> Source:
    """New rows, whose neighbours are among the `fitted` rows of a map."""
    checks.eager(op, x)
    perplexity = checks.number(op, "perplexity", perplexity, within=(1, math.inf))
    k, perplexities = min(math.ceil(3 * perplexity), fitted), (min(perplexity, max(fitted / 3, 1)),)
    data: Graph | Distances
    if graph.is_graph(x):
        data = graph.checked(op, x, fitted)
        degrees = data.degrees()
    elif space is None:
        matrix = graph.checked_matrix(op, _PRECOMPUTED, table.converted(op, _PRECOMPUTED, x, min_rows=1), fitted)
        data, degrees = Distances(matrix), graph.matrix_degrees(matrix, k, loops=True)
    else:
        points = space.points(op, table.converted(op, "x", x, min_rows=1))
        return Source(points.shape[0], k, perplexities, Features(space, points))
    if (row := checks.first_row(np.asarray(degrees) == 0)) is not None:
        raise ValueError(f"{op}: row {row} of x has no fitted neighbour, so nothing places it")
    return Source(len(degrees), k, perplexities, data)


def _fixed_neighbors(op: str, x: Table, neighbors: DenseLike | GraphLike) -> Dense:
    if is_sparse(x):
        raise TypeError(f"{op}: neighbors needs a dense x; for sparse data, pass the Neighbors graph as x")
    given = neighbors[0] if graph.is_graph(neighbors) else cast(DenseLike, neighbors)
    indices = graph.checked_indices(op, "neighbors", given, len(x))
    validate.check_shape(op, "neighbors", indices, (len(x), indices.shape[1]), "a row for each row of x")
    return indices


def _reachable(op: str, perplexities: tuple[float, ...], degrees: Dense, k: int) -> tuple[float, ...]:
    """The perplexities that a typical row of a graph can reach. Traced rows are taken to have all `k` neighbours."""
    if not validate.is_traced(degrees):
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
