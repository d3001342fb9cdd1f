"""The gradients that the slopes of a head's logits add up to, for kernels and rules."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.convert import Tree
from jaxops._core.sharding import vary_like
from jaxops._core.shards import batch_letters
from jaxops._numerics import tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.tiles import Cut, Tile
from jaxops.forward._logits import Gradients, Head

# Rewriting the gradient of `w` for a slab takes a tenth of the time of the products of this many rows.
_ROWS_FOR_A_SLAB, _MOST_SLABS = 128, 8


class Slopes(NamedTuple):
    """The gradient of a head's products.

    Attributes:
        of_tile: Gives that of a tile, from its number and itself.
        bound: No finite slope is larger in size.
    """

    head: Head
    of_tile: Callable[[Array, Tile], Array]
    bound: Array | float


def zeros(head: Head, *, x: bool, wide: bool) -> Gradients:
    """Gradients to add to. That of `w` has its dtype, unless it is to be `wide`."""
    return Gradients(
        head.zeros(head.x.shape) if x else None,
        head.zeros(head.w.shape) if wide else head.zeros(head.w.shape).astype(head.w.dtype),
        None if head.bias is None else head.zeros((head.bias.size,)),
    )


def _added(head: Head, tile: Tile, total: Array, part: Array) -> Array:
    """The gradient of `w`, with a tile added. XLA can scale it in place only if loops carry it in its own shape."""
    if head.slab is None:
        return tile.added(total.reshape(head.shape), head.weights, part).reshape(total.shape)
    bits = lax.bitcast_convert_type(part.astype(head.w.dtype), total.dtype)
    return tile.written(total, head.weights.replace("V", "S"), bits)


def with_tile(head: Head, tile: Tile, slopes: Array, bound: Array | float, found: Gradients) -> Gradients:
    """Add the part of one tile's slopes to each gradient in `found`."""
    return Gradients(
        None if found.x is None else found.x + head.to_features(slopes, bound, tile),
        None if found.w is None else _added(head, tile, found.w, head.to_columns(slopes, bound)),
        None if found.bias is None else tile.added(found.bias.reshape(-1, head.length), "UV", slopes).ravel(),
    )


def gradients(slopes: Slopes, start: Gradients) -> Gradients:
    """Add those of the head's rows to each gradient in `start`."""
    head, of_tile, bound = slopes

    def step(index: Array, tile: Tile, found: Gradients) -> Gradients:
        return with_tile(head, tile, head.fresh(tile, of_tile(index, tile), 0), bound, found)

    found = head.over_classes(step, start)
    return found._replace(x=None if found.x is None else jnp.where(head.present[..., 0], found.x, 0))


def from_stored(head: Head, slopes: Array, bound: Array | float, of_w: Array | None) -> Gradients:
    """As `gradients` of `x` and `w`, from all of a run's slopes along C. That of `x` is one product with all of `w`."""
    head = head.in_one_tile() if head.is_narrow() else head.in_largest_tiles()
    tiled = Slopes(head, lambda index, tile: tile.of(slopes, "V")[:, None], bound)
    of_x = head.to_features(slopes[:, None], bound, head.whole())
    return gradients(tiled, Gradients(w=of_w))._replace(x=of_x)


def _by_slabs(slopes: Slopes, start: Gradients, count: int) -> Gradients:
    """As `gradients`, for a CPU and a bfloat16 `w`, all of whose gradient XLA rewrites at each update.

    So tiles are gathered in a slab of integers, and only the slabs are written to the gradient. The last goes first,
    since it has zeros where it overlaps the one before.
    """
    head = slopes.head
    axis, slabs = head.weights.index("V"), Cut.even(head.length, ceil_div(head.length, count))
    shape, cut = (*head.shape[:axis], slabs.size, *head.shape[axis + 1 :]), Cut.even(slabs.size, head.cut.size)

    def step(index: Array, found: Gradients) -> Gradients:
        span, empty = slabs.span(slabs.runs - 1 - index), vary_like(jnp.zeros(shape, jnp.uint16), head.x)
        own = gradients(slopes._replace(head=head.but(slab=span, cut=cut)), found._replace(w=empty))
        assert found.w is not None
        assert own.w is not None
        bits, slab = lax.bitcast_convert_type(found.w, jnp.uint16), lax.collapse(own.w, axis - 1, axis + 1)
        bits = lax.dynamic_update_slice_in_dim(bits, slab, span.start, axis - 1, allow_negative_indices=False)
        return own._replace(w=lax.bitcast_convert_type(bits, head.w.dtype))

    return tiles.loop(slabs.runs, step, start)


def by_classes(slopes_of: Callable[..., Slopes], *arrays: Tree, x: bool, wide: bool = False) -> Gradients:
    """The gradients of `w`, of the bias and, if asked for, of `x`, by tiles of the classes of `slopes_of(*arrays)`."""

    def pull(*arrays: Tree, slabs: int = 0) -> Gradients:
        slopes = slopes_of(*arrays)
        start = zeros(slopes.head, x=x, wide=wide)
        return slopes.head.unpadded(_by_slabs(slopes, start, slabs) if slabs else gradients(slopes, start))

    head = slopes_of(*arrays).head
    rows, rewrites = head.present.size, head.w.dtype == jnp.bfloat16 and not head.tiling.half
    if rewrites and head.shard.devices == 1 and is_known(rows * head.w.size) and head.cut.runs > 1:
        slabs = min(max(rows // _ROWS_FOR_A_SLAB, 1), _MOST_SLABS)
        return with_derivatives_of(pull, partial(pull, slabs=slabs))(*arrays)
    return pull(*arrays)


def waits_wide(w: Array) -> bool:
    """Whether a gradient of `w` that is made ahead stays wide. float16 lacks the range before a loss scale."""
    return w.dtype == jnp.float16


def exchanged(head: Head, found: Gradients) -> Gradients:
    """Gradients that were made ahead, summed over the devices. Each is sent in the dtype that plain JAX sends."""
    shard, (of_x, of_w, of_bias) = head.shard, found
    if of_x is not None and shard.parts("c") > 1:
        of_x = shard.sum(of_x.astype(jnp.bfloat16) if head.x.dtype == jnp.bfloat16 else of_x, "c").astype(of_x.dtype)
    if of_w is not None and not waits_wide(head.w):
        of_w = of_w.astype(head.w.dtype)
    return Gradients(of_x, *shard.sum((of_w, of_bias), batch_letters(len(head.rows))))
