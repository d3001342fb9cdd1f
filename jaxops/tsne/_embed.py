"""The whole of t-SNE in one call."""

from collections.abc import Sequence
from functools import partial

from jax.sharding import Mesh

from jaxops.tsne import _affinities, _neighbors, _programs, _progress, _start
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent.run import Run
from jaxops.tsne._input import checks, options, source
from jaxops.tsne._input.graph import GraphLike
from jaxops.tsne._input.options import Plan, Watch
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.source import Features, Source
from jaxops.tsne._result import Callback, Result
from jaxops.tsne._shards import Shards
from jaxops.tsne._types import DenseLike, TableLike


def embed(
    x: TableLike | GraphLike | Affinities,
    n_components: int = 2,
    perplexity: float | Sequence[float] = 30.0,
    seed: int = 0,
    *,
    metric: str = "euclidean",
    n_neighbors: int | None = None,
    search: str = "auto",
    reduce_to: int | None = None,
    init: str | DenseLike = "auto",
    schedule: Schedule | None = None,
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
        x: Anything that `affinities` takes: a dense or sparse table, a DataFrame, an AnnData, a `Neighbors` graph or
            precomputed distances. Or `Affinities`, which leave nothing to the options that would compute them.
        n_components: The map's dimensions. More than 3 need the exact method.
        perplexity, metric, n_neighbors, search: As for `affinities`.
        seed: Seeds the start. On a CPU the same seed gives the same bits.
        reduce_to: First project a wider table on this many principal axes. `transform` does the same to new rows.
        init: "geodesic", which unrolls the neighbour graph and is what "auto" means; "spectral"; "pca"; "random"; or an
            (n, n_components) array, which is used as it is.
        schedule: The iterations, exaggeration and step sizes. What it leaves out suits the start and the data.
        method: How to sum the repulsion: "exact", "fft", "barnes_hut", or "auto" for the fastest at this size.
        dof: The degrees of freedom of the map's kernel, (1 + d² / dof) ** -dof. Below 1 it shows finer clusters.
        angle: The accuracy of "barnes_hut", from 0 (exact) to 1.
        callback: Called with the `Result` so far after every `callback_every` iterations, and after the last. Returning
            True stops the run, which can be resumed.
        callback_every: How many iterations lie between its calls.
        progress: Show progress bars on stderr; needs tqdm.
        mesh: Share the search, the graph and the forces between all its devices. Every process passes the same `x`.

    Returns:
        A `Result`, whose `embedding` is the map: a float32 array of shape (n, n_components). It is not differentiable,
        and the call cannot be traced; `kl_divergence` and `optimize` work under JAX's transforms.

    Examples:
        >>> import numpy as np
        >>> blobs = np.random.default_rng(0).normal(size=(120, 20)) + 7 * np.eye(20)[np.arange(120) // 40]
        >>> embed(blobs, perplexity=10).embedding.shape
        (120, 2)
    """
    op, shards = "embed", options.shards(mesh)
    checks.eager(op, x, init)
    search = checks.choice(op, "search", search, options.SEARCHES)
    reduce_to = None if reduce_to is None else checks.count(op, "reduce_to", reduce_to, 1)
    watch = options.watch(op, callback, callback_every, progress)
    plan_for = partial(
        options.plan,
        op,
        n_components=n_components,
        init=init,
        seed=seed,
        phases=schedule,
        method=method,
        dof=dof,
        angle=angle,
    )
    with shards.active():
        perplexities = options.perplexities(op, perplexity)
        if isinstance(x, Affinities):
            options.check_unused(op, options.Recipe(perplexities, metric, n_neighbors, reduce_to), x._recipe)
            return through_stages(x, search, plan_for(x.shape[0], has_features=False, perplexity=None), watch, shards)
        data, names = source.converted(op, x, source.checked_metric(op, metric))
        plan = plan_for(
            data.shape[0],
            has_features=source.has_features(data, metric),
            perplexity=max(perplexities) if n_neighbors is None else None,
        )
        rows = source.for_affinities(
            op,
            data,
            perplexities,
            metric=metric,
            n_neighbors=n_neighbors,
            reduce_to=reduce_to,
            names=names,
            devices=shards.count,
        )
        return through_stages(rows, search, plan, watch, shards)


def through_stages(rows: Source | Affinities, search: str, plan: Plan, watch: Watch, shards: Shards) -> Result:
    """Neighbours, affinities, start and descent, from checked input."""
    features = rows.data if isinstance(rows, Source) and isinstance(rows.data, Features) else None
    with _programs.compiler() as ahead:
        if isinstance(rows, Affinities):
            p = _affinities.placed(rows._graph, rows._order, shards)
        else:
            if features is not None and _affinities.joint.is_roomy(rows.n, rows.k, shards):
                graph = _affinities.rehearse(ahead, rows)
                _start.rehearse(ahead, plan, graph)
                Run.rehearse(ahead, plan, graph)
            with _progress.bar("neighbours", watch.progress and features is not None) as report:
                p = _affinities.build(rows, _neighbors.find(rows, search, _affinities.RECALL, shards, report), shards)
        run = Run.begin(p, _start.first_map(plan, p, features, shards), plan, features, shards)
        if features is None and len(lonely := run.lonely()):
            others = f", nor have {len(lonely) - 1:,} more" if len(lonely) > 1 else ""
            checks.warn(f"embed: row {lonely[0]} of x has no neighbour{others}; its place in the map means nothing")
        return Result(run)._finished(watch)
