"""The convolution rule, in each of the kernel's forms."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics import dots, meshes
from jaxops._numerics.basics import fused_sums
from jaxops._numerics.blocks import block_size, cut, is_known
from jaxops._numerics.carries import LONG, in_passes
from jaxops._numerics.windows import Offsets, Slide, Window, part
from jaxops.forward.conv import MANY_PRODUCTS, PRODUCTS, Convolution, Form, flip, restored

Gradients = tuple[Array, Array]

# Partial sums of fewer terms than this would cost too much to store.
_SHORT = 128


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
    if meshes.is_shared(x, grad) and is_known(*x.shape, *grad.shape):
        return _by_products(x, grad, call)
    slides = []
    for slide in call.window.slides:
        unused = (slide.low + slide.length + slide.high - slide.extent) % slide.stride
        slides.append(Slide(slide.length, slide.outputs, slide.dilation, slide.stride, slide.low, slide.high - unused))
    sums = dataclasses.replace(call, window=Window(tuple(slides)))

    def at_once(x: Array, grad: Array) -> Array:
        return _transposing(x, grad, sums)

    def in_blocks(x: Array, grad: Array) -> Array:
        return _in_blocks(sums.window.padded(sums.dilated(x), 0), grad, sums, 1)

    many = is_known(*x.shape, *grad.shape) and math.prod(grad.shape[:-1]) > MANY_PRODUCTS
    return jnp.moveaxis((with_derivatives_of(at_once, in_blocks) if many else at_once)(x, grad), 0, -2)


def _by_products(x: Array, grad: Array, call: Convolution) -> Array:
    """The same as a matrix product for each tap. XLA can shard a batch of those, but not one of convolutions."""
    read, rows = call.window.reader(call.dilated(x), 0), lax.collapse(grad, 0, -1)

    def sums(taps: Sequence[Offsets]) -> list[Array]:
        return [dots.matmul(lax.collapse(read(tap), 0, -1).T, rows, call.precision) for tap in taps]

    shape = x.shape[-1], grad.shape[-1]
    return _stacked(call.window, sums, x, shape).reshape(*(slide.size for slide in call.window.slides), *shape)


def _stacked(
    window: Window, sums: Callable[[Sequence[Offsets]], list[Array]], like: Array, shape: tuple[int, ...]
) -> Array:
    """For each tap, the array of this shape that `sums` gives for it."""

    def step(state: tuple[Array, Array], taps: Sequence[Offsets]) -> tuple[Array, Array]:
        rows, start = state
        return lax.dynamic_update_slice_in_dim(rows, jnp.stack(sums(taps)), start, 0), start + len(taps)

    return window.over_taps(step, (vary_like(jnp.zeros((window.taps, *shape), like.dtype), like), jnp.int32(0)))[0]


def _transposing(x: Array, grad: Array, sums: Convolution) -> Array:
    x, grad = lax.optimization_barrier((x.swapaxes(0, -1), jnp.moveaxis(grad, 0, -2)))
    return lax.optimization_barrier(sums.by_lax(x, grad))


def _in_blocks(x: Array, grad: Array, sums: Convolution, axis: int) -> Array:
    """The same for a dilated and padded `x`, summed over blocks of `grad` along the axes from `axis` on."""
    slides, terms = sums.window.slides, math.prod(grad.shape[:-1])
    if terms <= PRODUCTS or axis > len(slides):
        sizes = zip(slides, x.shape[1:-1], grad.shape[1:-1], strict=True)
        window = Window(tuple(slide._replace(length=n, size=size, low=0, high=0) for slide, n, size in sizes))
        return _transposing(x, grad, dataclasses.replace(sums, window=window, input_dilation=(1,) * len(slides)))
    length, slide = grad.shape[axis], slides[axis - 1]

    def step(total: Array, start: Array, size: int) -> Array:
        seen = part(x, axis, start * slide.dilation, x.shape[axis] - (length - size) * slide.dilation)
        return total + _in_blocks(seen, part(grad, axis, start, size), sums, axis + 1)

    zeros = vary_like(jnp.zeros((x.shape[-1], *sums.window.outputs, grad.shape[-1]), x.dtype), x)
    return in_passes(length, block_size(length, max(PRODUCTS * length // terms, 1)), step, zeros)


def _dense(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    """Both gradients as ordinary convolutions with the channels last, of operands that are really transposed.

    XLA's CPU backend has a fast kernel only for those. It brings others into that form outside loops alone, and not at
    all if their input is dilated. The barriers stop it from folding the transposes back in.
    """
    back = _transposed(call)
    of_x = back.dense(grad, lax.optimization_barrier(flip(kernel)))
    if max(call.input_dilation) > 1:
        return of_x, flip(_dense_kernel(grad, x, back))
    return of_x, _dense_kernel(x, grad, call)


def _grouped(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    return call.by_groups(_dense, x, kernel, grad)


def _pointwise(x: Array, kernel: Array, grad: Array, call: Convolution) -> Gradients:
    seen, pullback = jax.vjp(call.pointwise_input, x)
    rows = list(range(x.ndim - 1))
    # A product with a vector would add term after term.
    of_kernel = (seen * grad).sum(rows) if 1 in kernel.shape[-2:] else jnp.tensordot(seen, grad, (rows, rows))
    return pullback(dots.matmul(grad, kernel.reshape(kernel.shape[-2:]).T))[0], of_kernel.reshape(kernel.shape)


def _partial_sums(terms: Sequence[Array], axes: range) -> list[Array]:
    """Sum each array over blocks of the places along `axes`. One reduction of them all adds term after term."""
    shape, first = terms[0].shape, axes.stop
    while first > axes.start and math.prod(shape[first - 1 : axes.stop]) <= LONG:
        first -= 1
    if first == axes.start or math.prod(shape[first : axes.stop]) >= _SHORT:
        return fused_sums(terms, *range(first, axes.stop))
    size = block_size(shape[first - 1], LONG // math.prod(shape[first : axes.stop]))
    return fused_sums([cut(term, first - 1, size, 0) for term in terms], *range(first, axes.stop + 1))


def _by_tap(window: Window, x: Array, factors: Array) -> Array:
    """For each tap and channel, the sum of what the tap sees times a factor for each window."""
    read = window.reader(x, 0)

    def sums(taps: Sequence[Offsets]) -> list[Array]:
        # The batch is summed apart, since a reduction of several arrays gathers an axis that is sharded.
        parts = _partial_sums([read(tap) * factors for tap in taps], window.axes(x))
        return [some.sum(range(some.ndim - 1)) for some in parts]

    return _stacked(window, sums, x, x.shape[-1:])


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
        images, taps, upstream = (array.astype(wide_dtype(dtype)) for array in (x, meshes.whole(kernel), grad))
        of_x, of_kernel = meshes.by_examples(lambda x, grad: function(x, taps, grad), images, upstream)
        return of_x.astype(dtype), of_kernel.astype(dtype)

    dtype = jnp.result_type(x, kernel, grad)
    x, kernel, grad = (array.astype(dtype) for array in (*call.operands(x, kernel), grad.transpose(call.layout.out)))
    of_x, of_kernel = call.choose(x, kernel, run)
    return restored(of_x, call.layout.x), restored(flip(of_kernel) if call.flipped else of_kernel, call.layout.kernel)
