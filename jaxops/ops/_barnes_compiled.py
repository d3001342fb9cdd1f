"""The compiled programs behind the Barnes-Hut ops, which take checked arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import tracing, validate
from jaxops._core.autodiff import differentiable, is_float, vary_like, widen
from jaxops._core.sharding import replicated
from jaxops._numerics.rows import MAX_INT32
from jaxops.forward import sparse

_Edges = tuple[Array, Array, Array, Array]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`. A CSR matrix has no axis to shard by, so on a mesh every device does all the work."""

    def run(*arrays: Array, **options: Any) -> Any:
        return replicated(partial(function, **options), [vary_like(x, *arrays) for x in arrays])

    run.__name__ = run.__qualname__ = f"barnes_{function.__name__}"
    compiled = jax.jit(run, static_argnames=("size", "check"))

    def call(*arrays: Any, **options: Any) -> Any:
        if tracing.must_inline(arrays):
            return run(*map(jnp.asarray, arrays), **options)
        return compiled(*arrays, **options)

    return call


def _inspect(op: str, row_p: Array, col_p: Array, columns: int, check: bool) -> tuple[Array, Array, Array]:
    """Return the structure as int32, never empty, and whether it is well formed."""
    row_p, col_p = (
        x.astype(jnp.int32) if x.dtype.itemsize < 8 else jnp.where((x < 0) | (x > MAX_INT32), -1, x.astype(jnp.int32))
        for x in (row_p, col_p)
    )
    if check:
        validate.check_indices(op, "row_p", row_p, len(col_p) + 1)
        validate.check_indices(op, "the row lengths", jnp.diff(row_p), len(col_p) + 1)
        validate.check_indices(op, "col_p", jnp.where(sparse.is_stored(row_p, col_p), col_p, 0), max(columns, 1))
    return row_p, _not_empty(col_p), sparse.is_well_formed(row_p, col_p, columns)


def _not_empty(x: Array) -> Array:
    """Gathers refuse an empty operand, so give it one unused position."""
    return x if len(x) else jnp.pad(x, (0, 1))


def _unless_malformed(x: Array, sound: Array) -> Array:
    """A product rather than a select, so that the NaN reaches gradients too."""
    return x * jnp.where(sound, 1, jnp.nan).astype(x.dtype) if is_float(x) else x


def _pattern(op: str, row_p: Array, col_p: Array, size: int, check: bool) -> tuple[sparse.Pattern, Array]:
    row_p, col_p, sound = _inspect(op, row_p, col_p, len(row_p) - 1, check)
    pattern = sparse.symmetric_pattern(row_p, col_p, size)
    if check:
        validate.check_indices(op, "the result's row_p (is size too small?)", pattern.row_p, size + 1)
    return pattern, sound & (pattern.row_p[-1] <= size)


@_compiled
def symmetrized(row_p: Array, col_p: Array, val_p: Array, *, size: int, check: bool) -> tuple[Array, Array, Array]:
    pattern, sound = _pattern("barnes_symmetrized", row_p, col_p, size, check)
    rule = tracing.recorded("barnes_symmetrized_bp", sparse.symmetric_values_bp)
    op = differentiable(sparse.symmetric_values, rule, uses_inputs=False)
    values = op(_unless_malformed(widen(_not_empty(val_p)), sound), pattern.own, pattern.mirrored, size=size)
    return pattern.row_p, pattern.col_p, values.astype(val_p.dtype)


@_compiled
def symmetrized_bp(row_p: Array, col_p: Array, val_p: Array, grad: Array, *, check: bool) -> tuple[Array, Array]:
    pattern, sound = _pattern("barnes_symmetrized_bp", row_p, col_p, len(grad), check)
    gradient = sparse.symmetric_values_bp(val_p, pattern.own, pattern.mirrored, widen(grad), size=len(grad))[
        : len(val_p)
    ]
    return _unless_malformed(gradient, sound).astype(val_p.dtype), pattern.row_p[-1]


@_compiled
def row_count(row_p: Array, col_p: Array, *, check: bool) -> Array:
    row_p, col_p, sound = _inspect("barnes_row_count", row_p, col_p, len(row_p) - 1, check)
    return jnp.where(sound, sparse.row_count(row_p, col_p), -1)


def _edges(op: str, row_p: Array, col_p: Array, val_p: Array, y: Array, check: bool) -> tuple[_Edges, Array]:
    row_p, col_p, sound = _inspect(op, row_p, col_p, len(y), check)
    return (*sparse.coordinates(row_p, col_p), _not_empty(val_p).astype(widen(y).dtype), widen(y)), sound


@_compiled
def edge_forces(row_p: Array, col_p: Array, val_p: Array, y: Array, *, check: bool) -> Array:
    edges, sound = _edges("barnes_edge_forces", row_p, col_p, val_p, y, check)
    rule = tracing.recorded("barnes_edge_forces_bp", sparse.edge_forces_bp)
    forces = differentiable(sparse.edge_forces, rule)(*edges)
    return _unless_malformed(forces, sound).astype(y.dtype)


@_compiled
def edge_forces_bp(row_p: Array, col_p: Array, val_p: Array, y: Array, grad: Array, *, check: bool) -> Any:
    edges, sound = _edges("barnes_edge_forces_bp", row_p, col_p, val_p, y, check)
    d_values, d_y = sparse.edge_forces_bp(*edges, _unless_malformed(widen(grad), sound))
    return d_values[: len(val_p)].astype(val_p.dtype), d_y.astype(y.dtype)


gains = jax.jit(sparse.gains)


@jax.jit
def contains(center: Array, half_width: Array, point: Array) -> Array:
    dtype = jnp.result_type(center, half_width, point, jnp.uint8)
    center, half_width, point = (widen(x.astype(dtype)) for x in (center, half_width, point))
    if is_float(point):
        return ((center - half_width <= point) & (point <= center + half_width)).all()
    # The ends of the cell may not fit an integer dtype, but the distance always fits its unsigned twin.
    unsigned = jnp.dtype(f"uint{8 * dtype.itemsize}")
    distance = (jnp.maximum(center, point) - jnp.minimum(center, point)).astype(unsigned)
    return ((half_width >= 0) & (distance <= half_width.astype(unsigned))).all()
