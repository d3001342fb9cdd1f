"""Finds each softmax and the product that it is taken of, and tells attention from a head."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxops.rewrite._attention import attention
from jaxops.rewrite._formulas import POINTWISE
from jaxops.rewrite._graph import Graph, Node, Region, ancestors
from jaxops.rewrite._head import head
from jaxops.rewrite._match import Decline, Match, Pattern, need
from jaxops.rewrite._views import MOVES

# A softmax is large, and so is listed if it is left alone, from this length and this many elements in all.
_LARGE_LENGTH, _LARGE_SIZE = 128, 2**18


class _Softmax(NamedTuple):
    exponentials: Node
    length: int

    @property
    def is_large(self) -> bool:
        size = self.exponentials.size
        return not size or (self.length >= _LARGE_LENGTH and size >= _LARGE_SIZE)


def patterns(graph: Graph) -> Iterator[Pattern]:
    seen, claimed = set[Node](), set[Node]()
    for softmax in _softmaxes(graph):
        node, products = softmax.exponentials, _products(softmax.exponentials)
        if not seen.isdisjoint(products or [node]):  # a head may take several of the same logits
            continue
        seen.update(products or [node])
        region, after = Region(products), ancestors([node], functools.partial(_large_users, node))
        mixed = sorted((x for x in after if _mixes_values(x, softmax, after)), key=lambda x: x.index)
        if products and mixed:
            yield Pattern("attention", node, functools.partial(attention, region, mixed[0]), softmax.is_large)
        elif products and _meets_labels(node):
            match = functools.partial(head, graph, region, softmax.length, claimed)
            yield Pattern("head", node, match, softmax.is_large)
        elif softmax.is_large:
            yield Pattern("softmax", node, functools.partial(_refuse, node, products), True)


def _refuse(exponentials: Node, products: list[Node]) -> Match:
    need(exponentials.size, "its sizes are symbolic")
    if products:
        raise Decline("no values and no loss follow it in the same loop, branch or checkpoint")
    raise Decline("its input is not a matrix product that is made in the same loop, branch or checkpoint")


def _softmaxes(graph: Graph) -> Iterator[_Softmax]:
    """Each sum of exponentials."""
    for node in (x for x in graph.nodes if x in graph.live and x.primitive == "reduce_sum"):
        (terms,) = node.inputs
        before = ancestors([terms], lambda x: x.inputs if x.primitive in (*MOVES, "select_n", "mul") else ())
        found = [x for x in before if x.primitive == "exp" and x.size == terms.size and 0 not in x.shape]
        if found:
            length = math.prod(terms.shape[axis] for axis in node.params["axes"])
            yield _Softmax(max(found, key=lambda x: x.index), length)


def _is_product(node: Node) -> bool:
    return node.op == "dot_general" and bool(node.params["dimension_numbers"][0][0])


def _is_passed(node: Node) -> bool:
    return node.op in POINTWISE or (node.op in MOVES and node.op != "gather") or node.op == "dot_general"


def _products(exponentials: Node) -> list[Node]:
    """The matrix products that the scores are made of. One with a much larger operand only looks a bias up."""

    def inputs(node: Node) -> list[Node]:
        is_passed = _is_passed(node) and not _is_product(node)
        return [x for x in node.inputs if 2 * x.size >= exponentials.size] if is_passed else []

    found = {x: max(operand.size for operand in x.inputs) for x in ancestors([exponentials], inputs) if _is_product(x)}
    return sorted((x for x, size in found.items() if size <= 16 * min(found.values())), key=lambda x: x.index)


def _large_users(exponentials: Node, node: Node) -> list[Node]:
    """Up to the next product. The way may lead through the total, as for `exp(z - logsumexp(z))`."""
    is_large = 2 * node.size >= exponentials.size
    if _is_product(node) or not node.shape:
        return []
    return [x for x in node.users if _is_passed(x) or (is_large and x.op == "reduce_sum") or x.op == "result"]


def _mixes_values(node: Node, softmax: _Softmax, after: set[Node]) -> bool:
    """Whether it is a product of the weights with a matrix, and not just with a row's targets."""
    if not _is_product(node):
        return False
    weights, values = sorted(node.inputs, key=lambda x: x not in after)
    summed = math.prod(node.inputs[0].shape[axis] for axis in node.params["dimension_numbers"][0][0])
    is_along = summed in (softmax.length, softmax.length - 1)  # a sink has no value
    return values not in after and is_along and node.size * summed > weights.size


def _meets_labels(exponentials: Node) -> bool:
    after = ancestors([exponentials], lambda node: () if _is_product(node) else node.users)
    return any(node.op in ("log", "gather") for node in after)
