"""Input that already relates rows to rows: neighbour lists, and matrices of distances or of similarities."""

from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np
from jax import Array

from jaxops._core import check, convert
from jaxops.tsne._input import checks, table
from jaxops.tsne._input.distances import not_negative
from jaxops.tsne._types import Dense, DenseLike, SparseMatrix, Table, TableLike, is_sparse, namespace


class Neighbors(NamedTuple):
    """A neighbour graph.

    In a graph that you pass in, a row's own index, an index of -1 and an infinite distance are ignored.

    Attributes:
        indices: For each row, the rows that are its neighbours: integers of shape (n, k).
        distances: How far each of them is, in the same shape.

    Examples:
        >>> Neighbors(np.array([[1], [0]]), np.array([[2.0], [2.0]])).indices.shape
        (2, 1)
    """

    indices: Array
    distances: Array


GraphLike: TypeAlias = Neighbors | tuple[DenseLike, DenseLike]


class Graph(NamedTuple):
    """Checked neighbour lists. A spread of inf is padding."""

    spreads: Dense
    indices: Dense

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    def degrees(self) -> Dense:
        return (self.spreads != np.inf).sum(1)


def is_graph(x: object) -> TypeGuard[GraphLike]:
    is_pair = isinstance(x, tuple) and len(x) == 2 and getattr(checks.unwrapped(x[0]), "ndim", 0) == 2
    return is_pair or isinstance(x, Neighbors)


def checked(op: str, pair: GraphLike, fitted: int | None = None) -> Graph:
    """A graph among its own rows, or from new rows to `fitted` ones."""
    indices = checked_indices(op, "indices", pair[0], fitted)
    distances = table.converted(op, "distances", pair[1], min_rows=1)
    check.shape(f"{op}: distances", distances, indices.shape, "that of indices")
    return padded(not_negative(op, "distances", distances), indices, loops=fitted is not None)


def checked_indices(op: str, name: str, given: DenseLike, n: int | None = None) -> Dense:
    """Rows of indices below `n`, which is by default the number of rows."""
    indices = convert.as_indices(f"{op}: {name}", table.native(given))
    table.check_matrix(op, name, indices, 2 if n is None else 1)
    n = len(indices) if n is None else n
    checks.edge_count(op, *indices.shape)
    indices = indices.astype(np.int32 if isinstance(indices, Array) else np.int64)
    table.require(op, name, indices, lambda i: (i >= -1) & (i < n), f"row numbers below {n}, or -1")
    return indices.astype(np.int32)


def ignored(indices: Dense, *, loops: bool) -> Dense:
    """Missing neighbours and, unless `loops` are allowed, each row's own index."""
    return indices < 0 if loops else (indices < 0) | (indices == np.arange(len(indices), dtype=np.int32)[:, None])


def padded(spreads: Dense, indices: Dense, *, loops: bool) -> Graph:
    xp = namespace(spreads if isinstance(spreads, Array) else indices)
    return Graph(xp.where(ignored(indices, loops=loops), np.inf, spreads), indices)


def checked_matrix(op: str, name: str, matrix: Table, fitted: int | None = None, advice: str = "") -> Table:
    """A matrix of finite values of 0 or more: square, or with a column for each of `fitted` rows."""
    matrix = table.floats(op, name, matrix)
    rows, reason = matrix.shape[0], "a square matrix" if fitted is None else "a column for each fitted row"
    check.shape(f"{op}: {name}", matrix, (rows, fitted or rows), reason)
    return not_negative(op, name, matrix, advice)


def matrix_degrees(matrix: Table, k: int, *, loops: bool) -> np.ndarray:
    """How many neighbours, up to `k`, a checked matrix offers each row. A sparse one offers its stored entries."""
    if not is_sparse(matrix):
        return np.full(len(matrix), k)
    entries = matrix.tocoo()
    return np.minimum(np.bincount(entries.row[loops | (entries.row != entries.col)], minlength=matrix.shape[0]), k)


def similarities(op: str, given: TableLike) -> SparseMatrix:
    """A float64 CSR matrix with nothing on its diagonal and something off it."""
    import scipy.sparse

    checks.eager(op, given)
    square = checked_matrix(op, "matrix", table.converted(op, "matrix", given))
    matrix = scipy.sparse.csr_array(square if is_sparse(square) else np.asarray(square), dtype=np.float64)
    matrix = matrix - scipy.sparse.diags_array(matrix.diagonal())
    if not matrix.nnz or not matrix.data.any():
        raise ValueError(f"{op}: matrix must have a positive entry off its diagonal, got none")
    return matrix
