"""Rules that other gradient checkers misjudge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import normal, with_rule
from jaxops.gradcheck import assert_gradients, check_gradients

whole_gradient_max = with_rule(jnp.max, lambda x, g: g * (x == x.max()))


def draw(*shape, **options):
    return normal(*shape, **options)(np.random.default_rng(7))


def test_sum_of_500_squares_passes():
    report = assert_gradients(with_rule(lambda x: jnp.sum(x**2), lambda x, g: 2 * g * x), draw(500))
    assert "500 elements, element by element" in str(report)


def test_sin_in_bfloat16_passes():
    report = assert_gradients(with_rule(jnp.sin, lambda x, g: g * jnp.cos(x)), draw(20, dtype=jnp.bfloat16))
    assert "the rule in float64 and in bfloat16" in report.covered


@pytest.mark.parametrize("shares", [[1 / 3, 1 / 3, 1 / 3, 0], [0, 1, 0, 0], [0.7, 0.1, 0.2, 0]])
def test_any_convex_share_of_a_three_way_tie_passes_and_notes_the_kink(shares):
    def backward(x, g):
        tied = x == x.max()
        return g * jnp.where(tied.sum() == 3, jnp.array(shares), tied)

    report = assert_gradients(with_rule(jnp.max, backward), jnp.array([2.0, 2.0, 2.0, 1.0]))
    assert report.kinks == 1
    assert any("kink" in note for note in report.notes)


def test_whole_gradient_to_each_tied_element_fails_at_a_tie():
    (failure,) = check_gradients(whole_gradient_max, jnp.array([2.0, 2.0])).failures
    assert (failure.check, failure.pattern, failure.actual) == ("subgradient", "ties", 1)
    assert failure.expected == pytest.approx(0.5)
    assert "x[0], x[1] get [1, 1]" in failure.message


def test_whole_gradient_to_each_tied_element_is_found_by_probing():
    assert check_gradients(whole_gradient_max, draw(5)).status == "pass"
    (failure,) = check_gradients(whole_gradient_max, draw(5), probe=True).failures
    assert failure.pattern == "ties"
    assert "probing" in failure.where


def test_one_of_1000_elements_off_by_one_percent_is_named():
    x = draw(1000)
    f = with_rule(jnp.sin, lambda x, g: (g * jnp.cos(x)).at[617].multiply(1.01))
    (failure,) = check_gradients(f, x).failures
    assert (failure.path, failure.index, failure.input, failure.pattern) == ("x", (617,), x[617], "one element")
    assert failure.expected == pytest.approx(np.cos(float(x[617])), rel=1e-6)
    assert failure.actual == pytest.approx(1.01 * failure.expected, rel=1e-6)


def test_cotangent_routed_to_the_wrong_segment_fails():
    ids = np.array([0, 0, 1, 1, 2, 2])
    f = with_rule(lambda x: jax.ops.segment_sum(x, ids, 3), lambda x, g: g[(ids + 1) % 3])
    assert check_gradients(f, draw(6)).failures[0].pattern == "misrouted"


@pytest.mark.parametrize(
    ("f", "options"),
    [(lambda x: 1e-6 * jnp.sin(x), {}), (jnp.sin, {"dtype": jnp.float16}), (lambda x: x, {"mean": 1e4})],
    ids=["tiny", "float16", "identity at 1e4"],
)
def test_all_zero_rule_fails(f, options):
    assert check_gradients(with_rule(f, lambda x, g: 0 * g), draw(5, **options)).failures[0].pattern == "zero"


@pytest.mark.parametrize("x", [[-1.0, -2.0], [-1.0, 2.0], [np.nan, 2.0]])
def test_nan_value_with_nan_gradient_never_passes(x):
    report = check_gradients(jnp.sqrt, jnp.array(x))
    assert report.status == "inconclusive"
    assert "output[0] is NaN" in report.unresolved[0]


def test_integer_arguments_and_indexed_updates_are_checked_as_usual():
    def f(x, indices, power):
        return x.at[indices].add(x[::-1][: len(indices)] ** power)

    arguments = (np.linspace(0.5, 2, 5), np.array([0, 3, 3]), 3)
    assert "indices, power" in assert_gradients(f, *arguments).notes[0]
    assert not check_gradients(lambda x, indices, power: f(x, indices, power) * jax.lax.stop_gradient(x), *arguments)
