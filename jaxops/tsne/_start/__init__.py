"""The fourth stage: the map that the descent starts from, in the graph's row order.

`coarse` shrinks the graph to cells, which `geodesic` lays out by their shortest paths and `spectral` by eigenvectors.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._numerics.basics import add_at, ceil_div
from jaxops._numerics.chunking import Chunks
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._input import pca
from jaxops.tsne._input.options import Plan
from jaxops.tsne._input.source import Features
from jaxops.tsne._neighbors import search
from jaxops.tsne._programs import Ahead, call, capacity, padded_points, points_shape, shaped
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


def rehearse(ahead: Ahead, plan: Plan, graph: Chunks, features: Features) -> None:
    """Have the program of `first_map` compiled, if it is the usual one."""
    if isinstance(plan.init, str) and plan.init == "geodesic":
        n, dimensions = plan.shape
        columns = _SPARSE_AXES if is_sparse(features.points) else features.points.shape[1]
        rows, guess = capacity(n), shaped(CELLS, dimensions + geodesic.SPARE_AXES)
        seeds = shaped(CELLS, ceil_div(rows, CELLS), dtype=np.int32)
        ahead(_layout, graph, seeds, np.int32(n), shaped(*points_shape(n, columns)), guess, shards=Shards())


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
    n = len(order)
    points: Dense = np.zeros((n, 1), np.float32)
    if features is not None:
        points = _components(features, _SPARSE_AXES) if is_sparse(features.points) else features.points
    points, seeds = padded_points(np.asarray(points)[order]), coarse.candidates(capacity(n), rng)
    guess = rng.standard_normal((CELLS, dimensions + geodesic.SPARE_AXES), np.float32)
    places, centers, cell = map(
        to_host, call(_layout, p._graph, seeds, np.int32(n), shards.put(points), guess, shards=shards)
    )
    # Many small groups with no edge between them outnumber the seeds.
    if (stray := cell[:n] == CELLS).any():
        taken = np.unique(cell[:n][~stray])
        nearest = rng.integers(len(taken), size=n) if features is None else search.closest(centers[taken], points)
        cell = np.where(stray, taken[nearest[:n]], cell[:n])
    return places[cell[:n]]


@partial(jax.jit, static_argnames="shards")
def _layout(
    graph: Chunks, seeds: Array, count: Array, points: Array, guess: Array, *, shards: Shards
) -> tuple[Array, Array, Array]:
    """The cells' places in the map and centres in the data, and each row's cell."""

    def run(graph: Chunks, seeds: Array, count: Array, points: Array, guess: Array) -> tuple[Array, Array, Array]:
        cell, links = coarse.coarsen(graph, seeds, count, len(points), shards, mutes=True)
        sums = add_at(
            CELLS, cell, jnp.pad(points.clip(-_MAX_COORDINATE, _MAX_COORDINATE), ((0, 0), (0, 1)), constant_values=1)
        )
        centers = sums[:, :-1] / jnp.maximum(sums[:, -1:], 1)
        return geodesic.layout(links, centers, guess), centers, cell

    return shards.map(run, (SPLIT, WHOLE, WHOLE, WHOLE, WHOLE), WHOLE)(graph, seeds, count, points, guess)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _eigenmap(graph: Chunks, seeds: Array, count: Array, rows: int, dimensions: int, shards: Shards) -> Array:
    def run(graph: Chunks, seeds: Array, count: Array) -> Array:
        return spectral.eigenmap(
            graph, coarse.coarsen(graph, seeds, count, rows, shards, mutes=False), dimensions, shards
        )

    return shards.map(run, (SPLIT, WHOLE, WHOLE), WHOLE)(graph, seeds, count)
