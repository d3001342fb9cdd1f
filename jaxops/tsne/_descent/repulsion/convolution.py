"""Convolves a grid of B-spline weights with the similarity w, by FFT."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics.rows import PRECISE, ceil_div

# Elements in one FFT call. From 2**15 on, XLA's CPU FFT uses a number of threads that varies between runs, and its
# rounding varies with it.
_FFT_TILE = ByBackend(cpu=2**15 - 1, accelerator=2**28)
# The CPU transforms this many lines at once with SIMD, and any left over one by one.
_LANES = 8


def _spectrum_factors(size: int, spacing: float, dof: float) -> tuple[np.ndarray, np.ndarray]:
    """Weights (m,) and one-dimensional spectra (m, 2 size) whose weighted outer products sum to the kernel's spectrum.

    w is a mixture of Gaussians, the mean of exp(-t d² / dof) over t ~ Gamma(dof), and Gaussians are separable. A few
    dozen nodes in log t thus replace a third FFT in every step, and no spectrum has to be kept.
    """
    log_t = math.log(dof) + np.arange(4 - math.log(min(dof, 1)), -60 / min(dof, 1), -0.6) / math.sqrt(max(dof, 1))
    log_weights = dof * log_t - np.exp(log_t)
    weights, rates = np.exp(log_weights - log_weights.max()), np.exp(log_t) / dof
    weights /= weights.sum()
    # Gaussians much wider than the grid are all the same constant.
    narrow = rates * (size * spacing) ** 2 > 1e-3
    kept = narrow & (weights > 1e-12)
    weights, rates = np.append(weights[kept], weights[~narrow].sum()), np.append(rates[kept], 0)
    frequency = np.fft.fftfreq(2 * size)
    spectra = np.fft.fft(np.exp(-rates[:, None] * (frequency * 2 * size * spacing) ** 2)).real
    return weights, spectra / ((2 + np.cos(2 * np.pi * frequency)) / 3) ** 2


def _spectrum(density: Array, spacing: float, dof: float) -> Array:
    dimensions, size = density.ndim, len(density)
    weights, spectra = _spectrum_factors(size, spacing, dof)
    factors = [spectra] * (dimensions - 1) + [weights[:, None] * spectra[:, : size + 1]]
    # The barrier keeps XLA from folding the product into a large constant, which would take seconds to compile.
    on_device = lax.optimization_barrier([jnp.asarray(x, density.dtype) for x in factors])
    subscripts = ",".join(f"m{axis}" for axis in "abc"[:dimensions]) + "->" + "abc"[:dimensions]
    return jnp.einsum(subscripts, *on_device, precision=PRECISE)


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


def convolve(density: Array, spacing: float, dof: float) -> Array:
    """The potential on a square grid. Going axis by axis skips the lines that are all padding or are cut off again."""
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

        def filtered(lines: Array, spectrum: Array) -> Array:
            transform = forward(lines)
            return inverse(lax.complex(transform.real * spectrum, transform.imag * spectrum))

        if axis == 0:
            return along(filtered, x, _spectrum(density, spacing, dof))
        return along(inverse, through(axis - 1, along(forward, x)))

    return through(density.ndim - 1, density)
