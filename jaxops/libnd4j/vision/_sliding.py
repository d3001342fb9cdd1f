"""What libnd4j's convolutions, pools and patches share: the window in their iargs, and their two layouts."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Data
from jaxops._numerics.windows import Window
from jaxops.libnd4j._entry import Call
from jaxops.ops._window import as_window

LAYOUT = "[layout (0 channels first, 1 last)]"


def described(rank: int, modes: str = "0 pads, 1 same") -> str:
    each = "size, stride, pad, dilation" if rank == 1 else f"{rank} each of sizes, strides, pads, dilations"
    return f"iargs: {each}, mode ({modes})"


def numbers(call: Call, start: int, count: int, name: str, least: int = 1) -> tuple[int, ...]:
    return tuple(call.count(start + i, name, least=least) for i in range(count))


def window(call: Call, lengths: Sequence[int], taps: Sequence[int] | None = None, modes: int | None = None) -> Window:
    """The window with which iargs begin, over axes of these lengths.

    A convolution gives the `taps` of its weights and its number of `modes`. Elsewhere any mode but 0 means "same".
    """
    rank = len(lengths)
    sizes = numbers(call, 0, rank, "a kernel size", least=1 if taps is None else -(2**31))
    if taps is not None:
        agree = all(own > 0 and (size <= 0 or size == own) for size, own in zip(sizes, taps, strict=True))
        call.require(agree, f"the kernel sizes in iargs must be those of the weights, {tuple(taps)}, or -1", sizes)
    strides, dilation = numbers(call, rank, rank, "a stride"), numbers(call, 3 * rank, rank, "a dilation")
    mode = call.choice(4 * rank, "the mode", modes, None) if modes else bool(call.iarg(4 * rank, "the mode"))
    padding = ("SAME", "CAUSAL")[mode - 1] if mode else numbers(call, 2 * rank, rank, "a pad", least=0)
    return as_window(lengths, taps or sizes, strides, dilation, padding)


def fitted(call: Call, window: Window) -> Window:
    """Refuse a window that is larger than the padded input."""
    extents, padded = zip(*((s.extent, s.low + s.length + s.high) for s in window.slides), strict=True)
    fits = all(slide.outputs or not slide.length for slide in window.slides)
    call.require(fits, f"the dilated kernel must fit the padded sizes of x, {padded}", extents)
    return window


def options(window: Window) -> dict[str, Any]:
    """The window as the public ops take it."""
    each = ((slide.stride, (slide.low, slide.high), slide.dilation) for slide in window.slides)
    return dict(zip(("strides", "padding", "dilation"), zip(*each, strict=True), strict=True))


def channels_last(call: Call, name: str, rank: int, already: int) -> Data:
    """An input with `rank` spatial axes, which has its channels last `already` or else after the batch."""
    x = call[name]
    call.require(x.ndim == rank + 2, f"{name} must have rank {rank + 2}", f"shape {x.shape}")
    return x if already else jnp.moveaxis(x, 1, -1)


def restored(y: Array, last: int) -> Array:
    """A result in the caller's layout."""
    return y if last else jnp.moveaxis(y, -1, 1)
