"""Ops that lay the taps of every window out side by side."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.convert import Data
from jaxops._numerics.windows import Slide, Window
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.vision import _sliding
from jaxops.ops._window import as_window
from jaxops.ops.reduce import reduce_max


def _places(slides: Sequence[Slide], outputs: Sequence[int]) -> tuple[Array, Array]:
    """The row and the column of each tap, which broadcast to (tap rows, tap columns, result rows, result columns)."""
    rows, columns = (
        jnp.arange(slide.size)[:, None] * slide.dilation + jnp.arange(count) * slide.stride - slide.low
        for slide, count in zip(slides, outputs, strict=True)
    )
    return rows[:, None, :, None], columns[None, :, None, :]


def _patches(x: Data, window: Window, fill: float) -> Array:
    """The taps of the last two axes of x, as in `_places`."""
    rows, columns = _places(window.slides, window.outputs)
    taps = jnp.asarray(x).at[..., rows, columns]
    return taps.get(mode="fill", fill_value=np.array(fill, x.dtype).item(), wrap_negative_indices=False)


def _im2col(call: Call) -> Array:
    x = call["x"]
    call.sizes(x="batch channels height width")
    return _patches(x, _sliding.fitted(call, _sliding.window(call, x.shape[2:])), call.targ(0, "the fill", 0.0))


def _col2im(call: Call) -> Array:
    x = call["x"]
    call.sizes(x="batch channels taprows tapcolumns rows columns")
    strides, pads = _sliding.numbers(call, 0, 2, "a stride"), _sliding.numbers(call, 2, 2, "a pad", least=0)
    lengths, dilation = _sliding.numbers(call, 4, 2, "a size"), _sliding.numbers(call, 6, 2, "a dilation")
    rows, columns = _places([*map(Slide, lengths, x.shape[2:4], strides, dilation, pads)], x.shape[4:])
    image = jnp.zeros((*x.shape[:2], *lengths), x.dtype)
    return image.at[..., rows, columns].add(x, mode="drop", wrap_negative_indices=False)


def _of_image(
    call: Call, sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], same: int, fill: float
) -> Array:
    """The patches of an x with its channels last, as (batch, rows, columns, tap rows, tap columns, channels)."""
    x = call["x"]
    call.sizes(x="batch height width channels")
    window = as_window(x.shape[1:3], sizes, strides, rates, "SAME" if same else "VALID")
    return _patches(jnp.moveaxis(x, -1, 1), _sliding.fitted(call, window), fill).transpose(0, 4, 5, 2, 3, 1)


def _image_patches(call: Call) -> Array:
    sizes, strides, rates = (
        _sliding.numbers(call, 2 * i, 2, f"a {n}") for i, n in enumerate(("size", "stride", "rate"))
    )
    patches = _of_image(call, sizes, strides, rates, call.choice(6, "same", default=None), 0)
    return patches.reshape(*patches.shape[:3], sizes[0] * sizes[1] * patches.shape[-1])


def _dilation(call: Call) -> Array:
    call.sizes(x="batch height width channels", weights="rows columns channels")
    steps = call.listed("rates") + call.listed("strides") if "strides" in call else call.iargs[1:9]
    call.require(len(steps) == 8 and min(steps) > 0, "rates and strides must be 4 positive numbers each", steps)
    same = call.choice(0, "same", default=None)
    patches = _of_image(call, call["weights"].shape[:2], steps[5:7], steps[1:3], same, -np.inf)
    return reduce_max(patches + call["weights"], (3, 4))


ENTRIES = (
    *Composite(
        "im2col",
        "Return the windows of x, channels first, as (batch, channels, tap rows, tap columns, rows, columns).",
        _im2col,
        "x",
        f"{_sliding.described(2)}; targs: [fill = 0]",
    ).with_vjp(),
    Composite(
        "col2im",
        "Add the windows that im2col gives back into an image, and drop the taps outside it.",
        _col2im,
        "x",
        "iargs: 2 strides, 2 pads, height, width, 2 dilations",
    ),
    Composite(
        "extract_image_patches",
        "Return the windows of x, channels last, along a last axis that runs over row, column and channel.",
        _image_patches,
        "x",
        "iargs: 2 each of sizes, strides, rates; same",
    ),
    Composite(
        "dilation2d",
        "Return the maximum of x + weights over each window of x, channels last.",
        _dilation,
        "x, weights, [rates], [strides]",
        "iargs: same, [4 rates, 4 strides], of which the middle two count",
        floats=True,
        concrete=("rates", "strides"),
    ),
)
