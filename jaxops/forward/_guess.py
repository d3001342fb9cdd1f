"""A run's terms relative to a guessed peak, which spares an accelerator the pass over the logits for the true one.

Any guess will do that keeps the terms within the range of floats.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.sharding import varying_like
from jaxops._numerics.tiles import Span, Tile
from jaxops.forward import _sweep
from jaxops.forward._logits import Head
from jaxops.forward.loss import Row

# The guess is the peak of the first so many classes, which the true peak can only exceed.
_SAMPLE = 128
# It serves if that lies at most so far above it, and below it only by rounding. The products of the terms, and those of
# the inverse of their sum, then have room to spare in float32 and bfloat16.
_REACH = 40


class Terms(NamedTuple):
    """A run's `Row`, and its `terms` along C in the dtype of the products. That of the peak is the `unit`."""

    row: Row
    terms: Array
    unit: Array


def exact(head: Head) -> Terms:
    """Relative to the true peak."""
    state = _sweep.sweep(head, storing="terms")
    assert state.stored is not None
    terms = lax.collapse(state.stored[0], -2).astype(head.operands)
    return Terms(_sweep.concluded(head, state)[0], terms, jnp.ones_like(state.peak))


def guessed(head: Head) -> Terms:
    """As `exact`, which takes over if the guess does not serve every row. It is not to be differentiated."""
    apart = head.but(x=lax.optimization_barrier(head.x))  # or XLA would make one product of the two
    sample = apart.logits(Tile(V=Span(0, min(_SAMPLE, head.length), 0)))[0].max((-2, -1), keepdims=True)
    guess, tile = jnp.where(sample == -jnp.inf, 0, sample), head.whole()
    logits = head.logits(tile)[0]
    terms, own = head.terms(tile, logits, guess), head.at(tile, logits, head.places)
    # XLA finds the largest term in the pass that makes them, but not the largest logit.
    peak = jnp.maximum(own, guess + jnp.log(terms.max(-1, keepdims=True)))
    serves = ~head.present | ((peak - guess >= -1) & (peak - guess <= _REACH) & ~head.unknown)
    unit = jnp.where(head.present, jnp.exp(peak - guess), 1)
    peak, own, others = (jnp.where(head.present, x, 0) for x in (peak, own, terms.sum(-1, keepdims=True) / unit))
    row = Row(peak, own, others, head.present, None)
    found, varying = Terms(row, lax.collapse(terms, -2).astype(head.operands), unit), varying_like([terms])

    def again(state: tuple[Array, Terms]) -> tuple[Array, Terms]:
        # XLA would move out of the loop, and then always run, whatever does not depend on the trip.
        return jax.tree.map(varying, (~state[0], exact(head.but(x=jnp.where(state[0], head.x, 0)))))

    # A loop can write over the terms, where a branch would copy them.
    with jax.named_scope("repair"):
        return lax.while_loop(lambda state: state[0], again, jax.tree.map(varying, (~serves.all(), found)))[1]
