"""Ranks vectors of small integers: in one sequential pass on a CPU, and by sorting on an accelerator.

XLA compiles a loop that touches only a few scalars into a single native kernel. Each loop here reads its table just
once before writing to it, and passes the value on through its output. A second use of the value would be fused into
a second read, and XLA would then copy the whole table in every step. An output starts as a copy of the keys, because
zeros would be allocated long before they are needed.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxops._numerics.basics import SCALAR_LOOPS, add_at, cumsum, iota, take_clamped


def _read(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)


def _write(x: Array, i: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, value, i, 0, allow_negative_indices=False)


def _either(by_loop: Callable[..., Array], by_sort: Callable[..., Array], *arrays: Array) -> Array:
    # Plain vmap would turn each write into a scatter, which XLA does not compile into the loop.
    return SCALAR_LOOPS.apply(lambda loops: (sequential_vmap(by_loop) if loops else by_sort)(*arrays))


def _stable_order(keys: Array) -> Array:
    return lax.sort((keys.astype(jnp.uint32), iota(len(keys))), num_keys=1)[1]


def stable_places(keys: Array, offsets: Array) -> Array:
    """Where a stable sort puts each key, given that the run of key k starts at `offsets[k]`."""

    def by_loop(keys: Array, offsets: Array) -> Array:
        def place(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (free, places), key = state, _read(keys, i)
            places = _write(places, i, _read(free, key))
            return _write(free, key, _read(places, i) + 1), places

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(keys)), place, (offsets, keys))[1]

    def by_sort(keys: Array, offsets: Array) -> Array:
        return add_at(len(keys), _stable_order(keys), iota(len(keys)))

    return _either(by_loop, by_sort, keys, offsets)


def number_distinct(keys: Array, offsets: Array) -> Array:
    """Number the distinct keys of each run by their first occurrence, counting on from run to run.

    The runs start at `offsets`, and keys are below `len(offsets)`.
    """
    size, distinct = len(keys), len(offsets)
    opens_run = jnp.zeros(size, bool).at[offsets].set(True, mode="drop", wrap_negative_indices=False)

    def by_loop(keys: Array, opens_run: Array) -> Array:
        def number(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (latest, numbers, first, count), key = state, _read(keys, i)
            first, known = lax.select(_read(opens_run, i), count, first), _read(latest, key)
            numbers = _write(numbers, i, lax.select(known >= first, known, count))
            given = _read(numbers, i)
            return _write(latest, key, given), numbers, first, lax.max(count, given + 1)

        zero = jnp.zeros_like(keys, shape=())
        state: tuple[Array, ...] = jnp.full_like(keys, -1, shape=(distinct,)), keys, zero, zero
        return lax.fori_loop(jnp.int32(0), jnp.int32(size), number, state)[1]

    def by_sort(keys: Array, opens_run: Array) -> Array:
        order = _stable_order(keys)
        differs = (jnp.diff(take_clamped(keys, order)) != 0) | (jnp.diff(take_clamped(cumsum(opens_run), order)) != 0)
        heads = lax.cummax(jnp.where(jnp.pad(differs, (1, 0)), iota(size), 0))
        firsts = add_at(size, order, take_clamped(order, heads))
        return take_clamped(cumsum(firsts == iota(size)), firsts) - 1

    return _either(by_loop, by_sort, keys, opens_run)
