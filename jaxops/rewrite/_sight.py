"""Which keys each query sees, in the cheapest terms that attention takes: a window, a function or an array."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.rewrite._flags import Flag, Flags, all_hold, together
from jaxops.rewrite._formulas import Formula, Grid, Places, compact
from jaxops.rewrite._graph import Node
from jaxops.rewrite._views import Dims, Get, atoms, joined, layout, size

# A known mask is read in blocks of this many elements.
_BLOCK = 2**21


@dataclasses.dataclass(frozen=True)
class Sight:
    """Query i sees the keys from `i - left` to `i + right` for which all the flags hold. None is no bound."""

    grid: Grid
    left: int | None = None
    right: int | None = None
    flags: Flags = ()

    @classmethod
    def of(cls, grid: Grid, flags: Iterable[Flag]) -> Self:
        parts = (cls(grid, *band) if (band := _band(flag, grid)) else cls(grid, flags=(flag,)) for flag in flags)
        return functools.reduce(cls.__and__, parts, cls(grid))

    def __and__(self, other: Self) -> Self:
        sides = (self.left, other.left), (self.right, other.right)
        left, right = (min((x for x in pair if x is not None), default=None) for pair in sides)
        return dataclasses.replace(self, left=left, right=right, flags=together(self.flags, other.flags))

    def __bool__(self) -> bool:
        return self.has_window or bool(self.flags)

    @property
    def has_window(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def sides(self) -> tuple[int, int]:
        queries, keys = size(self.grid.queries), size(self.grid.keys)
        return queries if self.left is None else self.left, keys if self.right is None else self.right

    @property
    def may_blind(self) -> bool:
        """Whether a query might see no key."""
        return bool(self.flags)

    @functools.cached_property
    def formulas(self) -> dict[Flag, Formula]:
        return {flag: Formula(flag.view, self.grid) for flag in self.flags}

    @property
    def is_light(self) -> bool:
        """Whether a function would spare the flags an array with an element for each query and key."""
        is_large = all(any(x.view.has(axis) for x in self.flags) for axis in (self.grid.queries, self.grid.keys))
        return is_large and all(formula.is_light for formula in self.formulas.values())

    def inputs(self, *, array: bool, function: bool) -> list[Node]:
        own = [flag.view.node for flag in self.flags] if array else []
        return own + [node for formula in self.formulas.values() for node in formula.inputs if function]

    def array(self, get: Get, groups: Dims, *, window: bool = False) -> Any:
        """True, or bools that broadcast to the scores. The window is left out unless it is asked for."""
        seen = [all_hold(self.flags, get, groups)]
        if window:
            shape = (1,) * (len(groups) - 2) + tuple(map(size, groups[-2:]))
            seen += self._within(*(lax.broadcasted_iota(jnp.int32, shape, len(shape) - axis) for axis in (2, 1)))
        return _all(seen)

    def function(self, get: Get, *, window: bool = False) -> Callable[[Places], Any]:
        """Likewise for one score."""
        functions = {flag: formula.function(get) for flag, formula in self.formulas.items()}

        def sees(places: Places) -> Any:
            seen = [flag.of(jnp.asarray(at(places, {}))) for flag, at in functions.items()]
            return _all(seen + self._within(*places[2:]) * window)

        return sees

    def _within(self, query: Array, key: Array) -> list[Array]:
        before = [] if self.left is None else [key >= query - self.left]
        return before + ([] if self.right is None else [key <= query + self.right])


def _all(seen: Sequence[Array]) -> Any:
    return functools.reduce(jnp.logical_and, seen) if seen else True


def _band(flag: Flag, grid: Grid) -> tuple[int | None, int | None] | None:
    """The sides of a known flag's window, if it is one and blinds no query. The layers share the answer."""
    view, plane = flag.view, atoms([*grid.queries, *grid.keys])
    if not view.node.is_known:
        return None
    labels = layout(joined(view.dims), lambda axis: (axis.size, plane.index(axis) if axis in plane else None))
    key = flag.value, flag.holds, size(grid.queries), size(grid.keys), labels
    if key not in (memo := view.node.twin.memo):
        formula = Formula(view, grid)
        is_flat = all(set(atoms(compact(leaf)[1])) <= set(plane) for leaf in formula.leaves)
        memo[key] = _measured(flag, formula.known(), size(grid.queries), size(grid.keys)) if is_flat else None
    return memo[key]


def _measured(
    flag: Flag, at: Callable[[Places], np.ndarray], queries: int, keys: int
) -> tuple[int | None, int | None] | None:
    rows, columns, blocks = np.arange(queries), np.arange(keys), []
    for start in range(0, queries, height := max(_BLOCK // keys, 1)):
        own = rows[start : start + height, None]
        seen = np.broadcast_to(flag.of(np.asarray(at((0, 0, own, columns)))), (len(own), keys))
        blocks.append((seen.argmax(1), keys - 1 - seen[:, ::-1].argmax(1), np.count_nonzero(seen, 1)))
    first, last, count = map(np.concatenate, zip(*blocks, strict=True))
    left, right = max(int((rows - first).max()), 0), max(int((last - rows).max()), 0)
    bounds = (first == np.maximum(rows - left, 0)) & (last == np.minimum(rows + right, keys - 1))
    if not (bounds & (count == last - first + 1)).all():
        return None
    return None if left >= queries - 1 else left, None if right >= keys - 1 else right
