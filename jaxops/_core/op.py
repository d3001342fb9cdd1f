"""The door of every op: it converts the arrays, compiles the body, checks indices on request, and records the call."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol, TypeVar, cast, get_args

import jax
import jax.numpy as jnp

from jaxops._core import check, checking, convert, tracing
from jaxops._core.cache import Programs, jit_named
from jaxops._core.closure import Opened
from jaxops._core.convert import Tree
from jaxops._core.frame import Frame
from jaxops._core.roles import Index, Role

F = TypeVar("F", bound=Callable[..., object])


@dataclasses.dataclass(slots=True)
class Call:
    """One call on its way in. The body receives its arrays and options, and the array where a name is in both.

    Attributes:
        name: That of the function that was called.
        arrays: They are converted, and may still be on the host.
        options: They are static, so that each set of them has its own compiled program.
        check: Whether indices are to be checked.
        grad: The upstream gradient in a call of the `_bp`, and None otherwise.
    """

    name: str
    arrays: dict[str, Tree]
    options: dict[str, Any]
    check: bool
    grad: Tree = None


# Runs the compiled body. Around it, a `Host` can amend the call and the result by values that a trace never sees.
Run = Callable[[Call], Tree]
Host = Callable[[Call, Run], Tree]


class Declaration(Protocol):
    """A decorator that leaves the type of a function as it is."""

    def __call__(self, body: F, /) -> F: ...


def op(host: Host | None = None, /, **inputs: Role) -> Declaration:
    """Make a function an op. `inputs` gives each of its arrays a role, and its other parameters are static options.

    The body is traced once for each signature. It checks the call, and gives the arrays to one or more methods.
    """

    def declare(body: F) -> F:
        door = Op(body.__name__, body, inspect.signature(body), inputs, host)

        @functools.wraps(body)
        def function(*args: object, **kwargs: object) -> Tree:
            try:
                call = door.accept(args, kwargs)
                result = host(call, door.run) if host else door.run(call)
            except Exception as error:
                check.put_name(door.name, error)
                raise
            if not tracing.is_recording():
                return result
            arrays = list(call.arrays.values())
            tracing.record(door.name, arrays, result)
            return tracing.recording_the_rule(door.name, arrays, result) if door.has_rule else result

        vars(function)["op"] = door
        return cast(F, function)

    return declare


def op_of(function: Callable[..., object]) -> "Op | None":
    """What stands behind a function, if it is an op."""
    return getattr(function, "op", None)


class Op:
    """A body, the roles of its arrays, and the programs that have been compiled from it.

    Attributes:
        optional: The arrays that may be None, as their default or their annotation says.
        has_rule: Whether the body has called a method with a rule, which `record_ops` then logs too.
    """

    def __init__(
        self,
        name: str,
        body: Callable[..., Tree],
        signature: inspect.Signature,
        inputs: Mapping[str, Role],
        host: Host | None,
    ) -> None:
        self.name, self.body, self.signature, self.inputs, self.host = name, body, signature, inputs, host
        self._defaults = {key: p.default for key, p in signature.parameters.items()}
        self._required = {key for key, p in signature.parameters.items() if p.default is p.empty}
        self._positional = [key for key, p in signature.parameters.items() if p.kind != p.KEYWORD_ONLY]
        nullable = {key for key, p in signature.parameters.items() if type(None) in get_args(p.annotation)}
        self.optional = {key for key in inputs if self._defaults[key] is None or key in nullable}
        self.has_rule = False
        self._indices = {key: role for key, role in inputs.items() if isinstance(role, Index)}
        self._programs = Programs[Hashable, Callable[..., Tree]]()

    def accept(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
        # `Signature.bind` takes as long as a small op, so it is asked only to word the error.
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        options = self._defaults | given
        if len(given) < len(args) + len(kwargs) or len(options) > len(self._defaults) or self._required - given.keys():
            self.signature.bind(*args, **kwargs)
        arrays = {
            key: None if (x := options.pop(key)) is None and key in self.optional else role.accept(key, x)
            for key, role in self.inputs.items()
        }
        return Call(self.name, arrays, options, bool(options.pop("check_indices", False)) or checking.is_checking())

    def run(self, call: Call) -> Tree:
        options = {
            key: x if type(x) in convert.PLAIN_OPTIONS else convert.as_static(key, x) for key, x in call.options.items()
        }
        # Python counts 1, 1.0 and True, or 0.0 and -0.0, as one key. Their texts differ.
        key = tuple(options.items()), repr(tuple(options.values()))
        if (program := self._programs.get(key)) is None:
            program = jit_named(self.name, functools.partial(self._traced, options))
            # Whole numbers give shapes and axes, which come again. A float or a function may follow a schedule.
            fleeting = any(isinstance(x, float | Opened) for x in jax.tree.leaves(options))
            program = self._programs.keep(key, program, fleeting=fleeting)
        narrowed = {key: role.narrow(call.arrays[key]) for key, role in self._indices.items()}
        operands = call.arrays | narrowed, call.grad
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            operands = jax.tree.map(jnp.asarray, operands)
        if tracing.is_recording():
            with tracing.paused():
                result, bounds = program(*operands)
        else:
            result, bounds = program(*operands)
        if call.check:
            checking.check_arrays(self.name, call.arrays, dict(bounds.keys()))
        return result

    def _traced(self, options: dict[str, Any], arrays: dict[str, Tree], grad: Tree) -> tuple[Tree, dict]:
        """The result, and the bounds of the indices as the keys of a dict, which jit keeps static."""
        with (frame := Frame(self.name)).entered():
            result = self.body(**options | arrays)
        self.has_rule |= frame.has_rule
        return result, dict.fromkeys(frame.bounds.items())
