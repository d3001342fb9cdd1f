"""Models in plain JAX, as they are often written by hand."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import matrix
from benchmarks.zoo.data import HEAD, Text


def decoder(size: Text, *, added=False):
    """Each layer makes its causal mask anew, and either selects -inf by it or adds -1e9."""

    def attend(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / HEAD**0.5
        seen = jnp.tril(jnp.ones(scores.shape[-2:], bool))
        scores = scores + (1 - seen) * -1e9 if added else jnp.where(seen, scores, -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)

    def loss(params, batch):
        x = params["words"][batch["tokens"]]
        for *projections, merge, up, down in params["blocks"]:
            y = jax.nn.standardize(x)
            x += attend(*((y @ w).reshape(*x.shape[:2], -1, HEAD) for w in projections)).reshape(x.shape) @ merge
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        logs = jax.nn.log_softmax(jax.nn.standardize(x) @ params["words"].T)
        return -jnp.take_along_axis(logs, batch["labels"][..., None], -1).mean(), None

    rng, width = np.random.default_rng(0), size.width
    shapes = [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)]
    blocks = [[matrix(rng, *shape) for shape in shapes] for _ in range(size.layers)]
    return loss, {"words": matrix(rng, size.words, width), "blocks": blocks}, size.batch()
