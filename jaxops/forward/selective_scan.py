"""The selective scan: its definition, and how each backend advances over a span of its steps.

A span carries its state as (batch, states, channels), so that the long axis is the last. `a` is (states, channels).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import in_order
from jaxops._core.sharding import varying_like
from jaxops._numerics import dots, sweeps
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.blocks import is_known
from jaxops._numerics.carries import LONG
from jaxops._numerics.documents import Marks
from jaxops._numerics.spans import Inputs

# The axis that each of x, dt, b and c lacks among (steps, batch, states, channels).
LACKS = 2, 2, 3, 3


def finite(a: Array) -> Array:
    return jnp.where(a == -jnp.inf, 0, a)


@jax.custom_jvp
def _decay(dt: Array, a: Array) -> Array:
    """`exp(dt * a)`, in which neither a step of size 0 nor a derivative multiplies -inf by 0."""
    return jnp.exp(dt * jnp.maximum(a, jnp.finfo(a.dtype).min))


@_decay.defjvp
def _decay_jvp(points: tuple[Array, Array], directions: tuple[Array, Array]) -> tuple[Array, Array]:
    (dt, a), (of_dt, of_a), decay = points, directions, _decay(*points)
    return decay, decay * (of_dt * finite(a) + dt * of_a)


def contracted(axis: int, matrices: Array, vectors: Array) -> Array:
    """The sum of their product along axis -1 or -2, which it keeps. Only a short one is a matrix product."""
    if not is_known(terms := matrices.shape[axis]) or terms > LONG:
        return dots.times(matrices, vectors, terms).sum(axis, keepdims=True)
    return jnp.matmul(*((vectors.mT, matrices) if axis == -2 else (matrices, vectors.mT)), precision=PRECISE)


def step(state: Array, inputs: Inputs) -> tuple[Array, Array]:
    """For a state of shape (batch, channels, states)."""
    (x, dt, b, c), (a,) = inputs
    state = _decay(dt[..., None], a.T) * state + (dt * x)[..., None] * b[:, None]
    return state, contracted(-1, state, c[:, None])[..., 0]


def spread(x: Array, lacks: int, dtype: jnp.dtype) -> Array:
    """From (batch, steps, size) to (steps, batch, states, channels), with size 1 along the axis that it `lacks`."""
    return jnp.expand_dims(x.astype(dtype).swapaxes(0, 1), lacks)


def gathered(x: Array, lacks: int) -> Array:
    """Undo `spread`."""
    return x.squeeze(lacks).swapaxes(0, 1)


class Steps(NamedTuple):
    """The inputs of a span, `spread` and in the dtype of the state; or those of one step."""

    x: Array
    dt: Array
    b: Array
    c: Array
    fresh: Array | None

    @classmethod
    def of(cls, inputs: Inputs, marks: Marks, dtype: jnp.dtype) -> "Steps":
        x, dt, b, c = (spread(y, lacks, dtype) for y, lacks in zip(inputs.steps, LACKS, strict=True))
        return cls(x, dt, b, c, None if marks.fresh is None else marks.fresh.T[..., None, None])

    def terms(self, a: Array) -> sweeps.Terms:
        decay = _decay(self.dt, a.astype(self.dt.dtype))
        return sweeps.Terms(decay if self.fresh is None else jnp.where(self.fresh, 0, decay), self.dt * self.x, self.b)


def advance_in_turn(state: Array, inputs: Inputs, marks: Marks) -> tuple[Array, Array, Array]:
    """A step at a time, with the state in the cache."""

    def body(state: Array, own: Steps) -> tuple[Array, Array]:
        decay, left, right = own.terms(inputs.weights[0])
        state = decay * state + left * right
        return state, contracted(-2, state, own.c)

    steps = Steps.of(inputs, marks, state.dtype)
    last, out = lax.scan(body, varying_like(jax.tree.leaves((inputs, marks)))(state), steps)
    return last, gathered(out, 2), state


def ordered(inputs: Inputs) -> Inputs:
    """Otherwise XLA's GPU backend would put the steps first in a copy of each whole array."""
    return inputs._replace(steps=tuple(map(in_order, inputs.steps)))


def advance_at_once(state: Array, inputs: Inputs, marks: Marks) -> tuple[Array, Array, Array]:
    """In a few large kernels."""
    parts = sweeps.dealt(Steps.of(ordered(inputs), marks, state.dtype))
    last, decayed = sweeps.grouped(state, [own.terms(inputs.weights[0]) for own in parts])
    outs = [((h + dt * x * b) * c).sum(2, keepdims=True) for h, (x, dt, b, c, _) in zip(decayed, parts, strict=True)]
    return last, in_order(gathered(sweeps.undealt(outs, inputs.steps[0].shape[1]), 2)), state
