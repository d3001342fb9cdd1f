"""The first part of `jaxops demo`: a small language model in plain JAX, trained with `optimize` and without."""

import contextlib
import io
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._core.backend import ByBackend
from jaxops.cli._messages import log

# An accelerator is given its usual work: a longer text, in half precision.
_TOKENS, _DTYPE = ByBackend(cpu=1024, accelerator=8192), ByBackend(cpu=jnp.float32, accelerator=jnp.bfloat16)
_WORDS, _WIDTH = 16_000, 128
_HEAD, _LAYERS, _STEPS, _RATE = 64, 2, 3, 0.05

Weights = tuple[Array, list[list[Array]], Array]


def _attend(query: Array, key: Array, value: Array) -> Array:
    scores = jnp.einsum("qhd,khd->hqk", query, key) / _HEAD**0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(query), dtype=bool), scores, -jnp.inf))
    return jnp.einsum("hqk,khd->qhd", weights, value)


def _loss(weights: Weights, text: Array) -> Array:
    words, blocks, head = jax.tree.map(lambda w: w.astype(_DTYPE.now()), weights)
    x = words[text[:-1]]
    for *projections, merge, up, down in blocks:
        h = jax.nn.standardize(x)
        x += _attend(*((h @ w).reshape(len(x), -1, _HEAD) for w in projections)).reshape(x.shape) @ merge
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    logs = jax.nn.log_softmax((jax.nn.standardize(x) @ head).astype(jnp.float32))
    return -jnp.take_along_axis(logs, text[1:, None], -1).mean()


def _arguments() -> tuple[Weights, Array]:
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Array:
        return jax.device_put(rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5))

    shapes = [*[(_WIDTH, _WIDTH)] * 4, (_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH)]
    blocks = [[matrix(*shape) for shape in shapes] for _ in range(_LAYERS)]
    text = jax.device_put((rng.zipf(1.3, _TOKENS.now() + 1) % _WORDS).astype(np.int32))
    return (matrix(_WORDS, _WIDTH), blocks, matrix(_WIDTH, _WORDS)), text


def _train(name: str, loss: Callable[[Weights, Array], Array], weights: Weights, text: Array) -> list[np.ndarray]:
    """Take a few steps and say what they cost. Return the gradients of the first."""
    step, seconds, results = jax.jit(jax.value_and_grad(loss)).lower(weights, text).compile(), [], []
    for _ in range(_STEPS):
        start = time.perf_counter()
        value, gradients = jax.device_get(step(weights, text))
        seconds.append(time.perf_counter() - start)
        results.append((value, gradients))
        weights = jax.device_put(jax.tree.map(lambda w, g: np.asarray(w) - _RATE * g, weights, gradients))
    cost = f"{1e3 * statistics.median(seconds):,.0f} ms a step"
    log.info(f"  {name:<10}  loss {results[0][0]:.3f} to {results[-1][0]:.3f}, {cost}")
    return jax.tree.leaves(results[0][1])


def run() -> None:
    arguments = _arguments()
    log.info(
        f"a transformer in plain JAX, with {_TOKENS.now():,} random tokens of {_WORDS:,} words, gets one new line:"
    )
    log.info("  step = jax.jit(jax.value_and_grad(jaxops.optimize(loss)))")
    log.info("jaxops.explain(loss, weights, text) says what that changes:")
    with contextlib.redirect_stdout(io.StringIO()):
        table = str(jaxops.explain(_loss, *arguments))
    for line in table.splitlines():
        log.info(f"  {line}".rstrip())
    log.info(f"training it both ways, on {jax.default_backend()}")
    before, after = _train("as written", _loss, *arguments), _train("optimized", jaxops.optimize(_loss), *arguments)
    difference = max(abs(a - b).max() / abs(b).max() for a, b in zip(after, before, strict=True))
    log.info(f"  the gradients differ by at most {difference:.0e} of their size")
