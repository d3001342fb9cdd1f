"""Runs the planted bugs and the awkward functions through jaxops, JAX's checker and PyTorch's.

    python -m benchmarks.gradcheck.compare [--seeds 20] [--results FILE]

Each seed draws a new input. The other checkers run with their defaults on the jitted function: `check_grads` in reverse
mode, in the given dtype and again in float64, and `torch.autograd.gradcheck` in float64, as its manual asks, through a
`torch.autograd.Function` that calls the JAX rule. A function that refuses float64 gets its own dtype.
"""

import argparse
import collections
import functools
import json
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.test_util import check_grads
from torch.autograd.gradcheck import GradcheckError

from benchmarks.gradcheck.cases import BUGS, CORRECT, Case
from jaxops.gradcheck import check_gradients

CHECKERS = ["jaxops", "`check_grads`", "`check_grads`, float64", "PyTorch"]


def verdict(check) -> str:
    try:
        check()
    except (AssertionError, GradcheckError):
        return "fail"
    except Exception:
        return "error"
    return "pass"


def as_torch(f):
    """A jitted function from arrays to a list of arrays, as a PyTorch function that is differentiated by JAX."""

    @functools.cache
    def backward(count):
        def vjp(*arrays):  # PyTorch's complex gradients are the conjugates of JAX's.
            pullback = jax.vjp(f, *arrays[:count])[1]
            return [gradient.conj() for gradient in pullback([c.conj() for c in arrays[count:]])]

        return as_torch(jax.jit(vjp))

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return tuple(
                torch.from_numpy(np.array(y)) for y in f(*(t.detach().resolve_conj().numpy() for t in tensors))
            )

        @staticmethod
        def backward(ctx, *cotangents):
            return backward(len(ctx.saved_tensors))(*ctx.saved_tensors, *cotangents)

    return Wrapped.apply


def checkers(case: Case):
    """A function from a seed to every checker's verdict, which compiles the case once for the other checkers."""
    tree, order = jax.tree.structure(case.argument(0)), case.options.get("order", 1)
    f = jax.jit(lambda *leaves: jax.tree.leaves(case.f(jax.tree.unflatten(tree, leaves))))
    in_torch = as_torch(f)
    torch_check = torch.autograd.gradcheck if order == 1 else torch.autograd.gradgradcheck

    def run(seed: int) -> list[str]:
        argument = case.argument(seed)
        leaves = jax.tree.leaves(argument)
        verdicts = [check_gradients(case.f, argument, seed=seed, **case.options).status]
        verdicts.append(verdict(lambda: check_grads(f, leaves, order, modes=["rev"])))
        with jax.enable_x64(True):
            wide = [np.asarray(leaf, np.complex128 if jnp.iscomplexobj(leaf) else np.float64) for leaf in leaves]
            if verdict(lambda: jax.eval_shape(f, *wide)) != "pass":
                wide = [np.asarray(leaf) for leaf in leaves]
            verdicts.append(verdict(lambda: check_grads(f, wide, order, modes=["rev"])))
            verdicts.append(verdict(lambda: torch_check(in_torch, [torch.tensor(x, requires_grad=True) for x in wide])))
        return verdicts

    return run


def print_table(title: str, cases: list[Case], results: dict[tuple[str, int], list[str]], seeds: int) -> None:
    print(f"\n| {title} | {' | '.join(CHECKERS)} |\n|---|{'---:|' * len(CHECKERS)}")

    def row(name: str, runs: list[list[str]]) -> None:
        counts = [collections.Counter(column) for column in zip(*runs, strict=True)]
        cells = [f"{c['fail']}" + "".join(f" ({c[v]} {v})" for v in ("inconclusive", "error") if c[v]) for c in counts]
        print(f"| {name} | {' | '.join(cells)} |")

    for case in cases:
        options = "".join(f", `{key}={value}`" for key, value in case.options.items())
        row(case.name + options, [results[case.name, seed] for seed in range(seeds)])
    everything = [results[case.name, seed] for case in cases for seed in range(seeds)]
    row(f"**All {len(everything)} runs**", everything)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--results", type=Path, help="a file that keeps the verdicts, so that a run can be resumed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        # Every seed compiles the same programs.
        jax.config.update("jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir or scratch)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        with (options.results or Path(scratch, "results")).open("a+") as log:
            log.seek(0)
            results = {(name, seed): verdicts for name, seed, verdicts in map(json.loads, log)}
            for case in BUGS + CORRECT:
                missing = [seed for seed in range(options.seeds) if (case.name, seed) not in results]
                run = checkers(case) if missing else None
                for seed in missing:
                    results[case.name, seed] = run(seed)
                    print(json.dumps([case.name, seed, results[case.name, seed]]), file=log, flush=True)
    print_table("Planted bug: runs that find it", BUGS, results, options.seeds)
    print_table("Correct function: false alarms", CORRECT, results, options.seeds)


if __name__ == "__main__":
    main()
