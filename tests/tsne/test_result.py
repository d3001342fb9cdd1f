import pickle

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from jaxops import tsne
from jaxops.tsne._descent import placement
from tests.tsne.support import BLOBS, NEW, assert_placed, slow


@pytest.mark.parametrize("in_tree", [False, slow(True)], ids=["exact", "tree"])
def test_transform_is_independent_of_the_batch(fitted, in_tree, monkeypatch):
    if in_tree:
        # A new function, since jit remembers what the real one chose for this shape.
        monkeypatch.setattr(placement, "field_for", lambda y, choose=placement.field_for: choose(y))
        monkeypatch.setattr(placement, "_EXACT_ROWS", 0)
        monkeypatch.delattr(placement, "exact")
    before = np.array(fitted.embedding)
    placed = fitted.transform(NEW)
    assert_placed(fitted, placed)
    np.testing.assert_array_equal(fitted.transform(NEW[::-7]), placed[::-7])
    np.testing.assert_array_equal(fitted.transform(BLOBS), before)
    np.testing.assert_array_equal(fitted.embedding, before)


def test_transform_with_precomputed_distances():
    result, d = tsne.embed(cdist(BLOBS, BLOBS), perplexity=10, metric="precomputed"), cdist(NEW, BLOBS)
    near = d.argsort(1)[:, :15]
    for x in (d, scipy.sparse.csr_array(d), tsne.Neighbors(near, np.take_along_axis(d, near, 1))):
        assert_placed(result, result.transform(x))


def test_transform_refuses_other_columns(fitted):
    with pytest.raises(ValueError, match="transform: x must have the 20 columns"):
        fitted.transform(NEW[:, 1:])


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize(
    ("x", "options"),
    [(BLOBS, {"method": "fft", "reduce_to": 4}), (scipy.sparse.csr_array(BLOBS), {})],
    ids=["reduced", "sparse"],
)
def test_a_resumed_run_equals_an_unbroken_one(x, options, tmp_path):
    whole = tsne.embed(x, perplexity=10, **options)
    stopped = tsne.embed(x, perplexity=10, callback=lambda _: True, callback_every=37, **options)
    stopped.save(tmp_path / "run", attachments={"labels": ["é", "b"]})
    loaded = tsne.load(tmp_path / "run")
    assert (loaded.iteration, loaded.kl_divergence) == (37, stopped.kl_divergence)
    resumed = loaded.resume()
    np.testing.assert_array_equal(resumed.embedding, whole.embedding)
    np.testing.assert_array_equal(resumed.transform(NEW), whole.transform(NEW))
    assert_placed(resumed, resumed.transform(NEW))
    assert resumed.attachments["labels"].tolist() == ["é", "b"]


def test_a_longer_schedule_goes_on(fitted):
    longer = pickle.loads(pickle.dumps(fitted)).resume(tsne.Schedule(iterations=600))
    assert longer.iteration == longer.schedule.early_iterations + 600
    assert longer.kl_divergence < fitted.kl_divergence


@pytest.mark.parametrize("schedule", [tsne.Schedule(iterations=50), tsne.Schedule(exaggeration=4)])
def test_a_schedule_that_is_already_over_is_refused(fitted, schedule):
    with pytest.raises(ValueError, match=r"resume: 300 iterations have run .* change nothing"):
        fitted.resume(schedule)
    assert fitted.resume(fitted.schedule).iteration == 300


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "correlation"])
def test_copies_of_sparse_rows_land_on_them(metric):
    x = scipy.sparse.csr_array(np.where(abs(BLOBS) > 0.3, BLOBS, 0))
    result = tsne.embed(x, perplexity=10, metric=metric)
    np.testing.assert_array_equal(result.transform(x), result.embedding)
