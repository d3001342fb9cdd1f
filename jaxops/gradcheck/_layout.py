"""Turns a function of pytrees into a function of real arrays, and those arrays into one vector on the host."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ArrayFunction = Callable[..., list[jax.Array]]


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
        self.size = 0
        self.has_empty = False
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
        return [
            vector[..., leaf.span]
            .reshape(vector.shape[:-1] + leaf.shape)
            .astype(leaf.dtype if dtype is None else dtype, copy=False)
            for leaf in self.leaves
        ]

    def round(self, vector: np.ndarray) -> np.ndarray:
        """The nearest vector that the arrays' own dtypes can hold."""
        return join(self.split(vector))

    def per_leaf(self, vector: np.ndarray, summary: Callable[[np.ndarray], float]) -> np.ndarray:
        """`vector` with each element replaced by a summary of the leaf that it belongs to."""
        result = np.empty(self.size)
        for leaf in self.leaves:
            result[leaf.span] = summary(vector[leaf.span])
        return result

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


def join_rows(arrays: Sequence[Any]) -> np.ndarray:
    """Like `join`, for each index of the arrays' first axis."""
    return np.concatenate(
        [np.asarray(array).reshape(len(array), -1) for array in arrays], axis=1, dtype=np.float64, casting="unsafe"
    )


def join(arrays: Sequence[Any]) -> np.ndarray:
    """The elements of `arrays` as one float64 vector."""
    flat = [np.asarray(array).ravel().astype(np.float64, copy=False) for array in arrays]
    return flat[0] if len(flat) == 1 else np.concatenate([np.empty(0), *flat])


def peak(values: np.ndarray) -> float:
    """The largest finite magnitude, or 0."""
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0.0))


class FlatFunction:
    """`f` as a function from its selected floating-point leaves to those of its result; the rest is held fixed.

    `outputs` is known once the function has been called or traced.
    """

    outputs: Layout

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        argnums: Sequence[int],
        names: Sequence[str],
        result_name: str = "output",
    ) -> None:
        self._f, self._result_name = f, result_name
        entries, self._tree = jax.tree.flatten_with_path(tuple(args))
        self._leaves: list[Any] = []
        self._slots: list[int] = []
        self.skipped: list[str] = []
        selected = []
        for slot, ((argument, *keys), leaf) in enumerate(entries):
            path = names[argument.idx] + jax.tree_util.keystr(tuple(keys))
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(f"check_gradients: {path} is a tracer; call the checker outside jit, vmap and grad")
            self._leaves.append(_as_argument(leaf))
            if argument.idx not in argnums:
                continue
            if _is_inexact(leaf):
                selected.append((path, jnp.asarray(leaf)))
            if _is_inexact(leaf) and np.size(leaf):
                self._slots.append(slot)
            else:
                self.skipped.append(path)
        self.inputs = Layout(selected)
        self.point = join([_as_real(array) for _, array in selected])

    def __call__(self, *arrays: jax.Array | np.ndarray) -> list[jax.Array]:
        leaves = list(self._leaves)
        for slot, leaf, array in zip(self._slots, self.inputs.leaves, map(jnp.asarray, arrays), strict=True):
            leaves[slot] = jax.lax.complex(array[..., 0], array[..., 1]) if leaf.is_complex else array
        result = self._f(*jax.tree.unflatten(self._tree, leaves))
        outputs = [
            (self._result_name + jax.tree_util.keystr(keys), jnp.asarray(leaf))
            for keys, leaf in jax.tree.leaves_with_path(result)
            if _is_inexact(leaf)
        ]
        if not hasattr(self, "outputs"):
            self.outputs = Layout(outputs)
        return [_as_real(array) for _, array in outputs if array.size]


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    """What `f` calls its positional arguments, or `args[i]` where it does not say."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def _is_inexact(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def _as_argument(leaf: Any) -> Any:
    """NumPy arrays become JAX arrays, so that `.at` works, unless that would wrap an integer around."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "OSUMm":
        return leaf
    array = jnp.asarray(leaf)
    return array if _is_inexact(leaf) or np.array_equal(array, leaf) else leaf


def _as_real(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array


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
