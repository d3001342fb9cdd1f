"""The kernel of the causal convolution.

The steps have the places 0 to length - 1, and the rows of the initial state those from 1 - taps to -1. Any other place
holds 0. Without documents a tap reads a shifted array. With them it follows links from each step to the one before.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Axes, Shard, batch_letters, by_shard
from jaxops._numerics.blocks import pad
from jaxops._numerics.documents import Documents, Marks, chosen, marks_of
from jaxops.forward.sequence import Batch


def rows(x: Array, places: Array) -> Array:
    """The rows of each sequence at its `places`, and 0 for a place that it lacks."""
    if x.shape[1] == 0:
        return jnp.zeros((*places.shape, x.shape[2]), x.dtype)
    inside = (places >= 0) & (places < x.shape[1])
    return chosen(inside, jnp.take_along_axis(x, jnp.where(inside, places, 0)[..., None], 1, mode="promise_in_bounds"))


def follow(links: Array, places: Array) -> Array:
    return jnp.take_along_axis(links, places, 1, mode="promise_in_bounds")


def sources(marks: Marks, taps: int) -> tuple[list[Array], Array]:
    """For each lag, the place that each step reads; and the places of the rows of the final state."""
    real, fresh = (pad(mark, 1, 0, 1, end) for mark, end in zip(marks, (True, False), strict=True))  # one more step
    own = lax.broadcasted_iota(jnp.int32, real.shape, 1)
    before = jnp.where(real & ~fresh, pad(lax.cummax(jnp.where(real, own, -1), 1), 1, 1, -1, -1), -taps)
    found = [jnp.where(real, own, -taps), before]
    while len(found) < taps:
        found.append(jnp.where(found[-1] < 0, found[-1] - 1, follow(before, jnp.maximum(found[-1], 0))))
    return [places[:, :-1] for places in found[:taps]], jnp.stack([places[:, -1] for places in found], 1)[:, 1:taps][
        :, ::-1
    ]


def _seen(x: Array, initial: Array | None, marks: Marks, taps: int) -> tuple[list[Array], Array]:
    """For each lag, the input that each step meets; and the final state."""
    length = x.shape[1]
    if marks.real is None:
        whole = pad(x, 1, taps - 1, 0, 0) if initial is None else jnp.concatenate([initial, x], 1)
        return [whole[:, tap : tap + length] for tap in reversed(range(taps))], whole[:, length:]

    def at(places: Array) -> Array:
        return (
            rows(x, places)
            if initial is None
            else chosen(places >= 0, rows(x, places), rows(initial, places + taps - 1))
        )

    by_lag, last = sources(marks, taps)
    return [x, *map(at, by_lag[1:])], at(last)


def run(x: Array, kernel: Array, bias: Array | None, initial: Array | None, marks: Marks) -> tuple[Array, Array]:
    """For one batch axis."""
    wide = wide_dtype(jnp.result_type(*(y for y in (x, kernel, bias, initial) if y is not None)))
    seen, final = _seen(x, initial, marks, len(kernel))
    first, *rest = (y.astype(wide) * weight for y, weight in zip(seen, kernel.astype(wide)[::-1], strict=True))
    out = sum(rest, first)
    return chosen(marks.real, out if bias is None else out + bias).astype(x.dtype), final


def letters(x: Array) -> tuple[str, str, str, str]:
    """For `shards.by_shard`, those of `x`, the kernel, the bias and the state."""
    steps = batch_letters(x.ndim - 2) + "_d"
    return steps, "_d", "d", steps


def axes(x: Array, more: Tree, outputs: Tree, *, summed: bool = False) -> Axes:
    """For a kernel of the four arrays, the documents and `more`."""
    batch = batch_letters(x.ndim - 2)
    return Axes((*letters(x), Documents._make((f"{batch}_", batch)), more), outputs, (*batch, "d"), summed)


def causal_conv(
    x: Array,
    kernel: Array,
    bias: Array | None,
    initial: Array | None,
    documents: Documents,
    *,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array, Array]:
    def local(_: Shard, x: Array, kernel: Array, bias: Array | None, *rest: Tree) -> Tree:
        batch = Batch(x.shape[:-2])
        x, initial, documents, _ = batch.merged((x, *rest))
        return batch.parted(run(x, kernel, bias, initial, marks_of(documents)))

    return by_shard(local, axes(x, "", letters(x)[0]), x, kernel, bias, initial, documents, None, mesh_axes=mesh_axes)
