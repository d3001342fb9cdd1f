"""What the reductions in `reduce`, `norm` and `position` share: their checks and the shape of their results."""

import dataclasses

from jax import Array
from jax.typing import DTypeLike

from jaxops._core import validate
from jaxops._core.dtypes import FLOAT
from jaxops._core.plan import Method, Output, Plan
from jaxops._core.roles import Mask, Values
from jaxops._core.sharding import mesh_axes
from jaxops._core.validate import Axes
from jaxops.backward import reduce as backward
from jaxops.forward import reduce as forward
from jaxops.tangent import reduce as tangent

ANY_X = {"x": Values(), "where": Mask(optional=True)}
FLOAT_X = {"x": Values(FLOAT), "where": Mask(optional=True)}

extreme = Method(forward.reduce_extreme, backward.reduce_extreme_bp, tangent=tangent.reduce_extreme).given


def plan(
    name: str,
    x: Array,
    where: Array | None,
    *,
    axis: Axes,
    keepdims: bool,
    old_format: bool = False,
    dtype: DTypeLike | None = None,
) -> Plan:
    validate.check_broadcasts(name, "where", where, x.shape)
    axes = validate.as_axes(name, axis, x.shape)
    kept = [i for i in range(x.ndim) if i not in axes]
    unit_shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    # For each axis of the result, the axis of x that it comes from, or None for one of size 1.
    sources: list[int | None] = [*kept]
    if validate.as_flag(name, "keepdims", keepdims):
        sources = [None if i in axes else i for i in range(x.ndim)]
    elif validate.as_flag(name, "old_format", old_format) and len(kept) < 2:
        sources = [None, None] if not kept else [None, *kept] if 0 in axes else [*kept, None]
    shape = tuple(1 if i is None else x.shape[i] for i in sources)
    sharded = tuple(None if i is None else mesh_axes(x)[i] for i in sources)
    return Plan(Output(shape, sharded, dtype=dtype, kernel_shape=unit_shape), {"axes": axes})


def plan_total(
    name: str, x: Array, where: Array | None, *, axis: Axes, keepdims: bool, dtype: DTypeLike | None = None
) -> Plan:
    """The plan of a sum, a mean or a product, which is computed in `dtype` or in that of `jnp.sum`."""
    reduction = plan(name, x, where, axis=axis, keepdims=keepdims)
    return dataclasses.replace(reduction, dtype=validate.as_accumulator(name, x, dtype, widens=True))
