"""A net in the manner of MobileNet (Howard et al., 2017)."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np

import jaxops
from benchmarks import tuned
from benchmarks.case import normal
from benchmarks.libraries import (
    channels_first,
    flax_norm,
    functional,
    linen,
    peer_conv,
    peer_losses,
    plain_conv,
    plain_losses,
)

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


OURS = Layers(
    jaxops.conv,
    jaxops.max_pool,
    jaxops.avg_pool,
    lambda *arrays: jaxops.batch_norm(*arrays)[0],
    jax.nn.relu,
    jaxops.cross_entropy,
)
PLAIN = Layers(
    plain_conv,
    lambda *arguments: linen().max_pool(*arguments),
    lambda *arguments: linen().avg_pool(*arguments),
    flax_norm("BatchNorm", use_running_average=False),
    jax.nn.relu,
    plain_losses,
)
TUNED = PLAIN._replace(conv=tuned.conv)
PEERS = [
    Layers(
        peer_conv,
        lambda x, window, strides, padding: channels_first(functional().max_pool2d, x, window, strides, 1),
        lambda x, window, strides: channels_first(functional().avg_pool2d, x, window, strides),
        lambda x, scale, bias: channels_first(functional().batch_norm, x, None, None, scale, bias, training=True),
        lambda x: x.relu(),
        peer_losses,
    )
]


def arguments(rng, batch: int, side: int) -> tuple:
    """The weights, the images and their labels."""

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
