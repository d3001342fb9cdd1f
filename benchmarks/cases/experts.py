"""Mixtures of experts, and the grouped product."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from jax import lax

import jaxops
from benchmarks.case import Case, fixed, matrix, normal, op, times
from benchmarks.libraries import torch
from benchmarks.plain import experts as plain


def _matrices(rng, count, width, hidden):
    return [matrix(rng, count, width, hidden), matrix(rng, count, width, hidden), matrix(rng, count, hidden, width)]


def _peer_mixture(x, experts, weights, gate, up, down):
    """A loop over the experts, as in Hugging Face's models."""
    y = torch().zeros_like(x)
    for e, (of_gate, of_up, of_down) in enumerate(zip(gate, up, down, strict=True)):
        tokens, places = torch().where(experts == e)
        rows = x[tokens]
        hidden = torch().nn.functional.silu(rows @ of_gate) * (rows @ of_up)
        y = y.index_add(0, tokens, (hidden @ of_down) * weights[tokens, places, None])
    return y


def _peer_product(x, w, sizes):
    return torch().cat([rows @ own for rows, own in zip(x.split(sizes.tolist()), w, strict=True)])


def _ops() -> Iterator[Case]:
    """Both have 8 experts of width 128."""

    def grouped(rng, elements):
        rows = max(elements // 1024, 8)
        sizes = np.diff(rows * np.array([0, 1, 3, 4, 8, 9, 12, 14, 16]) // 16).astype(np.int32)
        return [normal(rng, rows, 128), matrix(rng, 8, 128, 128), sizes], {}

    def mixture(rng, elements):
        tokens = max(elements // 2048, 8)
        routing = rng.integers(0, 8, (tokens, 2), np.int32), rng.random((tokens, 2), np.float32)
        return [normal(rng, tokens, 128), *routing, *_matrices(rng, 8, 128, 256)], {}

    yield op("grouped_matmul", grouped, lax.ragged_dot, _peer_product)
    yield op("mixture_of_experts", mixture, plain.ragged, _peer_mixture)


def _routed(rng, tokens, width, hidden, count, top, skew=0.0):
    """Each token takes its best scores. `skew` is the deviation of a term that all tokens share for an expert."""
    scores = normal(rng, tokens, count) + np.float32(skew) * normal(rng, count)
    experts = np.argsort(-scores)[:, :top].astype(np.int32)
    weights = np.exp(np.take_along_axis(scores, experts, 1))
    weights /= weights.sum(1, keepdims=True)
    return [normal(rng, tokens, width), experts, weights, *_matrices(rng, count, width, hidden)]


def _mixture(tokens, hidden, count, top, *, skew=0.0, blocks=(64, 128), ragged=True) -> Case:
    title = f"mixture_of_experts, top {top} of {count}, {times(tokens, 256, hidden)}" + ", skewed" * bool(skew)
    arrays = partial(_routed, tokens=tokens, width=256, hidden=hidden, count=count, top=top, skew=skew)
    tuned = [partial(plain.padded, block=block) for block in blocks]
    return fixed(title, "experts", arrays, jaxops.mixture_of_experts, plain.ragged if ragged else None, tuned=tuned)


def _product(rows, width, columns, count) -> Case:
    def arrays(rng):
        sizes = rng.multinomial(rows, rng.dirichlet(np.full(count, 4))).astype(np.int32)
        return [normal(rng, rows, width), matrix(rng, count, width, columns), sizes]

    title = f"grouped_matmul, {count} groups, {times(rows, width, columns)}"
    tuned = [partial(plain.padded_product, block=block) for block in (64, 128)]
    return fixed(title, "experts", arrays, jaxops.grouped_matmul, lax.ragged_dot, tuned=tuned)


def _one_token(hidden, count, top) -> Case:
    arrays = partial(_routed, tokens=1, width=256, hidden=hidden, count=count, top=top)
    title = f"mixture_of_experts, top {top} of {count}, {times(256, hidden)}"
    return fixed(title, "one-token", arrays, jaxops.mixture_of_experts, plain.gathered)


def cases() -> Iterator[Case]:
    yield from _ops()
    yield from (_mixture(2048, 512, 16, 2, skew=skew) for skew in (0.0, 0.5))
    yield _mixture(20_480, 512, 16, 2, blocks=(256, 512), ragged=False)
    yield _mixture(2048, 128, 64, 8, skew=0.3, ragged=False)
    yield _product(4096, 256, 512, 16)
    yield from (_one_token(512, 16, 2), _one_token(128, 64, 8))
