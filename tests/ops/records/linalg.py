from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from tests.ops.records._record import Record, values


def symmetric(a):
    return (a + a.mT) / 2


def _finite_only(function):
    """LAPACK refuses NaN, which the generic tests use to find what a reference ignores."""

    def reference(a, **options):
        finite = np.isfinite(a).all()
        return function(np.nan_to_num(a), **options) * (1 if finite else np.nan)

    return reference


@_finite_only
def spectral(a, f):
    w, v = np.linalg.eigh(symmetric(a))
    return v * f(w)[..., None, :] @ v.mT


@_finite_only
def _polar(a):
    return np.array([scipy.linalg.polar(x)[0] for x in a])


_SOLVERS = {"test_lowers_for_accelerators_without_callbacks_or_doubles": "solvers are custom calls; see test_linalg.py"}
_record = partial(Record, floats_only=True, exempt=_SOLVERS)
_SQUARE = (({0: values(4, 2, 3)}, r"a must have shape \(\.\.\., n, n\)"), ({0: values(3)}, "a must have shape"))
_SMALL = values(4, 3, 3) / 2
_SYMMETRIC = np.triu(_SMALL) + np.triu(_SMALL, 1).mT
_SYMMETRIC[:2, 1, ::2] = _SYMMETRIC[:2, ::2, 1] = 0  # so that it stays symmetric where a generic test puts zeros
_DEFINITE, _REGULAR = _SYMMETRIC / 8 + 2 * np.eye(3), np.round(values(4, 4, 4) * 4) / 64 + np.eye(4)[::-1]

RECORDS = (
    _record(
        "det",
        np.linalg.det,
        (_REGULAR,),
        bad=_SQUARE,
        edges=({0: _SMALL},),
        smooth_at_zero=True,
    ),
    _record(
        "slogdet",
        lambda a: np.linalg.slogdet(a)[1],
        (_REGULAR,),
        output=1,
        bad=(*_SQUARE, ({"method": "svd"}, "method must be one of None, 'lu', 'qr'")),
        edges=({0: _SMALL / 8 + 2 * np.eye(3)},),
    ),
    _record(
        "matrix_function",
        lambda a, f: spectral(a, f=np.sin),
        (_SYMMETRIC,),
        {"f": lambda a: jnp.sin},
        bad=_SQUARE,
        smooth_at_zero=True,
    ),
    _record(
        "sqrtm",
        partial(spectral, f=np.sqrt),
        (_DEFINITE,),
        bad=_SQUARE,
        exempt=_SOLVERS | {"test_grad_through_scan_checkpoint_and_vmap": "it negates the matrix"},
    ),
    _record(
        "polar",
        _polar,
        (2 * np.eye(3, 2) - abs(values(4, 3, 2)) / 4,),  # of full rank as integers and bools too
        output=0,
        bad=(({0: values(3)}, "a must have rank 2"), ({"side": "up"}, "side must be one of 'right', 'left'")),
        fixed_sizes=(2, 3),
    ),
)
