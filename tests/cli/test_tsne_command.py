"""`jaxops tsne` from end to end. Every fit has one shape, so that it is compiled once."""

import csv
import dataclasses
import errno
import inspect
import io
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse

from jaxops import tsne
from jaxops.cli import _parser, main

BLOB = np.arange(120) % 3
X = np.random.default_rng(0).normal(size=(120, 20)) + 10 * np.eye(3, 20)[BLOB]
NAMES = [f"f{i}" for i in range(20)]
LABELS = np.array(["café", "=1+1", "-1"])[BLOB].tolist()
FIT = "tsne data.csv --perplexity 10"


def write(path, x, names=NAMES):
    with open(path, "w", newline="", encoding="utf-8") as file:
        rows = ([f"r{i}", LABELS[i], *row] for i, row in enumerate(x.tolist()))
        csv.writer(file).writerows([["id", "kind", *names], *rows])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data.csv", X)


@pytest.fixture
def jaxops(capsys):
    def run(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def fitted():
    return tsne.embed(X, perplexity=10)


@pytest.fixture
def calls(monkeypatch, fitted):
    """Records the arguments of `embed`, which then returns the usual map."""
    calls, signature = [], inspect.signature(tsne.embed)

    def embed(*args, **options):
        calls.append(signature.bind(*args, **options).arguments)
        return fitted

    monkeypatch.setattr(tsne, "embed", embed)
    return calls


@pytest.mark.slow
def test_every_kind_of_output(jaxops, fitted):
    out, err = jaxops(f"{FIT} -o map.csv -o map.tsv -o map.npy -o map.PNG -o map.svg -o -")
    np.testing.assert_array_equal(np.load("map.npy"), fitted.embedding)
    assert out == Path("map.csv").read_text("utf-8") == Path("map.tsv").read_text("utf-8").replace("\t", ",")
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["id", "kind", "tsne_1", "tsne_2"]
    assert [row[:2] for row in rows[:3]] == [["r0", "café"], ["r1", "'=1+1"], ["r2", "-1"]]
    np.testing.assert_array_equal(np.float32([row[2:] for row in rows]), fitted.embedding)
    assert Path("map.PNG").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse("map.svg").getroot().tag.endswith("svg")
    assert "café" in Path("map.svg").read_text("utf-8")
    assert "id: column 'id'\nlabel: column 'kind'\n" in err
    assert "%|" not in err


@pytest.mark.slow
def test_standard_input_quietly(jaxops, fitted, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("data.csv").read_bytes())))
    assert jaxops("tsne - --perplexity 10 -o map.npy -q") == ("", "")
    np.testing.assert_array_equal(np.load("map.npy"), fitted.embedding)


def test_progress_shows_on_a_terminal(jaxops, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "descent: 100%|" in jaxops(f"{FIT} -o map.npy").err


def test_flags_reach_the_library(jaxops, calls):
    np.save("start.npy", X[:, :3])
    jaxops(
        "tsne data.csv -o map.npy --perplexity 5,20 --components 3 --seed 0 --metric cosine --reduce-to 4 "
        "--neighbors 9 --search exact --init start.npy --method fft --dof 0.5 --angle 0 --devices 1 "
        "--iterations 7 --learning-rate 9"
    )
    (call,) = calls
    np.testing.assert_array_equal(call.pop("x"), X)
    np.testing.assert_array_equal(call.pop("init"), X[:, :3])
    assert call.pop("mesh").size == 1
    assert call == {
        "perplexity": [5, 20],
        "n_components": 3,
        "seed": 0,
        "metric": "cosine",
        "reduce_to": 4,
        "n_neighbors": 9,
        "search": "exact",
        "method": "fft",
        "dof": 0.5,
        "angle": 0,
        "progress": False,
        "schedule": tsne.Schedule(iterations=7, learning_rate=9),
    }


def test_every_field_of_the_schedule_has_a_flag():
    fields = [field.name for field in dataclasses.fields(tsne.Schedule)]
    args = _parser.parse(["tsne", "data.csv", "-o", "-", *(f"--{name.replace('_', '-')}=1" for name in fields)])
    assert args.schedule == dict.fromkeys(fields, 1)


@pytest.mark.parametrize(("flags", "reduce_to"), [("", 50), ("--reduce-to 0", None), ("--metric manhattan", None)])
def test_wide_data_are_reduced_and_it_says_so(jaxops, calls, flags, reduce_to):
    np.save("wide.npy", np.tile(X, 3))
    np.save("labels.npy", BLOB)
    out, err = jaxops(f"tsne wide.npy --label-file labels.npy -o - {flags}")
    assert calls[0].get("reduce_to") == reduce_to
    assert ("reducing 60 columns to 50 principal components" in err) == bool(reduce_to)
    assert out.startswith("label,tsne_1,tsne_2\n0,")


def test_a_ruling_column_is_pointed_out_and_can_be_standardized(jaxops, calls):
    write("data.csv", X * [1e4, 0, *[1] * 18] + 0.1)
    assert "warning: column 'f0' has 100.0% of the variance" in jaxops(f"{FIT} -o map.npy").err
    assert "warning" not in jaxops(f"{FIT} -o map.npy --standardize").err
    np.testing.assert_allclose(calls[1]["x"].std(0), [1, 0, *[1] * 18], atol=1e-9)


def test_doubts_show_under_quiet_until_a_flag_settles_them(jaxops, calls):
    np.save("distances.npy", np.linalg.norm(X[:, None] - X, axis=2))
    assert "give --metric precomputed" in jaxops("tsne distances.npy -q -o map.npy").err
    assert jaxops("tsne distances.npy -q -o map.npy --metric precomputed").err == ""
    with open("data.csv", "a") as file:
        file.write(",".join(["Total", "", *map(str, X.sum(0))]))
    assert "warning: line 122 left out" in jaxops(f"{FIT} -q -o map.npy").err
    assert [len(call["x"]) for call in calls] == [120] * 3
    assert "left out" not in jaxops(f"{FIT} -q -o map.npy --summary-rows keep").err
    assert len(calls[-1]["x"]) == 121


class TestSavedRuns:
    @pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
    def test_an_interrupted_run_resumes_to_the_same_bits(self, jaxops, fitted, monkeypatch, stop):
        embed = tsne.embed

        def interrupted(*args, callback, **options):
            def watch(result):
                callback(result)
                if result.iteration == 30:
                    signal.raise_signal(stop)

            return embed(*args, callback=watch, **options)

        monkeypatch.setattr(tsne, "embed", interrupted)
        # A background job inherits an ignored SIGINT.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            err = jaxops(f"{FIT} -o map.npy --save run.npz", 128 + stop).err
        finally:
            signal.signal(signal.SIGINT, previous)
        assert f"saved iteration 30 of {fitted.iteration}; go on with --resume run.npz" in err.splitlines()[-1]
        assert not Path("map.npy").exists()
        assert jaxops("tsne --resume run.npz --save run.npz -o map.npy -o -").out.startswith("id,kind,tsne_1")
        np.testing.assert_array_equal(np.load("map.npy"), fitted.embedding)
        assert tsne.load("run.npz").attachments["labels"].tolist() == LABELS

    def test_checkpoints(self, jaxops, fitted, monkeypatch):
        saves = []
        monkeypatch.setattr(tsne.Result, "save", lambda result, *_, **__: saves.append(result.iteration))
        jaxops(f"{FIT} --save run.npz --save-every 45")
        assert saves == [*range(45, fitted.iteration, 45), fitted.iteration]

    def test_one_long_label_does_not_pad_the_others(self, jaxops, calls):
        Path("labels.txt").write_text("x" * 100_000 + "\né" * 119, "utf-8")
        jaxops(f"{FIT} --label-file labels.txt --save run.npz")
        first = jaxops("tsne --resume run.npz --save again.npz -o -").out
        assert Path("again.npz").stat().st_size < 300_000
        assert tsne.load("again.npz").attachments["labels"].tolist() == ["x" * 100_000] + ["é"] * 119
        assert first.splitlines()[2].startswith("r1,é,")

    def test_a_run_that_cannot_be_saved_does_not_cost_the_map(self, jaxops, fitted, monkeypatch):
        def fill_disk(*_, **__):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(np, "savez", fill_disk)
        *checkpoints, last = jaxops(f"{FIT} -q -o map.npy --save run.npz --save-every 100", 1).err.splitlines()
        assert last == "jaxops: error: cannot write run.npz: No space left on device"
        assert checkpoints[0].endswith("going on without the checkpoint at iteration 100")
        np.testing.assert_array_equal(np.load("map.npy"), fitted.embedding)

    def test_a_run_saved_from_python_can_be_lengthened(self, jaxops, fitted):
        fitted.save("run.npz", attachments={"labels": BLOB})
        assert jaxops("tsne --resume run.npz --late-iterations 5 --save more.npz -o -").out.startswith("label,tsne_1")
        assert tsne.load("more.npz").iteration == fitted.iteration + 5
        assert "would change nothing" in jaxops("tsne --resume run.npz --iterations 1 -o -", 1).err

    @pytest.mark.slow
    def test_new_rows_are_scaled_as_the_fitted_ones_and_matched_by_name(self, jaxops):
        units = np.geomspace(1, 1e3, 20)
        write("data.csv", X * units)
        write("new.csv", ((X[:6] + 0.1) * units)[:, ::-1], NAMES[::-1])
        jaxops(f"{FIT} --standardize --save run.npz")
        before = Path("run.npz").read_bytes()
        jaxops("tsne new.csv --into run.npz -o new.npy -o new.svg")
        expected = tsne.load("run.npz").transform((X[:6] + 0.1 - X.mean(0)) / X.std(0))
        np.testing.assert_allclose(np.load("new.npy"), expected, atol=1e-2)
        assert Path("run.npz").read_bytes() == before
        np.save("narrow.npy", X[:, :1])
        assert "has 20 features, but the new rows 1" in jaxops("tsne narrow.npy --into run.npz -o -", 1).err
        assert "give it to --resume or --into" in jaxops("tsne run.npz -o -", 1).err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("data.csv -o data.csv", 1, "never overwritten"),
        ("data.csv -o link.csv", 1, "never overwritten"),
        ("data.csv -o hard.csv", 1, "never overwritten"),
        ("x.npz --save x.npz", 1, "never overwritten"),
        ("x.npy --label-file data.csv -o data.csv", 1, "never overwritten"),
        ("--resume data.csv -o data.csv", 1, "never overwritten"),
        ("data.csv -o map.png -o ./map.png", 1, "twice"),
        ("data.csv -o nowhere/map.png", 1, "its folder does not exist"),
        ("data.csv --save .", 1, "not a regular file"),
        ("data.csv --save map.png", 1, "did you mean -o"),
        ("data.csv -o map.jpg", 1, "end it in .png"),
        ("data.csv -o map.png --components 3", 1, "a picture needs a map of 2"),
        ("data.csv -o map.png --continuous", 1, "labels that are numbers, got 'café'"),
        ("data.csv -o - --devices 999", 1, "JAX finds"),
        ("data.csv -o - --max-size 0.01", 1, "over the limit of 0.01 MiB"),
        ("absent.csv -o -", 1, "cannot read absent.csv: No such file"),
        ("--resume absent.npz -o -", 1, "cannot read absent.npz"),
        ("--resume data.csv -o -", 1, "not a saved t-SNE run"),
        ("data.csv -o - --init data.csv", 1, "--init needs 2 coordinates for each of 120 rows, got (120, 20)"),
        ("data.csv -o - --max-size 1e308", 2, "--max-size: expected"),
        ("data.csv -o a.png --point-size 1e200", 2, "--point-size: expected"),
        ("data.csv", 2, "give an output"),
        ("-o -", 2, "give a FILE"),
        ("data.csv -o - --perplexity 0", 2, "--perplexity: expected"),
        ("data.csv -o - --encoding rot13", 2, "--encoding: expected"),
        ("data.csv -o - --save-every 5", 2, "needs --save"),
        ("data.csv -o - --resume run.npz", 2, "takes no FILE"),
        ("--resume run.npz -o - --seed 0", 2, "--seed cannot be used with --resume"),
        ("data.csv --into run.npz -o - --iterations 5", 2, "--iterations cannot be used with --into"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(jaxops, calls, line, status, message):
    Path("link.csv").symlink_to("data.csv")
    Path("hard.csv").hardlink_to("data.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    out, err = jaxops(f"tsne -q {line}", status)
    assert (out, calls, err.count("\n")) == ("", [], 1)
    assert err.startswith("jaxops: error: ")
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_file_on_standard_input_is_not_overwritten(jaxops, monkeypatch):
    with open("data.csv") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "never overwritten" in jaxops("tsne - -o data.csv", 1).err


def test_the_librarys_messages_name_the_line(jaxops):
    write("data.csv", X * (np.arange(120) != 5)[:, None])
    assert "warning: line 7 is all zeros" in jaxops(f"{FIT} -o - --metric cosine").err
    write("data.csv", X * np.where(np.arange(120) == 5, 1e20, 1)[:, None])
    assert "error: line 7 lies over" in jaxops(f"{FIT} -o -", 1).err


def test_an_earlier_output_is_a_start(jaxops, calls, fitted):
    np.savez("coded.npz", x=X, leiden=BLOB)
    jaxops("tsne coded.npz -o first.csv")
    jaxops("tsne coded.npz -o second.csv --init first.csv")
    np.testing.assert_array_equal(np.float32(calls[1]["init"]), fitted.embedding)
    scipy.sparse.save_npz("start.npz", scipy.sparse.csr_array(X[:, :2]))
    jaxops("tsne coded.npz -o second.csv --init start.npz")
    np.testing.assert_array_equal(calls[2]["init"], X[:, :2])


def test_a_file_does_not_hide_a_named_start(jaxops, calls, fitted):
    with open("spectral", "wb") as file:
        np.save(file, fitted.embedding)
    jaxops(f"{FIT} -o - --init spectral")
    jaxops(f"{FIT} -o - --init ./spectral")
    assert calls[0]["init"] == "spectral"
    np.testing.assert_array_equal(calls[1]["init"], fitted.embedding)


def test_either_byte_order_gives_the_same_map(jaxops, fitted):
    np.save("big.npy", X.astype(">f8"))
    jaxops("tsne big.npy --perplexity 10 -o map.npy")
    np.testing.assert_array_equal(np.load("map.npy"), fitted.embedding)


def test_a_picture_without_matplotlib_names_the_extra(jaxops, calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "'cli' extra" in jaxops(f"{FIT} -o map.png", 1).err
    assert not calls
