"""Scatter kernels. `coordinates` address the leading axes of `x`, as in `indexing`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.dtypes import is_float, widen
from jaxops._numerics import indexing, product
from jaxops._numerics.blocks import is_known
from jaxops._numerics.product import Product
from jaxops._numerics.ties import identity, magnitude
from jaxops.forward import segment

# A GPU has an atomic addition but no atomic subtraction. Nor can XLA shard one without a gather.
_SUBTRACT_BY_ADDING = ByBackend(cpu=False, accelerator=True)
# Sorting costs about this many times as much for each update as a pass over `x` does for each slice.
_SORT_COST = 64


def scatter_add(x: Array, coordinates: Array, updates: Array, *, in_order: bool = False) -> Array:
    return indexing.add_to(x, coordinates, updates, in_order=in_order)


def scatter_sub(x: Array, coordinates: Array, updates: Array, *, in_order: bool = False) -> Array:
    on_mesh = not all(jax.typeof(array).sharding.mesh.empty for array in (x, coordinates, updates))

    def run(by_adding: bool) -> Array:
        if by_adding or on_mesh:
            return scatter_add(x, coordinates, -updates, in_order=in_order)
        return indexing.add_to(x, coordinates, updates, subtract=True)

    return _SUBTRACT_BY_ADDING.apply(run)


def scatter_nd(coordinates: Array, updates: Array, *, shape: tuple[int, ...]) -> Array:
    return indexing.accumulate(shape, coordinates, updates)


def scatter_extreme(x: Array, coordinates: Array, updates: Array, *, largest: bool) -> Array:
    # With many updates, the segment kernel's faster scatter repays a pass over x.
    if is_float(x) and is_known(updates.size, x.size) and updates.size >= x.size:
        nothing = identity(x.dtype, largest=largest)
        segments = segment.Segments(x.shape, nothing)
        best = segment.segment_extreme(updates, coordinates[..., 0], segments=segments, largest=largest)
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
    updates = updates.astype(x.dtype)
    if is_known(wins.size, last.size) and 4 * wins.size < last.size and coordinates.shape[-1]:  # leave the rest of x be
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
    plain, safe = product.attempt_by_index(x.shape, coordinates, updates)
    return shortcut(
        safe,
        lambda: x / plain if divide else x * plain,
        lambda: scaled(x, product.by_index(x.shape, coordinates, updates), divide=divide).value(),
        costly=True,
    )


def scaled(x: Array, total: Product, *, divide: bool) -> Product:
    return Product.of(x).over(total) if divide else Product.of(x).times(total)


def _divide_integers(x: Array, coordinates: Array, updates: Array) -> Array:
    """Dividing towards zero by each update in turn is dividing once by their product, unless that wraps around."""
    divisor = product.plain_by_index(x.shape, coordinates, magnitude(updates))
    estimate = product.plain_by_index(x.shape, coordinates, updates.astype(jnp.float32))
    # A product that wrapped is at most half of the true one, which then exceeds every x.
    vanishes = (divisor == 0) | (abs(estimate) > 1.5 * divisor.astype(jnp.float32))
    quotient = jnp.where(vanishes, 0, magnitude(x) // jnp.maximum(divisor, 1)).astype(x.dtype)
    return jnp.where((x < 0) != (estimate < 0), -quotient, quotient)


def axis_first(x: Array, axis: int, count: int = 1) -> Array:
    """`x` with `count` axes from `axis` on moved to the front. A rule may be given only the type of `x`."""
    order = (*range(axis, axis + count), *range(axis), *range(axis + count, x.ndim))
    return x.transpose(order) if isinstance(x, Array) else jnp.zeros([x.shape[i] for i in order], x.dtype)


def along_axis(kernel: Callable[..., Array], axis: int, x: Array, coordinates: Array, updates: Array) -> Array:
    """Run a kernel of rows on the slices along `axis`."""
    rows = kernel(axis_first(x, axis), coordinates, axis_first(updates, axis, coordinates.ndim - 1))
    return jnp.moveaxis(rows, 0, axis)


def touches_few(shape: tuple[int, ...], coordinates_shape: tuple[int, ...]) -> bool:
    """Whether `on_touched_slices` costs less than a pass over `x`."""
    count, slots = math.prod(coordinates_shape[:-1]), math.prod(shape[: coordinates_shape[-1]])
    return is_known(count, slots) and 0 < _SORT_COST * count < slots


def on_touched_slices(kernel: Callable[..., Array], x: Array, coordinates: Array, updates: Array) -> Array:
    """Run `kernel` on a wide copy of just the slices that have updates, and write those back."""
    *batch, k = coordinates.shape
    count = math.prod(batch)
    coordinates, positions = indexing.signed(coordinates).reshape(count, k), lax.iota(jnp.int32, count)
    # Equal coordinates share the copy that belongs to the first of them in sorted order.
    *columns, order = lax.sort([*coordinates.T, positions], num_keys=k)
    targets = jnp.stack(columns, 1)
    opens = jnp.pad((targets[1:] != targets[:-1]).any(1), (1, 0), constant_values=True)
    copies = indexing.accumulate((count,), order[:, None], lax.cummax(jnp.where(opens, positions, 0)))
    slices = widen(indexing.take(x, targets))
    slices = kernel(slices, copies[:, None], updates.reshape(slices.shape).astype(slices.dtype))
    return indexing.put(lax.scatter, x, jnp.where(opens[:, None], targets, -1), slices.astype(x.dtype))
