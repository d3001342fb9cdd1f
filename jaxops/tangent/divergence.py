"""The tangent of the divergence between two linear layers, over the same tiles as its rule."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops.forward._logits import TILING, Gradients, Inputs, Tiling
from jaxops.forward._pair import Sides
from jaxops.forward.divergence import Saved, Setting, prepared
from jaxops.forward.linear_loss import summed_axes
from jaxops.tangent._logits import along


def _of_rows(
    shard: Shard, inputs: Sides[Inputs], row: Tree, moved: Sides[Gradients], *, setting: Setting, tiling: Tiling
) -> Array:
    pair, ones = setting.pair(shard, tiling, inputs), jnp.ones_like(row.student.total[..., 0])
    parts = (along(pair.slopes(side, row, ones), own) for side, own in enumerate(moved) if jax.tree.leaves(own))
    return sum(parts, jnp.zeros_like(ones))


def linear_divergence(
    x: Array,
    w: Array,
    teacher_x: Array,
    teacher_w: Array,
    where: Array | None,
    directions: tuple[Array | None, ...],
    *,
    saved: Saved,
    setting: Setting,
    mesh_axes: list[MeshAxes] | None,
) -> Array:
    inputs, factors = prepared((x, w, teacher_x, teacher_w), where, setting)
    (rows, floats), moved = setting.letters(inputs), Sides(Gradients(*directions[:2]), Gradients(*directions[2:]))
    axes = setting.axes(inputs, [f"{rows}_", floats], rows, summed=True)

    def push(tiling: Tiling) -> Array:
        kernel = partial(_of_rows, setting=setting, tiling=tiling)
        return by_shard(kernel, axes, inputs, saved.row, moved, mesh_axes=mesh_axes and mesh_axes[:2])

    return (factors * TILING.apply(push)).sum(summed_axes(setting.options.student))
