"""Cross-entropy kernels. Classes come last."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.exponentials import Exponentials, below, exp_below, exponentials
from jaxops._numerics.floats import times
from jaxops._numerics.moments import Slices
from jaxops._numerics.ties import plain_extreme


class Row(NamedTuple):
    """What the loss needs of a row of logits with an integer label.

    The label's term stays apart from the others, so that a small loss and its gradient do not drown in it.

    Attributes:
        peak: The largest logit, which has no derivative.
        own: The label's logit.
        others: The sum of the exponentials of the other logits, relative to the peak. It is NaN if the label is too
            large, and so are the loss and the gradient.
        present: Whether the row has a label and a logit above -inf. If not, the three above are 0.
        left: The number of logits above -inf, as a float, if they are smoothed.
    """

    peak: Array
    own: Array
    others: Array
    present: Array
    left: Array | None

    @classmethod
    def of(cls, peak: Array, own: Array, others: Array, present: Array, left: Array | None) -> Self:
        """The row with 0 for whatever is absent. It is saved for the rule, so `jax.debug_infs` would see a -inf."""
        present &= others + exp_below(own, peak) != 0
        peak, own, others = (jnp.where(present, x, 0) for x in (peak, own, others))
        return cls(peak, own, others, present, None if left is None else jnp.maximum(left, 1).astype(peak.dtype))

    def loss(self, smoothing: float, shortfall: Array | None) -> Array:
        """`shortfall` is `smoothing` times the distance from the peak down to the mean of the logits that are left."""
        gap = -below(self.own, self.peak)
        loss = jnp.log1p(self.others + jnp.expm1(-gap)) + (0 if smoothing == 1 else (1 - smoothing) * gap)
        return jnp.where(self.present, loss if shortfall is None else loss + shortfall, 0)

    def total(self) -> Array:
        """The sum of all the exponentials relative to the peak, and 1 in a row that is absent."""
        return self.others + exp_below(self.own, self.peak)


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


def other_terms(logits: Array, peak: Array, is_label: Array, present: Array) -> Array:
    """The exponentials relative to the peak, with 0 for the label and for whatever is not present."""
    return jnp.exp(jnp.where(present & ~is_label, below(logits, peak), -jnp.inf))


def labelled(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The labels as a column, and which logit is the label's."""
    labels = in_range(labels, logits.shape[-1])[..., None]
    return labels, lax.iota(jnp.int32, logits.shape[-1]) == labels


def summary(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> Row:
    logits, (labels, is_label) = classes(logits, where).present(logits, -jnp.inf), labelled(logits, labels)
    present, unknown = labels >= 0, labels == logits.shape[-1]
    if where is not None:
        where = jnp.broadcast_to(where, logits.shape)
        present &= jnp.where(unknown, where.any(-1, keepdims=True), at_label(where, labels))
    peak = jnp.where(present, plain_extreme(lax.stop_gradient(logits), (logits.ndim - 1,), largest=True), 0)
    others = jnp.where(unknown, jnp.nan, other_terms(logits, peak, is_label, present).sum(-1, keepdims=True))
    own = jnp.where(present, at_label(logits, labels), 0)
    return Row.of(peak, own, others, present, count_left(logits, (-1,)) if smoothing else None)


def classes(logits: Array, where: Array | None) -> Slices:
    return Slices((logits.ndim - 1,), where)


def cross_entropy(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> tuple[Array, Row]:
    row = summary(logits, labels, where, smoothing=smoothing)
    if row.left is None:
        return row.loss(smoothing, None), row
    terms = shortfalls(classes(logits, where).present(logits, -jnp.inf), row.peak, smoothing / row.left)
    return row.loss(smoothing, terms.sum(-1, keepdims=True)), row


def soft_sums(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> Exponentials:
    return exponentials(logits, where, axes=(logits.ndim - 1,))


def soft_terms(
    logits: Array, labels: Array, where: Array | None, sums: Exponentials, smoothing: float
) -> tuple[Array, Array]:
    """The smoothed labels and the log-probabilities, both 0 where a class is absent."""
    slices = classes(logits, (sums.total != 0) & (True if where is None else where))
    if smoothing:
        logits = classes(logits, where).present(logits, -jnp.inf)
        even = smoothing / jnp.maximum(count_left(logits, (-1,)), 1).astype(logits.dtype)
        labels = labels * (1 - smoothing) + jnp.where(logits == -jnp.inf, 0, even)
    return slices.present(labels), slices.present(below(logits, sums.peak) - jnp.log(sums.divisor()))


def soft_cross_entropy(
    logits: Array, labels: Array, where: Array | None, *, smoothing: float
) -> tuple[Array, Exponentials]:
    sums = soft_sums(logits, labels, where, smoothing=smoothing)
    targets, logarithms = soft_terms(logits, labels, where, sums, smoothing)
    return times(targets, -logarithms).sum(-1), sums


def sigmoid_cross_entropy(logits: Array, labels: Array) -> Array:
    return jnp.log1p(jnp.exp(-abs(logits))) + times(jnp.where(logits < 0, labels, 1 - labels), abs(logits))
