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
from jaxops._numerics.blocks import along, cut, is_known, paste, shift
from jaxops._numerics.floats import times

# XLA's own scans are slow on a CPU, so there the state goes from block to block in a loop, or by blocks of blocks.
_ON_CPU = ByBackend(cpu=True, accelerator=False)
# Below this many sums, another level of blocks costs more to compile than it saves.
_FEW = 2**12
# The elements of an array that a CPU transposes within its cache.
_CACHED = 2**17
# A loop's state adds one term after another, and over this many steps equal terms lose about 1e-4.
_LONGEST_LOOP = 2**14
# Beyond that, the blocks go in groups of this many, each of which is summarised from 0.
_GROUP = 128
# The gates that are looked at in each such stretch.
_SAMPLES = 8


def _block_sums(x: Array, axis: int) -> Array:
    """XLA's reduction is the faster over neighbours in memory, unless it first has to copy the whole blocks out."""
    if axis == x.ndim - 1 and x.shape[axis] % scanning.BLOCK == 0:
        return scanning.summarise(partial(jnp.sum, axis=axis + 1, dtype=x.dtype, keepdims=True), [x], axis)
    return scanning.summarise(partial(scanning.final, jnp.add, 0, axis=axis, reverse=False), [x], axis)


def _cumsum(x: Array, axis: int, *, exclusive: bool, reverse: bool) -> Array:
    def whole(x: Array, exclusive: bool) -> Array:
        return lax.cumsum(shift(x, axis, 0, reverse=reverse) if exclusive else x, axis, reverse)

    def by_blocks(x: Array, exclusive: bool) -> Array:
        if not is_known(x.shape[axis]) or x.shape[axis] <= scanning.BLOCK:
            return whole(x, exclusive)
        totals = _block_sums(x, axis)
        many = is_known(totals.size) and totals.size > _FEW
        # Without the barriers XLA fuses one level into the next, and computes each sum again for every place.
        barrier = lax.optimization_barrier
        sums = barrier(by_blocks(barrier(totals), False)) if many else whole(totals, False)
        through = partial(scanning.running, jnp.add, axis=axis, reverse=reverse, exclusive=exclusive)
        return scanning.expand(through, [barrier(shift(sums, axis, 0, reverse=reverse))], [x], axis)

    return _ON_CPU.apply(lambda cpu: (by_blocks if cpu else whole)(x, exclusive))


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


def _is_long(length: int) -> bool:
    return is_known(length) and length > _LONGEST_LOOP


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

    def in_turn(first: Array, rows: Sequence[Array]) -> Array:
        return lax.scan(lambda state, run: (cross(state, run), state), first, rows, reverse=reverse)[1]

    def by_groups() -> Array:
        rows = [jnp.moveaxis(cut(x, axis, _GROUP, fill), axis + 1, 0) for x, fill in zip(runs, (1, 0, 0), strict=True)]
        nothing = [vary_like(jnp.full_like(rows[0][0], fill), *runs) for fill in (1, 0, 0)]
        (mantissa, exponent, total), _ = lax.scan(lambda a, b: (merge(a, b), None), nothing, rows, reverse=reverse)
        states = in_turn(entering((mantissa, exponent), total, axis, reverse), rows)
        return paste(jnp.moveaxis(states, 0, axis + 1), axis, count)

    def carry(sequential: bool) -> Array:
        if sequential and terms is not None and _is_long(count):
            return by_groups()
        if sequential or not is_known(count):
            first, *rows = (jnp.moveaxis(x, axis, 0) for x in (start, *runs))
            return jnp.moveaxis(in_turn(first[0], rows), 0, axis)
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


def _forgets(gates: Array, axis: int) -> Array:
    """Whether each stretch of `_LONGEST_LOOP` steps has gates well below 1, judged by some that are evenly spaced."""
    samples = lax.slice_in_dim(lax.stop_gradient(gates), 0, None, _LONGEST_LOOP // _SAMPLES, axis)
    return (cut(abs(samples), axis, _SAMPLES, 0) < 1 - _SAMPLES / _LONGEST_LOOP).any(axis + 1)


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

    def on_cpu() -> Array:
        if not in_order:
            return by_blocks()
        return shortcut(_forgets(gates, axis), by_steps, by_blocks) if _is_long(terms.shape[axis]) else by_steps()

    return _ON_CPU.apply(lambda cpu: on_cpu() if cpu else by_blocks())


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
