"""The whole of t-SNE in one call."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxops._core import validate
from jaxops._numerics.rows import take
from jaxops.tsne import _affinities, _descent, _graph, _pca, _progress, _search
from jaxops.tsne import _checks as checks
from jaxops.tsne._affinities import Affinities, Source
from jaxops.tsne._descent import Schedule, State
from jaxops.tsne._repulsion import Repulsion
from jaxops.tsne._result import Callback, Result, check_callback
from jaxops.tsne._run import Run
from jaxops.tsne._shards import Shards, local
from jaxops.tsne._space import Space

_START_DEVIATION = 1e-4
# Relative to that. It parts duplicates, and fills the axes that the data lack.
_JITTER = 0.01


def embed(
    x: Any,
    n_components: int = 2,
    perplexity: float | Sequence[float] = 30.0,
    seed: int = 0,
    *,
    metric: str = "euclidean",
    n_neighbors: int | None = None,
    search: str = "auto",
    reduce_to: int | None = None,
    init: Any = "auto",
    schedule: Schedule = Schedule(),  # noqa: B008 (it is frozen)
    method: str = "auto",
    dof: float = 1.0,
    angle: float = 0.5,
    callback: Callback | None = None,
    callback_every: int = 50,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> Result:
    """Embed the rows of `x` with t-SNE (van der Maaten and Hinton, 2008).

    Args:
        x: Anything that `affinities` takes: a dense or sparse table, a `Neighbors` graph or precomputed distances.
            Or `Affinities`, in which case the options that would compute them are not used.
        n_components: The map's dimensions. More than 3 need the exact method.
        perplexity, metric, n_neighbors, search: As for `affinities`.
        seed: Seeds the start. On a CPU the same seed gives the same bits.
        reduce_to: First project a wider table on this many principal axes. `transform` does the same to new rows.
        init: "pca", "random", or an (n, n_components) array, which is used as it is. "auto" is "pca" for a table.
        schedule: The iterations, exaggeration and step sizes.
        method: How to sum the repulsion: "exact", "fft", "barnes_hut", or "auto" for the fastest at this size.
        dof: The degrees of freedom of the map's kernel, (1 + d² / dof) ** -dof. Below 1 it shows finer clusters.
        angle: The accuracy of "barnes_hut", from 0 (exact) to 1.
        callback: Called with the `Result` so far after every `callback_every` iterations, and after the last.
            Returning True stops the run, which can be resumed.
        progress: Show progress bars on stderr; needs tqdm.
        mesh: Share the search, the graph and the forces between all its devices. Every process passes the same `x`.

    Examples:
        >>> blobs = np.random.default_rng(0).normal(size=(100, 5)) + 10 * (np.arange(100) % 2)[:, None]
        >>> embed(blobs, perplexity=10).embedding.shape
        (100, 2)
    """
    op, shards = "embed", Shards.over(mesh)
    checks.eager(op, x, init)
    n_components, seed = checks.count(op, "n_components", n_components, 1), checks.count(op, "seed", seed, 0)
    reduce_to = None if reduce_to is None else checks.count(op, "reduce_to", reduce_to, 1)
    schedule = _descent.checked(op, schedule)
    checks.choice(op, "search", search, _search.METHODS)
    check_callback(op, callback, callback_every)
    with shards.active():
        if isinstance(x, Affinities):
            source = Source(x.shape[0], 0, ())
        else:
            options: dict[str, Any] = {"metric": metric, "n_neighbors": n_neighbors, "reduce_to": reduce_to}
            source = _affinities.read(op, x, perplexity, shards, **options)
        repulsion = Repulsion.choose(op, method, (source.n, n_components), dof, angle)
        start = _start(op, init, source, n_components, seed)
        if isinstance(x, Affinities):
            p = Affinities(_graph.split(x._graph, shards), shards.put(x._order))
        else:
            with _progress.bar("neighbours", progress and source.found is None) as report:
                p = _affinities.build(source, search, shards, report)
        state = shards.put(shards.agree(_first_state(start, local(p._order))))
    run = Run(p, state, schedule, repulsion, source.space, source.points, shards)
    return Result(run).resume(callback=callback, callback_every=callback_every, progress=progress)


def _start(op: str, init: Any, source: Source, n_components: int, seed: int) -> Any:
    shape = source.n, n_components
    if not isinstance(init, str):
        given = checks.floats(op, "init", checks.table(op, "init", validate.as_array(op, "init", init)))
        validate.check_shape(op, "init", given, shape, "a row for each point and a column for each component")
        checks.require(op, "init", given, lambda y: abs(y) < 1e9, "under 1e9 in size")
        if not (given != given[0]).any():
            raise ValueError(f"{op}: init must not put every point in one place, where all forces vanish")
        return given.astype(np.float32)
    checks.choice(op, "init, if not an array,", init, ("auto", "pca", "random"))
    if source.space is None and init == "pca":
        raise ValueError(f"{op}: init='pca' needs a table of features; use 'random' or an array with precomputed input")
    if source.space is None or init == "random":
        return _noise(shape, seed)
    return pca_start(source.space, source.points, n_components, seed)


def pca_start(space: Space, points: Any, n_components: int, seed: int) -> Array:
    axes = _pca.axes(points, n_components, space.centers_rows and space.axes is None)
    return _scaled(_pca.project(points, axes, clip=True), _noise((points.shape[0], n_components), seed))


def _noise(shape: tuple[int, int], seed: int) -> np.ndarray:
    """From NumPy, whose stream is the same on every backend and JAX version, and needs no compiling."""
    return _START_DEVIATION * np.random.default_rng(seed).standard_normal(shape, np.float32)


@jax.jit
def _scaled(scores: Array, noise: Array) -> Array:
    scores -= scores.mean(0)
    deviation = scores[:, 0].std()
    return scores * jnp.where(deviation > 0, _START_DEVIATION / deviation, 0) + _JITTER * noise


@jax.jit
def _first_state(start: Array, order: Array) -> State:
    return State.at(take(start, order))
