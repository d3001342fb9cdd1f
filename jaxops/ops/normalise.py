"""Normalisation layers. Channels come last."""

from collections.abc import Hashable

from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Mask, Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import ArrayLike
from jaxops.backward import normalise as backward
from jaxops.forward import normalise as forward

_PER_CHANNEL = ("scale", "bias", "mean", "variance")
_BY_BATCH = Method(forward.batch_norm, backward.batch_norm_bp, residuals=forward.batch_moments)
_BY_GIVEN = Method(forward.batch_norm_given, backward.batch_norm_given_bp)


def _plan_batch_norm(name: str, x: Array, *others: Array | None, eps: float, axis_name: Hashable | None) -> Plan:
    *_, mean, variance, where = others
    validate.check_rank(name, "x", x, 1)
    for key, vector in zip(_PER_CHANNEL, others, strict=False):
        if vector is not None:
            validate.check_shape(name, key, vector, x.shape[-1:], f"one value for each channel of x's shape {x.shape}")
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
        eps: A static number, 0 or more. Where `variance + eps` is 0, the result is `bias`.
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

    Examples:
        >>> [part.tolist() for part in batch_norm([[1e4], [1e4 + 4]], eps=0)]
        [[[-1.0], [1.0]], [10002.0], [4.0]]
        >>> batch_norm([[5.0]], [2.0], mean=[1.0], variance=[4.0], eps=0)[0].tolist()
        [[4.0]]
        >>> [g.tolist() for g in batch_norm_bp([[0.0], [4.0]], [1.0], [0.0], [[1.0], [3.0]], eps=0)[:3]]
        [[[0.0], [0.0]], [2.0], [4.0]]
    """
