"""Outputs are whole, inert, no more readable than before, and independent of each other."""

import contextlib
import csv
import io
import os
import resource
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops._files import write_atomically
from jaxops.cli import _outputs
from jaxops.cli._read import Text

POINTS = np.random.default_rng(0).normal(size=(120, 2)).astype(np.float32)
MAP = _outputs.Map(POINTS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def files_limited_to(size):
    """A write past the limit is cut short and then fails, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("name", ["old.npy", "old.csv", "old.png", "old.svg"])
def test_a_disk_that_fills_at_the_last_byte_leaves_the_old_file(name):
    _outputs.write([name], MAP)
    size = Path(name).stat().st_size
    Path(name).write_text("old")
    with pytest.raises(OSError, match=f"^cannot write {name}: File too large$"), files_limited_to(size - 1):
        _outputs.write([name], MAP)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "old"}


def test_one_failure_loses_no_other_output(monkeypatch):
    monkeypatch.setattr("jaxops.plot.scatter", lambda *_, **__: 1 / 0)
    message = "^run.npz failed; cannot write a.csv: File too large; cannot write a.png: division by zero$"
    with pytest.raises(OSError, match=message), files_limited_to(1500):
        _outputs.write(["a.csv", "a.png", "a.npy"], MAP, ["run.npz failed"])
    assert os.listdir() == ["a.npy"]
    np.testing.assert_array_equal(np.load("a.npy"), POINTS)


@pytest.mark.parametrize(
    ("sink", "status", "said"),
    [("closed pipe", 141, ""), ("/dev/full", 1, "cannot write standard output: No space left on device")],
)
def test_standard_output_does_not_cost_the_files(sink, status, said):
    script = """
import sys, numpy
from jaxops.cli import _ops, _outputs, main
_ops.run = lambda _: _outputs.write(["-", "a.csv"], _outputs.Map(numpy.zeros((3, 2))))
sys.exit(main(["ops"]))
"""
    if sink == "closed pipe":
        reader, sink = os.pipe()
        os.close(reader)
    elif not os.path.exists(sink):
        pytest.skip("needs /dev/full")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with open(sink, "wb") as out:
        done = subprocess.run([sys.executable, "-c", script], stdout=out, stderr=subprocess.PIPE, env=environment)
    assert (done.returncode, done.stderr.decode()) == (status, "wrote a.csv\n" + (said and f"jaxops: error: {said}\n"))
    assert len(Path("a.csv").read_text().splitlines()) == 4


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_new_file_is_never_more_readable_than_the_old(mode):
    Path("secret").write_text("old")
    os.chmod("secret", mode)
    os.utime("secret", (0, 0))
    with write_atomically("secret") as file:
        file.write(b"new")
        (partial,) = Path().glob(".*")
        assert stat.S_IMODE(partial.stat().st_mode) & ~mode == 0
    assert (stat.S_IMODE(os.stat("secret").st_mode), Path("secret").read_text()) == (mode, "new")
    assert os.stat("secret").st_mtime > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_a_groups_access_stays_with_it_or_lapses(monkeypatch):
    Path("shared").touch(0o640)
    os.chown("shared", 7, 7)
    for expected in [(7, 7, 0o640), (0, os.getegid(), 0o600)]:
        with write_atomically("shared") as file:
            file.write(b"new")
        status = os.stat("shared")
        assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == expected
        monkeypatch.setattr(os, "chown", lambda *_: os.stat("absent"))


def written(cells, name="name"):
    _outputs._write_table(file := io.BytesIO(), _outputs.Map(POINTS[: len(cells)], Text(name, cells)), ",")
    return file.getvalue().decode()


def test_a_formula_gets_an_apostrophe_and_a_number_none():
    rows = csv.reader(written(["=A1", "+A1", "-A1", "@A1", "a;=A1", "-1.5"], "=name").splitlines())
    assert [row[0] for row in rows] == ["'=name", "'=A1", "'+A1", "'-A1", "'@A1", "a;=A1", "-1.5"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('x=@ ,;\t\r\n\x01"\ufeff\uff1d', max_size=4), min_size=1, max_size=3))
def test_any_text_reads_back_and_no_cell_is_a_formula(cells):
    _, *rows = csv.reader(io.StringIO(written(cells), newline=""))
    assert [row[0].removeprefix("'") for row in rows] == cells
    # A spreadsheet may expect another separator.
    for separator in ",;\t":
        for row in csv.reader(io.StringIO(written(cells), newline=""), delimiter=separator):
            assert not any(cell.lstrip(" \t\r\n\x01\ufeff").startswith(("=", "@", "\uff1d")) for cell in row)
