from functools import partial

import numpy as np

from tests.ops.records._record import FLOAT, Record, values


def _batch_norm(x, scale=1, bias=0, *, mean=None, variance=None, eps=1e-5, where=True):
    if mean is None:
        present = np.ma.array(x, mask=~np.broadcast_to(where, x.shape)).reshape(
            np.prod(x.shape[:-1], dtype=int), x.shape[-1]
        )
        mean, variance = np.ma.filled(present.mean(0), 0), np.ma.filled(present.var(0), 0)
    return np.where(where, (x - mean) / np.sqrt(variance + eps) * scale + bias, 0)


def _mean(x, axis, where):
    where = np.broadcast_to(where, x.shape)
    return np.where(where, x, 0).sum(axis, keepdims=True) / np.maximum(where.sum(axis, keepdims=True), 1)


def _rms_norm(x, scale=1, *, axis=-1, eps=1e-6, where=True):
    return np.where(where, x / np.sqrt(_mean(x * x, axis, where) + eps) * scale, 0)


def _layer_norm(x, scale=1, bias=0, *, axis=-1, eps=1e-6, where=True):
    return np.where(where, _rms_norm(x - _mean(x, axis, where), scale, axis=axis, eps=eps, where=where) + bias, 0)


def _group_norm(x, scale=1, bias=0, *, groups, eps=1e-6, where=True):
    parts = zip(*(np.split(np.broadcast_to(y, x.shape), groups, -1) for y in (x, scale, bias, where)), strict=True)
    axis = tuple(range(1, x.ndim))
    return np.concatenate([_layer_norm(*part[:3], axis=axis, eps=eps, where=part[3]) for part in parts], -1)


def _l2_normalize(x, axis=-1):
    norm = np.sqrt((x * x).sum(axis, keepdims=True))
    return np.where(norm == 0, 0, x / norm)


_layer = partial(Record, dtypes=FLOAT, smooth_at_zero=True)
_record = partial(Record, "batch_norm", _batch_norm, output=0, dtypes=FLOAT)
_ARRAYS = values(4, 2, 3), values(3), values(1, 3)[0]
_WHERE = np.array([[1, 1], [1, 0], [0, 0], [1, 1]], bool)[..., None]

RECORDS = (
    _record(
        _ARRAYS,
        bad=(({1: values(2)}, r"scale must have shape \(3,\)"), ({"eps": -1}, "eps must be finite")),
        smooth_at_zero=True,
    ),
    _record((_ARRAYS[0], _WHERE), label="masked", keywords=("where",), split=(0, 1), smooth_at_zero=True),
    _record(
        (*_ARRAYS, values(2, 3)[0], abs(values(2, 3)[1]), _WHERE),
        {"eps": 0.5},
        label="given statistics",
        keywords=("mean", "variance", "where"),
        split=(0, 5),
        exempt={
            "test_grad_through_scan_checkpoint_and_vmap": "it would make the variance negative",
            "test_the_gradient_checker_passes_it_at_ties_and_zeros": "it would make the variance negative",
        },
    ),
    _layer(
        "layer_norm",
        _layer_norm,
        _ARRAYS,
        bad=(
            ({1: values(2)}, r"scale must broadcast to shape \(3,\)"),
            ({2: values(2, 2, 3)}, "bias must broadcast"),
            ({"where": np.ones(2, bool)}, "where must broadcast"),
            ({"eps": -1}, "eps must be finite"),
        ),
    ),
    _layer(
        "rms_norm",
        _rms_norm,
        _ARRAYS[:2],
        {"axis": (1, 2)},
        bad=(({1: values(3, 2)}, r"scale must broadcast to shape \(2, 3\)"),),
    ),
    _layer(
        "group_norm",
        _group_norm,
        (values(4, 2, 6), *values(2, 6)),
        {"groups": 2, "where": _WHERE},
        bad=(({"groups": 4}, "groups must divide the 6 channels"), ({0: values(6)}, "x must have rank 2")),
        fixed_sizes=(4, 2, 6),
    ),
    _layer(
        "l2_normalize",
        _l2_normalize,
        (values(4, 3),),
        smooth_at_zero=False,
    ),
    _layer(
        "clip_by_global_norm",
        lambda x, max_norm: x * max_norm / max(np.linalg.norm(x.ravel()), max_norm),
        (values(4, 3),),
        {"max_norm": 2.0},
        output=0,
        bad=(({"max_norm": -1}, "max_norm must be finite and 0 or more"),),
    ),
)
