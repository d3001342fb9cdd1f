"""Time the pools, convolutions, message passing and distances, and two whole steps, beside plain JAX and PyTorch.

    python -m benchmarks.vision [--only REGEX] [--seconds S] [--compile-pytorch]

Each row is the value and all the gradients. The contenders take turns, and the median counts. Times are jaxops' over
the other's, so below 1 is better. Memory is XLA's temporaries. A row fails if jaxops and plain JAX disagree.
"""

import argparse
import re
import time
from functools import partial

import jax
import numpy as np
import torch

import jaxops
from benchmarks.peers import ON_CPU, race
from benchmarks.timing import head, row, with_gradients
from benchmarks.vision.cases import cases

# Beside the largest element. It allows for TF32 products, and for a ReLU that rounding switches on in one version only.
TOLERANCE = 2e-2


def compile_times() -> str:
    """Of tracing and compiling the value and the gradients, with no cache."""
    x, kernel = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 96, 96, 16), (48, 48, 1, 16)])
    calls = {
        name: (partial(getattr(jaxops, name), window_shape=(48, 48)), x)
        for name in ("max_pool", "avg_pool", "pnorm_pool")
    }
    seconds = {}
    for name, (function, *types) in (calls | {"depthwise conv": (partial(jaxops.conv, groups=16), x, kernel)}).items():
        start = time.perf_counter()
        jax.jit(with_gradients(function)).lower(jax.eval_shape(function, *types), *types).compile()
        seconds[name] = time.perf_counter() - start
    return f"Compiling a window of 48 x 48: {', '.join(f'{name} {t:.1f} s' for name, t in seconds.items())}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="time only the rows that match; 'compiling' names the last")
    parser.add_argument("--seconds", type=float, default=2, help="the least time spent on each row")
    parser.add_argument("--compile-pytorch", action="store_true", help="also try torch.compile, which is slow to start")
    args = parser.parse_args()
    if not ON_CPU:
        torch.set_default_device("cuda")
    print(f"JAX {jax.__version__} and PyTorch {torch.__version__} on {jax.devices()[0].device_kind}\n")
    print(head(["work", "ms", "/ JAX", "/ PyTorch", "MB", "JAX's"]))
    timed = partial(race, seconds=args.seconds, tolerance=TOLERANCE, compile_pytorch=args.compile_pytorch)
    for case in cases():
        if re.search(args.only, case.title):
            found = timed(
                case.arguments(np.random.default_rng(0)), {"ours": [case.ours], "plain": case.plain}, case.peers
            )
            print(row([case.title, *found.cells(["plain", "peer"], ["plain"])]), flush=True)
    if re.search(args.only, "compiling"):
        print(f"\n{compile_times()}")


if __name__ == "__main__":
    main()
