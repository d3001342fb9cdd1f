"""The settings of a run: all the arguments but the data."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxops._core import check
from jaxops._core.dtypes import ANY
from jaxops.tsne import _progress
from jaxops.tsne._input import checks, frames, schedule, table
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.space import METRICS
from jaxops.tsne._shards import Shards
from jaxops.tsne._types import Dense, DenseLike, namespace

SEARCHES = ("auto", "exact", "approximate")
_METHODS = ("auto", "exact", "fft", "barnes_hut")
# An iteration sums 10**10 pairs here: most of a minute on a small CPU.
_MAX_EXACT_ROWS = 100_000


class Forces(NamedTuple):
    """How to sum the repulsion. The method suits the map, and may still be "auto"."""

    method: str
    dof: float
    angle: float


class Watch(NamedTuple):
    """Who follows a descent."""

    callback: Callable[..., object] | None
    every: int
    progress: bool


class Plan(NamedTuple):
    """How to get from the affinities to a map of `shape`. `init` is the name of a start, or a float32 map."""

    shape: tuple[int, int]
    init: str | Dense
    seed: int
    schedule: Schedule
    forces: Forces


def plan(
    op: str,
    n: int,
    *,
    has_features: bool,
    perplexity: float | None,
    n_components: int,
    init: str | DenseLike,
    seed: int,
    phases: Schedule | None,
    method: str,
    dof: float,
    angle: float,
) -> Plan:
    shape, seed = (n, checks.count(op, "n_components", n_components, 1)), checks.count(op, "seed", seed, 0)
    repulsion = forces(op, method, shape, dof, angle)
    start = _named_start(op, init, has_features) if isinstance(init, str) else _given_start(op, init, shape)
    suited = schedule.automatic(start, n, perplexity if has_features else None)
    return Plan(shape, start, seed, schedule.completed(op, phases, suited), repulsion)


def _named_start(op: str, init: str, has_features: bool) -> str:
    checks.choice(op, "init, if not an array,", init, ("auto", "geodesic", "spectral", "pca", "random"))
    if init == "pca" and not has_features:
        raise ValueError(f"{op}: init='pca' needs a table of features; use 'auto' with precomputed input")
    return "geodesic" if init == "auto" else init


def _given_start(op: str, init: DenseLike, shape: tuple[int, int]) -> Dense:
    given = table.floats(op, "init", table.coordinates(op, "init", init, ANY))
    check.shape(f"{op}: init", given, shape, "a row for each point and a column for each component")
    table.require(op, "init", given, lambda y: namespace(y).abs(y) < 1e9, "under 1e9 in size")
    if not (given != given[0]).any():
        raise ValueError(f"{op}: init must not put every point in one place, where all forces vanish")
    return given.astype(np.float32)


def forces(op: str, method: str, shape: tuple[int, ...], dof: float, angle: float) -> Forces:
    n, dimensions = shape
    if checks.choice(op, "method", method, _METHODS) not in ("auto", "exact") and dimensions > 3:
        raise ValueError(f"{op}: method {method!r} works in 1, 2 or 3 dimensions, got {dimensions}; use 'exact'")
    if (method == "exact" or dimensions > 3) and n > _MAX_EXACT_ROWS:
        remedy = "3 dimensions or fewer" if dimensions > 3 else "method 'auto'"
        raise ValueError(
            f"{op}: exact repulsion takes time n² and is limited to {_MAX_EXACT_ROWS:,} points, got {n:,}; use {remedy}"
        )
    return Forces(
        method, checks.number(op, "dof", dof, within=(0.01, 1e6)), checks.number(op, "angle", angle, within=(0, 1))
    )


def watch(op: str, callback: Callable[..., object] | None, every: int, progress: bool) -> Watch:
    every = checks.count(op, "callback_every", every, 1)
    if callback is not None and not callable(callback):
        raise TypeError(f"{op}: callback must be callable, got {callback!r:.60}")
    if progress:
        # Raises now, not after the graph is built, if tqdm is missing.
        _progress.bar_class()
    return Watch(callback, every, progress)


def perplexities(op: str, perplexity: float | Sequence[float]) -> tuple[float, ...]:
    given = checks.unwrapped(perplexity)
    values = [given] if np.ndim(given) == 0 else list(given)
    if not values:
        raise ValueError(f"{op}: perplexity must be a number or a sequence of at least one, got an empty one")
    return tuple(checks.number(op, "perplexity", value, within=(1, math.inf)) for value in values)


class Recipe(NamedTuple):
    """The checked arguments that make affinities of data, with the defaults of `embed`."""

    perplexity: tuple[float, ...] = (30.0,)
    metric: str = "euclidean"
    n_neighbors: int | None = None
    reduce_to: int | None = None


def check_unused(op: str, asked: Recipe, made: Recipe | None) -> None:
    """Finished affinities take no recipe. One that they are known not to follow is an error, and any other idle."""
    known = made or Recipe()
    names = [
        name for name, value, *fine in zip(asked._fields, asked, Recipe(), known, strict=True) if value not in fine
    ]
    if names:
        message = f"{op}: {', '.join(names)} cannot change finished affinities; leave out, or pass the data"
        if made is not None or asked.metric not in (*METRICS, "precomputed"):
            raise ValueError(message)
        checks.warn(message)


def shards(mesh: Mesh | None) -> Shards:
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"tsne: mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        if len({device.process_index for device in mesh.devices.flat}) not in (1, jax.process_count()):
            raise ValueError("tsne: mesh must hold devices of one process or of all of them")
    return Shards.over(mesh)


def _without_objects(op: str, name: str, array: np.ndarray) -> np.ndarray:
    """pandas keeps text and categories as objects, which only a pickle could hold."""
    if array.dtype.kind not in "OT":
        return array
    gaps = frames.missing(array := array.astype(object))
    if gaps.all() or not all(isinstance(cell, str) for cell in array[~gaps]):
        is_number = all(isinstance(cell, numbers.Real | np.bool_) for cell in array[~gaps]) and not gaps.all()
        return np.array(np.where(gaps, np.nan, array).tolist()) if is_number else array
    if gaps.any():
        checks.warn(f"{op}: attachment {name!r} lacks {gaps.sum():,} value(s), which are saved as empty text")
    texts = np.where(gaps, "", array)
    lengths = list(map(len, texts.flat))
    # NumPy pads every text to the longest, at 4 bytes a character. Objects stay where that would be ruinous.
    return texts if 4 * len(lengths) * max(lengths) > max(2**18, 64 * sum(lengths)) else texts.astype(str)


def attachments(op: str, given: Mapping[str, DenseLike]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in given.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"{op}: an attachment's name must be an identifier, got {name!r}")
        array = arrays[name] = _without_objects(op, name, np.asarray(checks.unwrapped(value)))
        is_text = array.dtype == object and all(isinstance(cell, str) for cell in array.flat)
        if array.dtype.kind not in "biufcSUmM" and not is_text:
            raise TypeError(
                f"{op}: attachment {name!r} must hold NumPy numbers, dates or text, got dtype {array.dtype}"
            )
    return arrays
