"""Linear algebra kernels. Each saves its factorisation, which its rule holds still and never differentiates."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._core.closure import Opened
from jaxops._core.dtypes import widen
from jaxops._numerics import floats, spectra
from jaxops._numerics.differences import Function, each
from jaxops._numerics.elimination import Balanced, Factors, product_of, sign_of, two_by_two
from jaxops._numerics.spectra import Spectrum

T = TypeVar("T")
Side = Literal["right", "left"]

# How many roundings of its largest eigenvalue the sums that made a covariance may have cost.
_SUMMING = 128
# A long step for a finite difference from the zero matrix, which has no scale of its own.
_STEP = 2.0**-10


class SlogdetResult(NamedTuple):
    """The sign of a determinant and the logarithm of its magnitude."""

    sign: Array
    logabsdet: Array


def saved_by(kernel: Callable[..., tuple[object, T]]) -> Callable[..., T]:
    """What a kernel saves, as a constant."""
    return lambda *arrays, **options: kernel(*lax.stop_gradient(arrays), **options)[1]


def _by_pivots(a: Array, finish: Callable[[Array, Array | None], T]) -> tuple[T, Factors]:
    """`finish(pivots, exponent)`, where the determinant is the product of the pivots and of any `2 ** exponent`."""
    factors = Factors.of(a)

    def careful() -> T:
        balanced = Balanced.of(a)
        pivots = jnp.where(balanced.finite[..., None], Factors.of(balanced.matrix, balanced=True).pivots, jnp.nan)
        return jax.tree.map(partial(jnp.where, factors.safe), plain, finish(pivots, balanced.total))

    plain = finish(factors.pivots, None)
    result = shortcut(factors.safe, lambda: plain, careful, costly=True)
    # This changes nothing, but that the rule's solvers wait for the careful path.
    return result, factors._replace(safe=factors.safe & ~jnp.isnan(jax.tree.leaves(result)[-1]))


def det(a: Array) -> tuple[Array, Factors | None]:
    if a.shape[-1] == 2:
        x, exponent = two_by_two(a)
        return x * floats.power_of_two(exponent) * floats.power_of_two(exponent), None

    def finish(pivots: Array, exponent: Array | None) -> Array:
        if exponent is None and pivots.shape[-1] == 1:
            return pivots[..., 0]
        mantissa, own = product_of(pivots)
        return floats.join(mantissa, own if exponent is None else own + exponent)

    return _by_pivots(a, finish)


def slogdet(a: Array) -> tuple[SlogdetResult, Factors | None]:
    if a.shape[-1] == 2:
        x, exponent = two_by_two(a)
        return SlogdetResult(sign_of(x[..., None]), jnp.log(abs(x)) + exponent * math.log(4)), None

    def finish(pivots: Array, exponent: Array | None) -> SlogdetResult:
        logarithm = jnp.log(abs(pivots)).sum(-1)
        return SlogdetResult(sign_of(pivots), logarithm if exponent is None else logarithm + exponent * math.log(2))

    return _by_pivots(a, finish)


def _unfelt(f: Function, zero: Array) -> Array:
    """A step from 0, of at most `_STEP`, that changes `f` by about that share of itself. NaN if `f` has a pole."""
    start = each(f, zero)
    return _STEP * jnp.minimum(_STEP * abs(start / (each(f, zero + _STEP) - start)), 1)


def matrix_function(
    a: Array, captured: list[Array], constants: list[Array], *, f: Opened, dtype: jnp.dtype
) -> tuple[Array, Spectrum]:
    a, function = widen(a.astype(dtype)), f.closed(captured, constants)
    spectrum = Spectrum.of(a, _unfelt(function, jnp.zeros_like(a[..., :1, :1])))
    values = each(function, spectrum.values)
    return spectrum.matrix(jnp.where(jnp.isnan(spectrum.values), jnp.nan, values)), spectrum


def sqrtm(a: Array, *, rounding: float) -> tuple[Array, Spectrum]:
    """`rounding` is the relative error of the entries as they arrived."""
    spectrum, eps = Spectrum.of(a), float(jnp.finfo(a.dtype).eps)
    largest = spectrum.values[..., -1:]
    slack = _SUMMING * eps * largest
    if rounding > eps:
        # Rounding moves an eigenvalue by a share of the entries that its eigenvector meets, and of no others.
        weights = abs(spectrum.vectors)
        slack += rounding * jnp.minimum((weights * spectra.chain(abs(a), weights)).sum(-2), largest)
    semidefinite = (spectrum.values >= -slack).all(-1, keepdims=True)
    roots = jnp.where(semidefinite, jnp.sqrt(spectrum.resolved()), jnp.nan)
    return spectrum.matrix(roots), spectrum._replace(values=roots)


def polar(a: Array, *, side: Side) -> tuple[tuple[Array, Array], Spectrum]:
    """It saves the spectrum of the smaller of the two symmetric factors."""
    left, s, right = spectra.svd(a)
    u = spectra.chain(jnp.where(jnp.isnan(s)[..., None, :], jnp.nan, left), right.mT)
    smaller = Spectrum(s, left if is_wide(a) else right)
    p = Spectrum(s, left if side == "left" else right).matrix(s)
    return (u, p), smaller._replace(values=smaller.resolved())


def is_wide(a: Array) -> bool:
    return a.shape[-2] != a.shape[-1] and a.shape[-2] < a.shape[-1]
