"""Time the language ops and a transformer's step beside plain JAX, PyTorch and, if it is installed, Tokamax.

    python -m benchmarks.language [--only REGEX] [--seconds S] [--compile-pytorch]

Each row is the value and all the gradients. The contenders take turns, and the median counts. Times are jaxops' over
the other's, so below 1 is better. Memory is XLA's temporaries. A row fails if jaxops and plain JAX disagree.
"""

import argparse
import re
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import jax
import numpy as np
import torch

from benchmarks.language import transformer
from benchmarks.language.cases import Case, cases
from benchmarks.peers import ON_CPU, race
from benchmarks.timing import head, row

# Beside the largest element. It allows for bfloat16, and for what Optax's CTC loses over 4,000 frames.
TOLERANCE = 5e-2
DEPTH = 24


def measure(case: Case, seconds: float, compile_pytorch: bool) -> list[str]:
    libraries = {"ours": [case.ours], "plain": case.plain, "tokamax": case.tokamax if find_spec("tokamax") else []}
    arguments, peers = case.arguments(np.random.default_rng(0)), [case.peer] if case.peer else []
    found = race(arguments, libraries, peers, seconds=seconds, tolerance=TOLERANCE, compile_pytorch=compile_pytorch)
    return found.cells(["plain", "peer", "tokamax"], ["plain", "tokamax"])


def compile_times() -> str:
    """Of tracing and compiling a deep step, with no cache."""
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), transformer.arguments(1, 2048, 32_000, DEPTH)
    )
    samples = {transformer.OURS: [], transformer.PLAIN: []}
    for _ in range(3):
        for layers, found in samples.items():
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(jax.value_and_grad(partial(transformer.loss, layers))).lower(*types).compile()
            found.append(time.perf_counter() - start)
    ours, plain = map(statistics.median, samples.values())
    return f"Compiling {DEPTH} layers: {ours:.1f} s, against {plain:.1f} s in plain JAX ({ours / plain:.2f})."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="time only the rows that match; 'compiling' names the last")
    parser.add_argument("--seconds", type=float, default=2, help="the least time spent on each row")
    parser.add_argument("--compile-pytorch", action="store_true", help="also try torch.compile, which is slow to start")
    args = parser.parse_args()
    del sys.argv[1:]  # or Tokamax would parse them too
    if not ON_CPU:
        torch.set_default_device("cuda")
    print(f"JAX {jax.__version__} and PyTorch {torch.__version__} on {jax.devices()[0].device_kind}\n")
    print(head(["work", "ms", "/ JAX", "/ PyTorch", "/ Tokamax", "MB", "JAX's", "Tokamax's"]))
    for case in cases():
        if re.search(args.only, case.title):
            print(row([case.title, *measure(case, args.seconds, args.compile_pytorch)]), flush=True)
    if re.search(args.only, "compiling"):
        print(f"\n{compile_times()}")


if __name__ == "__main__":
    main()
