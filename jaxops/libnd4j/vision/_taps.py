"""Which pixels a resized one reads along an axis, and with what weights, by the conventions of TensorFlow and libnd4j.

Each method takes the old and the new length, and returns places and weights of shape (new, taps). They depend on
shapes alone, so NumPy works them out while the op is traced.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Taps = tuple[np.ndarray, np.ndarray]
Kernel = Callable[[np.ndarray], np.ndarray]

_CUBIC_STEPS = 1024  # the size of the table in which libnd4j looks the weights up


class Grid(NamedTuple):
    """How the new pixels lie on the old: with the corners aligned, with the centres at half pixels, or neither."""

    old: int
    new: int
    align: bool = False
    half: bool = False

    @property
    def scale(self) -> float:
        return (self.old - 1) / (self.new - 1) if self.align and min(self.old, self.new) > 1 else self.old / self.new

    def centres(self, dtype: type = np.float64) -> np.ndarray:
        """Where each new pixel lies. A method that rounds this asks for float32, so that it rounds as libnd4j does."""
        return (np.arange(self.new, dtype=dtype) + dtype(0.5 * self.half)) * dtype(self.scale)


def nearest(grid: Grid) -> np.ndarray:
    """Just the places, one for each pixel."""
    places = np.floor(grid.centres(np.float32).astype(float) + 0.5 * grid.align)
    return np.minimum(places.astype(int), grid.old - 1)


def bilinear(grid: Grid) -> Taps:
    at = np.clip(grid.centres() - 0.5 * grid.half, 0, grid.old - 1)[:, None]
    return np.hstack([np.floor(at), np.ceil(at)]).astype(int), np.hstack([1 - at % 1, at % 1])


def bicubic(grid: Grid) -> Taps:
    at = (grid.centres(np.float32) - np.float32(0.5 * grid.half)).astype(float)[:, None]
    offsets, fraction = np.arange(-1, 3), np.rint(at % 1 * _CUBIC_STEPS) / _CUBIC_STEPS
    places, weights = np.floor(at).astype(int) + offsets, keys(abs(offsets - fraction), -0.5 if grid.half else -0.75)
    return _inside(grid, places, weights) if grid.half else (np.clip(places, 0, grid.old - 1), weights)


def area(grid: Grid) -> Taps:
    start = grid.centres()[:, None]
    places = np.floor(start).astype(int) + np.arange(math.ceil(grid.scale) + 1)
    overlap = np.minimum(places + 1, start + grid.scale) - np.maximum(places, start)
    return np.minimum(places, grid.old - 1), np.maximum(overlap, 0) / grid.scale


def filtered(grid: Grid, kernel: Kernel, radius: float, antialias: bool) -> Taps:
    """A kernel at half-pixel centres, which against aliasing is stretched by as much as the image shrinks."""
    stretch, at = max(grid.scale, 1) if antialias else 1, grid.centres()[:, None] - 0.5
    places = np.ceil(at - radius * stretch).astype(int) + np.arange(math.ceil(2 * radius * stretch) + 1)
    distance = abs(places - at) / stretch
    return _inside(grid, places, np.where(distance < radius, kernel(distance), 0))


def _inside(grid: Grid, places: np.ndarray, weights: np.ndarray) -> Taps:
    """Drop the taps outside the image, and rescale the rest."""
    weights = np.where((places >= 0) & (places < grid.old), weights, 0)
    return np.clip(places, 0, grid.old - 1), weights / weights.sum(1, keepdims=True)


def keys(d: np.ndarray, a: float = -0.5) -> np.ndarray:
    """Keys, "Cubic convolution interpolation for digital image processing", 1981."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)


def mitchell(d: np.ndarray) -> np.ndarray:
    """Mitchell and Netravali, "Reconstruction filters in computer graphics", 1988, with B = C = 1 / 3."""
    return np.where(d < 1, np.polyval([21, -36, 0, 16], d), np.polyval([-7, 36, -60, 32], d)) / 18


def lanczos(radius: int) -> tuple[Kernel, float]:
    return lambda d: np.sinc(d) * np.sinc(d / radius), radius
