"""One graph net with learnt edge weights, whose layers come from jaxops, from plain JAX or from PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxops
from tests.ops.records import graph
from tests.ops.records._record import normal

CLASSES = 16


class Layers(NamedTuple):
    edge_dot: Callable
    aggregate: Callable
    sigmoid: Callable
    relu: Callable
    losses: Callable


OURS = Layers(jaxops.edge_dot, jaxops.aggregate, jax.nn.sigmoid, jax.nn.relu, jaxops.cross_entropy)
PLAIN = Layers(
    graph.plain_dot, graph.plain_aggregate, jax.nn.sigmoid, jax.nn.relu, optax.softmax_cross_entropy_with_integer_labels
)


def edges(rng: np.random.Generator, nodes: int, count: int) -> np.ndarray:
    """Senders and receivers: distinct pairs in no order."""
    return np.int32(np.divmod(rng.choice(nodes**2, count, replace=False), nodes))


def arguments(nodes: int, count: int, width: int = 64, depth: int = 3) -> tuple:
    """The weights, the nodes' features, the senders, the receivers and the nodes' labels."""
    rng = np.random.default_rng(0)
    weights = [[normal(rng, width, width) / np.float32(width**0.5) for _ in range(2)] for _ in range(depth)]
    weights = [weights, normal(rng, width, CLASSES) / np.float32(width**0.5)]
    ends = edges(rng, nodes, count)
    return weights, normal(rng, nodes, width), *ends, rng.integers(0, CLASSES, nodes, np.int32)


def loss(layers: Layers, weights: list, x, senders, receivers, labels):
    """Each edge's weight is a gate that the features of its two ends set."""
    blocks, head = weights
    for key, value in blocks:
        gates = layers.sigmoid(layers.edge_dot(x @ key, x, senders, receivers) / x.shape[1] ** 0.5)
        x = x + layers.relu(
            layers.aggregate(x, senders, receivers, num_nodes=len(x), weights=gates, reduce="mean") @ value
        )
    return layers.losses(x @ head, labels).mean()
