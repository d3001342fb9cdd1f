"""Attention with the caller's own patterns, and over a cache."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, times

attend = jaxops.dot_product_attention
BUCKETS, BLOCK = 32, 512


def alibi(score, batch, head, query, key):
    return score - jnp.exp2(-1.0 - head) * abs(query - key)


def t5_bucket(distance):
    """Each direction has half of the buckets: first exact ones, then wider ones up to 128 (Raffel et al., 2020)."""
    exact, size = BUCKETS // 4, abs(distance)
    far = exact + (jnp.log(jnp.maximum(size, 1) / exact) / np.log(128 / exact) * exact).astype(jnp.int32)
    return jnp.where(size < exact, size, jnp.minimum(far, 2 * exact - 1)) + 2 * exact * (distance > 0)


def _with_t5(query, key, value, table):
    last = query.shape[1] - 1
    bias = table[t5_bucket(jnp.arange(-last, last + 1))].T
    return attend(query, key, value, score_mod=lambda score, b, h, q, k: score + bias[h, k - q + last])


def _patterns(length: int, heads: int = 2) -> Iterator[Case]:
    """Each stands beside the same op with no function."""

    def case(label, ours, *, is_causal=False, table=False):
        def arrays(rng):
            return [*normal(rng, 3, 1, length, heads, 64), *[normal(rng, BUCKETS, heads)] * table]

        def plain(query, key, value, *_):
            return attend(query, key, value, is_causal=is_causal)

        title = f"{label}, beside {'`is_causal`' if is_causal else 'no mask'}, {times(1, length, heads, 64)}"
        return fixed(title, "pattern", arrays, ours, plain, tolerance=None)

    def masked(mask_mod):
        return partial(attend, mask_mod=mask_mod)

    yield case("causal `mask_mod`", masked(lambda b, h, q, k: k <= q), is_causal=True)
    yield case("prefix LM", masked(lambda b, h, q, k: (k <= q) | (k < length // 8)), is_causal=True)
    yield case("an eighth of the blocks", masked(lambda b, h, q, k: (3 * (q // BLOCK) + k // BLOCK) % 8 == 0))
    yield case("ALiBi", partial(attend, score_mod=alibi))
    yield case("T5's learnt bias", _with_t5, table=True)


def by_einsum(query, key, value, offset):
    """The heads that share a key head are rows of one product."""
    batch, queries, _, features = query.shape
    rows = query.reshape(batch, queries, key.shape[2], -1, features) * features**-0.5
    scores = jnp.einsum("btkgh,bskh->bkgts", rows, key.astype(query.dtype), preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.arange(key.shape[1]) <= offset + jnp.arange(queries)[:, None], scores, -1e30)
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    weights = (terms / terms.sum(-1, keepdims=True)).astype(query.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value.astype(query.dtype)).reshape(query.shape)


def _decoding(batch, size, heads, key_heads, filled=None, cache="float32", dtype="float32", features=64) -> Case:
    def arrays(rng):
        query = normal(rng, batch, 1, heads, features).astype(jnp.dtype(dtype))
        stored = normal(rng, 2, batch, size, key_heads, features).astype(jnp.dtype(cache))
        return [query, *stored, np.int32((filled or size) - 1)]

    def ours(query, key, value, offset):
        return attend(query, key, value, is_causal=True, query_offset=offset)

    title = f"{heads} heads, cache of {times(batch, size, key_heads, features)}"
    title += f", {filled:,} filled" if filled else ""
    return fixed(title + f", {cache}" * (cache != "float32"), "decoding", arrays, ours, by_einsum, tolerance=5e-2)


def cases() -> Iterator[Case]:
    yield from (*_patterns(2048, 4), *_patterns(16_384, 1))
    yield from (_decoding(1, 256, 9, 3), _decoding(1, 2048, 9, 3), _decoding(8, 4096, 8, 8))
    yield from (_decoding(4, 8192, 32, 8, features=128), _decoding(1, 8192, 9, 3, 300), _decoding(8, 4096, 8, 8, 300))
    yield _decoding(8, 4096, 16, 4, cache="bfloat16", dtype="bfloat16")
    yield from (_decoding(8, 4096, 16, 4, cache=cache) for cache in ("float16", "float8_e4m3fn"))
