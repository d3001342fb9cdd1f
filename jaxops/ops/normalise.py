"""Normalisation layers.

Channels come last.
"""

import math
from collections.abc import Hashable

from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Axes
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Mask, Values
from jaxops._core.shapes import Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops._numerics.blocks import is_known
from jaxops.backward import normalise as backward
from jaxops.forward import normalise as forward

# With this many places in an example, a group's statistics are repeated for each of its channels. They are then small
# beside x, and the passes over x run along all the channels, which fill a vector register where one group may not.
_MANY_PLACES = 16

_BY_BATCH = Method(forward.batch_norm, backward.batch_norm_bp, argnums=(0, 1, 2, 3, 4), residuals=forward.batch_moments)
_BY_GIVEN = Method(forward.batch_norm_given, backward.batch_norm_given_bp, argnums=(0, 1, 2, 3, 4))
_LAYER = Method(forward.layer_norm, backward.layer_norm_bp, argnums=(0, 1, 2), residuals=forward.layer_moments).given(
    centred=True
)
_RMS = Method(forward.rms_norm, backward.rms_norm_bp, argnums=(0, 1), residuals=forward.rms_moments)
_L2 = Method(forward.l2_normalize, backward.l2_normalize_bp, residuals=forward.squares)

_AFFINE = dict.fromkeys(("x", "scale", "bias"), Values(FLOAT))


def _check_per_channel(x: Array, **vectors: Array | None) -> None:
    for name, vector in vectors.items():
        if vector is not None:
            check.shape(name, vector, x.shape[-1:], f"one value for each channel of x's shape {x.shape}")


@op(**_AFFINE, mean=Values(FLOAT), variance=Values(FLOAT), where=Mask())
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
    axis_name: Hashable | None = None,
    where: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """Standardise each channel over all the other axes: `(x - mean) / sqrt(variance + eps) * scale + bias`.

    This is batch normalisation (Ioffe and Szegedy, 2015) with the values of Flax's `BatchNorm`. The statistics lose
    nothing to cancellation or overflow: equal values give exactly `bias`, and `[-1e20, 1e20]` gives `[-1, 1]`.

    Args:
        x: Floats of shape (..., channels). Half precision is computed in float32.
        scale: A factor for each channel, or None for 1.
        bias: A term for each channel, or None for 0.
        mean: With `variance`, the statistics to use in place of those of the batch, as for inference.
        variance: See `mean`.
        eps: A static number, 0 or more.
        axis_name: An axis of a vmap or a `shard_map`, or a tuple of them, whose members together form the batch.
        where: Bools that broadcast to the shape of `x`. An element where it is False is absent: it does not count, its
            result and its gradient are 0, and a NaN there reaches nothing. A channel with no element has statistics 0.

    Returns:
        The result, in the dtype of `x`; and the mean and the biased variance that were used, in float32 or wider, for
        running averages. Along a named axis all members share them, so they can leave it unmapped.

    Gradient:
        Return the gradients of `x`, `scale`, `bias`, `mean` and `variance`, with None for one that is not given.

        `grad` is that of the result, or a tuple for all three outputs in which None is a zero. Along a named axis, each
        member passes its own `grad` and receives its own share of the gradients of `scale` and `bias`.

    Kinks:
        Where `variance + eps` is 0, the result is `bias`, and the gradient reaches only `bias`.

    Examples:
        >>> [part.tolist() for part in batch_norm([[1e4], [1e4 + 4]], eps=0)]
        [[[-1.0], [1.0]], [10002.0], [4.0]]
        >>> batch_norm([[5.0]], [2.0], mean=[1.0], variance=[4.0], eps=0)[0].tolist()
        [[4.0]]
        >>> [g.tolist() for g in batch_norm_bp([[0.0], [4.0]], [1.0], [0.0], [[1.0], [3.0]], eps=0)[:3]]
        [[[0.0], [0.0]], [2.0], [4.0]]
    """
    check.rank("x", x, 1)
    _check_per_channel(x, scale=scale, bias=bias, mean=mean, variance=variance)
    if (mean is None) != (variance is None):
        given = "variance" if mean is None else "mean"
        raise ValueError(f"mean and variance must be given together, got only {given}")
    check.broadcasts("where", where, x.shape)
    # Given statistics need no communication, so a model may keep its axis name where that axis no longer exists.
    axis_name = check.axis_name(axis_name if mean is None else None)
    statistic = Output(x.shape[-1:], mesh_axes(x)[-1:], dtype=wide_dtype(x.dtype), shared=axis_name is not None)
    arrays, out = (x, scale, bias, mean, variance, where), (Output.like(x), statistic, statistic)
    if mean is not None:
        return _BY_GIVEN(*arrays, eps=check.tolerance("eps", eps), out=out)
    return _BY_BATCH(*arrays, eps=check.tolerance("eps", eps), axis_name=axis_name, out=out)


def _along(axes: tuple[int, ...], name: str, parameter: Array | None, x: Array) -> Array | Reshaped | None:
    """A scale or a bias, with all the axes of `x`."""
    if parameter is None or parameter.ndim == x.ndim:
        check.broadcasts(name, parameter, x.shape)
        return parameter
    check.broadcasts(name, parameter, tuple(x.shape[axis] for axis in axes))
    sizes = dict(zip(axes[::-1], parameter.shape[::-1], strict=False))
    return Reshaped(parameter, tuple(sizes.get(axis, 1) for axis in range(x.ndim)))


@op(**_AFFINE, where=Mask())
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """Standardise each slice along `axis`: `(x - mean) / sqrt(variance + eps) * scale + bias`.

    This is layer normalisation (Ba et al., 2016) with the values of Flax's `LayerNorm`. The statistics lose nothing to
    cancellation or overflow: equal values give exactly `bias`, and `[-1e20, 1e20]` gives `[-1, 1]`.

    Args:
        x: Floats. Half precision is computed in float32.
        scale: Factors that broadcast to the sizes of `axis`; or, if they have all the axes of `x`, to its shape.
        bias: Terms, likewise.
        axis: An int, a sequence of ints, or None for all axes.
        eps: A static number, 0 or more.
        where: Bools that broadcast to the shape of `x`. An element where it is False is absent: it does not count, its
            result and its gradient are 0, and a NaN there reaches nothing.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x`, `scale` and `bias`, with None for one that is not given.

    Kinks:
        Where `variance + eps` is 0, the result is `bias`, and the gradient reaches only `bias`.

    Examples:
        >>> layer_norm([[1e7, 1e7 + 2], [-1e20, 1e20]], eps=0).round(5).tolist()
        [[-1.0, 1.0], [-1.0, 1.0]]
        >>> [g.tolist() for g in layer_norm_bp([0.0, 4.0], [1.0, 1.0], [0.0, 0.0], [1.0, 3.0], eps=0)]
        [[0.0, 0.0], [-1.0, 3.0], [1.0, 3.0]]
    """
    axes, eps = check.axes(axis, x.shape), check.tolerance("eps", eps)
    check.broadcasts("where", where, x.shape)
    affine = _along(axes, "scale", scale, x), _along(axes, "bias", bias, x)
    return _LAYER(x, *affine, where, axes=axes, eps=eps, out=Output.like(x))


@op(x=Values(FLOAT), scale=Values(FLOAT), where=Mask())
def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: Axes = -1, eps: float = 1e-6, where: ArrayLike | None = None
) -> Array:
    """Divide each slice along `axis` by its root mean square: `x / sqrt(mean(x**2) + eps) * scale`.

    This is the normalisation of Zhang and Sennrich (2019) with the values of Flax's `RMSNorm`, even where the squares
    would leave the float range.

    Args:
        x: Floats. Half precision is computed in float32.
        scale: Factors that broadcast to the sizes of `axis`; or, if they have all the axes of `x`, to its shape.
        axis: An int, a sequence of ints, or None for all axes.
        eps: A static number, 0 or more.
        where: Bools that broadcast to the shape of `x`, False where an element is absent, as in `layer_norm`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x` and `scale`, with None for a scale that is not given.

    Kinks:
        With an `eps` of 0, a slice of zeros gives 0, with gradient 0.

    Examples:
        >>> rms_norm([3e20, 4e20])
        Array([0.8485..., 1.1313...], dtype=float32)
        >>> [g.tolist() for g in rms_norm_bp([2.0, -2.0], [1.0, 1.0], [1.0, 1.0], eps=0)]
        [[0.5, 0.5], [1.0, -1.0]]
    """
    axes, eps = check.axes(axis, x.shape), check.tolerance("eps", eps)
    check.broadcasts("where", where, x.shape)
    return _RMS(x, _along(axes, "scale", scale, x), where, axes=axes, eps=eps, out=Output.like(x))


@op(**_AFFINE, where=Mask())
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    eps: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """Standardise each group of channels of each example, then scale and shift each channel.

    This is group normalisation (Wu and He, 2018) with the values of Flax's `GroupNorm`, and the care of `layer_norm`.

    Args:
        x: Floats of shape (batch, ..., channels). Half precision is computed in float32.
        scale: A factor for each channel, or None for 1.
        bias: A term for each channel, or None for 0.
        groups: How many groups of neighbouring channels there are. It divides the channels.
        eps: A static number, 0 or more.
        where: Bools that broadcast to the shape of `x`, False where an element is absent, as in `layer_norm`.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the gradients of `x`, `scale` and `bias`, with None for one that is not given.

    Kinks:
        Where `variance + eps` is 0, the result is `bias`, and the gradient reaches only `bias`.

    Examples:
        >>> group_norm([[1e4, 1e4 + 2, 7.0, 3.0]], groups=2, eps=0).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
        >>> group_norm_bp([[0.0, 4.0]], [1.0, 1.0], None, [[1.0, 3.0]], groups=1, eps=0)[1].tolist()
        [-1.0, 3.0]
    """
    check.rank("x", x, 2)
    groups, channels = check.size("groups", groups), x.shape[-1]
    if groups == 0 or channels % groups != 0:
        raise ValueError(f"groups must divide the {channels} channels of x's shape {x.shape}, got {groups}")
    _check_per_channel(x, scale=scale, bias=bias)
    check.broadcasts("where", where, x.shape)
    places, eps = tuple(range(1, x.ndim - 1)), check.tolerance("eps", eps)
    if is_known(*x.shape[1:]) and channels and math.prod(x.shape[1:-1]) >= _MANY_PLACES:
        return _LAYER(x, scale, bias, where, axes=places, eps=eps, group=channels // groups, out=Output.like(x))

    def grouped(x: Array) -> tuple[int, ...]:
        return (*x.shape[:-1], *((groups, channels // groups) if x.shape[-1:] == (channels,) else (1, 1)))

    arrays = (None if array is None else Reshaped(array, grouped(array)) for array in (x, scale, bias, where))
    return _LAYER(*arrays, axes=(*places, x.ndim), eps=eps, out=Output(x.shape, mesh_axes(x), kernel_shape=grouped(x)))


@op(x=Values(FLOAT))
def l2_normalize(x: ArrayLike, axis: Axes = -1) -> Array:
    """Scale each slice along `axis` to a Euclidean norm of 1, however large or small it is. There is no epsilon.

    Args:
        x: Floats. Half precision is computed in float32.
        axis: An int, a sequence of ints, or None for all axes.

    Returns:
        An array with the shape and dtype of `x`.

    Gradient:
        Return the part of `grad` that is orthogonal to `x`, divided by the norm.

    Kinks:
        A slice of zeros gives 0, with gradient 0.

    Examples:
        >>> (5 * l2_normalize([[3e-25, 4e-25], [0.0, 0.0]])).round(4).tolist()
        [[3.0, 4.0], [0.0, 0.0]]
        >>> l2_normalize_bp([0.0, 2.0], [1.0, 1.0]).tolist()
        [0.5, 0.0]
    """
    return _L2(x, axes=check.axes(axis, x.shape), out=Output.like(x))
