"""The states of `h = decay * h + left * right` over a short span whose steps are the first axis, and their transpose.

A sweep gives the last state, and keeps each between its decay and its addition. In reverse the addition comes first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.sharding import varying_like
from jaxops._numerics.blocks import pad

# The steps that one kernel of an accelerator runs in its registers.
UNROLLED = 8


class Terms(NamedTuple):
    """Those of a span or of one step. `decay` has the shape of the states, and the others broadcast to it."""

    decay: Array
    left: Array
    right: Array

    def each(self, function: Callable[[Array], Array]) -> "Terms":
        return jax.tree.map(function, self)

    def half(self, state: Array, *, adds: bool) -> Array:
        return state + self.left * self.right if adds else state * self.decay


def looped(state: Array, terms: Terms, *, reverse: bool = False) -> tuple[Array, Array]:
    """A loop of two kernels. The second reads what the first wrote in place, so that nothing is copied."""

    def body(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def present(x: Array) -> Array:
            return lax.dynamic_index_in_dim(x, t, keepdims=False, allow_negative_indices=False)

        (state, kept), t = carry, length - 1 - count if reverse else count
        step = terms.each(present)
        kept = lax.dynamic_update_index_in_dim(kept, step.half(state, adds=reverse), t, 0, allow_negative_indices=False)
        return step.half(present(kept), adds=not reverse), kept

    length, vary = len(terms.decay), varying_like([state, *terms])
    return lax.fori_loop(0, length, body, (vary(state), vary(jnp.zeros_like(terms.decay))))


def _unrolled(state: Array, terms: Terms, reverse: bool) -> tuple[Array, list[Array]]:
    kept, order = [], slice(None, None, -1 if reverse else 1)
    for step in list(map(Terms, *terms))[order]:
        kept.append(step.half(state, adds=reverse))
        state = step.half(kept[-1], adds=not reverse)
    return state, kept[order]


def grouped(state: Array, terms: Terms, *, reverse: bool = False) -> tuple[Array, Array]:
    """No loop. All groups of steps run at once: from 0, and then from the states that follow from that."""
    length, order = len(terms.decay), slice(None, None, -1 if reverse else 1)
    if length <= UNROLLED:
        state, kept = _unrolled(state, terms, reverse)
        return state, jnp.stack(kept)
    groups = -(-length // UNROLLED)
    rest = groups * UNROLLED - length
    terms = Terms(*(pad(x, 0, 0, rest, fill) for x, fill in zip(terms, (1, 0, 0), strict=True)))
    terms = terms.each(lambda x: x.reshape(groups, UNROLLED, *x.shape[1:]).swapaxes(0, 1))
    gains, starts = _unrolled(jnp.zeros_like(terms.decay[0]), terms, reverse)[0], [state]
    for decay, gain in list(zip(math.prod(terms.decay), gains, strict=True))[order]:
        starts.append(starts[-1] * decay + gain)
    kept = _unrolled(jnp.stack(starts[:-1][order]), terms, reverse)[1]
    return starts[-1], lax.collapse(jnp.stack(kept, 1), 0, 2)[:length]
