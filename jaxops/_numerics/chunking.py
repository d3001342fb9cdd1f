"""A layout of sparse rows that XLA runs fast.

Rows differ widely in length, so each is cut into chunks of `WIDTH` entries. Chunks lie along the last axis, where
the arithmetic vectorises, in blocks small enough for a CPU's cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.basics import TILE, ceil_div, iota, round_up, run_ids, starts, take_clamped

WIDTH = 16
_MAX_LENGTH = 8192


class Chunks(NamedTuple):
    """`rows` has shape (blocks, length); `columns` and `values` have (blocks, width, length). Padding has value 0."""

    rows: Array
    columns: Array
    values: Array


def count(row_p: Any) -> Any:
    return ceil_div(row_p[1:] - row_p[:-1], WIDTH).sum()


def shape_for(chunks: int, max_length: int = _MAX_LENGTH) -> tuple[int, int]:
    """The (blocks, length) that holds this many chunks."""
    blocks = ceil_div(max(chunks, 1), max_length)
    return blocks, round_up(ceil_div(chunks, blocks))


@partial(jax.jit, static_argnums=3)
def from_csr(row_p: Array, col_p: Array, val_p: Array, shape: tuple[int, int]) -> Chunks:
    n, size = len(row_p) - 1, shape[0] * shape[1]
    chunk_p = starts(ceil_div(jnp.diff(row_p), WIDTH))
    rows = jnp.minimum(run_ids(chunk_p, size), n - 1)
    first = take_clamped(row_p, rows) + WIDTH * (iota(size) - take_clamped(chunk_p, rows))
    rows, first, end = (x.reshape(shape) for x in (rows, first, take_clamped(row_p, rows + 1)))
    positions = first[:, None] + iota(WIDTH)[:, None]
    stored = positions < end[:, None]
    return Chunks(
        rows, jnp.where(stored, take_clamped(col_p, positions), 0), jnp.where(stored, take_clamped(val_p, positions), 0)
    )


def from_scipy(matrix: Any, max_length: int = _MAX_LENGTH) -> Chunks:
    row_p = matrix.indptr.astype(np.int32)
    spare = (0, round_up(matrix.nnz) - matrix.nnz)
    col_p, val_p = np.pad(matrix.indices.astype(np.int32), spare), np.pad(matrix.data.astype(np.float32), spare)
    return from_csr(row_p, col_p, val_p, shape_for(int(count(row_p)), max_length))


def map_blocks(function: Callable[[Chunks], Any], chunks: Chunks) -> Any:
    """Apply a function of one block to all of them: one by one on a CPU, and all at once on an accelerator."""
    if TILE.now() >= chunks.values.size:
        return jax.vmap(function)(chunks)
    return lax.map(function, chunks)


def filled(chunks: Chunks) -> Array:
    """The number of blocks up to the last that holds a value."""
    return jnp.where(jnp.abs(chunks.values).max((1, 2)) != 0, iota(len(chunks.rows)) + 1, 0).max()


def fold(add: Callable[[Any, Chunks], Any], total: Any, chunks: Chunks, blocks: Array | None = None) -> Any:
    """Add each block to a total, or only the first `blocks`. An accelerator's `add` gets them all at once."""
    if TILE.now() >= chunks.values.size:
        return add(total, chunks)

    def step(i: Array, total: Any) -> Any:
        return add(
            total, Chunks(*(lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False) for x in chunks))
        )

    return lax.fori_loop(0, len(chunks.rows) if blocks is None else blocks, step, total)
