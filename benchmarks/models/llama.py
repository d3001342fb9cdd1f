"""A transformer of SmolLM2-135M's shape: rotary positions, shared key heads, SwiGLU and tied embeddings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import tuned
from benchmarks.case import matrix, normal
from benchmarks.libraries import flax_norm, plain_losses
from benchmarks.models.stack import scanned

HEAD, GROUP = 64, 3  # the features of a head, and the query heads for each key head
BASE = 1e5  # of the rotary positions


def _rotated(x):
    """The cosines and the sines are a constant table."""
    angles = np.arange(x.shape[1])[:, None, None] * BASE ** -np.linspace(0, 1, HEAD // 2, endpoint=False)
    cos, sin = (f(angles).astype(jnp.promote_types(x.dtype, jnp.float32)) for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class Layers(NamedTuple):
    norm: Callable
    rotate: Callable
    attend: Callable
    silu: Callable
    head_loss: Callable
    stack: Callable = scanned


OURS = Layers(
    jaxops.rms_norm,
    lambda x: jaxops.rope(x, jnp.arange(x.shape[1]), base=BASE),
    jaxops.dot_product_attention,
    jaxops.silu,
    lambda *arrays: jaxops.linear_cross_entropy(*arrays, transposed=True, reduce="mean"),
)
PLAIN = Layers(
    flax_norm("RMSNorm"),
    _rotated,
    jax.nn.dot_product_attention,
    jax.nn.silu,
    lambda x, w, labels: plain_losses(x @ w.T, labels).mean(),
)
TUNED = PLAIN._replace(
    norm=tuned.normalising(PLAIN.norm), attend=tuned.attention, head_loss=partial(tuned.head_loss, transposed=True)
)
PEERS = []


def arguments(rng, length: int, words: int = 49_152, depth: int = 30, width: int = 576) -> tuple:
    """Random weights, one sequence of tokens and their labels."""
    hidden, scales = width * 8 // 3, np.ones((depth, width), np.float32)
    shapes = [(width, n) for n in (width, width // GROUP, width // GROUP, width, hidden, hidden)] + [(hidden, width)]
    blocks = [scales, scales, *(matrix(rng, depth, *shape).mT for shape in shapes)]
    return [normal(rng, words, width) / 16, blocks, scales[0]], *rng.integers(0, words, (2, 1, length), np.int32)


def _dense(x, w):
    """`w` has the shape (outputs, inputs), as in the model's own file. On a CPU its gradient is then faster."""
    return jnp.einsum("...i,oi->...o", x, w)


def loss(layers: Layers, weights: list, tokens, labels):
    def layer(x, block):
        first, second, query, key, value, merge, gate, up, down = block
        h = layers.norm(x, first)
        q, k, v = (_dense(h, w).reshape(*tokens.shape, -1, HEAD) for w in (query, key, value))
        attended = layers.attend(layers.rotate(q), layers.rotate(k), v, is_causal=True)
        x = x + _dense(attended.reshape(x.shape), merge)
        h = layers.norm(x, second)
        return x + _dense(layers.silu(_dense(h, gate)) * _dense(h, up), down)

    words, blocks, last = weights
    return layers.head_loss(layers.norm(layers.stack(layer, words[tokens], blocks), last), words, labels)
