"""What the records of the ops along axes share."""

import numpy as np
from scipy.special import logsumexp

from tests.ops.records._record import Record, values

NO_AXIS = (({"axis": 2}, r"axis must be in \[-2, 2\)"),)


def axes_of(x, axis):
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(int(a) % x.ndim for a in np.atleast_1d(axis)))


def slices(x, axes):
    """`x` with the elements of each slice along one last axis."""
    kept = [i for i in range(x.ndim) if i not in axes]
    return x.transpose(*kept, *axes).reshape(*(x.shape[i] for i in kept), int(np.prod([x.shape[i] for i in axes])))


def over_slices(combine, name):
    def reference(x, axis=None, keepdims=False, where=None, **options):
        axes = axes_of(x, axis)
        rows, present = (slices(y, axes) for y in (x, np.broadcast_to(True if where is None else where, x.shape)))
        # What a mask leaves empty is 0, unless a product or a logarithm has its own identity.
        zero = where is not None and name not in ("reduce_prod", "reduce_logsumexp") and options.get("op") != "prod"
        kept = (rows[i][present[i]] for i in np.ndindex(rows.shape[:-1]))
        result = np.array([0 if zero and not len(row) else combine(row, **options) for row in kept], x.dtype)
        return np.expand_dims(result.reshape(rows.shape[:-1]), axes if keepdims else ())

    return reference


def largest(v):
    return v.max(0) if len(v) else -np.inf


def soft_largest(v):
    """It has the slopes of the true maximum where values are well apart, and shares them evenly at a tie."""
    return 1e-3 * logsumexp(v * 1e3, axis=0) if len(v) else -np.inf


def reduction(name, combine, options=(), bad=(), smooth=None, **fields):
    bad += (({"axis": 3}, r"axis must be in \[-3, 3\)"), ({"axis": (0, -3)}, "at most once"))
    bad += (({"where": np.ones(2, bool)}, "where must broadcast"),)
    options, smooth = {"axis": (1, -1), **dict(options)}, smooth and over_slices(smooth, name)
    return Record(name, over_slices(combine, name), (values(4, 2, 3),), options, bad=bad, smooth=smooth, **fields)


def extreme(name, combine, **fields):
    """A reduction by `combine(largest, v)`."""
    return reduction(
        name,
        lambda v, **options: combine(largest, v, **options),
        smooth=lambda v, **options: combine(soft_largest, v, **options),
        **fields,
    )
