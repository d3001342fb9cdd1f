"""The line of source that a node comes from."""

from pathlib import Path

from jaxops._core import source
from jaxops.rewrite._graph import Node


def line_of(node: Node) -> str:
    """The caller's own `file.py:line`, and the library's if it was one that called JAX."""
    return " via ".join(Path(line).name for line in source.lines_of(node.scope.calls)) or "unknown"
