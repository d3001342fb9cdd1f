"""Dense layers with batch normalisation, and the squared error of a softmax."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import matrix, normal
from benchmarks.models.stack import unrolled

WIDTH = 64


class Layers(NamedTuple):
    norm: Callable
    softmax: Callable
    stack: Callable = unrolled


OURS = Layers(lambda x: jaxops.batch_norm(x)[0], jaxops.softmax)
PLAIN = Layers(partial(jax.nn.standardize, axis=0), jax.nn.softmax)
TUNED = PLAIN
PEERS = []


def arguments(rng, rows: int, depth: int = 3) -> tuple:
    return matrix(rng, depth, WIDTH, WIDTH), normal(rng, rows, WIDTH), rng.integers(0, WIDTH, rows, np.int32)


def loss(layers: Layers, weights, x, labels):
    x = layers.stack(lambda x, w: jax.nn.gelu(layers.norm(x @ w)), x, weights)
    return jnp.square(layers.softmax(x) - jax.nn.one_hot(labels, WIDTH)).sum(1).mean()
