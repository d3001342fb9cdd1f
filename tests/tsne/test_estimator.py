import inspect

import jax
import numpy as np
import pytest
import sklearn.manifold
from scipy.spatial.distance import pdist, squareform
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxops.tsne import TSNE
from tests.tsne.support import BLOBS, LABELS, assert_intact, blobs, distances, divergence, joint


@pytest.fixture
def unoptimised():
    """scikit-learn's checks are about the interface, and compile for a dozen shapes of tiny table."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable", "unoptimised")
@pytest.mark.filterwarnings("ignore:embed. perplexity")
@parametrize_with_checks([TSNE(perplexity=2, max_iter=20)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_takes_every_argument_of_scikit_learns():
    theirs = list(inspect.signature(sklearn.manifold.TSNE).parameters)
    assert list(inspect.signature(TSNE).parameters) == [*theirs, "exaggeration", "dof"]


@pytest.mark.parametrize("metric", ["l2", pytest.param("chebyshev", marks=pytest.mark.slow)])
def test_in_a_pipeline(metric):
    model = make_pipeline(
        StandardScaler(with_std=False), TSNE(perplexity=10, metric=metric, random_state=0), KNeighborsClassifier()
    )
    assert model.fit(BLOBS, LABELS).score(blobs(1), LABELS) > 0.9
    assert model[1].get_feature_names_out().tolist() == ["tsne0", "tsne1"]


@pytest.mark.slow
def test_three_dimensions_use_scikit_learns_kernel():
    model = TSNE(3, perplexity=10, max_iter=400, learning_rate=20, random_state=0).fit(BLOBS)
    p, w = joint(distances(BLOBS), 10, 30), (1 + distances(model.embedding_) ** 2 / 2) ** -1.5
    np.testing.assert_allclose(model.kl_divergence_, p[p > 0] @ np.log(p[p > 0] / w[p > 0] * w.sum()), rtol=1e-3)
    assert (model.n_iter_, model.learning_rate_, model.n_features_in_) == (400, 20, 20)
    assert_intact(model.embedding_)


def test_stops_once_the_gradient_is_small(capsys):
    model = TSNE(perplexity=10, min_grad_norm=1.0, verbose=1).fit(BLOBS)
    assert model.n_iter_ == 150
    assert "Iteration 150" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_any_perplexity_below_the_rows_is_kept():
    p = TSNE(perplexity=50).fit(BLOBS).result_.affinities.to_scipy().toarray()
    np.testing.assert_allclose(p, joint(distances(BLOBS), 50, 119), atol=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_metrics_that_take_their_scales_from_the_data(metric):
    p = TSNE(perplexity=10, metric=metric, method="exact").fit(blobs()).result_.affinities.to_scipy().toarray()
    np.testing.assert_allclose(
        p, joint(squareform(pdist(blobs(), metric)) + np.diag([np.inf] * 120), 10, 119), atol=1e-6
    )


@pytest.mark.slow
def test_exaggeration_and_dof():
    model = TSNE(perplexity=10, exaggeration=4, dof=0.5).fit(BLOBS)
    assert model.result_.schedule.exaggeration == 4
    want = divergence(joint(distances(BLOBS), 10, 30), model.embedding_, 0.5)
    np.testing.assert_allclose(model.kl_divergence_, want, rtol=1e-3)
