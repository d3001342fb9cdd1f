"""The tangents of every op that carries a state along a sequence. They run along with it, and nothing is kept."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sealed import of_only
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.documents import Documents, marks_of
from jaxops._numerics.spans import Inputs
from jaxops.forward.sequence import Batch, Layout, Recurrence, run


def scan(
    inputs: Inputs,
    initial: Array | None,
    documents: Documents,
    directions: tuple[Inputs, Array | None],
    *,
    saved: Tree,
    recurrence: Recurrence,
    dtype: jnp.dtype,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array, Array]:
    layout = Layout.of(recurrence, inputs)

    def kernel(_: Shard, inputs: Inputs, initial: Array | None, documents: Documents, directions: Tree) -> Tree:
        batch = Batch.of(layout, inputs)
        inputs, initial, documents, directions = batch.merged((inputs, initial, documents, directions))
        (points, tree), marks = jax.tree.flatten((inputs, initial)), marks_of(documents)
        tangents = cast(Tree, tree).flatten_up_to(directions)
        moving = {i: t.astype(points[i].dtype) for i, t in enumerate(tangents) if t is not None}

        def results(*points: Array) -> Tree:
            inputs, initial = jax.tree.unflatten(tree, points)
            return run(recurrence, dtype, inputs, initial, marks)[0]

        function = of_only(list(moving), results, points)
        return batch.parted(jax.jvp(function, [points[i] for i in moving], list(moving.values()))[1])

    axes = layout.axes([(layout.inputs, layout.state)], layout.results)
    return by_shard(kernel, axes, inputs, initial, documents, directions, mesh_axes=mesh_axes)
