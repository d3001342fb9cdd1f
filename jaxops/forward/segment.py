"""Segment kernels. `shape` is that of the segments, and `fill` what an empty one holds, if not its usual value."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._core.dtypes import is_float
from jaxops._numerics import floats, indexing, product
from jaxops._numerics.exponentials import Exponentials, exp_below
from jaxops._numerics.ties import identity

Shape = tuple[int, ...]
Fill = float | np.generic | None


def _filled(result: Array, ids: Array, fill: Fill) -> Array:
    """Put `fill`, if there is one, in the empty segments."""
    if fill is None:
        return result
    return jnp.where(indexing.count(result.shape, ids[..., None]) == 0, jnp.asarray(fill, result.dtype), result)


def segment_sum(data: Array, ids: Array, *, shape: Shape, fill: Fill = None) -> Array:
    return _filled(indexing.accumulate(shape, ids[..., None], data), ids, fill)


def divisor(ids: Array, shape: Shape, dtype: np.dtype, *, root: bool) -> Array:
    """The size of each segment, or its square root; 1 for an empty segment."""
    sizes = jnp.maximum(indexing.count(shape, ids[..., None]), 1).astype(dtype)
    return jnp.sqrt(sizes) if root else sizes


def segment_mean(data: Array, ids: Array, *, shape: Shape, fill: Fill, root: bool) -> Array:
    total = indexing.accumulate(shape, ids[..., None], data)
    return _filled(total / divisor(ids, shape, data.dtype, root=root), ids, fill)


def _flip_negatives(bits: Array) -> Array:
    """Map the bits of floats to integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def segment_extreme(data: Array, ids: Array, *, shape: Shape, fill: Fill, largest: bool) -> Array:
    at = ids[..., None]
    scatter, fill = lax.scatter_max if largest else lax.scatter_min, 0 if fill is None else fill
    if not is_float(data):
        start = jnp.full(shape, identity(data.dtype, largest=largest), data.dtype)
        return _filled(indexing.put(scatter, start, at, data), ids, fill)
    # Integer keys vectorise on a CPU and have native atomics on a GPU. They also leave room beyond the infinities: at
    # the winning end for NaN, and at the losing end for "empty", which spares a count.
    keys = _flip_negatives(floats.bits(data))
    empty, nan = (identity(keys.dtype, largest=end) for end in (largest, not largest))
    best = indexing.put(scatter, jnp.full(shape, empty), at, jnp.where(jnp.isnan(data), nan, keys))
    extreme = lax.bitcast_convert_type(_flip_negatives(best), data.dtype)
    return jnp.where(best == empty, jnp.asarray(fill, data.dtype), extreme)


def segment_prod(data: Array, ids: Array, *, shape: Shape, fill: Fill) -> Array:
    at = ids[..., None]
    if not is_float(data):
        return _filled(product.plain_by_index(shape, at, data), ids, fill)
    plain, safe = product.attempt_by_index(shape, at, data)
    result = shortcut(safe, lambda: plain, lambda: product.by_index(shape, at, data).value(), scatters=True)
    return _filled(result, ids, fill)


def terms_below(peak: Array, data: Array, ids: Array) -> Array:
    """The exponentials relative to the peak of each one's segment, and 0 for padding."""
    at = ids[..., None]
    return exp_below(jnp.where(indexing.in_range(at, peak.shape), data, -jnp.inf), indexing.take(peak, at))


def exponentials(data: Array, ids: Array, *, shape: Shape, fill: Fill = None) -> Exponentials:
    peak = segment_extreme(lax.stop_gradient(data), ids, shape=shape, fill=-jnp.inf, largest=True)
    return Exponentials(peak, segment_sum(terms_below(peak, data, ids), ids, shape=shape))


def segment_logsumexp(data: Array, ids: Array, *, shape: Shape, fill: Fill) -> tuple[Array, Exponentials]:
    sums = exponentials(data, ids, shape=shape)

    def rest() -> Array:
        terms = terms_below(sums.peak, data, ids)
        return segment_sum(jnp.where(terms == 1, 0, terms), ids, shape=shape)

    return _filled(sums.logarithm(rest, several=indexing.count(shape, ids[..., None]) > 1), ids, fill), sums


def segment_softmax(data: Array, ids: Array, *, shape: Shape) -> Array:
    sums = exponentials(data, ids, shape=shape)
    return terms_below(sums.peak, data, ids) / indexing.take(sums.divisor(), ids[..., None], fill=1)
