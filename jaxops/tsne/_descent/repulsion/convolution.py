"""Convolves a grid of B-spline weights with the similarity w, by FFT."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import PRECISE, ceil_div

# Elements in one FFT call. From 2**15 on, XLA's CPU FFT uses a number of threads that varies between runs, and its
# rounding varies with it.
_FFT_TILE = ByBackend(cpu=2**15 - 1, accelerator=2**28)
# The CPU transforms this many lines at once with SIMD, and any left over one by one.
_LANES = 8


class Mixture(NamedTuple):
    """The sum of Gaussians `weights * exp(-rates * d²)`.

    w is one, the mean of exp(-t d² / dof) over t ~ Gamma(dof), and Gaussians are separable. A few dozen nodes in log t
    thus replace a third FFT in every step, and no spectrum has to be kept.
    """

    weights: np.ndarray
    rates: np.ndarray

    @classmethod
    def of_similarity(cls, dof: float, extent: float) -> "Mixture":
        steps = np.arange(4 - math.log(min(dof, 1)), -60 / min(dof, 1), -0.6)
        log_t = math.log(dof) + steps / math.sqrt(max(dof, 1))
        log_weights = dof * log_t - np.exp(log_t)
        weights, rates = np.exp(log_weights - log_weights.max()), np.exp(log_t) / dof
        weights /= weights.sum()
        # Gaussians much wider than the grid are all the same constant.
        narrow = rates * extent**2 > 1e-3
        kept = narrow & (weights > 1e-12)
        return cls(np.append(weights[kept], weights[~narrow].sum()), np.append(rates[kept], 0))

    def factors(self, period: int, spacing: float, dimensions: int) -> list[np.ndarray]:
        """A spectrum for each axis and Gaussian, divided by the spline's squared. The last axis is the real FFT's."""
        frequency = np.fft.fftfreq(period)
        spectra = np.fft.fft(np.exp(-self.rates[:, None] * (frequency * period * spacing) ** 2)).real
        spectra /= ((2 + np.cos(2 * np.pi * frequency)) / 3) ** 2
        return [spectra] * (dimensions - 1) + [self.weights[:, None] * spectra[:, : period // 2 + 1]]


def spectrum(factors: Sequence[Array]) -> Array:
    axes = "abc"[: len(factors)]
    # The barrier keeps XLA from folding the product into a large constant, which would take seconds to compile.
    on_device = lax.optimization_barrier(list(factors))
    return jnp.einsum(",".join(f"m{axis}" for axis in axes) + "->" + axes, *on_device, precision=PRECISE)


def _map_lines(function: Callable[..., Array], *arrays: Array, axis: int, block: int) -> Array:
    """Apply a function of matrices, a line to each row, to the lines of `arrays` along `axis`, `block` at a time."""
    moved = [jnp.moveaxis(x, axis, -1) for x in arrays]
    lines = [x.reshape(-1, x.shape[-1]) for x in moved]
    count = len(lines[0])

    # Slices are clamped, so the last block overlaps the one before it and nothing is padded.
    def result(i: int | Array) -> Array:
        return function(*(lax.dynamic_slice_in_dim(x, i * block, block, allow_negative_indices=False) for x in lines))

    def fill(i: Array, out: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(out, result(i), i * block, 0, allow_negative_indices=False)

    if count <= block:
        out = function(*lines)
    else:
        like = jax.eval_shape(result, 0)
        empty = jnp.zeros_like(lines[0], like.dtype, shape=(count, like.shape[1]))
        out = lax.fori_loop(0, ceil_div(count, block), fill, empty)
    return jnp.moveaxis(out.reshape(*moved[0].shape[:-1], -1), -1, axis)


def convolve(density: Array, kernel: Array) -> Array:
    """The potential on a square grid, given the kernel's spectrum on one twice its size.

    Going axis by axis skips the lines that are all padding or are cut off again.
    """
    size, padded = len(density), 2 * len(density)
    block = max(_FFT_TILE.now() // padded // _LANES * _LANES, 1)

    def through(axis: int, x: Array) -> Array:
        """Convolve along the axes up to `axis`, given the transform along those after it."""
        fft, ifft = (jnp.fft.rfft, jnp.fft.irfft) if axis == density.ndim - 1 else (jnp.fft.fft, jnp.fft.ifft)
        along = partial(_map_lines, axis=axis, block=block)

        def forward(lines: Array) -> Array:
            return fft(lines, padded)

        def inverse(lines: Array) -> Array:
            return ifft(lines)[:, :size]

        def filtered(lines: Array, gains: Array) -> Array:
            transform = forward(lines)
            return inverse(lax.complex(transform.real * gains, transform.imag * gains))

        if axis == 0:
            return along(filtered, x, kernel)
        return along(inverse, through(axis - 1, along(forward, x)))

    return through(density.ndim - 1, density)
