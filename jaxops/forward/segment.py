"""Segment kernels."""

from jax import Array

from jaxops.forward import indexing


def segment_sum(data: Array, ids: Array, *, shape: tuple[int, ...]) -> Array:
    return indexing.accumulate(shape, ids[..., None], data)
