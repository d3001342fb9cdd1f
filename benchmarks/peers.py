"""Times a piece of work in jaxops, in plain JAX and in other libraries, side by side."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.accelerator import difference
from benchmarks.timing import figure, medians, with_gradients

# PyTorch shares the accelerator, so JAX must not claim its memory up front.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
ON_CPU = jax.default_backend() == "cpu"
# Seconds. PyTorch's threads go on spinning after its turn, which would slow the next contender.
SETTLE = 0.02


def wait(result: object) -> None:
    jax.block_until_ready(result)
    if not ON_CPU:
        torch.cuda.synchronize()


def peer_call(function: Callable, grad: np.ndarray | None, arguments: Sequence) -> Callable:
    """A call of a PyTorch function on copies of the arguments: with its gradients, if there is a `grad`."""

    def tensor(x: np.ndarray) -> torch.Tensor:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return torch.tensor(np.int64(x) if x.dtype.kind == "i" else x)
        return torch.tensor(np.float32(x), dtype=getattr(torch, x.dtype.name), requires_grad=grad is not None)

    tensors = jax.tree.map(tensor, list(arguments))
    if grad is None:
        return lambda: function(*tensors)
    given, leaves = tensor(grad).detach(), [x for x in jax.tree.leaves(tensors) if x.requires_grad]
    # PyTorch may return a gradient as a view of one value; the others have to write theirs out.
    return lambda: [
        g.contiguous() if 0 in g.stride() else g for g in torch.autograd.grad(function(*tensors), leaves, given)
    ]


class Race(NamedTuple):
    """By library, the seconds of its fastest form, and XLA's temporary MB for its leanest."""

    seconds: dict[str, float]
    memory: dict[str, float]

    def cells(self, rivals: Sequence[str], in_jax: Sequence[str]) -> list[str]:
        """Our milliseconds, our time over that of each rival, and the memory of ours and of those in JAX."""
        ours = self.seconds["ours"]
        return [
            figure(1e3 * ours, ",.0f" if ours > 0.1 else ".3g"),
            *(figure(ours / self.seconds.get(name, np.nan)) for name in rivals),
            *(figure(self.memory.get(name, np.nan), ",.1f") for name in ("ours", *in_jax)),
        ]


def race(
    arguments: Sequence,
    libraries: dict[str, Sequence[Callable]],
    peers: Sequence[Callable],
    *,
    seconds: float,
    tolerance: float,
    compile_pytorch: bool,
) -> Race:
    """Time the value and the gradients. `libraries` are in JAX, where "ours" must agree with "plain"."""
    out = jax.eval_shape(libraries["ours"][0], *arguments)
    grad = np.asarray(np.random.default_rng(1).standard_normal(out.shape), out.dtype)
    placed = jax.device_put((grad, *arguments))
    programs = {
        (name, i): jax.jit(with_gradients(function)).lower(*placed).compile()
        for name, functions in libraries.items()
        for i, function in enumerate(functions)
    }
    contenders = {key: partial(program, *placed) for key, program in programs.items()}
    if libraries["plain"]:
        difference(contenders["ours", 0](), contenders["plain", 0](), tolerance)
    torch.compiler.reset()
    peers = [*peers, *(torch.compile(peer, dynamic=False) for peer in peers[:compile_pytorch])]
    contenders |= {("peer", i): peer_call(peer, grad, arguments) for i, peer in enumerate(peers)}

    def least(values: dict[tuple[str, int], float]) -> dict[str, float]:
        return {name: min(value for (own, _), value in values.items() if own == name) for name, _ in values}

    sizes = {key: program.memory_analysis().temp_size_in_bytes / 1e6 for key, program in programs.items()}
    return Race(least(medians(contenders, seconds, wait, SETTLE)), least(sizes))
