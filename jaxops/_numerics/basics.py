"""Small array helpers on unchecked input: iotas, clamped gathers, offsets of runs, and maps over blocks of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend

# Elements in the largest temporary of an element-wise loop body.
TILE = ByBackend(cpu=2**17, accelerator=2**28)
# Count and rank in loops over single elements, which XLA compiles to native code on a CPU, where it sorts slowly.
SCALAR_LOOPS = ByBackend(cpu=True, accelerator=False)
# The default is TF32 on GPUs and bfloat16 on TPUs, which cannot tell near neighbours apart.
PRECISE = lax.Precision.HIGHEST
MAX_INT32 = 2**31 - 1


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def round_up(size: int, bits: int = 4) -> int:
    """Round a size that depends on the data up to `bits` leading bits, so that similar data share compiled code."""
    unit = 1 << max(size.bit_length() - bits, 0)
    return ceil_div(max(size, 1), unit) * unit


def iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def take_clamped(x: Array, indices: Array) -> Array:
    """`x[indices]` with the indices clamped, and without the pass that wraps negative ones."""
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


def add_at(size: int, indices: Array, values: Array) -> Array:
    """Sum `values` into `size` rows, dropping indices out of range."""
    zeros = jnp.zeros((size, *values.shape[indices.ndim :]), values.dtype)
    return zeros.at[indices].add(values, mode="drop", wrap_negative_indices=False)


def cumsum(counts: Array) -> Array:
    """The running totals of a vector, in int32."""
    counts = counts.astype(jnp.int32)

    def run(by_loop: bool) -> Array:
        if by_loop:
            return lax.scan(lambda total, count: (total + count,) * 2, jnp.zeros_like(counts, shape=()), counts)[1]
        return jnp.cumsum(counts, dtype=jnp.int32)

    return SCALAR_LOOPS.apply(run)


def starts(counts: Array) -> Array:
    """The `len(counts) + 1` offsets of consecutive runs with these lengths."""
    return jnp.pad(cumsum(counts), (1, 0))


def run_ids(offsets: Array, size: int) -> Array:
    """For each of `size` positions, the run that holds it: -1 before the first, `len(offsets) - 1` after the last."""
    return cumsum(add_at(size, offsets, jnp.ones_like(offsets))) - 1


def fused_sums(terms: Sequence[Array], *axes: int) -> list[Array]:
    """Sum each array along `axes`. One reduction of them all fuses with the arithmetic; separate sums do not."""
    zeros = [np.zeros((), x.dtype) for x in terms]
    return lax.reduce(list(terms), zeros, partial(jax.tree.map, jnp.add), axes)


def pad_rows(x: Array, size: int, mode: str = "edge") -> Array:
    return jnp.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1), mode)


def map_blocks(function: Callable[..., Any], block: int, *arrays: Array) -> Any:
    """Apply a function of blocks of at most `block` rows to all the rows of `arrays`, one block after another."""
    rows = len(arrays[0])
    count = ceil_div(rows, max(block, 1))
    if count <= 1:
        return function(*arrays)
    block = ceil_div(rows, count)
    blocks = [pad_rows(x, count * block).reshape(count, block, *x.shape[1:]) for x in arrays]
    results = lax.map(lambda block: function(*block), blocks)
    return jax.tree.map(lambda x: x.reshape(count * block, *x.shape[2:])[:rows], results)
