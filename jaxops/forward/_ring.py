"""Attention over a sequence that is split among devices, whose keys and values go round a ring (Liu et al., 2023)."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import varying_like
from jaxops._numerics import tiles
from jaxops._numerics.basics import ceil_div
from jaxops._numerics.tiles import Span, Tile
from jaxops.forward._attention_call import Inputs, Options

T = TypeVar("T")


def columns(block: Inputs) -> Tile:
    """Where the keys of a block lie along the axis S of a bias or a mask."""
    assert block.starts is not None
    return Tile(S=Span(block.starts[1], block.key.shape[-3], block.starts[1]))


def _turns(inputs: Inputs, options: Options) -> int:
    """How many blocks a device has to meet. A window that ends at the query leaves only the nearest."""
    keys = inputs.key.shape[-3]
    if options.left is None or options.right != 0 or inputs.offset is not None or inputs.query.shape[-3] != keys:
        return options.members
    return min(1 + ceil_div(options.left, keys), options.members)


def around(
    inputs: Inputs, options: Options, step: Callable[[Inputs, T, Tree], tuple[T, Tree]], state: T, load: Tree = None
) -> tuple[T, Tree]:
    """Call `state, load = step(block, state, load)` with the inputs for each device's block of keys in turn.

    The state stays on this device. The load travels with the keys, and comes home at the end.
    """
    axis, members, turns = options.axis_name, options.members, _turns(inputs, options)
    own, queries, keys = lax.axis_index(axis), inputs.query.shape[-3], inputs.key.shape[-3]
    query_ids, key_ids = inputs.segment_ids or (None, None)

    def passed(x: Tree, by: int = 1) -> Tree:
        return lax.ppermute(x, axis, [(i, (i + by) % members) for i in range(members)])

    def turn(index: Array, now: tuple[Tree, T, Tree]) -> tuple[Tree, T, Tree]:
        (key, value, ids), state, load = now
        starts = own * queries, (own - index) % members * keys
        block = inputs._replace(
            key=key, value=value, segment_ids=None if ids is None else (query_ids, ids), starts=starts
        )
        bias, mask, kept = jax.tree.map(
            lambda x: columns(block).of(x, "S"), (block.bias, block.mask, block.dropout_mask)
        )
        state, load = step(block._replace(bias=bias, mask=mask, dropout_mask=kept), state, load)
        # The keys do not wait for the step, and so can travel while it runs.
        return passed(now[0]), state, passed(load)

    start = jax.tree.map(varying_like([inputs.query]), ((inputs.key, inputs.value, key_ids), state, load))
    _, state, load = tiles.loop(turns, turn, start)
    return state, load if turns == members else passed(load, -turns)
