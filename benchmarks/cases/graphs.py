"""Message passing and bags of embeddings."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, op, times
from benchmarks.cases.indexed import WIDTH
from benchmarks.libraries import (
    functional,
    peer_aggregate,
    peer_dot,
    plain_aggregate,
    plain_dot,
    sparse_aggregate,
    sparse_dot,
)
from benchmarks.models.graph_net import edges


def plain_bag(table, ids, weights=None, reduce="sum"):
    return getattr(jnp, reduce)(table[ids] if weights is None else table[ids] * weights[..., None], -2)


def peer_bag(table, ids, weights=None, reduce="sum"):
    return functional().embedding_bag(ids, table, mode=reduce, per_sample_weights=weights)


def _graph(rng, elements):
    """Its messages have that many elements, and a node has 16 edges on average."""
    nodes = elements // WIDTH // 16
    return normal(rng, nodes, WIDTH), *rng.integers(0, nodes, (2, 16 * nodes), np.int32), normal(rng, 16 * nodes)


def _messages(rng, elements, **options):
    arrays = _graph(rng, elements)
    return arrays, {"num_nodes": len(arrays[0]), **options}


def _scores(rng, elements):
    a, senders, receivers, _ = _graph(rng, elements)
    return [a, normal(rng, *a.shape), senders, receivers], {}


def _bags(rng, elements):
    table, ids, _, weights = _graph(rng, elements)
    return [table, ids.reshape(-1, 16), weights.reshape(-1, 16)], {}


def _aggregate(how: str, nodes: int, count: int, width: int) -> Case:
    options = {"num_nodes": nodes, "reduce": how}
    return fixed(
        f"aggregate, {how}, {nodes:,} x {width}, {count:,} edges",
        "graph",
        lambda rng: [normal(rng, nodes, width), *edges(rng, nodes, count), normal(rng, count)],
        lambda *arrays: jaxops.aggregate(*arrays[:3], weights=arrays[3], **options),
        partial(plain_aggregate, **options),
        [partial(peer_aggregate, **options), partial(sparse_aggregate, **options)],
    )


def _edge_dot(nodes: int, count: int, *row: int) -> Case:
    return fixed(
        f"edge_dot, {times(nodes, *row)}, {count:,} edges",
        "graph",
        lambda rng: [*normal(rng, 2, nodes, *row), *edges(rng, nodes, count)],
        jaxops.edge_dot,
        plain_dot,
        [peer_dot, *([sparse_dot] if len(row) == 1 else [])],
    )


def _bag(how: str, rows: int, width: int, *bags: int) -> Case:
    def arrays(rng):
        """PyTorch takes weights only for a sum."""
        return normal(rng, rows, width), rng.integers(0, rows, bags, np.int32), *normal(rng, int(how == "sum"), *bags)

    return fixed(
        f"embedding_bag, {how}, {rows:,} x {width}, {bags[0]:,} bags of {bags[1]}",
        "graph",
        arrays,
        lambda table, ids, weights=None: jaxops.embedding_bag(table, ids, weights=weights, reduce=how),
        partial(plain_bag, reduce=how),
        partial(peer_bag, reduce=how),
    )


def cases() -> Iterator[Case]:
    for how in ("sum", "mean", "max"):
        yield op(f"aggregate, {how}", partial(_messages, reduce=how), plain_aggregate, peer_aggregate, last="weights")
    yield op("edge_dot", _scores, plain_dot, peer_dot)
    yield op("embedding_bag", _bags, plain_bag, peer_bag, last="weights")
    yield from (_aggregate(how, 50_000, 10**6, 64) for how in ("sum", "mean", "max", "min"))
    yield from (_aggregate("sum", 150_000, 3 * 10**6, 64), _aggregate("sum", 2000, 20_000, 16))
    yield from (_edge_dot(50_000, 10**6, 64), _edge_dot(50_000, 10**6, 8, 8))
    yield from (_bag(how, 100_000, 64, 8192, 64) for how in ("sum", "mean", "max"))
