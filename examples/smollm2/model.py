"""The transformer of SmolLM2, which is Llama's: rotary positions, shared key heads, SwiGLU and a tied embedding.

`ops` is the module `jaxops`, or the module `plain` beside this one, which has the same functions in plain JAX.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxops

Layer = dict[str, Array]
# The backward pass computes each layer again, except for attention.
POLICY = jax.checkpoint_policies.save_only_these_names("dot_product_attention")


class Config(NamedTuple):
    head_size: int
    rope_base: float
    eps: float
    longest: int  # the most positions that the model knows
    stops: tuple[int, ...]  # the tokens that end a text


class Weights(NamedTuple):
    """Matrices have the shape (outputs, inputs). The arrays of the layers are stacked along a first axis."""

    words: Array
    layers: Layer
    norm: Array


def dense(x: Array, matrix: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, matrix)


def before_attention(
    config: Config, layer: Layer, x: Array, positions: Array, ops: ModuleType = jaxops
) -> tuple[Array, Array, Array]:
    """The query, the key and the value, each of shape (batch, length, heads, features)."""
    x = ops.rms_norm(x, layer["attention_norm"], eps=config.eps)
    query, key, value = (
        dense(x, layer[name]).reshape(*x.shape[:2], -1, config.head_size) for name in ("query", "key", "value")
    )
    return ops.rope(query, positions, base=config.rope_base), ops.rope(key, positions, base=config.rope_base), value


def after_attention(config: Config, layer: Layer, x: Array, attended: Array, ops: ModuleType = jaxops) -> Array:
    x += dense(attended.reshape(*x.shape[:2], -1), layer["merge"])
    h = ops.rms_norm(x, layer["mlp_norm"], eps=config.eps)
    return x + dense(ops.silu(dense(h, layer["gate"])) * dense(h, layer["up"]), layer["down"])


def features(
    config: Config,
    weights: Weights,
    tokens: Array,
    *,
    positions: Array | None = None,
    segment_ids: Array | None = None,
    ops: ModuleType = jaxops,
) -> Array:
    """The last features of tokens of shape (batch, length). Their products with `weights.words` are the logits."""
    if positions is None:
        positions = jnp.arange(tokens.shape[1])

    def step(x: Array, layer: Layer) -> tuple[Array, None]:
        query, key, value = before_attention(config, layer, x, positions, ops)
        attended = ops.dot_product_attention(query, key, value, is_causal=True, segment_ids=segment_ids)
        return after_attention(config, layer, x, attended, ops), None

    x, _ = jax.lax.scan(jax.checkpoint(step, prevent_cse=False, policy=POLICY), weights.words[tokens], weights.layers)
    return ops.rms_norm(x, weights.norm, eps=config.eps)
