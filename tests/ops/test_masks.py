"""`where=` on the reductions."""

import jax
import numpy as np
import pytest

import jaxops
from tests.ops import records
from tests.ops.support import assert_close, differences, for_each, run

REDUCTIONS = [*records.reduce.RECORDS, *records.magnitude.RECORDS]
WHERE = np.array([[1, 1, 0, 1, 0, 1], [0, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1]], bool).reshape(
    4, 2, 3
)


def _masked(record):
    return record.changed({"axis": (1, 2), "where": WHERE})


@for_each(REDUCTIONS, quick=("reduce_mean", "reduce_max", "reduce_logsumexp", "reduce_norm2"))
def test_nan_under_the_mask_reaches_no_value_and_no_gradient(record):
    record = _masked(record)
    x = np.where(WHERE.ravel(), record.point, np.nan).astype(np.float32)
    out, gradient = run(lambda x: (record.op(*record.at(x)), jax.grad(record.loss)(x)), x)
    assert_close(out, record.expected(record.point), 2e-5)
    assert_close(gradient, differences(record.expected_loss, record.point), 2e-5)


@pytest.mark.parametrize("name", ["argmax", "argmin", "argamax", "argamin"])
def test_a_position_is_that_of_an_element_that_is_present(name):
    worst = {"argmax": -np.inf, "argamax": 0}.get(name, np.inf)
    x = np.float32([[np.nan, worst, worst], [np.nan, 1, 1], [3, 2, np.nan]])
    where = np.array([[0, 1, 1], [0, 0, 0], [0, 1, 1]], bool)
    assert getattr(jaxops, name)(x, 1, where=where).tolist() == [1, 0, 2]


def test_a_masked_integer_never_wins():
    x, where = np.int8([[-128, 5], [-100, 127]]), np.array([True, False])
    found = [op(x, 1, where=where).tolist() for op in (jaxops.reduce_max, jaxops.reduce_amin, jaxops.reduce_amax)]
    assert found == [[-128, -100], [-128, 100], [-128, 100]]


def test_too_few_elements_for_the_degrees_of_freedom_give_nan():
    assert np.isnan(jaxops.reduce_variance([1.0, 2.0, 3.0], ddof=2, where=[True, True, False]))
