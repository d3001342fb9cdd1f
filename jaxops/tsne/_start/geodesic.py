"""Lays out the cells of a coarse graph so that their distances match the shortest paths between them.

This unrolls curves and sheets and spreads the branches of trees. It is Isomap (Tenenbaum, de Silva and Langford, 2000)
on the cells, polished by stress majorisation (Gansner, Koren and North, 2004). So few cells take NumPy less time
than a compiler.
"""

import numpy as np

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

_OTHERS = ~np.eye(CELLS, dtype=bool)


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between each row of `a` and each of `b`. In float64, products resolve what differences do in float32."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0).astype(np.float32)


def _paths(links: np.ndarray, centers: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of the shortest paths, by Floyd and Warshall, and where there is none. An empty cell's are 0."""
    links, pairs = links * _OTHERS, present[:, None] & present & _OTHERS
    logs = np.log(squared_distances(centers, centers) + _TINY) / 2

    def relative(weights: np.ndarray) -> np.ndarray:
        return np.exp(logs - (weights * logs).sum() / (weights.sum(dtype=np.float32) + _TINY))

    totals = links.sum(1)
    stretch = np.maximum(_WEAK * np.minimum(totals[:, None], totals) / (links + _TINY), 1) ** _STRETCH
    lengths = stretch * np.clip(relative(links), 1 / _LENGTH_RANGE, _LENGTH_RANGE)
    paths = np.where((links > 0) & (stretch < _MAX_STRETCH), lengths, np.inf)
    np.fill_diagonal(paths, 0)
    for row in paths:
        np.minimum(paths, row[:, None] + row, out=paths)
    apart = (paths == np.inf) & pairs
    paths = np.where(pairs & ~apart, paths, 0)
    return np.where(apart, _GAP * (paths.max() + 1) * (1 + np.minimum(relative(apart), 2)), paths), apart


def _classical(paths: np.ndarray, mass: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Classical scaling, by subspace iteration from `y`. Each axis sheds its parts along those before it."""
    kernel = -paths * paths / 2
    for _ in range(_SCALING_STEPS):
        y = kernel @ (mass[:, None] * (y - mass @ y))
        y -= mass @ y
        for _ in range(2):
            gram = y.T @ (mass[:, None] * y)
            squares = gram.diagonal() + _TINY
            y -= y @ np.triu(gram / squares[:, None], 1)
        y /= np.sqrt(squares)
    return y * squares**0.25


@np.errstate(all="ignore")
def layout(links: np.ndarray, centers: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The cells' positions, in typical links, given their `centers` and a random `guess` with `SPARE_AXES` more."""
    mass = links.sum(1) / links.sum()
    paths, apart = _paths(links, centers, mass > 0)
    y, weights = _classical(paths, mass, guess), np.where(paths > 0, mass / paths, 0)
    weights[apart] *= _GAP_WEIGHT
    weights /= weights.sum(1, keepdims=True) + _TINY
    springs = weights * paths
    for step in range(_STRESS_STEPS):
        pushes = springs / np.sqrt(squared_distances(y, y) + 1e-6)
        y = (weights - pushes) @ y + pushes.sum(1, keepdims=True) * y
        y[:, -SPARE_AXES:] *= 1 - min(1.3 * (step + 1) / _STRESS_STEPS, 1) ** 2
    return y[:, :-SPARE_AXES]
