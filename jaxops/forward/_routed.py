"""What the kernels and the rules of the two ops with experts share: each device routes its tokens to its experts."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Axes, Shard, batch_letters, by_shard
from jaxops._numerics.indexing import signed
from jaxops._numerics.routing import Routes
from jaxops._numerics.schedules import SCHEDULER, Scheduler, without_loops


class Options(NamedTuple):
    """The dtype of the result, and the precision of the products."""

    dtype: np.dtype
    precision: lax.PrecisionLike


def as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def routed(
    kernel: Callable[..., Tree],
    arrays: tuple[Tree, ...],
    letters: tuple[Tree, Tree],
    experts: Array,
    options: Options,
    mesh_axes: Sequence[MeshAxes] | None,
) -> Tree:
    """Return `kernel(routes, *arrays)`, added up over the devices that share the work.

    Args:
        arrays: The first holds the op's floats, whose attribute `w` has a matrix for each expert.
        letters: Those of the arrays and of the results, as in `shards`. The experts lie along "e". If a mesh axis
            splits both them and the tokens, the tokens move.
        experts: The experts of each token, along a last axis.
    """
    batch = batch_letters(experts.ndim - 1)
    others = sorted({letter for own in jax.tree.leaves(letters[0]) for letter in own if letter.islower()})
    axes = Axes((letters[0], f"{batch}_"), letters[1], (*batch, *others), summed=True, firm="e")

    def scheduled(shard: Shard, scheduler: Scheduler, arrays: tuple[Tree, ...], experts: Array) -> Tree:
        count, rows, columns = arrays[0].w.shape
        own = as_rows(signed(experts)) - shard.part("e") * count
        keys = jnp.where((own >= 0) & (own < count), own, count).astype(jnp.int32)
        schedule = scheduler(keys.size // shard.parts("e"), count, rows * columns)
        return kernel(Routes(keys, count, schedule, *options), *arrays)

    def on_shard(scheduler: Scheduler, shard: Shard, *operands: Tree) -> Tree:
        plain, tiled = (partial(scheduled, shard, own) for own in (without_loops, scheduler))
        return with_derivatives_of(plain, tiled, own_tangents=True)(*operands)

    of_floats = mesh_axes and mesh_axes[:-1]
    return SCHEDULER.apply(lambda own: by_shard(partial(on_shard, own), axes, arrays, experts, mesh_axes=of_floats))
