"""The rule of a linear layer and its cross-entropy. Each tile of logits is computed again, for all the gradients."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import tiles
from jaxops._numerics.tiles import Tile
from jaxops.backward.loss import of_logits
from jaxops.forward.linear_loss import TILING, Head, Options, Tiling
from jaxops.forward.loss import Row

Gradients = tuple[Array, Array, Array | None]


def linear_cross_entropy_bp(
    x: Array, w: Array, labels: Array, bias: Array | None, grad: Array, *, saved: Row, options: Options
) -> Gradients:
    def pull(tiling: Tiling) -> Gradients:
        head = Head(x, w, labels, bias, options, tiling)
        rows, merged = head.rows, head.merged

        def step(tile: Tile, gradients: Gradients) -> Gradients:
            (of_x, of_w, of_bias), (logits, slope) = gradients, head.logits(tile)
            is_label = tile["V"].places() == head.places
            part = of_logits(logits, is_label, saved, grad[..., None, None], options.smoothing)
            part = head.fresh(tile, part if slope is None else part * slope, 0)
            flat = lax.collapse(part, -2)
            of_columns = tiles.product(f"{rows}D,{rows}C->{merged}", head.x, flat, head.dtype)
            return (
                of_x + tiles.product(f"{rows}C,{merged}->{rows}D", flat, head.columns(tile), head.dtype),
                tile.added(of_w, head.weights, head.separated(of_columns, merged)),
                None if of_bias is None else tile.added(of_bias, "UV", part),
            )

        of_bias = None if head.bias is None else head.zeros(head.bias.shape)
        of_w = head.zeros(head.shape) if tiling.wide else head.zeros(head.shape).astype(w.dtype)
        of_x, of_w, of_bias = head.over_classes(step, (head.zeros(x.shape), of_w, of_bias))
        return jnp.where(head.present[..., 0], of_x, 0), of_w.astype(w.dtype), of_bias

    return TILING.apply(pull)
