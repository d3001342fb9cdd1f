"""NumPy's stages for small tables, across their blocks and limits. Other files run theirs with the `stages` fixture."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxops import tsne
from jaxops._numerics.chunking import WIDTH
from jaxops.tsne import _host, _start
from jaxops.tsne._affinities import small as small_graph
from jaxops.tsne._affinities.joint import roomy_shape
from jaxops.tsne._neighbors import search
from jaxops.tsne._neighbors import small as small_search
from jaxops.tsne._shards import Shards
from jaxops.tsne._start import coarse
from tests.tsne.support import BLOBS, assert_placed, blobs, clumps, distances, embed, joint


@pytest.mark.parametrize("seed", range(5))
def test_the_search_is_exact_however_its_rows_are_cut(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n, columns = rng.integers(2, 200), rng.integers(3, 40)
    x, k = rng.normal(size=(n, columns)).astype(np.float32), n - 1 if seed == 0 else rng.integers(1, n)
    monkeypatch.setattr(small_search, "_PRODUCT", n * rng.integers(1, n))
    monkeypatch.setattr(_host, "BLOCK", rng.integers(1, 5000))
    done = []
    spreads, indices = small_search.among_themselves(x, k, done.append)
    np.testing.assert_allclose(np.take_along_axis(distances(x), indices, 1) ** 2, spreads, rtol=1e-5)
    np.testing.assert_allclose(np.sort(spreads), np.sort(distances(x))[:, :k] ** 2, rtol=1e-5)
    assert (np.diff([0, *done]) > 0).all()
    assert done[-1] == 1


def test_an_ordinary_table_needs_no_compiled_search(monkeypatch):
    monkeypatch.delattr(search, "exact")
    np.testing.assert_allclose(
        tsne.affinities(BLOBS, 10).to_scipy().toarray(), joint(distances(BLOBS), 10, 30), atol=2e-7
    )


@pytest.mark.parametrize(("n", "k"), [(2, 1), (50, 40), (700, WIDTH), (2**16, 3)])
def test_the_graph_is_scipys(n, k):
    """With loops, repeated neighbours, a hub, missing edges and an empty row, up to the most rows that fit."""
    assert max(_host.ROWS.cpu, _host.ROWS.accelerator) <= 2**16
    rng = np.random.default_rng(n)
    indices, p = rng.integers(n, size=(n, k), dtype=np.int32), rng.random((n, k), np.float32)
    indices[:, 0], p[:, 1:][p[:, 1:] < 0.2], p[1] = n - 1, 0, 0
    p[p[:, 0] > 0] /= p[p[:, 0] > 0].sum(1, keepdims=True)
    want = scipy.sparse.coo_array((p.ravel(), (np.repeat(np.arange(n), k), indices.ravel())), (n, n), float)
    got = tsne.Affinities(small_graph.symmetrized(indices, p, roomy_shape(n, k)), np.arange(n))
    assert np.count_nonzero(got._graph.values) == got.to_scipy().nnz
    assert abs(got.to_scipy() * 2 * (n - 1) - (want + want.T)).max() < 1e-5


def test_a_graph_with_too_many_edges_is_compiled(monkeypatch):
    monkeypatch.setattr(small_graph, "_MAX_EDGES", 120 * 30 - 1)
    monkeypatch.delattr(small_graph, "symmetrized")
    np.testing.assert_allclose(
        tsne.affinities(BLOBS, 10).to_scipy().toarray(), joint(distances(BLOBS), 10, 30), atol=2e-7
    )


@pytest.mark.slow
def test_cells_are_the_same_in_numpy_and_compiled():
    graph, seeds = tsne.affinities(clumps(3000, 4, 1))._graph, coarse.candidates(3328, np.random.default_rng(0))
    assert len(graph.rows) > 1
    got = coarse.coarsen(jax.tree.map(np.asarray, graph), seeds, 3000, 3328, Shards(), mutes=True)
    want = _start._coarsened(graph, seeds, 3000, rows=3328, shards=Shards())
    np.testing.assert_array_equal(got.cell, want.cell)
    np.testing.assert_allclose(got.links, want.links, rtol=1e-4, atol=1e-12)


def test_numpys_error_settings_change_nothing():
    x = BLOBS.copy()
    x[:5] = 1e3 * x[5:10]
    with np.errstate(all="raise"):
        assert np.isfinite(embed(x).embedding).all()


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize(
    ("fitted_as", "new_as"), [(np.asarray, jnp.asarray), (jnp.asarray,) * 2, (np.float64, np.asarray)]
)
def test_a_copy_lands_on_its_row_whichever_library_holds_it(metric, fitted_as, new_as):
    result = embed(fitted_as(BLOBS), metric=metric)
    np.testing.assert_array_equal(result.transform(new_as(BLOBS)), result.embedding)


@pytest.mark.slow
def test_new_rows_at_tiny_angles_are_not_taken_for_copies():
    result = embed(blobs() + 1e8, metric="cosine")
    placed = np.asarray(result.transform(blobs(1) + 1e8))
    assert_placed(result, placed)
    assert not np.isin(placed, result.embedding).all(1).any()
