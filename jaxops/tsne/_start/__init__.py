"""The fourth stage: the map that the descent starts from, in the graph's row order.

`coarse` shrinks the graph to cells, which `geodesic` lays out by their shortest paths and `spectral` by eigenvectors.
"""

from functools import partial

import jax
import numpy as np
from jax import Array

from jaxops._numerics.basics import ceil_div
from jaxops._numerics.chunking import Chunks
from jaxops.tsne import _host
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._input import pca
from jaxops.tsne._input.options import Plan
from jaxops.tsne._input.source import Features
from jaxops.tsne._programs import Ahead, call, capacity, shaped
from jaxops.tsne._shards import SPLIT, WHOLE, Shards, to_host
from jaxops.tsne._start import coarse, geodesic, spectral
from jaxops.tsne._start.coarse import CELLS
from jaxops.tsne._types import Dense, is_sparse

# The deviation of a start that the early phase is to untangle.
_TINY = 1e-4
# A map that is too small opens into a ring, whatever it showed, and one that is too large implodes. So a layout that
# is to be kept starts near its balance: at this exaggeration or less, a link between cells of 8 rows is about 0.5 long.
_LINK, _EXAGGERATION, _DEVIATIONS = 0.5, 4, (0.1, 30)
# Relative to the deviation. It parts duplicates and the rows of a cell, and fills the axes that the data lack.
_JITTER = 0.01
# The principal axes that stand in for a sparse table.
_SPARSE_AXES = 8
# Points have a typical size of 1. An outlier must not drag its cell's centre far away.
_MAX_COORDINATE = 1e3


def first_map(plan: Plan, p: Affinities, features: Features | None, shards: Shards) -> np.ndarray:
    (n, dimensions), order = plan.shape, to_host(p._order)
    if not isinstance(plan.init, str):
        return np.asarray(plan.init)[order]
    # From NumPy, whose stream is the same on every backend and JAX version, and needs no compiling.
    rng = np.random.default_rng(plan.seed)
    noise = rng.standard_normal(plan.shape, np.float32)
    if plan.init == "random":
        return _TINY * noise[order]
    if plan.init == "pca" and features is not None:
        return from_components(features, noise)[order]
    if plan.init == "spectral":
        y = _eigenmap(p._graph, coarse.candidates(capacity(n), rng), np.int32(n), capacity(n), dimensions, shards)
        return _scaled(to_host(y)[:n], noise, _TINY)
    y = _by_paths(p, order, features, dimensions, rng, shards)
    exaggeration = plan.schedule.early_exaggeration if plan.schedule.early_iterations else plan.schedule.exaggeration
    link = _LINK * (n / (8 * CELLS)) ** 0.25 * min(_EXAGGERATION / exaggeration, 1)
    return _scaled(y, noise, float(np.clip(link * y[:, 0].std(), *_DEVIATIONS)))


def rehearse(ahead: Ahead, plan: Plan, graph: Chunks) -> None:
    """Have the program of `first_map` compiled, if it needs the usual one."""
    n, rows = plan.shape[0], capacity(plan.shape[0])
    if isinstance(plan.init, str) and plan.init == "geodesic" and not Shards().leaves_to_host(n):
        seeds = shaped(CELLS, ceil_div(rows, CELLS), dtype=np.int32)
        ahead(_coarsened, graph, seeds, np.int32(n), rows=rows, shards=Shards())


def from_components(features: Features, noise: np.ndarray) -> np.ndarray:
    """The start on the principal axes, in input order."""
    return _scaled(np.asarray(_components(features, noise.shape[1])), noise, _TINY)


def _components(features: Features, count: int) -> Array:
    space, points, _ = features
    return pca.project(points, pca.axes(points, count, space.centers_rows and space.axes is None), clip=True)


def _scaled(y: np.ndarray, noise: np.ndarray, deviation: float) -> np.ndarray:
    y = y - y.mean(0)
    return deviation * (y / (y[:, 0].std() or 1) + _JITTER * noise)


def _by_paths(
    p: Affinities,
    order: np.ndarray,
    features: Features | None,
    dimensions: int,
    rng: np.random.Generator,
    shards: Shards,
) -> np.ndarray:
    """Each row at its cell's place. Without features, all the cells' centres coincide and all links are as long."""
    n, rows = len(order), capacity(len(order))
    seeds = coarse.candidates(rows, rng)
    guess = rng.standard_normal((CELLS, dimensions + geodesic.SPARE_AXES), np.float32)
    if shards.leaves_to_host(n):
        cell, links = coarse.coarsen(jax.tree.map(to_host, p._graph), seeds, n, rows, shards, mutes=True)
    else:
        cell, links = map(to_host, call(_coarsened, p._graph, seeds, np.int32(n), rows=rows, shards=shards))
    points: Dense = np.zeros((n, 1), np.float32)
    if features is not None:
        points = _components(features, _SPARSE_AXES) if is_sparse(features.points) else features.points
    points, cell = np.asarray(points, np.float32)[order], cell[:n].astype(np.int16)
    centers = _centers(points.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=points), cell)
    # Many small groups with no edge between them outnumber the seeds.
    if (stray := cell == CELLS).any():
        taken = np.unique(cell[~stray])
        picks = (
            rng.integers(len(taken), size=stray.sum()) if features is None else _closest(centers[taken], points[stray])
        )
        cell[stray] = taken[picks]
    return geodesic.layout(links, centers, guess)[cell]


def _centers(points: np.ndarray, cell: np.ndarray) -> np.ndarray:
    members = np.split(np.argsort(cell, stable=True), np.bincount(cell, minlength=CELLS).cumsum())[:CELLS]
    return np.stack([points[rows].sum(0) / max(len(rows), 1) for rows in members])


def _closest(centers: np.ndarray, points: np.ndarray) -> np.ndarray:
    blocks = np.array_split(points, ceil_div(len(points) * CELLS, _host.BLOCK))
    return np.concatenate([geodesic.squared_distances(block, centers).argmin(1) for block in blocks])


@partial(jax.jit, static_argnames=("rows", "shards"))
def _coarsened(graph: Chunks, seeds: Array, count: Array, *, rows: int, shards: Shards) -> coarse.Coarse:
    run = partial(coarse.coarsen, rows=rows, shards=shards, mutes=True)
    return shards.map(run, (SPLIT, WHOLE, WHOLE), WHOLE)(graph, seeds, count)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _eigenmap(graph: Chunks, seeds: Array, count: Array, rows: int, dimensions: int, shards: Shards) -> Array:
    def run(graph: Chunks, seeds: Array, count: Array) -> Array:
        return spectral.eigenmap(
            graph, coarse.coarsen(graph, seeds, count, rows, shards, mutes=False), dimensions, shards
        )

    return shards.map(run, (SPLIT, WHOLE, WHOLE), WHOLE)(graph, seeds, count)
