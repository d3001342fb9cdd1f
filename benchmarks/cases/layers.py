"""The layers that pass once, or a few times, over their input: activations, normalisations and simple losses."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, op, times
from benchmarks.cases.arrays import square
from benchmarks.libraries import flax_norm, functional, optax, peer_losses, plain_losses

_CHANNELS, _CLASSES = 64, 1000
# In PyTorch.
_ACTIVATIONS = {
    "gelu": lambda x: functional().gelu(x, approximate="tanh"),
    "silu": lambda x: functional().silu(x),
    "softplus": lambda x: functional().softplus(x),
    "log_sigmoid": lambda x: functional().logsigmoid(x),
    "mish": lambda x: functional().mish(x),
}
_SOFTMAXES = {"softmax": lambda x, axis=-1: x.softmax(axis), "log_softmax": lambda x, axis=-1: x.log_softmax(axis)}


def _plain_groups(x, scale, bias, groups):
    return (
        jax.nn.standardize(x.reshape(len(x), -1, groups, x.shape[-1] // groups), (1, 3), epsilon=1e-6).reshape(x.shape)
        * scale
        + bias
    )


def _plain_l2(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


# For each: how many vectors of parameters it takes, its options, and its forms in `jax.numpy`, Flax and PyTorch.
_NORMS = {
    "layer_norm": (
        2,
        {},
        lambda x, scale, bias: jax.nn.standardize(x, epsilon=1e-6) * scale + bias,
        flax_norm("LayerNorm"),
        lambda x, scale, bias: functional().layer_norm(x, scale.shape, scale, bias, 1e-6),
    ),
    "rms_norm": (
        1,
        {},
        lambda x, scale: x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale,
        flax_norm("RMSNorm"),
        lambda x, scale: functional().rms_norm(x, scale.shape, scale, 1e-6),
    ),
    "group_norm": (
        2,
        {"groups": 32},
        _plain_groups,
        flax_norm("GroupNorm", 32),
        lambda x, scale, bias, groups: functional().group_norm(x.mT, groups, scale, bias, 1e-6).mT,
    ),
    "l2_normalize": (0, {}, _plain_l2, _plain_l2, lambda x: functional().normalize(x, dim=-1)),
}


def _ops() -> Iterator[Case]:
    def rows(vectors, **options):
        return lambda rng, elements: ([normal(rng, 8, elements // 8 // 256, 256), *normal(rng, vectors, 256)], options)

    def labelled(rng, elements):
        n = elements // _CLASSES
        return [normal(rng, n, _CLASSES), rng.integers(0, _CLASSES, n, np.int32)], {}

    for name, peer in _SOFTMAXES.items():
        yield op(name, square(), getattr(jax.nn, name), peer)
    for name, peer in _ACTIVATIONS.items():
        yield op(name, lambda rng, elements: ([normal(rng, elements)], {}), getattr(jax.nn, name), peer)
    yield op(
        "batch_norm",
        lambda rng, elements: ([normal(rng, elements // _CHANNELS, _CHANNELS), *normal(rng, 2, _CHANNELS)], {}),
        lambda x, scale, bias: (x - x.mean(0)) * (jax.lax.rsqrt(x.var(0) + 1e-5) * scale) + bias,
        lambda x, scale, bias: functional().batch_norm(x, None, None, scale, bias, training=True),
        output=0,
    )
    for name, (vectors, options, plain, _, peer) in _NORMS.items():
        yield op(name, rows(vectors, **options), plain, peer)
    yield op(
        "clip_by_global_norm",
        rows(0, max_norm=1.0),
        lambda x, max_norm: optax().clip_by_global_norm(max_norm).update(x, ())[0],
        lambda x, max_norm: x * (max_norm / x.norm()).clamp(max=1),
        output=0,
    )
    yield op("cross_entropy", labelled, plain_losses, peer_losses)
    yield op(
        "sigmoid_cross_entropy",
        lambda rng, elements: ([normal(rng, elements), rng.random(elements, np.float32)], {}),
        lambda *arrays: optax().sigmoid_binary_cross_entropy(*arrays),
        lambda *arrays: functional().binary_cross_entropy_with_logits(*arrays, reduction="none"),
    )


def _on_tokens(batch: int, length: int, width: int) -> Iterator[Case]:
    size = times(batch, length, width)

    def layer(name: str, vectors: int, plain: Callable, peer: Callable, **options) -> Case:
        def arrays(rng):
            return [normal(rng, batch, length, width), *normal(rng, vectors, width)]

        ours = partial(getattr(jaxops, name), **options)
        return fixed(f"{name}, {size}", "layer", arrays, ours, plain, partial(peer, **options))

    def labelled(rng):
        return [normal(rng, batch * length, width), rng.integers(0, width, batch * length, np.int32)]

    yield from (layer(name, vectors, *forms, **options) for name, (vectors, options, _, *forms) in _NORMS.items())
    yield from (layer(name, 0, getattr(jax.nn, name), peer) for name, peer in (_ACTIVATIONS | _SOFTMAXES).items())
    yield fixed(f"cross_entropy, {size}", "layer", labelled, jaxops.cross_entropy, plain_losses, peer_losses)


def cases() -> Iterator[Case]:
    yield from (*_ops(), *_on_tokens(4, 1024, 1024), *_on_tokens(1, 128, 256))
