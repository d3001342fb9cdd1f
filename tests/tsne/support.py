"""Data and dense float64 references for the t-SNE tests.

Every new shape costs seconds of compilation, so most tests use `BLOBS` at perplexity 10.
"""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import entr, softmax

from jaxops import tsne

LABELS = np.repeat(np.arange(3), 40)
TUNINGS = ["cpu", "accelerator"]


def slow(*values, **options):
    """A case of a parametrised test that compiles programs which no other test shares."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def blobs(seed=0):
    """Three unit Gaussians of 40 rows in 20 dimensions, with centres 10 apart."""
    return np.random.default_rng(seed).normal(size=(120, 20)) + 10 / np.sqrt(2) * np.eye(20)[LABELS]


BLOBS = blobs().astype(np.float32)
NEW = blobs(1).astype(np.float32)


def embed(x=BLOBS, **options):
    return tsne.embed(x, **{"perplexity": 10} | options)


def clumps(n, dimensions, scale, seed=0):
    """Points in 12 clumps, which serve as data and as maps."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(-1, 1, (12, dimensions))
    return (scale * (centers[rng.integers(12, size=n)] + 0.1 * rng.normal(size=(n, dimensions)))).astype(np.float32)


def distances(x, metric="euclidean"):
    """All pairs, with inf on the diagonal."""
    d = cdist(x, x, {"manhattan": "cityblock"}.get(metric, metric))
    np.fill_diagonal(d, np.inf)
    return d


def assert_intact(y, labels=LABELS):
    y = np.asarray(y)
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(labels[distances(y).argmin(1)], labels)


def assert_placed(result, placed):
    np.testing.assert_array_equal(LABELS[cdist(placed, result.embedding).argmin(1)], LABELS)


def conditional(d, perplexity):
    gaps = d**2 - (d**2).min()
    gaps /= gaps.max()
    log_beta = brentq(lambda b: entr(softmax(-np.exp(b) * gaps)).sum() - np.log(perplexity), -10, 30, xtol=1e-13)
    return softmax(-np.exp(log_beta) * gaps)


def joint(d, perplexity, k=None, indices=None):
    p = np.zeros_like(d)
    for row, near in enumerate(d.argsort(1)[:, :k] if indices is None else indices):
        p[row, near] = conditional(d[row, near], perplexity)
    return (p + p.T) / (2 * len(p))


def repulsion(y, dof=1.0):
    y = np.asarray(y, np.float64)
    base = 1 / (1 + distances(y) ** 2 / dof)
    push = base ** (dof + 1)
    return (base**dof).sum(), push.sum(1)[:, None] * y - push @ y


def divergence(p, y, dof=1.0):
    w = (1 + distances(np.asarray(y, np.float64)) ** 2 / dof) ** -dof
    return (p[p > 0] * np.log(p[p > 0] / w[p > 0] * w.sum())).sum()


def slope(f, x, direction, step=1e-6):
    """The derivative of `f` along `direction`, by central differences in float64."""
    x = np.asarray(x, np.float64)
    return (np.asarray(f(x + step * direction)) - np.asarray(f(x - step * direction))) / (2 * step)


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want)


def kept(y, x=BLOBS):
    """The share of each row's 10 nearest neighbours that the map keeps. It is 0.5 in a sound map of the blobs."""
    ours, true = (distances(np.asarray(a, np.float64)).argsort(1)[:, :10] for a in (y, x))
    return (true[:, :, None] == ours[:, None]).any(-1).mean(1)


def descent(p, y, velocity, gains, *, exaggeration, momentum, steps):
    """Iterations of the main phase at the automatic rate."""
    y, n = np.asarray(y, np.float64), len(y)
    for _ in range(steps):
        z, push = repulsion(y)
        pull = p / (1 + distances(y) ** 2)
        gradient = 4 * (exaggeration * (pull.sum(1)[:, None] * y - pull @ y) - push / z)
        gains = np.maximum(np.where(np.sign(gradient) != np.sign(velocity), gains + 0.2, gains * 0.8), 0.01)
        velocity = (
            momentum * velocity - n / (2 * exaggeration) / np.maximum(n * p.sum(1), 0.5)[:, None] * gains * gradient
        )
        longest = min(2, 0.2 * (np.sqrt((y * y).mean()) + 0.1))
        velocity /= np.maximum(np.linalg.norm(velocity, axis=1, keepdims=True) / longest, 1)
        y = y + velocity - (y + velocity).mean(0)
    return y
