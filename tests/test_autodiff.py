"""The mechanism that joins a kernel to its rule. The rule here is wrong on purpose, so only it gives these slopes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.autodiff import differentiable, with_derivatives_of
from jaxops.ops import reduce

cube = jax.jit(differentiable(lambda x: x**3, lambda x, grad: grad * jnp.sin(x)))


def forward(f):
    return lambda x: jax.jvp(f, (x,), (1.0,))[1]


def linearized(f):
    return lambda x: jax.linearize(f, x)[1](1.0)


def transposed(f):
    return lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(1.0)[0]


def scanned(f):
    return jax.grad(lambda x: jax.lax.scan(lambda c, _: (c + jax.checkpoint(f)(x), None), 0.0, length=2)[0] / 2)


MODES = [jax.grad, forward, linearized, transposed, scanned]


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_runs_the_rule(mode):
    x = np.float32([0.5, 2.0])
    np.testing.assert_array_equal(cube(x), x**3)
    np.testing.assert_allclose(jax.vmap(mode(cube))(x), np.sin(x), rtol=1e-6)


@pytest.mark.parametrize("inner", MODES[:3])
@pytest.mark.parametrize("outer", MODES[:2])
def test_higher_derivatives_differentiate_the_rule(outer, inner):
    assert jax.jit(outer(inner(cube)))(2.0) == pytest.approx(np.cos(2.0))


def test_a_saved_output_is_differentiated_by_the_rule_too():
    op = differentiable(jnp.exp, lambda x, grad, out: 2 * grad * out, uses_inputs=False, uses_output=True)
    assert jax.jit(jax.grad(jax.grad(jax.grad(op))))(0.0) == 8


def test_an_argument_that_is_held_fixed_adds_no_zero_times_infinity():
    op = differentiable(jnp.multiply, lambda a, b, grad: (grad * b, grad * a))
    assert forward(lambda a: op(a, jnp.float32(2)))(np.inf) == 2


def test_a_function_with_the_derivatives_of_another():
    assert jax.value_and_grad(with_derivatives_of(jnp.square, jnp.floor))(2.5) == (2, 5)


def test_grad_of_a_public_op_and_its_bp_run_the_same_rule(monkeypatch):
    monkeypatch.setattr(reduce._PROD, "rule", lambda x, grad, axes: jnp.full_like(x, 7) * grad)
    x = np.ones(37, np.float32)  # a shape that no other test compiles, for the patched rule will stay in jit's cache
    np.testing.assert_array_equal(jax.grad(jaxops.reduce_prod)(x), 7)
    np.testing.assert_array_equal(jaxops.reduce_prod_bp(x, 1.0), 7)
