"""Runs the checker, with probes and at second order, over JAX's and Optax's functions.

    python -m benchmarks.gradcheck.audit [--seed 1] [--only REGEX] [--results FILE] [--also MODULE]

A failure is a false alarm unless `findings.py` has worked it out. The exit status is 1 if there is one.
"""

import argparse
import collections
import functools
import importlib
import json
import multiprocessing
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.gradcheck import findings
from benchmarks.gradcheck.cases import Call
from jaxops.gradcheck import check_gradients

VERDICTS = ["pass", "real fault", "inconclusive", "false alarm"]
CALLS_IN_A_PROCESS = 25  # JAX keeps all that it has compiled


@functools.cache
def calls(*modules: str) -> dict[str, Call]:
    sources = map(importlib.import_module, ["benchmarks.gradcheck.library_calls", *modules])
    return {call.name: call for source in sources for call in source.calls()}


def check(name: str, seed: int, modules: list[str]) -> dict:
    warnings.simplefilter("ignore")
    call, start = calls(*modules)[name], time.perf_counter()
    arguments = call.draw(np.random.default_rng([seed, *name.encode()]))
    report = check_gradients(call.f, *arguments, seed=seed, probe=True, order=2, **call.options)
    return {
        "name": name,
        "seed": seed,
        "status": report.status,
        "faults": [[failure.check, failure.pattern] for failure in report.failures],
        "dtype": report.reference_dtype,
        "text": str(report),
        "seconds": round(time.perf_counter() - start, 1),
    }


def verdict(result: dict) -> str:
    if result["status"] != "fail":
        return result["status"]
    return (
        "real fault" if all(findings.explains(result["name"], *fault) for fault in result["faults"]) else "false alarm"
    )


def summary(results: list[dict]) -> str:
    groups = collections.defaultdict(list)
    for result in results:
        groups[f"`{result['name'].rpartition('.')[0]}`"].append(verdict(result))
    groups["**All**"] = [verdict(result) for result in results]
    lines = [
        f"| Functions of | Calls | {' | '.join(map(str.capitalize, VERDICTS))} |",
        "|---|" + "---:|" * (1 + len(VERDICTS)),
    ]
    for group, found in groups.items():
        lines.append(f"| {group} | {len(found)} | {' | '.join(str(found.count(v)) for v in VERDICTS)} |")
    lines += [f"\n{r['name']}, {verdict(r)}: {r['text']}" for r in results if verdict(r) in VERDICTS[2:]]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="check only the calls whose names match")
    parser.add_argument("--results", type=Path, help="a file that keeps the verdicts, so that a run can be resumed")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--also", action="append", default=[], metavar="MODULE", help="check its `calls()` too")
    options = parser.parse_args(argv)
    names = [name for name in calls(*options.also) if re.search(options.only, name)]
    if not names:
        parser.error(f"no call's name matches {options.only!r}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        (options.results or Path(scratch, "results")).open("a+") as log,
        multiprocessing.get_context("spawn").Pool(options.workers, maxtasksperchild=CALLS_IN_A_PROCESS) as pool,
    ):
        log.seek(0)
        results = {result["name"]: result for result in map(json.loads, log) if result["seed"] == options.seed}
        missing = [name for name in names if name not in results]
        for result in pool.imap_unordered(functools.partial(check, seed=options.seed, modules=options.also), missing):
            results[result["name"]] = result
            print(json.dumps(result), file=log, flush=True)
    print(summary([results[name] for name in names]))
    return int(any(verdict(results[name]) == "false alarm" for name in names))


if __name__ == "__main__":
    sys.exit(main())
