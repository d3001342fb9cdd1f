from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from scipy import special

import jaxops
from tests.ops.records import BY_NAME
from tests.ops.support import PRECISIONS, assert_like, check, run

CALLS = [
    ("gelu", {}),
    ("gelu", {"approximate": False}),
    *((name, {}) for name in ("silu", "softplus", "log_sigmoid", "mish")),
]
each = pytest.mark.parametrize(("name", "options"), CALLS)


def _derivatives(function, x):
    first = jax.grad(function)
    return run(jax.vmap(lambda x: (function(x), first(x), jax.grad(first)(x))), x)


@each
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_it_is_a_drop_in_for_jax_nn(name, options, dtype):
    ours, theirs = (partial(getattr(module, name), **options) for module in (jaxops, jax.nn))
    assert_like(ours, theirs, [np.linspace(-6, 6, 101)], dtype)


@each
def test_two_derivatives_in_the_tails_at_zero_and_at_infinity(name, options):
    """Each is as exact where it is small as where it is large."""
    near = np.float32([-30, -6, -3.5, 0, 3]) if name != "gelu" else np.float32([-9, -6, -3.5, 0, 3])
    far, sign = np.float32([-inf, -1e20, 1e20, inf, nan]), -1 if name == "log_sigmoid" else 1
    found = _derivatives(partial(getattr(jaxops, name), **options), sign * np.concatenate([near, far]))
    h = 1e-4
    below, at, above = (BY_NAME[name].reference(sign * np.float64(near) + step, **options) for step in (-h, 0, h))
    expected = [
        [*at, *(sign * np.maximum(far, 0))],
        [*((above - below) / (2 * h)), 0, 0, 1, 1, nan],
        [*((above - 2 * at + below) / h**2), 0, 0, 0, 0],
    ]
    for derivative, values in zip(found, expected, strict=True):
        np.testing.assert_allclose(derivative[: len(values)], values, rtol=3e-5)


def test_half_precision_keeps_its_tails_and_its_range():
    check(jaxops.gelu, 300, 300, 1, dtype="float16")
    check(jaxops.gelu, -3.5, -6.16e-4, -2.42e-3, dtype="bfloat16", rtol=1e-2)


@pytest.mark.parametrize(("x", "dtype", "rtol"), [(20, "float32", 1e-6), (7, "bfloat16", 1e-2)])
def test_the_sigmoid_in_a_rule_has_a_slope_where_it_rounds_to_one(x, dtype, rtol):
    slope = jax.grad(jax.grad(jaxops.softplus))(jnp.asarray(x, dtype))
    assert float(slope) == pytest.approx(special.expit(x) * special.expit(-x), rel=rtol)
