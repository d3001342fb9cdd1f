"""Which keys each query of attention sees, and so which tiles have to be visited."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import pointwise
from jaxops._core.closure import Closure
from jaxops._core.sharding import vary_like
from jaxops._core.shards import Shard, batch_letters
from jaxops._numerics import tiles
from jaxops._numerics.tiles import Cut, Position, Tile
from jaxops.forward._grid import SCORES, Grid

T = TypeVar("T")

# A window this wide hides nothing, and still leaves room in an int32 for a position.
WIDEST = 2**30


class Places(NamedTuple):
    """Where the scores of a tile stand in the whole call, in shapes that broadcast."""

    batch: Array
    head: Array
    query: Array
    key: Array


def reads(function: Closure | None, place: str) -> bool:
    """Whether a `score_mod` or a `mask_mod` uses one of the `Places`, which are its last arguments."""
    return function is not None and pointwise.reads(function)[Places._fields.index(place) - len(Places._fields)]


def _int32(x: Array) -> Array:
    """A length or a side of a window, of which a larger one than `WIDEST` means no more."""
    return (jnp.minimum(x, x.dtype.type(WIDEST)) if x.dtype.itemsize >= 4 else x).astype(jnp.int32)


class Sight:
    """All that hides keys, but for a score of -inf. `skipping` leaves out hidden tiles, in a loop with no transpose.

    Attributes:
        first_query, first_key: Their numbers in the whole sequence, of which this device may have a part.
        is_void: Whether a traced window has a negative side, which no error can report.
    """

    def __init__(self, grid: Grid, shard: Shard, *, skipping: bool) -> None:
        inputs, options = grid.inputs, grid.options
        self.grid, self.shard, self.skipping = grid, shard, skipping and grid.keys.runs != 1
        starts: tuple[Position, Position] = inputs.starts or (0, 0)
        self.first_query, self.first_key = starts[0] + shard.part("t") * grid.rows[-1], starts[1]
        self.is_void = sum(x < 0 for x in (inputs.left, inputs.right) if x is not None) > 0
        self.left, self.right = (
            static if traced is None else abs(_int32(traced))
            for static, traced in ((options.left, inputs.left), (options.right, inputs.right))
        )
        self.query_lengths, self.key_lengths = (
            None if x is None else grid.as_scores(_int32(x)[..., None, None, None])
            for x in (inputs.query_lengths, inputs.key_lengths)
        )
        self.offset = (
            None if inputs.offset is None else grid.as_scores(inputs.offset[..., None, None, None].astype("int32"))
        )
        self.mask = None if inputs.mask is None else grid.as_scores(inputs.mask)
        self.ids = inputs.segment_ids and (
            grid.as_scores(inputs.segment_ids[0][..., None, :, None]),
            grid.as_scores(inputs.segment_ids[1][..., None, None, :]),
        )
        self.has_gaps = any(x is not None for x in (self.mask, self.ids, inputs.mask_mod))
        self.survey = self._survey(inputs.mask_mod) if self.skipping and inputs.mask_mod else None

    def places(self, tile: Tile) -> Places:
        grid, shard = self.grid, self.shard
        *sizes, _, heads, _ = grid.inputs.query.shape
        batch = jnp.int32(0)
        for letter, size in zip(batch_letters(len(sizes)), sizes, strict=True):
            batch = batch[..., None] * size * shard.parts(letter) + shard.part(letter) * size + lax.iota("int32", size)
        head = lax.broadcast_to_rank(shard.part("n") * heads + lax.iota(jnp.int32, heads), len(sizes) + 1)
        batch, head = (tile.of(grid.as_scores(x[..., None, None]), SCORES) for x in (batch[..., None], head))
        return Places(batch, head, *self._positions(tile))

    def _positions(self, tile: Tile) -> tuple[Array, Array]:
        queries, keys = tile["T"].places()[:, None] + self.first_query, tile["S"].places()[None] + self.first_key
        return queries if self.offset is None else queries + tile.of(self.offset, SCORES), keys

    def seen(self, tile: Tile) -> Array:
        """Which keys each query of a tile sees. None are seen where it overlaps an earlier tile."""
        (queries, keys), seen = self._positions(tile), self._fresh(tile)
        if self.left is not None:
            seen &= keys >= queries - self.left
        if self.right is not None:
            seen &= keys - self.right <= queries
        if self.query_lengths is not None:
            seen &= tile["T"].places()[:, None] + self.first_query < tile.of(self.query_lengths, SCORES)
        if self.key_lengths is not None:
            seen &= keys < tile.of(self.key_lengths, SCORES)
        if self.ids:
            own, ids = (tile.of(x, SCORES) for x in self.ids)
            seen &= (own >= 0) & (own == ids)
        if mask_mod := self.grid.inputs.mask_mod:
            seen &= pointwise.applied(mask_mod, *self.places(tile))
        return seen if self.mask is None else seen & tile.of(self.mask, SCORES)

    def _fresh(self, tile: Tile) -> Array:
        grid, fresh = self.grid, jnp.asarray(True)
        if self.left is not None or self.has_gaps or grid.keys.overlaps():
            fresh &= tile["S"].places() >= tile["S"].fresh
        if grid.cuts["T"].overlaps():
            fresh &= tile["T"].places()[:, None] >= tile["T"].fresh
        return fresh

    def is_alike_in_groups(self) -> bool:
        """Whether the heads that share a key head see the same keys."""
        by_head = reads(self.grid.inputs.mask_mod, "head") and self.grid.rows[-2] != 1
        return not by_head and (self.mask is None or self.mask.shape[-3] == 1)

    def over_keys(self, rows: Tile, step: Callable[[Tile, T], T], state: T) -> T:
        """Take a step for each tile of keys of which these rows may see some."""
        keys = self.grid.keys

        def visit(index: Array | int, state: T, start: Array | None = None) -> T:
            return step(rows.along(S=keys.span(index, start)), state)

        if not self.skipping:
            return tiles.loop(keys.runs, visit, state)
        start, stop = self._range(rows)
        if not self.has_gaps:
            first = None if self.left is None else start
            return lax.fori_loop(0, self._runs_to(stop - start), lambda i, state: visit(i, state, first), state)
        places, wanted = lax.iota(jnp.int32, keys.length), tiles.common_flags(self._wanted(rows))

        def following(place: Array) -> Array:
            return jnp.where(wanted & (places >= place), places, stop).min()

        def advance(now: tuple[Array, T]) -> tuple[Array, T]:
            return following(now[0] + keys.size), visit(0, now[1], now[0])

        return lax.while_loop(lambda now: now[0] < stop, advance, (following(start), state))[1]

    def count(self, rows: Tile) -> Array:
        """How many keys some of these rows may see."""
        (start, stop), places = self._range(rows), lax.iota(jnp.int32, self.grid.keys.length)
        return (self._wanted(rows) & (places >= start) & (places < stop)).sum()

    def _runs_to(self, place: Array) -> Array:
        return lax.div(place + (size := jnp.asarray(self.grid.keys.size, jnp.int32)) - 1, size)

    def _range(self, rows: Tile) -> tuple[Array, Array]:
        """The keys that the window and the lengths leave to some of these rows."""
        (first, size, fresh), length = rows["T"], jnp.asarray(self.grid.keys.length, jnp.int32)
        offsets = jnp.int32(0) if self.offset is None else rows.of(self.offset, SCORES)
        shift, start, stop = self.first_query - self.first_key, jnp.int32(0), length
        if self.left is not None:
            start = jnp.maximum(fresh + shift + offsets.min() - self.left, 0)
        if self.right is not None:
            stop = jnp.minimum(first + size + shift + offsets.max(), length - self.right) + self.right
        if self.key_lengths is not None:
            stop = jnp.minimum(stop, rows.of(self.key_lengths, SCORES).max() - self.first_key)
        if self.query_lengths is not None:
            stop = jnp.where(fresh + self.first_query < rows.of(self.query_lengths, SCORES).max(), stop, 0)
        return tiles.common_range(start.astype(jnp.int32), stop.astype(jnp.int32))

    def _wanted(self, rows: Tile) -> Array:
        """For each key, whether the mask, the ids and the function leave it to some of these rows."""
        keys, leading = self.grid.keys, range(len(self.grid.rows))
        wanted = jnp.ones(keys.length, bool)
        if self.mask is not None:
            wanted &= rows.of(self.mask, SCORES).any(leading)
        if self.ids:
            own, ids = (rows.of(x, SCORES) for x in self.ids)
            lowest = jnp.where(own < 0, jnp.iinfo(own.dtype).max, own).min(-2, keepdims=True)
            wanted &= ((ids >= lowest) & (ids <= own.max(-2, keepdims=True))).any(leading)
        if self.survey:
            cuts, shown = self.survey
            wanted &= shown[tiles.number_of(rows, cuts)][lax.iota(jnp.int32, keys.length) // keys.size]
        return wanted

    def _survey(self, mask_mod: Closure) -> tuple[dict[str | int, Cut], Array]:
        """For each tile, whether the function shows any of it. Heads or sequences that it treats alike share one."""
        grid, by_head = self.grid, reads(mask_mod, "head")
        by_batch = reads(mask_mod, "batch") or (self.offset is not None and self.offset.size != 1)
        cuts = {axis: cut for axis, cut in grid.cuts.items() if {"T": True, "K": by_head}.get(str(axis), by_batch)}

        def for_queries(number: Array, shown: Array) -> Array:
            rows = tiles.tile_number(number, cuts)

            def for_keys(run: Array, shown: Array) -> Array:
                tile = rows.along(S=grid.keys.span(run))
                seen = pointwise.applied(mask_mod, *self.places(tile))
                return shown.at[number, run].set(seen.astype(jnp.int8).max() > 0)  # `any` is slow on a CPU

            start, stop = self._range(rows)
            return lax.fori_loop(self._runs_to(start + 1) - 1, self._runs_to(stop), for_keys, shown)

        count = math.prod(cut.runs for cut in cuts.values())
        return cuts, tiles.loop(
            count, for_queries, vary_like(jnp.zeros((count, grid.keys.runs), bool), grid.inputs.query)
        )
