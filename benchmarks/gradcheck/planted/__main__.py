"""Plant each kind of fault in each model, and count how often a tool names its line."""

import argparse
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import machine, markdown, report
from benchmarks.gradcheck.planted import score
from benchmarks.gradcheck.planted.faults import FAULTS
from benchmarks.gradcheck.planted.planting import MODELS, plant

NAME, PAGE = "gradcheck.planted", report.PAGES / "debugging.md"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks {NAME}", description=__doc__, allow_abbrev=False)
    parser.add_argument("--seed", type=int, default=0, help="draws the faults, places, decoys and weights")
    parser.add_argument("--only", default="", metavar="REGEX", help="the trials whose 'KIND in MODEL' matches")
    parser.add_argument("--ours", action="store_true", help="run neither jax_debug_nans nor checkify")
    parser.add_argument("--print", action="store_true", help="write no page; --only and --ours write none either")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the planted programs there")
    return parser


def _caption(seed: int) -> str:
    versions = f"JAX {jax.__version__}, Flax {machine.version('flax')} and Equinox {machine.version('equinox')}"
    return f"Measured by `python -m benchmarks {NAME} --seed {seed}` on {machine.hardware()}, with {versions}."


def main(argv: Sequence[str], scratch: Path) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error(f"--seed must be 0 or more, got {args.seed}")
    try:
        chosen = [pair for pair in itertools.product(FAULTS, MODELS) if re.search(args.only, " in ".join(pair))]
        (folder := (args.keep or scratch).resolve()).mkdir(parents=True, exist_ok=True)
    except (OSError, re.error) as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f"--only matches no trial, got {args.only!r}. The kinds are {list(FAULTS)}, in {list(MODELS)}")
    scores = []
    for kind, model in chosen:
        trial = plant(kind, model, args.seed, folder)
        scores.append(result := score.judge(trial, kind, peers=not args.ours))
        right = ", ".join(name for name in ("ours", "debug_nans", "checkify") if getattr(result, name)) or "none"
        title = f"{kind} in {model} ({trial.place}; {trial.dtype})"
        print(f"{title}. Right: {right}", *result.complaints, sep="\n", flush=True)
    rows = score.rows(scores)
    print(f"\n{score.HEAD}", *(markdown.row([title, *cells]) for title, cells in rows.items()), sep="\n")
    if not (args.print or args.only or args.ours):
        report.publish(PAGE, NAME, _caption(args.seed), score.HEAD, rows, lambda _: "")
    return int(any(result.complaints for result in scores))


def _compile_quickly(cache: Path) -> None:
    """Nearly all the time goes on compiling tiny programs, and none is timed."""
    flags = ["--xla_backend_optimization_level=0"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _compile_quickly(Path(temporary, "cache"))
        sys.exit(main(sys.argv[1:], Path(temporary)))
