"""Rules of the ops that copy an array: each element receives the sum over its copies."""

from jax import Array

from jaxops.forward import indexing
from jaxops.forward import tile as forward


def tile_to_shape_bp(x: Array, grad: Array, *, shape: tuple[int, ...]) -> Array:
    pairs = forward.copies_and_sizes(x.shape, shape)
    return grad.reshape(pairs).sum(tuple(range(0, len(pairs), 2))).reshape(x.shape)


def repeat_bp(x: Array, grad: Array, *, repeats: int | tuple[int, ...], axis: int | None) -> Array:
    shape, axis = ((x.size,), 0) if axis is None else (x.shape, axis)
    if isinstance(repeats, tuple):
        return indexing.accumulate(shape, forward.origins(repeats), grad, axis=axis).reshape(x.shape)
    return grad.reshape(*shape[: axis + 1], repeats, *shape[axis + 1 :]).sum(axis + 1).reshape(x.shape)
