"""The lines of source that an equation comes from."""

import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxops._core import walk
from jaxops._core.walk import Equation

# One of a traceback: it has a `file_name`, a `line_num` and a `function_name`.
Frame = Any

JAX = f"{Path(jax.__file__).parent}{os.sep}"
JAXOPS = f"{Path(__file__).parents[1]}{os.sep}"
# These only trace and replay their caller's function, so no equation comes from them.
_REWRITER, _CHECKER = (f"{JAXOPS}{folder}{os.sep}" for folder in ("rewrite", "gradcheck"))
# The spine is the same for every op, so its lines tell nothing.
_SILENT = (JAX, _REWRITER, f"{JAXOPS}_core{os.sep}")
_LIBRARIES = (JAXOPS, sysconfig.get_path("stdlib"), "<frozen")


def frames_of(calls: Sequence[Equation]) -> list[Frame]:
    """The frames outside JAX that made the last of `calls`, the innermost first. Each equation holds the next."""
    frames: list[Frame] = []
    for equation in calls:
        frames = [x for x in own_frames(equation) if not x.file_name.startswith(_SILENT)] + frames
        # JAX traces its own functions once, so their equations have the lines of whoever called them first.
        if is_of_jax(equation):
            break
    return frames


def own_frames(equation: Equation) -> list[Frame]:
    """The frames of one equation, JAX's too, from the innermost up to the checker."""
    traceback = equation.source_info.traceback
    frames: list[Frame] = [] if traceback is None else traceback.frames
    return frames[: next((i for i, x in enumerate(frames) if x.file_name.startswith(_CHECKER)), None)]


def lines_of(calls: Sequence[Equation]) -> list[str]:
    """The user's own `path/file.py:line`, and then the library's if it was one that called JAX. Either may be missing.

    Args:
        calls: An equation, after those that hold it, the outermost first.
    """
    frames = frames_of(calls)
    own = next((frame for frame in frames if not is_library(frame.file_name)), None)
    return list(dict.fromkeys(place(x.file_name, x.line_num) for x in (own, *frames[:1]) if x is not None))


def is_library(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(_LIBRARIES)


def place(file: str, line: int | None) -> str:
    """`path/file.py:line`. A notebook's cell runs from a temporary file, whose name says nothing."""
    return f"{'cell' if Path(file).parent.name.startswith('ipykernel_') else file}:{line}"


def is_of_jax(equation: Equation) -> bool:
    """Whether it calls one of JAX's own jitted functions."""
    inner = walk.callee(equation) if equation.primitive.name == "jit" else None
    return inner is not None and (walk.opened(inner)[0].debug_info.func_filename or "").startswith(JAX)
