"""The rule of a linear layer's log-probabilities. A result without a gradient adds nothing to the work on a tile."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops._numerics import tile_products
from jaxops._numerics.exponentials import exp_below
from jaxops._numerics.tiles import Tile
from jaxops.forward import _logits, _slopes
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling, depths
from jaxops.forward._slopes import Slopes
from jaxops.forward.log_probs import LogProbs, Saved, prepared


def _added_at(x: Array, places: Array, values: Array) -> Array:
    """`x` with values added at several places along its last axis. One that is out of range is dropped."""
    rows, last = tuple(range(x.ndim - 1)), (x.ndim - 1,)
    layout = lax.ScatterDimensionNumbers((), last, last, rows, rows)
    return lax.scatter_add(x, places[..., None], jnp.broadcast_to(values, places.shape), layout, mode="drop")


def _slopes_of(
    shard: Shard, options: Options, tiling: Tiling, inputs: Inputs, named: Array, saved: Saved, grad: Tree
) -> Slopes:
    head, (row, depth, _), (of_labels, of_entropy, of_total) = Head(shard, inputs, options, tiling), saved, grad
    named, zeros, share = named[..., None, :], jnp.zeros_like(depth), 1 / row.sums().divisor()
    leads, labelled = named == inputs.labels[..., None, None], zeros if of_labels is None else of_labels
    of_others = jnp.where(leads, 0, labelled)
    of_leader = jnp.where(leads, labelled, 0).sum(-1, keepdims=True)
    # The factor of each class's probability, but for what the leader's gradient and the entropy's add to it.
    level = (zeros if of_total is None else of_total) - of_others.sum(-1, keepdims=True)

    def factor(logits: Array, level: Array) -> Array:
        if of_entropy is None:
            return level * share
        return level * share + (of_entropy * share) * (depths(logits, row.peak) - depth)

    own = of_leader * row.others * share + exp_below(row.own, row.peak) * factor(row.own, level)

    def of_tile(index: Array, tile: Tile) -> Array:
        logits, bend = head.logits(tile)
        elsewhere = head.terms(tile, logits, row.peak) * factor(logits, level - of_leader)
        slopes = jnp.where(tile["V"].places() == head.places, own, elsewhere)
        if of_labels is not None and named.shape[-1] != 1:
            slopes = _added_at(slopes, named - head.firsts - tile["V"].start, of_others)
        return slopes * bend

    sizes = abs(labelled).sum(-1, keepdims=True) + abs(level)
    sizes += 0 if of_entropy is None else abs(of_entropy) * (1 + depth)
    return Slopes(head, of_tile, tile_products.largest(sizes))


def _pulled(shard: Shard, inputs: Inputs, *arrays: Tree, x: bool, options: Options, tiling: Tiling) -> Gradients:
    """The devices send the gradient of `x` in its own dtype, as in plain JAX."""
    found = _slopes.by_classes(partial(_slopes_of, shard, options, tiling), inputs, *arrays, x=x)
    return found._replace(x=None if found.x is None else found.x.astype(inputs.x.dtype))


def linear_log_probs_bp(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    grad: LogProbs,
    *,
    saved: Saved,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array | None, ...]:
    inputs, named = prepared(x, w, labels, bias, options)
    absent, (rows, floats) = saved.row.is_absent(), _logits.letters(inputs, options)

    def live(grad: Array, absent: Array) -> Array:
        return jnp.where(absent, 0, grad.reshape(absent.shape).astype(saved.depth.dtype) * (1 / options.temperature))

    absences = [absent | (named[..., None, :] < 0), absent, absent]
    grads = [None if g is None else live(g, own) for g, own in zip(grad, absences, strict=False)]
    ahead = None if grad.entropy is not None else saved.ahead

    def pull(tiling: Tiling) -> Gradients:
        kernel = partial(_pulled, x=ahead is None, options=options, tiling=tiling)
        axes = _logits.axes(inputs, options, [f"{rows}_", f"{rows}__", f"{rows}__"], floats, summed=True)
        given = inputs, named, saved._replace(ahead=None), grads
        return by_shard(kernel, axes, *given, mesh_axes=mesh_axes and mesh_axes[:2])

    found = TILING.apply(pull)
    if ahead is None:
        return found
    parts = [g[..., 0] * of_x for g, of_x in zip(grads[::2], ahead, strict=True) if g is not None]
    return found._replace(x=sum(parts[1:], parts[0]) if parts else None)
