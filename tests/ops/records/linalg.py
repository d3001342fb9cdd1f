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
def _spectral(a, f):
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
_SMALL, _LARGE = values(4, 3, 3) / 2, np.round(regular(np.random.default_rng(0), 4, 5) * 32).astype(float) / 16
_SIZES = tuple({0: values(2, n, n) / 2} for n in (1, 2, 4))
_DEFINITE = _SMALL / 8 + 2 * np.eye(3)


def _determinants(name, reference, plain, peer, **fields):
    record = partial(_record, name, reference, bad=_SQUARE, **fields)
    return (
        record((_LARGE,), timed=_timed(regular, plain, peer)),
        record((_SMALL,), label="small", edges=_SIZES, fixed_sizes=(3,), exempt={}),
    )


RECORDS = (
    *_determinants("det", np.linalg.det, jnp.linalg.det, lambda a: a.det(), smooth_at_zero=True),
    *_determinants(
        "slogdet",
        lambda a: np.linalg.slogdet(a)[1],
        lambda a: jnp.linalg.slogdet(a)[1],
        lambda a: a.slogdet()[1],
        output=1,
    ),
    _record(
        "matrix_function",
        lambda a, f: _spectral(a, f=np.sin),
        (_SMALL,),
        {"f": lambda a: jnp.sin},
        bad=_SQUARE,
        smooth_at_zero=True,
        timed=_timed(definite, plain_function, lambda a, f: _peer_function(a, "sin"), f=lambda a: jnp.sin),
    ),
    _record(
        "sqrtm",
        partial(_spectral, f=np.sqrt),
        (_DEFINITE,),
        bad=_SQUARE,
        timed=_timed(definite, partial(plain_function, f=jnp.sqrt), partial(_peer_function, f="sqrt")),
    ),
    _record(
        "polar",
        _polar,
        (values(4, 3, 2),),
        output=0,
        bad=(({0: values(3)}, "a must have rank 2"), ({"side": "up"}, "side must be one of 'right', 'left'")),
        edges=({0: values(2, 2, 3)}, {0: _SMALL}),
        fixed_sizes=(2, 3),
        timed=_timed(regular, lambda a: plain_polar(a)[0], _peer_polar),
    ),
)
