"""Ops that cut arrays apart, join them or pad them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops.libnd4j._composite import Composite, flagged
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.arrays.layout import widths
from jaxops.libnd4j.elementwise.arithmetic import alike, is_scalar


def _slice(call: Call) -> Data:
    x = call["x"]
    call.require("size" in call or "begin" not in call, "inputs must hold both begin and size, or neither", "one")
    begin, size = (call.listed("begin"), call.listed("size")) if "size" in call else _parts(call.iargs, 2)
    call.require(len(begin) == len(size) == x.ndim, f"begin and size must hold {x.ndim} numbers each", (begin, size))
    ends = [length if n == -1 else start + n for start, n, length in zip(begin, size, x.shape, strict=True)]
    fits = all(0 <= start <= end <= length for start, end, length in zip(begin, ends, x.shape, strict=True))
    call.require(fits, f"begin and size must lie within shape {x.shape}", (begin, size))
    return x[tuple(map(slice, begin, ends))]


def _parts(values: tuple[int, ...], count: int) -> list[tuple[int, ...]]:
    """Equal parts, of which the last takes any remainder."""
    each = len(values) // count
    return [values[i * each : (i + 1) * each if i < count - 1 else None] for i in range(count)]


def _strided_slice(call: Call) -> Data:
    x, masks = call["x"], [call.iarg(i, f"the {name} mask") for i, name in enumerate(_MASKS)]
    if call.iargs[5:]:
        begin, end, strides = _parts(call.iargs[5:], 3)
    else:
        call.require("end" in call, "begin and end must be inputs, or follow the masks in iargs", "neither")
        begin, end = call.listed("begin"), call.listed("end")
        strides = call.listed("strides") if "strides" in call else (1,) * len(begin)
    given = begin, end, strides
    call.require(len(begin) == len(end) == len(strides), "begin, end and strides must have one length", given)
    index: list[Any] = []
    for i, (start, stop, stride) in enumerate(zip(*given, strict=True)):
        from_start, ellipsis, to_end, new, shrink = (mask >> i & 1 for mask in masks)
        call.require(stride or ellipsis or new, "strides must not be 0", strides)
        span = start if shrink else slice(None if from_start else start, None if to_end else stop, stride)
        index.append(... if ellipsis else None if new else span)
    named = [item for item in index if item is not None]
    skipped = x.ndim - len(named) + named.count(...)
    fits = skipped >= 0 and named.count(...) < 2
    call.require(fits, f"begin must address at most the axes of {x.shape}, with at most one ellipsis", begin)
    along = itertools.chain(*([item] * (skipped if item is ... else 1) for item in named))
    inside = all(-n <= item < n for item, n in zip(along, x.shape, strict=False) if isinstance(item, int))
    call.require(inside, f"along a shrunk axis, begin must lie within shape {x.shape}", begin)
    return x[tuple(index)]


def _axis(call: Call, position: int, shape: tuple[int, ...], default: int | None = 0) -> int:
    axis = call.single("axis") if "axis" in call else call.iarg(position, "the axis", default)
    return check.axis(axis, shape)


def _concat(call: Call) -> Array:
    arrays = dict(enumerate(map(jnp.atleast_1d, call.group("x"))))
    arrays = {i: x for i, x in arrays.items() if x.size} or arrays
    first = next(iter(arrays.values())).shape
    axis = _axis(call, 0, first, None)
    for i, x in arrays.items():
        fits = x.ndim == len(first) and x.shape[:axis] + x.shape[axis + 1 :] == first[:axis] + first[axis + 1 :]
        call.require(fits, f"x[{i}] must have shape {first}, but for axis {axis}", x.shape)
    return jnp.concatenate(list(arrays.values()), axis)


def _split(call: Call) -> list[Array]:
    x, count = call["x"], call.count(0, "the count")
    axis = _axis(call, 1, x.shape)
    call.require(x.shape[axis] % count == 0, f"iargs[0], the count, must divide axis {axis} of {x.shape}", count)
    return jnp.split(x, count, axis)


def _axis_first(slots: list[str], arrays: Sequence[Data], _: Sequence[bool]) -> list[str]:
    return slots[::-1] if len(arrays) == 2 and is_scalar(arrays[0]) else slots


def _split_by_sizes(call: Call) -> list[Array]:
    x, given = call["x"], call.listed("sizes")
    axis = check.axis(call.iargs[0], x.shape) if call.iargs else _axis(call, 0, x.shape)
    sizes = [x.shape[axis] - sum(given) - 1 if size == -1 else size for size in given]
    fits = given.count(-1) < 2 and min(sizes, default=-1) >= 0 and sum(sizes) == x.shape[axis]
    call.require(fits, f"sizes must add up to axis {axis} of {x.shape}, with at most one -1", given)
    return jnp.split(x, list(itertools.accumulate(sizes[:-1])), axis)


def _padded(call: Call, x: Data, mode: str) -> Array:
    pads = widths(call, "widths", x.ndim)
    if mode == "constant":
        value = call.flat("value", 1)[0] if "value" in call else call.targ(0, "the value", 0.0)
        return jnp.pad(x, pads, constant_values=value)
    most = [max(length - (mode == "reflect"), 0) for length in x.shape]
    call.require((most >= pads.T).all(), f"in mode {mode}, widths must be at most {most}", pads.tolist())
    return jnp.pad(x, pads, mode)


_MASKS = "begin", "ellipsis", "end", "newAxis", "shrink"
_MODES = "constant", "reflect", "symmetric"

ENTRIES = (
    *Composite(
        "slice",
        "Cut a box out of x. A size of -1 runs to the end.",
        _slice,
        "x, [begin], [size]",
        "iargs: [begins..., sizes...]",
        concrete=("begin", "size"),
    ).with_vjp(),
    *Composite(
        "strided_slice",
        "Index x by slices, integers, new axes and an ellipsis, as TensorFlow encodes them.",
        _strided_slice,
        "x, [begin], [end], [strides]",
        f"iargs: the masks {', '.join(_MASKS)}, [begins..., ends..., strides...], which win",
        ("stridedslice",),
        concrete=("begin", "end", "strides"),
    ).with_vjp("x, grad, [begin], [end], [strides]"),
    *Composite(
        "concat",
        "Join arrays along an axis. A scalar counts as a vector, and an empty array is skipped.",
        _concat,
        "x..., [axis]",
        "iargs: [axis]; bargs: [axisIsLastInput = false]",
        ("ParallelConcat", "concat_v2", "concatv2"),
        concrete=("axis",),
        arrange=flagged("axis"),
    ).with_vjp("x..., grad, [axis]"),
    Composite(
        "stack",
        "Join arrays of one shape along a new axis.",
        lambda call: jnp.stack(alike(call), _axis(call, 0, (*call["x[0]"].shape, len(call.inputs)))),
        "x...",
        "iargs: [axis = 0]",
        ("pack", "Pack"),
    ),
    Composite(
        "parallel_stack",
        "Join arrays of one shape along a new first axis.",
        lambda call: jnp.stack(alike(call)),
        "x...",
    ),
    Composite(
        "unstack",
        "Return every slice along an axis.",
        lambda call: jnp.unstack(call["x"], axis=_axis(call, 0, call["x"].shape, None)),
        "x",
        "iargs: axis",
        ("unpack",),
    ),
    Composite(
        "split",
        "Cut x into equal parts. As an input, the axis may also come first.",
        _split,
        "x, [axis]",
        "iargs: count, [axis = 0]",
        concrete=("axis",),
        arrange=_axis_first,
    ),
    Composite(
        "split_v",
        "Cut x into parts of the given sizes, of which one may be -1.",
        _split_by_sizes,
        "x, sizes, [axis]",
        "iargs: [axis = 0], which wins",
        concrete=("sizes", "axis"),
    ),
    Composite(
        "pad",
        "Widen each axis at both ends.",
        lambda call: _padded(call, call["x"], _MODES[call.choice(0, "the mode", 3, None)]),
        "x, widths, [value]",
        "iargs: mode (0 constant, 1 reflect, 2 symmetric); targs: [value = 0]",
        concrete=("widths",),
    ),
    Composite(
        "mirror_pad",
        "Widen each axis at both ends by its mirror image. A scalar counts as a vector.",
        lambda call: _padded(call, jnp.atleast_1d(call["x"]), _MODES[1 + call.choice(0, "the mode", 2, None)]),
        "x, widths",
        "iargs: mode (0 reflect, 1 symmetric)",
        concrete=("widths",),
    ),
)
