"""Distances and similarities."""

import math
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, fixed, normal, op, times
from benchmarks.cases.indexed import WIDTH
from benchmarks.libraries import functional, torch

_METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine")


def plain_cosine(x, y):
    return (x * y).sum(-1) / (jnp.linalg.norm(x, axis=-1) * jnp.linalg.norm(y, axis=-1))


def broadcast(x, y, metric="euclidean"):
    if metric == "cosine":
        return 1 - plain_cosine(x[:, None], y)
    total = (abs if metric == "manhattan" else jnp.square)(x[:, None] - y).sum(-1)
    return jnp.sqrt(total) if metric == "euclidean" else total


def peer(x, y, metric="euclidean"):
    if metric == "cosine":
        return 1 - functional().normalize(x) @ functional().normalize(y).T
    distances = torch().cdist(x, y, 1 if metric == "manhattan" else 2)
    return distances.square() if metric == "sqeuclidean" else distances


def _pairs(rng, elements, **options):
    """The differences of all the pairs would have that many elements."""
    return normal(rng, 2, math.isqrt(elements // WIDTH), WIDTH), options


def _distances(metric: str, points: int, width: int, spread: float = 0) -> Case:
    """With a `spread`, the points lie in two clusters that far apart."""
    return fixed(
        f"pairwise_distances, {metric}, {times(points, points, width)}" + (", clustered" if spread else ""),
        "distance",
        lambda rng: normal(rng, 2, points, width) + np.float32(spread * rng.integers(0, 2, (2, points, 1))),
        *(partial(form, metric=metric) for form in (jaxops.pairwise_distances, broadcast, peer)),
    )


def cases() -> Iterator[Case]:
    for metric in _METRICS:
        yield op(f"pairwise_distances, {metric}", partial(_pairs, metric=metric), broadcast, peer)
    yield op(
        "cosine_similarity",
        lambda rng, elements: (normal(rng, 2, *[math.isqrt(elements)] * 2), {}),
        plain_cosine,
        lambda x, y: functional().cosine_similarity(x, y),
    )
    yield from (_distances(metric, 1024, 64) for metric in _METRICS)
    yield from (_distances("euclidean", *sizes) for sizes in [(1024, 64, 1000), (512, 768), (2048, 3)])
