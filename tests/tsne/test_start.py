import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.datasets import make_swiss_roll

from jaxops import tsne
from tests.tsne.support import BLOBS, assert_intact, blobs, distances, embed, slow

NO_STEPS = tsne.Schedule(early_iterations=0, iterations=0)


def fidelity(y, unrolled):
    """The rank correlation between distances in the map and along the shape."""
    return spearmanr(pdist(np.asarray(y)[:400]), pdist(unrolled[:400])).statistic


def roll(n, seed):
    x, t = make_swiss_roll(n, random_state=seed)
    return x, np.stack([(t * np.hypot(1, t) + np.arcsinh(t)) / 2, x[:, 1]], 1)


def coil(n, turns, seed):
    t = np.random.default_rng(seed).permutation(np.linspace(0, 2 * np.pi * turns, n))
    return np.pad(np.stack([np.cos(t), np.sin(t), t / 3], 1), ((0, 0), (0, 17))), t[:, None]


@pytest.mark.parametrize("sparse", [False, slow(True)])
@pytest.mark.usefixtures("stages")
def test_starts_from_the_principal_components(sparse):
    scores = np.linalg.svd(blobs() - blobs().mean(0), full_matrices=False)[0][:, :2]
    x = scipy.sparse.csr_array(BLOBS) if sparse else BLOBS
    start = np.asarray(embed(x, init="pca", schedule=NO_STEPS).embedding)
    np.testing.assert_allclose(start[:, 0].std(), 1e-4, rtol=0.01)
    assert (abs(np.corrcoef(start.T, scores.T)[[0, 1], [2, 3]]) > 0.999).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("stages")
def test_the_default_start_unrolls_a_coil(seed):
    x, along = coil(120, 2, seed)
    assert fidelity(embed(x, seed=seed, schedule=NO_STEPS).embedding, along) > 0.97


@pytest.mark.slow
def test_a_swiss_roll_does_not_tear():
    for seed in range(3):
        x, unrolled = roll(1800, seed)
        assert fidelity(tsne.embed(x, seed=seed).embedding, unrolled) > 0.93
    assert fidelity(tsne.TSNE(random_state=0).fit_transform(x), unrolled) > 0.93
    assert fidelity(tsne.embed(cdist(x, x), metric="precomputed").embedding, unrolled) > 0.93
    assert fidelity(tsne.embed(x, init="spectral").embedding, unrolled) > 0.85


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_pieces_that_do_not_touch_are_each_unrolled():
    (sheet, unrolled), (curve, along) = roll(1200, 0), coil(600, 4, 0)
    y = np.asarray(tsne.embed(np.concatenate([sheet, 5 * curve[:, :3] + 1e3])).embedding)
    assert min(fidelity(y[:1200], unrolled), fidelity(y[1200:], along)) > 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_more_separate_groups_than_cells_keep_their_arrangement():
    rng = np.random.default_rng(0)
    centers = 100 * np.stack(np.unravel_index(np.arange(360), (30, 12)), 1)
    x = np.repeat(centers, 6, 0) + rng.normal(size=(2160, 2))
    y = np.asarray(tsne.embed(x, perplexity=1.6, schedule=NO_STEPS).embedding)
    assert spearmanr(pdist(y[::6]), pdist(centers)).statistic > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("n", [120, 1800])
def test_the_spectral_start_is_the_laplacian_eigenmap(n):
    x = np.random.default_rng(0).random((n, 2)) * [1.5, 1]
    result = embed(cdist(x, x), metric="precomputed", init="spectral", schedule=NO_STEPS)
    p = result.affinities.to_scipy().toarray().astype(float)
    modes = scipy.linalg.eigh(p, np.diag(p.sum(1)), subset_by_index=(n - 3, n - 2))[1][:, ::-1]
    assert (abs(np.corrcoef(np.asarray(result.embedding).T, modes.T)[[0, 1], [2, 3]]) > 0.99).all()


@pytest.mark.slow
def test_the_spectral_start_with_groups_that_do_not_touch(fitted):
    assert_intact(embed(fitted.affinities, init="spectral").embedding)
    with pytest.warns(UserWarning, match="too high"):
        assert 0 < distances(tsne.embed([[0.0], [1.0]], init="spectral").embedding).min() < np.inf
