"""Distance rules."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, shortcut
from jaxops._numerics import dots, meshes, tiles
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.blocks import is_known
from jaxops._numerics.carries import in_passes
from jaxops._numerics.moments import Moments, inverse_root
from jaxops._numerics.scales import square_limits
from jaxops.forward.distance import Angle, Metric, are_many, contracted, lengths, unit

Gradients = tuple[Array, Array]

# The points whose pull is added in one pass over a gradient.
_POINTS = 16
# The features that an accelerator takes in one pass over the weights of many pairs.
_FEATURES = 8
# It sums the differences of one such pass, or of this many features for fewer pairs, faster than it can test whether
# products would do.
_FEW_FEATURES = 64
# Matrix products lose as many digits as a pair is closer than the points are to their centre. This allows five bits.
_CLOSEST = 2.0**-5
# A product over more points goes in blocks. That may copy the weights of all pairs, so it waits until it must.
_MANY_POINTS = 2**16


def _pulls(x: Array, y: Array, weights: Array, term: Callable[[Array, Array], Array]) -> Array:
    """For each point of `y`, the sum over those of `x` of `term(y - x, weight)`. Only `x` is cut, within its shards."""
    shards, rows = tiles.by_device(x.shape[-2])
    x, weights = (array.reshape(*x.shape[:-2], shards, rows, array.shape[-1]) for array in (x, weights))
    x, weights = meshes.undivided(x, -2), meshes.undivided(weights, -2)
    # The points go last, since the features may be too few to vectorise.
    y = lax.optimization_barrier(y.mT)[..., None, :, :]

    zeros = jnp.zeros_like(y, shape=(*x.shape[:-2], *y.shape[-2:]))

    def step(total: Array, start: Array, size: int) -> Array:
        a, w = (lax.dynamic_slice_in_dim(some, start, size, -2, allow_negative_indices=False) for some in (x, weights))
        return total + sum(term(y - a[..., i, :, None], w[..., i, None, :]) for i in range(size))

    return in_passes(rows, _POINTS, step, zeros).sum(-3).mT


def _by_features(x: Array, y: Array, weights: Array, term: Callable[[Array, Array], Array]) -> Array:
    """For each point of `x`, the sum over those of `y` of `term(x - y, weight)`, a few features at a time."""
    x, y, weights = lax.optimization_barrier((x.mT, y.mT, weights))

    def step(found: Array, start: Array, size: int) -> Array:
        a, b = (lax.dynamic_slice_in_dim(some, start, size, -2, allow_negative_indices=False) for some in (x, y))
        sums = [term(a[..., i, :, None] - b[..., i, None, :], weights).sum(-1) for i in range(size)]
        return lax.dynamic_update_slice_in_dim(found, jnp.stack(sums, -2), start, -2, allow_negative_indices=False)

    return in_passes(x.shape[-2], _FEATURES, step, jnp.zeros_like(x), tiles.loop).mT


def _by_differences(x: Array, y: Array, weights: Array, term: Callable[[Array, Array], Array]) -> Gradients:
    def run(by_points: bool) -> Gradients:
        if by_points:
            whole, by_x = meshes.undivided(y, -2, -1), meshes.undivided(weights, -1)
            return _pulls(whole, x, by_x.mT, term), meshes.undivided(_pulls(x, whole, by_x, term), -2, -1)
        if are_many(x, y):
            return _by_features(x, y, weights, term), _by_features(y, x, weights.mT, term)
        # The two sums share no term, so neither is stored.
        a, b = jnp.moveaxis(x, -1, 0)[..., None], jnp.moveaxis(y, -1, 0)[..., None, :]
        return jnp.moveaxis(term(a - b, weights).sum(-1), 0, -1), jnp.moveaxis(term(b - a, weights).sum(-2), 0, -1)

    return ByBackend(cpu=True, accelerator=False).apply(run)


def centred(x: Array, y: Array, distances: Array, *, squared: bool) -> tuple[Array, Array, Array]:
    """The points about their centre, and for each pair whether matrix products of those keep its digits."""
    centre = y.mean(-2, keepdims=True)
    a, b = x - centre, y - centre
    radii = (a * a).sum(-1, keepdims=True) + (b * b).sum(-1, keepdims=True).mT
    far = (distances if squared else distances * distances) >= _CLOSEST**2 * radii
    return a, b, (radii > square_limits(x.dtype)[0]) & (radii < jnp.inf) & (far | (distances == 0))


def _springs(x: Array, y: Array, weights: Array, distances: Array, *, squared: bool) -> Gradients:
    """The sums of `weights * (x - y)` for each point."""

    def exact(x: Array, y: Array, weights: Array, distances: Array) -> Gradients:
        return _by_differences(x, y, weights, jnp.multiply)

    def fastest(x: Array, y: Array, weights: Array, distances: Array) -> Gradients:
        a, b, safe = centred(x, y, distances, squared=squared)

        def by_products() -> Gradients:
            apart, product = (
                jnp.where(distances == 0, 0, weights),
                partial(dots.matmul, precision=PRECISE, most=_MANY_POINTS),
            )
            return (
                a * apart.sum(-1)[..., None] - product(apart, b),
                b * apart.sum(-2)[..., None] - product(a.mT, apart).mT,
            )

        return shortcut(safe, by_products, lambda: exact(x, y, weights, distances), costly=True)

    def run(few: int) -> Gradients:
        narrow = is_known(x.shape[-1]) and x.shape[-1] <= few
        return (exact if narrow else with_derivatives_of(exact, fastest))(x, y, weights, distances)

    return ByBackend(cpu=-1, accelerator=_FEATURES if are_many(x, y) else _FEW_FEATURES).apply(run)


def _signed(gap: Array, weight: Array) -> Array:
    return jnp.sign(gap) * weight


def of_directions(x: Array, of_x: Moments, grad: Array) -> Array:
    """Pull `grad` back through `unit`, or push a tangent forward: the Jacobian is symmetric."""
    u = unit(x, of_x)
    return (grad - u * (u * grad).sum(-1, keepdims=True)) * inverse_root(of_x.squares) * of_x.scale


def _both(x: Array, y: Array, grad: Array, out: Array, metric: Metric) -> Gradients:
    if metric == "manhattan":
        return _by_differences(x, y, grad, _signed)
    if metric == "sqeuclidean":
        return _springs(x, y, 2 * grad, out, squared=True)
    if metric == "euclidean":
        return _springs(x, y, jnp.where(out == 0, 0, grad) / jnp.where(out == 0, 1, out), out, squared=False)
    of_x, of_y = (lengths(points, (x.ndim - 1,)) for points in (x, y))
    grad = jnp.where((of_x.squares == 0) | (of_y.squares.mT == 0), 0, grad)
    of_u, of_v = _springs(unit(x, of_x), unit(y, of_y), grad, out, squared=True)
    return of_directions(x, of_x, of_u), of_directions(y, of_y, of_v)


def pairwise_distances_bp(
    x: Array, y: Array | None, grad: Array, *, out: Array, metric: Metric
) -> tuple[Array, Array | None]:
    of_x, of_y = _both(x, x if y is None else y, grad, out, metric)
    return (of_x + of_y, None) if y is None else (of_x, of_y)


def cosine_similarity_bp(x: Array, y: Array, grad: Array, *, saved: Angle, axis: int) -> Gradients:
    # Each gradient takes its own copies of the lengths, or XLA's CPU backend would store the directions.
    first, second = lax.optimization_barrier((saved, saved))

    def of(own: Array, other: Array, length: Moments, other_length: Moments) -> Array:
        along = tiles.summed_to(grad * saved.cosine, length.squares.shape)
        pull = contracted(grad, unit(other, other_length), own.shape)
        return (pull - unit(own, length) * along) * inverse_root(length.squares) * length.scale

    return of(x, y, first.of_x, first.of_y), of(y, x, second.of_y, second.of_x)
