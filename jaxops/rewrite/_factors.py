"""What the patterns of message passing share: the factors of a message, and the sizes from which they gain."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops.rewrite._graph import Node
from jaxops.rewrite._match import Match
from jaxops.rewrite._tables import (
    DEPTH,
    Labelled,
    Rows,
    among,
    combined,
    elementwise,
    is_zero,
    rows_of,
    without,
)
from jaxops.rewrite._views import Labels, View, size

# A CPU gains only if the edges' rows hold this many elements in all, each this many, and outnumber the nodes' so.
ELEMENTS, _FEATURES, DEGREE = 2**20, 8, 4
FUSED = "XLA already fuses the gather with its sum"


class Found(NamedTuple):
    """A match, and the gathers that must go for it to gain."""

    match: Match
    gathers: Sequence[Node]


class Factors(NamedTuple):
    """An array as a product and a quotient. It is 0 wherever a mask differs from its flag."""

    times: tuple[View, ...] = ()
    over: tuple[View, ...] = ()
    masks: tuple[tuple[View, bool], ...] = ()

    def merged(self, other: "Factors") -> "Factors":
        return Factors(self.times + other.times, self.over + other.over, self.masks + other.masks)

    def steps(self) -> list[tuple[Callable[..., Array], View]]:
        return [*((lax.mul, x) for x in self.times), *((lax.div, x) for x in self.over)]


def too_small(edges: Labels, features: Labels, nodes: int, degree: int = DEGREE) -> str | None:
    if size(features) < _FEATURES:
        return f"its rows have fewer than {_FEATURES} features"
    if size(edges) < degree * nodes:
        return f"it has fewer than {degree} edges for each node"
    return "it is too small to gain" if size(edges) * size(features) < ELEMENTS else None


def factors_of(view: View, features: Labels, depth: int = DEPTH) -> Factors:
    """Take apart what varies along the features."""
    if not (depth and view.has(features)):
        return Factors((view,))
    inner = partial(factors_of, features=features, depth=depth - 1)
    if view.op == "mul":
        return reduce(Factors.merged, map(inner, view.operands()))
    if view.op == "div":
        return inner(view.operands()[0]).merged(Factors(over=(view.operands()[1],)))
    if view.op == "convert_element_type" and view.node.inputs[0].dtype in FLOAT.members:
        return inner(view.operands()[0])
    if view.op == "select_n" and view.node.inputs[0].dtype == bool:
        mask, *cases = view.operands()
        for flag in (True, False):
            if is_zero(cases[not flag].node) and without(features, mask.labels):
                return inner(cases[flag]).merged(Factors(masks=((mask, flag),)))
    return Factors((view,))


def scaled(rows: Rows, step: Callable[..., Array], factor: View) -> Rows | None:
    """`step(rows, factor)` as rows too, if the factor has no more to say about an edge than they have."""

    def function(a: Labelled, b: Labelled) -> Labelled:
        return elementwise(step, wide_dtype(jnp.result_type(a.array, b.array)), a, b)

    return combined(function, [rows, rows_of(factor) or factor])


def sent(factors: Factors, features: Labels) -> tuple[Rows | None, Factors]:
    """The rows among the factors with the most features, and the other factors."""
    widths = [size(among(features, x.labels)) for x in factors.times]
    for i, x in enumerate(factors.times):
        if widths[i] == max(*widths, 2) and (rows := rows_of(x)) and without(features, rows.index.labels):
            return rows, factors._replace(times=factors.times[:i] + factors.times[i + 1 :])
    return None, factors
