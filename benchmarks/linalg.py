"""Time the linear algebra beside plain JAX, on ordinary matrices in float32.

    python -m benchmarks.linalg [--only REGEX] [--seconds S]

The contenders take turns, and the median counts. Ratios are jaxops' time over plain JAX's, so below 1 is better. Plain
JAX is `jnp.linalg`'s `det` and `slogdet`, and else a few lines on its `eigh` or `svd`: `jax.scipy.linalg`'s `sqrtm` and
`polar` have no gradient. A row fails if the values disagree. On a busy machine set OPENBLAS_NUM_THREADS=1: LAPACK's
threads spin, and can take a hundred times as long.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.accelerator import difference
from benchmarks.timing import figure, head, medians, row, summary, with_gradients
from tests.ops.records.linalg import definite, plain_function, plain_polar, regular

# How many matrices, of how many rows.
SIZES = [(16384, 2), (16384, 3), (2048, 8), (32, 64), (1, 512)]
# Ours, plain JAX's and their matrices.
OPS = {
    "det": (jaxops.det, jnp.linalg.det, regular),
    "slogdet": (lambda a: jaxops.slogdet(a).logabsdet, lambda a: jnp.linalg.slogdet(a).logabsdet, regular),
    "matrix_function": (partial(jaxops.matrix_function, f=jnp.log), partial(plain_function, f=jnp.log), definite),
    "sqrtm": (jaxops.sqrtm, partial(plain_function, f=jnp.sqrt), definite),
    "polar": (jaxops.polar, plain_polar, regular),
}


def race(ours: Callable, plain: Callable, arguments: tuple, seconds: float) -> dict[str, float]:
    programs = {"ours": jax.jit(ours), "plain": jax.jit(plain)}
    return medians({name: partial(f.lower(*arguments).compile(), *arguments) for name, f in programs.items()}, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="time only the rows that match")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on each measurement")
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print(head(["work", "value, ms", "/ JAX", "with gradient, ms", "/ JAX"]))
    ratios: dict[str, dict[str, float]] = {"The value": {}, "With the gradient": {}}
    for name, (ours, plain, matrices) in OPS.items():
        for count, n in SIZES:
            if not re.search(args.only, title := f"{name}, {count:,} of {n} x {n}"):
                continue
            a = jnp.asarray(matrices(np.random.default_rng(0), count, n))
            out = jax.jit(ours)(a)
            difference(out, jax.jit(plain)(a), 1e-3)
            cells = [title]
            both = with_gradients(ours), with_gradients(plain), (out, a)
            for found, contest in zip(ratios.values(), [(ours, plain, (a,)), both], strict=True):
                times = race(*contest, args.seconds)
                found[title] = times["ours"] / times["plain"]
                cells += [f"{1e3 * times['ours']:.3g}", figure(found[title])]
            print(row(cells), flush=True)
    print("", *(summary(what, found) for what, found in ratios.items()), sep="\n")


if __name__ == "__main__":
    main()
