"""Repulsion by the sum over all pairs.

The force on y is the sum of push (y - source). One product of the pushes with the sources gives it, and errs by no more
than the rounding of the coordinates does.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import similarity
from jaxops._numerics.rows import PRECISE, TILE, ceil_div, iota
from jaxops.tsne._shards import Shards


def _pairs(sources: Array, targets: Array) -> Array:
    """Squared distances, with a row for each source."""
    columns = zip(similarity.axes(sources), similarity.axes(targets), strict=True)
    return similarity.squared_length([s[..., None] - t[..., None, :] for s, t in columns], 2)


def _moments(sources: Array, pushes: Array) -> Array:
    """For each target, the sum of the pushes and then their sum with each coordinate."""
    return lax.dot(jnp.pad(sources.T, ((1, 0), (0, 0)), constant_values=1), pushes, precision=PRECISE)


def field(sources: Array, targets: Array, dof: float) -> tuple[Array, Array]:
    """The sum of w and the force at each of a block of targets."""
    squared = _pairs(sources, targets)
    w = similarity.similarity(squared, dof)
    moments = _moments(sources, w * similarity.slope(squared, dof))
    return w.sum(0), (targets.T * moments[0] - moments[1:]).T


def repulsion(y: Array, count: int | Array, dof: float, shards: Shards) -> tuple[Array, Array]:
    real = iota(len(y)) < count
    y = y - lax.stop_gradient((real[:, None] * y).sum(0) / count)
    targets, numbers = shards.share(y), shards.share(iota(len(y)))
    width = 1 if y.shape[1] <= similarity.UNROLLED else y.shape[1]
    block = min(max(4 * TILE.now() // (len(targets) * width), 8), len(y))

    def add(i: Array, moments: Array) -> Array:
        # The last block overlaps the one before it, so that nothing is padded.
        first = jnp.minimum(i * block, len(y) - block).astype(jnp.int32)
        sources, theirs = lax.dynamic_slice_in_dim(y, first, block), (first + iota(block))[:, None]
        squared = _pairs(sources, targets)
        pushes = 1 / (1 + squared) ** 2 if dof == 1 else similarity.similarity(squared, dof) / (1 + squared / dof)
        counts = (theirs != numbers) & (theirs >= i * block) & (theirs < count)
        return moments + _moments(sources, jnp.where(counts, pushes, 0))

    moments = lax.fori_loop(0, ceil_div(count, block), add, jnp.zeros((1 + y.shape[1], len(targets)), y.dtype))
    force = (targets.T * moments[0] - moments[1:]).T
    # w = push (1 + d² / dof), and over all pairs push d² sums to twice the forces' virial.
    z = jnp.where(shards.share(real), moments[0] + 2 / dof * (targets * force).sum(1), 0).sum()
    return shards.sum(z), shards.join(force, len(y))
