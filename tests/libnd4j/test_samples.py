"""What holds for every row of the op table, on its samples."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.libnd4j import table
from jaxops.libnd4j._composite import Composite
from tests.libnd4j.samples import SAMPLES
from tests.ops.support import slope

pytestmark = pytest.mark.usefixtures("x64")

COMPOSED = [sample for sample in SAMPLES if isinstance(table.lookup(sample.name), Composite)]
# Some of each kind of decoder; the others are compiled only in the full run.
QUICK = {"multiply", "prelu", "huber_loss", "conv1d", "maxpool2d", "resize_area", "gru", "triu", "strided_slice"}


def for_each(samples):
    marked = (pytest.param(s, id=s.name, marks=() if s.name in QUICK else pytest.mark.slow) for s in samples)
    return pytest.mark.parametrize("sample", list(marked))


def score(outputs, grads):
    return sum((y * g).sum() for y, g in zip(outputs, grads, strict=True))


def assert_slopes(sample, total, gradients):
    """Each gradient, in a random direction, is the finite difference of `total` of the outputs."""
    for k, gradient in gradients.items():
        x = sample.inputs[k]
        direction = np.random.default_rng(k).standard_normal(x.shape)
        expected = slope(lambda x, k=k: total([*map(np.asarray, sample.run(sample.replaced({k: x})))]), x, direction)
        assert gradient.shape == x.shape
        assert (np.asarray(gradient) * direction).sum() == pytest.approx(expected, rel=1e-5, abs=1e-6), f"input {k}"


def backward(sample, outputs):
    """The call of the gradient op, and its upstream gradients."""
    name, rng = table.lookup(sample.name).gradient, np.random.default_rng(1)
    if name.endswith("_grad"):
        return dataclasses.replace(sample, name=name), [1]
    grads = [rng.standard_normal(y.shape) for y in sample.seen(outputs)]
    at = len(sample.inputs) if sample.at is None else sample.at
    inputs = [*sample.inputs[:at], *(outputs[k] for k in sample.keeps), *grads, *sample.inputs[at:]]
    return dataclasses.replace(
        sample, name=name, inputs=inputs, i=sample.i if sample.bp_i is None else sample.bp_i
    ), grads


def test_every_composed_op_has_a_sample():
    named = {name for sample in SAMPLES for name in (sample.name, table.lookup(sample.name).gradient)}
    composed = {entry.name for entry in table.entries() if isinstance(entry, Composite)}
    assert composed - named == {"ctc_loss_grad", "stop_gradient"}  # in test_conventions.py


@for_each(SAMPLES)
def test_values_and_the_gradient_op(sample):
    outputs = [*map(np.asarray, sample.run())]
    assert [(y.shape, y.dtype) for y in sample.run(how=jaxops.output_shapes)] == [(y.shape, y.dtype) for y in outputs]
    if sample.reference:
        expected = sample.reference(*sample.inputs)
        for y, reference in zip(outputs, expected if isinstance(expected, list) else [expected], strict=True):
            np.testing.assert_allclose(np.float64(y), np.float64(reference), *[sample.tolerance] * 2, strict=True)
    if table.lookup(sample.name).gradient:
        call, grads = backward(sample, outputs)
        gradients = {k: g for k, g in zip(sample.of or sample.floats, call.run(), strict=True) if k is not None}
        assert_slopes(sample, lambda outputs: score(sample.seen(outputs), grads), gradients)


@for_each([sample for sample in COMPOSED if sample.floats and not table.lookup(sample.name).gradient])
def test_an_op_without_a_gradient_op_is_differentiable_under_jit(sample):
    rng = np.random.default_rng(1)
    grads = [rng.standard_normal(y.shape) * (y.dtype.kind == "f") for y in sample.run(how=jaxops.output_shapes)]
    gradient = jax.grad(lambda floats: score(sample.run(sample.replaced(floats)), grads))
    assert_slopes(sample, lambda y: score(y, grads), jax.jit(gradient)({k: sample.inputs[k] for k in sample.floats}))


@for_each([sample for sample in COMPOSED if sample.floats])
def test_it_is_recorded_and_keeps_a_narrow_dtype_under_jit_and_grad(sample):
    """The op and its gradient op are only traced."""
    calls, shapes = [sample], sample.run(how=jaxops.output_shapes)
    if table.lookup(sample.name).gradient:
        calls.append(backward(sample, [np.zeros(y.shape) for y in shapes])[0])
    for call in calls:

        def total(floats, call=call):
            outputs = [y for y in call.run(call.replaced(floats)) if jnp.issubdtype(y.dtype, jnp.floating)]
            assert {y.dtype for y in outputs} <= {jnp.dtype(jnp.bfloat16)}
            return sum((y.sum() for y in outputs), 0.0)

        floats = {k: jax.ShapeDtypeStruct(call.inputs[k].shape, jnp.bfloat16) for k in call.floats}
        with jaxops.record_ops() as log, jax.numpy_rank_promotion("raise"):
            jax.jit(jax.grad(total)).trace(floats)
        rule = call.name != "floordiv" and table.lookup(call.name).gradient  # no gradient passes through that
        assert [record.name for record in log] == [call.name, rule][: 1 + bool(rule)]
        assert log[0].input_shapes == tuple(x.shape for x in call.inputs)


def spoiled(sample):
    """The call with one input or argument missing, or of another shape or value."""
    yield from (dataclasses.replace(sample, inputs=sample.inputs[:count]) for count in range(len(sample.inputs)))
    for k, x in enumerate(sample.inputs):
        for other in (x[None, None], np.resize(x, [size + 1 for size in x.shape]), x.ravel()[:0], np.resize(x, ())):
            yield dataclasses.replace(sample, inputs=sample.replaced({k: other}))
    for k in range(len(sample.i)):
        yield dataclasses.replace(sample, i=sample.i[:k])
        yield from (dataclasses.replace(sample, i=[*sample.i[:k], n, *sample.i[k + 1 :]]) for n in (0, -17))
    yield from (dataclasses.replace(sample, t=sample.t[:k]) for k in range(len(sample.t)))


@for_each({sample.name: sample for sample in COMPOSED}.values())
def test_a_bad_call_is_refused_by_the_op_itself(sample):
    """Some of these calls are fine. None may fail inside JAX, whose errors name neither the op nor the argument."""
    messages = []
    for call in spoiled(sample):
        try:
            call.run(how=jaxops.output_shapes)
        except (IndexError, TypeError, ValueError) as error:
            messages.append(str(error))
    assert messages
    ours = re.compile(rf"{sample.name}: .*( must .*, got | out of range \[)")
    assert [text for text in messages if not ours.match(text)] == []
