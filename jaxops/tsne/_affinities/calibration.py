"""Turns each row's spreads into probabilities of a given perplexity, in NumPy for its arrays and else in JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._numerics.basics import TILE, map_blocks
from jaxops.tsne import _host
from jaxops.tsne._types import namespace

# Gaps lie in [0, 1], so this range of log β spans everything from uniform to the nearest neighbour alone.
_LOG_BETA_RANGE = (-20.0, 85.0)
_MAX_STEPS = 100
# A step holds half a dozen arrays of a block's size.
_HOST_BLOCK = _host.BLOCK // 4


def conditional(spreads: Any, power: int, perplexities: tuple[float, ...]) -> Any:
    """Rows proportional to exp(-β spread ** power), for a power of 1 or 2, averaged over the perplexities."""
    xp = namespace(spreads)
    gaussian = _calibrated if xp is np else _gaussian

    def block(spreads: Any) -> Any:
        present = spreads != xp.inf
        # β absorbs any shift and scale of a row, so these need no gradient.
        top = _host.constant(xp.where(present, spreads, 0).max(1, keepdims=True))
        least = xp.minimum(_host.constant(spreads.min(1, keepdims=True)), top)
        spreads, top = xp.where(present, spreads, least), xp.where(top > 0, top, 1)
        # Subtracting first makes the nearest neighbours' gaps exactly 0, however the rest is rounded.
        gaps = (spreads - least) / top * (1 if power == 1 else (spreads / top + least / top) / 2)
        return sum((gaussian(gaps, present, p) for p in perplexities), xp.zeros_like(gaps)) / len(perplexities)

    if xp is np:
        return _host.map_rows(lambda rows: block(spreads[rows]), len(spreads), _HOST_BLOCK // spreads.shape[1])
    return map_blocks(block, TILE.now() // spreads.shape[1], spreads)


def _weights(gaps: Any, present: Any, log_beta: Any) -> tuple[Any, Any]:
    """The energies β gap, and the weights that they give."""
    xp = namespace(gaps)
    energy = xp.minimum(xp.exp(log_beta) * gaps, 200)
    return energy, xp.where(present, xp.exp(-energy), 0)


def _distribution(gaps: Any, present: Any, log_beta: Any) -> tuple[Any, Any, Any]:
    """The probabilities, the energies less their mean, and their variance."""
    energy, weights = _weights(gaps, present, log_beta)
    p = weights / namespace(gaps).maximum(weights.sum(1, keepdims=True), 1)
    centered = energy - (p * energy).sum(1, keepdims=True)
    return p, centered, (p * centered**2).sum(1, keepdims=True)


def _log_beta(gaps: Any, present: Any, perplexity: float) -> Any:
    """Newton's method on log β, falling back on bisection when a step leaves the bracket."""
    xp = namespace(gaps)
    target, tolerance = math.log(perplexity), 30 * xp.finfo(gaps.dtype).eps
    # No β gives a perplexity below the number of nearest neighbours that tie, or above the number of neighbours.
    too_many_ties = (present & (gaps == 0)).sum(1, gaps.dtype, keepdims=True) >= perplexity
    too_few = present.sum(1, gaps.dtype, keepdims=True) <= perplexity

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, done, at, low, high = state
        energy, weights = _weights(gaps, present, at)
        # One sum for all three. The variance may cancel, but it only steers.
        total, first, second = xp.stack([weights, weights * energy, weights * energy**2]).sum(2, keepdims=True)
        excess, slope = xp.log(total) + first / total - target, second / total - (first / total) ** 2
        low, high = xp.where(excess > 0, at, low), xp.where(excess > 0, high, at)
        newton = at + xp.clip(excess / xp.maximum(slope, 1e-30), -3, 3)
        proposal = xp.where((newton > low) & (newton < high), newton, (low + high) / 2)
        done |= (xp.abs(excess) < tolerance) | (proposal == at)
        return count + 1, done, xp.where(done, at, proposal), low, high

    low, high = (xp.full((len(gaps), 1), end, gaps.dtype) for end in _LOG_BETA_RANGE)
    guess = xp.clip(1.5 - xp.log(gaps.mean(1, keepdims=True)), low, high)
    start = xp.where(too_few, low, xp.where(too_many_ties, high, guess))
    state: tuple[Any, ...] = xp.int32(0), too_few | too_many_ties, start, low, high
    return _host.while_loop(lambda state: (state[0] < _MAX_STEPS) & ~state[1].all(), step, state)[2]


def _calibrated(gaps: Any, present: Any, perplexity: float) -> Any:
    return _distribution(gaps, present, _log_beta(gaps, present, perplexity))[0]


_gaussian = jax.custom_jvp(_calibrated, nondiff_argnums=(2,))


@_gaussian.defjvp
def _gaussian_jvp(
    perplexity: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """β moves so that the entropy stays put, which takes out the part of the energies' change that is along them."""
    log_beta = _log_beta(*primals, perplexity)
    p, centered, variance = _distribution(*primals, log_beta)
    # A row at either end of the range is uniform, over its ties or over all, and taken to be constant.
    free = (log_beta > _LOG_BETA_RANGE[0]) & (log_beta < _LOG_BETA_RANGE[1]) & (variance > 0)
    change = jnp.where(free, jnp.exp(log_beta), 0) * tangents[0]
    along = (p * centered * change).sum(1, keepdims=True) / jnp.where(free, variance, 1)
    return p, p * ((p * change).sum(1, keepdims=True) + along * centered - change)
