"""The tangents of a linear layer's log-probabilities, all from one pass over the tiles."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.tiles import Tile
from jaxops.forward import _logits
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling, depths
from jaxops.forward.log_probs import LogProbs, Saved, prepared
from jaxops.forward.loss import Row
from jaxops.tangent._logits import changes
from jaxops.tangent.loss import terms


def _sums(
    shard: Shard, inputs: Inputs, named: Array, row: Row, moved: Gradients, *, options: Options, tiling: Tiling
) -> tuple[Array, ...]:
    """How far the logits move: the leader's, each label's, and the others' by their terms and by their depths too."""
    head = Head(shard, inputs, options, tiling)
    change, zeros = changes(head, moved), head.zeros(head.present.shape)

    def step(index: Array, tile: Tile, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        logits, bend = head.logits(tile)
        moves = change(tile) * bend
        weighed = terms(head.terms(tile, logits, row.peak), moves)
        return (
            sums[0] + head.at(tile, moves, head.places),
            sums[1] + head.at(tile, moves, named[..., None, :] - head.firsts),
            sums[2] + weighed.sum((-2, -1), keepdims=True),
            sums[3] + (weighed * depths(logits, row.peak)).sum((-2, -1), keepdims=True),
        )

    return head.over_classes(step, (zeros, head.zeros(named.shape)[..., None, :], zeros, zeros))


def linear_log_probs(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    directions: tuple[Array | None, ...],
    *,
    saved: Saved,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array | None, ...]:
    (inputs, named), row = prepared(x, w, labels, bias, options), saved.row
    rows, floats = _logits.letters(inputs, options)
    axes = _logits.axes(inputs, options, [f"{rows}_", f"{rows}__", floats], f"{rows}__", summed=True)

    def push(tiling: Tiling) -> tuple[Array, ...]:
        kernel, moved = partial(_sums, options=options, tiling=tiling), Gradients(*directions)
        return by_shard(kernel, axes, inputs, named, row, moved, mesh_axes=mesh_axes and mesh_axes[:2])

    leader, each, others, deep = TILING.apply(push)
    absent, own = row.is_absent(), exp_below(row.own, row.peak)
    share, of_own = 1 / (row.sums().divisor() * options.temperature), terms(own, leader)
    of_labels = row.others * each - others + terms(own, each - leader)
    of_entropy = deep + of_own * depths(row.own, row.peak) - saved.depth * (others + of_own)
    found = (
        jnp.where(absent | (named[..., None, :] < 0), 0, of_labels * share),
        *(jnp.where(absent, 0, slope * share) for slope in (of_entropy, others + of_own)),
    )
    return LogProbs._make((*found, None))
