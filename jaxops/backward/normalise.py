"""Normalisation rules. For a batch, `grad` is of the result, the mean and the variance, each None if it is zero."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._numerics import dots
from jaxops._numerics.blocks import is_known, slice_size
from jaxops._numerics.moments import Moments, Slices, inverse_root
from jaxops._numerics.scales import SCALES_SIDE_BY_SIDE, inner
from jaxops._numerics.tiles import summed_to
from jaxops.forward.normalise import Axes, affine, over_batch, standardised

Gradients = tuple[Array | None, ...]
# A CPU's matrix product adds one term after another. Up to this many, equal terms lose no more than about 1e-4.
_LONGEST_PRODUCT = 2**15


def _with_rank(x: Array, rank: int) -> Array:
    return lax.expand_dims(x, range(rank - x.ndim))


def batch_norm_bp(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: None,
    variance: None,
    where: Array | None,
    grad: Gradients,
    *,
    saved: Moments,
    eps: float,
    axis_name: Hashable | None,
) -> Gradients:
    """With z the standardised x, the gradient of z loses its mean and its part along z, and is divided as x was."""
    slices, (of_y, of_mean, of_variance) = over_batch(x, where, axis_name), grad
    (z, factor), n = standardised(x, saved, slices, eps), slices.size(x)
    terms, of_scale, of_bias = [], None, None
    if of_y is not None:
        of_y = slices.present(of_y)
        # These are one member's share. Along a named axis, JAX adds up the shares of a parameter that all members use.
        of_scale, of_bias = (of_y * z).sum(slices.axes), of_y.sum(slices.axes)
        along, level = slices.pooled(jnp.stack([of_scale, of_bias])) / n.reshape(1, -1)
        terms.append((of_y - level - z * along) * affine(factor * saved.scale, scale, None))
    if of_mean is not None:
        terms.append(slices.pooled(of_mean) / n)
    if of_variance is not None:
        deviations = slices.present(saved.deviations(slices.present(x)))
        terms.append(deviations * (2 / n / saved.scale) * slices.pooled(of_variance))
    return slices.present(sum(terms, jnp.zeros_like(x))), of_scale, of_bias, None, None


def batch_norm_given_bp(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    where: Array | None,
    grad: Gradients,
    *,
    eps: float,
) -> Gradients:
    slices, (of_y, of_mean, of_variance) = over_batch(x, where, None), grad
    if of_y is None:
        return None, None, None, of_mean, of_variance
    if where is not None:
        used = _with_rank(where, x.ndim).any(slices.axes)
        mean, variance = jnp.where(used, mean, 0), jnp.where(used, variance, 1)
        scale = None if scale is None else jnp.where(used, scale, 0)
    of_y, factor = slices.present(of_y), inverse_root(variance + eps)
    of_scale, of_bias = (of_y * (slices.present(x - mean) * factor)).sum(slices.axes), of_y.sum(slices.axes)
    slope = affine(factor, scale, None)
    return (
        slices.present(of_y * slope),
        of_scale,
        of_bias,
        affine(of_bias, -slope, of_mean),
        affine(of_scale, -0.5 * slope * factor, of_variance),
    )


def _weighted_sum(x: Array, scale: Array | None, axes: Axes) -> Array:
    """For a CPU: a matrix product where it can be one, since XLA's library is slow at some sums of such products."""
    short = axes == (x.ndim - 1,) and is_known(x.shape[-1]) and x.shape[-1] <= _LONGEST_PRODUCT
    if short and scale is not None and scale.size == scale.shape[-1] == x.shape[-1]:
        # The library takes a product with two columns. One with a vector would be compiled anew in each layer.
        return jnp.dot(x, jnp.stack([scale.ravel()] * 2, 1), precision=lax.Precision.HIGHEST)[..., :1]
    return (x if scale is None else dots.times(x, scale, slice_size(x, axes))).sum(axes, keepdims=True)


def _along(grad: Array, x: Array, axes: Axes, scale: Array, factor: Array) -> Array:
    """The sum of `grad` times the normalised `x`."""
    return with_derivatives_of(
        lambda grad, x, scale, factor: (grad * (x * scale * factor)).sum(axes, keepdims=True),
        lambda grad, x, scale, factor: inner(grad, x, axes, scale, factor),
    )(grad, x, scale, factor)


def _present_scale(scale: Array | None, slices: Slices, uniform: Axes, rank: int) -> Array | None:
    """The scale with 0 wherever a slice does not use it. A slice that is masked as a whole can spoil only itself."""
    if scale is None or slices.where is None:
        return scale
    used = _with_rank(slices.where, rank).any(uniform, keepdims=True)
    within = slices.axes if slices.group == 1 else (*slices.axes, rank - 1)
    return scale if all(used.shape[axis] == 1 for axis in within) else jnp.where(used, scale, 0)


def layer_norm_bp(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    where: Array | None,
    grad: Array,
    *,
    saved: Moments,
    axes: Axes,
    eps: float,
    centred: bool,
    group: int = 1,
) -> Gradients:
    """As for a batch, but the scale may vary within a slice. Where it does not, one sum serves all the gradients."""
    slices = Slices(axes, where, group=group)
    # Without the barrier, a GPU would store the z of the forward pass in float32.
    z, factor = standardised(x, lax.optimization_barrier(saved), slices, eps)
    n, grad = slices.size(x), slices.present(grad)
    shapes = [_with_rank(p, x.ndim).shape for p in (scale, bias) if p is not None]
    uniform = tuple(axis for axis in axes if all(shape[axis] == 1 for shape in shapes))
    factors = _present_scale(scale, slices, uniform, x.ndim)

    def from_result() -> tuple[Array, ...]:
        """The sums of `grad * z` and of `grad` along the uniform axes, and then their sums with the scale."""
        parts = (grad * z).sum(uniform, keepdims=True), grad.sum(uniform, keepdims=True)
        # The selection ends what XLA's CPU library fuses with the sums, as in `l2_normalize_bp`.
        return *parts, *(jnp.where(factor == 0, 0, _weighted_sum(part, factors, axes)) for part in parts)

    def from_input() -> tuple[Array, ...]:
        """The same, without waiting for the sum of squares, so that XLA can take them in its pass."""
        deviations = slices.present(slices.present(x) * saved.scale - saved.mean - saved.remainder)
        parts = (grad * deviations).sum(uniform, keepdims=True), grad.sum(uniform, keepdims=True)
        along, level = (affine(part, factors, None).sum(axes, keepdims=True) for part in parts)
        if centred:
            return parts[0] * factor if uniform else grad * z, parts[1], along * factor, level
        along = _along(affine(grad, factors, None), slices.present(x), axes, saved.scale, factor)
        return (grad * z).sum(uniform, keepdims=True), parts[1], along, level

    of_scale, of_bias, *sums = SCALES_SIDE_BY_SIDE.apply(lambda together: from_input() if together else from_result())
    along, level = (slices.pooled(total) / n for total in sums)
    of_x = affine(grad, factors, None) - z * along - (level if centred else 0)
    return (
        slices.present(of_x * (factor * saved.scale)),
        None if scale is None else summed_to(of_scale, scale.shape),
        None if bias is None else summed_to(of_bias, bias.shape),
    )


def rms_norm_bp(
    x: Array, scale: Array | None, where: Array | None, grad: Array, *, saved: Moments, axes: Axes, eps: float
) -> Gradients:
    return layer_norm_bp(x, scale, None, where, grad, saved=saved, axes=axes, eps=eps, centred=False)[:2]


def l2_normalize_bp(x: Array, grad: Array, *, saved: Moments, axes: Axes) -> Array:
    factor = inverse_root(saved.squares)
    z = x * saved.scale * factor
    # The selection also ends what XLA's CPU library fuses with the sum, for which it would write out each broadcast.
    along = jnp.where(factor == 0, 0, (grad * z).sum(axes, keepdims=True))
    return (grad - z * along) * factor * saved.scale
