"""An op is its body, and its `_bp` is the body's pullback. The rule here is wrong on purpose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import check
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.pullback import pullback
from jaxops._core.roles import Index, Values
from jaxops._core.shapes import Output
from tests.ops.support import mesh

X = np.float32([1, 2, 4])
PRODUCT = Method(jnp.multiply, lambda a, b, grad: (10 * grad * b, grad * a), argnums=(0, 1))


def times(a, b):
    return PRODUCT(a, b, out=Output.like(a))


@pytest.mark.parametrize(
    ("body", "value", "gradients"),
    [
        (lambda a, b: times(a, b), 2 * X**2, (20 * X, X)),
        (lambda a, b: times(b, a), 2 * X**2, (2 * X, 10 * X)),
        (lambda a, b: times(a, a), X**2, (11 * X, 0 * X)),
        (lambda a, b: times(a, 3 * b), 6 * X**2, (60 * X, 3 * X)),
        (lambda a, b: times(a, b) + a, 2 * X**2 + X, (20 * X + 1, X)),
        (lambda a, b: times(times(a, b), b), 4 * X**3, (400 * X**2, 22 * X**2)),
        (lambda a, b: times(jaxops.cumsum(a), b), 2 * X * X.cumsum(), ([140, 120, 80], X.cumsum())),
    ],
    ids=["as given", "swapped", "one twice", "work before", "work after", "two methods", "another op"],
)
def test_the_bp_of_any_body_runs_each_rule(body, value, gradients):
    function = op(a=Values(), b=Values())(body)
    np.testing.assert_array_equal(function(X, 2 * X), value)
    np.testing.assert_array_equal(pullback(function)(X, 2 * X, np.ones(3)), gradients)
    np.testing.assert_array_equal(jax.grad(lambda *ab: function(*ab).sum(), (0, 1))(X, 2 * X), gradients)


def test_the_bp_of_a_longer_body_takes_several_results_and_absent_arrays():
    @op(a=Values(), b=Values())
    def pair(a, b=None):
        return times(a, a if b is None else b), 1 / (a - 1)

    bp = pullback(pair, several=True)
    gradient, nothing = bp(X, None, np.ones(3))  # the second result is infinite, and has no upstream gradient
    assert (gradient.tolist(), nothing) == ((11 * X).tolist(), None)
    assert bp(X[1:2], X[:1], (None, np.ones(1)))[0] == -1
    with pytest.raises(ValueError, match=r"^pair_bp: grad must have shape \(3,\)"):
        bp(X, X, np.ones(2))


def test_inside_shard_map_the_bp_of_a_longer_body_gives_each_device_its_own_gradient():
    bp = pullback(op(a=Values(), b=Values())(lambda a, b: 2 * times(a, b)))
    specs = {"in_specs": (jax.P("i"), jax.P(), jax.P()), "out_specs": jax.P("i")}
    _, of_b = jax.shard_map(bp, mesh=mesh(i=4), **specs)(jnp.arange(4.0), jnp.ones(1), jnp.ones(1))
    assert of_b.tolist() == [0, 2, 4, 6]


def test_a_bp_traces_no_kernel_that_its_rule_does_not_need_and_does_not_round_grad():
    method = Method(lambda x: pytest.fail("the kernel was traced"), lambda x, grad: grad * x)
    bp = pullback(op(x=Values())(lambda x: method(x, out=Output.like(x))))
    assert bp(np.float16(2**-10), np.float32(2**20)) == 2**10


def test_errors_and_index_checks_of_a_body_name_the_op():
    @op(x=Values(), indices=Index())
    def pick(x, indices, *, check_indices=False):
        check.rank("x", x, 1)
        check.in_range(indices=len(x))
        return jaxops.gather(x, indices)

    assert pick(X, [3]).tolist() == [0]
    with pytest.raises(ValueError, match=r"^pick: x must have rank 1 or more, got shape \(\)"):
        pick(1.0, [0])
    with pytest.raises(IndexError, match=r"^pick: 1 of indices out of range \[0, 3\)"):
        pick(X, [3], check_indices=True)
    with pytest.raises(IndexError, match=r"^pick_bp: 1 of indices"):
        pullback(pick)(X, [3], [1.0], check_indices=True)
    for args, kwargs, words in [
        ((X,), {}, "missing a required argument: 'indices'"),
        ((X, [0], True), {}, "too many positional arguments"),
        ((X, [0]), {"x": X}, "multiple values for argument 'x'"),
        ((X, [0]), {"axis": 0}, "got an unexpected keyword argument 'axis'"),
    ]:
        with pytest.raises(TypeError, match=f"^pick: {words}"):
            pick(*args, **kwargs)
