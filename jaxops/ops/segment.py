"""Segment reductions.

They combine the rows that share an id.

`segment_ids` holds an id for each row of `data`, in any order; it may also cover several leading axes of `data`. The
result has shape `(num_segments, *data.shape[segment_ids.ndim:])`. `num_segments` is static. It defaults to the largest
id plus one, which can be read only from ids that are not traced. `fill_value`, also static, replaces what an empty
segment would hold.

An id outside `[0, num_segments)`, a negative one too, is padding: its row is dropped and has gradient 0, whatever it
holds. With `check_indices=True`, or inside `jaxops.checking()`, it raises IndexError instead.

Sums keep their digits however many rows share an id, and a mean that fits the dtype does not overflow.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Index, Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import segment as backward
from jaxops.forward import segment as forward

_SUM = Method(forward.segment_sum, backward.segment_sum_bp, linear=True)
_MEAN = Method(forward.segment_mean, backward.segment_mean_bp, linear=True, precision="own")
_DEVIATION = Method(
    forward.segment_deviation, backward.segment_deviation_bp, residuals=forward.moments, precision="own"
)
_EXTREME = Method(forward.segment_extreme, backward.segment_extreme_bp, uses_output=True, precision="own")
_PROD = Method(forward.segment_prod, backward.segment_prod_bp)
_LOGSUMEXP = Method(
    forward.segment_logsumexp, backward.segment_logsumexp_bp, residuals=forward.exponentials, precision="own"
)
_SOFTMAX = Method(forward.segment_softmax, backward.segment_softmax_bp, uses_inputs=False, uses_output=True)


def _counting(call: Call, run: Run) -> Tree:
    """By default there are as many segments as the largest id plus one."""
    if call.options["num_segments"] is None:
        if isinstance(ids := call.arrays["segment_ids"], jax.core.Tracer):
            raise TypeError("num_segments must be given when segment_ids is traced, as under jit or vmap, got None")
        ids = np.asarray(ids)
        # On few ids, `argmax` is far quicker than `max`.
        call.options["num_segments"] = max(ids.item(ids.argmax()) + 1, 0) if ids.size else 0
    return run(call)


def _grouped(
    data: Array, ids: Array, count: int | None, fill_value: float | None, in_order: bool, dtype: np.dtype | None = None
) -> dict[str, Any]:
    """Check a call. Return its `segments`, and as `out` a row for each of them."""
    check.rank("data", data, 1)
    count, rank = check.size("num_segments", count), max(ids.ndim, 1)
    check.shape("segment_ids", ids, data.shape[:rank], f"an id for each row of data's shape {data.shape}")
    check.in_range(segment_ids=count)
    shape, dtype = (count, *data.shape[rank:]), data.dtype if dtype is None else dtype
    check.fits("the segments", shape)
    fill = None if fill_value is None else check.scalar("fill_value", fill_value, dtype)
    segments = forward.Segments(shape, fill, check.flag("indices_are_sorted", in_order))
    return {"segments": segments, "out": Output(shape, (None, *mesh_axes(data)[rank:]), dtype=dtype)}


@op(_counting, data=Values(), segment_ids=Index())
def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    dtype: DTypeLike | None = None,
    check_indices: bool = False,
) -> Array:
    """Sum the rows of `data` that share an id. An empty segment holds 0.

    Args:
        data: An array of any dtype, of shape (rows, ...).
        segment_ids: Integers of shape (rows,), in any order; or of the shape of several leading axes of `data`. One
            outside `[0, num_segments)` is padding: its row is dropped and has gradient 0.
        num_segments: A static count; by default the largest id plus one. It must be given when the ids are traced.
        fill_value: A static number for the empty segments to hold instead.
        indices_are_sorted: Promises XLA that the ids do not decrease, padding included, which may save time on an
            accelerator. As in `jax.ops`, the promise is not checked.
        dtype: That in which to add. By default bools are counted in the default integer dtype, and narrow integers
            keep theirs and may wrap around, as in `jax.ops.segment_sum`. Half precision is added in float32.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of shape `(num_segments, *data.shape[segment_ids.ndim:])`, in `dtype` or else that of `data`;
        for bools, in the default integer dtype.

    Gradient:
        Return, for each row, `grad` of its segment; 0 for padding.

    Examples:
        >>> segment_sum([1, 2, 4, 8], [2, 0, 2, -1], 3).tolist()
        [2, 0, 5]
        >>> segment_sum_bp([0.0, 0.0, 0.0], [1, 0, -1], [1.0, 2.0]).tolist()
        [2.0, 1.0, 0.0]
    """
    dtype = check.accumulator(data, dtype, widens=False)
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted, dtype)
    return _SUM(data, segment_ids, dtype=dtype, **grouped)


@op(_counting, data=Values(FLOAT), segment_ids=Index())
def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Average the float rows that share an id. An empty segment holds 0.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Return, for each row, `grad` of its segment over the size of that segment.

    Examples:
        >>> segment_mean([1.0, 2.0, 4.0], [2, 0, 2]).tolist()
        [2.0, 0.0, 2.5]
        >>> segment_mean_bp([0.0, 0.0, 0.0], [1, 0, 1], [1.0, 1.0]).tolist()
        [0.5, 1.0, 0.5]
    """
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted)
    return _MEAN(data, segment_ids, root=False, **grouped)


@op(_counting, data=Values(FLOAT), segment_ids=Index())
def segment_sqrt_n(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Divide `segment_sum` of floats by the square root of each segment's size. An empty segment holds 0.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Return, for each row, `grad` of its segment over the square root of that segment's size.

    Examples:
        >>> segment_sqrt_n([1.0, 1.0, 1.0, 3.0], [0, 0, 0, 0], 2).tolist()
        [3.0, 0.0]
        >>> segment_sqrt_n_bp([0.0, 0.0, 0.0, 0.0], [0, 0, 0, 0], [1.0]).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted)
    return _MEAN(data, segment_ids, root=True, **grouped)


@op(_counting, data=Values(FLOAT), segment_ids=Index())
def segment_variance(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Return the variance of the float rows that share an id.

    The divisor is `n - ddof`. Nothing is lost to cancellation, and equal rows give exactly 0. So do one row and none,
    whatever `ddof` is; from 2 to `ddof` rows give NaN.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.
        ddof: What is taken from the count n in the divisor: 1 gives the unbiased variance.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Return, for each row, `2 * grad * (row - mean) / (n - ddof)` of its segment.

    Examples:
        >>> segment_variance([1e7, 5.0, 1e7 + 1], [0, 2, 0]).tolist()
        [0.25, 0.0, 0.0]
        >>> segment_variance_bp([1.0, 3.0], [0, 0], [1.0]).tolist()
        [-1.0, 1.0]
    """
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted)
    return _DEVIATION(data, segment_ids, ddof=check.size("ddof", ddof), root=False, **grouped)


@op(_counting, data=Values(FLOAT), segment_ids=Index())
def segment_stdev(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    ddof: int = 0,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Return the square root of `segment_variance`, even where the variance itself would leave the float range.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.
        ddof: As in `segment_variance`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Return, for each row, `grad * (row - mean) / ((n - ddof) * stdev)` of its segment.

    Kinks:
        A segment of equal rows, of one row or of none gives 0, with gradient 0.

    Examples:
        >>> segment_stdev([1.0, 5.0, 0.1, 0.1], [0, 0, 1, 1]).tolist()
        [2.0, 0.0]
        >>> abs(segment_stdev_bp([5.0, 5.0, 7.0], [0, 0, 1], [1.0, 1.0])).tolist()
        [0.0, 0.0, 0.0]
    """
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted)
    return _DEVIATION(data, segment_ids, ddof=check.size("ddof", ddof), root=True, **grouped)


@op(_counting, data=Values(), segment_ids=Index())
def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Return the largest of the rows that share an id, or NaN if there is one. An empty segment holds 0.

    Args:
        data: An array of any dtype, of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Share `grad` evenly among the largest elements of each segment.

    Kinks:
        Ties share the gradient evenly, and a segment that is all -inf has gradient 0.

    Examples:
        >>> segment_max([-1, -2, -4], [2, 0, 2], fill_value=-9).tolist()
        [-2, -9, -1]
        >>> segment_max_bp([2.0, 2.0, 1.0], [0, 0, 0], [1.0]).tolist()
        [0.5, 0.5, 0.0]
    """
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted)
    return _EXTREME(data, segment_ids, largest=True, **grouped)


@op(_counting, data=Values(), segment_ids=Index())
def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Return the least of the rows that share an id, or NaN if there is one. An empty segment holds 0.

    Args:
        data: An array of any dtype, of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Share `grad` evenly among the smallest elements of each segment.

    Kinks:
        Ties share the gradient evenly, and a segment that is all +inf has gradient 0.

    Examples:
        >>> segment_min([1, 2, 4], [2, 0, 2]).tolist()
        [2, 0, 1]
        >>> segment_min_bp([1.0, 2.0, 1.0], [0, 0, 0], [1.0]).tolist()
        [0.5, 0.0, 0.5]
    """
    grouped = _grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted)
    return _EXTREME(data, segment_ids, largest=False, **grouped)


@op(_counting, data=Values(), segment_ids=Index())
def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Multiply the rows that share an id. An empty segment holds 1.

    Floats cannot overflow or underflow on the way to a result that fits. Derivatives are exact at zeros.

    Args:
        data: An array of any dtype, of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`; for bools, in the default integer dtype.

    Gradient:
        Return, for each row, `grad` times the product of the other rows of its segment.

    Examples:
        >>> segment_prod([3, 2, 4], [2, 0, 2]).tolist()
        [2, 1, 12]
        >>> segment_prod_bp([2.0, 0.0, 4.0], [0, 0, 0], [1.0]).tolist()
        [0.0, 8.0, 0.0]
    """
    dtype = check.accumulator(data, None, widens=False)
    return _PROD(data, segment_ids, **_grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted, dtype))


@op(_counting, data=Values(FLOAT), segment_ids=Index())
def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    fill_value: float | None = None,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Return `log(sum(exp(row)))` over the float rows that share an id, without overflow.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, fill_value, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array of shape (num_segments, ...), in the dtype of `data`.

    Gradient:
        Return, for each row, `grad` of its segment times its `segment_softmax`.

    Kinks:
        A segment that is empty or all -inf holds -inf, with gradient 0. Rows at +inf share the gradient evenly.

    Examples:
        >>> segment_logsumexp([1000.0, 0.0], [0, 0], 2).tolist()
        [1000.0, -inf]
        >>> segment_logsumexp_bp([1e8, 1e8], [0, 0], [1.0]).tolist()
        [0.5, 0.5]
    """
    return _LOGSUMEXP(data, segment_ids, **_grouped(data, segment_ids, num_segments, fill_value, indices_are_sorted))


@op(_counting, data=Values(FLOAT), segment_ids=Index())
def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    indices_are_sorted: bool = False,
    check_indices: bool = False,
) -> Array:
    """Normalise `exp(data)` to sum to 1 over the rows that share an id.

    Args:
        data: Floats of shape (rows, ...).
        segment_ids: An integer for each row, in any order. One out of range, or negative, is padding.
        num_segments, indices_are_sorted, check_indices: As in `segment_sum`.

    Returns:
        An array with the shape and dtype of `data`. Padding gives 0, with gradient 0.

    Gradient:
        Return `y * (grad - s)`, where y is the softmax and s sums `y * grad` over the segment.

    Kinks:
        A segment that is all -inf gives 0, with gradient 0. Rows at +inf share their segment, as in `softmax`.

    Examples:
        >>> segment_softmax([3.0, 3.0, 7.0, 9.0], [0, 0, 1, -1], 2).tolist()
        [0.5, 0.5, 1.0, 0.0]
        >>> segment_softmax_bp([3.0, 3.0], [0, 0], [1.0, 0.0]).tolist()
        [0.25, -0.25]
    """
    segments = _grouped(data, segment_ids, num_segments, None, indices_are_sorted)["segments"]
    return _SOFTMAX(data, segment_ids, segments=segments, out=Output.like(data))
