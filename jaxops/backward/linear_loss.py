"""The rule of a linear layer and its cross-entropy. It scales what the kernel has made, and makes the rest by tiles."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Shard, by_shard
from jaxops.forward import _logits, _slopes
from jaxops.forward._logits import TILING, Gradients, Options, Tiling
from jaxops.forward._sweep import Pulls
from jaxops.forward.linear_loss import Call, Saved, Terms, added, is_one_sum, pulls_of, slopes, summed_axes


def _by_tiles(
    call: Call, saved: Saved, pulls: Pulls, of_x: Array | None, mesh_axes: list[MeshAxes] | None
) -> Gradients:
    """The gradients from a further pass, which leaves out that of `x` if it is given."""
    inputs, options = call.inputs, call.options
    rows, floats = _logits.letters(inputs, options)

    def pull(tiling: Tiling) -> Gradients:
        def kernel(shard: Shard, *arrays: Tree) -> Gradients:
            return _slopes.by_classes(partial(slopes, shard, options, tiling), *arrays, x=of_x is None)

        axes = _logits.axes(inputs, options, [f"{rows}__", f"{rows}__"], floats, summed=True)
        return by_shard(kernel, axes, inputs, saved.row, pulls, mesh_axes=mesh_axes and mesh_axes[:2])

    found = TILING.apply(pull)
    return found if of_x is None else found._replace(x=of_x)


def _of_statistics(call: Call, saved: Saved, grads: tuple[Array | None, ...]) -> Pulls:
    def live(grad: Array | None, present: Array | bool = True) -> Array | None:
        return (
            None if grad is None else jnp.where(saved.row.is_absent(), 0, jnp.where(present, grad, 0)[..., None, None])
        )

    of_label, of_uniform = live(grads[0], call.labelled), live(grads[1])
    label = added(jnp.zeros_like(saved.row.peak) if of_label is None else -of_label, of_uniform)
    return Pulls(label, of_uniform, live(grads[2]))


def _from_basis(saved: Saved, pulls: Pulls) -> Array | None:
    """The gradient of `x`, if the kernel has made all its parts."""
    parts = []
    for pull, part in zip(pulls, saved.basis, strict=True):
        if pull is not None:
            if part is None:
                return None
            parts.append(pull[..., 0] * part)
    return added(*parts)


def linear_cross_entropy_bp(
    x: Array,
    w: Array,
    labels: Array,
    bias: Array | None,
    factors: Terms,
    grad: Tree,
    *,
    saved: Saved,
    options: Options,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Tree, ...]:
    call = Call(x, w, labels, bias, factors, options)
    grad, of_statistics = grad if options.with_statistics else (grad, ())
    if grad is None:
        pulls = _of_statistics(call, saved, of_statistics)
        return *_by_tiles(call, saved, pulls, _from_basis(saved, pulls), mesh_axes), None
    of_rows = jnp.where(call.inputs.labels >= 0, jnp.expand_dims(grad, summed_axes(options)), 0)
    pulls = jax.tree.map(lambda x: x * of_rows[..., None, None], pulls_of(call.factors, saved.row, options))
    of_x = None if saved.ahead.x is None else saved.ahead.x * of_rows[..., None]
    if jax.tree.leaves(of_statistics):
        pulls = Pulls._make(map(added, pulls, _of_statistics(call, saved, of_statistics)))
        found = _by_tiles(call, saved, pulls, _from_basis(saved, pulls), mesh_axes)
    elif is_one_sum(call.inputs, options):
        found = jax.tree.map(lambda x: x * grad, saved.ahead)._replace(x=of_x)
    else:
        found = _by_tiles(call, saved, pulls, of_x, mesh_axes)
    return *found, jax.tree.map(lambda x: x * of_rows, call.slopes(saved))
