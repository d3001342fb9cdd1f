import jax
import numpy as np
import pytest
import scipy.sparse

from jaxops import tsne
from jaxops._core import backend
from jaxops.tsne._neighbors import cells, search
from tests.tsne.support import BLOBS, LABELS, TUNINGS, clumps, distances

METRICS = ["euclidean", "cosine", "correlation", "manhattan"]


def recall(x, found, metric="euclidean", tolerance=1e-4):
    """Checks what must always hold of a result, and returns the share of its neighbours that are true ones."""
    indices, lengths = map(np.asarray, found)
    d, k = distances(np.asarray(x, np.float64), metric), indices.shape[1]
    true = np.take_along_axis(d, indices, 1)
    assert all(len(set(row)) == k for row in indices.tolist())
    assert (np.diff(lengths) >= 0).all()
    np.testing.assert_allclose(lengths, true, rtol=tolerance)
    return (true <= np.partition(d, k - 1)[:, k - 1 : k] * (1 + tolerance)).mean()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.usefixtures("stages")
def test_dense_search_is_exact(metric):
    assert recall(BLOBS, tsne.nearest_neighbors(BLOBS, 30, metric=metric), metric) == 1


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_sparse_search_is_exact(metric):
    x = np.where(abs(BLOBS) > 1, BLOBS, 0)
    x[:, 3] = BLOBS[:, 3] + (1e4 if metric in ("euclidean", "manhattan") else 2)
    assert recall(x, tsne.nearest_neighbors(scipy.sparse.coo_array(x), 30, metric=metric), metric, 1e-3) == 1


@pytest.mark.slow
def test_sparse_data_too_wide_to_densify():
    x = scipy.sparse.csr_array(np.where(abs(BLOBS) > 1, BLOBS, 0))
    wide = scipy.sparse.csr_array((x.data, x.indices * 500_000, x.indptr), (120, 10**7))
    assert recall(x.toarray(), tsne.nearest_neighbors(wide, 30), tolerance=1e-3) == 1


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(BLOBS + np.float32(1e4), id="offset"),
        pytest.param(BLOBS.astype(float) + 1e9, id="float64 offset"),
        pytest.param(BLOBS * np.float32(1e-30), id="tiny"),
        pytest.param(BLOBS * np.float32(1e20), id="huge"),
        pytest.param(BLOBS + np.repeat(np.float32([0, 1e4, -3e4]), 40)[:, None], id="clusters far apart"),
        pytest.param(np.repeat(BLOBS[:4], 30, 0), id="duplicates"),
        pytest.param((BLOBS * 10).astype(np.int8), id="integers"),
    ],
)
@pytest.mark.usefixtures("stages")
def test_awkward_data_lose_no_neighbour(x):
    assert recall(x, tsne.nearest_neighbors(x, 30), tolerance=1e-3) == 1


LARGE = {
    "clustered": clumps(4000, 8, 1),
    "uniform": np.random.default_rng(0).random((4000, 8)) * (np.arange(8) < 5),
    "duplicates": np.concatenate([np.zeros((2500, 8)), clumps(1500, 8, 1)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LARGE)
def test_approximate_search_reaches_its_recall(kind, monkeypatch):
    monkeypatch.delattr(search, "exact")
    assert recall(LARGE[kind], tsne.nearest_neighbors(LARGE[kind], 10, search="approximate")) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("tuning", TUNINGS[1:])
def test_accelerator_formulation_of_the_approximate_search(tuning, monkeypatch):
    monkeypatch.delattr(search, "exact")
    with backend.forced(tuning):
        assert recall(LARGE["clustered"], tsne.nearest_neighbors(LARGE["clustered"], 10, search="approximate")) > 0.99


@pytest.mark.slow
def test_approximate_search_widens_when_its_estimate_was_too_low(monkeypatch):
    sample = cells.sample
    blind = jax.jit(
        lambda index, **k: sample(index, **k)._replace(budgets=np.zeros(1)), static_argnames=("k", "manhattan")
    )
    monkeypatch.setattr(cells, "sample", blind)
    assert recall(LARGE["uniform"], tsne.nearest_neighbors(LARGE["uniform"], 10, search="approximate")) > 0.985


@pytest.mark.slow
def test_approximate_search_turns_exact_where_no_index_helps():
    x = np.random.default_rng(0).normal(size=(1500, 100))
    assert recall(x, tsne.nearest_neighbors(x, 10, search="approximate")) == 1


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.nan, {}, "finite, got nan at row 7, column 0"),
        (-np.inf, {}, "finite, got -inf at row 7, column 0"),
        (1e30, {}, "row 7 of x lies over 1e.12 times as far"),
    ],
)
def test_bad_rows_are_named(value, options, message, sparse):
    x = BLOBS.copy()
    x[[7, 50]] = value
    with pytest.raises(ValueError, match=message):
        tsne.nearest_neighbors(scipy.sparse.csr_array(x) if sparse else x, 30, **options)


def test_too_many_neighbours_are_refused():
    with pytest.raises(ValueError, match="k must be less than the 120 rows"):
        tsne.nearest_neighbors(BLOBS, 120)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_sparse_groups_far_from_the_origin(metric):
    x = np.where(abs(BLOBS) > 0.5, BLOBS, 0)
    x[:, :3] = 1e5 * np.eye(3)[LABELS]
    assert recall(x, tsne.nearest_neighbors(scipy.sparse.csr_array(x), 30, metric=metric), metric, 1e-3) == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("metric", "value", "kind"), [("cosine", 0, "all zeros"), ("correlation", 3, "constant")])
def test_a_row_without_a_direction_lies_at_1_from_all(metric, value, kind, form):
    x = np.where(abs(BLOBS) > 0.5, BLOBS, 0)
    x[7] = value
    with pytest.warns(UserWarning, match=f"row 7 of x is {kind}"):
        found = tsne.nearest_neighbors(form(x), 119, metric=metric)
    want = np.nan_to_num(distances(x, metric), nan=1, posinf=np.inf)
    np.testing.assert_allclose(found.distances, np.sort(want)[:, :119], atol=1e-5)
