"""Looks at a node through labelled axes, so that transposes, reshapes, broadcasts and the like vanish.

Each axis of a node has a list of the labels that are merged in it. An axis of size 1 has none.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.dtypes import FLOAT
from jaxops.rewrite._graph import Node
from jaxops.rewrite._known import folded

# The primitives that a view may pass.
MOVES = {
    *("transpose", "broadcast_in_dim", "tile", "reshape", "squeeze", "gather", "slice", "dynamic_slice", "concatenate"),
    *("copy", "pvary", "convert_element_type", "name", "sharding_constraint", "reshard"),
}


class Axis:
    """A label. A reshape may split it into `parts`, for every view that holds it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: tuple[Axis, ...] = ()


class Sliced(NamedTuple):
    """An axis of `size`, of which only a run from `start` is used. That run has the `labels`."""

    size: int
    start: int
    labels: "Labels"


Labels: TypeAlias = Sequence[Axis | Sliced]
Dims: TypeAlias = Sequence[Labels]
# Gives the array of a node.
Get: TypeAlias = Callable[[Node], Array]


def fresh(shape: Iterable[int]) -> list[Labels]:
    return [[Axis(size)] if size != 1 else [] for size in shape]


def joined(dims: Iterable[Labels]) -> list[Axis | Sliced]:
    return [label for labels in dims for label in labels]


def size(labels: Labels) -> int:
    return math.prod(label.size for label in labels)


def _pieces(labels: Labels) -> list[Axis | Sliced]:
    return joined(_pieces(x.parts) if isinstance(x, Axis) and x.parts else [x] for x in labels)


def atoms(labels: Labels) -> list[Axis]:
    """The labels that are not split, of the elements that are used."""
    return [atom for x in _pieces(labels) for atom in (atoms(x.labels) if isinstance(x, Sliced) else [x])]


def layout(labels: Labels, name: Callable[[Axis], Hashable] = lambda axis: axis) -> tuple[Hashable, ...]:
    """What is equal for two lists of labels just if they take the same elements in the same order."""
    return tuple(
        (x.size, x.start, layout(x.labels, name)) if isinstance(x, Sliced) else name(x) for x in _pieces(labels)
    )


def regrouped(labels: Labels, shape: Sequence[int]) -> list[Labels] | None:
    """The labels of each axis after a reshape, unless it cuts across them."""
    todo, dims = _pieces(labels), list[Labels]()
    for length in shape:
        dims.append(own := [])
        while length > 1:
            if not todo:
                return None
            label = todo.pop(0)
            if length % label.size:
                if isinstance(label, Sliced) or label.size % length:
                    return None
                label.parts = Axis(length), Axis(label.size // length)
                todo[:0] = label.parts
            else:
                own.append(label)
                length //= label.size
    return None if todo else dims


def _takes_all(node: Node) -> bool:
    """Whether a gather is `x.take(0, axis)` of an axis of size 1."""
    x, index = node.inputs
    return x.shape == node.params["slice_sizes"] and index.size == 1 and index.is_known and not folded(index).any()


def _moved(node: Node, dims: Dims, *, vanishes: bool) -> tuple[Node, Dims | None]:
    """The operand of a node that only moves its elements, and its dims. They are None for any other node."""
    op, x = node.op, node.inputs[0]
    if op == "transpose":
        return x, [dims[node.params["permutation"].index(axis)] for axis in range(len(dims))]
    if op == "broadcast_in_dim":
        return x, [
            dims[axis] if n != 1 else [] for axis, n in zip(node.params["broadcast_dimensions"], x.shape, strict=True)
        ]
    if op == "tile":
        pairs = [regrouped(*each) for each in zip(dims, zip(node.params["reps"], x.shape, strict=True), strict=True)]
        return x, [pair[1] for pair in pairs if pair] if all(pairs) else None
    if op in ("reshape", "squeeze") or (op == "gather" and _takes_all(node)):
        return x, regrouped(joined(dims), x.shape)
    if op in ("copy", "pvary", "slice", "dynamic_slice", "convert_element_type") and x.shape == node.shape:
        is_float = x.dtype in FLOAT.members and node.dtype in FLOAT.members
        return x, dims if x.dtype == node.dtype or (vanishes and is_float) else None
    if vanishes and op in ("name", "sharding_constraint", "reshard"):
        return x, dims
    if vanishes and op == "slice" and set(node.params["strides"] or [1]) == {1}:
        runs = zip(x.shape, node.params["start_indices"], dims, strict=True)
        return x, [labels if size(labels) == n else [Sliced(n, start, labels)] for n, start, labels in runs]
    if vanishes and op == "concatenate" and len(run := dims[axis := node.params["dimension"]]) == 1:
        start = 0
        for part in node.inputs if isinstance(run[0], Sliced) else ():
            if (run[0].start, size(run[0].labels)) == (start, part.shape[axis]):
                return part, [*dims[:axis], run[0].labels, *dims[axis + 1 :]]
            start += part.shape[axis]
    return x, None


def _never(node: Node) -> bool:
    return False


class View:
    """The first node behind `node` that does more than move its elements, with the labels of its axes.

    Args:
        vanishes: Says which nodes are to go with the pattern. Of those, the view also passes casts between floats,
            slices, checkpoint names and sharding constraints.

    Attributes:
        op: That of the node, but "mul" for a `dot_general` that sums over nothing.
    """

    def __init__(self, node: Node, dims: Dims | None = None, vanishes: Callable[[Node], bool] = _never) -> None:
        dims = fresh(node.shape) if dims is None else dims
        while node.inputs:
            operand, inner = _moved(node, dims, vanishes=vanishes(node))
            if inner is None:
                break
            node, dims = operand, inner
        self.node, self.dims, self.vanishes = node, dims, vanishes
        self.op = "mul" if node.op == "dot_general" and not node.params["dimension_numbers"][0][0] else node.op

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, View) or self.node.twin is not other.node.twin:
            return False
        return layout(joined(self.dims)) == layout(joined(other.dims))

    def __hash__(self) -> int:
        return id(self.node.twin)

    def __repr__(self) -> str:
        return f"View({self.node})"

    @property
    def labels(self) -> list[Axis]:
        return atoms(joined(self.dims))

    @property
    def is_inside(self) -> bool:
        return self.vanishes(self.node)

    def has(self, labels: Labels) -> bool:
        """Whether it varies along any of these."""
        return not set(self.labels).isdisjoint(atoms(labels))

    def within(self, labels: Labels) -> bool:
        """Whether it varies along no others."""
        return set(self.labels) <= set(atoms(labels))

    def of(self, node: Node, dims: Dims) -> "View":
        return View(node, dims, self.vanishes)

    def operands(self) -> list["View"]:
        """Those of an elementwise node."""
        if self.node.op == "dot_general":
            return list(map(self.of, self.node.inputs, self.factors()[:2]))
        return [
            self.of(x, [d if n != 1 else [] for d, n in zip(self.dims, x.shape, strict=False)])
            for x in self.node.inputs
        ]

    def factors(self, summed_dims: Dims | None = None) -> tuple[Dims, Dims, Labels]:
        """For a `dot_general`: the dims of its operands, and the labels that it sums over."""
        (summed, batch), own = self.node.params["dimension_numbers"], iter(self.dims)
        shared = [next(own) for _ in batch[0]]
        inner = list(summed_dims or fresh(self.node.inputs[0].shape[axis] for axis in summed[0]))
        sides = []
        for x, batch_axes, summed_axes in zip(self.node.inputs, batch, summed, strict=True):
            given = dict(zip((*batch_axes, *summed_axes), shared + inner, strict=True))
            sides.append([given[axis] if axis in given else next(own) for axis in range(len(x.shape))])
        return sides[0], sides[1], joined(inner)

    @property
    def reduced(self) -> list[int]:
        """The sizes of the axes that a reduction removes."""
        return [self.node.inputs[0].shape[axis] for axis in sorted(self.node.params["axes"])]

    def summand(self, dims: Dims) -> "View":
        """The operand of a reduction, with these dims for the axes that it removes."""
        x, kept, removed = self.node.inputs[0], iter(self.dims), iter(dims)
        return self.of(x, [next(removed if axis in self.node.params["axes"] else kept) for axis in range(len(x.shape))])

    def array(self, get: Get, groups: Dims, *, full: bool = True) -> Array:
        """Its value, `arranged`."""
        return arranged(get(self.node), joined(self.dims), groups, full=full)


def arranged(x: Any, labels: Labels, groups: Dims, *, full: bool = True) -> Any:
    """`x`, whose elements are in the order of `labels`, with an axis for each group of labels.

    It is repeated along the labels that it lacks. Unless `full`, an axis where it lacks them all has size 1.
    """
    xp = np if isinstance(x, np.ndarray) else jnp
    labels = _pieces(labels)
    while any(isinstance(label, Sliced) for label in labels):
        runs = (slice(y.start, y.start + size(y.labels)) if isinstance(y, Sliced) else slice(None) for y in labels)
        x = x.reshape([label.size for label in labels])[tuple(runs)]
        labels = _pieces(joined(y.labels if isinstance(y, Sliced) else [y] for y in labels))
    have = atoms(labels)
    groups = [atoms(group) if full or set(atoms(group)) & set(have) else [] for group in groups]
    want = atoms(joined(groups))
    x = x.reshape([axis.size for axis in have]).transpose([have.index(axis) for axis in want if axis in have])
    x = xp.broadcast_to(x.reshape([axis.size if axis in have else 1 for axis in want]), [axis.size for axis in want])
    return x.reshape(list(map(size, groups)))
