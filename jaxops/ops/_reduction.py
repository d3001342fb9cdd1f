"""What the reductions in `reduce`, `magnitude` and `arg_extreme` share: their checks and the shape of their results."""

from typing import Any

from jax import Array
from jax.typing import DTypeLike

from jaxops._core import check
from jaxops._core.convert import Axes
from jaxops._core.method import Method
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import reduce as backward
from jaxops.forward import reduce as forward
from jaxops.tangent import reduce as tangent

extreme = Method(forward.reduce_extreme, backward.reduce_extreme_bp, tangent=tangent.reduce_extreme).given


def reduced(
    x: Array, where: Array | None, axis: Axes, keepdims: bool, *, old_format: bool = False, **fields: Any
) -> dict[str, Any]:
    """Check a call. Return its `axes`, and its result as `out`, which has these further `fields`."""
    check.broadcasts("where", where, x.shape)
    axes = check.axes(axis, x.shape)
    kept = [i for i in range(x.ndim) if i not in axes]
    unit_shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    # For each axis of the result, the axis of x that it comes from, or None for one of size 1.
    sources: list[int | None] = [*kept]
    if check.flag("keepdims", keepdims):
        sources = [None if i in axes else i for i in range(x.ndim)]
    elif check.flag("old_format", old_format) and len(kept) < 2:
        sources = [None, None] if not kept else [None, *kept] if 0 in axes else [*kept, None]
    shape = tuple(1 if i is None else x.shape[i] for i in sources)
    sharded = tuple(None if i is None else mesh_axes(x)[i] for i in sources)
    return {"axes": axes, "out": Output(shape, sharded, kernel_shape=unit_shape, **fields)}


def total(x: Array, where: Array | None, axis: Axes, keepdims: bool, dtype: DTypeLike | None = None) -> dict[str, Any]:
    """The same for a sum, a mean or a product, which is computed in `dtype` or in that of `jnp.sum`."""
    return reduced(x, where, axis, keepdims, dtype=check.accumulator(x, dtype, widens=True))
