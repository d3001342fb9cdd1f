"""Cross-entropy rules."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import summed_to
from jaxops.backward.activation import odds
from jaxops.forward import loss as forward
from jaxops.forward.loss import Row, SoftRow


def _from_terms(
    logits: Array, terms: Array, place: Callable[[Array, Array], Array], row: Row, grad: Array, smoothing: float
) -> Array:
    """The gradient from the `other_terms`. `place(values, x)` puts a value at each row's label."""
    grad = jnp.where(row.is_absent(), 0, grad)
    share = grad / row.sums().divisor()
    at_label, elsewhere = -row.others * share, terms * share
    if row.left is None:
        return place(at_label, elsewhere)
    even = jnp.where(logits == -jnp.inf, 0, grad * (smoothing / row.left))
    return place(at_label + grad * smoothing, elsewhere) - even


def of_logits(logits: Array, is_label: Array, row: Row, grad: Array, smoothing: float) -> Array:
    """`grad` times the softmax less the smoothed label, for some or all of the logits of each row."""
    terms = forward.other_terms(logits, row.peak, is_label, row.present)
    return _from_terms(logits, terms, lambda values, x: jnp.where(is_label, values, x), row, grad, smoothing)


def cross_entropy_bp(
    logits: Array, labels: Array, where: Array | None, grad: Array, *, saved: Row, smoothing: float
) -> Array:
    slices, labels = forward.classes(logits, where), forward.in_range(labels, logits.shape[-1])[..., None]
    logits, place = slices.present(logits, -jnp.inf), partial(forward.put_at_label, labels)
    terms = forward.terms_without_label(logits, labels, saved.peak, saved.present)
    return slices.present(_from_terms(logits, terms, place, saved, grad[..., None], smoothing))


def soft_cross_entropy_bp(
    logits: Array, labels: Array, where: Array | None, grad: Array, *, saved: SoftRow, smoothing: float
) -> tuple[Array, Array]:
    slices, sums = forward.classes(logits, where), saved.sums
    logits, grad = slices.present(logits, -jnp.inf), jnp.where(sums.total == 0, 0, grad[..., None])
    targets, logarithms = forward.soft_terms(logits, labels, where, sums)
    if saved.left is not None:
        targets = targets * (1 - smoothing) + jnp.where(logits == -jnp.inf, 0, smoothing / saved.left)
    mass = jnp.where(sums.total == 0, 0, slices.sum(labels) * (1 - smoothing) + smoothing)
    expected = times(mass, exp_below(logits, sums.peak) * (1 / sums.divisor()))
    slopes = jnp.where(logarithms == -jnp.inf, 0, logarithms) * (smoothing - 1)
    return slices.present(grad * (expected - targets)), summed_to(slices.present(grad * slopes), labels.shape)


def sigmoid_cross_entropy_bp(logits: Array, labels: Array, grad: Array) -> tuple[Array, Array]:
    yes, no, total = odds(logits)
    return grad * (yes * (1 - labels) - no * labels) / total, summed_to(
        grad * -jnp.where(jnp.isinf(logits), 0, logits), labels.shape
    )
