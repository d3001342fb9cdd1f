import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import Record, Timed, normal, torch, values

_NOT_A_MATRIX = (({0: values(3)}, "x must have rank 2"),)
_SIDE = 64  # of the matrices in a stack that is timed
_DIAGONAL = np.arange(_SIDE)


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


def _one(rank):
    return lambda rng, elements: ([normal(rng, *[math.isqrt(elements)] * rank)], {})


def _stacks(*ranks, **options):
    return lambda rng, elements: ([normal(rng, elements // _SIDE**2, *[_SIDE] * rank) for rank in ranks], options)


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
        timed=(
            Timed(
                lambda rng, elements: ([], {"rows": math.isqrt(elements)}),
                lambda rows: jnp.eye(rows),
                lambda rows: torch().eye(rows),
            ),
        ),
    ),
    Record(
        "diag",
        lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
        (values(4, 2),),
        split=(),
        timed=(Timed(_one(1), jnp.diag, lambda x: x.diag()),),
    ),
    Record(
        "diag_part",
        _diag_part,
        (values(2, 3, 2, 3),),
        bad=(({0: values(2, 3)}, "equal halves"),),
        split=(),
        exempt={"test_a_result_is_weakly_typed_where_that_of_plain_jax_is": "JAX loses it, for one square matrix only"},
        timed=(Timed(_one(2), jnp.diag, lambda x: x.diag()),),
    ),
    Record(
        "matrix_diag",
        lambda x: _set_diag(np.zeros((*x.shape, x.shape[-1]), x.dtype), x),
        (values(4, 3),),
        bad=(({0: values()}, "x must have rank 1"),),
        timed=(Timed(_stacks(1), jax.vmap(jnp.diag), lambda x: x.diag_embed()),),
    ),
    Record(
        "matrix_diag_part",
        partial(np.diagonal, axis1=-2, axis2=-1),
        (values(4, 3, 2),),
        bad=_NOT_A_MATRIX,
        timed=(Timed(_stacks(2), partial(jnp.diagonal, axis1=1, axis2=2), lambda x: x.diagonal(0, 1, 2).clone()),),
    ),
    Record(
        "matrix_set_diag",
        _set_diag,
        (values(4, 2, 3), values(4, 2)),
        bad=(({1: values(2)}, r"diagonal must have shape \(4, 2\)"),),
        split=(0, 1),
        fixed_sizes=(2, 3),
        timed=(
            Timed(
                _stacks(2, 1),
                lambda x, d: x.at[:, _DIAGONAL, _DIAGONAL].set(d),
                lambda x, d: x.diagonal_scatter(d, 0, 1, 2),
            ),
        ),
    ),
    Record(
        "matrix_band_part",
        _band,
        (values(4, 3, 3),),
        {"lower": 1, "upper": 0},
        bad=_NOT_A_MATRIX,
        timed=(
            Timed(
                _stacks(2, lower=3, upper=5),
                lambda x, lower, upper: jnp.tril(jnp.triu(x, -lower), upper),
                lambda x, lower, upper: x.triu(-lower).tril(upper),
            ),
        ),
    ),
    Record(
        "trace",
        partial(np.trace, axis1=-2, axis2=-1),
        (values(4, 2, 3),),
        bad=_NOT_A_MATRIX,
        namesake=jnp.trace,
        timed=(Timed(_stacks(2), partial(jnp.trace, axis1=1, axis2=2), lambda x: x.diagonal(0, 1, 2).sum(-1)),),
    ),
)
