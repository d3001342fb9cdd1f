"""Pooling kernels."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend, apart, shortcut
from jaxops._numerics import powers
from jaxops._numerics.ties import identity
from jaxops._numerics.windows import Slide, Window

# A CPU runs `reduce_window` several times slower than one elementwise expression of the taps.
BY_TAPS = ByBackend(cpu=True, accelerator=False)

Combine = Callable[[Array, Array], Array]


def stages(window: Window) -> list[Window]:
    """A small window as it is, and a large one as a window along each axis in turn."""
    if window.is_small():
        return [window]
    done, waiting = [Slide(size, 1) for size in window.outputs], [Slide(slide.length, 1) for slide in window.slides]
    return [Window((*done[:i], slide, *waiting[i + 1 :])) for i, slide in enumerate(window.slides)]


def reduce_window(window: Window, combine: Combine, x: Array, fill: float | np.integer) -> Array:
    slides = [*[Slide(1, 1)] * window.axes(x).start, *window.slides, Slide(1, 1)]
    _, sizes, strides, dilations, lows, highs = zip(*slides, strict=True)
    padding = list(zip(lows, highs, strict=True))
    return lax.reduce_window(x, np.asarray(fill, x.dtype), combine, sizes, strides, padding, None, dilations)


def _fold(window: Window, combine: Combine, x: Array, fill: float | np.integer) -> Array:
    """Combine the elements of each window, in any order. Padding holds `fill`, the identity of `combine`."""

    def step(x: Array, stage: Window) -> Array:
        if not stage.is_small() or 0 in stage.outputs:
            return reduce_window(stage, _larger if combine is lax.max else combine, x, fill)
        return reduce(combine, map(stage.reader(x, fill), np.ndindex(*(slide.size for slide in stage.slides))))

    return BY_TAPS.apply(
        lambda own: reduce(step, stages(window), x) if own else reduce_window(window, combine, x, fill)
    )


def _larger(a: Array, b: Array) -> Array:
    """`lax.max` in disguise, for XLA's CPU backend hands its reductions to a library that overlooks NaN."""
    return lax.select((a > b) | (a != a), a, b)


def max_pool(x: Array, *, window: Window) -> Array:
    def largest(x: Array) -> Array:
        found = _fold(window, lax.max, x, identity(x.dtype, largest=True))
        return jnp.where(window.inside() == 0, jnp.zeros((), x.dtype), found)

    return apart(largest, x)


def divisor(window: Window, dtype: np.dtype, *, count_include_pad: bool) -> Array:
    return jnp.asarray(window.taps, dtype) if count_include_pad else jnp.maximum(window.inside(), 1).astype(dtype)


def avg_pool(x: Array, *, window: Window, count_include_pad: bool) -> Array:
    return _fold(window, lax.add, x, 0) / divisor(window, x.dtype, count_include_pad=count_include_pad)


def pnorm_pool(x: Array, *, window: Window, p: float) -> Array:
    def plain() -> Array:
        return powers.root(_fold(window, lax.add, powers.power(x, p), 0), p)

    def careful() -> Array:
        peak = _fold(window, lax.max, abs(x), 0)
        return peak * powers.root(window.summed(lambda _, seen: powers.power(powers.ratio(seen, peak), p), x), p)

    info = jnp.finfo(x.dtype)
    # Halving and doubling leaves room for the rounding of the bounds, which a large p would magnify.
    low, high = 2 * float(info.tiny) ** (1 / p), (float(info.max) / window.taps) ** (1 / p) / 2
    return shortcut((x == 0) | ((abs(x) > low) & (abs(x) < high)), plain, careful)
