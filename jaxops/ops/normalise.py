"""Normalisation layers.

Channels come last.
"""

import dataclasses
import math
from collections.abc import Hashable

from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Mask, Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike, Axes
from jaxops._numerics.blocks import is_known
from jaxops.backward import normalise as backward
from jaxops.forward import normalise as forward

_PER_CHANNEL = ("scale", "bias", "mean", "variance")
# With this many places in an example, a group's statistics are repeated for each of its channels. They are then small
# beside x, and the passes over x run along all the channels, which fill a vector register where one group may not.
_MANY_PLACES = 16
_BY_BATCH = Method(forward.batch_norm, backward.batch_norm_bp, residuals=forward.batch_moments)
_BY_GIVEN = Method(forward.batch_norm_given, backward.batch_norm_given_bp)


def _check_per_channel(name: str, x: Array, *vectors: Array | None) -> None:
    for key, vector in zip(_PER_CHANNEL, vectors, strict=False):
        if vector is not None:
            validate.check_shape(name, key, vector, x.shape[-1:], f"one value for each channel of x's shape {x.shape}")


def _plan_batch_norm(name: str, x: Array, *others: Array | None, eps: float, axis_name: Hashable | None) -> Plan:
    *_, mean, variance, where = others
    validate.check_rank(name, "x", x, 1)
    _check_per_channel(name, x, *others)
    if (mean is None) != (variance is None):
        given = "variance" if mean is None else "mean"
        raise ValueError(f"{name}: mean and variance must be given together, got only {given}")
    validate.check_broadcasts(name, "where", where, x.shape)
    # Given statistics need no communication, so a model may keep its axis name where that axis no longer exists.
    axis_name = validate.as_axis_name(name, axis_name if mean is None else None)
    statistic = Output(x.shape[-1:], mesh_axes(x)[-1:], dtype=wide_dtype(x.dtype), shared=axis_name is not None)
    outputs, options = (Output.like(x), statistic, statistic), {"eps": validate.as_tolerance(name, "eps", eps)}
    if mean is not None:
        return Plan(outputs, options, method=_BY_GIVEN)
    return Plan(outputs, {**options, "axis_name": axis_name}, axis_name=axis_name)


@op(
    _plan_batch_norm,
    _BY_BATCH,
    {"x": Values(FLOAT), **dict.fromkeys(_PER_CHANNEL, Values(FLOAT, optional=True)), "where": Mask(optional=True)},
    grad=Values(FLOAT, tree=True),
)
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


def _parameter_shape(name: str, key: str, parameter: Array, x: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a scale or a bias with all the axes of `x`."""
    if parameter.ndim == x.ndim:
        validate.check_broadcasts(name, key, parameter, x.shape)
        return parameter.shape
    validate.check_broadcasts(name, key, parameter, tuple(x.shape[axis] for axis in axes))
    sizes = dict(zip(axes[::-1], parameter.shape[::-1], strict=False))
    return tuple(sizes.get(axis, 1) for axis in range(x.ndim))


def _plan_layer(name: str, x: Array, *others: Array | None, axis: Axes, eps: float) -> Plan:
    (*parameters, where), axes = others, validate.as_axes(name, axis, x.shape)
    validate.check_broadcasts(name, "where", where, x.shape)
    given = {key: parameter for key, parameter in zip(_PER_CHANNEL, parameters, strict=False) if parameter is not None}
    shapes = {key: _parameter_shape(name, key, parameter, x, axes) for key, parameter in given.items()}
    return Plan(Output.like(x), {"axes": axes, "eps": validate.as_tolerance(name, "eps", eps)}, shapes=shapes)


_LAYER = Method(forward.layer_norm, backward.layer_norm_bp, residuals=forward.layer_moments).given(centred=True)
_SCALE = {"x": Values(FLOAT), "scale": Values(FLOAT, optional=True)}
_AFFINE = {**_SCALE, "bias": Values(FLOAT, optional=True), "where": Mask(optional=True)}


@op(_plan_layer, _LAYER, _AFFINE)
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


@op(
    _plan_layer,
    Method(forward.rms_norm, backward.rms_norm_bp, residuals=forward.rms_moments),
    {**_SCALE, "where": Mask(optional=True)},
)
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


def _plan_group(
    name: str, x: Array, scale: Array | None, bias: Array | None, where: Array | None, *, groups: int, eps: float
) -> Plan:
    validate.check_rank(name, "x", x, 2)
    groups, channels = validate.as_size(name, "groups", groups), x.shape[-1]
    if groups == 0 or channels % groups != 0:
        raise ValueError(f"{name}: groups must divide the {channels} channels of x's shape {x.shape}, got {groups}")
    _check_per_channel(name, x, scale, bias)
    validate.check_broadcasts(name, "where", where, x.shape)
    places, eps = tuple(range(1, x.ndim - 1)), validate.as_tolerance(name, "eps", eps)
    if is_known(*x.shape[1:]) and channels and math.prod(x.shape[1:-1]) >= _MANY_PLACES:
        return Plan(Output.like(x), {"axes": places, "eps": eps, "group": channels // groups})

    def grouped(x: Array) -> tuple[int, ...]:
        return (*x.shape[:-1], *((groups, channels // groups) if x.shape[-1:] == (channels,) else (1, 1)))

    arrays = {"x": x, "scale": scale, "bias": bias, "where": where}
    return Plan(
        dataclasses.replace(Output.like(x), kernel_shape=grouped(x)),
        {"axes": (*places, x.ndim), "eps": eps},
        shapes={key: grouped(array) for key, array in arrays.items() if array is not None},
    )


@op(_plan_group, _LAYER, _AFFINE)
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


def _plan_l2(name: str, x: Array, *, axis: Axes) -> Plan:
    return Plan(Output.like(x), {"axes": validate.as_axes(name, axis, x.shape)})


@op(_plan_l2, Method(forward.l2_normalize, backward.l2_normalize_bp, residuals=forward.squares), {"x": Values(FLOAT)})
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
