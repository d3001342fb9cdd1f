"""The tangents of a linear layer's log-probabilities, all from one pass over the tiles."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import exp_below
from jaxops.forward._logits import Gradients, Options, depths
from jaxops.forward.log_probs import LogProbs, Saved, prepared
from jaxops.tangent._logits import moves
from jaxops.tangent.loss import terms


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
    leader, each, others, deep, _ = moves(inputs, named, row, Gradients(*directions), options, mesh_axes)
    absent, own = row.is_absent(), exp_below(row.own, row.peak)
    share, of_own = 1 / (row.sums().divisor() * options.temperature), terms(own, leader)
    of_labels = row.others * each - others + terms(own, each - leader)
    of_entropy = deep + of_own * depths(row.own, row.peak) - saved.depth * (others + of_own)
    found = (
        jnp.where(absent | (named[..., None, :] < 0), 0, of_labels * share),
        *(jnp.where(absent, 0, slope * share) for slope in (of_entropy, others + of_own)),
    )
    return LogProbs._make((*found, None))
