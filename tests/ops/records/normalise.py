from functools import partial

import jax
import numpy as np

from tests.ops.records._record import FLOAT, Record, Timed, normal, torch, values

_CHANNELS = 64  # of the batch that is timed


def _batch_norm(x, scale=1, bias=0, *, mean=None, variance=None, eps=1e-5, where=True):
    if mean is None:
        present = np.ma.array(x, mask=~np.broadcast_to(where, x.shape)).reshape(
            np.prod(x.shape[:-1], dtype=int), x.shape[-1]
        )
        mean, variance = np.ma.filled(present.mean(0), 0), np.ma.filled(present.var(0), 0)
    return np.where(where, (x - mean) / np.sqrt(variance + eps) * scale + bias, 0)


def _batch(rng, elements):
    return [normal(rng, elements // _CHANNELS, _CHANNELS), *normal(rng, 2, _CHANNELS)], {}


_record = partial(Record, "batch_norm", _batch_norm, output=0, dtypes=FLOAT)
_ARRAYS = values(4, 2, 3), values(3), values(1, 3)[0]
_WHERE = np.array([[1, 1], [1, 0], [0, 0], [1, 1]], bool)[..., None]

RECORDS = (
    _record(
        _ARRAYS,
        bad=(({1: values(2)}, r"scale must have shape \(3,\)"), ({"eps": -1}, "eps must be finite")),
        smooth_at_zero=True,
        timed=(
            Timed(
                _batch,
                lambda x, scale, bias: (x - x.mean(0)) * (jax.lax.rsqrt(x.var(0) + 1e-5) * scale) + bias,
                lambda x, scale, bias: torch().nn.functional.batch_norm(x, None, None, scale, bias, training=True),
                arithmetic=True,
            ),
        ),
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
)
