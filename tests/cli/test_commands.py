"""The entry point, `jaxops ops` and `jaxops demo`."""

import argparse
import importlib.metadata
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxops
from jaxops import tsne
from jaxops.cli import _demo_language, _ops, main

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("line", "status", "said", "slow"),
    [
        ("tsne --help", 0, "--perplexity", {"jax", "numpy"}),
        ("tsne absent.csv -o -", 1, "cannot read absent.csv", {"jax", "matplotlib"}),
    ],
)
def test_help_and_early_errors_wait_for_no_slow_import(line, status, said, slow):
    command = [sys.executable, "-X", "importtime", "-m", "jaxops", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert done.returncode == status
    assert said in done.stdout + done.stderr
    assert "argparse" in imported
    assert not slow & imported


def test_a_signal_ends_the_process_with_one_line_and_that_signal():
    command = [sys.executable, "-m", "jaxops", "tsne", "-", "-o", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        process.stdin.write(b"1,2\n" * 2**19)  # more than a pipe holds, so it returns once the command is reading
        process.terminate()
        _, err = process.communicate()
    assert (process.returncode, err) == (-signal.SIGTERM, b"jaxops: error: interrupted\n")


def test_a_signal_that_lands_in_a_finaliser_is_not_lost(monkeypatch, capsys):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def work(args):
        Garbage()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr("jaxops.cli._ops.run", work)
    assert main(["ops"]) == 128 + signal.SIGTERM
    assert capsys.readouterr().err == "jaxops: error: interrupted\n"


def test_the_manual_has_every_flag_and_no_other(capsys):
    for command in ([], ["tsne"], ["demo"], ["ops"]):
        assert main([*command, "--help"]) == 0
    flags = re.compile(r"(?<![\w-])--[a-z][a-z-]+")
    assert set(flags.findall(capsys.readouterr().out)) == set(flags.findall((ROOT / "docs/cli.md").read_text("utf-8")))


def test_the_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.split() == ["jaxops", jaxops.__version__]
    assert jaxops.__version__ == importlib.metadata.version("jaxops")


def test_ops_lists_every_name(capsys):
    assert main(["ops"]) == 0
    out = capsys.readouterr().out
    rules = {f"{name}_bp" for name in re.findall(r"^(\w+) +yes ", out, re.MULTILINE)}
    assert {"reduce_sum_bp", "conv2d_bp"} <= rules <= set(jaxops.list_ops())
    assert set(jaxops.list_ops()) - rules <= set(re.findall(r"\w+", out))


def test_ops_describes_one_by_its_synonym(capsys):
    assert main(["ops", "ScatterAdd"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("scatter_add\n")
    assert "scatter_add_bp" in out
    assert "jaxops.scatter_add(x, indices, updates" in out


def test_ops_describes_every_name(capsys):
    for name in jaxops.list_ops():
        _ops.run(argparse.Namespace(name=name))
        assert re.match(r"\w+\n(  synonyms .*\n)?  (inputs|arguments) +\S", capsys.readouterr().out), name
    assert main(["ops", "sconv2d_bp"]) == 0
    assert "x, grad, weights, [point_weights], [bias]" in capsys.readouterr().out


def test_ops_says_where_libnd4j_differs(capsys):
    assert main(["ops", "unsorted_segment_min"]) == 0
    assert "an empty segment holds the dtype's largest value" in capsys.readouterr().out


def test_ops_suggests_the_nearest_name(capsys):
    assert main(["ops", "scater_add"]) == 1
    assert "did you mean 'scatter_add'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_transformer_of_the_demo_learns_alike_in_less_memory_when_optimized(monkeypatch, capsys):
    lines = []
    monkeypatch.setattr(_demo_language.log, "info", lines.append)
    _demo_language.run()
    text = "\n".join(lines)
    plain, ours = np.array(re.findall(r"loss (\S+) to (\S+),", text), float)
    is_half = _demo_language._DTYPE.now() != np.float32
    np.testing.assert_allclose(ours, plain, atol=2e-2 if is_half else 2e-3)
    assert ours[1] < ours[0]
    before, after = map(float, re.search(r"([\d.]+) MB before, ([\d.]+) MB after", text).groups())
    assert after < before / 3
    assert float(re.search(r"differ by at most (\S+)", text)[1]) <= (0.05 if is_half else 1e-5)
    assert "_demo_language.py:" in text
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_learns_and_draws_the_digits(tmp_path, capsys, monkeypatch):
    """Two pixels stand in for the map, to spare compiling t-SNE for this shape. .ci/package runs the demo whole."""
    images, digits = load_digits(return_X_y=True)
    monkeypatch.setattr(_demo_language, "run", lambda: None)
    monkeypatch.setattr(
        tsne, "embed", lambda x, **_: SimpleNamespace(embedding=x[:, 20:22], kl_divergence=1, iteration=1)
    )
    assert main(["demo", "-o", str(tmp_path / "digits.png"), "-o", str(tmp_path / "digits.csv")]) == 0
    assert float(re.search(r"accuracy .*: ([\d.]+)%", capsys.readouterr().err)[1]) > 90
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")
    written = np.loadtxt(tmp_path / "digits.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(written, np.column_stack([digits, images[:, 20:22]]))
