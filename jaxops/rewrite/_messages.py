"""Finds message passing: sums of gathered rows, scores of edges, and products of gathered rows with weights."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops.ops.graph import aggregate, edge_dot
from jaxops.rewrite._graph import Graph, Node, ancestors
from jaxops.rewrite._match import Decline, Match, Pattern, need
from jaxops.rewrite._source import line_of
from jaxops.rewrite._tables import (
    DEPTH,
    Indexing,
    Labelled,
    Rows,
    among,
    combined,
    elementwise,
    is_zero,
    offsets,
    padded_places,
    product,
    rows_of,
    without,
)
from jaxops.rewrite._views import Axis, Get, Labels, Sliced, View, arranged, fresh, joined, size

# A CPU gains only if the edges' rows hold this many elements in all, each this many, and outnumber the nodes' so.
_ELEMENTS, _FEATURES, _DEGREE = 2**20, 8, 2
# Without weights, the original keeps no message for its gradient, and so there is less to gain.
_DEGREE_WITHOUT_WEIGHTS = 8
_FUSED = "XLA already fuses the gather with its sum"


class _Found(NamedTuple):
    """A match, and the gathers that must go for it to gain."""

    match: Match
    gathers: Sequence[Node]


class _Factors(NamedTuple):
    """An array as a product and a quotient. It is 0 wherever a mask differs from its flag."""

    times: tuple[View, ...] = ()
    over: tuple[View, ...] = ()
    masks: tuple[tuple[View, bool], ...] = ()

    def merged(self, other: "_Factors") -> "_Factors":
        return _Factors(self.times + other.times, self.over + other.over, self.masks + other.masks)

    def steps(self) -> list[tuple[Callable[..., Array], View]]:
        return [*((lax.mul, x) for x in self.times), *((lax.div, x) for x in self.over)]


def patterns(graph: Graph) -> Iterator[Pattern]:
    """Several patterns may share a gather, so each is declined only once all are known."""
    outcomes = dict[Node, tuple[str, Node, _Found | Decline]]()
    for kind, root, shown, attempt in _candidates(graph):
        try:
            if found := attempt():
                outcomes[root] = kind, shown or found.gathers[0], found
        except Decline as reason:
            outcomes[root] = kind, shown or root, reason
    matches = {root: found for root, (*_, found) in outcomes.items() if isinstance(found, _Found)}
    declined = _withdrawn(graph, matches) if matches else {}
    for root, (kind, shown, found) in outcomes.items():
        yield Pattern(kind, shown, partial(_result, declined.get(root, found)))


def _result(found: _Found | Decline) -> Match:
    if isinstance(found, Decline):
        raise found
    return found.match


def _candidates(graph: Graph) -> Iterator[tuple[str, Node, Node | None, Callable[[], _Found | None]]]:
    """The kind, the root and the large array of each pattern that may be there, and a function that looks closer."""
    nodes = [node for node in graph.nodes if node in graph.live and node.dtype in FLOAT.members]
    passes_messages, distances = any(node.op in ("scatter-add", "scatter-max") for node in nodes), dict[Node, int]()
    for node in nodes:
        nearest = min((distances.get(x, math.inf) for x in node.inputs), default=math.inf)
        if node.op == "gather" or nearest < 3 * DEPTH:
            distances[node] = 0 if node.op == "gather" else int(nearest) + 1
        if node.op == "scatter-add":
            yield "message passing", node, node.inputs[2], partial(_aggregation, node)
        elif node.op in ("dot_general", "reduce_sum") and node in distances:
            yield "edge scores", node, None, partial(_scores, node)
            if passes_messages:
                yield "edge projection", node, node, partial(_projection, node)


def _withdrawn(graph: Graph, matches: dict[Node, _Found]) -> dict[Node, Decline]:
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


def _too_small(edges: Labels, features: Labels, nodes: int, degree: int = _DEGREE) -> str | None:
    if size(features) < _FEATURES:
        return f"its rows have fewer than {_FEATURES} features"
    if size(edges) < degree * nodes:
        return f"it has fewer than {degree} edges for each node"
    return "it is too small to gain" if size(edges) * size(features) < _ELEMENTS else None


def _factors(view: View, features: Labels, depth: int = DEPTH) -> _Factors:
    """Take apart what varies along the features."""
    if not (depth and view.has(features)):
        return _Factors((view,))
    inner = partial(_factors, features=features, depth=depth - 1)
    if view.op == "mul":
        return reduce(_Factors.merged, map(inner, view.operands()))
    if view.op == "div":
        return inner(view.operands()[0]).merged(_Factors(over=(view.operands()[1],)))
    if view.op == "convert_element_type" and view.node.inputs[0].dtype in FLOAT.members:
        return inner(view.operands()[0])
    if view.op == "select_n" and view.node.inputs[0].dtype == bool:
        mask, *cases = view.operands()
        for flag in (True, False):
            if is_zero(cases[not flag].node) and without(features, mask.labels):
                return inner(cases[flag]).merged(_Factors(masks=((mask, flag),)))
    return _Factors((view,))


def _scaled(rows: Rows, step: Callable[..., Array], factor: View) -> Rows | None:
    """`step(rows, factor)` as rows too, if the factor has no more to say about an edge than they have."""

    def function(a: Labelled, b: Labelled) -> Labelled:
        return elementwise(step, wide_dtype(jnp.result_type(a.array, b.array)), a, b)

    return combined(function, [rows, rows_of(factor) or factor])


def _sent(factors: _Factors, features: Labels) -> tuple[Rows | None, _Factors]:
    """The rows among the factors with the most features, and the other factors."""
    widths = [size(among(features, x.labels)) for x in factors.times]
    for i, x in enumerate(factors.times):
        if widths[i] == max(*widths, 2) and (rows := rows_of(x)) and without(features, rows.index.labels):
            return rows, factors._replace(times=factors.times[:i] + factors.times[i + 1 :])
    return None, factors


@dataclasses.dataclass(frozen=True)
class _Messages:
    """`weights * rows` for the edges that pass the masks. Without rows, their sums are counts.

    Attributes:
        graphs: The labels of the edges that tell the graphs of a batch apart.
        heads: Those of the features along which the weights vary.
    """

    rows: Rows | None
    weights: Sequence[tuple[Callable[..., Array], View]]
    masks: Sequence[tuple[View, bool]]
    edges: Labels
    graphs: Labels
    features: Labels
    heads: Labels

    @classmethod
    def of(cls, view: View, scatter: Indexing, features: Labels) -> "_Messages":
        (rows, factors), weights = _sent(_factors(view, features), features), []
        # A vmap may give each graph its own senders or masks, and all of them the same receivers.
        own = among(features, joined([rows.index.labels if rows else [], *(x.labels for x, _ in factors.masks)]))
        features, graphs = without(features, own), [*own, *among(joined(scatter.dims), scatter.edges)]
        for step, factor in factors.steps():
            if rows and factor.has(features) and (scaled := _scaled(rows, step, factor)):
                rows = scaled
            else:
                weights.append((step, factor))
        heads = among(features, joined(x.labels for _, x in weights))
        return cls(rows, weights, factors.masks, [*own, *scatter.edges], graphs, features, heads)

    @property
    def inputs(self) -> list[Node]:
        views = [*(x for _, x in self.weights), *(x for x, _ in self.masks)]
        return [*(self.rows.inputs if self.rows else ()), *(x.node for x in views)]

    def sums(self, get: Get, dtype: DTypeLike, places: Array, targets: Axis) -> Labelled:
        """For each of the `targets` in each graph, what the edges with its place bring."""
        edges, rest = self.edges, without(self.features, self.heads) if self.rows else []
        if self.rows:
            x, senders = self.rows.looked_up(get, edges, self.heads, rest)
        else:
            x, senders = jnp.ones((1, 1, 1), dtype), jnp.zeros_like(places)
        weights = jnp.ones((size(edges), size(self.heads)), wide_dtype(dtype))
        for step, factor in self.weights:
            weights = step(weights, factor.array(get, [edges, self.heads]).astype(weights.dtype))
        kept = (places >= 0) & (places < targets.size)
        for mask, flag in self.masks:
            kept &= mask.array(get, [edges]) == flag
        receivers = jnp.where(kept, places + offsets(self.graphs, edges, targets.size), -1)
        x, count = x.astype(jnp.promote_types(x.dtype, dtype)), size(self.graphs) * targets.size
        total = aggregate(x, senders, receivers, count, weights=weights if self.weights else None)
        return Labelled(total.astype(dtype), [*self.graphs, targets, *self.heads, *rest])


def _aggregation(node: Node) -> _Found | None:
    """`start.at[receivers].add(weights * table[senders])`."""
    start, _, updates = node.inputs
    scatter = Indexing.of(node, dims := fresh(updates.shape))
    if not (scatter and scatter.index.labels and (features := without(joined(dims), scatter.edges))):
        return None
    messages = _Messages.of(View(updates, dims), scatter, features)
    rows, nodes = messages.rows, size(messages.graphs) * node.shape[scatter.axis]
    degree = _DEGREE if messages.weights or not rows or rows.is_computed else _DEGREE_WITHOUT_WEIGHTS
    small = _too_small(messages.edges, messages.features, max(nodes, rows.count if rows else 0), degree)
    if not rows and (messages.heads or not messages.features):
        need(small, "each message is computed for its edge, and is not a weight times a gathered row")
        return None
    notes = {"weights": rows and messages.weights, "mask": messages.masks, "a count": not rows}
    match = Match(
        "aggregate",
        [node],
        [start, scatter.index.node, *messages.inputs],
        lambda get: [_scattered(node, scatter, messages, get)],
        detail=", ".join(note for note, holds in notes.items() if holds),
        unpaid=ByBackend(small, _FUSED),
    )
    return _Found(match, rows.gathers if rows else ())


def _scattered(node: Node, scatter: Indexing, messages: _Messages, get: Get) -> Array:
    """Add the sums to the operand of a scatter. Its own mode says what becomes of those out of range."""
    start, axis, mode = get(node.inputs[0]), scatter.axis, node.params["mode"]
    count = start.shape[axis]
    places = padded_places(scatter.index.array(get, [messages.edges]), count)

    def received(places: Array, targets: Axis) -> Array:
        return messages.sums(get, node.dtype, places, targets).arranged(*scatter.with_rows(targets))

    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return start + received(places - 1, Axis(count))
    below, inside, above = jnp.split(received(places, Axis(count + 2)), [1, count + 1], axis)
    outside = jnp.concatenate([below, above], axis)
    return scatter.ends(start + inside).add(outside, mode=mode, wrap_negative_indices=False)


def _terms(view: View) -> tuple[_Factors, Labels]:
    """The factors of what a `dot_general` or a `reduce_sum` adds up, and the labels that it sums over."""
    if view.op == "reduce_sum":
        removed = fresh(view.reduced)
        return _factors(view.summand(removed), joined(removed)), joined(removed)
    *dims, summed = view.factors()
    return reduce(_Factors.merged, (_factors(x, summed) for x in map(View, view.node.inputs, dims))), summed


def _scores(node: Node) -> _Found | None:
    """`(a[senders] * b[receivers]).sum(-1)`."""
    view = View(node)
    factors, summed = _terms(view)
    if not summed or factors.masks or len(factors.times) < 2:
        return None
    a, factors = _sent(factors, summed)
    b, factors = _sent(factors, summed)
    if not (a and b) or a.index == b.index or a.index.has(summed) or b.index.has(summed):
        return None
    edges = among(view.labels, [*a.index.labels, *b.index.labels])
    if without(edges, a.index.labels) and without(edges, b.index.labels):  # all pairs, as a matrix product gives them
        return None
    for step, factor in factors.steps():
        if (a := _scaled(a, step, factor)) is None:
            return None
    sides, heads = (a, b), without(view.labels, edges)

    def build(get: Get) -> list[Array]:
        (x, senders), (y, receivers) = (rows.looked_up(get, edges, heads, summed) for rows in sides)
        scores = edge_dot(x.astype(jnp.promote_types(x.dtype, node.dtype)), y, senders, receivers)
        return [arranged(scores, [*edges, *heads], view.dims)]

    unpaid = ByBackend[str | None](_too_small(edges, [*heads, *summed], max(a.count, b.count)), _FUSED)
    return _Found(Match("edge_dot", [node], a.inputs + b.inputs, build, unpaid=unpaid), a.gathers + b.gathers)


def _projection(node: Node) -> _Found | None:
    """`concatenate([x[senders], ...]) @ w` as `(x @ w[:n])[senders] + ...`, and any other sum over one table's rows."""
    view = View(node)
    parts = _parts(view) if view.op == "dot_general" else None
    lifted, rest = parts or ([rows] if (rows := rows_of(view)) else [], [])
    if not lifted:
        return None

    def build(get: Get) -> list[Array]:
        terms = [product(node, Labelled.of(x, get), Labelled.of(w, get), summed) for x, w, summed in rest]
        for rows in lifted:
            features = without(view.labels, edges := rows.index.labels)
            table, places = rows.looked_up(get, edges, features)
            terms.append(Labelled(table.at[places].get(wrap_negative_indices=False), [*edges, *features]))
        return [reduce(jnp.add, (term.arranged(*view.dims) for term in terms))]

    gathers = [x for rows in lifted for x in rows.gathers]
    inputs = [*(x for rows in lifted for x in rows.inputs), *(x.node for part in rest for x in part[:2])]
    reason = _narrows_nothing(node, lifted)
    return _Found(Match("projection", [node], inputs, build, unpaid=ByBackend(reason, reason)), gathers)


def _narrows_nothing(node: Node, lifted: Sequence[Rows]) -> str | None:
    gathered = sum(x.size for rows in lifted for x in rows.gathers)
    if gathered < len(lifted) * node.size:
        return "its results are wider than the rows that it gathers"
    if any(size(rows.index.labels) < _DEGREE * rows.count for rows in lifted):
        return f"it has fewer than {_DEGREE} edges for each node"
    return "it is too small to gain" if gathered < _ELEMENTS else None


def _parts(view: View) -> tuple[list[Rows], list[tuple[View, View, Labels]]] | None:
    """For a product that sums along a concatenation: the products of its parts that are rows, and the other pairs."""
    node, (*dims, summed) = view.node, view.factors()
    for side in (0, 1):
        whole = View(node.inputs[side], dims[side])
        if whole.op != "concatenate" or len(summed) != 1:
            continue
        if list(whole.dims[axis := whole.node.params["dimension"]]) != summed:
            continue
        lifted, rest, start = [], [], 0
        for part in whole.node.inputs:
            (own,) = fresh([part.shape[axis]])
            x = View(part, [*whole.dims[:axis], own, *whole.dims[axis + 1 :]])
            run = [Sliced(size(summed), start, own)]
            w = View(node.inputs[1 - side], [run if labels == summed else labels for labels in dims[1 - side]])
            rows = rows_of(x)
            rows = rows and combined(partial(product, node, summed=own), [rows, w])
            if rows and not rows.index.has(own):
                lifted.append(rows)
            else:
                rest.append((x, w, own))
            start += part.shape[axis]
        return lifted, rest
    return None
