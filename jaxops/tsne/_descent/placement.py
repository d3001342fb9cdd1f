"""Places new points in a finished map. Each minimises its own KL divergence, and feels only the fitted points."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics import similarity
from jaxops._numerics.basics import iota, take_clamped
from jaxops.forward import sparse
from jaxops.tsne._affinities import calibration
from jaxops.tsne._descent import clipped
from jaxops.tsne._descent.repulsion import exact, tree
from jaxops.tsne._descent.run import Run
from jaxops.tsne._input.graph import Graph
from jaxops.tsne._input.source import Source
from jaxops.tsne._shards import Shards, local, map_rows

# A new point only needs to find its place among its closest neighbours (Poličar, Stražar and Zupan, 2021).
PERPLEXITY = 5.0
_BLOCK = 256
_ITERATIONS = 60
_LEARNING_RATE = 0.1
_MOMENTUM = 0.8
_MAX_STEP = 0.25
_EXACT_ROWS = 2_000


def positions(run: Run, new: Source, near: Graph) -> Array:
    """Where the new rows lie in the map of `run`, given their neighbours in it."""
    y, schedule = local(run.embedding()), run.schedule
    # Points placed without exaggeration drift to the rims of their clusters, where the repulsion is least.
    exaggeration = 1.5 * (schedule.late_exaggeration if schedule.late_iterations else schedule.exaggeration)
    return map_rows(
        Shards(),
        place,
        (y, jax.jit(field_for)(y), *near),
        rows=new.n,
        block=_BLOCK,
        row_work=2**16,
        power=new.power,
        perplexity=new.perplexities[0],
        dof=run.repulsion.dof,
        angle=run.repulsion.angle,
        exaggeration=exaggeration,
    )[: new.n]


def field_for(y: Array) -> tree.Tree | None:
    """The tree of the fitted map, if summing over all its points would be slower."""
    return tree.build(y, jnp.ones(len(y), bool)) if len(y) > _EXACT_ROWS and y.shape[1] <= 3 else None


def place(
    start: Array,
    operands: tuple[Array, tree.Tree | None, Array, Array],
    *,
    block: int,
    power: int,
    perplexity: float,
    dof: float,
    angle: float,
    exaggeration: float,
) -> Array:
    """The positions of a block of the new points, given the spreads and indices of their neighbours in the map `y`."""
    y, fitted = operands[:2]
    spreads, indices = (take_clamped(x, start + iota(block)) for x in operands[2:])
    p, anchors = calibration.conditional(spreads, power, (perplexity,))[..., None], take_clamped(y, indices)

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, velocity, gains = state
        offsets = position[:, None] - anchors
        pull = (p * similarity.slope((offsets**2).sum(-1, keepdims=True), dof) * offsets).sum(1)
        if fitted is None:
            z, push = exact.field(y, position, dof)
        else:
            z, push = tree.field(fitted, position, dof, angle)
        gradient = exaggeration * pull - push / z[:, None]
        gains = sparse.gains(gains, gradient, velocity)
        velocity = clipped(_MOMENTUM * velocity - _LEARNING_RATE * gains * gradient, _MAX_STEP)
        return position + velocity, velocity, gains

    # Start on the neighbour that suits the point best. A mean or a median could fall in the gap between two clusters.
    between = similarity.log_similarity(((anchors[:, :, None] - anchors[:, None]) ** 2).sum(-1), dof)
    position = jnp.take_along_axis(anchors, (p * between).sum(1).argmax(1)[:, None, None], 1)[:, 0]
    position = lax.fori_loop(0, _ITERATIONS, step, (position, jnp.zeros_like(position), jnp.ones_like(position)))[0]
    # A copy of a fitted row belongs where that row is.
    twin = jnp.take_along_axis(anchors, spreads.argmin(1)[:, None, None], 1)[:, 0]
    return jnp.where(spreads.min(1, keepdims=True) == 0, twin, position)
