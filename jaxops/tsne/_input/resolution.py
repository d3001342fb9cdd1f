"""Notices rows that float32 cannot tell apart once the table is centred."""

import numpy as np

from jaxops._core import convert
from jaxops.tsne._input import checks
from jaxops.tsne._types import Dense, Table, is_sparse

# Rows blur that lie within 16 times float32's rounding of each other. A few such are near copies; more are a group.
_BLUR = 2.0**-20
_GROUP = 10
_MAX_COMPARED = 200


def warn_if_blurred(op: str, x: Table, sizes: Dense) -> None:
    """`sizes` are the rows' largest distances from the centre in any column, so rows that blur have nearly the same.

    The rows at ranks 1, 2, 4, ... by size are looked at, which finds any group that outnumbers the rows beyond it.
    """
    if convert.is_traced(x, sizes):
        return
    sizes = np.asarray(sizes, np.float64)
    for row in np.argsort(-sizes)[2 ** np.arange(len(sizes).bit_length()) - 1]:
        radius = _BLUR * sizes[row]
        if len(alike := np.flatnonzero(abs(sizes - sizes[row]) <= radius)[:_MAX_COMPARED]) <= _GROUP:
            continue
        apart = abs(x[alike] - x[np.full_like(alike, row)]).max(1)
        apart = apart.toarray() if is_sparse(apart) else np.asarray(apart)
        if len(np.unique(apart[(apart > 0) & (apart <= radius)])) >= _GROUP:
            checks.warn(
                f"{op}: row {row} of x and its neighbours lie a million times as far from the centre as from each "
                "other, so float32 blurs their distances; move that group closer, or pass precomputed distances"
            )
            return
