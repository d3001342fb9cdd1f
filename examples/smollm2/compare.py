"""Takes one step of training, and checks it against plain JAX."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array

import jaxops
from examples.smollm2 import plain
from examples.smollm2.model import Weights

TOLERANCE = 2e-3


def step(loss: Callable[..., Array], weights: Weights, *data: object, rate: float) -> Weights:
    """Return the weights after a step of clipped gradient descent on `loss(ops, weights, *data)`."""
    with jax.default_matmul_precision("highest"):  # a GPU would round the two versions' products differently
        ours, theirs = (jax.jit(jax.value_and_grad(partial(loss, ops))) for ops in (jaxops, plain))
        (before, gradients), (expected, others) = ours(weights, *data), theirs(weights, *data)
        print(f"The loss is {before:.6f} with jaxops, and {expected:.6f} with plain JAX.")
        gap = np.max(jax.tree.leaves(jax.tree.map(_gap, gradients, others)))
        print(f"Each gradient differs by at most {gap:.0e} of its largest value.")
        if not (gap <= TOLERANCE and np.isclose(before, expected, rtol=TOLERANCE, atol=1e-4)):
            raise ValueError("the two versions disagree" if np.isfinite(before) else f"the loss is {before}")
        weights = _descend(weights, gradients, rate)
        after, _ = ours(weights, *data)
    if not np.isfinite(after):
        raise ValueError(f"the loss is {after} after the step; try a lower --rate")
    print(f"After the step, the loss is {after:.6f}.")
    return weights


def _gap(actual: Array, expected: Array) -> float:
    return np.abs(np.subtract(actual, expected)).max() / np.abs(expected).max(initial=1e-30)


@jax.jit
def _descend(weights: Weights, gradients: Weights, rate: float) -> Weights:
    gradients, _ = jaxops.clip_by_global_norm(gradients, 1.0)
    return jax.tree.map(lambda x, gradient: x - rate * gradient, weights, gradients)
