"""Checks of a CSR matrix: at once if its indices are concrete, and otherwise, on request, when the program runs."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check, convert
from jaxops._core.checking import check_indices
from jaxops._core.convert import Data, Tree
from jaxops._core.op import Call, Run
from jaxops._core.sharding import partitioned
from jaxops._numerics.basics import MAX_INT32
from jaxops._numerics.blocks import is_known
from jaxops.forward import sparse

Csr = tuple[Array, Array, Array]


def _length(name: str, x: Data) -> int:
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) != 1:
        raise ValueError(f"{name} must be a vector, got shape {shape}")
    return shape[0]


def length_of_grad(call: Call) -> int:
    return _length("grad", call.grad)


def check_structure(call: Call, columns: int | None = None) -> None:
    """Cut `row_p` down to its first `n + 1` offsets, and check them and the columns. By default it is square."""
    row_p, col_p, n = call.arrays["row_p"], call.arrays["col_p"], call.options["n"]
    offsets, entries = _length("row_p", row_p), _length("col_p", col_p)
    n = offsets - bool(offsets) if n is None else check.size("n", n)
    if offsets <= n:
        raise ValueError(f"row_p must have at least n + 1 = {n + 1} offsets, got {offsets}")
    if is_known(entries) and 2 * entries > MAX_INT32:
        raise ValueError(f"col_p must have under 2**30 entries, since positions are int32, got {entries}")
    columns = n if columns is None else columns
    call.arrays["row_p"] = used = row_p if offsets == n + 1 else row_p[: n + 1]
    if not convert.is_traced(row_p, col_p):
        _check_concrete(np.asarray(row_p)[: n + 1], np.asarray(col_p), columns)
    elif call.check:
        _check_traced(call.name, *(jnp.asarray(convert.narrow_indices(x)) for x in (used, col_p)), columns=columns)


def _check_concrete(row_p: np.ndarray, col_p: np.ndarray, columns: int) -> None:
    first, last = int(row_p[0]), int(row_p[-1])
    if np.count_nonzero(drops := row_p[1:] < row_p[:-1]):
        at = drops.argmax()
        raise ValueError(f"row_p must not decrease, got {row_p[at]} and then {row_p[at + 1]} at position {at + 1}")
    if first < 0 or last > len(col_p):
        raise ValueError(f"row_p must lie in [0, {len(col_p)}], the length of col_p, got {first} to {last}")
    used = col_p[first:last]
    if np.count_nonzero(outside := (used < 0) | (used >= columns)):
        at = first + outside.argmax()
        raise ValueError(f"col_p must lie in [0, {columns}), got {col_p[at]} at position {at}")


def _check_traced(op: str, *structure: Array, columns: int) -> None:
    def parts(*structure: Array) -> list[Array]:
        row_p, col_p = map(sparse.as_int32, structure)
        return [row_p, jnp.diff(row_p), jnp.where(sparse.is_stored(row_p, col_p), col_p, 0)]

    offsets, lengths, stored = partitioned(parts, structure, [((), (1,))] * 3)(*structure)
    check_indices(op, "row_p", offsets, stored.size + 1)
    check_indices(op, "the row lengths", lengths, stored.size + 1)
    check_indices(op, "col_p", stored, max(columns, 1))


def of_square_matrix(call: Call, run: Run) -> Tree:
    check_structure(call)
    return run(call)


def of_edges(call: Call, run: Run) -> Tree:
    shape = np.shape(call.arrays["y"])
    if len(shape) != 2:
        raise ValueError(f"y must have shape (points, dimensions), got {shape}")
    check_structure(call, shape[0])
    if is_known(rows := call.arrays["row_p"].size - 1, shape[0]) and shape[0] < rows:
        raise ValueError(f"y must have a row for each of the matrix's {rows}, got shape {shape}")
    return run(call)


def check_grad_holds(call: Call, needed: Array) -> None:
    size = length_of_grad(call)
    if convert.is_traced(needed):
        _check_traced_size(call, needed, size)
    elif needed > size:
        raise ValueError(f"grad must have a value for each of the {needed} entries, got {size}")


def trimmed(call: Call, result: Csr) -> Csr:
    """See that the symmetrised matrix fits its arrays, and cut those to its size if none was asked for."""
    row_p, col_p, val_p = result
    if convert.is_traced(row_p):
        _check_traced_size(call, row_p, col_p.size)
        return result
    needed, size = int(row_p[-1]), call.options["size"]
    if needed > col_p.size:
        raise ValueError(f"size must be at least {needed}, the number of entries of the result, got {size}")
    return (row_p, col_p[:needed], val_p[:needed]) if size is None else result


def _check_traced_size(call: Call, offsets: Array, size: int) -> None:
    if call.check:
        check_indices(call.name, "the result's row_p (is size too small?)", offsets, size + 1)
