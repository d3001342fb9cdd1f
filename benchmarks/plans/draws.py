"""The values of a planned case's arrays, for when it runs on a real card. Each is a function of a key and a shape."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Draw = Callable[[jax.Array, tuple[int, ...]], jax.Array]

normal: Draw = jax.random.normal


def scaled(inputs: int) -> Draw:
    """Weights that keep the scale of that many inputs, or vectors of about unit length."""
    return lambda key, shape: normal(key, shape) * inputs**-0.5


def between(low: float, high: float) -> Draw:
    """Integers if `low` is one, which stay below `high`."""
    if isinstance(low, int):
        return lambda key, shape: jax.random.randint(key, shape, low, high)
    return lambda key, shape: jax.random.uniform(key, shape, minval=low, maxval=high)


def given(values: object) -> Draw:
    return lambda key, shape: jnp.broadcast_to(jnp.asarray(values), shape)


def places(per_id: int = 1) -> Draw:
    """It counts along the last axis, as positions do, or the ids of documents of that length."""
    return lambda key, shape: jnp.broadcast_to(jnp.arange(shape[-1]) // per_id, shape)


def among(loads: np.ndarray) -> Draw:
    """Indices that are as frequent as their `loads`."""
    return lambda key, shape: jax.random.choice(key, len(loads), shape, p=jnp.float32(loads / loads.sum()))
