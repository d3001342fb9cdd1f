"""Compiles the forms of a case, checks that they agree, and times them side by side."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import Case
from benchmarks.libraries import torch
from benchmarks.revision import Revision

LEAST_ROUNDS = 3
# Seconds. PyTorch's threads go on spinning after its turn, so a brief call first runs untimed for this long.
_TURN = 0.02


def difference(actual: object, expected: object, tolerance: float) -> str:
    """The largest difference between two trees, each array beside its largest element. Raises if it is too large."""
    worst = 0.0
    for a, b in zip(*(map(np.float64, jax.tree.leaves(tree)) for tree in (actual, expected)), strict=True):
        finite = np.isfinite(b)
        np.testing.assert_array_equal(np.where(finite, 0, a), np.where(finite, 0, b))
        a, b = np.where(finite, a, 0), np.where(finite, b, 0)
        worst = np.maximum(worst, abs(a - b).max(initial=0) / abs(b).max(initial=1e-30))
    if not worst <= tolerance:
        raise AssertionError(f"differs by {worst:.1e}")
    return f"{worst:.1e}"


def _like(tree: object) -> object:
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: np.asarray(rng.standard_normal(x.shape, np.float32), x.dtype), tree)


def upstream(function: Callable, arrays: Sequence) -> object:
    return _like(jax.eval_shape(function, *arrays))


def with_gradients(function: Callable) -> Callable:
    """A function of the upstream gradient and the arrays, which gives the result and the gradients of the floats."""

    def run(grad, *arrays):
        out, pullback = jax.vjp(function, *arrays)
        grad = jax.tree.map(lambda g, y: g.astype(y.dtype), grad, out)  # a loss may be wider in one form
        return out, [g for g in jax.tree.leaves(pullback(grad)) if g.dtype != jax.dtypes.float0]

    return run


def _with_tangents(function: Callable) -> Callable:
    """A function of a direction for each float and of the arrays, which gives the result and its tangent."""

    def run(directions, *arrays):
        def of_floats(floats):
            return function(*(floats.get(i, x) for i, x in enumerate(arrays)))

        return jax.jvp(of_floats, ({i: arrays[i] for i in directions},), (directions,))

    return run


def _in_pytorch(function: Callable, grad: np.ndarray | None, arrays: Sequence) -> Callable:
    """A call of a PyTorch function on copies of the arrays: with its gradients, if there is a `grad`."""

    def tensor(x: np.ndarray):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return torch().tensor(np.int64(x) if x.dtype.kind == "i" else x)
        return torch().tensor(np.float32(x), dtype=getattr(torch(), x.dtype.name), requires_grad=grad is not None)

    tensors = jax.tree.map(tensor, arrays)
    if grad is None:
        return lambda: function(*tensors)
    given, leaves = tensor(grad).detach(), [x for x in jax.tree.leaves(tensors) if x.requires_grad]
    # PyTorch may return a gradient as a view of one value; the others have to write theirs out.
    return lambda: [
        g.contiguous() if 0 in g.stride() else g for g in torch().autograd.grad(function(*tensors), leaves, given)
    ]


def medians(calls: dict, seconds: float, queue: int, wait: Callable = jax.block_until_ready) -> dict:
    """Seconds for each of some warm calls. They take turns, so that a drift in the machine's speed meets all alike.

    Args:
        queue: How many calls are awaited together.
    """

    def turn(call: Callable) -> list[float]:
        found = []
        while sum(found) < _TURN:
            start = time.perf_counter()
            for _ in range(queue - 1):
                call()
            wait(call())
            found.append(time.perf_counter() - start)
        return found

    samples, order = {name: [] for name in calls}, list(calls)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < LEAST_ROUNDS or time.perf_counter() < deadline:
        for name in order[rounds % len(order) :] + order[: rounds % len(order)]:
            found = turn(calls[name])
            samples[name] += turn(calls[name]) if min(found) < _TURN else found
        rounds += 1
    return {name: statistics.median(times) / queue for name, times in samples.items()}


@dataclasses.dataclass
class Figures:
    """What was measured of one form: seconds, and XLA's temporaries."""

    time: float = np.nan
    megabytes: float = np.nan
    tracing: float = np.nan
    compiling: float = np.nan  # with the tracing


class Race:
    """The forms of a case, compiled once and ready to be timed.

    Args:
        libraries: Those that take part. "jvp" is jaxops in forward mode, and "base" is the jaxops of `base`.
        mode: "gradients" with the value, the "value" alone, the value in an "eager" call, or a "step" that takes its
            own gradients.
        traces: How often each form is traced with JAX's caches emptied. The fastest counts. With 0, they are kept.
    """

    def __init__(
        self,
        case: Case,
        elements: int,
        libraries: Collection[str],
        mode: str = "gradients",
        *,
        base: Revision | None = None,
        traces: int = 0,
        compile_pytorch: bool = False,
    ) -> None:
        arrays, forms = case.build(elements)
        grad = upstream(forms["ours"][0], arrays) if mode == "gradients" and case.differentiable else None
        if grad is not None and not case.autodiff:
            del forms["plain"]
        if base:
            forms["base"] = base.forms(case, elements)
        forms["jvp"] = forms["ours"]
        self.tolerance, self.eager, self.forms, self.arrays = case.tolerance, mode == "eager", {}, {}
        self.title, self.offered = case.title, set(forms)
        self.figures: dict[tuple[str, int], Figures] = {}
        for name in (name for name in forms if name in libraries):
            if name == "peer":
                torch().compiler.reset()
                forms[name] += [torch().compile(form, dynamic=False) for form in forms[name][:compile_pytorch]]
            for i, form in enumerate(forms[name]):
                with base.loaded() if name == "base" else contextlib.nullcontext():
                    self._add((name, i), form, grad, arrays, traces)

    def _add(self, key: tuple[str, int], form: Callable, grad: object, arrays: list, traces: int) -> None:
        figures = self.figures[key] = Figures()
        if key[0] == "peer":
            self.forms[key], self.arrays[key] = _in_pytorch(form, grad, arrays), []
            return
        jax.eval_shape(form, *arrays)  # which also imports what the form needs
        if key[0] == "jvp":
            floats = {i: x for i, x in enumerate(arrays) if x.dtype.kind == "f"}
            form, arrays = _with_tangents(form), [_like(floats), *arrays]
        elif grad is not None:
            form, arrays = with_gradients(form), [grad, *arrays]
        if not self.eager:
            for _ in range(max(traces, 1)):
                if traces:
                    jax.clear_caches()
                start = time.thread_time()
                lowered = jax.jit(form).lower(*arrays)
                figures.tracing = np.fmin(figures.tracing, time.thread_time() - start)
            start = time.perf_counter()
            form = lowered.compile()
            figures.compiling = figures.tracing + time.perf_counter() - start
            figures.megabytes = form.memory_analysis().temp_size_in_bytes / 1e6
        self.forms[key], self.arrays[key] = form, arrays

    def run(self, seconds: float) -> None:
        """Time the forms. The first call of each is not timed, and shows whether it agrees with jaxops."""
        on_cpu, expected = jax.default_backend() == "cpu", None
        placed = {id(x): jax.device_put(x) for x in {id(x): x for xs in self.arrays.values() for x in xs}.values()}
        calls = {key: partial(form, *(placed[id(x)] for x in self.arrays[key])) for key, form in self.forms.items()}

        def wait(result: object) -> object:
            if not on_cpu and ("peer", 0) in calls:
                torch().cuda.synchronize()
            return jax.block_until_ready(result)

        for (name, _), call in calls.items():
            result = wait(call())
            if name == "ours":
                expected = result
            elif name in ("plain", "tuned", "base") and self.tolerance:
                difference(expected, result, self.tolerance)
        # An accelerator runs ahead of the host, so calls are queued and awaited together, as a training loop would.
        for key, taken in medians(calls, seconds, 100 if self.eager else 1 if on_cpu else 10, wait).items():
            self.figures[key].time = taken

    def best(self, library: str, figure: str) -> float:
        """The least that any form of a library has of one of its `Figures`, or NaN if none took part."""
        return min((getattr(own, figure) for (name, _), own in self.figures.items() if name == library), default=np.nan)
