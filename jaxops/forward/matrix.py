"""Kernels on the diagonals of the last two axes. They select and never multiply by a mask, so NaN cannot spread."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim
from jax.typing import DTypeLike

from jaxops._numerics import blocks


def _offsets(rows: int, cols: int) -> Array:
    """Column minus row: 0 on the diagonal, positive above it."""
    return lax.broadcasted_iota(jnp.int32, (rows, cols), 1) - lax.broadcasted_iota(jnp.int32, (rows, cols), 0)


def eye(*, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jnp.broadcast_to((_offsets(*shape[-2:]) == 0).astype(dtype), shape)


def matrix_set_diag(x: Array, diagonal: Array) -> Array:
    rows, cols = x.shape[-2:]
    diagonal = blocks.pad(diagonal.astype(x.dtype), diagonal.ndim - 1, 0, cols - diagonal.shape[-1], 0)
    return jnp.where(_offsets(rows, cols) == 0, diagonal[..., None, :], x)


def matrix_diag(x: Array) -> Array:
    return matrix_set_diag(jnp.zeros((*x.shape, x.shape[-1]), x.dtype), x)


def matrix_diag_part(x: Array) -> Array:
    positions = jnp.arange(min_dim(*x.shape[-2:]))
    return x.at[..., positions, positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def diag(x: Array) -> Array:
    return matrix_diag(x.ravel()).reshape(x.shape * 2)


def diag_part(x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    return matrix_diag_part(x.reshape(math.prod(half), math.prod(half))).reshape(half)


def matrix_band_part(x: Array, *, lower: int, upper: int) -> Array:
    offsets = _offsets(*x.shape[-2:])
    return jnp.where((offsets >= -lower) & (offsets <= upper), x, jnp.zeros((), x.dtype))


def trace(x: Array) -> Array:
    return matrix_diag_part(x).sum(-1, dtype=x.dtype)
