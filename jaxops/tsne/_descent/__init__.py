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
import numpy as np
from jax import Array, lax

from jaxops._numerics import chunking, similarity
from jaxops._numerics.basics import add_at, fused_sums, iota
from jaxops._numerics.chunking import Chunks
from jaxops.forward import kl, sparse
from jaxops.tsne._descent.repulsion import Repulsion, grid, usual_extent
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._shards import SPLIT, WHOLE, Shards, to_host
from jaxops.tsne._types import Dense, namespace

# Releasing the exaggeration at once shatters clusters, so it fades over most of the early phase.
_FADE = 0.7
# High momentum leaves the map trembling, so the last iterations of a run damp it.
_SETTLING_ITERATIONS = 25
_SETTLING_MOMENTUM = 0.7
_EARLY_MOMENTUM = 0.85
# Data without clear clusters collapse under exaggeration. Full steps would scramble such a map as it opens up again,
# so a step is also limited to this share of the map's deviation, or of a tenth of the kernel's width.
_MAX_RELATIVE_STEP = 0.2
# Under a lasting exaggeration, separate groups are small and nothing holds them together. From 2 on, more momentum than
# this throws them far apart.
_EXAGGERATED_MOMENTUM = 0.8
# A map inflates while the repulsion exceeds the attraction by this factor. Near balance it would grow without end for
# next to no gain, and so it also stops at this share of the usual grid.
_PRESSURE = 1.02
_ROOM = 0.85
# A strip may grow longer, up to most of the largest grid. So may a curve, even a bent one. It is known by its short
# edges: half the mean of 1 - w over them is below this.
_SHORT_EDGES, _LONGEST = 0.25, 700

Number = TypeVar("Number", float, Array)


def auto_learning_rate(n: int | Number, exaggeration: Number) -> Number:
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
    def at(cls, y: Dense) -> "State":
        xp = namespace(y)
        unknown = xp.full((), np.nan, y.dtype)
        return cls._make([y, xp.zeros_like(y), xp.ones_like(y), xp.int32(0), unknown, unknown])

    def resized(self, rows: int) -> "State":
        """A state on the host with so many rows: without its padding, or with some."""
        y, velocity, gains = (to_host(x)[:rows] for x in self[:3])
        spare = ((0, rows - len(y)), (0, 0))
        y = np.concatenate([y, np.repeat(y[:1], rows - len(y), 0)])
        return State._make(
            [y, np.pad(velocity, spare), np.pad(gains, spare, constant_values=1), *map(to_host, self[3:])]
        )


class Steering(NamedTuple):
    """What steers a descent but stays the same throughout. They are operands, so changing them compiles nothing.

    Attributes:
        points: The rows of the map. Those after them are padding, which follows the first row about.
        blocks: The blocks of the graph that hold edges.
        mobility: The inverse of each point's share of the affinities, 1 on average: a diagonal preconditioner. A hub
            is held by many springs, and without this it oscillates at a rate that suits the other points. A point
            without edges has none, or it would fly off.
    """

    points: Array
    blocks: Array
    mobility: Array


@partial(jax.jit, static_argnames=("rows", "shards"))
def course(graph: Chunks, count: Array, *, rows: int, shards: Shards) -> Steering:
    def run(graph: Chunks, count: Array) -> tuple[Array, Array]:
        share = count * shards.sum(add_at(rows, graph.rows, graph.values.sum(1)))
        mobility = jnp.where(share == 0, 0, 1 / jnp.maximum(share, 0.5))
        return shards.max(chunking.filled(graph)), mobility[:, None]

    return Steering(count, *shards.map(run, (SPLIT, WHOLE), WHOLE)(graph, count))


def _settings(schedule: Schedule, iteration: Array, course: Steering) -> tuple[Array, ...]:
    """The exaggeration, learning rate, momentum and most inflation of an iteration."""
    left = schedule.early_iterations - iteration
    early = jnp.clip(left / (_FADE * schedule.early_iterations + 1), 0, 1)
    factor = schedule.exaggeration * (schedule.early_exaggeration / schedule.exaggeration) ** early
    is_late = iteration >= schedule.early_iterations + schedule.iterations
    factor = jnp.where(is_late, schedule.late_exaggeration, factor)
    rate = jnp.asarray(schedule.learning_rate)
    rate = jnp.where(jnp.isnan(rate), auto_learning_rate(course.points, factor), rate)
    excess = jnp.clip(schedule.exaggeration - 1, 0, 1)
    ceiling = jnp.minimum(jnp.where(early == 1, _EARLY_MOMENTUM, 1), 1 - excess * (1 - _EXAGGERATED_MOMENTUM))
    settles = iteration >= schedule.total - _SETTLING_ITERATIONS
    momentum = jnp.minimum(schedule.momentum, jnp.where(settles, _SETTLING_MOMENTUM, ceiling))
    # Under the late exaggeration, inflation would only drive separate groups apart.
    return factor, rate, momentum, jnp.where(settles | is_late, 0, schedule.inflation)


def clipped(velocity: Array, limit: float | Array) -> Array:
    squared = similarity.squared_distances(velocity, jnp.zeros_like(velocity[:1]))
    return velocity * lax.rsqrt(jnp.maximum(squared / limit**2, 1))


def step(
    graph: Chunks, course: Steering, state: State, schedule: Schedule, repulsion: Repulsion, shards: Shards
) -> State:
    y, count = state.y, course.points.astype(state.y.dtype)
    factor, rate, momentum, inflation = (x.astype(y.dtype) for x in _settings(schedule, state.iteration, course))
    real = (iota(len(y)) < course.points)[:, None]
    z, push = repulsion(y, shards, course.points)
    pull, push = factor * shards.sum(kl.attraction(graph, y, repulsion.dof, course.blocks)), real * push / z
    gradient = 4 * (pull - push)
    # The first two sums are the derivatives of the loss's two terms by the logarithm of the map's scale.
    inward, outward, squares, norm = fused_sums([y * pull, y * push, real * y * y, gradient * gradient], 0, 1)
    deviation = jnp.sqrt(squares / (count * y.shape[1]))
    gains = sparse.gains(state.gains, gradient, state.velocity)
    velocity = momentum * state.velocity - rate * course.mobility.astype(y.dtype) * gains * gradient
    velocity = clipped(velocity, jnp.minimum(schedule.max_step, _MAX_RELATIVE_STEP * (deviation + 0.1)))
    extents, room = grid.bounds(y)[1], _ROOM * usual_extent(count, y.shape[1])
    has_room = ((extents / room).prod() < 1) | (inward < _SHORT_EDGES * factor)
    has_room &= extents.max() < jnp.maximum(_LONGEST, 1.1 * room)
    grows = has_room & (outward > _PRESSURE * inward)
    y = (y + velocity) * (1 + jnp.where(grows, jnp.minimum(2 * (outward / inward - _PRESSURE), inflation), 0))
    y = jnp.where(real, y, y[0]) - (real * y).sum(0) / count
    return State(y, velocity, gains, state.iteration + 1, z, jnp.sqrt(norm))


@partial(jax.jit, static_argnames=("repulsion", "until", "shards"))
def advance(
    graph: Chunks,
    course: Steering,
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

    def run(graph: Chunks, course: Steering, state: State, stop: Array, schedule: Schedule) -> State:
        body = partial(step, graph, course, schedule=schedule, repulsion=repulsion, shards=shards)
        return lax.while_loop(partial(goes_on, stop=stop), body, state)

    return shards.map(run, (SPLIT, WHOLE, WHOLE, WHOLE, WHOLE), WHOLE)(graph, course, state, stop, schedule)


@partial(jax.jit, static_argnames=("dof", "shards"))
def divergence(graph: Chunks, y: Array, z: Array, *, dof: float, shards: Shards) -> Array:
    def run(graph: Chunks, y: Array, z: Array) -> Array:
        return shards.sum(kl.divergence(graph, kl.log_ratios(graph, y, dof), z))

    return shards.map(run, (SPLIT, WHOLE, WHOLE), WHOLE)(graph, y, z)
