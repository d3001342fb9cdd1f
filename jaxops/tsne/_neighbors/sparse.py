"""Exact neighbour search among sparse points, with only one block of queries dense at a time.

For both spreads, s(q, c) = s(q, 0) + the sum over c's stored columns j of s(q[j], c[j]) - s(q[j], 0).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import chunking
from jaxops._numerics.rows import TILE, add_at, iota, round_up, run_ids, take
from jaxops.tsne._neighbors.nearest import smallest, spread
from jaxops.tsne._types import SparseMatrix


class Operands(NamedTuple):
    points: chunking.Chunks
    sums: Array
    row_p: Array
    col_p: Array
    val_p: Array


def prepare(points: SparseMatrix, queries: SparseMatrix, block: int) -> tuple[Operands, dict[str, int]]:
    """Device arrays for SciPy CSR `points` and `queries`, and the static sizes for `among_all`."""
    # Hashed features may have millions of columns, of which only those in use matter.
    used = np.union1d(points.indices, queries.indices)
    narrow_points, narrow_queries = (x[:, used] if len(used) else x for x in (points, queries))
    row_p = narrow_queries.indptr.astype(np.int32)
    window = int(np.diff(np.append(row_p[::block], row_p[-1])).max())
    length = max(8 * TILE.now() // (chunking.WIDTH * block), 1)
    operands = Operands(
        chunking.from_scipy(narrow_points, min(length, 8192)),
        jnp.asarray(points.sum(1), jnp.float32),
        jnp.asarray(row_p),
        jnp.asarray(np.pad(narrow_queries.indices, (0, 1)), jnp.int32),
        jnp.asarray(np.pad(narrow_queries.data, (0, 1)), jnp.float32),
    )
    return operands, {"window": round_up(window), "columns": round_up(narrow_points.shape[1])}


def among_all(
    start: Array,
    operands: Operands,
    *,
    block: int,
    k: int,
    manhattan: bool,
    window: int,
    columns: int,
    skips_self: bool,
    centered_over: int | None,
) -> tuple[Array, Array]:
    """The neighbours of a block of queries. `centered_over` is the rows' length, if they are to be centred."""
    n, offsets = len(operands.sums), take(operands.row_p, start + iota(block + 1))
    positions = offsets[0] + iota(window)
    entries = take(operands.col_p, positions), run_ids(offsets - offsets[0], window)
    queries = jnp.zeros((columns, block), jnp.float32).at[entries].set(take(operands.val_p, positions), mode="drop")

    def corrections(chunks: chunking.Chunks) -> Array:
        facing = take(queries, chunks.columns)
        return (spread(facing - chunks.values[..., None], manhattan) - spread(facing, manhattan)).sum(0)

    spreads = add_at(n, operands.points.rows, lax.map(corrections, operands.points)) + spread(queries, manhattan).sum(0)
    if centered_over is not None:
        spreads -= (operands.sums[:, None] - queries.sum(0)) ** 2 / centered_over
    excluded = ((start + iota(block))[:, None] == iota(n)) & skips_self
    return smallest(jnp.where(excluded, jnp.inf, jnp.maximum(spreads.T, 0)), k)
