"""Products over axes and by index, in a form that neither leaves the float range nor forgets its factors.

A plain product that has reached 0 or infinity stays there. So where subnormal floats are flushed to 0, one that ends as
a normal float was never out of range, and has no factor that is 0 or infinite: the careful forms here are needed only
when it does not.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend, shortcut
from jaxops._numerics import blocks, floats, indexing

# How many mantissas are multiplied between renormalisations; 128 of them cannot overflow.
_BLOCK = ByBackend(cpu=32, accelerator=128)
# A GPU keeps subnormal floats, so there a product can lose its digits among them and come back.
_FLUSHES = ByBackend(cpu=True, accelerator=False)


class Product(NamedTuple):
    """A product from which any factor can be taken out again, because nothing in it is 0, infinite or out of range.

    Factors that are 0 or infinite are counted, and leave only their sign in the mantissa. NaN counts as both.
    """

    mantissa: Array
    exponent: Array
    zeros: Array
    infinities: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        zero, infinite = ~(abs(x) > 0), ~jnp.isfinite(x)
        mantissa, exponent = floats.split(x)
        mantissa = jnp.where(zero | infinite, jnp.copysign(1, x), mantissa)
        return cls(mantissa, exponent, zero.astype(x.dtype), infinite.astype(x.dtype))

    def normalised(self) -> Self:
        mantissa, exponent = floats.split(self.mantissa)
        return self._replace(mantissa=mantissa, exponent=self.exponent + exponent)

    def times(self, other: "Product") -> "Product":
        return Product(self.mantissa * other.mantissa, *(a + b for a, b in zip(self[1:], other[1:], strict=True)))

    def without(self, factor: "Product") -> "Product":
        """The product of the other factors."""
        return Product(self.mantissa / factor.mantissa, *(a - b for a, b in zip(self[1:], factor[1:], strict=True)))

    def over(self, divisor: "Product") -> "Product":
        """The quotient: a zero below counts as an infinity above, and the reverse."""
        return self.without(divisor._replace(zeros=-divisor.infinities, infinities=-divisor.zeros))

    def without_each(self, x: Array) -> Array:
        """`without(Product.of(x)).value()` where many `x` share one product, at about the cost of a division each."""
        limit = -jnp.finfo(x.dtype).minexp - 1
        # Dividing this much of the product by any float leaves the range only if the whole quotient does.
        head = jnp.clip(self.exponent, -limit, limit)
        tail = jnp.clip(jnp.where(self.zeros + self.infinities > 0, 0, self.exponent - head), -2 * limit, 2 * limit)
        half = jnp.floor(tail / 2)
        others = self._replace(exponent=head).value() / x * floats.power_of_two(half) * floats.power_of_two(tail - half)
        for special, found in ((0, x == 0), (jnp.inf, jnp.isinf(x)), (jnp.nan, jnp.isnan(x))):
            rest = self.without(Product.of(jnp.asarray(special, x.dtype))).value()
            others = jnp.where(found, rest * jnp.copysign(1, x), others)
        return others

    def at(self, coordinates: Array) -> "Product":
        return Product(*(indexing.take(part, coordinates) for part in self))

    def value(self) -> Array:
        zero, infinite = self.zeros > 0, self.infinities > 0
        special = jnp.where(zero, jnp.where(infinite, jnp.nan, jnp.zeros_like(self.mantissa)), jnp.inf)
        return jnp.where(zero | infinite, self.mantissa * special, floats.join(self.mantissa, self.exponent))


def _first_blocks(x: Array, axis: int, size: int) -> Product:
    """The product of each block along `axis`. Few factors seldom leave the range, so usually only zeros need care."""
    factors = blocks.cut(x, axis, size, 1)
    plain = jnp.where(factors == 0, jnp.copysign(1, factors), factors).prod(axis + 1)

    def count(whole: Array) -> Array:
        return floats.sum_of_few(whole.astype(x.dtype), axis + 1).squeeze(axis + 1)

    def careful() -> Product:
        mantissas, *parts = Product.of(factors)
        return Product(mantissas.prod(axis + 1), *map(count, parts)).normalised()

    return shortcut(floats.is_normal(plain), lambda: Product.of(plain)._replace(zeros=count(factors == 0)), careful)


def over_axes(x: Array, axes: tuple[int, ...]) -> Product:
    """The product of each slice of floats, with the axes kept at size 1."""
    if not blocks.is_known(*(x.shape[axis] for axis in axes)):
        return _at_once(x, partial(jnp.prod, axis=axes, keepdims=True), partial(jnp.sum, axis=axes, keepdims=True))
    plain, long = x.prod(axes, keepdims=True), [axis for axis in reversed(axes) if x.shape[axis] > 1]
    if not (long and x.size):
        return Product.of(plain)

    def by_blocks(size: int) -> Product:
        total = _first_blocks(x, long[0], size)
        for axis in long:
            while total.mantissa.shape[axis] > 1:
                sums = (blocks.cut(part, axis, size, 0).sum(axis + 1) for part in total[1:])
                total = Product(blocks.cut(total.mantissa, axis, size, 1).prod(axis + 1), *sums).normalised()
        return total

    return shortcut(floats.is_normal(plain), lambda: Product.of(plain), lambda: _BLOCK.apply(by_blocks))


def plain_by_index(shape: tuple[int, ...], coordinates: Array, factors: Array) -> Array:
    return indexing.put(lax.scatter_mul, jnp.ones(shape, factors.dtype), coordinates, factors)


def attempt_by_index(shape: tuple[int, ...], coordinates: Array, factors: Array) -> tuple[Array, Array]:
    """The plain product of floats for each slice of `shape`, and whether it kept all its digits."""
    return _attempt(factors, partial(plain_by_index, shape, coordinates))


def by_index(shape: tuple[int, ...], coordinates: Array, factors: Array) -> Product:
    """The product of the floats that address each slice of `shape`."""
    multiply, add = (partial(f, shape, coordinates) for f in (plain_by_index, indexing.accumulate))
    return _at_once(factors, multiply, add)


def _attempt(factors: Array, multiply: Callable[[Array], Array]) -> tuple[Array, Array]:
    plain = multiply(factors)
    normal = floats.is_normal(plain)

    def kept(flushes: bool) -> Array:
        # In whatever order they are multiplied, no partial product is below that of all the factors under 1.
        return normal if flushes else normal & floats.is_normal(multiply(jnp.minimum(abs(factors), 1)))

    return plain, _FLUSHES.apply(kept)


def _at_once(factors: Array, multiply: Callable[[Array], Array], add: Callable[[Array], Array]) -> Product:
    """The product of each group of factors, given the plain product and sum over those groups."""
    mantissas, *parts = Product.of(factors)
    plain, kept = _attempt(mantissas, multiply)
    total = Product(plain, *map(add, parts))

    # Nothing is renormalised on the way, so hundreds of mantissas may still drift out of range. Their logarithms
    # cannot, and the coarse parts of those add up exactly.
    def by_logarithms() -> Product:
        logarithms = jnp.log2(abs(mantissas))
        coarse = jnp.round(logarithms * 64) / 64
        high, low = add(coarse), add(logarithms - coarse)
        whole = jnp.where(kept, 0, jnp.round(high + low))
        mantissa = jnp.where(kept, total.mantissa, jnp.copysign(jnp.exp2((high - whole) + low), total.mantissa))
        return total._replace(mantissa=mantissa, exponent=total.exponent + whole)

    return shortcut(kept, lambda: total, by_logarithms, costly=True).normalised()
