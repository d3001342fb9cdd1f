"""A function as an option of an op. What it closes over becomes arrays of the op, and so can be differentiated."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.dtypes import is_float
from jaxops._core.sharding import number_beside, vary_like
from jaxops._core.validate import is_traced


@dataclasses.dataclass(frozen=True)
class Opened:
    """A function of one number, without the arrays that it closed over. Equal ones share a compiled program.

    Attributes:
        key: The identity of the function and the text of its trace, which shows a number that it read and that changed.
        owner: Keeps that identity from passing to another function.
        floats: For each array of the trace, whether it is a float.
    """

    key: object = dataclasses.field(repr=False)
    owner: object = dataclasses.field(repr=False, compare=False)
    jaxpr: Any = dataclasses.field(repr=False, compare=False)
    floats: tuple[bool, ...]

    def closed(self, floats: Sequence[Array], others: Sequence[Array]) -> Callable[[Array], Array]:
        sources = iter(others), iter(floats)
        arrays = [next(sources[flag]) for flag in self.floats]
        return lambda x: jax.core.eval_jaxpr(self.jaxpr, arrays, x)[0]


def opened(
    op: str, name: str, function: object, dtype: DTypeLike, *beside: object
) -> tuple[Opened, list[Array], list[Array]]:
    """Trace `function` on a number that is computed from `beside`. Return it, and its floats and other arrays."""
    if not callable(function):
        raise TypeError(f"{op}: {name} must be a function, got {function!r:.60}")

    def checked(x: Array) -> Array:
        y = jnp.asarray(function(x))
        if y.shape:
            raise ValueError(
                f"{op}: {name} must map a number to a number, got shape {y.shape}; "
                f"to give each member of a batch its own {name}, use jax.vmap"
            )
        if jnp.iscomplexobj(y):
            raise TypeError(f"{op}: {name} must give a real number, got {y.dtype}")
        return vary_like(y.astype(x.dtype), x)

    trace = jax.make_jaxpr(checked)(number := number_beside(dtype, *beside))
    if (varying := number_beside(dtype, *beside, *trace.consts)) != number:
        trace = jax.make_jaxpr(checked)(varying)
    arrays = list(trace.consts)
    # A function that holds tracers lasts for one trace, and must not be kept beyond it.
    key, owner = (object(), None) if is_traced(arrays) else ((id(function), str(trace.jaxpr)), function)
    floats, others = ([x for x in arrays if is_float(x) == flag] for flag in (True, False))
    return Opened(key, owner, trace.jaxpr, tuple(map(is_float, arrays))), floats, others
