"""Kernels that each device runs on its own shard."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core.method import Method
from jaxops._core.shards import Axes, by_shard
from tests.core.toys import toy
from tests.ops.support import mesh

X = np.arange(48, dtype=np.float32).reshape(4, 6, 2)


def _doubling(seen):
    """An op that notes the shape that its kernel last had, and over how many devices that may yet be spread."""

    def kernel(shard, x):
        seen[:] = x.shape, shard.devices
        return x * 0 + 2 * shard.sum(x.sum(1, keepdims=True), "b")

    def forward(x, *, mesh_axes):
        return by_shard(kernel, Axes(("abc",), "abc", ("a", "b")), x, mesh_axes=mesh_axes)

    return toy(Method(forward, lambda x, grad, mesh_axes: forward(grad, mesh_axes=mesh_axes), by_shard=True))[0]


def _expected(x):
    return np.broadcast_to(2 * x.sum(-2, keepdims=True), x.shape)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize(
    ("spec", "local"), [(P("x", "y"), (2, 3, 2)), (P(None, None, "x"), (2, 6, 2)), (P(), (4, 6, 2))], ids=str
)
def test_a_mesh_axis_stays_where_it_is_or_moves_where_it_fits(spec, local, axis_type):
    op = _doubling(seen := [])
    with jax.set_mesh(mesh(axis_type, x=2, y=2)):
        np.testing.assert_array_equal(jax.jit(op)(jax.device_put(X, spec)), _expected(X))
    assert seen == [local, 1]


@pytest.mark.skipif(jax.device_count() == 1, reason="With one accelerator, ops look for no mesh that they cannot see.")
def test_shardings_that_only_jit_is_given_and_those_of_a_vmap():
    op, devices = _doubling(seen := []), mesh(x=2, y=2)
    np.testing.assert_array_equal(jax.jit(op, in_shardings=NamedSharding(devices, P("x")))(X), _expected(X))
    assert seen == [(2, 6, 2), 1]
    members = jax.device_put(np.stack([X, -X]), NamedSharding(devices, P("x", None, "y")))
    compiled = jax.jit(jax.vmap(jax.grad(lambda x: (op(x) * x).sum()))).lower(members).compile()
    np.testing.assert_array_equal(compiled(members), 2 * _expected(np.stack([X, -X])))
    assert seen == [(4, 3, 2), 1]
    assert "all-gather" not in compiled.as_text()


def test_a_mesh_with_explicit_and_automatic_axes():
    devices = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")[:4])
    w, labels = X[0].T, np.zeros((4, 6), int)
    gradient = jax.jit(jax.grad(lambda x, w: jaxops.linear_cross_entropy(x, w / 100, labels, reduce="mean"), 1))
    expected = gradient(X, w)
    with jax.set_mesh(devices):
        np.testing.assert_allclose(gradient(*jax.device_put((X, w), (P("x"), P(None, "y")))), expected, rtol=1e-4)


def test_a_program_may_have_two_meshes():
    op, x = _doubling(seen := []), jax.device_put(X, NamedSharding(mesh(all=4), P("all")))
    other = NamedSharding(mesh(x=2, y=2), P("x", "y"))
    found = jax.jit(lambda x: op(jax.lax.with_sharding_constraint(x, other)))(x)
    np.testing.assert_array_equal(found, _expected(X))
    assert seen == [(2, 3, 2), 1]


def test_where_the_compiler_cannot_call_back_the_kernel_has_the_whole_arrays():
    op, devices = _doubling(seen := []), mesh(x=2, y=2)
    x = jax.device_put(X, NamedSharding(devices, P("x", "y")))
    np.testing.assert_array_equal(jax.export.export(jax.jit(op), platforms=["cpu"])(x).call(x), _expected(X))
    assert seen == [X.shape, 4]
    assert "CustomSPMD" not in jax.jit(op).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    abstract = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(AbstractMesh((4,), ("x",)), P("x")))
    assert jax.export.export(jax.jit(op), platforms=["cpu"])(abstract).nr_devices == 4
    partly = jax.shard_map(op, mesh=devices, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    np.testing.assert_array_equal(jax.jit(partly)(x), _expected(X))
    assert seen == [(2, 6, 2), 2]


@pytest.mark.skipif("jax_use_shardy_partitioner" not in jax.config.values, reason="this JAX has only Shardy")
def test_the_older_partitioner_is_not_called_back():
    x = jax.device_put(X, NamedSharding(mesh(x=4), P("x")))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert "CustomSPMD" not in jax.jit(_doubling([])).lower(x).as_text()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.slow
def test_a_compilation_cache_can_tell_kernels_apart_and_recognise_them():
    """JAX can be told to leave a callback's address out of the key, and nothing else shows what it will compile."""

    def text(axis_type, smoothing):
        jax.clear_caches()
        with jax.set_mesh(mesh(axis_type, x=4)):
            x, w, labels = jax.device_put((X, X[0].T, np.zeros((4, 6), int)), (P("x"), P(), P("x")))
            gradient = jax.grad(lambda x: jaxops.linear_cross_entropy(x, w, labels, label_smoothing=smoothing).sum())
            lowered = jax.jit(gradient).lower(x).as_text()
        assert ("CustomSPMD" in lowered) == (axis_type == AxisType.Auto)
        return re.sub(r'backend_config = "\d+"', "", lowered)

    assert text(AxisType.Auto, 0.1) == text(AxisType.Auto, 0.1) != text(AxisType.Auto, 0.2)
    assert text(AxisType.Explicit, 0.1) != text(AxisType.Explicit, 0.2)
