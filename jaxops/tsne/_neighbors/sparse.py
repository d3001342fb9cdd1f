"""Exact neighbour search among sparse points, with only one block of queries dense at a time.

For both spreads, s(q, c) = s(q, 0) + the sum over c's stored columns j of s(q[j], c[j]) - s(q[j], 0). That cancels
where a neighbour is much nearer than the origin, and the block is then searched again with sums that do not round.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import chunking
from jaxops._numerics.basics import TILE, add_at, iota, round_up, run_ids, take_clamped
from jaxops.tsne._neighbors.nearest import smallest, spread
from jaxops.tsne._types import SparseMatrix

# Up to this ratio of s(q, 0) to the least spread, three digits of the spreads are right.
_MAX_CANCELLATION = 1e3
# Two sums of the same terms differ by less than this share. So a copy of a point lies at exactly 0.
_ROUNDING = 1e-5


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
    n, offsets = len(operands.sums), take_clamped(operands.row_p, start + iota(block + 1))
    positions = offsets[0] + iota(window)
    entries = take_clamped(operands.col_p, positions), run_ids(offsets - offsets[0], window)
    queries = (
        jnp.zeros((columns, block), jnp.float32).at[entries].set(take_clamped(operands.val_p, positions), mode="drop")
    )

    excluded = ((start + iota(block))[:, None] == iota(n)) & skips_self
    totals = spread(queries, manhattan).sum(0)

    def over_stored(terms: Callable[[Array, Array], list[Array]]) -> list[Array]:
        """For each point and query, the sums of `terms(q[j], c[j])` over the point's stored columns."""

        def sums(chunks: chunking.Chunks) -> list[Array]:
            stored = chunks.values[..., None]
            return [jnp.where(stored != 0, x, 0).sum(0) for x in terms(take_clamped(queries, chunks.columns), stored)]

        return [add_at(n, operands.points.rows, x) for x in lax.map(sums, operands.points)]

    def nearest(spreads: Array) -> tuple[Array, Array]:
        if centered_over is not None:
            spreads -= (operands.sums[:, None] - queries.sum(0)) ** 2 / centered_over
        return smallest(jnp.where(excluded, jnp.inf, jnp.maximum(spreads.T, 0)), k)

    def carefully() -> tuple[Array, Array]:
        unit = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(totals)[1] - 22, -120))

        def parts(q: Array) -> list[Array]:
            """Whole units, whose sums are exact, and what is left."""
            whole = jnp.floor(spread(q, manhattan) / unit) * unit
            return [whole, spread(q, manhattan) - whole]

        shared, whole, rest = over_stored(lambda q, c: [spread(q - c, manhattan), *parts(q)])
        all_whole, all_rest = (x.sum(0) for x in parts(queries))
        rest = jnp.where(jnp.abs(all_rest - rest) <= _ROUNDING * all_rest, 0, all_rest - rest)
        return nearest(shared + ((all_whole - whole) + rest))

    quick = nearest(totals + over_stored(lambda q, c: [spread(q - c, manhattan) - spread(q, manhattan)])[0])
    return lax.cond((totals > _MAX_CANCELLATION * quick[0][:, 0]).any(), carefully, lambda: quick)
