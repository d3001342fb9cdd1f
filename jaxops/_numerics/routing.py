"""Brings rows to the matrices of their experts, in tiles whose number follows the routing.

A slot is one pair of a token and an expert. The slots are sorted by expert, as in MegaBlocks (Gale et al., 2022), and a
tile is a run of one expert's slots. It gathers its own rows, so no sorted copy of the tokens is ever stored.
"""

import dataclasses
import itertools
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
from jaxops._numerics.basics import add_at, iota, take_clamped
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
        return _added(x, self.tokens, rows)

    def add_to_slots(self, x: Array, rows: Array) -> Array:
        return _added(x, self.slots, rows)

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

    @property
    def operands(self) -> np.dtype:
        """The dtype in which tiles are multiplied, and in which loops carry the arrays that they write only once."""
        return wide_dtype(self.dtype) if self.schedule.widens else self.dtype

    def times(self, rows: Array, matrix: Array, *, transposed: bool = False) -> Array:
        """A tile's rows times its matrix, or times the transpose of that."""
        if rows.shape[-2] == 1 and not self.schedule.widens and not transposed:
            # An accelerator then reads a gathered matrix where it is. For a product it would make a copy.
            return (widen(rows).mT * widen(matrix)).sum(-2, keepdims=True).astype(self.operands)
        return self._product(rows, matrix, -1, -1 if transposed else -2, self.operands)

    def outer(self, a: Array, b: Array) -> Array:
        """The sum of the outer products of a tile's rows. It is wide if a loop may go on to add to it."""
        return self._product(a, b, -2, -2, self.operands if a.ndim > 2 else wide_dtype(self.dtype))

    def fold(self, step: Step, matrices: Tree, state: Tree, summed: Tree = None) -> Carry:
        """Run `step` on every tile. Return the last state, and the sums of its terms, in the shapes of `summed`."""
        vary = partial(jax.tree.map, varying_like([self.experts]))
        state = vary(state)

        def idle() -> Carry:
            return state, vary(jax.tree.map(lambda w: jnp.zeros(w.shape, self.operands), summed))

        if 0 in (self.experts.size, self.count):
            return idle()
        if not self.schedule.heights:
            return self._singly(step, matrices, state)
        runs, (*lower, top) = _Runs.of(self, step, matrices), self.schedule.heights
        carry, starts = runs.together(state, idle) if self.schedule.capacity else (idle(), runs.starts)
        # What is left of a run after its tallest tiles takes the lowest tile that holds it.
        whole, rest = jnp.divmod(runs.ends - starts, top)
        for below, height in itertools.pairwise([0, *lower]):
            carry = runs.in_turn(carry, height, runs.ends - rest, (below < rest) & (rest <= height))
        return runs.in_turn(carry, top, starts, whole + (rest > max(lower, default=0)))

    def tile(self, slots: Array, live: Array, start: Array | int | None = None) -> Tile:
        slots = jnp.where(live, slots, jnp.asarray(self.experts.size, slots.dtype))
        return Tile(slots, slots // jnp.asarray(self.experts.shape[1], slots.dtype), live[..., None], start)

    def _singly(self, step: Step, matrices: Tree, state: Tree) -> Carry:
        keys = self.experts.ravel()
        tile = self.tile(iota(keys.size)[:, None], keys[:, None] < self.count)
        state, terms = step(tile, jax.tree.map(lambda w: tile.only(take_clamped(w, keys)), matrices), state)
        return state, jax.tree.map(lambda term: add_at(self.count, keys, widen(term)), terms)

    def _product(self, a: Array, b: Array, left: int, right: int, dtype: DTypeLike) -> Array:
        batch = tuple(range(a.ndim - 2))
        axes = ((a.ndim + left,), (b.ndim + right,)), (batch, batch)
        return lax.dot_general(a.astype(self.operands), b.astype(self.operands), axes, self.precision, dtype)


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

    def together(self, state: Tree, idle: Callable[[], Carry]) -> tuple[Carry, Array]:
        """One tile for every expert, unless they would be too empty. Also returns where the other slots start."""
        room, sizes = self.routes.schedule.capacity, self.ends - self.starts
        pays = _most(self.routes.schedule.pays(sizes).astype(jnp.int32)) > 0

        def run() -> Carry:
            return self.step(self._tile(self.starts[:, None], self.ends[:, None], room, 0), self.matrices, state)

        return lax.cond(pays, run, idle), self.starts + jnp.where(pays, jnp.minimum(sizes, room), 0)

    def in_turn(self, carry: Carry, height: int, starts: Array, counts: Array) -> Carry:
        """Loop over `counts[e]` tiles of each expert e, of which the first begins at `starts[e]`.

        A visit to an expert copies its matrices and adds to its sums. It takes one tile or, so that a sum in half
        precision is rounded only once, all of them.
        """
        is_nested = any(x.dtype != wide_dtype(x.dtype) for x in jax.tree.leaves(carry[1]))
        visits = (counts > 0 if is_nested else counts).astype(jnp.int32)
        totals = jnp.cumsum(visits, dtype=jnp.int32)

        def visit(index: Array, carry: Carry) -> Carry:
            expert = (totals <= index).sum(dtype=jnp.int32)  # `count` in a spare step
            of_expert = partial(lax.dynamic_index_in_dim, index=expert, keepdims=False, allow_negative_indices=False)
            # Without the barrier, XLA's CPU backend widens the half precision matrices of all experts before the loop.
            stacks, _ = lax.optimization_barrier((self.matrices, index))
            (state, sums), matrices = carry, jax.tree.map(of_expert, stacks)
            end = jnp.where(index < totals[-1], of_expert(self.ends), 0)

            def run(number: Array, state: Tree) -> Carry:
                start = of_expert(starts) + number * height
                kept = None if self.routes.schedule.capacity else start
                return self.step(self._tile(start, end, height, kept), matrices, state)

            def add(number: Array, carry: Carry) -> Carry:
                state, terms = run(number, carry[0])
                return state, jax.tree.map(jnp.add, carry[1], terms)

            if not is_nested:
                state, terms = run(index - of_expert(totals - visits), state)
                return state, jax.tree.map(lambda x, term: _added(x, expert[None], term[None]), sums, terms)
            state, found = _loop(of_expert(counts), add, (state, jax.tree.map(lambda x: widen(of_expert(x)), sums)))
            put = partial(lax.dynamic_update_index_in_dim, index=expert, axis=0, allow_negative_indices=False)
            return state, jax.tree.map(lambda x, total: put(x, total.astype(x.dtype)), sums, found)

        return _loop(totals[-1], visit, carry)

    def _tile(self, start: Array, end: Array, height: int, kept: Array | int | None) -> Tile:
        places = start + iota(height)
        return self.routes.tile(take_clamped(self.order, places), places < end, kept)


def _added(x: Array, places: Array, rows: Array) -> Array:
    return x.at[places].add(rows.astype(x.dtype), mode="drop", wrap_negative_indices=False)


def _loop(count: Array, step: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Under a vmap, every member takes the steps of the longest. Its spare steps must change nothing."""
    return lax.fori_loop(jnp.int32(0), _most(count), step, carry)


@jax.custom_batching.custom_vmap
def _most(count: Array) -> Array:
    """The largest, over the members of a vmap too. A loop of a mapped length would copy its state in every step."""
    return count.max(initial=0)


_most.def_vmap(lambda size, batched, count: (_most(count), False))
