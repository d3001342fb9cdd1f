"""What the `segment_ids` of a packed sequence mean for a state that runs along it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.blocks import shift


class Documents(NamedTuple):
    """As the caller gives them: an id for each step, and that of the document to which the initial state belongs."""

    ids: Array | None
    initial_id: Array | None


class Marks(NamedTuple):
    """Bools of shape (batch, length), or None for the usual case.

    Attributes:
        real: Whether the step is not padding. None is True.
        fresh: Whether it is real and opens a document, so that the state before it is 0. None is False.
    """

    real: Array | None = None
    fresh: Array | None = None


def marks_of(documents: Documents) -> Marks:
    """For ids of shape (batch, length), and an initial id of shape (batch,). A negative one of those says nothing."""
    ids, initial_id = documents
    if ids is None:
        return Marks()
    real = ids >= 0
    last_real = shift(lax.cummax(jnp.where(real, lax.broadcasted_iota(jnp.int32, ids.shape, 1), -1), 1), 1, -1)
    changes = ids != jnp.take_along_axis(ids, jnp.maximum(last_real, 0), 1, mode="promise_in_bounds")
    opens = False if initial_id is None else (initial_id[:, None] >= 0) & (ids != initial_id[:, None])
    return Marks(real, real & jnp.where(last_real < 0, opens, changes))


def chosen(mark: Array | None, x: Array, otherwise: Array | float = 0) -> Array:
    """`x` where a mark on its leading axes holds, and everywhere if the mark is None."""
    return x if mark is None else jnp.where(jnp.expand_dims(mark, range(mark.ndim, x.ndim)), x, otherwise)
