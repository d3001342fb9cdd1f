"""Decoders of message passing and of the distances."""

from typing import get_args

from jax import Array

from jaxops.forward.distance import Metric
from jaxops.forward.graph import Reduce
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import distance, graph


def _numbered(words: object) -> str:
    return ", ".join(f"{number} {word}" for number, word in enumerate(get_args(words)))


def _chosen(call: Call, position: int, words: object) -> str:
    number = sum(call.iargs[position : position + 1])
    call.require(0 <= number < len(get_args(words)), f"iargs[{position}] must be one of {_numbered(words)}", number)
    return get_args(words)[number]


def _aggregate(call: Call) -> list[Array]:
    call.require(call.iargs, "iargs must hold the number of nodes", call.iargs)
    arrays, weights = (call["x"], call["senders"], call["receivers"]), call.inputs.get("weights")
    return call.run(*arrays, num_nodes=call.iargs[0], weights=weights, reduce=_chosen(call, 1, Reduce))


def _edge_dot(call: Call) -> list[Array]:
    return call.run(call["a"], call["b"], call["senders"], call["receivers"])


def _embedding_bag(call: Call) -> list[Array]:
    return call.run(call["table"], call["ids"], weights=call.inputs.get("weights"), reduce=_chosen(call, 0, Reduce))


def _distances(call: Call) -> list[Array]:
    return call.run(call["x"], call.inputs.get("y"), metric=_chosen(call, 0, Metric))


def _cosine(call: Call) -> list[Array]:
    return call.run(call["x"], call["y"], axis=(*call.iargs, -1)[0])


_REDUCE = f"[{_numbered(Reduce)}]"
_FORWARD = (
    Entry("aggregate", graph.aggregate, _aggregate, "x, senders, receivers, [weights]", f"iargs: nodes, {_REDUCE}"),
    Entry("edge_dot", graph.edge_dot, _edge_dot, "a, b, senders, receivers"),
    Entry("embedding_bag", graph.embedding_bag, _embedding_bag, "table, ids, [weights]", f"iargs: {_REDUCE}"),
    Entry("pairwise_distances", distance.pairwise_distances, _distances, "x, [y]", f"iargs: [{_numbered(Metric)}]"),
    Entry("cosine_similarity", distance.cosine_similarity, _cosine, "x, y", "iargs: [axis = last]"),
)

ENTRIES = tuple(entry for forward in _FORWARD for entry in forward.with_bp())
