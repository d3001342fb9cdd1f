"""The ways to run a stack of like layers, which every form of a model may use."""

from collections.abc import Callable

import jax


def unrolled(layer: Callable, x, blocks: list):
    """One after another, each with its own arrays."""
    for block in blocks:
        x = layer(x, block)
    return x


def scanned(layer: Callable, x, blocks):
    """Under `lax.scan`, for arrays that are stacked along a first axis."""
    return jax.lax.scan(lambda x, block: (layer(x, block), None), x, blocks)[0]


def checkpointed(layer: Callable, x, blocks, policy: Callable | None = None):
    """The same, and the backward pass computes each layer again, but for what the policy keeps."""
    return scanned(jax.checkpoint(layer, prevent_cse=False, policy=policy), x, blocks)
