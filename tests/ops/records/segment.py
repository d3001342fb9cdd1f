from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from tests.ops.records._indexed import IDS, PADDED_IDS, addresses, groups, many_ids, peer_reduce, rows
from tests.ops.records._record import FLOAT, Record, Timed, factors, near_one, normal, values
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


def _plain_mean(x, i, num_segments, power=1):
    total, sizes = (jax.ops.segment_sum(part, i, num_segments) for part in (x, jnp.ones((len(i), 1))))
    return total / jnp.maximum(sizes, 1) ** power


def _plain_exponentials(x, i, num_segments, softmax):
    peak = jax.ops.segment_max(jax.lax.stop_gradient(x), i, num_segments)
    terms = jnp.exp(x - peak[i])
    total = jax.ops.segment_sum(terms, i, num_segments)
    return terms / total[i] if softmax else peak + jnp.log(total)


def _peer_sum(x, i, num_segments):
    return x.new_zeros(num_segments, x.shape[1]).index_add(0, i, x)


def _peer_mean(x, i, num_segments, power=1):
    return _peer_sum(x, i, num_segments) / _peer_sum(x.new_ones(len(i), 1), i, num_segments).clamp(min=1) ** power


def _peer_reduce(x, i, num_segments, how):
    return peer_reduce(x.new_full((num_segments, x.shape[1]), float(how == "prod")), i, x, how, how == "prod")


def _peer_exponentials(x, i, num_segments, softmax):
    peak = _peer_reduce(x.detach(), i, num_segments, "amax")
    terms = (x - peak.index_select(0, i)).exp()
    total = _peer_sum(terms, i, num_segments)
    return terms / total.index_select(0, i) if softmax else peak + total.log()


def _deviation(data, ids, num_segments, power, ddof=0, fill_value=None):
    def combine(stack):
        return stack.var(0, ddof=ddof) ** power if len(stack) > 1 else 0 * stack[0]

    return _over_segments(combine)(data, ids, num_segments, fill_value)


def _plain_deviation(x, i, num_segments, power):
    return _plain_mean((x - _plain_mean(x, i, num_segments)[i]) ** 2, i, num_segments) ** power


def _peer_deviation(x, i, num_segments, power):
    return _peer_mean((x - _peer_mean(x, i, num_segments).index_select(0, i)) ** 2, i, num_segments) ** power


def _timed(plain, peer, fill=normal, **fields):
    def case(rng, elements):
        table, ids, data = rows(rng, elements, fill)
        return [data, ids], {"num_segments": len(table)}

    return Timed(case, plain, peer, **fields)


def _both(plain, peer, arithmetic=False, **options):
    return _timed(partial(plain, **options), partial(peer, **options), arithmetic=arithmetic)


def _segment(name, reference, timed, **fields):
    bad = (({1: IDS[:7]}, r"segment_ids must have shape \(8,\)"), ({"num_segments": -1}, "num_segments must be 0"))
    fields = {"timed": (timed,), "bad": bad, "padding": PADDED_IDS, "split": (0, 1), **fields}
    return Record(name, reference, (values(8, 2), IDS), {"num_segments": 4}, **fields)


# Where a sum is split into lanes, and beyond which it looks for crowds.
_MANY = tuple({0: factors(count, 2), 1: many_ids(count, 4)} for count in (1023, 1024))

RECORDS = (
    _segment(
        "segment_sum",
        _over_segments(partial(np.sum, axis=0)),
        _timed(jax.ops.segment_sum, _peer_sum),
        edges=_MANY,
        namesake=jnp.cumsum,
    ),
    _segment("segment_mean", _over_segments(partial(np.mean, axis=0)), _timed(_plain_mean, _peer_mean), dtypes=FLOAT),
    _segment(
        "segment_sqrt_n",
        _over_segments(lambda stack: stack.sum(0) / np.sqrt(len(stack))),
        _both(_plain_mean, _peer_mean, power=0.5),
        dtypes=FLOAT,
    ),
    _segment(
        "segment_variance",
        partial(_deviation, power=1),
        _both(_plain_deviation, _peer_deviation, arithmetic=True, power=1),
        dtypes=FLOAT,
        edges=({"ddof": 1}, _MANY[1]),
        smooth_at_zero=True,
    ),
    _segment(
        "segment_stdev",
        partial(_deviation, power=0.5),
        _both(_plain_deviation, _peer_deviation, arithmetic=True, power=0.5),
        dtypes=FLOAT,
        edges=({"ddof": 1},),
    ),
    _segment(
        "segment_prod",
        _over_segments(partial(np.prod, axis=0), 1),
        _timed(jax.ops.segment_prod, partial(_peer_reduce, how="prod"), near_one, autodiff=False),
        namesake=jnp.cumprod,
        edges=_MANY[1:],
        smooth_at_zero=True,
    ),
    _segment(
        "segment_max",
        _over_segments(largest),
        _timed(jax.ops.segment_max, partial(_peer_reduce, how="amax"), arithmetic=True),
        smooth=_over_segments(soft_largest),
    ),
    _segment(
        "segment_min",
        _over_segments(lambda stack: -largest(-stack)),
        _timed(jax.ops.segment_min, partial(_peer_reduce, how="amin"), arithmetic=True),
        smooth=_over_segments(lambda stack: -soft_largest(-stack)),
    ),
    _segment(
        "segment_logsumexp",
        _logsumexp,
        _both(_plain_exponentials, _peer_exponentials, arithmetic=True, softmax=False),
        dtypes=FLOAT,
        edges=_MANY[1:],
    ),
    _segment(
        "segment_softmax",
        _softmax,
        _both(_plain_exponentials, _peer_exponentials, arithmetic=True, softmax=True),
        dtypes=FLOAT,
        edges=_MANY[1:],
    ),
)
