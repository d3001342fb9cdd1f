import collections

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from jaxops import tsne
from jaxops.tsne import _estimator, _neighbors
from jaxops.tsne._input import pca, table
from tests.tsne.support import BLOBS, clumps, distances, embed

NEAR = distances(BLOBS).argsort(1)[:, :30]
NEAR_D = np.take_along_axis(distances(BLOBS), NEAR, 1)
MAP = clumps(120, 2, 3)


@pytest.fixture
def no_work(monkeypatch):
    """Takes away the first costly step of every route."""
    monkeypatch.delattr(pca, "axes")
    monkeypatch.delattr(_neighbors, "find")
    monkeypatch.delattr(_estimator, "NearestNeighbors")


def many_rows(n):
    return np.broadcast_to(np.float32(1), (n, 3))


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (BLOBS[0], {}, ValueError, r"x must have shape \(rows, columns\)"),
        (BLOBS[:1], {}, ValueError, "at least 2 row"),
        ([[1, 2], [3]], {}, ValueError, "rectangular"),
        ([["a"], ["b"]], {}, TypeError, "x must have a bool, integer or float dtype"),
        (BLOBS * 1j, {}, TypeError, "complex"),
        (np.ma.masked_less(BLOBS, 0), {}, ValueError, "masked"),
        (BLOBS, {"perplexity": 0}, ValueError, "perplexity must be finite and 1 or more"),
        (BLOBS, {"n_components": 0}, ValueError, "n_components must be 1 or more"),
        (BLOBS, {"metric": "cos"}, ValueError, "metric must be one of"),
        (BLOBS, {"method": "fft", "n_components": 4}, ValueError, "1, 2 or 3 dimensions"),
        (BLOBS, {"dof": 0}, ValueError, "dof must be"),
        (BLOBS, {"init": np.zeros((120, 2))}, ValueError, "every point in one place"),
        (BLOBS, {"init": BLOBS}, ValueError, r"init must have shape \(120, 2\)"),
        (abs(BLOBS @ BLOBS.T), {"init": "pca", "metric": "precomputed"}, ValueError, "needs a table of features"),
        (BLOBS, {"schedule": tsne.Schedule(iterations=-1)}, ValueError, "iterations must be 0 or more"),
        (BLOBS, {"schedule": tsne.Schedule(learning_rate=np.nan)}, ValueError, "learning_rate must be finite"),
        (BLOBS, {"callback": 3}, TypeError, "callback must be callable"),
        (many_rows(10**8), {}, ValueError, "3,000,000,000 edges, and int32"),
        (many_rows(20_000), {"perplexity": 1e9}, ValueError, "perplexity must be less than the 20,000 rows"),
        (many_rows(200_000), {"method": "exact"}, ValueError, "limited to 100,000 points"),
        (many_rows(200_000), {"n_components": 4}, ValueError, "use 3 dimensions or fewer"),
    ],
)
def test_bad_input_is_refused(x, options, error, message):
    with pytest.raises(error, match=f"embed: .*{message}"):
        embed(x, **options)


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("options", [{"method": "tree"}, {"angle": 2}, {"init": "umap"}], ids=str)
def test_options_are_refused_before_a_projection_or_scikit_learns_search(options):
    (name,) = options
    with pytest.raises(ValueError, match=f"embed: {name}"):
        embed(reduce_to=4, **options)
    with pytest.raises(ValueError, match=f"embed: {name}"):
        tsne.TSNE(metric="chebyshev", **options).fit(BLOBS)


@pytest.mark.parametrize(
    ("x", "metric", "scans"),
    [(BLOBS, "euclidean", ["finite"]), (cdist(BLOBS, BLOBS), "precomputed", ["finite", "0 or more"])],
    ids=["features", "distances"],
)
@pytest.mark.slow
def test_embed_converts_and_scans_its_table_once(x, metric, scans, monkeypatch):
    calls = collections.defaultdict(list)

    class Lazy:
        def __array__(self, dtype=None, copy=None):
            calls["__array__"].append(dtype)
            return x

    def record(name, function):
        monkeypatch.setattr(table, name, lambda *args, **more: calls[name].append(args) or function(*args, **more))

    for name in ("converted", "floats", "require"):
        record(name, getattr(table, name))
    embed(Lazy(), metric=metric)
    assert [len(calls[name]) for name in ("__array__", "converted", "floats")] == [1, 1, 1]
    assert [args[-1] for args in calls["require"]] == scans


def test_a_new_row_without_a_fitted_neighbour_is_refused(fitted):
    lonely = np.arange(120)[:, None] == 4
    with pytest.raises(ValueError, match="transform: row 4 of x has no fitted neighbour"):
        fitted.transform(tsne.Neighbors(np.where(lonely, -1, NEAR), NEAR_D))
    with pytest.raises(ValueError, match="transform: row 4 of x has no fitted neighbour"):
        embed(fitted.affinities).transform(scipy.sparse.csr_array(cdist(BLOBS, BLOBS) * ~lonely))


class Wrapped:
    """An array only by way of `__jax_array__`."""

    def __init__(self, x):
        self.x = x

    def __jax_array__(self):
        return self.x


def big_endian(x):
    return x.astype(x.dtype.newbyteorder(">"))


DOORS = {
    "embed": lambda _, form: embed(form(BLOBS), init=form(MAP)).embedding,
    "nearest_neighbors": lambda _, form: tsne.nearest_neighbors(form(BLOBS), 30).distances,
    "graph": lambda _, form: tsne.affinities((form(NEAR), form(NEAR_D)), 10).to_scipy().toarray(),
    "fixed": lambda _, form: tsne.affinities(form(BLOBS), 10, neighbors=form(NEAR)).to_scipy().toarray(),
    "from_matrix": lambda _, form: tsne.Affinities.from_matrix(form(cdist(MAP[:6], MAP[:6]))).to_scipy().toarray(),
    "transform": lambda fitted, form: fitted.transform(form(BLOBS + np.float32(0.1))),
    "kl_divergence": lambda fitted, form: tsne.kl_divergence(fitted.affinities, form(MAP)),
    "TSNE": lambda _, form: tsne.TSNE(perplexity=10, init=form(MAP)).fit_transform(form(BLOBS.astype(float))),
}


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("form", [big_endian, Wrapped])
@pytest.mark.parametrize("door", DOORS)
def test_other_forms_of_an_array_give_the_same(fitted, door, form):
    np.testing.assert_array_equal(DOORS[door](fitted, form), DOORS[door](fitted, np.asarray))


@pytest.mark.slow
def test_a_big_endian_sparse_table():
    x = scipy.sparse.csr_array(BLOBS)
    swapped = scipy.sparse.csr_array((big_endian(x.data), x.indices, x.indptr))
    np.testing.assert_array_equal(tsne.nearest_neighbors(swapped, 30).indices, tsne.nearest_neighbors(x, 30).indices)


def test_wrapped_tracers():
    def run(x, near, y):
        p = tsne.affinities(Wrapped(x), 10, neighbors=Wrapped(near))
        return tsne.kl_divergence(p, Wrapped(y)), tsne.optimize(p, Wrapped(y))

    assert [out.shape for out in jax.eval_shape(run, BLOBS, NEAR, MAP)] == [(), (120, 2)]
    with pytest.raises(TypeError, match="embed reads sizes from the data"):
        jax.eval_shape(lambda x: embed(Wrapped(x)), BLOBS)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator reports a lack of memory itself.")
@pytest.mark.usefixtures("no_work")
def test_a_graph_too_large_for_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 2**15, raising=False)
    with pytest.raises(ValueError, match="need over 8 GB, and this machine has 1"):
        embed(many_rows(20_000), perplexity=2000)
