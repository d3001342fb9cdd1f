"""The rule of a linear layer and its cross-entropy. It scales what the kernel has made, and makes the rest by tiles."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.floats import times
from jaxops.forward import _logits, _slopes
from jaxops.forward._logits import TILING, Gradients, Options, Tiling
from jaxops.forward.linear_loss import Saved, Weighing, is_one_sum, prepared, slopes, summed_axes


def by_weight(labels: Array, weighing: Weighing, losses: Array, options: Options) -> Array:
    """The slope of the result by the weight of each row."""
    if options.reduce == "mean":
        losses -= times(weighing.factors, losses).sum(summed_axes(options), keepdims=True)
    return jnp.where(labels >= 0, losses * weighing.share, 0)


def linear_cross_entropy_bp(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    weights: Array | None,
    grad: Array,
    *,
    saved: Saved,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array | None, ...]:
    inputs, weighing = prepared(x, w, labels, bias, weights, options)
    of_rows = jnp.where(inputs.labels >= 0, jnp.expand_dims(grad, summed_axes(options)), 0)
    (rows, floats), of_losses = _logits.letters(inputs, options), of_rows * weighing.factors

    lacks_x = saved.ahead.x is None

    def pull(tiling: Tiling) -> Gradients:
        def kernel(shard: Shard, *arrays: Tree) -> Gradients:
            return _slopes.by_classes(partial(slopes, shard, options, tiling), *arrays, x=lacks_x)

        axes = _logits.axes(inputs, options, [f"{rows}__", rows], floats, summed=True)
        return by_shard(kernel, axes, inputs, saved.row, of_losses, mesh_axes=mesh_axes and mesh_axes[:2])

    if is_one_sum(inputs, options):
        found, of_x = jax.tree.map(lambda x: x * grad, saved.ahead), of_rows
    else:
        found, of_x = TILING.apply(pull), of_losses
    return (
        found.x if saved.ahead.x is None else saved.ahead.x * of_x[..., None],
        found.w,
        found.bias,
        None if weights is None else of_rows * by_weight(inputs.labels, weighing, saved.losses, options),
    )
