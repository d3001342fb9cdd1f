"""The tangent of the distances between all pairs of points."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.backend import ByBackend, shortcut
from jaxops._numerics import meshes
from jaxops._numerics.basics import PRECISE
from jaxops._numerics.carries import in_passes
from jaxops.backward.distance import centred, of_directions
from jaxops.forward.distance import Metric, are_many, differences, lengths, unit

# Points, and how they move.
Moving = tuple[Array, Array]

# The features in one pass over the result.
_FEATURES = 16


def _by_differences(x: Moving, y: Moving, term: Callable[[Array, Array], Array], like: Array) -> Array:
    """For each pair, the sum over the features of `term(difference, its tangent)`."""

    def by_passes() -> Array:
        def step(total: Array, start: Array, size: int) -> Array:
            a, of_a, b, of_b = (
                lax.dynamic_slice_in_dim(c, start, size, -2, allow_negative_indices=False) for c in columns
            )
            return total + sum(
                term(a[..., i, :, None] - b[..., i, None, :], of_a[..., i, :, None] - of_b[..., i, None, :])
                for i in range(size)
            )

        columns = lax.optimization_barrier(
            [meshes.undivided(a.mT, -2) for a in x] + [meshes.undivided(b.mT, -2, -1) for b in y]
        )
        return in_passes(x[0].shape[-1], _FEATURES, step, jnp.zeros_like(like))

    choice = ByBackend(cpu=True, accelerator=are_many(x[0], y[0]))
    return choice.apply(lambda passes: by_passes() if passes else term(*map(differences, x, y)).sum(0))


def _signed(gap: Array, moved: Array) -> Array:
    """`sign(gap) * moved` unless the gap is NaN, in half the time."""
    return jnp.where(gap > 0, moved, jnp.where(gap < 0, -moved, 0))


def _stretches(x: Moving, y: Moving, distances: Array, *, squared: bool) -> Array:
    """For each pair, the product of its difference with the tangent of that; over its distance unless `squared`."""

    def weights(distances: Array) -> Array | float:
        return 1.0 if squared else jnp.where(distances == 0, 0, 1 / jnp.where(distances == 0, 1, distances))

    def exact(x: Moving, y: Moving, distances: Array) -> Array:
        factors = weights(distances)
        return _by_differences(x, y, lambda gap, moved: gap * factors * moved, distances)

    def fastest(x: Moving, y: Moving, distances: Array) -> Array:
        (a, b, safe), of_a, of_b = centred(x[0], y[0], distances, squared=squared), x[1], y[1]

        def by_products() -> Array:
            crossed = jnp.matmul(jnp.concatenate([a, of_a], -1), jnp.concatenate([of_b, b], -1).mT, precision=PRECISE)
            own = (a * of_a).sum(-1)[..., None] + (b * of_b).sum(-1)[..., None, :]
            return jnp.where(distances == 0, 0, (own - crossed) * weights(distances))

        return shortcut(safe, by_products, lambda: exact(x, y, distances), costly=True)

    return with_derivatives_of(exact, fastest)(x, y, distances)


def pairwise_distances(
    x: Array, y: Array | None, directions: tuple[Array | None, Array | None], *, out: Array, metric: Metric
) -> Array:
    first = x, jnp.zeros_like(x) if directions[0] is None else directions[0]
    second = first if y is None else (y, jnp.zeros_like(y) if directions[1] is None else directions[1])
    if metric == "manhattan":
        return _by_differences(first, second, _signed, out) * jnp.where(jnp.isnan(out), jnp.nan, 1)
    if metric == "euclidean":
        return _stretches(first, second, out, squared=False)
    if metric == "sqeuclidean":
        return 2 * _stretches(first, second, out, squared=True)
    of_x, of_y = (lengths(points, (x.ndim - 1,)) for points, _ in (first, second))
    u, v = ((unit(p, own), of_directions(p, own, t)) for (p, t), own in ((first, of_x), (second, of_y)))
    return jnp.where((of_x.squares == 0) | (of_y.squares.mT == 0), 0, _stretches(u, v, out, squared=True))
