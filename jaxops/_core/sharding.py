"""Runs kernels, which know nothing of meshes, on sharded arrays and inside `shard_map`."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops._core.dtypes import is_float
from jaxops._core.sealed import Flat

T = TypeVar("T")
# For each axis of an array, the explicit mesh axes that shard it, or None.
MeshAxes = tuple[str | tuple[str, ...] | None, ...]


def mesh_axes(x: Array) -> MeshAxes:
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def mesh_of(arrays: Sequence[Array | ShapedArray]) -> AbstractMesh:
    """The mesh that the arrays or the caller's context name. It is empty if they name none."""
    meshes = ((x if isinstance(x, ShapedArray) else jax.typeof(x)).sharding.mesh for x in arrays)
    context = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), context) if context.empty else context


def devices(mesh: AbstractMesh) -> int:
    """How many the compiler may spread an array over. Without a mesh, `jax.jit` may yet be given shardings."""
    if mesh.empty:
        return jax.device_count()
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def sharding_for(mesh: AbstractMesh, wanted: MeshAxes, shape: tuple[int, ...]) -> NamedSharding:
    """Shard each axis as `wanted`, unless its mesh axes are already taken or do not divide it."""
    spec, taken = [], set[str]()
    for entry, size in zip(wanted or (None,) * len(shape), shape, strict=True):
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        usable = taken.isdisjoint(names) and size % math.prod(mesh.shape[name] for name in names) == 0
        spec.append(entry if usable else None)
        taken.update(names if usable else ())
    return NamedSharding(mesh, PartitionSpec(*spec))


def partitioned(function: Flat, arrays: Sequence[Array], results: Sequence[tuple[MeshAxes, tuple[int, ...]]]) -> Flat:
    """`function`, which the compiler partitions if `arrays` are on an explicit mesh.

    JAX's own sharding rules refuse most scatters and gathers and many reshapes, so kernels never meet them. `results`
    holds the wanted mesh axes and the shape of each result.
    """
    mesh = next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).explicit_axes), None)
    if mesh is None:
        return function
    shardings = [sharding_for(mesh, *result) for result in results]

    def on_mesh(*given: Array) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            # Tie floats from the host to the mesh. Their gradients would be resharded to none, which vmap cannot batch.
            one = partial(jnp.ones, (), out_sharding=PartitionSpec())
            arrays = [x * one(x.dtype) if is_float(x) and jax.typeof(x).sharding.mesh.empty else x for x in given]
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*arrays)

    return on_mesh


def replicated(function: Flat) -> Flat:
    """`function`, run on whole copies of its arrays on every device of an automatic mesh."""

    def whole(*arrays: Array) -> Sequence[Array]:
        mesh = next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).auto_axes), None)
        if mesh is None:
            return function(*arrays)
        # Both ends are pinned, or the compiler spreads a sharding inward and gathers in every step of a loop.
        pin = partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh, PartitionSpec()))
        return pin(function(*pin(arrays)))

    return whole


def whole_along(x: T, last: int) -> T | Array:
    """`x`, gathered if it is an array and an explicit mesh shards one of its `last` axes."""
    if not (isinstance(x, Array) and any(mesh_axes(x)[-last:])):
        return x
    return jax.sharding.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec(*mesh_axes(x)[:-last])))


def number_beside(dtype: DTypeLike, *arrays: object) -> ShapedArray:
    """The type of a number that is computed from `arrays`: on their explicit mesh, and varying as they do."""
    types = [jax.typeof(x) for x in arrays if isinstance(x, Array)]
    mesh = next((aval.sharding.mesh for aval in types if aval.sharding.mesh.explicit_axes), None)
    zero = partial(jnp.zeros, (), dtype, out_sharding=None if mesh is None else NamedSharding(mesh, PartitionSpec()))
    return jax.make_jaxpr(lambda: vary_like(zero(), *types))().out_avals[0]


def vary_like(x: Array, *others: Array | ShapedArray) -> Array:
    """Inside `shard_map`, mark `x` as varying over every mesh axis that one of `others` varies over."""
    return varying_like(others)(x)


def varying_like(others: Sequence[Array | ShapedArray]) -> Callable[[Array], Array]:
    """`vary_like` for many arrays, such as the leaves of a tree. It reads `others` once."""
    axes = frozenset[Hashable]().union(*map(_varying_axes, others))

    def vary(x: Array) -> Array:
        missing = axes - _varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return vary


def _varying_axes(x: Array | ShapedArray) -> frozenset[Hashable]:
    return (x if isinstance(x, ShapedArray) else jax.typeof(x)).manual_axis_type.varying


def member_of(axis_name: Hashable, x: Array) -> Array:
    """`x` as one member's own copy along a named axis, so that a vmap or a `shard_map` sees it vary."""
    return jnp.where(lax.axis_index(axis_name) == 0, x, x)


def shared_by(axis_name: Hashable, x: Array) -> Array:
    """A value that all the members of a named axis agree on, in the form in which JAX knows that they do."""
    return lax.psum(jnp.where(lax.axis_index(axis_name) == 0, x, 0), axis_name)
