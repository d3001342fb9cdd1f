"""A view of attention's scores as a function of one score's place, so that an op can compute it tile by tile."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import walk
from jaxops._core.dtypes import wide_dtype
from jaxops.rewrite._graph import Node
from jaxops.rewrite._known import ELEMENTWISE, computed, folded
from jaxops.rewrite._views import Get, Labels, View, arranged, joined

POINTWISE = {
    *ELEMENTWISE,
    *("exp", "exp2", "expm1", "log1p", "tanh", "logistic", "erf", "sin", "cos", "integer_pow", "square", "clamp"),
    *("floor", "ceil", "is_finite", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    "bitcast_convert_type",
}
# The index of a sequence, a head, a query and a key.
Places = Sequence[Any]


class Grid(NamedTuple):
    """The labels of the four axes of the scores."""

    batch: Labels
    heads: Labels
    queries: Labels
    keys: Labels

    def is_spanned_by(self, view: View) -> bool:
        return view.has(self.queries) and view.has(self.keys)


class Formula:
    """The elementwise steps that give a view, back to arrays that need not span both the queries and the keys.

    Attributes:
        steps: Each with its operands, in their order.
        leaves: Where the steps start from. Those that are `inside` have to be given to the function.
    """

    def __init__(self, view: View, grid: Grid) -> None:
        self.view, self.grid = view, grid
        self.steps: dict[View, list[View]] = {}
        self.leaves: dict[View, None] = {}
        self._visit(view)

    def _visit(self, view: View) -> None:
        if view in self.steps or not self._is_step(view):
            self.leaves |= {} if view in self.steps else {view: None}
            return
        for operand in (operands := view.operands()):
            self._visit(operand)
        self.steps[view] = operands

    def _is_step(self, view: View) -> bool:
        """Tiles are computed without half precision. That suits the scores, but might change a mask."""
        node = view.node
        if view.op not in POINTWISE or (view.op == "bitcast_convert_type" and node.shape != node.inputs[0].shape):
            return False
        is_wide = node.is_known or all(x.dtype == wide_dtype(x.dtype) for x in (node, *node.inputs))
        return view.is_inside or (is_wide and self.grid.is_spanned_by(view))

    @property
    def is_light(self) -> bool:
        """Whether its function needs no array with an element for each query and key."""
        is_wide = all(x.is_inside or x.node.dtype == wide_dtype(x.node.dtype) for x in self.steps)
        return is_wide and all(x.op == "iota" or _is_threefry(x) or not self.grid.is_spanned_by(x) for x in self.leaves)

    @property
    def inputs(self) -> list[Node]:
        read = (x for x in self.leaves if not (x.is_inside or x.op == "iota" or _is_number(x)))
        return [x.node.inputs[0] if _is_threefry(x) else x.node for x in read]

    def function(self, get: Get) -> Callable[[Places, Mapping[View, Array]], Array]:
        """It takes the places, and the values of the leaves that are inside."""
        leaves = {leaf: self._leaf(leaf, get) for leaf in self.leaves if not leaf.is_inside}

        def at(places: Places, given: Mapping[View, Array]) -> Array:
            values = {leaf: read(places) for leaf, read in leaves.items()} | dict(given)
            for view, operands in self.steps.items():
                values[view] = applied(view, [values[x] for x in operands])
            return values[self.view]

        return at

    def _leaf(self, leaf: View, get: Get) -> Callable[[Places], Any]:
        node = leaf.node
        if _is_number(leaf):
            return lambda _: folded(node).reshape(())
        if leaf.op == "iota":
            axis = node.params["dimension"]
            return self._table(lax.iota(node.dtype, node.shape[axis]), leaf.dims[axis])
        if not _is_threefry(leaf):
            return self._table(get(node), joined(leaf.dims))
        keys, rank = jax.random.key_data(get(node.inputs[0])), len(node.inputs[0].shape)
        halves = [self._table(keys[..., half], joined(leaf.dims[:rank])) for half in range(2)]
        counts = [
            self._table(lax.iota(jnp.uint32, node.shape[axis]) * np.uint32(math.prod(node.shape[axis + 1 :])), labels)
            for axis, labels in list(enumerate(leaf.dims))[rank:]
        ]
        return lambda places: _bits([half(places) for half in halves], sum(x(places) for x in counts), node.dtype)

    def _table(self, x: Any, labels: Labels) -> Callable[[Places], Any]:
        table = arranged(x, labels, self.grid, full=False)
        axes, table = [axis for axis, length in enumerate(table.shape) if length != 1], table.squeeze()
        return lambda places: table[tuple(places[axis] for axis in axes)]

    def known(self) -> Callable[[Places], np.ndarray]:
        """The function in NumPy, for a known view."""
        leaves = {leaf: self._table(*compact(leaf)) for leaf in self.leaves}

        def at(places: Places) -> np.ndarray:
            values = {leaf: read(places) for leaf, read in leaves.items()}
            for view, operands in self.steps.items():
                values[view] = computed(view.op, [np.asarray(values[x]) for x in operands], view.node.dtype)
            return values[self.view]

        return at


def compact(view: View) -> tuple[np.ndarray, Labels]:
    """The value of a known view, and the labels along which it was not just broadcast."""
    x = folded(view.node)
    return x, joined(labels for labels, length in zip(view.dims, x.shape, strict=True) if length != 1)


def applied(view: View, operands: Sequence[Array | float]) -> Array:
    """Apply an elementwise step to other arrays. The views of its operands may have passed casts."""
    node = view.node
    arrays = [jnp.asarray(x).astype(own.dtype) for x, own in zip(operands, node.inputs, strict=True)]
    if node.op == "dot_general":
        return jnp.multiply(*(x.astype(node.dtype) for x in arrays))
    return walk.bound_anywhere(node.equation, arrays)[0]


def _is_number(view: View) -> bool:
    return view.node.is_known and view.node.size == 1


def _is_threefry(view: View) -> bool:
    """Whether it holds JAX's default random bits, each of which follows from the key and its own place."""
    if view.op != "random_bits" or view.node.params["bit_width"] < 32 or math.prod(view.node.params["shape"]) > 2**32:
        return False
    return str(view.node.inputs[0].dtype) == "key<fry>" and bool(view.node.equation.ctx.threefry_partitionable)


def _bits(key: Sequence[Array], count: Any, dtype: np.dtype) -> Array:
    """The element `count` of `jax.random.bits`: Threefry-2x32 in 20 rounds (Salmon et al., 2011)."""
    schedule = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a, b = key[0], key[1] + count
    for stage in range(1, 6):
        for turn in (13, 15, 26, 6) if stage % 2 else (17, 29, 16, 24):
            a += b
            b = a ^ (b << turn | b >> 32 - turn)
        a, b = a + schedule[stage % 3], b + (schedule[(stage + 1) % 3] + np.uint32(stage))
    return a ^ b if dtype == np.uint32 else a.astype(dtype) << 32 | b.astype(dtype)
