"""A transformer in plain JAX and jaxops, whose layers are scanned and rematerialised."""

# ruff: noqa: RET504

import jax
import jax.numpy as jnp

import jaxops


def attend(layer, h):
    heads = jaxops.rms_norm(h, 1 + layer["scale"]).reshape(*h.shape[:2], 2, -1)
    return h + jaxops.dot_product_attention(heads, heads, heads, is_causal=True).reshape(h.shape)


@jax.checkpoint
def block(h, layer):
    h = attend(layer, h)
    # site: scan, checkpoint
    h = jnp.tanh(h @ layer["kernel"])
    # site: scan, checkpoint
    return h, None


@jax.jit
def embed(kernel, x):
    h = x @ kernel
    # site: jit
    return h


def sharpen(h):
    h = 2 * jnp.sin(h)
    # site: cond
    return h


def loss(params, x):
    h, _ = jax.lax.scan(block, embed(params["embedding"], x), params["layers"])
    h = jax.lax.cond(jnp.abs(x).max() > 0, sharpen, jnp.negative, h)
    # site: top level
    return ((h - x).astype(jnp.float32) ** 2).mean()


def parameters(width):
    layers = {"scale": jnp.zeros((3, width)), "kernel": jnp.zeros((3, width, width))}
    return {"embedding": jnp.zeros((width, width)), "layers": layers}
