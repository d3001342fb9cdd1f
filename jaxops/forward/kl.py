"""The KL divergence between the affinities and a map, and the attraction in its gradient.

Row i of the graph is point `order[i]`. A function that takes no `order` takes `y` in the order of the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import widen
from jaxops._numerics import chunking, similarity
from jaxops._numerics.basics import fused_sums, take_clamped
from jaxops._numerics.chunking import Chunks

# Gives Z, the sum of w over all the pairs of a map, and the push on each point, which is -1/4 of Z's gradient.
Repel = Callable[[Array], tuple[Array, Array]]


class Terms(NamedTuple):
    """What the divergence and its gradient share: the results of a `Repel`, and the `log_ratios`."""

    z: Array
    push: Array
    ratios: Array


def _pack(y: Array) -> list[Array]:
    """Pairs of coordinates as complex numbers: gathers dominate the attraction, and one then fetches both."""
    if y.shape[1] > similarity.UNROLLED:
        return [y]
    columns = list(jnp.pad(y, ((0, 0), (0, y.shape[1] % 2))).T)
    return lax.optimization_barrier([lax.complex(*pair) for pair in zip(columns[::2], columns[1::2], strict=True)])


def _offsets(packed: list[Array], block: Chunks, dimensions: int) -> tuple[list[Array], Array]:
    """y[i] - y[j] on the edges of a block, by axis or, for many axes, as one array; and its squared length."""
    ends = lax.optimization_barrier(
        [(take_clamped(z, block.rows[..., None, :]), take_clamped(z, block.columns)) for z in packed]
    )
    pairs = [head - tail for head, tail in ends]
    if dimensions > similarity.UNROLLED:
        return pairs, (pairs[0] ** 2).sum(-1)
    offsets = [part for z in pairs for part in (z.real, z.imag)][:dimensions]
    return offsets, similarity.squared_length(offsets)


def attraction(graph: Chunks, y: Array, dof: float, blocks: Array | None = None) -> Array:
    """For each row, the sum over its edges of p (y[i] - y[j]) / (1 + d² / dof). Only the first `blocks` hold any."""
    packed = _pack(y)

    def add(total: Array, block: Chunks) -> Array:
        offsets, squared = _offsets(packed, block, y.shape[1])
        weight = block.values.astype(y.dtype) / (1 + squared / dof)
        if y.shape[1] > similarity.UNROLLED:
            pull = (weight[..., None] * offsets[0]).sum(-3)
        else:
            pull = jnp.stack(fused_sums([weight * d for d in offsets], weight.ndim - 2), -1)
        return total.at[block.rows].add(pull, mode="drop", wrap_negative_indices=False)

    return chunking.fold(add, jnp.zeros_like(y), graph, blocks)


def log_ratios(graph: Chunks, y: Array, dof: float) -> Array:
    """log(p / w) on every edge, and 0 on padding."""
    packed = _pack(y)

    def block_ratios(block: Chunks) -> Array:
        log_w = similarity.log_similarity(_offsets(packed, block, y.shape[1])[1], dof)
        return jnp.where(block.values > 0, jnp.log(jnp.where(block.values > 0, block.values, 1)) - log_w, 0)

    return chunking.map_blocks(block_ratios, graph)


def divergence(graph: Chunks, ratios: Array, z: Array) -> Array:
    """The sum of p log(p / q), with q = w / Z."""
    return (graph.values * (ratios + jnp.log(z))).sum()


def terms(rows: Array, columns: Array, values: Array, order: Array, y: Array, *, repel: Repel, dof: float) -> Terms:
    y = take_clamped(widen(y), order)
    return Terms(*repel(y), log_ratios(Chunks(rows, columns, values), y, dof))


def kl_divergence(
    rows: Array, columns: Array, values: Array, order: Array, y: Array, *, repel: Repel, dof: float
) -> tuple[Array, Terms]:
    saved = terms(rows, columns, values, order, y, repel=repel, dof=dof)
    return divergence(Chunks(rows, columns, values), saved.ratios, saved.z), saved
