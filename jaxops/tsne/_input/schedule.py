"""The schedule that users write for the descent."""

import dataclasses
from typing import Any

import jax

from jaxops.tsne._input import checks

# Up to here iterations cost next to nothing.
_FEW_ROWS = 1000
# With fewer neighbours, the rows take longer to sort themselves out.
_THIN_PERPLEXITY = 25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The phases of the descent: early, main and late.

    Without one, `embed` picks a schedule that suits its start and its data; `Result.schedule` shows it.

    Attributes:
        early_iterations: The length of the early phase, which gathers clusters.
        early_exaggeration: What it multiplies the attraction by. Over its last 70% this fades to `exaggeration`.
        iterations: The length of the main phase.
        exaggeration: Its factor. Values from 2 to 4 give compact, UMAP-like clusters.
        late_iterations: The length of the late phase, which tightens clusters.
        late_exaggeration: Its factor.
        learning_rate: As in scikit-learn, for gradients that carry their factor of 4. "auto" is
            n / (2 x the current exaggeration). Each point's step is also divided by its share of the affinities.
        momentum: From 0 to below 1. It is at most 0.85 before the fade, and 0.7 in the last 25 iterations. Its
            limit falls to 0.8 as `exaggeration` rises to 2.
        max_step: The farthest that a point moves in one iteration.
        inflation: The largest share by which the whole map is scaled up in one iteration, while its repulsion
            outweighs its attraction. This does the work of high momentum in fewer iterations, and bends the map less.

    Examples:
        >>> Schedule(late_iterations=50).total
        350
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
    inflation: float = 0.0

    @property
    def total(self) -> int:
        """The number of iterations in all."""
        return self.early_iterations + self.iterations + self.late_iterations


def automatic(init: object, n: int, perplexity: float | None) -> Schedule:
    """The schedule for a checked start, where the user gave none. The perplexity is None if the graph may be thin."""
    if not isinstance(init, str):
        return Schedule()
    if init != "geodesic":
        # These starts leave it to the early phase to untangle the map.
        return Schedule(early_iterations=350, iterations=100, momentum=0.95, inflation=0.03)
    if n <= _FEW_ROWS or perplexity is None or perplexity < _THIN_PERPLEXITY:
        return Schedule(early_iterations=120, early_exaggeration=4.0, iterations=180, momentum=0.95, inflation=0.03)
    return Schedule(early_iterations=40, early_exaggeration=4.0, iterations=80, momentum=0.8, inflation=0.04)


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
        elif name == "inflation":
            fields[name] = checks.number(op, name, value, within=(0, 0.5))
        else:
            fields[name] = checks.number(op, name, value, above=0)
    return Schedule(**fields)
