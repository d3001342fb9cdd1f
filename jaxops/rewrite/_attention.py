"""Reads attention back from the product of its weights with the values."""

import math
from collections.abc import Iterator

from jaxops._core.dtypes import FLOAT
from jaxops.rewrite import _costs
from jaxops.rewrite._attend import Attention, Layout
from jaxops.rewrite._flags import Flags
from jaxops.rewrite._forms import ONE, Form, Log, Reader, Total, scaled
from jaxops.rewrite._formulas import Formula, Grid
from jaxops.rewrite._graph import Node, Region, ancestors
from jaxops.rewrite._match import Decline, Match, need
from jaxops.rewrite._scores import Fill, Gains, Product, Scores, precision_of, product, scores_of
from jaxops.rewrite._source import line_of
from jaxops.rewrite._views import MOVES, Axis, Labels, View, atoms, joined, size


def attention(region: Region, mixed: Node) -> Match:
    declines = []
    for root in _roots(mixed):
        try:
            found = _read(region, View(root, vanishes=region), mixed)
        except Decline as decline:
            declines.append(decline)
        else:
            price = _costs.attention(found)
            return Match(
                "dot_product_attention", [root], found.inputs(), found.build, region.products, str(found), *price
            )
    raise declines[0]


def _roots(mixed: Node) -> Iterator[Node]:
    """The product itself, and what might divide it by the total only afterwards."""
    yield mixed
    after = ancestors([mixed], lambda node: node.users if node is mixed or node.op in MOVES else ())
    yield from sorted((node for node in after if node.op in ("div", "mul")), key=lambda node: node.index)


def _read(region: Region, out: View, mixed: Node) -> Attention:
    view, other = (out, None) if out.node is mixed else sorted(out.operands(), key=lambda x: x.node is not mixed)
    need(view.node is mixed and (out.op != "div" or out.operands()[0] == view), "its weights are not normalised")
    *dims, keys = view.factors()
    side = 0 if region(mixed.inputs[0]) else 1
    weights, value = (view.of(mixed.inputs[i], dims[i]) for i in (side, 1 - side))
    need(not value.is_inside and value.node.dtype in FLOAT.members, "its values are not floats of their own")
    form = (reader := Reader(keys)).logarithm(weights)
    if other is not None:
        factor = reader.logarithm(other)
        need(not factor.flags, "its weights are not normalised")
        form += factor * (1 if out.op == "mul" else -1)
    total, kept, gain, gains = _taken_apart(form)
    scores, general = _scores(total.scores, reader)
    if mixed.inputs[side].dtype.itemsize == 2:
        scores.products = [_in_half_precision(x, value.node) for x in scores.products]
    layout = _layout(scores, value, atoms(joined(dims[side])), keys, out)
    own = [*layout.queries, *layout.group]
    need(not any(x.has(keys) and x.has(own) for x, _ in gains), "its weights are multiplied by more than a mask")
    need(not any(x.columns.has(layout.queries) for x in scores.products), "its keys differ for each query")
    precision = precision_of([*region.products, mixed])
    return Attention(layout, out, scores, general, value, total.sink, kept, gain, gains, precision)


def _taken_apart(form: Form) -> tuple[Total, Flags, float, Gains]:
    """The weights as a softmax, the masks that follow it, and their factors: a number and arrays."""
    for term in form.terms:
        if isinstance(term, Log) and term.view.is_inside:
            node = term.view.node
            raise Decline(f"its weights pass through {node.primitive} at {line_of(node)}")
    totals = [term for term, factor in form.terms.items() if isinstance(term, Total) and factor == -1]
    need(len(totals) == 1, "its weights are not a softmax along the keys")
    scores = totals[0].scores
    rest = (form + Form.of(totals[0]) - scores).terms
    gain = math.exp(rest.pop(ONE, 0))
    is_plain = all(isinstance(term, Log) and abs(power) == 1 for term, power in rest.items())
    need(is_plain and set(scores.flags) <= set(form.flags), "its weights are divided by the total of other scores")
    kept = tuple(flag for flag in form.flags if flag not in scores.flags)
    return totals[0], kept, gain, tuple((term.view, int(power)) for term, power in rest.items())


def _scores(form: Form, reader: Reader) -> tuple[Scores, Form | None]:
    """The scores as the op's options give them; or the bare product, and the form that a `score_mod` must compute."""
    try:
        scores = scores_of(form, reader)
        need(not scores.capped, "a bias stands under the cap")
        need(not any(view.has(reader.axis) for view, _ in scores.gains), "each key has a factor")
    except Decline:
        need(all(isinstance(term, View) for term in form.terms), "its exponentials are multiplied by an array")
        anywhere = Grid([], [], [], [])
        leaves = dict.fromkeys(x for term in form.terms for x in Formula(term, anywhere).leaves if x.is_inside)
        for node in (leaf.node for leaf in leaves if leaf.op != "dot_general"):
            raise Decline(f"its scores pass through {node.primitive} at {line_of(node)}") from None
        need(len(leaves) == 1, "its scores are a function of several products")
        fills = [Fill(form.flags, -math.inf)] if form.flags else []
        return Scores([product(next(iter(leaves)), reader.axis)], fills=fills), form
    return scores, None


def _in_half_precision(product: Product, value: Node) -> Product:
    """Queries and keys that were widened for a model whose weights are not: the op multiplies them as exactly."""
    operands, factor = [], product.factor
    for view in (product.rows, product.columns):
        while view.node.dtype != value.dtype:
            if view.op == "convert_element_type" and view.node.inputs[0].dtype in FLOAT.members:
                (view,) = view.operands()
            elif scaling := scaled(view):
                view, factor = scaling[0], factor * scaling[1]
            else:
                return product
        operands.append(view)
    return product._replace(rows=operands[0], columns=operands[1], factor=factor)


def _layout(scores: Scores, value: View, labels: list[Axis], keys: Labels, out: View) -> Layout:
    """Tell the queries from the batch and the heads, among the `labels` of the weights."""
    first = scores.products[0]
    rows = [axis for axis in atoms(labels) if axis not in atoms(keys)]
    shared = [axis for axis in rows if value.has([axis]) or any(x.columns.has([axis]) for x in scores.products)]
    runs = ([axis for axis in atoms(labels) if axis in rows and axis not in shared] for labels in first.view.dims)
    queries = max(runs, key=size)
    # The heads of a group may share an axis with the queries, but then a mask has only the queries' part of it.
    masks = (
        flag.view for fill in scores.fills for flag in fill.flags if flag.view.has(keys) and flag.view.has(queries)
    )
    queries = next(([axis for axis in queries if mask.has([axis])] for mask in masks), queries)
    order = value.labels
    after_keys = order[max((order.index(axis) for axis in atoms(keys) if axis in order), default=0) :]
    key_heads = [axis for axis in shared if axis in after_keys] or shared[1:][-1:]
    group = [axis for axis in rows if axis not in shared and axis not in queries]
    batch = [[axis] for axis in shared if axis not in key_heads]
    return Layout(batch, key_heads, group, queries, keys, [axis for axis in out.labels if axis not in rows])
