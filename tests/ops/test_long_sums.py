"""Every op with each of its axes made long in turn, in float32 beside float64.

A long array repeats the record's short one. So the rounding of a sum does not average out, and the indices are crowded.
"""

import math

import jax
import numpy as np
import pytest

import jaxops
from jaxops._core import backend
from tests.ops.records import BY_NAME
from tests.ops.support import WITH_VALUES, for_each, run

# Added one after another, this many terms are wrong by ten times the tolerance or more.
TERMS = 2**17
TOLERANCE = 2e-5
EMPTY = 2**12  # slots, which make a crowd of the few that are used

# In a case an integer key is a size, which all the axes of that size exchange for another. A pair names an array and
# one of its axes, "arrays" is a function that changes them further, and any other key is an option.
# A record that is not named here has a case for each of its sizes.


def _one_row(row_p, col_p, *rest):
    return np.int32([0] + [len(col_p)] * EMPTY), col_p % 3, *rest


def _decaying(*arrays):
    """A log decay is the last of the arrays that have steps."""
    last = 3 if len(arrays) == 4 else 4
    return *arrays[:last], -arrays[last], *arrays[last + 1 :]


_ROWS = [{8: TERMS, 4: EMPTY}]
_CELLS = [{8: TERMS, (0, 0): EMPTY}]
_SEGMENTS = [{8: TERMS, "num_segments": EMPTY}]
_EDGES = {8: TERMS, (0, 0): EMPTY}
_ATTENTION = [{(0, 1): TERMS, 4: 1}, {(1, 1): TERMS, (2, 1): TERMS, 4: 1, "is_causal": False}]
_WINDOWS = [
    {5: TERMS, 4: 1, "window_shape": (TERMS // 4, 2), "strides": (TERMS // 8 - 1, 1)},
    {5: 2**13, 4: 1, 3: 1, "window_shape": (2**13 - 7, 1), "strides": (1, 1)},
    {5: 400, 3: 400, 4: 1, "window_shape": (400, 400), "padding": "VALID"},
]
_IMAGES = [{4: TERMS // 8}, {5: TERMS + 1, 4: 1}, {(0, 1): 512, (0, 2): 512, 4: 1}]
_STEPS = [{3: TERMS // 4, 4: 1, "arrays": _decaying}]
_BATCH = {4: 32, (0, 1): 130, (0, 2): 64, (0, 3): 8, (1, 2): 8, (1, 3): 8}
CASES = {
    **{f"scatter_{name}": _ROWS for name in ("add", "sub", "max", "min")},
    **{f"scatter_nd_{name}": _CELLS for name in ("add", "sub")},
    **{record.name: _SEGMENTS for record in WITH_VALUES if record.name.startswith("segment_")},
    **dict.fromkeys(["max_pool", "avg_pool", "pnorm_pool"], _WINDOWS),
    "tile_to_shape": [{"shape": (4, TERMS, 2)}],
    "tile": [{"reps": (TERMS,)}],
    "broadcast_to": [{"shape": (1, 4, TERMS)}],
    "repeat": [{"repeats": TERMS}, {3: EMPTY, 4: 1, "repeats": (TERMS,) + (1,) * (EMPTY - 1)}],
    "trace": [{4: 1, 2: 2**11, 3: 2**11}],
    "scatter_nd": [{8: TERMS, "shape": (EMPTY, 2, 3)}],
    "gather": [{(1, 0): TERMS, (0, 1): EMPTY}],
    "gather_nd": _CELLS,
    "take_along_axis": [{2: TERMS, 5: EMPTY}],
    "barnes_edge_forces": [{8: TERMS, (3, 0): EMPTY, "arrays": _one_row}],
    "group_norm": [{4: TERMS, "where": None}, {2: TERMS, "where": None}],
    "dot_product_attention": _ATTENTION,
    "flax_attention": [{4: TERMS // 4}],
    "linear_cross_entropy": [{2: 16, 3: 16, 4: 16, size: TERMS} for size in (3, 4)],
    "linear_log_probs": [{2: 16, 3: 16, 4: 16, size: TERMS} for size in (3, 4)],
    "linear_divergence": [{2: 16, 3: 16, 4: 16, size: TERMS} for size in (3, 4)],
    **dict.fromkeys(["linear_attention", "delta_rule"], _STEPS),
    "ctc_loss": [{(0, 2): TERMS}],
    "conv dense": [*_IMAGES, {(0, 3): TERMS // 4, (1, 2): TERMS // 4, 4: 1}, {(1, 3): TERMS // 4, 4: 1}, _BATCH],
    "conv pointwise": [*_IMAGES, {(0, 3): TERMS // 4, (1, 2): TERMS // 4, 4: 1}, {5: TERMS, (1, 3): 1}],
    "conv depthwise": [*_IMAGES, {5: 2**13, 4: 1, (1, 0): 2**12}],
    "conv_transpose": [{4: TERMS}, {(0, 1): TERMS}],
    "conv_general_dilated": [{4: TERMS // 8}, {(0, 2): TERMS}],
    "aggregate": [_EDGES | {"num_nodes": EMPTY}, {(0, 2): TERMS}],
    "edge_dot": [_EDGES | {(1, 0): EMPTY}, {(0, 2): TERMS, (1, 2): TERMS}],
    "embedding_bag": [{4: TERMS, 5: EMPTY}, {2: TERMS, 3: 64}, {3: TERMS}],
    "selective_scan": [
        *({4: 1, size: TERMS} for size in (2, 3)),
        {4: TERMS},
        {4: 1, 5: TERMS, "arrays": lambda x, dt, a, *rest: (x, dt, -a, *rest)},
    ],
    "pairwise_distances euclidean within": [{3: TERMS}],
}
# The terms of some gradients nearly cancel, which magnifies even the rounding of a short sum.
CANCELLING = dict.fromkeys(["dot_product_attention", "linear_cross_entropy", "layer_norm", "reduce_stdev"], 2e-4)
CANCELLING |= {"linear_log_probs": 2e-4, "linear_divergence": 4e-4}
_COPIES = "diag diag_part matrix_diag matrix_diag_part matrix_set_diag matrix_band_part scatter_upd scatter_nd_update"
NO_LONG_SUM = {
    **dict.fromkeys(_COPIES.split(), "it only moves values"),
    **dict.fromkeys(["reduce_min", "reduce_amin", "reduce_same", "reduce_norm_max"], "another op has its kernel"),
    **dict.fromkeys(["argmax", "argmin", "argamax", "argamin", "cell_contains"], "it only compares"),
    **dict.fromkeys(["gelu", "silu", "softplus", "log_sigmoid", "mish", "barnes_gains", "rope"], "it is elementwise"),
    **dict.fromkeys(["reduce_prod", "cumprod", "scatter_mul", "scatter_div", "segment_prod"], "it multiplies"),
    **dict.fromkeys(["det", "slogdet", "matrix_function", "sqrtm", "polar"], "its sums are as long as a matrix's side"),
    "barnes_symmetrized": "only a repeated column makes a sum long, which has its own test",
}


def cases(record):
    sizes = {size for x in record.arrays for size in x.shape} - {1, *record.fixed_sizes}
    return CASES.get(record.title) or CASES.get(record.name) or [{size: TERMS} for size in sorted(sizes)]


def repeated(x, shape):
    if not shape:
        return x
    x = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
    return np.pad(x, [(0, max(new - old, 0)) for old, new in zip(x.shape, shape, strict=True)], "wrap")[
        *map(slice, shape)
    ]


def stretched(record, case):
    """Its values are positive, so that their sums do not cancel, and use all their bits."""
    arrays = [
        repeated(x, [case.get((i, axis), case.get(size, size)) for axis, size in enumerate(x.shape)])
        for i, x in enumerate(record.narrow)
    ]
    arrays = [abs(x) * np.float32(0.1) if x.dtype.kind == "f" else x for x in arrays]
    options = {key: x for key, x in case.items() if isinstance(key, str)}
    return record.called(options.pop("arrays", lambda *arrays: arrays)(*arrays), record.options | options)


def errors(record, case):
    """Of the value and of each gradient, as a share of its largest element."""
    long = stretched(record, case)

    def both(grad, *arrays):
        if not record.differentiable:
            return [long.op(*arrays)]
        out, pullback = jax.vjp(long.op, *arrays)
        gradients = pullback(grad.astype(out.dtype))
        return [out, *(gradients[i] for i in record.floats)]

    shape = jax.eval_shape(long.op, *long.arrays).shape
    assert math.prod(shape) <= 2**24, f"{record.title} needs its own long cases, or a reason for having none"
    grad = np.float32(0.1 * abs(repeated(record.weights, shape)))
    found = jax.jit(both)(grad, *long.arrays)
    with jax.enable_x64():
        wide = run(both, grad, *(x.astype(float) if x.dtype.kind == "f" else x for x in long.arrays))
    pairs = [np.nan_to_num(np.array(pair, float), neginf=0) for pair in zip(found, wide, strict=True)]
    return [abs(ours - exact).max() / max(abs(exact).max(), 1e-30) for ours, exact in pairs]


def assert_exact(record):
    found = [max(errors(record, case)) for case in cases(record)]
    assert max(found) < CANCELLING.get(record.name, TOLERANCE), f"the errors of its cases are {found}"


SUMMING = [record for record in WITH_VALUES if record.name not in NO_LONG_SUM]


@pytest.mark.slow
@for_each(SUMMING)
def test_long_sums_keep_their_digits(record):
    assert_exact(record)


@pytest.mark.slow
@for_each([BY_NAME[title] for title in ("avg_pool", "embedding_bag sum", "pairwise_distances manhattan")])
def test_long_sums_in_the_formulations_of_the_other_kind_of_backend(record):
    with backend.forced("accelerator" if jax.default_backend() == "cpu" else "cpu"):
        assert_exact(record)


def test_every_record_has_a_long_case_or_a_reason():
    assert [record.title for record in SUMMING if not cases(record)] == []
    assert {*CASES, *NO_LONG_SUM, *CANCELLING} - {*BY_NAME, *(record.name for record in WITH_VALUES)} == set()


@pytest.mark.usefixtures("repeatable")  # on a GPU, the sum is cuDNN's
def test_the_gradient_of_a_depthwise_kernel_over_a_million_places():
    x = np.full((1, 1024, 1024, 2), 0.1, np.float32)
    _, of_kernel = jaxops.conv_bp(x, np.ones((1, 1, 1, 2), np.float32), np.ones_like(x), groups=2)
    np.testing.assert_allclose(of_kernel, 104_857.6, rtol=1e-5)


def test_the_manhattan_distance_of_two_images():
    x = np.full((1, 150_528), 0.1, np.float32)
    np.testing.assert_allclose(jaxops.pairwise_distances(x, 0 * x, metric="manhattan"), 15_052.8, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "stride", "dilation"), [(700, 1, 1), (1300, 7, 3), (600, 600, 1), (1300, 601, 2)])
def test_long_windows_beside_numpy(size, stride, dilation):
    x = np.random.default_rng(size).random((2, 5000, 3), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (5, 9), (0, 0)]), (size - 1) * dilation + 1, 1
    )
    found = jaxops.avg_pool(x, (size,), (stride,), [(5, 9)], dilation=(dilation,))
    np.testing.assert_allclose(found, windows[:, ::stride, :, ::dilation].mean(-1, float), rtol=1e-5)


# Each gives the means of the first two rows of `x`, and of the last two.
MEANS = {
    "segment_mean": lambda x: jaxops.segment_mean(x, [0, 0, 1, 1], 2),
    "aggregate": lambda x: jaxops.aggregate(x, [0, 1, 2, 3], [0, 0, 1, 1], 2, reduce="mean"),
    "embedding_bag": lambda x: jaxops.embedding_bag(x, [[0, 1], [2, 3]], reduce="mean"),
    "mergeavg": lambda x: jaxops.execute("mergeavg", [x[::2], x[1::2]])[0],
    "avg_pool": lambda x: jaxops.avg_pool(x[None], (2,), (2,))[0],
    "avg_pool of few channels": lambda x: jaxops.avg_pool(x.T[..., None], (2,), (2,))[..., 0].T,
    "avg_pool of a large window": lambda x: jaxops.avg_pool(x.repeat(64, 0)[None], (128,), (128,))[0],
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_that_fits_neither_overflows_nor_underflows(name, tuning):
    row = np.resize(np.float32([3e38, -3e38, 2e-38, 1, np.inf, np.nan]), 130)
    expected = np.stack([row, row[::-1]])
    np.testing.assert_allclose(run(MEANS[name], expected.repeat(2, 0)), expected, rtol=4e-6)


def test_a_sum_over_the_root_of_its_count_that_fits():
    found = run(lambda x: jaxops.segment_sqrt_n(x, [0, 0], 1), np.float32([2e38, 2e38]))
    np.testing.assert_allclose(found, 2e38 * 2**0.5, rtol=1e-6)


def test_the_cosine_of_long_rows_with_one_vector():
    x, y = np.full((3, 2 * TERMS), 0.1, np.float32), np.full(2 * TERMS, 0.7, np.float32)
    np.testing.assert_allclose(run(jaxops.cosine_similarity, x, y), 1, rtol=TOLERANCE)
