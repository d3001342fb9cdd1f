"""Rules of the diagonal ops. All are linear, and each one's transpose is another of them."""

import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jaxops.forward import matrix as forward


def diag_bp(x: Array, grad: Array) -> Array:
    return forward.diag_part(grad)


def diag_part_bp(x: Array, grad: Array) -> Array:
    return forward.diag(grad)


def matrix_diag_bp(x: Array, grad: Array) -> Array:
    return forward.matrix_diag_part(grad)


def matrix_diag_part_bp(x: Array, grad: Array) -> Array:
    return forward.matrix_set_diag(jnp.zeros(x.shape, grad.dtype), grad)


def matrix_set_diag_bp(x: Array, diagonal: Array, grad: Array) -> tuple[Array, Array]:
    return forward.matrix_set_diag(grad, jnp.zeros(diagonal.shape, grad.dtype)), forward.matrix_diag_part(grad)


def matrix_band_part_bp(x: Array, grad: Array, *, lower: int, upper: int) -> Array:
    return forward.matrix_band_part(grad, lower=lower, upper=upper)


def trace_bp(x: Array, grad: Array) -> Array:
    return matrix_diag_part_bp(x, jnp.broadcast_to(grad[..., None], (*grad.shape, min_dim(*x.shape[-2:]))))
