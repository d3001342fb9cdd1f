"""Repulsion by the sum over all pairs."""

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import similarity
from jaxops._numerics.rows import TILE, fused_sums, iota, map_blocks
from jaxops.tsne._shards import Shards


def field(sources: Array, targets: Array, skip: Array, dof: float) -> tuple[Array, Array]:
    """The sum of w and the force at each target, from every source but the one numbered `skip`."""
    columns = list(sources.T)

    def block(targets: Array, skip: Array) -> tuple[Array, Array]:
        offsets = [t[:, None] - column for t, column in zip(targets.T, columns, strict=True)]
        squared = similarity.squared_length(offsets)
        w = jnp.where(iota(len(sources)) == skip[:, None], 0, similarity.similarity(squared, dof))
        push = w * (w if dof == 1 else similarity.slope(squared, dof))
        potential, *force = fused_sums([w, *(push * d for d in offsets)], 1)
        return potential, jnp.stack(force, 1)

    return map_blocks(block, max(TILE.now() // len(sources), 4), targets, skip)


def repulsion(y: Array, dof: float, shards: Shards) -> tuple[Array, Array]:
    (targets, real), (numbers, _) = shards.share(y), shards.share(iota(len(y)))
    potential, force = field(y, targets, numbers, dof)
    return shards.sum(jnp.where(real, potential, 0).sum()), shards.join(force, len(y))
