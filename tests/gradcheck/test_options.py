"""Second order, forward mode, jit, vmap and the forward rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import assert_gradients, check_gradients

X = np.array([0.3, -1.2, 0.8], np.float32)


def only_failure(f, x=X, **option):
    """The failure that an option finds in a function which passes without it."""
    assert_gradients(f, x)
    (failure,) = check_gradients(f, x, **option).failures
    return failure


@pytest.mark.slow
def test_a_correct_function_passes_every_option():
    options = {"probe": True, "order": 2, "forward": True, "jit": True, "vmap": True}
    report = assert_gradients(lambda x: jnp.tanh(x) * x.max(), X, **options)
    for check in ("probes", "second order", "forward mode", "jit", "vmap", "forward rule"):
        assert any(check in line for line in report.covered)


def test_second_order_names_the_entry_of_the_hessian():
    cos = with_rule(jnp.cos, lambda x, g: g * jnp.sin(x))
    failure = only_failure(with_rule(jnp.sin, lambda x, g: g * cos(x)), order=2)
    assert (failure.check, failure.pattern, failure.path) == ("second order", "sign", "x")
    assert failure.output == f"gradient['x'][{failure.index[0]}]"


def test_second_order_covers_the_cotangent():
    failure = only_failure(with_rule(jnp.sin, lambda x, g: jax.lax.stop_gradient(g) * jnp.cos(x)), order=2)
    assert failure.path == "cotangent of output"


def test_forward_mode_of_a_plain_custom_vjp_is_reported_as_missing():
    failure = only_failure(with_rule(jnp.sin, lambda x, g: g * jnp.cos(x)), forward=True)
    assert (failure.check, failure.pattern) == ("forward mode", "error")


@pytest.mark.parametrize("max_elements", [1024, 0])
def test_forward_mode_that_disagrees_with_its_transpose_is_located(max_elements):
    def tangent(primals, tangents):
        def solve(matvec, b):
            return (b / 2).at[4].multiply(1.01)

        return primals[0] / 2, jax.lax.custom_linear_solve(lambda v: 2 * v, tangents[0], solve, lambda _, b: b / 2)

    half = jax.custom_jvp(lambda x: x / 2)
    half.defjvp(tangent)
    failure = only_failure(half, np.linspace(1, 2, 7), forward=True, max_elements=max_elements)
    assert (failure.check, failure.index) == ("forward mode", (4,))
    assert failure.actual == pytest.approx(1.01 * failure.expected)


def test_jit_finds_a_rule_that_needs_concrete_values():
    failure = only_failure(with_rule(jnp.sin, lambda x, g: g * np.cos(np.asarray(x))), jit=True)
    assert (failure.check, failure.pattern) == ("jit", "error")


def test_jit_finds_a_rule_with_a_wrong_eager_path():
    f = with_rule(jnp.sin, lambda x, g: g * (jnp.cos(x) if isinstance(x, jax.core.Tracer) else 1))
    assert only_failure(f, jit=True).message == "the gradient is different without jit"


def test_vmap_finds_a_batching_rule_that_mixes_rows():
    cos = jax.custom_batching.custom_vmap(lambda x: jnp.cos(x))
    cos.def_vmap(lambda size, batched, x: (jnp.cos(x[::-1]), True))
    failure = only_failure(with_rule(jnp.sin, lambda x, g: g * cos(x)), vmap=True)
    assert failure.message == "the gradient is different under vmap"


def test_forward_rule_is_checked_unless_turned_off():
    f = with_rule(jnp.sin, lambda x, g: g * jnp.cos(x), forward=lambda x: jnp.sin(x).at[1].add(0.5))
    (failure,) = check_gradients(f, X).failures
    assert (failure.check, failure.output) == ("forward rule", "output[1]")
    assert failure.actual - failure.expected == pytest.approx(0.5)
    assert check_gradients(f, X, forward_rule=False)


def newton_sqrt(x, step=lambda y: y):
    return jax.lax.while_loop(lambda s: s[0] < 12, lambda s: (s[0] + 1, step(s[1] + x / s[1]) / 2), (0, x))[1]


def test_a_function_with_forward_mode_only_is_checked_without_reverse():
    report = check_gradients(newton_sqrt, np.abs(X))
    assert (report.failures[0].pattern, "reverse=False" in report.notes[0]) == ("error", True)
    assert_gradients(newton_sqrt, np.abs(X), reverse=False)
    halved = jax.custom_jvp(lambda y: y)
    halved.defjvps(lambda t, *_: t / 2)
    (failure,) = check_gradients(lambda x: newton_sqrt(x, halved), np.abs(X), reverse=False).failures
    assert (failure.pattern, failure.expected) == ("factor", pytest.approx(0.5 / np.sqrt(failure.input)))


@pytest.mark.slow
def test_forward_mode_alone_combines_with_the_other_options():
    def f(x, z):
        return newton_sqrt(1 + x**2) * z, jnp.where(x[0] > 9, x, -jnp.inf)

    report = assert_gradients(f, X, 1 + 2j, reverse=False, probe=True, order=2, jit=True, vmap=True)
    assert "second order, forward over forward" in report.covered
    assert_gradients(lambda x: x**2 if x[0] > 0 else x, X, reverse=False)
    assert_gradients(newton_sqrt, np.abs(X).astype(jnp.bfloat16), reverse=False, reference=np.sqrt)


@pytest.mark.slow
def test_a_tangent_that_is_right_for_each_element_alone_must_be_linear():
    total = jax.custom_jvp(lambda x: x.sum())
    total.defjvps(lambda t, *_: t.max() + t.min())
    assert check_gradients(total, X, reverse=False).failures[0].pattern == "nonlinear"


def test_too_many_tangents_are_refused():
    with pytest.raises(ValueError, match="129 elements need more than 16,384 tangents"):
        check_gradients(jnp.sin, np.ones(129), reverse=False, order=2)
