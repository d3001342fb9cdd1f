import numpy as np

from tests.ops.records._record import FLOAT, Record, factors, values
from tests.ops.records._windows import each, windows

NHWC = ("NHWC", "HWIO", "NHWC")


def reference(x, kernel, strides=None, padding="SAME", dilation=None, groups=1):
    *sizes, inputs, outputs = kernel.shape
    batch = x.shape[: -1 - len(sizes)]
    shape, found = windows(x.shape[len(batch) : -1], sizes, strides, padding, dilation)
    result = np.zeros((*batch, *shape, outputs))
    for position, taps in found:
        for tap, place in taps:
            rows, matrices = x[..., *place, :].reshape(*batch, groups, inputs), kernel[tap].reshape(inputs, groups, -1)
            result[..., *position, :] += np.einsum("...gi,igo->...go", rows, matrices).reshape(*batch, outputs)
    return result


def _dilated(x, steps):
    steps = each(steps, x.ndim - 2)
    lengths = ((length - 1) * step + 1 for length, step in zip(x.shape[1:-1], steps, strict=True))
    result = np.zeros((len(x), *lengths, x.shape[-1]))
    result[:, *(slice(None, None, step) for step in steps)] = x
    return result


def _transposed(x, kernel, strides, padding):
    """With the padding of a kernel of 4 and a stride of 2, if it is not in numbers."""
    return reference(_dilated(x, strides), kernel, 1, [(2, 2)] * 2 if padding == "SAME" else padding)


def _general(x, kernel, window_strides, padding, lhs_dilation=None, feature_group_count=1):
    x, kernel = _dilated(np.moveaxis(x, 1, -1), lhs_dilation), np.moveaxis(kernel, (0, 1), (-1, -2))
    return np.moveaxis(reference(x, kernel, window_strides, padding, None, feature_group_count), -1, 1)


def _conv(label, kernel, options, **fields):
    arrays = values(4, 5, 3, 2) / 4, values(*kernel) / 4
    return Record("conv", reference, arrays, options, label=label, fixed_sizes=(2, 3), **_SMOOTH, **fields)


_SMOOTH = {"dtypes": FLOAT, "smooth_at_zero": True}
_BAD = (
    ({1: values(3, 2, 3, 2)}, "x must have 3 channels, as kernel takes 3"),
    ({1: values(3, 2, 1, 3), "groups": 2}, "groups must divide the 3 output channels"),
    ({1: values(2, 2)}, "kernel must have rank 3"),
    ({1: np.ones((0, 2, 2, 2))}, "kernel must have 1 or more taps"),
    ({0: values(3, 2)}, "x must have rank 3"),
    ({"groups": 0}, "groups must be 1 or more"),
    ({"strides": (2,)}, "strides must hold a positive integer for each of 2"),
    ({"padding": "CIRCULAR"}, "padding must be 'VALID'"),
    ({"padding": -2}, "padding must leave from 0"),
    ({"precision": "best"}, "precision must be"),
)
# Where the taps, and the windows over one input, are no longer written out.
_LARGE = tuple(
    {0: factors(1, 9, 8, 2), 1: factors(*shape, 1, 2) / 8, "strides": strides}
    for shape, strides in [((7, 7), 1), ((7, 8), 1), ((15, 15), 2)]
)

RECORDS = (
    _conv("dense", (3, 2, 2, 3), {"strides": (2, 1)}, bad=_BAD),
    _conv("pointwise", (1, 1, 2, 3), {"strides": (2, 1)}),
    _conv(
        "depthwise",
        (3, 2, 1, 2),
        {"strides": (2, 1), "groups": 2},
        edges=_LARGE,
    ),
    Record(
        "conv_transpose",
        _transposed,
        (values(4, 3, 2) / 4, values(3, 2, 2) / 4),
        {"strides": (2,), "padding": ((2, 1),)},
        bad=(
            ({1: values(3, 2)}, "rhs must have the rank of lhs"),
            ({"padding": "CAUSAL"}, "padding must be 'SAME', 'VALID'"),
            ({"dimension_numbers": NHWC}, "dimension_numbers must name each of the 3 axes"),
        ),
        **_SMOOTH,
    ),
    Record(
        "conv_general_dilated",
        _general,
        (values(4, 6, 3) / 4, values(2, 3, 3) / 4),
        {"window_strides": (3,), "padding": ((2, 1),), "lhs_dilation": (2,), "feature_group_count": 2},
        bad=(
            ({"padding": "SAME"}, "padding must be in numbers"),
            ({"batch_group_count": 2}, "batch_group_count must divide"),
            ({"dimension_numbers": ((0, 1, 1),) * 3}, "dimension_numbers must name"),
            ({"out_sharding": "batch"}, "out_sharding must be"),
        ),
        fixed_sizes=(2, 3, 6),
        **_SMOOTH,
    ),
)
