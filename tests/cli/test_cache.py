import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxops.cli import _cache

ROOT = Path(__file__).parents[2]


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """That of a command that has yet to import JAX."""
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)})
    monkeypatch.setattr(_cache, "sys", type("Bare", (), {"modules": {}}))
    return os.environ


def test_the_cache_is_private_and_limited(environment, tmp_path):
    _cache._configure(True)
    folder = Path(environment["JAX_COMPILATION_CACHE_DIR"])
    assert folder.is_relative_to(tmp_path)
    assert folder.stat().st_mode & 0o077 == 0
    assert environment["JAX_COMPILATION_CACHE_MAX_SIZE"] == str(256 * 2**20)


def test_a_folder_of_the_users_own_is_not_limited(environment):
    environment["JAX_COMPILATION_CACHE_DIR"] = "theirs"
    _cache._configure(True)
    assert environment["JAX_COMPILATION_CACHE_DIR"] == "theirs"
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" not in environment


def test_a_folder_that_cannot_be_made_is_done_without(environment, tmp_path):
    (tmp_path / "file").touch()
    environment.update(XDG_CACHE_HOME=str(tmp_path / "file"), HOME=str(tmp_path / "file"))
    _cache._configure(True)
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_our_own_cache_is_emptied_after_trouble(environment, tmp_path, caplog, is_ours):
    environment.update({} if is_ours else {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)})
    with _cache.kept(True):
        (entry := Path(environment["JAX_COMPILATION_CACHE_DIR"], "short-cache")).touch()
        _cache.log.warning("Error writing persistent compilation cache entry for 'jit_f': No space left")
    assert entry.exists() == any(record.levelname == "WARNING" for record in caplog.records) == (not is_ours)


@pytest.mark.slow
def test_a_second_table_reuses_the_programs(tmp_path):
    def run(rows, *flags):
        np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(rows, 5)))
        command = [sys.executable, "-m", "jaxops", "tsne", tmp_path / "x.npy", "-q", "-o", tmp_path / "y.npy", *flags]
        home = {"XDG_CACHE_HOME": str(tmp_path / "home"), "HOME": str(tmp_path / "home")}
        env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")} | home
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
        assert (done.returncode, done.stderr, np.load(tmp_path / "y.npy").shape) == (0, "", (rows, 2))
        return set(tmp_path.rglob("*-cache"))

    assert run(120, "--no-cache") == set()
    programs = run(120)
    assert programs
    assert run(131) == programs
    min(programs, key=lambda path: "advance" not in path.name).write_bytes(b"cut short")
    assert run(120) == set()
