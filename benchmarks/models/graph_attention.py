"""Attention over the incoming edges of each node."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import tuned
from benchmarks.case import matrix, normal
from benchmarks.libraries import plain_aggregate, plain_dot
from benchmarks.models.stack import unrolled

WIDTH = 64


class Layers(NamedTuple):
    edge_dot: Callable
    aggregate: Callable
    softmax: Callable
    stack: Callable = unrolled


def _plain_softmax(scores, ids, n):
    terms = jnp.exp(scores - jax.ops.segment_max(jax.lax.stop_gradient(scores), ids, n)[ids])
    return terms / jax.ops.segment_sum(terms, ids, n)[ids]


OURS = Layers(jaxops.edge_dot, jaxops.aggregate, jaxops.segment_softmax)
PLAIN = Layers(plain_dot, plain_aggregate, _plain_softmax)
TUNED = Layers(tuned.edge_dot, tuned.aggregate, _plain_softmax)
PEERS = []


def arguments(rng, nodes: int, count: int, depth: int = 3) -> tuple:
    """The weights, the nodes' features, the senders and the receivers."""
    weights = matrix(rng, depth, WIDTH, WIDTH)
    return weights, normal(rng, nodes, WIDTH), *rng.integers(0, nodes, (2, count), np.int32)


def loss(layers: Layers, weights, x, senders, receivers):
    def layer(x, w):
        sent = x @ w
        shares = layers.softmax(layers.edge_dot(sent, x, senders, receivers) / WIDTH, receivers, len(x))
        return x + jnp.tanh(layers.aggregate(sent, senders, receivers, weights=shares, num_nodes=len(x)))

    return jnp.square(layers.stack(layer, x, weights)).mean()
