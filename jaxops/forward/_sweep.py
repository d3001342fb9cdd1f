"""One pass over the tiles of classes, with a running softmax, and the losses and gradients that follow from it."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype
from jaxops._numerics import tile_products
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.tiles import Tile
from jaxops.forward import _slopes
from jaxops.forward._logits import Head, logsumexp
from jaxops.forward.loss import Row, at_label, count_left, shortfalls

_CLASSES = (-2, -1)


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

    def raised(self, peak: Array, weight: Array) -> "Running":
        """The same, relative to a higher peak."""
        decay = exp_below(self.peak, peak)
        return self._replace(
            peak=peak,
            others=self.others * decay,
            mass=self.mass * decay,
            shortfall=self.shortfall + shortfalls(self.peak, peak, weight * self.left),
            mixed=None if self.mixed is None else self.mixed * decay[..., 0],
        )


def _weight(head: Head) -> Array:
    """That of each class in the smoothing."""
    return head.options.smoothing / jnp.asarray(head.classes, wide_dtype(head.dtype))


def sweep(head: Head, *, mixing: bool = False, storing: Literal["products", "terms"] | None = None) -> Running:
    """Pass once over the classes that this device holds."""
    smoothing, weight, zeros = head.options.smoothing, _weight(head), head.zeros(head.present.shape)

    def step(index: Array, tile: Tile, state: Running) -> Running:
        products, span = head.product(head.x, head.columns(tile)), tile["V"]
        logits, bend = head.logits(tile, products)
        peak = jnp.maximum(state.peak, lax.stop_gradient(logits).max(_CLASSES, keepdims=True))
        _, own, others, left, shortfall, mass, mixed, even, stored = state.raised(peak, weight)
        terms = head.terms(tile, logits, peak)
        inside = (head.places >= span.fresh) & (head.places < span.start + span.size)
        own += jnp.where(inside, at_label(logits, head.places - span.start), 0).sum(-2, keepdims=True)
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
        return Running(
            peak, own, others + terms.sum(_CLASSES, keepdims=True), left, shortfall, mass, mixed, even, stored
        )

    start = Running(
        *(zeros - jnp.inf, zeros, zeros, zeros.astype(jnp.int32), zeros, zeros),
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
    return state._replace(**head.shard.sum(sums, "c"))


def concluded(head: Head, state: Running) -> tuple[Row, Array]:
    """The row and its loss, once all the classes have been met."""
    options, others = head.options, jnp.where(head.unknown, jnp.nan, state.others)
    left = jnp.maximum(state.left, 1).astype(others.dtype) if options.smoothing else None
    peak, own, others = (jnp.where(head.present, x, 0) for x in (state.peak, state.own, others))
    row = Row(peak, own, others, head.present, left)
    losses = row.loss(options.smoothing, None if left is None else state.shortfall * (head.classes / left))
    return row, (losses + options.z_loss * logsumexp(row) ** 2 if options.z_loss else losses)[..., 0, 0]


def of_x(head: Head, row: Row, state: Running) -> Array:
    """This device's part of the gradient of each row's loss.

    The label's slope is taken from the others' terms as the product met them, so that an offset of the columns cancels.
    """
    assert state.mixed is not None
    smoothing, cap = head.options.smoothing, head.options.cap
    each, slope = _slopes.factors(head, row, state.mass if cap is None else row.others)
    slope += smoothing
    if cap is not None:
        bent = jnp.maximum(row.own / cap, -1)
        slope *= (1 - bent) * (1 + bent)
    found = state.mixed * each[..., 0] + slope[..., 0] * head.label_columns()
    if row.left is not None and state.even is not None:
        found -= state.even * (smoothing / row.left[..., 0])
    return jnp.where(row.is_absent()[..., 0], 0, found)
