"""Plant each kind of fault in each model, and count how often a tool names its line."""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax

from benchmarks import machine, markdown, report
from benchmarks.gradcheck.planted import score
from benchmarks.gradcheck.planted.faults import FAULTS
from benchmarks.gradcheck.planted.planting import MODELS

NAME, PAGE = "gradcheck.planted", report.PAGES / "debugging.md"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks {NAME}", description=__doc__, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=0, help="draws the faults, places, decoys and weights")
    parser.add_argument("--only", default="", metavar="REGEX", help="the trials whose 'KIND in MODEL' matches")
    parser.add_argument("--ours", action="store_true", help="run neither jax_debug_nans nor checkify")
    parser.add_argument("--print", action="store_true", help="write no page; --only and --ours write none either")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the planted programs there")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4), help="processes (%(default)s)")
    return parser


def _caption(seed: int) -> str:
    versions = f"JAX {jax.__version__}, Flax {machine.version('flax')} and Equinox {machine.version('equinox')}"
    return f"Measured by `python -m benchmarks {NAME} --seed {seed}` on {machine.hardware()}, with {versions}."


def main(argv: Sequence[str], scratch: Path) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    for name, least in (("seed", 0), ("jobs", 1)):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be {least} or more, got {getattr(args, name)}")
    try:
        chosen = [pair for pair in itertools.product(FAULTS, MODELS) if re.search(args.only, " in ".join(pair))]
        (folder := (args.keep or scratch).resolve()).mkdir(parents=True, exist_ok=True)
    except (OSError, re.error) as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f"--only matches no trial, got {args.only!r}. The kinds are {list(FAULTS)}, in {list(MODELS)}")
    scores = []
    attempt = partial(score.attempt, seed=args.seed, folder=folder, peers=not args.ours)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for title, result in pool.map(attempt, chosen):
            right = ", ".join(name for name in ("ours", "debug_nans", "checkify") if getattr(result, name)) or "none"
            print(f"{title}. Right: {right}", *result.complaints, sep="\n", flush=True)
            scores.append(result)
    rows = score.rows(scores)
    print(f"\n{score.HEAD}", *(markdown.row([title, *cells]) for title, cells in rows.items()), sep="\n")
    if not (args.print or args.only or args.ours):
        report.publish(PAGE, NAME, _caption(args.seed), score.HEAD, rows, lambda _: "")
    return int(any(result.complaints for result in scores))


def _settings(cache: Path) -> dict[str, str]:
    """Nearly all the time goes on compiling tiny programs, and none is timed. The processes share an accelerator."""
    flags = ["--xla_backend_optimization_level=0"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []
    return {
        "XLA_FLAGS": " ".join(flags),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(_settings(Path(temporary, "cache")) | os.environ)
        sys.exit(main(sys.argv[1:], Path(temporary)))
