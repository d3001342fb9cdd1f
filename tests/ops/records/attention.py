import numpy as np

from tests.ops.records._record import FLOAT, Record, values


def attention(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    logit_cap=None,
):
    """One query at a time, which reads only the keys that it sees."""
    (batch, queries, heads, features), (keys, key_heads) = query.shape, key.shape[1:3]
    i, j = np.ogrid[:queries, :keys]
    left, right = np.broadcast_to(np.inf if local_window_size is None else local_window_size, 2)
    seen = np.ones((batch, heads, queries, keys), bool) & (i - left <= j) & (j <= i + (0 if is_causal else right))
    seen &= True if mask is None else mask
    for places, lengths in ((i, query_seq_lengths), (j, key_value_seq_lengths)):
        seen &= True if lengths is None else places < lengths[:, None, None, None]
    if segment_ids is not None:
        seen &= (segment_ids[:, None, :, None] == segment_ids[:, None, None]) & (segment_ids[:, None, None] >= 0)
    bias = np.broadcast_to(0 if bias is None else bias, seen.shape)
    out = np.zeros((batch, queries, heads, value.shape[-1]))
    for b, n, t in zip(*np.nonzero(seen.any(-1)), strict=True):
        own = b, seen[b, n, t], n // (heads // key_heads)
        scores = key[own] @ query[b, t, n] * (features**-0.5 if scale is None else scale)
        scores = (logit_cap * np.tanh(scores / logit_cap) if logit_cap else scores) + bias[b, n, t, own[1]]
        weights = np.exp(scores - scores.max())
        out[b, t, n] = weights @ value[own] / weights.sum()
    return out


def _arrays(batch, queries, keys, heads, key_heads, features=2):
    key, value = values(2, batch, keys, key_heads, features) / 4
    return values(batch, queries, heads, features) / 4, key, value


_SHARED = {"dtypes": FLOAT, "smooth_at_zero": True, "fixed_sizes": (2,)}
_MASK = np.array([[1, 1, 0], [0, 0, 0], [1, 0, 1]], bool)

RECORDS = (
    Record(
        "dot_product_attention",
        attention,
        _arrays(4, 3, 3, 1, 1),
        {"is_causal": True},
        bad=(
            ({0: values(3, 2)}, "query must have rank 3"),
            ({1: values(4, 3, 1, 3)}, r"key must have shape \(4, keys, heads, 2\)"),
            ({1: values(3, 1, 2)}, "key must have shape"),
            ({2: values(4, 2, 1, 2)}, "value must have shape"),
            (dict.fromkeys((1, 2), values(4, 3, 2, 2)), "heads that divides"),
            ({"bias": values(2, 3)}, "bias must broadcast"),
            ({"mask": np.ones((4, 3, 3), bool)}, "mask must broadcast"),
            ({"query_seq_lengths": np.ones(3, int)}, "query_seq_lengths must have shape"),
            ({"segment_ids": np.ones(3, int)}, "segment_ids must have shape"),
            ({"local_window_size": (1, 2, 3)}, "local_window_size must be one size or a pair"),
            ({"local_window_size": -1}, "local_window_size must be 0 or more"),
            ({"query_offset": np.ones(3, int)}, "query_offset must have shape"),
            ({"segment_ids": (np.ones((4, 3), int), np.ones((4, 2), int))}, "one for each key"),
            ({"sinks": values(2)}, r"sinks must have shape \(1,\)"),
            ({"score_mod": lambda *_: lambda score, *_: score[None]}, "gives one number"),
            ({"axis_name": "ring"}, "axis_name must name an axis"),
            ({"scale": np.inf}, "scale must be a finite number"),
            ({"logit_cap": 0}, "logit_cap must be finite and above 0"),
            ({"dropout_rate": 1.5}, "dropout_rate must be from 0 to 1"),
            ({"dropout_rate": 0.5}, "dropout_key must be given"),
            ({"precision": "exact"}, "precision must be one that"),
            ({"implementation": "triton"}, "implementation must be None"),
            ({"implementation": "cudnn"}, "'cudnn' needs inputs of bfloat16 or float16"),
        ),
        edges=(dict(enumerate(np.sin(_arrays(1, 513, 513, 1, 1, 1)))),),
        split=(0, 1, 2),
        **_SHARED,
    ),
    Record(
        "flax_attention",
        attention,
        (*_arrays(4, 3, 3, 2, 1), values(2, 1, 3), _MASK),
        bad=(
            ({"dropout_rate": 0.5}, "dropout_rng must be given"),
            ({"module": object()}, "module must be None"),
        ),
        split=(0, 1, 2),
        **_SHARED,
    ),
)
