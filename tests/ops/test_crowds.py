"""Sums by index keep their digits however the indices are spread, under every transform."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import backend
from tests.ops.support import mesh, run, run_without_gathers, temporary_bytes

TERM = np.float32(0.1)
SLOTS = 4096

# Each adds `x` at `ids` into `n` slots.
SUMS = {
    "segment_sum": jaxops.segment_sum,
    "scatter_sub": lambda x, ids, n: -jaxops.scatter_sub(jnp.zeros(n, x.dtype), ids, x),
    "aggregate": lambda x, ids, n: jaxops.aggregate(
        jnp.ones((1, 4), x.dtype), 0 * ids.ravel(), ids.ravel(), n, weights=x.ravel()
    )[:, 0],
    "segment_mean": lambda x, ids, n: jaxops.segment_mean(x, ids, n) * jaxops.segment_sum(0 * ids + 1, ids, n),
    "scatter_nd": lambda x, ids, n: jaxops.scatter_nd(jnp.stack([ids // 8, ids % 8], -1), x, (n // 8, 8)).ravel(),
    "gather_bp": lambda x, ids, n: jaxops.gather_bp(jnp.zeros((2, n), x.dtype), ids, jnp.stack([x, x]), axis=1)[1],
}
SOME = ["segment_sum", "scatter_sub", "aggregate"]


def patterns(count):
    rng, places = np.random.default_rng(0), np.arange(count)
    even = rng.integers(-1, SLOTS + 1, count)
    return {
        "one": np.full(count, 7),
        "even": even,
        "zipf": rng.zipf(1.3, count).clip(max=2 * SLOTS) - 1,
        "many crowds": rng.integers(0, count // 5000, count) * 13,
        "sorted": np.sort(rng.geometric(0.1, count)),
        "periodic": np.where(places % 64 == 5, 3, even),
        "mostly padding": np.where(places % 4 == 0, 0, -1),
    }


def assert_sums(found, ids, slots=SLOTS, label=""):
    counts = np.bincount(ids[(ids >= 0) & (ids < slots)], minlength=slots)
    np.testing.assert_allclose(found, counts * float(TERM), rtol=1.5e-5, err_msg=label)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in SOME)) for name in SUMS])
def test_a_million_terms_in_any_pattern(name):
    """At one index, and one after another, they come to 1% too much."""
    total = jax.jit(lambda x, ids: SUMS[name](x, ids, SLOTS))
    for label, ids in patterns(10**6).items():
        assert_sums(total(np.full(ids.shape, TERM), np.int32(ids)), ids, label=label)


@pytest.mark.slow
def test_far_more_slots_than_terms():
    ids = patterns(50_000)["zipf"] * 100
    assert_sums(run(lambda x, ids: jaxops.segment_sum(x, ids, 10**6), np.full(ids.shape, TERM), ids), ids, 10**6)


@pytest.mark.slow
def test_the_mean_of_more_ones_than_a_float_can_count():
    means = jax.jit(lambda x, ids: jaxops.segment_mean(x, ids, 2**18))(jnp.ones(2**25), jnp.full(2**25, 5))
    assert means[5] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scatter_sub", "aggregate", "segment_mean"])
def test_symbolic_sizes(name):
    (count, slots), shaped = jax.export.symbolic_shape("count, slots"), jax.ShapeDtypeStruct
    types = shaped((count,), "float32"), shaped((count,), "int32"), shaped((slots,), "float32")
    exported = jax.export.export(jax.jit(lambda x, ids, like: SUMS[name](x, ids, like.size)))(*types)
    ids = np.int32(patterns(200_000)["zipf"])
    assert_sums(run(exported.call, np.full(ids.shape, TERM), ids, np.zeros(SLOTS, np.float32)), ids)


@pytest.mark.slow
def test_derivatives_of_both_modes_and_higher_orders():
    ids = patterns(200_000)["zipf"]
    x, table = jnp.full(ids.shape, TERM), jnp.ones(SLOTS)

    def half_square(table):
        return jnp.square(jaxops.gather(table, ids)).sum() / 2

    def sums(x, table):
        yield jax.jvp(lambda x: jaxops.segment_sum(x, ids, SLOTS), (x,), (x,))[1]
        yield jax.jvp(jax.grad(half_square), (table,), (TERM * table,))[1]
        yield jax.grad(lambda table: TERM * jax.grad(half_square)(table).sum())(table)

    for found in run(lambda *arrays: list(sums(*arrays)), x, table):
        assert_sums(found, ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOME)
def test_a_sharded_batch_with_one_crowded_member(name, x64):
    ids = np.stack([patterns(20_000)[key] for key in ("even", "one", "even", "even")])
    total = jax.vmap(lambda x, ids: SUMS[name](x, ids, SLOTS))
    with jax.set_mesh(mesh(AxisType.Explicit, batch=4)):
        arrays = jax.device_put((np.full(ids.shape, TERM), ids), P("batch"))
        results = run_without_gathers(lambda *a: (total(*a), jax.shard_map(total, out_specs=P("batch"))(*a)), *arrays)
    for result in results:
        for found, own in zip(np.asarray(result), ids, strict=True):
            assert_sums(found, own)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "spec"),
    [(name, (-1,), P("batch")) for name in SOME] + [("segment_mean", (8, -1), P(None, "batch"))],
)
def test_sharded_terms_are_not_gathered(name, shape, spec):
    ids = patterns(100_000)["zipf"].reshape(shape)
    with jax.set_mesh(mesh(batch=4)):
        arrays = jax.device_put((np.full(ids.shape, TERM), ids), spec)
        assert_sums(run_without_gathers(lambda x, ids: SUMS[name](x, ids, SLOTS), *arrays), ids)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [SLOTS, 2**18], ids=["fewer slots than terms", "more"])
@pytest.mark.parametrize("name", ["segment_sum", "scatter_sub"])
def test_an_accelerator_always_has_spare_rows_for_wide_terms(name, slots):
    def total(x, ids):
        if name == "segment_sum":
            return jaxops.segment_sum(x, ids, slots)
        return -jaxops.scatter_sub(jnp.zeros((slots, 8), x.dtype), ids, x)

    with backend.forced("accelerator"):
        compiled = jax.jit(total)
        for label, ids in patterns(200_000).items():
            assert_sums(compiled(np.full((ids.size, 8), TERM), np.int32(ids))[:, -1], ids, slots, label)


def assert_rounded(found, exact, label=""):
    """Within an ulp, of which the last rounding may take half."""
    np.testing.assert_allclose(np.float64(found), exact, rtol=float(jnp.finfo(found.dtype).eps), err_msg=label)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("count", [2**13, 2**16, 2**21])
def test_half_precision_takes_longer_runs_and_keeps_its_digits(count, dtype, tuning):
    """The messages are products, and so have more digits than their dtype."""
    x, weights = np.full((1, 8), 0.11, jnp.dtype(dtype)), np.full(count, 0.17, jnp.dtype(dtype))
    total = jax.jit(lambda ids: jaxops.aggregate(x, 0 * ids, ids, SLOTS, weights=weights)[:, 0])
    for label, ids in patterns(count).items():
        counts = np.bincount(ids[(ids >= 0) & (ids < SLOTS)], minlength=SLOTS)
        assert_rounded(total(np.int32(ids)), counts * float(x[0, 0]) * float(weights[0]), label)


# Each gives the gradient of a table of 64 columns, given ids and a row of the upstream gradient for each.
LOOKUPS = {
    "gather": jaxops.gather_bp,
    "columns": lambda table, ids, grad: jaxops.gather_bp(table.T, ids, grad.transpose(2, 0, 1), axis=1).T,
    "gather_nd": lambda table, ids, grad: jaxops.gather_nd_bp(
        table.reshape(-1, 8, 64), jnp.stack([ids // 8, ids % 8], -1), grad
    ).reshape(table.shape),
    "embedding_bag": lambda table, ids, grad: jaxops.embedding_bag_bp(table, ids[..., None], grad)[0],
}


@pytest.mark.parametrize(
    ("name", "count", "devices"),
    [("gather", 5000, 1)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            *((name, 5000, 1) for name in list(LOOKUPS)[1:]),
            *(("gather", count, 1) for count in (3 * 5120, 3 * 5120 + 4)),
            *(("gather", count, 4) for count in (5120, 5124)),
        ]
    ],
)
def test_an_accelerator_sorts_the_terms_of_a_half_precision_table(name, count, devices):
    """Up to three for each row on one device, and one on several. float16 has spare rows from 8,193 terms on."""
    rng, table = np.random.default_rng(0), np.zeros((5120, 64), np.float16)
    grad = np.float16(rng.uniform(0.5, 1, (4, count // 4, 64)))
    devices = jax.make_mesh((devices,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:devices])
    with backend.forced("accelerator"), jax.set_mesh(devices):
        pullback = jax.jit(partial(LOOKUPS[name], table))
        for label, ids in patterns(count).items():
            ids, exact = np.int32(ids).reshape(4, -1), np.zeros(table.shape)
            inside = (ids >= 0) & (ids < len(table))
            np.add.at(exact, ids[inside], grad[inside])
            arrays = jax.device_put((ids, np.where(inside[..., None], grad, np.float16("nan"))), P("batch"))
            assert_rounded(pullback(*arrays), exact, label)


def test_many_updates_copy_no_donated_table():
    types = map(jax.ShapeDtypeStruct, [(10**7, 4), (5000,), (5000, 4)], ["float32", "int32", "float32"])
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(jaxops.scatter_add, donate_argnums=0).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**6
    assert not re.findall(r"\[10000000,4\]\S* copy", compiled.as_text())


@pytest.mark.slow
def test_a_mean_holds_no_copy_of_the_data():
    data, ids = jax.ShapeDtypeStruct((10**6, 64), "float32"), jax.ShapeDtypeStruct((10**6,), "int32")
    assert temporary_bytes(lambda *arrays: jaxops.segment_mean(*arrays, 10**4), data, ids) < 4 * data.size / 8
