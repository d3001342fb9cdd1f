"""Resizing and upsampling."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.convert import Data
from jaxops._core.dtypes import NUMERIC, wide_dtype
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.vision import _sliding, _taps
from jaxops.libnd4j.vision._taps import Grid, Taps

Method = Callable[[Grid], Taps] | None  # None is the nearest pixel

_LONGEST = 2**20  # pixels along an axis, whose taps become constants of the program
_METHODS: tuple[Method, ...] = _taps.bilinear, None, _taps.bicubic, _taps.area
_KERNELS: dict[int, tuple[_taps.Kernel, float]] = {
    0: (lambda d: 1 - d, 1),
    2: (_taps.keys, 2),
    4: (lambda d: np.exp(-2 * d**2), 1.5),
    5: _taps.lanczos(3),
    6: _taps.lanczos(5),
    7: (_taps.mitchell, 2),
}


def _size(call: Call, keep_aspect: bool = False) -> tuple[int, ...]:
    size = call.listed("size") if "size" in call else call.iargs[:2]
    call.require(len(size) == 2, "size, as an input or in iargs, must hold a height and a width", size)
    x = call["x"]
    is_image = x.ndim in (3, 4) and 0 not in x.shape[-3:-1]
    call.require(is_image, "x must have shape ([batch], height, width, channels), with pixels", x.shape)
    size = (size[0], -(-size[0] * x.shape[-2] // x.shape[-3])) if keep_aspect else size
    call.require(0 < min(size) <= max(size) <= _LONGEST, f"size must be from 1 to {_LONGEST} along each axis", size)
    return size


def _resampled(x: Data, size: Sequence[int], method: Method, align: bool = False, half: bool = False) -> Data:
    grids = {axis: Grid(x.shape[axis], new, align, half) for axis, new in zip((-3, -2), size, strict=True)}
    if method is None:
        return x[..., _taps.nearest(grids[-3])[:, None], _taps.nearest(grids[-2]), :]
    dtype = jnp.result_type(x.dtype, float)
    x = x.astype(wide_dtype(dtype))
    for axis, grid in grids.items():
        places, weights = method(grid)
        weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (-1 - axis))
        x = (jnp.where(weights == 0, 0, jnp.take(x, places, axis)) * weights).sum(axis)
    return x.astype(dtype)


def _resize(call: Call, method: Method) -> Data:
    align, half = call.flag(0), call.flag(1) and method is not _taps.area
    call.require(not (align and half), "bargs must not ask for both alignCorners and halfPixel", call.bargs)
    return _resampled(call["x"], _size(call), method, align, half)


def _resize_images(call: Call) -> Data:
    number = call.single("method") if "method" in call else call.iarg(0 if "size" in call else 2, "the method", 0)
    call.require(0 <= number < len(_METHODS), "the method must be from 0 to 3", number)
    return _resampled(call["x"], _size(call, call.flag(1)), _METHODS[number], call.flag(0))


def _image_resize(call: Call) -> Data:
    number, antialias, size = call.choice(0, "the method", 8), call.flag(1), _size(call, call.flag(0))
    if number in _KERNELS and (antialias or number >= len(_METHODS)):
        return _resampled(call["x"], size, lambda grid: _taps.filtered(grid, *_KERNELS[number], antialias), half=True)
    return _resampled(call["x"], size, _METHODS[number], half=_METHODS[number] is not _taps.area)


def _crop_and_resize(call: Call) -> Array:
    sizes = call.sizes(x="batch height width channels", boxes="boxes 4", indices="boxes")
    x, boxes, nearest = call["x"], call["boxes"], call.choice(0, "the method")
    images, inside, taps = call.indices("indices", sizes["batch"]), [], []
    for axis, (old, new) in enumerate(zip(x.shape[1:3], _size(call), strict=True)):
        start, end = boxes[:, axis, None], boxes[:, axis + 2, None]
        along = np.linspace(0, 1, new, dtype=x.dtype) if new > 1 else 0.5
        at = jnp.expand_dims((start + (end - start) * along) * (old - 1), 2 - axis)
        inside.append((at >= 0) & (at <= old - 1))
        at = jnp.where(inside[-1], at, 0)
        low = jnp.floor(at + 0.5 * nearest)
        taps.append([(low, 1)] if nearest else [(low, 1 - (at - low)), (jnp.minimum(low + 1, old - 1), at - low)])
    total = sum(
        x[images[:, None, None], rows.astype(int), columns.astype(int)] * jnp.expand_dims(u * v, -1)
        for rows, u in taps[0]
        for columns, v in taps[1]
    )
    return jnp.where((inside[0] & inside[1])[..., None], total, call.targ(0, "the fill", 0.0))


def _upsample(call: Call, rank: int) -> Data:
    """The gradient op has no factors among its iargs, so they come from the shapes."""
    first = call.choice(0 if call.is_bp else rank, "channelsFirst")
    x = _sliding.channels_last(call, "x", rank, not first)
    if call.is_bp:
        grown = _sliding.channels_last(call, "grad", rank, not first).shape
        factors = tuple(max(grown[axis] // max(x.shape[axis], 1), 1) for axis in range(1, rank + 1))
    else:
        factors = _sliding.numbers(call, 0, rank, "a factor")
    for axis, factor in enumerate(factors, 1):
        x = jnp.repeat(x, factor, axis)
    return _sliding.restored(jnp.asarray(x), not first)


def _upsampling(rank: int, *synonyms: str) -> tuple[Composite, Composite]:
    about, flag = f"Repeat each element along {rank} spatial axes.", "[channelsFirst = 0]"
    decode = functools.partial(_upsample, rank=rank)
    forward = Composite(f"upsampling{rank}d", about, decode, "x", f"iargs: {rank} factors, {flag}", synonyms)
    return forward.with_vjp(arguments=f"iargs: {flag}", synonyms=tuple(f"{name}_bp" for name in synonyms))


def _row(name: str, how: str, decode: Callable[[Call], Data], inputs: str, arguments: str) -> Composite:
    about = f"Resize ([batch], height, width, channels) {how}."
    return Composite(name, about, decode, inputs, arguments, dtypes=NUMERIC, concrete=("size", "method"))


_NUMBERED = "0 bilinear, 1 nearest, 2 bicubic, 3 area"

ENTRIES = (
    *_upsampling(2, "upsampling"),
    *_upsampling(3),
    *(
        _row(
            f"resize_{name}",
            how,
            functools.partial(_resize, method=method),
            "x, [size]",
            "iargs: [height, width]; bargs: [alignCorners]" + ", [halfPixel]" * (method is not _taps.area),
        )
        for name, how, method in zip(
            ("bilinear", "nearest_neighbor", "bicubic", "area"),
            ("linearly", "to the nearest pixel", "with Keys' cubic kernel", "by the area of overlap"),
            _METHODS,
            strict=True,
        )
    ),
    _row(
        "resize_images",
        "as TensorFlow 1 does",
        _resize_images,
        "x, [size], [method]",
        f"iargs: [height, width], [method ({_NUMBERED})]; bargs: [alignCorners], [keepAspect]",
    ),
    _row(
        "image_resize",
        "with centres at half pixels, as TensorFlow 2 does",
        _image_resize,
        "x, size",
        f"iargs: [method ({_NUMBERED}, 4 Gaussian, 5 Lanczos 3, 6 Lanczos 5, 7 Mitchell)]; "
        "bargs: [keepAspect], [antialias]",
    ),
    Composite(
        "crop_and_resize",
        "Cut boxes (y1, x1, y2, x2), from 0 to 1, out of the images that the indices name, and resize them.",
        _crop_and_resize,
        "x, boxes, indices, size",
        "iargs: [method (0 bilinear, 1 nearest)]; targs: [fill = 0]",
        floats=True,
        concrete=("size",),
        discrete=("indices",),
    ),
)
