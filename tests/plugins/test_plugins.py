"""The choice of tests under a budget, and what is reported, on a toy project."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ops.records import RECORDS
from tests.plugins import budget, changes

ROOT = Path(__file__).parents[2]
GENERIC = """
import types, pytest

@pytest.mark.parametrize("record", [types.SimpleNamespace(name=name) for name in NAMES], ids=NAMES)
def test_it(record): pass
"""
FILES = {
    "pytest.ini": "[pytest]",
    "jaxops/_numerics/floats.py": "",
    "jaxops/_numerics/windows.py": "from . import floats",
    "jaxops/forward/pool.py": "from jaxops._numerics.windows import slide",
    "jaxops/ops/__init__.py": "from jaxops.ops import clip, pool, scan",
    "jaxops/ops/clip.py": "@op\ndef clip_by_norm(x): ...",
    "jaxops/ops/pool.py": "from jaxops.forward import pool\n@op\ndef max_pool(x): ...",
    "jaxops/ops/scan.py": "@op\ndef cumsum(x): ...",
    "jaxops/libnd4j/pools.py": "from jaxops.ops.pool import max_pool",
    "jaxops/tsne/grid.py": "import jaxops._numerics.floats",
    "tests/ops/records/scan.py": "NAMES = 'cumsum', 'clip_by_norm'",
    "tests/ops/test_generic.py": "NAMES = ['cumsum', 'max_pool', 'clip_by_norm']" + GENERIC,
    "tests/ops/test_mixed.py": "def test_one(): 'records.scan'\ndef test_other(): 'max_pool_bp'",
    "tests/ops/test_pool.py": "def test_windows(): pass",
    "tests/tsne/test_grid.py": "def test_grid(): pass",
}


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text + "\n")


def commit(root, files, hour):
    write(root, files)
    env = os.environ | {"GIT_COMMITTER_DATE": f"{1_700_000_000 + 3600 * hour} +0000", "GIT_CONFIG_GLOBAL": os.devnull}
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m change"):
        subprocess.run(["git", *command.split()], cwd=root, env=env, check=True, capture_output=True)


def run(root, *options):
    plugins = ["-pxdist.plugin", "-ptests.plugins.budget", "-ptests.plugins.peers", "-pno:cacheprovider"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-P", "-m", "pytest", *plugins, *options]
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)


@pytest.fixture
def toy(tmp_path):
    commit(tmp_path / "toy", FILES | {".gitignore": "__pycache__"}, hour=0)
    return tmp_path / "toy"


def test_the_op_of_every_record_has_a_family():
    assert {record.name for record in RECORDS} <= changes.Project(ROOT).family_of.keys()


@pytest.mark.parametrize(
    ("path", "direct", "reached"),
    [
        ("jaxops/forward/pool.py", {"pool"}, {"ops"}),
        ("jaxops/_numerics/floats.py", {"numerics"}, {"pool", "ops", "tsne"}),
        ("jaxops/tsne/deleted.py", {"tsne"}, set()),
        ("tests/ops/records/scan.py", {"scan", "clip"}, set()),
        ("tests/tsne/test_grid.py", {"tests/tsne/test_grid.py"}, set()),
        ("docs/ops.md", {"docs"}, set()),
    ],
)
def test_a_change_reaches_its_topic_and_its_importers(toy, path, direct, reached):
    expected = dict.fromkeys(direct, 1) | dict.fromkeys(reached, changes.THROUGH_IMPORTS)
    assert changes.Project(toy).touched({path: 1}) == expected


def test_recent_changes_are_those_of_the_last_hours_and_the_uncommitted(toy):
    for name, hour in (("old", 1), ("earlier", 3), ("last", 5)):
        commit(toy, {name: ""}, hour)
    write(toy, {"docs/new.md": ""})
    assert changes.history(toy) == ({"docs/new.md": changes.UNCOMMITTED, "last": 1, "earlier": 3}, 4)


def test_without_history_nothing_is_touched_and_the_order_still_moves(toy, tmp_path):
    assert changes.history(tmp_path)[0] == {}
    turns = set()
    for hour in (1, 2):
        commit(toy, {"file": str(hour)}, hour)
        changes.git(tmp_path, "clone", "--depth=1", toy.as_uri(), str(hour))
        changed, turn = changes.history(tmp_path / str(hour))
        assert changed == {}
        turns.add(turn)
    assert len(turns) == 2


MATRIX = {
    (family, file, op): ([family, file], f"{family}{op}") for family in "abcdef" for file in "uvwxy" for op in range(10)
}


def first(count, delays, turn):
    return [test for _, _, members in budget.schedule(MATRIX, delays, turn) for test in members][:count]


@pytest.mark.parametrize("turn", [0, 7, 1_700_000_000])
def test_a_third_at_a_time_covers_everything_in_five_commits(turn):
    assert {test for step in range(5) for test in first(100, {}, turn + step)} == set(MATRIX)


def test_a_short_budget_is_shared_among_the_families_and_the_files():
    shares = collections.Counter(test[:2] for test in first(100, dict.fromkeys("abcdef", 1), 0))
    assert len(shares) == 30
    assert set(shares.values()) <= {2, 3, 4, 5}


def test_a_more_recent_change_gets_more_of_a_short_budget():
    shares = collections.Counter(test[0] for test in first(50, {"a": 4, "b": 1}, 0))
    assert shares == pytest.approx({"a": 10, "b": 40}, abs=2)


def test_every_case_of_a_changed_family_runs_first(toy):
    commit(toy, {"jaxops/backward/pool.py": ""}, hour=1)
    result = run(toy, "--budget=600", "-v")
    order = [line.split()[0].partition("::")[2] for line in result.stdout.splitlines() if "PASSED" in line]
    assert set(order[:3]) == {"test_it[max_pool]", "test_other", "test_windows"}
    assert "budget: touched: 3 ran, 0 left out\nbudget: untouched: 4 ran, 0 left out" in result.stdout
    assert result.returncode == 0


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_failure_fails_the_run_and_what_is_left_out_does_not_pass(toy, workers):
    late = "import time\ndef test_late():\n    now = time.time\n    time.time = lambda: now() + 601\n    assert False"
    write(toy, {"tests/tsne/test_late.py": late})
    result = run(toy, "--budget=600", workers)
    assert "budget: touched: 1 ran, 0 left out\nbudget: untouched: 0 ran, 7 left out" in result.stdout
    assert "left out: clip 1 of 1, pool 3 of 3, scan 2 of 2, tsne 1 of 1" in result.stdout
    assert "= 1 failed in" in result.stdout
    assert result.returncode == pytest.ExitCode.TESTS_FAILED


def test_a_budget_that_lets_nothing_run_fails(toy):
    assert run(toy, "--budget=0").returncode == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_peer_that_does_not_import_is_named(toy):
    tests = "import pytest\ndef test_peer(): pytest.importorskip('absent')\ndef test_exempt(): pytest.skip('exempt')"
    write(toy, {"test_some.py": tests, "test_whole.py": "import pytest\npytest.importorskip('absent')"})
    lines = [line for line in run(toy).stdout.splitlines() if line.startswith("PEER MISSING")]
    assert [line.split(": ")[1:3] for line in lines] == [
        [test, "could not import 'absent'"] for test in ("test_some.py::test_peer", "test_whole.py")
    ]
