"""The logits of a linear layer, a tile at a time, and the products that lead from their slopes to the gradients.

The axes are lower-case letters for the rows, D for the features, and U and V for the classes. If the kernel has whole
arrays on a mesh, U takes any sharding, and only V is cut. In a product they are one axis, C, since XLA would transpose
an operand to merge them.
"""

import copy
import dataclasses
import math
import string
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend
from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops._core.shards import Axes, Shard, batch_letters
from jaxops._numerics import tile_products, tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.blocks import is_known
from jaxops._numerics.exponentials import below, exp_below
from jaxops._numerics.tile_products import Bounded
from jaxops._numerics.tiles import Cut, Span, Tile
from jaxops.forward.loss import Row

T = TypeVar("T")


class Tiling(NamedTuple):
    """How a backend works.

    Attributes:
        logits: The fewest and the most in a tile. Between them, a tile is an eighth of all.
        rows: The fewest and the most in a run of rows that meets all the classes, if there are to be such runs.
        stored: The most in a run whose logits are stored, and the fewest that pay for adding to the gradient of `w`.
        half: Whether it computes in half precision. XLA's CPU backend only stores that, and converts whole arrays.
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
# Rewriting the gradient of `w` for a slab takes a tenth of the time of the products of this many rows.
_ROWS_FOR_A_SLAB, _MOST_SLABS = 128, 8


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a call. `reduced` counts the last axes of the labels that the result is a sum over."""

    smoothing: float
    cap: float | None
    z_loss: float
    transposed: bool
    precision: lax.PrecisionLike
    reduce: Literal["sum", "mean"] | None
    reduced: int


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


class Stored(NamedTuple):
    """The products of a run of rows, tile by tile; and their terms, if those can take their place in memory."""

    products: Array
    terms: Array | None = None


def letters(inputs: Inputs, options: Options) -> tuple[str, Tree]:
    """For `by_shard`, those of the rows and of the floats."""
    rows = batch_letters(inputs.labels.ndim)
    return rows, Gradients._make((f"{rows}d", "cd" if options.transposed else "dc", "c"))


def axes(inputs: Inputs, options: Options, others: Tree, results: Tree, *, summed: bool = False) -> Axes:
    """The rows and the classes may be split. A weight that is split along its features is gathered once."""
    rows, floats = letters(inputs, options)
    return Axes((Inputs._make((floats.x, floats.w, rows, floats.bias)), *others), results, (*rows, "c"), summed)


class Head:
    """A run of rows with the classes that one device holds, in the axes above.

    Args:
        logits: About how many a tile is to have.
        storing: Whether all of them are kept. A CPU then reads `w` whole, rather than copy it tile by tile, unless it
            has to clear the columns that a bias rules out.
    """

    def __init__(
        self,
        shard: Shard,
        inputs: Inputs,
        options: Options,
        tiling: Tiling,
        logits: int | None = None,
        *,
        storing: bool = False,
    ) -> None:
        x, self.w, labels, bias = inputs
        self.shard, self.options, self.tiling, self.dtype = shard, options, tiling, jnp.result_type(x, self.w)
        self.operands = tile_products.operand_dtype(self.dtype, float16=tiling.half)
        own = self.w.shape[not options.transposed]
        self.classes, self.rows = own * shard.parts("c"), string.ascii_lowercase[: labels.ndim]
        self.weights, self.merged = ("UVD", "CD") if options.transposed else ("DUV", "DC")
        u, v = tiles.by_device(own, shard.devices)
        self.shape = (u, v, x.shape[-1]) if options.transposed else (x.shape[-1], u, v)
        self.bias = None if bias is None else bias.reshape(u, v)
        labels = labels[..., None, None]
        self.present, self.x = labels >= 0, jnp.where(labels[..., 0] >= 0, x, 0)
        self.unknown = labels == self.classes
        # The label's place along V, which is out of range but in its own part of U.
        self.places = labels - (shard.part("c") * u + lax.iota(jnp.int32, u)[:, None]) * v
        self.length, self.slab = v, cast(Span | None, None)
        self.inputs, self.is_uncut = inputs, storing and not tiling.half and bias is None
        self.cut = (
            Cut(v, v)
            if self.is_uncut
            else Cut.even(v, math.ceil(self._classes_in_a_tile(labels.size, own, logits) / u))
        )

    def _classes_in_a_tile(self, rows: int, classes: int, logits: int | None) -> int:
        if not is_known(rows):
            return _FEWEST_CLASSES
        wanted = (logits or tiles.part_of(rows * classes, 8, self.tiling.logits)) // max(rows, 1)
        if not self.tiling.half and is_known(features := self.x.shape[-1]):
            wanted = min(wanted, _MOST_WEIGHTS // max(features, 1))
        return max(wanted, _FEWEST_CLASSES)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return vary_like(jnp.zeros(shape, wide_dtype(self.dtype)), self.x)

    def within(self, slab: Span) -> "Head":
        """The same, but with only a run of the classes."""
        part = copy.copy(self)
        part.slab, part.cut = slab, Cut.even(slab.size, self.cut.size)
        return part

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
        """A tile of `w`, with 0 for a class that is ruled out.

        Outside the loop, XLA's CPU backend would copy `w` to reshape it, or convert all of it from bfloat16.
        """
        w, start = self.w, self.weights.index("U")
        if w.dtype == jnp.bfloat16 and not self.tiling.half:
            w, _ = lax.optimization_barrier((w, tile["V"].start))
        w = tile.of(w.reshape(self.shape), self.weights)
        if self.bias is not None:
            w = jnp.where(jnp.expand_dims(tile.of(self.bias, "UV"), self.weights.index("D")) == -jnp.inf, 0, w)
        return lax.collapse(w, start, start + 2)

    def sum_of_columns(self, tile: Tile) -> Array:
        columns = jnp.moveaxis(self.columns(tile), self.merged.index("D"), 0).astype(wide_dtype(self.dtype))
        return self.fresh(tile, self._separated(columns, "DC"), 0).sum((-2, -1))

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

    def _separated(self, x: Array, axes: str) -> Array:
        """The result of a product, with U and V in place of C."""
        axis = axes.index("C")
        return x.reshape(*x.shape[:axis], self.places.shape[-2], self.cut.size, *x.shape[axis + 1 :])

    def _product(self, axes: str, a: Array | Bounded, b: Array | Bounded) -> Array:
        return tile_products.product(axes, a, b, self.operands, self.options.precision)

    def product(self, x: Array, columns: Array) -> Array:
        return self._separated(self._product(f"{self.rows}D,{self.merged}->{self.rows}C", x, columns), f"{self.rows}C")

    def to_features(self, slopes: Array, bound: Array | float, tile: Tile) -> Array:
        """For each row, the sum of the tile's columns by these slopes."""
        flat = Bounded(lax.collapse(slopes, -2), bound)
        return self._product(f"{self.rows}C,{self.merged}->{self.rows}D", flat, self.columns(tile))

    def to_columns(self, slopes: Array, bound: Array | float) -> Array:
        """For each class of a tile, the sum of the rows by these slopes."""
        flat = Bounded(lax.collapse(slopes, -2), bound)
        return self._separated(self._product(f"{self.rows}D,{self.rows}C->{self.merged}", self.x, flat), self.merged)

    def logits(self, tile: Tile, products: Array | None = None) -> tuple[Array, Array | float]:
        """The logits, and their slopes under the cap. Those that the tile before has dealt with are -inf."""
        logits, cap = self.product(self.x, self.columns(tile)) if products is None else products, self.options.cap
        logits = logits if self.bias is None else logits + tile.of(self.bias, "UV").astype(logits.dtype)
        if cap is None:
            return self.fresh(tile, logits, -jnp.inf), 1.0
        bent = jnp.tanh(logits * (1 / cap))
        return self.fresh(tile, jnp.where(logits == -jnp.inf, logits, bent * cap), -jnp.inf), (1 - bent) * (1 + bent)

    def fresh(self, tile: Tile, x: Array, otherwise: float) -> Array:
        if self.slab is None and not self.cut.overlaps():
            return x
        return jnp.where(tile["V"].places() >= tile["V"].fresh, x, otherwise)

    def terms(self, tile: Tile, logits: Array, peak: Array) -> Array:
        """As `loss.other_terms`, but with no comparison of the logits, whose result XLA would store."""
        most, wanted = jnp.finfo(logits.dtype).max, self.present & (tile["V"].places() != self.places)
        # In the axes of the product, the terms can be written over it.
        below_peak = jnp.minimum(lax.collapse(logits, -2), most) - jnp.clip(peak[..., 0], -most, most)
        return jnp.exp(jnp.where(lax.collapse(wanted, -2), below_peak, -jnp.inf)).reshape(logits.shape)

    def factors(self, row: Row, others: Array) -> tuple[Array, Array]:
        """The slope of the loss by a logit, as a multiple of its term; and that by the label's, before any smoothing.

        The label's comes from the `others`' terms, so that it keeps its digits where the loss is small.
        """
        share = 1 / row.sums().divisor()
        if not self.options.z_loss:
            return share, -others * share
        pull = 2 * self.options.z_loss * logsumexp(row)
        return (1 + pull) * share, (pull * exp_below(row.own, row.peak) - others) * share

    def slopes(self, tile: Tile, row: Row, grad: Array, stored: Stored | None = None) -> Array:
        """The gradient of a tile of products, given that of each row's loss."""
        logits, bend = self.logits(tile, None if stored is None else stored.products)
        terms = self.terms(tile, logits, row.peak) if stored is None or stored.terms is None else stored.terms
        (each, own), grad = self.factors(row, row.others), jnp.where(row.is_absent(), 0, grad)
        smoothing, is_label = self.options.smoothing, tile["V"].places() == self.places
        is_label, at_label, terms, each = (
            lax.collapse(x, -2) for x in (is_label, (own + smoothing) * grad, terms, each * grad)
        )
        slopes = jnp.where(is_label, at_label, terms * each).reshape(logits.shape)
        if row.left is not None:
            slopes -= jnp.where(logits == -jnp.inf, 0, grad * (smoothing / row.left))
        return self.fresh(tile, slopes * bend, 0)

    def gradients(self, row: Row, grad: Array, start: Gradients, stored: Stored | None = None) -> Gradients:
        """Add those of these rows to each gradient in `start`. The products are computed again, if not `stored`."""
        pull = 2 * self.options.z_loss * abs(logsumexp(row))
        bound = tile_products.largest(jnp.where(self.present, grad * (1 + pull), 0))

        def step(index: Array, tile: Tile, found: Gradients) -> Gradients:
            slopes = self.slopes(tile, row, grad, jax.tree.map(lambda x: x[index], stored))
            bias = None if found.bias is None else tile.added(found.bias.reshape(-1, self.length), "UV", slopes).ravel()
            return Gradients(
                None if found.x is None else found.x + self.to_features(slopes, bound, tile),
                None if found.w is None else self._added(tile, found.w, slopes, bound),
                bias,
            )

        found = self.over_classes(step, start)
        return found._replace(x=None if found.x is None else jnp.where(self.present[..., 0], found.x, 0))

    def _added(self, tile: Tile, total: Array, slopes: Array, bound: Array) -> Array:
        """The gradient of `w`, with that of a tile added. XLA scales it in place only if it keeps its shape."""
        if self.slab is not None:
            bits = lax.bitcast_convert_type(self.to_columns(slopes, bound).astype(self.w.dtype), total.dtype)
            return tile.written(total, self.weights.replace("V", "S"), bits)
        if not self.is_uncut:
            return tile.added(total.reshape(self.shape), self.weights, self.to_columns(slopes, bound)).reshape(
                total.shape
            )
        narrow = Head(self.shard, self.inputs, self.options, self.tiling, self.tiling.logits[1])
        flat = lax.collapse(slopes, -2)

        def step(index: Array, tile: Tile, total: Array) -> Array:
            return narrow._added(tile, total, narrow.fresh(tile, tile.of(flat, "V")[..., None, :], 0), bound)

        return narrow.over_classes(step, total)

    def by_slabs(self, row: Row, grad: Array, start: Gradients, count: int) -> Gradients:
        """As `gradients`, for a CPU and a bfloat16 `w`, all of whose gradient XLA rewrites at each update.

        So tiles are gathered in a slab of integers, and only the slabs are written to the gradient. The last goes
        first, since it has zeros where it overlaps the one before.
        """
        axis, slabs = self.weights.index("V"), Cut.even(self.length, ceil_div(self.length, count))
        shape = *self.shape[:axis], slabs.size, *self.shape[axis + 1 :]

        def step(index: Array, found: Gradients) -> Gradients:
            span, empty = slabs.span(slabs.runs - 1 - index), vary_like(jnp.zeros(shape, jnp.uint16), self.x)
            own = self.within(span).gradients(row, grad, found._replace(w=empty))
            assert found.w is not None
            assert own.w is not None
            bits = lax.bitcast_convert_type(found.w, jnp.uint16)
            slab = lax.collapse(own.w, axis - 1, axis + 1)
            bits = lax.dynamic_update_slice_in_dim(bits, slab, span.start, axis - 1, allow_negative_indices=False)
            return own._replace(w=lax.bitcast_convert_type(bits, self.w.dtype))

        return tiles.loop(slabs.runs, step, start)

    def no_gradients(self, *, x: bool, wide: bool) -> Gradients:
        """Zeros to add to. That of `w` has its dtype, unless it is to be `wide`."""
        return Gradients(
            self.zeros(self.x.shape) if x else None,
            self.zeros(self.w.shape) if wide else self.zeros(self.w.shape).astype(self.w.dtype),
            None if self.bias is None else self.zeros((self.bias.size,)),
        )


def logsumexp(row: Row) -> Array:
    """0 for a row that is absent. Near 0 it keeps the digits of the terms beside the peak's."""
    rest = jnp.where(row.is_absent(), 0, row.others + jnp.expm1(below(row.own, row.peak)))
    return jnp.where(row.is_absent(), 0, row.peak + jnp.log1p(rest))


def by_classes(
    shard: Shard, inputs: Inputs, row: Row, grad: Array, *, x: bool, wide: bool, options: Options, tiling: Tiling
) -> Gradients:
    """The gradients of `w`, of the bias and, if asked for, of `x`, from all the rows and tiles of the classes."""

    def pull(inputs: Inputs, row: Row, grad: Array, slabs: int = 0) -> Gradients:
        head = Head(shard, inputs, options, tiling)
        given = row, grad[..., None, None], head.no_gradients(x=x, wide=wide)
        return head.by_slabs(*given, slabs) if slabs else head.gradients(*given)

    rows, w = inputs.labels.size, inputs.w
    if (
        w.dtype == jnp.bfloat16
        and not tiling.half
        and shard.devices == 1
        and is_known(rows * w.size)
        and w.size > _MOST_WEIGHTS
    ):
        slabs = min(max(rows // _ROWS_FOR_A_SLAB, 1), _MOST_SLABS)
        return with_derivatives_of(pull, partial(pull, slabs=slabs))(inputs, row, grad)
    return pull(inputs, row, grad)
