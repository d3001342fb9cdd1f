"""The function under test as a jaxpr of its chosen leaves, which stay where they are and in their own dtypes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import walk
from jaxops.gradcheck._blame._names import is_users_rule
from jaxops.gradcheck._function import as_argument, replicated


class Model:
    """Raises if `f` cannot be traced.

    Attributes:
        paths, arrays: The chosen leaves that hold floats.
        trace: From those to the floats of the result.
    """

    def __init__(self, f: Callable[..., Any], args: Any, paths: Sequence[str], chosen: Sequence[bool]) -> None:
        leaves, tree = jax.tree.flatten(args)
        slots = [i for i, leaf in enumerate(leaves) if chosen[i] and floats_in(leaf)]
        self.paths, self.arrays = [paths[i] for i in slots], [jnp.asarray(leaves[i]) for i in slots]

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(slots, arrays, strict=True))
            arguments = [given[i] if i in given else as_argument(leaf) for i, leaf in enumerate(leaves)]
            results = jax.tree.leaves(f(*jax.tree.unflatten(tree, arguments)))
            return [replicated(jnp.asarray(y)) for y in results if floats_in(y)]

        self.trace: walk.Trace = jax.make_jaxpr(flat)(*self.arrays)
        # A rule may close over an array that the model makes, which outlives the trace only if it is computed at once.
        # But a ref would then be read before it is written.
        equations = list(walk.equations(self.trace))
        has_refs = any(isinstance(x.aval, jax.ref.AbstractRef) for each in equations for x in each.invars)
        if not has_refs and any(map(is_users_rule, equations)):
            with contextlib.suppress(Exception):
                self.trace = jax.make_jaxpr(jax.ensure_compile_time_eval()(flat))(*self.arrays)


def floats_in(leaf: Any) -> int:
    """How many real or complex numbers a leaf holds."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return int(leaf.size) if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
    return int(isinstance(leaf, float | complex))


def weights_like(arrays: Sequence[Any], rng: np.random.Generator) -> list[np.ndarray]:
    """Random cotangents of both signs, with none near 0, so that no output is overlooked."""
    draws = [rng.random(x.shape, np.float32) * 3 - 1.5 for x in arrays]
    return [np.asarray(w + np.copysign(np.float32(0.5), w), x.dtype) for w, x in zip(draws, arrays, strict=True)]


def largest(x: jax.Array) -> jax.Array:
    """The largest finite magnitude, or 0."""
    return jnp.max(jnp.where(jnp.isfinite(x), jnp.abs(x), 0))


def gaps(got: jax.Array, expected: jax.Array) -> jax.Array:
    """How far each element is off, as a vector. Where `expected` is not finite it proves nothing, and so gives 0."""
    got, expected = replicated(got), replicated(expected)
    return jnp.where(jnp.isfinite(expected), jnp.where(jnp.isfinite(got), jnp.abs(got - expected), jnp.inf), 0).ravel()
