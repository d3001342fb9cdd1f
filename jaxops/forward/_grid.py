"""How attention's scores are cut into tiles.

The axes are J and K for the key heads, G for the queries' heads that share a key head, T for the queries, S for the
keys and H for the features. If the kernel has whole arrays on a mesh, J takes any sharding, and is never cut. Each
batch axis is split likewise, and comes first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxops._core.backend import ByBackend
from jaxops._numerics import tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.tiles import Cut, Tile
from jaxops.forward._attention_call import Inputs, Options

T = TypeVar("T")
QUERIES, KEYS, ROWS, SCORES = "TJKGH", "SJKH", "JKGT", "JKGTS"

# An accelerator reads a cache of fewer elements whole, in less time than a loop takes to wait for the host.
_LARGE_CACHE = 2**26


class Tiling(NamedTuple):
    """How a backend works.

    Attributes:
        side: The fewest and the most keys in a tile. Where some tiles can be skipped, it has a quarter of them or less.
        scores: The fewest and the most to fill a tile up to, with further heads and sequences. It has an eighth of all.
        rounds: Whether a tile of weights is rounded for a product: to half precision for speed, or unasked to TF32.
    """

    side: tuple[int, int]
    scores: tuple[int, int]
    rounds: bool = False


# XLA's CPU backend leaves a product of less than 512 x 512 to one core.
TILING = ByBackend(
    cpu=Tiling((512, 512), (2**18, 2**18)), accelerator=Tiling((1024, 4096), (2**24, 2**27), rounds=True)
)


def takes_all_heads(inputs: Inputs, tiling: Tiling) -> bool:
    """The scores of a single query are far fewer than the keys' features, so an accelerator does not cut its rows."""
    return tiling.rounds and inputs.query.shape[-3] == 1


def may_skip_cache(inputs: Inputs, options: Options) -> bool:
    """Whether such a query is to read only the part of the keys that it sees."""
    hiding = options.left, options.right, inputs.left, inputs.key_lengths, inputs.mask, inputs.mask_mod
    return any(x is not None for x in hiding) and is_known(inputs.key.size) and inputs.key.size >= _LARGE_CACHE


class Grid:
    """The tiles of one call, whose arrays the compiler may yet spread over so many `devices`.

    Attributes:
        rows: The shape of the axes `ROWS`, after the batch.
        cuts, keys: Those of the rows, and that of the keys.
        is_flat: Whether there are so few queries that a tile of keys is larger than its scores.
    """

    def __init__(self, inputs: Inputs, options: Options, tiling: Tiling, devices: int) -> None:
        self.inputs, self.options, self.tiling = inputs, options, tiling
        *batch, queries, heads, features = inputs.query.shape
        keys, key_heads = inputs.key.shape[-3:-1]
        self.batch = tuple(part for size in batch for part in tiles.by_device(size, devices))
        (j, k), g = tiles.by_device(key_heads, devices), heads // key_heads
        self.rows = (*self.batch, j, k, g, queries)
        height, side = self._sides(keys, g if is_known(g) else 1)
        by_query = Cut.even(queries, height)
        self.is_flat = is_known(g * by_query.size * features) and g * by_query.size < features
        self.cuts: dict[str | int, Cut] = {"T": by_query}
        if takes_all_heads(inputs, tiling):
            skips = devices == 1 and may_skip_cache(inputs, options)
            self.keys = Cut.even(keys, ceil_div(keys, 4)) if skips else Cut(keys, keys)
        else:
            self.keys = Cut.even(keys, self._widest(by_query.size, side))
            one = self.keys.size * (features if self.is_flat else g * by_query.size)
            self.cuts = self._filled(one, devices) | self.cuts

    def _sides(self, keys: int, group: int) -> tuple[int, int]:
        """The most queries and keys in a tile. The first divides the second, so that causal tiles end together."""
        inputs, options = self.inputs, self.options
        hiding = options.left, options.right, inputs.left, inputs.mask, inputs.key_lengths, inputs.segment_ids
        parts = 16 if inputs.mask_mod else 1 if all(x is None for x in hiding) else 4
        side, (fewest, most) = tiles.part_of(keys, parts, self.tiling.side), self.tiling.side
        queries = side // (4 if group >= 4 else 2 if group >= 2 else 1)
        # The heads of a group are further rows, with which a CPU's products keep several cores busy on fewer keys.
        return queries, side if self.tiling.rounds or group == 1 else tiles.part_of(keys, parts, (fewest // 2, most))

    def _filled(self, one: int, devices: int) -> dict[str | int, Cut]:
        """Cut the batch and the heads so as to fill a tile, in which each head of a sequence has the size `one`."""
        lengths: dict[str | int, int] = {axis: self.batch[axis] for axis in range(1, len(self.batch), 2)}
        lengths["K"], shards = self.rows[-3], math.prod(self.batch[::2])
        scores = tiles.part_of(math.prod(self.rows) * self.keys.length, 8 * devices, self.tiling.scores)
        # Each batch axis allows for all the devices, though they can share only one.
        room, cuts = scores // (one * tiles.by_device(shards, devices)[1]) if is_known(one) else 0, {}
        for axis, length in reversed(lengths.items()):
            cuts[axis] = Cut.exact(length, room)
            room = room // length if is_known(length) else 0
        return dict(reversed(cuts.items()))

    def _widest(self, queries: int, side: int) -> int:
        """The most keys in a tile. With a window, whole tiles just span the keys that a tile of queries sees."""
        left, right = self.options.left, self.options.right
        if left is None or right is None or not is_known(queries):
            return side
        return ceil_div(band := left + queries + right, max(band // side, 1))

    def as_scores(self, x: Array) -> Array:
        """From (batch..., heads, queries, keys), where any size may be 1."""
        batch = (1 if x.shape[axis // 2] == 1 else size for axis, size in enumerate(self.batch))
        return x.reshape(*batch, *((1, 1, 1) if x.shape[-3] == 1 else self.rows[-4:-1]), *x.shape[-2:])

    def like_queries(self, x: Array) -> tuple[int, ...]:
        """The shape in the axes `QUERIES` of an array with the features of `x`."""
        *batch, j, k, g, t = self.rows
        return *batch, t, j, k, g, x.shape[-1]

    def like_keys(self, x: Array) -> tuple[int, ...]:
        *batch, j, k, _, _ = self.rows
        return *batch, self.keys.length, j, k, x.shape[-1]

    def by_head(self, x: Array) -> Array:
        """From the axes `ROWS` to (batch..., heads, queries)."""
        *batch, queries, heads, _ = self.inputs.query.shape
        return x.reshape(*batch, heads, queries)

    def by_place(self, x: Array) -> Array:
        """From the axes `QUERIES` to (batch..., queries, heads, features)."""
        return x.reshape(*self.inputs.query.shape[:-1], x.shape[-1])

    def along_keys(self, x: Array) -> Array:
        """A number for each key of a tile, ready to broadcast against its scores."""
        return jnp.moveaxis(x, -3, -1)[..., None, None, :]

    def added_to_queries(self, rows: Tile, total: Array, part: Array) -> Array:
        """`total`, in the axes `QUERIES`, with a tile in the axes `ROWS` and H added to it."""
        return rows.added(total, QUERIES, jnp.moveaxis(part, -2, -5))

    def over_queries(self, step: Callable[[Tile, T], T], state: T) -> T:
        count = math.prod(cut.runs for cut in self.cuts.values())
        return tiles.loop(count, lambda index, state: step(tiles.tile_number(index, self.cuts), state), state)
