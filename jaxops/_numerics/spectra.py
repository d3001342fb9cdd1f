"""Eigenvalue and singular value decompositions, and the Sylvester equation of a square root or a polar factor."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._core.higher import linear_map
from jaxops._numerics.basics import PRECISE

# How many roundings of the largest eigenvalue a solver may leave in one that should be 0.
_NOISE = 4
# The share by which a symmetric matrix may differ from its transpose. It is four roundings of bfloat16, in which an
# accelerator may have multiplied the factors of a wider matrix too, and more than the step of a finite difference.
_ASYMMETRY = 2.0**-5


def chain(*matrices: Array) -> Array:
    """The matrix product, at full precision on every backend."""
    return reduce(partial(jnp.matmul, precision=PRECISE), matrices)


def symmetric(a: Array) -> Array:
    return a / 2 + a.mT / 2


def is_symmetric(a: Array, ignored: Array | float = 0) -> Array:
    """For each matrix, whether it equals its transpose but for rounding or the step of a finite difference.

    The largest entry of the difference shows one wrong pair at any size, and its longest row many small ones. An entry
    of up to `ignored` counts as 0.
    """
    tiny, zero, last = jnp.finfo(a.dtype).tiny, a.dtype.type(0), a.ndim - 1

    def reduced(operation: Callable[[Array, Array], Array], pair: Sequence[Array], *axes: int) -> Sequence[Array]:
        """One pass for both, which on a CPU is three times as fast as two over small matrices."""
        return lax.reduce(tuple(pair), (zero, zero), lambda x, y: tuple(map(operation, x, y)), axes)

    sizes = jnp.where(abs(a - a.mT) <= ignored, 0, abs(a - a.mT)), abs(a)
    gap, entry = reduced(lax.max, sizes, last - 1, last)
    squares = [jnp.square(x / jnp.clip(entry, tiny, 1 / tiny)[..., None, None]) for x in sizes]
    gaps, row = reduced(lax.max, reduced(lax.add, squares, last), last - 1)
    return (gap <= _ASYMMETRY * entry) & (gaps <= _ASYMMETRY**2 * row)


def identity_like(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)


def _finite(a: Array) -> tuple[Array, Array]:
    """`a` without what a solver may never return from, and for each matrix whether that is all of it."""
    finite = jnp.isfinite(a)
    return jnp.where(finite, a, 0), finite.all((-2, -1))[..., None]


class Spectrum(NamedTuple):
    """The eigenvalues of symmetric matrices, and their eigenvectors as columns."""

    values: Array
    vectors: Array

    @classmethod
    def of(cls, a: Array, ignored: Array | float = 0) -> Self:
        """That of `a`, in ascending order. The values are NaN unless it is finite and `is_symmetric`."""
        part, finite = _finite(symmetric(a))
        vectors, values = lax.linalg.eigh(part, symmetrize_input=False)
        return cls(jnp.where(finite & is_symmetric(a, ignored)[..., None], values, jnp.nan), vectors)

    def matrix(self, values: Array) -> Array:
        """The symmetric matrix with these eigenvectors and other eigenvalues."""
        return symmetric(chain(self.vectors * values[..., None, :], self.vectors.mT))

    def inward(self, x: Array) -> Array:
        """`x` in the basis of the eigenvectors."""
        return chain(self.vectors.mT, x, self.vectors)

    def outward(self, x: Array) -> Array:
        # Without the barrier, a GPU copies the operands of this product and of `matrix` side by side, to make them one.
        vectors = lax.optimization_barrier(self.vectors)
        return chain(vectors, x, vectors.mT)

    def resolved(self) -> Array:
        """The values of a positive semidefinite matrix, with 0 for those that rounding alone could have made.

        One that is small beside the largest still counts if it is not beside the diagonal entries that its eigenvector
        meets. So diag(1, 1e-20) keeps both.
        """
        values, eps = self.values, float(jnp.finfo(self.values.dtype).eps)
        noise = _NOISE * eps * jnp.maximum(values[..., :1], values[..., -1:])  # sorted one way or the other

        def careful() -> Array:
            shares = self.vectors**2
            met = (shares * (shares * abs(values)[..., None, :]).sum(-1, keepdims=True)).sum(-2)
            return jnp.where(values <= jnp.minimum(noise, eps**0.5 * met), 0, values)

        return shortcut(values > noise, lambda: values, careful)


def svd(a: Array) -> tuple[Array, Array, Array]:
    """The thin `u, s, v` with `a = u * s @ v.T`, in descending order. `s` is NaN if an entry is not finite."""
    a, finite = _finite(a)
    u, s, vt = lax.linalg.svd(a, full_matrices=False)
    return u, jnp.where(finite, s, jnp.nan), vt.mT


def sylvester(x: Array, spectrum: Spectrum, c: Array) -> Array:
    """The `y` with `x @ y + y @ x = c` for a positive semidefinite `x` with this spectrum.

    If `x` is singular it is the least-squares solution of least norm. Its derivatives solve the same equation.
    """
    return linear_map("sylvester", _solution, _slope, x, spectrum, c, symmetric=True)


def _solution(x: Array, spectrum: Spectrum, c: Array) -> Array:
    sums = spectrum.values[..., None] + spectrum.values[..., None, :]
    return spectrum.outward(spectrum.inward(c) / jnp.where(sums == 0, jnp.inf, sums))


def _slope(x: Array, spectrum: Spectrum, c: Array, dx: Array) -> Array:
    solve = partial(sylvester, x, spectrum)
    y = solve(c)

    def moved(z: Array) -> Array:
        return chain(dx, z) + chain(z, dx)

    def singular() -> Array:
        """The null space turns too, which adds two terms to a pseudo-inverse's slope (Golub and Pereyra, 1973)."""
        null = identity_like(x) - solve(2 * x)
        return solve(solve(moved(chain(null, c, null))) - moved(y)) + chain(null, moved(solve(y)), null)

    return shortcut(spectrum.values != 0, lambda: -solve(moved(y)), singular, costly=True)
