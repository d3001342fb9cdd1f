"""The line of source that a node comes from."""

import os
import sysconfig
from pathlib import Path
from typing import Any

from jaxops._core import walk
from jaxops._core.walk import Equation
from jaxops.rewrite._graph import JAX, Node

_OWN = f"{Path(__file__).parent}{os.sep}"
_STANDARD = sysconfig.get_path("stdlib")


def _is_library(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith((_STANDARD, "<frozen"))


def _name(file: str) -> str:
    path = Path(file)
    return "cell" if path.parent.name.startswith("ipykernel_") else path.name


def line_of(node: Node) -> str:
    """The caller's own `file.py:line`, and the library's if it was one that called JAX."""
    frames: list[Any] = []
    for depth, equation in enumerate(node.scope.calls):
        # JAX traces its own functions once, so their equations have the lines of whoever called them first.
        if depth and (source := _source_file(node.scope.calls[depth - 1])) and source.startswith(JAX):
            break
        if (traceback := equation.source_info.traceback) is not None:
            frames = [frame for frame in traceback.frames if not frame.file_name.startswith((JAX, _OWN))] + frames
    own = next((frame for frame in frames if not _is_library(frame.file_name)), None)
    shown = dict.fromkeys(f"{_name(x.file_name)}:{x.line_num}" for x in (own, *frames[:1]) if x is not None)
    return " via ".join(shown) or "unknown"


def _source_file(equation: Equation) -> str | None:
    inner = walk.callee(equation)
    return None if inner is None else walk.opened(inner)[0].debug_info.func_filename
