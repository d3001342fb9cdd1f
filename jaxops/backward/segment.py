"""Segment rules."""

from jax import Array

from jaxops.forward import indexing


def segment_sum_bp(data: Array, ids: Array, grad: Array, *, shape: tuple[int, ...]) -> Array:
    return indexing.take(grad, ids[..., None])
