"""Plan a step of each model of the zoo for an H100, with `optimize` and without."""

import argparse
import sys
from collections.abc import Sequence

import jax

from benchmarks import markdown
from benchmarks.plans import h100, table
from benchmarks.plans.cases.zoo import planned
from benchmarks.plans.plan import calls_cudnn
from benchmarks.zoo.model import Model, chosen
from benchmarks.zoo.models import FOR_GPU

_HEAD = markdown.head(["Work", "Estimate, ms", "Times as fast", "MB", "Times as lean", "cuDNN's attention", "Notes"])


def _cells(model: Model, kernels: bool) -> list[str]:
    case = planned(model)
    ours, _, original = comparison = case.compare()
    if kernels:
        print(f"  optimized: {ours}\n{ours.kernels()}\n  original: {original}\n{original.kernels()}")
    time = markdown.amount(ours.ms), markdown.ratio(original.ms / ours.ms)
    memory = markdown.megabytes(ours.temporaries / 1e6), markdown.ratio(original.temporaries / ours.temporaries)
    return [
        *time,
        *memory,
        "yes" if calls_cudnn(ours.steps) else "-",
        "; ".join(table.assumed(case, comparison)) or "-",
    ]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo.plans", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", metavar="REGEX", help="plan only the rows that match")
    parser.add_argument("--kernels", action="store_true", help="also print the dearest kernels of each plan")
    args = parser.parse_args(argv)
    models = chosen(FOR_GPU, args.only, parser)
    if lacking := h100.lacking():
        parser.error(lacking)
    words = f"Planned by `python -m benchmarks.zoo.plans` for one H100, with JAX {jax.__version__}. Nothing was timed."
    print(f"{words}\n\n{_HEAD}", flush=True)
    rows = {}
    for model in models:
        try:
            rows[model.title] = _cells(model, args.kernels)
        except Exception as error:
            rows[model.title] = [markdown.failure(error)]
        print(markdown.row([model.title, *rows[model.title]]), flush=True)
    return int(not all(cells[1:] for cells in rows.values()))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or the plugin would look for a driver
    sys.exit(main(sys.argv[1:]))
