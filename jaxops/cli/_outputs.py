"""Checks the output paths before the work, and writes coordinates and pictures after it."""

import contextlib
import csv
import dataclasses
import io
import os
import re
import stat
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxops import plot
from jaxops._files import write_atomically
from jaxops.cli import _extras
from jaxops.cli._messages import discard_stdout, log
from jaxops.cli._read import Text, numbers

_PICTURES = (".png", ".svg")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet may skip what it cannot show, and take a full-width sign for the usual one.
_FORMULA = r"[\s\0-\x1f\ufeff]*+[-=+@\uff0d\uff1d\uff0b\uff20]"
_STARTS_FORMULA = re.compile(_FORMULA)
# One that expects semicolons would split an unquoted "a;=1" and run its second half. Any may end a row at these breaks.
_NEEDS_QUOTES = re.compile(rf"[;\t,]{_FORMULA}|[\r\v\f\x1c-\x1e\x85\u2028\u2029]")


@dataclasses.dataclass(frozen=True)
class Map:
    """Points to write. `behind` is the fitted map that they were placed in, which only a picture shows."""

    points: np.ndarray
    ids: Text | None = None
    labels: Text | None = None
    behind: "Map | None" = None


def is_picture(path: str) -> bool:
    return _suffix(path) in _PICTURES


def check(outputs: Sequence[str], inputs: Sequence[str] = (), save: str | None = None) -> None:
    """Raise unless every output, and the run to save, can be written without harm to an input or to each other."""
    for path in outputs:
        if path != "-" and _suffix(path) not in (*_PICTURES, *_SEPARATORS, ".npy"):
            raise ValueError(f"cannot tell what to write to {path}: end it in .png, .svg, .csv, .tsv or .npy")
    if "-" in outputs and sys.stdout is None:
        raise ValueError("cannot write standard output: it is closed")
    if save == "-" or (save is not None and _suffix(save) in (*_PICTURES, *_SEPARATORS, ".npy")):
        raise ValueError(f"--save writes the run as an NPZ file, so {save} is no name for it; did you mean -o?")
    files = [path for path in (*outputs, save) if path is not None and path != "-"]
    for i, path in enumerate(files):
        check_apart(path, inputs)
        if any(_is_same(path, other) for other in files[:i]):
            raise ValueError(f"{path} is given as an output twice")
        _check_writable(path)
    if any(map(is_picture, outputs)):
        _extras.require("matplotlib", "a picture")


def check_apart(path: str, inputs: Sequence[str]) -> None:
    if any(_is_standard_input(path) if other == "-" else _is_same(path, other) for other in inputs):
        raise ValueError(f"cannot write {path}: it is an input, which is never overwritten")


def write(outputs: Sequence[str], result: Map, failures: Sequence[str] = (), **style: Any) -> None:
    """Write every output that can be written, and then raise for the others and for any earlier `failures`.

    Coordinates come before pictures, which take longer, and standard output last, since its reader may stall.
    """
    failures, closed = list(failures), None
    for path in sorted(outputs, key=lambda path: (path == "-", is_picture(path))):
        try:
            if path == "-":
                _print_table(result)
            else:
                _write_file(path, result, style)
        except BrokenPipeError as error:
            closed = error
        except Exception as error:
            failures.append(failure("standard output" if path == "-" else path, error))
    if failures:
        raise OSError("; ".join(failures))
    if closed is not None:
        raise closed


def failure(path: str, error: Exception) -> str:
    reason = str(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    return reason if reason.startswith("cannot write") else f"cannot write {path}: {reason}"


def _write_file(path: str, result: Map, style: dict[str, Any]) -> None:
    with write_atomically(path) as file:
        if is_picture(path):
            _write_picture(file, result, _suffix(path)[1:], style)
        elif _suffix(path) == ".npy":
            np.save(file, result.points)
        else:
            _write_table(file, result, _SEPARATORS[_suffix(path)])
    log.info(f"wrote {path}")


def _print_table(result: Map) -> None:
    try:
        _write_table(sys.stdout.buffer, result, ",")
        sys.stdout.flush()
    except OSError:
        discard_stdout()
        raise


def _suffix(path: str) -> str:
    return Path(path).suffix.lower()


def _is_same(first: str, second: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def _is_standard_input(path: str) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return os.path.samestat(os.stat(path), os.fstat(sys.stdin.fileno()))
    return False


def _check_writable(path: str) -> None:
    target = Path(os.path.realpath(path))
    try:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise ValueError(f"cannot write {path}: it exists and is not a regular file")
            if not os.access(target, os.W_OK):
                raise ValueError(f"cannot write {path}: it is read-only")
        tempfile.TemporaryFile(dir=target.parent).close()
    except FileNotFoundError as error:
        raise ValueError(f"cannot write {path}: its folder does not exist") from error
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _STARTS_FORMULA.match(cell) and np.isnan(numbers.value(cell)) else cell


def _write_table(file: BinaryIO, result: Map, separator: str) -> None:
    texts = [text for text in (result.ids, result.labels) if text is not None]
    axes = [f"tsne_{i + 1}" for i in range(result.points.shape[1])]
    is_split = any(_NEEDS_QUOTES.search(cell) for text in texts for cell in (text.name, *text.cells))
    quoting: Any = csv.QUOTE_ALL if is_split else csv.QUOTE_MINIMAL
    writer = csv.writer(stream := io.StringIO(), delimiter=separator, lineterminator="\n", quoting=quoting)
    writer.writerow([_inert(text.name) for text in texts] + axes)
    # The str of a float32 is the shortest text that reads back as the same float32.
    columns = [map(_inert, text.cells) for text in texts] + [map(str, axis) for axis in result.points.T]
    writer.writerows(zip(*columns, strict=True))
    # Unbuffered standard output may take only a part, and fail only at the next.
    rest = memoryview(stream.getvalue().encode(errors="replace"))
    while rest:
        rest = rest[file.write(rest) :]


def _write_picture(file: BinaryIO, result: Map, kind: str, style: dict[str, Any]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    layers = [result] if result.behind is None else [result.behind, result]
    points = np.concatenate([layer.points for layer in layers])
    if names := [layer.labels.name for layer in layers if layer.labels is not None]:
        cells = [
            cell for layer in layers for cell in (layer.labels.cells if layer.labels else [""] * len(layer.points))
        ]
        style = style | {"labels": as_plotted(cells, style.get("continuous")), "label_name": names[-1]}
    if result.behind is not None:
        style = style | {"highlight": np.arange(len(points)) >= len(result.behind.points)}
    figure = Figure(figsize=(8, 8))
    with warnings.catch_warnings(record=True) as caught, matplotlib.rc_context({"svg.hashsalt": "jaxops"}):
        plot.scatter(points, ax=figure.add_subplot(), **style)
        figure.savefig(file, format=kind, dpi=200, bbox_inches="tight", metadata={"Date": None})
    messages = [str(warning.message) for warning in caught]
    no_glyph = "no installed font has all the labels' characters; install one, such as Noto Sans CJK"
    for message in dict.fromkeys(no_glyph if "missing from" in message else message for message in messages):
        log.warning(message)


def as_plotted(cells: list[str], continuous: bool | None) -> np.ndarray:
    """Labels as numbers if they are to lie on a colour bar, and otherwise as they were written."""
    distinct = {cell for cell in cells if cell.lower() not in ("", "nan", "na", "n/a")}
    mark = next((mark for mark in ".," if all(numbers.plain(cell, mark) for cell in distinct)), ".")
    word = next((cell for cell in cells if cell in distinct and not numbers.plain(cell, mark)), None)
    if continuous and word is not None:
        raise ValueError(f"--continuous needs labels that are numbers, got {word!r:.40}")
    if word is None and continuous is not False:
        values = np.array([float(numbers.plain(cell, mark) or np.nan) for cell in cells])
        if continuous or plot._is_continuous(values):
            return values
    return np.array(cells, object)
