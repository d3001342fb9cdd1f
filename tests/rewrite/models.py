"""Small functions in plain JAX, each with one pattern."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def normal(*shape, dtype=jnp.float32, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def causal(length):
    return jnp.tril(jnp.ones((length, length), bool))


def attend(q, k, v, mask=None, fill=-jnp.inf):
    """On arrays of shape (..., length, heads, features). It is causal unless there is a mask."""
    scores = jnp.einsum("...thd,...shd->...hts", q, k) / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(causal(q.shape[-3]) if mask is None else mask, scores, fill))
    return jnp.einsum("...hts,...shd->...thd", weights, v)


def layer(x, w, mask=None):
    return x + attend(x @ w, x, jnp.sin(x), mask)


def loss(x, w, y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean()


def model(x, w, table, y):
    return loss(layer(x, w).mean(-2), table, y)


def arguments(batch=4, length=6, classes=9):
    labels = np.random.default_rng(0).integers(0, classes, (batch, length))
    return normal(batch, length, 2, 4), normal(4, 4), normal(4, classes), jnp.asarray(labels, jnp.int32)
