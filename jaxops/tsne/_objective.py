"""The KL divergence between the affinities and a map, and its gradient. Here `y` is in the graph's row order."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.tsne import _chunks
from jaxops.tsne._arrays import add_at, take
from jaxops.tsne._chunks import Chunks
from jaxops.tsne._repulsion import kernel
from jaxops.tsne._shards import Shards


def _pack(y: Array) -> list[Array]:
    """Pairs of coordinates as complex numbers: gathers dominate the attraction, and one then fetches both."""
    columns = list(jnp.pad(y, ((0, 0), (0, y.shape[1] % 2))).T)
    return lax.optimization_barrier([lax.complex(*pair) for pair in zip(columns[::2], columns[1::2], strict=True)])


def _ends(packed: list[Array], block: Chunks) -> tuple[list[Array], list[Array]]:
    tails = lax.optimization_barrier([take(z, block.columns.ravel()) for z in packed])
    return [take(z, block.rows) for z in packed], [z.reshape(block.columns.shape) for z in tails]


def _squared(offsets: list[Array]) -> Array:
    first, *rest = (d.real**2 + d.imag**2 for d in offsets)
    return sum(rest, first)


def attraction(graph: Chunks, y: Array, dof: float, shards: Shards) -> Array:
    """For each row, the sum over its edges of p (y[i] - y[j]) / (1 + d² / dof)."""
    packed = _pack(y)

    def pull(block: Chunks) -> list[Array]:
        heads, tails = _ends(packed, block)
        totals = [jnp.zeros_like(z) for z in heads]
        # Unrolled, so that the sum fuses with the arithmetic instead of reading it back from memory.
        for slot, values in enumerate(block.values):
            offsets = [head - tail[slot] for head, tail in zip(heads, tails, strict=True)]
            weight = values.astype(y.dtype) / (1 + _squared(offsets) / dof)
            totals = [t + lax.complex(weight * d.real, weight * d.imag) for t, d in zip(totals, offsets, strict=True)]
        return totals

    parts = [part for z in _chunks.map_blocks(pull, graph) for part in (z.real, z.imag)][: y.shape[1]]
    return shards.sum(jnp.stack([add_at(len(y), graph.rows, part) for part in parts], 1))


def log_ratios(graph: Chunks, y: Array, dof: float) -> Array:
    """log(p / w) on every edge, and 0 on padding."""
    packed = _pack(y)

    def block_ratios(block: Chunks) -> Array:
        heads, tails = _ends(packed, block)
        log_w = kernel.log_similarity(_squared([head - tail for head, tail in zip(heads, tails, strict=True)]), dof)
        return jnp.where(block.values > 0, jnp.log(jnp.where(block.values > 0, block.values, 1)) - log_w, 0)

    return _chunks.map_blocks(block_ratios, graph)


def divergence(graph: Chunks, ratios: Array, z: Array, shards: Shards) -> Array:
    """The sum of p log(p / q), with q = w / Z."""
    return shards.sum((graph.values * (ratios + jnp.log(z))).sum())
