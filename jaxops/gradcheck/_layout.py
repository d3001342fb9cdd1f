"""Lays several arrays out as one vector on the host."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True, eq=False)
class Leaf:
    """One floating-point array. A complex one is held as real, with its two parts along an extra last axis."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_complex: bool
    span: slice


class Layout:
    """The place of each element of several named arrays in one float64 vector."""

    def __init__(self, arrays: Iterable[tuple[str, jax.Array]]) -> None:
        self.leaves: list[Leaf] = []
        self.size, self.has_empty = 0, False
        for path, array in arrays:
            if not array.size:
                self.has_empty = True
                continue
            is_complex = bool(jnp.iscomplexobj(array))
            shape = (*array.shape, 2) if is_complex else array.shape
            span = slice(self.size, self.size + math.prod(shape))
            self.leaves.append(Leaf(path, shape, np.dtype(jnp.finfo(array.dtype).dtype), is_complex, span))
            self.size = span.stop

    def split(self, vector: np.ndarray, dtype: np.dtype | None = None) -> list[np.ndarray]:
        """The arrays that the last axis of `vector` holds, in `dtype` or else each in its own."""
        parts = [(vector[..., leaf.span].reshape(vector.shape[:-1] + leaf.shape), leaf.dtype) for leaf in self.leaves]
        return [part.astype(own if dtype is None else dtype, copy=False) for part, own in parts]

    def round(self, vector: np.ndarray) -> np.ndarray:
        """The nearest vector that the arrays' own dtypes can hold."""
        return join(self.split(vector))

    def per_leaf(self, vector: np.ndarray, summary: Callable[[np.ndarray], float]) -> np.ndarray:
        """`vector` with each element replaced by a summary of the leaf that it belongs to."""
        return join([np.full(leaf.shape, summary(vector[leaf.span])) for leaf in self.leaves])

    def limit(self, name: str) -> np.ndarray:
        """One field of `finfo` for each element."""
        return join([np.full(leaf.shape, float(getattr(jnp.finfo(leaf.dtype), name))) for leaf in self.leaves])

    def leaf_at(self, position: int) -> Leaf:
        return next(leaf for leaf in self.leaves if position < leaf.span.stop)

    def locate(self, position: int) -> tuple[str, tuple[int, ...], str]:
        """The path and index of an element, and "real" or "imag" if it is half of a complex number."""
        leaf = self.leaf_at(position)
        index = tuple(int(i) for i in np.unravel_index(position - leaf.span.start, leaf.shape))
        return (leaf.path, index[:-1], ("real", "imag")[index[-1]]) if leaf.is_complex else (leaf.path, index, "")

    def name(self, position: int) -> str:
        return element_name(*self.locate(position))


def element_name(path: str, index: tuple[int, ...], part: str) -> str:
    return path + (str(list(index)) if index else "") + (f".{part}" if part else "")


def join(arrays: Sequence[Any]) -> np.ndarray:
    """The elements of `arrays` as one float64 vector."""
    flat = [np.asarray(array).ravel().astype(np.float64, copy=False) for array in arrays]
    return flat[0] if len(flat) == 1 else np.concatenate([np.empty(0), *flat])


def peak(values: np.ndarray) -> float:
    """The largest finite magnitude, or 0."""
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0.0))


def descend(positions: np.ndarray, total: float, measure: Callable[[np.ndarray], float]) -> int:
    """The position to blame for `total`, the value of an additive `measure`, found by following the larger half."""
    while positions.size > 1:
        first, second = np.array_split(positions, 2)
        share = measure(first)
        if np.isfinite(share) and not abs(share) >= abs(total - share):
            positions, total = second, total - share
        else:
            positions, total = first, share
    return int(positions[0])
