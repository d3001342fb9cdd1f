"""The one gather and the one scatter under all indexed ops. Both treat an index outside its axis as padding.

`coordinates` has shape `batch + (k,)`: each of its k-tuples addresses k consecutive axes of the operand. `in_order`
promises XLA that they do not decrease. Sums by index keep their digits however the indices are spread. A caller
that will round a sum to half precision says so with `rounded_to`, which makes it cheaper.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.typing import DTypeLike

from jaxops._core.backend import ByBackend, apart, shortcut
from jaxops._core.dtypes import is_float, wide_dtype, widen
from jaxops._core.linear import with_transpose
from jaxops._core.sharding import vary_like
from jaxops._numerics import crowds, meshes
from jaxops._numerics.basics import ceil_div, iota, take_clamped
from jaxops._numerics.blocks import is_known

# `add(sums, coordinates, positions, updates)` adds some of the terms, given their places among all, in C order.
Add = Callable[[Any, Array, Array, Array], Any]
# `feed(add, sums)` hands every term to `add` once, and returns the sums.
Feed = Callable[[Add, Any], Any]

# With this many updates for each slice of an array, a pass over that costs little beside them.
_MOSTLY_UPDATES = 8
# On an accelerator a branch waits for the host, and stores the terms that a scatter would compute as it goes. So the
# spare rows are always there, unless a slice has so few elements that finding its row would cost as much as adding it.
_ALWAYS_SPARES, _NARROW = ByBackend(cpu=False, accelerator=True), 8
# Sorting the terms can spare an accelerator a wide copy of a half precision result. That pays for slices of this size.
_BY_SORTING, _WIDE = ByBackend(cpu=False, accelerator=True), 64
# A slice with up to this many terms then reads them where they are, and needs no wide row at all.
_READ_IN_PLACE = 3


def signed(coordinates: Array) -> Array:
    """At least 32 bits, so that every size fits. Unsigned values too large for that turn negative, and stay padding."""
    return coordinates.astype(jnp.int64 if coordinates.dtype.itemsize == 8 else jnp.int32)


def _in_range(coordinates: Array, sizes: tuple[int, ...]) -> Array:
    inside = jnp.ones(coordinates.shape[:-1], bool)
    for i, size in enumerate(sizes):
        inside &= (coordinates[..., i] >= 0) & (coordinates[..., i] < size)
    return inside


def trailing(x: Array, rank: int) -> Array:
    """Append axes of size 1 to `x` until it has `rank` axes."""
    return lax.expand_dims(x, range(x.ndim, rank))


def in_range(coordinates: Array, shape: tuple[int, ...]) -> Array:
    """Whether each tuple addresses a slice of `shape`, ready to broadcast against those slices."""
    k = coordinates.shape[-1]
    return trailing(_in_range(signed(coordinates), shape[:k]), coordinates.ndim - 1 + len(shape) - k)


def clamped(x: Array, coordinates: Array, *, axis: int = 0, in_order: bool = False) -> Array:
    """`read` for a caller that masks the padding itself. That gives any slice."""
    batch, k = coordinates.shape[:-1], coordinates.shape[-1]
    shape = x.shape[:axis] + batch + x.shape[axis + k :]
    if 0 in x.shape or 0 in batch:
        return jnp.zeros(shape, x.dtype)
    if k == 0:
        return jnp.broadcast_to(x, shape)
    addressed = tuple(range(axis, axis + k))
    numbers = lax.GatherDimensionNumbers((*range(axis), *range(axis + len(batch), len(shape))), addressed, addressed)
    sizes = tuple(1 if i in addressed else size for i, size in enumerate(x.shape))
    return lax.gather(x, signed(coordinates), numbers, sizes, mode="clip", indices_are_sorted=in_order)


def read(x: Array, coordinates: Array, *, axis: int = 0, fill: float = 0, in_order: bool = False) -> Array:
    """`take` with JAX's own transpose, for use inside a loop that keeps its sums short itself."""
    slices = clamped(x, coordinates, axis=axis, in_order=in_order)
    return jnp.where(in_range(coordinates, x.shape[axis:]), slices, jnp.asarray(fill, x.dtype))


def put(
    scatter: Callable[..., Array],
    x: Array,
    coordinates: Array,
    updates: Array,
    *,
    axis: int = 0,
    in_order: bool = False,
) -> Array:
    """Combine `updates`, shaped like the result of `take`, into `x` with one of lax's scatters. Padding is dropped."""
    if 0 in x.shape or 0 in updates.shape:
        return x
    if x.dtype == bool:
        scatter = {lax.scatter_add: lax.scatter_max, lax.scatter_mul: lax.scatter_min}.get(scatter, scatter)
    batch, k = coordinates.shape[:-1], coordinates.shape[-1]
    if k == 0:
        return put(scatter, x[None], jnp.zeros((*batch, 1), jnp.int32), updates)[0]
    addressed = tuple(range(axis, axis + k))
    windows = (*range(axis), *range(axis + len(batch), updates.ndim))
    numbers = lax.ScatterDimensionNumbers(windows, addressed, addressed)
    return scatter(x, signed(coordinates), updates, numbers, mode="drop", indices_are_sorted=in_order)


def positions(batch: tuple[int, ...]) -> Array:
    """The place of each term in C order. It is not a reshaped range, which could not be sharded along every axis."""
    places = jnp.zeros(batch, jnp.uint32)
    for axis, size in enumerate(batch):
        places = places * jnp.asarray(size, jnp.uint32) + lax.broadcasted_iota(jnp.uint32, batch, axis)
    return places


def _keys(coordinates: Array, sizes: tuple[int, ...]) -> Array:
    """The place of each addressed slice in C order, or -1."""
    coordinates, keys = signed(coordinates), jnp.zeros(coordinates.shape[:-1], int)
    for i, size in enumerate(sizes):
        keys = keys * size + coordinates[..., i].astype(keys.dtype)
    return jnp.where(_in_range(coordinates, sizes), keys, -1)


def unravel(keys: Array, sizes: tuple[int, ...]) -> Array:
    """The coordinates of places in C order. One out of range gives padding."""
    digits = list[Array]()
    for size in reversed(sizes[1:]):
        keys, digit = jnp.divmod(keys, jnp.asarray(max_dim(size, 1), keys.dtype))
        digits.insert(0, digit)
    return jnp.stack([keys, *digits], -1)[..., : len(sizes)]


def _are_many(coordinates: Array) -> bool:
    """Whether a sum of this many terms may need any care."""
    size = math.prod(coordinates.shape[:-1])
    return not is_known(size) or size >= 2 * crowds.RUN


def _terms(coordinates: Array, sizes: tuple[int, ...], dtype: DTypeLike) -> crowds.Terms:
    def keys_at(places: Array) -> Array:
        return _keys(read(signed(coordinates), unravel(places, coordinates.shape[:-1]), fill=-1), sizes)

    return crowds.Terms(math.prod(coordinates.shape[:-1]), math.prod(sizes), crowds.run_length(dtype), keys_at)


def _diverted(spares: crowds.Spares, sizes: tuple[int, ...], coordinates: Array, places: Array) -> tuple[Array, Array]:
    """The coordinates of the terms in their own slices and in the spare rows. Each is padding in one of the two."""
    rows = apart(lambda at: spares.rows(_keys(at, sizes), places)[..., None], coordinates)
    return jnp.where(rows < 0, signed(coordinates), -1), rows


def _merged(spares: crowds.Spares, terms: crowds.Terms, parts: Array, axis: int = 0) -> Array:
    """The spare rows as updates for their owners, of which none gets many that are not 0."""
    for rows in spares.merges(terms.run):
        parts = put(lax.scatter_add, jnp.zeros_like(parts), rows[:, None], parts, axis=axis)
    return parts


def _scattered(
    shape: tuple[int, ...], dtype: DTypeLike, coordinates: Array, feed: Feed, axis: int, in_order: bool = False
) -> Array:
    """`add_up` by scatters. Long sums are made of short ones.

    If the terms are spread evenly, every slice has the same number of partial sums. Otherwise each has what it needs.
    """
    k, into = coordinates.shape[-1], partial(put, lax.scatter_add, axis=axis)
    before, sizes, after = shape[:axis], shape[axis : axis + k], shape[axis + k :]
    width = math.prod(before + after)

    def zeros(*middle: int) -> Array:
        return vary_like(jnp.zeros((*before, *middle, *after), wide_dtype(dtype)), coordinates)

    def directly() -> Array:
        return feed(lambda total, at, _, updates: into(total, at, updates, in_order=in_order), zeros(*sizes))

    def in_lanes() -> Array:
        def add(parts: Array, at: Array, places: Array, updates: Array) -> Array:
            lane = crowds.lane(places, terms.lanes()).astype(signed(at).dtype)
            return into(parts, jnp.concatenate([signed(at), lane[..., None]], -1), updates)

        return feed(add, zeros(*sizes, terms.lanes())).sum(axis + k)

    def in_spare_rows() -> Array:
        def add(sums: tuple[Array, Array], at: Array, places: Array, updates: Array) -> tuple[Array, Array]:
            own, rows = _diverted(spares, sizes, at, places)
            return into(sums[0], own, updates) if k else sums[0], into(sums[1], rows, updates)

        spares = crowds.Spares.of(terms, room=terms.size * width)
        total, parts = feed(add, (zeros(*sizes), zeros(spares.owners.size)))
        return into(total, unravel(spares.owners, sizes), _merged(spares, terms, parts, axis))

    def in_one_table() -> Array:
        def add(table: Array, at: Array, places: Array, updates: Array) -> Array:
            rows = spares.rows(keys := _keys(at, sizes), places)
            return into(table, jnp.where(rows < 0, keys, terms.slots + rows)[..., None], updates)

        spares = crowds.Spares.of(terms, room=2 * terms.slots)
        table = feed(add, zeros(terms.slots + spares.owners.size))
        parts = _merged(spares, terms, lax.slice_in_dim(table, terms.slots, None, axis=axis), axis)
        # Without the barrier XLA would copy the slices out first, and not as part of what uses them.
        table = lax.optimization_barrier(into(table, spares.owners[:, None], parts))
        return lax.slice_in_dim(table, 0, terms.slots, axis=axis).reshape(shape)

    def as_needed() -> Array:
        return shortcut(terms.are_spread(), evenly, in_spare_rows, costly=True)

    if 0 in shape or not (jnp.issubdtype(dtype, jnp.floating) and _are_many(coordinates)):
        return directly()
    terms = _terms(coordinates, sizes, dtype)
    evenly = in_lanes if terms.lanes() > 1 else directly
    if not terms.may_crowd():
        return evenly()
    if not (k and is_known(terms.size, terms.slots, width) and width >= _NARROW):
        return as_needed()
    if dtype == wide_dtype(dtype) and meshes.is_shared(coordinates):  # the devices would exchange all the spare rows
        return as_needed()
    # One table takes the terms in one scatter, but the result must be copied out of it.
    with_spares = in_one_table if terms.slots <= terms.size else in_spare_rows
    return _ALWAYS_SPARES.apply(lambda always: with_spares() if always else as_needed())


def _sorted(
    shape: tuple[int, ...], dtype: DTypeLike, coordinates: Array, feed: Feed, axis: int, updates: Array | None
) -> Array:
    """`add_up` in a buffer whose size follows the terms. Each slice of the result is then written once.

    Only a slice with many terms has a row there. In sorted order they cover a multiple of their least number, and no
    other slice's terms cover the same, so that numbers the rows.
    """
    *batch, k = coordinates.shape
    sizes, few = shape[axis : axis + k], 0 if updates is None else _READ_IN_PLACE
    keys, order = lax.sort_key_val(_keys(coordinates, sizes).ravel(), iota(math.prod(batch)), is_stable=False)
    first, end = crowds.Spares.with_table(keys, math.prod(sizes)).bounds(iota(math.prod(sizes)).reshape(sizes))
    rows = jnp.where(end - first > few, ceil_div(first, few + 1), -1)[..., None]

    def feed_rows(add: Add, sums: Any) -> Any:
        return feed(lambda sums, at, *terms: add(sums, read(rows, at, fill=-1), *terms), sums)

    buffer = (*shape[:axis], ceil_div(keys.size, few + 1), *shape[axis + k :])
    total = read(_scattered(buffer, dtype, read(rows, coordinates, fill=-1), feed_rows, axis), rows, axis=axis)
    if updates is not None:
        flat = lax.collapse(updates, axis, axis + len(batch))
        for place in (first + i for i in range(few)):
            source = jnp.where((place < end) & (end - first <= few), take_clamped(order, place), -1)
            total += read(flat, source[..., None], axis=axis)
    return total


def add_up(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    coordinates: Array,
    feed: Feed,
    *,
    axis: int = 0,
    in_order: bool = False,
    updates: Array | None = None,
) -> Array:
    """Add the terms that `feed` gives into zeros of `shape`. The sums are wide, and exact enough for `dtype`.

    `updates` are all the terms, if they are at hand.
    """
    k, scattered = coordinates.shape[-1], partial(_scattered, shape, dtype, coordinates, feed, axis, in_order)
    count, slots = math.prod(coordinates.shape[:-1]), math.prod(shape[axis : axis + k])
    if wide_dtype(dtype) == dtype or not (k and is_known(count, *shape) and 0 < _WIDE * slots <= math.prod(shape)):
        return scattered()
    # Each read of sharded terms would pass all of the result between the devices.
    updates = updates if updates is not None and meshes.is_alone(updates) else None
    if not 0 < count <= slots * (1 if updates is None else _READ_IN_PLACE):
        return scattered()
    return _BY_SORTING.apply(
        lambda sort: _sorted(shape, dtype, coordinates, feed, axis, updates) if sort else scattered()
    )


def add_to(x: Array, coordinates: Array, updates: Array, *, subtract: bool = False, in_order: bool = False) -> Array:
    """`x` plus or minus the sums of `updates`, at a cost that does not grow with `x` if that may be overwritten."""
    k, scatter = coordinates.shape[-1], lax.scatter_sub if subtract else lax.scatter_add
    sizes = x.shape[:k]
    terms = _terms(coordinates, sizes, x.dtype) if is_float(x) and _are_many(coordinates) and 0 not in x.shape else None
    if terms is None or not (terms.may_crowd() or terms.lanes() > 1):
        return put(scatter, x, coordinates, updates, in_order=in_order)
    if k == 0 or (is_known(terms.size, terms.slots) and terms.size >= _MOSTLY_UPDATES * terms.slots):
        sums = accumulate(x.shape, coordinates, updates, in_order=in_order)
        return x - sums if subtract else x + sums

    def zeros(*shape: int, dtype: DTypeLike = x.dtype) -> Array:
        return vary_like(jnp.zeros(shape, dtype), x)

    def spread() -> tuple[Array, Array, Array]:
        return signed(coordinates), zeros(terms.spare_rows(), k, dtype=int) - 1, zeros(terms.spare_rows(), *x.shape[k:])

    def crowded() -> tuple[Array, Array, Array]:
        spares = crowds.Spares.of(terms, room=updates.size)
        own, rows = _diverted(spares, sizes, coordinates, positions(coordinates.shape[:-1]))
        parts = put(lax.scatter_add, zeros(terms.spare_rows(), *x.shape[k:]), rows, updates)
        return own, unravel(spares.owners, sizes), _merged(spares, terms, parts)

    # XLA copies what a branch writes to, so `x` stays outside.
    own, owners, parts = shortcut(terms.are_spread(), spread, crowded)
    return put(scatter, put(scatter, x, own, updates), owners, parts)


def _sum(
    shape: tuple[int, ...],
    updates: Array,
    coordinates: Array,
    *,
    axis: int,
    in_order: bool,
    rounded_to: DTypeLike | None = None,
) -> Array:
    def feed(add: Add, sums: Any) -> Any:
        return add(sums, coordinates, positions(coordinates.shape[:-1]), wide)

    dtype, wide = updates.dtype if rounded_to is None else rounded_to, widen(updates)
    sums = add_up(shape, dtype, vary_like(coordinates, wide), feed, axis=axis, in_order=in_order, updates=wide)
    return sums.astype(updates.dtype)


def take(x: Array, coordinates: Array, *, axis: int = 0, fill: float = 0, in_order: bool = False) -> Array:
    """The slices of `x` at `coordinates`, which address the axes from `axis` on. Padding gives `fill`."""
    gather, add = (partial(f, axis=axis, in_order=in_order) for f in (read, partial(_sum, x.shape)))
    if fill == 0 and is_float(x) and _are_many(coordinates):
        return with_transpose(gather, add)(x, coordinates)
    return gather(x, coordinates, fill=fill)


def accumulate(
    shape: tuple[int, ...],
    coordinates: Array,
    updates: Array,
    *,
    axis: int = 0,
    in_order: bool = False,
    rounded_to: DTypeLike | None = None,
) -> Array:
    """Add `updates` into zeros of `shape`: the transpose of `take`."""
    gather, add = (
        partial(f, axis=axis, in_order=in_order) for f in (read, partial(_sum, shape, rounded_to=rounded_to))
    )
    return (with_transpose(add, gather) if is_float(updates) and _are_many(coordinates) else add)(updates, coordinates)


def count(shape: tuple[int, ...], coordinates: Array) -> Array:
    """How many tuples address each slice of `shape`, ready to broadcast against `shape`."""
    ones = jnp.ones(coordinates.shape[:-1], jnp.int32)
    return trailing(accumulate(shape[: coordinates.shape[-1]], coordinates, ones), len(shape))
