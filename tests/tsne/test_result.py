import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from jaxops import tsne
from jaxops.tsne import _placement
from tests.tsne.support import BLOBS, LABELS, assert_intact, blobs, divergence

NEW = blobs(1).astype(np.float32)


def assert_placed(result, placed):
    np.testing.assert_array_equal(LABELS[cdist(placed, result.embedding).argmin(1)], LABELS)


@pytest.mark.parametrize("exact_rows", [2000, 0], ids=["exact", "tree"])
def test_transform_is_independent_of_the_batch(fitted, exact_rows, monkeypatch):
    monkeypatch.setattr(_placement, "_EXACT_ROWS", exact_rows)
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


def test_format_1_still_opens():
    result = tsne.load(Path(__file__).with_name("format_1.npz"))
    assert result.iteration == 150
    assert result.attachments["labels"].tolist() == LABELS.tolist()
    want = divergence(result.affinities.to_scipy().toarray(), result.embedding)
    np.testing.assert_allclose(result.kl_divergence, want, rtol=1e-4)
    assert_placed(result, result.transform(NEW))
    assert_intact(result.resume().embedding)


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "run.npz")
    return tmp_path / "run.npz"


def test_damage_anywhere_is_reported_or_harmless(fitted, saved):
    whole, rng, errors = saved.read_bytes(), np.random.default_rng(0), []
    cut = [whole[:length] for length in (0, 10, len(whole) // 2, len(whole) - 1)]
    places = [*rng.integers(len(whole), size=40), *range(len(whole) - 900, len(whole), 3)]
    for damaged in cut + [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in places]:
        saved.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(tsne.load(saved).embedding, fitted.embedding)
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 40
    assert all("is damaged or is not a saved t-SNE run" in message for message in errors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": json.dumps({"format": "jaxops.tsne", "version": 2})}, "format version 2, newer .* upgrade"),
        ({"header": json.dumps({"format": "other", "version": 1})}, "not a saved t-SNE run"),
        ({"order": np.zeros(120, np.int32)}, "do not fit together"),
        ({"y": np.array([{}])}, "damaged"),
    ],
)
def test_foreign_files_are_refused(saved, changes, message):
    with np.load(saved) as archive:
        contents = dict(archive) | changes
    np.savez(saved, **contents)
    with pytest.raises(ValueError, match=message):
        tsne.load(saved)


def test_a_failed_save_keeps_the_old_file(fitted, saved, monkeypatch):
    def fail(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="disk full"):
        fitted.save(saved)
    with pytest.raises(TypeError, match="attachment 'a' must hold"):
        fitted.save(saved, attachments={"a": [None]})
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
