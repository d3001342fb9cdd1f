"""The Laplacian eigenmap of the affinities (Belkin and Niyogi, 2003): exact on the coarse graph, then refined."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import chunking
from jaxops._numerics.basics import PRECISE, add_at, take_clamped
from jaxops._numerics.chunking import Chunks
from jaxops.tsne._shards import Shards
from jaxops.tsne._start.coarse import CELLS, Coarse

# The coarse graph has the smooth part right, and what is left fades within the width of a cell.
_STEPS = 40
_EXTRA_AXES = 2


def eigenmap(graph: Chunks, coarse: Coarse, dimensions: int, shards: Shards) -> Array:
    """The random walk's slowest modes but the constant one, slowest first. Axes that the graph lacks are zero."""
    rows, axes = len(coarse.cell), min(dimensions + _EXTRA_AXES, CELLS - 1, len(coarse.cell) - 1)
    degrees = shards.sum(add_at(rows, graph.rows, graph.values.sum(1).astype(jnp.float32)))[:, None]

    def inverse_root(x: Array) -> Array:
        return jnp.where(x > 0, lax.rsqrt(x), 0)

    def walk(u: Array) -> Array:
        """The normalised matrix less its top eigenvector, made positive by staying put half of the time."""
        v = u * inverse_root(degrees)

        def add(total: Array, block: Chunks) -> Array:
            sums = (block.values[..., None].astype(v.dtype) * take_clamped(v, block.columns)).sum(-3)
            return total.at[block.rows].add(sums)

        moved = shards.sum(chunking.fold(add, jnp.zeros_like(v), graph)) + degrees * v
        return (moved - degrees * moved.sum(0) / degrees.sum()) * inverse_root(degrees) / 2

    mass = coarse.links.sum(1, keepdims=True)
    scaled = (coarse.links - mass * mass.T / mass.sum()) * inverse_root(mass) * inverse_root(mass.T)
    modes = jnp.linalg.eigh(scaled + jnp.diag(mass[:, 0] > 0))[1][:, : -axes - 1 : -1] * inverse_root(mass)
    guess = take_clamped(jnp.pad(modes, ((0, 1), (0, 0))), coarse.cell) * jnp.sqrt(degrees)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis = jnp.linalg.qr(state[1])[0]
        return basis, walk(basis)

    basis, image = lax.fori_loop(0, _STEPS, refine, (guess, guess))
    turn = jnp.linalg.eigh(jnp.matmul(basis.T, image, precision=PRECISE))[1][:, ::-1][:, :dimensions]
    found = jnp.matmul(basis, turn, precision=PRECISE) * inverse_root(degrees)
    return jnp.pad(found, ((0, 0), (0, dimensions - found.shape[1])))
