"""Linear algebra. Plain JAX is a few lines on `eigh` or `svd` where `jax.scipy.linalg`'s function has no gradient."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, op
from benchmarks.libraries import torch

# How many matrices, of how many rows.
_SIZES = [(16384, 2), (16384, 3), (2048, 8), (32, 64), (1, 512)]


def plain_function(a, f):
    w, v = jnp.linalg.eigh(a)
    return jnp.matmul(v * f(w)[..., None, :], v.mT, precision="highest")


def plain_polar(a):
    u, s, vt = jnp.linalg.svd(a, full_matrices=False)
    return jnp.matmul(u, vt, precision="highest"), jnp.matmul(vt.mT * s[..., None, :], vt, precision="highest")


def _peer_function(a, f):
    w, v = torch().linalg.eigh((a + a.mT) / 2)
    return v * getattr(w, f)()[..., None, :] @ v.mT


def _peer_polar(a):
    u, _, vt = torch().linalg.svd(a, full_matrices=False)
    return u @ vt


def regular(rng, count, n):
    """Matrices with determinants near 1."""
    return np.eye(n, dtype=np.float32) + normal(rng, count, n, n) / (4 * math.sqrt(n))


def definite(rng, count, n):
    return (x := regular(rng, count, n)) @ x.mT


def _stack(matrices: Callable, **options) -> Callable:
    """A factorisation does much work on each element, so there are fewer than in other cases."""
    return lambda rng, elements: ([matrices(rng, elements // 2**10, 8)], options)


def _sizes(name: str, matrices: Callable, ours: Callable, plain: Callable) -> Iterator[Case]:
    for count, n in _SIZES:
        title = f"{name}, {count:,} of {n} x {n}"
        yield fixed(title, "linalg", lambda rng, size=(count, n): [matrices(rng, *size)], ours, plain)


def cases() -> Iterator[Case]:
    root = partial(plain_function, f=jnp.sqrt)
    yield op("det", _stack(regular), jnp.linalg.det, lambda a: a.det())
    yield op("slogdet", _stack(regular), lambda a: jnp.linalg.slogdet(a)[1], lambda a: a.slogdet()[1], output=1)
    yield op("matrix_function", _stack(definite, f=jnp.sin), plain_function, lambda a, f: _peer_function(a, "sin"))
    yield op("sqrtm", _stack(definite), root, partial(_peer_function, f="sqrt"))
    yield op("polar", _stack(regular), lambda a: plain_polar(a)[0], _peer_polar, output=0)
    yield from _sizes("det", regular, jaxops.det, jnp.linalg.det)
    yield from _sizes("slogdet", regular, lambda a: jaxops.slogdet(a)[1], lambda a: jnp.linalg.slogdet(a)[1])
    logarithms = (partial(form, f=jnp.log) for form in (jaxops.matrix_function, plain_function))
    yield from _sizes("matrix_function", definite, *logarithms)
    yield from _sizes("sqrtm", definite, jaxops.sqrtm, root)
    yield from _sizes("polar", regular, jaxops.polar, plain_polar)
