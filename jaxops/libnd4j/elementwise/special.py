"""The gamma, beta and zeta functions."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxops.libnd4j.elementwise.arithmetic import pointwise

# Pairs of terms in the incomplete beta function's continued fraction, which needs about sqrt(max(a, b)) / 2 at worst.
_TERMS = 300


def _digamma(x: Array) -> Array:
    pole = (x <= 0) & (x == jnp.floor(x))
    return jnp.where(pole, jnp.inf, lax.digamma(jnp.where(pole, 1, x)))


def _polygamma(n: Array, x: Array) -> Array:
    return lax.polygamma(lax.stop_gradient(n), x)


def _beta_by_fraction(a: Array, b: Array, x: Array) -> Array:
    """DLMF 8.17.22, summed from its far end. It converges fast below the mean, so the other side is mirrored."""
    mirrored = x > (a + 1) / (a + b + 2)
    a, b, x = jnp.where(mirrored, b, a), jnp.where(mirrored, a, b), jnp.where(mirrored, 1 - x, x)

    def step(tail: Array, m: Array) -> tuple[Array, None]:
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / tail), None

    fraction, _ = lax.scan(step, jnp.ones_like(x), jnp.arange(_TERMS, dtype=x.dtype), reverse=True)
    log_beta = lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)
    value = jnp.exp(a * jnp.log(x) + b * jnp.log1p(-x) - log_beta) / (a * fraction)
    return jnp.where(mirrored, 1 - value, value)


@jax.custom_jvp
def _betainc(a: Array, b: Array, x: Array) -> Array:
    return lax.betainc(a, b, x)


@_betainc.defjvp
def _betainc_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """JAX has no derivative along a or b. Forward mode finds each without storing the fraction's terms."""
    (a, b, x), (da, db, dx) = primals, tangents
    end, one = (x == 0) | (x == 1), jnp.ones_like(x)
    inner = jnp.where(end, 0.5, x)
    along_a = jax.jvp(lambda a: _beta_by_fraction(a, b, inner), (a,), (one,))[1]
    along_b = jax.jvp(lambda b: _beta_by_fraction(a, b, inner), (b,), (one,))[1]
    density = jnp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))
    return _betainc(a, b, x), jnp.where(end, 0, along_a) * da + jnp.where(end, 0, along_b) * db + density * dx


ENTRIES = (
    pointwise("lgamma", "log(abs(gamma(x)))", lax.lgamma, "x", floats=True),
    pointwise("digamma", "the derivative of lgamma, and +inf at its poles", _digamma, "x", floats=True),
    pointwise("polygamma", "the nth derivative of digamma", _polygamma, "n, x", floats=True),
    pointwise("igamma", "the regularised lower incomplete gamma function", lax.igamma, "a, x", floats=True),
    pointwise("igammac", "the regularised upper incomplete gamma function", lax.igammac, "a, x", floats=True),
    pointwise("betainc", "the regularised incomplete beta function", _betainc, "a, b, x", floats=True),
    pointwise("zeta", "Hurwitz's zeta function, the sum of (q + k) ** -x", special.zeta, "x, q", floats=True),
)
