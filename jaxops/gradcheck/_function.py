"""Turns a function of pytrees into a function of real arrays, and differentiates that."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.gradcheck._layout import Layout, join

ArrayFunction = Callable[..., list[jax.Array]]
Mode = Literal["reverse", "forward", "none"]


class FlatFunction:
    """`f` as a function from its chosen floating-point leaves to those of its result; the rest is held fixed.

    `f` gets its arguments with the shardings that they came with. `outputs` is known once it has been called or traced.
    """

    outputs: Layout

    def __init__(
        self, f: Callable[..., Any], args: Any, paths: Sequence[str], chosen: Sequence[bool], result: str = "output"
    ) -> None:
        self._f, self._result = f, result
        leaves, self._tree = jax.tree.flatten(args)
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(f"check_gradients: {path} is a tracer; call the checker outside jit, vmap and grad")
        self._leaves = [as_argument(leaf) for leaf in leaves]
        floats = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if chosen[i] and _is_inexact(leaf)}
        self._slots = [i for i, array in floats.items() if array.size]
        self.skipped = [path for i, path in enumerate(paths) if chosen[i] and not (i in floats and floats[i].size)]
        self.inputs = Layout((paths[i], array) for i, array in floats.items())
        self.point = join([_as_real(array) for array in floats.values()])

    def __call__(self, *arrays: jax.Array | np.ndarray) -> list[jax.Array]:
        leaves = list(self._leaves)
        for slot, leaf, array in zip(self._slots, self.inputs.leaves, map(jnp.asarray, arrays), strict=True):
            array = jax.lax.complex(array[..., 0], array[..., 1]) if leaf.is_complex else array
            leaves[slot] = _sharded(array, getattr(leaves[slot], "sharding", None))
        result = self._f(*jax.tree.unflatten(self._tree, leaves))
        outputs = [
            (self._result + jax.tree_util.keystr(keys), replicated(jnp.asarray(leaf)))
            for keys, leaf in jax.tree.leaves_with_path(result)
            if _is_inexact(leaf)
        ]
        if not hasattr(self, "outputs"):
            self.outputs = Layout(outputs)
        return [_as_real(array) for _, array in outputs if array.size]


def value_and_vjp(function: ArrayFunction, count: int, mode: Mode) -> ArrayFunction:
    """A function from `count` inputs then cotangents, to outputs then gradients. Without a mode, those are NaN."""

    def run(*arrays: jax.Array) -> list[jax.Array]:
        inputs, cotangents = [jnp.asarray(x) for x in arrays[:count]], arrays[count:]
        if mode == "none":
            return [*function(*inputs), *(jnp.full_like(x, jnp.nan) for x in inputs)]
        if mode == "forward":
            return _by_columns(function, inputs, cotangents)
        outputs, vjp = jax.vjp(function, *inputs)
        return [*outputs, *vjp([jnp.asarray(c, y.dtype) for c, y in zip(cotangents, outputs, strict=True)])]

    return run


def _by_columns(function: ArrayFunction, inputs: list[jax.Array], cotangents: Sequence[jax.Array]) -> list[jax.Array]:
    """The gradient from one `jvp` for each element."""
    *starts, size = np.cumsum([0, *(x.size for x in inputs)]).tolist()
    places = [(start + np.arange(x.size).reshape(x.shape), x.dtype) for start, x in zip(starts, inputs, strict=True)]

    def element(index: Any) -> jax.Array:
        column = jax.jvp(function, inputs, [jnp.asarray(index == place, dtype) for place, dtype in places])[1]
        weights, slopes = (jnp.concatenate([x.astype(float).ravel() for x in row]) for row in (cotangents, column))
        return jnp.sum(weights * jnp.where(weights == 0, 0, slopes))

    outputs = jax.jvp(function, inputs, [jnp.zeros_like(x) for x in inputs])[0]
    traced = isinstance(inputs[0], jax.core.Tracer)
    gradient = jax.lax.map(element, np.arange(size)) if traced else jnp.stack([element(i) for i in range(size)])
    return [*outputs, *(gradient[place].astype(dtype) for place, dtype in places)]


def _sharded(array: jax.Array, sharding: Any) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return array
    place = jax.reshard if sharding.mesh.are_all_axes_explicit else jax.lax.with_sharding_constraint
    return place(array, sharding)


def replicated(array: jax.Array) -> jax.Array:
    """Without the sharding in its type, which a cotangent would have to match."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array


def _is_inexact(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def as_argument(leaf: Any) -> Any:
    """NumPy arrays become JAX arrays, so that `.at` works, unless that would wrap an integer around."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "OSUMm":
        return leaf
    array = jnp.asarray(leaf)
    return array if _is_inexact(leaf) or np.array_equal(array, leaf) else leaf


def _as_real(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array
