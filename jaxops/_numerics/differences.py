"""Divided differences of a function between all pairs of ascending points, accurate however close they are.

A quotient of differences cancels where two points are close. There the same number is an integral of a derivative over
the gap, which a few nodes give to the last digit, unless the function has a kink or a step in the gap.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._numerics.spectra import chain

# Of one number.
Function = Callable[[Array], Array]

# Lobatto's rule of degree 7 on [0, 1]. Simpson's shares three of its nodes, and their difference estimates the error.
_NODES = (0.0, 0.5 - math.sqrt(3 / 28), 0.5, 0.5 + math.sqrt(3 / 28), 1.0)
_LOBATTO = (1 / 20, 49 / 180, 16 / 45, 49 / 180, 1 / 20)
_SIMPSON = (1 / 6, 0.0, 2 / 3, 0.0, 1 / 6)
# How many roundings the value of a function may be off by: between distant points, and between the closest. There a
# quotient would magnify them, and a step is least likely.
_ROUNDINGS = (8, 1024)
# A gap of this share of two points costs a quotient two digits, and seldom holds a feature of the function.
_CLOSE = 2.0**-7
# The functions that cancel in their tails have reached them by here.
_LARGEST_HIDDEN = 16


def each(f: Function, x: Array) -> Array:
    for _ in range(x.ndim):
        f = jax.vmap(f)
    return f(x)


def _pairs(x: Array) -> tuple[Array, Array]:
    return x[..., :, None], x[..., None, :]


def _gaps(x: Array) -> Array:
    return x[..., None, :] - x[..., :, None]


def _over(x: Array, gaps: Array) -> Array:
    return x / jnp.where(gaps == 0, 1, gaps)


def _samples(f: Function, points: Array, gaps: Array) -> list[Array]:
    first, last = _pairs(each(f, points))
    return [first, *(each(f, points[..., None] + node * gaps) for node in _NODES[1:-1]), last]


def _weighted(weights: tuple[float, ...], samples: list[Array]) -> Array:
    terms = [weight * sample for weight, sample in zip(weights, samples, strict=True) if weight]
    return sum(terms[1:], terms[0])


def integrable(f: Function, points: Array) -> Array:
    """For each pair, whether the integral is more accurate than the quotient."""
    eps, gaps, values = jnp.finfo(points.dtype).eps, _gaps(points), each(f, points)
    slopes, reach = _samples(jax.grad(f), points, gaps), sum(_pairs(abs(points)))
    mean, size = _weighted(_LOBATTO, slopes), _weighted(_LOBATTO, list(map(abs, slopes)))
    error = abs(mean - _weighted(_SIMPSON, slopes))
    # Small values may be what is left of larger numbers, as in the tail of a GELU. Between close points, assume so.
    hidden = jnp.where((abs(gaps) < _CLOSE * reach) & (size > 0), jnp.minimum(reach, _LARGEST_HIDDEN), 0)
    heights = sum(_pairs(abs(values))) + hidden
    # For a smooth function the error of Lobatto's rule is about the square of that of Simpson's.
    converged = (error <= math.sqrt(eps) * size) | (error * abs(gaps) <= eps * heights)
    # The nodes may all miss a step, which the values then reveal by more than their rounding. That can be far above
    # their last digit: log(w) at 1 inherits the rounding of w, and log(1 + w) or cos(w) - 1 at 0 that of a 1 inside.
    rounding = eps * (heights + size * (1 + reach) + abs(_over(slopes[-1] - slopes[0], gaps)))
    radius = jnp.maximum(abs(points[..., :1, None]), abs(points[..., -1:, None]))
    agrees = abs(mean * gaps - _gaps(values)) <= jnp.clip(_over(radius, abs(gaps)), *_ROUNDINGS) * rounding
    return (gaps == 0) | (converged & agrees & jnp.isfinite(size))


def first(f: Function, points: Array, integrate: Array | None = None) -> Array:
    """`f[x, y]` for each pair. Given the choice of the pairs to `integrate`, it is linear in `f`."""
    gaps = _gaps(points)
    if integrate is None:
        integrate, spans = integrable(f, points), gaps
    else:
        spans = jnp.where(integrate, gaps, 0)  # a gap that is not integrated may leave the domain of `f`
    mean = _weighted(_LOBATTO, _samples(jax.grad(f), points, spans))
    return jnp.where(integrate, mean, _over(_gaps(each(f, points)), gaps))


def repeated(f: Function, points: Array) -> Array:
    """`f[x, x, y]` for each pair."""
    slope, gaps = jax.grad(f), _gaps(points)
    weights = tuple(weight * (1 - node) for weight, node in zip(_LOBATTO, _NODES, strict=True))
    integral = _weighted(weights, _samples(jax.grad(slope), points, gaps))
    quotient = _over(first(f, points) - each(slope, points)[..., None], gaps)
    return jnp.where(integrable(f, points) & integrable(slope, points), integral, quotient)


def second(f: Function, points: Array, x: Array, y: Array) -> Array:
    """The sum over k of `f[i, k, j] * (x[i, k] * y[k, j] + y[i, k] * x[k, j])`, for symmetric `x` and `y`.

    For a <= b <= c, `f[a, b, c]` is a mean of `f[b, b, a]` and `f[b, b, c]` weighted by the gaps, so nothing cancels.
    Each factor in that has two indices. So for each place of k, before i, between or after j, the sum is a product of
    triangular matrices, and no array has three indices.
    """
    gaps, curves = _gaps(points), repeated(f, points)
    tied = gaps == 0
    bend, reach = gaps * curves, jnp.where(tied, 0, _over(jnp.ones_like(gaps), gaps))

    def upper(x: Array, y: Array) -> Array:
        before = bend * chain(jnp.tril(x, -1), reach * y) - chain(jnp.tril(bend * x, -1), reach * y)
        between = chain(jnp.triu(x), jnp.triu(bend * y)) - chain(jnp.triu(bend.mT * x), jnp.triu(y))
        after = chain(reach * x, jnp.tril(bend.mT * y, -1)) - bend.mT * chain(reach * x, jnp.tril(y, -1))
        return before + reach * between + after + curves * chain(jnp.where(tied, x, 0), jnp.where(tied, y, 0))

    total = upper(x, y) + upper(y, x)
    return jnp.triu(total) + jnp.triu(total, 1).mT
