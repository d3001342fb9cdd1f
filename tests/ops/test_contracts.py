"""What every op promises of its arguments and its types. Tracing shows all of it, so nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.context import Setting
from tests.ops.records import RECORDS, timed
from tests.ops.records._record import ANY
from tests.ops.support import DIFFERENTIABLE, INDEXED, WITH_VALUES, for_each, value_and_gradients

AFRESH = Setting(None)


class Parameter:
    """Holds an array as a parameter of Flax NNX does."""

    def __init__(self, value):
        self.value, self.shape, self.dtype = value, value.shape, value.dtype

    def __jax_array__(self):
        return self.value


@for_each(WITH_VALUES)
def test_other_dtypes_are_refused(record):
    for dtype in ("complex64", "float8_e4m3fn", *(set(ANY) - set(record.dtypes))):
        with pytest.raises(TypeError, match=rf"^{record.name}: \w+ must have .*, got {dtype}"):
            record.op(*record.at(record.point_in(dtype)))


@for_each([record for record in RECORDS if record.bad])
def test_bad_arguments_are_named(record):
    for changes, words in record.bad:
        bad = record.changed(changes)
        for call in (bad.op, jax.jit(bad.op)):
            with pytest.raises(ValueError, match=rf"^{record.name}: .*{words}.*got"):
                call(*bad.arrays)


@for_each(DIFFERENTIABLE)
def test_a_rule_refuses_a_gradient_of_the_wrong_shape_or_dtype(record):
    with pytest.raises(ValueError, match=rf"^{record.name}_bp: .*shape"):
        record.bp(*record.arrays, np.ones((7, 7, 7, 7, 7)))
    with pytest.raises(TypeError, match=rf"^{record.name}_bp: grad must have a float dtype"):
        record.bp(*record.arrays, record.weights.astype(int))


@for_each(INDEXED)
def test_padding_raises_when_indices_are_checked(record):
    count, first = record.padding
    message = rf"^{record.name}(_bp)?: {count} of \w+ out of range \[0, \d\); the first is {first}, at position"
    with pytest.raises(IndexError, match=message):
        record.op(*record.arrays, check_indices=True)
    with pytest.raises(IndexError, match=message), jaxops.checking():
        record.bp(*record.arrays, record.weights)


@for_each(INDEXED)
def test_float_indices_are_refused(record):
    with pytest.raises(TypeError, match=rf"^{record.name}: \w+ must have an integer dtype, got float64"):
        record.op(*(x.astype(float) for x in record.arrays))


@for_each(RECORDS)
def test_parameters_and_big_endian_arrays_are_arrays(record):
    def traced(wrap):
        return str(jax.make_jaxpr(lambda *arrays: record.op(*map(wrap, arrays)))(*record.narrow))

    assert traced(Parameter) == traced(lambda x: x)

    def captured(order):
        arrays = [x.astype(x.dtype.newbyteorder(order)) for x in record.narrow]
        return jax.make_jaxpr(lambda: record.op(*arrays))()

    native, swapped = map(captured, "=>")
    assert str(swapped) == str(native)
    np.testing.assert_equal(*([np.asarray(x) for x in jaxpr.consts] for jaxpr in (swapped, native)))


@for_each(DIFFERENTIABLE)
def test_grad_runs_the_rule(record):
    with jaxops.record_ops() as log:
        program = jax.make_jaxpr(jax.grad(record.loss))(record.point)
    assert f"sealed={record.name}_bp" in str(program)
    assert [entry.name for entry in log] == [record.name, f"{record.name}_bp"]


@pytest.mark.slow
@for_each([record for record in WITH_VALUES if timed(record) and timed(record).plain])
def test_a_result_is_weakly_typed_where_that_of_plain_jax_is(record):
    """A weak result takes the dtype of the array that it meets, so a Python number does not widen a bfloat16 model."""
    large = record.enlarged(timed(record), 2**13)
    weak = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.dtype.kind == "f") for x in large.arrays]
    ours, plain = (jax.eval_shape(f, *weak) for f in (large.op, large.using(timed(record).plain)))
    assert (ours.shape, ours.dtype, ours.weak_type) == (plain.shape, plain.dtype, plain.weak_type)


@pytest.mark.slow
@for_each(RECORDS)
def test_no_tracer_outlives_its_trace(record):
    # JAX checks only what it traces, so jit must not find another test's trace.
    with AFRESH(record.title), jax.checking_leaks():
        traced = jax.make_jaxpr(value_and_gradients(record))(*record.narrow)
    assert traced.out_avals[0].shape == record.expected(record.point).shape


def test_a_python_number_stays_weak_through_an_op():
    assert (jaxops.broadcast_to(2.0, (3,)) * jnp.ones(3, jnp.bfloat16)).dtype == jnp.bfloat16
    assert (jaxops.broadcast_to(np.float32(2), (3,)) * jnp.ones(3, jnp.bfloat16)).dtype == jnp.float32
