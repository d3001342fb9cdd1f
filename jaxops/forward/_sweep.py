"""One pass over the tiles of classes, with a running softmax, and the gradients that follow from it."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype
from jaxops._core.shards import Shard
from jaxops._numerics import tile_products, tiles
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.tiles import Tile
from jaxops.forward import _runs
from jaxops.forward._logits import Head, Inputs, Options, Tiling, depths
from jaxops.forward.loss import Row, count_left, shortfalls

_CLASSES = (-2, -1)
_NO_CLASS = 2**31 - 1
# A class whose logit is NaN is counted from here, and so comes before all others, as in `jnp.argmax`.
_FIRST_NAN = -(2**31)


class Pulls(NamedTuple):
    """The gradients of three numbers of each row, of which any loss here is a function. None is a zero.

    Attributes:
        label: That of minus the label's log-probability.
        lead: That of the label's logit less the mean logit. The uniform cross-entropy is the sum of these two numbers.
        level: That of the log-sum-exp.
    """

    label: Array
    lead: Array | None = None
    level: Array | None = None

    def factors(self, row: Row, mass: Array) -> tuple[Array, Array]:
        """The slope by a logit, as a multiple of its term, and that by the label's; both without the mean's part.

        The label's comes from the `mass` of the others' terms, so that it keeps its digits where the loss is small.
        """
        share, each, own = 1 / row.sums().divisor(), self.label, -self.label * mass
        if self.level is not None:
            each, own = each + self.level, own + self.level * (exp_below(row.own, row.peak) + (row.others - mass))
        return each * share, own * share if self.lead is None else own * share + self.lead


class Details(NamedTuple):
    """What log-probabilities need beside a `Row`.

    Attributes:
        named: The logits of all the row's labels.
        depth: The sum of the `depths` of the others, by their terms.
        best: The first class at the peak.
    """

    named: Array
    depth: Array
    best: Array


class Running(NamedTuple):
    """The parts of a `Row` over the classes so far.

    Attributes:
        shortfall: The sum of their `shortfalls`, if the mean is wanted.
        mass: `others`, with each term rounded as it is for a product.
        mixed: The sum of their columns by those terms, if it is wanted.
        even: The plain sum of their columns, if the mean is wanted too.
        stored: Their products or their terms, by tile, if those are wanted.
    """

    peak: Array
    own: Array
    others: Array
    left: Array
    shortfall: Array
    mass: Array
    mixed: Array | None
    even: Array | None
    stored: Array | None
    details: Details | None

    def raised(self, peak: Array, weight: Array) -> "Running":
        """The same, relative to a higher peak."""
        decay, details = exp_below(self.peak, peak), self.details
        if details is not None:
            depth = (details.depth + self.others * depths(self.peak, peak)) * decay
            is_beaten = (peak > self.peak) & (details.best >= 0)
            details = Details(details.named, depth, jnp.where(is_beaten, _NO_CLASS, details.best))
        return self._replace(
            details=details,
            peak=peak,
            others=self.others * decay,
            mass=self.mass * decay,
            shortfall=self.shortfall + shortfalls(self.peak, peak, weight * self.left),
            mixed=None if self.mixed is None else self.mixed * decay[..., 0],
        )


def _weight(head: Head) -> Array:
    """That of each class in the mean."""
    return 1 / jnp.asarray(head.classes, wide_dtype(head.dtype))


def _best(head: Head, tile: Tile, logits: Array, peak: Array) -> Array:
    places = head.firsts + tile["V"].places()
    ranks = jnp.where(jnp.isnan(logits), places + _FIRST_NAN, jnp.where(logits == peak, places, _NO_CLASS))
    return ranks.min(_CLASSES, keepdims=True)


def sweep(
    head: Head, named: Array | None = None, *, mixing: bool = False, storing: Literal["products", "terms"] | None = None
) -> Running:
    """Pass once over the classes that this device holds. With the labels that each row has `named`, find `Details`."""
    with_mean, weight, zeros = head.options.with_mean, _weight(head), head.zeros(head.present.shape)
    counts = zeros.astype(jnp.int32)

    def step(index: Array, tile: Tile, state: Running) -> Running:
        products = head.product(head.x, head.columns(tile))
        logits, bend = head.logits(tile, products)
        peak = jnp.maximum(state.peak, lax.stop_gradient(logits).max(_CLASSES, keepdims=True))
        _, own, others, left, shortfall, mass, mixed, even, stored, details = state.raised(peak, weight)
        terms = head.terms(tile, logits, peak)
        own += head.at(tile, logits, head.places)
        if details is not None and named is not None:
            details = Details(
                details.named + head.at(tile, logits, named[..., None, :] - head.firsts),
                details.depth + (terms * depths(logits, peak)).sum(_CLASSES, keepdims=True),
                jnp.minimum(details.best, _best(head, tile, logits, peak)),
            )
        if with_mean:
            shortfall += shortfalls(logits, peak, weight).sum(_CLASSES, keepdims=True)
            left += count_left(logits, _CLASSES)
        if mixed is not None:
            mass += tile_products.rounded(terms, head.operands).sum(_CLASSES, keepdims=True)
            mixed += head.to_features(terms * bend, 1.0, tile)
        if even is not None:
            even += head.sum_of_columns(tile)
        if stored is not None:
            stored = lax.dynamic_update_index_in_dim(stored, terms if storing == "terms" else products, index, 0)
        others += terms.sum(_CLASSES, keepdims=True)
        return Running(peak, own, others, left, shortfall, mass, mixed, even, stored, details)

    start = Running(
        *(zeros - jnp.inf, zeros, zeros, counts, zeros, zeros),
        details=None if named is None else Details(head.zeros(named.shape)[..., None, :], zeros, counts + _NO_CLASS),
        mixed=head.zeros(head.x.shape) if mixing else None,
        even=head.zeros(head.x.shape[-1:]) if mixing and with_mean else None,
        stored=head.zeros((head.cut.runs, *head.places.shape[:-1], head.cut.size)) if storing else None,
    )
    return head.over_classes(step, start)


def joined(head: Head, state: Running) -> Running:
    """With the sums over the classes of all the devices. Those of the columns stay each device's own."""
    if head.shard.parts("c") == 1:
        return state
    state = state.raised(lax.pmax(state.peak, head.shard.names("c")), _weight(head))
    sums = {name: getattr(state, name) for name in ("own", "others", "left", "shortfall", "mass")}
    if (details := state.details) is not None:
        named, depth = head.shard.sum((details.named, details.depth), "c")
        state = state._replace(details=Details(named, depth, lax.pmin(details.best, head.shard.names("c"))))
    return state._replace(**head.shard.sum(sums, "c"))


def swept(
    shard: Shard, inputs: Inputs, named: Array | None, options: Options, tiling: Tiling, *, mixing: bool
) -> tuple[Head, Running]:
    """Sweep for all the rows. The devices that share the classes compare their sums only after their loops."""
    head, count = Head(shard, inputs, options, tiling), inputs.labels.size
    if tiling.rows is None or shard.devices > 1 or not is_known(count * head.length) or count <= tiling.rows[0]:
        return head, joined(head, sweep(head, named, mixing=mixing))

    def step(part: Inputs, named: Array | None, even: Array | None) -> tuple[Array | None, Running]:
        state = sweep(Head(shard, part, options, tiling).in_largest_tiles(), named, mixing=mixing)
        return state.even, state._replace(even=None)

    even = head.zeros(inputs.x.shape[-1:]) if mixing and options.with_mean else None
    runs = _runs.Runs(_runs.enough(head, tiles.part_of(count, 8, tiling.rows)))
    even, state = runs.over(inputs, named, step, even)
    return head, joined(head, state._replace(even=even))


def concluded(head: Head, state: Running) -> tuple[Row, Array | None]:
    """The row after all its classes, and how far below its peak the mean logit lies, if that is wanted."""
    others = jnp.where(head.unknown, jnp.nan, state.others)
    peak, own, others = (jnp.where(head.present, x, 0) for x in (state.peak, state.own, others))
    if not head.options.with_mean:
        return Row(peak, own, others, head.present, None), None
    left = jnp.maximum(state.left, 1).astype(others.dtype)
    row = Row(peak, own, others, head.present, left)
    return row, jnp.where(row.is_absent(), 0, state.shortfall * (head.classes / left))


def argmax(head: Head, row: Row, details: Details) -> Array:
    best = details.best & _NO_CLASS
    return jnp.where(row.is_absent() | (best >= head.classes), 0, best)


def of_x(head: Head, row: Row, state: Running, pulls: Pulls) -> Array | None:
    """This device's part of the gradient of each row of `x`; or None for the mean under a cap.

    Without a cap, the label's slope is that of the others' terms as the product met them, so an offset of `w` cancels.
    """
    assert state.mixed is not None
    cap = head.options.cap
    if cap is None:
        each, own = pulls.factors(row, state.mass)
    elif pulls.lead is None:
        each, own = pulls.factors(row, row.others)
        bent = jnp.maximum(row.own / (cap / head.options.temperature), -1)
        own *= (1 - bent) * (1 + bent)
    else:
        return None
    found = state.mixed * each[..., 0] + own[..., 0] * head.label_columns()
    if pulls.lead is not None and row.left is not None and state.even is not None:
        found -= state.even * (pulls.lead / row.left)[..., 0]
    return jnp.where(row.is_absent()[..., 0], 0, found)
