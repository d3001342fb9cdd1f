"""Rules of the ops that copy an array: each element receives the sum over its copies."""

import math
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics import crowds, indexing
from jaxops._numerics.blocks import is_known
from jaxops.forward import tile as forward

# Up to this many tiles are added one by one; XLA's CPU library sums a few large ones slowly.
_UNROLLED_COPIES = ByBackend(cpu=32, accelerator=0)
_LARGE = 2**16  # elements; below this, how the copies are added makes no difference


def tile_to_shape_bp(x: Array, grad: Array, *, shape: tuple[int, ...]) -> Array:
    pairs = forward.copies_and_sizes(x.shape, shape)
    copies = range(0, len(pairs), 2)

    def total(unrolled: int) -> Array:
        # The leading axis of a broadcast is left to the sum, which costs one all-reduce when that axis is sharded.
        few = [i for i in copies if pairs[i] != 1 and (i > 0 or pairs[1] != 1)]
        parts = grad.reshape(pairs)
        if is_known(*pairs) and grad.size >= _LARGE and math.prod(pairs[i] for i in few) <= unrolled:
            for axis in few:
                parts = reduce(jnp.add, (lax.index_in_dim(parts, i, axis) for i in range(pairs[axis])))
        return parts.sum(tuple(copies)).reshape(x.shape)

    return _UNROLLED_COPIES.apply(total)


def repeat_bp(x: Array, grad: Array, *, repeats: int | tuple[int, ...], axis: int | None) -> Array:
    shape, axis = ((x.size,), 0) if axis is None else (x.shape, axis)
    if isinstance(repeats, tuple):
        origins = forward.origins(repeats)
        if max(repeats, default=0) > crowds.RUN:
            return indexing.accumulate(shape, origins, grad, axis=axis).reshape(x.shape)
        return indexing.put(lax.scatter_add, jnp.zeros(shape, grad.dtype), origins, grad, axis=axis).reshape(x.shape)
    return grad.reshape(*shape[: axis + 1], repeats, *shape[axis + 1 :]).sum(axis + 1).reshape(x.shape)
