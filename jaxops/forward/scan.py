"""Running sums and products.

A scan runs in three steps: each block is summarised, the summaries give the state that enters each block, and one
elementwise pass carries that state through the block. Only the first and the last step touch the whole array.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.dtypes import is_float
from jaxops._core.sharding import vary_like
from jaxops._numerics import blocks, floats
from jaxops._numerics.blocks import along, shift

_BLOCK = 8
_SEQUENTIAL = ByBackend(cpu=True, accelerator=False)


def _through_blocks(
    step: Callable[..., Array], state: Array, operands: Sequence[Array], axis: int, reverse: bool, keep: str
) -> Array:
    """Apply `state = step(state, *elements)` along `axis`, the places of a block, in one unrolled expression.

    `keep` is "last" for the final state, or "inclusive" or "exclusive" for the state after or before each place.
    """
    size = operands[0].shape[axis]
    shape = [size if i == axis else 1 for i in range(state.ndim)]
    for place in reversed(range(size)) if reverse else range(size):
        stepped = step(state, *(lax.slice_in_dim(x, place, place + 1, axis=axis) for x in operands))
        if keep == "last":
            state = stepped
        else:
            places, skipped = lax.broadcasted_iota(jnp.int32, shape, axis), keep == "exclusive"
            state = jnp.where(places <= place - skipped if reverse else places >= place + skipped, stepped, state)
    return state


def _cumsum(x: Array, axis: int, *, exclusive: bool, reverse: bool) -> Array:
    def plain(x: Array, exclusive: bool) -> Array:
        return lax.cumsum(shift(x, axis, 0, reverse=reverse) if exclusive else x, axis, reverse)

    def run(sequential: bool) -> Array:
        if x.shape[axis] <= _BLOCK:
            return plain(x, exclusive)
        cut = blocks.cut(x, axis, _BLOCK, 0)
        entering = plain(cut.sum(axis + 1, dtype=x.dtype, keepdims=True), exclusive=True)
        sums = _through_blocks(jnp.add, entering, [cut], axis + 1, reverse, "exclusive" if exclusive else "inclusive")
        return blocks.paste(sums, axis, x.shape[axis])

    return _SEQUENTIAL.apply(run)


def cumsum(x: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    return along(axes, partial(_cumsum, exclusive=exclusive, reverse=reverse), x) if x.size else x


# `factor * state`, where a factor of 0 also cancels a state that has overflowed.
times = with_derivatives_of(jnp.multiply, lambda factor, state: jnp.where(factor == 0, 0, factor * state))


def _block_products(factors: Array, axis: int) -> tuple[Array, Array]:
    plain = factors.prod(axis, keepdims=True)

    def careful() -> tuple[Array, Array]:
        mantissas, exponents = floats.split(factors)
        mantissa, exponent = floats.split(mantissas.prod(axis, keepdims=True))
        return mantissa, exponent + floats.sum_of_few(exponents, axis)

    return shortcut(floats.is_normal(plain), lambda: floats.split(plain), careful)


def recurrence(
    step: Callable[..., Array], factors: Array, terms: Array | None, axis: int, *, exclusive: bool, reverse: bool
) -> Array:
    """The states of `s = step(s, factor, term)` from 0 or, without terms, of `s = step(s, factor)` from 1.

    A step must multiply the state by its factor and may add something that does not depend on the state. The product of
    a run of factors is kept as a mantissa and an exponent, for it can be out of range where no state is.
    """
    multiply = jnp.multiply if terms is None else times

    def cross(state: Array, run: Sequence[Array]) -> Array:
        mantissa, exponent, *term = run
        return sum(term, floats.join(multiply(mantissa, state * 0.25), exponent + 2))

    def merge(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
        mantissa, exponent = floats.split(multiply(second[0], first[0]))
        return [mantissa, exponent + first[1] + second[1], *(cross(term, second) for term in first[2:])]

    def run(sequential: bool) -> Array:
        cut = [blocks.cut(x, axis, _BLOCK, fill) for x, fill in ((factors, 1), (terms, 0)) if x is not None]
        initial = 1 if terms is None else 0
        entering = vary_like(jnp.full_like(lax.slice_in_dim(cut[0], 0, 1, axis=axis + 1), initial), *cut)
        if entering.shape[axis] > 1:
            runs = list(_block_products(cut[0], axis + 1))
            if terms is not None:
                runs.append(_through_blocks(step, entering, cut, axis + 1, reverse, "last"))
            if sequential:
                start, *runs = (jnp.moveaxis(x, axis, 0) for x in (entering, *runs))
                _, states = lax.scan(lambda state, run: (cross(state, run), state), start[0], runs, reverse=reverse)
                entering = jnp.moveaxis(states, 0, axis)
            else:
                runs = lax.associative_scan(merge, runs, reverse, axis)
                entering = shift(cross(entering, runs) if terms is None else runs[2], axis, initial, reverse=reverse)
        states = _through_blocks(step, entering, cut, axis + 1, reverse, "exclusive" if exclusive else "inclusive")
        return blocks.paste(states, axis, factors.shape[axis])

    return _SEQUENTIAL.apply(run)


def cumprod(x: Array, *, axes: tuple[int, ...], exclusive: bool, reverse: bool) -> Array:
    def run(x: Array, axis: int) -> Array:
        if is_float(x):
            return recurrence(jnp.multiply, x, None, axis, exclusive=exclusive, reverse=reverse)
        factors = shift(x, axis, 1, reverse=reverse) if exclusive else x
        return lax.cumprod(factors.astype(jnp.uint8 if x.dtype == bool else x.dtype), axis, reverse).astype(x.dtype)

    return along(axes, run, x) if x.size else x
