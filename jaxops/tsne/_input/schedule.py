"""The schedule that users write for the descent."""

import dataclasses
from typing import Any

import jax

from jaxops.tsne._input import checks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The phases of the descent: early, main and late. The defaults were chosen on several kinds of data.

    Attributes:
        early_iterations: The length of the early phase, which gathers clusters.
        early_exaggeration: What it multiplies the attraction by. Over its last 70% this fades to `exaggeration`.
        iterations: The length of the main phase.
        exaggeration: Its factor. Values from 2 to 4 give compact, UMAP-like clusters.
        late_iterations: The length of the late phase, which tightens clusters.
        late_exaggeration: Its factor.
        learning_rate: As in scikit-learn, for gradients that carry their factor of 4. "auto" is
            n / (2 x the current exaggeration). Each point's step is also divided by its share of the affinities.
        momentum: From 0 to below 1. It is at most 0.85 before the fade, and 0.7 in the last 25 iterations.
        max_step: The farthest that a point moves in one iteration.
    """

    early_iterations: int = 100
    early_exaggeration: float = 12.0
    iterations: int = 200
    exaggeration: float = 1.0
    late_iterations: int = 0
    late_exaggeration: float = 4.0
    learning_rate: float | str = "auto"
    momentum: float = 0.96
    max_step: float = 2.0

    @property
    def total(self) -> int:
        """The number of iterations in all."""
        return self.early_iterations + self.iterations + self.late_iterations


def checked(op: str, schedule: object) -> Schedule:
    """Return the schedule with plain Python numbers in it, or raise."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"{op}: schedule must be a tsne.Schedule, got {schedule!r:.60}")
    fields: dict[str, Any] = {}
    for name, value in vars(schedule).items():
        if name.endswith("iterations"):
            fields[name] = checks.count(op, name, value, 0)
        elif name == "learning_rate" and isinstance(value, str):
            fields[name] = checks.choice(op, "learning_rate, if not a number,", value, ("auto",))
        elif name == "momentum":
            fields[name] = checks.number(op, name, value, within=(0, 0.999))
        else:
            fields[name] = checks.number(op, name, value, above=0)
    return Schedule(**fields)
