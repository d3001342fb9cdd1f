"""A residual network in Flax Linen, with its lifted transforms."""

# ruff: noqa: RET504

import flax.linen as nn
import jax
import jax.numpy as jnp


class Block(nn.Module):
    @nn.compact
    def __call__(self, skip, _):
        h = nn.Dense(skip.shape[-1])(nn.LayerNorm()(skip))
        # site: scan, checkpoint
        h = skip + nn.gelu(h) / 2
        # site: scan, checkpoint
        return h, None


class Head(nn.Module):
    @nn.compact
    def __call__(self, h):
        h = nn.Dense(h.shape[-1])(nn.tanh(h))
        # site: vmap, jit
        return h


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.Dense(x.shape[-1])(x)
        # site: top level
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        h, _ = blocks()(h, None)
        return nn.vmap(nn.jit(Head), variable_axes={"params": None}, split_rngs={"params": False})()(h)


def loss(params, x):
    return ((Network().apply(params, x) - x).astype(jnp.float32) ** 2).mean()


def parameters(width):
    return Network().init(jax.random.key(0), jnp.zeros((1, 1, width)))
