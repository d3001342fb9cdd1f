"""Segment rules. Padding rows are masked on the way in, so that whatever they hold reaches no derivative."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._core.dtypes import widen
from jaxops._numerics import indexing, product
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.leave_one_out import totals_and_others
from jaxops._numerics.moments import Moments, inverse_root
from jaxops._numerics.product import Product
from jaxops._numerics.ties import tie_weight, winners
from jaxops.forward import segment as forward
from jaxops.forward.segment import Segments


def segment_sum_bp(data: Array, ids: Array, grad: Array, *, segments: Segments, dtype: np.dtype) -> Array:
    return segments.take(grad, ids)


def segment_mean_bp(data: Array, ids: Array, grad: Array, *, segments: Segments, root: bool) -> Array:
    grad = widen(grad)
    return segments.take(grad / segments.divisor(ids, grad.dtype, root=root), ids)


def segment_extreme_bp(data: Array, ids: Array, grad: Array, *, out: Array, segments: Segments, largest: bool) -> Array:
    tied, ties = winners(data, ids[..., None], out, largest=largest)
    weight = jnp.where(ties == 0, 0, tie_weight(widen(out), ties, largest=largest))
    return jnp.where(tied, segments.take(grad * weight, ids), 0)


def segment_prod_bp(data: Array, ids: Array, grad: Array, *, segments: Segments) -> Array:
    shape = segments.shape

    def others(data: Array, at: Array) -> Array:
        plain, safe = product.attempt_by_index(shape, at, data)
        return shortcut(
            safe,  # then no factor is 0 or infinite
            lambda: indexing.take(plain, at) / data,
            lambda: product.by_index(shape, at, data).at(at).without(Product.of(data)).value(),
            costly=True,
        )

    slopes = with_derivatives_of(lambda data, at: totals_and_others(shape, at, data)[1], others)(data, ids[..., None])
    return segments.take(grad, ids) * segments.present(slopes, ids)


def segment_deviation_bp(
    data: Array, ids: Array, grad: Array, *, saved: Moments, segments: Segments, ddof: int, root: bool
) -> Array:
    freedom = forward.degrees_of_freedom(ids, segments, ddof, saved.squares.dtype)
    factor = inverse_root(saved.squares) / jnp.sqrt(freedom) if root else 2 / freedom / saved.scale
    deviations = Moments(*(segments.take(x, ids) for x in saved)).deviations(segments.present(widen(data), ids))
    return deviations * segments.take(factor * grad, ids)


def segment_logsumexp_bp(data: Array, ids: Array, grad: Array, *, saved: Exponentials, segments: Segments) -> Array:
    return forward.terms_below(saved.peak, data, ids, segments) * segments.take(grad / saved.divisor(), ids)


def segment_softmax_bp(data: Array, ids: Array, grad: Array, *, out: Array, segments: Segments) -> Array:
    grad = segments.present(grad, ids)
    return out * (grad - segments.take(segments.sum(out * grad, ids), ids))
