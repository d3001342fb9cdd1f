"""Calls of every differentiable op: those of the records, and more, until each option has been set.

`python -m benchmarks.gradcheck.audit --also tests.gradcheck.op_calls` runs the gradient checker on them.
"""

import inspect
from collections.abc import Iterator

import jax
import numpy as np

import jaxops
from benchmarks.gradcheck.cases import Call
from tests.ops.records import RECORDS
from tests.ops.records._record import Record, values
from tests.ops.records.linalg import symmetric

EVERY_CHECK = {"forward": True, "jit": True, "vmap": True}
# Parameters that accept nothing but their default, or need an explicit mesh.
NOT_SET = {"module", "qk_attn_weights_einsum", "attn_weights_value_einsum", "out_sharding"}
_OF_SYMMETRIC = {"matrix_function", "sqrtm"}


def _mask(x, *others):
    return np.arange(x.size).reshape(x.shape) % 5 != 1


# What an option is set to, in the second call of any op that has it. A function is called with the op's arrays.
COMMON = {
    "keepdims": True,
    "where": _mask,
    "dtype": "float32",
    "check_indices": True,
    "fill_value": -1.0,
    "ddof": 1,
    "offset": 1,
    "eps": 1e-3,
    "precision": "highest",
    "preferred_element_type": "float32",
}
_WINDOWS = {"dilation": (2, 1), "strides": None, "padding": "VALID", "window_shape": (2, 2)}
_DROPOUT = {"dropout_rate": 0.25, "is_causal": True}
_PATTERNS = {
    "query_offset": np.array([0, 1, 2, -1]),
    "sinks": lambda query, *_: values(query.shape[-2]),
    "score_mod": lambda *_: lambda score, b, h, q, k: jax.numpy.tanh(score) + (q - k) / 2,
    "mask_mod": lambda *_: lambda b, h, q, k: k != 1,
}
_PACKED = {"segment_ids": lambda x, *_: np.arange(x.shape[1]) // 2, "initial_id": np.array([0, 1, -1, 0])}
# The further calls of particular ops. An integer key replaces an array, as in a record's changes.
PARTICULAR = {
    "diag": [{0: values(3)}],
    "diag_part": [{0: values(3, 3)}],
    "reduce_same": [{"op": op, "old_format": True, "keepdims": False} for op in ("sum", "prod", "amin")],
    "reduce_norm": [{"p": p} for p in (0.5, np.inf, -np.inf)],
    "cumsum": [{"exclusive": False, "reverse": True}],
    "cumprod": [{"exclusive": True, "reverse": False}],
    "linear_recurrence": [{"reverse": False}],
    "barnes_symmetrized": [{"n": 4}],
    "barnes_edge_forces": [{"n": 4}],
    "log_softmax": [{"axis": 0}],
    "gelu": [{"approximate": False}],
    "batch_norm": [{"axis_name": "members"}],
    "layer_norm": [{"axis": (1, 2)}],
    "l2_normalize": [{"axis": 0}],
    "dot_product_attention": [
        {"bias": values(3, 3), "mask": np.tri(3, k=1, dtype=bool), "scale": 0.3, "is_causal": False, "logit_cap": 2.0},
        {"query_seq_lengths": np.array([3, 2, 0, 1]), "key_value_seq_lengths": np.array([1, 3, 2, 0])},
        {"local_window_size": (1, 0), "implementation": "xla", "return_residual": True},
        {"segment_ids": np.tile([0, 1, 1], (4, 1)), "dropout_key": lambda *_: jax.random.key(0), **_DROPOUT},
        {"dropout_mask": np.tri(3, dtype=bool).T, "dropout_rate": 0.25},
        _PATTERNS,
        {"axis_name": "members"},
    ],
    "flax_attention": [
        {"broadcast_dropout": False, "dropout_rng": lambda *_: jax.random.key(0), **_DROPOUT},
        {"deterministic": True, "force_fp32_for_softmax": True, "implementation": "xla", **_DROPOUT},
        _PATTERNS | {"local_window_size": 1, "segment_ids": np.tile([0, 1, 1], (4, 1)), "logit_cap": 2.0},
        {"axis_name": "members", 3: values(2, 1, 1), 4: np.ones(1, bool)},
    ],
    "linear_cross_entropy": [
        {1: values(3, 2), "transposed": True},
        {"reduce": "mean", "weights": np.array([1, 2, 3, 0]), "z_loss": 0.1, "precision": "highest"},
        {"terms": dict(zip(("uniform", "logsumexp", "z_loss"), values(3, 4), strict=True)), "return_residual": True},
    ],
    "linear_log_probs": [{1: values(3, 2), 2: np.array([[0, 2], [1, 1], [-1, 2], [-1, -1]]), "transposed": True}],
    "linear_divergence": [
        {"kind": "js", "reduce": "mean"},
        {1: values(3, 2) / 2, "kind": "reverse_kl", "transposed": (True, False)},
    ],
    "rope": [{"frequencies": np.array([1.0, 0.3]), "interleaved": True}],
    **dict.fromkeys(["linear_attention", "delta_rule"], (_PACKED | {"scale": 0.5, "initial": values(4, 2, 2, 2)},)),
    **dict.fromkeys(["causal_conv", "selective_scan"], (_PACKED,)),
    "mixture_of_experts": [{"activation": lambda *_: jax.numpy.tanh}],
    "ctc_loss": [{"log_epsilon": -30.0}],
    "max_pool": [_WINDOWS, _WINDOWS | {"ties": "first"}],
    "avg_pool": [_WINDOWS | {"padding": "SAME", "count_include_pad": True}, _WINDOWS | {"divisor": 2}],
    "pnorm_pool": [_WINDOWS],
    "conv": [{"dilation": (2, 1), "padding": "VALID"}],
    "conv_transpose": [
        {"rhs_dilation": (2,), "dimension_numbers": ("NHC", "HOI", "NHC")}
        | {"transpose_kernel": True, "use_consistent_padding": True}
    ],
    "conv_general_dilated": [
        {0: values(4, 4, 3), "rhs_dilation": (2,), "dimension_numbers": ("NHC", "OHI", "NHC")}
        | {"feature_group_count": 1, "batch_group_count": 2}
    ],
    "aggregate": [{"reduce": "min"}],
    "embedding_bag": [{"reduce": "mean"}, {"reduce": "max"}],
    "cosine_similarity": [{"axis": 0}],
    "slogdet": [{"method": "qr"}],
    "polar": [{"side": "left", "method": "qdwh"}],
}


def records() -> Iterator[Record]:
    seen = set()
    for record in (record for record in RECORDS if record.differentiable):
        yield record
        if record.name not in seen:
            seen.add(record.name)
            yield from _variants(record)


def _variants(record: Record) -> Iterator[Record]:
    parameters = inspect.signature(getattr(jaxops, record.name)).parameters
    common = {name: value for name, value in COMMON.items() if name in parameters and name not in record.keywords}
    if "indices_are_sorted" in parameters:
        common |= {1: np.sort(record.arrays[1], None).reshape(record.arrays[1].shape), "indices_are_sorted": True}
    if "check_indices" in parameters and record.padding:
        common |= {i: np.clip(common.get(i, x), 0, 1) for i, x in enumerate(record.arrays) if x.dtype.kind == "i"}
    if record.name.startswith("scatter_") and "axis" in parameters:
        common |= {0: record.arrays[0].T, 2: record.arrays[2].T, "axis": 1}
    for changes in PARTICULAR.get(record.name, [{}] if common else []):
        yield record.changed(common | changes)


def calls() -> Iterator[Call]:
    counts: dict[str, int] = {}
    for record in records():
        counts[record.name] = counts.get(record.name, 0) + 1
        yield _call(f"jaxops.{record.name} #{counts[record.name]}", record)


def _call(title: str, record: Record) -> Call:
    op = record.using(getattr(jaxops, record.name))

    def in_members(*arrays):
        count = 3 if record.name.endswith("attention") else 1
        return jax.vmap(lambda *own: op(*own, *arrays[count:]), axis_name=record.options["axis_name"])(*arrays[:count])

    def draw(rng):
        """The record's values, each moved by up to a tenth. Whole numbers may be masks, and stay."""
        arrays = [
            x * np.float32(rng.uniform(0.9, 1.1, x.shape)) if x.dtype.kind == "f" and np.any(x % 1) else x
            for x in record.narrow
        ]
        return list(map(symmetric, arrays)) if record.name in _OF_SYMMETRIC else arrays

    return Call(title, in_members if "axis_name" in record.options else op, draw, EVERY_CHECK)
