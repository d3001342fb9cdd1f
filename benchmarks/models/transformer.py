"""A small causal transformer in the manner of GPT-2."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxops
from benchmarks import tuned
from benchmarks.case import matrix, normal
from benchmarks.libraries import flax_norm, functional, peer_attention, peer_losses, plain_losses
from benchmarks.models.stack import unrolled

HEAD = 64


class Layers(NamedTuple):
    norm: Callable
    attend: Callable
    gelu: Callable
    head_loss: Callable
    stack: Callable = unrolled


OURS = Layers(
    jaxops.layer_norm,
    jaxops.dot_product_attention,
    jaxops.gelu,
    lambda *arrays: jaxops.linear_cross_entropy(*arrays, reduce="mean"),
)
PLAIN = Layers(
    flax_norm("LayerNorm"),
    jax.nn.dot_product_attention,
    jax.nn.gelu,
    lambda x, w, labels: plain_losses(x @ w, labels).mean(),
)
TUNED = PLAIN._replace(norm=tuned.normalising(PLAIN.norm), attend=tuned.attention, head_loss=tuned.head_loss)
PEERS = [
    Layers(
        lambda x, scale, bias: functional().layer_norm(x, scale.shape, scale, bias, 1e-6),
        peer_attention,
        lambda x: functional().gelu(x, approximate="tanh"),
        lambda x, w, labels: peer_losses(x.flatten(0, -2) @ w, labels.flatten()).mean(),
    )
]


def arguments(rng, batch: int, length: int, words: int, depth: int, width: int = 256, stacked: bool = False) -> tuple:
    """The weights, the tokens and their labels."""

    def norm() -> list[np.ndarray]:
        return [np.ones(width, np.float32), np.zeros(width, np.float32)]

    def block() -> list:
        attention = matrix(rng, 4, width, width)
        return [norm(), *attention, norm(), matrix(rng, width, 4 * width), matrix(rng, 4 * width, width)]

    tables, blocks = (normal(rng, words, width), normal(rng, length, width)), [block() for _ in range(depth)]
    blocks = jax.tree.map(lambda *arrays: np.stack(arrays), *blocks) if stacked else blocks
    return [*tables, blocks, norm(), matrix(rng, width, words)], *rng.integers(0, words, (2, batch, length), np.int32)


def loss(layers: Layers, weights: list, tokens, labels):
    def layer(x, block):
        first, query, key, value, merge, second, up, down = block
        h = layers.norm(x, *first)
        heads = ((h @ w).reshape(*tokens.shape, -1, HEAD) for w in (query, key, value))
        x = x + layers.attend(*heads, is_causal=True).reshape(x.shape) @ merge
        return x + layers.gelu(layers.norm(x, *second) @ up) @ down

    words, places, blocks, last, head = weights
    return layers.head_loss(layers.norm(layers.stack(layer, words[tokens] + places, blocks), *last), head, labels)
