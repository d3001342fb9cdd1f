"""The loss and the optimisation as pure functions of fixed shapes, for use inside jit, vmap and grad."""

from functools import partial

import jax
import numpy as np
from jax import Array, lax

from jaxops._core import check
from jaxops._core.dtypes import FLOAT, widen
from jaxops._numerics.basics import add_at, take_clamped
from jaxops.tsne import _descent
from jaxops.tsne import _divergence as divergence
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent import State
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input import options, table
from jaxops.tsne._input.schedule import GENERAL, Schedule, completed
from jaxops.tsne._shards import Shards
from jaxops.tsne._types import Dense, DenseLike


def kl_divergence(p: Affinities, y: DenseLike, *, method: str = "auto", dof: float = 1.0, angle: float = 0.5) -> Array:
    """Return KL(P || Q) of the map `y`, without an n x n array.

    An explicit rule gives the derivatives by `y` and by the values of `p`, in reverse and in forward mode.

    Args:
        p: The `Affinities` of n points.
        y: Floats of shape (n, dimensions). Half precision is computed in float32.
        method, dof, angle: As for `embed`. They are static.

    Returns:
        An array of shape (), in float32 or wider.

    Kinks:
        It is smooth in `y`, also where points coincide. An affinity of 0 adds nothing, and has gradient 0.

    Examples:
        >>> import numpy as np
        >>> from jaxops import tsne
        >>> blobs = np.random.default_rng(0).normal(size=(120, 20)) + 7 * np.eye(20)[np.arange(120) // 40]
        >>> p = tsne.affinities(blobs, perplexity=10)
        >>> jax.grad(kl_divergence, argnums=1)(p, blobs[:, :2]).shape
        (120, 2)
    """
    y, repulsion = _checked("kl_divergence", p, y, method, dof, angle)
    return divergence.kl_divergence(*p._graph, p._order, y, repulsion)


def optimize(
    p: Affinities,
    y: DenseLike,
    schedule: Schedule | None = None,
    *,
    method: str = "auto",
    dof: float = 1.0,
    angle: float = 0.5,
) -> Array:
    """Run the descent of `embed` from the map `y` as one compiled loop.

    It works under jit and vmap. It is not differentiable.

    Args:
        p: The `Affinities` of n points.
        y: The start: floats of shape (n, dimensions).
        schedule: The iterations, exaggeration and step sizes. It is static. What it leaves out is as in `embed` with
            an array for `init`.
        method, dof, angle: As for `embed`. They are static.

    Returns:
        The final map, with the shape and dtype of `y`.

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
    return _optimize(p, start, _descent.as_operand(completed("optimize", schedule, GENERAL)), repulsion)


def _checked(op: str, p: Affinities, y: DenseLike, method: str, dof: float, angle: float) -> tuple[Dense, Repulsion]:
    if not isinstance(p, Affinities):
        raise TypeError(f"{op}: p must come from affinities or Affinities.from_matrix, got {type(p).__name__}")
    y = table.coordinates(op, "y", y, FLOAT)
    check.shape(f"{op}: y", y, (p.shape[0], y.shape[1]), "a row for each point of p")
    return y, Repulsion.choose(options.forces(op, method, y.shape, dof, angle), y.shape)


@partial(jax.jit, static_argnums=3)
def _optimize(p: Affinities, y: Array, schedule: Schedule, repulsion: Repulsion) -> Array:
    graph, shards, start = p._graph, Shards(), take_clamped(widen(y), p._order)
    course = _descent.course(graph, np.int32(len(y)), rows=len(y), shards=shards)

    def step(_: Array, state: State) -> State:
        return _descent.step(graph, course, state, schedule, repulsion, shards)

    return add_at(len(y), p._order, lax.fori_loop(0, schedule.total, step, State.at(start)).y).astype(y.dtype)
