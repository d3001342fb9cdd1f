"""Equinox's layers, which take one example and are mapped over the batch, with the loss of its tutorials."""

import itertools
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox import nn

from benchmarks.zoo.data import Images, Text

# MobileNet's blocks, after a first convolution with 32 channels.
_CHANNELS = (32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)
_STRIDES = (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1)


def _keys() -> Iterator[jax.Array]:
    return (jax.random.key(seed) for seed in itertools.count())


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


class _Block(eqx.Module):
    first: nn.LayerNorm
    second: nn.LayerNorm
    attention: nn.MultiheadAttention
    mlp: nn.MLP

    def __init__(self, size: Text, rate: float, keys: Iterator) -> None:
        self.first, self.second = nn.LayerNorm(size.width), nn.LayerNorm(size.width)
        self.attention = nn.MultiheadAttention(size.heads, size.width, dropout_p=rate, key=next(keys))
        self.mlp = nn.MLP(size.width, size.width, 4 * size.width, 1, jax.nn.gelu, key=next(keys))

    def __call__(self, x, key):
        y = jax.vmap(self.first)(x)
        x += self.attention(y, y, y, mask=jnp.tril(jnp.ones((len(x), len(x)), bool)), key=key)
        return x + jax.vmap(self.mlp)(jax.vmap(self.second)(x))


class _Decoder(eqx.Module):
    words: nn.Embedding
    places: nn.Embedding
    blocks: list[_Block]
    norm: nn.LayerNorm
    head: nn.Linear

    def __init__(self, size: Text, rate: float, keys: Iterator) -> None:
        self.words, self.places = (nn.Embedding(n, size.width, key=next(keys)) for n in (size.words, size.tokens))
        self.blocks = [_Block(size, rate, keys) for _ in range(size.layers)]
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.words, key=next(keys))

    def __call__(self, tokens, key):
        x = jax.vmap(self.words)(tokens) + jax.vmap(self.places)(jnp.arange(len(tokens)))
        for block, own in zip(self.blocks, jax.random.split(key, len(self.blocks)), strict=True):
            x = block(x, own)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def decoder(size: Text, *, dropout=False):
    params, static = eqx.partition(_Decoder(size, 0.1 * dropout, _keys()), eqx.is_inexact_array)

    def loss(params, batch):
        model = jax.vmap(eqx.combine(size.cast(params), static))
        logits = model(batch["tokens"], jax.random.split(batch["key"], size.rows))
        return _cross_entropy(logits.astype(jnp.float32), batch["labels"]), None

    return loss, params, size.batch()


def _mobilenet(size: Images, keys: Iterator) -> nn.Sequential:
    def unit(given, made, side, **options):
        convolution = nn.Conv2d(given, made, side, padding=side // 2, use_bias=False, key=next(keys), **options)
        return convolution, nn.BatchNorm(made, "batch", mode="batch"), nn.Lambda(jax.nn.relu)

    layers = [*unit(size.channels, _CHANNELS[0], 3, stride=2)]
    for (given, made), stride in zip(itertools.pairwise(_CHANNELS), _STRIDES, strict=True):
        layers += [*unit(given, given, 3, stride=stride, groups=given), *unit(given, made, 1)]
    head = nn.Linear(_CHANNELS[-1], size.classes, key=next(keys))
    return nn.Sequential([*layers, nn.Lambda(lambda x: x.mean((1, 2))), head])


def mobilenet(size: Images):
    model, state = nn.make_with_state(_mobilenet)(size, _keys())
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, batch):
        model = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="batch")
        logits, state = model(batch["images"], batch["state"])
        return _cross_entropy(logits, batch["labels"]), state

    return loss, params, size.batch(channels_first=True) | {"state": state}


def cnn(size: Images):
    keys, layers = _keys(), []
    for given, made in itertools.pairwise((size.channels, 32, 64)):
        layers += [nn.Conv2d(given, made, 3, padding=1, key=next(keys)), nn.MaxPool2d(2, 2), nn.Lambda(jax.nn.relu)]
    layers += [nn.Lambda(jnp.ravel), nn.MLP(64 * (size.side // 4) ** 2, size.classes, 256, 1, key=next(keys))]
    params, static = eqx.partition(nn.Sequential(layers), eqx.is_inexact_array)

    def loss(params, batch):
        return _cross_entropy(jax.vmap(eqx.combine(params, static))(batch["images"]), batch["labels"]), None

    return loss, params, size.batch(channels_first=True)
