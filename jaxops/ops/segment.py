"""Reductions over the rows that share an id."""

from jax import Array

from jaxops import _validate as validate
from jaxops._validate import ArrayLike
from jaxops.backward import segment as backward
from jaxops.forward import segment as forward
from jaxops.ops._op import Op, Plan, mesh_axes


def _plan(op: str, data: Array, segment_ids: Array, *, num_segments: int) -> Plan:
    n, rank = validate.as_size(op, "num_segments", num_segments), segment_ids.ndim
    validate.check_shape(op, "segment_ids", segment_ids, data.shape[: max(rank, 1)], "one id for each row of data")
    shape = (n, *data.shape[rank:])
    return Plan({"shape": shape}, shape, (None, *mesh_axes(data)[rank:]), n)


_SUM = Op("segment_sum", _plan, forward.segment_sum, backward.segment_sum_bp, uses_inputs=False)


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, check_indices: bool = False) -> Array:
    """Sum the rows of `data` that share an id. Ids outside `[0, num_segments)` are dropped."""
    return _SUM(data, segment_ids, num_segments=num_segments, check_indices=check_indices)
