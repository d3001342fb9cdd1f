"""Rules of the diagonal ops. All are linear, and each one's transpose is another of them."""

import jax.numpy as jnp
from jax import Array

from jaxops.forward import matrix as forward


def diag_bp(x: Array, grad: Array) -> Array:
    return forward.diag_part(grad)


def diag_part_bp(x: Array, grad: Array) -> Array:
    return forward.diag(grad)


def matrix_diag_bp(x: Array, grad: Array, *, offset: int) -> Array:
    return forward.matrix_diag_part(grad, offset=offset)


def matrix_diag_part_bp(x: Array, grad: Array, *, offset: int) -> Array:
    return forward.matrix_set_diag(jnp.zeros(x.shape, grad.dtype), grad, offset=offset)


def matrix_set_diag_bp(x: Array, diagonal: Array, grad: Array, *, offset: int) -> tuple[Array, Array]:
    off_diagonal = forward.matrix_set_diag(grad, jnp.zeros(diagonal.shape, grad.dtype), offset=offset)
    return off_diagonal, forward.matrix_diag_part(grad, offset=offset)


def matrix_band_part_bp(x: Array, grad: Array, *, lower: int, upper: int) -> Array:
    return forward.matrix_band_part(grad, lower=lower, upper=upper)


def trace_bp(x: Array, grad: Array, *, offset: int) -> Array:
    diagonal = jnp.broadcast_to(grad[..., None], (*grad.shape, forward.diagonal_length(x.shape, offset)))
    return matrix_diag_part_bp(x, diagonal, offset=offset)
