"""Normalisation kernels. Channels come last, and an element that `where` masks gives 0."""

from collections.abc import Hashable

from jax import Array

from jaxops._numerics.moments import Moments, Slices, inverse_root, moments

Axes = tuple[int, ...]
Results = tuple[Array, Array, Array]


def over_batch(x: Array, where: Array | None, axis_name: Hashable | None) -> Slices:
    return Slices(tuple(range(x.ndim - 1)), where, axis_name)


def affine(x: Array, scale: Array | None, bias: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def standardised(x: Array, m: Moments, slices: Slices, eps: float) -> tuple[Array, Array]:
    """`(x - mean) / sqrt(variance + eps)`, and the factor that took the deviations there from the moments' scale."""
    factor = inverse_root(m.squares / slices.size(x) + eps * m.scale * m.scale)
    return slices.present(m.deviations(slices.present(x)) * factor), factor


def batch_moments(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: None,
    variance: None,
    where: Array | None,
    *,
    eps: float,
    axis_name: Hashable | None,
) -> Moments:
    return moments(x, over_batch(x, where, axis_name), centred=True, eps=eps)


def batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: None,
    variance: None,
    where: Array | None,
    *,
    eps: float,
    axis_name: Hashable | None,
) -> tuple[Results, Moments]:
    """By the statistics of the batch."""
    slices = over_batch(x, where, axis_name)
    m = batch_moments(x, scale, bias, mean, variance, where, eps=eps, axis_name=axis_name)
    y, back = slices.present(affine(standardised(x, m, slices, eps)[0], scale, bias)), 1 / m.scale
    return (y, (m.mean + m.remainder) * back, m.squares / slices.size(x) * back * back), m


def batch_norm_given(
    x: Array, scale: Array | None, bias: Array | None, mean: Array, variance: Array, where: Array | None, *, eps: float
) -> Results:
    """By the given statistics."""
    y = affine((x - mean) * inverse_root(variance + eps), scale, bias)
    return over_batch(x, where, None).present(y), mean, variance


def layer_moments(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    where: Array | None,
    *,
    axes: Axes,
    eps: float,
    centred: bool,
    group: int = 1,
) -> Moments:
    return moments(x, Slices(axes, where, group=group), centred=centred, eps=eps)


def layer_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    where: Array | None,
    *,
    axes: Axes,
    eps: float,
    centred: bool,
    group: int = 1,
) -> tuple[Array, Moments]:
    slices = Slices(axes, where, group=group)
    m = layer_moments(x, scale, bias, where, axes=axes, eps=eps, centred=centred, group=group)
    return slices.present(affine(standardised(x, m, slices, eps)[0], scale, bias)), m


def rms_moments(x: Array, scale: Array | None, where: Array | None, *, axes: Axes, eps: float) -> Moments:
    return layer_moments(x, scale, None, where, axes=axes, eps=eps, centred=False)


def rms_norm(x: Array, scale: Array | None, where: Array | None, *, axes: Axes, eps: float) -> tuple[Array, Moments]:
    return layer_norm(x, scale, None, where, axes=axes, eps=eps, centred=False)


def squares(x: Array, *, axes: Axes) -> Moments:
    return moments(x, Slices(axes), centred=False)


def l2_normalize(x: Array, *, axes: Axes) -> tuple[Array, Moments]:
    m = squares(x, axes=axes)
    return x * m.scale * inverse_root(m.squares), m
