"""Every op on other platforms and on several devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import backend
from tests.ops import references
from tests.ops.records import BY_NAME, DIFFERENTIABLE, DISTINCT, RECORDS, assert_close, for_each, run


def _value_and_gradients(record):
    def function(*arrays):
        if record not in DIFFERENTIABLE:
            return record.op(*arrays), []
        out, pullback = jax.vjp(record.op, *arrays)
        gradients = pullback(jnp.where(jnp.isfinite(out), jnp.cos(out), 1))
        return out, [gradients[i] for i in record.floats]

    return function


def _expected_gradient(record):
    """The upstream gradient in `_value_and_gradients` is that of `sin(out).sum()`."""
    return references.gradient(lambda x: np.sin(np.nan_to_num(record.expected(x), neginf=0)).sum(), record.point)


def _assert_right(record, out, gradients):
    assert_close(out, record.expected(record.point), 2e-5)
    if gradients:
        assert_close(np.concatenate([np.ravel(g) for g in gradients]), _expected_gradient(record), 1e-3)


@for_each(RECORDS)
def test_lowers_for_accelerators_without_callbacks_or_doubles(record, x64):
    arrays = [x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for x in record.arrays]
    exported = jax.export.export(jax.jit(_value_and_gradients(record)), platforms=["cuda", "rocm", "tpu"])(*arrays)
    # Even with x64 on, only Python's own scalars may be doubles; the compiler folds those away.
    assert not re.findall(r"custom_call|xf64>|complex<", exported.mlir_module())


def test_eye_lowers_for_accelerators():
    exported = jax.export.export(jax.jit(lambda: jaxops.eye(2)), platforms=["cuda", "rocm", "tpu"])()
    assert not re.findall(r"custom_call|f64>", exported.mlir_module())


@pytest.mark.parametrize("name", ["reduce_variance", "reduce_max", "cumprod", "matrix_diag", "segment_softmax"])
def test_an_exported_gradient_runs_at_any_batch_size(name):
    record = BY_NAME[name]
    arrays = [x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for x in record.arrays]
    gradient = jax.jit(jax.grad(lambda *arrays: jnp.sin(record.op(*arrays)).sum()))
    exported = jax.export.export(gradient)(*jax.export.symbolic_args_specs(arrays, "batch, ..."))
    assert_close(run(exported.call, *arrays).ravel(), _expected_gradient(record), 1e-3)


@for_each([record for record in RECORDS if re.match("reduce|arg|cum|tile|.*_sub", record.name)])
def test_the_formulations_of_the_other_kind_of_backend(record):
    with backend.forced("accelerator" if jax.default_backend() == "cpu" else "cpu"):
        _assert_right(record, *run(_value_and_gradients(record), *record.arrays))


def _mesh(axis_type):
    return jax.make_mesh((4,), ("batch",), axis_types=(axis_type,), devices=jax.devices("cpu")[:4])


def _run_without_gathers(function, *arrays):
    compiled = jax.jit(function).lower(*arrays).compile({"xla_backend_optimization_level": 0})
    assert not re.findall(r"all-gather|all-to-all", compiled.as_text())
    return compiled(*arrays)


@for_each([record for record in DISTINCT if record.split])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_sharded_along_its_own_batch_axis(record, axis_type):
    mesh = _mesh(axis_type)
    shardings = [NamedSharding(mesh, P("batch") if i in record.split else P()) for i in range(len(record.arrays))]
    with jax.set_mesh(mesh):
        out, gradients = _run_without_gathers(
            _value_and_gradients(record), *jax.device_put([*record.arrays], shardings)
        )
    _assert_right(record, out, gradients)
    if axis_type == AxisType.Explicit:
        for gradient, i in zip(gradients, record.floats, strict=False):
            assert gradient.sharding.is_equivalent_to(shardings[i], gradient.ndim)


@for_each(DISTINCT)
def test_a_sharded_batch_under_vmap_and_shard_map(record):
    """Only the first array is batched, so the operands vary over different mesh axes."""
    function, (first, *rest) = _value_and_gradients(record), record.arrays

    def member(x):
        out, gradients = function(x, *rest)
        return out, gradients[:1] if 0 in record.floats else []

    def batched(batch):
        return jax.vmap(member)(batch), jax.shard_map(jax.vmap(member), out_specs=P("batch"))(batch)

    with jax.set_mesh(_mesh(AxisType.Explicit)):
        results = _run_without_gathers(batched, jax.device_put(np.stack([first] * 4), P("batch")))
    for outs, gradients in results:
        assert outs.sharding.spec[0] == "batch"
        assert_close(outs, [record.expected(record.point)] * 4, 2e-5)
        for gradient in gradients:
            assert_close(
                np.reshape(np.asarray(gradient), (4, -1)), [_expected_gradient(record)[: first.size]] * 4, 1e-3
            )


@pytest.mark.parametrize("name", ["reduce_max", "reduce_prod", "reduce_norm2", "reduce_stdev", "reduce_logsumexp"])
def test_reducing_the_sharded_axis_needs_no_gather(name, tuning):
    record = BY_NAME[name]
    record = type(record)(name, record.arrays, {"axis": 0})
    x = jax.device_put(record.arrays[0], NamedSharding(_mesh(AxisType.Auto), P("batch")))
    _assert_right(record, *_run_without_gathers(_value_and_gradients(record), x))
