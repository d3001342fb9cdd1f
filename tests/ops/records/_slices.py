"""What the records of the ops along axes share."""

import math

import numpy as np
from scipy.special import logsumexp

from tests.ops.records._record import Record, Timed, normal, values

NO_AXIS = (({"axis": 2}, r"axis must be in \[-2, 2\)"),)


def axes_of(x, axis):
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(int(a) % x.ndim for a in np.atleast_1d(axis)))


def slices(x, axes):
    """`x` with the elements of each slice along one last axis."""
    kept = [i for i in range(x.ndim) if i not in axes]
    return x.transpose(*kept, *axes).reshape(*(x.shape[i] for i in kept), int(np.prod([x.shape[i] for i in axes])))


def over_slices(combine):
    def reference(x, axis=None, keepdims=False, **options):
        axes = axes_of(x, axis)
        rows = slices(x, axes)
        result = np.array([combine(rows[i], **options) for i in np.ndindex(rows.shape[:-1])], x.dtype)
        return np.expand_dims(result.reshape(rows.shape[:-1]), axes if keepdims else ())

    return reference


def largest(v):
    return v.max(0) if len(v) else -np.inf


def soft_largest(v):
    """It has the slopes of the true maximum where values are well apart, and shares them evenly at a tie."""
    return 1e-3 * logsumexp(v * 1e3, axis=0) if len(v) else -np.inf


def square(fill=normal, **options):
    """The timed case of an op along the rows of a square matrix."""
    return lambda rng, elements: ([fill(rng, *[math.isqrt(elements)] * 2)], {"axis": 1, **options})


def by_rows(plain, peer, fill=normal, arithmetic=True, **more):
    return Timed(square(fill), plain, peer, arithmetic=arithmetic, **more)


def reduction(name, combine, *timed, options=(), bad=(), smooth=None, **fields):
    bad += (({"axis": 3}, r"axis must be in \[-3, 3\)"), ({"axis": (0, -3)}, "at most once"))
    options, smooth = {"axis": (1, -1), **dict(options)}, smooth and over_slices(smooth)
    return Record(
        name, over_slices(combine), (values(4, 2, 3),), options, timed=timed, bad=bad, smooth=smooth, **fields
    )


def extreme(name, combine, *timed, **fields):
    """A reduction by `combine(largest, v)`."""
    return reduction(
        name,
        lambda v, **options: combine(largest, v, **options),
        *timed,
        smooth=lambda v, **options: combine(soft_largest, v, **options),
        **fields,
    )
