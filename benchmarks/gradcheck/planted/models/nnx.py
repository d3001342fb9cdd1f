"""Gated layers in Flax NNX, with its own transforms."""

# ruff: noqa: RET504

import jax
import jax.numpy as jnp
from flax import nnx


class Layer(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.gate = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, skip):
        h = self.gate(self.norm(skip))
        # site: scan
        return skip + nnx.sigmoid(h) * nnx.tanh(h)


class Network(nnx.Module):
    def __init__(self, width, rngs):
        self.first = nnx.Linear(width, width, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Layer(width, nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.last = nnx.Linear(width, width, rngs=rngs)

    @nnx.remat
    def embed(self, x):
        h = self.first(x)
        # site: checkpoint
        return h

    def head(self, h):
        h = self.last(nnx.tanh(h))
        # site: cond
        return h

    @nnx.jit
    def __call__(self, x):
        h = nnx.scan(lambda layer, h: layer(h), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, self.embed(x))
        # site: jit
        return nnx.cond(jnp.abs(x).max() > 0, Network.head, lambda _, h: h, self, h)


def loss(network, x):
    return ((nnx.clone(network)(x) - x).astype(jnp.float32) ** 2).mean()


def parameters(width):
    return Network(width, nnx.Rngs(0))
