"""Traces one call of a function, whatever its arguments and results are."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.walk import Trace

Finish = Callable[[Sequence[Array]], Tree]


def traced(f: Callable[..., Tree], arguments: tuple[Sequence[Any], dict[str, Any]]) -> tuple[Trace, Finish]:
    """The jaxpr of a call, and a function that makes the call's result from those of the jaxpr.

    The arguments are closed over, so that each stays what it is: a tracer, an array, a number or any other object.
    """
    leaves, tree = jax.tree.flatten(arguments, _is_stateful)
    objects = {i: x for i, x in enumerate(leaves) if _is_stateful(x)}
    outline: list[Any] = []

    def call() -> list[Array]:
        copies = sys.modules["flax.nnx"].clone(objects) if objects else {}
        args, kwargs = tree.unflatten([copies.get(i, x) for i, x in enumerate(leaves)])
        before = _state(copies)
        result = f(*args, **kwargs)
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


def _is_stateful(x: object) -> bool:
    """A Flax NNX object can be changed only under the trace that made it, so the call gets a copy."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def _state(objects: dict[int, Any]) -> dict[Any, tuple[Any, Any]]:
    """For the path of each variable of these NNX objects: the variable, and the value that it now holds."""
    nnx = sys.modules.get("flax.nnx")
    flat = nnx.to_flat_state(nnx.state(objects)) if nnx and objects else ()
    return {path: (x, x.get_raw_value() if hasattr(x, "get_raw_value") else x) for path, x in flat}
