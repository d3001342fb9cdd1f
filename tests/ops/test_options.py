"""Options of the basic families (`axis`, `dtype`, `offset`, sorted indices), and their p-norms and deviations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import jaxops
from tests.ops.records import BY_NAME, RECORDS
from tests.ops.records._record import Record, normal, values
from tests.ops.support import (
    assert_close,
    assert_like,
    assert_right,
    check,
    for_each,
    pulled,
    run,
    summed,
    value_and_gradients,
)

SCATTERS = [BY_NAME[f"scatter_{kind}"] for kind in ("add", "sub", "mul", "div", "max", "min", "upd")]
SORTABLE = [record for record in RECORDS if record.name.startswith("segment_")] + [BY_NAME["gather"], *SCATTERS]


@pytest.mark.slow
@for_each(SCATTERS)
@pytest.mark.parametrize("slots", [4, pytest.param(600, marks=pytest.mark.slow)])
def test_a_scatter_along_another_axis(record, slots):
    ids = record.arrays[1].reshape(4, 2)

    def reference(x, ids, updates, axis):
        return np.moveaxis(record.reference(np.moveaxis(x, 1, 0), ids, np.moveaxis(updates, 0, 2)), 0, 1)

    moved = Record(record.name, reference, (values(2, slots, 1) / slots + 0.03, ids, values(2, 4, 2, 1)), {"axis": -2})
    assert_right(moved, *run(value_and_gradients(moved), *moved.arrays))


def test_a_scatter_names_a_bad_axis_and_checks_indices_along_it():
    x = np.zeros((2, 5))
    with pytest.raises(ValueError, match=r"scatter_add: axis must be in \[-2, 2\)"):
        jaxops.scatter_add(x, [0], x[:, :1], axis=2)
    with pytest.raises(ValueError, match=r"updates must have shape \(2, 1\) \(a slice along axis 1"):
        jaxops.scatter_add(x, [0], x[:1], axis=1)
    with pytest.raises(IndexError, match=r"out of range \[0, 5\); the first is 5"):
        jaxops.scatter_add(x, [4, 5], x[:, :2], axis=1, check_indices=True)


@pytest.mark.slow
@for_each(SORTABLE)
def test_sorted_indices_give_the_same_results(record):
    ids = record.arrays[1]
    ordered = record.changed({1: np.sort(ids, None).reshape(ids.shape), "indices_are_sorted": True})
    assert_right(ordered.called(ordered.arrays, record.options), *run(value_and_gradients(ordered), *ordered.arrays))


@pytest.mark.parametrize("name", ["segment_sum", "segment_max", "segment_softmax", "gather", "scatter_add"])
def test_xla_hears_of_sorted_indices_only_on_request(name):
    for promised in (False, True):
        record = BY_NAME[name].changed({"indices_are_sorted": promised})
        assert ("indices_are_sorted = true" in jax.jit(record.op).lower(*record.narrow).as_text()) == promised


SUMS = {
    "reduce_sum": jaxops.reduce_sum,
    "cumsum": lambda x, dtype: jaxops.cumsum(x, dtype=dtype)[-1],
    "segment_sum": lambda x, dtype: jaxops.segment_sum(x, np.zeros(len(x), int), dtype=dtype)[0],
    "trace": lambda x, dtype: jaxops.trace(jnp.diag(x), dtype=dtype),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_in_another_dtype(name):
    for given, wanted, value, total in [("bool", int, 1, 3), ("int8", "int32", 100, 300), ("uint8", float, 200, 600)]:
        assert (found := SUMS[name](jnp.full(3, value, given), dtype=wanted)) == total
        assert found.dtype == jnp.zeros((), wanted).dtype
    out, gradient = jax.value_and_grad(partial(SUMS[name], dtype=jnp.float32))(jnp.float16([6e4, 6e4, 1]))
    assert (out, gradient.dtype, gradient.tolist()) == (120_001, jnp.float16, [1, 1, 1])
    for bad in (int, "complex64", "no such dtype"):
        with pytest.raises(TypeError, match=f"{name}: dtype must be a float dtype"):
            SUMS[name](jnp.ones(3), dtype=bad)


def test_bools_are_counted_and_narrow_integers_are_widened_as_in_jax_numpy():
    def results(flags, small):
        totals = [add(flags, dtype=None) for add in SUMS.values()]
        return totals, [op(small) for op in (jaxops.reduce_sum, jaxops.reduce_asum, jaxops.reduce_prod, jaxops.cumsum)]

    counts, totals = run(results, np.ones(3, bool), np.uint8([200, 100]))
    assert counts == [3] * len(SUMS)
    assert [x.tolist() for x in totals] == [300, 300, 20_000, [200, 44]]
    assert jaxops.reduce_asum(np.int8([-128, -128])) == 256


def test_reduce_same_and_the_op_table_keep_the_dtype():
    for x, total in [(np.ones(3, bool), True), (np.uint8([200, 100]), 44)]:
        found = [jaxops.reduce_same(x, "sum"), *jaxops.execute("reduce_sum", [x])]
        found += jaxops.execute("segment_sum", [x, [0] * len(x)])
        assert [(y.dtype, y.item()) for y in found] == [(x.dtype, total)] * 3


def test_products_and_means_in_another_dtype(x64):
    x = np.int8([100, 100])
    assert jaxops.reduce_prod(x, dtype="int32") == jaxops.cumprod(x, dtype="int16")[-1] == 10_000
    assert jaxops.reduce_mean(np.float32([2**25, 1]), dtype="float64") == 2**24 + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("offset", [-4, -2, 1, 3, 7])
def test_diagonals_at_an_offset(offset):
    x = normal(np.random.default_rng(0), 2, 3, 5)
    rows, cols = np.nonzero(np.eye(3, 5, offset))

    def ours(x, v):
        part = jaxops.matrix_diag_part(x, offset=offset)
        results = [part, jaxops.matrix_set_diag(x, 2 * part, offset=offset), jaxops.trace(x, offset=offset)]
        results += [jaxops.matrix_diag(v, offset=offset), jaxops.diag(v[0], offset=offset)]
        return jnp.concatenate([y.ravel() for y in [*results, jaxops.diag_part(x[0, :, :3], offset=offset)]])

    def theirs(x, v):
        part = x[:, rows, cols]
        results = [part, x.at[:, rows, cols].set(2 * part), part.sum(1)]
        results += [jax.vmap(partial(jnp.diag, k=offset))(v), jnp.diag(v[0], offset)]
        return jnp.concatenate([y.ravel() for y in [*results, x[0, rows[cols < 3], cols[cols < 3]]]])

    assert_like(ours, theirs, [x, x[0]])


def test_an_offset_is_refused_where_it_has_no_meaning():
    with pytest.raises(ValueError, match="diag: x must be a vector if there is an offset"):
        jaxops.diag(np.ones((2, 2)), offset=1)
    with pytest.raises(ValueError, match="diag_part: x must be a matrix if there is an offset"):
        jaxops.diag_part(np.ones((2,) * 4), offset=1)
    with pytest.raises(ValueError, match="trace: offset must fit an int32"):
        jaxops.trace(np.ones((2, 2)), offset=2**40)


@pytest.mark.parametrize(
    ("shape", "indices", "axis"),
    [
        ((3, 4), (3, 6), -1),
        ((3, 4, 2), (5, 1, 2), 0),
        ((1, 4, 1), (3, 2, 2), 1),
        ((3, 4), (7,), None),
        ((2, 1), (2, 3), 1),
    ],
)
def test_take_along_axis_beside_jax(shape, indices, axis):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, np.prod(shape) if axis is None else shape[axis], indices)
    assert_like(*(partial(f.take_along_axis, indices=ids, axis=axis) for f in (jaxops, jnp)), [normal(rng, *shape)])


@pytest.mark.parametrize("p", [0.5, 1, 2, 2.5, 3, inf, -inf])
def test_reduce_norm_beside_jax(p):
    x = normal(np.random.default_rng(0), 3, 4, 5)
    assert_like(lambda x: jaxops.reduce_norm(x, p, (0, 2)), partial(jnp.linalg.vector_norm, ord=p, axis=(0, 2)), [x])


@pytest.mark.parametrize(
    ("p", "x", "value", "gradient"),
    [
        (3, [0, 0], 0, 0),
        (0.5, [0, 4], 4, [0, 1]),
        (3, [-3e20, -4e20], 91 ** (1 / 3) * 1e20, np.array([-9, -16]) / 91 ** (2 / 3)),
        (3, [3e-25, 4e-25], 91 ** (1 / 3) * 1e-25, np.array([9, 16]) / 91 ** (2 / 3)),
        (1e9, [7, 7, 6], 7, [0.5, 0.5, 0]),
        (3, [1, nan], nan, nan),
    ],
)
def test_reduce_norm_at_zeros_and_beyond_the_range(p, x, value, gradient):
    check(partial(jaxops.reduce_norm, p=p), x, value, gradient, rtol=2e-6)


@pytest.mark.parametrize(
    ("x", "value", "gradient"),
    [
        ([1e7, 1e7 + 1], 0.5, [-0.5, 0.5]),
        ([-1e30, 1e30], 1e30, [-0.5, 0.5]),
        ([-3e38, 3e38], 3e38, [-0.5, 0.5]),
        ([1e-30, 3e-30], 1e-30, [-0.5, 0.5]),
        ([1000.1] * 7, 0, 0),
        ([3e38] * 2, 0, 0),
        ([4], 0, 0),
    ],
)
def test_a_segments_deviation_is_right_at_any_offset_and_scale(x, value, gradient):
    check(lambda x: jaxops.segment_stdev(x, np.zeros(len(x), int), 2), x, [value, 0], gradient)


def test_a_segments_variance_with_too_few_rows():
    variance = partial(jaxops.segment_variance, segment_ids=[0, 1, 1, 2, 2, 2], num_segments=4, ddof=2, fill_value=-1)
    assert_close(run(partial(pulled, variance), np.float32([9, 1, 2, 1, 2, 3]))[0], [0, nan, 2, -1], 1e-6)
    check(lambda x: jaxops.segment_variance(x, [0, 0]), [3e38, 3e38], 0, 0)


@pytest.mark.parametrize("beside", [[1, 2], [1e-30, 3e-30], [-1e30, 1e30], [0, 0]], ids=str)
@pytest.mark.parametrize("end", [1, 1e5], ids=["ordinary ends", "outliers at both ends"])
def test_a_segments_deviation_keeps_its_digits_whatever_its_ends_and_its_neighbours_hold(end, beside):
    x = np.float32([end, *np.random.default_rng(0).uniform(0, 1, 3000), end, *beside])
    ids, parts = np.int32([0] * 3002 + [1, 1]), np.split(np.float64(x), [3002])
    slopes = [(part - part.mean()) / (len(part) * part.std() or 1) for part in parts]
    value, gradient = summed(partial(jaxops.segment_stdev, num_segments=2), x, ids)[:2]
    np.testing.assert_allclose(value, [part.std() for part in parts], rtol=1e-5)
    np.testing.assert_allclose(gradient, np.concatenate(slopes), rtol=1e-5, atol=1e-10)
