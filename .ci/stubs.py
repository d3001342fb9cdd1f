"""Writes `jaxops/_api.pyi`, from which editors and type checkers learn the public names and each derived `_bp`."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

from jaxops import _api
from jaxops._core.declare import FUNCTIONS, OPS

STUB = Path(_api.__file__).with_suffix(".pyi")
WITH_NONE = ("None", "Axes", "PrecisionLike", "Steps", "DimensionNumbers")  # how an annotation ends that allows None
HEAD = """# Written by .ci/stubs.py from the ops' declarations.
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops._core.validate import ArrayLike, Axes, Shape
from jaxops.forward.distance import Metric
from jaxops.forward.graph import Reduce
from jaxops.forward.linalg import Side
from jaxops.ops._window import Padding, Steps
from jaxops.ops.conv import DimensionNumbers
"""


def _rule(name: str) -> str:
    """The `_bp` of an op, with the op's annotations as its source spells them."""
    rule = FUNCTIONS[f"{name}_bp"]
    declared = ast.parse(inspect.getsource(FUNCTIONS[name])).body[0].args
    spelled = {arg.arg: ast.unparse(arg.annotation) for arg in declared.args + declared.kwonlyargs}
    spelled["grad"] = "ArrayLike | tuple[ArrayLike | None, ...]" if "grad" in OPS[name].extras else "ArrayLike"
    spelled["grad"] = spelled.get("tree", spelled["grad"])
    signature, parameters = inspect.signature(rule), []
    for key, parameter in signature.parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        optional = " | None" if parameter.default is None and not spelled[key].endswith(WITH_NONE) else ""
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parameters.append(f"{key}: {spelled[key]}{optional}{default}")
    result = re.sub(r"[\w.]+Array", "Array", inspect.formatannotation(signature.return_annotation))
    result = spelled.get("tree", result)
    summary = textwrap.indent(rule.__doc__.partition("\n\nExamples:")[0], "    ").lstrip()
    return f'def {name}_bp({", ".join(parameters)}) -> {result}:\n    """{summary}"""\n'


def text() -> str:
    imports = [
        ast.unparse(node) for node in ast.parse(inspect.getsource(_api)).body if isinstance(node, ast.ImportFrom)
    ]
    public = [line for line in imports if " as _" not in line]
    public += [f"from {FUNCTIONS[name].__module__} import {name} as {name}" for name in OPS]
    return "\n".join([HEAD + "\n".join(public), "", *(_rule(name) for name in OPS if f"{name}_bp" in FUNCTIONS)])


if __name__ == "__main__":
    STUB.write_text(text(), encoding="utf-8")
