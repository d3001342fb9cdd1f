"""Repulsion on a grid, by one FFT convolution.

Points are spread with cubic B-splines and convolved with w, whose spectrum is divided by the spline's squared, as in
the smooth particle mesh Ewald method (Essmann et al., 1995). The potential at the points sums to Z, and the spline's
derivative gives the forces, so one field does the work of the several in FIt-SNE (Linderman et al., 2019).
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import fused_sums
from jaxops.tsne._descent.repulsion import convolution, tiles
from jaxops.tsne._shards import Shards

# Cells along each axis, by the number of dimensions. FFTs are fastest at sizes with few, small factors.
_SIZES = {
    1: (256, 1024, 4096, 16384, 65536),
    2: (64, 128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048),
    3: (32, 48, 64, 96, 128),
}
# The force error is about 1% at this spacing and falls with its cube or faster.
_SPACING = 0.4
# A small map has no far field to dilute the error of the near one, so the first grid is finer.
_FINE_SPACING = 0.1
# A spline covers 4 cells, and the origin snaps to a cell.
_MARGIN = 5
# Whether a plane is convolved in tiles. A loop over them would starve an accelerator.
_TILES = ByBackend(cpu=True, accelerator=False)
# The coarse part of a tiled grid costs the same for every map, so the largest leaves small maps to this one.
_SMALL_TILED = tiles.grid_size(512)
# The weights of the four cells around a point at fraction t of the second: a row for each power of t.
_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_SLOPE = np.polynomial.polynomial.polyder(_SPLINE)


class Grid(NamedTuple):
    """`border` cells at each end stay empty. Only a tiled grid has any."""

    size: int
    spacing: float
    border: int = 0

    @property
    def reach(self) -> float:
        return (self.size - _MARGIN - 2 * self.border) * self.spacing


def ladder(dimensions: int, dof: float, reach: float = math.inf) -> tuple[Grid, ...]:
    """The grids to choose from, smallest first, up to the first that covers `reach`, and at least two."""
    # Heavier tails come with a narrower peak.
    fine, usual, sizes = _FINE_SPACING * math.sqrt(min(dof, 1)), _SPACING * math.sqrt(min(dof, 1)), _SIZES[dimensions]
    grids = [Grid(sizes[0], fine), *(Grid(size, usual) for size in sizes[1:])]
    if dimensions == 2 and _TILES.now():
        # For a small map, it is the coarse part that must be fine.
        grids[:2] = [Grid(sizes[2], fine / tiles.COARSENING)]
        grids = [Grid(tiles.grid_size(grid.size), grid.spacing, tiles.BORDER) for grid in grids]
    return tuple(grids[: 2 + sum(grid.reach < reach for grid in grids[1:])])


def bounds(y: Array) -> tuple[Array, Array]:
    """The map's lowest corner and its extents. One reduction along rows is many times as fast as two down columns."""
    low, high = jnp.split(lax.stop_gradient(jnp.concatenate([-y.T, y.T])).max(1), 2)
    return -low, high + low


def _potential(density: Array, used: Array, chosen: Array, grids: Sequence[Grid], dof: float, shards: Shards) -> Array:
    """Turn the corner of `density` that the chosen grid covers into the potential."""

    def convolve(grid: Grid, density: Array) -> Array:
        corner = shards.sum(density[(slice(grid.size),) * density.ndim])
        if grid.border:
            potential = tiles.convolve(corner, used, [grids[0].spacing, grid.spacing], chosen, dof)
        else:
            mixture = convolution.Mixture.of_similarity(dof, grid.size * grid.spacing)
            factors = mixture.factors(2 * grid.size, grid.spacing, density.ndim)
            kernel = convolution.spectrum([jnp.asarray(x, density.dtype) for x in factors])
            potential = convolution.convolve(corner, kernel)
        return lax.dynamic_update_slice(density, potential, (0,) * density.ndim)

    if not (last := grids[-1]).border:
        return lax.switch(chosen, [functools.partial(convolve, grid) for grid in grids], density)
    if last.size < _SIZES[2][-1]:
        return convolve(last, density)
    branches = (functools.partial(convolve, grid) for grid in (last._replace(size=_SMALL_TILED), last))
    return lax.cond((used <= _SMALL_TILED - 2 * last.border).all(), *branches, density)


def _window(fractions: Array, polynomials: Sequence[np.ndarray]) -> Array:
    """The product of one polynomial of each axis's fraction, on the cells around each point: (n, 4, ..., 4)."""
    factors = []
    for axis, (t, coefficients) in enumerate(zip(fractions, polynomials, strict=True)):
        shape = [4 if other == axis else 1 for other in range(len(fractions))]
        t, rows = t.reshape(-1, *(1,) * len(shape)), coefficients.reshape(-1, 1, *shape).astype(t.dtype)
        factors.append(rows[-1])
        for row in rows[-2::-1]:
            factors[-1] = factors[-1] * t + row
    return functools.reduce(operator.mul, factors)


def repulsion(y: Array, real: Array, dof: float, shards: Shards, grids: Sequence[Grid]) -> tuple[Array, Array]:
    """The map must fit one of `grids`. Only the convolution depends on which, so only it is compiled for each."""
    (n, dimensions), (low, extents), last = y.shape, bounds(y), grids[-1]
    chosen = (extents.max() > np.array([grid.reach for grid in grids], y.dtype)).sum(dtype=jnp.int32)
    spacing = jnp.where(chosen == 0, grids[0].spacing, last.spacing).astype(y.dtype)
    position, mass = shards.share(y) / spacing, shards.share(real).astype(y.dtype)
    cell = jnp.floor(position)
    corner, fractions = (cell - jnp.floor(low / spacing)).astype(jnp.int32) + last.border, (position - cell).T

    axes, window = tuple(range(dimensions)), tuple(range(1, dimensions + 1))
    weights = _window(fractions, [_SPLINE] * dimensions) * lax.expand_dims(mass, window)
    empty = jnp.zeros((last.size,) * dimensions, y.dtype)
    density = lax.scatter_add(empty, corner, weights, lax.ScatterDimensionNumbers(window, (), axes), mode="clip")
    used = jnp.clip(extents / spacing + _MARGIN, 1, last.size - 2 * last.border).astype(jnp.int32)
    potential = _potential(density, used, chosen, grids, dof, shards)

    near = lax.gather(potential, corner, lax.GatherDimensionNumbers(window, (), axes), (4,) * dimensions, mode="clip")
    slopes = (_window(fractions, [_SLOPE if other == axis else _SPLINE for other in axes]) for axis in axes)
    felt, *gradient = fused_sums([near * factor for factor in (weights, *slopes)], *window)
    force = shards.join(jnp.stack(gradient, 1) * mass[:, None], n) / (-2 * spacing)
    # Each point feels itself with w = 1. The true forces sum to zero, so what remains is the grid's error.
    return shards.sum((felt - mass).sum()), force - force.sum(0) / real.sum()
