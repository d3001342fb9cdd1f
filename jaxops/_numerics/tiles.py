"""Loops over the tiles of a product that is too large to hold. Tiles are read and added to in place, with no padding.

Axes are named by letters, as in `einsum`. Any before those are a batch, and go by their numbers. An axis of size 1
broadcasts.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known

T = TypeVar("T")
Position = Array | int

# The floats in a vector register.
_ALIGNMENT = 16


class Span(NamedTuple):
    """A run of places along an axis. Those before `fresh` belong to the run before it, which it overlaps."""

    start: Position
    size: int
    fresh: Position

    def places(self) -> Array:
        return self.start + lax.iota(jnp.int32, self.size)


class Cut(NamedTuple):
    """An axis in runs of one size. The last run is moved back so that it fits."""

    length: int
    size: int

    @classmethod
    def even(cls, length: int, most: int) -> Self:
        """As few runs of about `most` places as will do, with the least overlap."""
        if not is_known(length):
            return cls(length, jax.core.min_dim(length, most))
        size = ceil_div(length, ceil_div(length, most))
        return cls(length, min(ceil_div(size, _ALIGNMENT) * _ALIGNMENT if size > _ALIGNMENT else size, length))

    @classmethod
    def exact(cls, length: int, most: int) -> Self:
        """The longest runs of at most `most` places that do not overlap."""
        if not is_known(length):
            return cls(length, length)
        return cls(length, max(size for size in range(1, min(max(most, 1), length) + 1) if length % size == 0))

    @property
    def runs(self) -> int:
        return 1 if self.size == self.length else jax.core.max_dim(ceil_div(self.length, self.size), 1)

    def overlaps(self) -> bool:
        return self.length % self.size != 0

    def span(self, index: Position, offset: Position | None = None) -> Span:
        """Run number `index`, counted from the place `offset`."""
        if self.size == self.length:
            return Span(0, self.size, 0)
        fresh = jnp.asarray(index * self.size if offset is None else offset + index * self.size, jnp.int32)
        if offset is None and is_known(self.length) and not self.overlaps():
            return Span(fresh, self.size, fresh)
        return Span(jnp.minimum(fresh, jnp.asarray(self.length - self.size, jnp.int32)), self.size, fresh)


def part_of(total: int, parts: int, limits: tuple[int, int]) -> int:
    """A size that is one of so many parts of the total, within limits."""
    return min(max(total // parts, limits[0]), limits[1]) if is_known(total) else limits[0]


def by_device(length: int, devices: int | None = None) -> tuple[int, int]:
    """Split an axis that may be sharded into one that takes the sharding, and one that a loop is free to cut.

    A loop over a sharded axis would gather it. Sharding is not known while tracing, so this allows for any.
    """
    shards = math.gcd(length, devices or jax.device_count()) if is_known(length) and length else 1
    return shards, length // shards


def with_batch(axes: str, count: int) -> list[str | int]:
    return [*range(count), *axes]


class Tile(dict[str | int, Span]):
    """A span for each axis that is cut."""

    def along(self, **spans: Span) -> "Tile":
        return Tile(self | spans)

    def _corner(self, x: Array, axes: str) -> tuple[list[Array], list[int]]:
        spans = [
            self[axis] if axis in self and size != 1 else Span(0, size, 0)
            for axis, size in zip(with_batch(axes, x.ndim - len(axes)), x.shape, strict=True)
        ]
        return [jnp.asarray(span.start, jnp.int32) for span in spans], [span.size for span in spans]

    def of(self, x: Array, axes: str) -> Array:
        starts, sizes = self._corner(x, axes)
        return x if tuple(sizes) == x.shape else lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def added(self, total: Array, axes: str, part: Array) -> Array:
        """`total` with `part` added to this tile of it, summed where `total` broadcasts."""
        starts, sizes = self._corner(total, axes)
        tile = self.of(total, axes) + summed_to(part, tuple(sizes)).astype(total.dtype)
        if tile.shape == total.shape:
            return tile
        return lax.dynamic_update_slice(total, tile, starts, allow_negative_indices=False)

    def written(self, whole: Array, axes: str, part: Array) -> Array:
        """`whole` with `part` for this tile of it, but for the places that belong to the tile before."""
        starts, _ = self._corner(whole, axes)
        if part.shape == whole.shape:
            return part.astype(whole.dtype)
        part = part.astype(whole.dtype)
        for i, axis in enumerate(with_batch(axes, whole.ndim - len(axes))):
            if axis in self and whole.shape[i] % part.shape[i]:
                fresh = jnp.expand_dims(self[axis].places() >= self[axis].fresh, range(1, whole.ndim - i))
                part = jnp.where(fresh, part, self.of(whole, axes))
        return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)


def tile_number(index: Position, cuts: Mapping[str | int, Cut]) -> Tile:
    """One of the tiles that the cuts make, counted in C order."""
    tile, rest = Tile(), jnp.asarray(index, jnp.uint32)  # XLA spells a signed division out, in every kernel of the loop
    for axis, cut in reversed(list(cuts.items())):
        rest, place = lax.div(rest, count := jnp.asarray(cut.runs, jnp.uint32)), lax.rem(rest, count)
        tile[axis] = cut.span(place.astype(jnp.int32))
    return tile


def number_of(tile: Tile, cuts: Mapping[str | int, Cut]) -> Array:
    """The inverse of `tile_number`. The tile may be cut along further axes."""
    number = jnp.int32(0)
    for axis, cut in cuts.items():
        number = number * cut.runs + lax.div(*(jnp.asarray(x, jnp.int32) for x in (tile[axis].fresh, cut.size)))
    return number


def loop(count: int, step: Callable[[Array, T], T], state: T) -> T:
    """`fori_loop` for a static count. Differentiating it keeps no tile, and a single step makes no loop."""
    if count == 1:
        return step(jnp.int32(0), state)
    again = jax.checkpoint(step, prevent_cse=False)
    steps = jnp.zeros((count, 0))  # `length=` would refuse a symbolic count
    (_, state), _ = lax.scan(lambda now, _: ((now[0] + 1, again(*now)), None), (jnp.int32(0), state), steps)
    return state


@jax.custom_batching.custom_vmap
def common_range(start: Array, stop: Array) -> tuple[Array, Array]:
    """One range for all the members of a vmap. If their loops differed in length, each step would copy their state."""
    return start, stop


common_range.def_vmap(lambda size, batched, start, stop: (_spanning(start, stop), (False, False)))


def _spanning(starts: Array, stops: Array) -> tuple[Array, Array]:
    return common_range(starts.min(initial=np.iinfo(np.int32).max), stops.max(initial=0))


@jax.custom_batching.custom_vmap
def common_flags(flags: Array) -> Array:
    """Those that any member of a vmap has set, for the same reason."""
    return flags


common_flags.def_vmap(lambda size, batched, flags: (common_flags(flags.any(0)), False))


def summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from `shape` to the shape of `x`."""
    sizes = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis, size in enumerate(sizes) if size != x.shape[axis]]).reshape(shape)
