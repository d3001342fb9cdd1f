"""Means and sums of squares that lose nothing to overflow, underflow or cancellation."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.sharding import vary_like
from jaxops._numerics.basics import fused_sums
from jaxops._numerics.blocks import is_known, slice_size
from jaxops._numerics.ties import plain_extreme
from jaxops._numerics.tiles import by_device

# Sum squares at every scale in one pass, rather than again at the one that is needed.
_SCALES_SIDE_BY_SIDE = ByBackend(cpu=False, accelerator=True)
# A pivot is chosen from at least this many places along each axis, evenly spaced.
_SAMPLES = 5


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

    def sums(self, terms: Sequence[Array]) -> list[Array]:
        """The `sum` of each, in one pass. Shards are joined last, for a reduction of several arrays gathers them."""
        sizes = [by_device(size) if axis in self.axes else (size, 1) for axis, size in enumerate(terms[0].shape)]
        split = [self.present(x).reshape([size for pair in sizes for size in pair]) for x in terms]
        shape, inner = [outer for outer, _ in sizes], [2 * axis + 1 for axis in self.axes]
        # A CPU adds up several arrays one term after another, and so loses digits.
        parts = lax.platform_dependent(
            cpu=lambda: [x.sum(inner) for x in split], default=lambda: list(fused_sums(split, *inner))
        )
        return [self.pooled(x.reshape(shape).sum(self.axes, keepdims=True)) for x in parts]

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
            steps = [max((x.shape[axis] - 1) // (_SAMPLES - 1), 1) for axis in self.axes]
            if self.axes == (x.ndim - 1,) and self.axis_name is None and x.shape[-1]:
                # One elementwise expression compiles in a fraction of the time of two reductions.
                columns = [some[..., i : i + 1] for i in range(0, x.shape[-1], steps[0])]
                return jnp.clip(0, reduce(jnp.minimum, columns), reduce(jnp.maximum, columns))
            for axis, step in zip(self.axes, steps, strict=True):
                some = lax.slice_in_dim(some, 0, None, step, axis)

        def highest(x: Array) -> Array:
            top = self._by_group(jnp.max, plain_extreme(self.present(x, -jnp.inf), self.axes, largest=True))
            top = top if self.axis_name is None else vary_like(lax.pmax(top, self.axis_name), top)
            return jnp.where(top == -jnp.inf, 0, top)

        return jnp.clip(0, -highest(-some), highest(some))


class Moments(NamedTuple):
    """The sum of `(x * scale - mean - remainder) ** 2`, where `remainder` is what rounding took from the mean."""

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


def _about_zero(x: Array, slices: Slices) -> tuple[Array, Array, Array]:
    squares = slices.sum(x * x)
    return jnp.zeros_like(squares), jnp.zeros_like(squares), squares


def _rounded(pivot: Array, offset: Array) -> tuple[Array, Array]:
    """The mean that lies this far from the pivot, and what rounding takes from it."""
    mean = pivot + offset
    return mean, (pivot - mean) + offset


def _about_mean(x: Array, slices: Slices) -> tuple[Array, Array, Array]:
    """Nearby values differ from the pivot exactly, and equal ones by 0."""
    pivot = slices.pivot(x)
    mean, remainder = _rounded(pivot, slices.sum(x - pivot) / slices.size(x))
    # No float is nearer to the true mean than `mean`, so this subtraction loses at most one bit.
    return mean, remainder, slices.sum(jnp.square(x - mean)) - slices.size(x) * jnp.square(remainder)


def _about_means(x: Array, scales: Array, slices: Slices) -> list[tuple[Array, Array, Array]]:
    """`_about_mean` of `x` and of its multiples. It takes two passes, where XLA would take one for each sum."""
    copies, pivots = ([y, *(y * scale for scale in scales)] for y in (x, slices.pivot(x)))
    n, offsets = slices.size(x), slices.sums([copy - pivot for copy, pivot in zip(copies, pivots, strict=True)])
    means = [_rounded(pivot, offset / n) for pivot, offset in zip(pivots, offsets, strict=True)]
    totals = slices.sums([jnp.square(copy - mean) for copy, (mean, _) in zip(copies, means, strict=True)])
    return [(mean, rest, total - n * jnp.square(rest)) for (mean, rest), total in zip(means, totals, strict=True)]


def square_limits(dtype: np.dtype) -> tuple[float, float]:
    """The least sum of squares that is safe from underflow, and the factor that brings any other sum into range.

    Below the first, the squares that underflowed could have added up to more than a rounding error.
    """
    info = jnp.finfo(dtype)
    return float(info.tiny / info.eps) * 2.0**31, 2.0 ** (info.maxexp * 5 // 8)


def moments(x: Array, slices: Slices, *, centred: bool, eps: float = 0.0) -> Moments:
    """Moments of each slice about its mean or about 0, at a power-of-two scale that keeps the squares in range.

    As in Blue's norm, three fixed scales cover the range, so no earlier pass has to find the largest element. Squares
    that vanish beside `eps`, which the caller adds to their mean, are not scaled up.
    """
    about = _about_mean if centred else _about_zero
    floor, up = square_limits(x.dtype)
    unmasked = slices._replace(where=None)  # the derivative outlives this trace, and must not hold its mask

    def in_turn(x: Array, chosen: Slices) -> Moments:
        mean, remainder, squares = about(x, chosen)
        plain = Moments(jnp.ones_like(squares), mean, remainder, squares)

        def careful() -> Moments:
            small, large = squares + eps < floor, ~jnp.isfinite(squares)
            # Values far from 0 with squares that small are equal, and would only overflow when scaled up.
            scale = jnp.where(large, 1 / up, jnp.where(small & (abs(mean) < 1), up, plain.scale))
            return Moments(scale, *about(x * scale, chosen))

        return shortcut((squares + eps >= floor) & jnp.isfinite(squares), lambda: plain, careful)

    def side_by_side(x: Array, chosen: Slices) -> Moments:
        # This barrier stops XLA from gathering constant factors into one that is out of range.
        scales = lax.optimization_barrier(jnp.asarray([1 / up, up] if eps < floor else [1 / up], x.dtype))
        if centred:
            plain, *others = _about_means(x, scales, chosen)
        else:
            plain, *others = (_about_zero(copy, chosen) for copy in [x, *(x * scale for scale in scales)])
        best = Moments(jnp.ones_like(plain[-1]), *plain)
        needs = ~jnp.isfinite(best.squares), best.squares + eps < floor
        for scale, other, needed in zip(scales, others, needs, strict=False):
            # Equal values have no deviation at any scale, but may themselves overflow when scaled up.
            best = jax.tree.map(partial(jnp.where, needed & jnp.isfinite(other[-1])), Moments(scale, *other), best)
        return best

    def measure(x: Array, where: Array | None) -> Moments:
        chosen = unmasked._replace(where=where)
        return _SCALES_SIDE_BY_SIDE.apply(lambda together: (side_by_side if together else in_turn)(x, chosen))

    def at_chosen_scale(x: Array, where: Array | None) -> Moments:
        scale = measure(lax.stop_gradient(x), where).scale
        return Moments(scale, *about(x * scale, unmasked._replace(where=where)))

    return with_derivatives_of(at_chosen_scale, measure)(slices.present(x), slices.where)
