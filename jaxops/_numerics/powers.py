"""The powers in a p-norm and in its derivative."""

import jax.numpy as jnp
from jax import Array


def power(x: Array, p: float) -> Array:
    """`abs(x) ** p`, by multiplication if `p` is whole. At 0 a derivative that does not exist is 0."""
    if p % 1 == 0 and 0 <= p < 2**31:
        return (x if p % 2 == 0 else x * jnp.sign(x)) ** int(p)
    return jnp.where(x == 0, 0, abs(jnp.where(x == 0, 1, x)) ** p)


def slope(x: Array, p: float) -> Array:
    """The derivative of `power(x, p) / p`, and 0 at 0."""
    return x * power(x, p - 2) if p >= 2 else jnp.sign(x) * power(x, p - 1)


def root(total: Array, p: float) -> Array:
    return total if p == 1 else jnp.sqrt(total) if p == 2 else total ** (1 / p)


def ratio(x: Array, bound: Array) -> Array:
    """`x / bound` for magnitudes up to `bound`: 0 if that is 0, and 1 where both are infinite."""
    if bound.shape != x.shape:
        # XLA multiplies by the reciprocal of a broadcast divisor, which near the ends of the range is not a float.
        info = jnp.finfo(x.dtype)
        lift = jnp.where(bound < info.tiny, 1 / info.eps, jnp.ones_like(bound))
        scale = jnp.where(bound > 1 / info.tiny, 0.25, lift)
        x, bound = x * scale, bound * scale
    return jnp.where(jnp.isinf(x), jnp.sign(x), x / jnp.where(bound == 0, 1, bound))
