"""Builds the symmetric graph of a small table in NumPy. It is the graph that `joint` compiles a program for."""

import numpy as np

from jaxops._numerics.basics import ceil_div
from jaxops._numerics.chunking import WIDTH, Chunks
from jaxops.tsne._shards import Shards

# An entry is sorted as one number of 64 bits: its row, its column and its float32 value. So rows are under 65,536.
_ENTRY = np.dtype([("value", "<f4"), ("column", "<u2"), ("row", "<u2")])
# NumPy needs more memory for each edge than the compiled program does.
_MAX_EDGES = 2**22


def suits(n: int, k: int, shards: Shards) -> bool:
    return shards.leaves_to_host(n) and n * k <= _MAX_EDGES


def symmetrized(indices: np.ndarray, p: np.ndarray, shape: tuple[int, int]) -> Chunks:
    """P + Pᵀ, scaled to sum to 1, in chunks of a `shape` that has room for it."""
    n, halves = len(p), p / np.float32(2 * max(p.any(1).sum(), 1))
    # Compiled code takes a subnormal number for 0.
    stored = halves >= np.finfo(np.float32).tiny
    ends = np.repeat(np.arange(n, dtype=np.uint16), stored.sum(1)), indices[stored]
    entries = np.empty((2, len(ends[0])), _ENTRY)
    entries["row"], entries["column"], entries["value"] = ends, ends[::-1], halves[stored]
    entries = np.sort(entries.view("<u8"), None).view(_ENTRY)
    edges = entries.view("<u4")[1::2]
    firsts = np.flatnonzero(np.append(True, edges[1:] != edges[:-1]))
    rows, columns = entries["row"].take(firsts), entries["column"].take(firsts)
    return _laid_out(np.bincount(rows, minlength=n), columns, np.add.reduceat(entries["value"], firsts), shape)


def _laid_out(lengths: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> Chunks:
    counts, (blocks, length) = ceil_div(lengths, WIDTH), shape
    # Each row's entries move on by the padding in the last chunks of the rows before it.
    padding = WIDTH * counts - lengths
    places = np.arange(len(values)) + np.repeat(padding.cumsum() - padding, lengths)
    rows = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)

    def spread(x: np.ndarray, dtype: type) -> np.ndarray:
        flat: np.ndarray = np.zeros(blocks * length * WIDTH, dtype)
        flat[places] = x
        return flat.reshape(blocks, length, WIDTH).mT.copy()

    rows = np.pad(rows, (0, blocks * length - len(rows)), constant_values=len(lengths) - 1)
    return Chunks._make([rows.reshape(blocks, length), spread(columns, np.int32), spread(values, np.float32)])
