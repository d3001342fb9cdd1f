"""Models in plain JAX, as they are often written by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import matrix, normal
from benchmarks.zoo.data import HEAD, Graph, Text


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


def grouped(size: Text):
    """Grouped heads over packed documents, under a checkpointed scan. The softmax and the z-loss are written out."""

    def layer(x, weights, documents):
        y = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        query = jnp.einsum("btd,kgdh->btkgh", y, weights["query"]) * HEAD**-0.5
        key, value = jnp.einsum("bsd,ckdh->cbskh", y, weights["keys"])
        scores = jnp.einsum("btkgh,bskh->bkgts", query, key, preferred_element_type=jnp.float32)
        places = jnp.arange(x.shape[1])
        seen = (places[:, None] >= places) & (documents[:, :, None] == documents[:, None, :])
        scores = jnp.where(seen[:, None, None], scores, -0.7 * np.finfo(np.float32).max)
        powers = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = jnp.einsum("bkgts,bskh->btkgh", (powers / powers.sum(-1, keepdims=True)).astype(x.dtype), value)
        x += mixed.reshape(x.shape) @ weights["merge"]
        return x + jax.nn.silu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"], None

    def loss(params, batch):
        params, body = size.cast(params), jax.checkpoint(partial(layer, documents=batch["mask"]), prevent_cse=False)
        x, _ = jax.lax.scan(body, params["words"][batch["tokens"]], params["layers"])
        logits = (jax.nn.standardize(x) @ params["head"]).astype(jnp.float32).reshape(-1, size.words)
        log_z = jax.nn.logsumexp(logits, -1)
        losses = log_z - logits[jnp.arange(len(logits)), batch["labels"].ravel()] + 1e-4 * jnp.square(log_z)
        return jnp.mean(losses, where=batch["mask"].ravel() > 0), None

    rng, width, keys = np.random.default_rng(0), size.width, size.heads // 2
    shapes = {"query": (keys, 2, width, HEAD), "keys": (2, keys, width, HEAD), "merge": (width, width)}
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    layers = {name: matrix(rng, size.layers, *shape) for name, shape in shapes.items()}
    params = {"words": normal(rng, size.words, width), "layers": layers, "head": matrix(rng, width, size.words)}
    return loss, params, size.batch()


def sage(size: Graph):
    """Each layer takes the mean of the neighbours, by `take` and an indexed sum."""

    def loss(params, batch):
        x, receivers = batch["nodes"], batch["receivers"]
        degrees = jnp.bincount(receivers, length=size.nodes).clip(1)
        for own, others in params["layers"]:
            total = jnp.zeros_like(x).at[receivers].add(jnp.take(x, batch["senders"], axis=0))
            x = jax.nn.relu(x @ own + total / degrees[:, None] @ others)
        return -jax.nn.log_softmax(x @ params["head"])[jnp.arange(size.nodes), batch["labels"]].mean(), None

    rng = np.random.default_rng(0)
    layers = [list(matrix(rng, 2, size.width, size.width)) for _ in range(3)]
    return loss, {"layers": layers, "head": matrix(rng, size.width, size.classes)}, size.batch()
