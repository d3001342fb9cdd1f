"""NVIDIA's attention kernel, as `jax.nn` reaches it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import widen
from jaxops.forward._scores import Floats, Inputs, Options

# A pytree, whose leaves are what cuDNN keeps for its backward pass.
Pullback = Callable[[Array], tuple[Floats]]


def _attend(inputs: Inputs, options: Options) -> Array:
    """cuDNN has one batch axis, a window only to the left, and a bias for every query and key."""
    *batch, queries, heads, _ = inputs.query.shape
    count, keys = math.prod(batch), inputs.key.shape[-3]
    query = inputs.query if inputs.scale is None else (widen(inputs.query) * inputs.scale).astype(options.dtype)

    def as_scores(x: Array | None) -> Array | None:
        if x is None:
            return None
        own = batch if any(size != 1 for size in x.shape[:-3]) else x.shape[:-3]
        return jnp.broadcast_to(x, (*own, x.shape[-3], queries, keys)).reshape(-1, x.shape[-3], queries, keys)

    def as_lengths(x: Array | None, most: int) -> Array | None:
        return None if x is None else jnp.clip(x.astype(jnp.int32), 0, most).reshape(count)

    out = jax.nn.dot_product_attention(
        *(x.reshape(count, *x.shape[-3:]) for x in (query, inputs.key, inputs.value)),
        *map(as_scores, (inputs.bias, inputs.mask)),
        scale=options.scale,
        is_causal=options.right == 0,
        query_seq_lengths=as_lengths(inputs.query_lengths, queries),
        key_value_seq_lengths=as_lengths(inputs.key_lengths, keys),
        local_window_size=None if options.left is None else (options.left, 0),
        implementation="cudnn",
    )
    return out.reshape(*batch, queries, heads, out.shape[-1])


def with_pullback(inputs: Inputs, options: Options) -> tuple[Array, Pullback]:
    floats = Floats(*(getattr(inputs, name) for name in Floats._fields))
    return jax.vjp(lambda floats: _attend(inputs._replace(**floats._asdict()), options), floats)


def attention(inputs: Inputs, *, options: Options) -> tuple[Array, Pullback | None]:
    odd = inputs.query.shape[-3] % 2 != 0 or inputs.key.shape[-3] % 2 != 0
    if odd and (inputs.bias is not None or inputs.mask is not None):  # cuDNN then has a result, but no gradient
        return _attend(inputs, options), None
    return with_pullback(inputs, options)
