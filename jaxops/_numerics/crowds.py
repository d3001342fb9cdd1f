"""Finds the slots that many terms of a sum by index go to, and gives each as many spare rows as it needs.

A scatter adds one term after another, so its rounding grows with their number. Counting them all would cost as much as
the sum, so a sample stands in for them. Here a slot is known by one integer, its key, which is negative for padding.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.typing import DTypeLike

from jaxops._numerics.basics import add_at, ceil_div, iota, take_clamped
from jaxops._numerics.blocks import is_known

# Adding this many terms one after another loses a few ulps.
RUN = 128
# A slot is crowded if its samples are this many more than three times the average, which chance alone hardly brings.
_MARGIN = 8
# Up to this many runs of terms in all are too few to be a crowd.
_FEW = 8
# 2**32 over the golden ratio. Its multiples spread the positions of any regular pattern of indices evenly.
_GOLDEN = np.uint32(2654435769)


def run_length(dtype: DTypeLike) -> int:
    """How many terms may be added one after another, if their sum is then rounded to `dtype`.

    Half precision is added in float32. There, even `_FEW` of these runs lose less than half an ulp of the result.
    """
    return RUN << max(13 - jnp.finfo(dtype).nmant, 0)


def lane(positions: Array, lanes: Array | int) -> Array:
    """For each position, a number below `lanes`."""
    fraction = ((positions.astype(jnp.uint32) * _GOLDEN) >> np.uint32(8)).astype(jnp.int32).astype(jnp.float32) / 2**24
    return (fraction * jnp.asarray(lanes, jnp.float32)).astype(jnp.int32)


def _runs(terms: int, spacing: int) -> int:
    return max_dim(ceil_div(terms, spacing), 1)


def _sample(terms: int, spacing: int) -> Array:
    """A position in each run of `spacing`. They follow no pattern, lest the indices follow the same."""
    noise = runs = lax.iota(jnp.uint32, _runs(terms, spacing))
    for _ in range(3):
        noise = (noise ^ (noise >> np.uint32(15))) * _GOLDEN
    return runs * np.uint32(spacing) + (noise >> np.uint32(16)) % np.uint32(spacing)


class Terms(NamedTuple):
    """How many terms go to how many slots, their `run_length`, and a function from their positions to their keys."""

    size: int
    slots: int
    run: int
    keys_at: Callable[[Array], Array]

    def lanes(self) -> int:
        """How many partial sums each slot needs if the terms are spread evenly: a power of two."""
        if not is_known(self.size, self.slots):
            return 1
        return 2 ** max((self.size // (self.slots * self.run)).bit_length() - 1, 0)

    def spare_rows(self) -> int:
        return _runs(self.size, self.run)

    def may_crowd(self) -> bool:
        if is_known(self.slots) and not 0 < self.slots <= np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
            return False  # there are no keys for these
        return not is_known(self.size) or self.size > _FEW * self.run * self.lanes()

    def are_spread(self) -> Array:
        """Whether `lanes` partial sums are enough for every slot."""
        keys = self.keys_at(_sample(self.size, self.run // 2))
        # Slots may share a counter, so that the cost follows the terms.
        counters = max_dim(min_dim(self.slots, 2 * keys.size + 1), 1)
        keys = jnp.where(keys < 0, -1, lax.rem(keys, jnp.asarray(counters, keys.dtype)))
        counts = add_at(counters, keys, jnp.ones_like(keys, jnp.int32))
        return counts.max() < _MARGIN * self.lanes() + 3 * keys.size // counters


class Spares(NamedTuple):
    """A spare row for each term of a sample, so a slot has one for about every run of its terms.

    Attributes:
        owners: The key of each row, in ascending order.
        table: What `bounds` gives for each slot, if there is room for that.
    """

    owners: Array
    table: Array | None

    @classmethod
    def of(cls, terms: Terms, room: int) -> Self:
        """`room` is how many integers may be set aside."""
        owners = lax.sort(terms.keys_at(_sample(terms.size, terms.run)), is_stable=False)
        if is_known(terms.slots, room) and 2 * terms.slots > room:
            return cls(owners, None)
        return cls.with_table(owners, terms.slots)

    @classmethod
    def with_table(cls, owners: Array, slots: int) -> Self:
        rows, table = iota(owners.size), jnp.full((max_dim(slots, 1), 2), -owners.size, jnp.int32)
        ends = jnp.stack([-rows, rows + 1], 1)
        return cls(owners, table.at[owners].max(ends, mode="drop", wrap_negative_indices=False))

    def bounds(self, keys: Array) -> tuple[Array, Array]:
        """The first row of each key, and the one after its last. That is no greater than the first if it has none."""
        if self.table is None:
            return jnp.searchsorted(self.owners, keys), jnp.searchsorted(self.owners, keys, "right")
        # Two gathers of single numbers are fused with their use, where one of pairs would be stored.
        return -take_clamped(self.table.ravel(), 2 * keys), take_clamped(self.table.ravel(), 2 * keys + 1)

    def rows(self, keys: Array, positions: Array) -> Array:
        """The row for each term, or -1 if its slot has none."""
        first, end = self.bounds(keys)
        return jnp.where((keys >= 0) & (end > first), first + lane(positions, end - first), -1)

    def merges(self, run: int) -> list[Array]:
        """Where each row goes in each round of a tree, after which a slot's sum lies in at most `run` of its rows."""
        count = self.owners.size if is_known(self.owners.size) else 2**32 // run
        first = self.bounds(self.owners)[0]
        rows = jnp.where(self.owners < 0, -1, first + (iota(self.owners.size) - first) // run)
        return [rows for level in (1, 2, 3) if count > run**level]
