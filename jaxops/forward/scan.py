"""Running sums and products, and linear recurrences.

A scan runs in three steps: each block is summarised, the summaries give the state that enters each block, and one
elementwise pass carries that state through the block.
"""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.dtypes import is_float, wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics import floats, scanning
from jaxops._numerics.blocks import along, is_known, shift
from jaxops._numerics.floats import times

# XLA's own scans are slow on a CPU, so there the state goes from block to block in a loop, or by blocks of blocks.
_ON_CPU = ByBackend(cpu=True, accelerator=False)
# Below this many sums, another level of blocks costs more to compile than it saves.
_FEW = 2**12
# The elements of an array that a CPU transposes within its cache.
_CACHED = 2**17


def _block_sums(x: Array, axis: int) -> Array:
    """XLA's reduction is the faster over neighbours in memory, unless it first has to copy the whole blocks out."""
    if axis == x.ndim - 1 and x.shape[axis] % scanning.BLOCK == 0:
        return scanning.summarise(partial(jnp.sum, axis=axis + 1, dtype=x.dtype, keepdims=True), [x], axis)
    return scanning.summarise(partial(scanning.final, jnp.add, 0, axis=axis, reverse=False), [x], axis)


def _cumsum(x: Array, axis: int, *, exclusive: bool, reverse: bool) -> Array:
    def by_blocks(x: Array, exclusive: bool, again: bool) -> Array:
        if not is_known(x.shape[axis]) or x.shape[axis] <= scanning.BLOCK:
            return lax.cumsum(shift(x, axis, 0, reverse=reverse) if exclusive else x, axis, reverse)
        totals = _block_sums(x, axis)
        many = again and is_known(totals.size) and totals.size > _FEW
        # Without the barriers XLA fuses one level into the next, and computes each sum again for every place.
        barrier = lax.optimization_barrier
        sums = barrier(by_blocks(barrier(totals), False, again)) if many else lax.cumsum(totals, axis, reverse)
        through = partial(scanning.running, jnp.add, axis=axis, reverse=reverse, exclusive=exclusive)
        return scanning.expand(through, [barrier(shift(sums, axis, 0, reverse=reverse))], [x], axis)

    return _ON_CPU.apply(partial(by_blocks, x, exclusive))


def cumsum(x: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    return along(axes, partial(_cumsum, exclusive=exclusive, reverse=reverse), x) if x.size else x


def block_products(x: Array, axis: int) -> tuple[Array, Array]:
    """Each block's product as a mantissa and an exponent, for it can be out of range where no state of a scan is."""

    def combined(step: scanning.Step, initial: float, x: Array) -> Array:
        return scanning.summarise(partial(scanning.final, step, initial, axis=axis, reverse=False), [x], axis)

    def careful() -> tuple[Array, Array]:
        mantissa, exponent = floats.split(combined(lambda total, x: total * floats.split(x)[0], 1, x))
        return mantissa, exponent + combined(lambda total, x: total + floats.split(x)[1], 0, x)

    plain = combined(jnp.multiply, 1, x)
    return shortcut(floats.is_normal(plain), lambda: floats.split(plain), careful)


def entering(products: tuple[Array, Array], terms: Array | None, axis: int, reverse: bool) -> Array:
    """The state before each block, in `s = product * s + term` from 0 or, without terms, `s = product * s` from 1."""
    multiply, initial = (jnp.multiply, 1) if terms is None else (times, 0)
    runs = [*products] if terms is None else [*products, terms]
    start, count = vary_like(jnp.full_like(runs[0], initial), *runs), runs[0].shape[axis]

    def cross(state: Array, run: Sequence[Array]) -> Array:
        mantissa, exponent, *term = run
        return sum(term, floats.join(multiply(mantissa, state * 0.25), exponent + 2))

    def merge(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
        mantissa, exponent = floats.split(multiply(second[0], first[0]))
        return [mantissa, exponent + first[1] + second[1], *(cross(term, second) for term in first[2:])]

    def carry(sequential: bool) -> Array:
        if sequential or not is_known(count):
            first, *rows = (jnp.moveaxis(x, axis, 0) for x in (start, *runs))
            _, states = lax.scan(lambda state, run: (cross(state, run), state), first[0], rows, reverse=reverse)
            return jnp.moveaxis(states, 0, axis)
        merged = lax.associative_scan(merge, runs, reverse, axis)
        return shift(cross(start, merged) if terms is None else merged[2], axis, initial, reverse=reverse)

    return start if count == 1 else _ON_CPU.apply(carry)


def cumprod(x: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    def run(x: Array, axis: int) -> Array:
        if not is_float(x):
            return lax.cumprod(shift(x, axis, 1, reverse=reverse) if exclusive else x, axis, reverse)
        through = partial(scanning.running, jnp.multiply, axis=axis, reverse=reverse, exclusive=exclusive)
        return scanning.expand(through, [entering(block_products(x, axis), None, axis, reverse)], [x], axis)

    return along(axes, run, x) if x.size else x


def recur(step: scanning.Step, gates: Array, terms: Array, axis: int, *, reverse: bool, exclusive: bool) -> Array:
    """The states of `state = step(state, gate, term)` from 0, for a step that multiplies the state by the gate."""

    def by_blocks() -> Array:
        arrays, states = [gates, terms], block_products(gates, axis)
        sums = scanning.summarise(partial(scanning.final, step, 0, axis=axis, reverse=reverse), arrays, axis)
        through = partial(scanning.running, step, axis=axis, reverse=reverse, exclusive=exclusive)
        return scanning.expand(through, [entering(states, sums, axis, reverse)], arrays, axis)

    def by_steps() -> Array:
        def advance(state: Array, elements: list[Array]) -> tuple[Array, Array]:
            after = step(state, *elements)
            return after, state if exclusive else after

        rows = [jnp.moveaxis(x, axis, 0) for x in (gates, terms)]
        start = vary_like(jnp.zeros_like(rows[1][0]), *rows)
        return jnp.moveaxis(lax.scan(advance, start, rows, reverse=reverse)[1], 0, axis)

    # A plain loop is the faster on a CPU, unless it has to transpose arrays that do not fit the cache.
    in_order = all(size == 1 for size in terms.shape[:axis]) or (is_known(terms.size) and terms.size <= _CACHED)
    return _ON_CPU.apply(lambda on_cpu: by_steps() if on_cpu and in_order else by_blocks())


def alike(a: Array, b: Array, initial: Array | None) -> tuple[Array, Array]:
    """The gates and the inputs in one shape, and in the dtype of the state."""
    dtype = wide_dtype(jnp.result_type(a, b, b if initial is None else initial))
    return jnp.broadcast_to(a.astype(dtype), b.shape), b.astype(dtype)


def linear_recurrence(a: Array, b: Array, initial: Array | None, *, axis: int, reverse: bool) -> Array:
    a, b = alike(a, b, initial)
    if not b.size:
        return b
    if initial is not None:
        b = jnp.where(is_first(b, axis, reverse), times(a, initial) + b, b)
    return recur(lambda state, a, b: times(a, state) + b, a, b, axis, reverse=reverse, exclusive=False)


def is_first(x: Array, axis: int, reverse: bool) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, axis) == (x.shape[axis] - 1 if reverse else 0)
