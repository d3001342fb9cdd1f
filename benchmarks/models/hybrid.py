"""A hybrid in the manner of Qwen3-Next: three layers of the gated delta rule, one of attention, and experts in each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks import tuned
from benchmarks.case import matrix, normal
from benchmarks.libraries import flax_norm, plain_losses
from benchmarks.models.stack import scanned
from benchmarks.plain import experts, linear_attention

DELTA_LAYERS, TAPS = 3, 4
GROUP = 2  # the heads of values for each head of keys in the delta rule, and those of queries in attention
BALANCE = 0.01  # the weight of the balance loss


def _first(op: Callable) -> Callable:
    return lambda *arrays: op(*arrays)[0]


def _shifted_conv(x, kernel):
    seen = jnp.pad(x, [(0, 0), (TAPS - 1, 0), (0, 0)])
    return sum(tap * seen[:, i : i + x.shape[1]] for i, tap in enumerate(kernel))


class Layers(NamedTuple):
    norm: Callable
    unit: Callable
    silu: Callable
    conv: Callable
    delta_rule: Callable
    attend: Callable
    mix: Callable
    head_loss: Callable
    stack: Callable = scanned


OURS = Layers(
    jaxops.rms_norm,
    jaxops.l2_normalize,
    jaxops.silu,
    _first(jaxops.causal_conv),
    _first(jaxops.delta_rule),
    jaxops.dot_product_attention,
    jaxops.mixture_of_experts,
    partial(jaxops.linear_cross_entropy, transposed=True, reduce="mean"),
)
PLAIN = Layers(
    flax_norm("RMSNorm"),
    lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True)),
    jax.nn.silu,
    _shifted_conv,
    linear_attention.recurrent,
    jax.nn.dot_product_attention,
    experts.ragged,
    lambda x, w, labels: plain_losses(x @ w.T, labels).mean(),
)
TUNED = PLAIN._replace(
    delta_rule=linear_attention.for_the_backend,
    attend=tuned.attention,
    mix=experts.padded,
    head_loss=partial(tuned.head_loss, transposed=True),
)


class Sizes(NamedTuple):
    words: int = 4096
    width: int = 256
    head: int = 64  # features
    experts: int = 16
    hidden: int = 256  # of an expert
    top: int = 2


def arguments(rng, batch: int, length: int, sizes: Sizes) -> tuple:
    """Random weights, tokens and their labels. The layers of a kind are stacked."""
    words, width, head, count, hidden, _ = sizes
    heads, mixed = width // head, width + 2 * width // GROUP

    def layers(depth, **own):
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        dense = {"qkv": mixed, "merge": width, "router": count} | own
        return {
            **{name: matrix(rng, depth, count, *shape) for name, shape in shapes.items()},
            **{name: matrix(rng, depth, width, outputs).mT for name, outputs in dense.items()},
            **{name: np.ones((depth, width), np.float32) for name in ("first", "second")},
        }

    delta = layers(DELTA_LAYERS, output_gate=width, step=2 * heads) | {
        "kernel": matrix(rng, DELTA_LAYERS, TAPS, mixed),
        "log_rate": np.linspace([-4] * DELTA_LAYERS, 0, heads, axis=1, dtype=np.float32),
        "head_scale": np.ones((DELTA_LAYERS, head), np.float32),
    }
    weights = [normal(rng, words, width), delta, layers(1), np.ones(width, np.float32), matrix(rng, width, words).mT]
    return weights, *rng.integers(0, words, (2, batch, length), np.int32)


def _dense(x, w):
    """`w` has the shape (outputs, inputs), as in the model's own file."""
    return jnp.einsum("...i,oi->...o", x, w)


def _wide(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _heads(x, sizes: Sizes):
    """Two arrays with the fewer heads, and one with all of them."""
    groups = sizes.width // sizes.head // GROUP
    return jnp.split(x.reshape(*x.shape[:2], -1, sizes.head), [groups, 2 * groups], 2)


def _delta(layers: Layers, sizes: Sizes, h, w: dict):
    query, key, value = _heads(layers.silu(layers.conv(_dense(h, w["qkv"]), w["kernel"])), sizes)
    beta, dt = jnp.split(_wide(_dense(h, w["step"])), 2, -1)
    log_decay = -jnp.exp(w["log_rate"]) * jax.nn.softplus(dt)
    y = layers.delta_rule(layers.unit(query), layers.unit(key), value, jax.nn.sigmoid(beta), log_decay)
    return layers.norm(y, w["head_scale"]).reshape(h.shape) * layers.silu(_dense(h, w["output_gate"]))


def _attention(layers: Layers, sizes: Sizes, h, w: dict):
    """It has no positions, as in Kimi Linear: the layers before it know the order."""
    key, value, query = _heads(_dense(h, w["qkv"]), sizes)
    return layers.attend(query, key, value, is_causal=True).reshape(h.shape)


def _experts(layers: Layers, sizes: Sizes, h, w: dict):
    """Their output, and each sequence's balance loss (Fedus et al., 2022), which is 1 if the loads are even."""
    chances = jax.nn.softmax(_wide(_dense(h, w["router"])))
    top, chosen = lax.top_k(chances, sizes.top)
    loads = jax.nn.one_hot(chosen, sizes.experts, dtype=chances.dtype).mean((1, 2))
    y = layers.mix(h, chosen, (top / top.sum(-1, keepdims=True)).astype(h.dtype), w["gate"], w["up"], w["down"])
    return y, sizes.experts * (loads * chances.mean(1)).sum(-1)


def loss(layers: Layers, sizes: Sizes, weights: list, tokens, labels):
    def layer(mixer, carry, w):
        x, balance = carry
        x = x + _dense(mixer(layers, sizes, layers.norm(x, w["first"]), w), w["merge"])
        y, own = _experts(layers, sizes, layers.norm(x, w["second"]), w)
        return x + y, balance + own

    words, delta, attention, last, head = weights
    carry = words[tokens], _wide(jnp.zeros(len(tokens), words.dtype))
    x, balance = layers.stack(partial(layer, _attention), layers.stack(partial(layer, _delta), carry, delta), attention)
    return layers.head_loss(layers.norm(x, last), head, labels) + BALANCE * balance.mean()
