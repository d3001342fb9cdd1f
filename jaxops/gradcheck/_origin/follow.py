"""Follows one element that is not finite back through a program, to where it began."""

import cmath
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxops._core import sealed
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._origin import elements, shards
from jaxops.gradcheck._origin.elements import Index, Number, Place
from jaxops.gradcheck._origin.loops import Loop
from jaxops.gradcheck._origin.program import Program, Replay, Step
from jaxops.gradcheck._progress import Progress

# A loop with more steps than this in all has its body compiled, which then costs less than dispatching them one by one.
_MOST_DISPATCHED = 20_000


class Scope(NamedTuple):
    """The equations around a program, the outermost first, and for each loop among them its depth and its iteration."""

    calls: tuple[Equation, ...] = ()
    iterations: tuple[tuple[int, int], ...] = ()


class Hop(NamedTuple):
    """A step that the element passed, with the numbers that it read and gave."""

    scope: Scope
    program: Program
    step: Step
    element: Index
    result: Any
    operands: tuple[Number | None, ...]
    reads_many: bool


class End(NamedTuple):
    """Where a trail ends.

    An "op" made the element, or it is a "constant" of the source, or it was in a closed-over "array". A "call" made it,
    but no op inside does so on its own.
    """

    kind: Literal["op", "constant", "array", "call"]
    array: Any = None
    element: Index = ()


@dataclasses.dataclass
class Trail:
    """What is worth telling of the way back.

    Attributes:
        last: The step nearest to the birth that did more than spread a constant.
        turn: The step at which an infinity became NaN.
        zeroed: The step at which a zero met it, and so failed to mask it.
        is_fused: Whether it showed only in compiled code.
    """

    last: Hop | None = None
    turn: Hop | None = None
    zeroed: Hop | None = None
    is_fused: bool = False


class Follower:
    """Each method takes an element of a result. It gives the element of an argument that it came from, or an `End`."""

    def __init__(self, progress: Progress, *, is_fused: bool) -> None:
        self.trail, self._progress = Trail(is_fused=is_fused), progress
        self._programs: dict[tuple[int, int], tuple[Trace, Program]] = {}
        self._chooser: Hop | None = None  # a `where` that chose a constant NaN, while its condition is being followed

    def through(self, program: Program, replay: Replay, index: Index, scope: Scope) -> Place | End:
        slot = program.outputs[0]
        while (position := program.makers.get(slot)) is not None:
            if not scope.calls:
                self._progress("following it back, at op", position, len(program.steps))
            step = program.steps[position]
            operands, results = replay.values(position)
            found = self._step(program, step, operands, results, Place(step.writes.index(slot), index), scope)
            if isinstance(found, End):
                return found
            slot, index = step.reads[found.position], found.element
        if slot not in program.fixed:
            return Place(slot, index)
        return End("constant" if slot in program.constants else "array", program.fixed[slot], index)

    def settled(self, found: Place | End) -> Place | End:
        """The end of the whole trail. A condition that led to no NaN leaves the blame with its `where`."""
        if self._chooser is None:
            return found
        self.trail.last = self._chooser
        return End("constant", self._chooser.result)

    def _step(
        self, program: Program, step: Step, operands: list[Any], results: list[Any], place: Place, scope: Scope
    ) -> Place | End:
        result = np.asarray(results[place.position])[place.element]
        inside = scope._replace(calls=scope.calls + step.calls)
        opener = {"scan": self._loop, "while": self._loop, "cond": self._branch, "shard_map": self._shards}
        if step.name in opener and (found := opener[step.name](step, operands, place, inside)) is not None:
            return found

        arrays: list[Any] = list(map(elements.on_host, operands))
        parts = elements.regions(step, arrays, place.element)
        # The oldest operand is the shortest way back, as along a residual stream. A constant is the last to be blamed.
        order = sorted(range(len(arrays)), key=lambda i: (step.reads[i] in program.constants, step.reads[i]))
        views = [x if x is None or parts is None else x[parts[i]] for i, x in enumerate(arrays)]
        reads_many = any(x is not None and x.size > 1 for x in views)
        hop = Hop(scope, program, step, place.element, result, tuple(map(elements.largest, views)), reads_many)
        if step.name == "select_n":
            chosen = 1 + int(views[0])
            # Some functions find a NaN in their input, and write their own in its place.
            if step.reads[chosen] in program.constants and cmath.isnan(result) and views[0].dtype == bool:
                self._chooser = hop
                return Place(0, place.element[: arrays[0].ndim])
            order = [chosen]
        elif result.dtype == bool:
            order = [i for i in order if step.reads[i] not in program.constants]
        if parts is not None:
            cause = elements.cause_in(parts, arrays, order, result)
        else:
            cause = None if result.dtype == bool else elements.cause_by_experiment(step, operands, order, place)
        self._note(hop, None if cause is None else arrays[cause.position][cause.element])
        if cause is None and result.dtype != bool and (contents := sealed.contents(step.equation)) is not None:
            return self._enter(contents, operands, place, inside) or End("call")
        return cause or End("call" if step.name in ("scan", "while", "cond") else "op")

    def _note(self, hop: Hop, cause: Any) -> None:
        if cause is not None and cause.dtype != bool:
            self._chooser = None
        if hop.result.dtype == bool:
            return
        if cause is None or hop.step.writes[0] not in hop.program.constants:
            self.trail.last = hop
        if cmath.isnan(hop.result):
            if cause is not None and not cmath.isnan(cause):
                self.trail.turn = hop
            if hop.step.name in ("mul", "div") and 0 in hop.operands[: 1 if hop.step.name == "div" else 2]:
                self.trail.zeroed = hop

    def _enter(
        self, trace: Trace, arguments: Sequence[Any], place: Place, scope: Scope, turns: int = 1
    ) -> Place | End | None:
        """None if the element turns out finite, although it was not when the call was compiled whole."""
        key = id(trace), place.position
        if key not in self._programs:
            self._programs[key] = trace, Program(trace, [place.position])
        program = self._programs[key][1]
        is_long = turns * len(program.steps) > _MOST_DISPATCHED
        for form in reversed(program.forms) if is_long else program.forms:
            replay = Replay(program, arguments, form)
            result = np.asarray(replay.outputs[0])[place.element]
            if result.dtype == bool or not np.isfinite(result):
                self.trail.is_fused |= form == "fused" and not is_long
                return self.through(program, replay, place.element, scope)
        return None

    def _branch(self, step: Step, operands: list[Any], place: Place, scope: Scope) -> Place | End | None:
        found = self._enter(step.equation.params["branches"][int(operands[0])], operands[1:], place, scope)
        return found._replace(position=found.position + 1) if isinstance(found, Place) else found

    def _shards(self, step: Step, operands: list[Any], place: Place, scope: Scope) -> Place | End | None:
        with jax.set_mesh(None):
            try:
                trace = shards.unmapped(step.equation)
            except Exception:  # `vmap` cannot stand for the mesh in every collective, so the call stays closed.
                return None
            return self._enter(trace, list(map(shards.gathered, operands)), place, scope)

    def _loop(self, step: Step, operands: list[Any], place: Place, scope: Scope) -> Place | End | None:
        loop = Loop(step.equation, operands)
        if place.position < len(loop.carries):
            count = loop.count()
        else:
            count, place = loop.row(place.element[0]) + 1, place._replace(element=place.element[1:])
        for turn, carries in loop.backwards(count):
            if not scope.iterations:
                self._progress("following it back, at iteration", turn, count)
            if loop.is_idle(carries, place.element):
                continue
            inside = scope._replace(iterations=(*scope.iterations, (len(scope.calls), loop.row(turn))))
            found = self._enter(loop.body, loop.arguments(turn, carries), place, inside, count)
            if not isinstance(found, Place):
                return found
            if found.position not in loop.carries:
                row = (loop.row(turn),) if found.position >= loop.carries.stop else ()
                return Place(loop.skipped + found.position, row + found.element)
            place = found._replace(position=found.position - loop.carries.start)
        return place._replace(position=loop.skipped + loop.carries.start + place.position)
