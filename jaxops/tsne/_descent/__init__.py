"""The last stage: gradient descent on the KL divergence. Maps here are in the graph's row order.

The compiled steps are here, and `repulsion` has their costlier force. `run` drives them from the host, and `placement`
is the descent of new points in a finished map.
"""

import dataclasses
import math
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import similarity
from jaxops._numerics.chunking import Chunks
from jaxops._numerics.rows import add_at
from jaxops.forward import kl, sparse
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._shards import SPLIT, WHOLE, Shards

# Releasing the exaggeration at once shatters clusters, so it fades over most of the early phase.
_FADE = 0.7
# High momentum leaves the map trembling, so the last iterations of a run damp it.
_SETTLING_ITERATIONS = 25
_SETTLING_MOMENTUM = 0.7
_EARLY_MOMENTUM = 0.85
# Data without clear clusters collapse under exaggeration. Full steps would scramble such a map as it opens up again,
# so a step is also limited to this share of the map's deviation, or of a tenth of the kernel's width.
_MAX_RELATIVE_STEP = 0.2

Number = TypeVar("Number", float, Array)


def auto_learning_rate(n: int, exaggeration: Number) -> Number:
    return n / (2 * exaggeration)


def as_operand(schedule: Schedule) -> Schedule:
    """A schedule of numbers only, so that changing it compiles nothing. NaN stands for "auto"."""
    return dataclasses.replace(schedule, learning_rate=math.nan) if schedule.learning_rate == "auto" else schedule


class State(NamedTuple):
    """`z` and `gradient_norm` belong to the map that the last step started from."""

    y: Array
    velocity: Array
    gains: Array
    iteration: Array
    z: Array
    gradient_norm: Array

    @classmethod
    def at(cls, y: Array) -> "State":
        unknown = jnp.full((), jnp.nan, y.dtype)
        return cls(y, jnp.zeros_like(y), jnp.ones_like(y), jnp.int32(0), unknown, unknown)


def _settings(schedule: Schedule, iteration: Array, n: int) -> tuple[Array, Array, Array]:
    """The exaggeration, learning rate and momentum of an iteration."""
    left = schedule.early_iterations - iteration
    early = jnp.clip(left / (_FADE * schedule.early_iterations + 1), 0, 1)
    factor = schedule.exaggeration * (schedule.early_exaggeration / schedule.exaggeration) ** early
    is_late = iteration >= schedule.early_iterations + schedule.iterations
    factor = jnp.where(is_late, schedule.late_exaggeration, factor)
    rate = jnp.asarray(schedule.learning_rate)
    rate = jnp.where(jnp.isnan(rate), auto_learning_rate(n, factor), rate)
    ceiling = jnp.where(early == 1, _EARLY_MOMENTUM, 1)
    ceiling = jnp.where(iteration >= schedule.total - _SETTLING_ITERATIONS, _SETTLING_MOMENTUM, ceiling)
    return factor, rate, jnp.minimum(schedule.momentum, ceiling)


@partial(jax.jit, static_argnames="shards")
def mobility(graph: Chunks, y: Array, *, shards: Shards) -> Array:
    """The inverse of each point's share of the affinities, 1 on average: a diagonal preconditioner.

    A hub is held by many springs. Without this it oscillates at a rate that suits the other points.
    """

    def run(graph: Chunks) -> Array:
        share = len(y) * shards.sum(add_at(len(y), graph.rows, graph.values.sum(1)))
        return (1 / jnp.maximum(share, 0.5)).astype(y.dtype)[:, None]

    return shards.map(run, SPLIT, WHOLE)(graph)


def clipped(velocity: Array, limit: float | Array) -> Array:
    return velocity * lax.rsqrt(jnp.maximum(similarity.squared_length(velocity.T) / limit**2, 1))[:, None]


def step(
    graph: Chunks, mobility: Array, state: State, schedule: Schedule, repulsion: Repulsion, shards: Shards
) -> State:
    y = state.y
    factor, rate, momentum = (x.astype(y.dtype) for x in _settings(schedule, state.iteration, len(y)))
    z, push = repulsion(y, shards)
    gradient = 4 * (factor * shards.sum(kl.attraction(graph, y, repulsion.dof)) - push / z)
    gains = sparse.gains(state.gains, gradient, state.velocity)
    velocity = momentum * state.velocity - rate * mobility * gains * gradient
    velocity = clipped(velocity, jnp.minimum(schedule.max_step, _MAX_RELATIVE_STEP * (jnp.sqrt((y * y).mean()) + 0.1)))
    y += velocity
    return State(y - y.mean(0), velocity, gains, state.iteration + 1, z, jnp.sqrt((gradient**2).sum()))


@partial(jax.jit, static_argnames=("repulsion", "until", "shards"))
def advance(
    graph: Chunks,
    mobility: Array,
    state: State,
    stop: Array,
    schedule: Schedule,
    *,
    repulsion: Repulsion,
    until: Repulsion | None = None,
    shards: Shards,
) -> State:
    """Step up to iteration `stop`, but only while `repulsion` can handle the map and `until` cannot."""

    def goes_on(state: State, stop: Array) -> Array:
        suits = repulsion.handles(state.y) & (True if until is None else ~until.handles(state.y))
        return suits & (state.iteration < stop)

    def run(graph: Chunks, mobility: Array, state: State, stop: Array, schedule: Schedule) -> State:
        body = partial(step, graph, mobility, schedule=schedule, repulsion=repulsion, shards=shards)
        return lax.while_loop(partial(goes_on, stop=stop), body, state)

    return shards.map(run, (SPLIT, WHOLE, WHOLE, WHOLE, WHOLE), WHOLE)(graph, mobility, state, stop, schedule)


@partial(jax.jit, static_argnames=("dof", "shards"))
def divergence(graph: Chunks, y: Array, z: Array, *, dof: float, shards: Shards) -> Array:
    def run(graph: Chunks, y: Array, z: Array) -> Array:
        return shards.sum(kl.divergence(graph, kl.log_ratios(graph, y, dof), z))

    return shards.map(run, (SPLIT, WHOLE, WHOLE), WHOLE)(graph, y, z)
