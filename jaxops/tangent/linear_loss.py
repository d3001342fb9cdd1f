"""The tangent of a linear layer and its cross-entropy, over the same tiles as its rule."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.floats import times
from jaxops.backward.linear_loss import by_weight
from jaxops.forward import _logits
from jaxops.forward import linear_loss as forward
from jaxops.forward._logits import TILING, Gradients, Inputs, Options, Tiling
from jaxops.forward.linear_loss import Saved, prepared, summed_axes
from jaxops.forward.loss import Row
from jaxops.tangent._logits import along
from jaxops.tangent.loss import terms


def _of_losses(shard: Shard, inputs: Inputs, row: Row, moved: Gradients, *, options: Options, tiling: Tiling) -> Array:
    return along(forward.slopes(shard, options, tiling, inputs, row, jnp.ones_like(row.peak[..., 0, 0])), moved)


def linear_cross_entropy(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    weights: Array | None,
    directions: tuple[Array | None, ...],
    *,
    saved: Saved,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Array:
    inputs, weighing = prepared(x, w, labels, bias, weights, options)
    (rows, floats), moved, of_weights = _logits.letters(inputs, options), Gradients(*directions[:3]), directions[3]
    axes = _logits.axes(inputs, options, [f"{rows}__", floats], rows, summed=True)

    def push(tiling: Tiling) -> Array:
        kernel = partial(_of_losses, options=options, tiling=tiling)
        return by_shard(kernel, axes, inputs, saved.row, moved, mesh_axes=mesh_axes and mesh_axes[:2])

    slopes = times(weighing.factors, TILING.apply(push))
    if of_weights is not None:
        slopes += terms(by_weight(inputs.labels, weighing, saved.losses, options), of_weights.astype(slopes.dtype))
    return slopes.sum(summed_axes(options))
