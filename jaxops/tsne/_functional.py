"""The loss and the optimisation as pure functions of fixed shapes, for use inside jit, vmap and grad."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import validate
from jaxops._core.dtypes import FLOAT, widen
from jaxops._core.validate import ArrayLike
from jaxops._numerics.chunking import Chunks
from jaxops._numerics.rows import add_at, take
from jaxops.forward import kl
from jaxops.tsne import _checks as checks
from jaxops.tsne import _descent
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent import Schedule, State
from jaxops.tsne._repulsion import Repulsion
from jaxops.tsne._shards import Shards


def kl_divergence(p: Affinities, y: ArrayLike, *, method: str = "auto", dof: float = 1.0, angle: float = 0.5) -> Array:
    """Return KL(P || Q) of the map `y`, of shape (n, dimensions), without an n x n array.

    An explicit `custom_vjp` gives the gradients of `y` and of the values of `p`, so only reverse mode applies. Half
    precision is computed, and the loss returned, in float32. The options are static, and those of `embed`.

    Examples:
        >>> from jaxops import tsne
        >>> p = tsne.affinities([[0.0], [1.0], [3.0], [7.0]], perplexity=1.0)
        >>> jax.grad(kl_divergence, argnums=1)(p, jnp.arange(8.0).reshape(4, 2)).shape
        (4, 2)
    """
    y = _checked_map("kl_divergence", p, y)
    return _loss(p, y, Repulsion.choose("kl_divergence", method, y.shape, dof, angle))


def optimize(
    p: Affinities,
    y: ArrayLike,
    schedule: Schedule = Schedule(),  # noqa: B008 (it is frozen)
    *,
    method: str = "auto",
    dof: float = 1.0,
    angle: float = 0.5,
) -> Array:
    """Run the descent of `embed` from the map `y` as one compiled loop, and return the final map.

    It works under jit and vmap, where the schedule and the options are static. It is not differentiable.

    Examples:
        >>> from jaxops import tsne
        >>> p = tsne.affinities([[0.0], [1.0], [3.0], [7.0]], perplexity=1.0)
        >>> starts = 1e-4 * jax.random.normal(jax.random.key(0), (3, 4, 2))
        >>> jax.vmap(lambda y: optimize(p, y))(starts).shape
        (3, 4, 2)
    """
    y, schedule = _checked_map("optimize", p, y), _descent.checked("optimize", schedule)
    return _optimize(p, y, _descent.as_operand(schedule), Repulsion.choose("optimize", method, y.shape, dof, angle))


def _checked_map(op: str, p: Any, y: Any) -> Any:
    if not isinstance(p, Affinities):
        raise TypeError(f"{op}: p must come from affinities or Affinities.from_matrix, got {type(p).__name__}")
    y = checks.table(op, "y", validate.as_array(op, "y", y, FLOAT))
    validate.check_shape(op, "y", y, (p.shape[0], y.shape[1]), "a row for each point of p")
    return y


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
