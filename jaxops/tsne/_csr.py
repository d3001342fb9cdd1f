"""Kernels and backward rules on sparse matrices in CSR form.

Only the positions from `row_p[0]` up to `row_p[-1]` are entries; whatever lies outside is never read.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.forward import indexing
from jaxops.forward.segment import segment_sum
from jaxops.tsne import _tuning
from jaxops.tsne._arrays import add_at, cumsum, iota, map_blocks, run_ids, starts, take

_COUNTING_BLOCK = 32


class Pattern(NamedTuple):
    """The pattern of P + Pᵀ. Input entry i adds to the output positions `own[i]` and `mirrored[i]`."""

    row_p: Array
    col_p: Array
    own: Array
    mirrored: Array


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


class _Pairs(NamedTuple):
    """Entries (r, c) and (c, r) merge. Their *leader* is the first position that holds either.

    A leader opens one output entry in its row and, off the diagonal, one in its column's row: its mirror.
    """

    rows: Array
    cols: Array
    leaders: Array
    column_p: Array
    # Each entry's position in the transposed matrix.
    places: Array

    @classmethod
    def of(cls, row_p: Array, col_p: Array) -> "_Pairs":
        (rows, cols), size = coordinates(row_p, col_p), len(col_p)
        column_p = starts(segment_sum(jnp.ones_like(cols), cols, shape=(len(row_p) - 1,)))
        places = _stable_places(cols, column_p)
        # Each column's positions, ascending. Positions ascend with rows, so a binary search finds a row in a column.
        by_column = add_at(size, places, iota(size))

        def lead(r: Array, c: Array, place: Array) -> Array:
            # Only an entry below the diagonal can have its mirror before it.
            mirror = _first_at_least(by_column, take(column_p, r), take(column_p, r + (c < r)), take(row_p, c))
            repeats = (r >= 0) & (take(by_column, place - 1) >= take(row_p, r))
            low = jnp.where(repeats, take(column_p, c), place)
            own = _first_at_least(by_column, low, jnp.minimum(place + 1, size), take(row_p, r))
            return jnp.where(r < 0, size, jnp.where(mirror < take(row_p, c + 1), jnp.minimum(own, mirror), own))

        return cls(rows, cols, map_blocks(lead, _tuning.current().tile // 16, rows, cols, places), column_p, places)

    def counts(self) -> tuple[Array, Array, Array]:
        """For each output row: the mirrors from earlier rows, its own leaders, and the mirrors from later rows."""
        leads, shape = self.leaders == iota(len(self.cols)), (len(self.column_p) - 1,)
        mirrors = (leads & (self.rows != self.cols)).astype(jnp.int32)
        by_side = segment_sum(mirrors, 2 * self.cols + (self.rows > self.cols), shape=(2 * shape[0],))
        return by_side[::2], segment_sum(leads.astype(jnp.int32), self.rows, shape=shape), by_side[1::2]


def row_count(row_p: Array, col_p: Array) -> Array:
    """The number of entries in each row of P + Pᵀ."""
    earlier, own, later = _Pairs.of(row_p, col_p).counts()
    return earlier + own + later


def symmetric_pattern(row_p: Array, col_p: Array, size: int) -> Pattern:
    """Lay out P + Pᵀ in `size` positions. Each row is ordered by its entries' leaders, which is libnd4j's order."""
    rows, cols, leaders, _, places = pairs = _Pairs.of(row_p, col_p)
    earlier, own, later = pairs.counts()
    out_row_p, own_p, leads = starts(earlier + own + later), starts(own), leaders == iota(len(cols))
    # Before a leader's own entry come all earlier leaders and the mirrors in the rows so far; likewise for a mirror.
    own_slots = cumsum(leads) - 1 + take(out_row_p[:-1] - own_p[:-1] + earlier, rows)
    mirrors = add_at(len(cols), places, (leads & (rows != cols)).astype(jnp.int32))
    mirror_slots = take(cumsum(mirrors), places) - 1 + take(own_p, cols + (rows > cols))
    slots = lax.optimization_barrier((own_slots, jnp.where(rows == cols, own_slots, mirror_slots)))
    out_col_p = jnp.zeros(size, jnp.int32)
    for slot, column in zip(slots, (cols, rows), strict=True):
        out_col_p = out_col_p.at[jnp.where(leads, slot, -1)].set(column, mode="drop", wrap_negative_indices=False)
    return Pattern(out_row_p, out_col_p, *(jnp.where(rows < 0, -1, take(slot, leaders)) for slot in slots))


def symmetric_values(values: Array, own: Array, mirrored: Array, *, size: int) -> Array:
    """Add half of each value to both its slots. Halving first keeps a sum that fits from overflowing."""

    def total(parts: Array) -> Array:
        return indexing.put(lax.scatter_add, segment_sum(parts, own, shape=(size,)), mirrored[:, None], parts)

    if jnp.issubdtype(values.dtype, jnp.floating):
        return total(values / 2)
    odd = total((values & 1).astype(jnp.int32))
    floor = total(values >> 1) + (odd >> 1).astype(values.dtype)
    return floor + ((floor < 0) & (odd & 1 == 1)).astype(values.dtype)


def symmetric_values_bp(values: Array, own: Array, mirrored: Array, grad: Array, *, size: int) -> Array:
    return indexing.take(grad, own[:, None]) / 2 + indexing.take(grad, mirrored[:, None]) / 2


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
