"""The rule of connectionist temporal classification: the softmax, less the chance that each frame emits each class."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.blocks import shift
from jaxops._numerics.exponentials import exp_below
from jaxops.forward.ctc import UNROLLED, Labels, Shares, by_sequence, frames


def _chances(target: Labels, saved: Shares) -> Array:
    """For each frame, sequence and label, the chance that a path is there. The blanks have the rest."""

    def step(chances: tuple[Array, Array], shares: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (blank, label), (into_blank, into_label) = chances, shares
        entered = label * into_label
        arrived = blank + jnp.where(target.differs, entered, 0)
        crossed = arrived * into_blank
        return (blank + entered - crossed, label - entered + shift(crossed, 1, 0, reverse=True)), label

    last = lax.iota(jnp.int32, target.classes.shape[1]) - target.length
    end = jnp.where(last == 0, 1 - saved.at_end, 0), jnp.where(last == -1, saved.at_end, 0)
    shares = by_sequence(saved.into_blank), by_sequence(saved.into_label)
    return by_sequence(UNROLLED.apply(lambda count: lax.scan(step, end, shares, reverse=True, unroll=count))[1])


def ctc_loss_bp(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    grad: Array,
    *,
    saved: Shares,
    blank_id: int,
) -> Array:
    logits, sums = frames(logits, logit_paddings)
    target = Labels.of(labels, label_paddings, logits.shape[2], blank_id)
    chances = _chances(target, saved).transpose(1, 2, 0)

    def by_class(classes: Array, chances: Array) -> Array:
        return jnp.zeros_like(chances, shape=(logits.shape[2], logits.shape[1])).at[classes].add(chances, mode="clip").T

    of_blank = jnp.where(lax.iota(jnp.int32, logits.shape[2]) == blank_id, 1 - chances.sum(1)[..., None], 0)
    slopes = exp_below(logits, sums.peak) * (1 / sums.divisor()) - (
        jax.vmap(by_class)(target.classes, chances) + of_blank
    )
    grad = grad[:, None] * jnp.where(target.mistaken, jnp.nan, jnp.ones((), grad.dtype))
    counts = (saved.possible | target.mistaken) & ~logit_paddings
    return jnp.where(counts[..., None], slopes * grad[..., None], 0)
