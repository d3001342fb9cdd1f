"""Time every op beside jitted plain JAX and PyTorch, in float32, on the backend that JAX picks.

    python benchmarks/ops.py [--elements N [N ...]] [--only REGEX] [--seconds S]

The contenders take turns and the median counts. Ratios are jaxops over the other, so below 1 is better. On a GPU each
op also shows its share of the measured memory bandwidth: the bytes of its arguments and results, over its time.
"""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from ops_cases import Case, cases

import jaxops

# PyTorch shares the accelerator, so JAX must not claim its memory up front.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
ON_CPU = jax.default_backend() == "cpu"
PEER_DEVICE = "cpu" if ON_CPU else "cuda"
# An accelerator runs ahead of the host, so calls are queued and awaited together, as a training loop would.
QUEUE = 1 if ON_CPU else 10


class Timing(NamedTuple):
    """Seconds for jaxops, plain JAX and PyTorch, the bytes of arguments and results, and XLA's temporary bytes."""

    ours: float
    plain: float
    peer: float
    moved: int
    temporary: tuple[float, float]


def medians(contenders: dict[str, Callable], seconds: float) -> dict[str, float]:
    samples = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 6 or time.perf_counter() < deadline:
        order = list(contenders)
        for name in order[rounds % len(order) :] + order[: rounds % len(order)]:
            start = time.perf_counter()
            for _ in range(QUEUE):
                result = contenders[name]()
            jax.block_until_ready(result)
            if name == "peer" and not ON_CPU:
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / QUEUE)
            del result
        rounds += 1
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def with_gradients(function: Callable) -> Callable:
    def run(grad, *arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, [g for g in pullback(grad) if g.dtype != jax.dtypes.float0]

    return run


def peer_call(case: Case, grad: np.ndarray | None) -> Callable:
    tensors = [torch.tensor(x if x.dtype.kind == "f" else x.astype(np.int64), device=PEER_DEVICE) for x in case.arrays]
    if grad is None:
        return lambda: case.peer(*tensors)
    leaves, upstream = (
        [x.requires_grad_() for x in tensors if x.is_floating_point()],
        torch.tensor(grad, device=PEER_DEVICE),
    )
    # PyTorch may return a gradient as a view of one value; the others have to write theirs out.
    return lambda: [g.contiguous() for g in torch.autograd.grad(case.peer(*tensors), leaves, upstream)]


def measure(case: Case, grad: np.ndarray | None, seconds: float) -> Timing:
    """Time the forward pass or, given `grad`, the forward and the backward pass together."""
    arrays = jax.device_put(case.arrays if grad is None else (grad, *case.arrays))
    functions = {"ours": case.ours} | ({"plain": case.plain} if grad is None or case.autodiff else {})
    programs = {
        name: jax.jit(f if grad is None else with_gradients(f)).lower(*arrays).compile()
        for name, f in functions.items()
    }
    contenders = {name: lambda program=program: program(*arrays) for name, program in programs.items()}
    times = medians(contenders | {"peer": peer_call(case, grad)}, seconds)
    memory = {name: program.memory_analysis() for name, program in programs.items()}
    moved = memory["ours"].argument_size_in_bytes + memory["ours"].output_size_in_bytes
    temporary = tuple(memory[name].temp_size_in_bytes if name in memory else np.nan for name in ("ours", "plain"))
    return Timing(times["ours"], times.get("plain", np.nan), times["peer"], moved, temporary)


def bandwidth() -> float:
    """Bytes read and written per second, by a copy far larger than any cache."""
    x, copy = jnp.ones(2**28), jax.jit(jnp.negative)
    return 2 * x.nbytes / medians({"copy": lambda: copy(x)}, 0.2)["copy"]


def cells(timing: Timing) -> list[str]:
    return [f"{1e3 * timing.ours:.3g}", f"{timing.ours / timing.plain:.2f}", f"{timing.ours / timing.peer:.2f}"]


def report(elements: int, only: str, seconds: float, peak: float | None) -> None:
    columns = [
        "op",
        "forward, ms",
        "/ JAX",
        "/ PyTorch",
        "with backward, ms",
        "/ JAX",
        "/ PyTorch",
        "temporaries, MB (JAX)",
    ]
    columns += ["bandwidth (PyTorch)"] if peak else []
    print(f"\n{elements:,} elements\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    ratios, arithmetic = {}, []
    for case in cases(elements):
        if not re.search(only, case.name):
            continue
        out = jax.eval_shape(case.ours, *case.arrays)
        timing = measure(case, None, seconds)
        row = [case.name, *cells(timing), "", "", ""]
        if case.arrays and out.dtype.kind == "f":
            timing = measure(case, np.random.default_rng(1).standard_normal(out.shape, np.float32), seconds)
            row[-3:] = cells(timing)
            ratios |= {case.name: timing.ours / timing.plain} if case.autodiff else {}
            arithmetic += [timing.ours / timing.plain] if case.arithmetic else []
        row.append("{:.2f} ({:.2f})".format(*(size / 1e6 for size in timing.temporary)))
        if peak:
            row.append(f"{timing.moved / timing.ours / peak:.0%} ({timing.moved / timing.peer / peak:.0%})")
        print(f"| {' | '.join(row)} |".replace("nan", "-"), flush=True)
    if ratios:
        print(f"\nWith backward, over JAX: at worst {max(ratios.values()):.2f} ({max(ratios, key=ratios.get)})")
    if arithmetic:
        print(f"Geometric mean of {len(arithmetic)} arithmetic rules: {statistics.geometric_mean(arithmetic):.2f}")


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
    args = parser.parse_args()
    if min(args.elements) < 10_000:
        parser.error("--elements must be at least 10000")
    peak = None if ON_CPU else bandwidth()
    print(f"JAX {jax.__version__} and PyTorch {torch.__version__} on {jax.devices()[0].device_kind}", end="")
    print(f"; a copy moves {peak / 1e9:.0f} GB/s" if peak else "")
    for elements in args.elements:
        report(elements, args.only, args.seconds, peak)
    if re.search(args.only, "eager"):
        report_eager()


if __name__ == "__main__":
    main()
