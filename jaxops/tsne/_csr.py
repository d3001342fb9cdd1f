"""Kernels and backward rules on sparse matrices in CSR form.

Only the positions from `row_p[0]` up to `row_p[-1]` are entries; whatever lies outside is never read.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.forward import indexing
from jaxops.forward.segment import segment_sum
from jaxops.tsne import _tuning
from jaxops.tsne._arrays import add_at, iota, map_blocks, run_ids, starts, take

_COUNTING_BLOCK = 32


class Pattern(NamedTuple):
    """The pattern of P + Pᵀ. Input entry (r, c) adds to the output positions `slots[0]`, in row r, and `slots[1]`."""

    row_p: Array
    col_p: Array
    slots: Array


def coordinates(row_p: Array, col_p: Array) -> tuple[Array, Array]:
    """The row and column at each position; both are -1 where there is no entry."""
    rows = run_ids(row_p, len(col_p))
    stored = (rows >= 0) & (rows < len(row_p) - 1)
    return jnp.where(stored, rows, -1), jnp.where(stored, col_p, -1)


def is_well_formed(row_p: Array, col_p: Array, columns: int) -> Array:
    position = iota(len(col_p))
    stray = (position >= row_p[0]) & (position < row_p[-1]) & ((col_p < 0) | (col_p >= columns))
    return (row_p[0] >= 0) & (row_p[-1] <= len(col_p)) & (jnp.diff(row_p) >= 0).all() & ~stray.any()


def _stable_places(keys: Array, offsets: Array) -> Array:
    """Where a stable sort puts each key, given the `offsets` of their runs. Keys of -1 go to `len(keys)`."""
    size = len(keys)
    if _tuning.current().sorts_fast:
        order = lax.sort((keys.astype(jnp.uint32), iota(size)), num_keys=1)[1]
        return jnp.where(keys < 0, size, add_at(size, order, iota(size)))

    def place(free: Array, block: Array) -> tuple[Array, Array]:
        index = iota(_COUNTING_BLOCK)
        earlier = ((block[:, None] == block) & (index[:, None] < index)).sum(0, dtype=jnp.int32)
        places = jnp.where(block < 0, size, take(free, block) + earlier)
        # Writing the places back, rather than adding 1, orders the read before the write and spares a copy of `free`.
        return free.at[block].max(places + 1, mode="drop", wrap_negative_indices=False), places

    padded = jnp.pad(keys, (0, -size % _COUNTING_BLOCK), constant_values=-1)
    return lax.scan(place, offsets, padded.reshape(-1, _COUNTING_BLOCK))[1].ravel()[:size]


def _first_at_least(ordered: Array, low: Array, high: Array, target: Array) -> Array:
    """The first element of each sorted `ordered[low:high]` that reaches `target`, or `len(ordered)`."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        base, stride = state
        below = (stride <= high - base) & (take(ordered, base + stride - 1) < target)
        return jnp.where(below, base + stride, base), stride >> 1

    stride = jnp.int32(1) << (31 - lax.clz(jnp.maximum((high - low).max(), 1)))
    found = lax.while_loop(lambda state: state[1] > 0, advance, (low, stride))[0]
    return jnp.where(found < high, take(ordered, found), len(ordered))


def _leaders(row_p: Array, rows: Array, cols: Array) -> Array:
    """For each entry (r, c), the first position that holds (r, c) or (c, r)."""
    n, size = len(row_p) - 1, len(cols)
    column_p = starts(segment_sum(jnp.ones_like(cols), cols, shape=(n,)))
    places = _stable_places(cols, column_p)
    # Each column's positions, ascending. Positions ascend with rows, so a binary search finds a row in a column.
    by_column = add_at(size, places, iota(size))

    def lead(r: Array, c: Array, place: Array) -> Array:
        mirror = _first_at_least(by_column, take(column_p, r), take(column_p, r + 1), take(row_p, c))
        repeats = (r >= 0) & (take(by_column, place - 1) >= take(row_p, r))
        low = jnp.where(repeats, take(column_p, c), place)
        own = _first_at_least(by_column, low, jnp.minimum(place + 1, size), take(row_p, r))
        return jnp.where(r < 0, size, jnp.where(mirror < take(row_p, c + 1), jnp.minimum(own, mirror), own))

    return map_blocks(lead, _tuning.current().tile // 16, rows, cols, places)


def _emitted_rows(rows: Array, cols: Array, leaders: Array) -> Array:
    """Shape (entries, 2): each leader opens one output entry in its row and one in its column; the rest open none."""
    leads = leaders == iota(len(cols))
    return jnp.stack([jnp.where(leads, rows, -1), jnp.where(leads & (rows != cols), cols, -1)], 1)


def _count(emitted: Array, n: int) -> Array:
    return segment_sum(jnp.ones_like(emitted), emitted, shape=(n,))


def row_count(row_p: Array, col_p: Array) -> Array:
    """The number of entries in each row of P + Pᵀ."""
    rows, cols = coordinates(row_p, col_p)
    return _count(_emitted_rows(rows, cols, _leaders(row_p, rows, cols)).ravel(), len(row_p) - 1)


def symmetric_pattern(row_p: Array, col_p: Array, size: int) -> Pattern:
    """Lay out P + Pᵀ in `size` positions. Each row is ordered by its entries' leaders, which is libnd4j's order."""
    rows, cols = coordinates(row_p, col_p)
    leaders = _leaders(row_p, rows, cols)
    emitted = _emitted_rows(rows, cols, leaders).ravel()
    out_row_p = starts(_count(emitted, len(row_p) - 1))
    places = _stable_places(emitted, out_row_p)
    same_way = take(rows, leaders) == rows
    own = jnp.where(rows < 0, -1, take(places, 2 * leaders + ~same_way))
    mirrored = jnp.where((rows < 0) | (rows == cols), own, take(places, 2 * leaders + same_way))
    out_col_p = jnp.zeros(size, jnp.int32)
    for slot, column in ((own, cols), (mirrored, rows)):
        out_col_p = out_col_p.at[slot].set(column, mode="drop", wrap_negative_indices=False)
    return Pattern(out_row_p, out_col_p, jnp.stack([own, mirrored]))


def symmetric_values(values: Array, slots: Array, *, size: int) -> Array:
    """Add half of each value to both its slots. Halving first keeps a sum that fits from overflowing."""

    def total(parts: Array) -> Array:
        return segment_sum(jnp.broadcast_to(parts, slots.shape), slots, shape=(size,))

    if jnp.issubdtype(values.dtype, jnp.floating):
        return total(values / 2)
    odd = total((values & 1).astype(jnp.int32))
    floor = total(values >> 1) + (odd >> 1).astype(values.dtype)
    return floor + ((floor < 0) & (odd & 1 == 1)).astype(values.dtype)


def symmetric_values_bp(values: Array, slots: Array, grad: Array, *, size: int) -> Array:
    halves = indexing.take(grad, slots[..., None]) / 2
    return halves[0] + halves[1]


def _edge_terms(rows: Array, cols: Array, values: Array, y: Array) -> tuple[Array, Array, Array]:
    """Each entry's value, its offset d = y[row] - y[col] and 1 / (1 + |d|²), shaped to broadcast."""
    offset = indexing.take(y, rows[:, None]) - indexing.take(y, cols[:, None])
    return jnp.where(rows < 0, 0, values)[:, None], offset, 1 / (1 + (offset * offset).sum(1, keepdims=True))


def edge_forces(rows: Array, cols: Array, values: Array, y: Array) -> Array:
    value, offset, weight = _edge_terms(rows, cols, values, y)
    return segment_sum(value * (weight * offset), rows, shape=y.shape)


def edge_forces_bp(rows: Array, cols: Array, values: Array, y: Array, grad: Array) -> tuple[Array, Array]:
    """With w = 1 / (1 + |d|²), the Jacobian of w d in d is w I - 2 (w d)(w d)ᵀ."""
    value, offset, weight = _edge_terms(rows, cols, values, y)
    upstream, force = indexing.take(grad, rows[:, None]), weight * offset
    along = (upstream * force).sum(1, keepdims=True)
    pull = value * (weight * upstream - 2 * along * force)
    return along[:, 0], segment_sum(pull, rows, shape=y.shape) - segment_sum(pull, cols, shape=y.shape)
