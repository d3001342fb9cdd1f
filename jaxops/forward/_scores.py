"""The attention scores, a tile at a time: which tiles there are, what each query sees in one, and what dropout keeps.

The axes are A and B for the batch, J and K for the key heads, G for the queries' heads that share a key head, T for the
queries, S for the keys and H for the features. A and J take any sharding, and are never cut.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics import tiles
from jaxops._numerics.blocks import is_known
from jaxops._numerics.rows import ceil_div
from jaxops._numerics.tiles import Cut, Tile

T = TypeVar("T")
QUERIES, KEYS, ROWS, SCORES = "ABTJKGH", "ABSJKH", "ABJKGT", "ABJKGTS"


class Tiling(NamedTuple):
    """The most keys in a tile, and the scores to fill it up to with further heads and sequences."""

    side: int
    scores: int


# XLA's CPU backend leaves a product of less than 512 x 512 to one core.
TILING = ByBackend(cpu=Tiling(512, 2**18), accelerator=Tiling(2048, 2**27))


class Inputs(NamedTuple):
    """The arrays of a call, with any number of batch axes. `bias` and `mask` have as many axes as `query`."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    dropout_key: Array | None
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    segment_ids: Array | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a call. A query sees at most `left` keys before its own place, and `right` after it."""

    dtype: np.dtype
    scale: float
    left: int | None
    right: int | None
    cap: float | None
    dropout_rate: float
    broadcast_dropout: bool
    precision: lax.PrecisionLike
    with_logsumexp: bool


def finite(x: Array) -> Array:
    """A weight of 0 does not cancel a NaN in a matrix product, so none may enter one. `Scores.poison` stands in."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _scrambled(x: Array) -> Array:
    """The last step of MurmurHash3 (Appleby, 2011), in which every bit of `x` flips every other half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class Scores:
    """One call, with its arrays in the axes above. `skipping` leaves out masked tiles, in a loop with no derivative."""

    def __init__(self, inputs: Inputs, options: Options, tiling: Tiling, *, skipping: bool) -> None:
        self.inputs, self.options, self.skipping, self.wide = inputs, options, skipping, wide_dtype(options.dtype)
        *self.batch, queries, self.heads, _ = inputs.query.shape
        keys, key_heads = inputs.key.shape[-3:-1]
        (a, b), (j, k) = tiles.by_device(math.prod(self.batch)), tiles.by_device(key_heads)
        g = self.heads // key_heads
        self.rows = (a, b, j, k, g, queries)
        self.key, self.value = self.as_keys(inputs.key), self.as_keys(inputs.value)
        self.bias, self.mask = (None if x is None else self.as_scores(x) for x in (inputs.bias, inputs.mask))
        self.ids = None if inputs.segment_ids is None else inputs.segment_ids.reshape(a, b, 1, 1, 1, queries)
        self.first, self.last = self._ranges(keys)
        self.poison, self.seeds = self._poison(), self._seeds(keys) if options.dropout_rate else None

        self.keys = Cut.even(keys, tiling.side)
        by_query = Cut.even(queries, max(tiling.side // g, tiling.side // 4) if is_known(g) else tiling.side)
        one = g * by_query.size * self.keys.size
        room = tiling.scores // one if is_known(one) else 1
        by_head = Cut.exact(k, room)
        self.cuts = {"B": Cut.exact(b, room // k if is_known(k) else 1), "K": by_head, "T": by_query}

    def like_queries(self, x: Array) -> tuple[int, ...]:
        """The shape in the axes above of an array with features for each query."""
        a, b, j, k, g, t = self.rows
        return a, b, t, j, k, g, x.shape[-1]

    def by_rows(self, rows: Tile, x: Array) -> Array:
        """A tile of such an array. If that were reshaped outside the loop, XLA's CPU backend would copy it."""
        return jnp.moveaxis(rows.of(x.reshape(self.like_queries(x)), QUERIES), 2, -2)

    def as_keys(self, x: Array) -> Array:
        a, b, j, k, _, _ = self.rows
        return x.reshape(a, b, x.shape[-3], j, k, x.shape[-1])

    def as_scores(self, x: Array) -> Array:
        """From (batch..., heads, queries, keys), where any size may be 1."""
        shared = all(size == 1 for size in x.shape[:-3])
        x = x if shared else jnp.broadcast_to(x, (*self.batch, *x.shape[-3:]))
        batch, heads = (1, 1) if shared else self.rows[:2], (1, 1, 1) if x.shape[-3] == 1 else self.rows[2:5]
        return x.reshape(*batch, *heads, *x.shape[-2:])

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, self.wide), self.key)

    def product(self, axes: str, a: Array, b: Array) -> Array:
        return tiles.product(axes, a, b, self.options.dtype, self.options.precision)

    def _ranges(self, keys: int) -> tuple[Array, Array]:
        """For each query, the first key that it may see, and the one after the last."""
        inputs, options, (a, b, *_, queries) = self.inputs, self.options, self.rows
        places, end = lax.iota(jnp.int32, queries).reshape(1, 1, 1, 1, 1, queries), jnp.asarray(keys, jnp.int32)
        first = jnp.zeros_like(places) if options.left is None else jnp.maximum(places - options.left, 0)
        last = jnp.full_like(places, end) if options.right is None else jnp.minimum(places + (options.right + 1), end)
        if inputs.key_lengths is not None:
            last = jnp.minimum(last, inputs.key_lengths.astype(jnp.int32).reshape(a, b, 1, 1, 1, 1))
        if inputs.query_lengths is not None:
            last = jnp.where(places < inputs.query_lengths.reshape(a, b, 1, 1, 1, 1), last, 0)
        return first, last if self.ids is None else jnp.where(self.ids < 0, 0, last)

    def _seeds(self, keys: int) -> tuple[Array, Array]:
        """Random bits for each query and each key. Hashing their sums is cheap, and does not depend on the tiles."""
        assert self.inputs.dropout_key is not None
        rows = (1, 1, 1, 1, 1, self.rows[-1]) if self.options.broadcast_dropout else self.rows
        of_rows, of_keys = jax.random.split(self.inputs.dropout_key)
        return jax.random.bits(of_rows, rows, jnp.uint32), jax.random.bits(of_keys, (keys,), jnp.uint32)

    def over_queries(self, step: Callable[[Tile, T], T], state: T) -> T:
        count = math.prod(cut.runs for cut in self.cuts.values())
        return tiles.loop(count, lambda index, state: step(tiles.tile_number(index, self.cuts), state), state)

    def over_keys(self, rows: Tile, step: Callable[[Tile, T], T], state: T) -> T:
        """Take a step for each tile of keys that these rows may see."""
        if not self.skipping or self.keys.runs == 1:
            return tiles.loop(self.keys.runs, lambda i, state: step(rows.along(S=self.keys.span(i)), state), state)
        places, end = lax.iota(jnp.int32, self.keys.length), jnp.asarray(self.keys.length, jnp.int32)
        first, last = self._range(rows)
        live = first < last
        wanted = (places >= jnp.where(live, first, end).min()) & (places < jnp.where(live, last, 0).max())
        if self.mask is not None:
            wanted &= rows.of(self.mask, SCORES).any(range(6))
        if self.ids is not None:
            own, ids = rows.of(self.ids, ROWS), rows.of(self.ids, "AB____")
            lowest = jnp.where(live, own, own.max(-1, keepdims=True)).min(-1, keepdims=True)
            wanted &= ((ids >= lowest) & (ids <= own.max(-1, keepdims=True))).any(range(5))
        start, stop = jnp.where(wanted, places, end).min(), jnp.where(wanted, places + 1, 0).max()
        count = ceil_div(stop - start, jnp.asarray(self.keys.size, jnp.int32))
        return lax.fori_loop(0, count, lambda i, state: step(rows.along(S=self.keys.span(i, start)), state), state)

    def _range(self, rows: Tile) -> tuple[Array, Array]:
        """That of each row of a tile. A row that the tile before has dealt with sees nothing."""
        last = jnp.where(rows["T"].places() >= rows["T"].fresh, rows.of(self.last, ROWS), 0)
        return rows.of(self.first, ROWS), last

    def tile(self, tile: Tile, query: Array, key: Array) -> tuple[Array, Array | float]:
        """The scores, which are -inf where a key is not seen; and their slopes with respect to the products.

        Adding the poison also fixes how they round, whatever the compiler fuses. The backward pass must find the same
        bits, since the last bit of a large score is a large factor in its weight.
        """
        options, (first, last), places = self.options, self._range(tile), tile["S"].places()
        seen = (places >= jnp.maximum(first, tile["S"].fresh)[..., None]) & (places < last[..., None])
        if self.mask is not None:
            seen &= tile.of(self.mask, SCORES)
        if self.ids is not None:
            seen &= tile.of(self.ids, ROWS)[..., None] == tile.of(self.ids, "AB___S")[..., None, :]
        scores, poison = self.product(f"{ROWS}H,{KEYS}->{SCORES}", query, key), tile.of(self.poison, SCORES)
        slope: Array | float = options.scale
        if options.cap is None:
            scores = scores * options.scale + poison
        else:
            bent = jnp.tanh(scores * (options.scale / options.cap))
            scores, slope = bent * options.cap + poison, (1 - bent) * (1 + bent) * options.scale
        if self.bias is not None:
            bias = tile.of(self.bias, SCORES).astype(self.wide)
            scores, seen = scores + bias, seen & (bias != -jnp.inf)
        return jnp.where(seen, scores, -jnp.inf), slope

    def _poison(self) -> Array:
        """0 for each key, or NaN if it or its value is not finite."""
        spoilt = ~(jnp.isfinite(self.key).all(-1) & jnp.isfinite(self.value).all(-1))
        return jnp.moveaxis(jnp.where(spoilt, self.wide.type(np.nan), 0), 2, -1)[..., None, None, :]

    def dropped(self, tile: Tile, x: Array) -> Array:
        """A tile after dropout."""
        if self.seeds is None:
            return x
        rate, (of_rows, of_keys) = self.options.dropout_rate, self.seeds
        bits = _scrambled(tile.of(of_rows, ROWS)[..., None] + tile.of(of_keys, "S"))
        kept = bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))
        return jnp.where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0)
