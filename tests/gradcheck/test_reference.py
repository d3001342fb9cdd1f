"""The numerical reference: its error estimates, its precision, and its reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.gradcheck.cases import network, network_loss, with_rule
from jaxops.gradcheck import assert_gradients, check_gradients

X = np.array([0.3, -1.2, 0.8], np.float32)
quick = settings(max_examples=8, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


@pytest.mark.slow
@quick
@given(st.integers(-12, 12), st.integers(-12, 12), st.floats(0.1, 1.2))
def test_the_quoted_slope_is_within_its_quoted_error_at_any_scale(height, frequency, phase):
    a, k = float(np.float32(10.0**height)), float(np.float32(10.0**frequency))
    x = np.float32(phase / k)
    (failure,) = check_gradients(with_rule(lambda x: a * jnp.sin(k * x), lambda x, g: 0 * g), x).failures
    truth = a * k * np.cos(k * float(x))
    assert abs(failure.expected - truth) <= failure.error <= 1e-8 * truth


@pytest.mark.parametrize(("seed", "factor"), [(0, 0.0), (1, -1.0), (2, 0.99)])
def test_bisection_locates_one_wrong_element(seed, factor):
    rng = np.random.default_rng(seed)
    x, position = rng.normal(size=(200, 200)).astype(np.float32), rng.integers(40_000)
    index = np.unravel_index(position, x.shape)
    f = with_rule(lambda x: jnp.sum(x + x**3), lambda x, g: (g * (1 + 3 * x**2)).at[index].multiply(factor))
    report = check_gradients(f, x, seed=seed)
    assert (report.failures[0].index, report.failures[0].pattern) == (index, "one element")
    assert "projection" in report.covered[0]


def test_a_network_with_100_000_parameters_passes():
    report = assert_gradients(network_loss, network(784, 128, 10)(np.random.default_rng(0)))
    assert report.resolution < 1e-3


def test_a_cast_inside_does_not_blunt_the_reference():
    def f(x):
        return jnp.sin(x.astype(jnp.float16))

    report = assert_gradients(f, X)
    assert report.reference_dtype == "float64"
    assert "works in float16 inside" in report.notes[0]
    assert not check_gradients(with_rule(f, lambda x, g: 1.01 * g * jnp.cos(x)), X)


def host_sin(dtype):
    def f(x):
        return jax.pure_callback(lambda a: np.sin(a.astype(dtype)).astype(a.dtype), jax.typeof(x), x)

    return f


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "x", "options"),
    [
        (host_sin(np.float32), X, {}),
        (jnp.sin, X, {"float64": False}),
        (jnp.sin, X.astype(jnp.bfloat16), {"float64": False}),
    ],
    ids=["hidden cast", "no float64", "no float64, bfloat16"],
)
def test_without_float64_it_still_works_and_says_what_it_resolved(f, x, options):
    report = assert_gradients(with_rule(f, lambda x, g: g * jnp.cos(x)), x, **options)
    assert report.reference_dtype == "float32"
    assert 1e-7 < report.resolution < 1e-2
    assert "float64 was not available" in report.notes[0]
    assert (
        check_gradients(with_rule(f, lambda x, g: 1.05 * g * jnp.cos(x)), x, **options).failures[0].pattern == "factor"
    )


def test_half_precision_out_of_sight_raises_no_false_alarm():
    report = check_gradients(with_rule(host_sin(np.float16), lambda x, g: g * jnp.cos(x)), X)
    assert (report.status, report.reference_dtype) == ("pass", "float16")


def test_code_that_cannot_be_traced_is_called_in_float64():
    def f(x):
        return x**2 if x[0] > 0 else x

    assert assert_gradients(f, X).reference_dtype == "float64"
    assert not check_gradients(with_rule(f, lambda x, g: 2.001 * x * g), X)


@pytest.mark.parametrize("backward", [lambda x, g: g * jnp.cos(x), lambda x, g: 0 * g], ids=["right", "zero"])
@pytest.mark.parametrize(("offset", "options"), [(1e20, {}), (1e8, {"float64": False})])
def test_a_slope_lost_in_rounding_never_passes(backward, offset, options):
    report = check_gradients(with_rule(lambda x: offset + jnp.sin(x), backward), X, **options)
    assert report.status == "inconclusive"
    assert "hides the slope" in report.unresolved[0]


def test_an_input_absorbed_by_part_of_the_function_raises_no_false_alarm():
    assert_gradients(lambda x: x + jnp.log(1 + x), np.float32(10.0 ** np.arange(-18, 1)))


def test_a_value_that_overflows_its_dtype_is_inconclusive():
    assert "inf in float32" in check_gradients(jnp.exp, np.float32([100])).unresolved[0]
