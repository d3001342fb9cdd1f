"""Lays out the cells of a coarse graph so that their distances match the shortest paths between them.

This unrolls curves and sheets and spreads the branches of trees. It is Isomap (Tenenbaum, de Silva and Langford, 2000)
on the cells, polished by stress majorisation (Gansner, Koren and North, 2004).
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import similarity
from jaxops._numerics.basics import PRECISE
from jaxops.tsne._neighbors.nearest import by_differences
from jaxops.tsne._start.coarse import CELLS

# A link with less than this share of its cells' links may be a short cut, and counts as longer, by this power.
_WEAK, _STRETCH = 0.02, 0.7
# A link that would be stretched more is left out.
_MAX_STRETCH = 30
# Links are within this factor of the typical length, so that no outlier and no wide gap takes over the map.
_LENGTH_RANGE = 4
# Cells with no path between them lie 1 to 3 times this share of the longest path apart, by their centres' distance.
_GAP = 0.4
# Those distances are made up, and must not bend the pieces.
_GAP_WEIGHT = 0.05
# Axes that let branches pass each other, and are then squeezed flat.
SPARE_AXES = 2
_SCALING_STEPS, _STRESS_STEPS = 30, 60
_TINY = 1e-30

_dot = partial(lax.dot, precision=PRECISE)
_OTHERS = ~np.eye(CELLS, dtype=bool)


def _paths(links: Array, centers: Array, present: Array) -> tuple[Array, Array]:
    """The lengths of the shortest paths, by Floyd and Warshall, and where there is none. An empty cell's are 0."""
    links, pairs = links * _OTHERS, present[:, None] & present & _OTHERS
    logs = jnp.log(by_differences(centers, centers, False) + _TINY) / 2

    def relative(weights: Array) -> Array:
        return jnp.exp(logs - (weights * logs).sum() / (weights.sum() + _TINY))

    totals = links.sum(1)
    stretch = jnp.maximum(_WEAK * jnp.minimum(totals[:, None], totals) / (links + _TINY), 1) ** _STRETCH
    lengths = stretch * jnp.clip(relative(links), 1 / _LENGTH_RANGE, _LENGTH_RANGE)
    lengths = jnp.where((links > 0) & (stretch < _MAX_STRETCH), lengths, jnp.where(_OTHERS, jnp.inf, 0))

    def through(cell: Array, paths: Array) -> Array:
        row = lax.dynamic_index_in_dim(paths, cell, keepdims=False, allow_negative_indices=False)
        return jnp.minimum(paths, row[:, None] + row)

    paths = lax.fori_loop(0, CELLS, through, lengths.astype(jnp.float32))
    apart = (paths == jnp.inf) & pairs
    paths = jnp.where(pairs & ~apart, paths, 0)
    return jnp.where(apart, _GAP * (paths.max() + 1) * (1 + jnp.minimum(relative(apart), 2)), paths), apart


def layout(links: Array, centers: Array, guess: Array) -> Array:
    """The cells' positions, in typical links, given their `centers` and a random `guess` with `SPARE_AXES` more."""
    mass = links.sum(1)
    mass /= mass.sum()
    (paths, apart), axes = _paths(links, centers, mass > 0), guess.shape[1]

    def scale(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Classical scaling, by subspace iteration. Each axis sheds its parts along those before it."""
        y = -_dot(paths * paths, mass[:, None] * (state[0] - _dot(mass, state[0]))) / 2
        y -= _dot(mass, y)
        for _ in range(2):
            gram = _dot(y.T, mass[:, None] * y)
            squares = gram.diagonal() + _TINY
            y -= _dot(y, jnp.triu(gram / squares[:, None], 1))
        return y * lax.rsqrt(squares), squares**0.25

    directions, sizes = lax.fori_loop(0, _SCALING_STEPS, scale, (guess, guess[0]))
    weights = jnp.where(paths > 0, mass / paths, 0) * jnp.where(apart, _GAP_WEIGHT, 1)
    weights /= weights.sum(1, keepdims=True) + _TINY

    def relax(step: Array, y: Array) -> Array:
        pushes = weights * paths * lax.rsqrt(similarity.squared_distances(y, y) + 1e-6)
        kept = 1 - jnp.minimum(1.3 * (step + 1).astype(y.dtype) / _STRESS_STEPS, 1) ** 2
        y = _dot(weights - pushes, y) + pushes.sum(1, keepdims=True) * y
        return y * jnp.where(np.arange(axes) < axes - SPARE_AXES, 1, kept)

    return lax.fori_loop(0, _STRESS_STEPS, relax, directions * sizes)[:, :-SPARE_AXES]
