"""The convolution rule, in each of the kernel's forms."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics.rows import fused_sums
from jaxops._numerics.windows import Offsets, Slide, Window
from jaxops.forward.conv import Convolution, Form, flip, restored

Gradients = tuple[Array, Array]


def _transposed(call: Convolution) -> Convolution:
    """The convolution that takes `grad` to the gradient of the input."""
    slides = []
    for slide, step in zip(call.window.slides, call.input_dilation, strict=True):
        length, low = (slide.outputs - 1) * slide.stride + 1, slide.extent - 1 - slide.low
        slides.append(Slide(length, slide.size, step, slide.dilation, low, slide.length + slide.low - length))
    strides = tuple(slide.stride for slide in call.window.slides)
    return dataclasses.replace(call, window=Window(tuple(slides)), input_dilation=strides)


def _dense_kernel(x: Array, grad: Array, call: Convolution) -> Array:
    """Convolve each channel of `x` with `grad`. The batch takes the place of the channels, and is summed over."""
    slides = []
    for slide in call.window.slides:
        unused = (slide.low + slide.length + slide.high - slide.extent) % slide.stride
        slides.append(Slide(slide.length, slide.outputs, slide.dilation, slide.stride, slide.low, slide.high - unused))
    x, grad = lax.optimization_barrier((x.swapaxes(0, -1), jnp.moveaxis(grad, 0, -2)))
    sums = dataclasses.replace(call, window=Window(tuple(slides))).by_lax(x, grad)
    return jnp.moveaxis(lax.optimization_barrier(sums), 0, -2)


def _dense(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    """Both gradients as ordinary convolutions with the channels last, of operands that are really transposed.

    XLA's CPU backend has a fast kernel only for those. It brings others into that form outside loops alone, and not at
    all if their input is dilated. The barriers stop it from folding the transposes back in.
    """
    back = _transposed(call)
    of_x = back.by_lax(grad, lax.optimization_barrier(flip(kernel)))
    if max(call.input_dilation) > 1:
        return of_x, flip(_dense_kernel(grad, x, back))
    return of_x, _dense_kernel(x, grad, call)


def _grouped(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    return call.by_groups(_dense, x, kernel, grad)


def _pointwise(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    seen, pullback = jax.vjp(call.pointwise_input, x)
    rows = list(range(x.ndim - 1))
    of_kernel = jnp.tensordot(seen, grad, (rows, rows)).reshape(kernel.shape)
    return pullback(grad @ kernel.reshape(kernel.shape[-2:]).T)[0], of_kernel


def _by_tap(window: Window, x: Array, factors: Array) -> Array:
    """For each tap and channel, the sum of what the tap sees times a factor for each window."""
    read = window.reader(x, 0)

    def step(state: tuple[Array, Array], taps: Sequence[Offsets]) -> tuple[Array, Array]:
        rows, start = state
        # The batch is summed apart, since a reduction of several arrays gathers an axis that is sharded.
        sums = fused_sums([read(tap) * factors for tap in taps], *window.axes(x))
        return lax.dynamic_update_slice_in_dim(rows, jnp.stack(sums).sum(1), start, 0), start + len(taps)

    return window.over_taps(step, (vary_like(jnp.zeros((window.taps, x.shape[-1]), x.dtype), x), jnp.int32(0)))[0]


def _depthwise(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    def term(covered: Array, grad: Array, weight: Array) -> Array:
        return jnp.where(covered, grad * weight, 0)

    seen, pullback = jax.vjp(lambda x: call.depthwise_input(x, kernel.shape[-1]), x)
    if all(slide.stride == 1 for slide in call.window.slides):  # then one padded copy, of `grad`, serves both
        back = _transposed(dataclasses.replace(call, input_dilation=(1,) * len(call.input_dilation)))
        rows = _by_tap(back.window, grad, seen)[::-1]
    else:
        rows = _by_tap(call.window, seen, grad)
    return pullback(call.window.spread(term, grad, kernel=kernel[..., 0, :]))[0], rows.reshape(kernel.shape)


_RULES = {"dense": _dense, "grouped": _grouped, "pointwise": _pointwise, "depthwise": _depthwise}


def conv_bp(x: Array, kernel: Array, grad: Array, *, call: Convolution) -> Gradients:
    def by_lax(x: Array, kernel: Array, grad: Array) -> Gradients:
        return jax.vjp(call.by_lax, x, kernel)[1](grad)

    def run(form: Form) -> Gradients:
        if form == "lax":
            return by_lax(x, kernel, grad)
        rule = partial(_RULES[form], call=call)
        # The derivative of a reduction of several arrays is a tree of slices, which is slow to compile and to run.
        function = with_derivatives_of(by_lax, rule) if form == "depthwise" else rule
        of_x, of_kernel = function(*(array.astype(wide_dtype(dtype)) for array in (x, kernel, grad)))
        return of_x.astype(dtype), of_kernel.astype(dtype)

    dtype = jnp.result_type(x, kernel, grad)
    x, kernel, grad = (array.astype(dtype) for array in (*call.operands(x, kernel), grad.transpose(call.layout.out)))
    of_x, of_kernel = call.choose(x, kernel, run)
    return restored(of_x, call.layout.x), restored(flip(of_kernel) if call.flipped else of_kernel, call.layout.kernel)
