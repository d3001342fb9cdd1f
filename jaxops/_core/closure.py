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
    """A function of one number, without the arrays that it closed over. Equal ones share a compiled program.

    Attributes:
        key: The fingerprint of its trace, and what tells its custom derivative rules from others.
        owner: The function, while its identity is part of the key and so must not pass to another.
        floats: For each array of the trace, whether it is a float.
    """

    key: Hashable = dataclasses.field(repr=False)
    jaxpr: Any = dataclasses.field(repr=False, compare=False)
    floats: tuple[bool, ...]
    owner: object = dataclasses.field(default=None, repr=False, compare=False)

    def closed(self, floats: Sequence[Array], others: Sequence[Array]) -> Callable[[Array], Array]:
        sources = iter(others), iter(floats)
        arrays = [next(sources[flag]) for flag in self.floats]
        return lambda x: jax.core.eval_jaxpr(self.jaxpr, arrays, x)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A function, and the arrays that it closed over, as a pytree."""

    function: Opened = dataclasses.field(metadata={"static": True})
    floats: list[Array]
    others: list[Array]


def opened(name: str, function: object, dtype: DTypeLike, *beside: object) -> Closure:
    """Trace `function` on a number that is computed from `beside`."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {function!r:.60}")

    def checked(x: Array) -> Array:
        y = jnp.asarray(function(x))
        if y.shape:
            raise ValueError(
                f"{name} must map a number to a number, got shape {y.shape}; "
                f"to give each member of a batch its own {name}, use jax.vmap"
            )
        if jnp.iscomplexobj(y):
            raise TypeError(f"{name} must give a real number, got {y.dtype}")
        return vary_like(y.astype(x.dtype), x)

    trace = jax.make_jaxpr(checked)(number := number_beside(dtype, *beside))
    if (varying := number_beside(dtype, *beside, *trace.consts)) != number:
        trace = jax.make_jaxpr(checked)(varying)
    arrays = list(trace.consts)
    key, has_rules = fingerprint(trace.jaxpr)
    result = Opened(key, trace.jaxpr, tuple(map(is_float, arrays)))
    if has_rules and is_traced(arrays):  # a function that holds tracers must not be kept beyond their trace
        result = _by_derivatives.__wrapped__(dataclasses.replace(result, key=(key, object())))
    elif has_rules:
        result = _by_derivatives(dataclasses.replace(result, key=(key, id(function)), owner=function))
    floats, others = ([x for x in arrays if is_float(x) == flag] for flag in (True, False))
    return Closure(result, floats, others)


@functools.lru_cache(maxsize=16)
def _by_derivatives(f: Opened) -> Opened:
    """`f`, known by the trace of its first two derivatives, in which its custom rules show."""

    def derivatives(x: Array, floats: list[Array], others: list[Array]) -> object:
        first = jax.value_and_grad(lambda x, floats: f.closed(floats, others)(x), (0, 1))
        values, pullback = jax.vjp(first, x, floats)
        return values, pullback(values)

    types = list(zip(f.jaxpr.constvars, f.floats, strict=True))
    floats, others = ([var.aval for var, flag in types if flag == wanted] for wanted in (True, False))
    try:
        with tracing.paused():
            trace = jax.make_jaxpr(derivatives)(f.jaxpr.invars[0].aval, floats, others)
    except Exception:  # a rule that fails is an error only for a caller who differentiates that often
        return f
    return Opened((fingerprint(trace.jaxpr)[0], *map(of_array, trace.consts)), f.jaxpr, f.floats)
