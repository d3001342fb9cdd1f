"""The slopes of the losses by a tile of logits, and the gradients that they add up to, for kernel and rule."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.sharding import vary_like
from jaxops._core.shards import Shard
from jaxops._numerics import tile_products, tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.tiles import Cut, Tile
from jaxops.forward._logits import Gradients, Head, Inputs, Options, Tiling, logsumexp
from jaxops.forward.loss import Row

# Rewriting the gradient of `w` for a slab takes a tenth of the time of the products of this many rows.
_ROWS_FOR_A_SLAB, _MOST_SLABS = 128, 8


def factors(head: Head, row: Row, others: Array) -> tuple[Array, Array]:
    """The slope of the loss by a logit, as a multiple of its term; and that by the label's, before any smoothing.

    The label's comes from the `others`' terms, so that it keeps its digits where the loss is small.
    """
    share = 1 / row.sums().divisor()
    if not head.options.z_loss:
        return share, -others * share
    pull = 2 * head.options.z_loss * logsumexp(row)
    return (1 + pull) * share, (pull * exp_below(row.own, row.peak) - others) * share


def of_tile(head: Head, tile: Tile, row: Row, grad: Array, products: Array | None = None) -> Array:
    """The gradient of a tile of products, given that of each row's loss."""
    (logits, bend), (each, own) = head.logits(tile, products), factors(head, row, row.others)
    smoothing, grad = head.options.smoothing, jnp.where(row.is_absent(), 0, grad)
    elsewhere = head.terms(tile, logits, row.peak) * (each * grad)
    slopes = jnp.where(tile["V"].places() == head.places, (own + smoothing) * grad, elsewhere)
    if row.left is not None:
        slopes -= jnp.where(logits == -jnp.inf, 0, grad * (smoothing / row.left))
    return head.fresh(tile, slopes * bend, 0)


def zeros(head: Head, *, x: bool, wide: bool) -> Gradients:
    """Gradients to add to. That of `w` has its dtype, unless it is to be `wide`."""
    return Gradients(
        head.zeros(head.x.shape) if x else None,
        head.zeros(head.w.shape) if wide else head.zeros(head.w.shape).astype(head.w.dtype),
        None if head.bias is None else head.zeros((head.bias.size,)),
    )


def _added(head: Head, tile: Tile, total: Array | None, part: Array) -> Array:
    """The gradient of `w`, with a tile added. XLA can scale it in place only if loops carry it in its own shape."""
    assert total is not None
    if head.slab is None:
        return tile.added(total.reshape(head.shape), head.weights, part).reshape(total.shape)
    bits = lax.bitcast_convert_type(part.astype(head.w.dtype), total.dtype)
    return tile.written(total, head.weights.replace("V", "S"), bits)


def gradients(head: Head, row: Row, grad: Array, start: Gradients, stored: Array | None = None) -> Gradients:
    """Add those of the head's rows to each gradient in `start`. The products are computed again, if not `stored`."""
    pull = 2 * head.options.z_loss * abs(logsumexp(row))
    bound = tile_products.largest(jnp.where(head.present, grad * (1 + pull), 0))

    def step(index: Array, tile: Tile, found: Gradients) -> Gradients:
        slopes = of_tile(head, tile, row, grad, None if stored is None else stored[index])
        return Gradients(
            None if found.x is None else found.x + head.to_features(slopes, bound, tile),
            _added(head, tile, found.w, head.to_columns(slopes, bound)),
            None if found.bias is None else tile.added(found.bias.reshape(-1, head.length), "UV", slopes).ravel(),
        )

    found = head.over_classes(step, start)
    return found._replace(x=None if found.x is None else jnp.where(head.present[..., 0], found.x, 0))


def are_terms(head: Head) -> bool:
    """Whether `from_terms` applies. On a CPU, clearing the columns that a bias rules out would copy all of `w`."""
    options = head.options
    plain = options.cap is None and not options.smoothing and not options.z_loss and head.shard.parts("c") == 1
    return plain and head.operands != jnp.float16 and (head.tiling.half or head.bias is None)


def from_terms(head: Head, row: Row, grad: Array, start: Gradients, terms: Array) -> Gradients:
    """As `gradients`, from one tile with all the terms, which are the slopes but for the label and each row's factor.

    The label is put in its place, and the factor meets `x` instead. That saves an accelerator a pass over the tile.
    """
    factor = jnp.where(row.is_absent(), 0, grad / row.sums().divisor())[:, 0]
    places = jnp.where(head.present, head.places, head.length).ravel()
    flat, at_label = lax.collapse(terms, -2).astype(head.operands), -row.others.ravel().astype(head.operands)
    if head.tiling.half:
        flat = flat.at[lax.iota(jnp.int32, len(flat)), places].set(at_label, mode="drop", unique_indices=True)
    else:  # after a scatter, XLA's CPU backend no longer writes the terms over the products
        flat = jnp.where(lax.iota(jnp.int32, head.length) == places[:, None], at_label[:, None], flat)
    scaled = head.in_largest_tiles().but(x=head.x * factor)

    def step(index: Array, tile: Tile, of_w: Array | None) -> Array:
        return _added(scaled, tile, of_w, scaled.to_columns(scaled.fresh(tile, tile.of(flat, "V")[:, None], 0), 1.0))

    return Gradients(
        head.to_features(flat[:, None], 1.0, Tile(V=head.cut.span(0))) * factor,
        scaled.over_classes(step, start.w),
        None if start.bias is None else start.bias + (flat * factor).sum(0),
    )


def _by_slabs(head: Head, row: Row, grad: Array, start: Gradients, count: int) -> Gradients:
    """As `gradients`, for a CPU and a bfloat16 `w`, all of whose gradient XLA rewrites at each update.

    So tiles are gathered in a slab of integers, and only the slabs are written to the gradient. The last goes first,
    since it has zeros where it overlaps the one before.
    """
    axis, slabs = head.weights.index("V"), Cut.even(head.length, ceil_div(head.length, count))
    shape, cut = (*head.shape[:axis], slabs.size, *head.shape[axis + 1 :]), Cut.even(slabs.size, head.cut.size)

    def step(index: Array, found: Gradients) -> Gradients:
        span, empty = slabs.span(slabs.runs - 1 - index), vary_like(jnp.zeros(shape, jnp.uint16), head.x)
        own = gradients(head.but(slab=span, cut=cut), row, grad, found._replace(w=empty))
        assert found.w is not None
        assert own.w is not None
        bits, slab = lax.bitcast_convert_type(found.w, jnp.uint16), lax.collapse(own.w, axis - 1, axis + 1)
        bits = lax.dynamic_update_slice_in_dim(bits, slab, span.start, axis - 1, allow_negative_indices=False)
        return own._replace(w=lax.bitcast_convert_type(bits, head.w.dtype))

    return tiles.loop(slabs.runs, step, start)


def by_classes(
    shard: Shard, inputs: Inputs, row: Row, grad: Array, *, x: bool, wide: bool, options: Options, tiling: Tiling
) -> Gradients:
    """The gradients of `w`, of the bias and, if asked for, of `x`, from all the rows and tiles of the classes."""

    def pull(inputs: Inputs, row: Row, grad: Array, slabs: int = 0) -> Gradients:
        head = Head(shard, inputs, options, tiling)
        given = head, row, grad[..., None, None], zeros(head, x=x, wide=wide)
        return _by_slabs(*given, slabs) if slabs else gradients(*given)

    rows, w = inputs.labels.size, inputs.w
    in_slabs = w.dtype == jnp.bfloat16 and not tiling.half and shard.devices == 1 and is_known(rows * w.size)
    if in_slabs and Head(shard, inputs, options, tiling).cut.runs > 1:
        slabs = min(max(rows // _ROWS_FOR_A_SLAB, 1), _MOST_SLABS)
        return with_derivatives_of(pull, partial(pull, slabs=slabs))(inputs, row, grad)
    return pull(inputs, row, grad)
