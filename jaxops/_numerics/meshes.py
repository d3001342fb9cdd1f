"""Keeps collectives out of a kernel's loops. It knows the mesh of its arrays, but not which axes that divides."""

import math
from collections.abc import Callable

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.sharding import devices, mesh_of
from jaxops._numerics.blocks import is_known


def is_shared(*arrays: Array) -> bool:
    """Whether the compiler may divide one of the arrays among several devices. Inside `shard_map` it may not."""
    mesh = mesh_of(arrays)
    return bool(mesh.auto_axes) and devices(mesh) > 1


def is_alone(x: Array) -> bool:
    """Whether one device surely holds all of `x`. An array without a mesh may still be sharded by `jit`."""
    return devices(mesh_of([x])) == 1


def undivided(x: Array, *axes: int) -> Array:
    """`x`, with all of `axes` on each device. A loop along a divided axis would gather it in every step."""
    if not is_shared(x):
        return x
    chosen = {axis % x.ndim for axis in axes}
    spec = PartitionSpec(*(None if axis in chosen else PartitionSpec.UNCONSTRAINED for axis in range(x.ndim)))
    return lax.with_sharding_constraint(x, NamedSharding(mesh_of([x]), spec))


def examples(x: Array) -> Array:
    """`x`, of which the devices divide at most the first axis."""
    return undivided(x, *range(1, x.ndim))


def whole(x: Array) -> Array:
    return undivided(x, *range(x.ndim))


def by_examples(rule: Callable[[Array, Array], tuple[Array, Array]], x: Array, grad: Array) -> tuple[Array, Array]:
    """The gradients of the examples `x`, and of what they share. The devices add up the second only at the end."""
    if not (is_shared(x, grad) and is_known(x.shape[0])):
        return rule(x, grad)
    parts = math.gcd(x.shape[0], devices(mesh_of([x, grad])))
    split = (examples(array.reshape(parts, x.shape[0] // parts, *array.shape[1:])) for array in (x, grad))
    of_x, of_shared = map(examples, jax.vmap(rule)(*split))
    return of_x.reshape(x.shape), of_shared.sum(0)
