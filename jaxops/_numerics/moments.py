"""Means and sums of squares that lose nothing to overflow, underflow or cancellation."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._core.sharding import vary_like
from jaxops._numerics import floats, meshes
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known, slice_size
from jaxops._numerics.scales import SCALES_SIDE_BY_SIDE, fixed_scales, rescaled, square_limits
from jaxops._numerics.ties import plain_extreme
from jaxops._numerics.tiles import by_device

# A pivot is chosen from at least this many places along each axis, evenly spaced.
_SAMPLES = 5
# XLA's CPU backend hands a sum of this many terms to its library.
_LIBRARY_SUM = 2**12
# Differences that are multiplied by this do not underflow, and a sum of those that are divided by it does not overflow.
_ROOM = 2.0**64


def _parts(x: Array, axis: int) -> tuple[int, int]:
    """As `by_device` for the first axis, by the mesh of `x` if it has one. The others are seldom sharded."""
    length = x.shape[axis]
    if axis or not (is_known(length) and length):
        return 1, length
    shards = math.gcd(length, jax.typeof(x).sharding.mesh.size) if meshes.is_shared(x) else by_device(length)[0]
    return shards, length // shards


def _step(length: int) -> int:
    return max((length - 1) // (_SAMPLES - 1), 1)


def _sampled(x: Array, axis: int) -> Array:
    """A few places along an axis. They are taken within each shard, and so stay on their device."""
    shards, length = _parts(x, axis)
    x = x.reshape(*x.shape[:axis], shards, length, *x.shape[axis + 1 :])
    return lax.collapse(lax.slice_in_dim(x, 0, None, _step(length), axis + 1), axis, axis + 2)


class Slices(NamedTuple):
    """The elements that are taken together: along `axes` and along the named axis, wherever `where` is True.

    The last axis may be joined in runs of `group` places. A result then has that axis whole, repeated over each run.
    """

    axes: tuple[int, ...]
    where: Array | None = None
    axis_name: Hashable | None = None
    group: int = 1

    def present(self, x: Array, otherwise: float | np.integer = 0) -> Array:
        return x if self.where is None else jnp.where(self.where, x, jnp.asarray(otherwise, x.dtype))

    def _by_group(self, reduction: Callable[..., Array], x: Array) -> Array:
        if self.group == 1:
            return x
        runs = x.reshape(*x.shape[:-1], x.shape[-1] // self.group, self.group)
        return jnp.broadcast_to(reduction(runs, -1, keepdims=True), runs.shape).reshape(x.shape)

    def pooled(self, x: Array) -> Array:
        """The sum over each group, and over the members of the named axis."""
        x = self._by_group(jnp.sum, x)
        return x if self.axis_name is None else vary_like(lax.psum(x, self.axis_name), x)

    def sum(self, x: Array) -> Array:
        return self.pooled(self.present(x).sum(self.axes, keepdims=True))

    def size_and_sums(self, x: Array, *terms: Array) -> list[Array]:
        """A rough size of the largest elements of `x`, and the `sum` of each term, in one pass.

        Shards are joined last, for a reduction of several arrays gathers them.
        """
        sizes = [_parts(x, axis) if axis in self.axes else (size, 1) for axis, size in enumerate(x.shape)]
        shape, inner = [outer for outer, _ in sizes], tuple(2 * axis + 1 for axis in self.axes)
        exponents, *split = (self.present(y).reshape([size for pair in sizes for size in pair]) for y in (x, *terms))
        # Three floats would not fit the shared memory of a GPU's sum down columns, but two and an int16 do.
        exponents, least = floats.exponent_of(exponents), np.int16(jnp.finfo(x.dtype).minexp - 1)

        def both(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
            return [lax.max(a[0], b[0]), *map(lax.add, a[1:], b[1:])]

        # A CPU adds up several arrays one term after another, and so loses digits.
        top, *totals = lax.platform_dependent(
            cpu=lambda: [exponents.max(inner, initial=least), *(y.sum(inner) for y in split)],
            default=lambda: lax.reduce([exponents, *split], [least, *[x.dtype.type(0)] * len(split)], both, inner),
        )
        # The sizes are added too, so that all go in one exchange between devices.
        parts = floats.power_of_two(top.astype(x.dtype)), *totals
        return list(self.pooled(jnp.stack([y.reshape(shape).sum(self.axes, keepdims=True) for y in parts])))

    def or_zero(self, x: Array, result: Array) -> Array:
        """A result for each slice of `x`, with 0 where the mask leaves nothing."""
        if self.where is None:
            return result
        return jnp.where(jnp.broadcast_to(self.where, x.shape).any(self.axes, keepdims=True), result, 0).astype(
            result.dtype
        )

    def size(self, x: Array) -> Array:
        """The number of elements in each slice of `x`, as a float. One that is empty counts as 1."""
        if self.where is None:
            members = 1 if self.axis_name is None else lax.axis_size(self.axis_name)
            return jnp.maximum(jnp.asarray(slice_size(x, self.axes) * self.group * members, x.dtype), 1)
        mask = lax.expand_dims(self.where, range(x.ndim - self.where.ndim))
        mask = mask if self.group == 1 else jnp.broadcast_to(mask, (*mask.shape[:-1], x.shape[-1]))
        copies = slice_size(x, tuple(axis for axis in self.axes if mask.shape[axis] == 1))
        return jnp.maximum(self.pooled(mask.sum(self.axes, keepdims=True).astype(x.dtype) * copies), 1)

    def pivot(self, x: Array) -> Array:
        """The value nearest to 0 in the range of some elements of each slice, so no outlier. It has no derivative."""
        some = lax.stop_gradient(x)
        if self.where is None and is_known(*(x.shape[axis] for axis in self.axes)):
            if self.axes == (x.ndim - 1,) and self.axis_name is None and x.shape[-1]:
                # One elementwise expression compiles in a fraction of the time of two reductions.
                columns = [some[..., i : i + 1] for i in range(0, x.shape[-1], _step(x.shape[-1]))]
                return jnp.clip(0, reduce(jnp.minimum, columns), reduce(jnp.maximum, columns))
            some = reduce(_sampled, self.axes, some)

        def highest(x: Array) -> Array:
            top = self._by_group(jnp.max, plain_extreme(self.present(x, -jnp.inf), self.axes, largest=True))
            top = top if self.axis_name is None else vary_like(lax.pmax(top, self.axis_name), top)
            return jnp.where(top == -jnp.inf, 0, top)

        return jnp.clip(0, -highest(-some), highest(some))


class Moments(NamedTuple):
    """The sum of `(x * scale - mean - remainder) ** 2`, where `remainder` is what `mean` lacks of the true one."""

    scale: Array
    mean: Array
    remainder: Array
    squares: Array

    def deviations(self, x: Array) -> Array:
        # Written so as not to share `x - mean` with the sums, for XLA would then store it.
        return -((self.mean - x * self.scale) + self.remainder)


def inverse_root(squares: Array) -> Array:
    """`squares ** -0.5`, and 0 at 0. The operand is masked as well, or the derivative there would be NaN."""
    return jnp.where(squares == 0, 0, 1 / jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _deviations(x: Array, scale: Array | None, *centres: Array) -> Array:
    """`x * scale` less the centres, for one sum. XLA's CPU backend would store any part that it shared with another."""
    scale, *centres = lax.optimization_barrier((scale, *centres))
    return reduce(jnp.subtract, centres, x if scale is None else x * scale)


def _at_scale(
    x: Array, slices: Slices, pivot: Array | None, scale: Array | None, offset: Array | None = None
) -> Moments:
    """About 0 without a pivot, and else about the mean, which lies `offset` from the scaled pivot."""
    centres = []
    if pivot is not None:
        # Nearby values differ from the pivot exactly, and equal ones by 0.
        pivot = pivot if scale is None else pivot * scale
        centres = [pivot, slices.sum(_deviations(x, scale, pivot)) / slices.size(x) if offset is None else offset]
    squares = slices.sum(jnp.square(_deviations(x, scale, *centres)))
    mean, remainder = centres or [jnp.zeros_like(squares)] * 2
    return Moments(jnp.ones_like(squares) if scale is None else scale, mean, remainder, squares)


def _scale_for(spread: Array, pivot: Array | None, eps: float) -> Array:
    """The power of two that brings `spread` near 1, if neither the pivot nor `eps` grows too large by it."""
    tiny = float(jnp.finfo(spread.dtype).tiny)
    # A spread of 0 may be one that underflowed. The fixed scale lifts that, and leaves room for derivatives.
    spread = jnp.where(spread == 0, 1 / square_limits(spread.dtype)[1], spread)
    spread = spread if pivot is None else jnp.where(abs(pivot) < 1, spread, jnp.maximum(spread, 1))
    exponent = floats.exponent_of(jnp.clip(spread, min(max(eps**0.5, tiny), 1), 1 / tiny))
    return floats.power_of_two(-exponent.astype(spread.dtype))


def _all(mask: Array) -> Array:
    """`mask.all()`, as a sum long enough for XLA's CPU library. Each layer would compile a shorter one anew."""
    copies = ceil_div(_LIBRARY_SUM, max(mask.size, 1)) if is_known(mask.size) else 1
    return jnp.where(mask[..., None], 0, 1 + lax.iota(jnp.float32, copies)).sum() == 0


def _in_turn(x: Array, slices: Slices, pivot: Array | None, eps: float) -> Moments:
    """Ordinary data need no scale. For the rest, a branch finds one and sums again."""
    plain = _at_scale(x, slices, pivot, None)

    def careful() -> Moments:
        spread = slices.sum(abs(x if pivot is None else _deviations(x, None, pivot))) / slices.size(x)
        return _at_scale(x, slices, pivot, _scale_for(spread, pivot, eps))

    safe = (plain.squares + eps >= square_limits(x.dtype)[0]) & jnp.isfinite(plain.squares)
    return shortcut(_all(safe), lambda: plain, careful)


def _squares_side_by_side(x: Array, slices: Slices, eps: float) -> Moments:
    """One pass, at each fixed scale that may be needed."""
    floor, squares = square_limits(x.dtype)[0], slices.sum(x * x)
    scale, needs = jnp.ones_like(squares), [~jnp.isfinite(squares), *([squares + eps < floor] if eps < floor else [])]
    for fixed, needed in zip(fixed_scales(x.dtype), needs, strict=False):
        scale = jnp.where(needed, fixed, scale)
        squares = jnp.where(needed, slices.sum(jnp.square(rescaled(x, fixed))), squares)
    return Moments(scale, jnp.zeros_like(squares), jnp.zeros_like(squares), squares)


def _side_by_side(x: Array, slices: Slices, pivot: Array | None, eps: float) -> Moments:
    """About a mean, the first pass finds both the scale and, from sums at two fixed scales, the mean."""
    if pivot is None:
        return _squares_side_by_side(x, slices, eps)
    down, up = lax.optimization_barrier(tuple(jnp.asarray(factor, x.dtype) for factor in (1 / _ROOM, _ROOM)))
    spread, shrunk, grown = slices.size_and_sums(x - pivot, *(x * factor - pivot * factor for factor in (down, up)))
    scale = _scale_for(spread, pivot, eps)
    total = jnp.where(jnp.isfinite(grown), grown * scale * down, shrunk * scale * up)
    return _at_scale(x, slices, pivot, scale, total / slices.size(x))


def moments(x: Array, slices: Slices, *, centred: bool, eps: float = 0.0) -> Moments:
    """Moments of each slice about its mean or about 0, at a power-of-two scale that keeps the squares in range.

    Squares that vanish beside `eps`, which the caller adds to their mean, are not scaled up.
    """
    unmasked = slices._replace(where=None)  # the derivative outlives this trace, and must not hold its mask

    def measure(x: Array, where: Array | None) -> Moments:
        chosen = unmasked._replace(where=where)
        arguments = x, chosen, chosen.pivot(x) if centred else None, eps
        return SCALES_SIDE_BY_SIDE.apply(lambda together: (_side_by_side if together else _in_turn)(*arguments))

    def at_chosen_scale(x: Array, where: Array | None) -> Moments:
        chosen, scale = unmasked._replace(where=where), measure(lax.stop_gradient(x), where).scale
        return _at_scale(x, chosen, chosen.pivot(x) if centred else None, scale)

    return with_derivatives_of(at_chosen_scale, measure)(slices.present(x), slices.where)
