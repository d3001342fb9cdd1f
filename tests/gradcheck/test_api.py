"""Arguments, options, errors and the report."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import GradientReport, assert_gradients, check_gradients

X = np.array([0.3, -1.2, 0.8], np.float32)
doubled = with_rule(lambda x: x, lambda x, g: 2 * g)


class Layer(NamedTuple):
    weight: jax.Array
    activation: object


def test_failure_names_the_path_index_input_and_both_values():
    def model(params, key, mode):
        layer = params["layers"][0]
        weight = layer.weight.at[1, 0].set(doubled(layer.weight[1, 0]))
        noise = jax.random.normal(key, ()) if mode == "train" else 0
        return {"y": layer.activation(weight) * params["gain"] + noise, "count": jnp.sum(weight > 0), "none": None}

    params = {"layers": [Layer(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.square)], "gain": 0.5, "mask": X > 0}
    report = check_gradients(model, params, jax.random.key(0), "train")
    (failure,) = report.failures
    assert (failure.path, failure.index, failure.input) == ("params['layers'][0].weight", (1, 0), 3)
    assert (failure.output, failure.actual, failure.expected) == ("output['y'][1, 0]", 6, pytest.approx(3))
    assert "d output['y'][1, 0] / d params['layers'][0].weight[1, 0]" in str(report)
    assert all(name in report.notes[0] for name in ("activation", "params['mask']", "key", "mode"))


def test_complex_failure_names_the_part():
    f = with_rule(lambda z: z.real + z.imag, lambda z, g: g * (1 + 1j))  # JAX's convention is 1 - 1j.
    (failure,) = check_gradients(f, np.array([1 + 2j], np.complex64)).failures
    assert (failure.index, failure.part, failure.input, failure.actual) == ((0,), "imag", 2, -1)


def test_argnums_selects_and_each_wrong_argument_is_reported():
    def f(a, b, c):
        return doubled(a) * b * doubled(c)

    assert [failure.path for failure in check_gradients(f, X, X, X).failures] == ["a", "c"]
    assert [failure.path for failure in check_gradients(f, X, X, X, argnums=(1, -1)).failures] == ["c"]
    assert check_gradients(f, X, X, X, argnums=1)


def test_nondiff_argnums_are_left_out():
    scale = jax.custom_vjp(lambda factor, x: factor * x, nondiff_argnums=(0,))
    scale.defvjp(lambda factor, x: (factor * x, None), lambda factor, _, g: (factor * g,))
    assert_gradients(scale, 2.5, X)


def test_steps_may_leave_a_guarded_domain():
    def guarded_log(x):
        if x.min() <= 0:
            raise ValueError("not positive")
        return jnp.log(x)

    x = np.float32([1e-6, 2])
    assert_gradients(guarded_log, x, probe=True)
    with jax.debug_nans(True):
        assert check_gradients(with_rule(jnp.log, lambda x, g: 2 * g / x), x).failures[0].pattern == "factor"


def test_seed_reproduces_a_run():
    f = with_rule(jnp.sin, lambda x, g: g**3)
    first, again, other = (check_gradients(f, X, seed=seed) for seed in (5, 5, 6))
    assert first == again
    assert first.failures != other.failures


@pytest.mark.parametrize("x64", [False, True])
def test_settings_are_left_alone_even_when_the_function_raises(x64):
    with jax.enable_x64(x64):
        before = dict(jax.config.values), np.geterr()
        assert check_gradients(jnp.sin, X).reference_dtype == "float64"
        with pytest.raises(ZeroDivisionError):
            check_gradients(lambda x: x * (1 / 0), X)
        assert (dict(jax.config.values), np.geterr()) == before


def test_tolerance_follows_the_dtype_and_can_be_set():
    f = with_rule(jnp.sin, lambda x, g: (1 + 1e-5) * g * jnp.cos(x))
    assert check_gradients(f, X)
    with jax.enable_x64(True):
        assert not check_gradients(f, X.astype(np.float64))
        assert check_gradients(f, X.astype(np.float64), rtol=1e-4)


def test_empty_arrays_are_skipped():
    empty = np.zeros((0, 3), np.float32)
    assert "skipped" in assert_gradients(lambda x, e: (x * e.sum() + x, 2 * e), X, empty).notes[0]
    assert "nothing" in assert_gradients(jnp.sum, empty).covered[0]
    assert "nothing" in assert_gradients(lambda x: x[:0], X).covered[0]


def test_a_rule_that_raises_is_a_failure():
    (failure,) = check_gradients(with_rule(jnp.sum, lambda x, g: g), X).failures
    assert failure.pattern == "error"
    assert "shape" in failure.message


def test_assert_gradients_raises_the_report_unless_it_passes():
    assert isinstance(assert_gradients(jnp.sin, X), GradientReport)
    with pytest.raises(AssertionError, match=r"(?s)FAIL.*constant factor of 2"):
        assert_gradients(doubled, X)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_gradients(jnp.log, X)


def test_report_reads_well_in_a_terminal_and_a_notebook():
    report = check_gradients(lambda tree: doubled(tree["<b>"]), {"<b>": X})
    assert repr(report) == str(report)
    assert max(map(len, str(report).splitlines())) <= 120
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


@pytest.mark.parametrize(
    ("f", "args", "options", "error", "message"),
    [
        (X, (X,), {}, TypeError, "f must be callable"),
        (jnp.sin, (np.arange(3),), {}, ValueError, "no floating-point array to differentiate by; skipped x"),
        (jnp.argmax, (X,), {}, ValueError, "f returns no floating-point array"),
        (jnp.sin, (X,), {"argnums": 1}, ValueError, "argnums=1 is out of range for 1"),
        (jnp.sin, (X,), {"argnums": "x"}, TypeError, "argnums must be an integer"),
        (jnp.sin, (X,), {"order": 3}, ValueError, "order must be 1 or 2"),
        (jnp.sin, (X,), {"seed": -1}, ValueError, "seed must be a non-negative integer"),
        (jnp.sin, (X,), {"max_elements": 1.5}, ValueError, "max_elements must be a non-negative integer"),
        (jnp.sin, (X,), {"rtol": np.nan}, ValueError, "rtol must lie between 0 and 1"),
    ],
)
def test_bad_input_names_its_cause(f, args, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        check_gradients(f, *args, **options)


def test_tracers_are_refused():
    with pytest.raises(TypeError, match="x is a tracer"):
        jax.jit(lambda x: check_gradients(jnp.sin, x))(X)
