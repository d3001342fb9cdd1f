import math

import numpy as np

from tests.ops.records._record import FLOAT, Record, factors, values
from tests.ops.records._slices import largest, soft_largest
from tests.ops.records._windows import windows


def _pooled(combine):
    def reference(x, window_shape, strides=None, padding="VALID", dilation=None, **options):
        rank = len(window_shape)
        shape, found = windows(x.shape[-1 - rank : -1], window_shape, strides, padding, dilation)
        result = np.zeros((*x.shape[: -1 - rank], *shape, x.shape[-1]), float if combine is _mean else x.dtype)
        for position, taps in found:
            if taps:
                stack = np.stack([x[..., *place, :] for _, place in taps])
                result[..., *position, :] = combine(stack, math.prod(window_shape), **options)
        return result

    return reference


def _mean(stack, taps, count_include_pad=True, divisor=None):
    return stack.sum(0) / (divisor or (taps if count_include_pad else len(stack)))


def _norm(stack, taps, p=2):
    return (abs(stack) ** p).sum(0) ** (1 / p)


REFERENCES = {
    "max_pool": _pooled(lambda stack, taps, ties=None: largest(stack)),
    "avg_pool": _pooled(_mean),
    "pnorm_pool": _pooled(_norm),
}


_BAD = (
    ({"window_shape": 2}, "window_shape must hold a size for each of 1 to 3"),
    ({"window_shape": (2, 0)}, "window_shape must hold a positive integer"),
    ({"strides": (1, 1, 1)}, "strides must hold a positive integer for each of 2"),
    ({"dilation": 0}, "dilation must hold"),
    ({"padding": "FULL"}, "padding must be 'VALID', 'SAME'"),
    ({"padding": ((1, 1),)}, "pair for each of 2"),
    ({"padding": -1}, "padding must be 0 or more"),
    ({0: values(4, 2)}, "x must have rank 3"),
)
# Where the taps, and the windows over one input, are no longer written out.
_LARGE = tuple(
    {0: values(1, 9, 9, 1), "window_shape": shape, "strides": strides, "padding": ((1, 2), (2, 0))}
    for shape, strides in [((7, 7), 1), ((7, 8), 1), ((8, 8), (3, 2))]
)
_LONG = {0: factors(1, 60, 1), "window_shape": (51,), "strides": 1, "padding": "VALID"}


def _pool(name, options=(), bad=(), edges=_LARGE, **fields):
    options = {"window_shape": (3, 2), "strides": (2, 1), "padding": "SAME", **dict(options)}
    fields = {"bad": _BAD + bad, "edges": edges, **fields}
    return Record(name, REFERENCES[name], (values(4, 5, 3, 1),), options, **fields)


RECORDS = (
    _pool(
        "max_pool",
        smooth=_pooled(lambda stack, taps: soft_largest(stack)),
    ),
    _pool(
        "max_pool",
        {"ties": "first"},
        (({"ties": "last"}, "ties must be"),),
        label="first",
        smooth=_pooled(lambda stack, taps, ties: soft_largest(stack)),
    ),
    _pool(
        "avg_pool",
        {"count_include_pad": False},
        (({"divisor": 0}, "divisor must be 1 or more"),),
        edges=(*_LARGE, _LONG, {"divisor": 1}, {"divisor": 4}),
        floats_only=True,
    ),
    _pool(
        "pnorm_pool",
        {"p": 3},
        (({"p": 0.5}, "p must be 1 or more"), ({"p": np.inf}, "p must be finite")),
        edges=(*_LARGE, {"p": 1.5}, {"p": 2}),
        dtypes=FLOAT,
    ),
)
