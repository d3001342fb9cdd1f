"""What an equation's rule is called, and where it is written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxops._core import walk
from jaxops._core.source import JAX, JAXOPS, is_library, lines_of, own_frames, place
from jaxops._core.walk import Equation

_KINDS = {"custom_vjp_call": "custom_vjp", "custom_jvp_call": "custom_jvp", "stop_gradient": "stop_gradient"}


class Identity(NamedTuple):
    """All calls of one rule share it, and so do all calls of one line's `stop_gradient`."""

    kind: str
    name: str
    defined: str


class _Code(NamedTuple):
    name: str
    file: str
    line: int | None


def kind_of(equation: Equation) -> str | None:
    return _KINDS.get(equation.primitive.name)


def line_of(calls: Sequence[Equation]) -> str:
    return next(iter(lines_of(calls)), "unknown")


def is_ours(equation: Equation) -> bool:
    """Whether this is the rule of one of jaxops' ops."""
    return kind_of(equation) in ("custom_vjp", "custom_jvp") and _rule(equation).file.startswith(JAXOPS)


def is_users_rule(equation: Equation) -> bool:
    return kind_of(equation) in ("custom_vjp", "custom_jvp") and not is_ours(equation) and not _is_of_jax(equation)


def identify(equation: Equation, source: str) -> Identity:
    """A library may wrap the caller's functions in its own, so the first that the caller wrote stands for the rule."""
    kind = _KINDS[equation.primitive.name]
    if kind == "stop_gradient":
        return Identity(kind, kind, source)
    rule, function = _rule(equation), _code(walk.opened(walk.callee(equation))[0].debug_info)
    if is_library(function.file):
        function = _first_called(equation) or function
    written = (
        function if is_library(rule.file) and (not is_library(function.file) or rule.file.startswith(JAX)) else rule
    )
    name = rule.name if function.name == "<lambda>" else function.name
    return Identity(kind, name, place(written.file, written.line))


def operand_names(equation: Equation) -> list[str]:
    """As the rule's function calls them, if JAX has kept that. The arrays that it closes over come first."""
    closed, count = equation.params["num_consts"], len(equation.invars)
    infos = [walk.opened(walk.callee(equation))[0].debug_info]
    infos += [equation.params["fwd_jaxpr_thunk"].debug_info] if kind_of(equation) == "custom_vjp" else []
    kept = ([name for name in info.arg_names or () if name] for info in infos)
    names = next(
        (x for x in kept if len(set(x)) == len(x) == count - closed), [f"args[{i}]" for i in range(count - closed)]
    )
    return [*(f"closure[{i}]" for i in range(closed)), *names]


def _is_of_jax(equation: Equation) -> bool:
    """The caller's function gets JAX's wrapper for its rule from `defjvps`, and for itself from `custom_gradient`."""
    function = _code(walk.opened(walk.callee(equation))[0].debug_info)
    return function.file.startswith(JAX) and _first_called(equation) is None


def _rule(equation: Equation) -> _Code:
    return _code(equation.params["bwd" if kind_of(equation) == "custom_vjp" else "jvp_jaxpr_fun"].debug_info)


def _code(info: Any) -> _Code:
    return _Code(info.func_name, info.func_filename or "<unknown>", info.func_lineno)


def _first_called(equation: Equation) -> _Code | None:
    """The outermost of the caller's functions that ran inside this call."""

    def own(each: Equation) -> list[_Code]:
        codes = (
            _Code(x.function_name.rpartition(".")[2], x.file_name, x.function_start_line) for x in own_frames(each)
        )
        return [code for code in codes if not is_library(code.file)]

    around = own(equation)
    inside = (code for each in walk.opened(walk.callee(equation))[0].eqns for code in reversed(own(each)))
    return next((code for code in inside if code not in around), None)
