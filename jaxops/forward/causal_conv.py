"""The kernel of the causal convolution.

The steps have the places 0 to length - 1, and the rows of the initial state those from 1 - taps to -1. Any other place
holds 0. Each tap, and the final state, reads them by a route: a shift, or among documents a look-up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Axes, Shard, batch_letters, by_shard
from jaxops._numerics.basics import iota
from jaxops._numerics.blocks import pad, shift
from jaxops._numerics.documents import Documents, Marks, chosen, marks_of
from jaxops.forward.sequence import Batch


class Shift(NamedTuple):
    """A run of places."""

    start: int
    size: int

    def read(self, x: Array, first: int = 0) -> Array:
        """The rows at these places, if those of `x` begin at `first`."""
        return pad(x, 1, first - self.start, self.start + self.size - first - x.shape[1], 0)

    def inverse(self, first: int, size: int) -> "Shift":
        """The route that brings what was read back to `size` places from `first`."""
        return Shift(first - self.start, size)

    def part(self, start: int, stop: int) -> "Shift":
        return Shift(self.start + start, stop - start)


class Lookup(NamedTuple):
    """Places of shape (batch, size). None that holds a row comes twice."""

    places: Array

    def read(self, x: Array, first: int = 0) -> Array:
        inside = (self.places >= first) & (self.places < first + x.shape[1])
        rows = jnp.where(inside, self.places - first, 0)[..., None]
        return chosen(inside, jnp.take_along_axis(x, rows, 1, mode="promise_in_bounds"))

    def inverse(self, first: int, size: int) -> "Lookup":
        def readers(places: Array) -> Array:
            nobody = jnp.full_like(places, -1, shape=size)
            return nobody.at[places - first].set(iota(places.shape[0]), mode="drop", wrap_negative_indices=False)

        return Lookup(jax.vmap(readers)(self.places))

    def part(self, start: int, stop: int) -> "Lookup":
        return Lookup(self.places[:, start:stop])


Route = Shift | Lookup


def routes(marks: Marks, length: int, taps: int) -> tuple[list[Route], Route]:
    """That of each tap, and that of the final state."""
    real, fresh = marks
    if real is None or fresh is None or length == 0 or taps == 1:
        return [Shift(tap + 1 - taps, length) for tap in range(taps)], Shift(length + 1 - taps, taps - 1)
    latest = lax.cummax(jnp.where(real, lax.broadcasted_iota(jnp.int32, real.shape, 1), -1), 1)
    before = jnp.where(real & ~fresh, shift(latest, 1, -1), -taps)

    def ending_at(places: Array) -> list[Array]:
        """The taps - 1 places that lead up to each of these in its document."""
        found = [places]
        while len(found) < taps - 1:
            links = jnp.take_along_axis(before, jnp.maximum(found[0], 0), 1, mode="promise_in_bounds")
            found.insert(0, jnp.where(found[0] < 0, found[0] - 1, links))
        return found

    return [*map(Lookup, ending_at(before)), Shift(0, length)], Lookup(jnp.concatenate(ending_at(latest[:, -1:]), 1))


def sum_dtype(*arrays: Array | None) -> jnp.dtype:
    return wide_dtype(jnp.result_type(*jax.tree.leaves(arrays)))


def seen(route: Route, x: Array, initial: Array | None) -> Array:
    own = route.read(x)
    return own if initial is None or not initial.size else own + route.read(initial, -initial.shape[1])


def weighed(by_tap: Sequence[Array], kernel: Array) -> Array:
    first, *rest = (x * weight for x, weight in zip(by_tap, kernel, strict=True))
    return sum(rest, first)


def _run(x: Array, kernel: Array, bias: Array | None, initial: Array | None, marks: Marks) -> tuple[Array, Array]:
    (by_tap, last), weights = routes(marks, x.shape[1], len(kernel)), kernel.astype(sum_dtype(x, kernel, bias, initial))
    out = weighed([seen(route, x, initial) for route in by_tap], weights)
    return chosen(marks.real, out if bias is None else out + bias).astype(x.dtype), seen(last, x, initial)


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
        return batch.parted(_run(x, kernel, bias, initial, marks_of(documents)))

    return by_shard(local, axes(x, "", letters(x)[0]), x, kernel, bias, initial, documents, None, mesh_axes=mesh_axes)
