"""Pooling kernels."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, apart, shortcut
from jaxops._numerics import indexing, means, meshes, powers
from jaxops._numerics.basics import iota
from jaxops._numerics.blocks import cut, is_known, pad
from jaxops._numerics.carries import LONG
from jaxops._numerics.crowds import RUN
from jaxops._numerics.ties import identity
from jaxops._numerics.windows import Offsets, Slide, Window, part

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


def _long_sum(x: Array, axis: int, size: int, stride: int, dilation: int, count: int) -> Array:
    """The sums of `count` windows along one axis, which has no padding, as sums of the sums of blocks of their taps."""
    extent = (size - 1) * dilation + 1
    x = part(x, axis, 0, (count - 1) * stride + extent)
    if size <= LONG:
        sizes, strides, dilations = ([n if i == axis else 1 for i in range(x.ndim)] for n in (size, stride, dilation))
        return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, sizes, strides, "VALID", None, dilations)
    if count == 1:
        return lax.slice_in_dim(x, 0, None, dilation, axis).sum(axis, keepdims=True)
    if extent == stride and is_known(count):
        return lax.slice_in_dim(cut(x, axis, stride, 0), 0, None, dilation, axis + 1).sum(axis + 1)
    if size <= stride:  # then the taps of all windows are no more than the input
        places = iota(count)[:, None] * stride + iota(size)[None] * dilation
        return indexing.read(x, places[..., None], axis=axis).sum(axis + 1)
    steps = max(RUN // stride, 1)
    block, gap = steps * stride, steps * dilation
    whole, rest = divmod(size, block)
    blocks = _long_sum(x, axis, block, stride, dilation, count + (whole - 1) * gap)
    total = _long_sum(blocks, axis, whole, 1, gap, count)
    tail = pad(x, axis, -whole * block * dilation, 0, 0)
    return total + _long_sum(tail, axis, rest, stride, dilation, count) if rest else total


def _sum(window: Window, x: Array) -> Array:
    if not window.is_long() or 0 in (*window.outputs, *x.shape):
        return _fold(window, lax.add, x, 0)
    x = window.padded(x, 0)
    for axis, slide in zip(window.axes(x), window.slides, strict=True):
        x = _long_sum(x, axis, slide.size, slide.stride, slide.dilation, slide.outputs)
    return x


def _larger(a: Array, b: Array) -> Array:
    """`lax.max` in disguise, for XLA's CPU backend hands its reductions to a library that overlooks NaN."""
    return lax.select((a > b) | (a != a), a, b)


def max_pool(x: Array, *, window: Window) -> Array:
    def largest(x: Array) -> Array:
        found = _fold(window, lax.max, x, identity(x.dtype, largest=True))
        return jnp.where(window.inside() == 0, jnp.zeros((), x.dtype), found)

    return apart(largest, x)


def winners(x: Array, *, window: Window) -> Array:
    """For each window, the number of the tap that holds its first maximum, or -1 if all hold -inf.

    The comparison is that of `lax`, so a NaN displaces the winner so far, and the next tap displaces the NaN.
    """
    lowest, dtype = identity(x.dtype, largest=True), jnp.int8 if window.taps <= 2**7 else jnp.int32

    def search(x: Array) -> Array:
        def step(state: tuple[Array, Array], taps: Sequence[Offsets]) -> tuple[Array, Array]:
            best, winner = state
            for tap in taps:
                stays = best >= (seen := read(tap))
                best, winner = jnp.where(stays, best, seen), jnp.where(stays, winner, dtype(window.number(tap)))
            return best, winner

        zeros = window.zeros(x, window.outputs)
        if 0 in zeros.shape:
            return zeros.astype(dtype)
        read = window.reader(x, lowest)
        return window.over_taps(step, (jnp.full_like(zeros, lowest), jnp.full_like(zeros, -1, dtype)))[1]

    return apart(search, lax.stop_gradient(x))


def first_max_pool(x: Array, *, window: Window) -> tuple[Array, Array]:
    return max_pool(x, window=window), winners(x, window=window)


def divisors(window: Window, dtype: np.dtype, divisor: int | None) -> Array:
    """Without a `divisor`, each window's sum is divided by how many elements it holds."""
    return jnp.maximum(window.inside(), 1).astype(dtype) if divisor is None else jnp.asarray(float(divisor), dtype)


def avg_pool(x: Array, *, window: Window, divisor: int | None) -> Array:
    def sizes(x: Array) -> Array:
        return divisors(window, x.dtype, divisor)

    def small(x: Array) -> Array:
        if not window.is_small() or 0 in window.outputs:
            return _sum(window, means.shrunk(x))
        taps = map(window.reader(x, 0), np.ndindex(*(slide.size for slide in window.slides)))
        return reduce(lax.add, map(means.shrunk, taps))

    def plain(x: Array) -> Array:
        return _sum(window, x) / sizes(x)

    def in_place(x: Array) -> Array:
        """A loop of one step after an overflow, and else of none. A branch would copy the result."""

        def again(index: Array, mean: Array) -> Array:
            # Without the barrier, XLA would take the second sum out of the loop.
            _, terms = lax.optimization_barrier((index, x))
            return jnp.where(jnp.isfinite(mean), mean, small(terms) / means.shrunk(sizes(x)))

        mean = plain(x)
        return lax.fori_loop(jnp.int32(0), jnp.int32(~jnp.isfinite(mean.sum())), again, mean)

    def careful(x: Array) -> Array:
        def run(own: bool) -> Array:
            if not own:
                return means.either(_sum(window, x), small(x), sizes(x))
            return means.quotient(_sum(window, x), lambda: small(x), sizes(x)) if meshes.is_shared(x) else in_place(x)

        return BY_TAPS.apply(run)

    return plain(x) if divisor == 1 else with_derivatives_of(plain, careful)(x)


def pnorm_pool(x: Array, *, window: Window, p: float) -> Array:
    def plain() -> Array:
        return powers.root(_sum(window, powers.power(x, p)), p)

    def careful() -> Array:
        peak = _fold(window, lax.max, abs(x), 0)
        return peak * powers.root(window.summed(lambda _, seen: powers.power(powers.ratio(seen, peak), p), x), p)

    info = jnp.finfo(x.dtype)
    # Halving and doubling leaves room for the rounding of the bounds, which a large p would magnify.
    low, high = 2 * float(info.tiny) ** (1 / p), (float(info.max) / window.taps) ** (1 / p) / 2
    return shortcut((x == 0) | ((abs(x) > low) & (abs(x) < high)), plain, careful)
