"""What the generic tests share: which records they take, how they compile, and float64 finite differences."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._core.method import Method
from jaxops._core.op import op_of
from jaxops._core.roles import Index
from tests.ops.records import RECORDS

TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}
# Half precision costs a second compilation of everything.
PRECISIONS = ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)]
# Compilation is most of what these tests cost.
HURRY = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}

OPS = {name: op for name in jaxops.__all__ if (op := op_of(getattr(jaxops, name)))}
WITH_VALUES = [record for record in RECORDS if record.floats]
DIFFERENTIABLE = [record for record in RECORDS if record.differentiable]
INDEXED = [record for record in RECORDS if any(isinstance(role, Index) for role in OPS[record.name].inputs.values())]


def has_tangent_rule(record):
    """Whether the op's body hands the record's call to a method that has one. No kernel is traced to find out."""

    class Found(Exception):
        pass

    def stop(method, *arrays, **options):
        raise Found(method.tangent is not None)

    # With jit off, the body runs even if it has been traced before.
    with mock.patch.object(Method, "__call__", stop), jax.disable_jit(), pytest.raises(Found) as found:
        jax.eval_shape(record.op, *record.narrow)
    return found.value.args[0]


def for_each(records, quick=None):
    """Run a test on each record. One that is exempt from it is reported as skipped, with its reason.

    If some titles are given as `quick`, the others are slow.
    """

    def marks(record, reason):
        is_slow = quick is not None and record.title not in quick
        return [pytest.mark.skip(reason=reason)] * bool(reason) + [pytest.mark.slow] * is_slow

    def parametrize(test):
        reasons = [record.exempt.get(test.__name__, "") for record in records]
        cases = [
            pytest.param(record, id=record.title, marks=marks(record, reason))
            for record, reason in zip(records, reasons, strict=True)
        ]
        return pytest.mark.parametrize("record", cases)(test)

    return parametrize


def seeds(quick, count):
    """Run a test with `count` seeds, of which all but the first few are slow."""
    marks = [[pytest.mark.slow] * (seed >= quick) for seed in range(count)]
    return pytest.mark.parametrize("seed", [pytest.param(seed, marks=own) for seed, own in enumerate(marks)])


def run(function, *args):
    return jax.jit(function, compiler_options=HURRY)(*args)


def assert_close(actual, expected, tolerance, label=""):
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape, label
    scale = max(abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=label)


def check(op, x, value, gradient, *, dtype="float32", rtol=1e-6):
    """Compare `op(x)`, and the gradient of its sum, element by element: small values must be as exact as large ones."""

    for actual, expected in zip(summed(op, np.asarray(x, jnp.dtype(dtype))), (value, gradient), strict=True):
        assert actual.dtype == dtype
        expected, least = np.broadcast_to(expected, actual.shape), float(jnp.finfo(dtype).smallest_subnormal)
        np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=rtol, atol=least)


def pulled(function, *arrays):
    """The result, and the gradients of the floats under an upstream gradient that every float dtype holds."""
    out, pullback = jax.vjp(function, *arrays)
    grad = np.random.default_rng(1).choice([-1.5, -1.0, -0.5, 0.75, 1.0, 2.0], out.shape)
    return [out, *(g for g in jax.tree.leaves(pullback(jnp.asarray(grad, out.dtype))) if g.dtype != jax.dtypes.float0)]


def assert_like(ours, theirs, arrays, dtype="float32"):
    """Compare values and gradients in `dtype` with those of another library on the same numbers in float32."""

    def cast(arrays, dtype):
        return [x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]

    def both(*arrays):
        return pulled(ours, *arrays), pulled(theirs, *cast(arrays, "float32"))

    found, expected = run(both, *cast(arrays, jnp.dtype(dtype)))
    assert {x.dtype.name for x in found[1:]} == {dtype}
    for i, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, TOLERANCE[dtype], f"gradient {i}" if i else "value")


def summed(function, *arrays):
    """The result, and the gradients of its sum."""

    def both(*arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, *pullback(jnp.ones_like(out))

    return run(both, *arrays)


def mesh(axis_type=AxisType.Auto, **sizes):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=types, devices=jax.devices("cpu")[:4])


def run_without_gathers(function, *arrays):
    compiled = jax.jit(function).lower(*arrays).compile({"xla_backend_optimization_level": 0})
    assert not re.findall(r"all-gather|all-to-all", compiled.as_text())
    return compiled(*arrays)


def temporary_bytes(function, *types):
    """What XLA's CPU backend sets aside for the value and the gradients, beside the arguments and results."""

    def both(grad, *arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, [g for g in pullback(grad) if g.dtype != jax.dtypes.float0]

    with jax.default_device(jax.devices("cpu")[0]):
        return (
            jax.jit(both).lower(jax.eval_shape(function, *types), *types).compile().memory_analysis().temp_size_in_bytes
        )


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
