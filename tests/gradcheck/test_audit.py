"""The audit covers what it says, its findings are right, and it excuses nothing else."""

import ast
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.gradcheck import audit, findings, library_calls
from jaxops import gradcheck
from tests.gradcheck import op_calls

STEP = 4e-6  # below the scale of every constant that softens a singularity here, and enough for a second difference


def by_differences(f, argnum=0):
    def gradient(*args):
        x = jnp.asarray(args[argnum])
        steps = STEP * np.eye(x.size).reshape(x.size, *x.shape)
        up, down = (jnp.stack([f(*args[:argnum], x + s, *args[argnum + 1 :]) for s in row]) for row in (steps, -steps))
        return ((up - down) / (2 * STEP)).reshape(x.shape)

    return gradient


@pytest.mark.slow
@pytest.mark.parametrize("finding", findings.FINDINGS, ids=lambda finding: finding.names.split()[0])
def test_a_right_value_is_the_slope_of_the_function_itself(finding, monkeypatch):
    monkeypatch.setitem(findings.NAMES, "grad", by_differences)
    with jax.enable_x64(True):
        for name in finding.names.split():
            assert finding.result(name) == pytest.approx(float(finding.right), rel=2e-3, abs=5e-4)


def test_the_manual_lists_only_tested_lines_with_their_right_values():
    page = (Path(__file__).parents[2] / "docs/benchmarks/gradcheck.md").read_text("utf-8")
    rows = re.findall(r"^\| `(grad\(.*?)` \| .*? \| (.*?) \|", page, re.MULTILINE)
    tested = {each.line.format(each.names.split()[0]): float(each.right) for each in findings.FINDINGS}
    assert len(rows) >= 3
    for line, valid in rows:
        assert np.mean([float(end) for end in valid.split(" to ")]) == pytest.approx(tested[line], rel=1e-3)


def test_a_finding_explains_only_its_own_kind_of_failure(monkeypatch):
    line = findings.Finding("jnp.sqrt jnp.cbrt jnp.abs", "grad(lambda x: {}(x * x))(0.0)", 0, spread=1)
    monkeypatch.setattr(findings, "FINDINGS", [line])
    monkeypatch.setattr(findings, "explains", findings.explains.__wrapped__)

    def verdict(name, *faults):
        return audit.verdict({"name": name, "status": "fail", "faults": faults})

    assert verdict("jnp.sqrt", ["gradient", "nan"]) == "real fault"
    assert verdict("jnp.abs", ["gradient", "nan"]) == "false alarm"  # Its line is right.
    assert verdict("jnp.sin", ["gradient", "nan"]) == "false alarm"
    assert verdict("jnp.sqrt", ["second order", "nan"]) == "false alarm"
    assert verdict("jnp.sqrt", ["gradient", "nan"], ["gradient", "factor"]) == "false alarm"


def test_every_option_of_every_op_is_set():
    unset = {}
    for record in op_calls.records():
        parameters = inspect.signature(getattr(jaxops, record.name)).parameters
        options = {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
        given = {*list(parameters)[: len(record.arrays)], *record.keywords, *record.options, *op_calls.NOT_SET}
        unset[record.name] = unset.get(record.name, options) - given
    assert {name: options for name, options in unset.items() if options} == {}


@pytest.mark.slow
def test_the_audit_runs_and_has_three_hundred_library_calls(capsys):
    assert len(list(library_calls.calls())) >= 300
    assert audit.main(["--only", r"^(jnp\.sin|jaxops\.trace #1)$", "--workers", "1", "--also", op_calls.__name__]) == 0
    assert "| **All** | 2 | 2 | 0 | 0 | 0 |" in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(Path(gradcheck.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_thresholds_have_names(path):
    """Inside a function stand only the small numbers of formulas, and the defaults in its signature."""
    functions = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.FunctionDef)]
    constants = [node for f in functions for s in f.body for node in ast.walk(s) if isinstance(node, ast.Constant)]
    numbers = [node for node in constants if isinstance(node.value, int | float)]
    assert [(node.lineno, node.value) for node in numbers if node.value not in (0, 0.5, 1, 2, 3, 4)] == []


@pytest.mark.slow
def test_every_call_of_an_op_gives_floats_so_that_none_ends_an_audit():
    for call in op_calls.calls():
        results = jax.eval_shape(call.f, *call.draw(np.random.default_rng(0)))
        assert any(x.dtype.kind == "f" for x in jax.tree.leaves(results)), call.name
