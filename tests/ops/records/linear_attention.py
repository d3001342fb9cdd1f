import numpy as np

from tests.ops.records._record import FLOAT, Record, values
from tests.ops.records.mamba import _real_steps


def delta_rule(query, key, value, beta, log_decay=None, initial=None, segment_ids=None, initial_id=None, scale=None):
    """With a `beta` of None, it is linear attention."""
    *batch, _, heads, features = value.shape
    query, key = (np.repeat(x, heads // max(x.shape[-2], 1), -2) for x in (query, key))
    gates = np.exp(0.0 if log_decay is None else log_decay)
    gates = np.broadcast_to(gates if gates.ndim == value.ndim else gates[..., None], key.shape)
    out, final = np.zeros(value.shape), np.zeros((*batch, heads, key.shape[-1], features))
    for row, steps in _real_steps(value.shape[:-2], segment_ids, initial_id):
        state = final[row] if initial is None else initial[row]
        for at, fresh in steps:
            state, update = np.zeros(state.shape) if fresh else gates[at][..., None] * state, value[at]
            if beta is not None:
                recalled = np.einsum("hk,hkv->hv", key[at], state)
                update = np.broadcast_to(beta, value.shape[:-1])[at][:, None] * (update - recalled)
            state = state + np.einsum("hk,hv->hkv", key[at], update)
            out[at] = np.einsum("hk,hkv->hv", query[at], state)
        final[row] = state
    return out * (max(key.shape[-1], 1) ** -0.5 if scale is None else scale), final


def linear_attention(query, key, value, *rest, **options):
    return delta_rule(query, key, value, None, *rest, **options)


_IDS = np.array([[0, 0, 1], [2, -1, 2], [-1, 3, 4], [5, 5, 5]])
_BAD = (
    ({0: values(3, 2)}, "query must have rank 3 or more"),
    ({1: values(4, 3, 1, 3)}, "key must have shape .* .that of query."),
    ({2: values(4, 2, 2, 2)}, "value must have the batch and the length of query"),
    ({0: values(4, 3, 3, 2), 1: values(4, 3, 3, 2)}, "value must have a multiple of the 3 heads of query"),
    ({3: values(5)}, r"must broadcast to shape \(4, 3, 2\)"),
    ({"scale": np.inf}, "scale must be a finite number"),
)


def _record(reference, gates, label="", **more):
    def long(length):
        arrays = (rng.standard_normal((1, length, *x.shape[2:])) / 2 for x in given[:3])
        return dict(enumerate([*arrays, *(np.resize(x, (1, length, *x.shape[2:])) for x in gates)]))

    rng, shapes = np.random.default_rng(0), [(4, 3, 1, 2), (4, 3, 1, 2), (4, 3, 2, 2)]
    given = (values(*shapes[0]), values(*shapes[1])[::-1] / 4, values(*shapes[2]), *gates)
    return Record(
        reference.__name__,
        lambda *arrays, **options: reference(*arrays, **options)[0],
        (*given, *more.values()),
        label=label,
        keywords=tuple(more),
        output=0,
        dtypes=FLOAT,
        bad=(({len(given): values(4, 2, 2)}, r"initial must have shape \(4, 2, 2, 2\)"),) if more else _BAD,
        edges=() if more else (long(1), long(300)),
        split=tuple(range(len(given) + len(more))),
        fixed_sizes=(2,),
        smooth_at_zero=True,
    )


_BETA, _BY_HEAD, _BY_FEATURE = abs(values(4, 3, 2)) / 2, -abs(values(4, 3, 2)) / 4, -abs(values(4, 3, 2, 2)) / 4
_PACKED = {"initial": values(4, 2, 2, 2), "segment_ids": _IDS}

RECORDS = (
    _record(linear_attention, [_BY_HEAD]),
    _record(delta_rule, [_BETA, _BY_HEAD]),
    _record(delta_rule, [_BETA, _BY_FEATURE], "by feature, in documents", **_PACKED),
)
