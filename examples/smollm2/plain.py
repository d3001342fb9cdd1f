"""The ops that these examples use, in plain JAX and with only the options that they use. They hold all the logits."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import Array

silu = jax.nn.silu
log_sigmoid = jax.nn.log_sigmoid


def rms_norm(x: Array, scale: Array, *, eps: float) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * scale


def rope(x: Array, positions: Array, *, base: float) -> Array:
    a, b = jnp.split(x, 2, -1)
    angles = positions[..., None, None] * base ** -jnp.linspace(0, 1, a.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def dot_product_attention(
    query: Array, key: Array, value: Array, *, is_causal: bool, segment_ids: Array | None
) -> Array:
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=is_causal)


def _log_probs(x: Array, w: Array, transposed: bool, temperature: float = 1.0) -> Array:
    return jax.nn.log_softmax(x @ (w.T if transposed else w) / temperature)


def linear_log_probs(x: Array, w: Array, labels: Array, *, transposed: bool) -> SimpleNamespace:
    every = _log_probs(x, w, transposed)
    own, entropy = jnp.take_along_axis(every, labels[..., None], -1)[..., 0], -(jnp.exp(every) * every).sum(-1)
    return SimpleNamespace(log_probs=jnp.where(labels >= 0, own, 0), entropy=jnp.where(labels >= 0, entropy, 0))


def linear_divergence(
    x: Array, w: Array, teacher_x: Array, teacher_w: Array, *, temperature: float, reduce: str, transposed: bool
) -> Array:
    student, teacher = (_log_probs(*pair, transposed, temperature) for pair in ((x, w), (teacher_x, teacher_w)))
    return getattr(jnp, reduce)((jnp.exp(teacher) * (teacher - student)).sum(-1))
