"""Segment rules. Padding rows are masked on the way in, so that whatever they hold reaches no derivative."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import shortcut
from jaxops._numerics import indexing, product
from jaxops._numerics.exponentials import Exponentials
from jaxops._numerics.others import totals_and_others
from jaxops._numerics.product import Product
from jaxops._numerics.ties import tie_weight, winners
from jaxops.forward import segment as forward
from jaxops.forward.segment import Fill, Shape


def segment_sum_bp(data: Array, ids: Array, grad: Array, *, shape: Shape, fill: Fill) -> Array:
    return indexing.take(grad, ids[..., None])


def segment_mean_bp(data: Array, ids: Array, grad: Array, *, shape: Shape, fill: Fill, root: bool) -> Array:
    return indexing.take(grad / forward.divisor(ids, shape, grad.dtype, root=root), ids[..., None])


def segment_extreme_bp(
    data: Array, ids: Array, grad: Array, *, out: Array, shape: Shape, fill: Fill, largest: bool
) -> Array:
    at = ids[..., None]
    tied, ties = winners(data, at, out, largest=largest)
    weight = jnp.where(ties == 0, 0, tie_weight(out, ties, largest=largest))
    return jnp.where(tied, indexing.take(grad * weight, at), 0)


def segment_prod_bp(data: Array, ids: Array, grad: Array, *, shape: Shape, fill: Fill) -> Array:
    at = ids[..., None]
    inside = indexing.in_range(at, shape)

    def others(data: Array, at: Array) -> Array:
        plain, safe = product.attempt_by_index(shape, at, data)
        return shortcut(
            safe,  # then no factor is 0 or infinite
            lambda: indexing.take(plain, at) / data,
            lambda: product.by_index(shape, at, data).at(at).without(Product.of(data)).value(),
            scatters=True,
        )

    slopes = with_derivatives_of(lambda data, at: totals_and_others(shape, at, data)[1], others)(data, at)
    return indexing.take(grad, at) * jnp.where(inside, slopes, 0)


def segment_logsumexp_bp(
    data: Array, ids: Array, grad: Array, *, saved: Exponentials, shape: Shape, fill: Fill
) -> Array:
    return forward.terms_below(saved.peak, data, ids) * indexing.take(grad / saved.divisor(), ids[..., None])


def segment_softmax_bp(data: Array, ids: Array, grad: Array, *, out: Array, shape: Shape) -> Array:
    at = ids[..., None]
    grad = jnp.where(indexing.in_range(at, shape), grad, 0)
    return out * (grad - indexing.take(indexing.accumulate(shape, at, out * grad), at))
