"""A function as an option of an op. What it closes over becomes arrays of the op, and so can be differentiated."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import tracing
from jaxops._core.convert import is_traced
from jaxops._core.dtypes import is_float
from jaxops._core.fingerprint import fingerprint, of_array
from jaxops._core.sharding import number_beside, vary_like


@dataclasses.dataclass(frozen=True)
class Opened:
    """A function of numbers, without the arrays that it closed over. Equal ones share a compiled program.

    Attributes:
        key: The fingerprint of its trace, and what tells its custom derivative rules from others.
        owner: The function, while its identity is part of the key and so must not pass to another.
        floats: For each array of the trace, whether it is a float.
    """

    key: Hashable = dataclasses.field(repr=False)
    jaxpr: Any = dataclasses.field(repr=False, compare=False)
    floats: tuple[bool, ...]
    owner: object = dataclasses.field(default=None, repr=False, compare=False)

    def arrays(self, floats: Sequence[Array], others: Sequence[Array]) -> list[Array]:
        """In the order of the trace."""
        sources = iter(others), iter(floats)
        return [next(sources[flag]) for flag in self.floats]

    def closed(self, floats: Sequence[Array], others: Sequence[Array]) -> Callable[..., Array]:
        return lambda *numbers: jax.core.eval_jaxpr(self.jaxpr, self.arrays(floats, others), *numbers)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A function, and the arrays that it closed over, as a pytree."""

    function: Opened = dataclasses.field(metadata={"static": True})
    floats: list[Array]
    others: list[Array]


def opened(
    function: Callable[..., Any], dtypes: Sequence[DTypeLike], checked: Callable[[Array], Array], *beside: object
) -> Closure:
    """Trace `checked(function(...))` on numbers of these dtypes that are computed from `beside`."""

    def whole(*numbers: Array) -> Array:
        return vary_like(checked(jnp.asarray(function(*numbers))), *numbers)

    trace = jax.make_jaxpr(whole)(*(numbers := [number_beside(dtype, *beside) for dtype in dtypes]))
    if (varying := [number_beside(dtype, *beside, *trace.consts) for dtype in dtypes]) != numbers:
        trace = jax.make_jaxpr(whole)(*varying)
    arrays = list(trace.consts)
    key, has_rules = fingerprint(trace.jaxpr)
    has_rules &= is_float(trace.out_avals[0])
    result = Opened(key, trace.jaxpr, tuple(map(is_float, arrays)))
    if has_rules and is_traced(arrays):  # a function that holds tracers must not be kept beyond their trace
        result = _by_derivatives.__wrapped__(dataclasses.replace(result, key=(key, object())))
    elif has_rules:
        result = _by_derivatives(dataclasses.replace(result, key=(key, id(function)), owner=function))
    floats, others = ([x for x in arrays if is_float(x) == flag] for flag in (True, False))
    return Closure(result, floats, others)


@functools.lru_cache(maxsize=16)
def _by_derivatives(f: Opened) -> Opened:
    """`f`, known by the trace of its first two derivatives in its first number, in which its custom rules show."""

    def derivatives(floats: list[Array], others: list[Array], x: Array, *rest: Array) -> object:
        first = jax.value_and_grad(lambda x, floats: f.closed(floats, others)(x, *rest), (0, 1))
        values, pullback = jax.vjp(first, x, floats)
        return values, pullback(values)

    types = list(zip(f.jaxpr.constvars, f.floats, strict=True))
    floats, others = ([var.aval for var, flag in types if flag == wanted] for wanted in (True, False))
    try:
        with tracing.paused():
            trace = jax.make_jaxpr(derivatives)(floats, others, *(var.aval for var in f.jaxpr.invars))
    except Exception:  # a rule that fails is an error only for a caller who differentiates that often
        return f
    return Opened((fingerprint(trace.jaxpr)[0], *map(of_array, trace.consts)), f.jaxpr, f.floats)
