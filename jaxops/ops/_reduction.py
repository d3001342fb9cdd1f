"""What the reductions in `reduce`, `norm` and `position` share: their checks and the shape of their results."""

from functools import partial
from typing import Any

from jax import Array

from jaxops._core import validate
from jaxops._core.op import Op, Plan
from jaxops._core.sharding import mesh_axes
from jaxops.backward import reduce as backward
from jaxops.forward import reduce as forward


def plan(op: str, x: Array, *, axis: Any, keepdims: Any, old_format: Any = False) -> Plan:
    axes = validate.as_axes(op, axis, x.shape)
    kept = [i for i in range(x.ndim) if i not in axes]
    unit_shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    # For each axis of the result, the axis of x that it comes from, or None for one of size 1.
    sources: list[int | None] = [*kept]
    if validate.as_flag(op, "keepdims", keepdims):
        sources = [None if i in axes else i for i in range(x.ndim)]
    elif validate.as_flag(op, "old_format", old_format) and len(kept) < 2:
        sources = [None, None] if not kept else [None, *kept] if 0 in axes else [*kept, None]
    shape = tuple(1 if i is None else x.shape[i] for i in sources)
    sharded = tuple(None if i is None else mesh_axes(x)[i] for i in sources)
    return Plan({"axes": axes}, shape, sharded, kernel_shape=unit_shape)


def extreme(name: str, *, largest: bool, absolute: bool) -> Op:
    """Declare one of the maxima and minima."""
    kernel, rule = (
        partial(f, largest=largest, absolute=absolute) for f in (forward.reduce_extreme, backward.reduce_extreme_bp)
    )
    return Op(name, plan, kernel, rule)
