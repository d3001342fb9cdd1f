"""Products that keep their digits over a long axis, whatever the other sizes and whichever CPU runs them."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics.blocks import block_size, cut, is_known
from jaxops._numerics.carries import LONG

# On some CPUs, XLA's library adds the terms of a product one after another. Up to this many keep about four digits.
MANY_TERMS = 2**14
# More go in blocks of this size.
_BLOCK = ByBackend[int | None](cpu=2**11, accelerator=None)


def times(a: Array, b: Array, terms: int) -> Array:
    """`a * b`, for a sum of this many terms along the last axes.

    The library takes the sum of an array times a broadcast one for a matrix product. It cannot see through a selection.
    """
    if a.shape == b.shape or (is_known(terms) and terms <= MANY_TERMS):
        return a * b
    return jnp.where(lax.optimization_barrier(True), a * b, 0)


def matmul(a: Array, b: Array, precision: lax.PrecisionLike = None, most: int = MANY_TERMS) -> Array:
    """`a @ b`, in blocks if it has more than `most` terms. A product with a vector loses digits far sooner."""
    rows, terms, columns = *a.shape[-2:], b.shape[-1]
    if 1 in (rows, columns) and not (is_known(terms) and terms <= LONG):
        return times(a, b.mT, terms).sum(-1)[..., None] if columns == 1 else (a.mT * b).sum(-2, keepdims=True)

    def run(block: int | None) -> Array:
        if block is None:
            return jnp.matmul(a, b, precision=precision)
        size = block_size(terms, block)
        blocks = cut(a, a.ndim - 1, size, 0), cut(b, b.ndim - 2, size, 0)
        return jnp.einsum("...ibk,...bkj->...bij", *blocks, precision=precision).sum(-3)

    return _BLOCK.apply(run) if is_known(terms) and terms > most else run(None)
