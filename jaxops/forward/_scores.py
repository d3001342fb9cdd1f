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
from jaxops._core.dtypes import wide_dtype, widen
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
    """A weight of 0 does not cancel a NaN in a matrix product, so none may enter one. Its `poison` stands in for it."""
    return jnp.where(jnp.isfinite(x), x, 0)


def poison(x: Array) -> Array:
    """0 for each vector of features, or NaN if one of them is not finite."""
    x = widen(lax.stop_gradient(x))
    return (x - x).sum(-1)


def _scrambled(x: Array) -> Array:
    """The last step of MurmurHash3 (Appleby, 2011), in which every bit of `x` flips every other half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class Scores:
    """One call, with its arrays in the axes above. `skipping` leaves out masked tiles, in a loop with no derivative.

    The arrays with features are reshaped tile by tile. Outside the loop, XLA's CPU backend would copy them.
    """

    def __init__(self, inputs: Inputs, options: Options, tiling: Tiling, *, skipping: bool) -> None:
        self.inputs, self.options, self.skipping, self.wide = inputs, options, skipping, wide_dtype(options.dtype)
        *self.batch, queries, heads, _ = inputs.query.shape
        keys, key_heads = inputs.key.shape[-3:-1]
        (a, b), (j, k), g = tiles.by_device(math.prod(self.batch)), tiles.by_device(key_heads), heads // key_heads
        self.rows = (a, b, j, k, g, queries)
        self.bias, self.mask = (None if x is None else self._as_scores(x) for x in (inputs.bias, inputs.mask))
        self.query_lengths, self.key_lengths, self.ids = (
            None if x is None else x.reshape(a, b, 1, 1, 1, size)
            for x, size in zip(inputs[6:], (1, 1, queries), strict=True)
        )
        self.poison = (poison(inputs.key) + poison(inputs.value)).astype(self.wide)
        self.seeds = self._seeds(keys) if options.dropout_rate else None

        by_query = Cut.even(queries, max(tiling.side // g, tiling.side // 4) if is_known(g) else tiling.side)
        self.keys = Cut.even(keys, self._widest(by_query.size, tiling.side))
        one = g * by_query.size * self.keys.size
        room = tiling.scores // one if is_known(one, k) else 0
        self.cuts = {"B": Cut.exact(b, room // k if room else 1), "K": Cut.exact(k, room), "T": by_query}

    def _widest(self, queries: int, side: int) -> int:
        """The most keys in a tile. With a window, whole tiles just span the keys that a tile of queries sees."""
        left, right = self.options.left, self.options.right
        if left is None or right is None or not is_known(queries):
            return side
        return ceil_div(band := left + queries + right, max(band // side, 1))

    def _as_scores(self, x: Array) -> Array:
        """From (batch..., heads, queries, keys), where any size may be 1."""
        shared = all(size == 1 for size in x.shape[:-3])
        x = x if shared else jnp.broadcast_to(x, (*self.batch, *x.shape[-3:]))
        batch, heads = (1, 1) if shared else self.rows[:2], (1, 1, 1) if x.shape[-3] == 1 else self.rows[2:5]
        return x.reshape(*batch, *heads, *x.shape[-2:])

    def _seeds(self, keys: int) -> tuple[Array, Array]:
        """Random bits for each query and each key. Hashing their sums is cheap, and does not depend on the tiles."""
        assert self.inputs.dropout_key is not None
        rows = (1, 1, 1, 1, 1, self.rows[-1]) if self.options.broadcast_dropout else self.rows
        of_rows, of_keys = jax.random.split(self.inputs.dropout_key)
        return jax.random.bits(of_rows, rows, jnp.uint32), jax.random.bits(of_keys, (keys,), jnp.uint32)

    def like_queries(self, x: Array) -> tuple[int, ...]:
        """The shape in the axes `QUERIES` of an array with the features of `x`."""
        a, b, j, k, g, t = self.rows
        return a, b, t, j, k, g, x.shape[-1]

    def like_keys(self, x: Array) -> tuple[int, ...]:
        a, b, j, k, _, _ = self.rows
        return a, b, self.keys.length, j, k, x.shape[-1]

    def of_queries(self, tile: Tile, x: Array) -> Array:
        """A tile of an array with features for each query, in the axes `ROWS` and H."""
        return jnp.moveaxis(tile.of(x.reshape(self.like_queries(x)), QUERIES), 2, -2)

    def of_keys(self, tile: Tile, x: Array) -> Array:
        return tile.of(x.reshape(self.like_keys(x)), KEYS)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, self.wide), self.inputs.query)

    def product(self, axes: str, a: Array, b: Array) -> Array:
        return tiles.product(axes, a, b, self.options.dtype, self.options.precision)

    def over_queries(self, step: Callable[[Tile, T], T], state: T) -> T:
        count = math.prod(cut.runs for cut in self.cuts.values())
        return tiles.loop(count, lambda index, state: step(tiles.tile_number(index, self.cuts), state), state)

    def over_keys(self, rows: Tile, step: Callable[[Tile, T], T], state: T) -> T:
        """Take a step for each tile of keys that these rows may see."""
        if not self.skipping or self.keys.runs == 1:
            return tiles.loop(self.keys.runs, lambda i, state: step(rows.along(S=self.keys.span(i)), state), state)
        start, stop = self._in_sight(rows)
        count = lax.div(stop - start + (size := jnp.asarray(self.keys.size, jnp.int32)) - 1, size)
        return lax.fori_loop(0, count, lambda i, state: step(rows.along(S=self.keys.span(i, start)), state), state)

    def _in_sight(self, rows: Tile) -> tuple[Array, Array]:
        """A range that holds every key that one of these rows sees."""
        left, right, span = self.options.left, self.options.right, rows["T"]
        start = jnp.int32(0) if left is None else jnp.maximum(span.fresh - left, jnp.int32(0))
        stop = end = jnp.asarray(self.keys.length, jnp.int32)
        if right is not None:
            stop = jnp.minimum(stop, jnp.asarray(span.start + span.size + right, jnp.int32))
        if self.key_lengths is not None:
            stop = jnp.minimum(stop, rows.of(self.key_lengths, ROWS).max().astype(jnp.int32))
        if self.query_lengths is not None:
            stop = jnp.where(span.fresh < rows.of(self.query_lengths, ROWS).max(), stop, 0)
        if self.mask is None and self.ids is None:
            return start, stop
        places = lax.iota(jnp.int32, self.keys.length)
        wanted = (places >= start) & (places < stop)
        if self.mask is not None:
            wanted &= rows.of(self.mask, SCORES).any(range(6))
        if self.ids is not None:
            own, ids = rows.of(self.ids, ROWS), rows.of(self.ids, "AB____")
            lowest = jnp.where(own < 0, jnp.iinfo(own.dtype).max, own).min(-1, keepdims=True)
            wanted &= ((ids >= lowest) & (ids <= own.max(-1, keepdims=True))).any(range(5))
        return jnp.where(wanted, places, end).min(), jnp.where(wanted, places + 1, 0).max()

    def _seen(self, tile: Tile) -> Array:
        """Which keys each query of a tile sees. None are seen where it overlaps an earlier tile."""
        left, right, queries, keys = (
            self.options.left,
            self.options.right,
            tile["T"].places()[:, None],
            tile["S"].places(),
        )
        seen = keys >= tile["S"].fresh
        if self.cuts["T"].overlaps():
            seen &= queries >= tile["T"].fresh
        if left is not None:
            seen &= keys >= queries - left
        if right is not None:
            seen &= keys <= queries + right
        for places, lengths in ((queries, self.query_lengths), (keys, self.key_lengths)):
            if lengths is not None:
                seen &= places < tile.of(lengths, ROWS)[..., None]
        if self.ids is not None:
            own = tile.of(self.ids, ROWS)[..., None]
            seen &= (own >= 0) & (own == tile.of(self.ids, "AB___S")[..., None, :])
        return seen if self.mask is None else seen & tile.of(self.mask, SCORES)

    def tile(self, tile: Tile, query: Array, key: Array) -> tuple[Array, Array | float]:
        """The scores, which are -inf where a key is not seen; and their slopes with respect to the products.

        Adding the poison also fixes how they round, whatever the compiler fuses. The backward pass must find the same
        bits, since the last bit of a large score is a large factor in its weight.
        """
        options, seen, scores = self.options, self._seen(tile), self.product(f"{ROWS}H,{KEYS}->{SCORES}", query, key)
        spoilt = jnp.moveaxis(self.of_keys(tile, self.poison[..., None]), 2, -1)[..., None, :]
        slope: Array | float = options.scale
        if options.cap is None:
            scores = scores * options.scale + spoilt
        else:
            bent = jnp.tanh(scores * (options.scale / options.cap))
            scores, slope = bent * options.cap + spoilt, (1 - bent) * (1 + bent) * options.scale
        if self.bias is not None:
            bias = tile.of(self.bias, SCORES).astype(self.wide)
            scores, seen = scores + bias, seen & (bias != -jnp.inf)
        return jnp.where(seen, scores, -jnp.inf), slope

    def dropped(self, tile: Tile, x: Array) -> Array:
        """A tile after dropout."""
        if self.seeds is None:
            return x
        rate, (of_rows, of_keys) = self.options.dropout_rate, self.seeds
        bits = _scrambled(tile.of(of_rows, ROWS)[..., None] + tile.of(of_keys, "S"))
        kept = bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))
        return jnp.where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0)
