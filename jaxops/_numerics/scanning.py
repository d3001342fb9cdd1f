"""The two passes of a scan that touch the whole array: one summarises each block, one carries a state through it.

A block is a run of places along the scanned axis. Functions here receive many blocks at once, along `axis`, with their
places along the next axis. What is left after the last whole block is a shorter one, so nothing is padded or copied.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.blocks import is_known

# Each element repeats the steps before it in its block, and this many elements share a vector register.
BLOCK = 8

Step = Callable[..., Array]


def _cut(x: Array, axis: int) -> list[Array]:
    """The whole blocks, and the short one. A symbolic length has blocks of one."""
    length = x.shape[axis]
    if not is_known(length):
        return [jnp.expand_dims(x, axis + 1)]
    count, rest = divmod(length, BLOCK)
    parts = [(0, count, BLOCK), (length - rest, 1, rest)]
    return [
        lax.slice_in_dim(x, start, start + n * size, axis=axis).reshape(*x.shape[:axis], n, size, *x.shape[axis + 1 :])
        for start, n, size in parts
        if n * size
    ]


def summarise(function: Callable[..., Array], arrays: Sequence[Array], axis: int) -> Array:
    """One value for each block. `function(*blocks)` leaves one place in each."""
    parts = zip(*(_cut(x, axis) for x in arrays), strict=True)
    return jnp.concatenate([function(*blocks).squeeze(axis + 1) for blocks in parts], axis)


def expand(function: Callable[..., Array], states: Sequence[Array], arrays: Sequence[Array], axis: int) -> Array:
    """One value for each element, from `function(*states, *blocks)`. Each state has one value for each block."""
    results, start = [], 0
    for blocks in zip(*(_cut(x, axis) for x in arrays), strict=True):
        end = start + blocks[0].shape[axis]
        own = (jnp.expand_dims(lax.slice_in_dim(state, start, end, axis=axis), axis + 1) for state in states)
        results.append(lax.collapse(function(*own, *blocks), axis, axis + 2))
        start = end
    return jnp.concatenate(results, axis)


def _places(blocks: Sequence[Array], axis: int, reverse: bool) -> list[tuple[int, list[Array]]]:
    order = range(blocks[0].shape[axis + 1])[:: -1 if reverse else 1]
    return [(place, [lax.index_in_dim(x, place, axis + 1) for x in blocks]) for place in order]


def final(step: Step, initial: float, *blocks: Array, axis: int, reverse: bool) -> Array:
    """The state after `state = step(state, *elements)` at every place of a block, as one unrolled expression."""
    state = jnp.asarray(initial, blocks[0].dtype)
    for _, elements in _places(blocks, axis, reverse):
        state = step(state, *elements)
    return state


def running(step: Step, state: Array, *blocks: Array, axis: int, reverse: bool, exclusive: bool) -> Array:
    """The state after each place or, if `exclusive`, before it."""
    shape = [size if i == axis + 1 else 1 for i, size in enumerate(blocks[0].shape)]
    places = lax.broadcasted_iota(jnp.int32, shape, axis + 1)
    for place, elements in _places(blocks, axis, reverse):
        reached = places <= place - exclusive if reverse else places >= place + exclusive
        state = jnp.where(reached, step(state, *elements), state)
    return state
