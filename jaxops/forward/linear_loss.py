"""The kernel of a linear layer and its cross-entropy, which meets the logits a few classes at a time.

The axes are lower-case letters for the rows, D for the features, and U and V for the classes. U takes any sharding, and
only V is cut. In a product they are one axis, C, since XLA would transpose an operand to merge them.
"""

import dataclasses
import math
import string
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._numerics import tiles
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.tiles import Cut, Tile
from jaxops.forward.loss import Row, at_label, count_left, in_range, other_terms, shortfalls

T = TypeVar("T")


class Tiling(NamedTuple):
    """The logits in a tile, and whether the gradient of `w` is put together in float32 or wider."""

    logits: int
    wide: bool


# To update a tile of a half precision array, XLA's CPU backend converts all of it.
TILING = ByBackend(cpu=Tiling(2**20, wide=True), accelerator=Tiling(2**27, wide=False))
# A matrix product needs this many to run at full speed, however many rows there are.
_FEWEST_CLASSES = 512


@dataclasses.dataclass(frozen=True)
class Options:
    smoothing: float
    cap: float | None
    transposed: bool


class Head:
    """One call, with its arrays in the axes above."""

    def __init__(self, x: Array, w: Array, labels: Array, bias: Array | None, options: Options, tiling: Tiling) -> None:
        self.options, self.dtype, self.classes = options, jnp.result_type(x, w), w.shape[not options.transposed]
        self.rows = string.ascii_lowercase[: labels.ndim]
        self.weights, self.merged = ("UVD", "CD") if options.transposed else ("DUV", "DC")
        u, v = tiles.by_device(self.classes)
        self.w, self.shape = w, (u, v, x.shape[-1]) if options.transposed else (x.shape[-1], u, v)
        self.bias = None if bias is None else bias.reshape(u, v)
        labels = in_range(labels, self.classes)[..., None, None]
        self.present, self.x = labels >= 0, jnp.where(labels[..., 0] >= 0, x, 0)
        self.unknown = labels == self.classes
        # The label's place along V, which is out of range but in its own part of U.
        self.places = labels - lax.iota(jnp.int32, u)[:, None] * v
        wanted = tiling.logits // max(labels.size, 1) if is_known(labels.size) else 0
        self.cut = Cut.even(v, math.ceil(max(wanted, _FEWEST_CLASSES) / u))

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, wide_dtype(self.dtype)), self.x)

    def over_classes(self, step: Callable[[Tile, T], T], state: T) -> T:
        return tiles.loop(self.cut.runs, lambda index, state: step(Tile(V=self.cut.span(index)), state), state)

    def columns(self, tile: Tile) -> Array:
        """A tile of `w`, with 0 for a class that is ruled out. XLA's CPU backend would copy `w` to reshape it once."""
        start, w = self.weights.index("U"), tile.of(self.w.reshape(self.shape), self.weights)
        if self.bias is not None:
            w = jnp.where(jnp.expand_dims(tile.of(self.bias, "UV"), self.weights.index("D")) == -jnp.inf, 0, w)
        return lax.collapse(w, start, start + 2)

    def separated(self, x: Array, axes: str) -> Array:
        """The result of a product, with U and V in place of C."""
        axis = axes.index("C")
        return x.reshape(*x.shape[:axis], self.places.shape[-2], self.cut.size, *x.shape[axis + 1 :])

    def product(self, x: Array, columns: Array) -> Array:
        flat = tiles.product(f"{self.rows}D,{self.merged}->{self.rows}C", x, columns, self.dtype)
        return self.separated(flat, f"{self.rows}C")

    def logits(self, tile: Tile) -> tuple[Array, Array | None]:
        """The logits, and their slopes under the cap. Those that the tile before has dealt with are -inf."""
        logits, cap, slope = self.product(self.x, self.columns(tile)), self.options.cap, None
        bias = None if self.bias is None else tile.of(self.bias, "UV").astype(logits.dtype)
        logits = logits if bias is None else logits + bias
        if cap is not None:
            bent = jnp.tanh(logits * (1 / cap))
            logits, slope = jnp.where(logits == -jnp.inf, logits, bent * cap), (1 - bent) * (1 + bent)
        return self.fresh(tile, logits, -jnp.inf), slope

    def fresh(self, tile: Tile, x: Array, otherwise: float) -> Array:
        if not self.cut.overlaps():
            return x
        return jnp.where(tile["V"].places() >= tile["V"].fresh, x, otherwise)


class _Running(NamedTuple):
    """The parts of a `Row` over the classes so far, and the sum of their `shortfalls` if they are smoothed."""

    peak: Array
    own: Array
    others: Array
    left: Array
    shortfall: Array


def _losses(
    x: Array, w: Array, labels: Array, bias: Array | None, options: Options, tiling: Tiling
) -> tuple[Array, Row]:
    """The losses and the row, which keep the axes U and V at size 1."""
    head, axes, smoothing = Head(x, w, labels, bias, options, tiling), (-2, -1), options.smoothing
    zeros = head.zeros(head.present.shape)
    weight = smoothing / jnp.asarray(head.classes, zeros.dtype)

    def step(tile: Tile, state: _Running) -> _Running:
        before, own, others, left, shortfall = state
        (logits, _), span = head.logits(tile), tile["V"]
        peak = jnp.maximum(before, lax.stop_gradient(logits).max(axes, keepdims=True))
        terms = other_terms(logits, peak, span.places() == head.places, head.present)
        inside = (head.places >= span.fresh) & (head.places < span.start + span.size)
        own += jnp.where(inside, at_label(logits, head.places - span.start), 0).sum(-2, keepdims=True)
        if smoothing:
            shortfall += shortfalls(before, peak, weight * left) + shortfalls(logits, peak, weight).sum(
                axes, keepdims=True
            )
            left += count_left(logits, axes)
        return _Running(peak, own, others * exp_below(before, peak) + terms.sum(axes, keepdims=True), left, shortfall)

    start = _Running(zeros - jnp.inf, zeros, zeros, zeros.astype(jnp.int32), zeros)
    peak, own, others, left, shortfall = head.over_classes(step, start)
    peak, own, others = (jnp.where(head.present, x, 0) for x in (peak, own, jnp.where(head.unknown, jnp.nan, others)))
    row = Row(peak, own, others, head.present, jnp.maximum(left, 1).astype(zeros.dtype) if smoothing else None)
    return row.loss(smoothing, None if row.left is None else shortfall * (head.classes / row.left)), row


def linear_cross_entropy(
    x: Array, w: Array, labels: Array, bias: Array | None, *, options: Options
) -> tuple[Array, Row]:
    return TILING.apply(partial(_losses, x, w, labels, bias, options))


def summary(*arrays: Array, options: Options) -> Row:
    return linear_cross_entropy(*arrays, options=options)[1]
