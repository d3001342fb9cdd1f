"""The benchmarks compare like with like, and their tables and report hide nothing."""

import ast
import dataclasses
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxops
from benchmarks import __main__ as command
from benchmarks import accelerator, cudnn, machine, markdown, report, tables, tuned
from benchmarks.cases import CASES, tagged
from benchmarks.measure import difference, with_gradients
from benchmarks.plans import draws, timing
from benchmarks.plans.case import Like, Planned
from benchmarks.revision import ROOT, Revision
from tests.ops.records import record_of
from tests.ops.support import assert_close, run
from tests.ops.test_attention_cudnn import calls  # noqa: F401

BRIEFLY = ["--seconds", "0", "--elements", "10000"]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.title)


def test_the_benchmarks_import_nothing_from_the_tests():
    for path in ROOT.glob("benchmarks/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            assert "tests" not in {name.partition(".")[0] for name in names}, path


def test_every_case_has_its_own_title_and_is_measured_by_some_command():
    assert len({case.title for case in CASES}) == len(CASES)
    tags = {tag for case in CASES for tag in case.tags.split()}
    assert tags == {table.tag for table in tables.TABLES} | {"model"}


@pytest.mark.parametrize("table", tables.TABLES, ids=lambda table: table.name)
def test_a_table_stands_once_in_its_page_and_names_its_machine(table):
    before, text, after = markdown.around(report.page(table), table.name)
    assert (before + after).count(f"<!-- table: {table.name} -->") == 1
    assert text.lstrip().startswith(("Measured ", "This table has not been measured."))


@pytest.mark.slow
@each(tagged("op"))
def test_an_op_and_its_plain_version_do_the_same_work(case):
    call, (arrays, forms) = record_of(case).enlarged(case, 2**13), case.build(2**13)
    functions = [*forms["ours"], *forms.get("plain", [])]
    for result in run(lambda *arrays: [function(*arrays) for function in functions], *arrays):
        assert_close(result, call.expected(call.point), 1e-4)


@pytest.fixture
def short_runs(monkeypatch):
    """The tuned forms take several passes over a small model, and attention's last one is shorter."""
    for name in ("QUERIES", "ROWS", "EDGES"):
        monkeypatch.setattr(tuned, name, 40)


def _assert_forms_agree(case, dtype, tolerance):
    arrays, forms = case.build(2**13)
    arrays = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind in "fu" else x, arrays)
    ours, *others = (run(with_gradients(*forms[name]), dtype(1), *arrays) for name in ("ours", "plain", "tuned"))
    for other in others:
        difference(ours, other, tolerance)


@pytest.mark.slow
@each([case for case in tagged("model") if case.title != "MobileNet"])
def test_the_forms_of_a_step_have_the_same_value_and_gradients(case, short_runs):
    """In float32, rounding switches some of the MobileNet's ReLUs in one form only."""
    _assert_forms_agree(case, np.float32, 1e-3)


@pytest.mark.slow
@each(tagged("model"))
def test_the_forms_of_a_step_have_the_same_value_and_gradients_in_float64(case, short_runs, x64):
    """`jax.nn`'s attention takes its softmax in float32 even so."""
    _assert_forms_agree(case, np.float64, 1e-5 if case.title.startswith(("transformer", "Llama")) else 1e-9)


@pytest.mark.parametrize(("actual", "expected"), [(np.nan, 1.0), (1.0, np.nan), (np.inf, -np.inf)])
def test_what_is_not_finite_is_no_agreement(actual, expected):
    with pytest.raises(AssertionError):
        difference(actual, expected, 1e-4)


def test_a_summary_gives_the_worst_row_beside_the_mean():
    summary = markdown.summary("JAX", {"a": "0.0025", "b": "4.00", "c": "-", "d": "not installed"})
    assert summary == "Over JAX, in 2 rows: geometric mean 0.10, median 2.00, at worst 4.00 (b)."


@pytest.fixture
def cases(tmp_path, monkeypatch):
    """The list of cases, cut to two, on a machine without peers and with a copy of the pages."""
    chosen = [case for case in tagged("op") if case.title in ("trace", "reduce_sum")]
    monkeypatch.setattr(tables, "tagged", lambda tag: chosen)
    monkeypatch.setattr(machine, "version", lambda package: None)
    monkeypatch.setattr(report, "PAGES", shutil.copytree(report.PAGES, tmp_path / "pages"))
    return chosen


def _page():
    return markdown.around(report.PAGES / "ops.md", "ops")


def test_the_command_writes_one_table_with_its_method_and_leaves_the_rest(cases):
    old = _page()
    assert command.main(["ops", *BRIEFLY]) == 0
    before, text, after = _page()
    assert (before, after) == (old[0], old[2])
    for words in (machine.hardware(), f"JAX {jax.__version__}", "10,000 elements", "PyTorch was not", "at worst"):
        assert words in text
    assert list(markdown.rows_of(text)) == ["Work", "trace", "reduce_sum"]
    assert markdown.rows_of(text)["trace"][2] == "not installed"


def test_some_rows_are_written_only_among_rows_that_were_measured_alike(cases, capsys):
    old = _page()
    for options in (["--print"], ["--only", "trace"]):
        assert command.main(["ops", *BRIEFLY, *options]) == 0
        assert "| trace |" in capsys.readouterr().out
        assert _page() == old
    command.main(["ops", *BRIEFLY])
    whole = markdown.rows_of(_page()[1])
    cases[0] = dataclasses.replace(cases[0], plain=None)
    command.main(["ops", *BRIEFLY, "--only", "trace"])
    rows = markdown.rows_of(_page()[1])
    assert (rows["trace"][1], rows["reduce_sum"]) == ("-", whole["reduce_sum"])


def test_a_row_whose_forms_disagree_fails_and_says_so(cases):
    cases[1] = dataclasses.replace(cases[1], plain=lambda x, axis: x.mean(axis), tolerance=1e-3)
    assert command.main(["ops", *BRIEFLY]) == 1
    assert "| reduce_sum | FAILED: AssertionError: differs by" in _page()[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["opz"], "Got 'opz'"),
        (["--only", "nothing"], "matches no row"),
        (["--only", "("], "unterminated"),
        (["--elements", "5"], "at least 10000"),
        (["--seconds", "nan"], "must be finite"),
    ],
)
def test_the_command_refuses_bad_arguments(cases, capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it needs a git checkout")
def test_a_revision_has_its_own_jaxops_and_is_timed_beside_the_present_one():
    with Revision("HEAD").loaded():
        assert __import__("jaxops").__file__ != jaxops.__file__
    assert sys.modules["jaxops"] is jaxops
    with pytest.raises(ValueError, match="git finds no jaxops at 'no such revision'"):
        Revision("no such revision")
    old, arguments = _page(), ["ops", "--only", "^trace", "--base", "HEAD", *BRIEFLY]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, text=True)
    assert "-" not in markdown.rows_of(printed)["trace"]
    assert _page() == old


def test_the_report_of_one_op(tmp_path):
    report = tmp_path / "report.md"
    assert accelerator.main(["--only", "^trace, ", "--output", str(report)]) == 0
    assert "2 passed, 0 failed, 0 not run" in report.read_text()


def test_on_an_nvidia_gpu_cudnn_is_checked_first(monkeypatch):
    monkeypatch.setattr(machine, "is_nvidia", lambda: True)
    assert next(iter(next(accelerator.sections(1000)).rows)).startswith("cuDNN,")


@pytest.mark.parametrize("drawn", [True, False])
def test_a_planned_case_is_timed_beside_its_rivals_and_compared_with_the_first(tmp_path, drawn):
    likes = [Like((8, 4), "float32"), Like((5,), "int32", draw=draws.between(0, 8))]
    values = None if drawn else lambda: [np.ones((8, 4)), np.arange(5)]
    rivals = {"near": lambda x, i: 1.02 * x[i], "plain": lambda x, i: x[i]}
    case, report = Planned("gather", "gather", likes, jaxops.gather, rivals, values=values), tmp_path / "report.md"
    assert accelerator.run([accelerator.speeds("Ops", [case])], report, 60)
    _, _, best, _, apart = markdown.rows_of(report.read_text())["gather"]
    assert (best in rivals, apart, "at worst" in report.read_text()) == (True, "2e-02", True)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "apart"), [(2, "1e+00"), (np.nan, "nan")])
def test_a_timed_case_fails_if_it_differs_from_its_rival(tmp_path, factor, apart):
    case = Planned("wrong", "", [Like((8,), "float32")], lambda x: factor * x, {"plain": lambda x: x})
    assert not accelerator.run([accelerator.speeds("Ops", [case])], tmp_path / "report.md", 60)
    assert f"differs from plain by {apart}" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("row", cudnn.rows())
def test_the_check_of_cudnn_passes_with_a_stand_in_for_the_kernel(row, calls, monkeypatch):  # noqa: F811
    monkeypatch.setattr(cudnn, "KERNEL", "")
    assert len(cudnn.rows()[row]()()) == len(cudnn.SPOILT)
    assert calls


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it needs a device without cuDNN")
def test_the_check_of_cudnn_fails_without_the_kernel_and_without_the_guarantees(monkeypatch):
    row, ours = cudnn.rows()["cuDNN, causal, bfloat16"], jaxops.dot_product_attention
    with pytest.raises(AssertionError, match="did not take cuDNN"):
        row()

    def attend(*arrays, **options):
        return (ours if "implementation" in options else jax.nn.dot_product_attention)(*arrays, **options)

    monkeypatch.setattr(cudnn, "KERNEL", "")
    monkeypatch.setattr(jaxops, "dot_product_attention", attend)
    with pytest.raises(AssertionError, match="differs by nan"):
        row()()


def test_a_failure_and_a_lack_of_time_are_reported(tmp_path):
    rows = {"wrong": lambda: [difference(np.ones(2), np.float32([1, 1.1]), 1e-4)], "right": lambda: ["0"]}
    sections, report = [accelerator.Section("Ops", ["op", "difference"], rows)], tmp_path / "report.md"
    assert not accelerator.run(sections, report, 60)
    assert "| wrong | FAILED: AssertionError: differs by 9.1e-02 |\n| right | 0 |" in report.read_text()
    assert not accelerator.run(sections, report, 0)
    assert "0 passed, 0 failed, 2 not run" in report.read_text()


def test_a_timing_waits_until_the_rows_beside_it_are_prepared(tmp_path):
    events = []

    def row():
        events.append("prepared")
        return lambda: events.append("timed") or ["1"]

    assert accelerator.run([accelerator.Section("Ops", ["op", "ms"], {"a": row, "b": row})], tmp_path / "report.md", 60)
    assert events == ["prepared", "prepared", "timed", "timed"]


@pytest.mark.slow
def test_forms_that_disagree_are_timed_only_if_jaxops_is_the_closer_to_the_exact_one():
    def timed(exact):
        case = Planned("step", "", [Like((8,), "float32")], lambda x: 2 * x, {"plain": lambda x: 3 * x}, steps=True)
        return timing.prepared(dataclasses.replace(case, exact=exact), 0)()

    assert timed(lambda x: 2.1 * x)[-1] == "3e-01"
    for exact in (None, lambda x: 2.9 * x):
        with pytest.raises(AssertionError, match="differs from plain"):
            timed(exact)
