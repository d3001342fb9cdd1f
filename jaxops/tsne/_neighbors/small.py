"""The exact search of a small, dense table by Euclidean distance, in NumPy."""

import numpy as np

from jaxops.tsne import _host
from jaxops.tsne._neighbors.nearest import is_unsure
from jaxops.tsne._progress import Report

# Elements in one product. BLAS has threads of its own, and on a busy machine each call waits long for them all.
_PRODUCT = 2**22


def among_themselves(points: np.ndarray, k: int, report: Report) -> tuple[np.ndarray, np.ndarray] | None:
    """The spreads and indices of each point's `k` nearest others, or None if products are too coarse to pick them."""
    n, squares, parts = len(points), np.einsum("nd,nd->n", points, points), []
    for first in range(0, n, step := _PRODUCT // n):
        spreads, indices = _search(points, squares, slice(first, first + step), k)
        if is_unsure(squares[first : first + step], spreads.max(1)).any():
            return None
        parts.append((spreads, indices))
        report(min(first + step, n) / n)
    spreads, indices = map(np.concatenate, zip(*parts, strict=True))
    return spreads, indices


def _search(points: np.ndarray, squares: np.ndarray, own: slice, k: int) -> tuple[np.ndarray, np.ndarray]:
    queries = points[own]
    products = queries @ points.T
    np.fill_diagonal(products[:, own], -np.inf)

    def nearest(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        # The query's own square would add the same to all its candidates.
        picked = np.argpartition(squares / 2 - products[rows], k - 1)[:, :k].astype(np.int32)
        offsets = points.take(picked, 0)
        offsets -= queries[rows, None]
        return np.einsum("qkd,qkd->qk", offsets, offsets), picked

    return _host.map_rows(nearest, len(queries), _host.BLOCK // max(len(points), k * points.shape[1]))
