"""Kernels on the diagonals of the last two axes. They select and never multiply by a mask, so NaN cannot spread."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.typing import DTypeLike

from jaxops._numerics import blocks


def _offsets(rows: int, cols: int) -> Array:
    """Column minus row: 0 on the diagonal, positive above it."""
    return lax.broadcasted_iota(jnp.int32, (rows, cols), 1) - lax.broadcasted_iota(jnp.int32, (rows, cols), 0)


def eye(*, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jnp.broadcast_to((_offsets(*shape[-2:]) == 0).astype(dtype), shape)


def diagonal_length(shape: tuple[int, ...], offset: int) -> int:
    length = min_dim(shape[-2] + min(offset, 0), shape[-1] - max(offset, 0))
    return max_dim(length, 0) if offset else length


def matrix_set_diag(x: Array, diagonal: Array, *, offset: int = 0) -> Array:
    (rows, cols), first = x.shape[-2:], max(-offset, 0)
    diagonal = blocks.pad(diagonal.astype(x.dtype), diagonal.ndim - 1, first, rows - first - diagonal.shape[-1], 0)
    return jnp.where(_offsets(rows, cols) == offset, diagonal[..., None], x)


def matrix_diag(x: Array, *, offset: int = 0) -> Array:
    return matrix_set_diag(jnp.zeros((*x.shape[:-1], *[x.shape[-1] + abs(offset)] * 2), x.dtype), x, offset=offset)


def matrix_diag_part(x: Array, *, offset: int = 0) -> Array:
    positions = jnp.arange(diagonal_length(x.shape, offset))
    rows, cols = positions - min(offset, 0), positions + max(offset, 0)
    return x.at[..., rows, cols].get(mode="promise_in_bounds", wrap_negative_indices=False)


def diag(x: Array) -> Array:
    return matrix_diag(x.ravel()).reshape(x.shape * 2)


def diag_part(x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    return matrix_diag_part(x.reshape(math.prod(half), math.prod(half))).reshape(half)


def matrix_band_part(x: Array, *, lower: int, upper: int) -> Array:
    offsets = _offsets(*x.shape[-2:])
    return jnp.where((offsets >= -lower) & (offsets <= upper), x, jnp.zeros((), x.dtype))


def trace(x: Array, *, offset: int) -> Array:
    return matrix_diag_part(x, offset=offset).sum(-1, dtype=x.dtype)
