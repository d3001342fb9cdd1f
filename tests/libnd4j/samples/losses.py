"""Losses, normalisations and statistics."""

import functools
import itertools

import numpy as np
from scipy.special import log_softmax

from tests.libnd4j.samples._sample import Sample, normal, sigmoid, uniform


def pairwise(p, y):
    rows = (p - y).reshape(len(p), -1)
    means = [np.mean([(a - b) ** 2 for a, b in itertools.combinations(row, 2)]) for row in rows]
    return 2 * np.reshape(means, (-1, 1, 1))


def log_loss(p, y):
    return -y * np.log(p) - (1 - y) * np.log(1 - p)


# The unweighted loss, further iargs, and targs.
LOSSES = {
    "absolute_difference_loss": (lambda p, y: abs(p - y), [], []),
    "mean_sqerr_loss": (lambda p, y: (p - y) ** 2, [], []),
    "huber_loss": (lambda p, y: np.where((d := abs(p - y)) < 0.3, d**2 / 2, 0.3 * (d - 0.15)), [], [0.3]),
    "hinge_loss": (lambda p, y: np.maximum(0, 1 - (2 * y - 1) * p), [], []),
    "log_loss": (lambda p, y: -y * np.log(p + 0.01) - (1 - y) * np.log(1.01 - p), [], [0.01]),
    "log_poisson_loss": (lambda p, y: np.exp(p) - y * p + y * np.log(y) - y + np.log(2 * np.pi * y) / 2, [1], []),
    "sigm_cross_entropy_loss": (lambda p, y: log_loss(sigmoid(p), 0.8 * y + 0.1), [], [0.2]),
    "softmax_cross_entropy_loss": (lambda p, y: -((0.8 * y + 0.05) * log_softmax(p, -1)).sum(-1), [], [0.2]),
    "cosine_distance_loss": (lambda p, y: 1 - (p * y).sum(1, keepdims=True), [1], []),
    "mean_pairwssqerr_loss": (pairwise, [], []),
}


def weighted(loss, mode, p, w, y):
    e, w = np.broadcast_arrays(loss(p, y), w)
    return e * w if mode == 0 else (e * w).sum() / (1, w.sum(), np.count_nonzero(w))[mode - 1]


def standardised(x, axes, eps=0):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def local_response(x):
    sums = np.stack([(x[..., max(c - 1, 0) : c + 2] ** 2).sum(-1) for c in range(x.shape[-1])], -1)
    return x / (2 + 0.5 * sums) ** 0.75


def clipped(limit, x):
    return x * np.minimum(1, limit / np.linalg.norm(x, axis=1, keepdims=True))


def samples():
    for number, (name, (loss, iargs, targs)) in enumerate(LOSSES.items()):
        for mode in (number % 2, 2 + number // 2 % 2):
            p, y = uniform(2, 3, 4) * (9 if name == "hinge_loss" else 1), uniform(2, 3, 4)
            weights = uniform(2, *[1] * (loss(p, y).ndim - 1))
            yield Sample(name, [p, weights, y], functools.partial(weighted, loss, mode), [mode, *iargs], targs)
    name = "softmax_cross_entropy_loss_with_logits"
    yield Sample(name, [normal(3, 2), uniform(3, 2)], lambda p, y: -(y * log_softmax(p, 0)).sum(0), [0])
    yield Sample(f"sparse_{name}", [[2, 0], normal(2, 3)], lambda y, p: -log_softmax(p, 1)[[0, 1], y])
    yield Sample(
        "weighted_cross_entropy_with_logits",
        [uniform(2, 3), normal(2, 3), uniform(3)],
        lambda y, p, w: -w * y * np.log(sigmoid(p)) - (1 - y) * np.log(sigmoid(-p)),
    )

    x, channels = normal(2, 3, 2, 4), [(0, 2, 3), (3, 1, 1)]
    yield Sample(
        "fused_batch_norm",
        [x, *normal(2, 3)],
        lambda x, g, b: [
            standardised(x, channels[0], 1e-3) * g.reshape(channels[1]) + b.reshape(channels[1]),
            x.mean(channels[0]),
            x.var(channels[0], ddof=1),
        ],
        [1, 1],
    )
    yield Sample(
        "fused_batch_norm",
        [x, *uniform(4, 4)],
        lambda x, g, b, m, v: [(x - m) / np.sqrt(v + 1.001e-5) * g + b, 0 * m, 0 * m],
        [0, 0],
        [0],
    )
    yield Sample("standardize", [x, [1, -1]], lambda x, _: standardised(x, (1, 3)))
    yield Sample("lrn", [x], local_response, [1], [2, 0.5, 0.75])
    rows = normal(3, 4) * [[0.1], [3], [9]]
    yield Sample("clipbynorm", [rows], functools.partial(clipped, 2), [1], [2])
    yield Sample("clipbyavgnorm", [rows], functools.partial(clipped, 2), [1], [0.5])
    yield Sample("moments", [rows, [0]], lambda x, _: [f(x, 1, keepdims=True) for f in (np.mean, np.var)], [1], [1])
    yield Sample("sufficient_statistics", [rows, [1]], lambda x, _: [4, x.sum(1), (x**2).sum(1), 7], t=[7])
    yield Sample(
        "normalize_moments", [4.0, rows.sum(1), (rows**2).sum(1)], lambda *_: [rows.mean(1) + 7, rows.var(1)], t=[7]
    )
    yield Sample("reduce_dot", [rows, normal(3, 4), [0]], lambda x, y, _: (x * y).sum(0), at=2)
    yield Sample("top_k", [rows], lambda x: [-np.sort(-x)[:, :2], np.argsort(-x)[:, :2]], [2])
    yield Sample("top_k", [[1.0, 7, 0, 9], 3], lambda *_: [np.array([1, 7, 9]), np.array([0, 1, 3])], b=[False])
    yield Sample("nth_element", [rows, 1], lambda x, _: np.sort(x)[:, -2], [1])
