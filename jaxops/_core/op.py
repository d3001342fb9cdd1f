"""The door of every op: it converts the arguments, checks indices, and compiles and records the call."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from jaxops._core import checking, tracing, validate
from jaxops._core.cache import jit_for_each
from jaxops._core.closure import Opened
from jaxops._core.dtypes import FLOAT, standard_promotion
from jaxops._core.plan import Method, Plan, Tree
from jaxops._core.program import Program
from jaxops._core.roles import Captured, Index, Role, Values

# The options by name, and their text. Python counts 1, 1.0 and True, or 0.0 and -0.0, as one key; their texts differ.
_Static = tuple[tuple[tuple[str, Hashable], ...], str]


@dataclasses.dataclass(slots=True)
class Call:
    """One call on its way in. Its arrays are converted, and may still be on the host.

    Attributes:
        name: That of the function that was called, for errors.
        grad: The upstream gradient in a call of the `_bp`, and None otherwise.
        check: Whether indices are to be checked.
    """

    name: str
    arrays: list[Tree]
    options: dict[str, Any]
    grad: Tree
    check: bool

    def shape_of_grad(self) -> tuple[int, ...]:
        return np.shape(self.grad)


class Extras(TypedDict, total=False):
    """What few ops declare.

    Attributes:
        grad: The role of the upstream gradient. An op with several float outputs takes a tree.
        implied: For an option that the `_bp` may leave out, how to read it from the call, as from the shape of `grad`.
        defaults: For an option that is None, how to read it from the values of the arrays, which a plan never sees.
        before: Amends every call, for what else has to read those values.
        after: The same for the op's result: `after(call, result)` is what the caller receives.
    """

    grad: Values
    implied: Mapping[str, Callable[[Call], object]]
    defaults: Mapping[str, Callable[[Call], object]]
    before: Callable[[Call], None]
    after: Callable[[Call, Tree], Tree]


class Op:
    """An op and its `_bp`. Both take their arrays and options by name, in a dict that they use up.

    Args:
        name: The public name, for errors and traces.
        plan: `plan(name, *arrays, **options)` checks a call and returns its `Plan`. It runs once for each signature.
        method: The kernel and the rule.
        inputs: The role of each array, in the order in which the plan, the kernel and the rule take them.
    """

    def __init__(
        self, name: str, plan: Callable[..., Plan], method: Method, inputs: Mapping[str, Role], extras: Extras
    ) -> None:
        self.name, self.plan, self.method, self.inputs, self.extras = name, plan, method, inputs, extras
        self.reads_values = "before" in extras or "after" in extras
        self.reads_values |= any(isinstance(role, Captured) for role in inputs.values())
        self._grad = extras.get("grad", Values(FLOAT))
        self._indices = [(i, role) for i, role in enumerate(inputs.values()) if isinstance(role, Index)]
        floats = {k: dataclasses.replace(role, dtypes=FLOAT) for k, role in inputs.items() if isinstance(role, Values)}
        self._inputs_of_bp = {**inputs, **floats}
        self._forward, self._backward = self._jit(name), self._jit(f"{name}_bp")

    def __call__(self, arguments: dict[str, Any]) -> Tree:
        call = self._accept(self.name, self.inputs, arguments)
        result = self._run(self._forward, call)
        if after := self.extras.get("after"):
            result = after(call, result)
        if not tracing.is_recording():
            return result
        tracing.record(call.name, call.arrays, result)
        return tracing.recording_the_rule(self.name, call.arrays, result) if self.method.rule else result

    def bp(self, arguments: dict[str, Any], grad: object) -> Tree:
        call = self._accept(f"{self.name}_bp", self._inputs_of_bp, arguments)
        call.grad = self._grad.accept(call.name, "grad", grad)
        for option, infer in self.extras.get("implied", {}).items():
            if call.options[option] is None:
                call.options[option] = infer(call)
        result = self._run(self._backward, call)
        tracing.record(call.name, (call.arrays, call.grad), result)
        return result

    def is_routine(self, arguments: Mapping[str, object]) -> bool:
        """Whether these options leave the door no values to read, so that the call may be traced as a whole."""
        return not (
            arguments.get("check_indices")
            or any(arguments[option] is None for option in self.extras.get("defaults", ()))
            or any(role.optional and arguments[key] is not None for key, role in self.inputs.items())
        )

    def converters(self, *, bp: bool) -> list[Callable[[object], Tree]]:
        """For each array that a call must give, what the door does to it on its way to jit."""
        name, inputs = (f"{self.name}_bp", self._inputs_of_bp) if bp else (self.name, self.inputs)

        def converter(key: str, role: Role) -> Callable[[object], Tree]:
            accept = functools.partial(role.accept, name, key)
            return (lambda x: role.narrow(accept(x))) if isinstance(role, Index) else accept

        required = [converter(key, role) for key, role in inputs.items() if not role.optional]
        return [*required, converter("grad", self._grad)] if bp else required

    def _accept(self, name: str, inputs: Mapping[str, Role], arguments: dict[str, Any]) -> Call:
        arrays = [
            None if (x := arguments.pop(key, None)) is None and role.optional else role.accept(name, key, x)
            for key, role in inputs.items()
        ]
        return Call(name, arrays, arguments, None, arguments.pop("check_indices", False) or checking.is_checking())

    def _run(self, compiled: Callable[..., Tree], call: Call) -> Tree:
        """The part of a call that runs every time. Whatever depends only on the signature waits for `compiled`."""
        for option, infer in self.extras.get("defaults", {}).items():
            if call.options[option] is None:
                call.options[option] = infer(call)
        if before := self.extras.get("before"):
            before(call)
        name, arrays, options = call.name, call.arrays, call.options
        if not validate.PLAIN_OPTIONS.issuperset(map(type, options.values())):
            options = {key: validate.as_static(name, key, value) for key, value in options.items()}
        static = tuple(options.items()), repr(tuple(options.values()))
        if call.check and self._indices:
            types = [None if x is None else (x.shape, x.dtype) for x in map(validate.with_shape, arrays)]
            by_name = dict(zip(self.inputs, arrays, strict=True))
            checking.check_arrays(name, by_name, _bounds(self.plan, name, static, *types))
        for i, role in self._indices:
            arrays[i] = role.narrow(arrays[i])
        if not tracing.is_recording():
            return compiled(static, call.grad, *arrays)
        with tracing.paused():
            return compiled(static, call.grad, *arrays)

    def _jit(self, name: str) -> Callable[..., Tree]:
        def function(static: _Static, grad: Tree, *arrays: Tree) -> Tree:
            with standard_promotion():
                plan = self.plan(name, *arrays, **dict(static[0]))
                program = Program(self.name, self.inputs, self.method, plan, arrays)
                if name != self.name:
                    return program.backward(arrays, grad)
                larger = (static[0] + (plan.batch.options if plan.batch else ()), static[1])
                return program.forward(arrays, functools.partial(self._forward, larger, None))

        return jit_for_each(name, function, lambda static: may_be_fleeting(static[0]))


def may_be_fleeting(options: object) -> bool:
    """Whether options hold a float or a function. Whole numbers give shapes and axes, which come again."""
    return any(isinstance(x, float | Opened) for x in jax.tree.leaves(options))


@functools.lru_cache(maxsize=1024)
def _bounds(
    plan: Callable[..., Plan], name: str, static: _Static, *types: tuple[tuple[int, ...], np.dtype] | None
) -> Mapping[str, checking.Bounds]:
    # A host array is 64-bit until jit narrows it, and JAX warns about a struct that names a dtype it has turned off.
    arrays = (jax.ShapeDtypeStruct(of[0], jax.dtypes.canonicalize_dtype(of[1])) if of else None for of in types)
    return plan(name, *arrays, **dict(static[0])).bounds
