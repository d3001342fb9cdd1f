"""Turns each row's spreads into probabilities of a given perplexity."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.basics import TILE, map_blocks

# Gaps lie in [0, 1], so this range of log β spans everything from uniform to the nearest neighbour alone.
_LOG_BETA_RANGE = (-20.0, 85.0)
_MAX_STEPS = 100


def conditional(spreads: Array, power: int, perplexities: tuple[float, ...]) -> Array:
    """Rows proportional to exp(-β spread ** power), for a power of 1 or 2, averaged over the perplexities."""

    def block(spreads: Array) -> Array:
        present = spreads != jnp.inf
        # β absorbs any shift and scale of a row, so these need no gradient.
        top = lax.stop_gradient(jnp.where(present, spreads, 0).max(1, keepdims=True))
        least = jnp.minimum(lax.stop_gradient(spreads.min(1, keepdims=True)), top)
        spreads, top = jnp.where(present, spreads, least), jnp.where(top > 0, top, 1)
        # Subtracting first makes the nearest neighbours' gaps exactly 0, however the rest is rounded.
        gaps = (spreads - least) / top * (1 if power == 1 else (spreads / top + least / top) / 2)
        return sum((_gaussian(gaps, present, p) for p in perplexities), jnp.zeros_like(gaps)) / len(perplexities)

    return map_blocks(block, TILE.now() // spreads.shape[1], spreads)


def _weights(gaps: Array, present: Array, log_beta: Array) -> tuple[Array, Array]:
    """The energies β gap, and the weights that they give."""
    energy = jnp.minimum(jnp.exp(log_beta) * gaps, 200)
    return energy, jnp.where(present, jnp.exp(-energy), 0)


def _distribution(gaps: Array, present: Array, log_beta: Array) -> tuple[Array, Array, Array]:
    """The probabilities, the energies less their mean, and their variance."""
    energy, weights = _weights(gaps, present, log_beta)
    p = weights / jnp.maximum(weights.sum(1, keepdims=True), 1)
    centered = energy - (p * energy).sum(1, keepdims=True)
    return p, centered, (p * centered**2).sum(1, keepdims=True)


def _log_beta(gaps: Array, present: Array, perplexity: float) -> Array:
    """Newton's method on log β, falling back on bisection when a step leaves the bracket."""
    target, tolerance = math.log(perplexity), 30 * jnp.finfo(gaps.dtype).eps
    # No β gives a perplexity below the number of nearest neighbours that tie, or above the number of neighbours.
    too_many_ties = (present & (gaps == 0)).sum(1, gaps.dtype, keepdims=True) >= perplexity
    too_few = present.sum(1, gaps.dtype, keepdims=True) <= perplexity

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, done, at, low, high = state
        energy, weights = _weights(gaps, present, at)
        # One sum for all three. The variance may cancel, but it only steers.
        total, first, second = jnp.stack([weights, weights * energy, weights * energy**2]).sum(2, keepdims=True)
        excess, slope = jnp.log(total) + first / total - target, second / total - (first / total) ** 2
        low, high = jnp.where(excess > 0, at, low), jnp.where(excess > 0, high, at)
        newton = at + jnp.clip(excess / jnp.maximum(slope, 1e-30), -3, 3)
        proposal = jnp.where((newton > low) & (newton < high), newton, (low + high) / 2)
        done |= (jnp.abs(excess) < tolerance) | (proposal == at)
        return count + 1, done, jnp.where(done, at, proposal), low, high

    low, high = (jnp.full((len(gaps), 1), end, gaps.dtype) for end in _LOG_BETA_RANGE)
    guess = jnp.clip(1.5 - jnp.log(gaps.mean(1, keepdims=True)), low, high)
    start = jnp.where(too_few, low, jnp.where(too_many_ties, high, guess))
    state: tuple[Array, ...] = jnp.int32(0), too_few | too_many_ties, start, low, high
    return lax.while_loop(lambda state: (state[0] < _MAX_STEPS) & ~state[1].all(), step, state)[2]


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _gaussian(gaps: Array, present: Array, perplexity: float) -> Array:
    return _distribution(gaps, present, _log_beta(gaps, present, perplexity))[0]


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
