"""Flax NNX's layers, with Optax's loss."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.zoo.data import Text


class _Block(nnx.Module):
    def __init__(self, size: Text, **options) -> None:
        self.first, self.second = nnx.RMSNorm(size.width, **options), nnx.RMSNorm(size.width, **options)
        self.attention = nnx.MultiHeadAttention(size.heads, size.width, decode=False, **options)
        self.up = nnx.Linear(size.width, 4 * size.width, **options)
        self.down = nnx.Linear(4 * size.width, size.width, **options)

    def __call__(self, x, mask):
        x += self.attention(self.first(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.second(x))))


class _Decoder(nnx.Module):
    def __init__(self, size: Text, **options) -> None:
        self.words = nnx.Embed(size.words, size.width, **options)
        self.places = nnx.Embed(size.tokens, size.width, **options)
        self.blocks = nnx.List(_Block(size, **options) for _ in range(size.layers))
        self.norm = nnx.RMSNorm(size.width, **options)

    def __call__(self, tokens):
        x = self.words(tokens) + self.places(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.words.attend(self.norm(x))


def decoder(size: Text, *, z_loss=False):
    """The head is tied to the embedding, and the loss has an accuracy beside it."""
    graph, params = nnx.split(_Decoder(size, dtype=jnp.dtype(size.dtype), rngs=nnx.Rngs(0)))

    def loss(params, batch):
        logits = nnx.merge(graph, params)(batch["tokens"]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        if z_loss:
            losses += 1e-4 * jax.nn.logsumexp(logits, -1) ** 2
        return losses.mean(), (logits.argmax(-1) == batch["labels"]).mean()

    return loss, params, size.batch()
