"""Options, shape rules and conversions that are particular to one op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.support import assert_close


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float32"])
def test_eye(dtype):
    result = jaxops.eye(2, 3, batch_shape=[2, 1], dtype=dtype)
    assert result.dtype == dtype
    assert_close(result, np.broadcast_to(np.eye(2, 3), (2, 1, 2, 3)), 0)


def test_eye_defaults_and_errors():
    np.testing.assert_array_equal(jaxops.eye(3), np.eye(3, dtype=np.float32), strict=True)
    assert jaxops.eye(0, 2).shape == (0, 2)
    with pytest.raises(ValueError, match="eye: cols must be 0 or more, got -1"):
        jaxops.eye(2, -1)
    with pytest.raises(TypeError, match=r"eye: rows must be an integer, got 2\.5"):
        jaxops.eye(2.5)
    with pytest.raises(TypeError, match=r"eye: .* got complex64"):
        jaxops.eye(2, dtype=jnp.complex64)


@pytest.mark.parametrize(("number", "name"), list(enumerate(["sum", "max", "min", "prod", "asum", "amax", "amin"])))
def test_reduce_same_by_name_and_by_number(number, name):
    x = np.array([-2.0, 5.0, 3.0, -7.0])
    expected = {"sum": -1, "max": 5, "min": -7, "prod": 210, "asum": 17, "amax": 7, "amin": 2}[name]
    assert jaxops.reduce_same(x, name) == jaxops.reduce_same(x, number) == expected


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"axis": 2**31 - 1}, ()),
        ({"axis": np.array([-1, 0])}, (3,)),
        ({"axis": ()}, (2, 3, 4)),
        ({"old_format": True}, (1, 1)),
        ({"axis": (0, 1), "old_format": True}, (1, 4)),
        ({"axis": (1, 2), "old_format": True}, (2, 1)),
        ({"axis": 1, "old_format": True}, (2, 4)),
        ({"axis": (1, 2), "old_format": True, "keepdims": True}, (2, 1, 1)),
    ],
)
def test_reduce_same_shapes(options, shape):
    assert jax.eval_shape(lambda x: jaxops.reduce_same(x, "sum", **options), np.ones((2, 3, 4))).shape == shape


@pytest.mark.parametrize(
    ("x", "indices", "updates"),
    [
        ((3,), (), ()),
        ((3,), (2, 2), (2, 2)),
        ((3, 2), (1, 4), (4, 2)),
        ((3, 2), (4, 1), (4, 2)),
        ((3, 2), (4, 1), (4, 1, 2)),
        ((3, 2), (0,), (0, 2)),
    ],
)
def test_scatter_shape_rules(x, indices, updates):
    expected = np.ones(x, np.int32)
    expected[1] += np.prod(indices, dtype=int)
    result = jaxops.scatter_add(np.ones(x, np.int32), np.ones(indices, int), np.ones(updates, np.int32))
    np.testing.assert_array_equal(result, expected, strict=True)


def test_updates_are_converted_to_the_dtype_of_x_unless_that_cuts_them():
    x = jnp.zeros(1, jnp.bfloat16)
    result, (_, gradient) = jax.value_and_grad(lambda *a: jaxops.scatter_add(a[0], [0, 0], a[1])[0], (0, 1))(
        x, jnp.array([1001.0, -1000.0])
    )
    assert (result.dtype, result, gradient.dtype) == (jnp.bfloat16, 1, jnp.float32)
    assert jax.grad(lambda x: jaxops.scatter_mul(x, [0, 0], [2, 3])[0])(x) == 6
    with pytest.raises(TypeError, match="scatter_add: updates must be convertible to x's dtype int32, got float32"):
        jaxops.scatter_add([1], [0], [0.5])


def test_num_segments_is_read_from_concrete_ids_only():
    ids = jnp.array([1, -1, 2])
    assert jax.jit(lambda x: jaxops.segment_sum(x, ids))(jnp.ones(3)).tolist() == [0, 1, 1]
    assert jaxops.segment_sum([], []).shape == (0,)
    with pytest.raises(TypeError, match="segment_sum: num_segments must be given"):
        jax.jit(jaxops.segment_sum)(jnp.ones(3), ids)


@pytest.mark.parametrize("fill", [0.5, np.inf, 300])
def test_a_fill_must_fit_an_integer_dtype(fill):
    with pytest.raises(ValueError, match=r"segment_max: fill_value must be a whole number in \[-128, 127\]"):
        jaxops.segment_max(np.ones(1, np.int8), [0], 2, fill_value=fill)
