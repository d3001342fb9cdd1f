"""A jaxpr as a flat list of steps, and a replay of it in which any step's values can be looked at."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._widen import OBSERVERS

# A replay holds the results of one stretch of steps, and of the others only what later ones read. This is small beside
# a model whose memory matters, and large enough that a small program is one stretch, which never runs twice.
_STRETCH_BYTES = 2**26
_SPREADS = {"broadcast_in_dim", "convert_element_type", "neg", "reshape", "copy", "stop_gradient", "pvary"}

# How to replay: compiled, or op by op, or op by op but for a product with a boolean mask. XLA makes that a selection,
# which hides a NaN, even within one call of `jnp.multiply`.
Form = Literal["fused", "plain", "selecting"]


class Step(NamedTuple):
    """An equation, with the slots of its operands and results.

    Attributes:
        calls: The equation, after those that hold it.
        mask: If it multiplies by booleans of its own shape, the position of that operand.
    """

    calls: tuple[Equation, ...]
    reads: list[int]
    writes: list[int]
    mask: int | None

    @property
    def equation(self) -> Equation:
        return self.calls[-1]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def __call__(self, *operands: Any) -> list[jax.Array]:
        with self.equation.ctx.manager:
            return walk.bound(self.equation.primitive, self.equation.params, *operands)


class Program:
    """The steps that some results of a jaxpr need, with calls inlined. Each value has a slot, the arguments first.

    Attributes:
        fixed: The literals and closed-over arrays, by slot.
        constants: The slots that hold one number of the source, perhaps broadcast.
        makers: For each other slot, the position of the step that writes it.
    """

    def __init__(self, trace: Trace, outputs: Collection[int]) -> None:
        self.steps: list[Step] = []
        self.fixed: dict[int, Any] = {}
        self.constants: set[int] = set()
        self.makers: dict[int, int] = {}
        trace = walk.pruned(trace, outputs)
        self._slots = itertools.count(len(trace.in_avals))
        self.outputs = self._inline(trace, range(len(trace.in_avals)), ())
        self.stretches = self._stretches()
        self.has_masks = any(step.mask is not None for step in self.steps)
        self.forms: list[Form] = ["selecting", "plain", "fused"] if self.has_masks else ["plain", "fused"]

    def maker(self, slot: int) -> Step | None:
        return self.steps[self.makers[slot]] if slot in self.makers else None

    def _inline(self, trace: Trace, slots: Sequence[int], around: tuple[Equation, ...]) -> list[int]:
        def apply(equation: Equation, reads: list[int]) -> Sequence[int]:
            calls, name = (*around, equation), equation.primitive.name
            if (inner := walk.callee(equation)) is not None and name != "linear_call":
                return self._inline(inner, reads, calls)
            if name == "custom_linear_solve":
                counts = equation.params["const_lengths"]
                own = reads[counts.matvec + counts.vecmat :][: counts.solve]
                return self._inline(equation.params["jaxprs"].solve, own + reads[sum(counts) :], calls)
            writes = [next(self._slots) for _ in equation.outvars]
            if name not in OBSERVERS:
                self.makers |= dict.fromkeys(writes, len(self.steps))
                self.steps.append(Step(calls, reads, writes, self._mask(equation, reads)))
            if name in _SPREADS and self.constants.issuperset(reads):
                self.constants.update(writes)
            return writes

        jaxpr, consts = walk.opened(trace)
        return walk.walk(jaxpr, [*map(self._fix, consts), *slots], apply, lambda atom, _: self._fix(atom.val))

    def _mask(self, equation: Any, reads: list[int]) -> int | None:
        for i, maker in enumerate(map(self.maker, reads if equation.primitive.name == "mul" else ())):
            cast: Any = maker.equation.invars[0].aval if maker and maker.name == "convert_element_type" else None
            if cast is not None and (cast.dtype, cast.shape) == (bool, equation.outvars[0].aval.shape):
                return i
        return None

    def _fix(self, value: Any) -> int:
        slot = next(self._slots)
        self.fixed[slot] = value
        if not getattr(value, "shape", ()):
            self.constants.add(slot)
        return slot

    def _stretches(self) -> list["Stretch"]:
        starts, held = [0], 0
        # A step that writes to a reference must not run twice.
        if not any(isinstance(x.aval, jax.ref.AbstractRef) for step in self.steps for x in step.equation.invars):
            for position, step in enumerate(self.steps):
                if held > _STRETCH_BYTES:
                    starts, held = [*starts, position], 0
                held += sum(_bytes(x.aval) for x in step.equation.outvars)
        stretches, later = [], set(self.outputs)
        for start, stop in reversed(list(itertools.pairwise([*starts, len(self.steps)]))):
            stretches.append(stretch := Stretch(range(start, stop), self.steps[start:stop], later))
            later.update(stretch.reads)
        return stretches[::-1]


class Stretch:
    """Consecutive steps. `kept` are those of their results that are read `later`."""

    def __init__(self, positions: range, steps: list[Step], later: set[int]) -> None:
        self.positions, self._steps = positions, steps
        writes = {slot for step in steps for slot in step.writes}
        self.reads, self.kept = {slot for step in steps for slot in step.reads} - writes, writes & later
        self._compiled: Callable[[dict[int, Any]], dict[int, Any]] | None = None

    def run(self, given: dict[int, Any], constants: dict[int, Any], *, selects: bool = False) -> dict[int, Any]:
        """All the results, by slot."""
        values = given | constants
        for step in self._steps:
            values.update(zip(step.writes, step(*(values[slot] for slot in step.reads)), strict=True))
            if selects and step.mask is not None:
                values[step.writes[0]] = jnp.where(values[step.reads[step.mask]] == 0, 0, values[step.writes[0]])
        return {slot: value for slot, value in values.items() if slot not in self.reads}

    def compiled(self, constants: dict[int, Any]) -> Callable[[dict[int, Any]], dict[int, Any]]:
        if self._compiled is None:
            self._compiled = jax.jit(functools.partial(self.run, constants=constants))
        return self._compiled


class Replay:
    """Runs a program once. Ask for the values of its steps from last to first."""

    def __init__(
        self, program: Program, arguments: Sequence[Any], form: Form, tell: Callable[[int, int], None] | None = None
    ) -> None:
        self._program, self._form = program, form
        self._kept = dict(enumerate(arguments)) | program.fixed
        for stretch in program.stretches:
            if tell is not None:
                tell(stretch.positions.start, len(program.steps))
            self._load(stretch)
            self._kept |= {slot: self._held[slot] for slot in stretch.kept}
        self.outputs = [self._kept[slot] for slot in program.outputs]

    def values(self, position: int) -> tuple[list[Any], list[Any]]:
        """The operands and the results of a step."""
        if position not in self._stretch.positions:
            self._load(next(stretch for stretch in self._program.stretches if position in stretch.positions))
        step = self._program.steps[position]
        operands = [self._held[slot] if slot in self._held else self._kept[slot] for slot in step.reads]
        return operands, [self._kept[slot] if slot in self._kept else self._held[slot] for slot in step.writes]

    def _load(self, stretch: Stretch) -> None:
        self._stretch, self._held = stretch, dict[int, Any]()
        program, given = self._program, {slot: self._kept[slot] for slot in stretch.reads}
        # The compiler must see the numbers of the source, as it did in the user's program.
        constants = {slot: given.pop(slot) for slot in stretch.reads & program.constants if slot in program.fixed}
        if self._form == "fused":
            self._held = stretch.compiled(constants)(given)
        else:
            self._held = stretch.run(given, constants, selects=self._form == "selecting")


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if isinstance(aval, jax.core.ShapedArray) else 0
