"""Reads a sum over the features of gathered rows as `edge_dot`, or as a product that is taken before the gather."""

from collections.abc import Sequence
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array

from jaxops._core.backend import ByBackend
from jaxops.ops.graph import edge_dot
from jaxops.rewrite._factors import ELEMENTS, FUSED, Factors, Found, factors_of, scaled, sent, too_small
from jaxops.rewrite._graph import Node
from jaxops.rewrite._match import Match
from jaxops.rewrite._tables import (
    Labelled,
    Rows,
    among,
    combined,
    product,
    rows_of,
    without,
)
from jaxops.rewrite._views import Get, Labels, Sliced, View, arranged, fresh, joined, size


def _terms(view: View) -> tuple[Factors, Labels]:
    """The factors of what a `dot_general` or a `reduce_sum` adds up, and the labels that it sums over."""
    if view.op == "reduce_sum":
        removed = fresh(view.reduced)
        return factors_of(view.summand(removed), joined(removed)), joined(removed)
    *dims, summed = view.factors()
    return reduce(Factors.merged, (factors_of(x, summed) for x in map(View, view.node.inputs, dims))), summed


def scores(node: Node) -> Found | None:
    """`(a[senders] * b[receivers]).sum(-1)`."""
    view = View(node)
    factors, summed = _terms(view)
    if not summed or factors.masks or len(factors.times) < 2:
        return None
    a, factors = sent(factors, summed)
    b, factors = sent(factors, summed)
    if not (a and b) or a.index == b.index or a.index.has(summed) or b.index.has(summed):
        return None
    edges = among(view.labels, [*a.index.labels, *b.index.labels])
    if without(edges, a.index.labels) and without(edges, b.index.labels):  # all pairs, as a matrix product gives them
        return None
    for step, factor in factors.steps():
        if (a := scaled(a, step, factor)) is None:
            return None
    sides, heads = (a, b), without(view.labels, edges)

    def build(get: Get) -> list[Array]:
        (x, senders), (y, receivers) = (rows.looked_up(get, edges, heads, summed) for rows in sides)
        scores = edge_dot(x.astype(jnp.promote_types(x.dtype, node.dtype)), y, senders, receivers)
        return [arranged(scores, [*edges, *heads], view.dims)]

    unpaid = ByBackend[str | None](too_small(edges, [*heads, *summed], max(a.count, b.count)), FUSED)
    return Found(Match("edge_dot", [node], a.inputs + b.inputs, build, unpaid=unpaid), a.gathers + b.gathers)


def projection(node: Node) -> Found | None:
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
    return Found(Match("projection", [node], inputs, build, unpaid=ByBackend(reason, reason)), gathers)


def _narrows_nothing(node: Node, lifted: Sequence[Rows]) -> str | None:
    gathered = sum(x.size for rows in lifted for x in rows.gathers)
    if gathered < len(lifted) * node.size:
        return "its results are wider than the rows that it gathers"
    if any(size(rows.index.labels) < 2 * rows.count for rows in lifted):
        return "it has fewer than 2 edges for each node"
    return "it is too small to gain" if gathered < ELEMENTS else None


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
