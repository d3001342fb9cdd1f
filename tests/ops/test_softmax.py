import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import jaxops
from tests.ops.support import PRECISIONS, assert_close, assert_like, run


def _pulled(softmax, x, grad):
    out, pullback = jax.vjp(softmax, x)
    return out, pullback(grad)[0]


@pytest.mark.parametrize(("axis", "masked"), [(-1, False), ((0, 2), True)])
def test_it_is_a_drop_in_for_jax_nn(axis, masked):
    rng = np.random.default_rng(0)
    x, grad = 5 * rng.standard_normal((2, 5, 3, 37), np.float32)
    where = rng.random((5, 1, 37)) < 0.7 if masked else None
    ours, theirs = run(
        lambda: [_pulled(lambda x, f=f: f(x, axis, where), x, grad) for f in (jaxops.softmax, jax.nn.softmax)]
    )
    assert_close(ours, theirs, 1e-6)


def test_infinities_nan_and_empty_slices():
    rows = {
        ((-inf, -inf, -inf), (1, 1, 1)): ([0, 0, 0], [0, 0, 0]),
        ((inf, 0, 1), (1, 1, 1)): ([1, 0, 0], [0, 0, 0]),
        ((inf, inf, 1), (1, 1, 1)): ([0.5, 0.5, 0], [-0.25, 0.25, 0]),
        ((1e30, 1e30, -1e30), (1, 1, 1)): ([0.5, 0.5, 0], [-0.25, 0.25, 0]),
        ((1, 1, nan), (1, 1, 0)): ([0.5, 0.5, 0], [-0.25, 0.25, 0]),
        ((nan, inf, 1), (0, 0, 0)): ([0, 0, 0], [0, 0, 0]),
        ((nan, 1, 1), (1, 1, 0)): ([nan, nan, 0], [nan, nan, 0]),
    }
    x, where = np.float32([x for x, _ in rows]), np.array([where for _, where in rows], bool)
    grad = np.where(where, np.float32([1, 2, 3]), np.float32(nan))
    results = run(lambda x: _pulled(lambda x: jaxops.softmax(x, where=where), x, grad), x)
    np.testing.assert_array_equal(np.stack(results, 1), list(rows.values()))


def test_half_precision_is_summed_in_float32():
    out = jaxops.softmax(jnp.zeros(70_000, jnp.float16))
    assert out.dtype == jnp.float16
    np.testing.assert_array_equal(out, np.float16(1 / 70_000))


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_the_logarithm_is_a_drop_in_too(dtype):
    rng = np.random.default_rng(0)
    x, where = 5 * rng.standard_normal((5, 3, 37)), rng.random((5, 1, 37)) < 0.7
    ours, theirs = (
        lambda x, f=f: jnp.where(where, f(x, (0, 2), where), 0) for f in (jaxops.log_softmax, jax.nn.log_softmax)
    )
    assert_like(ours, theirs, [x], dtype)


def test_the_logarithm_at_infinities_and_of_empty_slices(tuning):
    rows = {
        ((-inf, -inf, -inf), (1, 1, 1)): ([-inf, -inf, -inf], [0, 0, 0]),
        ((inf, 0, 1), (1, 1, 1)): ([0, -inf, -inf], [-5, 2, 3]),
        ((0, -200, nan), (1, 1, 0)): ([0, -200, -inf], [-2, 2, 0]),
        ((nan, inf, 1), (0, 0, 0)): ([-inf, -inf, -inf], [0, 0, 0]),
        ((nan, 1, 1), (1, 1, 0)): ([nan, nan, -inf], [nan, nan, 0]),
    }
    x, where = np.float32([x for x, _ in rows]), np.array([where for _, where in rows], bool)
    grad = np.where(where, np.float32([1, 2, 3]), np.float32(nan))
    results = run(lambda x: _pulled(lambda x: jaxops.log_softmax(x, where=where), x, grad), x)
    np.testing.assert_array_equal(np.stack(results, 1), list(rows.values()))


def test_the_logarithm_of_many_half_precision_zeros():
    np.testing.assert_array_equal(jaxops.log_softmax(jnp.zeros(70_000, jnp.float16)), np.float16(-np.log(70_000)))


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("classes", [1000, 20_000])
def test_the_gradient_of_a_half_precision_logarithm_is_rounded_once(classes):
    """The exponential of the rounded result would be off by up to 3%. An accelerator sums the shorter rows again."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal((2, classes)), jnp.bfloat16)
    grad, terms = np.eye(2, classes), np.exp(np.float64(x))
    _, gradient = run(lambda x: _pulled(jaxops.log_softmax, x, grad.astype(x.dtype)), x)
    np.testing.assert_allclose(np.float64(gradient), grad - terms / terms.sum(1, keepdims=True), rtol=2**-8 + 1e-5)
