"""What the generic tests share: which records they take, how they compile, and float64 finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core.declare import OPS
from jaxops._core.roles import Index
from tests.ops.records import RECORDS

TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}
# Compilation is most of what these tests cost.
HURRY = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}

WITH_VALUES = [record for record in RECORDS if record.floats]
DIFFERENTIABLE = [record for record in RECORDS if record.differentiable]
INDEXED = [record for record in RECORDS if any(isinstance(role, Index) for role in OPS[record.name].inputs.values())]


def for_each(records):
    """Run a test on each record. One that is exempt from it is reported as skipped, with its reason."""

    def parametrize(test):
        reasons = [record.exempt.get(test.__name__, "") for record in records]
        cases = [
            pytest.param(record, id=record.title, marks=[pytest.mark.skip(reason=reason)] if reason else [])
            for record, reason in zip(records, reasons, strict=True)
        ]
        return pytest.mark.parametrize("record", cases)(test)

    return parametrize


def run(function, *args):
    return jax.jit(function, compiler_options=HURRY)(*args)


def assert_close(actual, expected, tolerance, label=""):
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape, label
    scale = max(abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=label)


def check(op, x, value, gradient, *, dtype="float32", rtol=1e-6):
    """Compare `op(x)`, and the gradient of its sum, element by element: small values must be as exact as large ones."""

    def both(x):
        out, pullback = jax.vjp(op, x)
        return out, pullback(jnp.ones_like(out))[0]

    for actual, expected in zip(run(both, np.asarray(x, jnp.dtype(dtype))), (value, gradient), strict=True):
        assert actual.dtype == dtype
        expected, least = np.broadcast_to(expected, actual.shape), float(jnp.finfo(dtype).smallest_subnormal)
        np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=rtol, atol=least)


def slope(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def differences(function, x, step=1e-6):
    """The derivative of `function` at the float64 vector `x`, along a new last axis."""
    columns = [slope(function, x, unit, step) for unit in np.eye(len(x))]
    return np.stack(columns, -1) if columns else np.zeros((*np.shape(function(x)), 0))


def hessian_times(function, x, direction, step=1e-4):
    """The Hessian of the scalar `function` at `x`, applied to `direction`."""
    return slope(lambda x: differences(function, x, step), x, direction, step)


def value_and_gradients(record):
    """A function of the record's arrays: the op's result, and the gradients of the sum of its sines."""

    def function(*arrays):
        if not record.differentiable:
            return record.op(*arrays), []
        out, pullback = jax.vjp(record.op, *arrays)
        gradients = pullback(jnp.where(jnp.isfinite(out), jnp.cos(out), 1))
        return out, [gradients[i] for i in record.floats]

    return function


def expected_gradient(record):
    return differences(lambda x: np.sin(np.nan_to_num(record.expected(x), neginf=0)).sum(), record.point)


def assert_right(record, out, gradients):
    """Judge the results of `value_and_gradients` in float32."""
    assert_close(out, record.expected(record.point), TOLERANCE["float32"])
    if record.differentiable:
        assert_close(np.concatenate([np.ravel(g) for g in gradients]), expected_gradient(record), 1e-3)
