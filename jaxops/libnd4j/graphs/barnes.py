"""Decoders of the Barnes-Hut t-SNE ops."""

from typing import Any

import jax
from jax import Array

from jaxops._core import tracing
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import sparse as barnes


def _matrix(call: Call) -> tuple[Any, Any, Any]:
    """The flat CSR arrays. The columns and the values may have unused tails of different lengths."""
    cols, values = call.vector("col_p"), call.vector("val_p")
    with jax.ensure_compile_time_eval():
        return call.vector("row_p"), cols[: len(values)], values[: len(cols)]


def _rows(call: Call) -> int | None:
    return call.iargs[0] if call.iargs else None


def _like_values(call: Call, gradient: Array) -> Array:
    values = call["val_p"]
    return jax.numpy.pad(gradient, (0, values.size - len(gradient))).reshape(values.shape)


def _symmetrized(call: Call) -> list[Array]:
    rows, cols, values = _matrix(call)
    if call.is_bp:
        return [_like_values(call, call.run(rows, cols, values, grad=call.vector("grad"), n=_rows(call))[0])]
    result = call.run(rows, cols, values, n=_rows(call))
    if isinstance(result[0], jax.core.Tracer) and not any(isinstance(x, jax.core.Tracer) for x in (rows, cols)):
        # A traced result is padded, but concrete indices still tell its exact size.
        with jax.ensure_compile_time_eval(), tracing.paused():
            size = int(barnes.barnes_row_count(rows, cols, _rows(call)).sum())
        result[1:] = (part[:size] for part in result[1:])
    call.require(len(result[1]), "the matrix must have an entry", "none")
    return [part[None] for part in result]


def _row_count(call: Call) -> list[Array]:
    return call.run(call.vector("row_p"), call.vector("col_p"), n=_rows(call))


def _edge_forces(call: Call) -> list[Array]:
    call.require(call.iargs, "iargs must hold the number of rows", "none")
    first, *rest = call.run(*_matrix(call), call["y"], n=call.iargs[0])
    return [_like_values(call, first) if call.is_bp else first, *rest]


def _gains(call: Call) -> list[Array]:
    return call.run(*call.inputs.values())


def _cell_contains(call: Call) -> list[Array]:
    call.require(call.iargs, "iargs must hold the number of dimensions", "none")
    d, most = call.iargs[0], min(x.size for x in call.inputs.values())
    call.require(0 <= d <= most, f"iargs[0] must be in [0, {most}], the size of the inputs", d)
    return call.run(*(x.ravel()[:d] for x in call.inputs.values()))


ENTRIES = (
    *Entry(
        "barnes_symmetrized", barnes.barnes_symmetrized, _symmetrized, "row_p, col_p, val_p", "iargs: [n]"
    ).with_bp(),
    Entry("barnes_row_count", barnes.barnes_row_count, _row_count, "row_p, col_p", "iargs: [n]"),
    *Entry(
        "barnes_edge_forces", barnes.barnes_edge_forces, _edge_forces, "row_p, col_p, val_p, y", "iargs: n"
    ).with_bp(),
    Entry("barnes_gains", barnes.barnes_gains, _gains, "gains, grad, step"),
    Entry("cell_contains", barnes.cell_contains, _cell_contains, "center, half_width, point", "iargs: d"),
)
