import gzip
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from jaxops import tsne
from tests.tsne.support import BLOBS, LABELS, NEW, assert_intact, assert_placed, descent, distances, divergence, joint


def test_pickles_of_the_first_release_still_open():
    """Release 0.1.0 pickled `TSNE(perplexity=10, random_state=0).fit(BLOBS)`, its parts and two more values."""
    old = pickle.loads(gzip.decompress(Path(__file__).with_name("release_0_1_0.pickle.gz").read_bytes()))
    estimator, result, p = old["estimator"], old["result"], old["affinities"]
    assert list(map(type, old.values())) == [tsne.TSNE, tsne.Result, tsne.Affinities, tsne.Neighbors, tsne.Schedule]
    assert old["schedule"] == tsne.Schedule(iterations=250, late_iterations=10)
    np.testing.assert_array_equal(old["neighbors"].indices, distances(BLOBS).argsort(1)[:, :2])
    np.testing.assert_allclose(p.to_scipy().toarray(), joint(distances(BLOBS), 10, 30), atol=2e-7)
    np.testing.assert_array_equal(result.embedding, estimator.embedding_)
    assert_placed(result, estimator.transform(NEW))
    longer = result.resume(old["schedule"])
    assert longer.iteration == 360
    assert_intact(longer.embedding)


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
        ({"header": json.dumps({"format": "jaxops.tsne", "version": 3})}, "format version 3, newer .* upgrade"),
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


@pytest.mark.parametrize("exaggeration", [1, 4])
def test_format_1_goes_on_as_it_did_even_if_saved_again(exaggeration, tmp_path):
    path = Path(__file__).with_name("format_1.npz")
    tsne.load(path).save(tmp_path / "again")
    result, old = tsne.load(tmp_path / "again"), dict(np.load(path))
    later = result.resume(tsne.Schedule(exaggeration=exaggeration), callback=lambda _: True, callback_every=153)
    p, state = result.affinities.to_scipy().toarray(), (old[name] for name in ("y", "velocity", "gains"))
    np.testing.assert_allclose(
        later.embedding, descent(p, *state, exaggeration=exaggeration, momentum=0.96, steps=3), atol=1e-3
    )


def test_any_flipped_bit_in_an_arrays_header_is_reported(saved):
    whole = saved.read_bytes()
    start = whole.index(b"\x93NUMPY", whole.index(b"points.npy"))
    for at, bit in itertools.product(range(start, start + 40), (1, 4, 16)):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            tsne.load(saved)
