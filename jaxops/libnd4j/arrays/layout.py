"""Ops that give the same elements another shape or order."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.arrays.tiling import C_ORDER, FORTRAN_ORDER


def _reshape(call: Call) -> Data:
    x, shape = call["x"], call.listed("shape", start=call.iargs[:1] in ((C_ORDER,), (FORTRAN_ORDER,)))
    # Among zeros, -1 stands for what is left over of the other sizes.
    have = math.prod(size for size in x.shape if size or 0 not in shape)
    sizes = [have // math.prod(n for n in shape if n > 0) if size == -1 else size for size in shape]
    fits = shape.count(-1) < 2 and min(sizes, default=0) >= 0 and math.prod(sizes) == x.size
    call.require(fits, f"shape must hold the {x.size} elements of x, with at most one size of -1", shape)
    return x.reshape(sizes)


def _axes(call: Call) -> list[int]:
    return [check.axis(axis, call["x"].shape) for axis in call.listed("axes")]


def _permute(call: Call) -> Array:
    x, axes = call["x"], _axes(call)
    call.require(sorted(axes) in ([], [*range(x.ndim)]), f"axes must name each axis of {x.shape} once", axes)
    return jnp.transpose(x, axes or None)


def _squeeze(call: Call) -> Array:
    x = call["x"]
    return jnp.squeeze(x, [axis for axis in set(_axes(call)) or range(x.ndim) if x.shape[axis] == 1])


def _expand_dims(call: Call) -> Array:
    x, axis = call["x"], call.single("axis") if "axis" in call else call.iarg(0, "the axis")
    return jnp.expand_dims(x, check.axis(axis, (*x.shape, 1)))


def _flatten(call: Call) -> Array:
    order = call.iarg(0, "the order")
    call.require(-order in (C_ORDER, FORTRAN_ORDER), "iargs[0], the order, must be 99 or 102", order)
    return jnp.concatenate([jnp.ravel(x, "C" if -order == C_ORDER else "F") for x in call.group("x")])


def _reverse_sequence(call: Call) -> Array:
    x, given = call["x"], (call.iarg(0, "the axis of time"), call.iarg(1, "the axis of the batch", 0))
    time, batch = (check.axis(axis, x.shape) for axis in given)
    call.require(time != batch, "iargs must name different axes for time and the batch", given)
    call.flat("lengths", x.shape[batch])
    lengths, steps = call.indices("lengths", x.shape[time] + 1).ravel(), jnp.arange(x.shape[time])[:, None]
    sources = jnp.where(steps < lengths, lengths - 1 - steps, steps), jnp.arange(lengths.size)
    return jnp.moveaxis(jnp.moveaxis(x, (time, batch), (0, 1))[sources], (0, 1), (time, batch))


def _roll(call: Call) -> Array:
    x, shifts = call["x"], call.listed("shifts") if "shifts" in call else (call.iarg(0, "the shift"),)
    axes = [check.axis(axis, x.shape) for axis in call.listed("axes", start=1)]
    call.require(len(shifts) in (1, len(axes) or 1), "shifts must hold one number, or one for each axis", shifts)
    # A shift by the size is none along every axis, and what is left of it cannot overflow.
    return jnp.roll(x, [shift % max(x.size, 1) for shift in shifts], axes or None)


def _space_and_depth(call: Call, deepen: bool) -> Array:
    block, last = call.count(0, "the block"), call.choice(1, "channelsLast", default=None)
    axes = (f"{block}*rows {block}*columns", "channels") if deepen else ("rows columns", f"{block**2}*channels")
    sizes = call.sizes(x="batch {} {}".format(*(axes if last else axes[::-1])))
    batch, rows, columns, channels = (sizes[word] for word in ("batch", "rows", "columns", "channels"))
    x = call["x"] if last else jnp.moveaxis(call["x"], 1, -1)
    if deepen:
        y = x.reshape(batch, rows, block, columns, block, channels).swapaxes(2, 3)
        y = y.reshape(batch, rows, columns, block**2 * channels)
    else:
        y = x.reshape(batch, rows, columns, block, block, channels).swapaxes(2, 3)
        y = y.reshape(batch, rows * block, columns * block, channels)
    return jnp.moveaxis(y, -1, -1 if last else 1)


def widths(call: Call, name: str, rank: int) -> np.ndarray:
    """An input with two numbers for each of `rank` axes."""
    values = call.listed(name)
    fits = len(values) == 2 * rank and all(0 <= value < 2**31 for value in values)
    call.require(fits, f"{name} must hold two numbers of 0 or more for each of {rank} axes", values)
    return np.array(values, int).reshape(rank, 2)


def _blocks(call: Call) -> tuple[int, ...]:
    x = call["x"]
    if "blocks" not in call:
        call.sizes(x="batch height width channels")
        return (call.count(0, "the block"),) * 2
    blocks = call.listed("blocks")
    fits = len(blocks) < x.ndim and min(blocks, default=0) > 0
    call.require(fits, f"blocks must hold positive sizes for axes of {x.shape} after the first", blocks)
    return blocks


def _by_block(rank: int, rest: Sequence[int]) -> list[int]:
    """The order that turns (batch, count, block, count, block..., rest...) into (blocks, batch, counts, rest)."""
    return [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, 2 * rank + 1 + len(rest))]


def _space_to_batch(call: Call) -> Array:
    rank, x = len(blocks := _blocks(call)), call["x"]
    rest = x.shape[rank + 1 :]
    x = jnp.pad(x, [(0, 0), *widths(call, "pads", rank).tolist(), *[(0, 0)] * len(rest)])
    counts, left = np.divmod(x.shape[1 : rank + 1], blocks)
    call.require(not left.any(), f"with pads, the sizes of x must divide by the blocks {blocks}", x.shape)
    y = x.reshape(len(x), *np.stack([counts, blocks], 1).ravel(), *rest).transpose(_by_block(rank, rest))
    return y.reshape(len(x) * math.prod(blocks), *counts, *rest)


def _batch_to_space(call: Call) -> Data:
    rank, x = len(blocks := _blocks(call)), call["x"]
    (batch, left), rest = divmod(len(x), math.prod(blocks)), x.shape[rank + 1 :]
    call.require(not left, f"the batch of x must divide by the product of the blocks {blocks}", len(x))
    lengths, crops = np.multiply(x.shape[1 : rank + 1], blocks), widths(call, "crops", rank)
    call.require((crops.sum(1) <= lengths).all(), f"crops must fit the sizes {lengths.tolist()}", crops.tolist())
    y = x.reshape(*blocks, batch, *x.shape[1:]).transpose(np.argsort(_by_block(rank, rest)).tolist())
    return y.reshape(batch, *lengths, *rest)[:, *map(slice, crops[:, 0], lengths - crops[:, 1])]


_AXES = "x, [axes]", "iargs: [axes...]"
_DEPTH = "x", "iargs: block, channelsLast"

ENTRIES = (
    Composite(
        "reshape",
        "Give x another shape, in which one size may be -1.",
        _reshape,
        "x, [shape]",
        "iargs: [-99 or -102], [shape...]",
        concrete=("shape",),
    ),
    *(
        Composite(name, "Reorder the axes; by default reverse them.", _permute, *_AXES, concrete=("axes",))
        for name in ("permute", "transpose")
    ),
    Composite(
        "squeeze", "Drop those of the axes that have size 1; by default all.", _squeeze, *_AXES, concrete=("axes",)
    ),
    Composite(
        "expand_dims", "Insert an axis of size 1.", _expand_dims, "x, [axis]", "iargs: [axis]", concrete=("axis",)
    ),
    Composite("flatten", "Ravel each array, and join them.", _flatten, "x...", "iargs: order (99 C, 102 Fortran)"),
    *Composite(
        "reverse",
        "Reverse x along the axes; by default none.",
        lambda call: jnp.flip(call["x"], tuple(set(_axes(call)))),
        *_AXES,
        ("reverse_v2",),
        concrete=("axes",),
    ).with_vjp(),
    Composite(
        "reverse_sequence",
        "Reverse the first steps of each sequence, as many as its length.",
        _reverse_sequence,
        "x, lengths",
        "iargs: timeAxis, [batchAxis = 0]",
        discrete=("lengths",),
    ),
    Composite(
        "roll",
        "Shift x cyclically along the axes, or without any as a flat array.",
        _roll,
        "x, [shifts], [axes]",
        "iargs: [shift], [axes...]",
        concrete=("shifts", "axes"),
    ),
    Composite(
        "space_to_depth",
        "Move square blocks into the channels, which then run over row, column and channel.",
        lambda call: _space_and_depth(call, deepen=True),
        *_DEPTH,
    ),
    Composite("depth_to_space", "Undo space_to_depth.", lambda call: _space_and_depth(call, deepen=False), *_DEPTH),
    *(
        Composite(name + suffix, about, decode, f"x, {blocks}{margins}", arguments, concrete=("blocks", margins))
        for name, about, decode, margins in (
            ("space_to_batch", "Pad x, and move each place within a block to the batch.", _space_to_batch, "pads"),
            ("batch_to_space", "Move the batch back into blocks, and crop the result.", _batch_to_space, "crops"),
        )
        for suffix, blocks, arguments in (("", "", "iargs: block"), ("_nd", "blocks, ", ""))
    ),
)
