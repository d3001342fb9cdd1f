"""Shrinks the graph of affinities to a few hundred cells, each a patch of neighbouring rows.

Cells grow along the edges from random seeds, so none reaches across the gap between two folds of a sheet.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxops._numerics.basics import ceil_div
from jaxops._numerics.chunking import Chunks
from jaxops.tsne._host import filled, fold, scatter, take, while_loop
from jaxops.tsne._shards import Shards
from jaxops.tsne._types import Dense, namespace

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

    cell: Any
    links: Any


def candidates(rows: int, rng: np.random.Generator) -> np.ndarray:
    """For each cell, the rows that may seed it, in order. Padding is never reached, and never chosen."""
    return rng.permutation(CELLS * ceil_div(rows, CELLS)).astype(np.int32).reshape(-1, CELLS).T.copy()


def coarsen(graph: Chunks, seeds: Dense, count: int | Array, rows: int, shards: Shards, *, mutes: bool) -> Coarse:
    """Three rounds: strong edges from the first seeds, strong edges from the reserved ones, and then all edges.

    If it `mutes`, an edge lighter than the typical one adds to a link by the cube of its weight. The many light edges
    that reach across to another fold then weigh less than a few that join two neighbouring patches. A graph of NumPy's
    arrays is worked on in NumPy.
    """
    xp, numbers = namespace(graph.values), np.arange(CELLS, dtype=np.int32)
    blocks, typical = filled(graph), shards.sum(xp.square(xp.asarray(graph.values, np.float32)).sum())

    def grow(state: tuple[Any, ...]) -> tuple[Any, ...]:
        cell, stage, passes = state
        free = (take(cell, seeds) == CELLS) & (seeds < count)
        due = (numbers >= CELLS - _RESERVED) == stage
        # A cell that has its seed must not get a second.
        due &= free.any(1) & (take(cell, seeds) != numbers[:, None]).all(1)
        chosen = xp.take_along_axis(seeds, free.argmax(1, keepdims=True), 1)[:, 0]
        sown = scatter("min", cell, xp.where(due, chosen, 0), xp.where(due, numbers, CELLS))
        lightest = xp.where(stage < 2, _STRONG * typical, 0)

        def offers(best: Dense, block: Chunks) -> Dense:
            theirs, weights = take(sown, block.columns), xp.asarray(block.values, np.float32)
            bids = xp.where((theirs < CELLS) & (weights > lightest), (weights.view(np.int32) & -CELLS) | theirs, -1)
            return scatter("max", best, block.rows, bids.max(-2))

        best = shards.max(fold(offers, xp.full(rows, -1, np.int32), graph, blocks))
        joins = (sown == CELLS) & (best >= 0)
        grown = xp.where(joins, best & (CELLS - 1), sown)
        is_done = ((grown < CELLS) | (xp.arange(rows) >= count)).all()
        return grown, xp.where(is_done, 3, stage + ~joins.any()), passes + 1

    state = xp.full(rows, CELLS, np.int32), np.int32(0), np.int32(0)
    cell = while_loop(lambda state: (state[1] < 3) & (state[2] < _MAX_PASSES), grow, state)[0]

    def link(links: Dense, block: Chunks) -> Dense:
        pairs = (CELLS + 1) * take(cell, block.rows)[..., None, :] + take(cell, block.columns)
        weights = xp.asarray(block.values, np.float32)
        return scatter("add", links, pairs, weights * xp.minimum(weights / typical, 1) ** 2 if mutes else weights)

    links = shards.sum(fold(link, xp.zeros((CELLS + 1) ** 2, np.float32), graph, blocks))
    return Coarse(cell, links.reshape(CELLS + 1, -1)[:CELLS, :CELLS])
