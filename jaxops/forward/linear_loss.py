"""The kernel of a linear layer and its cross-entropy. It makes what it can of the gradients while it has the logits.

That of `x` is a sum of the columns of `w` by the softmax, as attention's result is of its values, and the rule has only
to scale each row of it. That of `w` mixes the rows, and so can be made here only if the loss is their sum. XLA drops
whichever is not asked for.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics import tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import Cut, Tile
from jaxops.forward import _logits, _slopes, _sweep
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling
from jaxops.forward.loss import Row, in_range

T = TypeVar("T")
# Up to this many sums in bfloat16 lose about as much as the rounding of the slopes does.
_FEW_RUNS = 4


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
    weights = jnp.where(labels >= 0, 1 if weights is None else weights, 0).astype(wide)
    total = weights.sum(summed_axes(options), keepdims=True) if options.reduce == "mean" else jnp.ones((), wide)
    return Inputs(x, w, labels, bias), Weighing(weights, jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total)))


def summed_axes(options: Options) -> tuple[int, ...]:
    return tuple(range(-options.reduced, 0))


def is_one_sum(inputs: Inputs, options: Options) -> bool:
    """Whether the result is one number, so that all the gradients are made ahead. Under a vmap it is one for each."""
    return options.reduce is not None and options.reduced == inputs.labels.ndim


def _mixes(options: Options) -> bool:
    """Whether the gradient of `x` comes with the losses. Under a cap, smoothing would need a product of its own."""
    return options.cap is None or not options.smoothing


def _over_rows(
    inputs: Inputs, size: int, step: Callable[[Tile, Inputs, T], tuple[T, Tree]], state: T, *, unroll: bool = False
) -> tuple[T, Tree]:
    """As `lax.scan`, over runs of about `size` rows along the axis R. Those that the last repeats are padding in it."""
    cut = Cut.even(inputs.labels.size, size)

    def run(state: T, index: Array) -> tuple[T, Tree]:
        rows = Tile(R=(span := cut.span(index)))
        x, labels = rows.of(inputs.x.reshape(cut.length, inputs.x.shape[-1]), "RD"), rows.of(inputs.labels.ravel(), "R")
        if unroll:  # or XLA would run them side by side
            x, state = lax.optimization_barrier((x, state))
        return step(rows, inputs._replace(x=x, labels=jnp.where(span.places() >= span.fresh, labels, -1)), state)

    def as_given(x: Array) -> Array:
        x = lax.collapse(x, 0, 2)
        x = jnp.concatenate([x[: -cut.size], x[-(cut.length % cut.size) :]]) if cut.overlaps() else x
        return x.reshape((*inputs.labels.shape, *x.shape[1:]))

    indices = lax.iota(jnp.int32, cut.runs)
    state, found = lax.scan(jax.checkpoint(run, prevent_cse=False), state, indices, unroll=unroll or cut.runs == 1)
    return state, jax.tree.map(as_given, found)


def _enough(head: Head, rows: int) -> int:
    """More rows for a run, if so few classes would leave it smaller than the smallest tile."""
    return max(rows, head.tiling.logits[0] // head.length)


def _by_row(shard: Shard, inputs: Inputs, options: Options, tiling: Tiling) -> Saved:
    """Two products. The devices that share the classes compare their sums only after their loops."""
    head, count, mixing = Head(shard, inputs, options, tiling), inputs.labels.size, _mixes(options)
    if tiling.rows is None or shard.devices > 1 or not is_known(count * head.length) or count <= tiling.rows[0]:
        state = _sweep.sweep(head, mixing=mixing)
    else:

        def step(rows: Tile, part: Inputs, even: Array | None) -> tuple[Array | None, _sweep.Running]:
            state = _sweep.sweep(Head(shard, part, options, tiling).in_largest_tiles(), mixing=mixing)
            return state.even, state._replace(even=None)

        even = head.zeros(inputs.x.shape[-1:]) if mixing and options.smoothing else None
        even, state = _over_rows(inputs, _enough(head, tiles.part_of(count, 8, tiling.rows)), step, even)
        state = state._replace(even=even)
    row, losses = _sweep.concluded(head, state := _sweep.joined(head, state))
    return Saved(row, losses, Gradients(_sweep.of_x(head, row, state) if mixing else None))


def _in_runs(shard: Shard, inputs: Inputs, factors: Array, options: Options, tiling: Tiling) -> Saved:
    """Three products: each run of rows stores its logits, and then adds to all the gradients (Hsu et al., 2024).

    If the classes are split, each run waits for the other devices. So there are only a few runs, and no loop.
    """
    is_split, few = shard.parts("c") > 1, max(ceil_div(inputs.labels.size, _FEW_RUNS), tiling.stored // 2)
    # A stored logit takes 6 bytes, and a wide gradient 4 for each feature of its class.
    narrow = inputs.w.dtype == jnp.bfloat16 and (is_split or 6 * few <= 6 * tiling.stored + 4 * inputs.x.shape[-1])

    def step(rows: Tile, part: Inputs, sums: Gradients) -> tuple[Gradients, tuple[Row, Array, Array | None]]:
        head, grad = Head(shard, part, options, tiling).in_largest_tiles(), rows.of(factors.ravel(), "R")[:, None, None]
        head = head.but(cut=Cut(head.length, head.length)) if (plain := _slopes.are_terms(head)) else head
        state = _sweep.sweep(head, storing="terms" if plain else "products")
        row, losses = _sweep.concluded(head, _sweep.joined(head, state))
        assert state.stored is not None
        if plain:
            found = _slopes.from_terms(head, row, grad, sums, state.stored[0])
        else:
            found = _slopes.gradients(head, row, grad, sums._replace(x=head.zeros(part.x.shape)), state.stored)
        return found._replace(x=None), (row, losses, found.x)

    whole = Head(shard, inputs, options, tiling)
    start, size = (
        _slopes.zeros(whole, x=False, wide=not narrow),
        _enough(whole, few if narrow or is_split else tiling.stored),
    )
    sums, (row, losses, of_x) = _over_rows(inputs, size, step, start, unroll=is_split)
    return Saved(row, losses, sums._replace(x=of_x))


def _runs_pay(shard: Shard, inputs: Inputs, options: Options, tiling: Tiling) -> bool:
    """Not where a few runs would be too large, or a CPU would add up a half precision gradient in a float32 copy."""
    count, classes = inputs.labels.size, inputs.w.shape[not options.transposed]
    if shard.devices > 1 or not is_known(count * classes) or not count:
        return False
    fits = shard.parts("c") == 1 or count * classes <= _FEW_RUNS * tiling.logits[1]
    return fits and (tiling.half or inputs.w.dtype.itemsize > 2)


def _one_sum(shard: Shard, inputs: Inputs, factors: Array, options: Options, tiling: Tiling) -> Saved:
    wide = inputs.w.dtype == jnp.float16  # which lacks the range for a gradient that is yet to be scaled
    if _runs_pay(shard, inputs, options, tiling):
        row, losses, found = _in_runs(shard, inputs, factors, options, tiling)
    else:
        row, losses, (of_x, *_) = _by_row(shard, inputs, options, tiling)
        found = _slopes.by_classes(
            shard, inputs, row, factors, x=of_x is None, wide=wide, options=options, tiling=tiling
        )
        found = found if of_x is None else found._replace(x=of_x * factors[..., None])
    assert found.w is not None
    sums = found.w.astype(factors.dtype if wide else inputs.w.dtype), found.bias
    return Saved(row, losses, Gradients(found.x, *shard.sum(sums, _logits.letters(inputs, options)[0])))


def _saved(inputs: Inputs, factors: Array, options: Options, mesh_axes: list[MeshAxes] | None, tiling: Tiling) -> Saved:
    def kernel(shard: Shard, inputs: Inputs, factors: Array) -> Saved:
        if is_one_sum(inputs, options):
            saved = _one_sum(shard, inputs, factors, options, tiling)
        else:
            saved = _by_row(shard, inputs, options, tiling)
        if (of_x := saved.ahead.x) is None or shard.parts("c") == 1:
            return saved
        sent = of_x.astype(jnp.bfloat16) if inputs.x.dtype == jnp.bfloat16 else of_x  # as plain JAX sends it
        return saved._replace(ahead=saved.ahead._replace(x=shard.sum(sent, "c").astype(of_x.dtype)))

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
    inputs, weighing = prepared(x, w, labels, bias, weights, options)
    saved = TILING.apply(partial(_saved, inputs, weighing.factors, options, mesh_axes))
    return times(weighing.factors, saved.losses).sum(summed_axes(options)), saved


def summary(*arrays: Array, options: Options, mesh_axes: list[MeshAxes] | None) -> Saved:
    return linear_cross_entropy(*arrays, options=options, mesh_axes=mesh_axes)[1]
