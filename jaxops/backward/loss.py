"""Cross-entropy rules."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.floats import times
from jaxops._numerics.tiles import summed_to
from jaxops.backward.activation import odds
from jaxops.forward import loss as forward
from jaxops.forward.loss import Row, SoftRow


def cross_entropy_bp(
    logits: Array, labels: Array, where: Array | None, grad: Array, *, saved: Row, smoothing: float
) -> Array:
    """`grad` times the softmax less the smoothed label."""
    slices, labels = forward.classes(logits, where), forward.in_range(labels, logits.shape[-1])[..., None]
    logits, grad = slices.present(logits, -jnp.inf), jnp.where(saved.is_absent(), 0, grad[..., None])
    share = grad / saved.sums().divisor()
    at_label, elsewhere = -saved.others * share, forward.other_terms(logits, labels, saved.peak, saved.present) * share
    if saved.left is None:
        return slices.present(forward.put_at_label(labels, at_label, elsewhere))
    even = jnp.where(logits == -jnp.inf, 0, grad * (smoothing / saved.left))
    return slices.present(forward.put_at_label(labels, at_label + grad * smoothing, elsewhere) - even)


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
