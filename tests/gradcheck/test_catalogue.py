"""The benchmark's planted bugs and awkward functions, at a seed that the benchmark does not use."""

import jax.numpy as jnp
import pytest

from benchmarks.gradcheck.cases import BUGS, CORRECT
from jaxops.gradcheck import check_gradients

SEED = 1000
# test_edge_cases.py has these.
COVERED = ("one of 1,000", "sum of 500", "zero for", "wrong segment", "sin in bfloat16", "the same, on random")


# These take longest to compile, and are left to the benchmark.
SLOW = ("1% inside a network", "relu network", "ill-conditioned", "one of 5,000")


def cases(catalogue):
    return [pytest.param(case, id=case.name) for case in catalogue if not case.name.startswith(COVERED + SLOW)]


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(BUGS))
def test_planted_bug_is_found(case):
    report = check_gradients(case.f, case.argument(SEED), seed=SEED, **case.options)
    assert report.status == "fail", report
    assert case.pattern in (None, report.failures[0].pattern), report


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(CORRECT))
def test_awkward_function_passes(case):
    report = check_gradients(case.f, case.argument(SEED), seed=SEED, **case.options)
    assert report.status == "pass", report
    assert report.reference_dtype == "float64"


def test_saturation_beside_a_steeper_element_is_rounding():
    report = check_gradients(jnp.tanh, jnp.array([5.2, 6.92998648, 8.21425533]))
    assert report.status == "pass", report
