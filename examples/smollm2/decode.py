"""Decoding with a cache of keys and values.

One compiled layer serves all the layers in turn. A `scan` would copy each layer's weights and cache out of their
stacks, which costs a single token more than its products do.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops
from examples.smollm2.model import Config, Layer, Weights, after_attention, before_attention, dense


class Cache(NamedTuple):
    """That of one layer. Both arrays have the shape (batch, size, key heads, features)."""

    keys: Array
    values: Array


@partial(jax.jit, static_argnames="config", donate_argnames="cache")
def extend(config: Config, layer: Layer, cache: Cache, x: Array, offset: int) -> tuple[Array, Cache]:
    """Run a layer on tokens that follow the `offset` tokens in its cache, and add them to the cache in place."""
    positions = offset + jnp.arange(x.shape[1])
    query, key, value = before_attention(config, layer, x, positions)
    keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, key.astype(cache.keys.dtype), offset, 1)
    values = jax.lax.dynamic_update_slice_in_dim(cache.values, value.astype(cache.values.dtype), offset, 1)
    # The causal flag also hides the empty part of the cache, and attention does not read that part.
    attended = jaxops.dot_product_attention(query, keys, values, is_causal=True, query_offset=offset)
    return after_attention(config, layer, x, attended), Cache(keys, values)


@partial(jax.jit, static_argnames=("config", "temperature"))
def _next_tokens(config: Config, words: Array, norm: Array, x: Array, temperature: float | None, key: Array) -> Array:
    logits = dense(jaxops.rms_norm(x, norm, eps=config.eps), words)
    return logits.argmax(-1) if temperature is None else jax.random.categorical(key, logits / temperature)


def decode(
    config: Config,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    count: int,
    *,
    size: int,
    dtype: DTypeLike = jnp.float32,
    temperature: float | None = None,
    seed: int = 0,
) -> Iterator[np.ndarray]:
    """Yield `count` times the next token for each of some prompts of one length. Without a temperature it is greedy.

    Args:
        size, dtype: The tokens that the cache can hold, and its dtype.
    """
    tokens, offset = np.array(prompts, np.int32), 0
    batch, length = tokens.shape
    if not length:
        raise ValueError("the prompt has no tokens")
    if length + count > size:
        raise ValueError(f"a prompt of {length:,} tokens and {count:,} new tokens do not fit in a cache of {size:,}")
    layers = [dict(zip(weights.layers, own, strict=True)) for own in zip(*weights.layers.values(), strict=True)]
    shape = batch, size, len(layers[0]["key"]) // config.head_size, config.head_size
    caches = [Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in layers]
    for key in jax.random.split(jax.random.key(seed), count):
        x = weights.words[tokens]
        for index, layer in enumerate(layers):
            x, caches[index] = extend(config, layer, caches[index], x, offset)
        offset += tokens.shape[1]
        tokens = np.asarray(_next_tokens(config, weights.words, weights.norm, x[:, -1:], temperature, key))
        yield tokens[:, 0]
