"""The benchmarks compare like with like, and their report hides nothing."""

import jax
import numpy as np
import pytest

from benchmarks import accelerator, timing
from benchmarks.models import IN_BFLOAT16, MODELS
from tests.ops.support import assert_close, run


@pytest.mark.slow
@pytest.mark.parametrize("case", list(timing.cases(2**13)), ids=lambda case: case.title)
def test_an_op_and_its_plain_version_do_the_same_work(case):
    call = case.build()
    functions = [call.op, *([call.using(case.timed.plain)] if case.timed.plain else [])]
    for result in run(lambda *arrays: [function(*arrays) for function in functions], *call.arrays):
        assert_close(result, call.expected(call.point), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name != "MobileNet"])
def test_a_model_and_its_plain_version_have_the_same_gradients(name):
    """In float32, rounding switches some of the MobileNet's ReLUs in one version only."""
    model = MODELS[name](np.random.default_rng(0), 2**13)
    steps = [run(jax.value_and_grad(loss), model.weights, *model.batch) for loss in (model.ours, model.plain)]
    accelerator.difference(*steps, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_plain_version_have_the_same_gradients_in_float64(name):
    """`jax.nn`'s attention takes its softmax in float32 even so."""
    model = MODELS[name](np.random.default_rng(0), 2**13)
    arguments = jax.tree.map(lambda x: np.float64(x) if x.dtype.kind in "fu" else x, (model.weights, *model.batch))
    with jax.enable_x64(True):
        steps = [run(jax.value_and_grad(loss), *arguments) for loss in (model.ours, model.plain)]
    accelerator.difference(*steps, 1e-5 if name == "transformer" else 1e-9)


def test_the_report_of_one_op(tmp_path):
    report = tmp_path / "report.md"
    assert accelerator.main(["--only", "^trace", "--elements", "10000", "--output", str(report)]) == 0
    assert "3 passed, 0 failed, 0 not run" in report.read_text()
    assert "at worst" in report.read_text()


def test_a_failure_and_a_lack_of_time_are_reported(tmp_path):
    rows = {"wrong": lambda: [accelerator.difference(np.ones(2), np.float32([1, 1.1]), 1e-4)], "right": lambda: ["0"]}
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
@pytest.mark.parametrize("name", [name for name in IN_BFLOAT16 if "cudnn" not in name])
def test_the_two_versions_in_bfloat16_do_the_same_work(name):
    model = IN_BFLOAT16[name](np.random.default_rng(0), 2**10)
    ours, plain = (run(jax.grad(loss), model.weights, *model.batch) for loss in (model.ours, model.plain))
    accelerator.difference(ours, plain, 0.1)


@pytest.mark.parametrize(("actual", "expected"), [(np.nan, 1.0), (1.0, np.nan), (np.inf, -np.inf)])
def test_what_is_not_finite_is_no_agreement(actual, expected):
    with pytest.raises(AssertionError):
        accelerator.difference(actual, expected, 1e-4)
