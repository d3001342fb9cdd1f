"""`jaxops tsne`: fit a map, resume a saved run, or place new rows in one.

JAX is imported as late as can be, so that a bad path or a bad file is refused at once.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxops.cli import _advice, _cache, _outputs, _parser, _read, _runs
from jaxops.cli._messages import count, log, rows_at
from jaxops.cli._outputs import Map
from jaxops.cli._read import Table, Text
from jaxops.cli._read.table import Matrix
from jaxops.cli._runs import Context

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxops.tsne import Result

_STARTS = (None, "auto", "geodesic", "spectral", "pca", "random")
# A map, and why the run could not be saved, if it could not.
_Outcome = tuple[Map, list[str]]


def run(args: Namespace) -> None:
    inputs = [args.file, args.label_file, args.into, args.init if _is_file(args.init) else None]
    _outputs.check(args.output, [path for path in inputs if path is not None], args.save)
    if args.resume is not None:
        # Only --save may replace the run that is resumed.
        for path in args.output:
            _outputs.check_apart(path, [args.resume])
    work = _resume if args.resume is not None else _place if args.into is not None else _fit
    with _cache.kept(not args.no_cache):
        outcome = work(args)
    _outputs.write(args.output, *outcome, title=args.title, continuous=args.continuous, size=args.point_size)


def _is_file(init: str | None) -> bool:
    return init not in _STARTS


def shows_progress(args: Namespace) -> bool:
    if args.quiet or not sys.stderr.isatty():
        return False
    if importlib.util.find_spec("tqdm") is None:
        log.info("progress bars need tqdm, which comes with the 'cli' extra")
        return False
    return True


def _fit(args: Namespace) -> _Outcome:
    options = dict(args.embed)
    _check_drawable(args, options.get("n_components", 2))
    table = _table(args)
    _check_colours(args, table.labels)
    rows, width = table.x.shape
    if rows < 2:
        raise ValueError(f"a map needs at least 2 rows, got {rows}")
    scale = _scale(table, args.metric) if options.pop("standardize", False) else None
    if args.metric is None:
        _advice.on_distances(table)
    if scale is None and args.metric != "precomputed":
        _advice.on_dominance(table)
    if _is_file(args.init):
        log.info(f"start: {args.init}")
        options["init"] = _start(args, rows)
    # Principal components keep Euclidean distances and angles, but not these.
    reduce_to = options.pop("reduce_to", 0 if args.metric in ("manhattan", "precomputed") else _parser.REDUCE_TO)
    if 0 < reduce_to < width:
        log.info(f"reducing {width:,} columns to {count(reduce_to, 'principal component')}; see --reduce-to")
        options["reduce_to"] = reduce_to

    from jaxops import tsne

    options |= {"schedule": tsne.Schedule(**args.schedule), "mesh": _mesh(args), "progress": shows_progress(args)}
    with _in_users_terms(table):
        start = functools.partial(tsne.embed, _scaled(table.x, scale), **options)
        return _descend(start, args, Context(table.features, table.ids, table.labels, scale))


def _resume(args: Namespace) -> _Outcome:
    from jaxops import tsne

    saved, context = _load(args.resume, args)
    _check_colours(args, context.labels)
    schedule = dataclasses.replace(saved.schedule, **args.schedule)
    if args.schedule and schedule.total <= saved.iteration:
        raise ValueError(
            f"{args.resume} has run {saved.iteration} iterations and the new schedule has {schedule.total}, "
            "so it would change nothing; raise --iterations or --late-iterations"
        )
    log.info(f"resuming {args.resume} at iteration {saved.iteration} of {schedule.total}")
    with _in_users_terms(None):
        go_on = functools.partial(saved.resume, tsne.Schedule(**args.schedule), progress=shows_progress(args))
        return _descend(go_on, args, context)


def _place(args: Namespace) -> _Outcome:
    saved, context = _load(args.into, args)
    if saved.iteration < saved.schedule.total:
        log.warning(f"{args.into} stopped at iteration {saved.iteration} of {saved.schedule.total}; see --resume")
    table = _table(args, context)
    _check_colours(args, table.labels, context.labels)
    if context.features and not table.features:
        log.warning("the new rows have no header, so their columns must be in the order of the saved run's")
    if context.scale is not None and table.x.shape[1] != context.scale.shape[1]:
        raise ValueError(f"the saved run has {context.scale.shape[1]} features, but the new rows {table.x.shape[1]}")
    with _in_users_terms(table):
        points = np.asarray(saved.transform(_scaled(table.x, context.scale)))
    log.info(f"placed {count(len(points), 'row')} in the map of {args.into}")
    return Map(points, table.ids, table.labels, Map(np.asarray(saved.embedding), labels=context.labels)), []


def _descend(start: Callable[..., "Result"], args: Namespace, context: Context) -> _Outcome:
    result, failures = _runs.descend(start, args.save, args.save_every, context)
    log.info(f"KL divergence {result.kl_divergence:.3f} after {count(result.iteration, 'iteration')}")
    return Map(np.asarray(result.embedding), context.ids, context.labels), failures


def _max_bytes(args: Namespace) -> int:
    return round((args.max_size or _parser.MAX_SIZE_MIB) * 2**20)


def _table(args: Namespace, fitted: Context | None = None) -> Table:
    flags = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(_read.Options)}
    flags |= {"max_bytes": _max_bytes(args), "features": fitted and fitted.features}
    options = _read.Options(**{name: value for name, value in flags.items() if value is not None})
    if args.label_file is None:
        table = _read.read_table(args.file, options)
    else:
        table = _read.read_table(args.file, dataclasses.replace(options, label=None))
        log.info(f"label: from {args.label_file} instead")
        table = _read.labelled(table, args.label_file, options)
    _advice.on_reading(table, options, args.metric)
    return table


def _start(args: Namespace, rows: int) -> np.ndarray:
    start = _read.read_table(args.init, _read.Options(max_bytes=_max_bytes(args)), features=r"tsne_\d+").x
    if start.shape != (shape := (rows, args.n_components or 2)):
        raise ValueError(
            f"{args.init}: --init needs {shape[1]} coordinates for each of {rows:,} rows, got {start.shape}"
        )
    return start if isinstance(start, np.ndarray) else start.toarray()


def _load(path: str, args: Namespace) -> tuple["Result", Context]:
    from jaxops import tsne

    try:
        with _in_users_terms(None):
            saved = tsne.load(path, mesh=_mesh(args))
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror or error}") from error
    _check_drawable(args, saved.embedding.shape[1])
    return saved, Context.of(saved)


def _mesh(args: Namespace) -> "Mesh | None":
    import jax

    if args.devices is None:
        return None
    if args.devices > jax.device_count():
        raise ValueError(f"--devices is {args.devices}, but JAX finds {count(jax.device_count(), 'device')}")
    return jax.sharding.Mesh(np.array(jax.devices()[: args.devices]), ("rows",))


def _check_drawable(args: Namespace, components: int) -> None:
    if components != 2 and any(map(_outputs.is_picture, args.output)):
        raise ValueError(f"a picture needs a map of 2 components, not {components}; write .csv or .npy instead")


def _check_colours(args: Namespace, *labels: Text | None) -> None:
    if args.continuous and not any(labels):
        raise ValueError("--continuous needs labels; see --label")
    for text in filter(None, labels if args.continuous else ()):
        _outputs.as_plotted(text.cells, continuous=True)


def _scale(table: Table, metric: str | None) -> np.ndarray:
    if metric == "precomputed" or not isinstance(table.x, np.ndarray):
        raise ValueError("--standardize needs a dense table of features, not distances or a sparse matrix")
    # The deviation of a constant column is rounding error, which must not be blown up.
    varies = (table.x != table.x[0]).any(0)
    return np.stack([table.x.mean(0, np.float64), np.where(varies, table.x.std(0, np.float64), 1)])


def _scaled(x: Matrix, scale: np.ndarray | None) -> Matrix:
    return x if scale is None else (x - scale[0]) / scale[1]


@contextlib.contextmanager
def _in_users_terms(table: Table | None) -> Iterator[None]:
    """The library's messages name its functions and count rows from 0; the user has a file with lines."""

    def reworded(text: object) -> str:
        message = re.sub(r"^(embed|resume|transform|load): ", "", str(text))
        if table is not None:
            message = re.sub(r"row (\d+) of x", lambda match: rows_at([int(match[1])], table.lines), message)
        return re.sub(r"^x ", "the table ", message)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log.warning(reworded(message))
            yield
    except ValueError as error:
        raise ValueError(reworded(error)) from error
