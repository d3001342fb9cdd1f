from functools import partial

import numpy as np

from tests.ops.records._indexed import IDS, PADDED_IDS, PADDED_PAIRS, PAIRS, groups, many_ids
from tests.ops.records._record import ANY, NUMERIC, Record, factors, values
from tests.ops.records._slices import largest, soft_largest

_total = partial(np.sum, axis=0)


def _combined(combine, nd=False):
    def reference(x, indices, updates):
        result = x.copy()
        for address, group in groups(indices if nd else indices[..., None], updates, x.shape).items():
            result[address] = combine(np.stack([x[address], *group]))
        return result

    return reference


def _subtract(stack):
    return stack[0] - _total(stack[1:])


def _divide(stack):
    quotient = stack[0]
    for divisor in stack[1:]:
        quotient = quotient / divisor if stack.dtype.kind == "f" else np.where(divisor, np.trunc(quotient / divisor), 0)
    return quotient


# Where a sum is split into lanes, and where only the rows that have updates are read.
_MANY = tuple({1: many_ids(count, 4), 2: factors(count, 2)} for count in (1023, 1024))
_FEW = tuple({0: values(slots, 2) * 1.03125} for slots in (32, 33, 512, 513))


def _rows(name, combine, *, smooth=None, dtypes=NUMERIC, **fields):
    return Record(
        name,
        _combined(combine),
        (values(4, 2) * 1.03125, IDS, values(8, 2)),
        smooth=smooth and _combined(smooth),
        dtypes=dtypes,
        bad=(({2: values(2, 8)}, r"updates must have shape \(8, 2\)"), ({0: values()}, "x must have rank 1")),
        padding=PADDED_IDS,
        split=(1, 2),
        **fields,
    )


def _slices(name, combine, **fields):
    return Record(
        name,
        _combined(combine, nd=True),
        (values(2, 2, 2), PAIRS, values(8, 2)),
        bad=(({2: values(8)}, r"updates must have shape \(8, 2\)"), ({1: np.zeros((8, 4), int)}, "at most 3")),
        padding=PADDED_PAIRS,
        split=(1, 2),
        fixed_sizes=(2,),
        **{"dtypes": NUMERIC, **fields},
    )


RECORDS = (
    _rows("scatter_add", _total, edges=_MANY),
    _rows(
        "scatter_sub",
        _subtract,
        edges=_MANY,
    ),
    _rows(
        "scatter_mul",
        partial(np.prod, axis=0),
        edges=_FEW[2:],
        smooth_at_zero=True,
    ),
    _rows(
        "scatter_div",
        _divide,
        edges=_FEW[3:],
    ),
    _rows(
        "scatter_max",
        largest,
        smooth=soft_largest,
        dtypes=ANY,
        edges=tuple({0: values(slots, 2) * 1.03125} for slots in (8, 9, 513)),
    ),
    _rows(
        "scatter_min",
        lambda stack: -largest(-stack),
        smooth=lambda stack: -soft_largest(-stack),
        dtypes=ANY,
    ),
    _rows(
        "scatter_upd",
        lambda stack: stack[-1],
        dtypes=ANY,
        edges=_FEW,
    ),
    _slices("scatter_nd_add", _total),
    _slices(
        "scatter_nd_sub",
        _subtract,
    ),
    _slices(
        "scatter_nd_update",
        lambda stack: stack[-1],
        dtypes=ANY,
        edges=({0: values(2, 256, 2)}, {0: values(2, 257, 2)}),
    ),
    Record(
        "scatter_nd",
        lambda indices, updates, shape: _combined(_total, nd=True)(np.zeros(shape, updates.dtype), indices, updates),
        (PAIRS, values(8, 3)),
        {"shape": lambda indices, updates: (2, 2, updates.shape[1])},
        dtypes=NUMERIC,
        bad=(({"shape": (2, 2)}, r"updates must have shape \(8,\)"),),
        padding=PADDED_PAIRS,
        split=(0, 1),
        fixed_sizes=(2,),
    ),
)
