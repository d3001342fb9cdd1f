"""The kernel of a linear layer and its cross-entropy. It makes what it can of the gradients while it has the logits.

That of `x` is a sum of the columns of `w` by the softmax, as attention's result is of its values, and the rule has only
to scale each row of it. That of `w` mixes the rows, and so can be made here only if the loss is their sum. XLA drops
whichever is not asked for.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import backend
from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics import tile_products
from jaxops._numerics.blocks import is_known
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import Tile
from jaxops.forward import _guess, _logits, _runs, _slopes, _sweep
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling, log_total, logsumexp
from jaxops.forward._slopes import Slopes
from jaxops.forward._sweep import Pulls
from jaxops.forward.loss import Row, in_range

# For three products, a CPU holds a half precision `w` and its gradient in float32. From this many rows for each feature
# on, those take at most half the memory of all the logits.
_ROWS_FOR_A_FEATURE = 4
# An accelerator guesses the peaks from this many of its smallest tiles on.
_GUESSED_TILES = 16


class Terms(NamedTuple):
    """A number for each row and each term of its loss, or None for a term that it lacks."""

    usual: Tree
    uniform: Tree = None
    logsumexp: Tree = None
    z_loss: Tree = None

    def by(self, factors: "Terms") -> Array:
        """Their sum by these factors, of which a 0 also cancels NaN."""
        first, *others = (times(factor, x) for factor, x in zip(factors, self, strict=True) if factor is not None)
        return sum(others, first)


class RowStatistics(NamedTuple):
    """The `log_probs` of each row's label, and the `uniform` cross-entropy, `logsumexp` and `argmax` of the row."""

    log_probs: Array
    uniform: Array
    logsumexp: Array
    argmax: Array


class Saved(NamedTuple):
    """What the rule needs beside the inputs.

    Attributes:
        row: Its arrays keep the axes U and V at size 1, and so does the next.
        shortfall: How far below the peak the mean logit lies, if that is wanted.
        ahead: The gradients that have been made: of the result if it `is_one_sum`, and else that of each row's part.
        basis: For the statistics, the gradient of `x` from a 1 in each of the `Pulls`, as far as those have been made.
    """

    row: Row
    shortfall: Array | None
    ahead: Gradients
    basis: tuple[Array | None, ...] = (None, None, None)


class Weighing(NamedTuple):
    """The weight of each row's loss, which is 0 for padding, and what their sum is multiplied by."""

    weights: Array
    share: Array

    @property
    def factors(self) -> Array:
        return self.weights * self.share


class Call:
    """The arrays of a call, and what follows from them for each row.

    A row whose factors are all 0 becomes padding if it would spoil a sum. Otherwise it stays, since they have slopes.

    Attributes:
        factors: Those of each row's terms in the result, which are 0 for padding.
        share: What the given factors were multiplied by.
        spoilt: The rows that have become padding.
        unlabelled: Those of weight 0 whose label is too large. Class 0 stands in for it.
    """

    def __init__(self, x: Array, w: Array, labels: Array, bias: Array | None, given: Terms, options: Options) -> None:
        classes, wide = w.shape[not options.transposed], wide_dtype(jnp.result_type(x, w))
        labels, weights = in_range(labels, classes), given.usual
        self.options, self.spoilt, self.unlabelled = options, *[jnp.zeros_like(labels, bool)] * 2
        if weights is not None:
            is_idle = jnp.stack([factor == 0 for factor in given if factor is not None]).all(0)
            self.spoilt = is_idle & (labels >= 0) & ~jnp.isfinite(x).all(-1)
            self.unlabelled = (weights == 0) & (labels == classes)
            labels = jnp.where(self.spoilt, -1, jnp.where(self.unlabelled, 0, labels))
        self.inputs, self.labelled = Inputs(x, w, labels, bias), (labels >= 0) & ~self.unlabelled
        weights, self.share = weighing(jnp.where(self.labelled, labels, -1), weights, wide, options)
        factors = given._replace(usual=weights)
        self.factors = jax.tree.map(lambda x: jnp.where(labels >= 0, x, 0).astype(wide) * self.share, factors)

    def terms(self, saved: Saved) -> Terms:
        (row, shortfall, *_), smoothing, z_loss = saved, self.options.smoothing, self.options.z_loss
        level = logsumexp(row)
        usual = row.loss(smoothing, smoothing * shortfall if smoothing and shortfall is not None else None)
        uniform = None if shortfall is None else log_total(row) + shortfall
        found = Terms(usual + z_loss * level**2 if z_loss else usual, uniform, level, level**2)
        return jax.tree.map(lambda x: x[..., 0, 0], found)

    def slopes(self, saved: Saved) -> Terms:
        """Those of the result by the given factors."""
        terms = self.terms(saved)
        usual = terms.usual
        if self.options.reduce == "mean":
            usual -= terms.by(self.factors).sum(summed_axes(self.options), keepdims=True)
        return jax.tree.map(lambda x: x * self.share, terms._replace(usual=jnp.where(self.labelled, usual, 0)))

    def statistics(self, saved: Saved, best: Array) -> RowStatistics:
        log_probs, terms = jnp.where(self.unlabelled, jnp.nan, -saved.row.loss(0, None)[..., 0, 0]), self.terms(saved)
        floats = (jnp.where(self.spoilt, jnp.nan, x) for x in (log_probs, terms.uniform, terms.logsumexp))
        return RowStatistics._make((*floats, best))


def weighing(labels: Array, weights: Array | None, dtype: jnp.dtype, options: Options) -> Weighing:
    weights = jnp.where(labels >= 0, 1 if weights is None else weights, 0).astype(dtype)
    total = weights.sum(summed_axes(options), keepdims=True) if options.reduce == "mean" else jnp.ones((), dtype)
    return Weighing(weights, jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total)))


def summed_axes(options: Options) -> tuple[int, ...]:
    return tuple(range(-options.reduced, 0))


def is_one_sum(inputs: Inputs, options: Options) -> bool:
    """Whether the result is one number, so that all the gradients are made ahead. Under a vmap it is one for each."""
    return options.reduce is not None and options.reduced == inputs.labels.ndim


def added(*parts: Array | None) -> Tree:
    """Their sum, in which None is a zero."""
    present = [x for x in parts if x is not None]
    return sum(present[1:], present[0]) if present else None


def pulls_of(factors: Terms, row: Row, options: Options) -> Pulls:
    """Those of the sum of a row's terms by these factors."""
    usual, uniform, level, squared = jax.tree.map(lambda x: x[..., None, None], factors)
    if (squared := added(squared, options.z_loss * usual if options.z_loss else None)) is not None:
        level = added(level, times(2 * squared, logsumexp(row)))
    return Pulls(added(usual, uniform), added(uniform, options.smoothing * usual if options.smoothing else None), level)


def _live(pulls: Pulls, row: Row) -> Pulls:
    return jax.tree.map(lambda x: jnp.where(row.is_absent(), 0, x), pulls)


def _slopes_of(head: Head, row: Row, pulls: Pulls, stored: Array | None = None) -> Slopes:
    """The products are computed again, if they are not `stored`."""
    pulls = _live(pulls, row)

    def of_tile(index: Array, tile: Tile) -> Array:
        logits, bend = head.logits(tile, None if stored is None else stored[index])
        each, own = pulls.factors(row, row.others)
        slopes = jnp.where(tile["V"].places() == head.places, own, head.terms(tile, logits, row.peak) * each)
        if pulls.lead is not None and row.left is not None:
            slopes -= jnp.where(logits == -jnp.inf, 0, pulls.lead / row.left)
        return slopes * bend

    return Slopes(head, of_tile, tile_products.largest(added(*jax.tree.map(abs, pulls))))


def slopes(shard: Shard, options: Options, tiling: Tiling, inputs: Inputs, row: Row, pulls: Pulls) -> Slopes:
    return _slopes_of(Head(shard, inputs, options, tiling), row, pulls)


def _are_terms(head: Head, factors: Terms) -> bool:
    """Whether a run stores one tile with all its terms. An accelerator does so only for `_from_terms_as_slopes`."""
    options = head.options
    is_plain = not options.smoothing and not options.z_loss and not jax.tree.leaves(factors[1:])
    suits_backend = not head.tiling.half or (is_plain and head.operands != jnp.float16)
    return options.cap is None and head.shard.parts("c") == 1 and suits_backend


def _from_terms_as_slopes(
    head: Head, row: Row, pulls: Pulls, start: Gradients, terms: Array, unit: Array | float = 1.0
) -> Gradients:
    """The gradients of a plain loss, whose terms are the slopes but for the label and each row's factor.

    The label is put in its place, and the factor meets `x` instead. That saves an accelerator a pass over the tile.
    The terms are multiples of the `unit`.
    """
    factor = jnp.where(row.is_absent(), 0, pulls.label / (row.sums().divisor() * unit))[:, 0]
    places = jnp.where(head.present, head.places, head.length).ravel()
    flat, at_label = lax.collapse(terms, -2).astype(head.operands), -(row.others * unit).ravel().astype(head.operands)
    flat = flat.at[lax.iota(jnp.int32, len(flat)), places].set(at_label, mode="drop", unique_indices=True)
    of_x, of_w, _ = _slopes.from_stored(head.but(x=head.x * factor), flat, 1.0, start.w)
    assert of_x is not None
    return Gradients(of_x * factor, of_w, None if start.bias is None else start.bias + (flat * factor).sum(0))


def _from_terms(head: Head, row: Row, pulls: Pulls, start: Gradients, terms: Array) -> Gradients:
    """The gradients on a CPU, which writes the slopes over the terms.

    Clearing the columns that are ruled out would copy all of `w`. It is done by tiles, and only if they have mattered.
    """
    pulls = _live(pulls, row)
    each, own = (x[:, 0] for x in pulls.factors(row, row.others))
    flat = jnp.where(lax.iota(jnp.int32, head.length) == head.places[:, 0], own, lax.collapse(terms, -2) * each)
    if pulls.lead is not None and row.left is not None:
        flat -= jnp.where(True if head.bias is None else head.bias != -jnp.inf, (pulls.lead / row.left)[:, 0], 0)
    of_x, of_w, _ = _slopes.from_stored(head, flat, 1.0, start.w)
    assert of_x is not None

    def cleared() -> Tree:
        tiled = Slopes(head.but(clears=True).in_largest_tiles(), lambda _, tile: tile.of(flat, "V")[:, None], 1.0)
        return _slopes.gradients(tiled, Gradients(head.zeros(head.x.shape))).x

    if start.bias is None:
        return Gradients(of_x, of_w)
    is_clean = jnp.isfinite(of_x) & (row.own[:, 0] != -jnp.inf)
    return Gradients(backend.shortcut(is_clean, lambda: of_x, cleared), of_w, start.bias + flat.sum(0))


def _from_products(
    head: Head, row: Row, pulls: Pulls, start: Gradients, stored: Array, most: float | None = None
) -> Gradients:
    """The gradients from the tiles of the products, over which the slopes are written.

    That of `w` has a loop to itself. From one that is shared and stands in another, XLA could not drop it. No slope
    is larger than `most`, if that is given.
    """

    def step(index: Array, tile: Tile, state: tuple[Array, Gradients]) -> tuple[Array, Gradients]:
        own = head.fresh(tile, _slopes_of(head, row, pulls, state[0]).of_tile(index, tile), 0)
        return lax.dynamic_update_index_in_dim(state[0], own, index, 0), _slopes.with_tile(
            head, tile, own, bound, state[1]
        )

    bound = most or _slopes_of(head, row, pulls).bound
    stored, found = head.over_classes(step, (stored, Gradients(head.zeros(head.x.shape), bias=start.bias)))
    of_w = _slopes.gradients(Slopes(head, lambda index, _: stored[index], bound), Gradients(w=start.w)).w
    assert found.x is not None
    return Gradients(jnp.where(head.present[..., 0], found.x, 0), of_w, found.bias)


def _named(inputs: Inputs, options: Options) -> Array | None:
    """The labels, if a sweep is to find the details that the statistics need."""
    return inputs.labels[..., None] if options.with_statistics else None


def _best(head: Head, row: Row, state: _sweep.Running) -> Array | None:
    return None if state.details is None else _sweep.argmax(head, row, state.details)


def _by_row(whole: Head, inputs: Inputs, factors: Terms) -> tuple[Saved, Array | None]:
    """Two products. Beside what is saved, it gives the argmax if there are to be statistics."""
    options = whole.options
    head, state = _sweep.swept(whole.shard, inputs, _named(inputs, options), options, whole.tiling, mixing=True)
    row, shortfall = _sweep.concluded(head, state)
    of_x, ones = partial(_sweep.of_x, head, row, state), jnp.ones_like(row.peak)
    saved = Saved(row, shortfall, Gradients(of_x(pulls_of(factors, row, options))))
    if options.with_statistics:
        basis = map(of_x, (Pulls(ones), Pulls(0 * ones, lead=ones), Pulls(0 * ones, level=ones)))
        saved = saved._replace(basis=tuple(_slopes.exchanged(head, Gradients(x)).x for x in basis))
    return saved, _best(head, row, state)


def _common_unit(head: Head, factors: Terms) -> Array | None:
    """For float16, a factor in whose multiples no slope of any run exceeds 2; or None, if the logits decide that.

    The slopes then need only a constant scale, and so a product can add to the gradient of `w` as it makes its part.
    """
    if head.operands != jnp.float16 or head.options.z_loss or jax.tree.leaves(factors[1:]):
        return None
    largest = tile_products.largest(factors.usual)
    return jnp.where(largest == 0, 1, largest)


def _in_runs(whole: Head, inputs: Inputs, factors: Terms, runs: _runs.Runs) -> tuple[Saved, Array | None]:
    """Three products: each run of rows stores its logits, and then adds to all the gradients (Hsu et al., 2024)."""
    options, half, are_terms = whole.options, whole.tiling.half, _are_terms(whole, factors)
    unit = _common_unit(whole, factors)
    of_products = partial(_from_products, most=None if unit is None else 2.0)
    pull = (_from_terms_as_slopes if half else _from_terms) if are_terms else of_products

    def step(part: Inputs, factors: Terms, sums: Gradients) -> tuple[Gradients, Tree]:
        head = Head(whole.shard, part, options, whole.tiling)
        head = head.in_one_tile().but(clears=half) if are_terms else head.in_largest_tiles()
        state = _sweep.sweep(head, _named(part, options), storing="terms" if are_terms else "products")
        state = _sweep.joined(head, state)
        row, shortfall = _sweep.concluded(head, state)
        assert state.stored is not None
        found = pull(head, row, pulls_of(factors, row, options), sums, state.stored[0] if are_terms else state.stored)
        return found._replace(x=None), (row, shortfall, found.x, _best(head, row, state))

    start = _slopes.zeros(whole, x=False, wide=not runs.narrow)
    factors = factors if unit is None else Terms(factors.usual / unit)
    sums, (row, shortfall, of_x, best) = runs.over(inputs, factors, step, start)
    found = whole.unpadded(sums._replace(x=of_x))
    return Saved(row, shortfall, jax.tree.map(lambda x: x if unit is None else x * unit, found)), best


def _in_guessed_runs(whole: Head, inputs: Inputs, factors: Terms, runs: _runs.Runs) -> Saved:
    """As `_in_runs` for a plain loss, with one pass over each run's logits in place of two."""

    def step(part: Inputs, factors: Terms, sums: Gradients) -> tuple[Gradients, Tree]:
        head = Head(whole.shard, part, whole.options, whole.tiling).in_one_tile()
        row, terms, unit = _guess.guessed(head)
        found = _from_terms_as_slopes(head, row, pulls_of(factors, row, whole.options), sums, terms[:, None], unit)
        return found._replace(x=None), (row, found.x)

    start = _slopes.zeros(Head(whole.shard, inputs, whole.options, whole.tiling), x=False, wide=not runs.narrow)
    sums, (row, of_x) = runs.over(inputs, factors, step, start)
    return Saved(row, None, whole.unpadded(sums._replace(x=of_x)))


def _guesses(head: Head, factors: Terms) -> bool:
    """The check of a guess waits for the host, which only a large run makes up for."""
    is_plain = _are_terms(head, factors) and not head.options.with_statistics and not head.options.with_mean
    return head.tiling.half and is_plain and head.present.size * head.length >= _GUESSED_TILES * head.tiling.logits[0]


def _one_sum(whole: Head, inputs: Inputs, factors: Terms) -> tuple[Saved, Array | None]:
    if runs := _runs.to_store(whole, longer=whole.tiling.half):
        if _guesses(whole, factors):

            def exact(inputs: Inputs, factors: Terms) -> Saved:
                return _in_runs(Head(whole.shard, inputs, whole.options, whole.tiling), inputs, factors, runs)[0]

            return with_derivatives_of(exact, partial(_in_guessed_runs, whole, runs=runs))(inputs, factors), None
        if whole.tiling.half or inputs.w.dtype.itemsize > 2:
            return _in_runs(whole, inputs, factors, runs)
        if is_known(features := inputs.x.shape[-1]) and inputs.labels.size >= _ROWS_FOR_A_FEATURE * features:
            return _in_runs(whole.but(w=widen(inputs.w)), inputs._replace(w=widen(inputs.w)), factors, runs)
    (row, shortfall, (of_x, *_), _), best = _by_row(whole, inputs, factors)
    slopes_of, wide = partial(slopes, whole.shard, whole.options, whole.tiling), _slopes.waits_wide(inputs.w)
    found = _slopes.by_classes(slopes_of, inputs, row, pulls_of(factors, row, whole.options), x=of_x is None, wide=wide)
    return Saved(row, shortfall, found if of_x is None else found._replace(x=of_x)), best


def _saved(call: Call, mesh_axes: list[MeshAxes] | None, tiling: Tiling) -> tuple[Saved, Array | None]:
    options = call.options

    def kernel(shard: Shard, inputs: Inputs, factors: Terms) -> tuple[Saved, Array | None]:
        whole = Head(shard, inputs, options, tiling)
        saved, best = (_one_sum if is_one_sum(inputs, options) else _by_row)(whole, inputs, factors)
        return saved._replace(ahead=_slopes.exchanged(whole, saved.ahead)), best

    rows, floats = _logits.letters(call.inputs, options)
    results = Saved._make((f"{rows}__", f"{rows}__", floats, floats.x)), f"{rows}__"
    axes = _logits.axes(call.inputs, options, [rows], results)
    return by_shard(kernel, axes, call.inputs, call.factors, mesh_axes=mesh_axes and mesh_axes[:2])


def linear_cross_entropy(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    factors: Terms,
    *,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array | tuple[Array, RowStatistics], Saved]:
    call = Call(x, w, labels, bias, factors, options)
    saved, best = TILING.apply(partial(_saved, call, mesh_axes))
    loss = call.terms(saved).by(call.factors).sum(summed_axes(options))
    return loss if best is None else (loss, call.statistics(saved, best)), saved


def summary(*arrays: Tree, options: Options, mesh_axes: list[MeshAxes] | None) -> Saved:
    return linear_cross_entropy(*arrays, options=options, mesh_axes=mesh_axes)[1]
