"""Finds message passing: sums of gathered rows, scores of edges, and products of gathered rows with weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jaxops._core.dtypes import FLOAT
from jaxops.rewrite._aggregations import SCATTERS
from jaxops.rewrite._edges import projection, scores
from jaxops.rewrite._factors import Found
from jaxops.rewrite._graph import Graph, Node, ancestors
from jaxops.rewrite._match import Decline, Match, Pattern
from jaxops.rewrite._source import line_of
from jaxops.rewrite._tables import (
    DEPTH,
)


def patterns(graph: Graph) -> Iterator[Pattern]:
    """Several patterns may share a gather, so each is declined only once all are known."""
    outcomes = dict[Node, tuple[str, Node, Found | Decline]]()
    for kind, root, shown, attempt in _candidates(graph):
        try:
            if found := attempt():
                outcomes[root] = kind, shown or found.gathers[0], found
        except Decline as reason:
            outcomes[root] = kind, shown or root, reason
    matches = {root: found for root, (*_, found) in outcomes.items() if isinstance(found, Found)}
    declined = _withdrawn(graph, matches) if matches else {}
    for root, (kind, shown, outcome) in outcomes.items():
        yield Pattern(kind, shown, partial(_result, declined.get(root, outcome)))


def _result(found: Found | Decline) -> Match:
    if isinstance(found, Decline):
        raise found
    return found.match


def _candidates(graph: Graph) -> Iterator[tuple[str, Node, Node | None, Callable[[], Found | None]]]:
    """The kind, the root and the large array of each pattern that may be there, and a function that looks closer."""
    nodes = [node for node in graph.nodes if node in graph.live and node.dtype in FLOAT.members]
    passes_messages, distances = any(node.op in SCATTERS for node in nodes), dict[Node, int]()
    for node in nodes:
        nearest = min((distances.get(x, math.inf) for x in node.inputs), default=math.inf)
        if node.op == "gather" or nearest < 3 * DEPTH:
            distances[node] = 0 if node.op == "gather" else int(nearest) + 1
        if node.op in SCATTERS:
            yield "message passing", node, node.inputs[2], partial(SCATTERS[node.op], node)
        elif node.op in ("dot_general", "reduce_sum") and node in distances:
            yield "edge scores", node, None, partial(scores, node)
            if passes_messages:
                yield "edge projection", node, node, partial(projection, node)


def _withdrawn(graph: Graph, matches: dict[Node, Found]) -> dict[Node, Decline]:
    """The matches whose rows would be gathered anyway. Each would add a scatter to the gradient."""
    declined = dict[Node, Decline]()

    def inputs(node: Node) -> Sequence[Node]:
        return matches[node].match.inputs if node in matches and node not in declined else node.inputs

    while True:
        live = ancestors([*graph.results, *graph.effects], inputs)
        kept = {root: x for root in matches.keys() - declined for x in matches[root].gathers if x in live}
        if not kept:
            return declined
        for root, gather in kept.items():
            user = next((x for x in gather.users if x in live and gather in inputs(x)), None)
            declined[root] = Decline(f"its gathered rows are also {f'used at {line_of(user)}' if user else 'returned'}")
