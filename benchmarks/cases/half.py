"""What an accelerator spends its time on, in bfloat16: attention, the head, and a transformer's step."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import machine, tuned
from benchmarks.case import Case, matrix, normal
from benchmarks.libraries import plain_losses
from benchmarks.models import transformer

_FEATURES = 128


def _length(elements: int) -> int:
    """2,048 at the size that an accelerator is timed at."""
    return 2 ** (elements.bit_length() // 2 - 2)


def _half(tree: object) -> object:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


def _fused(*arrays, **options):
    """Bare cuDNN, on a device that has it."""
    return jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn" if machine.is_nvidia() else "xla")


def _attention(label: str, group: int = 1, window: bool = False, padded: bool = False, **ours: object) -> Case:
    def inputs(rng, elements):
        length = _length(elements)
        heads = group * max(elements // (4 * length * _FEATURES * group), 1)
        arrays = [normal(rng, 4, length, count, _FEATURES) for count in (heads, heads // group, heads // group)]
        options = {"is_causal": True} | ({"local_window_size": (length // 4, 0)} if window else {})
        names = ("query_seq_lengths", "key_value_seq_lengths") if padded else ()
        return _half(arrays), options | dict.fromkeys(names, np.int32([1, 2, 3, 4]) * (length // 4))

    forms = partial(jaxops.dot_product_attention, **ours), jax.nn.dot_product_attention
    return Case(f"attention in bfloat16, {label}", "half-attention", inputs, *forms, tuned=_fused)


def _head(label: str, reduce: str | None) -> Case:
    def inputs(rng, elements):
        width = _length(elements)
        arrays = normal(rng, 4 * width, width), matrix(rng, width, 32 * width)
        return [*_half(arrays), rng.integers(0, 32 * width, 4 * width, np.int32)], {}

    def plain(x, w, labels):
        losses = plain_losses((x @ w).astype(jnp.float32), labels)
        return losses.mean() if reduce else losses

    ours, best = partial(jaxops.linear_cross_entropy, reduce=reduce), tuned.head_loss if reduce else None
    return Case(f"head in bfloat16, {label}", "half-head", inputs, ours, plain, tuned=best)


def _step() -> Case:
    def inputs(rng, elements):
        length = _length(elements)
        weights, *batch = transformer.arguments(rng, 4, length, 16 * length, depth=2, width=768)
        return [_half(weights), *batch], {}

    forms = transformer.OURS, transformer.PLAIN, transformer.PLAIN._replace(attend=_fused)
    ours, plain, best = (partial(transformer.loss, layers) for layers in forms)
    return Case("transformer in bfloat16", "half-step", inputs, ours, plain, tuned=best)


def cases() -> Iterator[Case]:
    yield _attention("causal")
    yield _attention("grouped heads", group=4)
    yield _attention("window", window=True)
    yield _attention("lengths", padded=True)
    yield _attention("causal, by tiles", implementation="xla")
    yield from (_head("mean", "mean"), _head("for each row", None), _step())
