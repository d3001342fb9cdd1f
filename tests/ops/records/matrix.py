from functools import partial

import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import Record, values

_NOT_A_MATRIX = (({0: values(3)}, "x must have rank 2"),)


def _diag_part(x):
    half = x.shape[: x.ndim // 2]
    return np.array([x[i + i] for i in np.ndindex(half)], x.dtype).reshape(half)


def _set_diag(x, diagonal):
    result, i = x.copy(), np.arange(diagonal.shape[-1])
    result[..., i, i] = diagonal
    return result


def _band(x, lower, upper):
    x = x if lower < 0 else np.triu(x, -lower)
    return x if upper < 0 else np.tril(x, upper)


RECORDS = (
    Record(
        "eye",
        lambda rows, cols=None, batch_shape=(): np.tile(np.eye(rows, cols), (*batch_shape, 1, 1)),
        (),
        {"rows": 2, "cols": 3, "batch_shape": (2, 1)},
        dtypes=(),
        result="float32",
        bad=(({"cols": -1}, "cols must be 0 or more"),),
        split=(),
    ),
    Record(
        "diag",
        lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
        (values(4, 2),),
        split=(),
    ),
    Record(
        "diag_part",
        _diag_part,
        (values(2, 3, 2, 3),),
        bad=(({0: values(2, 3)}, "equal halves"),),
        split=(),
        exempt={"test_a_result_is_weakly_typed_where_that_of_plain_jax_is": "JAX loses it, for one square matrix only"},
    ),
    Record(
        "matrix_diag",
        lambda x: _set_diag(np.zeros((*x.shape, x.shape[-1]), x.dtype), x),
        (values(4, 3),),
        bad=(({0: values()}, "x must have rank 1"),),
    ),
    Record(
        "matrix_diag_part",
        partial(np.diagonal, axis1=-2, axis2=-1),
        (values(4, 3, 2),),
        bad=_NOT_A_MATRIX,
    ),
    Record(
        "matrix_set_diag",
        _set_diag,
        (values(4, 2, 3), values(4, 2)),
        bad=(({1: values(2)}, r"diagonal must have shape \(4, 2\)"),),
        split=(0, 1),
        fixed_sizes=(2, 3),
    ),
    Record(
        "matrix_band_part",
        _band,
        (values(4, 3, 3),),
        {"lower": 1, "upper": 0},
        bad=_NOT_A_MATRIX,
    ),
    Record(
        "trace",
        partial(np.trace, axis1=-2, axis2=-1),
        (values(4, 2, 3),),
        bad=_NOT_A_MATRIX,
        namesake=jnp.trace,
    ),
)
