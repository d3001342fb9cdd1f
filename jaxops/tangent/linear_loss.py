"""The tangents of a linear layer's cross-entropy and its statistics, all from one pass over the tiles."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.floats import times
from jaxops.forward._logits import Gradients, Options
from jaxops.forward.linear_loss import Call, Saved, Terms, added, pulls_of, summed_axes
from jaxops.tangent._logits import moves
from jaxops.tangent.loss import terms


def linear_cross_entropy(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    factors: Terms,
    directions: tuple[Tree, ...],
    *,
    saved: Saved,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> Tree:
    call, row = Call(x, w, labels, bias, factors, options), saved.row
    moved = moves(call.inputs, call.inputs.labels[..., None], row, Gradients(*directions[:3]), options, mesh_axes)
    share = 1 / row.sums().divisor()
    of_label, of_lead, of_level = basis = [
        jnp.where(row.is_absent(), 0, slope)[..., 0, 0]
        for slope in (
            (moved.others - terms(row.others, moved.leader)) * share,
            0 if row.left is None else moved.leader - moved.even / row.left,
            (moved.others + terms(exp_below(row.own, row.peak), moved.leader)) * share,
        )
    ]
    pulls = zip(pulls_of(call.factors, row, options), basis, strict=True)
    parts = [times(pull[..., 0, 0], slope) for pull, slope in pulls if pull is not None]
    pairs = zip(call.slopes(saved), directions[3], strict=True)
    parts += [terms(slope, direction.astype(share.dtype)) for slope, direction in pairs if direction is not None]
    of_loss = added(*parts).sum(summed_axes(options))
    if not options.with_statistics:
        return of_loss
    return of_loss, (jnp.where(call.labelled, -of_label, 0), of_label + of_lead, of_level, None)
