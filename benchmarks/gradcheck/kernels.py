"""The smallest fault that the checker finds in a half-precision rule, and its false alarms.

    python -m benchmarks.gradcheck.kernels [--seeds 2] [--dtype float16] [--plain] [--only REGEX]

Each layer has a hand-written rule, the sum of a main term and a second one. It runs as a Pallas kernel in interpret
mode that rounds its intermediates to half precision, against a `reference`; or with `--plain`, as an ordinary
`custom_vjp` in half-precision arithmetic, without one.
"""

import argparse
import collections
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import GradientReport, check_gradients

ROWS, HEAD = 4, 24
SIZES = (0.005, 0.007, 0.01, 0.02, 0.05)  # of a fault


def same(x):
    return x


def mean(x):
    return x.mean(-1, keepdims=True)


def rms_norm(x):
    return x * jax.lax.rsqrt(mean(x * x) + 1e-6)


def rms_norm_terms(x, grad, stored):
    scale = stored(jax.lax.rsqrt(stored(mean(x * x)) + 1e-6))
    y = stored(x * scale)
    return scale * grad, -scale * y * stored(mean(grad * y))


def layer_norm(x):
    return rms_norm(x - mean(x))


def layer_norm_terms(x, grad, stored):
    centred = stored(x - stored(mean(x)))
    scale = stored(jax.lax.rsqrt(mean(centred * centred) + 1e-6))
    return sum(rms_norm_terms(centred, grad, stored)), -scale * stored(mean(grad))


def softmax_terms(x, grad, stored):
    y = stored(jax.nn.softmax(x))
    return y * grad, -y * stored((y * grad).sum(-1, keepdims=True))


def labels(x):
    return jnp.eye(*x.shape, dtype=x.dtype)


def cross_entropy(x):
    return -(jax.nn.log_softmax(x) * labels(x)).sum(-1, keepdims=True)


def cross_entropy_terms(x, grad, stored):
    weights = stored(jnp.exp(x - x.max(-1, keepdims=True)))
    return -grad * labels(x), grad * stored(weights / stored(weights.sum(-1, keepdims=True)))


def silu_terms(x, grad, stored):
    gate = stored(jax.nn.sigmoid(x))
    return grad * gate, grad * stored(x * gate) * (1 - gate)


def gelu_terms(x, grad, stored):
    c, a = (2 / np.pi) ** 0.5, 0.044715
    t = stored(jnp.tanh(stored(c * (x + a * x**3))))
    return grad * (1 + t) / 2, grad * x * (1 - t * t) * (c / 2) * (1 + 3 * a * x**2)


def attention(qkv):
    query, key, value = qkv
    return jax.nn.softmax(query @ key.T * query.shape[-1] ** -0.5) @ value


def attention_terms(qkv, grad, stored):
    """As in flash attention, the weights and their gradient are rounded before each product."""
    (query, key, value), scale = qkv, qkv.shape[-1] ** -0.5
    weights = jax.nn.softmax(query @ key.T * scale)
    delta = (grad * stored(stored(weights) @ value)).sum(-1, keepdims=True)
    first, second = stored(weights * (grad @ value.T) * scale), stored(-weights * delta * scale)
    main = jnp.stack([first @ key, first.T @ query, stored(weights).T @ grad])
    return main, jnp.stack([second @ key, second.T @ query, 0 * grad])


@dataclass(frozen=True)
class Layer:
    """`terms(x, grad, stored)` add up to the gradient of `f`, and pass what a kernel might keep through `stored`."""

    f: Callable
    terms: Callable
    widths: tuple[int, ...] = (64, 1000, 32_000)
    shape: Callable[[int], tuple[int, ...]] = lambda width: (ROWS, width)


LAYERS = {
    "RMS norm": Layer(rms_norm, rms_norm_terms),
    "layer norm": Layer(layer_norm, layer_norm_terms),
    "softmax": Layer(jax.nn.softmax, softmax_terms),
    "cross-entropy": Layer(cross_entropy, cross_entropy_terms),
    "SiLU": Layer(jax.nn.silu, silu_terms),
    "GELU": Layer(jax.nn.gelu, gelu_terms),
    "attention": Layer(attention, attention_terms, (16, 64, 256), lambda width: (3, width, HEAD)),
}


def right(main, second):
    return main + second


def scaled(size, main, second):
    return (1 + size) * (main + second)


def one_row_scaled(size, main, second):
    row = jax.lax.broadcasted_iota(jnp.int32, main.shape, main.ndim - 2)
    return jnp.where(row == 1, 1 + size, 1) * (main + second)


def without_second(main, second):
    return main


def pallas(f):
    """`f` as a kernel that reads and writes its arguments' dtype, and computes in float32."""

    def kernel(*refs):
        refs[-1][...] = f(*(ref[...].astype(jnp.float32) for ref in refs[:-1])).astype(refs[-1].dtype)

    def call(*arrays):
        result = jax.ShapeDtypeStruct(jax.eval_shape(f, *arrays).shape, arrays[0].dtype)
        return pl.pallas_call(kernel, result, interpret=True)(*arrays)

    return call


def check(
    layer: Layer, width: int, rule=right, *, seed=0, dtype=jnp.bfloat16, rounds=False, plain=False, scale=1, **options
) -> GradientReport:
    """Checks a layer whose terms `rule` joins. With `rounds`, the rule keeps its intermediates in `dtype`."""
    info = jnp.finfo(dtype)
    # XLA may leave out a cast and its reverse, but not this. It has no subnormal numbers, so the exponent stays wide.
    stored = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=info.nmant) if rounds else same
    wrap = same if plain else pallas
    f = with_rule(wrap(layer.f), wrap(lambda x, grad: rule(*layer.terms(x, grad, stored)).astype(x.dtype)))
    x = jnp.asarray(scale * np.random.default_rng(seed).normal(size=layer.shape(width)), dtype)
    return check_gradients(f, x, seed=seed, **({} if plain else {"reference": layer.f}) | options)


def row(layer: Layer, seeds: int, **how) -> list[str]:
    def verdicts(rule):
        jax.clear_caches()
        return (check(layer, width, rule, seed=seed, **how).status for width in layer.widths for seed in range(seeds))

    def counted(rule) -> str:
        return ", ".join(f"{count} {status}" for status, count in collections.Counter(verdicts(rule)).most_common())

    def smallest(fault) -> str:
        caught = (size for size in SIZES if all(status == "fail" for status in verdicts(partial(fault, size))))
        return f"{100 * size:g}%" if (size := next(caught, None)) else f"over {SIZES[-1]:.0%}"

    return [counted(right), smallest(scaled), smallest(one_row_scaled), counted(without_second)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--only", default="", help="check only the layers whose names match")
    options = parser.parse_args()
    print("| Layer | Right rule | Smallest factor | The same in one row | Term left out |\n|---|---|---:|---:|---|")
    how = {"dtype": jnp.dtype(options.dtype), "rounds": not options.plain, "plain": options.plain}
    for title, layer in LAYERS.items():
        if re.search(options.only, title):
            print(f"| {title} | {' | '.join(row(layer, options.seeds, **how))} |", flush=True)


if __name__ == "__main__":
    main()
