"""Runs a pass over attention's tiles: on each device's part of the arrays, and in the way of its backend."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Axes, Shard, batch_letters, by_shard
from jaxops.forward._attention_call import Floats, Inputs, Options
from jaxops.forward._grid import TILING, Tiling, may_skip_cache, takes_all_heads
from jaxops.forward._scores import Scores

T = TypeVar("T")


def _seeds(inputs: Inputs, options: Options) -> tuple[Array, Array]:
    """Random bits for each query and each key. Hashing their sums is cheap, whatever the tiles and the devices."""
    *batch, queries, heads, _ = inputs.query.shape
    rows, keys = [1] * (len(batch) + 1) if options.broadcast_dropout else [*batch, heads], inputs.key.shape[-3]
    shapes = (*rows, options.members * queries), (options.members * keys,)
    of_rows, of_keys = map(partial(jax.random.bits, dtype=jnp.uint32), jax.random.split(inputs.dropout_key), shapes)
    if inputs.starts:
        of_rows = lax.dynamic_slice_in_dim(of_rows, inputs.starts[0], queries, -1)
        of_keys = lax.dynamic_slice_in_dim(of_keys, inputs.starts[1], keys)
    return of_rows[..., None], of_keys


def letters_of(inputs: Inputs) -> tuple[Inputs, Floats]:
    """For `by_shard`: t and s stand for the queries and the keys, and n and m for their heads."""
    batch, letters = batch_letters(inputs.query.ndim - 3), jax.tree.map(lambda x: "_" * x.ndim, inputs)
    own = {"query": "tnh", "key": "smh", "value": "smv", "bias": "nts", "mask": "nts", "dropout_mask": "nts"}
    own |= dict.fromkeys(("query_lengths", "key_lengths", "offset"), "")
    letters = letters._replace(**{name: batch + x for name, x in own.items() if getattr(inputs, name) is not None})
    return letters._replace(segment_ids=inputs.segment_ids and (f"{batch}t", f"{batch}s")), letters.floats()


def over_tiles(
    function: Callable[..., T],
    options: Options,
    mesh_axes: list[MeshAxes] | None,
    inputs: Inputs,
    *operands: Tree,
    letters: tuple[Tree, Tree],
) -> T:
    """Return `function(scores, *operands)`. Only its own reverse mode has to visit the tiles that are masked.

    A sharded sequence becomes sharded heads or a sharded batch if it can, so that each device skips as many tiles. If
    not, the queries stay split and the keys are gathered.

    Args:
        letters: Those of the operands and of the result. A "." stands for the batch.
    """
    batch, own = batch_letters(inputs.query.ndim - 3), letters_of(inputs)[0]
    inputs = inputs._replace(dropout_key=None if inputs.dropout_key is None else _seeds(inputs, options))
    own = own._replace(dropout_key=inputs.dropout_key and (f"{batch}nt_", "s"))
    given, results = jax.tree.map(lambda x: x.replace(".", batch), letters)
    axes, specs = Axes((own, *given), results, ("nm", *batch, "t"), summed=True), mesh_axes and mesh_axes[:2]

    def run(inputs: Inputs, *operands: Tree, skipping: bool) -> T:
        def tiled(tiling: Tiling) -> T:
            def kernel(shard: Shard, inputs: Inputs, *operands: Tree) -> T:
                return function(Scores(shard, inputs, options, tiling, skipping=skipping), *operands)

            splits = axes.splits
            if takes_all_heads(inputs, tiling):
                if not may_skip_cache(inputs, options):  # with no loop, the compiler does best
                    return kernel(Shard(), inputs, *operands)
                if mesh_axes is None or mesh_axes[1][-3]:  # the cache may be split along its keys, and must not move
                    splits = ()
            return by_shard(kernel, axes._replace(splits=splits), inputs, *operands, mesh_axes=specs)

        return TILING.apply(tiled)

    forms = (partial(run, skipping=skipping) for skipping in (False, True))
    return with_derivatives_of(*forms, own_tangents=True)(inputs, *operands)
