"""Reads what a scatter adds up, or takes the extreme of, as a call of `aggregate`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import wide_dtype
from jaxops.ops.graph import aggregate
from jaxops.rewrite._factors import DEGREE, FUSED, Found, factors_of, scaled, sent, too_small
from jaxops.rewrite._flags import scalar
from jaxops.rewrite._graph import Node
from jaxops.rewrite._match import Match, need
from jaxops.rewrite._tables import (
    Indexing,
    Labelled,
    Rows,
    among,
    combined,
    offsets,
    padded_places,
    rows_of,
    without,
)
from jaxops.rewrite._views import Axis, Get, Labels, View, arranged, fresh, joined, size

# Without weights, the original keeps no message for its gradient, and so there is less to gain.
_DEGREE_WITHOUT_WEIGHTS = 8
# A CPU gathers a narrower row one element at a time. Between the scatters of the runs, that can take twice as long.
_WIDTH_WITHOUT_WEIGHTS = 96
# A weight must serve this many features, or the weights are as large as the messages.
_PER_WEIGHT = 4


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
        (rows, factors), weights = sent(factors_of(view, features), features), []
        # A vmap may give each graph its own senders or masks, and all of them the same receivers.
        own = among(features, joined([rows.index.labels if rows else [], *(x.labels for x, _ in factors.masks)]))
        features, graphs = without(features, own), [*own, *among(joined(scatter.dims), scatter.edges)]
        for step, factor in factors.steps():
            if rows and factor.has(features) and (table := scaled(rows, step, factor)):
                rows = table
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


def _aggregation(node: Node) -> Found | None:
    """`start.at[receivers].add(weights * table[senders])`."""
    start, _, updates = node.inputs
    scatter = Indexing.of(node, dims := fresh(updates.shape))
    if not (scatter and scatter.index.labels and (features := without(joined(dims), scatter.edges))):
        return None
    messages = _Messages.of(View(updates, dims), scatter, features)
    rows, nodes = messages.rows, size(messages.graphs) * node.shape[scatter.axis]
    degree = DEGREE if messages.weights or not rows else _DEGREE_WITHOUT_WEIGHTS
    small = too_small(messages.edges, messages.features, max(nodes, rows.count if rows else 0), degree)
    if not rows and (messages.heads or not messages.features):
        need(small, "each message is computed for its edge, and is not a weight times a gathered row")
        return None
    if rows and size(messages.features) < _PER_WEIGHT * size(messages.heads):
        small = small or "its weights are nearly as large as its messages"
    if rows and not messages.weights and size(messages.features) < _WIDTH_WITHOUT_WEIGHTS:
        small = small or f"without weights, it would be slower on rows of fewer than {_WIDTH_WITHOUT_WEIGHTS} features"
    notes = {"weights": rows and messages.weights, "mask": messages.masks, "a count": not rows}
    match = Match(
        "aggregate",
        [node],
        [start, scatter.index.node, *messages.inputs],
        lambda get: [_scattered(node, scatter, messages, get)],
        detail=", ".join(note for note, holds in notes.items() if holds),
        unpaid=ByBackend(small, FUSED),
    )
    return Found(match, rows.gathers if rows else ())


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


def _extremum(node: Node, sign: int) -> Found | None:
    """`segment_max(table[senders], receivers)`, or with a `sign` of -1 the minimum."""
    start, _, updates = node.inputs
    scatter = Indexing.of(node, dims := fresh(updates.shape))
    if not (scatter and scatter.index.labels and (features := without(joined(dims), scatter.edges))):
        return None
    edges, graphs, count = scatter.edges, among(joined(scatter.dims), scatter.edges), node.shape[scatter.axis]
    found = rows_of(View(updates, dims))
    small = too_small(edges, features, max(size(graphs) * count, found.count if found else 0))
    if not (found and found.index.within(edges)):
        need(small, "it takes an extreme of messages that are not just gathered rows")
        return None
    need(scalar(View(start)) == -sign * math.inf, "its extremes have a start of their own, unlike segment_max's")
    need(node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP, "it does not drop the receivers out of range")
    rows = combined(lambda x: x._replace(array=sign * x.array), [found])
    assert rows is not None

    def build(get: Get) -> list[Array]:
        x, senders = rows.looked_up(get, edges, features)
        places, targets = padded_places(scatter.index.array(get, [edges]), count) - 1, Axis(count)
        receivers = jnp.where((places >= 0) & (places < count), places + offsets(graphs, edges, count), -1)
        best = sign * _largest(x, senders, receivers, size(graphs) * count)
        return [arranged(best, [*graphs, targets, *features], scatter.with_rows(targets))]

    detail, unpaid = "maximum" if sign > 0 else "minimum", ByBackend[str | None](small, FUSED)
    match = Match("aggregate", [node], [scatter.index.node, *rows.inputs], build, detail=detail, unpaid=unpaid)
    return Found(match, rows.gathers)


def _largest(x: Array, senders: Array, receivers: Array, count: int) -> Array:
    """The maxima of `aggregate` with the kinks of `lax`: NaN has no gradient, and -inf ties with the start."""
    received, is_usual = partial(aggregate, senders=senders, receivers=receivers, num_nodes=count), x > -jnp.inf
    best, degrees = received(jnp.where(is_usual, x, -jnp.inf), reduce="max"), received(jnp.ones((len(x), 1)))

    def with_unusual(x: Array, best: Array) -> Array:
        total = received(jnp.where(is_usual, 0, x))
        tied = (total / (degrees + 1)).astype(best.dtype)
        return jnp.where(jnp.isnan(total), jnp.nan, jnp.where(best == -jnp.inf, tied, best))

    return jnp.where(degrees == 0, -jnp.inf, lax.cond(is_usual.all(), lambda _, best: best, with_unusual, x, best))


# For each scatter, what looks for the messages that it combines.
SCATTERS: dict[str, Callable[[Node], Found | None]] = {
    "scatter-add": _aggregation,
    "scatter-max": partial(_extremum, sign=1),
    "scatter-min": partial(_extremum, sign=-1),
}
