"""The loss and the optimisation as pure functions of fixed shapes, for use inside jit, vmap and grad."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import validate
from jaxops._core.autodiff import widen
from jaxops._numerics.chunking import Chunks
from jaxops._numerics.rows import add_at, take
from jaxops.forward import kl
from jaxops.tsne import _descent
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent import State
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input import options, table
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.schedule import checked as checked_schedule
from jaxops.tsne._shards import Shards
from jaxops.tsne._types import Dense, DenseLike


def kl_divergence(p: Affinities, y: DenseLike, *, method: str = "auto", dof: float = 1.0, angle: float = 0.5) -> Array:
    """Return KL(P || Q) of the map `y`, of shape (n, dimensions), without an n x n array.

    An explicit `custom_vjp` gives the gradients of `y` and of the values of `p`, so only reverse mode applies. Half
    precision is computed, and the loss returned, in float32. The options are static, and those of `embed`.

    Examples:
        >>> import numpy as np
        >>> from jaxops import tsne
        >>> blobs = np.random.default_rng(0).normal(size=(120, 20)) + 7 * np.eye(20)[np.arange(120) // 40]
        >>> p = tsne.affinities(blobs, perplexity=10)
        >>> jax.grad(kl_divergence, argnums=1)(p, blobs[:, :2]).shape
        (120, 2)
    """
    return _loss(p, *_checked("kl_divergence", p, y, method, dof, angle))


def optimize(
    p: Affinities,
    y: DenseLike,
    schedule: Schedule = Schedule(),  # noqa: B008 (it is frozen)
    *,
    method: str = "auto",
    dof: float = 1.0,
    angle: float = 0.5,
) -> Array:
    """Run the descent of `embed` from the map `y` as one compiled loop, and return the final map.

    It works under jit and vmap, where the schedule and the options are static. It is not differentiable.

    Examples:
        >>> import numpy as np
        >>> from jaxops import tsne
        >>> blobs = np.random.default_rng(0).normal(size=(120, 20)) + 7 * np.eye(20)[np.arange(120) // 40]
        >>> p = tsne.affinities(blobs, perplexity=10)
        >>> starts = 1e-4 * np.random.default_rng(1).normal(size=(2, 120, 2))
        >>> jax.vmap(lambda y: optimize(p, y))(starts).shape
        (2, 120, 2)
    """
    start, repulsion = _checked("optimize", p, y, method, dof, angle)
    return _optimize(p, start, _descent.as_operand(checked_schedule("optimize", schedule)), repulsion)


def _checked(op: str, p: Affinities, y: DenseLike, method: str, dof: float, angle: float) -> tuple[Dense, Repulsion]:
    if not isinstance(p, Affinities):
        raise TypeError(f"{op}: p must come from affinities or Affinities.from_matrix, got {type(p).__name__}")
    y = table.coordinates(op, "y", y, validate.FLOAT)
    validate.check_shape(op, "y", y, (p.shape[0], y.shape[1]), "a row for each point of p")
    return y, Repulsion.choose(options.forces(op, method, y.shape, dof, angle), y.shape)


@partial(jax.jit, static_argnums=2)
def _loss(p: Affinities, y: Array, repulsion: Repulsion) -> Array:
    return _divergence(p._graph, take(widen(y), p._order), repulsion)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _divergence(graph: Chunks, y: Array, repulsion: Repulsion) -> Array:
    return _divergence_forward(graph, y, repulsion)[0]


def _divergence_forward(graph: Chunks, y: Array, repulsion: Repulsion) -> tuple[Array, Any]:
    (z, push), ratios = repulsion(y, Shards()), kl.log_ratios(graph, y, repulsion.dof)
    return kl.divergence(graph, ratios, z), (graph, y, z, push, ratios)


def _divergence_bp(repulsion: Repulsion, saved: Any, grad: Array) -> tuple[Any, Array]:
    """P is symmetric, so each edge pulls its row twice. An affinity of 0 is padding, and has gradient 0."""
    graph, y, z, push, ratios = saved
    pull = kl.attraction(graph, y, repulsion.dof)
    d_y = 4 * grad * (pull - graph.values.sum() * push / z)
    d_values = jnp.where(graph.values > 0, grad * (ratios + jnp.log(z) + 1), 0)
    return graph._replace(rows=None, columns=None, values=d_values.astype(graph.values.dtype)), d_y.astype(y.dtype)


_divergence.defvjp(_divergence_forward, _divergence_bp)


@partial(jax.jit, static_argnums=3)
def _optimize(p: Affinities, y: Array, schedule: Schedule, repulsion: Repulsion) -> Array:
    graph, shards, start = p._graph, Shards(), take(widen(y), p._order)
    mobility = _descent.mobility(graph, start, shards=shards)

    def step(_: Array, state: State) -> State:
        return _descent.step(graph, mobility, state, schedule, repulsion, shards)

    return add_at(len(y), p._order, lax.fori_loop(0, schedule.total, step, State.at(start)).y).astype(y.dtype)
