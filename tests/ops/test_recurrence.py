from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import jaxops
from benchmarks.cases.sequences import by_scan
from tests.ops.support import PRECISIONS, assert_like, run, summed

pytestmark = pytest.mark.usefixtures("tuning")


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(("gates", "reverse"), [((3, 37, 5), False), ((5,), True)])
def test_it_gives_the_values_and_gradients_of_a_scan(gates, reverse, dtype):
    rng, order = np.random.default_rng(0), slice(None, None, -1 if reverse else 1)

    def plain(a, b, initial):
        steps = (jnp.broadcast_to(x, b.shape).swapaxes(0, 1)[order] for x in (a, b))
        return by_scan(*steps, initial)[order].swapaxes(0, 1)

    arrays = rng.uniform(-1, 1, gates), rng.standard_normal((3, 37, 5)), rng.standard_normal((3, 5))
    assert_like(
        lambda a, b, h: jaxops.linear_recurrence(a, b, axis=1, initial=h, reverse=reverse), plain, arrays, dtype
    )


def test_a_gate_of_zero():
    out, of_gates, of_terms = summed(jaxops.linear_recurrence, np.float32([0.5, 0, 0.5]), np.float32([1, 2, 3]))
    assert (out.tolist(), of_gates.tolist(), of_terms.tolist()) == ([1, 2, 4], [0, 1.5, 2], [1, 1.5, 1])
    terms = np.float32([[inf, nan], *[[1, 1]] * 19])
    assert run(jaxops.linear_recurrence, np.float32(np.arange(20) != 11)[:, None], terms)[-1].tolist() == [9, 9]


def test_gates_whose_product_overflows():
    terms = np.float32(np.arange(256) == 255)
    np.testing.assert_array_equal(run(jaxops.linear_recurrence, np.full(256, 2.0), terms), terms)


def test_half_precision_is_carried_in_float32():
    out = run(jaxops.linear_recurrence, jnp.full(2000, 255 / 256, jnp.bfloat16), jnp.ones(2000, jnp.bfloat16))
    assert (out.dtype, out[-1]) == (jnp.bfloat16, jnp.bfloat16(255.9))


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("tuning", ["cpu"], indirect=True)
def test_a_long_run_of_equal_terms_keeps_its_digits(reverse):
    """The first column is a running sum, the second starts afresh once, and the third forgets."""
    n, order = 2**18 + 5, slice(None, None, -1 if reverse else 1)
    gates, terms = (np.tile(np.float32(row), (n, 1)) for row in ([1, 1, 0.5], [0.1] * 3))
    steps = np.arange(1, n + 1)
    gates[70_001, 1] = 0
    sums = [steps, np.where(steps > 70_001, steps - 70_001, steps), 2 - 0.5 ** (steps - 1.0)]
    found = run(partial(jaxops.linear_recurrence, reverse=reverse), gates[order], terms)
    np.testing.assert_allclose(found[order], 0.1 * np.transpose(sums), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["cpu"], indirect=True)
def test_so_do_the_derivatives_of_long_scans():
    ones, terms, sums = np.ones(2**20, np.float32), np.full(2**20, 0.1, np.float32), 0.1 * np.arange(1, 2**20 + 1)
    tangent = run(lambda a, b: jax.jvp(partial(jaxops.linear_recurrence, a), [b], [b])[1], ones, terms)
    np.testing.assert_allclose([tangent, run(jaxops.cumprod_bp, ones, terms)[::-1]], [sums] * 2, rtol=2e-5)


def test_a_python_gate_does_not_widen_the_result():
    assert jax.eval_shape(lambda b: jaxops.linear_recurrence(0.5, b), jnp.ones(3, jnp.bfloat16)).dtype == jnp.bfloat16


def test_narrow_gates_do_not_narrow_the_state(x64):
    assert run(jaxops.linear_recurrence, np.ones(2, np.float32), np.array([1, 1e-12]))[1] == 1 + 1e-12
