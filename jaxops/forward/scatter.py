"""Scatter kernels. `coordinates` address the leading axes of `x`, as in `indexing`."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import is_float
from jaxops._core.backend import ByBackend, shortcut
from jaxops._numerics import floats, indexing, product
from jaxops._numerics.product import Product
from jaxops.forward import reduce, segment

# A GPU has an atomic addition but no atomic subtraction.
_SUBTRACT_BY_ADDING = ByBackend(cpu=False, accelerator=True)


def scatter_add(x: Array, coordinates: Array, updates: Array) -> Array:
    return indexing.put(lax.scatter_add, x, coordinates, updates)


def scatter_sub(x: Array, coordinates: Array, updates: Array) -> Array:
    def run(by_adding: bool) -> Array:
        if by_adding:
            return scatter_add(x, coordinates, -updates)
        return indexing.put(lax.scatter_sub, x, coordinates, updates)

    return _SUBTRACT_BY_ADDING.apply(run)


def scatter_nd(coordinates: Array, updates: Array, *, shape: tuple[int, ...]) -> Array:
    return indexing.accumulate(shape, coordinates, updates)


def scatter_extreme(x: Array, coordinates: Array, updates: Array, *, largest: bool) -> Array:
    if is_float(x) and updates.size >= x.size:  # many updates: the segment kernel's faster scatter repays a pass over x
        nothing = reduce.identity(x.dtype, largest=largest)
        best = segment.segment_extreme(updates, coordinates[..., 0], shape=x.shape, fill=nothing, largest=largest)
        return jnp.maximum(x, best) if largest else jnp.minimum(x, best)
    return indexing.put(lax.scatter_max if largest else lax.scatter_min, x, coordinates, updates)


def last_writers(shape: tuple[int, ...], coordinates: Array) -> tuple[Array, Array]:
    """For each slice of `shape`, the position of the last update to it, or -1; and which updates those are."""
    batch, slots = coordinates.shape[:-1], shape[: coordinates.shape[-1]]
    positions = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)
    last = indexing.put(lax.scatter_max, jnp.full(slots, -1, jnp.int32), coordinates, positions)
    return last, indexing.take(last, coordinates, fill=-1) == positions


def scatter_upd(x: Array, coordinates: Array, updates: Array) -> Array:
    # XLA leaves the order of duplicate writes open, so only the last writer of each slice may write.
    last, wins = last_writers(x.shape, coordinates)
    if coordinates.shape[-1] and 4 * wins.size < last.size:  # few writes: leave the rest of x where it is
        return indexing.put(lax.scatter, x, jnp.where(wins[..., None], indexing.signed(coordinates), -1), updates)
    written = indexing.take(lax.collapse(updates, 0, wins.ndim), last[..., None])
    return jnp.where(indexing.trailing(last, x.ndim) < 0, x, written)


def scatter_scale(x: Array, coordinates: Array, updates: Array, *, divide: bool) -> Array:
    """`x` times, or over, the product of its updates."""
    if not is_float(x):
        return (
            _divide_integers(x, coordinates, updates)
            if divide
            else indexing.put(lax.scatter_mul, x, coordinates, updates)
        )
    plain = product.plain_by_index(x.shape, coordinates, updates)
    return shortcut(
        floats.is_normal(plain),
        lambda: x / plain if divide else x * plain,
        lambda: scaled(x, product.by_index(x.shape, coordinates, updates), divide=divide).value(),
        scatters=True,
    )


def scaled(x: Array, total: Product, *, divide: bool) -> Product:
    return Product.of(x).over(total) if divide else Product.of(x).times(total)


def _divide_integers(x: Array, coordinates: Array, updates: Array) -> Array:
    """Dividing towards zero by each update in turn is dividing once by their product, unless that wraps around."""
    divisor = product.plain_by_index(x.shape, coordinates, reduce.magnitude(updates))
    estimate = product.plain_by_index(x.shape, coordinates, updates.astype(jnp.float32))
    # A product that wrapped is at most half of the true one, which then exceeds every x.
    vanishes = (divisor == 0) | (abs(estimate) > 1.5 * divisor.astype(jnp.float32))
    quotient = jnp.where(vanishes, 0, reduce.magnitude(x) // jnp.maximum(divisor, 1)).astype(x.dtype)
    return jnp.where((x < 0) != (estimate < 0), -quotient, quotient)
