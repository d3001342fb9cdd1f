"""Time every op beside jitted plain JAX and PyTorch, in float32, on the backend that JAX picks.

    python -m benchmarks.ops [--elements N [N ...]] [--only REGEX] [--seconds S] [--forward-mode]

The contenders take turns and the median counts. Ratios are jaxops over the other, so below 1 is better. On a GPU each
op also shows its share of the measured memory bandwidth: the bytes of its arguments and results, over its time.
The column "jvp" is the time of the value with its tangent, over that of the value with its gradients. With
--forward-mode only that is measured, which leaves room for larger sizes.
"""

import argparse
import dataclasses
import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxops
from benchmarks.peers import ON_CPU, peer_call, wait
from benchmarks.timing import (
    cases,
    directions,
    figure,
    head,
    medians,
    row,
    summary,
    upstream,
    with_gradients,
    with_tangents,
)
from tests.ops.records._record import Record, Timed


class Timing(NamedTuple):
    """Seconds for jaxops, the others and our jvp; the bytes of arguments and results; and XLA's temporary bytes."""

    ours: float
    plain: float
    peer: float
    jvp: float
    moved: int
    temporary: tuple[float, float]


def measure(call: Record, timed: Timed, grad: np.ndarray | None, seconds: float) -> Timing:
    """Time the forward pass or, given `grad`, the forward and the backward pass together."""
    arrays = jax.device_put(call.arrays if grad is None else (grad, *call.arrays))
    functions = {"ours": call.op}
    if timed.plain and (grad is None or timed.autodiff):
        functions["plain"] = call.using(timed.plain)
    programs = {
        name: jax.jit(f if grad is None else with_gradients(f)).lower(*arrays).compile()
        for name, f in functions.items()
    }
    contenders = {name: lambda program=program: program(*arrays) for name, program in programs.items()}
    if grad is not None:
        moving = jax.device_put(directions(call)), *arrays[1:]
        contenders["jvp"] = partial(jax.jit(with_tangents(call.op)).lower(*moving).compile(), *moving)
    times = medians(
        contenders | ({"peer": peer_call(call.using(timed.peer), grad, call.arrays)} if timed.peer else {}),
        seconds,
        wait,
    )
    memory = {name: program.memory_analysis() for name, program in programs.items()}
    moved = memory["ours"].argument_size_in_bytes + memory["ours"].output_size_in_bytes
    temporary = tuple(memory[name].temp_size_in_bytes if name in memory else np.nan for name in ("ours", "plain"))
    return Timing(*(times.get(name, np.nan) for name in ("ours", "plain", "peer", "jvp")), moved, temporary)


def bandwidth() -> float:
    """Bytes read and written per second, by a copy far larger than any cache."""
    x, copy = jnp.ones(2**28), jax.jit(jnp.negative)
    return 2 * x.nbytes / medians({"copy": lambda: copy(x)}, 0.2)["copy"]


def cells(timing: Timing) -> list[str]:
    return [f"{1e3 * timing.ours:.3g}", figure(timing.ours / timing.plain), figure(timing.ours / timing.peer)]


def report(elements: int, only: str, seconds: float, peak: float | None) -> None:
    others = ["/ JAX", "/ PyTorch"]
    columns = ["op", "forward, ms", *others, "with backward, ms", *others, "jvp", "temporaries, MB (JAX)"]
    print(f"\n{elements:,} elements\n\n{head(columns + ['bandwidth (PyTorch)'] * bool(peak))}")
    ratios, arithmetic, tangents = {}, {}, {}
    for case in cases(elements):
        if not re.search(only, case.title):
            continue
        call = case.build()
        timing = measure(call, case.timed, None, seconds)
        line = [case.title, *cells(timing), "", "", "", ""]
        if call.differentiable:
            timing = measure(call, case.timed, upstream(call), seconds)
            tangents[case.title] = timing.jvp / timing.ours
            line[-4:] = *cells(timing), figure(tangents[case.title])
            ratio = {} if np.isnan(timing.plain) else {case.title: timing.ours / timing.plain}
            ratios |= ratio
            arithmetic |= ratio if case.timed.arithmetic else {}
        line.append("{} ({})".format(*(figure(size / 1e6) for size in timing.temporary)))
        if peak:
            line.append("{} ({})".format(*(figure(timing.moved / t / peak, ".0%") for t in (timing.ours, timing.peer))))
        print(row(line), flush=True)
    print(f"\n{summary('With backward, over JAX', ratios)}\n{summary('Rules that do arithmetic', arithmetic)}")
    print(summary("jvp over the gradient", tangents))


def report_forward_mode(elements: int, only: str, seconds: float) -> None:
    print(f"\n{elements:,} elements\n\n{head(['op', 'with backward, ms', 'jvp'])}")
    tangents = {}
    for case in cases(elements):
        if case.record.differentiable and re.search(only, case.title):
            call, alone = case.build(), dataclasses.replace(case.timed, plain=None, peer=None)
            timing = measure(call, alone, upstream(call), seconds)
            tangents[case.title] = timing.jvp / timing.ours
            print(row([case.title, f"{1e3 * timing.ours:.3g}", figure(tangents[case.title])]), flush=True)
    print(f"\n{summary('jvp over the gradient', tangents)}")


def report_eager() -> None:
    x, ids = jnp.ones(4), jnp.arange(4)
    calls = {
        "jnp.sum": lambda: jnp.sum(x),
        "reduce_sum": lambda: jaxops.reduce_sum(x),
        "reduce_stdev": lambda: jaxops.reduce_stdev(x, 0),
        "tile_to_shape": lambda: jaxops.tile_to_shape(x, (2, 4)),
        "scatter_add": lambda: jaxops.scatter_add(x, ids, x),
        "segment_sum": lambda: jaxops.segment_sum(x, ids, 4),
    }
    times = medians({name: lambda call=call: [call() for _ in range(100)] for name, call in calls.items()}, 3)
    print(
        "\nEager calls on 4 elements, in microseconds:", ", ".join(f"{name} {1e4 * t:.1f}" for name, t in times.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--elements", type=int, nargs="+", default=[2**22, 2**22 // 10], help="sizes to time")
    parser.add_argument("--only", default="", help="time only the ops that match; 'eager' names the eager calls")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each measurement")
    parser.add_argument("--forward-mode", action="store_true", help="time only each jvp beside the gradient")
    args = parser.parse_args()
    if min(args.elements) < 10_000:
        parser.error("--elements must be at least 10000")
    if not ON_CPU:
        torch.set_default_device("cuda")
    peak = None if ON_CPU else bandwidth()
    print(f"JAX {jax.__version__} and PyTorch {torch.__version__} on {jax.devices()[0].device_kind}", end="")
    print(f"; a copy moves {peak / 1e9:.0f} GB/s" if peak else "")
    for elements in args.elements:
        if args.forward_mode:
            report_forward_mode(elements, args.only, args.seconds)
        else:
            report(elements, args.only, args.seconds, peak)
    if re.search(args.only, "eager") and not args.forward_mode:
        report_eager()


if __name__ == "__main__":
    main()
