"""Reductions over the rows that share an id.

`segment_ids` holds an id for each row of `data`, in any order; it may also cover several leading axes of `data`. The
result has shape `(num_segments, *data.shape[segment_ids.ndim:])`. `num_segments` is static. It defaults to the largest
id plus one, which can be read only from ids that are not traced. `fill_value`, also static, replaces what an empty
segment would hold.

An id outside `[0, num_segments)`, a negative one too, is padding: its row is dropped and has gradient 0, whatever it
holds. With `check_indices=True`, or inside `jaxops.checking()`, it raises IndexError instead.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import FLOAT, ArrayLike
from jaxops.backward import segment as backward
from jaxops.forward import segment as forward


def _plan(op: str, data: Array, segment_ids: Array, *, num_segments: Any, fill_value: Any = None) -> Plan:
    validate.check_rank(op, "data", data, 1)
    n, rank = validate.as_size(op, "num_segments", num_segments), max(segment_ids.ndim, 1)
    reason = f"an id for each row of data's shape {data.shape}"
    validate.check_shape(op, "segment_ids", segment_ids, data.shape[:rank], reason)
    shape = (n, *data.shape[rank:])
    fill = None if fill_value is None else validate.as_scalar(op, "fill_value", fill_value, data.dtype)
    return Plan({"shape": shape, "fill": fill}, shape, (None, *mesh_axes(data)[rank:]), bounds=n)


def _plan_softmax(op: str, data: Array, segment_ids: Array, *, num_segments: Any) -> Plan:
    segments = _plan(op, data, segment_ids, num_segments=num_segments)
    return Plan({"shape": segments.shape}, data.shape, mesh_axes(data), bounds=segments.bounds)


def _count(op: str, segment_ids: ArrayLike, num_segments: int | None) -> int:
    """`num_segments`, or else the largest id plus one."""
    if num_segments is not None:
        return num_segments
    ids = validate.as_indices(op, "segment_ids", segment_ids)
    if isinstance(ids, jax.core.Tracer):
        raise TypeError(f"{op}: num_segments must be given when segment_ids is traced, as under jit or vmap, got None")
    return max(int(np.asarray(ids).max()) + 1, 0) if ids.size else 0


def _run(op: Op, data: ArrayLike, ids: ArrayLike, num_segments: int | None, **options: Any) -> Array:
    return op(data, ids, num_segments=_count(op.name, ids, num_segments), **options)


def _run_bp(op: Op, data: ArrayLike, ids: ArrayLike, grad: ArrayLike, num_segments: int | None, check: bool) -> Array:
    if num_segments is None:
        num_segments = (*np.shape(grad), 0)[0]
    return op.bp(data, ids, grad, num_segments=num_segments, check_indices=check)


def _mean(name: str, *, root: bool) -> Op:
    kernel, rule = (partial(f, root=root) for f in (forward.segment_mean, backward.segment_mean_bp))
    return Op(name, _plan, kernel, rule, FLOAT, uses_inputs=False)


def _extreme(name: str, *, largest: bool) -> Op:
    kernel, rule = (partial(f, largest=largest) for f in (forward.segment_extreme, backward.segment_extreme_bp))
    return Op(name, _plan, kernel, rule, uses_output=True)


_SUM = Op("segment_sum", _plan, forward.segment_sum, backward.segment_sum_bp, uses_inputs=False)
_MEAN = _mean("segment_mean", root=False)
_SQRT_N = _mean("segment_sqrt_n", root=True)
_MAX = _extreme("segment_max", largest=True)
_MIN = _extreme("segment_min", largest=False)
_PROD = Op("segment_prod", _plan, forward.segment_prod, backward.segment_prod_bp)
_LOGSUMEXP = Op("segment_logsumexp", _plan, forward.segment_logsumexp, backward.segment_logsumexp_bp, FLOAT)
_SOFTMAX = Op(
    "segment_softmax",
    _plan_softmax,
    forward.segment_softmax,
    backward.segment_softmax_bp,
    FLOAT,
    uses_inputs=False,
    uses_output=True,
)


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Sum the rows of `data` that share an id, giving shape `(num_segments, *data.shape[1:])`.

    Ids come in any order, and one out of range, or negative, is dropped. An empty segment holds 0, or `fill_value`.
    `num_segments` is static, and must be given when the ids are traced. Half precision is added in float32.

    Examples:
        >>> segment_sum([1, 2, 4, 8], [2, 0, 2, -1], 3).tolist()
        [2, 0, 5]
    """
    return _run(_SUM, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_sum_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return, for each row, `grad` of its segment; 0 for padding.

    Examples:
        >>> segment_sum_bp([0.0, 0.0, 0.0], [1, 0, -1], [1.0, 2.0]).tolist()
        [2.0, 1.0, 0.0]
    """
    return _run_bp(_SUM, data, segment_ids, grad, num_segments, check_indices)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Average the float rows that share an id, with arguments as in `segment_sum`. An empty segment holds 0.

    Examples:
        >>> segment_mean([1.0, 2.0, 4.0], [2, 0, 2]).tolist()
        [2.0, 0.0, 2.5]
    """
    return _run(_MEAN, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_mean_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return, for each row, `grad` of its segment over the size of that segment.

    Examples:
        >>> segment_mean_bp([0.0, 0.0, 0.0], [1, 0, 1], [1.0, 1.0]).tolist()
        [0.5, 1.0, 0.5]
    """
    return _run_bp(_MEAN, data, segment_ids, grad, num_segments, check_indices)


def segment_sqrt_n(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Divide `segment_sum` of floats by the square root of each segment's size. An empty segment holds 0.

    Examples:
        >>> segment_sqrt_n([1.0, 1.0, 1.0, 3.0], [0, 0, 0, 0], 2).tolist()
        [3.0, 0.0]
    """
    return _run(_SQRT_N, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_sqrt_n_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return, for each row, `grad` of its segment over the square root of that segment's size.

    Examples:
        >>> segment_sqrt_n_bp([0.0, 0.0, 0.0, 0.0], [0, 0, 0, 0], [1.0]).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """
    return _run_bp(_SQRT_N, data, segment_ids, grad, num_segments, check_indices)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Return the largest of the rows that share an id, with arguments as in `segment_sum`. An empty segment holds 0.

    NaN propagates. Ties share the gradient evenly, and a segment that is all -inf has gradient 0.

    Examples:
        >>> segment_max([-1, -2, -4], [2, 0, 2], fill_value=-9).tolist()
        [-2, -9, -1]
    """
    return _run(_MAX, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_max_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Share `grad` evenly among the largest elements of each segment.

    Examples:
        >>> segment_max_bp([2.0, 2.0, 1.0], [0, 0, 0], [1.0]).tolist()
        [0.5, 0.5, 0.0]
    """
    return _run_bp(_MAX, data, segment_ids, grad, num_segments, check_indices)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Return the least of the rows that share an id, with arguments as in `segment_sum`. An empty segment holds 0.

    NaN propagates. Ties share the gradient evenly, and a segment that is all +inf has gradient 0.

    Examples:
        >>> segment_min([1, 2, 4], [2, 0, 2]).tolist()
        [2, 0, 1]
    """
    return _run(_MIN, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_min_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Share `grad` evenly among the smallest elements of each segment.

    Examples:
        >>> segment_min_bp([1.0, 2.0, 1.0], [0, 0, 0], [1.0]).tolist()
        [0.5, 0.0, 0.5]
    """
    return _run_bp(_MIN, data, segment_ids, grad, num_segments, check_indices)


def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Multiply the rows that share an id, with arguments as in `segment_sum`. An empty segment holds 1.

    Floats cannot overflow or underflow on the way to a result that fits. Derivatives are exact at zeros.

    Examples:
        >>> segment_prod([3, 2, 4], [2, 0, 2]).tolist()
        [2, 1, 12]
    """
    return _run(_PROD, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_prod_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return, for each row, `grad` times the product of the other rows of its segment.

    Examples:
        >>> segment_prod_bp([2.0, 0.0, 4.0], [0, 0, 0], [1.0]).tolist()
        [0.0, 8.0, 0.0]
    """
    return _run_bp(_PROD, data, segment_ids, grad, num_segments, check_indices)


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    check_indices: bool = False,
) -> Array:
    """Return `log(sum(exp(row)))` over the float rows that share an id, with arguments as in `segment_sum`.

    A segment that is empty or all -inf holds -inf, with gradient 0.

    Examples:
        >>> segment_logsumexp([1000.0, 0.0], [0, 0], 2).tolist()
        [1000.0, -inf]
    """
    return _run(_LOGSUMEXP, data, segment_ids, num_segments, fill_value=fill_value, check_indices=check_indices)


def segment_logsumexp_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return, for each row, `grad` of its segment times its `segment_softmax`.

    Examples:
        >>> segment_logsumexp_bp([1e8, 1e8], [0, 0], [1.0]).tolist()
        [0.5, 0.5]
    """
    return _run_bp(_LOGSUMEXP, data, segment_ids, grad, num_segments, check_indices)


def segment_softmax(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None, *, check_indices: bool = False
) -> Array:
    """Normalise `exp(data)` to sum to 1 over the rows that share an id. The result has the shape of `data`.

    Padding, and a segment that is all -inf, give 0 with gradient 0. The arguments are those of `segment_sum`.

    Examples:
        >>> segment_softmax([3.0, 3.0, 7.0, 9.0], [0, 0, 1, -1], 2).tolist()
        [0.5, 0.5, 1.0, 0.0]
    """
    return _run(_SOFTMAX, data, segment_ids, num_segments, check_indices=check_indices)


def segment_softmax_bp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    grad: ArrayLike,
    num_segments: int | None = None,
    *,
    check_indices: bool = False,
) -> Array:
    """Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the segment.

    Examples:
        >>> segment_softmax_bp([3.0, 3.0], [0, 0], [1.0, 0.0]).tolist()
        [0.25, -0.25]
    """
    num_segments = _count("segment_softmax_bp", segment_ids, num_segments)
    return _run_bp(_SOFTMAX, data, segment_ids, grad, num_segments, check_indices)
