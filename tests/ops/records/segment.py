from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from tests.ops.records._indexed import IDS, PADDED_IDS, addresses, groups, many_ids
from tests.ops.records._record import FLOAT, Record, factors, values
from tests.ops.records._slices import largest, soft_largest


def _over_segments(combine, empty=0):
    def reference(data, ids, num_segments, fill_value=None):
        fill = empty if fill_value is None else fill_value
        result = np.full((num_segments, *data.shape[ids.ndim :]), fill, data.dtype)
        for address, group in groups(ids[..., None], data, result.shape).items():
            result[address] = combine(np.stack(group))
        return result

    return reference


_logsumexp = _over_segments(partial(logsumexp, axis=0), -np.inf)


def _softmax(data, ids, num_segments):
    totals, result = _logsumexp(data, ids, num_segments), np.zeros_like(data)
    for position, address in addresses(ids[..., None], totals.shape):
        result[position] = np.exp(data[position] - totals[address])
    return result


def _deviation(data, ids, num_segments, power, ddof=0, fill_value=None):
    def combine(stack):
        return stack.var(0, ddof=ddof) ** power if len(stack) > 1 else 0 * stack[0]

    return _over_segments(combine)(data, ids, num_segments, fill_value)


def _segment(name, reference, **fields):
    bad = (({1: IDS[:7]}, r"segment_ids must have shape \(8,\)"), ({"num_segments": -1}, "num_segments must be 0"))
    fields = {"bad": bad, "padding": PADDED_IDS, "split": (0, 1), **fields}
    return Record(name, reference, (values(8, 2), IDS), {"num_segments": 4}, **fields)


# Where a sum is split into lanes, and beyond which it looks for crowds.
_MANY = tuple({0: factors(count, 2), 1: many_ids(count, 4)} for count in (1023, 1024))

RECORDS = (
    _segment(
        "segment_sum",
        _over_segments(partial(np.sum, axis=0)),
        edges=_MANY,
        namesake=jnp.cumsum,
    ),
    _segment("segment_mean", _over_segments(partial(np.mean, axis=0)), dtypes=FLOAT),
    _segment(
        "segment_sqrt_n",
        _over_segments(lambda stack: stack.sum(0) / np.sqrt(len(stack))),
        dtypes=FLOAT,
    ),
    _segment(
        "segment_variance",
        partial(_deviation, power=1),
        dtypes=FLOAT,
        edges=({"ddof": 1}, _MANY[1]),
        smooth_at_zero=True,
    ),
    _segment(
        "segment_stdev",
        partial(_deviation, power=0.5),
        dtypes=FLOAT,
        edges=({"ddof": 1},),
    ),
    _segment(
        "segment_prod",
        _over_segments(partial(np.prod, axis=0), 1),
        namesake=jnp.cumprod,
        edges=_MANY[1:],
        smooth_at_zero=True,
    ),
    _segment(
        "segment_max",
        _over_segments(largest),
        smooth=_over_segments(soft_largest),
    ),
    _segment(
        "segment_min",
        _over_segments(lambda stack: -largest(-stack)),
        smooth=_over_segments(lambda stack: -soft_largest(-stack)),
    ),
    _segment(
        "segment_logsumexp",
        _logsumexp,
        dtypes=FLOAT,
        edges=_MANY[1:],
    ),
    _segment(
        "segment_softmax",
        _softmax,
        dtypes=FLOAT,
        edges=_MANY[1:],
    ),
)
