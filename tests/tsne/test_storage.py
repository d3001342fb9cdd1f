import dataclasses
import gzip
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from jaxops import tsne
from tests.tsne.support import (
    BLOBS,
    LABELS,
    NEW,
    assert_intact,
    assert_placed,
    descent,
    distances,
    divergence,
    joint,
    kept,
)

HERE = Path(__file__).parent
# Releases of jaxops wrote these, part-way through a run on BLOBS. The last is the first, resumed under format 2.
ITERATIONS = {"format_1.npz": 150, "format_2.npz": 150, "format_2_from_1.npz": 200}
# What `Schedule()` meant in both releases.
RELEASED = tsne.Schedule(
    early_iterations=100,
    early_exaggeration=12,
    iterations=200,
    exaggeration=1,
    late_iterations=0,
    late_exaggeration=4,
    learning_rate="auto",
    momentum=0.96,
    max_step=2,
    inflation=0,
)


def unpickled(name):
    """A release pickled `TSNE(perplexity=10, random_state=0).fit(BLOBS)`, and a value of each other public class."""
    return pickle.loads(gzip.decompress((HERE / f"{name}.pickle.gz").read_bytes()))


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_pickles_of_each_release_open(name):
    old = unpickled(name)
    estimator, result, p = old["estimator"], old["result"], old["affinities"]
    types = [tsne.TSNE, tsne.Result, tsne.Affinities, tsne.Neighbors, tsne.Schedule]
    assert list(map(type, old.values()))[:5] == types
    assert old["schedule"] == dataclasses.replace(RELEASED, iterations=250, late_iterations=10)
    same = tsne.TSNE(perplexity=10, early_exaggeration=12, random_state=0, init=estimator.init)
    assert estimator.get_params() == same.get_params()
    np.testing.assert_array_equal(old["neighbors"].indices, distances(BLOBS).argsort(1)[:, :2])
    np.testing.assert_allclose(p.to_scipy().toarray(), joint(distances(BLOBS), 10, 30), atol=2e-7)
    np.testing.assert_array_equal(estimator.result_.embedding, estimator.embedding_)
    assert_placed(estimator.result_, estimator.transform(NEW))
    longer = result.resume(old["schedule"])
    assert longer.iteration == 360
    assert_intact(longer.embedding)


@pytest.mark.usefixtures("repeatable")
def test_a_pickle_and_a_file_of_one_run_resume_alike():
    pickled, saved = unpickled("format_2")["result"], tsne.load(HERE / "format_2.npz")
    assert (pickled.iteration, pickled.schedule) == (150, saved.schedule)
    np.testing.assert_array_equal(pickled.resume().embedding, saved.resume().embedding)


def test_format_1_has_no_inflation_rather_than_an_automatic_one():
    assert unpickled("format_1")["result"].schedule == tsne.load(HERE / "format_1.npz").schedule == RELEASED


def test_a_pickled_course_is_derived_anew():
    """This run began under format 1 and was pickled under format 2, with a course that lets its edgeless row move."""
    result = unpickled("format_2")["from_1"]
    assert result._run.lonely().tolist() == [4]
    finished = result.resume()
    assert finished.kl_divergence < 1.01 * 0.5477  # what that release reached
    again = pickle.dumps(finished)
    assert b"Steering" not in again
    assert b"restrained" not in again
    np.testing.assert_array_equal(pickle.loads(again).embedding, finished.embedding)


@pytest.mark.parametrize("name", ITERATIONS)
def test_files_of_each_release_open(name):
    result = tsne.load(HERE / name)
    assert result.iteration == ITERATIONS[name]
    assert result.attachments["labels"].tolist() == LABELS.tolist()
    want = divergence(result.affinities.to_scipy().toarray(), result.embedding)
    np.testing.assert_allclose(result.kl_divergence, want, rtol=1e-4)
    assert_placed(result, result.transform(NEW))
    assert_intact(result.resume().embedding)


@pytest.mark.parametrize("name", ITERATIONS)
def test_saving_an_opened_file_loses_nothing(name, tmp_path):
    tsne.load(HERE / name).save(tmp_path / "again")
    old, new = dict(np.load(HERE / name)), dict(np.load(tmp_path / "again"))
    before, after = (json.loads(arrays.pop("header").item()) for arrays in (old, new))
    np.testing.assert_equal(new, old)
    assert (after["version"], after["restrained"]) == (2, True)
    assert after["kl_divergence"] == before["kl_divergence"]
    for part in ("schedule", "repulsion", "space"):
        assert after[part] == after[part] | before[part]


@pytest.mark.parametrize(("exaggeration", "loss", "share"), [(1, 0.5472, 0.555), (2, 1.0263, 0.557)])
def test_format_1_resumes_to_as_good_a_map_as_in_its_own_release(exaggeration, loss, share):
    """`loss` and `share` are the divergence and the kept neighbours that its own release reached."""
    result = tsne.load(HERE / "format_1.npz").resume(tsne.Schedule(exaggeration=exaggeration))
    assert_intact(result.embedding)
    assert result.kl_divergence < 1.02 * loss
    assert kept(result.embedding).mean() > share - 0.02


def test_format_1_converges_under_a_strong_exaggeration_as_format_2_does():
    """Each blob then shrinks to a point, within which neighbours mean nothing. Its own release stopped at 1.438."""
    first, second = (tsne.load(HERE / f"format_{n}.npz").resume(tsne.Schedule(exaggeration=4)) for n in (1, 2))
    assert_intact(first.embedding)
    assert first.kl_divergence < min(1.438, 1.01 * second.kl_divergence)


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


@pytest.mark.parametrize("name", ITERATIONS)
@pytest.mark.parametrize(("exaggeration", "momentum"), [(1, 0.96), (4, 0.8)])
def test_a_file_goes_on_from_its_stored_state_even_if_saved_again(name, exaggeration, momentum, tmp_path):
    tsne.load(HERE / name).save(tmp_path / "again")
    result, old = tsne.load(tmp_path / "again"), dict(np.load(HERE / name))
    schedule = dataclasses.replace(RELEASED, exaggeration=exaggeration)
    later = result.resume(schedule, callback=lambda _: True, callback_every=result.iteration + 3)
    p, state = result.affinities.to_scipy().toarray(), (old[part] for part in ("y", "velocity", "gains"))
    np.testing.assert_allclose(
        later.embedding, descent(p, *state, exaggeration=exaggeration, momentum=momentum, steps=3), atol=1e-3
    )


def test_any_flipped_bit_in_an_arrays_header_is_reported(saved):
    whole = saved.read_bytes()
    start = whole.index(b"\x93NUMPY", whole.index(b"points.npy"))
    for at, bit in itertools.product(range(start, start + 40), (1, 4, 16)):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            tsne.load(saved)
