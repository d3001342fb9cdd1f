"""Convolutions, in libnd4j's two layouts and three formats of weights."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops._numerics.windows import Window
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.vision import _sliding
from jaxops.ops.conv import conv, conv_transpose


def _flags(call: Call, start: int) -> tuple[int, int]:
    return call.choice(start, "the layout"), call.choice(start + 1, "the format of the weights", 3)


def _weights(call: Call, name: str, rank: int, form: int, channels: int, axis: int = -2) -> Data:
    """The weights as (taps..., in, out), of which `axis` must match the channels that arrive."""
    w = call[name]
    call.require(w.ndim == rank + 2, f"{name} must have rank {rank + 2}", f"shape {w.shape}")
    w = (w, jnp.moveaxis(w, (0, 1), (-1, -2)), jnp.moveaxis(w, 0, -1))[form]
    call.require(w.shape[axis] == channels, f"{name} must take {channels} channels in format {form}", call[name].shape)
    return w


def _finished(call: Call, y: Array, last: int) -> Array:
    return _sliding.restored(y + call.flat("bias", y.shape[-1]) if "bias" in call else y, last)


def _slide(call: Call, x: Data, w: Data, groups: int = 1) -> Array:
    window = _sliding.fitted(call, _sliding.window(call, x.shape[1:-1], w.shape[:-2], modes=3))
    return conv(x, w, groups=groups, **_sliding.options(window))


def _convolve(call: Call, rank: int) -> Array:
    last, form = _flags(call, 4 * rank + 1)
    x = _sliding.channels_last(call, "x", rank, last)
    return _finished(call, _slide(call, x, _weights(call, "weights", rank, form, x.shape[-1])), last)


def _mixed(call: Call, x: Data, name: str, form: int) -> Array:
    w = _weights(call, name, 2, form, x.shape[-1])
    call.require(w.shape[:2] == (1, 1), f"{name} must have a kernel of 1 x 1 in format {form}", call[name].shape)
    return conv(x, w)


def _pointwise(call: Call) -> Array:
    last, form = _flags(call, 0)
    return _finished(call, _mixed(call, _sliding.channels_last(call, "x", 2, last), "weights", form), last)


def _separable(call: Call) -> Array:
    last, form = _flags(call, 9)
    x = _sliding.channels_last(call, "x", 2, last)
    *taps, channels, multiplier = (w := _weights(call, "weights", 2, form, x.shape[-1])).shape
    y = _slide(call, x, w.reshape(*taps, 1, channels * multiplier), groups=channels)
    return _finished(call, _mixed(call, y, "point_weights", form) if "point_weights" in call else y, last)


def _lone_bias(slots: list[str], arrays: Sequence[Data], _: Sequence[bool]) -> list[str]:
    lone = len(arrays) == len(slots) - 1 and arrays[-1].ndim != 4
    return [slot for slot in slots if not (lone and slot == "[point_weights]")]


def _transposed(y: Data, w: Data, window: Window) -> Array:
    """The transpose of the convolution with this window. The far padding makes up for places that it does not reach.

    XLA adds all the products of a result in one running sum, where libnd4j has a sum for each tap. With three axes
    of taps that costs digits, so each plane of them is summed on its own.
    """
    pairs = [(s.low, (s.outputs - 1) * s.stride + s.extent - s.low - s.length) for s in window.slides]
    steps, planes = _sliding.options(window), np.split(np.arange(len(w)), len(w) if len(pairs) == 3 else 1)

    def part(taps: np.ndarray) -> Array:
        skipped = np.multiply((taps[0], len(w) - 1 - taps[-1]), steps["dilation"][0])
        padding = [(pairs[0] - skipped).tolist(), *pairs[1:]]
        return conv_transpose(
            y, w[taps], steps["strides"], padding, steps["dilation"], transpose_kernel=True, use_consistent_padding=True
        )

    return functools.reduce(jnp.add, map(part, planes))


def _deconvolve(call: Call, rank: int) -> Array:
    last, form = _flags(call, 4 * rank + 1)
    x = _sliding.channels_last(call, "x", rank, last)
    w = _weights(call, "weights", rank, form, x.shape[-1], axis=-1)
    slides, same = _sliding.window(call, x.shape[1:-1], w.shape[:-2], modes=2).slides, call.iargs[4 * rank]
    lengths = [s.length * s.stride if same else (s.length - 1) * s.stride + s.extent - 2 * s.low for s in slides]
    call.require(min(lengths) > 0, "the pads in iargs must leave a result", f"sizes {tuple(lengths)}")
    return _finished(call, _transposed(x, w, _sliding.window(call, lengths, w.shape[:-2], modes=2)), last)


def _input_gradient(call: Call) -> Array:
    (last, form), given = _flags(call, 9), call.listed("shape")
    call.require(len(given) == 4 and min(given) >= 0, "shape must hold the 4 sizes of x", given)
    batch, *lengths, channels = given if last else (given[0], *given[2:], given[1])
    w = _weights(call, "weights", 2, form, channels)
    window = _sliding.fitted(call, _sliding.window(call, lengths, w.shape[:2], modes=3))
    shape = (batch, *window.outputs, w.shape[-1]) if last else (batch, w.shape[-1], *window.outputs)
    check.shape("grad", call["grad"], shape, "that of the convolution")
    return _sliding.restored(_transposed(_sliding.channels_last(call, "grad", 2, last), w, window), last)


_FLAGS = f"{_sliding.LAYOUT}, [format (0 taps, in, out; 1 out, in, taps; 2 out, taps, in)]"


def _row(name: str, about: str, decode: Callable[[Call], Array], rank: int, causal: bool = True) -> Composite:
    arguments = f"{_sliding.described(rank, '0 pads, 1 same' + ', 2 causal' * causal)}, {_FLAGS}"
    return Composite(name, about, decode, "x, weights, [bias]", arguments, floats=True)


_FORWARD = (
    *(
        _row(name, "Convolve x, and add the bias.", functools.partial(_convolve, rank=rank), rank)
        for rank, name in enumerate(("conv1d", "conv2d", "conv3dnew"), 1)
    ),
    *(
        _row(
            f"deconv{rank}d",
            "Apply the transpose of a convolution, whose weights therefore have in and out swapped, and add the bias.",
            functools.partial(_deconvolve, rank=rank),
            rank,
            causal=False,
        )
        for rank in (2, 3)
    ),
    _row("depthwise_conv2d", "Convolve each channel on its own, into `out` adjacent channels.", _separable, 2),
)
_WINDOW_2D = _FORWARD[1].arguments

ENTRIES = (
    *(entry for forward in _FORWARD for entry in forward.with_vjp()),
    *Composite(
        "sconv2d",
        "Apply depthwise_conv2d, then a 1 x 1 convolution, then the bias.",
        _separable,
        "x, weights, [point_weights], [bias]",
        _WINDOW_2D,
        floats=True,
        arrange=_lone_bias,
    ).with_vjp("x, grad, weights, [point_weights], [bias]"),
    Composite(
        "pointwise_conv2d", "Convolve by 1 x 1.", _pointwise, "x, weights, [bias]", f"iargs: {_FLAGS}", floats=True
    ),
    *(
        Composite(
            name,
            "Return the gradient of conv2d for an x of this shape.",
            _input_gradient,
            "shape, weights, grad",
            _WINDOW_2D,
            floats=True,
            concrete=("shape",),
        )
        for name in ("conv2d_input_bp", "deconv2d_tf")
    ),
)
