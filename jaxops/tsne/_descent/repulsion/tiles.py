"""The convolution of a plane on a CPU, in two parts, as in Ewald's summation.

The narrow Gaussians of w are convolved tile by tile, and the wide ones on a coarser grid. This does a third of the
work of one padded FFT, and does it in the cache. The number of tiles follows the map, so one program serves all sizes.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.basics import PRECISE, ceil_div, take_clamped
from jaxops.tsne._descent.repulsion import convolution
from jaxops.tsne._descent.repulsion.convolution import Mixture

_SIDE = 128
# A tile feels the mass in this many cells around it. With them it is just small enough for a repeatable FFT.
_HALO = 16
COARSENING = 4
# The deviation, in cells, that parts the Gaussians: the halo holds 3.8 of them, and a coarse cell resolves one.
_NARROW = 4.2
# A coarse spline reaches this many coarse cells to either side.
_REACH = 2
# The cells that stay empty at each end of a grid.
BORDER = _HALO + _REACH * COARSENING


def grid_size(cells: int) -> int:
    """The size of a grid whose tiles cover so many cells."""
    return cells + 2 * _HALO


def _splines(coarse: int, first: int, fine: int) -> np.ndarray:
    """Coarse cubic B-splines as sums of fine ones, which is exact. The first is centred on the fine cell `first`."""
    taps = functools.reduce(np.convolve, [np.ones(COARSENING)] * 4) / COARSENING**3
    offsets = np.arange(fine) - first - COARSENING * np.arange(coarse)[:, None]
    return np.interp(offsets, np.arange(len(taps)) - len(taps) // 2, taps, left=0, right=0)


def _window(x: Array, corner: Sequence[Array], side: int) -> Array:
    return lax.dynamic_slice(x, corner, (side, side), allow_negative_indices=False)


def _sandwich(matrix: np.ndarray, x: Array) -> Array:
    matrix = matrix.astype(x.dtype)
    return lax.dot(lax.dot(matrix, x, precision=PRECISE), matrix.T.copy(), precision=PRECISE)


def convolve(density: Array, used: Array, spacings: Sequence[float], chosen: Array, dof: float) -> Array:
    """The potential, where `used[axis]` cells after the border hold all the mass and lie `spacings[chosen]` apart."""
    size, dtype, window, share = len(density), density.dtype, grid_size(_SIDE), _SIDE // COARSENING
    whole, coarse = Mixture.of_similarity(dof, size * max(spacings)), (size - 2 * _HALO) // COARSENING
    parts = []
    for spacing in spacings:
        narrow = 2 * whole.rates * (_NARROW * spacing) ** 2 > 1
        near = whole._replace(weights=whole.weights * narrow).factors(window, spacing, 2)
        far = whole._replace(weights=whole.weights * ~narrow).factors(2 * coarse, COARSENING * spacing, 2)
        parts.append([*near, *far])
    factors = [take_clamped(jnp.asarray(np.array(options, dtype)), chosen) for options in zip(*parts, strict=True)]
    kernel, (down, across) = convolution.spectrum(factors[:2]), ceil_div(used + 2 * (BORDER - _HALO), _SIDE)

    def by_tiles(part: Callable[..., Array], side: int, stride: int, offset: int) -> Array:
        def visit(i: Array, total: Array) -> Array:
            tile = lax.div(i, across), lax.rem(i, across)
            found = part(_window(density, [_SIDE * t for t in tile], window), tile)
            return lax.dynamic_update_slice(
                total, found, [offset + stride * t for t in tile], allow_negative_indices=False
            )

        return lax.fori_loop(np.int32(0), down * across, visit, jnp.zeros((side, side), dtype))

    def potential(around: Array, tile: Sequence[Array]) -> Array:
        transform = lax.fft(around, lax.FftType.RFFT, around.shape)
        filtered = lax.complex(transform.real * kernel, transform.imag * kernel)
        above = _window(wide, [share * t for t in tile], share + 2 * _REACH)
        smooth = _sandwich(_splines(len(above), -_REACH * COARSENING, _SIDE).T, above)
        return lax.fft(filtered, lax.FftType.IRFFT, around.shape)[_HALO:-_HALO, _HALO:-_HALO] + smooth

    mass = by_tiles(lambda around, _: _sandwich(_splines(share, _HALO, window), around), coarse, share, 0)
    wide = jnp.pad(convolution.convolve(mass, convolution.spectrum(factors[2:])), _REACH)
    return by_tiles(potential, size, _SIDE, _HALO)
