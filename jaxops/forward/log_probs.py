"""The kernel of a linear layer's log-probabilities: the sweep of its cross-entropy, with a few more sums.

One label of each row leads. Its term stays apart from the others, as in a loss. XLA drops the sums that nobody reads.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics.exponentials import below, exp_below
from jaxops.forward import _logits, _slopes, _sweep
from jaxops.forward._logits import TILING, Gradients, Inputs, Options, Tiling, depths, log_total, logsumexp
from jaxops.forward._sweep import Pulls
from jaxops.forward.loss import Row, in_range


class LogProbs(NamedTuple):
    """The `log_probs` of each row's labels, and the `entropy`, `logsumexp` and `argmax` of the row."""

    log_probs: Array
    entropy: Array
    logsumexp: Array
    argmax: Array


class Saved(NamedTuple):
    """What the rules need beside the inputs.

    Attributes:
        row: That of the leading label. Its arrays keep the axes U and V at size 1, and so does the next.
        depth: The mean of the `depths` by the softmax. With the `log_total`, it makes the entropy.
        ahead: For one label a row, the gradients of `x` from its log-probability and from the log-sum-exp, times the
            temperature.
    """

    row: Row
    depth: Array
    ahead: tuple[Array, Array] | None


def prepared(x: Array, w: Array, labels: Array, bias: Array | None, options: Options) -> tuple[Inputs, Array]:
    """The inputs, and the labels along a last axis. The first leads, unless it is padding or another is too large."""
    classes = w.shape[not options.transposed]
    named = in_range(labels if labels.ndim == x.ndim else labels[..., None], classes)
    first, largest = named[..., :1].max(-1, initial=-1), named.max(-1, initial=-1)
    return Inputs(x, w, jnp.where((first < 0) | (largest == classes), largest, first), bias), named


def _kernel(shard: Shard, inputs: Inputs, named: Array, *, options: Options, tiling: Tiling) -> tuple[LogProbs, Saved]:
    single = named.shape[-1] == 1
    head, state = _sweep.swept(shard, inputs, named, options, tiling, mixing=single)
    row, _ = _sweep.concluded(head, state)
    assert state.details is not None
    logits, depth, _ = state.details
    absent, share, own = row.is_absent(), 1 / row.sums().divisor(), exp_below(row.own, row.peak)
    depth = jnp.where(absent, 0, (depth + own * depths(row.own, row.peak)) * share)
    log_probs = below(row.own if single else logits, row.peak) - log_total(row)
    found = LogProbs(
        jnp.where(absent | (named[..., None, :] < 0), 0, log_probs),
        log_total(row) + depth,
        logsumexp(row),
        _sweep.argmax(head, row, state.details),
    )
    if not single:
        return found, Saved(row, depth, None)

    def ahead(pulls: Pulls) -> Array:
        of_x = _slopes.exchanged(head, Gradients(_sweep.of_x(head, row, state, pulls))).x
        assert of_x is not None
        return of_x

    ones = jnp.ones_like(own)
    return found, Saved(row, depth, (ahead(Pulls(-ones)), ahead(Pulls(0 * ones, level=ones))))


def linear_log_probs(
    x: Array, w: Array, labels: Array, bias: Array | None, *, options: Options, mesh_axes: list[MeshAxes] | None
) -> tuple[LogProbs, Saved]:
    inputs, named = prepared(x, w, labels, bias, options)
    rows, floats = _logits.letters(inputs, options)
    axes = _logits.axes(inputs, options, [f"{rows}_"], (f"{rows}__", Saved._make((f"{rows}__", f"{rows}__", floats.x))))

    def run(tiling: Tiling) -> tuple[LogProbs, Saved]:
        kernel = partial(_kernel, options=options, tiling=tiling)
        return by_shard(kernel, axes, inputs, named, mesh_axes=mesh_axes and mesh_axes[:2])

    return TILING.apply(run)


def summary(*arrays: Array, options: Options, mesh_axes: list[MeshAxes] | None) -> Saved:
    return linear_log_probs(*arrays, options=options, mesh_axes=mesh_axes)[1]
