"""The kernels of a mixture of experts and of the grouped product."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import pointwise, sharding
from jaxops._core.closure import Closure
from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype, widen
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import batch_letters
from jaxops._numerics.basics import iota
from jaxops._numerics.blocks import is_known
from jaxops._numerics.indexing import signed
from jaxops._numerics.routing import Routes, Tile
from jaxops._numerics.schedules import capacity
from jaxops.forward._routed import Options, as_rows, routed


class Mixture(NamedTuple):
    """The floats of a mixture.

    Attributes:
        hidden: The matrices `(gate, up)`, or `(up,)`.
    """

    x: Array
    weights: Array
    hidden: tuple[Array, ...]
    down: Array
    activation: Closure

    @property
    def w(self) -> Array:
        """One matrix for each expert, of the size that all have."""
        return self.down

    def letters(self) -> Tree:
        rows, closed = f"{batch_letters(self.x.ndim - 1)}_", jax.tree.map(lambda x: "_" * x.ndim, self.activation)
        return Mixture._make((rows, rows, "e_f", "ef_", closed))


class Grouped(NamedTuple):
    """The floats of a grouped product."""

    x: Array
    w: Array

    def letters(self) -> Tree:
        return Grouped._make((f"{batch_letters(self.x.ndim - 1)}k", "ekn"))

    def result_letters(self) -> str:
        return f"{batch_letters(self.x.ndim - 1)}n"


def activated(tile: Tile, activation: Closure, hidden: list[Array]) -> Array:
    """From the products of a tile with the `hidden` matrices, the rows that meet `down`."""
    first, *others = map(widen, hidden)
    rows = pointwise.applied(activation, first, where=tile.live if activation.floats else None)
    rows = jnp.broadcast_to(rows, first.shape).astype(first.dtype)
    return rows * others[0] if others else rows


def mixed(routes: Routes, floats: Mixture, *, keeps: bool = False) -> tuple[Array, list[Array]]:
    """The result and, if the rule is to have them, the products with the `hidden` matrices."""
    x, weights = as_rows(floats.x), floats.weights.reshape(routes.experts.size, 1)

    def step(tile: Tile, own: Tree, state: Tree) -> Tree:
        (matrices, down), (y, stores), rows = own, state, tile.of_tokens(x)
        hidden = [routes.times(rows, w) for w in matrices]
        inner = activated(tile, floats.activation, hidden) * tile.of_slots(weights).astype(y.dtype)
        return (tile.add_to_tokens(y, routes.times(inner, down)), list(map(tile.save, stores, hidden))), None

    def store(w: Array) -> Array:
        return jnp.zeros((routes.count * capacity(routes.experts.size, routes.count), w.shape[2]), routes.operands)

    zeros = jnp.zeros((x.shape[0], floats.down.shape[2]), wide_dtype(routes.dtype))
    stores = list(map(store, floats.hidden)) if keeps else []
    (y, stores), _ = routes.fold(step, (floats.hidden, floats.down), (zeros, stores))
    return y.astype(routes.dtype).reshape(*floats.x.shape[:-1], y.shape[1]), [h.astype(routes.dtype) for h in stores]


def mixture_of_experts(
    floats: Mixture, experts: Array, *, options: Options, mesh_axes: list[MeshAxes] | None
) -> tuple[Array, list[Array]]:
    """Only a lone device keeps the hidden rows. Their order would depend on how a mesh splits the work."""
    keeps = sharding.devices(sharding.mesh_of([floats.x, floats.down])) == 1
    kernel = partial(mixed, keeps=keeps and is_known(experts.size, floats.down.shape[0]))
    letters = floats.letters()
    return routed(kernel, (floats,), ((letters,), letters.x), experts, options, mesh_axes)


def groups_of(x: Array, sizes: Array) -> Array:
    """The group of each row, along a last axis of size 1. A row past the last group has the number of groups."""
    rows, count = jnp.asarray(x.shape[-2], jnp.int32), sizes.shape[-1]
    whole, places = signed(sizes), iota(x.shape[-2])
    whole = jnp.where(sizes < 0, 0, jnp.where((whole < 0) | (whole > rows), rows, whole)).astype(jnp.int32)
    # A total may wrap around, but only after an earlier one has reached the last row.
    ends = lax.cummax(jnp.cumsum(whole, -1, jnp.int32), sizes.ndim - 1)
    if not is_known(count):
        return (places[:, None] >= ends[..., None, :]).sum(-1, keepdims=True)
    search = partial(jnp.searchsorted, v=places, side="right", method="scan_unrolled")
    return jnp.vectorize(search, signature="(g)->(m)")(ends)[..., None]


def multiplied(routes: Routes, floats: Grouped) -> Array:
    x = as_rows(floats.x)

    def step(tile: Tile, w: Array, y: Array) -> Tree:
        return tile.add_to_slots(y, routes.times(tile.of_slots(x), w)), None

    y, _ = routes.fold(step, floats.w, jnp.zeros((x.shape[0], floats.w.shape[2]), routes.operands))
    return y.astype(routes.dtype).reshape(*floats.x.shape[:-1], y.shape[1])


def grouped_matmul(floats: Grouped, sizes: Array, *, options: Options, mesh_axes: list[MeshAxes] | None) -> Array:
    letters = (floats.letters(),), floats.result_letters()
    return routed(multiplied, (floats,), letters, groups_of(floats.x, sizes), options, mesh_axes)
