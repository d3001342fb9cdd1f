"""Everything that lists the ops lists them all. A failure names the op that is left out."""

import re
from pathlib import Path

import jaxops
from benchmarks.cases import tagged
from tests.ops.records import BY_NAME, RECORDS
from tests.ops.support import DIFFERENTIABLE, OPS

TOOLS = {"Origin", "locate_nan", "tsne", "checking", "record_ops", "OpRecord", "execute", "list_ops", "output_shapes"}
TOOLS |= {"check_gradients", "assert_gradients", "GradientReport", "products_saveable"}
TOOLS |= {"optimize", "explain", "Explanation", "Finding"}


def test_every_public_op_has_a_record():
    ops = {record.name for record in RECORDS}
    assert set(jaxops.__all__) - TOOLS == ops | {f"{record.name}_bp" for record in DIFFERENTIABLE}
    assert len(BY_NAME) == len(RECORDS), "two records have the same name and label"


def test_an_op_without_a_rule_has_no_float_result_or_says_why():
    floats = {record.name for record in RECORDS if record.floats and record.result is None}
    assert floats - {record.name for record in DIFFERENTIABLE} == {"barnes_gains"}  # a step of an optimiser


def test_every_op_has_a_timed_case():
    assert set(OPS) - {case.op for case in tagged("op")} == set()


def test_every_op_is_in_the_manual():
    names = ("ops.md", "layers.md", "heads.md", "experts.md", "sequences.md", "vision.md", "linalg.md")
    pages = (Path(__file__).parents[2] / "docs" / name for name in names)
    manual = "".join(page.read_text("utf-8").partition("## Speed")[0] for page in pages)
    assert set(OPS) - set(re.findall(r"`(\w+)[`(]", manual)) == set()


def test_an_exemption_names_a_test():
    source = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    assert [test for record in RECORDS for test in record.exempt if f"def {test}(" not in source] == []
