"""Runs a recurrent cell over sequences of different lengths."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Data
from jaxops.libnd4j._entry import Call

State = TypeVar("State")


def in_use(call: Call, time: int, batch: int) -> Array:
    """Which steps lie within the lengths, as a mask of shape (time, batch, 1)."""
    if "lengths" not in call:
        return jnp.ones((time, batch, 1), bool)
    call.flat("lengths", batch)
    return jnp.arange(time)[:, None, None] < call.indices("lengths", time + 1).reshape(batch, 1)


def unroll(
    cell: Callable[[State, Array], tuple[State, Array]], state: State, x: Data, wx: Data, used: Array, reverse: bool
) -> tuple[State, Array]:
    """The last state and every output of a cell, which gets `x @ wx`. An unused step keeps the state and gives 0.

    What x holds at an unused step reaches no output and no gradient.
    """

    def step(state: State, now: tuple[Array, Array]) -> tuple[State, Array]:
        projected, used = now
        new, output = cell(state, projected)
        return jax.tree.map(lambda a, b: jnp.where(used, a, b), new, state), jnp.where(used, output, 0)

    return lax.scan(step, state, (jnp.where(used, x, 0) @ wx, used), reverse=reverse)
