"""A descent in progress, driven from the host in bursts of compiled iterations."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array

from jaxops._numerics.rows import add_at, take
from jaxops.tsne import _descent
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent import State
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input.options import Plan
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.source import Features
from jaxops.tsne._input.space import Space
from jaxops.tsne._shards import STEP_WORK, Shards, local
from jaxops.tsne._types import Dense, Table


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """All that a run needs to go on. `space` and `points` are None unless it began from a table of features."""

    affinities: Affinities
    state: State
    schedule: Schedule
    repulsion: Repulsion
    space: Space | None
    points: Table | None
    shards: Shards
    # Derived from the affinities at the first step, and kept because it costs a pass over the edges.
    mobility: Array | None = None

    @classmethod
    def begin(cls, p: Affinities, start: Dense, plan: Plan, features: Features | None, shards: Shards) -> "Run":
        state = shards.put(shards.agree(_first_state(start, local(p._order))))
        space, points = (None, None) if features is None else (features.space, features.points)
        return cls(p, state, plan.schedule, Repulsion.choose(plan.forces, plan.shape), space, points, shards)

    @property
    def iteration(self) -> int:
        return int(local(self.state.iteration))

    @property
    def burst(self) -> int:
        """How many iterations to run before the host has its turn. All processes must arrive at the same number."""
        work = self.affinities._graph.values.size + self.repulsion.work(len(self.state.y))
        return int(np.clip(STEP_WORK.now() * self.shards.count // work, 1, 100))

    def advanced(self, stop: int) -> "Run":
        """The run at iteration `stop`. The bits do not depend on how the way there is cut up."""
        graph, state, usual = self.affinities._graph, self.state, self.repulsion.for_usual_maps(len(self.state.y))
        mobility = _descent.mobility(graph, state.y, shards=self.shards) if self.mobility is None else self.mobility
        advance = functools.partial(_descent.advance, graph, mobility, shards=self.shards)
        goal = np.int32(stop), _descent.as_operand(self.schedule)
        while int(local((state := advance(state, *goal, repulsion=usual)).iteration)) < stop:
            state = advance(state, *goal, repulsion=self.repulsion, until=usual)
        return dataclasses.replace(self, state=state, mobility=mobility)

    def is_finite(self) -> bool:
        return bool(np.isfinite(local(self.state.gradient_norm)))

    def divergence(self) -> float:
        # One more step reports Z for this map, which saves compiling the repulsion a second time.
        z = self.advanced(self.iteration + 1).state.z
        graph, y = self.affinities._graph, self.state.y
        return float(local(_descent.divergence(graph, y, z, dof=self.repulsion.dof, shards=self.shards)))

    def embedding(self) -> Array:
        return _in_input_order(self.state.y, self.affinities._order)


@jax.jit
def _first_state(start: Array, order: Array) -> State:
    return State.at(take(start, order))


@jax.jit
def _in_input_order(y: Array, order: Array) -> Array:
    return add_at(len(y), order, y)
