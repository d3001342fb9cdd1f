"""Shrinks the graph of affinities to a few hundred cells, each a patch of neighbouring rows.

Cells grow along the edges from random seeds, so none reaches across the gap between two folds of a sheet.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import chunking
from jaxops._numerics.basics import ceil_div, iota, take_clamped
from jaxops._numerics.chunking import Chunks
from jaxops.tsne._shards import Shards

# A power of two, so that a cell's number fits into the low bits of an affinity.
CELLS = 256
# These are seeded once the others have stopped growing, among the rows that those did not reach.
_RESERVED = 64
# Cells first grow only along edges with this share of the typical weight. Lighter ones may be short cuts.
_STRONG = 0.25
# Each pass takes a few dozen rows along a curve. This covers one of 100,000 rows, and far larger sheets.
_MAX_PASSES = 100


class Coarse(NamedTuple):
    """Each row's cell, and the affinities between the cells. Rows that no cell reached have the number `CELLS`."""

    cell: Array
    links: Array


def candidates(rows: int, rng: np.random.Generator) -> np.ndarray:
    """For each cell, the rows that may seed it, in order. Padding is never reached, and never chosen."""
    return rng.permutation(CELLS * ceil_div(rows, CELLS)).astype(np.int32).reshape(-1, CELLS).T.copy()


def coarsen(graph: Chunks, seeds: Array, count: Array, rows: int, shards: Shards, *, mutes: bool) -> Coarse:
    """Three rounds: strong edges from the first seeds, strong edges from the reserved ones, and then all edges.

    If it `mutes`, an edge lighter than the typical one adds to a link by the cube of its weight. The many light edges
    that reach across to another fold then weigh less than a few that join two neighbouring patches.
    """
    blocks, typical = chunking.filled(graph), shards.sum(jnp.square(graph.values.astype(jnp.float32)).sum())

    def grow(state: tuple[Array, ...]) -> tuple[Array, ...]:
        cell, stage, passes = state
        free = (take_clamped(cell, seeds) == CELLS) & (seeds < count)
        due = (iota(CELLS) >= CELLS - _RESERVED) == stage
        # A cell that has its seed must not get a second.
        due &= free.any(1) & (take_clamped(cell, seeds) != iota(CELLS)[:, None]).all(1)
        chosen = jnp.where(free & due[:, None], iota(seeds.shape[1]), seeds.shape[1]).min(1, keepdims=True)
        sown = cell.at[jnp.where(iota(seeds.shape[1]) == chosen, seeds, rows)].set(iota(CELLS)[:, None], mode="drop")
        lightest = jnp.where(stage < 2, _STRONG * typical, 0)

        def offers(best: Array, block: Chunks) -> Array:
            theirs, weights = take_clamped(sown, block.columns), block.values.astype(jnp.float32)
            bids = (lax.bitcast_convert_type(weights, jnp.int32) & -CELLS) | theirs
            bids = jnp.where((theirs < CELLS) & (weights > lightest), bids, -1)
            return best.at[block.rows].max(bids.max(-2), mode="drop", wrap_negative_indices=False)

        best = shards.max(chunking.fold(offers, jnp.full(rows, -1, jnp.int32), graph, blocks))
        joins = (sown == CELLS) & (best >= 0)
        grown = jnp.where(joins, best & (CELLS - 1), sown)
        is_done = ((grown < CELLS) | (iota(rows) >= count)).all()
        return grown, jnp.where(is_done, 3, stage + ~joins.any()), passes + 1

    state: tuple[Array, ...] = jnp.full(rows, CELLS, jnp.int32), jnp.int32(0), jnp.int32(0)
    cell = lax.while_loop(lambda state: (state[1] < 3) & (state[2] < _MAX_PASSES), grow, state)[0]

    def link(links: Array, block: Chunks) -> Array:
        pairs = (CELLS + 1) * take_clamped(cell, block.rows)[..., None, :] + take_clamped(cell, block.columns)
        weights = block.values.astype(jnp.float32)
        weights *= jnp.minimum(weights / typical, 1) ** 2 if mutes else 1
        return links.at[pairs].add(weights, mode="drop", wrap_negative_indices=False)

    links = shards.sum(chunking.fold(link, jnp.zeros((CELLS + 1) ** 2, jnp.float32), graph, blocks))
    return Coarse(cell, links.reshape(CELLS + 1, -1)[:CELLS, :CELLS])
