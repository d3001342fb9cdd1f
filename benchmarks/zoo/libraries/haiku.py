"""Haiku's nets, and its layers stacked as in its example of a transformer. The losses are one-hot."""

from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.zoo.data import HEAD, Images, Text


def _losses(logits, labels):
    return -jnp.sum(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits), -1)


def decoder(size: Text):
    def norm(x):
        return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)

    @hk.without_apply_rng
    @hk.transform
    def model(batch):
        init = hk.initializers.VarianceScaling(2 / size.layers)
        places = hk.get_parameter("places", (size.tokens, size.width), init=hk.initializers.TruncatedNormal(0.02))
        x = hk.Embed(size.words, size.width)(batch["tokens"]) + places
        mask = batch["mask"][:, None, None, :] * np.tril(np.ones((1, 1, size.tokens, size.tokens)))
        for _ in range(size.layers):
            y = norm(x)
            x += hk.MultiHeadAttention(size.heads, HEAD, w_init=init)(y, y, y, mask=mask)
            x += hk.nets.MLP([4 * size.width, size.width], init, activation=jax.nn.gelu)(norm(x))
        return hk.Linear(size.words)(norm(x))

    def loss(params, batch):
        losses = _losses(model.apply(size.cast(params), batch).astype(jnp.float32), batch["labels"])
        return jnp.sum(losses * batch["mask"]) / jnp.sum(batch["mask"]), None

    batch = size.batch()
    return loss, jax.jit(model.init)(jax.random.key(0), batch), batch


def _classifier(size: Images, net: Callable):
    model = hk.transform_with_state(lambda images: net(num_classes=size.classes)(images, is_training=True))
    batch = size.batch()
    params, batch["state"] = jax.jit(model.init)(jax.random.key(0), batch["images"])

    def loss(params, batch):
        logits, state = model.apply(params, batch["state"], None, batch["images"])
        return _losses(logits, batch["labels"]).mean(), state

    return loss, params, batch


def mobilenet(size: Images):
    return _classifier(size, hk.nets.MobileNetV1)


def resnet(size: Images):
    """By default its last layer starts at zero, and then no other would have a gradient."""
    return _classifier(size, lambda num_classes: hk.nets.ResNet18(num_classes, logits_config={"w_init": None}))
