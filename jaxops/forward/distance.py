"""Distance kernels. Every distance is summed from the differences themselves, so that close points lose nothing."""

import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import shortcut
from jaxops._core.sharding import vary_like
from jaxops._numerics import powers, tiles
from jaxops._numerics.blocks import is_known
from jaxops._numerics.moments import Moments, Slices, inverse_root, moments, square_limits
from jaxops._numerics.rows import PRECISE

Metric = Literal["euclidean", "sqeuclidean", "manhattan", "cosine"]

# The features in one pass over the result. They are written out, since XLA is slow at a sum along so short an axis.
_FEATURES = 16


def in_passes(length: int, most: int, step: Callable[[Array, Array, int], Array], total: Array) -> Array:
    """Call `step(total, start, size)` for runs of up to `most` places, which cover `length` of them once."""
    most = most if is_known(length) else 1
    whole, rest = divmod(length, most)
    if not is_known(whole) or whole:
        total = tiles.loop(whole, lambda index, total: step(total, index * most, most), total)
    return step(total, jnp.int32(whole * most), rest) if rest else total


def _over_features(x: Array, y: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Fold the differences of all pairs of points into zeros, one feature after another."""
    # Really transposed, so that neighbours in the result are neighbours in memory.
    columns = lax.optimization_barrier((x.mT, y.mT))

    def step(total: Array, start: Array, size: int) -> Array:
        a, b = (lax.dynamic_slice_in_dim(some, start, size, -2, allow_negative_indices=False) for some in columns)
        for i in range(size):
            total = combine(total, a[..., i, :, None] - b[..., i, None, :])
        return total

    return in_passes(x.shape[-1], _FEATURES, step, vary_like(jnp.zeros((*x.shape[:-1], y.shape[-2]), x.dtype), x))


def _squared(x: Array, y: Array) -> Array:
    return _over_features(x, y, lambda total, gap: total + gap * gap)


def _euclidean(x: Array, y: Array) -> Array:
    def careful() -> Array:
        widest = _over_features(x, y, lambda widest, gap: jnp.maximum(widest, abs(gap)))
        return widest * jnp.sqrt(_over_features(x, y, lambda total, gap: total + powers.ratio(gap, widest) ** 2))

    # Two different floats above `low` are too far apart for the square of that to underflow.
    info = jnp.finfo(x.dtype)
    low, high = 2 * math.sqrt(info.tiny) / float(info.eps), square_limits(x.dtype)[0] ** -0.5
    safe = [((points == 0) | ((abs(points) > low) & (abs(points) < high))).all() for points in (x, y)]
    return shortcut(safe[0] & safe[1], lambda: jnp.sqrt(_squared(x, y)), careful, costly=True)


def lengths(x: Array, axes: tuple[int, ...]) -> Moments:
    return moments(x, Slices(axes), centred=False)


def unit(x: Array, of_x: Moments) -> Array:
    """`x` over its length, and 0 where that is 0."""
    return x * of_x.scale * inverse_root(of_x.squares)


def _cosine(x: Array, y: Array) -> Array:
    """Half the squared distance between the directions, which unlike `1 - cos` keeps its digits at small angles."""
    of_x, of_y = (lengths(points, (x.ndim - 1,)) for points in (x, y))
    halves = jnp.minimum(_squared(unit(x, of_x), unit(y, of_y)) / 2, 2)
    return jnp.where(((of_x.squares == 0) | (of_y.squares.mT == 0)) & ~jnp.isnan(halves), 1, halves)


def pairwise_distances(x: Array, y: Array | None, *, metric: Metric) -> Array:
    y = x if y is None else y
    if metric == "manhattan":
        return _over_features(x, y, lambda total, gap: total + abs(gap))
    return {"euclidean": _euclidean, "sqeuclidean": _squared, "cosine": _cosine}[metric](x, y)


def contracted(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """`a * b` summed to `shape`, all of one rank. If both are broadcast it is a matrix product, and so is not held."""
    full = jnp.broadcast_shapes(a.shape, b.shape)
    if full in (a.shape, b.shape):
        return tiles.summed_to(a * b, shape)
    own = [[axis for axis, size in enumerate(sizes) if size != 1] for sizes in (a.shape, b.shape, shape)]
    a, b = (x.reshape([x.shape[axis] for axis in axes]) for x, axes in zip((a, b), own, strict=False))
    return jnp.einsum(a, own[0], b, own[1], own[2], precision=PRECISE).reshape(shape)


def both_lengths(x: Array, y: Array, *, axis: int) -> tuple[Moments, Moments]:
    return lengths(x, (axis,)), lengths(y, (axis,))


def cosine_similarity(x: Array, y: Array, *, axis: int) -> tuple[Array, tuple[Moments, Moments]]:
    of_x, of_y = saved = both_lengths(x, y, axis=axis)
    products = contracted(x * of_x.scale, y * of_y.scale, jnp.broadcast_shapes(of_x.squares.shape, of_y.squares.shape))
    cosine = products * inverse_root(of_x.squares) * inverse_root(of_y.squares)
    # Within the rounding of the last line, parallel vectors cannot be told from others.
    return jnp.where(abs(cosine) >= 1 - 2 * jnp.finfo(x.dtype).eps, jnp.sign(cosine), cosine), saved
