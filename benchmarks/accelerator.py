"""All that matters on an accelerator, in one run and one report.

    python -m benchmarks.accelerator [--output FILE] [--minutes M] [--points N] [--only REGEX]

On an NVIDIA GPU it first checks attention through cuDNN. Then it compares every op's value and gradient on the device
with the CPU's, and runs the gradient checker and a whole t-SNE. Last, it times the models, layers and ops that are
planned for an H100, beside the best plain JAX; the largest need 60 GB. On a CPU, the formulations for accelerators
stand in for the device in the comparison, and nothing is timed but the t-SNE.

Nothing new starts once the time is up, a failure does not stop the run, and the report is rewritten after every row.
The exit status is 1 unless every row ran and passed.
"""

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import jaxops
from benchmarks import cudnn, machine, markdown
from benchmarks.case import Case
from benchmarks.cases import tagged
from benchmarks.measure import difference, upstream, with_gradients
from benchmarks.plans import timing
from benchmarks.plans.case import Planned
from benchmarks.plans.cases import CASES, zoo
from benchmarks.zoo.models import FOR_GPU
from jaxops import _files
from jaxops._core import backend

# Beside the largest element. It allows for another order of summation.
OP_TOLERANCE = 1e-4
SMALL, LARGE = 2**13, 2**16  # the elements of what is compared
SECONDS = 0.2  # for each timing

Cells = Sequence[object]
Row = Callable[[], "Cells | Row"]


class Section(NamedTuple):
    """A table. Each row is a function that gives its cells, or raises.

    Several rows run at once. One that needs the device to itself only prepares, and gives a function that runs alone.

    Attributes:
        footer: Gives the text below the table, from its cells.
    """

    title: str
    columns: Sequence[str]
    rows: dict[str, Row]
    footer: Callable[[dict[str, Cells]], str] = lambda cells: ""


def agreement(case: Case, elements: int) -> list[str]:
    arrays, forms = case.build(elements)
    (function,) = forms["ours"]
    if case.differentiable:
        function, arrays = with_gradients(function), [upstream(function, arrays), *arrays]
    function = jax.jit(function)
    stand_in = backend.forced("accelerator") if jax.default_backend() == "cpu" else contextlib.nullcontext()
    with stand_in, jax.default_matmul_precision("highest"):
        on_device = function(*arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        return [difference(on_device, function(*arrays), OP_TOLERANCE)]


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


def step_agreement(case: Case) -> list[str]:
    """In float64, since rounding would switch some ReLUs in one form only."""
    arrays, forms = case.build(LARGE)
    arrays = jax.tree.map(lambda x: np.float64(x) if x.dtype.kind in "fu" else x, arrays)
    with jax.enable_x64(True):
        steps = (jax.jit(jax.value_and_grad(*forms[name]))(*arrays) for name in ("ours", "plain"))
        return [difference(*steps, OP_TOLERANCE)]


def speeds(title: str, cases: Iterable[Planned]) -> Section:
    def footer(rows: dict[str, Cells]) -> str:
        return markdown.summary("the best plain JAX", {name: cells[1] for name, cells in rows.items() if cells[1:]})

    rows = {case.title: partial(timing.prepared, case, SECONDS) for case in cases if 1 in case.devices}
    return Section(title, timing.COLUMNS, rows, footer)


def sections(points: int) -> Iterator[Section]:
    """What must be right comes first, and then what must be fast."""
    if machine.is_nvidia():
        yield Section("Attention through cuDNN beside the tiles", ["Call", *cudnn.SPOILT], cudnn.rows())
    sizes = {"small": SMALL, "large": LARGE}
    ops = {f"{case.title}, {size}": partial(agreement, case, n) for size, n in sizes.items() for case in tagged("op")}
    yield Section("Values and gradients beside the CPU's", ["Op", "Difference"], ops)
    models = {f"{case.title}, float64": partial(step_agreement, case) for case in tagged("model")}
    yield Section("Training steps beside plain JAX's", ["Model", "Difference"], models)
    checks = {
        "a right softmax": partial(verdict, jaxops.softmax, "pass"),
        "a right product": partial(verdict, partial(jaxops.reduce_prod, axis=1), "pass"),
        "a planted bug": partial(verdict, planted_bug, "fail"),
    }
    yield Section("The gradient checker", ["Function", "Verdict"], checks)
    columns = ["Run", "First, s", "Again, s", "KL divergence", "Neighbours in their cluster"]
    yield Section("t-SNE", columns, {f"t-SNE of {points:,} points": lambda: partial(tsne, points)})
    if jax.default_backend() != "cpu":  # these have the sizes of real models
        names = {case.title for case in tagged("op")}
        yield speeds("Optimized models", (zoo.optimized(model) for model in FOR_GPU if model.is_installed()))
        yield speeds("Steps and layers", (c for c in CASES if c.title not in names and not c.steps))
        yield speeds("Ops", (case for case in CASES if case.title in names))


def run(chosen: Sequence[Section], output: Path, seconds: float) -> bool:
    """Fill in the report, row by row. Return whether all is well."""
    start, device, cores = time.perf_counter(), jax.devices()[0], os.cpu_count() or 1
    results = [dict.fromkeys(section.rows, ("NOT RUN",)) for section in chosen]

    def attempt(row: Row, finish: bool = False) -> Cells | Row:
        if time.perf_counter() - start >= seconds and not finish:
            return ("NOT RUN",)
        try:
            return row()
        except Exception as error:
            return (markdown.failure(error),)

    def write() -> str:
        firsts = [str(cells[0]) for found in results for cells in found.values()]
        failed, left = (sum(cell.startswith(word) for cell in firsts) for word in ("FAILED", "NOT RUN"))
        outcome = f"{len(firsts) - failed - left} passed, {failed} failed, {left} not run"
        parts = [
            f"# jaxops on {device.device_kind}",
            f"JAX {jax.__version__}, {time.perf_counter() - start:.0f} s: {outcome}.",
        ]
        for section, found in zip(chosen, results, strict=True):
            rows = (markdown.row([name, *cells]) for name, cells in found.items())
            parts += [f"## {section.title}", "\n".join([markdown.head(section.columns), *rows]), section.footer(found)]
        with _files.write_atomically(output) as file:
            file.write("\n\n".join(filter(None, parts)).encode() + b"\n")
        return outcome

    write()
    for section, found in zip(chosen, results, strict=True):
        for first in range(0, len(found), 3 * cores):
            names = list(found)[first : first + 3 * cores]
            with ThreadPoolExecutor(cores) as pool:
                prepared = list(pool.map(attempt, map(section.rows.get, names)))
            for name, cells in zip(names, prepared, strict=True):
                if not callable(cells) and "RESOURCE_EXHAUSTED" in str(cells[0]):  # alone, it has all the memory
                    cells = attempt(section.rows[name], finish=True)
                found[name] = attempt(cells, finish=True) if callable(cells) else cells
                write()
        print(f"{section.title}: done at {time.perf_counter() - start:.0f} s", flush=True)
    print(f"{(outcome := write())}; see {output}")
    return outcome.endswith(" 0 failed, 0 not run")


def main(argv: Sequence[str] | None = None) -> int:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("accelerator.md"), help="the report")
    parser.add_argument("--minutes", type=float, default=20, help="start nothing after this long")
    parser.add_argument("--points", type=int, default=10_000 if on_cpu else 70_000, help="the size of the t-SNE")
    parser.add_argument("--only", default="", help="run only the rows whose name matches")
    args = parser.parse_args(argv)
    if args.points < 1000:
        parser.error(f"--points must be at least 1000, got {args.points}")
    chosen = [
        section._replace(rows=rows)
        for section in sections(args.points)
        if (rows := {name: row for name, row in section.rows.items() if re.search(args.only, name)})
    ]
    if not chosen:
        parser.error(f"--only matches no row, got {args.only!r}")
    return 0 if run(chosen, args.output, 60 * args.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
