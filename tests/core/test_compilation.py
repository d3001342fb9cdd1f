"""What a call compiles, and what it leaves behind."""

import contextlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

X = np.float32([1, 2, 3])


@contextlib.contextmanager
def compilations():
    """Yield a list that gains an entry for each program that is lowered."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


as_lists_and_arrays = pytest.mark.parametrize("place", [np.ndarray.tolist, jax.device_put], ids=["list", "array"])


@as_lists_and_arrays
def test_a_fill_of_nan_compiles_once(place):
    x, ids = place(X), place(np.zeros(3, np.int32))
    with compilations() as events:
        results = [jaxops.segment_max(x, ids, 37 + isinstance(x, list), fill_value=float("nan")) for _ in range(3)]
    assert len(events) == 1
    assert np.isnan(np.asarray(results[2])[1:]).all()


@as_lists_and_arrays
def test_options_that_python_counts_as_equal_are_not_confused(place):
    x = place(np.ones((2, 2), np.float32))
    assert jaxops.reduce_sum(x, 1).tolist() == jaxops.reduce_sum(x, (1,)).tolist() == [2, 2]
    for axis in (1.0, True, (1.0,)):
        with pytest.raises(TypeError, match="axis must be an integer"):
            jaxops.reduce_sum(x, axis)
    fills = [jaxops.segment_sum(place(X), place(np.zeros(3, np.int32)), 2, fill_value=zero)[1] for zero in (0.0, -0.0)]
    assert np.signbit(fills).tolist() == [False, True]


def test_a_repeated_call_still_reads_what_it_has_to():
    x, ids = jnp.asarray(X), jnp.array([0, 1, 5])
    assert [len(jaxops.segment_sum(x, ids + shift)) for shift in (0, 1)] == [6, 7]
    assert [len(jaxops.segment_softmax_bp(x, ids + shift, x)) for shift in (0, 1)] == [3, 3]
    assert [jaxops.softmax(x[:2], 0, where).tolist() for where in [(True, False), (False, True)]] == [[1, 0], [0, 1]]
    assert jaxops.gather(x, ids).tolist() == [1, 2, 0]
    with pytest.raises(IndexError), jaxops.checking():
        jaxops.gather(x, ids)
    with pytest.raises(IndexError):
        jaxops.gather(x, ids, check_indices=True)
    with pytest.raises(TypeError, match=r"^gather: indices must have an integer dtype"):
        jaxops.gather(x, x)
    with jaxops.record_ops() as log:
        jaxops.gather(x, ids), jaxops.gather(x, ids)
    assert len(log) == 2


def test_recording_a_gradient_in_a_loop_compiles_nothing_more():
    def step():
        with jaxops.record_ops() as log:
            jax.grad(jaxops.reduce_sqnorm)(X)
        assert [entry.name for entry in log] == ["reduce_sqnorm", "reduce_sqnorm_bp"]

    with compilations() as first:
        step()
    with compilations() as later:
        for _ in range(3):
            step()
    assert first
    assert not later


def test_the_first_use_of_an_op_traces_nothing_of_the_users_again():
    script = """
import jax, jaxops, numpy as np
traces = []
own = jax.jit(lambda x: traces.append(x) or x)
own(1.0)
jax.grad(jaxops.reduce_sum)(np.ones(2))
own(1.0)
assert len(traces) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(jaxops.__file__).parents[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxops.eye(2**31),
        lambda: jaxops.tile(X, (2**31, 2**31)),
        lambda: jaxops.broadcast_to(1.0, (2**40, 2**40)),
        lambda: jaxops.repeat(X, 2**61),
        lambda: jaxops.scatter_nd([[0, 0]], [1.0], (2**31, 2**31)),
        lambda: jaxops.segment_softmax(X, [0, 0, 0], 2**62),
    ],
)
def test_a_result_that_xla_would_abort_on_is_refused(call):
    with pytest.raises(ValueError, match=r"must have at most 2\*\*58 elements"):
        call()


def test_counts_for_each_element_do_not_grow_the_program():
    def lines(n):
        counts = np.arange(n) % 3
        gradient = jax.grad(lambda x: jnp.sin(jaxops.repeat(x, counts)).sum())
        return jax.jit(gradient).lower(np.zeros(n, np.float32)).as_text().count("\n")

    assert lines(20_000) == lines(200)


def test_the_counts_are_described_once_however_many_there_are():
    """Putting all of them into the name of each, for the sake of an error, took quadratic time."""
    with pytest.raises(ValueError, match="must be 0 or more, got -1") as error:
        jaxops.repeat(np.zeros(20_000), [1] * 19_999 + [-1])
    assert len(str(error.value)) < 200
