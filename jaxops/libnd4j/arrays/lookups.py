"""Ops that pick or place whole slices by ids."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check, checking
from jaxops._core.convert import Data
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.elementwise.arithmetic import alike
from jaxops.ops.gather import gather
from jaxops.ops.scatter import scatter_upd


def _ids(call: Call, name: str, bound: int) -> np.ndarray:
    """Concrete ids, flat."""
    call.require(np.isfinite(call[name]).all(), f"{name} must be finite", call[name])
    ids = np.asarray(call[name], np.int64)
    checking.check_indices(call.entry.name, name, ids, bound)
    return ids.ravel()


def _slices(call: Call, name: str, ids: str) -> Data:
    """An input as a row for each of its ids."""
    x, shape = call[name], call[ids].shape
    call.require(x.shape[: len(shape)] == shape, f"{name} must begin with the shape of {ids}, {shape}", x.shape)
    return x.reshape(call[ids].size, *x.shape[len(shape) :])


def _partition(call: Call) -> list[Array]:
    count = call.count(0, "the count")
    rows, ids = _slices(call, "x", "ids"), _ids(call, "ids", count)
    return jnp.split(rows[np.argsort(ids, kind="stable")], np.bincount(ids, minlength=count).cumsum()[:-1])


def _stitch(call: Call) -> Array:
    count = len(call.group("ids"))
    used = [i for i in range(count) if call[f"ids[{i}]"].size or call[f"x[{i}]"].size] or [0]
    parts = {i: _slices(call, f"x[{i}]", f"ids[{i}]") for i in used}
    shape = parts[used[0]].shape[1:]
    for i, part in parts.items():
        call.require(part.shape[1:] == shape, f"x[{i}] must have slices of shape {shape}", part.shape[1:])
    ids = np.concatenate([_ids(call, f"ids[{i}]", 2**31 - 1) for i in used])
    rows = jnp.concatenate(list(parts.values()))
    return scatter_upd(jnp.zeros((ids.max(initial=-1) + 1, *shape), rows.dtype), ids, rows)


def _halves(slots: list[str], arrays: Sequence[Data], _: Sequence[bool]) -> list[str]:
    return [f"{slot.strip('.')}[{i}]" for slot in slots for i in range(len(arrays) // 2)] if arrays[1:] else slots


def _lookup(call: Call) -> Array:
    tables = alike(call, "table")
    if len(tables) > 1:
        return gather(jnp.stack(tables), call.indices("ids", len(tables)).ravel())
    check.rank("table", tables[0], 1)
    return gather(tables[0], call.indices("ids", len(tables[0])))


def _one_hot(call: Call) -> Array:
    ids = call["ids"]
    depth = call.single("depth") if "depth" in call and len(call.iargs) < 2 else call.iarg(1, "the depth")
    call.require(0 < depth < 2**31, "the depth must be from 1 to 2**31 - 1", depth)
    on, off = (
        call.flat(name, 1)[0] if name in call else np.float32(call.targ(i, name, 1.0 - i))
        for i, name in enumerate(("on", "off"))
    )
    axis = check.axis(call.iarg(0, "the axis", -1), (*ids.shape, depth))
    hot = (ids.astype(int)[..., None] == jnp.arange(depth)) & ~jnp.isnan(ids)[..., None]
    return jnp.moveaxis(jnp.where(hot, on, off), -1, axis)


ENTRIES = (
    *Composite(
        "dynamic_partition",
        "Deal the slices of x out to the parts that their ids name, in order.",
        _partition,
        "x, ids",
        "iargs: count",
        concrete=("ids",),
    ).with_vjp("x, ids, grad...", of=("x", "ids"), about="Return the gradient for x, and the ids."),
    Composite(
        "dynamic_stitch",
        "Put each slice of each x at its id; of duplicates the last wins. All the ids come first.",
        _stitch,
        "ids..., x...",
        concrete=("ids",),
        arrange=_halves,
    ),
    Composite(
        "embedding_lookup",
        "Return the rows of one table at the ids; or, of several tables, a whole one for each id.",
        _lookup,
        "table..., ids",
        discrete=("ids",),
    ),
    Composite(
        "onehot",
        "Return `on` at each id along a new axis, and `off` elsewhere; an id out of range has no `on`.",
        _one_hot,
        "ids, [depth], [on], [off]",
        "iargs: [axis = -1], [depth], which wins; targs: [on = 1], [off = 0], over which the inputs win",
        concrete=("depth",),
        discrete=("ids",),
    ),
)
