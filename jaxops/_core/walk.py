"""Walks a jaxpr. The checker, the rewriter and the functions that run on tiles each say what an equation then does."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import core, source_info_util
from jax.interpreters.partial_eval import dce_jaxpr

from jaxops._core import sealed
from jaxops._core.sharding import varying_like

T = TypeVar("T")
Equation = core.JaxprEqn
# A jaxpr, open or closed. Newer versions of JAX have one class for both.
Trace = Any

# Primitives that just call the jaxpr in the named parameter, as far as their values go.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "custom_vmap_call": "call", "linear_call": "callee"}
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
# Parameters that only say where a result is.
PLACEMENTS = frozenset({"sharding", "out_sharding"})


def opened(trace: Trace) -> tuple[Trace, Sequence[Any]]:
    """A jaxpr, and its constants."""
    return getattr(trace, "jaxpr", trace), getattr(trace, "consts", ())


def walk(
    jaxpr: core.Jaxpr,
    inputs: Sequence[T],
    apply: Callable[[Equation, list[T]], Sequence[T]],
    literal: Callable[[Any, Equation | None], T],
) -> list[T]:
    """Give the results of a jaxpr for `inputs`, which are its constants and then its arguments.

    `literal` gives the value of a literal for the equation that reads it, which is None for a result.
    """
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

    def read(atom: Any, reader: Equation | None = None) -> T:
        return literal(atom, reader) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, [read(atom, equation) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def callee(equation: Equation) -> Trace | None:
    """The jaxpr that gives the values of an equation, if that is only a call."""
    key = _CALLS.get(equation.primitive.name)
    return None if key is None else equation.params.get(key)


def pruned(trace: Trace, outputs: Collection[int]) -> Trace:
    """A closed jaxpr with the same arguments, which computes only the results at the positions in `outputs`."""
    jaxpr, consts = opened(trace)
    used = [i in outputs for i in range(len(jaxpr.outvars))]
    return core.ClosedJaxpr(dce_jaxpr(jaxpr, used, instantiate=True)[0], consts)


def evaluated(trace: Trace, consts: Sequence[Any], *arrays: Any) -> list[Array]:
    """The results of a jaxpr for these constants and arguments. Its equations keep their source lines."""
    return jax.core.eval_jaxpr(opened(trace)[0], consts, *arrays)


def traces_in(value: object) -> Iterator[Trace]:
    """The jaxprs in a parameter, or in a tuple of them."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from traces_in(item)


def equations(trace: Trace) -> Iterator[Equation]:
    """All of them, at any depth, and those inside ops too."""
    for equation in opened(trace)[0].eqns:
        yield equation
        for inner in traces_in((*equation.params.values(), sealed.contents(equation))):
            yield from equations(inner)


def bound(primitive: core.Primitive, parameters: Mapping[str, Any], *operands: Array) -> list[Array]:
    found = primitive.bind(*operands, **primitive.get_bind_params(dict(parameters)))
    return found if primitive.multiple_results else [found]


def bound_anywhere(equation: Equation, operands: Sequence[Array], **changes: object) -> list[Array]:
    """Apply an equation to arrays that need not be on the mesh of its own, or vary along the same axes."""
    parameters = {key: None if key in PLACEMENTS else x for key, x in equation.params.items()}
    return bound(equation.primitive, parameters | changes, *map(varying_like(operands), operands))


def at_line_of(equation: Equation, names: Any = None) -> AbstractContextManager[None]:
    """Gives what is traced in it the source line of an equation, and its stack of names or else `names`."""
    stack = source_info_util.current_name_stack() + (equation.source_info.name_stack if names is None else names)
    return source_info_util.user_context(equation.source_info.traceback, name_stack=stack)


def as_written(equation: Equation, names: Any, function: Callable[[], T]) -> T:
    """Call `function` with the source line and the settings of an equation, and under a stack of `names`."""
    with at_line_of(equation, names), equation.ctx.manager:
        return function()


def retraced(trace: Trace, function: Callable[..., Sequence[Array]], types: Sequence[Any] | None = None) -> Trace:
    """A jaxpr of `function`, to stand for `trace` in the parameters of an equation."""
    types = [variable.aval for variable in opened(trace)[0].invars] if types is None else types
    new = jax.make_jaxpr(lambda *arrays: function(*arrays))(*types)
    if new.consts:  # a loop's body may have none, but a jit within it may
        new = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(new)))(*types)
    return new if isinstance(trace, core.ClosedJaxpr) else new.jaxpr


def mapped_like(equation: Equation, function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """`function` in the place of the body of a `shard_map`."""
    options = {key: equation.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = equation.params["newly_manual_axes"]
    return jax.shard_map(lambda *arrays: tuple(function(*arrays)), axis_names=axes, **options)
