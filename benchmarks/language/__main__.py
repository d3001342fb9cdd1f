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
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.accelerator import difference
from benchmarks.language import transformer
from benchmarks.language.cases import Case, cases
from benchmarks.ops import ON_CPU, wait
from benchmarks.timing import figure, head, medians, row, with_gradients

# Beside the largest element. It allows for bfloat16, and for what Optax's CTC loses over 4,000 frames.
TOLERANCE = 5e-2
DEPTH = 24
# Seconds. PyTorch's threads go on spinning after its turn, which would slow the next contender.
SETTLE = 0.02


def peer_call(function: Callable, grad: np.ndarray, arguments: Sequence) -> Callable:
    def tensor(x: np.ndarray) -> torch.Tensor:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return torch.tensor(np.int64(x) if x.dtype.kind == "i" else x)
        return torch.tensor(np.float32(x), dtype=getattr(torch, x.dtype.name), requires_grad=True)

    given, tensors = tensor(grad).detach(), jax.tree.map(tensor, arguments)
    leaves = [x for x in jax.tree.leaves(tensors) if x.requires_grad]
    return lambda: torch.autograd.grad(function(*tensors), leaves, given)


def measure(case: Case, seconds: float, compile_pytorch: bool) -> list[str]:
    rng = np.random.default_rng(0)
    arguments = list(case.arguments(rng))
    out = jax.eval_shape(case.ours, *arguments)
    grad = np.asarray(rng.standard_normal(out.shape), out.dtype)
    placed = jax.device_put((grad, *arguments))
    libraries = {"ours": [case.ours], "plain": case.plain, "tokamax": case.tokamax if find_spec("tokamax") else []}
    programs = {
        (name, i): jax.jit(with_gradients(function)).lower(*placed).compile()
        for name, functions in libraries.items()
        for i, function in enumerate(functions)
    }
    contenders = {key: partial(program, *placed) for key, program in programs.items()}
    if case.plain:
        difference(contenders["ours", 0](), contenders["plain", 0](), TOLERANCE)
    if case.peer:
        torch.compiler.reset()
        peers = [case.peer, *[torch.compile(case.peer, dynamic=False)] * compile_pytorch]
        contenders |= {("peer", i): peer_call(peer, grad, arguments) for i, peer in enumerate(peers)}
    times = medians(contenders, seconds, wait, SETTLE)
    sizes = {key: program.memory_analysis().temp_size_in_bytes / 1e6 for key, program in programs.items()}

    def least(values: dict[tuple[str, int], float], library: str) -> float:
        return min((value for (name, _), value in values.items() if name == library), default=np.nan)

    ours = least(times, "ours")
    ratios = (figure(ours / least(times, library)) for library in ("plain", "peer", "tokamax"))
    return [
        figure(1e3 * ours, ",.0f" if ours > 0.1 else ".3g"),
        *ratios,
        *(figure(least(sizes, name), ",.1f") for name in libraries),
    ]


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
