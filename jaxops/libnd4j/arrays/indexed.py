"""Decoders of the scatter, gather and segment ops."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import convert
from jaxops._core.dtypes import NUMERIC, is_float
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import gather, scatter, segment

# `lock` is accepted and changes nothing: every scatter gives the answer that libnd4j gives under the lock.
_SCATTER_ARGUMENTS = "bargs: [lock], [checkIndices]"


def _scatter(call: Call) -> list[Array]:
    x, updates = call["x"], call["updates"]
    NUMERIC.check("updates", updates.dtype)
    if is_float(updates) and not is_float(x):
        updates = updates.astype(jnp.result_type(x))
    return call.run(x, call["indices"], updates, check_indices=call.flag(1))


def _scatter_nd(call: Call) -> list[Array]:
    call.require(call["shape"].ndim == 1, "shape must have rank 1", f"shape {call['shape'].shape}")
    return call.run(call["indices"], call["updates"], shape=call.integers("shape"), check_indices=call.flag(1))


def _gather(call: Call) -> list[Array]:
    axis = call.integers("axis") if "axis" in call else call.iargs[:1] or (0,)
    call.require(len(axis) == 1, "axis must hold one value", axis)
    if "indices" in call:
        indices = call["indices"]
    else:
        call.require(call.iargs[1:], "the indices must be an input, or follow the axis in iargs", "neither")
        indices = np.squeeze(call.iargs[1:])
    return call.run(call["x"], indices, axis=axis[0], check_indices=call.flag(0))


def _gather_nd(call: Call) -> list[Array]:
    return call.run(call["x"], call["indices"], check_indices=call.flag(0))


def _take_along_axis(call: Call) -> list[Array]:
    return call.run(call["x"], call["indices"], axis=(*call.iargs, -1)[0], check_indices=call.flag(0))


def _ids(call: Call) -> Any:
    """The ids, flat. libnd4j reads floats as ids in a few ops."""
    ids, name = call.vector("ids"), call.entry.name
    lenient = name in ("segment_sum", "unsorted_segment_sum_bp") or (call.is_bp and name.startswith("segment"))
    if lenient and is_float(ids):
        return (call.concrete("ids") if not call.is_bp else ids).astype(np.int32)
    return convert.as_indices("ids", ids)


def _run_segments(call: Call, ids: Any, n: int | None, **options: Any) -> list[Array]:
    x, name = call["x"], call.entry.name
    if call.is_bp:
        gradient = call.run(x, ids, num_segments=n, check_indices=name == "unsorted_segment_prod_bp")
        return [*gradient, jnp.asarray(call["ids"])]
    if name.endswith("mean") and not is_float(x):
        wide = jnp.result_type(jnp.uint32 if x.dtype.kind == "u" else jnp.int32, x)
        total = segment.segment_sum(x.astype(wide), ids, n, check_indices=True)
        sizes = segment.segment_sum(np.ones(x.shape, wide), ids, n, fill_value=1)
        return [lax.div(total, sizes).astype(jnp.result_type(x))]
    return call.like_x(call.run(x, ids, num_segments=n, check_indices=True, **options))


def _sorted_segments(call: Call) -> list[Array]:
    ids = _ids(call)
    if not call.is_bp:
        values = call.concrete("ids")
        for at in np.flatnonzero(values[1:] < values[:-1])[:1]:
            call.require(False, "ids must not decrease", f"{values[at]} and then {values[at + 1]} at position {at + 1}")
    return _run_segments(call, ids, None)


def _unsorted_segments(call: Call) -> list[Array]:
    sizes = call.integers("n") if "n" in call else call.iargs[:1]
    call.require(len(sizes) == 1, "iargs or the last input must hold the number of segments", sizes or "neither")
    x, options = call["x"], {}
    if call.entry.name.endswith(("max", "min")):
        largest = float(jnp.finfo(jnp.result_type(x)).max) if is_float(x) else int(jnp.iinfo(jnp.result_type(x)).max)
        lowest = 0 if x.dtype.kind == "u" else -largest
        options["fill_value"] = lowest if call.entry.name.endswith("max") else largest
    return _run_segments(call, _ids(call), sizes[0], **options)


def _scatters() -> Iterator[Entry]:
    for kind in ("add", "sub", "mul", "div", "max", "min", "upd", "nd_add", "nd_sub", "nd_update"):
        name, inputs = f"scatter_{kind}", "x, indices, updates"
        synonyms = () if "nd_" in kind else ("ScatterUpdate" if kind == "upd" else f"Scatter{kind.title()}",)
        yield from Entry(
            name, getattr(scatter, name), _scatter, inputs, _SCATTER_ARGUMENTS, synonyms, NUMERIC
        ).with_bp()


def _segments() -> Iterator[Entry]:
    for kind in ("sum", "mean", "max", "min", "prod", "sqrt_n", "variance", "stdev", "logsumexp", "softmax"):
        name, dtypes = f"segment_{kind}", None if kind == "sum" else NUMERIC
        function = getattr(segment, name)
        in_order = "ids must be 0 or more, and must not decrease"
        yield from Entry(name, function, _sorted_segments, "x, ids", dtypes=dtypes, differences=in_order).with_bp()
        fill = {"max": "minus the dtype's largest value (0 if unsigned)", "min": "the dtype's largest value"}.get(kind)
        yield from Entry(
            f"unsorted_{name}",
            function,
            _unsorted_segments,
            "x, ids, [n]",
            "iargs: [n]",
            dtypes=NUMERIC,
            differences="an id out of range is an error" + (f"; an empty segment holds {fill}" if fill else ""),
        ).with_bp("x, ids, grad, [n]")


ENTRIES = (
    *_scatters(),
    *Entry("scatter_nd", scatter.scatter_nd, _scatter_nd, "indices, updates, shape", _SCATTER_ARGUMENTS).with_bp(),
    *Entry(
        "gather",
        gather.gather,
        _gather,
        "x, [indices], [axis]",
        "iargs: [axis], [indices...]; bargs: [checkIndices]",
        dtypes=NUMERIC,
    ).with_bp(),
    *Entry("gather_nd", gather.gather_nd, _gather_nd, "x, indices", "bargs: [checkIndices]", dtypes=NUMERIC).with_bp(),
    *Entry(
        "take_along_axis",
        gather.take_along_axis,
        _take_along_axis,
        "x, indices",
        "iargs: [axis = last]; bargs: [checkIndices]",
    ).with_bp(),
    *_segments(),
)
