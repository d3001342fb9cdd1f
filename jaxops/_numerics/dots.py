"""A matrix product that keeps its digits over a long axis, whatever the other sizes."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.blocks import is_known
from jaxops._numerics.carries import LONG


def matmul(a: Array, b: Array, precision: lax.PrecisionLike = None) -> Array:
    """`a @ b`. XLA sums a product of matrices in blocks, but on a CPU one with a vector term after term."""
    rows, terms, columns = *a.shape[-2:], b.shape[-1]
    if 1 in (rows, columns) and not (is_known(terms) and terms <= LONG):
        return (a * b.mT).sum(-1)[..., None] if columns == 1 else (a.mT * b).sum(-2, keepdims=True)
    return jnp.matmul(a, b, precision=precision)
