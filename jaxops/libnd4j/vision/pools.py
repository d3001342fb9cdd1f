"""Pools, in libnd4j's two layouts."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.convert import Data
from jaxops._core.dtypes import NUMERIC
from jaxops._numerics import ties
from jaxops._numerics.windows import Window
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.vision import _sliding
from jaxops.ops.gather import take_along_axis
from jaxops.ops.pool import avg_pool, pnorm_pool

Pool = Callable[[Call, Data, Window], Array]


def _first_maximum(x: Data, window: Window) -> tuple[Array, Array]:
    """The maximum of each window, and its flat place among the spatial axes; 0 and their size for padding alone.

    The public max_pool shares the gradient of a tie. libnd4j gives it to the first, which is what a gather does.
    """

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (u, i), (v, j) = a, b
        wins = (u > v) | ((u != u) & (v == v)) | (((u == v) | (u != u)) & (i < j))
        return lax.select(wins, u, v), lax.select(wins, i, j)

    batch, *lengths, channels = x.shape
    count, steps = math.prod(lengths), _sliding.options(window)
    _, places = lax.reduce_window(
        (lax.stop_gradient(x), jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32).reshape(*lengths, 1), x.shape)),
        (np.array(ties.identity(x.dtype, largest=True), x.dtype), np.int32(count)),
        better,
        (1, *(slide.size for slide in window.slides), 1),
        (1, *steps["strides"], 1),
        ((0, 0), *steps["padding"], (0, 0)),
        window_dilation=(1, *steps["dilation"], 1),
    )
    flat = places.reshape(batch, math.prod(window.outputs), channels)
    return take_along_axis(x.reshape(batch, count, channels), flat, 1).reshape(places.shape), places


def _maximum(call: Call, x: Data, window: Window) -> Array:
    return _first_maximum(x, window)[0]


def _average(call: Call, x: Data, window: Window) -> Array:
    sizes, divisor = [slide.size for slide in window.slides], call.iarg(4 * len(window.slides) + 1, "the divisor")
    mean = avg_pool(x, sizes, count_include_pad=divisor != 0, **_sliding.options(window))
    return mean if divisor in (0, 1) else mean * window.taps


def _norm(call: Call, x: Data, window: Window) -> Array:
    return pnorm_pool(x, [slide.size for slide in window.slides], p=call.count(9, "p"), **_sliding.options(window))


def _pooled(call: Call, rank: int, pool: Pool) -> Array:
    last = call.choice(4 * rank + 2, "the layout")
    x = _sliding.channels_last(call, "x", rank, last)
    return _sliding.restored(pool(call, x, _sliding.fitted(call, _sliding.window(call, x.shape[1:-1]))), last)


def _with_argmax(call: Call) -> list[Array]:
    x = _sliding.channels_last(call, "x", 2, already=False)
    values, places = _first_maximum(x, _sliding.fitted(call, _sliding.window(call, x.shape[1:-1])))
    count = x.shape[1] * x.shape[2]
    places = jnp.where(places < count, places + jnp.arange(x.shape[-1]) * count, -1).astype(int)
    return [_sliding.restored(y, last=False) for y in (values, places)]


_KINDS: dict[Pool, tuple[str, str]] = {
    _maximum: ("Return the maximum of each window; in a tie the first element takes the gradient.", "[unused]"),
    _average: ("Return the mean of each window.", "divisor (0 the taps inside x, 1 all taps, otherwise none)"),
    _norm: ("Return the p-norm of each window.", "p"),
}


def _row(name: str, rank: int, pool: Pool, *synonyms: str) -> Composite:
    about, extra = _KINDS[pool]
    arguments = f"{_sliding.described(rank)}, {extra}, {_sliding.LAYOUT}"
    decode = functools.partial(_pooled, rank=rank, pool=pool)
    return Composite(name, about, decode, "x", arguments, synonyms, NUMERIC, floats=pool is not _maximum)


ENTRIES = (
    *_row("maxpool2d", 2, _maximum, "MaxPool2D", "MaxPool", "maxpool").with_vjp(
        synonyms=("MaxPool2D_bp", "MaxPool_bp")
    ),
    *_row("maxpool3dnew", 3, _maximum).with_vjp(),
    *_row("avgpool2d", 2, _average, "AvgPool2D", "AvgPool", "avgpool").with_vjp(),
    *_row("avgpool3dnew", 3, _average).with_vjp(),
    *_row("pnormpool2d", 2, _norm, "PnormPool2D", "PnormPool", "pnormpool").with_vjp(),
    Composite(
        "max_pool_with_argmax",
        "Return maxpool2d of x, channels first, and where each maximum lies in its flattened example.",
        _with_argmax,
        "x",
        _sliding.described(2),
        dtypes=NUMERIC,
    ),
)
