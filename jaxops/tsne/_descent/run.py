"""A descent in progress, driven from the host in bursts of compiled iterations."""

import dataclasses
import functools
import itertools

import numpy as np
from jax import Array

from jaxops._numerics.chunking import Chunks
from jaxops.tsne import _descent
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent import State, Steering
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input.options import Plan
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.source import Features
from jaxops.tsne._input.space import Space
from jaxops.tsne._programs import Ahead, call, capacity
from jaxops.tsne._shards import STEP_WORK, Shards, local, to_host
from jaxops.tsne._types import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """All that a run needs to go on. `space` and `points` are None unless it began from a table of features.

    The state may have rows of padding.
    """

    affinities: Affinities
    state: State
    schedule: Schedule
    repulsion: Repulsion
    space: Space | None
    points: Table | None
    shards: Shards
    # Derived from the affinities when first needed, and kept because it costs a pass over the edges.
    course: Steering | None = None

    def __getstate__(self) -> dict[str, object]:
        """A pickle leaves out the course, so that it does not depend on how the descent is steered."""
        return vars(self) | {"course": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Takes the fields alone, and derives the course anew even if the pickle holds one."""
        names = {field.name for field in dataclasses.fields(self)} - {"course"}
        vars(self).update({name: value for name, value in state.items() if name in names})

    @classmethod
    def begin(cls, p: Affinities, start: np.ndarray, plan: Plan, features: Features | None, shards: Shards) -> "Run":
        state = shards.put(shards.agree(State.at(start).resized(capacity(len(start)))))
        space, points = (None, None) if features is None else (features.space, features.points)
        repulsion = Repulsion.choose(plan.forces, plan.shape)
        run = cls(p, state, plan.schedule, repulsion, space, points, shards)
        return dataclasses.replace(run, course=run._course())

    @staticmethod
    def rehearse(ahead: Ahead, plan: Plan, graph: Chunks) -> None:
        """Have the programs of `advanced` compiled."""
        (n, dimensions), rows = plan.shape, capacity(plan.shape[0])
        course = ahead(_descent.course, graph, np.int32(n), rows=rows, shards=Shards())
        state, goal = State.at(np.zeros((rows, dimensions), np.float32)), _goal(0, plan.schedule)
        usual = Repulsion.choose(plan.forces, plan.shape).tiers(state.y.shape)[0]
        ahead(_descent.advance, graph, course, state, *goal, repulsion=usual, until=None, shards=Shards())

    @property
    def shape(self) -> tuple[int, int]:
        return self.affinities.shape[0], self.state.y.shape[1]

    @property
    def iteration(self) -> int:
        return int(local(self.state.iteration))

    @property
    def burst(self) -> int:
        """How many iterations to run before the host has its turn. All processes must arrive at the same number."""
        work = self.affinities._graph.values.size + self.repulsion.work(len(self.state.y))
        return int(np.clip(STEP_WORK.now() * self.shards.count // work, 1, 100))

    def _course(self) -> Steering:
        operands = self.affinities._graph, np.int32(self.shape[0])
        return self.course or call(_descent.course, *operands, rows=len(self.state.y), shards=self.shards)

    def lonely(self) -> np.ndarray:
        """The input rows that have no edge."""
        order = to_host(self.affinities._order)
        return np.sort(order[to_host(self._course().mobility)[: len(order), 0] == 0])

    def advanced(self, stop: int) -> "Run":
        """The run at iteration `stop`. The bits do not depend on how the way there is cut up."""
        state, course, tiers = self.state, self._course(), self.repulsion.tiers(self.state.y.shape)
        advance = functools.partial(call, _descent.advance, self.affinities._graph, course, shards=self.shards)
        for smaller, tier in itertools.cycle(zip((None, *tiers), tiers, strict=False)):
            state = advance(state, *_goal(stop, self.schedule), repulsion=tier, until=smaller)
            if int(local(state.iteration)) >= stop:
                break
        return dataclasses.replace(self, state=state, course=course)

    def is_finite(self) -> bool:
        return bool(np.isfinite(local(self.state.gradient_norm)))

    def divergence(self) -> float:
        # One more step reports Z for this map, which saves compiling the repulsion a second time.
        z = self.advanced(self.iteration + 1).state.z
        graph, y = self.affinities._graph, self.state.y
        return float(local(call(_descent.divergence, graph, y, z, dof=self.repulsion.dof, shards=self.shards)))

    def embedding(self) -> Array:
        y = np.empty(self.shape, np.float32)
        y[to_host(self.affinities._order)] = to_host(self.state.y)[: len(y)]
        return self.shards.put(y)


def _goal(stop: int, schedule: Schedule) -> tuple[np.int32, Schedule]:
    return np.int32(stop), _descent.as_operand(schedule)
