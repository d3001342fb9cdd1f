"""Every op's values and derivatives, against its NumPy reference and float64 finite differences of that.

The first test compiles each op once. The others, which are slow, go through dtypes, sizes and transforms.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.ops.records import BY_NAME, RECORDS
from tests.ops.support import (
    DIFFERENTIABLE,
    HURRY,
    TOLERANCE,
    WITH_VALUES,
    assert_close,
    differences,
    for_each,
    has_tangent_rule,
    hessian_times,
    run,
    slope,
)

pytestmark = pytest.mark.usefixtures("x64")


def _flat(gradients):
    return jnp.concatenate([g.ravel() for g in jax.tree.leaves(gradients)])


@for_each(RECORDS, quick=[record.title for record in RECORDS if "documents" not in record.label])
def test_the_value_the_rule_and_forward_mode_under_strict_promotion(record):
    def results(x):
        if not record.differentiable:
            return [record.op(*record.at(x))]
        rule = record.bp(*record.at(x), record.weights)
        assert [g.shape for g in jax.tree.leaves(rule)] == [record.arrays[i].shape for i in record.floats]
        jacobian, out = jax.jacfwd(lambda x: (record.op(*record.at(x)),) * 2, has_aux=True)(x)
        return out, _flat(rule), jnp.tensordot(record.weights, jacobian, out.ndim)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        out, *gradients = run(results, record.point)
    assert out.dtype == np.dtype(record.result or "float64")
    assert_close(out, record.expected(record.point), TOLERANCE["float64"])
    for gradient in gradients:
        assert_close(gradient, differences(record.expected_loss, record.point), 1e-7)


@pytest.mark.slow
@for_each(WITH_VALUES)
def test_values_and_half_precision_gradients(record):
    """Float32 is left to the tests of backends."""

    def results(x):
        if not (record.differentiable and jnp.issubdtype(x.dtype, jnp.floating)):
            return record.op(*record.at(x)), None
        out, pullback = jax.vjp(lambda x: record.op(*record.at(x)), x)
        return out, pullback(record.weights.astype(out.dtype))[0]

    points = {dtype: record.point_in(dtype) for dtype in record.dtypes if dtype not in ("float32", "float64")}
    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = run(lambda points: jax.tree.map(results, points), points)
    for dtype, (out, gradient) in found.items():
        widened = record.widens or (record.floats_only and not jnp.issubdtype(dtype, jnp.floating))
        with jax.enable_x64(False):
            promoted = record.promoted(dtype)
        assert out.dtype == {None: "float32" if widened else promoted, int: "int32"}.get(record.result, record.result)
        with np.errstate(over="ignore"):
            assert_close(
                out, record.expected(points[dtype]).astype(out.dtype), TOLERANCE.get(dtype, 1e-6 * widened), dtype
            )
        if gradient is not None:
            assert gradient.dtype == dtype
            expected = differences(record.expected_loss, points[dtype].astype(float))
            assert_close(gradient, expected, TOLERANCE[dtype], dtype)


@pytest.mark.slow
@for_each(DIFFERENTIABLE)
def test_grad_through_scan_checkpoint_and_vmap(record):
    points = np.stack([record.point, 0.5 * record.point[::-1], -record.point, 0.75 * record.point])
    total = jax.grad(lambda batches: jax.lax.map(jax.checkpoint(jax.vmap(record.loss)), batches).sum())
    expected = [differences(record.expected_loss, point) for point in points]
    assert_close(run(total, points.reshape(2, 2, -1)).reshape(4, -1), expected, 1e-7)


def _curved(weighted_sum):
    """The square brings in the derivative of the rule by `grad`, which is all that a linear op has."""
    return lambda x: (total := weighted_sum(x)) + 1e-2 * total**2


@pytest.mark.slow
@for_each(DIFFERENTIABLE)
def test_second_derivatives(record):
    x, loss = record.point, _curved(record.loss)
    direction = np.cos(np.arange(len(x)))

    def derivatives(x):
        inner = [lambda x: jax.grad(loss)(x) @ direction]
        if has_tangent_rule(record):
            inner.append(lambda x: jax.jvp(loss, (x,), (direction,))[1])
        return *(jax.grad(function)(x) for function in inner), jax.hessian(loss)(x) @ direction

    program = jax.jit(derivatives, compiler_options=HURRY)
    zeroed = np.where(np.isin(np.arange(len(x)), [0, 1, 4, 7, 8, 10, 12, 16, 18]), 0, x)
    for point in (x, zeroed) if record.smooth_at_zero else (x,):
        for product in program(point):
            assert_close(product, hessian_times(_curved(record.expected_loss), point, direction), 1e-5)


@pytest.mark.slow
@for_each([record for record in RECORDS if record.edges])
def test_on_both_sides_of_each_block_size(record):
    """The value, and two derivatives along a batch of directions, as a Hessian takes them."""
    for changes in record.edges:
        edge = record.changed(changes)
        x, loss, expected = edge.point, _curved(edge.loss), _curved(edge.expected_loss)
        directions = np.random.default_rng(0).standard_normal((2, len(x))) / len(x) ** 0.5

        def results(x, directions, edge=edge, loss=loss):
            gradient, curves = jax.vmap(lambda t: jax.jvp(jax.grad(loss), (x,), (t,)), 0, (None, 0))(directions)
            return edge.op(*edge.at(x)), gradient, curves

        (out, gradient, curves), (u, v) = run(results, x, directions), directions
        label = str({key: np.shape(value) for key, value in changes.items()})
        assert_close(out, edge.expected(x), 1e-11, label)
        assert_close(gradient @ u, slope(expected, x, u, 1e-5), 1e-6, label)
        assert_close(curves[0] @ v, slope(lambda x, u=u, f=expected: slope(f, x, u, 1e-3), x, v, 1e-3), 1e-3, label)


@pytest.mark.slow
@for_each([record for record in DIFFERENTIABLE if has_tangent_rule(record)])
def test_a_tangent_rule_is_the_transpose_of_the_bp(record):
    """At ties and zeros too, across a block's edge, and for one array at a time."""
    for call in (record, *map(record.changed, record.edges[-1:])):
        rng = np.random.default_rng(0)

        def products(x, direction, call=call):
            arrays, moved = call.at(x), call.at(direction)
            gradients, pairs = jax.tree.leaves(call.bp(*arrays, call.weights)), []
            for i, gradient in zip(call.floats, gradients, strict=True):
                _, slope = jax.jvp(lambda y, i=i: call.op(*arrays[:i], y, *arrays[i + 1 :]), [arrays[i]], [moved[i]])
                pairs.append([jnp.vdot(slope, call.weights), jnp.vdot(gradient, moved[i])])
            return jnp.array(pairs).T

        program = jax.jit(products, compiler_options=HURRY)
        for x in (call.point, np.sign(call.point), np.maximum(call.point, 0), 0 * call.point):
            assert_close(*program(x, rng.standard_normal(len(x))), 1e-10)


def _is_linear(record):
    a, b = np.random.default_rng(0).standard_normal((2, len(record.point)))
    with np.errstate(invalid="ignore"):
        return np.allclose(record.expected(a - 2 * b), record.expected(a) - 2 * record.expected(b))


@pytest.mark.slow
@for_each([record for record in DIFFERENTIABLE if _is_linear(record)])
def test_a_linear_op_can_be_transposed(record):
    transpose = jax.linear_transpose(lambda x: record.op(*record.at(x)), record.point)
    assert_close(run(transpose, record.weights)[0], differences(record.expected_loss, record.point), 1e-7)


@pytest.mark.slow
@for_each(DIFFERENTIABLE)
def test_nan_checks_are_silent_on_a_finite_result(record):
    """Zeros and ties send an op through its guards, whose branches that are not selected may hold NaN."""
    checked = checkify.checkify(jax.value_and_grad(record.loss), checkify.float_checks)
    program = jax.jit(checked, compiler_options=HURRY)
    for point in (record.point, np.maximum(record.point, 0), np.zeros_like(record.point)):
        error, (_, gradient) = program(point)
        assert error.get() is None or np.isnan(gradient).any() or np.isnan(record.expected(point)).any()


def _ignored(record):
    """Which values the reference does not read."""
    x, clean = record.point, record.expected(record.point)
    poisoned = (record.expected(np.where(unit, np.nan, x)) for unit in np.eye(len(x), dtype=bool))
    return np.array([np.array_equal(result, clean) for result in poisoned])


@pytest.mark.slow
@for_each([record for record in DIFFERENTIABLE if _ignored(record).any()])
def test_nan_in_padding_or_under_a_mask_reaches_nothing(record):
    """Not the value, the gradient or the derivative of either."""
    program = jax.jit(lambda x: jax.jvp(jax.value_and_grad(record.loss), (x,), (x,)), compiler_options=HURRY)
    results = (jax.tree.leaves(program(x)) for x in (np.where(_ignored(record), np.nan, record.point), record.point))
    for dirty, clean in zip(*results, strict=True):
        np.testing.assert_allclose(dirty, clean, rtol=1e-10, atol=1e-10, equal_nan=False)


@pytest.mark.slow
@for_each(DIFFERENTIABLE)
def test_the_gradient_checker_passes_it_at_ties_and_zeros(record):
    finite = {} if np.isfinite(record.expected(record.point)).all() else {"fill_value": 0}
    jaxops.assert_gradients(lambda x: record.op(*record.at(x), **finite), jnp.asarray(record.point), probe=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reduce_prod", "cumprod", "segment_prod"])
def test_third_derivatives_of_a_product_of_three_zeros(name):
    options = {"segment_ids": np.zeros(4, int)} if name == "segment_prod" else {}
    third = jax.jacfwd(jax.jacrev(jax.jacfwd(lambda x: getattr(jaxops, name)(x, **options).ravel()[-1])))
    expected = np.zeros((4, 4, 4))
    for i, j, k in np.ndindex(3, 3, 3):
        expected[i, j, k] = 5 * (len({i, j, k}) == 3)
    assert_close(run(third, np.array([0.0, 0.0, 0.0, 5.0])), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gather", "scatter_upd", "scatter_mul", "segment_max", "segment_softmax"])
def test_vmap_over_indices_alone(name):
    record = BY_NAME[name]

    def total(x, indices):
        arrays = record.at(x)
        return (record.op(arrays[0], indices, *arrays[2:]) * record.weights).sum()

    batch = np.stack([record.arrays[1], record.arrays[1][::-1] - 1])
    expected = [differences(record.changed({1: indices}).expected_loss, record.point) for indices in batch]
    assert_close(run(jax.vmap(jax.grad(total), (None, 0)), record.point, batch), expected, 1e-7)
