"""Linear algebra rules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxops._core.backend import shortcut
from jaxops._core.closure import Opened
from jaxops._core.dtypes import widen
from jaxops._core.higher import linear_map, no_further
from jaxops._numerics import differences, floats, spectra
from jaxops._numerics.differences import Function, each
from jaxops._numerics.elimination import (
    MATRIX,
    Balanced,
    Factors,
    by_minors,
    is_small,
    minor_in_range,
    product_of,
    sign_of,
    small_cofactors,
    two_by_two,
)
from jaxops._numerics.spectra import Spectrum, chain, identity_like, sylvester, symmetric
from jaxops.forward.linalg import Side, SlogdetResult, is_wide

T = TypeVar("T")
# The matrix, and the floats that the function closes over.
Point = tuple[Array, list[Array]]
# The spectrum of the matrix, and the other arrays of the function.
Cache = tuple[Spectrum, list[Array]]


def _for_matrices(x: Array) -> Array:
    return x[..., None, None]


def _where_safe(safe: Array, plain: Array, careful: Callable[[Array], Array], a: Array) -> Array:
    """`careful(a)` where `plain` is not safe, so each matrix gets the same result whatever else is in its batch."""

    def mixed() -> Array:
        rest = jnp.where(_for_matrices(safe), plain, a)  # so that its solvers wait for those of `plain`
        return jnp.where(_for_matrices(safe), plain, careful(rest))

    return shortcut(safe, lambda: plain, mixed, costly=True)


def _total(terms: Sequence[T]) -> T:
    return jax.tree.map(lambda first, *rest: sum(rest, first), *terms)


def _ratio(x: Array, y: Array) -> Array:
    return jnp.where(x == y, 1, x / jnp.where(x == y, 1, y))


def _by_singular_values(a: Array, order: int) -> tuple[Array, Array, Array, Callable[[Array], Array], Array]:
    """For a derivative of the determinant: `u, s, v` of the balanced matrix, `finish`, and the exponents.

    That derivative is made of products of all but `order` singular values. `finish` multiplies by the largest such
    product, and undoes the balancing of a matrix of cofactors.
    """
    balanced = Balanced.of(a)
    u, s, v = spectra.svd(balanced.matrix)
    mantissa, exponent = product_of(jnp.where(jnp.arange(s.shape[-1]) < s.shape[-1] - order, s, 1))
    sign = sign_of(Factors.of(chain(u, v.mT)).pivots)
    mantissa = _for_matrices(jnp.where(balanced.finite, sign * mantissa, jnp.nan))
    exponents = jnp.where(mantissa == 0, 0, _for_matrices(exponent + balanced.total) - balanced.exponents)
    return u, s, v, lambda x: floats.join(mantissa * x, exponents), balanced.exponents


@jax.custom_jvp
def _cofactors(a: Array, factors: Factors) -> Array:
    """The determinant times the inverse is accurate even if both are not, as their errors cancel (Stewart, 1998)."""

    def careful(a: Array) -> Array:
        u, s, v, finish, _ = _by_singular_values(a, 1)
        return finish(chain(u * _ratio(s[..., -1:], s)[..., None, :], v.mT))

    (mantissa, exponent), inverse = map(_for_matrices, product_of(factors.pivots)), factors.inverse_transposed(a)
    safe = factors.safe & jnp.isfinite(inverse.sum(MATRIX))
    return _where_safe(safe, floats.join(mantissa * inverse, exponent), careful, a)


@_cofactors.defjvp
def _(primals: tuple[Array, Factors], tangents: tuple[Array, Factors]) -> tuple[Array, Array]:
    message = "det: derivatives above the second are not implemented beyond 3 x 3; for a regular matrix, use slogdet"
    cofactors = _cofactors(*primals)
    a = no_further(message, jnp.where(jnp.isnan(cofactors), jnp.nan, primals[0]), ())  # the SVD waits for the solvers
    u, s, v, finish, exponents = _by_singular_values(a, 2)
    # Each product of all singular values but two, over the largest one.
    others = jnp.triu(_ratio(s[..., -2:-1], s)[..., None] * _ratio(s[..., -1:], s)[..., None, :], 1)
    others += others.mT
    e, eye = chain(u.mT, floats.join(tangents[0], -exponents), v), identity_like(u)
    diagonal = chain(others, (eye * e).sum(-1, keepdims=True))
    return cofactors, finish(chain(u, eye * diagonal - others * e.mT, v.mT))


def cofactors(a: Array, factors: Factors) -> Array:
    if a.shape[-1] == 3:
        return by_minors(minor_in_range, a)
    return small_cofactors(a) if is_small(a) else _cofactors(a, factors)


def det_bp(a: Array, grad: Array, *, saved: Factors) -> Array:
    if a.shape[-1] == 3:  # on a CPU it is faster to multiply before stacking
        return by_minors(lambda *entries: floats.times(grad, minor_in_range(*entries)), a)
    return floats.times(_for_matrices(grad), cofactors(a, saved))


@jax.custom_jvp
def inverse_transposed(a: Array, factors: Factors | None) -> Array:
    """Zeros for a singular matrix."""
    if factors is None:
        x, exponent = two_by_two(a)
        over, factor = (_for_matrices(1 / jnp.where(x == 0, jnp.inf, y)) for y in (x, floats.power_of_two(exponent)))
        return small_cofactors(a) * factor * over * factor

    def careful(a: Array) -> Array:
        balanced = Balanced.of(a)
        factors = Factors.of(balanced.matrix, balanced=True)
        inverse = floats.join(factors.inverse_transposed(balanced.matrix), -balanced.exponents)
        inverse = jnp.where(_for_matrices(factors.safe), inverse, 0)
        return jnp.where(_for_matrices(balanced.finite), inverse, jnp.nan)

    safe = factors.safe
    if a.shape[-1] == 3:  # its cofactors are products of two entries
        safe &= ((a == 0) | floats.is_normal(a * a)).all(MATRIX)
    return _where_safe(safe, factors.inverse_transposed(a), careful, a)


@inverse_transposed.defjvp
def _(primals: tuple[Array, Factors], tangents: tuple[Array, Factors]) -> tuple[Array, Array]:
    x = inverse_transposed(*primals)
    return x, -chain(x, tangents[0].mT, x)


def slogdet_bp(a: Array, grad: SlogdetResult, *, saved: Factors | None) -> Array | None:
    if grad.logabsdet is None:
        return None
    return floats.times(_for_matrices(grad.logabsdet), inverse_transposed(a, saved))


def _of_captured(f: Opened, point: Point, cache: Cache, weights: Array) -> list[Array]:
    """The gradient of the weighted sum of `f` over the eigenvalues, by what it closes over."""
    (_, captured), (spectrum, constants) = point, cache
    _, pullback = jax.vjp(lambda captured: each(f.closed(captured, constants), spectrum.values), captured)
    return pullback(weights)[0]


def _diagonal(x: Array) -> Array:
    return (identity_like(x) * x).sum(-1)


def _daleckii_krein(f: Opened, point: Point, cache: Cache, grad: Array) -> Point:
    (_, captured), (spectrum, constants) = point, cache
    g, table = spectrum.inward(grad), differences.first(f.closed(captured, constants), spectrum.values)
    table = jnp.where(jnp.isnan(spectrum.values)[..., None], jnp.nan, table)
    return symmetric(spectrum.outward(table * g)), captured and _of_captured(f, point, cache, _diagonal(g))


def _probe(f: Opened, captured: list[Array], constants: Sequence[Array]) -> Function:
    """The derivative of `f` along an arbitrary direction, which is as rough as it is along any.

    `f` itself can be far smoother, as `t * log(w)` is at t = 0.
    """
    rng = np.random.default_rng(0)
    direction = [jnp.zeros_like(x) + rng.uniform(0.5, 1, x.shape).astype(x.dtype) for x in captured]
    return lambda w: jax.jvp(lambda captured: f.closed(captured, constants)(w), (captured,), (direction,))[1]


def _daleckii_krein_slope(f: Opened, point: Point, cache: Cache, grad: Array, direction: Point) -> Point:
    message = "matrix_function: derivatives above the second are not implemented; sqrtm and polar have all orders"
    spectrum, constants = cache
    spectrum, captured = no_further(message, (spectrum, point[1]), point[0])
    (da, moves), w, g = direction, spectrum.values, spectrum.inward(symmetric(grad))
    of_a, of_captured = [], []

    def table(captured: list[Array]) -> Array:
        return differences.first(f.closed(captured, constants), w, integrate)

    if captured:
        integrate = differences.integrable(_probe(f, captured, constants), w)
    if da is not None:
        e = spectrum.inward(symmetric(widen(da)))
        of_a.append(differences.second(f.closed(captured, constants), w, e, g))
        of_captured.append(captured and jax.vjp(table, captured)[1](e * g)[0])
    if any(move is not None for move in moves):
        moves = [jnp.zeros_like(x) if move is None else move for x, move in zip(captured, moves, strict=True)]

        def both(captured: list[Array]) -> Point:
            return table(captured) * g, _of_captured(f, (point[0], captured), (spectrum, constants), _diagonal(g))

        _, slopes = jax.jvp(both, (captured,), (moves,))
        of_a.append(slopes[0])
        of_captured.append(slopes[1])
    return symmetric(spectrum.outward(_total(of_a))), _total(of_captured)


def matrix_function_bp(
    a: Array,
    captured: list[Array],
    constants: list[Array],
    grad: Array,
    *,
    saved: Spectrum,
    f: Opened,
    dtype: jnp.dtype,
) -> Point:
    rule, slope = partial(_daleckii_krein, f), partial(_daleckii_krein_slope, f)
    return linear_map("daleckii_krein", rule, slope, (a, captured), (saved, constants), widen(grad))


def sqrtm_bp(a: ShapedArray, grad: Array, *, out: Array, saved: Spectrum, rounding: float) -> Array:
    return symmetric(sylvester(out, saved, grad))


def polar_bp(
    a: Array, grad: tuple[Array | None, Array | None], *, out: tuple[Array, Array], saved: Spectrum, side: Side
) -> Array:
    """With `a = u @ p`, the change of `u` within its own span solves a Sylvester equation in `p`."""
    u, (of_u, of_p), turned = out[0], grad, is_wide(a)
    if turned:
        a, u, of_u = a.mT, u.mT, None if of_u is None else of_u.mT
    p, direct = symmetric(chain(u.mT, a)), []
    if of_p is not None:  # p is u.T @ a on the right, and a @ u.T on the left
        of_p = symmetric(of_p)
        if (side == "left") != turned:
            direct.append(chain(of_p, u))
            of_u, of_p = chain(of_p, a) if of_u is None else of_u + chain(of_p, a), None
    within = [] if of_u is None else [chain(u.mT, of_u)]
    turn = _total(within + ([] if of_p is None else [chain(p, of_p)]))
    inner = sylvester(p, saved, turn - turn.mT)
    if of_u is not None and a.shape[-2] != a.shape[-1]:
        direct.append(chain(of_u - chain(u, within[0]), sylvester(p, saved, 2 * identity_like(p))))
    result = sum(direct, chain(u, inner if of_p is None else inner + of_p))
    return result.mT if turned else result
