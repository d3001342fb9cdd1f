"""A plan: the kernels and collectives that a compiled program launches, and what they add up to."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from benchmarks.plans import hlo, roofline


class Assumptions(NamedTuple):
    """What a program's text leaves open.

    Attributes:
        trips: Those of each loop whose length depends on data. One in the scope "repair" is rare, and has none.
        branch: `max` takes the dearest branch of each conditional, and `min` the cheapest. See also
            `cudnn_or_dearest`.
        nested: Those of such a loop whose body is another, and those of the inner one, if they are not `trips`.
    """

    trips: float = 1
    branch: Callable = max
    nested: tuple[float, float] | None = None


class Step(NamedTuple):
    """An instruction that the device runs, how often it does, and what one run costs."""

    instruction: hlo.Instruction
    runs: float
    cost: roofline.Cost

    @property
    def seconds(self) -> float:
        return self.runs * self.cost.seconds

    def __str__(self) -> str:
        name = f"{self.instruction.name} {roofline.library(self.instruction)}".strip()
        shapes = " ".join(map(str, self.instruction.shapes[:4]))
        return f"{1e3 * self.seconds:9.3f} ms {self.runs:6g} x {self.cost.bytes / 1e6:8.1f} MB  {name}  {shapes}"


def _seconds(steps: Iterable[Step]) -> float:
    return sum(step.seconds for step in steps)


def calls_cudnn(steps: Iterable[Step]) -> bool:
    """Whether one of them is cuDNN's attention."""
    return any(roofline.library(step.instruction).startswith("__cudnn$fmha") for step in steps)


def cudnn_or_dearest(branches: Iterable[list[Step]], key: Callable) -> list[Step]:
    """Beside cuDNN's attention, `optimize` leaves a branch only for scores that come near a mask's finite value."""
    return max(branches, key=lambda steps: (calls_cudnn(steps), key(steps)))


def _is_repair(instruction: hlo.Instruction) -> bool:
    return instruction.code == "while" and '/repair/while"' in instruction.attributes


def _steps(computation: hlo.Computation, runs: float, devices: int, assumed: Assumptions) -> list[Step]:
    """The host reads the predicate of a conditional, or of a loop of unknown length. That counts as a launch."""
    steps, decision = [], roofline.Cost(0, 0, roofline.LAUNCH)
    for instruction in computation.instructions:
        code, called = instruction.code, instruction.called
        if code in roofline.FREE or code.endswith("-done"):
            continue
        if code == "while" and instruction.trips is not None:
            steps += _steps(called[1], runs * instruction.trips, devices, assumed)
        elif _is_repair(instruction):
            steps.append(Step(instruction, runs, decision))
        elif code == "while":
            holds_one = any(part.code == "while" and part.trips is None for part in called[1].instructions)
            trips, inner = assumed.nested if assumed.nested and holds_one else (assumed.trips,) * 2
            steps.append(Step(instruction, runs * (trips + 1), decision))
            steps += _steps(called[0], runs * (trips + 1), devices, assumed)
            steps += _steps(called[1], runs * trips, devices, assumed._replace(trips=inner))
        elif code == "conditional":
            steps.append(Step(instruction, runs, decision))
            steps += assumed.branch((_steps(branch, runs, devices, assumed) for branch in called), key=_seconds)
        elif code in ("call", "async-start"):
            steps += _steps(called[0], runs, devices, assumed)
        elif instruction.collective:
            steps.append(Step(instruction, runs, roofline.collective(instruction, devices)))
        else:
            steps.append(Step(instruction, runs, roofline.kernel(instruction)))
    return steps


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What one device does. All its figures count a loop's body once for each trip.

    Attributes:
        text: The compiled program.
        temporaries: Bytes, by XLA's own count.
        depth: The most loops that stand around a collective, in any branch.
    """

    text: str
    temporaries: int
    steps: list[Step]
    depth: int

    @classmethod
    def of(cls, text: str, temporaries: int = 0, assumed: Assumptions | None = None) -> "Plan":
        entry, partitions = hlo.parse(text), re.search(r"num_partitions=(\d+)", text)
        steps = _steps(entry, 1, int(partitions[1]) if partitions else 1, assumed or Assumptions())
        return cls(text, temporaries, steps, max((depth for _, depth in hlo.collectives(entry)), default=0))

    @property
    def ms(self) -> float:
        return 1e3 * _seconds(self.steps)

    @property
    def flops(self) -> float:
        return sum(step.runs * step.cost.flops for step in self.steps)

    @property
    def launches(self) -> float:
        return sum(step.runs for step in self.steps)

    @property
    def collectives(self) -> float:
        return sum(step.runs for step in self.steps if step.instruction.collective)

    @property
    def exchanged(self) -> float:
        """The bytes of the arrays that pass through collectives."""
        return sum(step.runs * step.cost.bytes for step in self.steps if step.instruction.collective)

    def has(self, code: str) -> bool:
        """Whether data steers one of its "while" loops or "conditional" instructions."""
        return any(step.instruction.code == code and not _is_repair(step.instruction) for step in self.steps)

    def kernels(self, most: int = 12) -> str:
        """The dearest ones, a line for each."""
        return "\n".join(map(str, sorted(self.steps, key=lambda step: -step.seconds)[:most]))

    def __repr__(self) -> str:
        return (
            f"{self.ms:.3f} ms, {self.temporaries / 1e6:,.0f} MB of temporaries, {self.flops / 1e12:.2f} TFLOP, "
            f"{self.launches:g} launches, {self.collectives:g} collectives of {self.exchanged / 1e6:,.0f} MB"
        )
