"""The rule of the KL divergence."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import widen
from jaxops._numerics.basics import add_at, take_clamped
from jaxops._numerics.chunking import Chunks
from jaxops.forward import kl


def kl_divergence_bp(
    rows: Array,
    columns: Array,
    values: Array,
    order: Array,
    y: Array,
    grad: Array,
    *,
    saved: kl.Terms,
    repel: kl.Repel,
    dof: float,
) -> tuple[Array, Array]:
    """P is symmetric, so each edge pulls its row twice. An affinity of 0 is padding, and has gradient 0."""
    pull = kl.attraction(Chunks(rows, columns, values), take_clamped(widen(y), order), dof)
    of_y = 4 * grad * (pull - values.sum() * saved.push / saved.z)
    of_values = jnp.where(values > 0, grad * (saved.ratios + jnp.log(saved.z) + 1), 0)
    return of_values, add_at(len(y), order, of_y)
