"""The attention scores, a tile at a time: which tiles there are, what each query sees in one, and what dropout keeps.

The axes are J and K for the key heads, G for the queries' heads that share a key head, T for the queries, S for the
keys and H for the features. If the kernel has whole arrays on a mesh, J takes any sharding, and is never cut. Each
batch axis is split likewise, and comes first.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend
from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.sharding import MeshAxes, vary_like
from jaxops._core.shards import Axes, Shard, batch_letters, by_shard
from jaxops._numerics import tile_products, tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Cut, Tile

T = TypeVar("T")
QUERIES, KEYS, ROWS, SCORES = "TJKGH", "SJKH", "JKGT", "JKGTS"


class Tiling(NamedTuple):
    """How a backend works.

    Attributes:
        side: The fewest and the most keys in a tile. Where some tiles can be skipped, it has a quarter of them.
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


class Inputs(NamedTuple):
    """The arrays of a call, with any number of batch axes. `bias` and `mask` have as many axes as `query`.

    For the tiles, `dropout_key` becomes random bits and `segment_ids` ids: a pair, for the queries and for the keys.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    dropout_key: Tree
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    segment_ids: Tree = None
    scale: Array | None = None

    def floats(self) -> "Floats":
        return Floats(*(getattr(self, name) for name in Floats._fields))


class Floats(NamedTuple):
    """A gradient or a tangent for each float of the `Inputs`, where None is a zero."""

    query: Array | None = None
    key: Array | None = None
    value: Array | None = None
    bias: Array | None = None
    scale: Array | None = None


class Logits(NamedTuple):
    """A tile of scores, which are -inf where a key is not seen; and their slopes under the cap and by the scale.

    `visible` says which are seen, in a shape that broadcasts.
    """

    values: Array
    visible: Array
    bend: Array | float
    by_scale: Array

    def seen(self, x: Array) -> Array:
        return jnp.where(self.visible, x, 0)

    def dot(self, a: Array, b: Array) -> Array:
        """Of two tiles along the keys. Without the selection XLA's CPU library would fuse this, and run it slowly."""
        return self.seen(a * b).sum(-1)

    def weights(self, row: Exponentials) -> Array:
        """The selection keeps the NaN of a spoilt row from the keys that it does not see."""
        return self.seen(jnp.exp(self.values - row.peak[..., None]) * (1 / row.divisor())[..., None])


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a call. A query sees at most `left` keys before its own place, and `right` after it.

    A traced scale is among the `Inputs` instead.
    """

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


def is_one_tile(inputs: Inputs, tiling: Tiling) -> bool:
    """The scores of a single query are far fewer than the keys' features, so an accelerator takes them at once."""
    return tiling.rounds and inputs.query.shape[-3] == 1


class Scores:
    """One call, with its arrays in the axes above. `skipping` leaves out masked tiles, in a loop with no transpose.

    The arrays with features are reshaped tile by tile. Outside the loop, XLA's CPU backend would copy them.
    """

    def __init__(self, shard: Shard, inputs: Inputs, options: Options, tiling: Tiling, *, skipping: bool) -> None:
        self.options, self.tiling, self.skipping, self.wide = options, tiling, skipping, wide_dtype(options.dtype)
        self.operands = tile_products.operand_dtype(options.dtype, float16=tiling.rounds)
        self.weights_dtype = self.operands if tiling.rounds else self.wide
        self.given = inputs
        if self.operands == jnp.float16:  # Flax's arrays may be wider, and must overflow before they are cleaned
            inputs = Inputs._make([*(x.astype(jnp.float16) for x in inputs[:3]), *inputs[3:]])
        self.inputs, (*batch, queries, heads, _), (keys, key_heads) = (
            inputs,
            inputs.query.shape,
            inputs.key.shape[-3:-1],
        )
        self.batch = tuple(part for size in batch for part in tiles.by_device(size, shard.devices))
        (j, k), g = tiles.by_device(key_heads, shard.devices), heads // key_heads
        self.rows, self.offset = (*self.batch, j, k, g, queries), shard.part("t") * queries
        self.scale = options.scale if inputs.scale is None else inputs.scale.astype(self.wide)
        self.bias, self.mask = (None if x is None else self.as_scores(x) for x in (inputs.bias, inputs.mask))
        self.query_lengths, self.key_lengths, self.query_ids, self.key_ids = (
            None if x is None else x.reshape(*self.batch, 1, 1, 1, -1)
            for x in (inputs.query_lengths, inputs.key_lengths, *(inputs.segment_ids or (None, None)))
        )
        self.poison = (poison(inputs.key) + poison(inputs.value)).astype(self.wide)
        # Whether the queries that share a key head all see the same keys, as when one token is decoded.
        self.is_decoding = (
            skipping and queries == 1 and all(x is None or x.shape[-3] == 1 for x in (self.bias, self.mask))
        )

        self.starts_anywhere = any(x is not None for x in (options.left, self.mask, self.key_ids))
        side = self._side(keys)
        by_query = Cut.even(queries, max(side // g, side // 4) if is_known(g) else side)
        whole = is_one_tile(inputs, tiling)
        self.keys = Cut(keys, keys) if whole else Cut.even(keys, self._widest(by_query.size, side))
        one = g * by_query.size * self.keys.size
        self.cuts = ({} if whole else self._filled(one, shard.devices)) | {"T": by_query}

    def _side(self, keys: int) -> int:
        hiding = self.options.left, self.options.right, self.mask, self.key_lengths, self.key_ids
        return tiles.part_of(keys, 1 if all(x is None for x in hiding) else 4, self.tiling.side)

    def _filled(self, one: int, devices: int) -> dict[str | int, Cut]:
        """Cut the batch and the heads so as to fill a tile, in which each head of a sequence has `one` scores."""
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

    def of_queries(self, tile: Tile, x: Array) -> Array:
        """A tile of an array with features for each query, in the axes `ROWS` and H."""
        return jnp.moveaxis(tile.of(x.reshape(self.like_queries(x)), QUERIES), -5, -2)

    def of_keys(self, tile: Tile, x: Array) -> Array:
        return tile.of(x.reshape(self.like_keys(x)), KEYS)

    def of_rows(self, tile: Tile, sums: Exponentials) -> Exponentials:
        return Exponentials(*(tile.of(x.reshape(self.rows), ROWS) for x in sums))

    def by_head(self, x: Array) -> Array:
        """From the axes `ROWS` to (batch..., heads, queries)."""
        *batch, queries, heads, _ = self.inputs.query.shape
        return x.reshape(*batch, heads, queries)

    def along_keys(self, x: Array) -> Array:
        """A number for each key of a tile, ready to broadcast against its scores."""
        return jnp.moveaxis(x, -3, -1)[..., None, None, :]

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, self.wide), self.inputs.query)

    def _product(self, axes: str, a: Array | Bounded, b: Array | Bounded, dtype: np.dtype) -> Array:
        return tile_products.product(axes, a, b, dtype, self.options.precision)

    def pairs(self, of_queries: Array | Bounded, of_keys: Array) -> Array:
        """The product of each query's vector with each key's."""
        return self._product(f"{ROWS}H,{KEYS}->{SCORES}", of_queries, of_keys, self.operands)

    def by_query(self, weights: Array | Bounded, x: Array) -> Array:
        """For each query, the sum of a tile of keys or values by these weights."""
        return self._product(f"{SCORES},{KEYS}->{ROWS}H", weights, x, self.weights_dtype)

    def by_key(self, weights: Array | Bounded, x: Array | Bounded) -> Array:
        """For each key, the sum of a tile of `features_first` by these weights."""
        return self._product(f"JKHGT,{SCORES}->{KEYS}", x, weights, self.weights_dtype)

    def features_first(self, x: Array) -> Array:
        """A tile of queries, really transposed. The product would do that again for each tile of keys."""
        dtype = x.dtype if self.weights_dtype == jnp.float16 else self.weights_dtype
        return lax.optimization_barrier(jnp.moveaxis(x, -1, -3).astype(dtype))

    def over_queries(self, step: Callable[[Tile, T], T], state: T) -> T:
        count = math.prod(cut.runs for cut in self.cuts.values())
        return tiles.loop(count, lambda index, state: step(tiles.tile_number(index, self.cuts), state), state)

    def over_keys(self, rows: Tile, step: Callable[[Tile, T], T], state: T) -> T:
        """Take a step for each tile of keys that these rows may see."""
        if not self.skipping or self.keys.runs == 1:
            return tiles.loop(self.keys.runs, lambda i, state: step(rows.along(S=self.keys.span(i)), state), state)
        start, stop = tiles.common_range(*self._in_sight(rows))
        count = lax.div(stop - start + (size := jnp.asarray(self.keys.size, jnp.int32)) - 1, size)
        start = start if self.starts_anywhere else None
        return lax.fori_loop(0, count, lambda i, state: step(rows.along(S=self.keys.span(i, start)), state), state)

    def _in_sight(self, rows: Tile) -> tuple[Array, Array]:
        """A range that holds every key that one of these rows sees."""
        left, right, (first, size, fresh) = self.options.left, self.options.right, rows["T"]
        first, fresh = first + self.offset, fresh + self.offset
        start = jnp.int32(0) if left is None else jnp.maximum(fresh - left, jnp.int32(0))
        stop = end = jnp.asarray(self.keys.length, jnp.int32)
        if right is not None:
            stop = jnp.minimum(stop, jnp.asarray(first + size + right, jnp.int32))
        if self.key_lengths is not None:
            stop = jnp.minimum(stop, rows.of(self.key_lengths, ROWS).max().astype(jnp.int32))
        if self.query_lengths is not None:
            stop = jnp.where(fresh < rows.of(self.query_lengths, ROWS).max(), stop, 0)
        if self.mask is None and self.query_ids is None:
            return start, stop
        places = lax.iota(jnp.int32, self.keys.length)
        wanted = (places >= start) & (places < stop)
        if self.mask is not None:
            wanted &= rows.of(self.mask, SCORES).any(range(len(self.rows)))
        if self.query_ids is not None and self.key_ids is not None:
            own, ids = rows.of(self.query_ids, ROWS), rows.of(self.key_ids, "____")
            lowest = jnp.where(own < 0, jnp.iinfo(own.dtype).max, own).min(-1, keepdims=True)
            wanted &= ((ids >= lowest) & (ids <= own.max(-1, keepdims=True))).any(range(ids.ndim - 1))
        return jnp.where(wanted, places, end).min(), jnp.where(wanted, places + 1, 0).max()

    def _seen(self, tile: Tile) -> Array:
        """Which keys each query of a tile sees. None are seen where it overlaps an earlier tile."""
        left, right, queries, keys = (
            self.options.left,
            self.options.right,
            tile["T"].places()[:, None] + self.offset,
            tile["S"].places(),
        )
        seen = keys >= tile["S"].fresh if self.starts_anywhere or self.keys.overlaps() else jnp.asarray(True)
        if self.cuts["T"].overlaps():
            seen &= queries >= tile["T"].fresh + self.offset
        if left is not None:
            seen &= keys >= queries - left
        if right is not None:
            seen &= keys <= queries + right
        for places, lengths in ((queries, self.query_lengths), (keys, self.key_lengths)):
            if lengths is not None:
                seen &= places < tile.of(lengths, ROWS)[..., None]
        if self.query_ids is not None and self.key_ids is not None:
            own = tile.of(self.query_ids, ROWS)[..., None]
            seen &= (own >= 0) & (own == tile.of(self.key_ids, "___S")[..., None, :])
        return seen if self.mask is None else seen & tile.of(self.mask, SCORES)

    def tile(self, tile: Tile, query: Array, key: Array, *, cleaned: bool = True) -> Logits:
        """The scores of these queries and keys. Keys that are not `cleaned` show their poison in their products.

        Adding the poison also fixes how they round, whatever the compiler fuses. The backward pass must find the same
        bits, since the last bit of a large score is a large factor in its weight.
        """
        cap, seen, products = self.options.cap, self._seen(tile), self.pairs(query, key)
        if cleaned:
            spoilt = self.along_keys(self.of_keys(tile, self.poison[..., None])[..., 0])
        else:
            spoilt = poison(products[..., None])
        if self.bias is not None:
            bias = tile.of(self.bias, SCORES).astype(self.wide)
            seen &= bias != -jnp.inf
        # A product with a key that is not seen may have overflowed, and so must not meet a factor that has a slope.
        present = jnp.where(seen, products, 0)
        bend: Array | float
        if cap is None:
            scores, bend = (products if self.inputs.scale is None else present) * self.scale + spoilt, 1.0
        else:
            bent = jnp.tanh(present * (self.scale / cap))
            scores, bend = bent * cap + spoilt, (1 - bent) * (1 + bent)
        scores = scores if self.bias is None else scores + bias
        return Logits(jnp.where(seen, scores, -jnp.inf), seen, bend, bend * present)

    def visible_keys(self, logits: Logits) -> Array:
        """Which keys some query of a tile sees, in a shape that broadcasts to the axes `KEYS`."""
        visible = lax.broadcast_to_rank(logits.visible, logits.values.ndim).any((-3, -2))
        return jnp.moveaxis(visible, -1, -3)[..., None]

    @property
    def kept(self) -> float:
        """The factor of the weights that dropout keeps."""
        return 1 / (1 - rate) if (rate := self.options.dropout_rate) < 1 else 0.0

    def dropped(self, tile: Tile, x: Array) -> Array:
        """A tile after dropout."""
        if not (rate := self.options.dropout_rate):
            return x
        of_rows, of_keys = self.inputs.dropout_key
        bits = _scrambled(tile.of(self.as_scores(of_rows), SCORES) + tile.of(of_keys, "S"))
        return jnp.where(bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1)), x * self.kept, 0)


def _seeds(inputs: Inputs, options: Options) -> tuple[Array, Array]:
    """Random bits for each query and each key. Hashing their sums is cheap, whatever the tiles and the devices."""
    *batch, queries, heads, _ = inputs.query.shape
    rows = [1] * (len(batch) + 1) if options.broadcast_dropout else [*batch, heads]
    of_rows, of_keys = jax.random.split(inputs.dropout_key)
    keys = inputs.key.shape[-3]
    return jax.random.bits(of_rows, (*rows, queries, 1), jnp.uint32), jax.random.bits(of_keys, (keys,), jnp.uint32)


# For `by_shard`, and after the batch: t and s stand for the queries and the keys, and n and m for their heads.
LETTERS = Inputs._make(("tnh", "smh", "smv", "nts", "nts", None, "", "", ("t", "s"), None))


def over_tiles(
    function: Callable[..., T],
    options: Options,
    mesh_axes: list[MeshAxes] | None,
    inputs: Inputs,
    *operands: Tree,
    letters: tuple[Tree, Tree],
) -> T:
    """Return `function(scores, *operands)`. Only its own reverse mode has to visit the tiles that are masked.

    A sharded sequence becomes sharded heads or a sharded batch if it can, so that each device skips as many tiles. If
    not, the queries stay split and the keys are gathered.

    Args:
        letters: Those of the operands and of the result, without the batch. None stands for a number.
    """
    batch = batch_letters(inputs.query.ndim - 3)
    ids = None if inputs.segment_ids is None else (inputs.segment_ids,) * 2
    inputs = inputs._replace(segment_ids=ids, dropout_key=_seeds(inputs, options) if options.dropout_rate else None)
    own, given, results = jax.tree.map(
        lambda x: "" if x is None else batch + x, (LETTERS, *letters), is_leaf=lambda x: x is None
    )
    own = own._replace(
        dropout_key=(f"{batch}nt_", "s") if options.dropout_rate else "", segment_ids=own.segment_ids if ids else ""
    )
    axes = Axes((own, *given), results, ("nm", *batch, "t"), summed=True)

    def run(inputs: Inputs, *operands: Tree, skipping: bool) -> T:
        def tiled(tiling: Tiling) -> T:
            def kernel(shard: Shard, inputs: Inputs, *operands: Tree) -> T:
                return function(Scores(shard, inputs, options, tiling, skipping=skipping), *operands)

            if is_one_tile(inputs, tiling):  # with no loop, the compiler does best: it leaves a sharded cache in place
                return kernel(Shard(), inputs, *operands)
            return by_shard(kernel, axes, inputs, *operands, mesh_axes=mesh_axes and mesh_axes[:2])

        return TILING.apply(tiled)

    forms = (partial(run, skipping=skipping) for skipping in (False, True))
    return with_derivatives_of(*forms, own_tangents=True)(inputs, *operands)
