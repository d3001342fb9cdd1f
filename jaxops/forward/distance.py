"""Distance kernels. Every distance is summed from the differences themselves, so that close points lose nothing."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, shortcut
from jaxops._core.sharding import vary_like
from jaxops._numerics import carries, dots, meshes, powers, tiles
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.blocks import is_known
from jaxops._numerics.moments import Moments, Slices, inverse_root, moments
from jaxops._numerics.scales import SCALES_SIDE_BY_SIDE, inner, rescaled, square_limits

Metric = Literal["euclidean", "sqeuclidean", "manhattan", "cosine"]

# The features in one pass over the result. They are written out, since XLA is slow at a sum along so short an axis.
_FEATURES = 16
# An accelerator takes them all in one reduction, which it fuses with the differences, but only for fewer pairs than
# this. For more, that is slower than the passes, and XLA can take minutes to tune its kernels.
_MANY_PAIRS = 2**24


def are_many(x: Array, y: Array) -> bool:
    """Whether one device has so many pairs of these points that even an accelerator works in passes."""
    pairs = math.prod(x.shape[:-1]) * y.shape[-2]
    return is_known(pairs) and pairs >= _MANY_PAIRS and meshes.is_alone(x)


def differences(x: Array, y: Array) -> Array:
    """Of all pairs of points, with the features first. Only a reduction that an accelerator fuses may take them."""
    return jnp.moveaxis(x, -1, 0)[..., None] - jnp.moveaxis(y, -1, 0)[..., None, :]


def _over_features(x: Array, y: Array, term: Callable[[Array], Array], *, largest: bool = False) -> Array:
    """For all pairs of points, the sum or the largest of `term(difference)` over the features."""
    combine, loop = (jnp.maximum, tiles.loop) if largest else (jnp.add, carries.summed)

    def in_passes() -> Array:
        def step(total: Array, start: Array, size: int) -> Array:
            a, b = (lax.dynamic_slice_in_dim(some, start, size, -2, allow_negative_indices=False) for some in columns)
            return combine(total, reduce(combine, (term(a[..., i, :, None] - b[..., i, None, :]) for i in range(size))))

        # Really transposed, so that neighbours in the result are neighbours in memory.
        columns = lax.optimization_barrier((meshes.undivided(x.mT, -2), meshes.undivided(y.mT, -2, -1)))
        zeros = vary_like(jnp.zeros((*x.shape[:-1], y.shape[-2]), x.dtype), x)
        return carries.in_passes(x.shape[-1], _FEATURES, step, zeros, loop)

    def at_once() -> Array:
        terms = term(differences(x, y))
        return terms.max(0, initial=0) if largest else terms.sum(0)

    return ByBackend(cpu=True, accelerator=are_many(x, y)).apply(lambda passes: in_passes() if passes else at_once())


def _squared(x: Array, y: Array) -> Array:
    return _over_features(x, y, jnp.square)


def _euclidean(x: Array, y: Array) -> Array:
    def careful() -> Array:
        widest = _over_features(x, y, abs, largest=True)
        return widest * jnp.sqrt(_over_features(x, y, lambda gap: powers.ratio(gap, widest) ** 2))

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
        return _over_features(x, y, abs)
    return {"euclidean": _euclidean, "sqeuclidean": _squared, "cosine": _cosine}[metric](x, y)


def contracted(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """`a * b` summed to `shape`, all of one rank. If both are broadcast it is a matrix product, and so is not held."""
    full = jnp.broadcast_shapes(a.shape, b.shape)
    if full in (a.shape, b.shape):
        return tiles.summed_to(dots.times(a, b, full[-1] if shape[-1] == 1 else 1), shape)
    own = [[axis for axis, size in enumerate(sizes) if size != 1] for sizes in (a.shape, b.shape, shape)]
    a, b = (x.reshape([x.shape[axis] for axis in axes]) for x, axes in zip((a, b), own, strict=False))
    return jnp.einsum(a, own[0], b, own[1], own[2], precision=PRECISE).reshape(shape)


class Angle(NamedTuple):
    """The lengths of two vectors, and the cosine between them."""

    of_x: Moments
    of_y: Moments
    cosine: Array


def angle(x: Array, y: Array, *, axis: int) -> Angle:
    of_x, of_y = lengths(x, (axis,)), lengths(y, (axis,))
    shape = jnp.broadcast_shapes(of_x.squares.shape, of_y.squares.shape)

    def scaled(x: Array, y: Array, x_scale: Array, y_scale: Array) -> Array:
        return contracted(rescaled(x, x_scale), rescaled(y, y_scale), shape)

    def fastest(x: Array, y: Array, x_scale: Array, y_scale: Array) -> Array:
        def run(together: bool) -> Array:
            if together and x.shape == y.shape:
                return inner(x, y, (axis,), x_scale, y_scale)
            unscaled = (x_scale == 1).all() & (y_scale == 1).all()
            return shortcut(unscaled, lambda: contracted(x, y, shape), lambda: scaled(x, y, x_scale, y_scale))

        return SCALES_SIDE_BY_SIDE.apply(run)

    products = with_derivatives_of(scaled, fastest)(x, y, of_x.scale, of_y.scale)
    return Angle(of_x, of_y, products * inverse_root(of_x.squares) * inverse_root(of_y.squares))


def cosine_similarity(x: Array, y: Array, *, axis: int) -> tuple[Array, Angle]:
    found = angle(x, y, axis=axis)
    # Within the rounding of the cosine's last two products, parallel vectors cannot be told from others.
    parallel = abs(found.cosine) >= 1 - 2 * jnp.finfo(x.dtype).eps
    return jnp.where(parallel, jnp.sign(found.cosine), found.cosine), found
