"""`reference=`: verdicts on kernels and callbacks, whose insides cannot be widened."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import with_rule
from benchmarks.gradcheck.kernels import attention, pallas
from jaxops.gradcheck import assert_gradients, check_gradients

slow = pytest.mark.slow


def draw(*shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def silu_bp(x, g):
    return g * jax.nn.sigmoid(x) * (1 + x * jax.nn.sigmoid(-x))


def silu(spoil=lambda gradient: gradient, forward=jax.nn.silu):
    return with_rule(pallas(forward), pallas(lambda x, g: spoil(silu_bp(x, g))))


def numpy_silu(x):
    return np.asarray(x) / (1 + np.exp(-np.asarray(x)))


@pytest.mark.parametrize("reference", [jax.nn.silu, numpy_silu], ids=["JAX", "NumPy"])
def test_a_bfloat16_kernel_gets_a_verdict(reference):
    report = assert_gradients(silu(), draw(4, 8), reference=reference)
    assert (report.reference_dtype, report.resolution < 1e-6) == ("float64", True)
    (failure,) = check_gradients(silu(lambda g: 1.1 * g), draw(4, 8), reference=reference).failures
    assert failure.pattern == "factor"
    assert failure.actual / failure.expected == pytest.approx(1.1, rel=0.01)


def test_a_wrong_value_fails_though_the_gradient_is_right():
    (failure,) = check_gradients(silu(forward=lambda x: jax.nn.silu(x) + 0.25), draw(8), reference=jax.nn.silu).failures
    assert failure.check == "value"
    assert failure.actual - failure.expected == pytest.approx(0.25, abs=0.01)


@slow
def test_one_wrong_element_of_a_large_half_precision_gradient_is_located():
    x = draw(256, 256).at[201, 7].set(2)
    assert_gradients(silu(), x, reference=jax.nn.silu)
    assert check_gradients(silu(lambda g: g.at[201, 7].multiply(0.5)), x, reference=jax.nn.silu).failures[0].index == (
        201,
        7,
    )
    # Without the reference's own gradient, the rule's rounding hides an element in a projection so large.
    assert check_gradients(silu(lambda g: g.at[201, 7].multiply(0.5)), x, reference=numpy_silu).status != "pass"


@slow
@pytest.mark.parametrize("max_elements", [1024, 0])
def test_a_wrong_derivative_of_the_reference_neither_excuses_nor_condemns(max_elements):
    wrong = with_rule(jax.nn.silu, lambda x, g: 2 * silu_bp(x, g))
    options = {"reference": wrong, "max_elements": max_elements}
    assert_gradients(silu(), draw(100), **options)
    assert check_gradients(silu(lambda g: 2 * g), draw(100), **options).failures[0].pattern == "factor"


@slow
def test_the_rule_may_be_right_where_the_reference_has_nan_or_another_subgradient():
    norm = with_rule(jnp.linalg.norm, lambda x, g: g * x / jnp.maximum(jnp.linalg.norm(x), 1e-30))
    assert assert_gradients(norm, draw(5, dtype=jnp.float32), reference=jnp.linalg.norm, probe=True).kinks
    relu = with_rule(pallas(jax.nn.relu), pallas(lambda x, g: g * (x >= 0)))
    assert assert_gradients(relu, draw(16), reference=jax.nn.relu, probe=True).kinks
    steep = with_rule(pallas(jax.nn.relu), pallas(lambda x, g: g * ((x > 0) + 2.0 * (x == 0))))
    assert check_gradients(steep, draw(16), reference=jax.nn.relu, probe=True).failures[0].pattern == "ties"


@slow
def test_terms_that_cancel_do_not_widen_the_tolerance_and_rtol_narrows_it():
    def scaled(factor):
        return with_rule(pallas(attention), pallas(lambda x, g: factor * jax.vjp(attention, x)[1](g)[0]))

    assert_gradients(scaled(1), draw(3, 64, 32), reference=attention, rtol=0.005)
    assert not check_gradients(scaled(1.02), draw(3, 64, 32), reference=attention, rtol=0.005)


@slow
def test_ill_conditioning_excuses_no_wrong_rule():
    x = 100 + draw(16)
    assert_gradients(with_rule(pallas(jnp.sin), pallas(lambda x, g: g * jnp.cos(x))), x, reference=jnp.sin)
    assert not check_gradients(
        with_rule(pallas(jnp.sin), pallas(lambda x, g: 1.1 * g * jnp.cos(x))), x, reference=jnp.sin
    )
    assert not check_gradients(with_rule(pallas(jnp.cos), pallas(lambda x, g: g * jnp.cos(x))), x, reference=jnp.sin)


@slow
def test_a_reference_combines_with_the_other_options():
    def f(x, w, *, scale):
        return jnp.tanh(x @ w * scale), "aux"

    options = {
        "kwargs": {"scale": 0.3},
        "has_aux": True,
        "wrt": "w",
        "order": 2,
        "forward": True,
        "jit": True,
        "vmap": True,
    }
    report = assert_gradients(f, draw(2, 3), draw(3, 4), reference=f, **options)
    assert "second order, reverse over reverse" in report.covered


@slow
def test_second_order_is_held_against_the_reference_if_that_has_a_gradient():
    x, cos = draw(4, dtype=jnp.float32), with_rule(jnp.cos, lambda x, g: g * jnp.sin(x))
    sin = with_rule(jnp.sin, lambda x, g: g * cos(x))
    assert check_gradients(sin, x, reference=jnp.sin, order=2).failures[0].check == "second order"
    assert "JAX can differentiate" in check_gradients(sin, x, reference=np.sin, order=2).unresolved[0]


def test_a_reference_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"f returns floats of shapes \[\(3,\)\], but the reference of \[\(\)\]"):
        check_gradients(jnp.sin, draw(3), reference=jnp.sum)
    with pytest.raises(TypeError, match="reference must be callable"):
        check_gradients(jnp.sin, draw(3), reference=draw(3))
    with pytest.raises(ZeroDivisionError):
        check_gradients(jnp.sin, draw(3), reference=lambda x: 1 / 0)
