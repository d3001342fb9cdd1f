"""A solver that stops at a tolerance is no reason to fail its rule, and no excuse for a wrong one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import with_rule
from benchmarks.gradcheck.solvers import SOLVERS, bisection, conjugate_gradients, equilibrium, masked_newton, verdict
from jaxops import tsne
from jaxops.gradcheck import check_gradients

slow = pytest.mark.slow


def test_bisection_has_no_slope_but_its_rule_is_judged():
    assert verdict(bisection, 1e-5, 1, seed=0) != "fail"
    assert verdict(bisection, 1e-5, 1.01, seed=0) == "fail"


@slow
@pytest.mark.parametrize("tolerance", [1e-6, 1e-4])
@pytest.mark.parametrize("name", SOLVERS)
def test_a_right_rule_never_fails_and_a_wrong_one_does(name, tolerance):
    assert verdict(SOLVERS[name], tolerance, 1, seed=5) != "fail"
    assert verdict(SOLVERS[name], tolerance, 1.02, seed=5) == "fail"


@slow
@pytest.mark.parametrize("solver", [masked_newton, equilibrium])
def test_the_same_holds_for_projections(solver):
    assert verdict(solver, 1e-4, 1, seed=0, max_elements=0) != "fail"
    assert verdict(solver, 1e-4, 1.02, seed=0, max_elements=0) == "fail"


@slow
def test_a_tolerance_is_no_fault_beside_a_tighter_reference():
    assert verdict(bisection, 1e-4, 1, seed=0, reference=masked_newton(1e-12)) != "fail"
    assert verdict(bisection, 1e-4, 1.1, seed=0, reference=masked_newton(1e-12)) == "fail"
    assert verdict(equilibrium, 3e-4, 1, seed=0, reference=equilibrium(1e-7)) != "fail"


@slow
def test_a_tolerance_is_no_fault_under_the_other_checks():
    options = {"forward": True, "jit": True, "vmap": True, "probe": True}
    assert verdict(conjugate_gradients, 1e-4, 1, seed=0, **options) != "fail"


@slow
@pytest.mark.parametrize("seed", [0, 1, 3])
def test_affinities_whose_search_stops_at_float32s_precision_do_not_fail(seed):
    rng = np.random.default_rng(seed)
    x, y = (rng.normal(size=(12, columns)).astype(np.float32) for columns in (3, 2))
    graph = tsne.nearest_neighbors(x, 9)
    report = check_gradients(lambda x: tsne.kl_divergence(tsne.affinities(x, perplexity=3, neighbors=graph), y), x)
    assert report.status != "fail", report


@slow
def test_a_loop_that_only_counts_excuses_nothing():
    def cube(x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.where(x > 0, x, 0) * s[1]), (0, x))[1]

    assert check_gradients(with_rule(cube, lambda x, g: 3.003 * g * x**2), np.float32([0.5, 2])).status == "fail"
