"""`jaxops demo`: optimizes a transformer, trains a classifier made of ops, and draws a t-SNE of handwritten digits.

The data are scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998).
"""

from argparse import Namespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops import tsne
from jaxops.cli import _demo_language, _extras, _outputs, _tsne
from jaxops.cli._messages import log
from jaxops.cli._read import Text

_PIXELS, _HIDDEN, _CLASSES = 64, 16, 10
_STEPS, _REPORT_EVERY, _RATE, _MOMENTUM = 120, 30, 0.2, 0.9

Weights = dict[str, Array]


class _Batch(NamedTuple):
    """Images as one ragged list of their inked pixels, and the digit that each image shows."""

    image: np.ndarray
    pixel: np.ndarray
    ink: np.ndarray
    digit: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, digits: np.ndarray) -> "_Batch":
        image, pixel = np.nonzero(images)
        return cls(image, pixel, (images[image, pixel, None] / images.max()).astype(np.float32), digits)


def run(args: Namespace) -> None:
    outputs = args.output or ["digits.png"]
    _outputs.check(outputs)
    _extras.require("sklearn", "the demo")
    from sklearn.datasets import load_digits

    _demo_language.run()
    images, digits = load_digits(return_X_y=True)
    held_out = np.arange(len(images)) % 5 == 0
    log.info(f"training on {(~held_out).sum():,} handwritten digits, on {jax.default_backend()}")
    weights = _train(_Batch.of(images[~held_out], digits[~held_out]))
    guesses = jaxops.argmax(jax.jit(_logits)(weights, _Batch.of(images[held_out], digits[held_out])), 1)
    log.info(f"accuracy on {held_out.sum()} other digits: {np.mean(np.asarray(guesses) == digits[held_out]):.1%}")

    log.info(f"embedding all {len(images):,} digits with t-SNE")
    result = tsne.embed(images, progress=_tsne.shows_progress(args))
    log.info(f"KL divergence {result.kl_divergence:.3f} after {result.iteration} iterations")
    drawn = _outputs.Map(np.asarray(result.embedding), labels=Text("digit", digits.astype(str).tolist()))
    _outputs.write(outputs, drawn, title=f"t-SNE of {len(images):,} handwritten digits")


def _logits(weights: Weights, batch: _Batch) -> Array:
    """Look up a vector for each inked pixel, pool them by image, and classify."""
    n = len(batch.digit)
    pooled = jaxops.segment_sum(batch.ink * jaxops.gather(weights["pixels"], batch.pixel), batch.image, n)
    return jnp.tanh(pooled) @ weights["classes"] + jaxops.tile_to_shape(weights["bias"], (n, _CLASSES))


def _loss(weights: Weights, batch: _Batch) -> Array:
    logits = _logits(weights, batch)
    right = jaxops.gather_nd(logits, jnp.stack([jnp.arange(len(logits)), batch.digit], 1))
    return jaxops.reduce_mean(jaxops.reduce_logsumexp(logits, 1) - right)


@jax.jit
def _step(weights: Weights, velocity: Weights, batch: _Batch) -> tuple[Weights, Weights, Array]:
    loss, gradient = jax.value_and_grad(_loss)(weights, batch)
    velocity = jax.tree.map(lambda v, g: _MOMENTUM * v - _RATE * g, velocity, gradient)
    return jax.tree.map(jnp.add, weights, velocity), velocity, loss


def _train(batch: _Batch) -> Weights:
    rng = np.random.default_rng(0)
    shapes = {"pixels": (_PIXELS, _HIDDEN), "classes": (_HIDDEN, _CLASSES), "bias": (_CLASSES,)}
    weights = jax.device_put({name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()})
    velocity = jax.device_put({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    for step in range(_STEPS + 1):
        weights, velocity, loss = _step(weights, velocity, batch)
        if step % _REPORT_EVERY == 0:
            log.info(f"  step {step:3}  loss {float(loss):.3f}")
    return weights
