"""The tangent of a linear layer and its cross-entropy, over the same tiles as its kernel."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.tiles import Tile
from jaxops.backward.loss import of_logits
from jaxops.forward.linear_loss import TILING, Head, Options, Tiling
from jaxops.forward.loss import Row
from jaxops.tangent.loss import terms

Directions = tuple[Array | None, Array | None, Array | None]


def linear_cross_entropy(
    x: Array, w: Array, labels: Array, bias: Array | None, directions: Directions, *, saved: Row, options: Options
) -> Array:
    """The gradient of each logit, times how far it moves."""
    of_x, of_w, of_bias = directions

    def push(tiling: Tiling) -> Array:
        head = Head(x, w, labels, bias, options, tiling)
        moved = Head(x if of_x is None else of_x, w if of_w is None else of_w, labels, bias, options, tiling)

        def step(tile: Tile, total: Array) -> Array:
            logits, slope = head.logits(tile)
            change, is_label = jnp.zeros_like(logits), tile["V"].places() == head.places
            if of_x is not None:
                change += head.product(moved.x, head.columns(tile))
            if of_w is not None:
                change += head.product(head.x, moved.columns(tile))
            if of_bias is not None:
                change += tile.of(of_bias.reshape(-1, head.cut.length), "UV").astype(logits.dtype)
            part = of_logits(logits, is_label, saved, jnp.ones_like(total), options.smoothing)
            part = head.fresh(tile, part if slope is None else part * slope, 0)
            return total + jnp.where(head.present, terms(part, change), 0).sum((-2, -1), keepdims=True)

        return head.over_classes(step, head.zeros(head.present.shape))

    return TILING.apply(push)
