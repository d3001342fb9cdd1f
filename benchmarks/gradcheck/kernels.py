"""How small an error `reference=` finds in a bfloat16 Pallas kernel.

    python -m benchmarks.gradcheck.kernels [--seeds 10]

Each kernel runs in interpret mode, reads and writes bfloat16, and computes in float32. Its gradient kernel is scaled by
a factor, of which 1 is the correct rule.
"""

import argparse
import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import check_gradients

COLUMNS = [(1, None), (1.02, None), (1.05, None), (1.1, None), (1, 0.005), (1.02, 0.005)]  # the factor and rtol


def attention(qkv, rounded=lambda weights: weights):
    query, key, value = qkv
    return rounded(jax.nn.softmax(query @ key.T / query.shape[-1] ** 0.5)) @ value


def rounding_attention(qkv):
    """As in flash attention, the weights are rounded before the second product."""
    return attention(qkv, lambda weights: weights.astype(jnp.bfloat16).astype(weights.dtype))


# The title, the kernel's body, the reference, and the input's shape.
KERNELS = [
    ("SiLU", jax.nn.silu, jax.nn.silu, (256, 256)),
    ("softmax", jax.nn.softmax, jax.nn.softmax, (16, 128)),
    ("layer normalization", jax.nn.standardize, jax.nn.standardize, (16, 128)),
    ("attention", rounding_attention, attention, (3, 64, 32)),
]


def pallas(f):
    """`f` as a kernel that reads and writes its arguments' dtype, and computes in float32."""

    def kernel(*refs):
        refs[-1][...] = f(*(ref[...].astype(jnp.float32) for ref in refs[:-1])).astype(refs[-1].dtype)

    def call(*arrays):
        result = jax.ShapeDtypeStruct(jax.eval_shape(f, *arrays).shape, arrays[0].dtype)
        return pl.pallas_call(kernel, result, interpret=True)(*arrays)

    return call


def verdicts(body, reference, shape, seeds, factor, rtol) -> str:
    kernel = with_rule(pallas(body), pallas(lambda x, grad: factor * jax.vjp(body, x)[1](grad)[0]))
    found = collections.Counter()
    for seed in range(seeds):
        x = jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.bfloat16)
        found[check_gradients(kernel, x, reference=reference, seed=seed, rtol=rtol).status] += 1
    return ", ".join(f"{count} {status}" for status, count in found.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    titles = [(f"{k - 1:.0%} off" if k != 1 else "Correct") + (f", `{rtol=}`" if rtol else "") for k, rtol in COLUMNS]
    print(f"| Kernel | {' | '.join(titles)} |\n|---|{'---|' * len(COLUMNS)}")
    for title, body, reference, shape in KERNELS:
        cells = [verdicts(body, reference, shape, seeds, *column) for column in COLUMNS]
        print(f"| {title}, {' x '.join(map(str, shape))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
