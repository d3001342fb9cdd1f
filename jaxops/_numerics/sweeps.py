"""The states of `h = decay * h + left * right` over a short span whose steps are the first axis, and their transpose.

A sweep gives the last state, and keeps each between its decay and its addition. In reverse the addition comes first.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import varying_like
from jaxops._numerics.blocks import cut, paste

# The steps that one kernel of an accelerator runs in its registers.
UNROLLED = 4
# The most groups whose states one kernel passes on in turn. More go through an associative scan.
_IN_TURN = 8


class Terms(NamedTuple):
    """Those of a span or of one step. `decay` has the shape of the states, and the others broadcast to it."""

    decay: Array
    left: Array
    right: Array

    def half(self, state: Array, *, adds: bool) -> Array:
        return state + self.left * self.right if adds else state * self.decay


def looped(state: Array, terms: Terms, *, reverse: bool = False) -> tuple[Array, Array]:
    """A loop of two kernels. The second reads what the first wrote in place, so that nothing is copied."""

    def body(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def present(x: Array) -> Array:
            return lax.dynamic_index_in_dim(x, t, keepdims=False, allow_negative_indices=False)

        (state, kept), t = carry, length - 1 - count if reverse else count
        step = Terms(*map(present, terms))
        kept = lax.dynamic_update_index_in_dim(kept, step.half(state, adds=reverse), t, 0, allow_negative_indices=False)
        return step.half(present(kept), adds=not reverse), kept

    length, vary = len(terms.decay), varying_like([state, *terms])
    return lax.fori_loop(0, length, body, (vary(state), vary(jnp.zeros_like(terms.decay))))


def dealt(steps: Tree) -> list[Tree]:
    """Cut the steps into groups, and give the first of each group, the second, and so on. Zeros fill the last group."""
    groups = jax.tree.map(lambda x: cut(x, 0, UNROLLED, 0), steps)
    return [jax.tree.map(lambda x, i=i: x[:, i], groups) for i in range(jax.tree.leaves(groups)[0].shape[1])]


def undealt(parts: Sequence[Array], length: int) -> Array:
    return paste(jnp.stack(parts, 1), 0, length)


def _starts(state: Array, decays: Array, gains: Array, reverse: bool) -> tuple[Array, Array]:
    """The last state, and the one from which each group starts."""
    order = slice(None, None, -1 if reverse else 1)
    if len(gains) <= _IN_TURN:
        pairs = list(zip(decays, gains, strict=True))[order]
        *starts, last = itertools.accumulate(pairs, lambda state, own: state * own[0] + own[1], initial=state)
        return last, jnp.stack(starts[order])
    decays, gains = lax.associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (decays[order], gains[order]))
    ends = state * decays + gains
    return ends[-1], jnp.concatenate([state[None], ends[:-1]])[order]


def grouped(state: Array, terms: Sequence[Terms], *, reverse: bool = False) -> tuple[Array, list[Array]]:
    """For terms that are `dealt`. All groups run at once: from 0, and then from the states that follow from that."""

    def run(state: Array) -> tuple[Array, list[Array]]:
        kept = []
        for step in terms[order]:
            kept.append(step.half(state, adds=reverse))
            state = step.half(kept[-1], adds=not reverse)
        return state, kept[order]

    order, decays = slice(None, None, -1 if reverse else 1), functools.reduce(jnp.multiply, (x.decay for x in terms))
    last, starts = _starts(state, decays, run(jnp.zeros_like(decays))[0], reverse)
    return last, run(starts)[1]
