"""A linear layer together with all that a loss and its metrics take from its logits."""

import functools
from collections.abc import Collection, Sequence

import jax
from jax import Array

from jaxops._core.dtypes import wide_dtype
from jaxops.rewrite import _costs
from jaxops.rewrite._graph import Graph, Node, Region, ancestors
from jaxops.rewrite._layer import Layer, Statistics, layers_for, value_of
from jaxops.rewrite._linear import Reduction, reduction
from jaxops.rewrite._match import Decline, Match, need
from jaxops.rewrite._rows import ARGMAX, ENTROPY, SQUARE, UNIFORM, Row, row_of
from jaxops.rewrite._source import line_of
from jaxops.rewrite._views import Get


def head(graph: Graph, region: Region, classes: int, claimed: set[Node]) -> Match:
    """`claimed` holds the scalars that other heads give."""
    rows = _rows(graph, region, classes)
    layers = layers_for(rows.values())
    total = None
    if not any(ENTROPY in layer.statistics for layer in layers):
        total = reduction(graph, region, {node: row.is_linear for node, row in rows.items()}, claimed)
    scalars = [total.scalar] if total else []
    claimed.update(scalars)
    live = ancestors([*graph.results, *graph.effects], lambda x: () if x in scalars else filter(region, x.inputs))
    roots = [node for node in rows if node in live and node not in scalars]
    inputs = [*(node for layer in layers for node in layer.inputs()), *(total.inputs if total else ())]
    build = functools.partial(_build, layers, total, roots)
    is_plain = not any(layer.first.scores.cap or UNIFORM in layer.statistics for layer in layers)
    products = sum(1 if layer.statistics == {ARGMAX} else 3 if total else 4 for layer in layers)
    price = _costs.head(region.products[0], classes, products, is_reduced=bool(total), is_plain=is_plain)
    return Match(
        "linear_cross_entropy", roots + scalars, inputs, build, region.products, _detail(layers, total), *price
    )


def _rows(graph: Graph, region: Region, classes: int) -> dict[Node, Row]:
    """The last nodes that follow from a row's statistics, through which all uses of the logits must go."""
    logits, rows, declines = region.products[0], dict[Node, Row](), list[Decline]()
    needed, user = {node for node in (*graph.results, *graph.effects) if region(node)}, None

    def is_small(node: Node) -> bool:
        return node.aval is not None and node.size * classes <= logits.size

    for node in reversed(graph.nodes[logits.index :]):
        if node not in needed:
            continue
        if is_small(node) and (row := row_of(node, region, classes, declines)):
            rows[node] = row
            continue
        inputs = list(filter(region, node.inputs))
        if user is None and not all(map(is_small, (node, *inputs))):
            user = node
        if node in region.products:
            is_returned = user in graph.results and not is_small(user or node)
            need(not is_returned, "its logits or probabilities are returned")
            raise declines[0] if declines else Decline(_other_use(user or node))
        needed.update(inputs)
    return dict(reversed(rows.items()))


def _other_use(user: Node) -> str:
    hint = ", perhaps with targets that one_hot has not made from labels" * (user.op in ("reduce_sum", "dot_general"))
    return f"its logits are also used by {user.primitive} at {line_of(user)}{hint}"


def _detail(layers: Sequence[Layer], total: Reduction | None) -> str:
    used = {name for layer in layers for row in layer.rows for name in row.valid.terms}
    scores = layers[0].first.scores
    notes = {
        "one weighted sum" if total else "a loss for each row": True,
        "a bias": scores.biases or scores.capped,
        "a cap": scores.cap,
        "masked classes": scores.fills,
        "smoothing": UNIFORM in used,
        "z-loss": SQUARE in used,
        "entropy": ENTROPY in used,
        "argmax": ARGMAX in used,
    }
    return ", ".join(note for note, is_so in notes.items() if is_so)


def _build(layers: Sequence[Layer], total: Reduction | None, roots: Sequence[Node], get: Get) -> list[Array]:
    def values(nodes: Collection[Node], found: Sequence[Statistics], fixed: Sequence[Statistics]) -> dict[Node, Array]:
        rows = ((i, row) for i, layer in enumerate(layers) for row in layer.rows if row.view.node in nodes)
        return {row.view.node: value_of(row, found[i], fixed[i], get) for i, row in rows}

    if total is None:
        found = [layer(get, None)[1] for layer in layers]
        return list(map(values(roots, found, found).__getitem__, roots))

    def summed(found: Sequence[Statistics], fixed: Sequence[Statistics]) -> Array:
        return total(values(total.rows, found, fixed), get).reshape(())

    # The scalar is linear in the statistics: its slopes are their weights, and its value at 0 is what remains.
    zeros = [layer.zeros(wide_dtype(total.scalar.dtype), total.scalar.aval) for layer in layers]
    calls = [
        layer(get, weights if any(row.view.node in total.rows for row in layer.rows) else None)
        for layer, weights in zip(layers, jax.grad(summed)(zeros, zeros), strict=True)
    ]
    found = [statistics for _, statistics in calls]
    scalar = summed(zeros, found) + sum(own for own, _ in calls)
    return [*map(values(roots, found, found).__getitem__, roots), scalar]
