"""Saves a run as a NumPy archive, without pickle. docs/tsne.md describes the format."""

import dataclasses
import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._files import write_atomically
from jaxops._numerics.chunking import Chunks
from jaxops.tsne import _affinities
from jaxops.tsne._descent import State
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._descent.run import Run
from jaxops.tsne._input import checks, options, schedule
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.space import METRICS, Space
from jaxops.tsne._programs import capacity
from jaxops.tsne._shards import Shards, to_host
from jaxops.tsne._types import Table, is_sparse

FORMAT = "jaxops.tsne"
VERSION = 2
_ATTACHMENT, _TEXT = "attachment.", "text."

Path = str | os.PathLike[str]
Json = dict[str, Any]


def save(path: Path, run: Run, kl_divergence: float, attachments: Mapping[str, np.ndarray]) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "kl_divergence": kl_divergence,
        "schedule": dataclasses.asdict(run.schedule),
        "repulsion": {name: getattr(run.repulsion, name) for name in ("method", "dof", "angle")},
        "restrained": True,  # Format 2 requires this member. Loading ignores it.
        "space": None,
    }
    p, state = _affinities.trimmed(run.affinities), run.state.resized(run.shape[0])
    arrays = {"order": p._order, **p._graph._asdict(), **state._asdict()}
    if (space := run.space) is not None:
        header["space"] = {name: getattr(space, name) for name in ("metric", "sparse", "names", "has_blanks")} | {
            "exponent": int(space.exponent)
        }
        arrays |= {"center": space.center} | ({} if space.axes is None else {"axes": space.axes})
        if is_sparse(run.points):
            arrays |= {f"points.{name}": getattr(run.points, name) for name in ("data", "indices", "indptr")}
        else:
            arrays["points"] = run.points
    for name, array in attachments.items():
        if array.dtype == object:
            arrays[_TEXT + name] = np.frombuffer(json.dumps(array.tolist()).encode(), np.uint8)
        else:
            arrays[_ATTACHMENT + name] = array
    contents: dict[str, Any] = {name: to_host(x) for name, x in arrays.items()} | {"header": json.dumps(header)}
    try:
        if not run.shards.spans_processes or jax.process_index() == 0:
            with write_atomically(path) as file:
                np.savez(file, **contents)
    except OSError:
        run.shards.any(True)
        raise
    # This also makes the other processes wait until the file is there.
    if run.shards.any(False):
        raise OSError(f"save: the first process could not write {path}")


def load(path: Path, shards: Shards) -> tuple[Run, float, dict[str, np.ndarray]]:
    """The run, its KL divergence and its attachments."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                # Reading an array stops at its stated size, and so may not get to the checksum.
                if (member := zipfile.ZipFile(file).testzip()) is not None:
                    raise ValueError(f"{member} fails its checksum")
                header = json.loads(archive["header"].item())
                if header["format"] != FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if header["version"] <= VERSION:
                    arrays = dict(archive)
                    return _restored(header, arrays, shards), float(header["kl_divergence"]), _attachments(arrays)
        except _DAMAGE as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"load: {path} is damaged or is not a saved t-SNE run ({reason})") from error
    raise ValueError(
        f"load: {path} has format version {header['version']}, newer than the {VERSION} that this jaxops reads; "
        "upgrade jaxops"
    )


_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)


def _attachments(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name.partition(".")[2]: np.array(json.loads(x.tobytes()), object) if name.startswith(_TEXT) else x
        for name, x in arrays.items()
        if name.startswith((_ATTACHMENT, _TEXT))
    }


def _restored(header: Json, arrays: dict[str, np.ndarray], shards: Shards) -> Run:
    graph, state = (
        Chunks._make(arrays[name] for name in Chunks._fields),
        State._make(arrays[name] for name in State._fields),
    )
    order, (n, _) = arrays["order"], arrays["y"].shape
    consistent = (
        np.array_equal(np.sort(order), np.arange(n))
        and arrays["velocity"].shape == arrays["gains"].shape == arrays["y"].shape
        and arrays["values"].shape == arrays["columns"].shape
        and arrays["values"].shape[::2] == arrays["rows"].shape
        and all(0 <= arrays[name].min() <= arrays[name].max() < n for name in ("rows", "columns"))
    )
    if not consistent:
        raise ValueError("its arrays do not fit together")
    space, points = (None, None) if header["space"] is None else _features(header["space"], arrays, n)
    return Run(
        _affinities.placed(graph, order, shards),
        shards.put(state.resized(capacity(n))),
        schedule.checked("load", Schedule(**schedule.FORMAT_1 | header["schedule"])),
        Repulsion.choose(options.forces("load", shape=state.y.shape, **header["repulsion"]), state.y.shape),
        space,
        points,
        shards,
    )


def _features(settings: Json, arrays: dict[str, np.ndarray], n: int) -> tuple[Space, Table]:
    checks.choice("load", "metric", settings["metric"], METRICS)
    space = Space(center=arrays["center"], axes=jnp.asarray(arrays["axes"]) if "axes" in arrays else None, **settings)
    space = dataclasses.replace(space, names=space.names and tuple(space.names))
    shape = n, (len(space.center) if space.axes is None else space.axes.shape[1]) + 2 * space.has_blanks
    if "points" in arrays:
        return space, jnp.asarray(arrays["points"].reshape(shape))
    import scipy.sparse

    points = scipy.sparse.csr_array(tuple(arrays[f"points.{name}"] for name in ("data", "indices", "indptr")), shape)
    points.check_format()
    return space, points
