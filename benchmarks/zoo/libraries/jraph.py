"""jraph's graph networks, with Haiku's layers inside them as in its examples. Each classifies the nodes."""

from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import jraph
import optax

from benchmarks.zoo.data import Graph


def _classifier(size: Graph, layers: int, layer: Callable):
    @hk.without_apply_rng
    @hk.transform
    def model(batch):
        counts = jnp.array([size.nodes]), jnp.array([size.edges])
        graph = jraph.GraphsTuple(batch["nodes"], None, batch["receivers"], batch["senders"], None, *counts)
        for _ in range(layers):
            graph = layer()(graph)
        return hk.Linear(size.classes)(graph.nodes)

    def loss(params, batch):
        logits = model.apply(params, batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses.mean(), (logits.argmax(-1) == batch["labels"]).mean()

    batch = size.batch()
    return loss, jax.jit(model.init)(jax.random.key(0), batch), batch


def gcn(size: Graph):
    def update(nodes):
        return jax.nn.relu(hk.Linear(size.width)(nodes))

    return _classifier(size, 3, lambda: jraph.GraphConvolution(update, add_self_edges=True))


def gat(size: Graph):
    def logits(sent, received, edges):
        return jax.nn.leaky_relu(hk.Linear(1)(jnp.concatenate([sent, received], -1)))

    return _classifier(size, 2, lambda: jraph.GAT(hk.Linear(size.width), logits))


def graph_network(size: Graph):
    """An MLP makes each message, so the messages have to be stored."""

    @jraph.concatenated_args
    def update(features):
        return hk.nets.MLP([size.width] * 2)(features)

    return _classifier(size, 2, lambda: jraph.GraphNetwork(update, update))
