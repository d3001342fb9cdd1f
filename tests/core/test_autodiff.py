"""How a kernel is joined to its rule. The rules here are wrong on purpose, so only they give these slopes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core.autodiff import with_derivatives_of
from jaxops._core.method import Method
from tests.core.toys import toy

cube, cube_bp = toy(Method(lambda x: x**3, lambda x, grad: grad * jnp.sin(x)))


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


def test_the_bp_runs_the_same_rule():
    assert cube_bp(2.0, grad=3.0) == pytest.approx(3 * np.sin(2.0))


def test_reverse_mode_goes_through_a_custom_vjp(monkeypatch):
    joined, define = [], jax.custom_vjp.defvjp
    monkeypatch.setattr(jax.custom_vjp, "defvjp", lambda *args, **options: joined.append(define(*args, **options)))
    op, _ = toy(Method(jnp.sin, lambda x, grad: 2 * grad))
    assert jax.grad(op)(1.0) == 2
    assert joined


@pytest.mark.parametrize("inner", MODES[:3])
@pytest.mark.parametrize("outer", MODES[:2])
def test_higher_derivatives_differentiate_the_rule(outer, inner):
    assert jax.jit(outer(inner(cube)))(2.0) == pytest.approx(np.cos(2.0))


def test_a_saved_output_is_differentiated_by_the_rule_too():
    op, _ = toy(Method(jnp.exp, lambda x, grad, out: 2 * grad * out, uses_inputs=False, uses_output=True))
    assert jax.jit(jax.grad(jax.grad(jax.grad(op))))(0.0) == 8


@pytest.mark.parametrize("outer", MODES[:2])
def test_a_residual_is_only_a_cache(outer):
    """The kernel hides how its residual depends on x. A second derivative must see that all the same."""
    op, bp = toy(
        Method(
            lambda x: (x, jax.lax.stop_gradient(x) ** 3), lambda x, grad, saved: grad * saved, residuals=lambda x: x**3
        )
    )
    assert jax.jit(jax.value_and_grad(op))(2.0) == (2, 8)
    assert jax.jit(outer(jax.grad(op)))(2.0) == jax.jit(outer(lambda x: bp(x, grad=1.0)))(2.0) == 12


def test_a_first_derivative_takes_its_residuals_from_the_kernel():
    op, _ = toy(Method(lambda x: (x, 5 * x), lambda x, grad, saved: grad * saved, residuals=lambda x: x * np.nan))
    assert jax.grad(op)(1.0) == forward(op)(1.0) == 5


def test_an_argument_that_is_held_fixed_adds_no_zero_times_infinity():
    op, _ = toy(Method(jnp.multiply, lambda a, b, grad: (grad * b, grad * a), argnums=(0, 1)), "ab")
    assert forward(lambda a: op(a, jnp.float32(2)))(np.inf) == 2


def test_only_a_linear_op_is_transposed():
    op, _ = toy(Method(jnp.multiply, lambda a, b, grad: (7 * grad * b, grad * a), argnums=(0, 1), linear=(0,)), "ab")
    assert jax.linear_transpose(lambda a: op(a, 2.0), 1.0)(1.0) == (14,)
    with pytest.raises(ValueError, match="toy: only a linear function can be transposed"):
        jax.linear_transpose(lambda b: op(2.0, b), 1.0)(1.0)


def test_a_function_with_the_derivatives_of_another():
    assert jax.value_and_grad(with_derivatives_of(jnp.square, jnp.floor))(2.5) == (2, 5)


@pytest.mark.parametrize(("mode", "factor"), [*zip(MODES, [2, 3, 3, 2, 2], strict=True)])
def test_forward_mode_alone_runs_a_tangent_rule(mode, factor):
    op, _ = toy(Method(jnp.sin, lambda x, grad: 2 * grad * x, tangent=lambda x, direction: 3 * direction * x))
    assert jax.vmap(mode(op))(np.float32([1, 5])).tolist() == [factor, 5 * factor]
    assert jax.jit(forward(mode(op)))(1.0) == factor


def test_a_tangent_rule_gets_none_for_what_is_held_fixed():
    def tangent(a, b, directions, out):
        assert directions[1] is None
        return directions[0] * out

    op, _ = toy(
        Method(jnp.add, lambda a, b, grad, out: (grad, grad), argnums=(0, 1), tangent=tangent, uses_output=True), "ab"
    )
    assert forward(lambda a: op(a, jnp.float32(2)))(3.0) == 5


def test_with_a_tangent_rule_every_order_of_modes_counts_the_saved_results_once():
    def slope(x, linear, out, saved):
        return linear * out * saved

    op, _ = toy(
        Method(lambda x: (jnp.exp(x**2), 2 * x), slope, tangent=slope, residuals=lambda x: 2 * x, uses_output=True)
    )
    orders = [*itertools.product(MODES[:2], repeat=2), (jax.grad,) * 3, (forward, jax.grad, jax.grad)]
    found = jax.jit(lambda x: [functools.reduce(lambda f, mode: mode(f), order, op)(x) for order in orders])(1.0)
    np.testing.assert_allclose(found, np.e * np.array([6] * 4 + [20] * 2), rtol=1e-6)
