"""How far a head's products move, a tile at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.tiles import Tile
from jaxops.forward import _logits
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling, depths
from jaxops.forward._slopes import Slopes
from jaxops.forward.loss import Row
from jaxops.tangent.loss import terms


def changes(head: Head, moved: Gradients) -> Callable[[Tile], Array]:
    """Gives those of a tile. An array whose direction is None stays still, and costs no product."""
    moved = head.padded(moved)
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


class Moves(NamedTuple):
    """How far the logits of each row move. XLA drops the sums that nobody reads.

    Attributes:
        leader, each: That of the row's own label, and those of all that it names.
        others: The sum over the other classes, by their terms.
        deep: The same, by their depths too.
        even: The plain sum over all the classes that are not ruled out.
    """

    leader: Array
    each: Array
    others: Array
    deep: Array
    even: Array


def _sums(
    shard: Shard, inputs: Inputs, named: Array, row: Row, moved: Gradients, *, options: Options, tiling: Tiling
) -> Moves:
    head = Head(shard, inputs, options, tiling)
    change, zeros = changes(head, moved), head.zeros(head.present.shape)

    def step(index: Array, tile: Tile, sums: Moves) -> Moves:
        logits, bend = head.logits(tile)
        own = change(tile) * bend
        weighed = terms(head.terms(tile, logits, row.peak), own)
        return Moves(
            sums.leader + head.at(tile, own, head.places),
            sums.each + head.at(tile, own, named[..., None, :] - head.firsts),
            sums.others + weighed.sum((-2, -1), keepdims=True),
            sums.deep + (weighed * depths(logits, row.peak)).sum((-2, -1), keepdims=True),
            sums.even + jnp.where(logits == -jnp.inf, 0, own).sum((-2, -1), keepdims=True),
        )

    return head.over_classes(step, Moves(zeros, head.zeros(named.shape)[..., None, :], zeros, zeros, zeros))


def moves(
    inputs: Inputs, named: Array, row: Row, moved: Gradients, options: Options, mesh_axes: list[MeshAxes] | None
) -> Moves:
    rows, floats = _logits.letters(inputs, options)
    axes = _logits.axes(inputs, options, [f"{rows}_", f"{rows}__", floats], f"{rows}__", summed=True)

    def push(tiling: Tiling) -> Moves:
        kernel = partial(_sums, options=options, tiling=tiling)
        return by_shard(kernel, axes, inputs, named, row, moved, mesh_axes=mesh_axes and mesh_axes[:2])

    return TILING.apply(push)
