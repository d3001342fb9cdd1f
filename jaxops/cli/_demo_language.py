"""The first part of `jaxops demo`: one small language model, trained with jaxops and in plain JAX."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.cli._messages import log

_TOKENS, _WORDS, _WIDTH = 2048, 10_000, 128
_HEAD, _LAYERS, _STEPS, _RATE = 64, 2, 4, 0.05

Weights = tuple[Array, list[list[Array]], Array]


class _Layers(NamedTuple):
    norm: Callable[..., Array]
    attend: Callable[..., Array]
    gelu: Callable[..., Array]
    mean_loss: Callable[..., Array]


def _plain_loss(x: Array, w: Array, labels: Array) -> Array:
    logits = x @ w
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]).mean()


_VERSIONS = {
    "jaxops": _Layers(
        jaxops.layer_norm,
        jaxops.dot_product_attention,
        jaxops.gelu,
        partial(jaxops.linear_cross_entropy, reduce="mean"),
    ),
    "plain JAX": _Layers(
        partial(jax.nn.standardize, epsilon=1e-6), jax.nn.dot_product_attention, jax.nn.gelu, _plain_loss
    ),
}


def _loss(layers: _Layers, weights: Weights, text: Array) -> Array:
    words, blocks, head = weights
    x = words[text[:-1]]
    for *projections, merge, up, down in blocks:
        h = layers.norm(x)
        mixed = layers.attend(*((h @ w).reshape(len(x), -1, _HEAD) for w in projections), is_causal=True)
        x += mixed.reshape(x.shape) @ merge
        x += layers.gelu(layers.norm(x) @ up) @ down
    return layers.mean_loss(layers.norm(x), head, text[1:])


def _step(layers: _Layers, weights: Weights, text: Array) -> tuple[Weights, Array]:
    loss, gradient = jax.value_and_grad(partial(_loss, layers))(weights, text)
    return jax.tree.map(lambda w, g: w - _RATE * g, weights, gradient), loss


def run() -> None:
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Array:
        return jax.device_put(rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5))

    shapes = [*[(_WIDTH, _WIDTH)] * 4, (_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH)]
    first = (
        matrix(_WORDS, _WIDTH),
        [[matrix(*shape) for shape in shapes] for _ in range(_LAYERS)],
        matrix(_WIDTH, _WORDS),
    )
    text = jax.device_put((rng.zipf(1.3, _TOKENS + 1) % _WORDS).astype(np.int32))
    log.info(f"training a transformer on {_TOKENS:,} random tokens of {_WORDS:,} words, on {jax.default_backend()}")
    for name, layers in _VERSIONS.items():
        step, weights, seconds, losses = jax.jit(partial(_step, layers)).lower(first, text).compile(), first, [], []
        for _ in range(_STEPS):
            start = time.perf_counter()
            weights, loss = jax.block_until_ready(step(weights, text))
            seconds.append(time.perf_counter() - start)
            losses.append(float(loss))
        memory = step.memory_analysis()
        size = "" if memory is None else f", {memory.temp_size_in_bytes / 1e6:,.0f} MB of temporaries"
        cost = f"{1e3 * statistics.median(seconds):,.0f} ms a step{size}"
        log.info(f"  {name:<9}  loss {losses[0]:.3f} to {losses[-1]:.3f}, {cost}")
