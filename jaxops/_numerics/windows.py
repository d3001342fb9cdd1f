"""A window that slides over arrays of shape (..., places..., channels), as in a pool or a convolution.

Each place of the window is a tap. Going forward, a tap is a strided slice of the padded input. Going back, each input
looks up the few windows that cover it. Both are elementwise, so XLA fuses them, and nothing is scattered.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jaxops._core.backend import ByBackend
from jaxops._core.sharding import vary_like
from jaxops._numerics import carries, meshes, tiles
from jaxops._numerics.basics import take_clamped
from jaxops._numerics.blocks import is_known, pad
from jaxops._numerics.indexing import trailing

T = TypeVar("T")
# For each spatial axis, a number or, inside a loop, a traced one.
Offsets = Sequence[int] | Array

# Up to this many terms are written out, and this many along one axis. More would compile slowly, and go in a loop.
_UNROLLED, _UNROLLED_ALONG = 49, 16
_TERMS_IN_A_STEP = 8
# A padded copy of the input costs less than padding each tap, if the taps read an element more often than this.
_READS = 3
# Without a barrier, a CPU would read one term from an array itself, and so keep that beside its padded copy. An
# accelerator then needs no copy.
_STORES_PADDED = ByBackend(cpu=True, accelerator=False)


class Slide(NamedTuple):
    """How the window moves along one axis of the input. A negative padding, `low` or `high`, crops that."""

    length: int
    size: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return max_dim((self.low + self.length + self.high - self.extent) // self.stride + 1, 0)

    def inside(self) -> Array:
        """For each window, how many of its taps lie in the input."""
        start = lax.iota(jnp.int32, self.outputs) * self.stride - self.low
        first, end = (jnp.clip(-((start - edge) // self.dilation), 0, self.size) for edge in (0, self.length))
        return end - first

    def without_overlap(self) -> "Slide":
        """If there is only one window, as in a global pool, the same with a stride that leaves each input one lag."""
        alone = is_known(*self) and self.outputs == 1
        return self._replace(stride=self.low + self.length + self.high) if alone else self

    def lags(self) -> list[int]:
        """The padded input is in blocks of one stride. These are the blocks that a window reaches, from its first."""
        return sorted({tap * self.dilation // self.stride for tap in range(self.size)})

    def covered(self, lag: int | Array) -> Array:
        """For each input, whether it is a tap of the window that starts `lag` blocks before its own."""
        place = lax.iota(jnp.int32, self.length) + self.low
        window, offset = place // self.stride - lag, place % self.stride + lag * self.stride
        return (window >= 0) & (window < self.outputs) & (offset < self.extent) & (offset % self.dilation == 0)

    def blocks(self) -> tuple[int, int]:
        """The first block that holds an input, and how many do."""
        first = self.low // self.stride if is_known(self.low) else 0
        return first, (self.low + self.length - 1) // self.stride + 1 - first


class Window(NamedTuple):
    """A slide for each spatial axis. Those are the last axes but one of every array."""

    slides: tuple[Slide, ...]

    @property
    def taps(self) -> int:
        return math.prod(slide.size for slide in self.slides)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(slide.outputs for slide in self.slides)

    def number(self, tap: Offsets) -> int | Array:
        """The place of a tap among all, in C order."""
        sizes = [slide.size for slide in self.slides]
        return sum(index * math.prod(sizes[axis + 1 :]) for axis, index in enumerate(tap))

    def is_known(self) -> bool:
        return is_known(*itertools.chain(*self.slides))

    def is_long(self) -> bool:
        return self.taps > carries.LONG

    def is_small(self) -> bool:
        return _are_few([slide.size for slide in self.slides])

    def axes(self, x: Array) -> range:
        return range(x.ndim - 1 - len(self.slides), x.ndim - 1)

    def across(self, vectors: Sequence[Array]) -> list[Array]:
        """A vector for each spatial axis, shaped to broadcast along it."""
        return [trailing(vector, len(vectors) + 1 - i) for i, vector in enumerate(vectors)]

    def inside(self) -> Array:
        """For each window, how many of its taps lie in the input."""
        return math.prod(self.across([slide.inside() for slide in self.slides]), start=jnp.int32(1))

    def padded(self, x: Array, fill: float | np.integer) -> Array:
        widths = [(0, 0, 0)] * self.axes(x).start + [(slide.low, slide.high, 0) for slide in self.slides] + [(0, 0, 0)]
        return lax.pad(x, jnp.asarray(fill, x.dtype), widths)

    def reader(self, x: Array, fill: float | np.integer) -> Callable[[Offsets], Array]:
        """A function that gives what a tap sees in all the windows. In the padding it sees `fill`."""

        def from_padded(tap: Offsets) -> Array:
            seen = padded
            for axis, slide, index in zip(self.axes(x), self.slides, tap, strict=True):
                seen = part(seen, axis, index * slide.dilation, (slide.outputs - 1) * slide.stride + 1)
                seen = lax.slice_in_dim(seen, 0, None, slide.stride, axis)
            return seen

        def padded_after(tap: Offsets) -> Array:
            seen, widths = x, [(0, 0, 0)] * x.ndim
            for axis, slide, index in zip(self.axes(x), self.slides, tap, strict=True):
                places = range(int(index) * slide.dilation - slide.low, slide.length, slide.stride)[: slide.outputs]
                before = len(range(places.start, min(places.stop, 0), slide.stride))
                inside = places[before:] or range(0)
                seen = lax.slice_in_dim(seen, inside.start, min(inside.stop, slide.length), slide.stride, axis)
                widths[axis] = (before, slide.outputs - before - len(inside), 0)
            return lax.pad(seen, jnp.asarray(fill, x.dtype), widths)

        if self.is_known() and self.is_small() and self.taps <= _READS * math.prod(s.stride for s in self.slides):
            return padded_after
        padded = self.padded(x, fill) if self.is_small() else meshes.undivided(self.padded(x, fill), *self.axes(x))
        return from_padded

    def over_taps(self, step: Callable[[T, Sequence[Offsets]], T], state: T) -> T:
        """Call `step(state, taps)` with some of the taps at a time, in C order."""
        return _in_runs([range(slide.size) for slide in self.slides], step, state)

    def zeros(self, x: Array, sizes: Sequence[int]) -> Array:
        """Like `x`, but for the sizes of its spatial axes."""
        return vary_like(jnp.zeros((*x.shape[: self.axes(x).start], *sizes, x.shape[-1]), x.dtype), x)

    def summed(self, term: Callable[..., Array], *arrays: Array, fill: float = 0) -> Array:
        """For each window, the sum of `term(tap, *seen)` over its taps, with what the tap sees of each array."""
        zeros, readers = self.zeros(arrays[0], self.outputs), [self.reader(x, fill) for x in arrays]
        taps = [range(slide.size) for slide in self.slides]
        return zeros if 0 in zeros.shape else _sum(taps, lambda tap: term(tap, *(read(tap) for read in readers)), zeros)

    def spread(self, term: Callable[..., Array], *arrays: Array, kernel: Array | None = None) -> Array:
        """For each input, the sum of a term for each window that may cover it.

        `term(covered, *values)` receives whether it does, and that window's element of each of `arrays`. With a
        `kernel` of shape (taps..., channels), the last of the values is the weight of the tap.
        """
        if (simpler := Window(tuple(slide.without_overlap() for slide in self.slides))) != self:
            return simpler.spread(term, *arrays, kernel=kernel)
        zeros = self.zeros(arrays[0], [slide.length for slide in self.slides])
        if 0 in zeros.shape or 0 in self.outputs:
            return zeros
        lags, widths = [slide.lags() for slide in self.slides], [(0, 0, 0)] * zeros.ndim
        for axis, slide, (*_, longest) in zip(self.axes(zeros), self.slides, lags, strict=True):
            first, count = slide.blocks()
            widths[axis] = (longest - first, first + count - slide.outputs, 0)
        copies = [lax.pad(x, jnp.zeros((), x.dtype), widths) for x in arrays]
        if not _are_few(list(map(len, lags))):
            copies = [meshes.undivided(x, *self.axes(x)) for x in copies]
        padded = _STORES_PADDED.apply(lambda stores: list(map(lax.optimization_barrier, copies)) if stores else copies)
        if kernel is not None:
            gaps = [(0, -slide.extent % slide.stride, slide.dilation - 1) for slide in self.slides]
            kernel = lax.pad(kernel, jnp.zeros((), kernel.dtype), [*gaps, (0, 0, 0)])

        def of_windows(x: Array, lag: Offsets) -> Array:
            for axis, slide, (*_, longest), own in zip(self.axes(x), self.slides, lags, lag, strict=True):
                x = _by_input(slide, axis, jnp.expand_dims(part(x, axis, longest - own, slide.blocks()[1]), axis + 1))
            return x

        def of_taps(kernel: Array, lag: Offsets) -> Array:
            for axis, (slide, own) in enumerate(zip(self.slides, lag, strict=True)):
                kernel = part(kernel, axis, own * slide.stride, slide.stride)
                kernel = kernel if slide.stride == 1 else _by_input(slide, axis, jnp.expand_dims(kernel, axis))
            return kernel

        def of_lag(lag: Offsets) -> Array:
            masks = self.across([slide.covered(own) for slide, own in zip(self.slides, lag, strict=True)])
            values = [of_windows(x, lag) for x in padded] + ([] if kernel is None else [of_taps(kernel, lag)])
            return term(math.prod(masks, start=jnp.bool_(True)), *values)

        return _sum(lags, of_lag, zeros)


def _by_input(slide: Slide, axis: int, x: Array) -> Array:
    """Broadcast two axes to the blocks and the places in a block, and join them into that of the inputs."""
    first, count = slide.blocks()
    x = jnp.broadcast_to(x, (*x.shape[:axis], count, slide.stride, *x.shape[axis + 2 :]))
    return part(lax.collapse(x, axis, axis + 2), axis, slide.low - first * slide.stride, slide.length)


def part(x: Array, axis: int, start: int | Array, size: int) -> Array:
    if isinstance(start, Array):
        return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
    if is_known(start, size):
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    return pad(x, axis, -start, start + size - x.shape[axis], 0)  # a slice would need proof that it fits


def _are_few(counts: Sequence[int]) -> bool:
    return math.prod(counts) <= _UNROLLED and max(counts, default=0) <= _UNROLLED_ALONG


def _in_runs(
    choices: Sequence[Sequence[int]],
    step: Callable[[T, Sequence[Offsets]], T],
    state: T,
    loop: Callable[[int, Callable[[Array, T], T], T], T] = tiles.loop,
) -> T:
    """Hand every combination of the choices to `step`: all at once if they are few, and else in a `loop`."""
    offsets = list(itertools.product(*choices))
    if not _are_few([len(choice) for choice in choices]):
        looped = len(offsets) - len(offsets) % _TERMS_IN_A_STEP
        runs = jnp.asarray(np.array(offsets[:looped], np.int32).reshape(-1, _TERMS_IN_A_STEP, len(choices)))
        state, offsets = (
            loop(len(runs), lambda i, state: step(state, list(take_clamped(runs, i))), state),
            offsets[looped:],
        )
    return step(state, offsets) if offsets else state


def _sum(choices: Sequence[Sequence[int]], term: Callable[[Offsets], Array], zeros: Array) -> Array:
    """The sum of a term for every combination of the choices."""
    return _in_runs(choices, lambda total, some: total + reduce(jnp.add, map(term, some)), zeros, carries.summed)
