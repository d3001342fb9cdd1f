"""Traces one call of a function, whatever its arguments and results are."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.walk import Trace

Finish = Callable[[Sequence[Array]], Tree]


def traced(f: Callable[..., Tree], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Trace, Finish]:
    """The jaxpr of a call, and a function that makes the call's result from those of the jaxpr.

    The arguments are closed over, so that each stays what it is: a tracer, an array, a number or any other object.
    """
    given: dict[str, Any] = {"f": f} | {f"args[{i}]": x for i, x in enumerate(args)}
    given |= {f"kwargs[{name}]": x for name, x in kwargs.items()}
    objects = {name: x for name, x in given.items() if _holds_state(x)}
    outline: list[Any] = []

    def call() -> list[Array]:
        copies = sys.modules["flax.nnx"].clone(objects) if objects else {}
        function, *values = (given | copies).values()
        before = _state(copies)
        result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        changed = {path: x for path, x in _state(copies).items() if path not in before or x[1] is not before[path][1]}
        outline[:] = jax.tree.flatten((result, {path: x[0] for path, x in changed.items()}))
        return [x for x in outline[0] if isinstance(x, jax.core.Tracer)]

    def finish(arrays: Sequence[Array]) -> Tree:
        given = iter(arrays)
        result, changed = outline[1].unflatten(next(given) if isinstance(x, jax.core.Tracer) else x for x in outline[0])
        if changed:
            nnx = sys.modules["flax.nnx"]
            nnx.update(objects, nnx.from_flat_state(changed))
        return result

    return jax.make_jaxpr(call)(), finish


def _holds_state(x: object) -> bool:
    """A Flax NNX object can be changed only under the trace that made it, so the call gets a copy."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False
    kinds = nnx.Pytree | nnx.Variable
    return any(isinstance(leaf, kinds) for leaf in jax.tree.leaves(x, lambda x: isinstance(x, kinds)))


def _state(objects: dict[str, Any]) -> dict[Any, tuple[Any, Any]]:
    """For the path of each variable of these NNX objects: the variable, and the value that it now holds."""
    nnx = sys.modules.get("flax.nnx")
    flat = nnx.to_flat_state(nnx.state(objects)) if nnx and objects else ()
    return {path: (x, x.get_raw_value() if hasattr(x, "get_raw_value") else x) for path, x in flat}
