"""Every op's derivatives, under every transform, against float64 finite differences of its NumPy reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops import references
from tests.ops.records import BY_NAME, DIFFERENTIABLE, DISTINCT, HURRY, TOLERANCE, assert_close, for_each, run

pytestmark = pytest.mark.usefixtures("x64")


def _flat(gradients):
    return jnp.concatenate([g.ravel() for g in jax.tree.leaves(gradients)])


@for_each(DIFFERENTIABLE)
def test_the_value_the_rule_and_forward_mode(record):
    def results(x):
        rule = record.bp(*record.at(x), record.weights)
        assert [g.shape for g in jax.tree.leaves(rule)] == [record.arrays[i].shape for i in record.floats]
        jacobian, out = jax.jacfwd(lambda x: (record.op(*record.at(x)),) * 2, has_aux=True)(x)
        return out, _flat(rule), jnp.tensordot(record.weights, jacobian, out.ndim)

    out, *gradients = run(results, record.point)
    assert out.dtype == "float64"
    assert_close(out, record.expected(record.point), TOLERANCE["float64"])
    for gradient in gradients:
        assert_close(gradient, references.gradient(record.expected_loss, record.point), 1e-7)


@for_each([record for record in DISTINCT if record in DIFFERENTIABLE])
def test_grad_through_scan_checkpoint_and_vmap(record):
    points = np.stack([record.point, 0.5 * record.point[::-1], -record.point, 0.75 * record.point])
    total = jax.grad(lambda batches: jax.lax.map(jax.checkpoint(jax.vmap(record.loss)), batches).sum())
    expected = [references.gradient(record.expected_loss, point) for point in points]
    assert_close(run(total, points.reshape(2, 2, -1)).reshape(4, -1), expected, 1e-7)


@for_each(DIFFERENTIABLE)
def test_second_derivatives(record):
    def loss(x, weighted_sum=record.loss):
        # The square brings in the derivative of the rule by `grad`, which is all that a linear op has.
        return weighted_sum(x) + 1e-2 * weighted_sum(x) ** 2

    def derivatives(x, direction):
        grad_of_grad = jax.grad(lambda x: jax.grad(loss)(x) @ direction)(x)
        return [grad_of_grad, jax.hessian(loss)(x) @ direction] if record in DISTINCT else [grad_of_grad]

    x = record.point
    program, direction = (
        jax.jit(derivatives, compiler_options=HURRY),
        np.cos(np.arange(len(x))),
    )
    zeroed = np.where(np.isin(np.arange(len(x)), [0, 1, 4, 7, 8, 10, 12, 16, 18]), 0, x)
    for point in (x, zeroed) if record.smooth_at_zero else (x,):
        expected = references.hessian_times(lambda x: loss(x, record.expected_loss), point, direction)
        for product in program(point, direction):
            assert_close(product, expected, 1e-5)


@for_each(DIFFERENTIABLE)
def test_grad_runs_the_rule(record):
    with jaxops.record_ops() as log:
        jax.eval_shape(jax.grad(record.loss), record.point)
    assert [entry.name for entry in log] == [record.name, f"{record.name}_bp"]


@for_each(DIFFERENTIABLE)
def test_the_gradient_checker_passes_it_at_ties_and_zeros(record):
    finite = {"fill_value": 0} if record.name == "segment_logsumexp" else {}
    jaxops.assert_gradients(lambda x: record.op(*record.at(x), **finite), jnp.asarray(record.point), probe=True)


@pytest.mark.parametrize("name", ["reduce_prod", "cumprod", "segment_prod"])
def test_third_derivatives_of_a_product_of_three_zeros(name):
    options = {"segment_ids": np.zeros(4, int)} if name == "segment_prod" else {}
    third = jax.jacfwd(jax.jacrev(jax.jacfwd(lambda x: getattr(jaxops, name)(x, **options).ravel()[-1])))
    expected = np.zeros((4, 4, 4))
    for i, j, k in np.ndindex(3, 3, 3):
        expected[i, j, k] = 5 * (len({i, j, k}) == 3)
    assert_close(run(third, np.array([0.0, 0.0, 0.0, 5.0])), expected, 0)


@pytest.mark.parametrize("name", ["gather", "scatter_upd", "scatter_mul", "segment_max", "segment_softmax"])
def test_vmap_over_indices_alone(name):
    record = BY_NAME[name]

    def gradient(indices, table=None):
        def total(x):
            arrays = record.at(x)
            arrays[1] = indices
            return (
                (record.op(*arrays) if table is None else table[name](*arrays, **record.options)) * record.weights
            ).sum()

        return jax.grad(total)(record.point) if table is None else references.gradient(total, record.point)

    batch = np.stack([record.arrays[1], record.arrays[1][::-1] - 1])
    assert_close(run(jax.vmap(gradient), batch), [gradient(indices, references.SMOOTH) for indices in batch], 1e-7)
