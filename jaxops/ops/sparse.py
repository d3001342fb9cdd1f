"""Barnes-Hut ops.

These are libnd4j's ops for t-SNE. The module `jaxops.tsne.barnes` has them too.

A matrix in CSR form is `row_p`, `col_p` and `val_p`: row r holds the positions from `row_p[r]` up to `row_p[r + 1]`.
Positions before `row_p[0]` and from `row_p[n]` on are unused, and may hold anything.

A malformed matrix raises ValueError. Traced indices cannot be read, so there it turns the values into NaN instead, and
also raises with `check_indices=True`, inside `jaxops.checking()`, or where the result has no NaN to show.
"""

import numpy as np
from jax import Array

from jaxops._core import check, convert, tracing
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import FLOAT, NUMERIC, is_float
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Index, Values
from jaxops._core.shapes import Output
from jaxops.backward import sparse as backward
from jaxops.forward import sparse as forward
from jaxops.ops import _csr

_SYMMETRIZE = Method(
    forward.symmetrized, backward.symmetrized_bp, argnums=(2,), residuals=forward.halves, linear=True, replicated=True
)
_COUNT = Method(forward.row_count, argnums=(), replicated=True)
_FORCES = Method(
    forward.edge_forces, backward.edge_forces_bp, argnums=(2, 3), linear=(2,), precision="own", replicated=True
)
_GAINS = Method(forward.gains, argnums=(0, 1, 2), precision="own")
_CONTAINS = Method(forward.contains, precision="own")


def _symmetrizing(call: Call, run: Run) -> Tree:
    """Check the matrix, and that the symmetrised one fits its arrays or, in the `_bp`, the upstream gradient."""
    call.check |= not is_float(convert.with_shape(call.arrays["val_p"]))  # integers have no NaN to show a fault with
    _csr.check_structure(call)
    if call.grad is None:
        return _csr.trimmed(call, run(call))
    if call.check or not convert.is_traced(call.arrays):
        with tracing.paused():
            _csr.check_grad_holds(call, barnes_row_count(call.arrays["row_p"], call.arrays["col_p"]).sum())
    return run(call)


@op(_symmetrizing, row_p=Index(), col_p=Index(), val_p=Values(NUMERIC))
def barnes_symmetrized(
    row_p: ArrayLike,
    col_p: ArrayLike,
    val_p: ArrayLike,
    n: int | None = None,
    *,
    size: int | None = None,
    check_indices: bool = False,
) -> tuple[Array, Array, Array]:
    """Return (P + Pᵀ) / 2 of a square CSR matrix, as flat CSR arrays in libnd4j's order.

    A row lists its entries by the first position in `col_p` that holds the entry or its mirror image. Stored zeros keep
    their place, a column repeated in a row is summed, and integers are halved toward zero. The result is differentiable
    in `val_p`.

    Args:
        row_p: Integer offsets, at least `n + 1` of them.
        col_p: Integer columns in `[0, n)`.
        val_p: A value for each column.
        n: Use only the first `n` rows. Static; all of them by default.
        size: The static length of the resulting columns and values, which are 0 from `row_p[-1]` on. By default it is
            exact for concrete indices, and `2 * len(col_p)` for traced ones. Too small a size is reported like a
            malformed matrix.
        check_indices: Raise on a malformed matrix under jit too.

    Returns:
        The result's `row_p`, of `n + 1` int32 offsets; its `col_p`, in int32; and its `val_p`, in the given dtype.

    Gradient:
        Return the gradient of `val_p`: for each entry, the mean of `grad` at its place and at its mirror image.

        `grad` is that of the resulting values, padded or not.

    Examples:
        >>> [part.tolist() for part in barnes_symmetrized([0, 1, 2, 3], [2, 0, 1], [2.0, 4.0, 6.0])]
        [[0, 2, 4, 6], [2, 1, 0, 2, 0, 1], [1.0, 2.0, 2.0, 3.0, 1.0, 3.0]]
        >>> barnes_symmetrized_bp([0, 1, 1], [1], [4.0], [1.0, 5.0]).tolist()
        [3.0]
    """
    check.shape("val_p", val_p, col_p.shape, "one value for each entry of col_p")
    size = 2 * col_p.size if size is None else check.size("size", size)
    structure = (Output(shape, dtype=np.int32, discrete=True) for shape in (row_p.shape, (size,)))
    return _SYMMETRIZE(row_p, col_p, val_p, size=size, out=(*structure, Output((size,))))


@op(_csr.of_square_matrix, row_p=Index(), col_p=Index())
def barnes_row_count(row_p: ArrayLike, col_p: ArrayLike, n: int | None = None, *, check_indices: bool = False) -> Array:
    """Return the number of entries in each row of `barnes_symmetrized`.

    Args:
        row_p: Integer offsets, at least `n + 1` of them.
        col_p: Integer columns in `[0, n)`.
        n: Use only the first `n` rows. Static; all of them by default.
        check_indices: Raise on a malformed matrix under jit too. Otherwise it gives -1 for every row there.

    Returns:
        An int32 array of shape (n,).

    Examples:
        >>> barnes_row_count([0, 2, 2, 2], [1, 2]).tolist()
        [2, 1, 1]
    """
    return _COUNT(row_p, col_p, out=Output((row_p.size - 1,), dtype=np.int32, discrete=True))


@op(_csr.of_edges, row_p=Index(), col_p=Index(), val_p=Values(FLOAT), y=Values(FLOAT))
def barnes_edge_forces(
    row_p: ArrayLike,
    col_p: ArrayLike,
    val_p: ArrayLike,
    y: ArrayLike,
    n: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return t-SNE's attraction: row i sums `v (y[i] - y[j]) / (1 + |y[i] - y[j]|²)` over its entries (j, v).

    Args:
        row_p: Integer offsets, at least `n + 1` of them.
        col_p: Integer columns in `[0, m)`.
        val_p: A float for each column.
        y: The points: floats of shape (m, dimensions), with m at least `n`.
        n: Use only the first `n` rows. Static; all of them by default.
        check_indices: Raise on a malformed matrix under jit too.

    Returns:
        An array with the shape and dtype of `y`, whose rows from `n` on are 0.

    Gradient:
        Return the gradients of `val_p` and `y`.

    Examples:
        >>> barnes_edge_forces([0, 1], [1], [2.0], [[0.0, 0.0], [1.0, 0.0]]).tolist()
        [[-1.0, 0.0], [0.0, 0.0]]
        >>> [g.tolist() for g in barnes_edge_forces_bp([0, 1], [1], [2.0], [[0.0], [0.0]], [[1.0], [0.0]])]
        [[0.0], [[2.0], [-2.0]]]
    """
    check.shape("val_p", val_p, col_p.shape, "one value for each entry of col_p")
    return _FORCES(row_p, col_p, val_p, y, out=Output.like(y))


@op(gains=Values(FLOAT), grad=Values(FLOAT), step=Values(FLOAT))
def barnes_gains(gains: ArrayLike, grad: ArrayLike, step: ArrayLike) -> Array:
    """Return `gains + 0.2` where the signs of `grad` and `step` differ and `gains * 0.8` elsewhere, at least 0.01.

    Zero is a sign of its own, and NaN propagates. This is a step of an optimiser, and has no `_bp`.

    Args:
        gains: Floats: the present factor of each coordinate's step.
        grad: The gradient of the loss: floats of the same shape.
        step: The previous step: floats of the same shape.

    Returns:
        An array with the shape and dtype of `gains`.

    Kinks:
        The result jumps where `grad` or `step` changes sign, and their gradients are 0 everywhere. That of `gains` is 1
        or 0.8, and 0 below the floor.

    Examples:
        >>> barnes_gains([1.0, 1.0, 0.0], [1.0, 1.0, 1.0], [-1.0, 1.0, 1.0])
        Array([1.2 , 0.8 , 0.01], dtype=float32)
    """
    check.shape("grad", grad, gains.shape, "that of gains")
    check.shape("step", step, gains.shape, "that of gains")
    return _GAINS(gains, grad, step, out=Output.like(gains, weak=True))


@op(center=Values(), half_width=Values(), point=Values())
def cell_contains(center: ArrayLike, half_width: ArrayLike, point: ArrayLike) -> Array:
    """Return whether `point` is within `half_width` of `center` in every element, both ends included. NaN is outside.

    Args:
        center: The centre of the cell: an array of any shape and dtype.
        half_width: Its reach in each element, in the same shape.
        point: An array of the same shape.

    Returns:
        A bool of shape (), which has no gradient.

    Examples:
        >>> bool(cell_contains([0.0, 0.0], [1.0, 2.0], [1.0, -2.0]))
        True
    """
    check.shape("half_width", half_width, center.shape, "that of center")
    check.shape("point", point, center.shape, "that of center")
    return _CONTAINS(center, half_width, point, out=Output((), dtype=bool, discrete=True))
