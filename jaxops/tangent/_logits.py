"""How far a head's products move, a tile at a time."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.tiles import Tile
from jaxops.forward._logits import Gradients, Head
from jaxops.forward._slopes import Slopes
from jaxops.tangent.loss import terms


def changes(head: Head, moved: Gradients) -> Callable[[Tile], Array]:
    """Gives those of a tile. An array whose direction is None stays still, and costs no product."""
    x = None if moved.x is None else jnp.where(head.present[..., 0], moved.x, 0)

    def of_tile(tile: Tile) -> Array:
        change = head.zeros((*head.places.shape[:-1], tile["V"].size))
        if x is not None:
            change += head.product(x, head.columns(tile))
        if moved.w is not None:
            change += head.product(head.x, head.but(w=moved.w).columns(tile))
        if moved.bias is not None:
            change += tile.of(moved.bias.reshape(-1, head.length), "UV").astype(change.dtype)
        return change

    return of_tile


def along(slopes: Slopes, moved: Gradients) -> Array:
    """For each row, the sum of the slope of each product, times how far it moves."""
    head, change = slopes.head, changes(slopes.head, moved)

    def step(index: Array, tile: Tile, total: Array) -> Array:
        each = terms(head.fresh(tile, slopes.of_tile(index, tile), 0), change(tile))
        return total + jnp.where(head.present, each, 0).sum((-2, -1), keepdims=True)

    return head.over_classes(step, head.zeros(head.present.shape))[..., 0, 0]
