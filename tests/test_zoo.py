"""The zoo counts and compares honestly. Only a Flax model is built, since most others need an extra."""

import ast
import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import markdown, report, tables
from benchmarks.cases import zoo as cases
from benchmarks.revision import ROOT
from benchmarks.zoo import __main__ as listing
from benchmarks.zoo.columns import differences
from benchmarks.zoo.models import BY_TITLE, DEEP, FOR_GPU, MODELS

LIBRARIES = ROOT / "benchmarks/zoo/libraries"


def test_the_list_and_the_libraries_have_the_same_builders_and_no_builder_knows_of_jaxops():
    builders = set()
    for path in LIBRARIES.glob("*.py"):
        source = path.read_text("utf-8")
        assert "jaxops" not in source, path
        functions = (node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
        builders |= {f"{path.stem}.{name}" for name in functions if not name.startswith("_")}
    assert builders == {model.builder for model in (*MODELS, *DEEP)}


def test_every_plan_has_its_own_title():
    assert len({model.title for model in FOR_GPU}) == len(FOR_GPU)


def test_each_array_is_measured_beside_itself_unless_it_is_noise():
    expected = [np.array([100.0, 0]), np.array([1.0, 0]), np.array([1e-9, 0])]
    nudged = [np.array([100.0, 0]), np.array([1.0, 1e-6]), np.array([-1e-9, 0])]
    actual = [np.array([100.0, 1e-3]), np.array([1.0, 1e-4]), np.array([0.0, 0])]
    assert differences(actual, nudged, expected) == pytest.approx((1e-4, 1e-6))


@pytest.mark.parametrize("actual", [[1.1, 0], [np.nan, 0], [1, 0.1]])
def test_a_wrong_gradient_fails_its_row(actual):
    with pytest.raises(AssertionError, match="differs by"):
        differences(list(np.array(actual)), list(np.array([1, 1e-9])), list(np.array([1, -1e-9])))


@pytest.mark.slow
def test_the_table_has_a_models_patterns_memory_and_agreement_and_names_a_missing_library(tmp_path, monkeypatch):
    whole = BY_TITLE["Linen transformer, padded"]
    small = replace(whole, patterns=2, size=whole.size._replace(width=128, layers=1))
    monkeypatch.setitem(BY_TITLE, small.title, small)
    monkeypatch.setattr(cases, "MODELS", [small, replace(small, title="absent", builder="absent.decoder")])
    monkeypatch.setattr(tables, "tagged", lambda tag: [case for case in cases.cases() if case.tags == tag])
    monkeypatch.setattr(report, "PAGES", shutil.copytree(report.PAGES, tmp_path / "pages"))
    assert command.main(["zoo", "--seconds", "0"]) == 0
    rows = markdown.rows_of(markdown.around(report.PAGES / "optimize.md", "zoo")[1])
    patterns, before, after, lean, _, _, agreement = rows[small.title]
    assert patterns == "2 of 2"
    assert 2 < float(lean) == pytest.approx(float(before) / float(after), rel=2e-2)
    assert all(0 < float(figure) < 1e-4 for figure in agreement.split(" / "))
    assert set(rows["absent"]) == {"not installed"}


@pytest.mark.parametrize(("only", "words"), [("nothing", "matches no model"), ("(", "unterminated")])
def test_the_listing_refuses_a_bad_choice(capsys, only, words):
    with pytest.raises(SystemExit, match="2"):
        listing.main(["--only", only])
    assert words in capsys.readouterr().err
