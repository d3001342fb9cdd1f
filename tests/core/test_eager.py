"""A repeated eager call runs a compiled program, and must behave as the first did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import cache
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("kind", [jnp.asarray, np.asarray, lambda x: np.asarray(x).tolist()])
def test_a_repeated_call_does_not_run_the_body(kind, monkeypatch):
    def calls():
        return jaxops.gather(kind(X), kind([1]), axis=1), jaxops.reduce_sum_bp(kind(X), kind([1.0, 2.0]), [1])

    calls()
    monkeypatch.delattr(Method, "__call__")
    gathered, gradient = calls()
    assert (gathered.tolist(), gradient.tolist()) == ([[1], [4]], [[1, 1, 1], [2, 2, 2]])


def test_an_option_that_is_changed_later_changes_no_other_call():
    axes = [-2]
    jaxops.reduce_sum(X, axes)
    axes[0] = -1
    assert jaxops.reduce_sum(X, axes).shape == (2,)
    assert jaxops.reduce_sum(np.ones((4, 5)), [-2]).shape == (5,)


def test_values_are_read_in_every_call():
    x = X[0]
    assert jaxops.gather(x, np.array([1])).tolist() == [1]
    assert jaxops.gather(x, np.array([2**32 + 1])).tolist() == [0]
    assert jaxops.reduce_sum([1]) == 1
    with pytest.raises(ValueError, match="reduce_sum: x must fit int32"):
        jaxops.reduce_sum([2**40])
    assert [len(jaxops.segment_sum(x, jnp.array([0, 0, last]))) for last in (1, 2)] == [2, 3]


def test_checks_and_logs_reach_a_call_that_has_run_before():
    def call(**options):
        return jaxops.gather(X, np.array([7]), **options)

    call()
    with jaxops.record_ops() as log:
        call()
    assert [entry.name for entry in log] == ["gather"]
    with pytest.raises(IndexError, match=r"\[0, 2\)"), jaxops.checking():
        call()
    with pytest.raises(IndexError, match=r"\[0, 3\)"):
        call(axis=1, check_indices=True)
    assert jaxops.gather(np.ones((8, 3), np.float32), np.array([7]), check_indices=True).tolist() == [[1, 1, 1]]


def test_a_list_may_hold_tracers():
    assert jax.grad(lambda x: jaxops.reduce_prod([x, 3.0]))(2.0) == 3


def test_only_so_many_sets_of_options_are_remembered(monkeypatch):
    monkeypatch.setattr(cache, "_MOST", 2)
    traced = []
    function = op(x=Values())(lambda x, n: traced.append(n) or x + n)
    assert [function(1, n) for n in (1, 2, 1, 3, 1)] == [2, 3, 2, 4, 2]
    assert traced == [1, 2, 3, 1]


def test_with_jit_off_a_body_still_receives_arrays():
    with jax.disable_jit():
        assert jaxops.broadcast_to(2.0, 2).tolist() == [2, 2]
        assert jaxops.edge_dot_bp(*[jnp.ones((1, 1))] * 2, [0], [0], [3.0]) == (3, 3)
