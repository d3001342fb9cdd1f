import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import entr

from jaxops import tsne
from jaxops.tsne._affinities import calibration
from tests.tsne.support import BLOBS, distances, joint

D = distances(BLOBS)
NEAR = D.argsort(1)[:, :30]
NEAR_D = np.take_along_axis(D, NEAR, 1)
SQUARE = np.where(np.inf > D, D, 0)
WANT = joint(D, 10, 30)


@pytest.fixture
def conditional(stages):
    return calibration.conditional if stages == "NumPy" else jax.jit(calibration.conditional, static_argnums=(1, 2))


def dense(*args, **options):
    return tsne.affinities(*args, **options).to_scipy().toarray()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.usefixtures("stages")
def test_match_a_dense_reference(metric):
    np.testing.assert_allclose(dense(BLOBS, 10, metric=metric), joint(distances(BLOBS, metric), 10, 30), atol=2e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_several_perplexities_are_averaged():
    np.testing.assert_allclose(dense(BLOBS, [3, 10]), (joint(D, 3, 30) + WANT) / 2, atol=2e-7)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        pytest.param(SQUARE, {"metric": "precomputed"}, id="dense"),
        pytest.param(SQUARE * 1e200, {"metric": "precomputed"}, id="beyond float32"),
        pytest.param(scipy.sparse.csr_matrix(SQUARE + np.eye(120)), {"metric": "precomputed"}, id="sparse"),
        pytest.param(tsne.Neighbors(NEAR, NEAR_D), {}, id="graph"),
        pytest.param((NEAR[:, ::-1], NEAR_D[:, ::-1]), {}, id="unsorted pair"),
        pytest.param(BLOBS, {"neighbors": NEAR}, id="fixed neighbours"),
    ],
)
@pytest.mark.usefixtures("stages")
def test_precomputed_input_gives_the_same(x, options):
    np.testing.assert_allclose(dense(x, 10, **options), WANT, atol=2e-7)


@pytest.mark.usefixtures("stages")
def test_a_ragged_graph_with_loops_like_scanpys():
    lengths = np.random.default_rng(0).integers(15, 31, 120)
    lengths[0] = 30
    ragged = [row[:length] for row, length in zip(NEAR, lengths, strict=True)]
    graph = scipy.sparse.lil_array((120, 120))
    for row, near in enumerate(ragged):
        graph[row, near], graph[row, row] = D[row, near], 1e-9
    np.testing.assert_allclose(dense(graph, 10, metric="precomputed"), joint(D, 10, indices=ragged), atol=2e-7)


def test_from_a_matrix_of_similarities():
    matrix = np.random.default_rng(0).random((6, 6))
    want = (matrix + matrix.T) * (1 - np.eye(6))
    np.testing.assert_allclose(tsne.Affinities.from_matrix(matrix).to_scipy().toarray(), want / want.sum(), rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_every_row_reaches_its_perplexity(conditional, seed):
    rng = np.random.default_rng(seed)
    concentrated = np.sort(distances(rng.normal(size=(200, 768))))[:, :90] ** 2
    wild = np.exp(rng.normal(size=(200, 90)) * rng.uniform(0.01, 8, (200, 1)))
    for spreads in (concentrated, wild):
        p = np.asarray(conditional(np.float32(spreads), 1, (30.0,)), np.float64)
        np.testing.assert_allclose(np.exp(entr(p).sum(1)), 30, rtol=1e-3)


def test_unreachable_perplexities_give_the_nearest_distribution(conditional):
    spreads = np.float32([[0, 0, 0, 1], [2, 2, 2, 2], [1, 5, np.inf, np.inf], [np.inf] * 4])
    want = [[1 / 3, 1 / 3, 1 / 3, 0], [0.25] * 4, [0.5, 0.5, 0, 0], [0] * 4]
    np.testing.assert_allclose(conditional(spreads, 1, (2.5,)), want, atol=1e-6)


@pytest.mark.usefixtures("stages")
def test_duplicates_make_no_loops():
    p = dense(np.repeat(BLOBS[:3], 40, 0), 10)
    assert not p.diagonal().any()
    np.testing.assert_allclose(p.reshape(3, 40, 3, 40).sum((1, 3)), np.eye(3) / 3, atol=1e-6)


def test_too_high_a_perplexity_for_a_graph_is_lowered():
    with pytest.warns(UserWarning, match="perplexity 50 is too high for 30 neighbours; using 10") as caught:
        np.testing.assert_allclose(dense((NEAR, NEAR_D), 50), WANT, atol=2e-7)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (BLOBS, {"metric": "precomputed"}, "a square matrix"),
        (-SQUARE, {"metric": "precomputed"}, "0 or more, got .* at row 0, column 1"),
        ((NEAR + 1, NEAR_D), {}, "row numbers below 120"),
        ((NEAR, NEAR_D * np.nan), {}, "distances must be 0 or more, got nan"),
        ((NEAR, NEAR_D[:, 1:]), {}, r"distances must have shape \(120, 30\)"),
        ((0 * NEAR - 1, NEAR_D), {}, "must have an edge"),
        (BLOBS, {"neighbors": NEAR[1:]}, "a row for each row of x"),
    ],
)
def test_bad_graphs_are_refused(x, options, message):
    with pytest.raises(ValueError, match=message):
        tsne.affinities(x, 10, **options)
