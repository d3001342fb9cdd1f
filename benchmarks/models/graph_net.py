"""A graph net with learnt edge weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxops
from benchmarks import libraries, tuned
from benchmarks.case import matrix, normal
from benchmarks.models.stack import unrolled

CLASSES = 16


class Layers(NamedTuple):
    edge_dot: Callable
    aggregate: Callable
    sigmoid: Callable
    relu: Callable
    losses: Callable
    stack: Callable = unrolled


OURS = Layers(jaxops.edge_dot, jaxops.aggregate, jax.nn.sigmoid, jax.nn.relu, jaxops.cross_entropy)
PLAIN = Layers(libraries.plain_dot, libraries.plain_aggregate, jax.nn.sigmoid, jax.nn.relu, libraries.plain_losses)
TUNED = PLAIN._replace(edge_dot=tuned.edge_dot, aggregate=tuned.aggregate)
PEERS = [
    Layers(*passing, lambda x: x.sigmoid(), lambda x: x.relu(), libraries.peer_losses)
    for passing in [(libraries.peer_dot, libraries.peer_aggregate), (libraries.sparse_dot, libraries.sparse_aggregate)]
]


def edges(rng: np.random.Generator, nodes: int, count: int) -> np.ndarray:
    """Senders and receivers: distinct pairs in no order."""
    return np.int32(np.divmod(rng.choice(nodes**2, count, replace=False), nodes))


def arguments(rng, nodes: int, count: int, width: int = 64, depth: int = 3) -> tuple:
    """The weights, the nodes' features, the senders, the receivers and the nodes' labels."""
    weights = [matrix(rng, depth, 2, width, width), matrix(rng, width, CLASSES)]
    ends = edges(rng, nodes, count)
    return weights, normal(rng, nodes, width), *ends, rng.integers(0, CLASSES, nodes, np.int32)


def loss(layers: Layers, weights: list, x, senders, receivers, labels):
    """Each edge's weight is a gate that the features of its two ends set."""

    def layer(x, block):
        key, value = block
        gates = layers.sigmoid(layers.edge_dot(x @ key, x, senders, receivers) / x.shape[1] ** 0.5)
        means = layers.aggregate(x, senders, receivers, num_nodes=len(x), weights=gates, reduce="mean")
        return x + layers.relu(means @ value)

    blocks, head = weights
    return layers.losses(layers.stack(layer, x, blocks) @ head, labels).mean()
