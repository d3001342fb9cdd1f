"""Times compiled programs side by side, and lays the results out as Markdown."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tests.ops.records import RECORDS
from tests.ops.records._record import Record, Timed


class Case(NamedTuple):
    """A timed case of a record, on about this many elements. Its arrays are made only when it is built."""

    record: Record
    timed: Timed
    elements: int

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.record.name, self.timed.label]))

    def build(self) -> Record:
        return self.record.called(*self.timed.case(np.random.default_rng(0), self.elements))


def cases(elements: int) -> Iterator[Case]:
    return (Case(record, timed, elements) for record in RECORDS for timed in record.timed)


def upstream(call: Record) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(jax.eval_shape(call.op, *call.arrays).shape, np.float32)


def with_gradients(function: Callable) -> Callable:
    """A function of the upstream gradient and the arrays, which gives the result and the gradients of the floats."""

    def run(grad, *arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, [g for g in jax.tree.leaves(pullback(grad)) if g.dtype != jax.dtypes.float0]

    return run


def with_tangents(function: Callable) -> Callable:
    """A function of a direction for each float and of the arrays, which gives the result and its tangent."""

    def run(directions, *arrays):
        def of_floats(floats):
            return function(*(floats.get(i, x) for i, x in enumerate(arrays)))

        return jax.jvp(of_floats, ({i: arrays[i] for i in directions},), (directions,))

    return run


def directions(call: Record) -> dict[int, np.ndarray]:
    rng = np.random.default_rng(1)
    return {i: rng.standard_normal(call.arrays[i].shape, np.float32) for i in call.floats}


def medians(
    contenders: dict[str, Callable], seconds: float, wait: Callable = jax.block_until_ready, settle: float = 0
) -> dict[str, float]:
    """Seconds for a call of each. They take turns, so that a drift in the machine's speed meets all alike.

    A contender whose calls are shorter than `settle` seconds first runs untimed for that long, at each turn.
    """
    # An accelerator runs ahead of the host, so calls are queued and awaited together, as a training loop would.
    queue = 1 if jax.default_backend() == "cpu" else 10
    samples, order = {name: [] for name in contenders}, list(contenders)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 6 or time.perf_counter() < deadline:
        for name in order[rounds % len(order) :] + order[: rounds % len(order)]:
            settled = time.perf_counter() + settle
            while samples[name] and samples[name][-1] < settle and time.perf_counter() < settled:
                wait(contenders[name]())
            start = time.perf_counter()
            for _ in range(queue):
                result = contenders[name]()
            wait(result)
            samples[name].append((time.perf_counter() - start) / queue)
            del result
        rounds += 1
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(columns: Sequence[str]) -> str:
    return f"{row(columns)}\n|{'---|' * len(columns)}"


def figure(value: float, style: str = ".2f") -> str:
    """A number, or a dash where nothing could be measured."""
    return "-" if math.isnan(value) else format(value, style)


def summary(what: str, ratios: dict[str, float]) -> str:
    """The geometric mean of some ratios, and the worst of them."""
    if not ratios:
        return ""
    worst, mean = max(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    return f"{what} ({len(ratios)}): geometric mean {mean:.2f}, at worst {ratios[worst]:.2f} ({worst})."
