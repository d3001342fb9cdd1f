"""Small inputs that other libraries get wrong, and the same kinds of fault in every op that they can reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import jaxops
from tests.ops.records import BY_NAME
from tests.ops.support import check, differences, run


def by_rows(name):
    """The op `name` as a function that combines each row of a matrix."""
    op = getattr(jaxops, name)

    def flat(x):
        return x.ravel(), np.repeat(np.arange(len(x)), x.shape[1])

    if name.startswith("reduce"):
        return partial(op, axis=1)
    if name.startswith("segment"):
        return lambda x: op(*flat(x), len(x))
    if name.startswith("cum"):
        return lambda x: op(x, 1)[:, -1]
    return lambda x: op(x[:, 0], *flat(x[:, 1:])[::-1])


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_asum", "reduce_sqnorm", "cumsum", "segment_sum", "scatter_add"])
def test_half_precision_is_added_in_float32(name):
    assert by_rows(name)(jnp.ones((1, 500), jnp.bfloat16)) == 500


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: jaxops.tile_to_shape(x, 500),
        lambda x: jaxops.tile(x, 500),
        lambda x: jaxops.broadcast_to(x, 500),
        lambda x: jaxops.repeat(x, 500),
        lambda x: jaxops.gather(x, np.zeros(500, int)),
        lambda x: jaxops.gather_nd(x, np.zeros((500, 1), int)),
        lambda x: jaxops.cumsum(jnp.pad(x, (0, 499))),
    ],
    ids=["tile_to_shape", "tile", "broadcast_to", "repeat", "gather", "gather_nd", "cumsum"],
)
def test_half_precision_gradients_are_added_in_float32(copy):
    def gradient(grad):
        return jax.vjp(copy, jnp.ones(1, grad.dtype))[1](grad)[0]

    grads = [jnp.ones(500, jnp.bfloat16), jnp.full(500, 0.1, jnp.float16)]
    assert run(lambda grads: [gradient(grad) for grad in grads], grads) == [500, 50]


PRODUCTS = ["reduce_prod", "cumprod", "segment_prod", "scatter_mul"]


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_at_zeros_and_at_the_ends_of_the_range(name, tuning):
    rows = {
        (2, 3, 4): (24, [12, 8, 6]),
        (2, 0, 4): (0, [0, 8, 0]),
        (0, 0, 4): (0, [0, 0, 0]),
        (1e-25, 1e-25, 1): (0, [1e-25, 1e-25, 0]),
        (1, 2e38, 2e38): (inf, [inf, 2e38, 2e38]),
        (inf, 2, -1): (-inf, [-2, -inf, inf]),
        (nan, 2, 3): (nan, [6, nan, nan]),
    }
    check(by_rows(name), list(rows), *zip(*rows.values(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_hessian_of_a_product_at_two_zeros(name):
    hessian = run(jax.hessian(lambda x: by_rows(name)(x[None])[0]), np.array([0.0, 0.0, 4.0]))
    np.testing.assert_array_equal(hessian, [[0, 4, 0], [4, 0, 0], [0, 0, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reduce_prod", "segment_prod", "scatter_mul"])
def test_a_product_that_fits_survives_any_order_of_its_factors(name, tuning):
    steep = np.float32([1e30] * 2 + [1] * 896 + [1e-30] * 2)
    drifting = np.float32([1.4] * 450 + [1 / 1.4] * 450)  # here the mantissas alone overflow
    x = np.stack([steep, steep[::-1], drifting])
    total = np.exp(np.log(x.astype(float)).sum(1))
    check(by_rows(name), x, total, total[:, None] / x, rtol=1e-4)


def test_a_quotient_that_fits_survives_its_divisors():
    x = [[1e30, 1e25, 1e25], [1e-30, 1e-25, 1e-25], [0, 2, 4], [1, 0, 2]]
    gradient = [[0, 0, 0], [inf, -inf, -inf], [0.125, 0, 0], [inf, -inf, -inf]]
    check(by_rows("scatter_div"), x, [1e-20, 1e20, 0, inf], gradient)


def test_integer_division_by_divisors_whose_product_wraps():
    x, ids = np.int8([100, -128, -128, 7, 9]), [0, 0, 1, 1, 2, 2, 3]
    assert jaxops.scatter_div(x, ids, np.int8([16, 17, -16, 8, 3, 5, 0])).tolist() == [0, 1, -8, 0, 9]


@pytest.mark.slow
def test_a_running_product_does_not_depend_on_runs_that_leave_the_range(tuning):
    x = np.float32([[1e37] + [1] * 7 + [1e-7] * 8 + [1] * 184, [0.5, 0] + [4] * 198])
    out, pullback = jax.vjp(lambda x: jaxops.cumprod(x, 1), x)
    np.testing.assert_allclose(out, np.cumprod(x.astype(float), 1), rtol=1e-5)
    np.testing.assert_array_equal(pullback(jnp.ones_like(out))[0][1], [1, inf] + [0] * 198)


def test_norms_at_zero_and_at_the_ends_of_the_range(tuning):
    x = [[0, 0], [3, 4], [3e-25, 4e-25], [3e20, 4e20], [1.8e38, 2.4e38], [2.4e38, 3.2e38]]
    check(by_rows("reduce_norm2"), x, [0, 5, 5e-25, 5e20, 3e38, inf], [[0, 0]] + [[0.6, 0.8]] * 5)
    check(jaxops.reduce_norm2, [300, 400], 500, [0.6, 0.8], dtype="float16", rtol=1e-3)
    check(jaxops.reduce_sqnorm, [1e-20] * 1000, 1e-37, 2e-20, rtol=1e-5)
    check(jaxops.reduce_mean, [3e38, 3e38], 3e38, 0.5)


def test_float64_norms_and_products_at_the_ends_of_the_range(tuning, x64):
    check(by_rows("reduce_norm2"), [[3e-200, 4e-200], [3e200, 4e200]], [5e-200, 5e200], [0.6, 0.8], dtype="float64")
    x = np.array([1e200, 1e200, 1e-200, 1e-200])
    check(jaxops.reduce_prod, x, 1, 1 / x, dtype="float64", rtol=1e-14)


def test_deviations_of_equal_close_and_extreme_values(tuning):
    x = np.float32([[5] * 3, [1e30] * 3, [1e7, 1e7 + 1, 1e7 + 1], [-3e38, 3e38, 3e38], [1e-30, 2e-30, 2e-30]])
    slopes = np.array([-2, 1, 1]) / 18**0.5
    check(by_rows("reduce_stdev"), x, x.astype(float).std(1), [0 * slopes] * 2 + [slopes] * 3)
    deviations = x - x.astype(float).mean(1, keepdims=True)
    check(by_rows("reduce_variance"), x, [0, 0, 2 / 9, inf, 0], 2 / 3 * deviations)
    check(jaxops.reduce_stdev, [0.1] * 7, 0, 0)
    check(jaxops.reduce_stdev, [-300, 300], 300, [-0.5, 0.5], dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["reduce_norm2", "reduce_stdev", "reduce_logsumexp", "segment_logsumexp", "segment_softmax"]
)
def test_second_derivatives_are_zero_at_singular_points(name):
    x = np.full((1, 2), 0.0 if name in ("reduce_norm2", "reduce_stdev") else -inf)
    gradient = jax.grad(lambda x: by_rows(name)(x)[0])
    for second in run(lambda x: (jax.jacfwd(gradient)(x), jax.jacrev(gradient)(x)), x):
        np.testing.assert_array_equal(second, 0)


@pytest.mark.parametrize("name", ["reduce_logsumexp", "segment_logsumexp"])
def test_logsumexp_of_infinite_and_huge_values(name):
    x = [[-inf, -inf], [1e8, 1e8], [-inf, 3], [inf, 3], [nan, 3]]
    check(by_rows(name), x, [-inf, 1e8, 3, inf, nan], [[0, 0], [0.5, 0.5], [0, 1], [1, 0], [nan, nan]])


@pytest.mark.parametrize(
    "name", [f"{family}_{kind}" for family in ("reduce", "segment", "scatter") for kind in ("max", "min")]
)
def test_ties_share_the_gradient_and_nan_propagates(name, tuning):
    sign = 1 if name.endswith("max") else -1
    rows = {
        (2, 2, 2): (2, [1 / 3] * 3),
        (0, -1, -1): (0, [1, 0, 0]),
        (-0.0, 0.0, -1): (0, [0.5, 0.5, 0]),
        (1e-7, 5e-7, 0): (5e-7, [0, 1, 0]),
        (inf, 1, inf): (inf, [0.5, 0, 0.5]),
        (-inf, -inf, -inf): (-inf, [0, 0, 0]),
        (1, nan, 3): (nan, [nan] * 3),
    }
    values, gradients = zip(*rows.values(), strict=True)
    check(by_rows(name), sign * np.array(list(rows)), sign * np.array(values), gradients)


@pytest.mark.parametrize("name", ["reduce_max", "reduce_amax", "segment_max", "scatter_max"])
def test_four_hundred_ties_in_half_precision(name):
    check(by_rows(name), np.ones((1, 400)), 1, 1 / 400, dtype="bfloat16", rtol=4e-3)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_nan_is_found_in_a_large_array(axis):
    """On a CPU, `jnp.max` itself can lose it at this size."""
    x = np.random.default_rng(0).standard_normal((300, 400), np.float32)
    x[7, 9] = nan
    ops = {"reduce_max": np.max, "reduce_amin": lambda x, axis: abs(x).min(axis), "argmin": np.argmin}
    results = jax.jit(lambda x: {name: getattr(jaxops, name)(x, axis) for name in ops})(x)
    for name, reference in ops.items():
        np.testing.assert_array_equal(results[name], reference(x, axis))


def test_a_scatter_passes_untouched_rows_through_whatever_they_hold():
    for name in ("scatter_max", "scatter_mul"):
        check(lambda x, name=name: getattr(jaxops, name)(x, [2], [1.0]), [-inf, nan, 2], [-inf, nan, 2], 1)


@pytest.mark.parametrize("rows", [1, 100], ids=["dense", "sparse"])
def test_the_last_write_wins_and_alone_gets_gradient(rows):
    check(lambda u: jaxops.scatter_upd(jnp.zeros(rows), [0, 0, 0], u)[0], [10, 20, 30], 30, [0, 0, 1])
    check(lambda u: jaxops.scatter_nd_update(jnp.zeros((rows, 1)), [[0, 0]] * 3, u)[0], [10, 20, 30], 30, [0, 0, 1])


def test_a_gather_out_of_range_is_zero_in_both_modes():
    x, op = jnp.array([10.0, 20.0, 30.0]), lambda x: jaxops.gather(x, [5])
    check(op, x, 0, 0)
    assert jax.jvp(op, (x,), (x,))[1] == 0


def test_wide_and_narrow_index_dtypes():
    x = np.arange(300.0)
    assert jaxops.gather(x, np.array([2**32 + 1, 1, -(2**32) + 1])).tolist() == [0, 1, 0]
    assert jaxops.segment_sum([1, 2], np.array([2**63 + 1, 1], np.uint64), 2).tolist() == [0, 2]
    assert jaxops.gather(x, np.int8([127, -1])).tolist() == [127, 0]
    assert jaxops.gather(x, np.uint8([255]), check_indices=True).tolist() == [255]
    assert jaxops.scatter_add(x, np.uint32([2**32 - 1, 299]), [1, 1])[-1] == 300
    with pytest.raises(IndexError, match="the first is 4294967297"):
        jaxops.gather(x, np.array([2**32 + 1]), check_indices=True)


def test_segment_softmax_in_half_precision_with_padding_and_a_masked_segment():
    data = jnp.concatenate([jnp.zeros(1000), jnp.array([-inf, -inf, 90, nan, inf, 0])]).astype(jnp.bfloat16)
    ids = np.r_[np.zeros(1000, int), 1, 1, -1, 3, 2, 2]
    out, pullback = jax.vjp(lambda data: jaxops.segment_softmax(data, ids, 3), data)
    assert float(out[:1000].astype(float).sum()) == pytest.approx(1, abs=4e-3)
    assert out[1000:].tolist() == [0, 0, 0, 0, 1, 0]
    assert np.isfinite(np.float32(pullback(jnp.arange(1006, dtype=jnp.bfloat16))[0])).all()


def test_a_padded_batch_with_an_empty_segment_has_finite_gradients():
    x, ids = np.float32([[1, 2], [3, -4], [0, 0]]), [0, 0, -1]

    def loss(weights):
        return sum(jnp.square(op(x @ weights, ids, 2)).sum() for op in (jaxops.segment_max, jaxops.segment_mean))

    np.testing.assert_array_equal(run(jax.grad(loss), np.eye(2)), [[26, 0], [-28, 10]])


def test_the_magnitude_of_the_most_negative_integer():
    x = np.int8([-128, 1])
    assert (jaxops.reduce_amin(x), jaxops.argamax(x), jaxops.argamin(x)) == (1, 0, 1)


def test_what_lies_off_a_diagonal_or_band_is_ignored():
    x = [[1, nan], [inf, 2]]
    check(jaxops.trace, x, 3, np.eye(2))
    check(lambda x: jaxops.matrix_band_part(x, 0, 0), x, [[1, 0], [0, 2]], np.eye(2))
    check(jaxops.diag, [inf, 1], [[inf, 0], [0, 1]], 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum", 0),
        ("prod", 1),
        ("mean", nan),
        ("max", -inf),
        ("min", inf),
        ("amax", 0),
        ("amin", inf),
        ("norm2", 0),
        ("stdev", nan),
        ("logsumexp", -inf),
    ],
)
def test_reductions_over_an_empty_axis(name, expected):
    check(by_rows(f"reduce_{name}"), np.zeros((2, 0)), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, True)])
def test_scans_across_many_blocks(name, exclusive, reverse, tuning, x64):
    x = np.exp(0.1 * np.random.default_rng(0).standard_normal((43, 2)))
    x[20, 1] = 0
    record = BY_NAME[name].called((x,), {"axis": 0, "exclusive": exclusive, "reverse": reverse})
    out, gradient = run(lambda x: (record.op(*record.at(x)), jax.grad(record.loss)(x)), record.point)
    np.testing.assert_allclose(out, record.expected(record.point), rtol=1e-12)
    np.testing.assert_allclose(gradient, differences(record.expected_loss, record.point), atol=1e-6)


@pytest.mark.slow
def test_the_hessian_of_running_products_past_the_first_block():
    places = np.arange(9)
    expected = (9 - np.maximum.outer(places, places)) * (1 - np.eye(9))
    np.testing.assert_array_equal(run(jax.hessian(lambda x: jaxops.cumprod(x).sum()), np.ones(9, np.float32)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("length", [2**15, 2**15 + 9, 2**18 + 67])
def test_running_sums_by_blocks_of_blocks(length):
    x = np.random.default_rng(0).integers(-9, 9, length, np.int32)
    forwards, backwards = run(lambda x: (jaxops.cumsum(x), jaxops.cumsum(x, exclusive=True, reverse=True)), x)
    np.testing.assert_array_equal(forwards, x.cumsum())
    np.testing.assert_array_equal(backwards, x.sum() - x.cumsum())


def test_the_copies_of_a_large_tiling_are_summed(tuning):
    grad = np.random.default_rng(0).integers(-9, 9, (3, 200, 400)).astype(np.float32)
    expected = grad.reshape(3, 2, 100, 4, 100).sum((0, 1, 3))
    np.testing.assert_array_equal(jaxops.tile_to_shape_bp(np.zeros((100, 100)), grad), expected)


def test_host_indices_serve_with_x64_on_and_then_off():
    x, indices = np.float32([1, 2, 3]), np.array([0, 2, 2], np.int64)
    with jax.enable_x64():
        closed_over = jax.jit(lambda x: jaxops.gather(x, indices))
        assert closed_over(x).tolist() == [1, 3, 3]
    assert jaxops.gather(x, indices).tolist() == [1, 3, 3]


@pytest.mark.parametrize("p", [3, 1.5])
def test_a_p_norm_whose_largest_element_has_no_normal_reciprocal(p, tuning):
    x = np.array([[2e38, 1e38], [1e38, 0], [3, 4]])
    norms = np.linalg.norm(x, p, axis=1)
    check(lambda x: jaxops.reduce_norm(x, p, 1), x, norms, (x / norms[:, None]) ** (p - 1), rtol=1e-5)
    pooled = jaxops.pnorm_pool(np.float32(x)[..., None], (2,), p=p)
    np.testing.assert_allclose(pooled.ravel(), norms, rtol=1e-5)
    np.testing.assert_allclose(jaxops.pairwise_distances([[1.2e38, 1.6e38]], [[0.0, 0.0]]), [[2e38]], rtol=1e-6)
