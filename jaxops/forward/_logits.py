"""The logits of a linear layer, a tile at a time, and the products that they take part in.

The axes are lower-case letters for the rows, D for the features, and U and V for the classes. If the kernel has whole
arrays on a mesh, U takes any sharding, and only V is cut. In a product they are one axis, C, since XLA would transpose
an operand to merge them.
"""

import copy
import dataclasses
import string
from collections.abc import Callable
from typing import Literal, NamedTuple, Self, TypeVar, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._core.shards import Axes, Shard, batch_letters
from jaxops._numerics import tile_products, tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known, pad
from jaxops._numerics.exponentials import below
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Cut, Span, Tile
from jaxops.forward.loss import Row, at_label

T = TypeVar("T")


class Tiling(NamedTuple):
    """How a backend works.

    Attributes:
        logits: The fewest and the most in a tile. Between them, a tile is an eighth of all.
        rows: The fewest and the most in a run of rows that meets all the classes, if there are to be such runs.
        stored: The rows in a run whose logits are stored. Fewer would not pay for adding to the gradient of `w`.
        half: Whether it computes in half precision. XLA's CPU backend is slower in that, and converts whole arrays.
    """

    logits: tuple[int, int]
    rows: tuple[int, int] | None
    stored: int
    half: bool


TILING = ByBackend(
    cpu=Tiling((2**20, 2**20), None, 256, half=False), accelerator=Tiling((2**24, 2**28), (512, 2048), 2048, half=True)
)
# A matrix product needs this many to run at full speed, however many rows there are.
_FEWEST_CLASSES = 512
# A CPU keeps a tile of `w` and one of its gradient in its cache up to this size.
_MOST_WEIGHTS = 2**19
# With so few features, a run's whole gradient of `w` is small beside its logits, and cheaper than cutting them up.
_NARROW = 128
# A GPU's products take twice as long unless the classes are a multiple of the first, and are fastest with the second.
_ALIGNED, _BEST_ALIGNED = 8, 128
# The term of a logit this far below the peak is 0, in float64 too.
_DEEPEST = 1000


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a call.

    Attributes:
        reduced: How many last axes of the labels the result is a sum over.
        with_mean: Whether anything needs the mean of each row's logits.
        with_statistics: Whether a loss comes with the statistics of its rows.
    """

    transposed: bool
    precision: lax.PrecisionLike
    reduce: Literal["sum", "mean"] | None = None
    reduced: int = 0
    smoothing: float = 0.0
    cap: float | None = None
    z_loss: float = 0.0
    temperature: float = 1.0
    with_mean: bool = False
    with_statistics: bool = False


class Inputs(NamedTuple):
    """The labels are -1 for padding, and the number of classes for one that is too large."""

    x: Array
    w: Array
    labels: Array
    bias: Array | None


class Gradients(NamedTuple):
    x: Array | None = None
    w: Array | None = None
    bias: Array | None = None


def letters(inputs: Inputs, options: Options, features: str = "d") -> tuple[str, Tree]:
    """For `by_shard`, those of the rows and of the floats."""
    rows = batch_letters(inputs.labels.ndim)
    return rows, Gradients._make((rows + features, f"c{features}" if options.transposed else f"{features}c", "c"))


def axes(inputs: Inputs, options: Options, others: Tree, results: Tree, *, summed: bool = False) -> Axes:
    """The rows and the classes may be split. A weight that is split along its features is gathered once."""
    rows, floats = letters(inputs, options)
    return Axes((Inputs._make((floats.x, floats.w, rows, floats.bias)), *others), results, (*rows, "c"), summed)


def padding(classes: int) -> int:
    """How many an accelerator adds to so many classes."""
    if not is_known(classes) or classes % _ALIGNED == 0:
        return 0
    return -classes % (_BEST_ALIGNED if classes > 16 * _BEST_ALIGNED else _ALIGNED)


class Head:
    """A run of rows with the classes that one device holds, in the axes above.

    Attributes:
        padding: How many classes of zeros `w` and `bias` end in. They are ruled out.
        firsts: The class with which each part of U begins.
        cut: The tiles of V.
        slab: The part of V that they cover, if not all.
        clears: Whether a class that is ruled out has 0 for its column of `w`, which takes a copy of each tile.
    """

    def __init__(self, shard: Shard, inputs: Inputs, options: Options, tiling: Tiling) -> None:
        x, w, labels, bias = inputs
        self.shard, self.options, self.tiling, self.dtype = shard, options, tiling, jnp.result_type(x, w)
        self.operands = self.dtype if tiling.half else wide_dtype(self.dtype)
        own = w.shape[not options.transposed]
        self.classes, self.rows = own * shard.parts("c"), string.ascii_lowercase[: labels.ndim]
        self.weights, self.merged = ("UVD", "CD") if options.transposed else ("DUV", "DC")
        self.padding = padding(own) if tiling.half and shard.devices == shard.parts("c") == 1 else 0
        _, self.w, bias = self.padded(Gradients(w=w, bias=bias))
        u, v = tiles.by_device(own + self.padding, shard.devices)
        self.shape = (u, v, x.shape[-1]) if options.transposed else (x.shape[-1], u, v)
        self.bias = None if bias is None else bias.reshape(u, v)
        labels = labels[..., None, None]
        self.present, self.x = labels >= 0, jnp.where(labels[..., 0] >= 0, x, 0)
        self.unknown = labels == self.classes
        self.firsts = (shard.part("c") * u + lax.iota(jnp.int32, u)[:, None]) * v
        # The label's place along V, which is out of range but in its own part of U.
        self.places = labels - self.firsts
        self.length, self.slab, self.clears = v, cast(Span | None, None), True
        self.cut = Cut.even(v, ceil_div(self.classes_for(tiling.logits), u))

    def padded(self, floats: Gradients) -> Tree:
        return self._lengthened(floats, self.padding)

    def unpadded(self, floats: Gradients) -> Gradients:
        return self._lengthened(floats, -self.padding)

    def _lengthened(self, floats: Gradients, count: int) -> Gradients:
        def along(x: Array | None, axis: int) -> Array | None:
            return x if x is None or not count else pad(x, axis, 0, count, 0)

        return Gradients(floats.x, along(floats.w, self.merged.index("C")), along(floats.bias, 0))

    def classes_for(self, logits: tuple[int, int]) -> int:
        """How many classes give a tile between the fewest and the most logits."""
        rows, features = self.present.size, self.x.shape[-1]
        if not is_known(rows):
            return _FEWEST_CLASSES
        wanted = tiles.part_of(rows * self.length * self.places.shape[-2], 8, logits) // max(rows, 1)
        if not self.tiling.half and is_known(features):
            wanted = min(wanted, _MOST_WEIGHTS // max(features, 1))
        return max(wanted, _FEWEST_CLASSES)

    def but(self, **changes: object) -> Self:
        vars(changed := copy.copy(self)).update(changes)
        return changed

    def in_largest_tiles(self) -> Self:
        """For a run of rows, which is only a part of the work already."""
        return self.but(cut=Cut.even(self.length, self.classes_for((self.tiling.logits[1],) * 2)))

    def is_narrow(self) -> bool:
        return is_known(features := self.x.shape[-1]) and features <= _NARROW

    def whole(self) -> Tile:
        return Tile(V=Span(0, self.length, 0))

    def in_one_tile(self) -> Self:
        return self.but(cut=Cut(self.length, self.length))

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, wide_dtype(self.dtype)), self.x)

    def over_classes(self, step: Callable[[Array, Tile, T], T], state: T) -> T:
        """Take a step for each tile. Its axis S is V, counted from the start of the slab."""

        def tile(span: Span) -> Tile:
            if (slab := self.slab) is None:
                return Tile(V=span)
            return Tile(
                S=span, V=Span(slab.start + span.start, span.size, jnp.maximum(slab.start + span.fresh, slab.fresh))
            )

        return tiles.loop(self.cut.runs, lambda i, state: step(i, tile(self.cut.span(i)), state), state)

    def columns(self, tile: Tile) -> Array:
        """A tile of `w`, with 0 for a class that is ruled out if the head `clears` those.

        Outside the loop, XLA's CPU backend would copy `w` to reshape it, or convert all of it from bfloat16.
        """
        w, start = self.w, self.weights.index("U")
        if w.dtype == jnp.bfloat16 and not self.tiling.half:
            w, _ = lax.optimization_barrier((w, tile["V"].start))
        w = tile.of(w.reshape(self.shape), self.weights)
        if self.bias is not None and self.clears:
            w = jnp.where(jnp.expand_dims(tile.of(self.bias, "UV"), self.weights.index("D")) == -jnp.inf, 0, w)
        return lax.collapse(w, start, start + 2)

    def sum_of_columns(self, tile: Tile) -> Array:
        columns = jnp.moveaxis(self.columns(tile), self.merged.index("D"), 0).astype(wide_dtype(self.dtype))
        return self.fresh(tile, self.separated(columns, "DC"), 0).sum((-2, -1))

    def label_columns(self) -> Array:
        """The column of each row's label; or 0 if that is ruled out, or with another device."""
        axis, places = self.merged.index("C"), self.places[..., 0, 0]
        present = (places >= 0) & (places < self.w.shape[axis])
        if self.bias is not None:
            present &= self.bias.ravel().take(places, mode="clip") != -jnp.inf
        # XLA would transpose all of `w` to take whole columns from it.
        features, classes = lax.iota(jnp.int32, self.x.shape[-1]), jnp.where(present, places, 0)
        columns = self.w[classes] if axis == 0 else self.w[features, classes[..., None]]
        return jnp.where(present[..., None], columns, 0).astype(wide_dtype(self.dtype))

    def separated(self, x: Array, axes: str) -> Array:
        """The result of a product, with U and V in place of C."""
        axis, parts = axes.index("C"), self.places.shape[-2]
        return x.reshape(*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])

    def _product(self, axes: str, a: Array | Bounded, b: Array | Bounded) -> Array:
        return tile_products.product(axes, a, b, self.operands, self.options.precision)

    def product(self, x: Array, columns: Array) -> Array:
        found = self._product(f"{self.rows}D,{self.merged}->{self.rows}C", x, columns)
        if self.tiling.half and self.cut.runs != 1:
            # XLA would fuse the next step into the product, and give it a pass of its own when cuBLAS proves faster.
            found = lax.optimization_barrier(found)
        return self.separated(found, f"{self.rows}C")

    def to_features(self, slopes: Array, bound: Array | float, tile: Tile) -> Array:
        """For each row, the sum of the tile's columns by these slopes."""
        flat = Bounded(lax.collapse(slopes, -2), bound)
        return self._product(f"{self.rows}C,{self.merged}->{self.rows}D", flat, self.columns(tile))

    def to_columns(self, slopes: Array, bound: Array | float) -> Array:
        """For each class of a tile, the sum of the rows by these slopes."""
        flat = Bounded(lax.collapse(slopes, -2), bound)
        return self.separated(self._product(f"{self.rows}D,{self.rows}C->{self.merged}", self.x, flat), self.merged)

    def logits(self, tile: Tile, products: Array | None = None) -> tuple[Array, Array | float]:
        """The logits, and their slopes under the cap. Those that the tile before has dealt with are -inf.

        The temperature divides the logits, but not their slopes.
        """
        logits, cap = self.product(self.x, self.columns(tile)) if products is None else products, self.options.cap
        if self.bias is not None:
            bias = tile.of(self.bias, "UV").astype(logits.dtype)
            logits = logits + bias if self.clears else jnp.where(bias == -jnp.inf, bias, logits + bias)
        bend: Array | float = 1.0
        if cap is not None:
            bent = jnp.tanh(logits * (1 / cap))
            logits, bend = jnp.where(logits == -jnp.inf, logits, bent * cap), (1 - bent) * (1 + bent)
        logits = logits if self.options.temperature == 1 else logits * (1 / self.options.temperature)
        return self.fresh(tile, self.real(tile, logits, -jnp.inf), -jnp.inf), bend

    def at(self, tile: Tile, x: Array, places: Array) -> Array:
        """What a tile holds at these places along V, or 0 for one that is not its own."""
        span = tile["V"]
        inside = (places >= span.fresh) & (places < span.start + span.size)
        return jnp.where(inside, at_label(x, places - span.start), 0).sum(-2, keepdims=True)

    def fresh(self, tile: Tile, x: Array, otherwise: float) -> Array:
        if self.slab is None and not self.cut.overlaps():
            return x
        return jnp.where(tile["V"].places() >= tile["V"].fresh, x, otherwise)

    def real(self, tile: Tile, x: Array, otherwise: float) -> Array:
        """`x`, but for the classes of the padding."""
        return jnp.where(tile["V"].places() < self.classes, x, otherwise) if self.padding else x

    def terms(self, tile: Tile, logits: Array, peak: Array) -> Array:
        """As `loss.other_terms`, but with no comparison of the logits, whose result XLA would store."""
        wanted = self.present & (tile["V"].places() != self.places)
        # In the axes of the product, the terms can be written over it.
        below_peak = _below(lax.collapse(logits, -2), peak[..., 0])
        return jnp.exp(jnp.where(lax.collapse(wanted, -2), below_peak, -jnp.inf)).reshape(logits.shape)


def _below(logits: Array, peak: Array) -> Array:
    most = jnp.finfo(logits.dtype).max
    return jnp.minimum(logits, most) - jnp.clip(peak, -most, most)


def depths(logits: Array, peak: Array) -> Array:
    """How far below the peak the logits lie. It is finite, so that a term of 0 cancels it."""
    return -jnp.maximum(_below(logits, peak), -_DEEPEST)


def log_total(row: Row) -> Array:
    """The logarithm of the sum of the terms, or 0 for a row that is absent. Near 0 it keeps the digits of the small."""
    return jnp.log1p(jnp.where(row.is_absent(), 0, row.others + jnp.expm1(below(row.own, row.peak))))


def logsumexp(row: Row) -> Array:
    return jnp.where(row.is_absent(), 0, row.peak + log_total(row))
