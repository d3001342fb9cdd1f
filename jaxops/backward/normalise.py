"""Normalisation rules. `grad` holds the gradients of the result, the mean and the variance, each None if it is zero."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array

from jaxops._numerics.moments import Moments, inverse_root
from jaxops.forward.normalise import affine, over_batch, standardised

Gradients = tuple[Array | None, ...]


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
    of_y, factor = slices.present(of_y), inverse_root(variance + eps)
    of_scale, of_bias = (of_y * (slices.present(x - mean) * factor)).sum(slices.axes), of_y.sum(slices.axes)
    slope = affine(factor, scale, None)
    return (
        of_y * slope,
        of_scale,
        of_bias,
        affine(of_bias, -slope, of_mean),
        affine(of_scale, -0.5 * slope * factor, of_variance),
    )
