"""What a mask or padding leaves out reaches no result and no derivative, and trips none of JAX's checks."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.roles import Index, Integer, Mask
from tests.ops.records import BY_NAME
from tests.ops.records._record import values
from tests.ops.support import DIFFERENTIABLE, HURRY, OPS, assert_close, differences, for_each, summed

MASKABLE = [
    record
    for record in DIFFERENTIABLE
    if any(isinstance(role, Index | Integer | Mask) for role in OPS[record.name].inputs.values())
]


def _masked(record):
    """The record without its second row, its first column and one more element. The others have their own padding."""
    if "where" not in OPS[record.name].inputs or record.name == "linear_divergence":  # whose mask is of rows
        return record
    where = np.ones(record.arrays[0].shape, bool)
    where[1] = where[..., 0] = where.flat[-2] = False
    return record.changed({len(record.arrays) - 1 if "where" in record.keywords else "where": where})


def _absent(record):
    """The values that the reference does not read, and the results for which it reads none."""
    point, expected = record.point, record.expected(record.point)
    spoilt = [np.where(unit, np.nan, point) for unit in np.eye(len(point))]
    unread = [np.array_equal(record.expected(x), expected, equal_nan=True) for x in spoilt]
    return np.array(unread), ~np.isnan(record.expected(point * np.nan))


def _assert_absent_values_reach_nothing(record, *, twice):
    def pull(x, grad):
        return jax.vjp(lambda x: record.op(*record.at(x)), x)[1](grad)[0]

    def results(x, tangent, grad):
        found = {"gradient": pull(x, grad)}
        found["value"], found["tangent"] = jax.jvp(lambda x: record.op(*record.at(x)), [x], [tangent])
        if twice:
            found["forward over reverse"] = jax.jvp(lambda x: pull(x, grad), [x], [tangent])[1]
            found["reverse over reverse"], found["reverse over upstream"] = jax.vjp(pull, x, grad)[1](tangent)
        return found

    (inputs, outputs), program = _absent(record), jax.jit(results, compiler_options=HURRY)
    given = [np.float32(x) for x in (record.point, np.cos(record.point), record.weights)]
    clean = program(*given)
    assert_close(clean["value"], record.expected(record.point), 2e-5)
    assert_close(clean["gradient"], differences(record.expected_loss, record.point), 1e-4)
    for fill in np.float32([np.nan, np.inf, -np.inf]):
        dirty = program(
            *(np.where(absent, fill, x) for absent, x in zip((inputs, inputs, outputs), given, strict=True))
        )
        for key, expected in clean.items():
            np.testing.assert_allclose(dirty[key], expected, 1e-5, 1e-5, equal_nan=False, err_msg=f"{key} with {fill}")


@pytest.mark.slow
@for_each(MASKABLE)
def test_an_absent_value_reaches_no_result_and_no_derivative(record):
    _assert_absent_values_reach_nothing(_masked(record), twice=True)


@pytest.mark.parametrize("title", ["layer_norm", "batch_norm given statistics"])
def test_nor_does_a_parameter_of_absent_elements(title):
    _assert_absent_values_reach_nothing(_masked(BY_NAME[title]), twice=False)


@pytest.mark.slow
def test_nor_one_of_a_group_with_many_places():
    _assert_absent_values_reach_nothing(_masked(BY_NAME["group_norm"].changed({0: values(2, 16, 6)})), twice=True)


def test_a_scale_of_nan_spoils_only_the_rows_that_use_it():
    x, where = np.float32([[0, 4, 1]] * 2), np.array([[1, 1, 0], [1, 1, 1]], bool)
    gradient, _ = jaxops.rms_norm_bp(x, np.float32([1, 1, np.nan]), np.ones_like(x), where=where)
    assert_close(gradient, [[8**-0.5, 0, 0], [np.nan] * 3], 1e-6)


def test_the_weights_of_a_class_that_is_ruled_out_are_absent():
    x, w, bias = np.float32([[1]]), np.float32([[1, 1, np.nan]]), np.float32([0, 0, -np.inf])
    found = summed(lambda x, w, bias: jaxops.linear_cross_entropy(x, w, [0], bias=bias, logit_cap=1e4), x, w, bias)
    assert_close(np.concatenate(found, None), [np.log(2), 0, *[-0.5, 0.5, 0] * 2], 1e-6)


@pytest.mark.slow
@for_each(DIFFERENTIABLE)
def test_what_is_saved_for_a_finite_result_is_finite(record):
    """It leaves a jitted function when `jax.grad` is outside, and there `jax.debug_infs` and `jax.debug_nans` look."""
    record = _masked(record)
    if "fill_value" in inspect.signature(getattr(jaxops, record.name)).parameters:
        record = record.changed({"fill_value": 0})
    program = jax.jit(lambda x: jax.tree.leaves(jax.vjp(lambda x: record.op(*record.at(x)), x)), compiler_options=HURRY)
    for scale in (1, 0, 1e30):
        out, *saved = program(np.float32(record.point * scale))
        assert not np.isfinite(out).all() or all(np.isfinite(x).all() for x in saved), scale


PADDED = {
    "head": lambda x: jaxops.linear_cross_entropy(x, x, [0, -1]),
    "log-probabilities": lambda x: jaxops.linear_log_probs(x, x, [[0, -1], [-1, -1]]).entropy,
    "integer labels": lambda x: jaxops.cross_entropy(x, [0, -1]),
    "probabilities": lambda x: jaxops.cross_entropy(x, x, where=[[True], [False]]),
}


@pytest.mark.parametrize("name", PADDED)
def test_an_eager_gradient_with_padding_passes_the_checks_for_inf_and_nan(name):
    with jax.debug_infs(), jax.debug_nans():
        assert np.isfinite(jax.grad(lambda x: PADDED[name](x).sum())(jnp.eye(2))).all()
