"""The rule of the divergence between two linear layers. It scales what the kernel has made, and makes the rest."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops.forward import _slopes
from jaxops.forward._logits import TILING, Tiling
from jaxops.forward.divergence import Saved, Setting, prepared
from jaxops.forward.linear_loss import summed_axes


def linear_divergence_bp(
    x: Array,
    w: Array,
    teacher_x: Array,
    teacher_w: Array,
    where: Array | None,
    grad: Array,
    *,
    saved: Saved,
    setting: Setting,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array | None, ...]:
    inputs, factors = prepared((x, w, teacher_x, teacher_w), where, setting)
    present, (rows, floats) = inputs.student.labels >= 0, setting.letters(inputs)
    of_rows = jnp.where(present, jnp.expand_dims(grad, summed_axes(setting.options.student)), 0)

    def pull(side: int, tiling: Tiling) -> Array:
        def kernel(shard: Shard, *arrays: Tree) -> Array | None:
            return _slopes.by_classes(partial(setting.slopes, side, shard, tiling), *arrays, x=False).w

        axes = setting.axes(inputs, [f"{rows}_", rows], floats[side].w, summed=True)
        return by_shard(kernel, axes, inputs, saved.row, of_rows * factors, mesh_axes=mesh_axes and mesh_axes[:2])

    def of_side(side: int) -> tuple[Array, Array]:
        of_x, of_w, _ = saved.ahead[side]
        assert of_x is not None
        of_x = jnp.where(present[..., None], of_x * of_rows[..., None], 0)
        return of_x, TILING.apply(partial(pull, side)) if of_w is None else of_w * grad

    return *of_side(0), *of_side(1)
