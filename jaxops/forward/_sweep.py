"""One pass over the tiles of classes, with a running softmax, and the losses and gradients that follow from it."""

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
from jaxops.forward._logits import Head, Inputs, Options, Tiling, depths, logsumexp
from jaxops.forward.loss import Row, count_left, shortfalls

_CLASSES = (-2, -1)
_NO_CLASS = 2**31 - 1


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
        shortfall: The sum of their `shortfalls`, if they are smoothed.
        mass: `others`, with each term rounded as it is for a product.
        mixed: The sum of their columns by those terms, if it is wanted.
        even: The plain sum of their columns, if they are smoothed too.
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
            details = Details(details.named, depth, jnp.where(peak > self.peak, _NO_CLASS, details.best))
        return self._replace(
            details=details,
            peak=peak,
            others=self.others * decay,
            mass=self.mass * decay,
            shortfall=self.shortfall + shortfalls(self.peak, peak, weight * self.left),
            mixed=None if self.mixed is None else self.mixed * decay[..., 0],
        )


def _weight(head: Head) -> Array:
    """That of each class in the smoothing."""
    return head.options.smoothing / jnp.asarray(head.classes, wide_dtype(head.dtype))


def _best(head: Head, tile: Tile, logits: Array, peak: Array) -> Array:
    return jnp.where(logits == peak, head.firsts + tile["V"].places(), _NO_CLASS).min(_CLASSES, keepdims=True)


def sweep(
    head: Head, named: Array | None = None, *, mixing: bool = False, storing: Literal["products", "terms"] | None = None
) -> Running:
    """Pass once over the classes that this device holds. With the labels that each row has `named`, find `Details`."""
    smoothing, weight, zeros = head.options.smoothing, _weight(head), head.zeros(head.present.shape)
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
        if smoothing:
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
        even=head.zeros(head.x.shape[-1:]) if mixing and smoothing else None,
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

    even = head.zeros(inputs.x.shape[-1:]) if mixing and options.smoothing else None
    runs = _runs.Runs(_runs.enough(head, tiles.part_of(count, 8, tiling.rows)))
    even, state = runs.over(inputs, named, step, even)
    return head, joined(head, state._replace(even=even))


def concluded(head: Head, state: Running) -> tuple[Row, Array]:
    """The row and its loss, once all the classes have been met."""
    options, others = head.options, jnp.where(head.unknown, jnp.nan, state.others)
    left = jnp.maximum(state.left, 1).astype(others.dtype) if options.smoothing else None
    peak, own, others = (jnp.where(head.present, x, 0) for x in (state.peak, state.own, others))
    row = Row(peak, own, others, head.present, left)
    losses = row.loss(options.smoothing, None if left is None else state.shortfall * (head.classes / left))
    return row, (losses + options.z_loss * logsumexp(row) ** 2 if options.z_loss else losses)[..., 0, 0]


def mass_of(head: Head, row: Row, state: Running) -> Array:
    """The others' terms as the product met them. If the label's slope is theirs, an offset of `w` cancels."""
    return state.mass if head.options.cap is None else row.others


def of_x(head: Head, row: Row, state: Running, each: Array, own: Array) -> Array:
    """This device's part of the gradient of each row of `x`, if the slopes are `each` times a term, and the label's."""
    assert state.mixed is not None
    smoothing, cap = head.options.smoothing, head.options.cap
    own += smoothing
    if cap is not None:
        bent = jnp.maximum(row.own / (cap / head.options.temperature), -1)
        own *= (1 - bent) * (1 + bent)
    found = state.mixed * each[..., 0] + own[..., 0] * head.label_columns()
    if row.left is not None and state.even is not None:
        found -= state.even * (smoothing / row.left[..., 0])
    return jnp.where(row.is_absent()[..., 0], 0, found)
