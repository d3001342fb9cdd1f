"""Lets the equations of a custom rule keep their own source lines.

JAX traces a rule when it differentiates the call, and gives all that it finds the line of the call. So each rule of the
user's is wrapped to record its lines afresh, and each call gets a name by which its derivative leads back to it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import linear_util, source_info_util

from jaxops._core import source, walk
from jaxops._core.walk import Equation, Trace

CALLS = ("custom_jvp_call", "custom_vjp_call")
_TAG = "jaxops_rule_"


class Rules:
    """The calls of custom rules that have been marked. `error` is the last exception that one of them raised."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._calls: list[Equation] = []
        self._marked: dict[int, Any] = {}

    def marked(self, value: Any) -> Any:
        """A jaxpr or a parameter, with its rules marked. It is the same object if it holds none."""
        if not any(walk.traces_in(value)):
            return value
        if isinstance(value, tuple):
            items = list(map(self.marked, value))
            return value if _same(items, value) else getattr(type(value), "_make", tuple)(items)
        if id(value) not in self._marked:
            jaxpr = walk.opened(value)[0]
            equations = list(map(self._mark, jaxpr.eqns))
            new = jaxpr.replace(eqns=equations)
            new = new if jaxpr is value else value.replace(jaxpr=new)
            self._marked[id(value)] = value if _same(equations, jaxpr.eqns) else new
        return self._marked[id(value)]

    def with_calls(self, equations: Sequence[Equation]) -> Iterator[Equation]:
        """These nested equations, each after the calls of the rules that it comes from."""
        for equation in equations:
            tags = re.findall(rf"{_TAG}(\d+)", str(equation.source_info.name_stack))
            yield from (self._calls[int(tag)] for tag in dict.fromkeys(tags))
            yield equation

    def _mark(self, equation: Equation) -> Equation:
        options = dict(equation.params)
        if equation.primitive.name not in CALLS:
            options = {key: self.marked(value) for key, value in options.items()}
            is_same = _same(list(options.values()), list(equation.params.values()))
            return equation if is_same else equation.replace(params=options)
        if function_file(equation).startswith((source.JAX, source.JAXOPS)):
            return equation
        for key in options.keys() & {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"}:
            options[key] = self._with_own_lines(options[key], is_memoized=key != "bwd")
        names = equation.source_info.name_stack.extend(f"{_TAG}{len(self._calls)}")
        self._calls.append(equation)
        return equation.replace(params=options, source_info=equation.source_info.replace(name_stack=names))

    def _with_own_lines(self, rule: Any, *, is_memoized: bool) -> Any:
        def call(*arguments: Any) -> Any:
            # JAX looks at the stack where the traceback in force is empty, but it cannot add that one to an exception.
            with source_info_util.user_context(()):
                try:
                    return rule.call_wrapped(*(map(_Flag, arguments) if is_memoized else arguments))
                except Exception as error:
                    self.error = error
            raise self.error

        return linear_util.wrap_init(call, debug_info=rule.debug_info)


def function_file(equation: Equation) -> str:
    trace: Trace = walk.callee(equation)
    return walk.opened(trace)[0].debug_info.func_filename or ""


class _Flag(int):
    """A bool by another hash. JAX remembers a rule's trace by its flags, perhaps from a gradient that the user took."""

    def __hash__(self) -> int:
        return int(self) + 2


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
