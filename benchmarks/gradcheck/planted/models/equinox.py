"""A recurrent network in Equinox, written for one example and mapped over the batch."""

# ruff: noqa: RET504

import equinox as eqx
import jax
import jax.numpy as jnp


class Network(eqx.Module):
    first: eqx.nn.Linear
    cell: eqx.nn.Linear
    norm: eqx.nn.LayerNorm

    @eqx.filter_checkpoint
    def embed(self, x):
        h = jax.vmap(self.first)(x)
        # site: vmap, jit, checkpoint
        return h

    def finish(self, h):
        h = jax.vmap(self.norm)(h)
        # site: vmap, jit, cond
        return h

    def __call__(self, x):
        def step(h, _):
            h = jax.vmap(self.cell)(jnp.tanh(h)) + inputs / 2
            # site: vmap, jit, scan
            return h, None

        inputs = self.embed(x)
        h, _ = jax.lax.scan(step, inputs, length=3)
        h = jax.lax.cond(x[0, 0] != 0, lambda h: self.finish(h), jnp.negative, h)
        # site: vmap, jit
        return h


@eqx.filter_jit
def loss(network, x):
    return ((jax.vmap(network)(x) - x).astype(jnp.float32) ** 2).mean()


def parameters(width):
    first, cell = (eqx.nn.Linear(width, width, key=key) for key in jax.random.split(jax.random.key(0)))
    return Network(first, cell, eqx.nn.LayerNorm(width))
