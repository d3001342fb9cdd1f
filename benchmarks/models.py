"""Small models, each written with jaxops and in plain JAX, whose training steps the benchmarks time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.language import transformer
from benchmarks.vision import graph_net, mobilenet
from tests.ops.records._record import normal

_WIDTH = 64
_LAYERS = 3


class Model(NamedTuple):
    """Two versions of one loss, of the weights and the batch."""

    ours: Callable
    plain: Callable
    weights: list[np.ndarray]
    batch: tuple[np.ndarray, ...]


def _weights(rng, *shape):
    return [normal(rng, *shape) / np.float32(_WIDTH**0.5) for _ in range(_LAYERS)]


def classifier(rng, elements: int) -> Model:
    """Dense layers with batch normalisation, and the squared error of a softmax."""

    def loss(normalise, softmax, weights, x, labels):
        for w in weights:
            x = jax.nn.gelu(normalise(x @ w))
        return jnp.square(softmax(x) - jax.nn.one_hot(labels, _WIDTH)).sum(1).mean()

    rows = elements // _WIDTH
    return Model(
        partial(loss, lambda x: jaxops.batch_norm(x)[0], jaxops.softmax),
        partial(loss, partial(jax.nn.standardize, axis=0), jax.nn.softmax),
        _weights(rng, _WIDTH, _WIDTH),
        (normal(rng, rows, _WIDTH), rng.integers(0, _WIDTH, rows, np.int32)),
    )


def graph_attention(rng, elements: int) -> Model:
    """Attention over ten incoming edges a node, on average."""

    def loss(take, softmax, total, weights, x, senders, receivers):
        for w in weights:
            sent = take(x @ w, senders)
            shares = softmax((sent * take(x, receivers)).mean(1), receivers, len(x))
            x = x + jnp.tanh(total(shares[:, None] * sent, receivers, len(x)))
        return jnp.square(x).mean()

    def plain_softmax(scores, ids, n):
        terms = jnp.exp(scores - jax.ops.segment_max(jax.lax.stop_gradient(scores), ids, n)[ids])
        return terms / jax.ops.segment_sum(terms, ids, n)[ids]

    nodes = elements // _WIDTH // 10
    return Model(
        partial(loss, jaxops.gather, jaxops.segment_softmax, jaxops.segment_sum),
        partial(loss, lambda x, ids: x[ids], plain_softmax, jax.ops.segment_sum),
        _weights(rng, _WIDTH, _WIDTH),
        (normal(rng, nodes, _WIDTH), *rng.integers(0, nodes, (2, 10 * nodes), np.int32)),
    )


def language(rng, elements: int) -> Model:
    """A causal transformer of two layers, with about as many scores in each head, and logits, as there are elements."""
    length = math.isqrt(elements)
    weights, *batch = transformer.arguments(1, length, length, depth=2)
    return Model(
        *(partial(transformer.loss, layers) for layers in (transformer.OURS, transformer.PLAIN)), weights, batch
    )


def vision(rng, elements: int) -> Model:
    """A MobileNet, whose first layer has about that many results."""
    weights, *batch = mobilenet.arguments(8, max(math.isqrt(elements // 64), 64))
    return Model(*(partial(mobilenet.loss, layers) for layers in (mobilenet.OURS, mobilenet.PLAIN)), weights, batch)


def gated_graph(rng, elements: int) -> Model:
    nodes = max(elements // _WIDTH // 20, 40)
    weights, *batch = graph_net.arguments(nodes, 20 * nodes)
    return Model(*(partial(graph_net.loss, layers) for layers in (graph_net.OURS, graph_net.PLAIN)), weights, batch)


MODELS = {
    "transformer": language,
    "MobileNet": vision,
    "graph net": gated_graph,
    "classifier": classifier,
    "graph attention": graph_attention,
}


def half_language(ours: str, plain: str, rng, elements: int) -> Model:
    """A wider transformer on four shorter sequences, with these implementations of attention."""

    def loss(layers: transformer.Layers, form: str) -> Callable:
        return partial(transformer.loss, layers._replace(attend=partial(layers.attend, implementation=form)))

    length = 2 ** (elements.bit_length() // 2 - 2)
    weights, *batch = transformer.arguments(4, length, 16 * length, depth=2, width=768)
    weights = jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights)
    return Model(loss(transformer.OURS, ours), loss(transformer.PLAIN, plain), weights, batch)


def half_attention(ours: str, plain: str, rng, elements: int) -> Model:
    """Causal attention alone, on two sequences with eight heads."""

    def loss(attend: Callable, form: str, arrays, grad):
        return jnp.vdot(attend(*arrays, is_causal=True, implementation=form), grad)

    *arrays, grad = normal(rng, 4, 2, 2 ** (elements.bit_length() // 2 - 1), 8, _WIDTH).astype(jnp.bfloat16)
    return Model(
        partial(loss, transformer.OURS.attend, ours), partial(loss, transformer.PLAIN.attend, plain), arrays, (grad,)
    )


IN_BFLOAT16 = {
    f"{name}, {ours} beside {plain}": partial(build, ours, plain)
    for name, build in (("transformer", half_language), ("attention", half_attention))
    for ours, plain in (("xla", "xla"), ("xla", "cudnn"), ("cudnn", "cudnn"))
}
