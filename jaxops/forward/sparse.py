"""Kernels and backward rules on sparse matrices in CSR form.

Only the positions from `row_p[0]` up to `row_p[-1]` are entries; whatever lies outside is never read.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import widen
from jaxops._numerics import indexing, ranking
from jaxops._numerics.rows import add_at, iota, run_ids, starts, take
from jaxops.forward.segment import segment_sum


class Pattern(NamedTuple):
    """The pattern of P + Pᵀ. Input entry i adds to the output positions `own[i]` and `mirrored[i]`."""

    row_p: Array
    col_p: Array
    own: Array
    mirrored: Array


def is_stored(row_p: Array, col_p: Array) -> Array:
    """Whether each position holds an entry."""
    position = iota(len(col_p))
    return (position >= row_p[0]) & (position < row_p[-1])


def coordinates(row_p: Array, col_p: Array) -> tuple[Array, Array]:
    """The row and column at each position; both are -1 where there is no entry."""
    rows = run_ids(row_p, len(col_p))
    stored = (rows >= 0) & (rows < len(row_p) - 1)
    return jnp.where(stored, rows, -1), jnp.where(stored, col_p, -1)


def is_well_formed(row_p: Array, col_p: Array, columns: int) -> Array:
    stray = is_stored(row_p, col_p) & ((col_p < 0) | (col_p >= columns))
    return (row_p[0] >= 0) & (row_p[-1] <= len(col_p)) & (jnp.diff(row_p) >= 0).all() & ~stray.any()


def symmetric_pattern(row_p: Array, col_p: Array, size: int) -> Pattern:
    """Lay out P + Pᵀ in `size` positions.

    Entry (r, c) gives one half to row r and one to row c. The row counts fix each half's place in a list by rows, in
    the order of the entries. Halves with the same column in a row then share a slot, which leaves libnd4j's order.
    """
    n, ends = len(row_p) - 1, jnp.stack(coordinates(row_p, col_p), 1)
    # Unused positions gather in a row n, after all others.
    rows, cols = (jnp.where(x < 0, n, x).ravel() for x in (ends, ends[:, ::-1]))
    list_p = starts(segment_sum(jnp.ones_like(rows), rows, shape=(n,)))
    places = ranking.stable_places(rows, list_p)
    cols = add_at(len(cols), places, cols)
    slots = ranking.number_distinct(cols, list_p)
    out_row_p = jnp.where(list_p < len(slots), take(slots, list_p), slots.max() + 1)
    out_col_p = jnp.zeros(size, jnp.int32).at[slots].set(cols * (cols < n), mode="drop", wrap_negative_indices=False)
    own, mirrored = (jnp.where(is_stored(row_p, col_p), take(slots, places[side::2]), -1) for side in (0, 1))
    return Pattern(out_row_p, out_col_p, own, mirrored)


def row_count(row_p: Array, col_p: Array) -> Array:
    """The number of entries in each row of P + Pᵀ."""
    return jnp.diff(symmetric_pattern(row_p, col_p, 0).row_p)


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


def gains(gains: Array, grad: Array, step: Array) -> Array:
    disagreement = jnp.abs(jnp.sign(grad) - jnp.sign(step))
    updated = jnp.maximum(jnp.where(disagreement > 0, widen(gains) + 0.2, widen(gains) * 0.8), 0.01)
    return jnp.where(jnp.isnan(disagreement), jnp.nan, updated).astype(gains.dtype)
