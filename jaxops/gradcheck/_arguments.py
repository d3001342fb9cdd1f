"""What `check_gradients` and `locate_nan` both do with their arguments. Errors begin with the `caller`'s name."""

import contextlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def check_kwargs(caller: str, kwargs: object) -> None:
    if not (kwargs is None or (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs))):
        raise TypeError(f"{caller}: kwargs must map names to values, got {type(kwargs).__name__}")


def positions_of(caller: str, f: Callable[..., Any], argnums: int | Sequence[int] | None, count: int) -> list[int]:
    """The default is all but a custom rule's `nondiff_argnums`."""
    if argnums is None:
        return [i for i in range(count) if i not in getattr(f, "nondiff_argnums", ())]
    chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(map(is_integer, chosen)):
        raise TypeError(f"{caller}: argnums must be an integer or a sequence of integers, got {argnums!r}")
    if not all(-count <= position < count for position in chosen):
        raise ValueError(f"{caller}: argnums={argnums!r} is out of range for {count} positional argument(s)")
    return [position % count for position in chosen]


def mesh_of(args: tuple[Any, ...]) -> contextlib.AbstractContextManager[Any]:
    """Enters the explicit mesh of the arguments, unless a mesh is set."""
    meshes = [getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and mesh.explicit_axes), None)
    return jax.set_mesh(mesh) if mesh and jax.sharding.get_abstract_mesh().empty else contextlib.nullcontext()


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
