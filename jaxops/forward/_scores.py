"""The attention scores, a tile at a time: their products, what changes them, and what dropout keeps."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import backend, pointwise
from jaxops._core.closure import Closure
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.sharding import vary_like
from jaxops._core.shards import Shard
from jaxops._numerics import tile_products
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Tile
from jaxops.forward._attention_call import Inputs, Options
from jaxops.forward._grid import KEYS, QUERIES, ROWS, SCORES, Grid, Tiling
from jaxops.forward._sight import Sight


class Logits(NamedTuple):
    """A tile of scores, which are -inf where a key is not seen, and their slopes.

    Attributes:
        visible: Which are seen, in a shape that broadcasts.
        unmodified: The scores before the caller's function.
        by_bias: The slope of that function.
        bend: The slope by the scaled products, which is that times the slope of the cap.
    """

    values: Array
    visible: Array
    unmodified: Array
    by_bias: Array | float
    bend: Array | float
    by_scale: Array

    def seen(self, x: Array) -> Array:
        return jnp.where(self.visible, x, 0)

    def dot(self, a: Array, b: Array) -> Array:
        """Of two tiles along the keys. Without the selection XLA's CPU library would fuse this, and run it slowly."""
        return self.seen(a * b).sum(-1)

    def weights(self, row: Exponentials) -> Array:
        """The NaN of a spoilt row stays away from the keys that it does not see.

        The division comes last. XLA would repeat a cheaper step for each use, and store the exponentials as well.
        """
        peak, total = (row.peak + poison(row.total[..., None]))[..., None], row.total[..., None]
        return jnp.exp(jnp.where(self.visible, self.values - peak, -jnp.inf)) / jnp.where(total > 0, total, 1)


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


class Scores(Grid):
    """One device's part of a call. `skipping` is as for its `Sight`.

    The arrays with features are reshaped and converted tile by tile. Outside the loop, that would copy them.

    Attributes:
        reshaping: The `score_mod`, if it does more than a bias could.
        is_decoding: Whether there is one query, whose heads see the same keys if they share a key head.
    """

    def __init__(self, shard: Shard, inputs: Inputs, options: Options, tiling: Tiling, *, skipping: bool) -> None:
        super().__init__(inputs, options, tiling, shard.devices)
        self.sight, self.wide = Sight(self, shard, skipping=skipping), wide_dtype(options.dtype)
        self.operands = tile_products.operand_dtype(options.dtype, float16=tiling.rounds)
        self.weights_dtype = self.operands if tiling.rounds else self.wide
        self.scale = options.scale if inputs.scale is None else inputs.scale.astype(self.wide)
        self.bias = None if inputs.bias is None else self.as_scores(inputs.bias)
        self.reshaping = None if inputs.score_mod is None or pointwise.only_adds(inputs.score_mod) else inputs.score_mod
        alike = self.sight.is_alike_in_groups() and (self.bias is None or self.bias.shape[-3] == 1)
        self.is_decoding = skipping and self.rows[-1] == 1 and alike and not inputs.score_mod
        # A cache may be mostly empty. Other keys are searched for NaN just once, and not for each tile of queries.
        is_cache = self.cuts["T"].runs == 1 or inputs.offset is not None
        self._poison = None if is_cache else self._poison_of(*map(self._as_operand, (inputs.key, inputs.value)))

    def _as_operand(self, x: Array) -> Array:
        """Widen float8. Flax's arrays may also be wider than float16, and must overflow before they are cleaned."""
        return x.astype(self.options.dtype) if self.operands == jnp.float16 or x.dtype.itemsize == 1 else x

    def _poison_of(self, key: Array, value: Array) -> Array:
        return (poison(key) + poison(value)).astype(self.wide)[..., None]

    def _read(self, tile: Tile, x: Array, shape: tuple[int, ...], axes: str) -> Array:
        if x.dtype.itemsize < 4 and not self.tiling.rounds:  # XLA's CPU backend would widen all of it before the loop
            x, _ = lax.optimization_barrier((x, [span.start for span in tile.values()]))
        return tile.of(x.reshape(shape), axes)

    def of_queries(self, tile: Tile, x: Array) -> Array:
        """A tile of an array with features for each query, in the axes `ROWS` and H."""
        return jnp.moveaxis(self._read(tile, x, self.like_queries(x), QUERIES), -5, -2)

    def of_keys(self, tile: Tile, x: Array) -> Array:
        is_looped = self.tiling.rounds and self.is_flat and self.keys.runs != 1
        return self._read(tile, backend.in_order(x) if is_looped else x, self.like_keys(x), KEYS)

    def query(self, rows: Tile) -> Array:
        return self._as_operand(self.of_queries(rows, self.inputs.query))

    def cached(self, tile: Tile, x: Array) -> Array:
        """A tile of keys or values, ready for a product."""
        return self._as_operand(self.of_keys(tile, x))

    def moved(self, tile: Tile, x: Array) -> Array:
        """A tile of their tangents, which float16 might not hold."""
        return self.cached(tile, x) if x.dtype.itemsize == 1 else self.of_keys(tile, x)

    def of_rows(self, tile: Tile, sums: Exponentials) -> Exponentials:
        return Exponentials(*(tile.of(x.reshape(self.rows), ROWS) for x in sums))

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, self.wide), self.inputs.query)

    def _product(self, axes: str, a: Array | Bounded, b: Array | Bounded, dtype: np.dtype) -> Array:
        return tile_products.product(axes, a, b, dtype, self.options.precision)

    def pairs(self, of_queries: Array | Bounded, of_keys: Array) -> Array:
        """The product of each query's vector with each key's."""
        if self.is_flat and not self.tiling.rounds:  # XLA's CPU backend transposes the second operand
            return self._product(f"{KEYS},{ROWS}H->{SCORES}", of_keys, of_queries, self.operands)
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

    def tile(self, tile: Tile, query: Array) -> tuple[Logits, Array, Array]:
        """The scores of a tile for these finite queries, and its keys and values, made finite too."""
        key, value = self.cached(tile, self.inputs.key), self.cached(tile, self.inputs.value)
        spoilt = self._poison_of(key, value) if self._poison is None else self.of_keys(tile, self._poison)
        key = finite(key)
        return self._logits(tile, self.pairs(query, key), self.along_keys(spoilt[..., 0])), key, finite(value)

    def tile_of_cache(self, tile: Tile, query: Array) -> tuple[Logits, Array]:
        """The scores and the values for decoding, which reads them once. A NaN that is seen shows in the products."""
        products = self.pairs(query, self.cached(tile, self.inputs.key))
        logits = self._logits(tile, products, poison(products[..., None]))
        return logits, self.visible_values(logits, self.cached(tile, self.inputs.value))

    def visible_values(self, logits: Logits, value: Array) -> Array:
        return jnp.where(self.visible_keys(logits), value, 0)

    def _terms(self, tile: Tile) -> list[Array]:
        """The bias; and what `score_mod` adds, if that is all it does, which the tile's sequences may then share."""
        terms = [] if self.bias is None else [tile.of(self.bias, SCORES).astype(self.wide)]
        if (score_mod := self.inputs.score_mod) and not self.reshaping:
            terms.append(pointwise.applied(score_mod, self.zeros(()), *self.sight.places(tile)))
        return terms

    def _logits(self, tile: Tile, products: Array, spoilt: Array) -> Logits:
        """Adding the poison also fixes how the scores round, whatever the compiler fuses.

        The backward pass must find the same bits, since the last bit of a large score is a large factor in its weight.
        """
        cap, score_mod, seen, terms = self.options.cap, self.reshaping, self.sight.seen(tile), self._terms(tile)
        for term in terms:
            seen &= term != -jnp.inf
        # A product with a key that is not seen may have overflowed, and so must not meet a factor that has a slope.
        present = jnp.where(seen, products, 0)
        bend: Array | float
        if cap is None:
            scores, bend = (products if self.inputs.scale is None else present) * self.scale, 1.0
        else:
            bent = jnp.tanh(present * (self.scale / cap))
            scores, bend = bent * cap, (1 - bent) * (1 + bent)
        scores += finite(spoilt) if score_mod else spoilt
        scores = unmodified = sum(terms, scores)
        by_bias: Array | float = 1.0
        if score_mod:
            scores, pullback = jax.vjp(partial(self.modified, tile, score_mod), scores)
            seen &= scores != -jnp.inf
            scores, by_bias = scores + spoilt, jnp.where(seen, pullback(jnp.ones_like(scores))[0], 0)
            bend *= by_bias
        return Logits(jnp.where(seen, scores, -jnp.inf), seen, unmodified, by_bias, bend, bend * present)

    def modified(self, tile: Tile, score_mod: Closure, scores: Array, where: Array | None = None) -> Array:
        found = pointwise.applied(score_mod, scores, *self.sight.places(tile), where=where)
        return vary_like(jnp.broadcast_to(found, scores.shape), scores)

    def by_captured(self, tile: Tile, logits: Logits) -> Callable[[list[Array]], Array]:
        """A tile's scores as a function of the floats that the caller's function closed over."""
        score_mod = self.inputs.score_mod
        assert score_mod is not None
        return lambda floats: self.modified(
            tile, dataclasses.replace(score_mod, floats=floats), logits.unmodified, logits.visible
        )

    def visible_keys(self, logits: Logits) -> Array:
        """Which keys some query of a tile sees, in a shape that broadcasts to the axes `KEYS`."""
        visible = lax.broadcast_to_rank(logits.visible, logits.values.ndim).any((-3, -2))
        return jnp.moveaxis(visible, -1, -3)[..., None]

    @property
    def kept(self) -> float:
        """The factor of the weights that dropout keeps."""
        return 1 / (1 - rate) if (rate := self.options.dropout_rate) < 1 else 0.0

    def dropout(self, tile: Tile) -> Callable[[Array], Array]:
        """Applies dropout to any array with an element for each score of this tile."""
        if not self.inputs.has_dropout():
            return lambda x: x
        keeps = self._keeps(tile)
        return lambda x: jnp.where(keeps, x * self.kept, 0)

    def _keeps(self, tile: Tile) -> Array:
        inputs = self.inputs
        if inputs.dropout_mask is not None:
            return tile.of(self.as_scores(inputs.dropout_mask), SCORES)
        if function := inputs.dropout_mod:  # it may be a long hash, which XLA would repeat for each use
            *rows, keys = self.sight.places(tile)

            def keeps(keys: Array) -> Array:
                return vary_like(pointwise.applied(function, *rows, keys), keys)

            return lax.optimization_barrier(backend.apart(keeps, vary_like(keys, inputs.query)))
        of_rows, of_keys = inputs.dropout_key
        bits = _scrambled(tile.of(self.as_scores(of_rows), SCORES) + tile.of(of_keys, "S"))
        return bits >= np.uint32(min(round(self.options.dropout_rate * 2**32), 2**32 - 1))
