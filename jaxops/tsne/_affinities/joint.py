"""Builds the symmetric graph of affinities from each row's neighbours, on one device or by rows on a mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import convert
from jaxops._core.backend import ByBackend
from jaxops._numerics import chunking
from jaxops._numerics.basics import MAX_INT32, add_at, iota, round_up, starts, take_clamped
from jaxops.forward import sparse
from jaxops.tsne import _host
from jaxops.tsne._affinities import calibration, small
from jaxops.tsne._programs import call, capacity, padded
from jaxops.tsne._shards import SPLIT, WHOLE, Shards, to_host
from jaxops.tsne._types import Dense

Csr = tuple[Array, Array, Array]

# Whether an eager graph gets room for the most entries that it could have. Its shape is then known beforehand, and is
# the same for similar tables. A CPU skips the empty blocks; an accelerator would go through them, and so has them
# only in a small graph.
_ROOMY = ByBackend(cpu=True, accelerator=False)


def is_roomy(n: int, k: int, shards: Shards) -> bool:
    return small.suits(n, k, shards) or (shards.mesh is None and _ROOMY.now() and 2 * capacity(n) * k <= MAX_INT32)


def build(
    spreads: Dense, indices: Dense, n: int, power: int, perplexities: tuple[float, ...], shards: Shards
) -> chunking.Chunks:
    """The joint probabilities of the first `n` rows. Traced, the layout has room for the most that there can be."""
    count = np.int32(n)
    if shards.mesh is None and convert.is_traced((spreads, indices)):
        return roomy(spreads, indices, count, power=power, perplexities=perplexities)
    if spreads.dtype == np.float32 and small.suits(n, spreads.shape[1], shards):
        p = calibration.conditional(to_host(spreads)[:n], power, perplexities)
        shape = roomy_shape(capacity(n), p.shape[1])
        return jax.device_put(small.symmetrized(to_host(indices)[:n], p, shape))
    if is_roomy(n, spreads.shape[1], shards):
        return call(
            roomy, *(padded(x, capacity(n)) for x in (spreads, indices)), count, power=power, perplexities=perplexities
        )
    indices, p, total, incoming = _conditional(spreads, indices, count, power, perplexities, shards)
    spare = 0 if shards.mesh is None else round_up(int(to_host(incoming).max()))
    if 2 * (p.size // shards.count + spare) > MAX_INT32:
        raise ValueError("tsne: one device's share of the edges outgrew int32 positions; use more devices")
    csr, chunks = _symmetrized(indices, p, total, spare, shards)
    return _laid_out(csr, count, chunking.shape_for(int(chunks)), shards)


@partial(jax.jit, static_argnames=("power", "perplexities"))
def roomy(spreads: Array, indices: Array, n: Array, *, power: int, perplexities: tuple[float, ...]) -> chunking.Chunks:
    one = Shards()
    indices, p, total, _ = _conditional(spreads, indices, n, power, perplexities, one)
    return _laid_out(_symmetrized(indices, p, total, 0, one)[0], n, roomy_shape(*p.shape), one)


def roomy_shape(rows: int, k: int) -> tuple[int, int]:
    """The blocks, and their length, for as many chunks as any `k` neighbours of these rows can give."""
    return chunking.shape_for(2 * rows * k // chunking.WIDTH + rows)


def trimmed(chunks: chunking.Chunks) -> chunking.Chunks:
    """Without the empty blocks at the end of a roomy graph."""
    if convert.is_traced(chunks) or not _ROOMY.now() or len(chunks.values.devices()) > 1:
        return chunks
    host = jax.tree.map(np.asarray, chunks)
    blocks = max(_host.filled(host), 1)
    return chunks if blocks == len(chunks.rows) else jax.device_put(jax.tree.map(lambda x: x[:blocks], host))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _conditional(
    spreads: Array, indices: Array, n: Array, power: int, perplexities: tuple[float, ...], shards: Shards
) -> tuple[Array, Array, Array, Array | int]:
    """Also returns how many rows have neighbours, and how many edges each device receives from the others."""

    def run(spreads: Array, indices: Array, n: Array) -> tuple[Array, Array, Array, Array | int]:
        rows = (shards.index() * len(indices) + iota(len(indices)))[:, None]
        present = (rows < n) & (spreads != jnp.inf)
        # Padding becomes a loop of weight 0, which exerts no force.
        indices = jnp.where(present, indices, rows)
        p = calibration.conditional(jnp.where(present, spreads, jnp.inf), power, perplexities)
        # Traced indices cannot be checked, so one that is too large shows as NaN.
        p, indices = jnp.where((indices < n) | ~present, p, jnp.nan), jnp.minimum(indices, jnp.maximum(rows, n - 1))
        owners = indices // len(indices)
        outgoing = add_at(shards.count, owners, (owners != shards.index()).astype(jnp.int32)) if shards.mesh else 0
        return indices, p, shards.sum(present.astype(p.dtype).max(1).sum()), shards.sum(outgoing)

    return shards.map(run, (SPLIT, SPLIT, WHOLE), (SPLIT, SPLIT, WHOLE, WHOLE))(spreads, indices, n)


def _with_incoming(indices: Array, p: Array, spare: int, shards: Shards) -> Csr:
    """This device's rows, and those entries of all other rows that point at them, as one matrix.

    Rows are numbered from this device's first, round the ring, which is the order in which the other devices' arrive.
    """
    rows, k = indices.shape
    total, first = rows * shards.count, shards.index() * rows
    lengths, col_p, val_p = jnp.full((shards.count, rows), k, jnp.int32), (indices.ravel() - first) % total, p.ravel()
    if shards.count == 1:
        return k * iota(rows + 1), indices.ravel(), val_p

    def receive(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        indices, p = shards.from_next(state[:2])
        used, lengths, col_p, val_p = state[2:]
        ours = (indices >= first) & (indices < first + rows)
        places = jnp.where(ours.ravel(), used + starts(ours.ravel())[:-1], len(col_p))
        lengths = lengths.at[step].set(ours.sum(1, dtype=jnp.int32))
        col_p = col_p.at[places].set(indices.ravel() - first, mode="drop")
        val_p = val_p.at[places].set(p.ravel(), mode="drop")
        return indices, p, used + lengths[step].sum(dtype=jnp.int32), lengths, col_p, val_p

    state = indices, p, jnp.int32(p.size), lengths, jnp.pad(col_p, (0, spare)), jnp.pad(val_p, (0, spare))
    lengths, col_p, val_p = lax.fori_loop(1, shards.count, receive, state)[3:]
    return starts(lengths.ravel()), col_p, val_p


@partial(jax.jit, static_argnums=(3, 4))
def _symmetrized(indices: Array, p: Array, total: Array, spare: int, shards: Shards) -> tuple[Csr, Array]:
    def run(indices: Array, p: Array, total: Array) -> tuple[Csr, Array]:
        row_p, col_p, halves = _with_incoming(indices, p / (2 * jnp.maximum(total, 1)), spare, shards)
        # The kernel of `barnes_symmetrized`, without the checks that these rows do not need.
        row_p, col_p, *slots = sparse.symmetric_pattern(row_p, col_p, 2 * len(col_p))
        row_p, val_p = row_p[: len(p) + 1], add_at(len(col_p), jnp.stack(slots), jnp.stack([halves, halves]))
        chunks = add_at(shards.count, jnp.asarray(shards.index()), chunking.count(row_p))
        return (row_p, col_p, val_p), shards.sum(chunks).max()

    return shards.map(run, (SPLIT, SPLIT, WHOLE), (SPLIT, WHOLE))(indices, p, total)


@partial(jax.jit, static_argnums=(2, 3))
def _laid_out(csr: Csr, n: Array, shape: tuple[int, int], shards: Shards) -> chunking.Chunks:
    def run(csr: Csr, n: Array) -> chunking.Chunks:
        rows = len(csr[0]) - 1
        # The loops of the rows of padding take no room.
        last = take_clamped(csr[0], n - shards.index() * rows)
        chunks = chunking.from_csr(jnp.minimum(csr[0], last), *csr[1:], shape)

        def renumber(numbers: Array) -> Array:
            moved = numbers if shards.mesh is None else (numbers + shards.index() * rows) % (rows * shards.count)
            return jnp.minimum(moved, n - 1)

        return chunking.Chunks(renumber(chunks.rows), renumber(chunks.columns), chunks.values)

    return shards.map(run, (SPLIT, WHOLE), SPLIT)(csr, n)


def split(chunks: chunking.Chunks, shards: Shards) -> chunking.Chunks:
    """Deal out the blocks of a finished graph. Any device may hold any block."""
    if spare := -len(chunks.rows) % shards.count:
        chunks = jax.tree.map(lambda x: np.pad(to_host(x), [(0, spare)] + [(0, 0)] * (x.ndim - 1)), chunks)
    return shards.put(chunks, SPLIT)
