"""Runs kernels, which know nothing of meshes, on sharded arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.autodiff import is_float


def mesh_axes(x: Any) -> tuple[Any, ...]:
    """For each axis of `x`, the explicit mesh axes that shard it, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def partitioned(function: Callable[..., Any], arrays: Sequence[Array], shardings: Callable[[Any], Any]) -> Any:
    """Call `function`. Under an explicit mesh, let the compiler partition it and give its result `shardings(mesh)`.

    JAX's own sharding rules refuse most scatters and gathers and many reshapes, so kernels never meet them.
    """
    mesh = next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).explicit_axes), None)
    if mesh is None:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        # Tie floats from the host to the mesh. Their gradients would be resharded to no mesh, which vmap cannot batch.
        on_mesh = partial(jnp.ones, (), out_sharding=PartitionSpec())
        arrays = [x * on_mesh(x.dtype) if is_float(x) and jax.typeof(x).sharding.mesh.empty else x for x in arrays]
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings(mesh))(*arrays)


def sharding_for(mesh: Any, wanted: Sequence[Any], shape: tuple[int, ...]) -> NamedSharding:
    """Shard each axis as `wanted`, unless its mesh axes are already taken or do not divide it."""
    spec, taken = [], set[Any]()
    for entry, size in zip(wanted, shape, strict=True):
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        usable = taken.isdisjoint(names) and size % math.prod(mesh.shape[name] for name in names) == 0
        spec.append(entry if usable else None)
        taken.update(names if usable else ())
    return NamedSharding(mesh, PartitionSpec(*spec))


def replicated(function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
    """Call `function` on whole copies of the arrays on every device, whatever kind of mesh they are on."""

    def whole(*arrays: Array) -> Any:
        mesh = next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).auto_axes), None)
        if mesh is None:
            return function(*arrays)
        # Both ends are pinned, or the compiler spreads a sharding inward and gathers in every step of a loop.
        pin = partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh, PartitionSpec()))
        return pin(function(*pin(arrays)))

    return partitioned(whole, arrays, lambda mesh: NamedSharding(mesh, PartitionSpec()))
