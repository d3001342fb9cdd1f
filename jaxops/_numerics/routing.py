"""Brings rows to the matrices of their experts, in tiles whose number follows the routing.

A slot is one pair of a token and an expert. The slots are sorted by expert, as in MegaBlocks (Gale et al., 2022), and a
tile is a run of one expert's slots. It gathers its own rows, so no sorted copy of the tokens is ever stored.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.sharding import varying_like
from jaxops._numerics.basics import add_at, ceil_div, iota, take_clamped
from jaxops._numerics.blocks import is_known
from jaxops._numerics.ranking import stable_places
from jaxops._numerics.schedules import Schedule


class Tile(NamedTuple):
    """Some slots of one expert or, along a leading axis, of several.

    Attributes:
        slots, tokens: Those of its rows. An empty row has one that is out of range.
        live: Whether each row has a slot, with a last axis of size 1.
        start: Where its rows stand in a store of `capacity` rows for each expert, or None if they have no place there.
    """

    slots: Array
    tokens: Array
    live: Array
    start: Array | int | None

    def only(self, rows: Array) -> Array:
        return jnp.where(self.live, rows, 0)

    def of_tokens(self, x: Array) -> Array:
        return self.only(take_clamped(x, self.tokens))

    def of_slots(self, x: Array) -> Array:
        return self.only(take_clamped(x, self.slots))

    def add_to_tokens(self, x: Array, rows: Array) -> Array:
        return x.at[self.tokens].add(rows.astype(x.dtype), mode="drop", wrap_negative_indices=False)

    def add_to_slots(self, x: Array, rows: Array) -> Array:
        return x.at[self.slots].add(rows.astype(x.dtype), mode="drop", wrap_negative_indices=False)

    def load(self, store: Array) -> Array:
        assert self.start is not None
        return lax.dynamic_slice_in_dim(store, self.start, self.slots.size).reshape(*self.slots.shape, store.shape[1])

    def save(self, store: Array, rows: Array) -> Array:
        if self.start is None:
            return store
        if self.slots.ndim > 1:
            return rows.astype(store.dtype).reshape(store.shape)
        rows = jnp.where(self.live, rows.astype(store.dtype), self.load(store))
        return lax.dynamic_update_slice_in_dim(store, rows, self.start, 0)


# Takes a tile, its experts' matrices and a state. Gives the next state, and its terms of the sums for those experts.
Step = Callable[[Tile, Tree, Tree], tuple[Tree, Tree]]
# The state and the sums.
Carry = tuple[Tree, Tree]


@dataclasses.dataclass(frozen=True)
class Routes:
    """Where the slots go, and how their tiles are multiplied.

    Attributes:
        experts: Integers of shape (tokens, slots of each). Padding has the value `count`.
        count: How many experts there are.
        dtype: That of the result.
    """

    experts: Array
    count: int
    schedule: Schedule
    dtype: np.dtype
    precision: lax.PrecisionLike

    def times(self, rows: Array, matrix: Array, *, transposed: bool = False) -> Array:
        return self._product(rows, matrix, -1, -1 if transposed else -2, self._operands)

    def outer(self, a: Array, b: Array) -> Array:
        """The sum of the outer products of a tile's rows. It is wide if a loop may go on to add to it."""
        return self._product(a, b, -2, -2, self._operands if a.ndim > 2 else wide_dtype(self.dtype))

    def fold(self, step: Step, matrices: Tree, state: Tree, summed: Tree = None) -> Carry:
        """Run `step` on every tile. Return the last state, and the sums of its terms, which are like `summed`."""
        vary = partial(jax.tree.map, varying_like([self.experts]))
        state = vary(state)

        def unchanged() -> Carry:
            return state, vary(jax.tree.map(jnp.zeros_like, summed))

        if 0 in (self.experts.size, self.count):
            return unchanged()
        if not self.schedule.heights:
            return self._singly(step, matrices, state, summed)
        runs, (*lower, top) = _Runs.of(self, step, matrices), self.schedule.heights
        carry, starts = (
            runs.together(state, summed, unchanged) if self.schedule.capacity else (unchanged(), runs.starts)
        )
        whole, rest = jnp.divmod(runs.ends - starts, top)
        for below, height in zip([0, *lower], lower, strict=False):
            carry = runs.in_turn(
                carry, height, runs.ends - rest, ((below < rest) & (rest <= height)).astype(rest.dtype)
            )
        return runs.in_turn(carry, top, starts, whole + (rest > max(lower, default=0)))

    def tile(self, slots: Array, live: Array, start: Array | int | None = None) -> Tile:
        slots = jnp.where(live, slots, jnp.asarray(self.experts.size, slots.dtype))
        return Tile(slots, slots // jnp.asarray(self.experts.shape[1], slots.dtype), live[..., None], start)

    def _singly(self, step: Step, matrices: Tree, state: Tree, summed: Tree) -> Carry:
        keys = self.experts.ravel()
        tile = self.tile(iota(keys.size)[:, None], keys[:, None] < self.count)
        state, terms = step(tile, jax.tree.map(lambda w: tile.only(take_clamped(w, keys)), matrices), state)
        return state, jax.tree.map(lambda w, x: add_at(self.count, keys, widen(x)).astype(w.dtype), summed, terms)

    @property
    def _operands(self) -> np.dtype:
        return wide_dtype(self.dtype) if self.schedule.widens else self.dtype

    def _product(self, a: Array, b: Array, left: int, right: int, dtype: DTypeLike) -> Array:
        batch = tuple(range(a.ndim - 2))
        axes = ((a.ndim + left,), (b.ndim + right,)), (batch, batch)
        return lax.dot_general(a.astype(self._operands), b.astype(self._operands), axes, self.precision, dtype)


class _Runs(NamedTuple):
    """The slots in the `order` of their experts, the run of each expert among them, and the work to do on those."""

    routes: Routes
    step: Step
    matrices: Tree
    order: Array
    starts: Array
    ends: Array

    @classmethod
    def of(cls, routes: Routes, step: Step, matrices: Tree) -> "_Runs":
        keys = routes.experts.ravel()
        offsets = jnp.pad(jnp.cumsum(add_at(routes.count, keys, jnp.ones_like(keys)), dtype=keys.dtype), (1, 0))
        if is_known(keys.size, routes.count):
            order = add_at(keys.size, stable_places(keys, offsets), iota(keys.size))
        else:
            order = lax.sort((keys, iota(keys.size)), num_keys=1)[1]
        return cls(routes, step, matrices, order, offsets[:-1], offsets[1:])

    def together(self, state: Tree, summed: Tree, unchanged: Callable[[], Carry]) -> tuple[Carry, Array]:
        """One tile for every expert, unless most would be empty. Also returns where the remaining slots start."""
        room, (height, *_) = self.routes.schedule.capacity, self.routes.schedule.heights
        taken = jnp.minimum(self.ends - self.starts, room)
        pays = _most((ceil_div(taken, height) * height).sum()) >= self.routes.count * room // 2

        def run() -> Carry:
            places = self.starts[:, None] + iota(room)
            tile = self.routes.tile(take_clamped(self.order, places), places < self.ends[:, None], 0)
            found, terms = self.step(tile, self.matrices, state)
            return found, jax.tree.map(lambda w, x: x.astype(w.dtype), summed, terms)

        return lax.cond(pays, run, unchanged), self.starts + jnp.where(pays, taken, 0)

    def in_turn(self, carry: Carry, height: int, starts: Array, counts: Array) -> Carry:
        """Loop over `counts[e]` tiles of each expert e, of which the first begins at `starts[e]`.

        A visit to an expert copies its matrices and adds to its sums. It takes one tile or, so that sums in half
        precision are rounded only once, all of them.
        """
        is_nested = height == self.routes.schedule.heights[-1] and any(
            x.dtype != wide_dtype(x.dtype) for x in jax.tree.leaves(carry[1])
        )
        visits = jnp.minimum(counts, 1) if is_nested else counts
        totals = jnp.cumsum(visits, dtype=visits.dtype)

        def visit(index: Array, carry: Carry) -> Carry:
            expert = jnp.minimum((totals <= index).sum(dtype=jnp.int32), self.routes.count - 1)
            of_expert = partial(lax.dynamic_index_in_dim, index=expert, keepdims=False, allow_negative_indices=False)
            (state, sums), own = carry, jax.tree.map(of_expert, self.matrices)
            end = jnp.where(index < totals[-1], of_expert(self.ends), 0)

            def run(number: Array, state: Tree) -> Carry:
                start = of_expert(starts) + number * height
                places, kept = start + iota(height), None if self.routes.schedule.capacity else start
                return self.step(self.routes.tile(take_clamped(self.order, places), places < end, kept), own, state)

            def add(number: Array, carry: Carry) -> Carry:
                state, terms = run(number, carry[0])
                return state, jax.tree.map(jnp.add, carry[1], terms)

            if is_nested:
                wide = jax.tree.map(lambda x: of_expert(x).astype(wide_dtype(self.routes.dtype)), sums)
                state, found = _loop(of_expert(counts), add, (state, wide))
            else:
                state, terms = run(index - of_expert(totals - visits), state)
                found = jax.tree.map(lambda x, term: of_expert(x) + term, sums, terms)
            put = partial(lax.dynamic_update_index_in_dim, index=expert, axis=0, allow_negative_indices=False)
            return state, jax.tree.map(lambda x, total: put(x, total.astype(x.dtype)), sums, found)

        return _loop(totals[-1], visit, carry)


def _loop(count: Array, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Under a vmap, every member takes the steps of the longest. Its spare steps must change nothing."""
    return lax.fori_loop(jnp.int32(0), _most(count), step, carry)


@jax.custom_batching.custom_vmap
def _most(count: Array) -> Array:
    """The largest, over the members of a vmap too. A loop of a mapped length would copy its state in every step."""
    return count.max(initial=0)


_most.def_vmap(lambda size, batched, count: (_most(count), False))
