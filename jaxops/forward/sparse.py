"""Kernels of the Barnes-Hut ops, most of them on sparse matrices in CSR form.

Only the positions from `row_p[0]` up to `row_p[-1]` are entries; whatever lies outside is never read. A malformed
matrix, which cannot be refused when it is traced, turns float results into NaN.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import is_float, widen
from jaxops._numerics import indexing, ranking
from jaxops._numerics.basics import MAX_INT32, add_at, iota, run_ids, starts, take_clamped
from jaxops._numerics.blocks import is_known
from jaxops._numerics.similarity import UNROLLED
from jaxops.forward.segment import Segments


class Pattern(NamedTuple):
    """The pattern of P + Pᵀ. Input entry i adds to the output positions `own[i]` and `mirrored[i]`."""

    row_p: Array
    col_p: Array
    own: Array
    mirrored: Array


class Halves(NamedTuple):
    """Where the two halves of each value go, and whether the matrix is well formed and fits."""

    own: Array
    mirrored: Array
    sound: Array


def is_stored(row_p: Array, col_p: Array) -> Array:
    """Whether each position holds an entry."""
    position = iota(col_p.size)
    return (position >= row_p[0]) & (position < row_p[-1])


def _coordinates(row_p: Array, col_p: Array) -> tuple[Array, Array]:
    """The row and column at each position; both are -1 where there is no entry."""
    rows = run_ids(row_p, col_p.size)
    stored = (rows >= 0) & (rows < row_p.size - 1)
    return jnp.where(stored, rows, -1), jnp.where(stored, col_p, -1)


def _is_well_formed(row_p: Array, col_p: Array, columns: int) -> Array:
    stray = is_stored(row_p, col_p) & ((col_p < 0) | (col_p >= columns))
    return (row_p[0] >= 0) & (row_p[-1] <= col_p.size) & (jnp.diff(row_p) >= 0).all() & ~stray.any()


def symmetric_pattern(row_p: Array, col_p: Array, size: int) -> Pattern:
    """Lay out P + Pᵀ in `size` positions.

    Entry (r, c) gives one half to row r and one to row c. The row counts fix each half's place in a list by rows, in
    the order of the entries. Halves with the same column in a row then share a slot, which leaves libnd4j's order.
    """
    n, ends = row_p.size - 1, jnp.stack(_coordinates(row_p, col_p), 1)
    # Unused positions gather in a row n, after all others.
    rows, cols = (jnp.where(x < 0, n, x).ravel() for x in (ends, ends[:, ::-1]))
    list_p = starts(Segments((n,)).sum(jnp.ones_like(rows), rows))
    places = ranking.stable_places(rows, list_p)
    cols = add_at(cols.size, places, cols)
    slots = ranking.number_distinct(cols, list_p)
    out_row_p = jnp.where(list_p < slots.size, take_clamped(slots, list_p), slots.max() + 1)
    out_col_p = jnp.zeros(size, jnp.int32).at[slots].set(cols * (cols < n), mode="drop", wrap_negative_indices=False)
    own, mirrored = (jnp.where(is_stored(row_p, col_p), take_clamped(slots, places[side::2]), -1) for side in (0, 1))
    return Pattern(out_row_p, out_col_p, own, mirrored)


def _inspected(row_p: Array, col_p: Array, columns: int) -> tuple[Array, Array, Array]:
    """The structure as int32, never empty, and whether it is well formed."""
    row_p, col_p = as_int32(row_p), as_int32(col_p)
    return row_p, _not_empty(col_p), _is_well_formed(row_p, col_p, columns)


def as_int32(x: Array) -> Array:
    return (
        x.astype(jnp.int32) if x.dtype.itemsize < 8 else jnp.where((x < 0) | (x > MAX_INT32), -1, x).astype(jnp.int32)
    )


def _not_empty(x: Array) -> Array:
    """Gathers refuse an empty operand, so give it one unused position."""
    return x if x.size else jnp.pad(x, (0, 1))


def unless_malformed(x: Array, sound: Array) -> Array:
    """A product rather than a select, so that the NaN reaches derivatives too."""
    return x * jnp.where(sound, 1, jnp.nan).astype(x.dtype) if is_float(x) else x


def row_count(row_p: Array, col_p: Array) -> Array:
    """The number of entries in each row of P + Pᵀ."""
    row_p, col_p, sound = _inspected(row_p, col_p, row_p.size - 1)
    return jnp.where(sound, jnp.diff(symmetric_pattern(row_p, col_p, 0).row_p), -1)


def _laid_out(row_p: Array, col_p: Array, size: int) -> tuple[Pattern, Halves]:
    row_p, col_p, sound = _inspected(row_p, col_p, row_p.size - 1)
    pattern = symmetric_pattern(row_p, col_p, size)
    return pattern, Halves(pattern.own, pattern.mirrored, sound & (pattern.row_p[-1] <= size))


def halves(row_p: Array, col_p: Array, val_p: Array, *, size: int) -> Halves:
    return _laid_out(row_p, col_p, size)[1]


def symmetrized(row_p: Array, col_p: Array, val_p: Array, *, size: int) -> tuple[tuple[Array, Array, Array], Halves]:
    """Add half of each value to both its slots. Halving first keeps a sum that fits from overflowing."""
    pattern, to = _laid_out(row_p, col_p, size)
    values = unless_malformed(_not_empty(val_p), to.sound)

    def total(parts: Array) -> Array:
        # Repeated columns are summed once and the sum is mirrored, so the result is symmetric to the last bit.
        own = Segments((size,)).sum(parts, to.own)
        sums = indexing.read(own, to.own[:, None])
        return own + indexing.put(lax.scatter, jnp.zeros_like(own), to.mirrored[:, None], sums)

    if is_float(values):
        return (pattern.row_p, pattern.col_p, total(values / 2)), to
    odd = total((values & 1).astype(jnp.int32))
    floor = total(values >> 1) + (odd >> 1).astype(values.dtype)
    return (pattern.row_p, pattern.col_p, floor + ((floor < 0) & (odd & 1 == 1)).astype(values.dtype)), to


class Edges(NamedTuple):
    """Each entry's ends, its value, its offset d = y[row] - y[col] and 1 / (1 + |d|²), shaped to broadcast."""

    rows: Array
    cols: Array
    value: Array
    offset: Array
    weight: Array
    sound: Array


def dot(a: Array, b: Array) -> Array:
    """Of each pair of rows, as a column."""
    if not is_known(a.shape[1]) or not 0 < a.shape[1] <= UNROLLED:
        return (a * b).sum(1, keepdims=True)
    return reduce(jnp.add, (a[:, i, None] * b[:, i, None] for i in range(a.shape[1])))


def edges(row_p: Array, col_p: Array, val_p: Array, y: Array) -> Edges:
    row_p, col_p, sound = _inspected(row_p, col_p, y.shape[0])
    (rows, cols), y = _coordinates(row_p, col_p), widen(y)
    value = jnp.where(rows < 0, 0, _not_empty(val_p).astype(y.dtype))[:, None]
    offset = indexing.take(y, rows[:, None]) - indexing.take(y, cols[:, None])
    return Edges(rows, cols, value, offset, 1 / (1 + dot(offset, offset)), sound)


def edge_forces(row_p: Array, col_p: Array, val_p: Array, y: Array) -> Array:
    e = edges(row_p, col_p, val_p, y)
    return unless_malformed(Segments(y.shape).sum(e.value * (e.weight * e.offset), e.rows), e.sound)


def gains(gains: Array, grad: Array, step: Array) -> Array:
    disagreement = jnp.abs(jnp.sign(grad) - jnp.sign(step))
    updated = jnp.maximum(jnp.where(disagreement > 0, widen(gains) + 0.2, widen(gains) * 0.8), 0.01)
    return jnp.where(jnp.isnan(disagreement), jnp.nan, updated).astype(gains.dtype)


def contains(center: Array, half_width: Array, point: Array) -> Array:
    dtype = jnp.result_type(center, half_width, point, jnp.uint8)
    center, half_width, point = (widen(x.astype(dtype)) for x in (center, half_width, point))
    if is_float(point):
        return ((center - half_width <= point) & (point <= center + half_width)).all()
    # The ends of the cell may not fit an integer dtype, but the distance always fits its unsigned twin.
    unsigned = jnp.dtype(f"uint{8 * dtype.itemsize}")
    distance = (jnp.maximum(center, point) - jnp.minimum(center, point)).astype(unsigned)
    return ((half_width >= 0) & (distance <= half_width.astype(unsigned))).all()
