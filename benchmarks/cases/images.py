"""Pools and convolutions."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.case import Case, fixed, normal, op, times
from benchmarks.libraries import channels_first, functional, linen, peer_conv, plain_conv

_CHANNELS = 64


def _images(rng, elements):
    side = 2 * max(math.isqrt(elements // (64 * _CHANNELS)), 2)
    return normal(rng, min(elements // (_CHANNELS * side**2), 16), side, side, _CHANNELS)


def _peer_transposed(x, kernel, strides, padding):
    """The same work as "SAME" padding, if the kernel is at least as large as the stride."""
    kernel, spare = kernel.permute(2, 3, 0, 1), len(kernel) - strides[0]
    options = {"stride": strides, "padding": (spare + 1) // 2, "output_padding": spare % 2}
    return channels_first(functional().conv_transpose2d, x, kernel, **options)


def _ops() -> Iterator[Case]:
    def reduced(x, start, combine, window_shape, strides):
        return lax.reduce_window(x, start, combine, (1, *window_shape, 1), (1, *strides, 1), "VALID")

    def pool(name, plain, peer, *more):
        def in_pytorch(x, window_shape, strides):
            return channels_first(getattr(functional(), peer), x, *more, window_shape, strides)

        options = {"window_shape": (3, 3), "strides": (2, 2)}
        return op(name, lambda rng, elements: ([_images(rng, elements)], options), plain, in_pytorch)

    def kernel(*shape, **options):
        return lambda rng, elements: ([_images(rng, elements), normal(rng, *shape) / 8], options)

    def grouped(rng, elements):
        arrays = [np.moveaxis(_images(rng, elements), -1, 1).copy(), normal(rng, _CHANNELS, 16, 3, 3) / 8]
        return arrays, {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": 4}

    yield pool("max_pool", lambda x, **window: reduced(x, -np.inf, lax.max, **window), "max_pool2d")
    yield pool("avg_pool", lambda x, **window: reduced(x, 0.0, lax.add, **window) / 9, "avg_pool2d")
    yield pool("pnorm_pool", lambda x, **window: reduced(x * x, 0.0, lax.add, **window) ** 0.5, "lp_pool2d", 2)
    yield op("conv, dense", kernel(3, 3, _CHANNELS, _CHANNELS), plain_conv, peer_conv)
    yield op("conv, pointwise", kernel(1, 1, _CHANNELS, _CHANNELS), plain_conv, peer_conv)
    yield op("conv, depthwise", kernel(3, 3, 1, _CHANNELS, groups=_CHANNELS), plain_conv, peer_conv)
    upsampling = kernel(4, 4, _CHANNELS, 16, strides=(2, 2), padding="SAME")
    yield op("conv_transpose", upsampling, lax.conv_transpose, _peer_transposed)
    yield op(
        "conv_general_dilated",
        grouped,
        lax.conv_general_dilated,
        lambda x, kernel, **options: functional().conv2d(x, kernel, padding=1, groups=4),
    )


def _pool(kind: str, shape: tuple[int, ...], size: int, stride: int) -> Case:
    margin = size // 2 if stride < size else 0
    options = {"window_shape": (size, size), "strides": (stride, stride), "padding": [(margin, margin)] * 2}
    return fixed(
        f"{kind}_pool, {size} x {size} by {stride}, {times(*shape)}",
        "pool",
        lambda rng: [np.float32(rng.permutation(np.prod(shape)).reshape(shape))],  # the others do not share ties
        partial(getattr(jaxops, f"{kind}_pool"), **options),
        lambda x: getattr(linen(), f"{kind}_pool")(x, **options),
        lambda x: channels_first(getattr(functional(), f"{kind}_pool2d"), x, size, stride, margin),
    )


def _conv(label: str, shape: tuple[int, ...], size: int, outputs: int, stride: int = 1, groups: int = 1) -> Case:
    options = {"strides": stride, "padding": [(size // 2, size // 2)] * 2, "groups": groups}
    return fixed(
        f"conv, {label}, {size} x {size} by {stride}, {times(*shape)} to {outputs}",
        "conv",
        lambda rng: [normal(rng, *shape), normal(rng, size, size, shape[-1] // groups, outputs)],
        *(partial(form, **options) for form in (jaxops.conv, plain_conv, peer_conv)),
    )


def _transposed(shape: tuple[int, ...], size: int, outputs: int) -> Case:
    forms = jaxops.conv_transpose, lax.conv_transpose, _peer_transposed
    return fixed(
        f"conv_transpose, {size} x {size} by 2, {times(*shape)} to {outputs}",
        "conv",
        lambda rng: [normal(rng, *shape), normal(rng, size, size, shape[-1], outputs)],
        *(partial(form, strides=(2, 2), padding="SAME") for form in forms),
    )


def _scanned(label: str, shape: tuple[int, ...], size: int, groups: int = 1) -> Case:
    def layers(function: Callable, x, kernels):
        return lax.scan(lambda x, kernel: (jnp.tanh(function(x, kernel, groups=groups)), None), x, kernels)[0]

    def arrays(rng):
        inputs = shape[-1] // groups
        return normal(rng, *shape), normal(rng, 4, size, size, inputs, shape[-1]) / np.float32(size * inputs**0.5)

    return fixed(
        f"4 convs in a scan, {label}, {size} x {size}, {times(*shape)}",
        "conv",
        arrays,
        partial(layers, jaxops.conv),
        partial(layers, plain_conv),
        lambda x, kernels: reduce(lambda x, kernel: peer_conv(x, kernel, groups=groups).tanh(), kernels, x),
    )


def _wide_windows() -> Iterator[Case]:
    def arrays(rng):
        return normal(rng, 8, 96, 96, 16), normal(rng, 48, 48, 1, 16)

    for name in ("max_pool", "avg_pool", "pnorm_pool"):
        pool = partial(getattr(jaxops, name), window_shape=(48, 48))
        yield fixed(f"{name}, 48 x 48", "wide-window", lambda rng: arrays(rng)[:1], pool)
    yield fixed("conv, depthwise, 48 x 48", "wide-window", arrays, partial(jaxops.conv, groups=16))


def cases() -> Iterator[Case]:
    yield from (*_ops(), *_wide_windows())
    images, small, wide = (16, 56, 56, 64), (8, 32, 32, 32), (16, 14, 14, 512)
    for kind in ("max", "avg"):
        yield from (_pool(kind, *sizes) for sizes in [(images, 3, 2), (images, 2, 2), (images, 3, 1), (wide, 3, 2)])
        yield from (_pool(kind, (16, 128, 128, 3), 3, 2), _pool(kind, (8, 96, 96, 16), 48, 48))
    yield from (_conv("depthwise", images, 3, 64, stride, 64) for stride in (1, 2))
    yield from (_conv("depthwise", wide, 3, 512, 1, 512), _conv("depthwise", (8, 28, 28, 192), 7, 192, 1, 192))
    yield from (_conv("depthwise", small, 13, 32, 1, 32), _conv("32 groups", (8, 28, 28, 128), 3, 128, 1, 32))
    yield from (_conv("dense", images, 3, 64), _conv("dense", images, 3, 128, 2), _conv("dense", images, 1, 128))
    yield from (_conv("dense", (8, 224, 224, 3), 7, 64, 2), _conv("dense", (8, 7, 7, 512), 3, 512))
    yield from (_transposed((8, 32, 32, 64), size, 32) for size in (4, 3, 2))
    yield from (_scanned("dense", small, 3), _scanned("dense", small, 1), _scanned("depthwise", small, 3, 32))
