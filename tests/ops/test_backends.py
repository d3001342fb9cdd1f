"""Every op on other platforms and on several devices."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import backend
from tests.ops.records import BY_NAME, RECORDS
from tests.ops.support import (
    assert_close,
    assert_right,
    expected_gradient,
    for_each,
    mesh,
    pulled,
    run,
    run_without_gathers,
    value_and_gradients,
)

pytestmark = pytest.mark.slow


@for_each(RECORDS)
def test_lowers_for_accelerators_without_callbacks_or_doubles(record, x64):
    exported = jax.export.export(jax.jit(value_and_gradients(record)), platforms=["cuda", "rocm", "tpu"])(
        *record.narrow
    )
    # Even with x64 on, only Python's own scalars may be doubles; the compiler folds those away.
    assert not re.findall(r"custom_call|xf64>|complex<", exported.mlir_module())


@for_each([record for record in RECORDS if record.arrays])
def test_exports_with_symbolic_sizes(record):
    """Each size is a symbol, which the axes of that size share."""
    scope = jax.export.SymbolicScope()

    def symbolic(x):
        sizes = (str(size) if size in (1, *record.fixed_sizes) else f"n{size}" for size in x.shape)
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(", ".join(sizes), scope=scope), x.dtype)

    exported = jax.export.export(jax.jit(value_and_gradients(record)))(*map(symbolic, record.narrow))
    assert_right(record, *run(exported.call, *record.narrow))


@pytest.mark.slow
def test_a_symbolic_size_may_turn_out_to_span_several_tiles():
    def loss(x):
        mixed = jaxops.dot_product_attention(x, x, x, is_causal=True)[:, 0]
        return jaxops.linear_cross_entropy(mixed, x[:, 0], jax.lax.iota(np.int32, x.shape[0]), transposed=True).sum()

    both = jax.jit(partial(pulled, loss))
    x = np.float32(np.random.default_rng(0).normal(size=(1100, 1, 4)))
    exported = jax.export.export(both)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1, 4"), x.dtype))
    for found, expected in zip(exported.call(x), both(x), strict=True):
        assert_close(found, expected, 1e-4, "symbolic")


@for_each(RECORDS)
def test_the_formulations_of_the_other_kind_of_backend(record):
    with backend.forced("accelerator" if jax.default_backend() == "cpu" else "cpu"):
        assert_right(record, *run(value_and_gradients(record), *record.arrays))


@for_each([record for record in RECORDS if record.split])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_sharded_along_its_own_batch_axis(record, axis_type):
    devices = mesh(axis_type, batch=4)
    shardings = [NamedSharding(devices, P("batch") if i in record.split else P()) for i in range(len(record.arrays))]
    with jax.set_mesh(devices):
        out, gradients = run_without_gathers(value_and_gradients(record), *jax.device_put([*record.arrays], shardings))
    assert_right(record, out, gradients)
    if axis_type == AxisType.Explicit:
        for gradient, i in zip(gradients, record.floats, strict=False):
            assert gradient.sharding.is_equivalent_to(shardings[i], gradient.ndim)


@for_each([record for record in RECORDS if record.arrays])
def test_a_sharded_batch_under_vmap_and_shard_map(record):
    """Only the first array is batched, so the operands vary over different mesh axes."""
    function, (first, *rest) = value_and_gradients(record), record.arrays

    def member(x):
        out, gradients = function(x, *rest)
        return out, gradients[:1] if 0 in record.floats else []

    def batched(batch):
        return jax.vmap(member)(batch), jax.shard_map(jax.vmap(member), out_specs=P("batch"))(batch)

    with jax.set_mesh(mesh(AxisType.Explicit, batch=4)):
        results = run_without_gathers(batched, jax.device_put(np.stack([first] * 4), P("batch")))
    for outs, gradients in results:
        assert outs.sharding.spec[0] == "batch"
        assert_close(outs, [record.expected(record.point)] * 4, 2e-5)
        for gradient in gradients:
            assert_close(np.reshape(np.asarray(gradient), (4, -1)), [expected_gradient(record)[: first.size]] * 4, 1e-3)


@pytest.mark.parametrize("name", ["reduce_max", "reduce_prod", "reduce_norm2", "reduce_stdev", "reduce_logsumexp"])
def test_reducing_the_sharded_axis_needs_no_gather(name, tuning):
    record = BY_NAME[name].changed({"axis": 0})
    x = jax.device_put(record.arrays[0], NamedSharding(mesh(batch=4), P("batch")))
    assert_right(record, *run_without_gathers(value_and_gradients(record), x))
