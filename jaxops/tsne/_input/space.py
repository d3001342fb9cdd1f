"""Brings data into the float32 space in which neighbours are searched.

Rows are scaled to unit length if the metric is angular, then centred, then scaled by a power of two. Host data go
through this before they are narrowed to float32, which would lose a float64 table's detail under a large offset.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import convert
from jaxops._numerics.basics import ceil_div
from jaxops.tsne import _host
from jaxops.tsne._input import checks, frames, pca, resolution, table
from jaxops.tsne._input.frames import Names
from jaxops.tsne._types import Dense, Table, is_sparse, namespace

METRICS = ("euclidean", "cosine", "correlation", "manhattan")
# Squared distances must stay finite in float32, with room for many columns.
_MAX_OUTLIER = 1e12
_CENTER_SAMPLE = 1024
# NumPy and JAX, or two kinds of device, scale the same row to unit rows that may lie this far apart.
_UNIT_ROUNDING = 2.0**-19
# In float64, all the rows may lie closer than that. No more than this share of their size is put down to rounding.
_MOST_BLUR = 2.0**-10


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """The map from a table's rows to points, which `transform` applies to new rows too.

    Between two points, the *spread* is the Manhattan distance for that metric and the squared Euclidean one otherwise.

    Attributes:
        center: Each column's median. It is 0 for a column that is mostly zeros, so sparse data stay sparse.
        exponent: Centred rows are divided by `2 ** exponent`.
        axes: The principal axes that the points are projected on, or None.
        sparse: Whether the rows are held as a sparse matrix.
        names: The table's columns, if they had names.
        has_blanks: Whether some rows had no direction under an angular metric. Two more columns, which sum to 0, then
            give them one at a right angle to all others.
    """

    metric: str
    center: Dense
    exponent: int | Array
    sparse: bool
    axes: Array | None = None
    names: Names | None = None
    has_blanks: bool = False

    @classmethod
    def fit(
        cls, op: str, x: Table, metric: str, reduce_to: int | None = None, names: Names | None = None
    ) -> tuple["Space", Table]:
        """Return the space for a converted table, and its points."""
        # The mean of a sparse row comes off after the search, which cancels if the row is full and far from 0.
        if is_sparse(x) and metric == "correlation" and x.nnz > 0.9 * x.shape[0] * x.shape[1]:
            x = x.toarray()
        given, blank = _unit_rows(op, table.floats(op, "x", x), metric)
        center = _median(given[:: ceil_div(x.shape[0], _CENTER_SAMPLE)])
        x = _subtract(given, center)
        sizes = _row_sizes(x)
        xp = namespace(sizes)
        ordered = xp.sort(sizes)
        typical = ordered[(len(sizes) + (sizes == 0).sum() - 1) // 2]
        space = cls(metric, center, xp.frexp(typical)[1], is_sparse(x), None, names, blank is not None)
        points = space._scaled(op, x, sizes)
        resolution.warn_if_blurred(op, given, sizes)
        if reduce_to is not None and reduce_to < x.shape[1]:
            space = dataclasses.replace(space, axes=pca.axes(points, reduce_to, space.centers_rows))
        return space, space._finished(points, blank)

    @property
    def centers_rows(self) -> bool:
        """Whether each point's mean has yet to be subtracted, which a sparse matrix could not hold."""
        return self.sparse and self.metric == "correlation"

    @property
    def power(self) -> int:
        """The power of the spread that is proportional to the squared distance."""
        return 1 if self.metric == "euclidean" else 2

    @property
    def blur(self) -> float:
        """The spread that rounding alone may put between a fitted row and its copy."""
        if self.metric not in ("cosine", "correlation"):
            return 0
        return min(_UNIT_ROUNDING / 2.0 ** int(self.exponent), _MOST_BLUR) ** 2

    def points(self, op: str, x: Table, names: Names | None) -> Table:
        if (places := frames.places(op, names, self.names)) is not None:
            x = (x.tocsr() if is_sparse(x) else x)[:, places]
        if x.shape[1] != len(self.center):
            raise ValueError(f"{op}: x must have the {len(self.center)} columns of the fitted data, got {x.shape}")
        if is_sparse(x):
            x = x if self.sparse else x.toarray()
        elif self.sparse:
            import scipy.sparse

            x = scipy.sparse.csr_array(np.asarray(x, np.float64))
        x, blank = _unit_rows(op, table.floats(op, "x", x), self.metric)
        x = _subtract(x, self.center)
        return self._finished(self._scaled(op, x, _row_sizes(x)), blank)

    def distances(self, spreads: Array) -> Array:
        """Convert spreads to the metric's own distances."""
        if self.metric in ("cosine", "correlation"):
            return jnp.ldexp(spreads, 2 * self.exponent - 1)
        return jnp.ldexp(jnp.sqrt(spreads) if self.metric == "euclidean" else spreads, self.exponent)

    def _scaled(self, op: str, x: Table, sizes: Dense) -> Table:
        xp = namespace(sizes)
        with np.errstate(over="ignore"):
            row = checks.first_row(xp.ldexp(sizes, -self.exponent) > _MAX_OUTLIER)
        if row is not None:
            raise ValueError(
                f"{op}: row {row} of x lies over {_MAX_OUTLIER:g} times as far from the centre as a typical row, "
                "too far for float32 distances; remove it or clip its values"
            )
        if is_sparse(x):
            x.data = np.ldexp(x.data, -self.exponent)
            return x.astype(np.float32)
        if xp is np:
            return jax.device_put(np.ldexp(x, -int(self.exponent)).astype(np.float32, copy=False))
        # In two halves, since the whole power of two may not fit the dtype. A JAX array keeps float64, for gradients.
        first, second = (jnp.ldexp(jnp.ones((), x.dtype), -e) for e in (self.exponent // 2, (self.exponent + 1) // 2))
        return x * first * second

    def _finished(self, points: Table, blank: Dense | None) -> Table:
        points = points if self.axes is None else pca.project(points, self.axes)
        if not self.has_blanks:
            return points
        marks = jnp.zeros(points.shape[0], bool) if blank is None else blank
        extra = jnp.ldexp(jnp.outer(marks, jnp.array([0.5**0.5, -(0.5**0.5)], jnp.float32)), -self.exponent)
        if is_sparse(points):
            scipy_sparse = sys.modules["scipy.sparse"]
            return scipy_sparse.hstack([points, scipy_sparse.csr_array(np.asarray(extra))], "csr", np.float32)
        return jnp.concatenate([points, extra], 1)


def _median(x: Table) -> Dense:
    if not is_sparse(x):
        return namespace(x).sort(_host.constant(x), axis=0)[len(x) // 2]
    filled = np.flatnonzero(np.bincount(x.indices, minlength=x.shape[1]) > x.shape[0] // 2)
    center = np.zeros(x.shape[1], x.dtype)
    center[filled] = _median(x[:, filled].toarray())
    return center


def _subtract(x: Table, center: Dense) -> Table:
    if not is_sparse(x):
        with np.errstate(over="ignore"):
            return x - (center if isinstance(x, jax.Array) else np.asarray(center))
    csr = sys.modules["scipy.sparse"].csr_array
    return x - csr(np.ones((x.shape[0], 1), x.dtype)) @ csr(center[None])


def _row_sizes(x: Table) -> Dense:
    if is_sparse(x):
        return abs(x).max(1).toarray().ravel()
    x = _host.constant(x)
    return namespace(x).maximum(x.max(1), -x.min(1))


def _unit_rows(op: str, x: Table, metric: str) -> tuple[Table, Dense | None]:
    """Half the squared distance between unit rows is their cosine distance; if centred, their correlation distance.

    Also returns which rows have no direction and become zeros, if there may be any.
    """
    if metric not in ("cosine", "correlation"):
        return x, None
    sizes = _row_sizes(x)
    if metric == "cosine":
        blank, kind = sizes == 0, "all zeros"
    else:
        spans = x.max(1) - x.min(1)
        blank, kind = (spans.toarray().ravel() if is_sparse(spans) else spans) == 0, "constant"
    if (row := checks.first_row(blank)) is not None:
        others = f", as are {count - 1:,} more" if (count := int(blank.sum())) > 1 else ""
        checks.warn(f"{op}: row {row} of x is {kind}{others}; its {metric} distance from other rows is taken to be 1")
    scales = namespace(sizes).where(blank, np.inf, sizes)
    if is_sparse(x):
        lengths = np.diff(x.indptr)
        x.data = x.data / np.repeat(scales, lengths).astype(np.float64)
        squares = (x * x).sum(1) - (x.sum(1) ** 2 / x.shape[1] if metric == "correlation" else 0)
        x.data /= np.repeat(np.sqrt(squares + blank), lengths)
    else:
        x = x / scales[:, None]
        x = x - x.mean(1, keepdims=True) if metric == "correlation" else x
        x = x / namespace(x).sqrt((x * x).sum(1, keepdims=True) + blank[:, None])
    return x, blank if row is not None or convert.is_traced(blank) else None
