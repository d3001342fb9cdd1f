"""One small causal transformer, whose four kinds of layer come from jaxops, from plain JAX or from PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen

import jaxops
from tests.ops.records import attention
from tests.ops.records._record import normal, torch

HEAD = 64


class Layers(NamedTuple):
    norm: Callable
    attend: Callable
    gelu: Callable
    losses: Callable


def flax(layer: linen.Module) -> Callable:
    """A normalisation layer as a function of its input and its parameters."""
    return lambda x, *given: layer.apply({"params": dict(zip(("scale", "bias"), given, strict=False))}, x)


OURS = Layers(jaxops.layer_norm, jaxops.dot_product_attention, jaxops.gelu, jaxops.linear_cross_entropy)
PLAIN = Layers(
    flax(linen.LayerNorm()),
    jax.nn.dot_product_attention,
    jax.nn.gelu,
    lambda x, w, labels: optax.softmax_cross_entropy_with_integer_labels(x @ w, labels),
)


def pytorch() -> Layers:
    functional = torch().nn.functional
    return Layers(
        lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias, 1e-6),
        attention.peer,
        partial(functional.gelu, approximate="tanh"),
        lambda x, w, labels: functional.cross_entropy(x.flatten(0, -2) @ w, labels.flatten(), reduction="none"),
    )


def arguments(batch: int, length: int, words: int, depth: int, width: int = 256) -> tuple:
    """The weights, the tokens and their labels."""
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return normal(rng, rows, columns) / np.float32(rows**0.5)

    def norm() -> list[np.ndarray]:
        return [np.ones(width, np.float32), np.zeros(width, np.float32)]

    def block() -> list:
        return [
            norm(),
            *(matrix(width, width) for _ in range(4)),
            norm(),
            matrix(width, 4 * width),
            matrix(4 * width, width),
        ]

    weights = [
        normal(rng, words, width),
        normal(rng, length, width),
        [block() for _ in range(depth)],
        norm(),
        matrix(width, words),
    ]
    return weights, *rng.integers(0, words, (2, batch, length), np.int32)


def loss(layers: Layers, weights: list, tokens, labels):
    words, places, blocks, last, head = weights
    x = words[tokens] + places
    for first, query, key, value, merge, second, up, down in blocks:
        h = layers.norm(x, *first)
        heads = ((h @ w).reshape(*tokens.shape, -1, HEAD) for w in (query, key, value))
        x = x + layers.attend(*heads, is_causal=True).reshape(x.shape) @ merge
        x = x + layers.gelu(layers.norm(x, *second) @ up) @ down
    return layers.losses(layers.norm(x, *last), head, labels).mean()
