"""A student's head and a teacher's over the same tiles, and the divergence between their softmaxes.

Each divergence is a sum of KL divergences from a side to a reference, which is the other side or the mean of both. The
terms `p * log(p / r)` of one have both signs, and cancel if the sides are close. So the terms here are
`p * log(p / r) - p + r`, which have the same sum. They are never negative, and an error of a normaliser enters only
as its square.
"""

import dataclasses
import math
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.shards import Shard
from jaxops._numerics import tile_products
from jaxops._numerics.tiles import Tile
from jaxops.forward._logits import Head, Inputs, Options, Tiling
from jaxops.forward._slopes import Slopes

T = TypeVar("T")
Kind = Literal["kl", "reverse_kl", "js"]

# Below this size of a log ratio, a term comes from its series. That needs so many parts, by the bytes of a float.
_NEAR, _PARTS = 0.5, {4: 7, 8: 14}


class Sides(NamedTuple, Generic[T]):
    student: T
    teacher: T


# The weight of each side's KL divergence to the reference.
SHARES = {"kl": Sides(0.0, 1.0), "reverse_kl": Sides(1.0, 0.0), "js": Sides(0.5, 0.5)}


class Softmax(NamedTuple):
    """One side of a row. The arrays keep the axis C at size 1.

    Attributes:
        peak: The largest product, which has no derivative.
        total: The sum of the exponentials relative to it, at the temperature.
        divergence: The KL divergence from this side to the reference.
        mean: The same as the plain mean of the log ratios. Its errors are theirs, and so cancel in the slopes.
    """

    peak: Array
    total: Array
    divergence: Array
    mean: Array


def _terms(p: Array, reference: Array, ratio: Array) -> Array:
    """`p * ratio - p + reference`, where `ratio` is the logarithm of `p / reference`."""
    near = abs(ratio) < _NEAR
    small, series = jnp.where(near, ratio, 0), jnp.zeros_like(ratio)
    for n in range(_PARTS[ratio.dtype.itemsize] + 1, 1, -1):
        series = 1 / math.factorial(n) - small * series
    return jnp.where(near, p * small**2 * series, p * (ratio - 1) + reference)


def _product(head: Head, tile: Tile) -> Array:
    return lax.collapse(head.product(head.x, head.columns(tile)), -2)


def _sum(head: Head, tile: Tile, terms: Array) -> Array:
    return head.fresh(tile, head.separated(terms, f"{head.rows}C"), 0).sum((-2, -1))[..., None]


@dataclasses.dataclass(frozen=True)
class Pair:
    """Both heads for one run of rows. Their labels say only which rows are present.

    It works in the axes of a product, so that XLA can write the slopes over the stored products.

    Attributes:
        stored: All the products of each, or None if every pass computes them again.
    """

    heads: Sides[Head]
    kind: Kind
    stored: Sides[Array] | None = None

    @classmethod
    def of(cls, shard: Shard, inputs: Sides[Inputs], options: Sides[Options], kind: Kind, tiling: Tiling) -> Self:
        """A CPU multiplies wide tiles, and so rounds no slope. An offset of `w` would magnify that rounding."""
        heads = (Head(shard, *own, tiling) for own in zip(inputs, options, strict=True))
        return cls(Sides(*(own if tiling.half else own.but(operands=wide_dtype(own.dtype)) for own in heads)), kind)

    @property
    def dtype(self) -> jnp.dtype:
        return wide_dtype(jnp.result_type(*(head.dtype for head in self.heads)))

    def storing(self) -> Self:
        """The same with its products stored."""

        def products(head: Head) -> Array:
            def step(index: Array, tile: Tile, stored: Array) -> Array:
                return tile.written(stored, "V", _product(head, tile))

            head = head.in_one_tile() if is_multiplied_whole(head) else head
            return head.over_classes(step, head.zeros((head.present.size, head.length)))

        heads = Sides(*(head.in_largest_tiles() for head in self.heads))
        return dataclasses.replace(self, heads=heads, stored=Sides(*map(products, heads)))

    def _products(self, tile: Tile) -> list[Array]:
        """Those of the padding are too low to count, but finite, since they are subtracted from each other."""
        stored, lowest = self.stored, float(jnp.finfo(self.dtype).min / 2)
        found = [_product(head, tile) for head in self.heads] if stored is None else [tile.of(x, "V") for x in stored]
        return [self.heads.student.real(tile, x.astype(self.dtype), lowest) for x in found]

    def _cooled(self, x: Array) -> Array:
        return x * (1 / self.heads.student.options.temperature)

    def _compared(self, tile: Tile, row: Sides[Softmax]) -> tuple[Sides[Array], Array, Sides[Array]]:
        """The probabilities of each side and of the reference, and each side's log ratio to the reference."""
        gaps = Sides(*(x - own.peak for x, own in zip(self._products(tile), row, strict=True)))
        q, p = (jnp.exp(self._cooled(gap)) * (1 / own.total) for gap, own in zip(gaps, row, strict=True))
        ratio = self._cooled(gaps.teacher - gaps.student) - jnp.log(row.teacher.total / row.student.total)
        if self.kind != "js":
            return Sides(q, p), q if self.kind == "kl" else p, Sides(-ratio, ratio)
        lower = jnp.where(ratio < 0, ratio, -ratio)  # at 0, the slopes of these selections agree
        of_larger = -jnp.log1p(jnp.expm1(lower) / 2)
        ratios = jnp.where(ratio < 0, of_larger, of_larger + lower), jnp.where(ratio < 0, of_larger + lower, of_larger)
        return Sides(q, p), (p + q) / 2, Sides(*ratios)

    def _normalisers(self, head: Head) -> Sides[Softmax]:
        def raised(own: Softmax, peak: Array) -> Softmax:
            return own._replace(peak=peak, total=own.total * jnp.exp(self._cooled(own.peak - peak)))

        def added(tile: Tile, own: Softmax, products: Array) -> Softmax:
            own = raised(own, jnp.maximum(own.peak, lax.stop_gradient(products).max(-1, keepdims=True)))
            return own._replace(total=own.total + _sum(head, tile, jnp.exp(self._cooled(products - own.peak))))

        def step(index: Array, tile: Tile, row: Sides[Softmax]) -> Sides[Softmax]:
            return Sides(*(added(tile, *own) for own in zip(row, self._products(tile), strict=True)))

        zeros = head.zeros(head.present.shape[:-1]).astype(self.dtype)
        start = Softmax(zeros + jnp.finfo(self.dtype).min, zeros, zeros, zeros)
        row = head.over_classes(step, Sides(start, start))
        if head.shard.parts("c") == 1:
            return row
        both = [raised(own, lax.pmax(own.peak, head.shard.names("c"))) for own in row]
        return Sides(*(own._replace(total=head.shard.sum(own.total, "c")) for own in both))

    def softmaxes(self) -> Sides[Softmax]:
        """Two passes over the classes: one for the normalisers, and one for the divergences."""
        head = self.heads.student
        row, sides = self._normalisers(head), [side for side, share in enumerate(SHARES[self.kind]) if share]

        def step(index: Array, tile: Tile, sums: dict[int, Tree]) -> dict[int, Tree]:
            own, reference, ratios = self._compared(tile, row)
            terms = {i: (_terms(own[i], reference, ratios[i]), own[i] * ratios[i]) for i in sides}
            return jax.tree.map(lambda total, terms: total + _sum(head, tile, terms), sums, terms)

        sums = head.shard.sum(head.over_classes(step, {i: (row[i].divergence, row[i].mean) for i in sides}), "c")
        return Sides(*(Softmax(own.peak, own.total, *sums[i]) if i in sums else own for i, own in enumerate(row)))

    def slopes(self, side: int, row: Sides[Softmax], grad: Array) -> Slopes:
        """Those of one side's products, given the gradient of each row's divergence."""
        head, share = self.heads[side], SHARES[self.kind][side]
        mean = row[side].divergence if self.kind == "js" else row[side].mean  # below log 2, that errs no more
        present, factor = head.present[..., 0], self._cooled(grad[..., None]) * (share or 1)
        pair = self
        if self.stored is not None and not head.tiling.half:
            # XLA's CPU backend writes the slopes over the products only if they wait for the divergences.
            factor = jnp.where(jnp.isnan(row.student.divergence + row.teacher.divergence), jnp.nan, factor)
        elif self.kind == "js":
            # XLA would store what the slopes have in common with the terms.
            pair = dataclasses.replace(self, stored=lax.optimization_barrier(self.stored))

        def of_tile(index: Array, tile: Tile) -> Array:
            probabilities, _, ratios = pair._compared(tile, row)
            own, other = probabilities[side], probabilities[1 - side]
            slopes = own * (ratios[side] - mean) if share else own - other
            slopes = jnp.where(present, slopes * factor, 0).astype(wide_dtype(head.dtype))
            return head.separated(slopes, f"{head.rows}C")

        bound = tile_products.largest(jnp.where(present, factor * (1 + mean), 0))
        return Slopes(head, of_tile, bound)


def is_multiplied_whole(head: Head) -> bool:
    """Whether a product can take all of `w` at once. A CPU would first convert one in half precision."""
    return head.tiling.half or head.w.dtype == wide_dtype(head.dtype)
