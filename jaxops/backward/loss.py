"""Cross-entropy rules."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import summed_to
from jaxops.backward.activation import odds
from jaxops.forward import loss as forward
from jaxops.forward.loss import Row


def of_logits(terms: Array, is_label: Array, row: Row, grad: Array, smoothing: float, classes: Array | int) -> Array:
    """`grad` times the softmax less the smoothed label, given some or all of the `other_terms` of each row."""
    grad = jnp.where(row.is_absent(), 0, grad)
    share = grad / row.sums().divisor()
    at_label, elsewhere = -row.others * share, terms * share
    if smoothing:
        even = grad * (smoothing / classes)
        at_label, elsewhere = at_label + (grad * smoothing - even), elsewhere - even
    return jnp.where(is_label, at_label, elsewhere)


def cross_entropy_bp(
    logits: Array, labels: Array, where: Array | None, grad: Array, *, saved: Row, smoothing: float
) -> tuple[Array, None]:
    slices, (_, is_label, present) = forward.classes(logits, where), forward.labelled(logits, labels, where)
    terms = forward.other_terms(slices.present(logits, -jnp.inf), saved.peak, is_label, present)
    return slices.present(of_logits(terms, is_label, saved, grad[..., None], smoothing, slices.size(logits))), None


def soft_cross_entropy_bp(
    logits: Array, labels: Array, where: Array | None, grad: Array, *, saved: Exponentials, smoothing: float
) -> tuple[Array, Array]:
    slices, grad = forward.classes(logits, where), jnp.where(saved.total == 0, 0, grad[..., None])
    logits = slices.present(logits, -jnp.inf)
    targets, logarithms = forward.soft_terms(logits, labels, where, saved, smoothing)
    expected = times(targets.sum(-1, keepdims=True), exp_below(logits, saved.peak) * (1 / saved.divisor()))
    slopes = jnp.where(logarithms == -jnp.inf, 0, logarithms) * (smoothing - 1)
    return slices.present(grad * (expected - targets)), summed_to(slices.present(grad * slopes), labels.shape)


def sigmoid_cross_entropy_bp(logits: Array, labels: Array, grad: Array) -> tuple[Array, Array]:
    yes, no, total = odds(logits)
    return grad * (yes * (1 - labels) - no * labels) / total, summed_to(
        grad * -jnp.where(jnp.isinf(logits), 0, logits), labels.shape
    )
