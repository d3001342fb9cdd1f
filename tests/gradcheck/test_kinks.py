"""Subgradients, points without a derivative, and probing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import assert_gradients, check_gradients

X = np.array([0.3, -1.2, 0.8, 1.7, -0.4], np.float32)


def claiming(f, point, claim):
    """`f` with its own gradient everywhere but at `point`."""
    point, claim = jnp.array(point), jnp.array(claim)
    return with_rule(f, lambda x, g: g * jnp.where((x == point).all(), claim, jax.grad(f)(x))), point


def shifted_max(x):
    return jnp.max(x + jnp.arange(3.0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "point", "valid", "invalid"),
    [
        (lambda x: jnp.abs(x).sum(), [0.0, 0.0], [-1.0, 0.3], [0.0, 1.1]),
        (jnp.min, [1.0, 1.0, 1.0], [0.2, 0.0, 0.8], [0.3, 0.3, 0.3]),
        (jnp.linalg.norm, [0.0, 0.0], [0.6, -0.7], [0.8, -0.8]),
        (jnp.median, [1.0, 1.0, 1.0], [0.5, 0.25, 0.25], [1.0, 1.0, 1.0]),
        (shifted_max, [5.0, 4.0, 0.0], [0.1, 0.9, 0.0], [0.6, 0.6, 0.0]),
    ],
    ids=["box", "simplex", "ball", "neither convex nor concave", "tie of intermediate values"],
)
def test_the_subdifferential_is_the_boundary(f, point, valid, invalid):
    assert assert_gradients(*claiming(f, point, valid)).kinks == 1
    assert check_gradients(*claiming(f, point, invalid)).failures[0].pattern == "ties"


def test_a_rule_that_is_valid_at_the_kink_but_wrong_beside_it_fails():
    (failure,) = check_gradients(with_rule(jax.nn.relu, lambda x, g: 0.5 * g * (x >= 0)), jnp.zeros(4)).failures
    assert (failure.actual, failure.expected) == (0.5, pytest.approx(1))
    assert "off its kinks" in failure.where


def test_one_bad_subgradient_among_thousands_of_kinks_is_located():
    x = np.resize(np.float32([-1, 0, 1]), 3000)
    assert_gradients(lambda x: jax.nn.relu(x).sum(), x)
    f = with_rule(jax.nn.relu, lambda x, g: g * (1.0 * (x > 0)).at[1501].add(-1.0 * (x[1501] == 0)))
    assert check_gradients(f, x).failures[0].index == (1501,)


@pytest.mark.parametrize("f", [jnp.sign, jnp.floor, jnp.sqrt, jnp.log], ids=lambda f: f.__name__)
def test_a_point_without_a_derivative_is_inconclusive(f):
    assert check_gradients(f, jnp.array([0.0, 0.5])).status == "inconclusive"


def test_a_jump_does_not_hide_a_bug():
    assert check_gradients(with_rule(lambda x: jnp.floor(x) + x * x, lambda x, g: g * x), jnp.ones(2)).status == "fail"


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.where(x == 0, 0, jnp.sin(x)),
        with_rule(jnp.prod, lambda x, g: g * x.prod() / jnp.where(x == 0, 1, x)),
        with_rule(jnp.sort, lambda x, g: g[(x[:, None] > x).sum(axis=1)]),
    ],
    ids=["masked zero", "product", "sort"],
)
def test_probing_finds_faults_at_ties_and_zeros(f):
    (failure,) = check_gradients(f, X, probe=True).failures
    assert failure.pattern == "ties"
    assert failure.point.startswith("x = [")


def test_probing_ties_one_argument_with_another():
    f = with_rule(lambda pair: jnp.maximum(*pair), lambda p, g: (g * (p[0] >= p[1]), g * (p[1] >= p[0])))
    assert check_gradients(f, (X, X + 0.01), probe=True).failures[0].pattern == "ties"


def test_probing_stays_inside_the_domain():
    assert "outside the domain: one zero" in assert_gradients(jnp.log, np.abs(X), probe=True).notes[0]
    assert "no derivative" in assert_gradients(jnp.sqrt, np.abs(X), probe=True).notes[0]


def test_probing_still_zeroes_the_arguments_that_may_be_zero():
    report = check_gradients(lambda x, y: jnp.linalg.norm(x) / y, X, X, probe=True)
    assert (report.failures[0].path, report.failures[0].pattern) == ("x", "nan")
