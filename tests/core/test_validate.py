"""Conversion of arguments, and index checks under transforms."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

X = np.float32([1, 2, 3])


def _checked(x, indices):
    return jaxops.gather(x, indices, check_indices=True).sum()


def _shard_mapped(x, indices):
    mesh = jax.make_mesh((1,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("batch")), "out_specs": jax.P("batch")}
    return jax.shard_map(lambda x, i: _checked(x, i)[None], mesh=mesh, **specs)(x, indices)


@pytest.fixture
def failed_callbacks():
    """JAX keeps the error of a failed callback, and raises it again at exit unless a later effect replaces it."""
    yield
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        jax.effects_barrier()
    jax.jit(lambda: jax.debug.callback(lambda: None))()


@pytest.mark.usefixtures("failed_callbacks")
@pytest.mark.parametrize(
    "function",
    [
        _checked,
        jax.grad(_checked),
        jax.vmap(_checked, (None, 0)),
        jax.grad(lambda x, i: jax.lax.map(jax.checkpoint(lambda row: _checked(x, row)), i).sum()),
        _shard_mapped,
    ],
    ids=["jit", "grad", "vmap", "grad of scan of checkpoint", "shard_map"],
)
def test_traced_indices_are_checked_when_the_program_runs(function):
    compiled = jax.jit(function)
    assert np.isfinite(compiled(X, np.array([[0, 1], [2, 2]]))).all()
    message = r"IndexError: gather: 2 of indices out of range \[0, 3\); the first is 3"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(compiled(X, np.array([[0, 1], [3, -1]])))


@pytest.mark.usefixtures("failed_callbacks")
def test_checking_reaches_a_compiled_function_and_raises_index_error():
    compiled, bad = jax.jit(jaxops.gather), np.array([5])
    assert compiled(X, bad) == 0
    with pytest.raises(IndexError, match=r"^gather: 1 of indices"), jaxops.checking():
        compiled(X, bad).block_until_ready()
    with jaxops.checking(), jaxops.checking(False):
        assert compiled(X, bad) == 0


def test_concrete_indices_are_checked_at_once_and_leave_no_callback():
    good, bad = jnp.array([0]), jnp.array([0, 3])
    assert "callback" not in str(jax.make_jaxpr(lambda x: _checked(x, good))(X))
    with pytest.raises(IndexError, match=r"the first is 3, at position \(1,\)"):
        jax.make_jaxpr(lambda x: _checked(x, bad))(X)


def test_lists_numpy_and_jax_arrays_are_all_accepted():
    for x in ([3, 4], (3.0, 4.0), np.float32([3, 4]), jnp.array([3.0, 4.0]), [jnp.float32(3), 4]):
        assert jaxops.reduce_norm2(x, axis=np.array([0])) == 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxops.reduce_sum([[1], [1, 2]]), ValueError, "x must be an array or a rectangular list"),
        (lambda: jaxops.reduce_sum("ab"), TypeError, "x must be an array"),
        (lambda: jaxops.reduce_sum(None), TypeError, "x must be an array"),
        (lambda: jaxops.reduce_sum(np.array([2**40])), ValueError, "x must fit int32 unless jax_enable_x64"),
        (lambda: jaxops.reduce_sum(X, 0.0), TypeError, "axis must be an integer"),
        (lambda: jaxops.reduce_sum(X, True), TypeError, "axis must be an integer"),
        (lambda: jaxops.reduce_sum(X, {0}), TypeError, "axis must be a number or a sequence"),
        (lambda: jaxops.reduce_sum(X, keepdims="no"), TypeError, "keepdims must be True or False"),
        (lambda: jax.jit(jaxops.reduce_sum)(X, 0), TypeError, "axis must be static"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"^reduce_sum: {message}"):
        call()


@pytest.mark.usefixtures("failed_callbacks")
def test_a_cond_guards_a_check_only_outside_vmap_but_a_select_of_the_index_does_everywhere():
    def by_cond(i):
        return jax.lax.cond(i < 3, lambda: _checked(X, i), lambda: np.float32(0))

    def by_select(i):
        return jnp.where(i < 3, _checked(X, jnp.where(i < 3, i, 0)), 0)

    ids = np.array([1, 7])
    assert jax.lax.map(by_cond, ids).tolist() == jax.vmap(by_select)(ids).tolist() == [2, 0]
    with pytest.raises(IndexError, match="gather: 1 of indices"), jaxops.checking():
        jax.jit(jax.vmap(by_cond))(ids).block_until_ready()
