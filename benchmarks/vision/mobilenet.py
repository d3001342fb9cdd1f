"""One net in the manner of MobileNet (Howard et al., 2017), whose layers come from jaxops, plain JAX or PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen

import jaxops
from tests.ops.records import conv
from tests.ops.records._record import normal

# The outputs and the stride of each depthwise block.
BLOCKS = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1))
HALF = ((1, 1), (1, 1))
CLASSES = 100


class Layers(NamedTuple):
    conv: Callable
    max_pool: Callable
    avg_pool: Callable
    norm: Callable
    relu: Callable
    losses: Callable


def _flax_norm(x, scale, bias):
    layer = linen.BatchNorm(use_running_average=False)
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x, mutable="batch_stats")[0]


OURS = Layers(
    jaxops.conv,
    jaxops.max_pool,
    jaxops.avg_pool,
    lambda *arrays: jaxops.batch_norm(*arrays)[0],
    jax.nn.relu,
    jaxops.cross_entropy,
)
PLAIN = Layers(
    conv.plain, linen.max_pool, linen.avg_pool, _flax_norm, jax.nn.relu, optax.softmax_cross_entropy_with_integer_labels
)


def arguments(batch: int, side: int) -> tuple:
    """The weights, the images and their labels."""
    rng = np.random.default_rng(0)

    def layer(size: int, inputs: int, outputs: int) -> list[np.ndarray]:
        kernel = normal(rng, size, size, inputs, outputs) / np.float32(size * inputs**0.5)
        return [kernel, np.ones(outputs, np.float32), normal(rng, outputs) / 4]

    widths = [32, *(width for width, _ in BLOCKS)]
    blocks = [[layer(3, 1, a), layer(1, a, b)] for a, b in pairwise(widths)]
    weights = [layer(3, 3, widths[0]), blocks, normal(rng, widths[-1], CLASSES) / 16]
    return weights, rng.integers(0, 256, (batch, side, side, 3), np.uint8), rng.integers(0, CLASSES, batch, np.int32)


def loss(layers: Layers, weights: list, images, labels):
    def layer(x, kernel, scale, bias, stride=1):
        padding = HALF if len(kernel) > 1 else "VALID"
        x = layers.conv(x, kernel, stride, padding, groups=x.shape[-1] // kernel.shape[2])
        return layers.relu(layers.norm(x, scale, bias))

    stem, blocks, head = weights
    x = layers.max_pool(layer(images / 128 - 1, *stem, 2), (3, 3), (2, 2), HALF)
    for (depthwise, pointwise), (_, stride) in zip(blocks, BLOCKS, strict=True):
        x = layer(layer(x, *depthwise, stride), *pointwise)
    return layers.losses(layers.avg_pool(x, (2, 2), (2, 2)).mean((1, 2)) @ head, labels).mean()
