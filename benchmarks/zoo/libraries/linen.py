"""Flax Linen's layers, stacked as in its examples, with Optax's losses."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from benchmarks.zoo.data import Images, Text


class _Block(nn.Module):
    size: Text
    rate: float = 0

    @nn.compact
    def __call__(self, x, mask, encoded=None, source_mask=None):
        dtype = jnp.dtype(self.size.dtype)
        options = {"dtype": dtype, "dropout_rate": self.rate, "deterministic": False}
        x += nn.MultiHeadDotProductAttention(self.size.heads, **options)(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        if encoded is not None:
            attend = nn.MultiHeadDotProductAttention(self.size.heads, **options)
            x += attend(nn.LayerNorm(dtype=dtype)(x), encoded, mask=source_mask)
        y = nn.gelu(nn.Dense(4 * self.size.width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
        return x + nn.Dropout(self.rate, deterministic=False)(nn.Dense(self.size.width, dtype=dtype)(y)), None


class _Stack(nn.Module):
    size: Text
    rate: float = 0
    remat: bool = False
    scan: bool = False

    @nn.compact
    def __call__(self, tokens, *context):
        size, dtype = self.size, jnp.dtype(self.size.dtype)
        x = nn.Embed(size.words, size.width, dtype=dtype)(tokens)
        x += nn.Embed(size.tokens, size.width, dtype=dtype)(jnp.arange(size.tokens))
        block = nn.remat(_Block, prevent_cse=not self.scan) if self.remat else _Block
        if self.scan:
            rngs = {"params": True, "dropout": True}
            block = nn.scan(block, {"params": 0}, split_rngs=rngs, in_axes=nn.broadcast, length=size.layers)
        for _ in range(1 if self.scan else size.layers):
            x, _ = block(size, self.rate)(x, *context)
        return nn.LayerNorm(dtype=dtype)(x)


class _Decoder(nn.Module):
    stack: _Stack
    padded: bool

    @nn.compact
    def __call__(self, batch):
        mask, size = nn.make_causal_mask(batch["tokens"]), self.stack.size
        if self.padded:
            mask = nn.combine_masks(mask, nn.make_attention_mask(batch["mask"] > 0, batch["mask"] > 0))
        return nn.Dense(size.words, dtype=jnp.dtype(size.dtype))(self.stack(batch["tokens"], mask))


class _Translator(nn.Module):
    size: Text

    @nn.compact
    def __call__(self, batch):
        padding = nn.make_attention_mask(batch["mask"] > 0, batch["mask"] > 0)
        encoded = _Stack(self.size)(batch["source"], padding)
        causal = nn.combine_masks(padding, nn.make_causal_mask(batch["tokens"]))
        x = _Stack(self.size)(batch["tokens"], causal, encoded, padding)
        return nn.Dense(self.size.words, dtype=jnp.dtype(self.size.dtype))(x)


def _parameters(model: nn.Module, x: object) -> dict:
    return jax.jit(model.init)(jax.random.key(0), x)


def decoder(size: Text, *, remat=False, scan=False, dropout=False, padded=False):
    """With padding, the loss is a masked mean and has an accuracy beside it."""
    model, batch = _Decoder(_Stack(size, 0.1 * dropout, remat, scan), padded), size.batch()

    def loss(params, batch):
        logits = model.apply(params, batch, rngs={"dropout": batch["key"]}).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        if not padded:
            return losses.mean(), None
        mask, right = batch["mask"], logits.argmax(-1) == batch["labels"]
        return (losses * mask).sum() / mask.sum(), (right * mask).sum() / mask.sum()

    return loss, _parameters(model, batch), batch


def translator(size: Text):
    """The labels are smoothed."""
    model, batch = _Translator(size), size.batch()

    def loss(params, batch):
        targets = optax.smooth_labels(jax.nn.one_hot(batch["labels"], size.words), 0.1)
        losses = optax.softmax_cross_entropy(model.apply(params, batch), targets)
        return (losses * batch["mask"]).sum() / batch["mask"].sum(), None

    return loss, _parameters(model, batch), batch


class _CNN(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        for features in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), strides=(2, 2))
        return nn.Dense(self.classes)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


def cnn(size: Images):
    model, batch = _CNN(size.classes), size.batch()

    def loss(params, batch):
        logits = model.apply(params, batch["images"])
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["labels"], size.classes)).mean(), logits

    return loss, _parameters(model, batch["images"]), batch
