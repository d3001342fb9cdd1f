"""Decoding from a large cache on an accelerator, by two products that read it where it lies.

For a product by heads, XLA first transposes the keys and the values, which takes twice as long as reading them. Here
all the heads of a place are one long vector instead, and each query has zeros for the heads that are not its own. The
added arithmetic is free, since the time goes on memory.

A zero does not cancel a NaN, in another head or in the unfilled part. So the tiles redo a result that is not finite.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._numerics.blocks import is_known
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Span, Tile
from jaxops.forward._grid import takes_all_heads
from jaxops.forward._scores import Logits, Scores

# The running peak and total of each row's softmax, and its sum of the values.
State = tuple[Array, Array, Array]

# With more heads of queries, the added arithmetic would take longer than reading the cache.
_MOST_HEADS = 128


class _Joined(Scores):
    """The same call, with products over all the heads. It has one query, and its axis J has size 1."""

    def __init__(self, scores: Scores) -> None:
        vars(self).update(vars(scores))
        self._is_own = jnp.eye(self.rows[-3], dtype=bool)[:, None, :, None]

    def pairs(self, of_queries: Array | Bounded, of_keys: Array) -> Array:
        assert not isinstance(of_queries, Bounded)
        padded = lax.collapse(lax.collapse(jnp.where(self._is_own, of_queries, 0), -2), -4, -1)
        products = self._product("ND,SD->NS", padded, lax.collapse(of_keys, -3), self.operands)
        return products.reshape(*self.rows, -1)

    def by_query(self, weights: Array | Bounded, x: Array) -> Array:
        assert isinstance(weights, Bounded)
        flat = weights._replace(array=lax.collapse(weights.array, -5, -1))
        sums = self._product("NS,SD->ND", flat, lax.collapse(x, -3), self.weights_dtype)
        return jnp.where(self._is_own, sums.reshape(*self.rows[:-1], *x.shape[-2:]), 0).sum(-2, keepdims=True)

    def visible_values(self, logits: Logits, value: Array) -> Array:
        """All of them, since a selection would copy them."""
        return value


def over_keys(scores: Scores, rows: Tile, step: Callable[[Scores, Tile, State], State], start: State) -> State:
    """As `Sight.over_keys`, in a single step where that is faster."""
    *_, key_heads, group, _ = scores.rows

    def in_tiles() -> State:
        return scores.sight.over_keys(rows, partial(step, scores), start)

    def at_once() -> State:
        found = step(_Joined(scores), rows.along(S=Span(0, scores.keys.length, 0)), start)
        return shortcut(jnp.isfinite(found[1] + found[2].sum(-1)), lambda: found, in_tiles, costly=True)

    is_cut = scores.is_decoding and takes_all_heads(scores.inputs, scores.tiling) and scores.keys.runs != 1
    if not (is_cut and scores.operands.itemsize == 2 and is_known(*scores.rows) and key_heads * group <= _MOST_HEADS):
        return in_tiles()
    if group > 1 and key_heads > 1:  # one of the four tiles, with its transposes, takes about as long
        return at_once()
    return shortcut(2 * scores.sight.count(rows) > scores.keys.length, at_once, in_tiles, costly=True)
