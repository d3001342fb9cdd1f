"""Distances beside SciPy in float64, for points that are close, equal, far from the origin, huge or tiny."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import nan
from scipy.spatial.distance import cdist

import jaxops
from benchmarks.cases.distances import broadcast, plain_cosine
from jaxops._core import backend
from jaxops.forward import distance
from tests.ops.records._record import normal
from tests.ops.support import assert_like, check, run, seeds, summed, temporary_bytes

METRICS = ["euclidean", "sqeuclidean", "manhattan", "cosine"]


@seeds(0, 4)
@pytest.mark.parametrize("metric", METRICS)
def test_random_batches_beside_broadcasting(metric, seed):
    rng = np.random.default_rng([seed, len(metric)])
    n, m, features = rng.integers(2, 70, 3)
    arrays = [normal(rng, 2, n, features), normal(rng, 2, m, features)]
    assert_like(partial(jaxops.pairwise_distances, metric=metric), jax.vmap(partial(broadcast, metric=metric)), arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "features"), [("manhattan", 3), ("euclidean", 64), ("euclidean", 65), ("cosine", 65)]
)
def test_an_accelerator_on_both_sides_of_the_width_at_which_it_takes_products(metric, features):
    arrays = [normal(np.random.default_rng(size), 2, size, features) for size in (188, 50)]
    with backend.forced("accelerator"):
        assert_like(
            partial(jaxops.pairwise_distances, metric=metric), jax.vmap(partial(broadcast, metric=metric)), arrays
        )


@pytest.mark.parametrize("metric", METRICS[:2])
@pytest.mark.parametrize("spread", [1e-2, 1e-1, 30, 1e3], ids="clusters of {}".format)
def test_each_distance_and_its_gradient_keep_their_digits_far_from_the_origin(metric, spread):
    """On both sides of the closeness at which the rule gives up matrix products."""
    rng = np.random.default_rng(0)
    x, y = np.float32(1e4 + 100 * rng.integers(0, 2, (2, 20, 1)) + spread * rng.standard_normal((2, 20, 8)))
    y[0] = x[0]
    out, gradient = run(
        lambda x, y, g: (jaxops.pairwise_distances(x, y, metric), jaxops.pairwise_distances_bp(x, y, g, metric)[0]),
        x,
        y,
        np.float32(picked := np.eye(20)[cdist(x, y).argmin(1)]),
    )
    np.testing.assert_allclose(out, cdist(x, y, metric), rtol=1e-6)
    gaps = np.float64(x) - picked @ y
    lengths = np.linalg.norm(gaps, axis=1, keepdims=True)
    expected = 2 * gaps if metric == "sqeuclidean" else gaps / np.where(lengths == 0, 1, lengths)
    assert (np.linalg.norm(gradient - expected, axis=1) <= 2e-5 * np.linalg.norm(expected, axis=1)).all()


def test_thirty_neighbours_at_ten_thousand():
    assert jaxops.pairwise_distances(1e4 + np.arange(30.0)[:, None])[0].tolist() == list(range(30))


@pytest.mark.parametrize("scale", [1, 1e20, 1e-25, 1e30])
def test_the_gradient_within_a_set_at_any_scale(scale, tuning):
    x, expected = scale * np.array([[0, 0], [3, 4]]), scale * np.array([[0, 5], [5, 0]])
    check(jaxops.pairwise_distances, x, expected, [[-1.2, -1.6], [1.2, 1.6]])


def test_a_tiny_distance_beside_an_ordinary_one():
    x = np.float32([[1, 0, 0], [1, 3e-25, 4e-25], [0, 0, 0]])
    np.testing.assert_allclose(jaxops.pairwise_distances(x)[0], [0, 5e-25, 1], rtol=1e-6)


def test_an_equal_feature_has_no_slope_in_the_manhattan_distance():
    check(lambda x: jaxops.pairwise_distances(x, [[1.0, 5.0]], "manhattan"), [[1, 2]], 3, [[0, -1]])


def test_the_squared_distance_is_curved_at_equal_points():
    x = np.float32([[1, 2], [5, 9]])
    hessian = run(jax.hessian(lambda p: jaxops.pairwise_distances(p[None], x, "sqeuclidean")[0, 0]), x[0])
    assert hessian.tolist() == [[2, 0], [0, 2]]


def test_a_cosine_distance_keeps_a_small_angle_and_is_one_from_zero():
    check(
        lambda x: jaxops.pairwise_distances(x, [[1.0, 0.0]], "cosine"),
        [[1, 1e-5], [0, 0]],
        [[5e-11], [1]],
        [[-1e-10, 1e-5], [0, 0]],
        rtol=1e-5,
    )


@pytest.mark.parametrize("metric", METRICS)
def test_nan_stays_with_its_point(metric):
    x, y = np.float32([[1, 2], [nan, 0]]), np.float32([[4, 6]])
    out, gradient, _ = summed(partial(jaxops.pairwise_distances, metric=metric), x, y)
    assert np.isnan(out).tolist() == [[False], [True]]
    assert np.isnan(gradient).any(1).tolist() == [False, True]


@pytest.mark.parametrize("shapes", [((0, 3), (2, 3)), ((2, 3), (0, 3)), ((2, 0), (3, 0))])
def test_no_points_or_no_features(shapes):
    out, *gradients = summed(jaxops.pairwise_distances, *(np.ones(shape, np.float32) for shape in shapes))
    assert [x.tolist() for x in (out, *gradients)] == [
        np.zeros(s).tolist() for s in [(shapes[0][0], shapes[1][0]), *shapes]
    ]


@pytest.mark.parametrize(
    ("x", "y", "dtype", "value"),
    [
        ([3, 4], [0, 0], "float32", 0),
        ([3, 4], [300, 400], "float16", 1),
        ([3e-25, 4e-25], [-3e20, -4e20], "float32", -1),
    ],
)
def test_a_cosine_with_zero_and_at_the_ends_of_the_range(x, y, dtype, value, tuning):
    out, of_x, of_y = summed(jaxops.cosine_similarity, np.array(x, dtype), np.array(y, dtype))
    assert out == value
    np.testing.assert_allclose(np.float64([of_x * np.float64(x), of_y * np.float64(y)]), 0, atol=1e-6)


@pytest.mark.parametrize("width", [2, 100, 3000])
def test_the_cosine_of_a_vector_with_itself_is_exactly_one(width, tuning):
    x = normal(np.random.default_rng(0), 200, width)
    x[0, :2] = 2, 3
    assert (jaxops.cosine_similarity(x, x) == 1).all()


def test_a_cosine_along_another_axis_with_broadcasting():
    rng = np.random.default_rng(0)
    arrays = [normal(rng, 4, 5, 1), normal(rng, 5, 3)]
    assert_like(partial(jaxops.cosine_similarity, axis=1), lambda x, y: plain_cosine(x.mT, y.mT[None]), arrays)
    assert jaxops.cosine_similarity(jnp.ones(2, jnp.bfloat16), jnp.ones(2)).dtype == jnp.float32


@pytest.mark.slow
@pytest.mark.parametrize("metric", [*METRICS, "broadcast cosine"])
def test_no_array_of_all_the_differences_is_held(metric):
    def function(x, y):
        return jaxops.pairwise_distances(x, y, metric) if metric in METRICS else jaxops.cosine_similarity(x[:, None], y)

    def gradient(x, y):
        return jax.grad(lambda x: jnp.sin(function(x, y)).sum())(x)

    x = jax.ShapeDtypeStruct((1024, 512), "float32")
    assert temporary_bytes(function, x, x) < 4 * 1024**2 * 512 / 30
    assert temporary_bytes(gradient, x, x) < 4 * 1024**2 * 512 / 10


@pytest.mark.slow
@pytest.mark.parametrize("features", [3, 8, 19])
@pytest.mark.parametrize("metric", METRICS)
def test_an_accelerator_takes_many_pairs_in_passes(metric, features, monkeypatch):
    """No other test has these shapes. One pair is so close that it rules out the matrix products."""
    monkeypatch.setattr(distance, "_MANY_PAIRS", 2 * 71 * 73)
    rng = np.random.default_rng(features)
    x, y = normal(rng, 2, 71, features), normal(rng, 2, 73, features)
    y[0, 0] = x[0, 0] + 1 / 128
    with backend.forced("accelerator"), jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "one")):
        assert (distance.are_many(x, y), distance.are_many(x, y[:, 1:])) == (True, False)
        assert_like(
            partial(jaxops.pairwise_distances, metric=metric), jax.vmap(partial(broadcast, metric=metric)), [x, y]
        )
