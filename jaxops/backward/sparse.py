"""Rules of the Barnes-Hut ops."""

from jax import Array

from jaxops._core.dtypes import widen
from jaxops._numerics import indexing
from jaxops.forward import sparse as forward
from jaxops.forward.segment import Segments


def symmetrized_bp(
    row_p: Array, col_p: Array, val_p: Array, grad: tuple[None, None, Array], *, saved: forward.Halves, size: int
) -> Array:
    own, mirrored = (indexing.take(grad[2], slots[: val_p.size, None]) for slots in (saved.own, saved.mirrored))
    return forward.unless_malformed(own / 2 + mirrored / 2, saved.sound)


def edge_forces_bp(row_p: Array, col_p: Array, val_p: Array, y: Array, grad: Array) -> tuple[Array, Array]:
    """With w = 1 / (1 + |d|²), the Jacobian of w d in d is w I - 2 (w d)(w d)ᵀ."""
    e = forward.edges(row_p, col_p, val_p, y)
    upstream = indexing.take(forward.unless_malformed(widen(grad), e.sound), e.rows[:, None])
    force = e.weight * e.offset
    along = forward.dot(upstream, force)
    pull = e.value * (e.weight * upstream - 2 * along * force)
    points = Segments(y.shape)
    return along[: val_p.size, 0], points.sum(pull, e.rows) - points.sum(pull, e.cols)
