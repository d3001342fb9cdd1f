"""The fourth stage: the map that the descent starts from."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.tsne._input import pca
from jaxops.tsne._input.options import Plan
from jaxops.tsne._input.source import Features
from jaxops.tsne._types import Dense

_DEVIATION = 1e-4
# Relative to that. It parts duplicates, and fills the axes that the data lack.
_JITTER = 0.01


def first_map(plan: Plan, features: Features | None) -> Dense:
    if not isinstance(plan.init, str):
        return plan.init
    # From NumPy, whose stream is the same on every backend and JAX version, and needs no compiling.
    noise = _DEVIATION * np.random.default_rng(plan.seed).standard_normal(plan.shape, np.float32)
    if features is None or plan.init == "random":
        return noise
    space, points, _ = features
    axes = pca.axes(points, plan.shape[1], space.centers_rows and space.axes is None)
    return _scaled(pca.project(points, axes, clip=True), noise)


@jax.jit
def _scaled(scores: Array, noise: Array) -> Array:
    scores -= scores.mean(0)
    deviation = scores[:, 0].std()
    return scores * jnp.where(deviation > 0, _DEVIATION / deviation, 0) + _JITTER * noise
