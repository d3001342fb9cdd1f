"""Writes `jaxops/ops/_bp.pyi`, from which editors and type checkers learn the signature of each `_bp`."""

import ast
import inspect
import re
from pathlib import Path

import jaxops
from jaxops._core.convert import ArrayLike
from jaxops.ops import _bp

STUB = Path(_bp.__file__).with_suffix(".pyi")
WITH_NONE = ("None", "Axes", "PrecisionLike", "Steps", "DimensionNumbers")  # how an annotation ends that allows None
HEAD = """# Written by .ci/stubs.py from the ops' signatures.
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops._core.convert import ArrayLike, Axes, Shape
from jaxops.forward.distance import Metric
from jaxops.forward.graph import Reduce
from jaxops.forward.linalg import Side
from jaxops.ops._window import Padding, Steps
from jaxops.ops.attention import MaskMod, ScoreMod, Window
from jaxops.ops.conv import DimensionNumbers
"""


def _rule(name: str) -> str:
    """The `_bp` of an op, with the op's annotations as its source spells them."""
    rule = getattr(_bp, f"{name}_bp")
    declared = ast.parse(inspect.getsource(getattr(jaxops, name))).body[0].args
    spelled = {arg.arg: ast.unparse(arg.annotation) for arg in declared.args + declared.kwonlyargs}
    several = inspect.signature(rule).parameters["grad"].annotation != ArrayLike
    spelled["grad"] = "ArrayLike | tuple[ArrayLike | None, ...]" if several else "ArrayLike"
    spelled["grad"] = spelled.get("tree", spelled["grad"])
    signature, parameters = inspect.signature(rule), []
    for key, parameter in signature.parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        optional = " | None" if parameter.default is None and not spelled[key].endswith(WITH_NONE) else ""
        shown = "..." if callable(parameter.default) else repr(parameter.default)
        default = "" if parameter.default is parameter.empty else f" = {shown}"
        parameters.append(f"{key}: {spelled[key]}{optional}{default}")
    result = re.sub(r"[\w.]+Array", "Array", inspect.formatannotation(signature.return_annotation))
    result = spelled.get("tree", result)
    summary = rule.__doc__.partition("\n")[0]
    return f'def {name}_bp({", ".join(parameters)}) -> {result}:\n    """{summary}"""'


def text() -> str:
    return "\n".join([HEAD, *(_rule(name.removesuffix("_bp")) for name in _bp.__all__), ""])


if __name__ == "__main__":
    STUB.write_text(text(), encoding="utf-8")
