"""The schedule that users write for the descent."""

import dataclasses
import functools
from typing import Any

import jax

from jaxops.tsne._input import checks

# Up to here iterations cost next to nothing.
_FEW_ROWS = 1000
# With fewer neighbours, the rows take longer to sort themselves out.
_THIN_PERPLEXITY = 25
# Typed loosely, so that the fields keep the types that they have in a run's schedule, which lacks none.
_NOT_GIVEN: Any = None
# Format 1 had no inflation, so its files and pickles lack the field.
FORMAT_1 = {"inflation": 0.0}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The phases of the descent: early, main and late.

    Give only what you want to change. A field that is left out is None, and keeps its automatic value: the one that
    suits the start and the data or, in `Result.resume`, the run's own. `Result.schedule` has all the values.

    Attributes:
        early_iterations: The length of the early phase, which gathers clusters.
        early_exaggeration: What it multiplies the attraction by. Over its last 70% this fades to `exaggeration`.
        iterations: The length of the main phase.
        exaggeration: Its factor, 1 unless given. Values from 2 to 4 give compact, UMAP-like clusters.
        late_iterations: The length of the late phase, which tightens clusters. There is none unless given.
        late_exaggeration: Its factor, 4 unless given.
        learning_rate: As in scikit-learn, for gradients that carry their factor of 4. The automatic one, "auto", is
            n / (2 x the current exaggeration). Each point's step is also divided by its share of the affinities.
        momentum: From 0 to below 1. It is at most 0.85 before the fade, and 0.7 in the last 25 iterations. Its
            limit falls to 0.8 as `exaggeration` rises to 2.
        max_step: The farthest that a point moves in one iteration, 2 unless given.
        inflation: The largest share by which the whole map is scaled up in one iteration, while its repulsion
            outweighs its attraction. This does the work of high momentum in fewer iterations, and bends the map less.
            Unless it is given, it is lowered for a longer early phase or a higher `exaggeration`, under which it would
            drive separate groups far apart. The late phase has none.

    Examples:
        >>> import numpy as np
        >>> from jaxops import tsne
        >>> x = np.random.default_rng(0).normal(size=(120, 20))
        >>> followed = tsne.embed(x, perplexity=10, schedule=Schedule(late_iterations=50)).schedule
        >>> followed.early_iterations, followed.iterations, followed.late_iterations, followed.total
        (120, 180, 50, 350)
    """

    early_iterations: int = _NOT_GIVEN
    early_exaggeration: float = _NOT_GIVEN
    iterations: int = _NOT_GIVEN
    exaggeration: float = _NOT_GIVEN
    late_iterations: int = _NOT_GIVEN
    late_exaggeration: float = _NOT_GIVEN
    learning_rate: float | str = _NOT_GIVEN
    momentum: float = _NOT_GIVEN
    max_step: float = _NOT_GIVEN
    inflation: float = _NOT_GIVEN

    @property
    def total(self) -> int:
        """The number of iterations in all. Reading it is an error while the early or the main length is left out."""
        if self.early_iterations is None or self.iterations is None:
            raise ValueError(
                "Schedule.total: early_iterations and iterations depend on the data unless both are given; "
                "read the total of a run, result.schedule.total"
            )
        return self.early_iterations + self.iterations + (0 if self.late_iterations is None else self.late_iterations)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(FORMAT_1 | state)


# For a start that is given as an array, and of which nothing is known.
GENERAL = Schedule(
    early_iterations=100,
    early_exaggeration=12.0,
    iterations=200,
    exaggeration=1.0,
    late_iterations=0,
    late_exaggeration=4.0,
    learning_rate="auto",
    momentum=0.96,
    max_step=2.0,
    inflation=0.0,
)


def automatic(init: object, n: int, perplexity: float | None) -> Schedule:
    """The complete schedule that suits a checked start. The perplexity is None if the graph may be thin."""
    if not isinstance(init, str):
        return GENERAL
    varied = functools.partial(dataclasses.replace, GENERAL)
    if init != "geodesic":
        # These starts leave it to the early phase to untangle the map.
        return varied(early_iterations=350, iterations=100, momentum=0.95, inflation=0.03)
    if n <= _FEW_ROWS or perplexity is None or perplexity < _THIN_PERPLEXITY:
        return varied(early_iterations=120, early_exaggeration=4.0, iterations=180, momentum=0.95, inflation=0.03)
    return varied(early_iterations=40, early_exaggeration=4.0, iterations=80, momentum=0.8, inflation=0.04)


def completed(op: str, given: object, rest: Schedule) -> Schedule:
    """The user's schedule, checked, with the values of `rest` for all that it leaves out."""
    if given is None:
        return rest
    if not isinstance(given, Schedule):
        raise TypeError(f"{op}: schedule must be a tsne.Schedule, got {given!r:.60}")
    changes = {name: value for name, value in vars(given).items() if value is not None}
    schedule = checked(op, dataclasses.replace(rest, **changes))
    return schedule if "inflation" in changes else _with_safe_inflation(schedule, rest)


def _with_safe_inflation(schedule: Schedule, before: Schedule) -> Schedule:
    """Under exaggeration nothing holds separate groups together, and inflation keeps driving them apart.

    A longer early phase therefore gets no more inflation in all, and a main exaggeration of 2 or more gets none.
    """
    inflation = schedule.inflation
    if schedule.early_iterations > before.early_iterations:
        inflation *= before.early_iterations / schedule.early_iterations
    if schedule.exaggeration > max(before.exaggeration, 1):
        inflation *= max(2 - schedule.exaggeration, 0)
    return dataclasses.replace(schedule, inflation=inflation)


def checked(op: str, schedule: Schedule) -> Schedule:
    """Return a complete schedule with plain Python numbers in it, or raise."""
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
