"""Gaussian elimination with partial pivoting, for determinants and inverses without spurious overflow or underflow.

Each call of a solver is made to depend on the one before it. On a CPU, JAX 0.10 can deadlock when as many batched
LAPACK calls run at once as there are cores.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._numerics import floats
from jaxops._numerics.blocks import is_known

MATRIX = (-2, -1)


def is_small(a: Array) -> bool:
    """Whether the arithmetic is written out, which for these sizes is many times as fast as a solver."""
    return is_known(a.shape[-1]) and a.shape[-1] <= 3


def _minor(a: Array, b: Array, c: Array, d: Array) -> Array:
    """`a * d - b * c`. Equal products cancel, where a fused multiply-add would leave the rounding error of one."""
    return jnp.where(a * d == b * c, a * d * 0, a * d - b * c)


def _polynomial(a: Array, b: Array, c: Array, d: Array) -> Array:
    return a * d - b * c


@partial(with_derivatives_of, _polynomial)
def minor_in_range(a: Array, b: Array, c: Array, d: Array) -> Array:
    """`a * d - b * c`, which overflows only if it is that large, and not if one of its products is."""
    fits, up = abs(_polynomial(a, b, c, d)) < jnp.inf, a.dtype.type(2.0 ** (jnp.finfo(a.dtype).maxexp // 2 + 2))
    down, back = jnp.where(fits, 1, 1 / up), jnp.where(fits, 1, up)
    return _minor(a * down, b * down, c * down, d * down) * back * back


def _entries(a: Array) -> list[list[Array]]:
    return [[a[..., i, j] for j in range(a.shape[-1])] for i in range(a.shape[-1])]


def two_by_two(a: Array) -> tuple[Array, Array]:
    """The determinant as `x * 4 ** exponent`, with `x` in range. A branch would cost more than all of this."""
    info, entries = jnp.finfo(a.dtype), [x for row in _entries(a) for x in row]
    size = abs(entries[0] * entries[3]) + abs(entries[1] * entries[2])
    # These bring the product of the two largest floats into range, and that of the two smallest clear of its end.
    high, low = info.maxexp // 2 + 2, (info.minexp - info.nmant) // 2 - 1
    small = size < info.tiny / info.eps
    exponent = jnp.where(size > 1 / info.tiny, high, jnp.where(small, low, jnp.zeros_like(size)))
    # Where the products are small, an entry too large to scale up is multiplied by 0.
    factor, limit = floats.power_of_two(-exponent), jnp.where(small, info.max * 2.0**low, jnp.inf)
    x = _minor(*(jnp.where(abs(x) > limit, x, x * factor) for x in entries))
    return x + 0 * x, exponent  # NaN for an infinite entry


def _small_determinant(a: Array, *, wary: bool) -> Array:
    """If `wary`, it is NaN where an underflow on the way may have cost digits."""
    rows = _entries(a)
    if len(rows) < 2:
        return a.prod(MATRIX)
    # Turning the rows keeps the sign. Dividing by the pivot last (Bareiss, 1968) keeps small whole numbers exact.
    x, y, z = (abs(row[0]) for row in rows)
    first, second = (x >= y) & (x >= z), y >= z
    top, *rest = (
        [jnp.where(first, rows[i][j], jnp.where(second, rows[i - 2][j], rows[i - 1][j])) for j in range(3)]
        for i in range(3)
    )
    reduced = [_minor(top[0], top[j], row[0], row[j]) for row in rest for j in (1, 2)]
    scaled, info = _minor(*reduced), jnp.finfo(a.dtype)
    if wary:
        scaled = jnp.where(abs(scaled) > info.tiny / info.eps * sum(map(abs, reduced), 1), scaled, jnp.nan)
    return scaled / jnp.where(top[0] == 0, 1, top[0])


def small_cofactors(a: Array) -> Array:
    """The cofactors up to 3 x 3, as the polynomials that they are."""
    if a.shape[-1] < 2:
        return jnp.ones_like(a)
    if a.shape[-1] == 2:
        (w, x), (y, z) = _entries(a[..., None, :, :])
        place = jnp.arange(4)  # on a CPU, selecting is twice as fast as stacking or flipping
        return jnp.where(place < 2, jnp.where(place == 0, z, -y), jnp.where(place == 2, -x, w)).reshape(a.shape)
    return by_minors(_polynomial, a)


def by_minors(determinant: Callable[..., Array], a: Array) -> Array:
    """The cofactors of 3 x 3 matrices, by a determinant of four entries."""
    e, places = _entries(a), [(i, j) for i in range(3) for j in range(3)]
    cofactors = [determinant(e[i - 2][j - 2], e[i - 2][j - 1], e[i - 1][j - 2], e[i - 1][j - 1]) for i, j in places]
    return jnp.stack(cofactors, -1).reshape(a.shape)


def inner(direction: Array, gradient: Array) -> Array:
    """The sum of products over each matrix, in which a 0 of `direction` cancels any factor."""
    terms = floats.times(direction, gradient)
    if is_small(terms) and terms.shape[-1]:
        return reduce(jnp.add, (x for row in _entries(terms) for x in row))
    return terms.sum(MATRIX)


def product_of(factors: Array) -> tuple[Array, Array]:
    """The product along the last axis, as a mantissa and an exponent of 2. It compiles far faster than `product`'s."""

    def times(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        mantissa = a[0] * b[0]
        high, low = abs(mantissa) > 2, abs(mantissa) < 0.5
        step = high.astype(mantissa.dtype) - low.astype(mantissa.dtype)
        return jnp.where(high, mantissa / 2, jnp.where(low, mantissa * 2, mantissa)), a[1] + b[1] + step

    number = factors.dtype.type
    return lax.reduce(floats.split(factors), (number(1), number(0)), times, (factors.ndim - 1,))


def sign_of(factors: Array) -> Array:
    """That of the product along the last axis, and never -0."""
    sign = jnp.sign(factors).prod(-1)
    return jnp.where(sign == 0, 0, sign)


class Factors(NamedTuple):
    """What elimination leaves of a batch of square matrices, of any size but 2 x 2.

    Attributes:
        pivots: Numbers along the last axis whose product is the determinant.
        safe: For each matrix, whether it is regular and nothing was lost at the ends of the float range.
        lu: The triangular factors in one matrix, unless it is small.
        order: The rows that they are the factors of.
    """

    pivots: Array
    safe: Array
    lu: Array | None = None
    order: Array | None = None

    @classmethod
    def of(cls, a: Array, *, balanced: bool = False) -> Self:
        """A `balanced` matrix is safe if it is regular. The pivots of any other mean nothing unless it is safe."""
        if is_small(a):
            determinant = _small_determinant(a, wary=not balanced)
            return cls(determinant[..., None], determinant != 0 if balanced else floats.is_normal(determinant))
        lu, swaps, order = lax.linalg.lu(a)
        pivots = jnp.diagonal(lu, 0, *MATRIX)
        # Within these bounds, a multiplier that underflows changes no pivot by as much as its last digit.
        least = float(jnp.finfo(a.dtype).tiny) ** (1 / 4)
        # A CPU reduces floats much faster than comparisons, but only its sum is sure to keep a NaN.
        bounded = (abs(lu).max(MATRIX, initial=0) < 1 / least) & ~jnp.isnan(lu.sum(MATRIX))
        safe = (pivots != 0).all(-1) if balanced else (abs(pivots) > least).all(-1) & bounded
        return cls(jnp.where(swaps == lax.iota(swaps.dtype, a.shape[-1]), pivots, -pivots), safe, lu, order)

    def inverse_transposed(self, a: Array) -> Array:
        """It means nothing where the factors are not safe."""
        if self.lu is None or self.order is None:
            return small_cofactors(a) / self.pivots[..., None]
        order = jnp.where(self.safe[..., None], self.order, -1)
        x = (order[..., None] == lax.iota(order.dtype, a.shape[-1])).astype(a.dtype)
        x = lax.linalg.triangular_solve(self.lu, x, left_side=True, lower=True, unit_diagonal=True)
        return lax.linalg.triangular_solve(self.lu, x, left_side=True, lower=False).mT


class Balanced(NamedTuple):
    """A matrix as `matrix * 2 ** exponents`, where the largest entry of each row and each column is near 1.

    Attributes:
        matrix: Zeros if it is not `finite`, since a solver may never return from an infinity.
        exponents: For each entry, the sum of one for its row and one for its column.
        total: The exponent that the determinant has lost.
    """

    matrix: Array
    exponents: Array
    total: Array
    finite: Array

    @classmethod
    def of(cls, a: Array) -> Self:
        finite = jnp.isfinite(a).all(MATRIX)
        a = jnp.where(finite[..., None, None], a, 0)
        mantissas, own = floats.split(a)

        def largest(exponents: Array, axis: int) -> Array:
            found = jnp.where(a == 0, -jnp.inf, exponents).max(axis, keepdims=True, initial=-jnp.inf)
            # A line of zeros takes the least scale, so that rounding errors in it weigh least.
            least = jnp.where(found == -jnp.inf, jnp.inf, found).min(MATRIX, keepdims=True, initial=jnp.inf)
            return jnp.where(found > -jnp.inf, found, jnp.where(least < jnp.inf, least, 0))

        rows = largest(own, -1)
        columns = largest(own - rows, -2)
        exponents = rows + columns
        return cls(floats.join(mantissas, own - exponents), exponents, rows.sum(MATRIX) + columns.sum(MATRIX), finite)
