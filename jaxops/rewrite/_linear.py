"""The scalar loss as a weighted sum of its rows, with which a head takes three matrix products and not four."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from jaxops._core import walk
from jaxops._core.dtypes import FLOAT, widen
from jaxops.rewrite._graph import Graph, Node, Region, ancestors
from jaxops.rewrite._views import MOVES, Get

# For each primitive, the positions of the operands in which it is linear together, up to a constant. None is all.
_LINEAR: dict[str, Collection[int] | None] = {
    **dict.fromkeys((*MOVES, "add", "sub", "neg", "reduce_sum", "pad", "rev")),
    "select_n": (1, 2),
    "div": (0,),
    "gather": (0,),
    "scatter-add": (0, 2),
    "dynamic_slice": (0,),
}
# Those that only mark an array, and which the weighted sum passes.
_MARKS = "convert_element_type", "name", "sharding_constraint", "reshard", "pvary"


class Reduction(NamedTuple):
    """A scalar through which alone a result depends on some rows, and the steps from them to it."""

    scalar: Node
    steps: Sequence[Node]
    rows: Collection[Node]

    @property
    def inputs(self) -> list[Node]:
        """The other nodes that the steps read."""
        return [x for step in self.steps for x in step.inputs if x not in self.steps and x not in self.rows]

    def __call__(self, rows: Mapping[Node, Array], get: Get) -> Array:
        """It is computed without half precision, in which a weight of 1 / rows would be rounded."""
        values = dict(rows)
        for step in self.steps:
            operands = [values[x] if x in values else widen(get(x)) for x in step.inputs]
            changes = {"preferred_element_type": None} if step.op == "dot_general" else {}
            if step.op in _MARKS:
                values[step] = operands[0]
            else:
                dtype = max((x.dtype for x in operands if x.dtype in FLOAT.members), key=lambda x: x.itemsize)
                operands = [x.astype(dtype) if x.dtype in FLOAT.members else x for x in operands]
                (values[step],) = walk.bound_anywhere(step.equation, operands, **changes)
        return values[self.scalar]


def reduction(graph: Graph, region: Region, rows: Mapping[Node, bool], claimed: Collection[Node]) -> Reduction | None:
    """That of the first result which depends on the rows, each of which says whether it is linear."""
    floats = {node for node in rows if node.dtype in FLOAT.members}

    def reaches_rows(result: Node, cut: Node | None = None) -> bool:
        before = ancestors([result], lambda x: () if x is cut else filter(region, x.inputs))
        return not floats.isdisjoint(before - {cut})

    if (result := next(filter(reaches_rows, graph.results), None)) is None:
        return None
    linear, scalar = {node for node, is_linear in rows.items() if is_linear}, None
    for node in graph.nodes[min(x.index for x in rows) :]:
        # Go on past a scalar if that waits for no other product. A factor on it would cost a copy of the gradients.
        is_ready = scalar is None or node.products == scalar.products
        if node not in rows and node in graph.live and is_ready and _is_linear(node, region, linear):
            linear.add(node)
        if node in linear and node.size == 1 and node not in claimed and not reaches_rows(result, node):
            scalar = node
    if scalar is None:
        return None
    before = ancestors([scalar], lambda x: () if x in rows else filter(region, x.inputs))
    return Reduction(scalar, sorted(before - rows.keys(), key=lambda x: x.index), before.intersection(rows))


def _is_linear(node: Node, region: Region, linear: Collection[Node]) -> bool:
    places = [place for place, x in enumerate(node.inputs) if region(x)]
    if not places or node.dtype not in FLOAT.members or any(node.inputs[place] not in linear for place in places):
        return False
    if node.op in ("mul", "dot_general"):
        return len(places) == 1
    return node.op in _LINEAR and all(place in (_LINEAR[node.op] or places) for place in places)
