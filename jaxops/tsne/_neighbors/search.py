"""Drives the neighbour searches from the host."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import round_up
from jaxops.tsne._input.space import Space
from jaxops.tsne._neighbors import cells, nearest, small, sparse
from jaxops.tsne._neighbors.nearest import DISTANCE_TILE
from jaxops.tsne._programs import call, capacity, padded_points
from jaxops.tsne._progress import Report, silent
from jaxops.tsne._shards import Shards, map_rows, to_host
from jaxops.tsne._types import Dense, Table, is_sparse

# Up to here, building an index costs more than it saves.
_EXACT_ROWS = ByBackend(cpu=20_000, accelerator=30_000)


class Found(NamedTuple):
    """Row i holds the neighbours of point `order[i]`, as rows. Rows beyond the points, and inf spreads, are padding."""

    spreads: Dense
    indices: Dense
    order: Dense


def among_themselves(
    points: Table, space: Space, k: int, method: str, recall: float, shards: Shards, report: Report = silent
) -> Found:
    """Each point's `k` nearest other points."""
    n = points.shape[0]
    wanted = method == "approximate" or (method == "auto" and n > _EXACT_ROWS.now())
    if wanted and not is_sparse(points):
        index = cells.Index(*shards.agree(tuple(call(cells.build, padded_points(points), np.int32(n)))))
        if found := _approximate(index, space.metric == "manhattan", k, recall, shards, report):
            return found._replace(order=np.asarray(found.order)[:n])
    is_plain = not is_sparse(points) and space.metric != "manhattan" and shards.leaves_to_host(n)
    lists = small.among_themselves(np.asarray(points, np.float32), k, report) if is_plain else None
    spreads, indices = lists or exact(points, None, space, k, shards, report)
    return Found(spreads, indices, np.arange(n, dtype=np.int32))


def exact(
    points: Table, queries: Table | None, space: Space, k: int, shards: Shards, report: Report = silent
) -> tuple[Array, Array]:
    """The spreads and indices of the `k` points nearest each query, or else each point, and then rows of padding."""
    n, tile, rows = capacity(points.shape[0]), DISTANCE_TILE.now(), (points if queries is None else queries).shape[0]
    # For new queries the block depends on the points alone, so that their rounding does not depend on their batch.
    block = min(max(tile // n, 128), round_up(n, 1), 4096)
    options: dict[str, Any] = {"k": k, "manhattan": space.metric == "manhattan", "report": report, "rows": rows}
    if not is_sparse(points):
        fitted, unit = padded_points(points), 1 if queries is None else None
        operands = fitted, np.int32(len(points)), None if queries is None else padded_points(queries, fitted.shape[1])
        options["rows"] = capacity(rows)
        return map_rows(shards, nearest.among_all, operands, block=block, row_work=n, unit=unit, **options)
    block = min(block, 64 if tile < 2**24 else 256)
    prepared, sizes = sparse.prepare(points, points if queries is None else queries, block)
    options |= sizes | {
        "skips_self": queries is None,
        "centered_over": len(space.center) if space.centers_rows else None,
    }
    return map_rows(shards, sparse.among_all, prepared, block=block, row_work=n + points.nnz // 8, **options)


def _approximate(
    index: cells.Index, manhattan: bool, k: int, recall: float, shards: Shards, report: Report
) -> Found | None:
    """Search with the least budget that reaches `recall` on a sample, or return None if exact search is as cheap."""
    sample = cells.Sample(*shards.agree(tuple(call(cells.sample, index, k=k, manhattan=manhattan))))
    n, budget = len(index.points), round_up(max(int(np.quantile(sample.budgets, recall)), 8 * k, 512))
    while budget <= n // 2:
        groups = DISTANCE_TILE.now() // (cells.GROUP * budget)
        options: dict[str, Any] = {"budget": budget, "k": k, "manhattan": manhattan, "report": report}
        block = cells.GROUP * max(groups, 1)
        spreads, indices = map_rows(
            shards, cells.search, index, rows=n, block=block, row_work=2 * budget, unit=cells.GROUP, **options
        )
        # The budget was an estimate, from a costlier ranking of the cells; a small shortfall is not worth a second run.
        if 1 - cells.recall(sample, to_host(spreads[np.asarray(sample.rows)])) <= 1.5 * (1 - recall):
            return Found(spreads, indices, index.order)
        budget *= 2
    return None
