"""Cross-entropy kernels. Classes come last."""

from typing import NamedTuple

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
        own: The label's logit. It is -inf in a row that is absent, where `others` is 0.
        others: The sum of the exponentials of the other logits, relative to the peak.
    """

    peak: Array
    own: Array
    others: Array

    def loss(self, smoothing: float, shortfall: Array | None) -> Array:
        """`shortfall` is how far the mean logit is below the peak. Only smoothing needs it."""
        gap = jnp.where(self.is_absent(), 0, -below(self.own, self.peak))
        loss = jnp.log1p(self.others + jnp.expm1(-gap)) + (0 if smoothing == 1 else (1 - smoothing) * gap)
        return jnp.where(self.is_absent(), 0, loss if shortfall is None else loss + smoothing * shortfall)

    def is_absent(self) -> Array:
        return self.sums().total == 0

    def sums(self) -> Exponentials:
        return Exponentials(self.peak, self.others + exp_below(self.own, self.peak))


def in_range(labels: Array, classes: int) -> Array:
    """Labels as int32, with -1 for padding."""
    narrow = labels.astype(jnp.int32)
    return jnp.where((narrow.astype(labels.dtype) == labels) & (narrow >= 0) & (narrow < classes), narrow, -1)


def at_label(x: Array, labels: Array) -> Array:
    """`x` at a position along its last axis for each row. One out of range is clipped."""
    return jnp.take_along_axis(x, jnp.maximum(labels, 0), -1, mode="clip")


def other_terms(logits: Array, peak: Array, is_label: Array, present: Array) -> Array:
    """The exponentials relative to the peak, with 0 for the label and for whatever is not present."""
    return jnp.exp(jnp.where(present & ~is_label, below(logits, peak), -jnp.inf))


def labelled(logits: Array, labels: Array, where: Array | None) -> tuple[Array, Array, Array]:
    """The labels as a column, which logit is the label's, and which rows have one."""
    labels = in_range(labels, logits.shape[-1])[..., None]
    present = labels >= 0
    if where is not None:
        present &= at_label(jnp.broadcast_to(where, logits.shape), labels)
    return labels, lax.iota(jnp.int32, logits.shape[-1]) == labels, present


def summary(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> Row:
    logits, (labels, is_label, present) = (
        classes(logits, where).present(logits, -jnp.inf),
        labelled(logits, labels, where),
    )
    peak = jnp.where(present, plain_extreme(lax.stop_gradient(logits), (logits.ndim - 1,), largest=True), 0)
    others = other_terms(logits, peak, is_label, present).sum(-1, keepdims=True)
    return Row(peak, jnp.where(present, at_label(logits, labels), -jnp.inf), others)


def classes(logits: Array, where: Array | None) -> Slices:
    return Slices((logits.ndim - 1,), where)


def cross_entropy(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> tuple[Array, Row]:
    row, slices = summary(logits, labels, where, smoothing=smoothing), classes(logits, where)
    return row.loss(smoothing, -slices.sum(below(logits, row.peak)) / slices.size(logits) if smoothing else None), row


def soft_sums(logits: Array, labels: Array, where: Array | None, *, smoothing: float) -> Exponentials:
    return exponentials(logits, where, axes=(logits.ndim - 1,))


def soft_terms(
    logits: Array, labels: Array, where: Array | None, sums: Exponentials, smoothing: float
) -> tuple[Array, Array]:
    """The smoothed labels and the log-probabilities, both 0 where a class is absent."""
    slices = classes(logits, (sums.total != 0) & (True if where is None else where))
    targets = labels * (1 - smoothing) + smoothing / classes(logits, where).size(logits) if smoothing else labels
    return slices.present(targets), slices.present(below(logits, sums.peak) - jnp.log(sums.divisor()))


def soft_cross_entropy(
    logits: Array, labels: Array, where: Array | None, *, smoothing: float
) -> tuple[Array, Exponentials]:
    sums = soft_sums(logits, labels, where, smoothing=smoothing)
    targets, logarithms = soft_terms(logits, labels, where, sums, smoothing)
    return times(targets, -logarithms).sum(-1), sums


def sigmoid_cross_entropy(logits: Array, labels: Array) -> Array:
    return jnp.log1p(jnp.exp(-abs(logits))) + times(jnp.where(logits < 0, labels, 1 - labels), abs(logits))
