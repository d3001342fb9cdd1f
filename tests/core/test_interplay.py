"""The ops among JAX's other tools, and inside Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops

GUARDED = {
    "reduce_prod": (jaxops.reduce_prod, [0.0, 2.0], [2, 0]),
    "reduce_norm2": (jaxops.reduce_norm2, [0.0, 0.0], [0, 0]),
    "reduce_max": (jaxops.reduce_max, [1.0, 1.0], [0.5, 0.5]),
    "softmax": (lambda x: jaxops.softmax(x, where=[False, False])[0], [1.0, 1.0], [0, 0]),
}


@pytest.mark.parametrize("name", GUARDED)
def test_debug_nans_is_silent_at_a_guarded_point(name):
    op, x, gradient = GUARDED[name]
    with jax.debug_nans(), jax.disable_jit():
        assert jax.grad(op)(jnp.array(x)).tolist() == gradient


def test_nan_checks_still_see_a_result_that_is_nan():
    x = jnp.array([0.0, jnp.inf])
    with jax.debug_nans(), jax.disable_jit(), pytest.raises(FloatingPointError):
        jaxops.reduce_prod(x)
    checked = jax.jit(checkify.checkify(jax.value_and_grad(jaxops.reduce_prod), checkify.float_checks))
    assert "nan" in checked(x)[0].get()
    assert checked(jnp.array([0.0, 2.0]))[0].get() is None


def test_a_linear_solver_transposes_an_op():
    def solve(b):
        return jax.scipy.sparse.linalg.gmres(lambda v: v + jaxops.reduce_mean(v), b)[0]

    b, inverse = np.float32([1, 2, 6]), np.linalg.inv(np.eye(3) + 1 / 3)
    solution, gradient = jax.jit(lambda b: (solve(b), jax.grad(lambda b: solve(b)[0])(b)))(b)
    np.testing.assert_allclose([solution, gradient], [inverse @ b, inverse[0]], atol=1e-5)


def test_a_flax_parameter_is_an_array_under_jit_and_grad():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Table(nnx.Module):
        def __init__(self):
            self.rows = nnx.Param(jnp.ones((3, 1)))

    gradient = nnx.jit(nnx.grad(lambda table: jaxops.gather(table.rows, [2, 2, 0]).sum()))(Table())
    assert gradient["rows"][...].tolist() == [[1], [0], [2]]
