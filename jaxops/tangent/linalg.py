"""The tangents of the determinants. XLA would fuse a small matrix's whole gradient into each term of their sums."""

from jax import Array

from jaxops._numerics.elimination import Factors, inner
from jaxops.backward.linalg import cofactors, inverse_transposed
from jaxops.forward.linalg import SlogdetResult


def det(a: Array, direction: Array, *, saved: Factors) -> Array:
    return inner(direction, cofactors(a, saved))


def slogdet(a: Array, direction: Array, *, saved: Factors | None) -> tuple[Array | None, Array]:
    return SlogdetResult._make([None, inner(direction, inverse_transposed(a, saved))])
