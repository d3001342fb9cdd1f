"""The convolution kernel. It brings the arrays into one layout, and picks the form that a CPU runs fastest.

That layout is (batch, places..., channels), and (taps..., inputs / groups, outputs) for the kernel.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend, apart
from jaxops._core.dtypes import wide_dtype
from jaxops._numerics import dots, meshes
from jaxops._numerics.blocks import block_size, cut, is_known
from jaxops._numerics.windows import Window

T = TypeVar("T")
Form = Literal["lax", "dense", "grouped", "pointwise", "depthwise"]

# An accelerator gets the convolution as `lax` writes it, which XLA hands to cuDNN.
_OWN_FORMS = ByBackend(cpu=True, accelerator=False)
# XLA's CPU library adds the products of a convolution one after another. A sum of more than the first number goes in
# blocks of about the second. A shorter one keeps three digits at the worst, and blocks would add a fifth to its time.
MANY_PRODUCTS, PRODUCTS = 2**16, 2**13
# A block of channels costs less than one of places, and so can be shorter.
_OF_CHANNELS = 2**11


class Layout(NamedTuple):
    """For each array, the caller's axes in the order in which they are computed with."""

    x: tuple[int, ...]
    kernel: tuple[int, ...]
    out: tuple[int, ...]

    @classmethod
    def of(cls, numbers: lax.ConvDimensionNumbers) -> "Layout":
        (batch, channels, *places), (outputs, inputs, *taps), (rows, features, *results) = numbers
        return cls((batch, *places, channels), (*taps, inputs, outputs), (rows, *results, features))


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    images = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(images, (rank + 1, rank, *range(rank)), images)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The options of a call.

    Attributes:
        window: It slides over the input after that is dilated.
        flipped: Whether the kernel is given as that of the convolution which this one is the transpose of.
    """

    window: Window
    input_dilation: tuple[int, ...]
    layout: Layout
    dtype: np.dtype
    groups: int = 1
    batch_groups: int = 1
    flipped: bool = False
    precision: lax.PrecisionLike = None

    def operands(self, x: Array, kernel: Array) -> tuple[Array, Array]:
        """In the layout above, and in one dtype."""
        dtype, kernel = jnp.result_type(x, kernel), kernel.transpose(self.layout.kernel)
        return x.transpose(self.layout.x).astype(dtype), (flip(kernel) if self.flipped else kernel).astype(dtype)

    def choose(self, x: Array, kernel: Array, function: Callable[[Form], T]) -> T:
        """Call `function` with the form for these operands, on the platform that the program is lowered for."""
        if self.batch_groups > 1 or 0 in (*x.shape, *kernel.shape, *self.window.outputs):
            return function("lax")
        form: Form = "dense" if self.groups == 1 else "grouped"
        if not self.window.is_known():  # JAX cannot differentiate its own convolution then
            return function(form)
        if self.groups > 1 and kernel.shape[-2] == 1:
            form = "depthwise"
        elif self.groups == self.window.taps == max(self.input_dilation, default=1) == 1:
            form = "pointwise"
        return _OWN_FORMS.apply(lambda own: function(form if own else "lax"))

    def by_lax(self, x: Array, kernel: Array) -> Array:
        slides, steps = self.window.slides, self.input_dilation
        padding = [(slide.low, slide.high) for slide in slides]
        if not self.window.is_known():
            x, padding, steps = self.window.padded(self.dilated(x), 0), [(0, 0)] * len(slides), (1,) * len(slides)
        return lax.conv_general_dilated(
            x,
            kernel,
            [slide.stride for slide in slides],
            padding,
            steps,
            [slide.dilation for slide in slides],
            channels_last(len(slides)),
            self.groups,
            self.batch_groups,
            self.precision,
            jnp.promote_types(x.dtype, self.dtype),
        )

    def dense(self, x: Array, kernel: Array) -> Array:
        """`by_lax` of one group. XLA's CPU library adds term after term, so very many channels go in blocks."""
        channels, taps = x.shape[-1], self.window.taps
        if not is_known(channels, taps) or channels * taps <= MANY_PRODUCTS or x.dtype != wide_dtype(x.dtype):
            return self.by_lax(x, kernel)
        size = block_size(channels, max(_OF_CHANNELS // taps, 1))
        parts = [jnp.moveaxis(cut(y, axis, size, 0), axis, 0) for y, axis in ((x, x.ndim - 1), (kernel, x.ndim - 2))]
        return lax.map(lambda part: self.by_lax(*part), parts).sum(0)

    def by_groups(self, function: Callable[..., T], *arrays: Array) -> T:
        """`function(*arrays, call)` of each group's channels in turn, which a CPU runs faster than all at once."""
        parts = [jnp.moveaxis(x.reshape(*x.shape[:-1], self.groups, x.shape[-1] // self.groups), -2, 0) for x in arrays]
        results = lax.map(lambda part: function(*part, dataclasses.replace(self, groups=1)), parts)
        return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, -2), -2), results)

    def dilated(self, x: Array) -> Array:
        gaps = [(0, 0, 0), *((0, 0, step - 1) for step in self.input_dilation), (0, 0, 0)]
        return lax.pad(x, jnp.zeros((), x.dtype), gaps)

    def pointwise_input(self, x: Array) -> Array:
        """What the one tap sees."""
        return self.window.reader(x, 0)([0] * len(self.window.slides))

    def depthwise_input(self, x: Array, channels: int) -> Array:
        """Dilated, and with a copy of each channel for each output that it feeds."""
        return jnp.repeat(self.dilated(x), channels // self.groups, -1)


def flip(kernel: Array) -> Array:
    """The kernel of the transposed convolution: its taps reversed, and its inputs and outputs swapped."""
    return lax.rev(kernel, range(kernel.ndim - 2)).mT


def restored(x: Array, order: Sequence[int]) -> Array:
    """Undo a transposition."""
    return x.transpose(np.argsort(order).tolist())


def conv(x: Array, kernel: Array, *, call: Convolution) -> Array:
    x, kernel = call.operands(x, kernel)

    def own(form: Form, x: Array, kernel: Array) -> Array:
        if form == "dense":
            return call.dense(x, kernel)
        if form == "grouped":
            return call.by_groups(lambda x, kernel, group: group.dense(x, kernel), x, kernel)
        wide = [array.astype(wide_dtype(jnp.promote_types(x.dtype, call.dtype))) for array in (x, kernel)]
        if form == "pointwise":
            return dots.matmul(call.pointwise_input(wide[0]), wide[1].reshape(kernel.shape[-2:]))
        seen = call.depthwise_input(wide[0], kernel.shape[-1])
        return apart(partial(call.window.summed, lambda tap, seen: seen * wide[1][*tap, 0]), seen)

    def run(form: Form) -> Array:
        if form == "lax":
            return call.by_lax(x, kernel)
        return meshes.examples(own(form, meshes.examples(x), meshes.whole(kernel)))

    return restored(call.choose(x, kernel, lambda form: run(form).astype(call.dtype)), call.layout.out)
