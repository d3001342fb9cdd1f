import math
from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from tests.ops.records._record import Record, Timed, normal, torch, values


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


def plain_function(a, f):
    w, v = jnp.linalg.eigh(a)
    return jnp.matmul(v * f(w)[..., None, :], v.mT, precision="highest")


def plain_polar(a):
    u, s, vt = jnp.linalg.svd(a, full_matrices=False)
    return jnp.matmul(u, vt, precision="highest"), jnp.matmul(vt.mT * s[..., None, :], vt, precision="highest")


def _peer_function(a, f):
    w, v = torch().linalg.eigh(symmetric(a))
    return v * getattr(w, f)()[..., None, :] @ v.mT


def _peer_polar(a):
    u, _, vt = torch().linalg.svd(a, full_matrices=False)
    return u @ vt


def regular(rng, count, n):
    """Matrices with determinants near 1."""
    return np.eye(n, dtype=np.float32) + normal(rng, count, n, n) / (4 * math.sqrt(n))


def definite(rng, count, n):
    return (x := regular(rng, count, n)) @ x.mT


def _timed(matrices, plain, peer, **options):
    """A factorisation does much work on each element, so there are fewer than in other cases."""
    return (
        Timed(lambda rng, elements: ([matrices(rng, elements // 2**10, 8)], options), plain, peer, arithmetic=True),
    )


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
        timed=_timed(regular, jnp.linalg.det, lambda a: a.det()),
    ),
    _record(
        "slogdet",
        lambda a: np.linalg.slogdet(a)[1],
        (_REGULAR,),
        output=1,
        bad=(*_SQUARE, ({"method": "svd"}, "method must be one of None, 'lu', 'qr'")),
        edges=({0: _SMALL / 8 + 2 * np.eye(3)},),
        timed=_timed(regular, lambda a: jnp.linalg.slogdet(a)[1], lambda a: a.slogdet()[1]),
    ),
    _record(
        "matrix_function",
        lambda a, f: spectral(a, f=np.sin),
        (_SYMMETRIC,),
        {"f": lambda a: jnp.sin},
        bad=_SQUARE,
        smooth_at_zero=True,
        timed=_timed(definite, plain_function, lambda a, f: _peer_function(a, "sin"), f=lambda a: jnp.sin),
    ),
    _record(
        "sqrtm",
        partial(spectral, f=np.sqrt),
        (_DEFINITE,),
        bad=_SQUARE,
        exempt=_SOLVERS | {"test_grad_through_scan_checkpoint_and_vmap": "it negates the matrix"},
        timed=_timed(definite, partial(plain_function, f=jnp.sqrt), partial(_peer_function, f="sqrt")),
    ),
    _record(
        "polar",
        _polar,
        (2 * np.eye(3, 2) - abs(values(4, 3, 2)) / 4,),  # of full rank as integers and bools too
        output=0,
        bad=(({0: values(3)}, "a must have rank 2"), ({"side": "up"}, "side must be one of 'right', 'left'")),
        fixed_sizes=(2, 3),
        timed=_timed(regular, lambda a: plain_polar(a)[0], _peer_polar),
    ),
)
