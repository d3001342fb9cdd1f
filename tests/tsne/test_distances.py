"""Distances as people really pass them."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist, pdist
from sklearn.neighbors import kneighbors_graph

from jaxops import tsne
from tests.tsne.support import BLOBS, LABELS, assert_intact, blobs, clumps, distances, embed, joint, slow

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
D = cdist(BLOBS, BLOBS)
SAME = LABELS[:, None] == LABELS


def dense(x, perplexity=10):
    return tsne.affinities(x, perplexity, metric="precomputed").to_scipy().toarray()


def as_lists(d):
    near = d.argsort(1)[:, 1:46]
    return near, np.take_along_axis(d, near, 1)


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, as_lists, jnp.asarray])
def test_a_huge_distance_means_far(form):
    want = joint(distances(BLOBS), 15, indices=np.where(SAME, distances(BLOBS), np.inf).argsort(1)[:, :39])
    for far in (1e3, 1e20, 1e30, 1e38 if form is jnp.asarray else np.finfo(float).max):
        np.testing.assert_allclose(dense(form(np.where(SAME, D, far)), 15), want, atol=2e-7)


def test_one_row_at_the_largest_float():
    d = D.copy()
    d[0, 1:] = d[1:, 0] = np.finfo(float).max
    assert_intact(embed(d, metric="precomputed").embedding[1:], LABELS[1:])


@pytest.mark.parametrize(
    "x",
    [np.triu(D), np.tril(D), scipy.sparse.csr_array(np.triu(D)), pdist(BLOBS)],
    ids=["upper", "lower", "sparse", "pdist"],
)
def test_one_triangle_is_mirrored(x):
    np.testing.assert_allclose(dense(x), joint(distances(BLOBS), 10, 30), atol=2e-7)


def test_a_vector_that_is_no_triangle():
    with pytest.raises(ValueError, match="squareform"):
        dense(pdist(BLOBS)[1:])


@pytest.mark.parametrize(
    "x",
    [1 / (1 + D), np.exp(-(D**2) / 20) * (1 - np.eye(120)), scipy.sparse.csr_array(np.where(D < 8, 1 / (1 + D), 0))],
    ids=["dense", "no diagonal", "sparse"],
)
@pytest.mark.slow
def test_similarities_are_noticed(x):
    with pytest.warns(UserWarning, match=r"Affinities\.from_matrix"):
        dense(x, 5 if scipy.sparse.issparse(x) else 10)


def test_similarities_below_zero_are_refused_with_the_same_advice():
    with pytest.raises(ValueError, match=r"0 or more, got -.*Affinities\.from_matrix"):
        dense(np.corrcoef(BLOBS))


@pytest.mark.parametrize("seed", range(4))
def test_distances_are_not_taken_for_similarities(seed):
    rng = np.random.default_rng(seed)
    for x in (
        rng.normal(size=(120, 300)),
        rng.standard_cauchy((120, 3)),
        rng.random((120, 40)) < 0.3,
        clumps(120, 2, 1),
    ):
        for metric in ("euclidean", "cosine", "cityblock"):
            with warnings.catch_warnings(action="error"):
                assert dense(cdist(x, x, metric) + 1e9 * (seed % 2) * np.eye(120)).sum() == pytest.approx(1)


def test_rounding_below_zero_is_zero():
    unit = BLOBS / np.linalg.norm(BLOBS, axis=1, keepdims=True)
    d = 1 - unit @ unit.T - 1e-7 * np.eye(120, dtype=np.float32)
    assert d.min() < 0
    np.testing.assert_allclose(dense(d), joint(distances(BLOBS, "cosine"), 10, 30), atol=1e-6)
    with pytest.raises(ValueError, match="0 or more"):
        dense(1e-9 * (D - 1))


@pytest.mark.parametrize("schedule", [None, tsne.Schedule(early_exaggeration=12, momentum=0.96, inflation=0)])
def test_a_row_without_edges_is_named_and_stays_near(schedule):
    graph = kneighbors_graph(BLOBS, 30, mode="distance").tolil()
    graph[5], graph[:, 5] = 0, 0
    with pytest.warns(UserWarning, match="row 5 of x has no neighbour"):
        y = np.asarray(embed(graph, metric="precomputed", schedule=schedule).embedding)
    radii = np.linalg.norm(y, axis=1)
    assert radii[5] < 1.2 * np.delete(radii, 5).max()


@pytest.mark.parametrize("form", [np.asarray, slow(scipy.sparse.csr_array)])
def test_a_group_too_far_for_float32_is_named(form):
    with pytest.warns(UserWarning, match=r"row (8|9|10|11)\d of x and its neighbours .* float32"):
        tsne.affinities(form(blobs() + 1e8 * (LABELS == 2)[:, None]), 10)
    tsne.affinities(form(blobs() + 1e5 * (LABELS == 2)[:, None]), 10)
