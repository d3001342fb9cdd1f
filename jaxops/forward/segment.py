"""Segment kernels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._core.dtypes import is_float
from jaxops._numerics import floats, indexing, means, product, tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.moments import Moments
from jaxops._numerics.ties import identity

# A second sum of the data holds one of this many parts of the columns at a time.
_PARTS = 64


class Segments(NamedTuple):
    """The shape of the segments; what an empty one holds, if not its usual value; and whether the ids are sorted."""

    shape: tuple[int, ...]
    fill: float | np.generic | None = None
    in_order: bool = False

    def sum(self, data: Array, ids: Array) -> Array:
        return indexing.accumulate(self.shape, ids[..., None], data, in_order=self.in_order)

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


def segment_sum(data: Array, ids: Array, *, segments: Segments) -> Array:
    return segments.filled(segments.sum(data, ids), ids)


def segment_mean(data: Array, ids: Array, *, segments: Segments, root: bool) -> Array:
    """After an overflow it sums again at a smaller scale: in place, and a few columns of each shard at a time."""
    (count, *row), sizes = segments.shape, segments.divisor(ids, data.dtype, root=root)
    mean = segments.sum(data, ids) / sizes
    if 0 in data.shape:
        return segments.filled(mean, ids)
    row[-1:] = tiles.by_device(row[-1] if row else 1)
    cut = tiles.Cut(row[-1], ceil_div(row[-1], _PARTS) if is_known(row[-1]) else 1)

    def again(index: Array, mean: Array) -> Array:
        # Without the barrier, XLA would take what does not change out of the loop, and so run it for all data.
        index, at, terms = lax.optimization_barrier((index, ids[..., None], data.reshape(*ids.shape, *row)))
        start, mean = cut.span(index).start, mean.reshape(count, *row)
        old, terms = (lax.dynamic_slice_in_dim(x, start, cut.size, -1) for x in (mean, terms))
        small = indexing.accumulate(old.shape, at, means.shrunk(terms))
        new = jnp.where(jnp.isfinite(old), old, small / means.shrunk(indexing.trailing(sizes, old.ndim)))
        return lax.dynamic_update_slice_in_dim(mean, new, start, -1).reshape(segments.shape)

    steps = jnp.where(jnp.isfinite(mean.sum()), 0, jnp.asarray(cut.runs, jnp.int32))
    return segments.filled(lax.fori_loop(jnp.int32(0), steps, again, mean), ids)


def _flip_negatives(bits: Array) -> Array:
    """Map the bits of floats to integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def segment_extreme(data: Array, ids: Array, *, segments: Segments, largest: bool) -> Array:
    def best_of(keys: Array) -> Array:
        start = jnp.full(segments.shape, identity(keys.dtype, largest=largest), keys.dtype)
        scatter = lax.scatter_max if largest else lax.scatter_min
        return indexing.put(scatter, start, ids[..., None], keys, in_order=segments.in_order)

    fill = 0 if segments.fill is None else segments.fill
    if not is_float(data):
        return segments._replace(fill=fill).filled(best_of(data), ids)
    # Integer keys vectorise on a CPU and have native atomics on a GPU. They also leave room beyond the infinities: at
    # the winning end for NaN, and at the losing end for "empty", which spares a count.
    keys = _flip_negatives(floats.bits(data))
    empty, nan = (identity(keys.dtype, largest=end) for end in (largest, not largest))
    best = best_of(jnp.where(jnp.isnan(data), nan, keys))
    extreme = lax.bitcast_convert_type(_flip_negatives(best), data.dtype)
    return jnp.where(best == empty, jnp.asarray(fill, data.dtype), extreme)


def segment_prod(data: Array, ids: Array, *, segments: Segments) -> Array:
    at, shape = ids[..., None], segments.shape
    if not is_float(data):
        return segments.filled(product.plain_by_index(shape, at, data), ids)
    plain, safe = product.attempt_by_index(shape, at, data)
    result = shortcut(safe, lambda: plain, lambda: product.by_index(shape, at, data).value(), costly=True)
    return segments.filled(result, ids)


def moments(data: Array, ids: Array, *, segments: Segments, **_: object) -> Moments:
    """Of each segment about its mean, at the power of two that brings its largest magnitude near 1."""
    data, n = segments.present(data, ids), segments.divisor(ids, data.dtype)
    peak = segment_extreme(abs(lax.stop_gradient(data)), ids, segments=segments._replace(fill=0), largest=True)
    scale = floats.join(jnp.ones_like(peak), jnp.minimum(-floats.split(peak)[1], -jnp.finfo(data.dtype).minexp))
    scaled = data * segments.take(scale, ids)
    mean = segments.sum(scaled, ids) / n
    # Differences from a mean are exact for nearby values, so their own mean is what rounding took from it.
    gaps = scaled - segments.take(mean, ids)
    remainder = segments.sum(gaps, ids) / n
    return Moments(scale, mean, remainder, segments.sum(jnp.square(gaps - segments.take(remainder, ids)), ids))


def degrees_of_freedom(ids: Array, segments: Segments, ddof: int, dtype: np.dtype) -> Array:
    n = segments.divisor(ids, dtype)
    return jnp.where(n > ddof, n - ddof, jnp.where(n > 1, jnp.nan, n))


def segment_deviation(data: Array, ids: Array, *, segments: Segments, ddof: int, root: bool) -> tuple[Array, Moments]:
    m = moments(data, ids, segments=segments)
    variance = m.squares / degrees_of_freedom(ids, segments, ddof, data.dtype)
    # The barrier stops XLA from joining the two factors into one that is out of range.
    return segments.filled(
        (jnp.sqrt(variance) if root else lax.optimization_barrier(variance / m.scale)) / m.scale, ids
    ), m


def terms_below(peak: Array, data: Array, ids: Array, segments: Segments) -> Array:
    """The exponentials relative to the peak of each one's segment, and 0 for padding."""
    return exp_below(segments.present(data, ids, -jnp.inf), segments.take(peak, ids))


def exponentials(data: Array, ids: Array, *, segments: Segments) -> Exponentials:
    lowest = segments._replace(fill=jnp.finfo(data.dtype).min)
    peak = segment_extreme(lax.stop_gradient(data), ids, segments=lowest, largest=True)
    return Exponentials(peak, segments.sum(terms_below(peak, data, ids, segments), ids))


def segment_logsumexp(data: Array, ids: Array, *, segments: Segments) -> tuple[Array, Exponentials]:
    sums = exponentials(data, ids, segments=segments)

    def rest() -> Array:
        terms = terms_below(sums.peak, data, ids, segments)
        return segments.sum(jnp.where(terms == 1, 0, terms), ids)

    return segments.filled(sums.logarithm(rest, several=segments.sizes(ids) > 1), ids), sums


def segment_softmax(data: Array, ids: Array, *, segments: Segments) -> Array:
    sums = exponentials(data, ids, segments=segments)
    return terms_below(sums.peak, data, ids, segments) / segments.take(sums.divisor(), ids, fill=1)
