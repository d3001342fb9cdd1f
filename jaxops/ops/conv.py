"""Convolutions.

As everywhere in deep learning, the kernel is not flipped.

The three functions are one op under three signatures. Inputs of two dtypes are promoted to their common one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Batch, Joins, Output, Reshaped
from jaxops._core.sharding import MeshAxes, mesh_axes
from jaxops._numerics.blocks import is_known
from jaxops.backward import conv as backward
from jaxops.forward import conv as forward
from jaxops.forward.conv import Convolution, Layout, channels_last
from jaxops.ops._window import Padding, Steps, as_pairs, as_steps, as_window
from jaxops.tangent.linear import bilinear

DimensionNumbers = lax.ConvDimensionNumbers | tuple[str, str, str] | None

_CONV = Method(
    forward.conv,
    backward.conv_bp,
    argnums=(0, 1),
    tangent=bilinear(forward.conv),
    linear=(0, 1),
    precision="own",
    batch=Batch((Joins.MAPPED, Joins.FIXED), merges=True),
)


class _Operands(NamedTuple):
    """The input and the kernel: their names, their layout, and their shapes in that."""

    names: tuple[str, str]
    layout: Layout
    x: tuple[int, ...]
    kernel: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.kernel) - 2


def _as_count(name: str, value: object) -> int:
    if (count := check.integer(name, value)) < 1:
        raise ValueError(f"{name} must be 1 or more, got {count}")
    return count


def _convolution(
    operands: _Operands,
    padding: Padding,
    steps: Sequence[tuple[int, ...]],
    groups: tuple[str, int] = ("groups", 1),
    **fields: Any,
) -> Convolution:
    """`steps` are the strides, the dilation of the input and that of the kernel. `groups` comes with its name."""
    (x, kernel), (_, *places, channels), (*taps, inputs, outputs) = operands.names, operands.x, operands.kernel
    count = _as_count(*groups)
    if channels != inputs * count:
        each = "" if count == 1 else f" in each of {groups[0]}={count}"
        raise ValueError(f"{x} must have {inputs * count} channels, as {kernel} takes {inputs}{each}, got {channels}")
    if outputs % count:
        raise ValueError(f"{groups[0]} must divide the {outputs} output channels of {kernel}, got {count}")
    if any(is_known(size) and size < 1 for size in taps):
        raise ValueError(f"{kernel} must have 1 or more taps along each spatial axis, got {tuple(taps)}")
    strides, input_dilation, dilation = steps
    lengths = [max_dim((length - 1) * step + 1, 0) for length, step in zip(places, input_dilation, strict=True)]
    window = as_window(lengths, taps, strides, dilation, padding)
    return Convolution(window, input_dilation, operands.layout, groups=count, **fields)


def _numerics(x: Array, kernel: Array, precision: object, preferred: DTypeLike | None) -> dict[str, Any]:
    dtype = jnp.result_type(x, kernel) if preferred is None else check.dtype("preferred_element_type", preferred, FLOAT)
    return {"dtype": dtype, "precision": check.precision(precision)}


@op(x=Values(FLOAT), kernel=Values(FLOAT))
def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: Steps = None,
    padding: Padding = "SAME",
    *,
    dilation: Steps = None,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Slide `kernel` over `x`, and sum the products at each place.

    Args:
        x: Floats of shape (batch..., places..., channels), with any number of batch axes.
        kernel: Floats of shape (taps..., channels / groups, outputs), with an axis of taps for each spatial axis.
        strides: The step along each spatial axis, or one for all; by default 1.
        padding: The zeros around `x`, as in `max_pool`. A negative number crops it.
        dilation: The distance between the taps along each axis, or one for all; by default 1.
        groups: Into how many runs the channels and the outputs are cut. Each run of outputs sees only its own run of
            channels. With one for each channel, the convolution is depthwise.
        precision: That of the products on an accelerator, as in `lax`.

    Returns:
        An array of shape (batch..., results..., outputs), in the common dtype of `x` and `kernel`.

    Gradient:
        Return the gradients of `x` and `kernel`.

    Examples:
        >>> conv([[1.0], [2.0], [4.0]], [[[1.0]], [[10.0]]], padding="VALID").tolist()
        [[21.0], [42.0]]
        >>> [g.ravel().tolist() for g in conv_bp([[1.0], [2.0]], [[[1.0]], [[10.0]]], [[1.0], [1.0]])]
        [[1.0, 11.0], [3.0, 2.0]]
    """
    check.rank("kernel", kernel, 3)
    check.rank("x", x, kernel.ndim - 1)
    rank = kernel.ndim - 2
    batch = x.shape[: -1 - rank]
    images = (math.prod(batch), *x.shape[-1 - rank :])
    operands = _Operands(("x", "kernel"), Layout.of(channels_last(rank)), images, kernel.shape)
    steps = as_steps("strides", strides, rank), (1,) * rank, as_steps("dilation", dilation, rank)
    call = _convolution(operands, padding, steps, ("groups", groups), **_numerics(x, kernel, precision, None))
    image, sharded = (*call.window.outputs, kernel.shape[-1]), (*mesh_axes(x)[:-1], mesh_axes(kernel)[-1])
    out = Output(batch + image, sharded, dtype=call.dtype, kernel_shape=(images[0], *image), weak=True)
    return _CONV(Reshaped(x, images), kernel, call=call, out=out)


def _laid_out(lhs: Array, rhs: Array, numbers: Any) -> _Operands:
    check.rank("lhs", lhs, 2)
    if rhs.ndim != lhs.ndim:
        raise ValueError(f"rhs must have the rank of lhs, whose shape is {lhs.shape}, got shape {rhs.shape}")
    try:
        # As an option, a ConvDimensionNumbers has become a plain tuple.
        by_letters = numbers is None or all(isinstance(spec, str) for spec in numbers)
        parsed = lax.conv_dimension_numbers(lhs.shape, rhs.shape, numbers) if by_letters else numbers
        if any(sorted(spec) != list(range(lhs.ndim)) for spec in parsed):
            raise ValueError
        layout = Layout.of(parsed)
    except (TypeError, ValueError):
        raise ValueError(
            f"dimension_numbers must name each of the {lhs.ndim} axes of lhs, rhs and the result, "
            f"as ('NHWC', 'HWIO', 'NHWC') does for 4, got {numbers!r}"
        ) from None
    shapes = (tuple(x.shape[axis] for axis in order) for x, order in ((lhs, layout.x), (rhs, layout.kernel)))
    return _Operands(("lhs", "rhs"), layout, *shapes)


def _in_layout(lhs: Array, rhs: Array, operands: _Operands, call: Convolution, wanted: MeshAxes | None = None) -> Array:
    """Convolve arrays whose axes are in any order. The result is sharded as `wanted`, or else as they are."""
    layout = call.layout
    sizes = (operands.x[0] // call.batch_groups, *call.window.outputs, operands.kernel[-1])
    sharded = (*(mesh_axes(lhs)[axis] for axis in layout.x[:-1]), mesh_axes(rhs)[layout.kernel[-1 - call.flipped]])
    order = [layout.out.index(axis) for axis in range(rhs.ndim)]
    out = Output(
        tuple(sizes[i] for i in order), wanted or tuple(sharded[i] for i in order), dtype=call.dtype, weak=True
    )
    batch_first = layout.x[0] == layout.out[0] == 0 and call.batch_groups == 1
    method = _CONV if batch_first and wanted is None else _CONV.but(batch=None)
    return method(lhs, rhs, call=call, out=out)


def _transposed_padding(extent: int, stride: int, same: bool) -> tuple[int, int]:
    """That of the dilated input, for `stride` results for each place and, unless `same`, what the last one adds."""
    if not same:
        return extent - 1, max_dim(extent, stride) - 1
    total = extent + stride - 2
    low = extent - 1 - max_dim(extent - stride, 0) // 2
    return low, total - low


@op(lhs=Values(FLOAT), rhs=Values(FLOAT))
def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Steps,
    padding: Padding,
    rhs_dilation: Steps = None,
    dimension_numbers: DimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> Array:
    """Put `strides - 1` zeros between the places of `lhs` and convolve it with `rhs`, as `lax.conv_transpose` does.

    Args:
        lhs: Floats, by default of shape (batch, places..., channels).
        rhs: The kernel, by default of shape (taps..., channels, outputs).
        strides: By how much each spatial axis grows.
        padding: "SAME" or "VALID", which undo the shape of such a convolution; or the zeros around the spread input.
        rhs_dilation: The distance between the taps.
        dimension_numbers: Another layout, as in `conv_general_dilated`.
        transpose_kernel: Whether to reverse the taps, and swap channels and outputs. Only then is this the transpose of
            a convolution with `rhs`, which is what PyTorch's and Keras's layers compute.
        precision: That of the products on an accelerator.
        preferred_element_type: The float dtype of the result.
        use_consistent_padding: Whether numbers in `padding` are those of the convolution that is undone, as in PyTorch.

    Returns:
        An array, by default of shape (batch, results..., outputs). Its dtype is `preferred_element_type`, or else the
        common one of `lhs` and `rhs`.

    Gradient:
        Return the gradients of `lhs` and `rhs`.

    Examples:
        >>> x, kernel = [[[1.0], [10.0]]], [[[1.0]], [[2.0]], [[3.0]]]
        >>> conv_transpose(x, kernel, (2,), "VALID").ravel().tolist()
        [3.0, 2.0, 31.0, 20.0, 10.0]
        >>> conv_transpose(x, kernel, (2,), "VALID", transpose_kernel=True).ravel().tolist()
        [1.0, 2.0, 13.0, 20.0, 30.0]
        >>> conv_transpose_bp([[[5.0]]], [[[1.0]], [[2.0]]], [[[1.0], [0.0]]], (2,), "SAME")[1].ravel().tolist()
        [0.0, 5.0]
    """
    operands = _laid_out(
        lhs, rhs, channels_last(max(rhs.ndim - 2, 0)) if dimension_numbers is None else dimension_numbers
    )
    (*taps, inputs, outputs), rank = operands.kernel, operands.rank
    if flipped := check.flag("transpose_kernel", transpose_kernel):
        operands = operands._replace(kernel=(*taps, outputs, inputs))
    strides, dilation = as_steps("strides", strides, rank), as_steps("rhs_dilation", rhs_dilation, rank)
    extents = [(size - 1) * step + 1 for size, step in zip(taps, dilation, strict=True)]
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        pairs = [_transposed_padding(*each, padding.upper() == "SAME") for each in zip(extents, strides, strict=True)]
    else:
        pairs = as_pairs(padding, rank, ("SAME", "VALID"))
        if check.flag("use_consistent_padding", use_consistent_padding):
            pairs = [(n - 1 - low, n - 1 - high) for n, (low, high) in zip(extents, pairs, strict=True)]
    fields = _numerics(lhs, rhs, precision, preferred_element_type)
    call = _convolution(operands, tuple(pairs), ((1,) * rank, strides, dilation), flipped=flipped, **fields)
    return _in_layout(lhs, rhs, operands, call)


@op(lhs=Values(FLOAT), rhs=Values(FLOAT))
def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Steps,
    padding: Padding,
    lhs_dilation: Steps = None,
    rhs_dilation: Steps = None,
    dimension_numbers: DimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> Array:
    """Convolve floats with the arguments of `lax.conv_general_dilated`, as Flax's hook of that name calls it.

    Args:
        lhs: The input, by default of shape (batch, channels, places...).
        rhs: The kernel, by default of shape (outputs, channels / groups, taps...).
        window_strides: The step along each spatial axis.
        padding: As in `conv`. It must be in numbers if `lhs` is dilated.
        lhs_dilation: The distance between the places of the input, with zeros between them.
        rhs_dilation: The distance between the taps.
        dimension_numbers: The layouts of `lhs`, `rhs` and the result, such as ("NHWC", "HWIO", "NHWC").
        feature_group_count: The `groups` of `conv`.
        batch_group_count: Into how many runs the batch is cut, each with its own run of the outputs.
        precision: That of the products on an accelerator.
        preferred_element_type: The float dtype of the result.
        out_sharding: How the result is sharded, if the inputs are on an explicit mesh.

    Returns:
        An array, by default of shape (batch / batch_group_count, outputs, results...). Its dtype is
        `preferred_element_type`, or else the common one of `lhs` and `rhs`.

    Gradient:
        Return the gradients of `lhs` and `rhs`.

    Examples:
        >>> conv_general_dilated([[[1.0, 2.0, 4.0]]], [[[1.0, 10.0]]], (1,), "VALID").tolist()
        [[[21.0, 42.0]]]
        >>> conv_general_dilated_bp([[[1.0, 2.0]]], [[[1.0, 10.0]]], [[[1.0]]], (1,), "VALID")[0].tolist()
        [[[1.0, 10.0]]]
    """
    operands = _laid_out(lhs, rhs, dimension_numbers)
    given = {"window_strides": window_strides, "lhs_dilation": lhs_dilation, "rhs_dilation": rhs_dilation}
    steps = [as_steps(name, value, operands.rank) for name, value in given.items()]
    if isinstance(padding, str) and max(steps[1], default=1) > 1:
        raise ValueError(f"padding must be in numbers if lhs is dilated (see conv_transpose), got {padding!r}")
    groups, parts = ("feature_group_count", feature_group_count), _as_count("batch_group_count", batch_group_count)
    fields = _numerics(lhs, rhs, precision, preferred_element_type)
    call = _convolution(operands, padding, steps, groups, batch_groups=parts, **fields)
    if parts > 1 and (call.groups > 1 or operands.x[0] % parts or operands.kernel[-1] % parts):
        raise ValueError(
            f"batch_group_count must divide the batch of {operands.x[0]} and the {operands.kernel[-1]} output "
            f"channels, and be 1 if feature_group_count is not, got {parts}"
        )
    if out_sharding is None:
        return _in_layout(lhs, rhs, operands, call)
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    if not isinstance(spec, PartitionSpec) or len(spec) > lhs.ndim:
        raise ValueError(f"out_sharding must be a sharding or a spec of up to {lhs.ndim} axes, got {out_sharding!r}")
    return _in_layout(lhs, rhs, operands, call, (*spec, *[None] * (lhs.ndim - len(spec))))
