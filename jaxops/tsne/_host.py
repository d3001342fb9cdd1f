"""Runs the stages before the descent in NumPy, for a table so small that compiling them would take longer.

The helpers here take NumPy's arrays or JAX's, so that an algorithm is written once for both.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics import chunking
from jaxops._numerics.basics import take_clamped
from jaxops._numerics.chunking import Chunks
from jaxops.tsne._progress import Report, silent

# On a CPU, NumPy keeps up with compiled code for as long as the search is exact. An accelerator soon pulls ahead.
ROWS = ByBackend(cpu=20_000, accelerator=10_000)
# Elements in a block that stays in the cache, but is worth a call of NumPy's.
BLOCK = 2**18
_MAX_THREADS = 8

Tree = TypeVar("Tree")


def takes(rows: int) -> bool:
    """Whether a table of so many rows is small enough for NumPy."""
    return rows <= ROWS.now()


def threads() -> int:
    return min(os.cpu_count() or 1, _MAX_THREADS)


def in_threads(function: Callable[[int], Tree], parts: range, count: int, report: Report = silent) -> list[Tree]:
    """`function` of each part, from `count` threads. Ctrl-C waits only for the parts that have begun."""
    pool, results = ThreadPoolExecutor(count), []
    try:
        for result in pool.map(function, parts):
            results.append(result)
            report(len(results) / len(parts))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def map_rows(function: Callable[[slice], Tree], rows: int, block: int) -> Tree:
    """Join the results of `function` for slices of so many rows. Like compiled code, it warns of no overflow."""
    block = max(block, 1)

    @np.errstate(all="ignore")
    def part(first: int) -> Tree:
        return function(slice(first, min(first + block, rows)))

    return jax.tree.map(lambda *x: np.concatenate(x), *in_threads(part, range(0, rows, block), threads()))


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: tuple[Any, ...]) -> tuple[Any, ...]:
    if any(isinstance(x, Array) for x in state):
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def constant(x: Any) -> Any:
    """`x`, without a gradient."""
    return lax.stop_gradient(x) if isinstance(x, Array) else x


def take(x: Any, indices: Any) -> Any:
    """`x[indices]`, with the indices clamped."""
    return take_clamped(x, indices) if isinstance(x, Array) else x.take(indices, 0, mode="clip")


def scatter(how: Literal["add", "min", "max"], total: Any, indices: Any, values: Any) -> Any:
    """A vector with `values` combined into it at `indices`, which must be in range."""
    if isinstance(total, Array):
        return getattr(total.at[indices], how)(values, mode="drop", wrap_negative_indices=False)
    total = total.copy()
    {"add": np.add, "min": np.minimum, "max": np.maximum}[how].at(total, indices.ravel(), values.ravel())
    return total


def filled(chunks: Chunks) -> Any:
    """The number of blocks up to the last that holds a value."""
    if isinstance(chunks.values, Array):
        return chunking.filled(chunks)
    return np.int32(1 + np.flatnonzero(chunks.values.any((1, 2))).max(initial=-1))


def fold(add: Callable[[Any, Chunks], Any], total: Any, chunks: Chunks, blocks: Any) -> Any:
    """Add each of the first `blocks` to a total."""
    if isinstance(chunks.values, Array):
        return chunking.fold(add, total, chunks, blocks)
    return functools.reduce(add, map(Chunks, *(x[:blocks] for x in chunks)), total)
