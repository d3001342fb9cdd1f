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

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.tsne._descent.repulsion.convolution import convolve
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


class Grid(NamedTuple):
    size: int
    spacing: float

    @property
    def reach(self) -> float:
        return (self.size - _MARGIN) * self.spacing


def ladder(dimensions: int, dof: float, reach: float = math.inf) -> tuple[Grid, ...]:
    """The grids to choose from, smallest first, up to the first that covers `reach`."""
    # Heavier tails come with a narrower peak.
    scale, sizes = math.sqrt(min(dof, 1)), _SIZES[dimensions]
    grids = [Grid(sizes[0], _FINE_SPACING * scale), *(Grid(size, _SPACING * scale) for size in sizes[1:])]
    return tuple(grids[: 1 + sum(grid.reach < reach for grid in grids)])


def level(y: Array, grids: Sequence[Grid]) -> Array:
    """The first grid that covers the map, or `len(grids)`."""
    extent = (y.T.max(1) - y.T.min(1)).max()
    return (extent > jnp.array([grid.reach for grid in grids], y.dtype)).sum(dtype=jnp.int32)


def _convolve(grid: Grid, dof: float, shards: Shards, density: Array) -> Array:
    """Turn the corner of `density` that `grid` covers into the potential."""
    potential = convolve(shards.sum(density[(slice(grid.size),) * density.ndim]), grid.spacing, dof)
    return lax.dynamic_update_slice(density, potential, (0,) * density.ndim)


def _spline(t: Array) -> tuple[list[Array], list[Array]]:
    """The weights of the four cells around a point at fraction `t` of the second, and their derivatives."""
    s = 1 - t
    weights = [s * s * s / 6, 2 / 3 + t * t * (t / 2 - 1), 2 / 3 + s * s * (s / 2 - 1), t * t * t / 6]
    return weights, [-s * s / 2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2]


def _interpolate(near: Array, factors: Sequence[Sequence[Array]]) -> Array:
    """Contract (n, 4, ..., 4) with four vectors for each axis. Unrolled, since XLA is slow at such short sums."""
    if not factors:
        return near
    return functools.reduce(operator.add, (f * _interpolate(near[:, i], factors[1:]) for i, f in enumerate(factors[0])))


def repulsion(y: Array, dof: float, shards: Shards, grids: Sequence[Grid]) -> tuple[Array, Array]:
    """The map must fit one of `grids`. Only the convolution depends on which, so only it is compiled for each."""
    (n, dimensions), chosen = y.shape, level(y, grids)
    spacing = jnp.array([grid.spacing for grid in grids], y.dtype)[chosen]
    points, real = shards.share(y)
    position = points.T / spacing
    cell = jnp.floor(position)
    corner = (cell - jnp.floor(y.T.min(1, keepdims=True) / spacing)).astype(jnp.int32).T
    weights, slopes = zip(*map(_spline, position - cell), strict=True)

    axes, window = tuple(range(dimensions)), tuple(range(1, dimensions + 1))
    mass = real.astype(y.dtype)
    for axis in axes:
        mass = mass[..., None] * jnp.stack(weights[axis], 1).reshape(-1, *(1,) * axis, 4)
    empty = jnp.zeros((grids[-1].size,) * dimensions, y.dtype)
    density = lax.scatter_add(empty, corner, mass, lax.ScatterDimensionNumbers(window, (), axes), mode="clip")
    potential = lax.switch(chosen, [jax.tree_util.Partial(_convolve, g, dof, shards) for g in grids], density)

    near = lax.gather(potential, corner, lax.GatherDimensionNumbers(window, (), axes), (4,) * dimensions, mode="clip")
    # Each point feels itself with w = 1.
    z = shards.sum(jnp.where(real, _interpolate(near, weights) - 1, 0).sum())
    gradient = [_interpolate(near, [*weights[:a], slopes[a], *weights[a + 1 :]]) for a in axes]
    force = shards.join(jnp.stack(gradient, 1), n) / (-2 * spacing)
    # The true forces sum to zero, so what remains is the grid's error.
    return z, force - force.mean(0)
