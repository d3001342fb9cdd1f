"""The tangents of the ops with experts. Each device differentiates its own loops, which JAX cannot transpose."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sealed import of_only
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.routing import Routes
from jaxops.forward._routed import Options, routed
from jaxops.forward.experts import Grouped, Mixture, groups_of, mixed, multiplied


def _pushed(kernel: Callable[[Routes, Tree], Array], routes: Routes, floats: Tree, directions: Tree) -> Array:
    leaves, tree = jax.tree.flatten(floats)
    given = enumerate(jax.tree.leaves(directions, is_leaf=lambda t: t is None))
    moving = {i: t for i, t in given if t is not None}
    function = of_only(list(moving), lambda *leaves: kernel(routes, jax.tree.unflatten(tree, leaves)), leaves)
    return jax.jvp(function, [leaves[i] for i in moving], list(moving.values()))[1]


def mixture_of_experts(
    floats: Mixture,
    experts: Array,
    directions: Mixture,
    *,
    saved: list[Array],
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Array:
    letters, kernel = floats.letters(), partial(_pushed, lambda routes, floats: mixed(routes, floats)[0])
    return routed(kernel, (floats, directions), ((letters, letters), letters.x), experts, options, mesh_axes)


def grouped_matmul(
    floats: Grouped, sizes: Array, directions: Grouped, *, options: Options, mesh_axes: list[MeshAxes] | None
) -> Array:
    letters = (floats.letters(),) * 2, floats.result_letters()
    return routed(
        partial(_pushed, multiplied), (floats, directions), letters, groups_of(floats.x, sizes), options, mesh_axes
    )
