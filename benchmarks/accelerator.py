"""All that matters on an accelerator, in one run and one report.

    python -m benchmarks.accelerator [--output FILE] [--minutes M] [--elements N] [--points N] [--only REGEX]

It compares every op's value and gradient on the device with the CPU's, runs the gradient checker and a whole t-SNE, and
times the ops and some training steps beside plain JAX. On a CPU, the formulations for accelerators stand in for the
device in the comparison. Nothing new starts once the time is up, a failure does not stop the run, and the report is
rewritten after every row. The exit status is 1 unless every row ran and passed.
"""

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import jaxops
from benchmarks import timing
from benchmarks.models import IN_BFLOAT16, MODELS, Model
from jaxops import _files
from jaxops._core import backend
from tests.ops.records import RECORDS
from tests.ops.records._record import Record

# Beside the largest element. It allows for another order of summation.
OP_TOLERANCE, HALF_TOLERANCE = 1e-4, 3e-2
CHECKED_ELEMENTS = 2**16
SECONDS = 0.1  # for each timing

Cells = Sequence[object]
Row = Callable[[], "Cells | Row"]


class Section(NamedTuple):
    """A table. Each row is a function that gives its cells, or raises.

    Several rows run at once. One that times something only prepares, and gives another function, which runs alone.

    Attributes:
        footer: Gives the text below the table.
    """

    title: str
    columns: Sequence[str]
    rows: dict[str, Row]
    footer: Callable[[], str] = str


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


def program(call: Record, function: Callable) -> tuple[Callable, tuple[np.ndarray, ...]]:
    """The value and, if the op has them, the gradients; and the arguments for that."""
    if call.differentiable:
        return jax.jit(timing.with_gradients(function)), (timing.upstream(call), *call.narrow)
    return jax.jit(function), tuple(call.narrow)


def agreement(build: Callable[[], Record]) -> list[str]:
    call = build()
    function, arrays = program(call, call.op)
    stand_in = backend.forced("accelerator") if jax.default_backend() == "cpu" else contextlib.nullcontext()
    with stand_in, jax.default_matmul_precision("highest"):
        on_device = function(*arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        return [difference(on_device, function(*arrays), OP_TOLERANCE)]


def cudnn(**options: object) -> list[str]:
    """cuDNN's attention beside the tiles, in bfloat16."""
    arrays = np.random.default_rng(0).standard_normal((4, 2, 1024, 4, 64)).astype(jnp.bfloat16)
    forms = (partial(jaxops.dot_product_attention, implementation=form, **options) for form in ("cudnn", "xla"))
    return [difference(*(jax.jit(timing.with_gradients(form))(*arrays) for form in forms), HALF_TOLERANCE)]


def verdict(function: Callable, expected: str) -> list[str]:
    found = jaxops.check_gradients(function, jnp.linspace(-1.0, 2.0, 12).reshape(3, 4), probe=True).status
    if found != expected:
        raise AssertionError(f"the verdict is {found}")
    return [found]


def planted_bug(x: jax.Array) -> jax.Array:
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, grad: ((grad * jnp.cos(x)).at[1, 2].mul(1.05),))
    return sine(x)


def tsne(points: int) -> list[str]:
    """Twenty clusters in 50 dimensions, which a sound map keeps apart."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 20, points)
    x = np.float32(3 * rng.standard_normal((20, 50))[labels] + rng.standard_normal((points, 50)))
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jaxops.tsne.embed(x)
        y = np.asarray(result.embedding)
        seconds.append(f"{time.perf_counter() - start:.1f}")
    kept = (labels[KDTree(y).query(y, 2)[1][:, 1]] == labels).mean()
    if kept < 0.99:
        raise AssertionError(f"only {kept:.1%} of nearest neighbours share their cluster")
    return [*seconds, f"{result.kl_divergence:.3f}", f"{kept:.1%}"]


def race(functions: dict[str, Callable], arrays: Sequence[object]) -> Callable[[], tuple[float, list[str]]]:
    """Compile now. The result times them, and gives our time over plain JAX's and the cells of a row."""
    programs = {name: function.lower(*arrays).compile() for name, function in functions.items()}
    memory = {name: compiled.memory_analysis().temp_size_in_bytes / 1e6 for name, compiled in programs.items()}

    def measure() -> tuple[float, list[str]]:
        placed = jax.device_put(arrays)
        times = timing.medians({name: partial(compiled, *placed) for name, compiled in programs.items()}, SECONDS)
        ratio = times["ours"] / times.get("plain", np.nan)
        sizes = (timing.figure(memory.get(name, np.nan), ",.0f") for name in ("ours", "plain"))
        return ratio, [f"{1e3 * times['ours']:.3g}", timing.figure(ratio), *sizes]

    return measure


def op_speed(case: timing.Case, ratios: dict[str, float]) -> Callable[[], Cells]:
    call = case.build()
    ours, arrays = program(call, call.op)
    comparable = case.timed.plain and case.timed.autodiff
    measure = race(
        {"ours": ours} | ({"plain": program(call, call.using(case.timed.plain))[0]} if comparable else {}), arrays
    )

    def finish() -> Cells:
        ratio, cells = measure()
        ratios.update({case.title: ratio} if comparable else {})
        return cells

    return finish


def steps(model: Model) -> dict[str, Callable]:
    return {"ours": jax.jit(jax.value_and_grad(model.ours)), "plain": jax.jit(jax.value_and_grad(model.plain))}


def step_agreement(build: Callable[..., Model]) -> list[str]:
    """In float64, since rounding would switch some ReLUs in one version only."""
    model = build(np.random.default_rng(0), CHECKED_ELEMENTS)
    arrays = jax.tree.map(lambda x: np.float64(x) if x.dtype.kind in "fu" else x, (model.weights, *model.batch))
    with jax.enable_x64(True):
        return [difference(*(step(*arrays) for step in steps(model).values()), OP_TOLERANCE)]


def step_speed(build: Callable[..., Model], elements: int) -> Callable[[], Cells]:
    model = build(np.random.default_rng(0), elements)
    measure = race(steps(model), (model.weights, *model.batch))
    return lambda: measure()[1]


def sections(elements: int, points: int) -> Iterator[Section]:
    """In the order of their importance."""
    small = {record.title: partial(agreement, lambda record=record: record) for record in RECORDS}
    large = {f"{case.title}, large": partial(agreement, case.build) for case in timing.cases(CHECKED_ELEMENTS)}
    yield Section("Values and gradients beside the CPU's", ["op", "difference"], small | large)
    models = {f"{name}, float64": partial(step_agreement, build) for name, build in MODELS.items()}
    yield Section("Training steps beside plain JAX's", ["model", "difference"], models)
    if nvidia := "NVIDIA" in jax.devices()[0].device_kind:
        masks = {"causal": {}, "window": {"local_window_size": 100}, "lengths": {"query_seq_lengths": [9, 700]}}
        masks["keys"] = {"mask": np.arange(1024) % 3 != 1}
        calls = {f"cuDNN, {name}": partial(cudnn, is_causal=True, **options) for name, options in masks.items()}
        yield Section("cuDNN's attention beside the tiles", ["mask", "difference"], calls)
    checks = {
        "softmax": partial(verdict, jaxops.softmax, "pass"),
        "reduce_prod": partial(verdict, partial(jaxops.reduce_prod, axis=1), "pass"),
        "a planted bug": partial(verdict, planted_bug, "fail"),
    }
    yield Section("The gradient checker", ["function", "verdict"], checks)
    columns = ["run", "first, s", "again, s", "KL divergence", "neighbours in their cluster"]
    yield Section("t-SNE", columns, {f"t-SNE of {points:,} points": lambda: partial(tsne, points)})
    columns = ["ms", "/ JAX", "temporaries, MB", "JAX's, MB"]
    speeds = {name: partial(step_speed, build, elements) for name, build in MODELS.items()}
    yield Section(f"Training steps, {elements:,} elements a layer", ["model", *columns], speeds)
    if nvidia:
        speeds = {name: partial(step_speed, build, elements) for name, build in IN_BFLOAT16.items()}
        yield Section(f"In bfloat16, {elements:,} elements a layer", ["work", *columns], speeds)
    ratios: dict[str, float] = {}
    speeds = {case.title: partial(op_speed, case, ratios) for case in timing.cases(elements)}
    footer = partial(timing.summary, "Over JAX", ratios)
    yield Section(f"Ops with their gradients, {elements:,} elements", ["op", *columns], speeds, footer=footer)


def run(chosen: Sequence[Section], output: Path, seconds: float) -> bool:
    """Fill in the report, row by row. Return whether all is well."""
    start, device, cores = time.perf_counter(), jax.devices()[0], os.cpu_count() or 1
    results = [dict.fromkeys(section.rows, ("NOT RUN",)) for section in chosen]

    def attempt(row: Row) -> Cells | Row:
        if time.perf_counter() - start >= seconds:
            return ("NOT RUN",)
        try:
            return row()
        except Exception as error:
            return (f"FAILED: {type(error).__name__}: {' '.join(str(error).replace('|', '/').split())[:300]}",)

    def write() -> str:
        firsts = [str(cells[0]) for found in results for cells in found.values()]
        failed, left = (sum(cell.startswith(word) for cell in firsts) for word in ("FAILED", "NOT RUN"))
        outcome = f"{len(firsts) - failed - left} passed, {failed} failed, {left} not run"
        parts = [
            f"# jaxops on {device.device_kind}",
            f"JAX {jax.__version__}, {time.perf_counter() - start:.0f} s: {outcome}.",
        ]
        for section, found in zip(chosen, results, strict=True):
            rows = (timing.row([name, *cells]) for name, cells in found.items())
            parts += [f"## {section.title}", "\n".join([timing.head(section.columns), *rows]), section.footer()]
        with _files.write_atomically(output) as file:
            file.write("\n\n".join(filter(None, parts)).encode() + b"\n")
        return outcome

    write()
    for section, found in zip(chosen, results, strict=True):
        for first in range(0, len(found), 2 * cores):
            names = list(found)[first : first + 2 * cores]
            with ThreadPoolExecutor(cores) as pool:
                prepared = list(pool.map(attempt, map(section.rows.get, names)))
            for name, cells in zip(names, prepared, strict=True):
                found[name] = attempt(cells) if callable(cells) else cells
                write()
        print(f"{section.title}: done at {time.perf_counter() - start:.0f} s", flush=True)
    print(f"{(outcome := write())}; see {output}")
    return outcome.endswith(" 0 failed, 0 not run")


def main(argv: Sequence[str] | None = None) -> int:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("accelerator.md"), help="the report")
    parser.add_argument("--minutes", type=float, default=9, help="start nothing after this long")
    parser.add_argument("--elements", type=int, default=2**22 if on_cpu else 2**25, help="the size of what is timed")
    parser.add_argument("--points", type=int, default=10_000 if on_cpu else 70_000, help="the size of the t-SNE")
    parser.add_argument("--only", default="", help="run only the rows whose name matches")
    args = parser.parse_args(argv)
    if args.elements < 10_000 or args.points < 1000:
        parser.error("--elements must be at least 10000, and --points 1000")
    chosen = [
        section._replace(rows=rows)
        for section in sections(args.elements, args.points)
        if (rows := {name: row for name, row in section.rows.items() if re.search(args.only, name)})
    ]
    if not chosen:
        parser.error(f"--only matches no row, got {args.only!r}")
    return 0 if run(chosen, args.output, 60 * args.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
