"""Cross-entropy kernels. Classes come last."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.sharding import vary_like
from jaxops._numerics.exponentials import Exponentials, below, exp_below, exponentials
from jaxops._numerics.floats import times
from jaxops._numerics.moments import Slices
from jaxops._numerics.ties import plain_extreme

# On a CPU, comparing each class with the label slows a loop by a third, while a scatter touches one element of a row.
_SCATTERS = ByBackend(cpu=True, accelerator=False)


class Row(NamedTuple):
    """What the loss needs of a row of logits with an integer label.

    The label's term stays apart from the others, so that a small loss and its gradient do not drown in it.

    Attributes:
        peak: The largest logit, which has no derivative.
        own: The label's logit.
        others: The sum of the exponentials of the other logits, relative to the peak. It is NaN if the label is too
            large, and so are the loss and the gradient.
        present: Whether the row has a label. If not, the three above are 0: `jax.debug_infs` would see a -inf.
        left: The number of logits above -inf, as a float of 1 or more, if they are smoothed.
    """

    peak: Array
    own: Array
    others: Array
    present: Array
    left: Array | None

    def loss(self, smoothing: float, shortfall: Array | None) -> Array:
        """`shortfall` is `smoothing` times the distance from the peak down to the mean of the logits that are left."""
        gap = jnp.where(self.is_absent(), 0, -below(self.own, self.peak))
        loss = jnp.log1p(self.others + jnp.expm1(-gap)) + (0 if smoothing == 1 else (1 - smoothing) * gap)
        return jnp.where(self.is_absent(), 0, loss if shortfall is None else loss + shortfall)

    def is_absent(self) -> Array:
        return ~self.present | (self.sums().total == 0)

    def sums(self) -> Exponentials:
        return Exponentials(self.peak, self.others + exp_below(self.own, self.peak))


def in_range(labels: Array, classes: int) -> Array:
    """Labels as int32, with -1 for padding and `classes` for any that is too large."""
    narrow = labels.astype(jnp.int32)
    fits = (narrow.astype(labels.dtype) == labels) & (narrow >= 0) & (narrow < classes)
    return jnp.where(labels < 0, -1, jnp.where(fits, narrow, classes))


def count_left(logits: Array, axes: tuple[int, ...]) -> Array:
    """The number of classes that no logit of -inf rules out. Smoothing covers only those."""
    return (logits != -jnp.inf).sum(axes, jnp.int32, keepdims=True)


def shortfalls(logits: Array, peak: Array, weight: float | Array) -> Array:
    """How far below the peak each logit that is left lies. They are weighted first, or their sum could overflow."""
    return jnp.where(logits == -jnp.inf, 0, below(logits, peak) * -weight)


def at_label(x: Array, labels: Array) -> Array:
    """`x` at a position along its last axis for each row. One out of range is clipped."""
    return jnp.take_along_axis(x, jnp.maximum(labels, 0), -1, mode="clip")


def put_at_label(labels: Array, values: Array, x: Array) -> Array:
    """`x` with a value at each row's label, if that is in range. The labels and the values are columns."""

    def put(scatters: bool) -> Array:
        if not scatters:
            return jnp.where(lax.iota(jnp.int32, x.shape[-1]) == labels, values, x)
        rows, last = tuple(range(x.ndim - 1)), (x.ndim - 1,)
        layout = lax.ScatterDimensionNumbers((), last, last, rows, rows)
        return lax.scatter(x, labels, values[..., 0], layout, unique_indices=True, mode="drop")

    return _SCATTERS.apply(put)


def other_terms(logits: Array, labels: Array, peak: Array, present: Array) -> Array:
    """The exponentials relative to the peak, with 0 for the label and for whatever is not present."""
    return put_at_label(labels, jnp.zeros_like(peak), jnp.exp(jnp.where(present, below(logits, peak), -jnp.inf)))


def classes(logits: Array, where: Array | None) -> Slices:
    return Slices((logits.ndim - 1,), where)


def _smoothed(logits: Array, slices: Slices, peak: Array, smoothing: float) -> tuple[Array, Array]:
    """How many classes are left in each row, and its shortfall. The plain sum is finite only if all of them are."""
    total = slices.sum(logits - peak)
    size = vary_like(jnp.broadcast_to(slices.size(logits), total.shape), total)

    def careful() -> tuple[Array, Array]:
        left = jnp.maximum(count_left(slices.present(logits, -jnp.inf), slices.axes), 1).astype(logits.dtype)
        return left, slices.sum(shortfalls(logits, peak, smoothing / left))

    return shortcut(jnp.isfinite(total), lambda: (size, total * (-smoothing / size)), careful)


def cross_entropy(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> tuple[Array, Row]:
    slices, labels = classes(logits, where), in_range(labels, logits.shape[-1])[..., None]
    logits, present, unknown = slices.present(logits, -jnp.inf), labels >= 0, labels == logits.shape[-1]
    if where is not None:
        where = jnp.broadcast_to(where, logits.shape)
        present &= jnp.where(unknown, where.any(-1, keepdims=True), at_label(where, labels))
    peak = jnp.where(present, plain_extreme(lax.stop_gradient(logits), slices.axes, largest=True), 0)
    others = jnp.where(unknown, jnp.nan, other_terms(logits, labels, peak, present).sum(-1, keepdims=True))
    left, shortfall = _smoothed(logits, slices, peak, smoothing) if smoothing else (None, None)
    row = Row(peak, jnp.where(present, at_label(logits, labels), 0), jnp.where(present, others, 0), present, left)
    return row.loss(smoothing, shortfall), row


def summary(*arrays: Array, smoothing: float) -> Row:
    return cross_entropy(*arrays, smoothing=smoothing)[1]


class SoftRow(NamedTuple):
    """The sums of the softmax of a row with float labels, and `left` as in a `Row`."""

    sums: Exponentials
    left: Array | None


def soft_terms(logits: Array, labels: Array, where: Array | None, sums: Exponentials) -> tuple[Array, Array]:
    """The labels and the log-probabilities, both 0 where a class is absent."""
    slices = classes(logits, (sums.total != 0) & (True if where is None else where))
    return slices.present(labels), slices.present(below(logits, sums.peak) - jnp.log(sums.divisor()))


def soft_cross_entropy(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> tuple[Array, SoftRow]:
    slices = classes(logits, where)
    sums = exponentials(logits, where, axes=slices.axes)
    labels, logarithms = soft_terms(logits, labels, where, sums)
    loss = times(labels * (1 - smoothing), -logarithms).sum(-1, keepdims=True)
    if not smoothing:
        return loss, SoftRow(sums, None)
    left, shortfall = _smoothed(logits, slices, sums.peak, smoothing)
    return loss + shortfall + smoothing * jnp.log(sums.divisor()), SoftRow(sums, left)


def soft_summary(*arrays: Array, smoothing: float) -> SoftRow:
    return soft_cross_entropy(*arrays, smoothing=smoothing)[1]


def sigmoid_cross_entropy(logits: Array, labels: Array) -> Array:
    return jnp.log1p(jnp.exp(-abs(logits))) + times(jnp.where(logits < 0, labels, 1 - labels), abs(logits))
