"""Arrays with a row for each edge of a graph, which are just the rows of a table of nodes, looked up.

What is computed from such rows alone, and from what all edges share, is computed from the table instead.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops.rewrite._graph import Node
from jaxops.rewrite._known import folded
from jaxops.rewrite._views import Axis, Dims, Get, Labels, View, arranged, atoms, fresh, joined, size

_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "max", "min", "neg", "exp", "tanh", "logistic")
} | {"convert_element_type": lambda x: x}
# How many steps may stand between a gather and its use.
DEPTH = 6


class Labelled(NamedTuple):
    """An array whose elements are in the order of `labels`."""

    array: Array
    labels: Labels

    @classmethod
    def of(cls, view: View, get: Get) -> "Labelled":
        return cls(view.array(get, [view.labels]), view.labels)

    def arranged(self, *groups: Labels) -> Array:
        return arranged(self.array, self.labels, groups)


# Computes a table, and labels its rows with the given axis.
Table: TypeAlias = Callable[[Get, Axis], Labelled]


def among(labels: Labels, others: Labels) -> list[Axis]:
    return [axis for axis in atoms(labels) if axis in atoms(others)]


def without(labels: Labels, others: Labels) -> list[Axis]:
    return [axis for axis in atoms(labels) if axis not in atoms(others)]


def is_zero(node: Node) -> bool:
    return node.is_known and not folded(node).any()


def product(dot: Node, a: Labelled, b: Labelled, summed: Labels) -> Labelled:
    """The sums of `a * b` over some labels, with the precision of `dot` and in float32 or wider."""
    shared = without(among(a.labels, b.labels), summed)
    rows, columns = (without(x.labels, [*shared, *summed]) for x in (a, b))
    operands = a.arranged(shared, rows, summed), b.arranged(shared, summed, columns)
    sums = lax.dot_general(*operands, (((2,), (1,)), ((0,), (0,))), dot.params["precision"], wide_dtype(dot.dtype))
    return Labelled(sums, [*shared, *rows, *columns])


def padded_places(ids: Array, count: int) -> Array:
    """The places of indices in a table of `count` rows that has one more at each end, for those out of range."""
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    return jnp.clip(ids, 0 if ids.dtype.kind == "u" else -1, count).astype(jnp.int32) + 1


def offsets(graphs: Labels, edges: Labels, count: int) -> Array:
    """For each edge, where its graph starts if all the graphs, of `count` rows each, are joined into one."""
    return arranged(jnp.arange(size(graphs), dtype=jnp.int32) * count, graphs, [edges])


@dataclasses.dataclass(frozen=True)
class Indexing:
    """A gather or a scatter that addresses whole slices along one axis of its operand.

    Attributes:
        dims: Those of the operand, with none for that `axis`.
        edges: The labels of the indices.
    """

    axis: int
    dims: Dims
    edges: Labels
    index: View

    @classmethod
    def of(cls, node: Node, slices: Dims) -> "Indexing | None":
        """`slices` are the dims of a gather's result, or of a scatter's updates."""
        operand, indices = node.inputs[:2]
        windows, dropped, addressed, batch, index_batch = node.params["dimension_numbers"]
        outer = [labels for axis, labels in enumerate(slices) if axis not in windows]
        inner, graphs = (slices[axis] for axis in windows), dict(zip(batch, index_batch, strict=True))
        dims = [
            outer[graphs[axis]] if axis in graphs else [] if axis in dropped else next(inner)
            for axis in range(len(operand.shape))
        ]
        # A vmap of `x[i]` addresses every axis, and all but the first at 0.
        first, *others = indices.inputs if indices.op == "concatenate" and len(addressed) > 1 else [indices]
        whole = [1 if axis in addressed[:1] else length for axis, length in enumerate(operand.shape)]
        if len(addressed) != 1 + len(others) or first.shape != (*indices.shape[:-1], 1):
            return None
        if list(map(size, dims)) != whole or not all(map(is_zero, others)):
            return None
        return cls(addressed[0], dims, joined(outer), View(first, [*outer, []]))

    def with_rows(self, rows: Axis) -> Dims:
        """The dims of the operand, with `rows` for its addressed axis."""
        return [*self.dims[: self.axis], [rows], *self.dims[self.axis + 1 :]]

    def ends(self, x: Array) -> Any:
        """`x.at[...]` for an index below its range and one above."""
        return x.at[(slice(None),) * self.axis + (jnp.array([-1, x.shape[self.axis]]),)]


@dataclasses.dataclass(frozen=True)
class Rows:
    """`table[index]`. The table has `count` rows, and at each end what an index out of range gives.

    Attributes:
        gathers: Those of the original, which are needless once the table is used.
        inputs: The nodes that `table` and `index` read.
        is_computed: Whether the table is more than what a gather read.
    """

    index: View
    count: int
    table: Table
    gathers: tuple[Node, ...]
    inputs: tuple[Node, ...]
    is_computed: bool = False

    def looked_up(self, get: Get, edges: Labels, *groups: Labels) -> tuple[Array, Array]:
        """The table as (rows, *groups), and the row of each edge. A batch of graphs becomes one."""
        table = self.table(get, nodes := Axis(self.count + 2))
        graphs, places = among(table.labels, edges), padded_places(self.index.array(get, [edges]), self.count)
        return table.arranged([*graphs, nodes], *groups), places + offsets(graphs, edges, nodes.size)

    def as_operand(self, get: Get, nodes: Axis) -> Labelled:
        """The table with a row that is read in the place of each that is not. A NaN there would reach a gradient."""
        table = self.table(get, nodes)
        if self.is_computed:
            return table
        graphs = among(table.labels, self.index.labels)
        places = padded_places(self.index.array(get, [graphs, without(self.index.labels, graphs)]), self.count)
        each, features = jnp.arange(size(graphs))[:, None], without(table.labels, [*graphs, nodes])
        rows = table.arranged(graphs, [nodes], features)
        is_read = jnp.zeros(rows.shape[:2], bool).at[each, places].set(True)
        return Labelled(jnp.where(is_read[..., None], rows, rows[each, places[:, :1]]), [*graphs, nodes, *features])


def rows_of(view: View, depth: int = DEPTH) -> Rows | None:
    """The same array as the rows of a table, if it is one."""
    node = view.node
    if node.dtype not in FLOAT.members or not depth:
        return None
    if view.op == "gather":
        return _gathered(view)
    summed: Labels = []
    if view.op in _ELEMENTWISE:
        operands, function = view.operands(), partial(elementwise, _ELEMENTWISE[view.op], node.dtype)
    elif view.op == "dot_general":
        *dims, summed = view.factors()
        operands, function = list(map(View, node.inputs, dims)), partial(_multiplied, node, summed)
    elif view.op == "reduce_sum":
        removed = fresh(view.reduced)
        operands, function = [view.summand(removed)], partial(_summed, summed := joined(removed))
    else:
        return None
    rows = combined(function, [rows_of(x, depth - 1) or x for x in operands])
    return None if rows is None or rows.index.has(summed) else rows


def combined(function: Callable[..., Labelled], operands: Sequence[Rows | View]) -> Rows | None:
    """A function of rows that have one index, and of arrays that are the same for all edges."""
    tables, shared = [x for x in operands if isinstance(x, Rows)], [x for x in operands if isinstance(x, View)]
    if not tables:
        return None
    index, count = tables[0].index, tables[0].count
    if any((x.index, x.count) != (index, count) for x in tables) or any(x.has(index.labels) for x in shared):
        return None

    def table(get: Get, nodes: Axis) -> Labelled:
        return function(*(x.as_operand(get, nodes) if isinstance(x, Rows) else Labelled.of(x, get) for x in operands))

    gathers = tuple(node for x in tables for node in x.gathers)
    inputs = (*(node for x in tables for node in x.inputs), *(x.node for x in shared))
    return Rows(index, count, table, gathers, inputs, is_computed=True)


def elementwise(function: Callable[..., Array], dtype: Any, *operands: Labelled) -> Labelled:
    widest_first = sorted(operands, key=lambda x: -size(x.labels))
    labels = list(dict.fromkeys(atoms(joined(x.labels for x in widest_first))))
    each = [[axis] for axis in labels]
    return Labelled(function(*(x.arranged(*each).astype(dtype) for x in operands)), labels)


def _multiplied(dot: Node, summed: Labels, a: Labelled, b: Labelled) -> Labelled:
    sums = product(dot, a, b, summed)
    return sums._replace(array=sums.array.astype(dot.dtype))


def _summed(summed: Labels, x: Labelled) -> Labelled:
    return Labelled(x.arranged(kept := without(x.labels, summed), summed).sum(1), kept)


def _gathered(view: View) -> Rows | None:
    node, source = view.node, view.node.inputs[0]
    if (indexing := Indexing.of(node, view.dims)) is None or not indexing.index.labels:
        return None

    def table(get: Get, nodes: Axis) -> Labelled:
        # The gather's own mode says what lies out of range, and whether that has a gradient.
        x, axis, options = get(source), indexing.axis, {key: node.params[key] for key in ("mode", "fill_value")}
        outermost = jnp.concatenate([lax.index_in_dim(x, place, axis) for place in (0, -1)], axis)
        below, above = jnp.split(indexing.ends(outermost).get(wrap_negative_indices=False, **options), 2, axis)
        return Labelled(jnp.concatenate([below, x, above], axis), joined(indexing.with_rows(nodes)))

    return Rows(indexing.index, source.shape[indexing.axis], table, (node,), (source, indexing.index.node))
