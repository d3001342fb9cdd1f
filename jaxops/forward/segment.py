"""Segment kernels. A kernel with a branch or a loop widens half precision inside it, or XLA would store a copy."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._core.dtypes import is_float, wide_dtype, widen
from jaxops._numerics import floats, indexing, means, meshes, product, tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.moments import Moments
from jaxops._numerics.scales import square_limits
from jaxops._numerics.ties import as_keys, from_keys, identity

# A second sum of the data holds one of this many parts of the columns at a time.
_PARTS = 64
# Differences from a pivot keep their digits if it lies within this many standard deviations of the mean.
_NEAR = 8


class Segments(NamedTuple):
    """The shape of the segments; what an empty one holds, if not its usual value; and whether the ids are sorted."""

    shape: tuple[int, ...]
    fill: float | np.generic | None = None
    in_order: bool = False

    def sum(self, data: Array, ids: Array, rounded_to: np.dtype | None = None) -> Array:
        return indexing.accumulate(self.shape, ids[..., None], data, in_order=self.in_order, rounded_to=rounded_to)

    def take(self, by_segment: Array, ids: Array, fill: float = 0) -> Array:
        return indexing.take(by_segment, ids[..., None], fill=fill, in_order=self.in_order)

    def sizes(self, ids: Array) -> Array:
        return indexing.count(self.shape, ids[..., None])

    def present(self, data: Array, ids: Array, otherwise: float = 0) -> Array:
        return jnp.where(indexing.in_range(ids[..., None], self.shape), data, otherwise)

    def filled(self, result: Array, ids: Array) -> Array:
        if self.fill is None:
            return result
        return jnp.where(self.sizes(ids) == 0, jnp.asarray(self.fill, result.dtype), result)

    def divisor(self, ids: Array, dtype: np.dtype, *, root: bool = False) -> Array:
        """The size of each segment, or its square root; 1 for an empty segment."""
        sizes = jnp.maximum(self.sizes(ids), 1).astype(dtype)
        return jnp.sqrt(sizes) if root else sizes


def segment_sum(data: Array, ids: Array, *, segments: Segments, dtype: np.dtype) -> Array:
    return segments.filled(segments.sum(data, ids, dtype), ids)


def segment_mean(data: Array, ids: Array, *, segments: Segments, root: bool) -> Array:
    """After an overflow it sums again at a smaller scale: in place, and a few columns of each shard at a time."""
    (count, *row), sizes = segments.shape, segments.divisor(ids, wide_dtype(data.dtype), root=root)
    total = segments.sum(widen(data), ids, data.dtype)
    if meshes.is_shared(data, ids):  # all at once, or the devices would wait for each other in each step
        mean = means.quotient(total, lambda: segments.sum(means.shrunk(widen(data)), ids, data.dtype), sizes)
        return segments.filled(mean, ids)
    mean = (total / sizes).astype(data.dtype)
    if 0 in data.shape:
        return segments.filled(mean, ids)
    row[-1:] = tiles.by_device(row[-1] if row else 1)
    cut = tiles.Cut(row[-1], ceil_div(row[-1], _PARTS) if is_known(row[-1]) else 1)

    def again(index: Array, mean: Array) -> Array:
        # Without the barrier, XLA would take what does not change out of the loop, and so run it for all data.
        index, at, terms = lax.optimization_barrier((index, ids[..., None], data.reshape(*ids.shape, *row)))
        start, mean = cut.span(index).start, mean.reshape(count, *row)
        old, terms = (lax.dynamic_slice_in_dim(x, start, cut.size, -1) for x in (mean, terms))
        small = indexing.accumulate(old.shape, at, means.shrunk(widen(terms)), rounded_to=data.dtype)
        new = jnp.where(jnp.isfinite(old), old, small / means.shrunk(indexing.trailing(sizes, old.ndim)))
        return lax.dynamic_update_slice_in_dim(mean, new.astype(mean.dtype), start, -1).reshape(segments.shape)

    steps = jnp.where(jnp.isfinite(widen(mean).sum()), 0, jnp.asarray(cut.runs, jnp.int32))
    return segments.filled(lax.fori_loop(jnp.int32(0), steps, again, mean), ids)


def segment_extreme(data: Array, ids: Array, *, segments: Segments, largest: bool) -> Array:
    def best_of(keys: Array) -> Array:
        start = jnp.full(segments.shape, identity(keys.dtype, largest=largest), keys.dtype)
        scatter = lax.scatter_max if largest else lax.scatter_min
        return indexing.put(scatter, start, ids[..., None], keys, in_order=segments.in_order)

    fill = 0 if segments.fill is None else segments.fill
    if not is_float(data):
        return segments._replace(fill=fill).filled(best_of(data), ids)
    return from_keys(best_of(as_keys(widen(data), largest=largest)), fill, largest=largest)


def segment_prod(data: Array, ids: Array, *, segments: Segments) -> Array:
    at, shape = ids[..., None], segments.shape
    if not is_float(data):
        return segments.filled(product.plain_by_index(shape, at, data), ids)
    plain, safe = product.attempt_by_index(shape, at, data)
    result = shortcut(safe, lambda: plain, lambda: product.by_index(shape, at, data).value(), costly=True)
    return segments.filled(result, ids)


def _scale(data: Array, ids: Array, segments: Segments) -> Array:
    """For each segment, the power of two that brings its largest magnitude near 1."""
    peak = segment_extreme(abs(data), ids, segments=segments._replace(fill=0), largest=True)
    return floats.join(jnp.ones_like(peak), jnp.minimum(-floats.split(peak)[1], -jnp.finfo(peak.dtype).minexp))


def _scaled_moments(data: Array, ids: Array, segments: Segments, scale: Array) -> Moments:
    """Of each segment about its mean, at its `scale`."""
    scaled, n = segments.present(widen(data), ids) * segments.take(scale, ids), segments.divisor(ids, scale.dtype)
    mean = segments.sum(scaled, ids) / n
    # Differences from a mean are exact for nearby values, so their own mean is what rounding took from it.
    gaps = scaled - segments.take(mean, ids)
    remainder = segments.sum(gaps, ids) / n
    return Moments(scale, mean, remainder, segments.sum(jnp.square(gaps - segments.take(remainder, ids)), ids))


def _pivot(data: Array, ids: Array, segments: Segments) -> Array:
    """The value nearest to 0 between the first and the last element of each segment."""
    places = indexing.positions(ids.shape).astype(jnp.int32)
    nowhere = jnp.full((segments.shape[0], 2), jnp.iinfo(jnp.int32).min + 1)
    ends = abs(
        indexing.put(lax.scatter_max, nowhere.astype(jnp.int32), ids[..., None], jnp.stack([-places, places], -1))
    )
    first, last = (widen(indexing.read(data, indexing.unravel(end, ids.shape))) for end in ends.T)
    return jnp.clip(0, jnp.minimum(first, last), jnp.maximum(first, last))


def _quick_moments(data: Array, ids: Array, segments: Segments) -> Moments:
    """The same in two passes instead of four, unless the squares leave the range or a pivot is far out."""
    pivot = _pivot(data, ids, segments)
    info, n = jnp.finfo(pivot.dtype), segments.divisor(ids, pivot.dtype)
    offset = segments.sum(widen(data) - segments.take(pivot, ids), ids) / n
    mean = pivot + offset
    remainder, centre = (pivot - mean) + offset, segments.take(mean, ids)
    # A square that underflows leaves a trace, so a sum of 0 means that all the elements are equal.
    terms = jnp.where(widen(data) == centre, 0, jnp.maximum(jnp.square(widen(data) - centre), info.tiny))
    total = segments.sum(terms, ids)
    # No float is nearer to the true mean than `mean`, so this subtraction loses at most one bit.
    squares = total - n * jnp.square(remainder)
    in_range = (total == 0) | ((total >= square_limits(info.dtype)[0]) & (total <= info.max))
    return shortcut(
        in_range & (n * jnp.square(offset / _NEAR) <= squares),
        lambda: Moments(jnp.ones_like(mean), mean, remainder, squares),
        lambda: _scaled_moments(data, ids, segments, _scale(data, ids, segments)),
        costly=True,
    )


def moments(data: Array, ids: Array, *, segments: Segments, **_: object) -> Moments:
    def at_chosen_scale(data: Array, ids: Array) -> Moments:
        return _scaled_moments(data, ids, segments, _quick_moments(lax.stop_gradient(data), ids, segments).scale)

    return with_derivatives_of(at_chosen_scale, partial(_quick_moments, segments=segments))(data, ids)


def degrees_of_freedom(ids: Array, segments: Segments, ddof: int, dtype: np.dtype) -> Array:
    n = segments.divisor(ids, dtype)
    return jnp.where(n > ddof, n - ddof, jnp.where(n > 1, jnp.nan, n))


def segment_deviation(data: Array, ids: Array, *, segments: Segments, ddof: int, root: bool) -> tuple[Array, Moments]:
    m = moments(data, ids, segments=segments)
    variance = m.squares / degrees_of_freedom(ids, segments, ddof, m.squares.dtype)
    # The barrier stops XLA from joining the two factors into one that is out of range.
    return segments.filled(
        (jnp.sqrt(variance) if root else lax.optimization_barrier(variance / m.scale)) / m.scale, ids
    ), m


def terms_below(peak: Array, data: Array, ids: Array, segments: Segments) -> Array:
    """The exponentials relative to the peak of each one's segment, and 0 for padding."""
    # With the barrier an accelerator computes them for each use, which costs less than to store them.
    return exp_below(segments.present(widen(data), ids, -jnp.inf), segments.take(lax.optimization_barrier(peak), ids))


def exponentials(data: Array, ids: Array, *, segments: Segments) -> Exponentials:
    lowest = segments._replace(fill=jnp.finfo(wide_dtype(data.dtype)).min)
    peak = segment_extreme(lax.stop_gradient(data), ids, segments=lowest, largest=True)
    return Exponentials(peak, segments.sum(terms_below(peak, data, ids, segments), ids))


def segment_logsumexp(data: Array, ids: Array, *, segments: Segments) -> tuple[Array, Exponentials]:
    sums = exponentials(data, ids, segments=segments)

    def rest() -> Array:
        terms = terms_below(sums.peak, data, ids, segments)
        return segments.sum(jnp.where(terms == 1, 0, terms), ids)

    return segments.filled(sums.logarithm(rest, several=segments.sizes(ids) > 1, costly=True), ids), sums


def segment_softmax(data: Array, ids: Array, *, segments: Segments) -> Array:
    sums = exponentials(data, ids, segments=segments)
    return terms_below(sums.peak, data, ids, segments) / segments.take(sums.divisor(), ids, fill=1)
