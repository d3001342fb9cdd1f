"""Decoders of the public pools and convolutions, which describe their window as libnd4j's do."""

from typing import Any

from jax import Array

from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import conv, pool

_WINDOW = "iargs: for each spatial axis the sizes, strides, pads and dilations; mode (0 pads, 1 same, 2 causal)"


def _window(call: Call) -> tuple[tuple[int, ...], dict[str, Any], tuple[int, ...]]:
    """The sizes; the strides, the padding and the dilation; and the iargs that follow."""
    rank = call["x"].ndim - 2
    call.require(rank > 0, "x must have shape (batch, places..., channels)", f"shape {call['x'].shape}")
    call.require(
        len(call.iargs) > 4 * rank, f"iargs must hold 4 numbers for each of {rank} axes, and a mode", call.iargs
    )
    sizes, strides, pads, dilation = (call.iargs[i * rank : (i + 1) * rank] for i in range(4))
    mode, *rest = call.iargs[4 * rank :]
    call.require(mode in (0, 1, 2), "the padding mode must be 0, 1 or 2", mode)
    return sizes, {"strides": strides, "padding": (pads, "SAME", "CAUSAL")[mode], "dilation": dilation}, tuple(rest)


def _pool(call: Call) -> list[Array]:
    sizes, options, rest = _window(call)
    if call.entry.name.startswith("avg"):
        options |= dict(zip(["count_include_pad"], rest, strict=False))
    elif call.entry.name.startswith("pnorm"):
        options |= dict(zip(["p"], rest, strict=False))
    return call.run(call["x"], window_shape=sizes, **options)


def _of_kernel(call: Call) -> tuple[dict[str, Any], tuple[int, ...]]:
    sizes, options, rest = _window(call)
    taps = call["kernel"].shape[:-2]
    agree = len(taps) == len(sizes) and all(size <= 0 or size == own for size, own in zip(sizes, taps, strict=True))
    call.require(agree, f"the sizes in iargs must be the kernel's, {taps}, or -1", sizes)
    return options, rest


def _conv(call: Call) -> list[Array]:
    options, rest = _of_kernel(call)
    return call.run(call["x"], call["kernel"], groups=(*rest, 1)[0], **options)


def _conv_transpose(call: Call) -> list[Array]:
    options, _ = _of_kernel(call)
    options["rhs_dilation"] = options.pop("dilation")
    return call.run(call["x"], call["kernel"], transpose_kernel=True, use_consistent_padding=True, **options)


def _conv_general(call: Call) -> list[Array]:
    rank = call["x"].ndim - 2
    call.require(len(call.iargs) >= 5 * rank, f"iargs must hold 5 numbers for each of {rank} axes", call.iargs)
    strides, lows, highs, of_x, of_kernel = (call.iargs[i * rank : (i + 1) * rank] for i in range(5))
    return call.run(
        call["x"],
        call["kernel"],
        window_strides=strides,
        padding=tuple(zip(lows, highs, strict=True)),
        lhs_dilation=of_x,
        rhs_dilation=of_kernel,
        feature_group_count=(*call.iargs[5 * rank :], 1)[0],
    )


_FORWARD = (
    Entry("max_pool", pool.max_pool, _pool, "x", _WINDOW),
    Entry("avg_pool", pool.avg_pool, _pool, "x", f"{_WINDOW}, [countIncludePad = 1]"),
    Entry("pnorm_pool", pool.pnorm_pool, _pool, "x", f"{_WINDOW}, [p = 2]"),
    Entry("conv", conv.conv, _conv, "x, kernel", f"{_WINDOW}, [groups]"),
    Entry(
        "conv_transpose",
        conv.conv_transpose,
        _conv_transpose,
        "x, kernel",
        _WINDOW,
        differences="It is the transpose of conv with the same kernel and arguments.",
    ),
    Entry(
        "conv_general_dilated",
        conv.conv_general_dilated,
        _conv_general,
        "x, kernel",
        "iargs: for each spatial axis the strides, low pads, high pads, dilations of x and of the kernel; [groups]",
    ),
)

ENTRIES = tuple(entry for forward in _FORWARD for entry in forward.with_bp())
