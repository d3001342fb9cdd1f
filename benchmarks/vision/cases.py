"""The work that the benchmark times, each piece in every library."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from flax import linen
from jax import lax

import jaxops
from benchmarks.vision import graph_net, mobilenet, pytorch, sparse
from tests.ops.records import conv, distance, graph
from tests.ops.records._record import normal
from tests.ops.records._windows import channels_first


class Case(NamedTuple):
    """Functions of the same arguments, made from a random generator. Of several from one library, the best counts."""

    title: str
    arguments: Callable[[np.random.Generator], Sequence]
    ours: Callable
    plain: Sequence[Callable]
    peers: Sequence[Callable]


def _times(*sizes: int) -> str:
    return " x ".join(f"{size:,}" for size in sizes)


def _step(title: str, model, in_pytorch: Sequence, *sizes: int) -> Case:
    ours, plain, *peers = (partial(model.loss, layers) for layers in (model.OURS, model.PLAIN, *in_pytorch))
    return Case(f"step, {title}", lambda rng: model.arguments(*sizes), ours, [plain], peers)


def _pool(kind: str, shape: tuple[int, ...], size: int, stride: int) -> Case:
    margin = size // 2 if stride < size else 0
    options = {"window_shape": (size, size), "strides": (stride, stride), "padding": [(margin, margin)] * 2}
    return Case(
        f"{kind}_pool, {size} x {size} by {stride}, {_times(*shape)}",
        lambda rng: [np.float32(rng.permutation(np.prod(shape)).reshape(shape))],  # the others do not share ties
        partial(getattr(jaxops, f"{kind}_pool"), **options),
        [partial(getattr(linen, f"{kind}_pool"), **options)],
        [lambda x: channels_first(getattr(torch.nn.functional, f"{kind}_pool2d"), x, size, stride, margin)],
    )


def _conv(label: str, shape: tuple[int, ...], size: int, outputs: int, stride: int = 1, groups: int = 1) -> Case:
    options = {"strides": stride, "padding": [(size // 2, size // 2)] * 2, "groups": groups}
    return Case(
        f"conv, {label}, {size} x {size} by {stride}, {_times(*shape)} to {outputs}",
        lambda rng: [normal(rng, *shape), normal(rng, size, size, shape[-1] // groups, outputs)],
        partial(jaxops.conv, **options),
        [partial(conv.plain, **options)],
        [partial(conv.peer, **options)],
    )


def _transposed(shape: tuple[int, ...], size: int, outputs: int) -> Case:
    options = {"strides": (2, 2), "padding": "SAME"}
    return Case(
        f"conv_transpose, {size} x {size} by 2, {_times(*shape)} to {outputs}",
        lambda rng: [normal(rng, *shape), normal(rng, size, size, shape[-1], outputs)],
        partial(jaxops.conv_transpose, **options),
        [partial(lax.conv_transpose, **options)],
        [partial(conv.peer_transposed, **options)],
    )


def _scanned(label: str, shape: tuple[int, ...], size: int, groups: int = 1) -> Case:
    def layers(function: Callable, x, kernels):
        return lax.scan(lambda x, kernel: (jnp.tanh(function(x, kernel, groups=groups)), None), x, kernels)[0]

    inputs = shape[-1] // groups
    return Case(
        f"4 convs in a scan, {label}, {size} x {size}, {_times(*shape)}",
        lambda rng: [
            normal(rng, *shape),
            normal(rng, 4, size, size, inputs, shape[-1]) / np.float32(size * inputs**0.5),
        ],
        partial(layers, jaxops.conv),
        [partial(layers, conv.plain)],
        [lambda x, kernels: reduce(lambda x, kernel: conv.peer(x, kernel, groups=groups).tanh(), kernels, x)],
    )


def _aggregate(how: str, nodes: int, edges: int, width: int) -> Case:
    options = {"num_nodes": nodes, "reduce": how}
    return Case(
        f"aggregate, {how}, {nodes:,} x {width}, {edges:,} edges",
        lambda rng: [normal(rng, nodes, width), *graph_net.edges(rng, nodes, edges), normal(rng, edges)],
        lambda *arrays: jaxops.aggregate(*arrays[:3], weights=arrays[3], **options),
        [partial(graph.plain_aggregate, **options)],
        [partial(graph.peer_aggregate, **options), partial(sparse.aggregate, **options)],
    )


def _edge_dot(nodes: int, edges: int, *row: int) -> Case:
    return Case(
        f"edge_dot, {_times(nodes, *row)}, {edges:,} edges",
        lambda rng: [*normal(rng, 2, nodes, *row), *graph_net.edges(rng, nodes, edges)],
        jaxops.edge_dot,
        [graph.plain_dot],
        [graph.peer_dot, *([sparse.edge_dot] if len(row) == 1 else [])],
    )


def _bag(how: str, rows: int, width: int, *bags: int) -> Case:
    """PyTorch takes weights only for a sum."""
    return Case(
        f"embedding_bag, {how}, {rows:,} x {width}, {bags[0]:,} bags of {bags[1]}",
        lambda rng: [
            normal(rng, rows, width),
            rng.integers(0, rows, bags, np.int32),
            *normal(rng, int(how == "sum"), *bags),
        ],
        lambda table, ids, weights=None: jaxops.embedding_bag(table, ids, weights=weights, reduce=how),
        [partial(graph.plain_bag, reduce=how)],
        [partial(graph.peer_bag, reduce=how)],
    )


def _distances(metric: str, points: int, width: int, spread: float = 0) -> Case:
    """With a `spread`, the points lie in two clusters that far apart."""
    return Case(
        f"pairwise_distances, {metric}, {_times(points, points, width)}" + (", clustered" if spread else ""),
        lambda rng: normal(rng, 2, points, width) + np.float32(spread * rng.integers(0, 2, (2, points, 1))),
        partial(jaxops.pairwise_distances, metric=metric),
        [partial(distance.broadcast, metric=metric)],
        [partial(distance.peer, metric=metric)],
    )


def cases() -> Iterator[Case]:
    for batch, side in [(16, 224), (32, 96)]:
        yield _step(f"MobileNet, {batch} images of {side} x {side}", mobilenet, pytorch.MOBILENET, batch, side)
    for nodes, edges in [(25_000, 500_000), (50_000, 1_000_000)]:
        yield _step(f"graph net, {nodes:,} nodes, {edges:,} edges", graph_net, pytorch.GRAPH_NET, nodes, edges)
    images, small, wide = (16, 56, 56, 64), (8, 32, 32, 32), (16, 14, 14, 512)
    for kind in ("max", "avg"):
        yield from (_pool(kind, *sizes) for sizes in [(images, 3, 2), (images, 2, 2), (images, 3, 1), (wide, 3, 2)])
        yield from (_pool(kind, (16, 128, 128, 3), 3, 2), _pool(kind, (8, 96, 96, 16), 48, 48))
    yield from (_conv("depthwise", images, 3, 64, stride, 64) for stride in (1, 2))
    yield from (_conv("depthwise", wide, 3, 512, 1, 512), _conv("depthwise", (8, 28, 28, 192), 7, 192, 1, 192))
    yield from (_conv("depthwise", small, 13, 32, 1, 32), _conv("32 groups", (8, 28, 28, 128), 3, 128, 1, 32))
    yield from (_conv("dense", images, 3, 64), _conv("dense", images, 3, 128, 2), _conv("dense", images, 1, 128))
    yield from (_conv("dense", (8, 224, 224, 3), 7, 64, 2), _conv("dense", (8, 7, 7, 512), 3, 512))
    yield from (_transposed((8, 32, 32, 64), size, 32) for size in (4, 3, 2))
    yield from (_scanned("dense", small, 3), _scanned("dense", small, 1), _scanned("depthwise", small, 3, 32))
    yield from (_aggregate(how, 50_000, 10**6, 64) for how in ("sum", "mean", "max", "min"))
    yield from (_aggregate("sum", 150_000, 3 * 10**6, 64), _aggregate("sum", 2000, 20_000, 16))
    yield from (_edge_dot(50_000, 10**6, 64), _edge_dot(50_000, 10**6, 8, 8))
    yield from (_bag(how, 100_000, 64, 8192, 64) for how in ("sum", "mean", "max"))
    yield from (_distances(metric, 1024, 64) for metric in ("euclidean", "sqeuclidean", "manhattan", "cosine"))
    yield from (_distances("euclidean", *sizes) for sizes in [(1024, 64, 1000), (512, 768), (2048, 3)])
