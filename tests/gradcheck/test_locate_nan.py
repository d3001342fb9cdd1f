"""`locate_nan` names the op, the line and the element."""

import jax.numpy as jnp

from jaxops import locate_nan


def test_a_where_around_a_singular_point():
    origin = locate_nan(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), jnp.array([1.0, 0.0]))
    assert (origin.direction, origin.derivative_of, origin.index) == ("backward", "sqrt", (1,))
    assert origin.source == f"{__file__}:9"
