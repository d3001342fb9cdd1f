"""The kernel of a linear layer and its cross-entropy. It makes what it can of the gradients while it has the logits.

That of `x` is a sum of the columns of `w` by the softmax, as attention's result is of its values, and the rule has only
to scale each row of it. That of `w` mixes the rows, and so can be made here only if the loss is their sum. XLA drops
whichever is not asked for.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics import tile_products
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import Tile
from jaxops.forward import _logits, _runs, _slopes, _sweep
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling, logsumexp
from jaxops.forward._slopes import Slopes
from jaxops.forward.loss import Row, in_range


class Saved(NamedTuple):
    """What the rule needs beside the inputs.

    Attributes:
        row: Its arrays keep the axes U and V at size 1.
        losses: Those of the rows, before their weights.
        ahead: The gradients that have been made: of the result if it `is_one_sum`, and else that of each row's loss.
    """

    row: Row
    losses: Array
    ahead: Gradients


class Weighing(NamedTuple):
    """The weight of each row's loss, which is 0 for padding, and what their sum is multiplied by."""

    weights: Array
    share: Array

    @property
    def factors(self) -> Array:
        return self.weights * self.share


def prepared(
    x: Array, w: Array, labels: Array, bias: Array | None, weights: Array | None, options: Options
) -> tuple[Inputs, Weighing]:
    """A row of weight 0 becomes padding if it would spoil a sum. Otherwise it stays, since that weight has a slope."""
    classes, wide = w.shape[not options.transposed], wide_dtype(jnp.result_type(x, w))
    labels = in_range(labels, classes)
    if weights is not None:
        labels = jnp.where((weights == 0) & ((labels == classes) | ~jnp.isfinite(x).all(-1)), -1, labels)
    return Inputs(x, w, labels, bias), weighing(labels, weights, wide, options)


def weighing(labels: Array, weights: Array | None, dtype: jnp.dtype, options: Options) -> Weighing:
    weights = jnp.where(labels >= 0, 1 if weights is None else weights, 0).astype(dtype)
    total = weights.sum(summed_axes(options), keepdims=True) if options.reduce == "mean" else jnp.ones((), dtype)
    return Weighing(weights, jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total)))


def summed_axes(options: Options) -> tuple[int, ...]:
    return tuple(range(-options.reduced, 0))


def is_one_sum(inputs: Inputs, options: Options) -> bool:
    """Whether the result is one number, so that all the gradients are made ahead. Under a vmap it is one for each."""
    return options.reduce is not None and options.reduced == inputs.labels.ndim


def _factors(head: Head, row: Row, others: Array) -> tuple[Array, Array]:
    """The slope of the loss by a logit, as a multiple of its term; and that by the label's, before any smoothing.

    The label's comes from the `others`' terms, so that it keeps its digits where the loss is small.
    """
    share = 1 / row.sums().divisor()
    if not head.options.z_loss:
        return share, -others * share
    pull = 2 * head.options.z_loss * logsumexp(row)
    return (1 + pull) * share, (pull * exp_below(row.own, row.peak) - others) * share


def _slopes_of(head: Head, row: Row, grad: Array, stored: Array | None = None) -> Slopes:
    """Given the gradient of each row's loss. The products are computed again, if they are not `stored`."""
    smoothing, grad = head.options.smoothing, grad[..., None, None]
    pull = 2 * head.options.z_loss * abs(logsumexp(row))

    def of_tile(index: Array, tile: Tile) -> Array:
        logits, bend = head.logits(tile, None if stored is None else stored[index])
        (each, own), live = _factors(head, row, row.others), jnp.where(row.is_absent(), 0, grad)
        elsewhere = head.terms(tile, logits, row.peak) * (each * live)
        slopes = jnp.where(tile["V"].places() == head.places, (own + smoothing) * live, elsewhere)
        if row.left is not None:
            slopes -= jnp.where(logits == -jnp.inf, 0, live * (smoothing / row.left))
        return slopes * bend

    return Slopes(head, of_tile, tile_products.largest(jnp.where(head.present, grad * (1 + pull), 0)))


def slopes(shard: Shard, options: Options, tiling: Tiling, inputs: Inputs, row: Row, grad: Array) -> Slopes:
    return _slopes_of(Head(shard, inputs, options, tiling), row, grad)


def _are_terms(head: Head) -> bool:
    """Whether `_from_terms` applies. On a CPU, clearing the columns that a bias rules out would copy all of `w`."""
    options = head.options
    plain = options.cap is None and not options.smoothing and not options.z_loss and head.shard.parts("c") == 1
    return plain and head.operands != jnp.float16 and (head.tiling.half or head.bias is None)


def _from_terms(head: Head, row: Row, grad: Array, start: Gradients, terms: Array) -> Gradients:
    """The gradients from one tile with all the terms, which are the slopes but for the label and each row's factor.

    The label is put in its place, and the factor meets `x` instead. That saves an accelerator a pass over the tile.
    """
    factor = jnp.where(row.is_absent(), 0, grad[:, None, None] / row.sums().divisor())[:, 0]
    places = jnp.where(head.present, head.places, head.length).ravel()
    flat, at_label = lax.collapse(terms, -2).astype(head.operands), -row.others.ravel().astype(head.operands)
    if head.tiling.half:
        flat = flat.at[lax.iota(jnp.int32, len(flat)), places].set(at_label, mode="drop", unique_indices=True)
    else:  # after a scatter, XLA's CPU backend no longer writes the terms over the products
        flat = jnp.where(lax.iota(jnp.int32, head.length) == places[:, None], at_label[:, None], flat)
    of_x, of_w, _ = _slopes.from_stored(head.but(x=head.x * factor), flat, 1.0, start.w)
    assert of_x is not None
    return Gradients(of_x * factor, of_w, None if start.bias is None else start.bias + (flat * factor).sum(0))


def _by_row(shard: Shard, inputs: Inputs, options: Options, tiling: Tiling) -> Saved:
    """Two products. Under a cap, smoothing would need a third for the gradient of `x`, which is then left out."""
    mixing = options.cap is None or not options.smoothing
    head, state = _sweep.swept(shard, inputs, None, options, tiling, mixing=mixing)
    row, losses = _sweep.concluded(head, state)
    if not mixing:
        return Saved(row, losses, Gradients())
    return Saved(
        row, losses, Gradients(_sweep.of_x(head, row, state, *_factors(head, row, _sweep.mass_of(head, row, state))))
    )


def _in_runs(whole: Head, inputs: Inputs, factors: Array, runs: _runs.Runs) -> Saved:
    """Three products: each run of rows stores its logits, and then adds to all the gradients (Hsu et al., 2024)."""

    def step(part: Inputs, grad: Array, sums: Gradients) -> tuple[Gradients, tuple[Row, Array, Array | None]]:
        head = Head(whole.shard, part, whole.options, whole.tiling).in_largest_tiles()
        head = head.in_one_tile() if (plain := _are_terms(head)) else head
        state = _sweep.sweep(head, storing="terms" if plain else "products")
        row, losses = _sweep.concluded(head, _sweep.joined(head, state))
        assert state.stored is not None
        if plain:
            found = _from_terms(head, row, grad, sums, state.stored[0])
        else:
            start = sums._replace(x=head.zeros(part.x.shape))
            found = _slopes.gradients(_slopes_of(head, row, grad, state.stored), start)
        return found._replace(x=None), (row, losses, found.x)

    sums, (row, losses, of_x) = runs.over(inputs, factors, step, _slopes.zeros(whole, x=False, wide=not runs.narrow))
    return Saved(row, losses, sums._replace(x=of_x))


def _one_sum(whole: Head, inputs: Inputs, factors: Array) -> Saved:
    # A CPU would add up a half precision gradient in a float32 copy.
    if (whole.tiling.half or inputs.w.dtype.itemsize > 2) and (runs := _runs.to_store(whole)):
        return _in_runs(whole, inputs, factors, runs)
    row, losses, (of_x, *_) = _by_row(whole.shard, inputs, whole.options, whole.tiling)
    slopes_of, wide = partial(slopes, whole.shard, whole.options, whole.tiling), _slopes.waits_wide(inputs.w)
    found = _slopes.by_classes(slopes_of, inputs, row, factors, x=of_x is None, wide=wide)
    return Saved(row, losses, found if of_x is None else found._replace(x=of_x * factors[..., None]))


def _saved(inputs: Inputs, factors: Array, options: Options, mesh_axes: list[MeshAxes] | None, tiling: Tiling) -> Saved:
    def kernel(shard: Shard, inputs: Inputs, factors: Array) -> Saved:
        whole, summed = Head(shard, inputs, options, tiling), is_one_sum(inputs, options)
        saved = _one_sum(whole, inputs, factors) if summed else _by_row(shard, inputs, options, tiling)
        return saved._replace(ahead=_slopes.exchanged(whole, saved.ahead))

    rows, floats = _logits.letters(inputs, options)
    axes = _logits.axes(inputs, options, [rows], Saved(f"{rows}__", rows, floats))  # type: ignore[arg-type]
    return by_shard(kernel, axes, inputs, factors, mesh_axes=mesh_axes and mesh_axes[:2])


def linear_cross_entropy(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    weights: Array | None,
    *,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array, Saved]:
    inputs, shares = prepared(x, w, labels, bias, weights, options)
    saved = TILING.apply(partial(_saved, inputs, shares.factors, options, mesh_axes))
    return times(shares.factors, saved.losses).sum(summed_axes(options)), saved


def summary(*arrays: Array, options: Options, mesh_axes: list[MeshAxes] | None) -> Saved:
    return linear_cross_entropy(*arrays, options=options, mesh_axes=mesh_axes)[1]
