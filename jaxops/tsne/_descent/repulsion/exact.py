"""Repulsion by the sum over all pairs."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics import similarity
from jaxops._numerics.basics import PRECISE, TILE, ceil_div, fused_sums, iota, map_blocks, pad_rows
from jaxops.tsne._shards import Shards

# A CPU unrolls a sum of this many sources, and vectorises it along the targets. An accelerator stores the sum of each
# group, and so wants few.
_GROUP = ByBackend(cpu=16, accelerator=256)
# For one reduction of several arrays, an accelerator would store each of them first.
_FUSES_SUMS = ByBackend(cpu=True, accelerator=False)


def field(sources: Array, targets: Array, dof: float, counts: Array | bool = True) -> tuple[Array, Array]:
    """The sum of w and the force at each of a block of targets, from the sources that it `counts`.

    The force is the sum of push (target - source). As a product, it errs no more than the coordinates' rounding does.
    """
    squared = similarity.squared_distances(targets, sources)
    w = jnp.where(counts, similarity.similarity(squared, dof), 0)
    push = w * (w if dof == 1 else similarity.slope(squared, dof))
    moments = lax.dot(push, jnp.pad(sources, ((0, 0), (1, 0)), constant_values=1), precision=PRECISE)
    return w.sum(1), targets * moments[:, :1] - moments[:, 1:]


def _in_a_plane(y: Array, real: Array, targets: Array, center: Array, needed: int | Array) -> tuple[Array, Array]:
    """The usual case, in one loop that stores no pair. XLA vectorises it only with three sums, and with no mask.

    So each point feels itself, and taking 1 off its sum of w would cancel for a lone point. But w = w² + w² d², and
    over all pairs the second part, which is nearly all for a lone point, sums to twice the forces' virial.
    """
    group = _GROUP.now()
    n, rows = group * ceil_div(len(y), group), len(targets)
    mass, *there = (pad_rows(x, n, "constant").reshape(-1, group, 1) for x in (real.astype(y.dtype), *y.T))
    here, block = list(targets.T), min(group * max(4 * TILE.now() // (group * n), 1), rows)

    # Slices are clamped, so the last block overlaps the one before it and nothing is padded.
    def fill(i: Array, sums: Array) -> Array:
        points = (lax.dynamic_slice_in_dim(x, i * block, block, allow_negative_indices=False) for x in here)
        offsets = [t - s for t, s in zip(points, there, strict=True)]
        w = mass / (1 + similarity.squared_length(offsets))
        terms = [w * w, *(w * w * d for d in offsets)]
        found = jnp.stack(fused_sums(terms, 1) if _FUSES_SUMS.now() else [x.sum(1) for x in terms]).sum(1)
        return lax.dynamic_update_slice_in_dim(sums, found, i * block, 1, allow_negative_indices=False)

    sums = lax.fori_loop(0, ceil_div(needed, block), fill, jnp.zeros_like(targets, shape=(1 + len(here), rows)))
    return (sums[0] - 1) + 2 * ((targets - center).T * sums[1:]).sum(0), sums[1:].T


def repulsion(y: Array, count: int | Array, dof: float, shards: Shards) -> tuple[Array, Array]:
    real = iota(len(y)) < count
    center = lax.stop_gradient((real[:, None] * y).sum(0) / count)

    def block(targets: Array, numbers: Array) -> tuple[Array, Array]:
        return field(y - center, targets - center, dof, real & (numbers[:, None] != iota(len(y))))

    if y.shape[1] <= 2 and dof == 1:
        targets = shards.share(y)
        potential, force = _in_a_plane(y, real, targets, center, count if shards.mesh is None else len(targets))
    else:
        width = len(y) * (1 if y.shape[1] <= similarity.UNROLLED else y.shape[1])
        potential, force = map_blocks(block, max(2 * TILE.now() // width, 4), *map(shards.share, (y, iota(len(y)))))
    return shards.sum(jnp.where(shards.share(real), potential, 0).sum()), shards.join(force, len(y))
