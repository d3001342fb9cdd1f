"""Given distances: the slips that people make with them, and their way into float32."""

import contextlib
import math

import jax.numpy as jnp
import numpy as np

from jaxops._numerics.basics import ceil_div
from jaxops.tsne import _host
from jaxops.tsne._input import checks, table
from jaxops.tsne._types import Dense, Table, is_sparse, namespace

_SAMPLE = 64
# Relative to the distance that sets a row's bandwidth. Beyond it, a neighbour has no weight anyway.
_FARTHEST = 1e9
SIMILARITIES = "; similarities of 0 or more go to Affinities.from_matrix"


def squared_up(op: str, condensed: np.ndarray) -> np.ndarray:
    """The upper triangle that SciPy's `pdist` lists."""
    n = (1 + math.isqrt(1 + 8 * len(condensed))) // 2
    if n * (n - 1) != 2 * len(condensed):
        raise ValueError(
            f"{op}: a precomputed x must be a square matrix, or a vector that SciPy's squareform makes one of, "
            f"got shape {condensed.shape}"
        )
    matrix = np.zeros((n, n), condensed.dtype)
    matrix[~np.tri(n, dtype=bool)] = condensed
    return matrix


def not_negative(op: str, name: str, x: Table, advice: str = "") -> Table:
    """Distances from products, such as 1 - cosine, fall just below 0 by rounding."""
    with contextlib.suppress(ValueError):
        table.require(op, name, x, lambda d: d >= 0, "0 or more")
        return x
    values = x.data if is_sparse(x) else x
    sample = np.asarray(values[:: ceil_div(len(values), _SAMPLE**2 if is_sparse(x) else _SAMPLE)], np.float64)
    sample = sample[(sample > 0) & (sample < np.inf)]
    typical = np.median(sample) if sample.size else 0
    # The rounding is that of terms as large as the distances or, for cosines, as large as 1.
    slack = max(1e-4 * typical, min(1e-6, typical / 100))
    table.require(op, name, x, lambda d: d >= -slack, "0 or more", advice)
    if is_sparse(x):
        x.data = np.maximum(x.data, 0)
        return x
    return namespace(x).maximum(x, 0)


def mirrored(matrix: Table) -> Table:
    """A square matrix, whole if only one of its triangles was filled in."""
    if is_sparse(matrix):
        entries = matrix.tocoo()
        is_half = (entries.row <= entries.col).all() or (entries.row >= entries.col).all()
    else:
        # The last row or the first tells nearly every matrix from a triangle at once.
        xp = namespace(matrix)
        is_half = any(not m[-1, :-1].any() and not xp.tril(m, -1).any() for m in (matrix, matrix.T))
    return matrix + matrix.T if is_half else matrix


def warn_of_similarities(op: str, matrix: Table) -> None:
    """A row resembles the row of its smallest distance more than that of its largest. With similarities, less."""
    if (n := matrix.shape[0]) < 10:
        return
    if is_sparse(matrix):
        # Too few entries for that. But a row is most similar to itself, and scanpy's connectivities peak at 1.
        tops = matrix.max(1).toarray().ravel()
        varies = matrix.nnz and matrix.data.min() < matrix.data.max()
        signs = ((matrix.diagonal() == tops) & (tops > 0) | (tops == 1) & (matrix.nnz < n * n / 2)) & varies
    else:
        own = np.arange(0, n, ceil_div(n, _SAMPLE))
        others, rows = own[:, None] != np.arange(n), np.asarray(matrix[own], np.float64)
        ends = np.where(others, rows, np.inf).argmin(1), np.where(others, rows, -np.inf).argmax(1)
        others &= (ends[0][:, None] != np.arange(n)) & (ends[1][:, None] != np.arange(n))
        near, far = ((abs(np.asarray(matrix[end], np.float64) - rows) / n).sum(1, where=others) for end in ends)
        signs = near > far
    if signs.mean() > 0.8:
        checks.warn(f"{op}: the values of a precomputed x do not look like distances{SIMILARITIES}")


def narrowed(distances: Dense, perplexities: tuple[float, ...]) -> Dense:
    """Only the ratios within a row matter, so each is scaled until those that carry weight have squares in float32."""
    xp, rank = namespace(distances), min(math.ceil(max(perplexities)) + 1, distances.shape[1] - 1)
    distances = distances.astype(jnp.promote_types(distances.dtype, jnp.float32), copy=False)
    seen = _host.constant(distances)
    unit = xp.max(seen, 1, keepdims=True, where=seen < np.inf, initial=0)
    least = xp.min(seen, 1, keepdims=True, where=seen > 0, initial=np.inf)
    if xp is jnp or (unit / _FARTHEST > least).any():
        unit = xp.minimum(unit, xp.maximum(xp.partition(seen, rank, 1)[:, rank : rank + 1], least))
    with np.errstate(over="ignore"):
        scaled = xp.minimum(xp.where(seen == np.inf, 0, distances) / xp.where(unit > 0, unit, 1), _FARTHEST)
    scaled = xp.where(seen == np.inf, np.inf, scaled)
    return scaled.astype(np.float32) if xp is np else scaled
