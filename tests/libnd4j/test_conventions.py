"""The kinks, ties, limits and refusals of the composed ops, which ordinary samples do not meet."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy import inf, nan
from scipy import special

import jaxops
from tests.libnd4j.samples import recurrent, windows
from tests.libnd4j.samples._sample import Sample
from tests.libnd4j.support import assert_outputs, call, cases
from tests.ops.support import differences, seeds

F = np.float32
M = F([[1, 2, 3], [4, 5, 6]])
IMAGE = np.ones((1, 1, 2, 2), F)
PAIRS = [1, 2, 1, 1, 0, 0, 1, 1, 0]


def by_differences(function, x):
    return differences(lambda flat: function(flat.reshape(x.shape)), x.ravel()).reshape(x.shape)


def slopes(name, x, expected, *targs):
    return call(f"{name}_bp", F(x), np.ones_like(F(x)), t=targs), [expected]


CORNERS = [
    slopes("relu", [0], [0]),
    slopes("relu6", [0, 6], [0, 0], 0),
    slopes("lrelu", [0, -inf], [1, 0.01]),
    slopes("elu", [0, 200], [1, 1], 0.5),
    slopes("selu", [0, 200], [1.7580993, 1.050701]),
    slopes("thresholdedrelu", [1], [0], 1),
    slopes("hardsigmoid", [-2.5, 2.5], [0.2, 0.2]),
    slopes("hardtanh", [-1, 1], [1, 1]),
    slopes("rectifiedtanh", [0], [0]),
    slopes("rationaltanh", [0, 1e30], [1.7159 * 2 / 3, 0]),
    slopes("softsign", [0, -1e6, inf], [1, 1 / (1e6 + 1) ** 2, 0]),
    slopes("clipbynorm", [0, 0], [1, 1], 0),
    (call("rationaltanh", F([-inf, 1e-9, nan])), [[-1.7159, 1.7159e-9 * 2 / 3, nan]]),
    (call("relu", F([nan]), t=[0]), [[nan]]),
    (call("crelu_bp", F([0]), F([1, 2])), [[0]]),
    (call("prelu_bp", F([[0, -2]]), F([3, 3]), F([[1, 1]])), [[[1, 3]], [0, -2]]),
    (call("Pow_bp", F([-2, 0, 0]), F([3, 0, 2]), F([1, 1, 1])), [[12, 0, 0], [0, 0, 0]]),
    (call("add", [1, 2, 3], [[1]]), [[2, 3, 4]]),
    (call("add_bp", M[0], F([[1]]), M[1]), [M[1], [[15]]]),
    (call("add_bp", np.zeros(1024, "float16"), np.float16(0), np.full(1024, 3, "float16")), [[3] * 1024, 3072]),
    (call("divide", [1, 3], [2, 2]), [[0.5, 1.5]]),
    (call("divide_no_nan", F([1, 0]), F(0)), [[0, 0]]),
    (call("digamma", F([0, -2])), [[inf, inf]]),
    (call("mergemax_bp", F([1, 0]), F([1, nan]), F([2, 3])), [[2, 0], [0, 3]]),
    (call("maxpool2d_bp", IMAGE, F([[[[2], [3]]]]), i=PAIRS), [[[[[2, 0], [3, 0]]]]]),
    (call("maxpool2d", F([[[[1, nan, -inf, -inf]]]]), i=[1, 2, 1, 2, 0, 2, 1, 1, 0]), [[[[[0, nan, -inf, 0]]]]]),
    (call("maxpool2d", np.int8([[[[-128, -128]]]]), i=[1, 2, 1, 1, 0, 0, 1, 1, 1]), [[[[[-128, -128]]]]]),
    (call("absolute_difference_loss_grad", F([1]), F(1), F([1]), i=[0]), [[0], 0, [0]]),
    (call("hinge_loss_grad", F([1]), F(1), [1], i=[0]), [[0], 0, [0]]),
    (call("log_loss", F([0, 1]), F(1), F([0, 1]), i=[1], t=[0]), [0]),
    (call("mean_sqerr_loss_grad", F([1, 2]), F([1, -1]), F([0, 0]), i=[2]), [[0, 0]] * 3),
    (call("mean_sqerr_loss", F([1, 2, 3]), F([2, 0, 1]), F([0, 0, 0]), i=[3]), [5.5]),
    (call("mean_pairwssqerr_loss", M[0], F(1), M[1] ** 2, i=[1]), [0]),
    (
        call("softmax_cross_entropy_loss", F([[0, -inf], [0, 0]]), F([1, 2]), [[1, 0]] * 2, i=[0], t=[0]),
        [[[0], [np.log(4)]]],
    ),
    (call("standardize_bp", F([2, 2]), F([1, 0]), i=[0]), [[0, 0]]),
    (call("reduce_dot_bp", M, M + 1, F([[2]]), i=[1]), [2 * M + 2, 2 * M]),
    (call("resize_bilinear", F([[[inf], [1]]]), i=[1, 4]), [[[[inf], [inf], [1], [1]]]]),
    (call("resize_area", np.uint8([[[255], [250]]]), i=[1, 1]), [[[[252.5]]]]),
    (call("sqrtm", F([[[1, 1], [1, 1]], [[0, -2], [2, 0]]])), [[np.full((2, 2), 0.5**0.5), [[1, -1], [1, 1]]]]),
    (call("cholesky", F([[1, 1], [0, 1]])), [np.full((2, 2), nan)]),
    (call("logdet", F([[[1, 1], [0, 1]], [[1, 0], [0, 1]]])), [[nan, 0]]),
    (call("lstsq", F(np.eye(10_000, 2) * [1, 1e-3]), F(np.eye(10_000, 2) @ [[1], [2e-3]])), [[[1], [2]]]),
    (call("sqrtm", F([[[1, 1], [0, -1]], [[0, 1], [0, 0]]])), [np.full((2, 2, 2), nan)]),
    (call("lstsq", F([[1, 1], [1, 1]]), F([[2], [2]])), [[[1], [1]]]),
    (call("reshape", np.zeros((1, 0, 2)), [2, 0, -1]), [np.zeros((2, 0, 1))]),
    (call("roll", M[0], i=[2**40 * 3 + 1]), [[3, 1, 2]]),
    (call("tri", i=[2, 1, -(2**40)]), [[[0], [0]]]),
    (call("dynamic_partition_bp", M[0], [1, 0, 1], F([7]), F([8, 9]), i=[2]), [[8, 7, 9], [1, 0, 1]]),
    (call("onehot", F([nan, 1.5]), i=[-1, 2]), [[[0, 0], [0, 1]]]),
]

REFUSALS = [
    (call("add", M, M, M), r"add: inputs must be \(x, y\), got 3 arrays"),
    (call("Sub", M, M.T), r"subtract: x and y must broadcast, got shapes \(2, 3\) and \(3, 2\)"),
    (call("add_bp", M, M, M.T), r"add_bp: grad must have the shape of the result, \(2, 3\), got \(3, 2\)"),
    (call("add", M, M * 1j), "add: y must have a bool, integer or float dtype"),
    (call("add", np.int64([2**40]), 1), "add: x must fit int32"),
    (call("relu", M), r"relu: targs\[0\] must give cutoff"),
    (call("elu", M, t=[nan]), r"elu: targs\[0\], alpha, must be a number"),
    (call("dropout", M, i=[1], t=[0]), "chance p to keep a value, must be above 0"),
    (call("hinge_loss", M, M, M, i=[4]), r"hinge_loss: iargs\[0\], the mode, must be from 0 to 3, got 4"),
    (call("hinge_loss_grad", M, M[0], M, i=[1]), "hinge_loss_grad: weights must be a scalar or of rank 2"),
    (call("sparse_softmax_cross_entropy_loss_with_logits", [0, 3], M), r"labels out of range \[0, 3\)"),
    (call("conv2d", IMAGE, np.ones((1, 2, 1, 1)), i=[*PAIRS, 2]), r"conv2d: iargs\[9\], the layout, must be 0 or 1"),
    (call("conv2d", IMAGE, np.ones((1, 2, 3, 1)), i=PAIRS), "conv2d: weights must take 1 channels in format 0"),
    (call("conv2d", IMAGE, np.ones((2, 2, 1, 1)), i=PAIRS), r"sizes in iargs must be those of the weights, \(2, 2\)"),
    (call("maxpool2d", IMAGE[..., :1], i=PAIRS), "maxpool2d: the dilated kernel must fit"),
    (call("resize_bilinear", IMAGE, i=[2**30, 1]), "size must be from 1 to 1048576"),
    (call("tri", i=[2**30]), r"tri: the result must have at most 2\*\*58 elements"),
    (call("gru", M[None], M, M, M, M[0]), r"gru: wx must have shape \(inputs, 3\*units\) with inputs = 3, units = 3"),
    (call("lstmLayer", M, M, M, b=[True]), r"lstmLayer: inputs must be \(x, wx, wr, bias\), got 3"),
    (call("reverse_sequence", M, F([3, 4]), i=[1]), r"reverse_sequence: 1 of lengths out of range \[0, 4\)"),
    (call("embedding_lookup", M, np.int64([-1])), "embedding_lookup: 1 of ids out of range"),
    (call("dynamic_partition", M, [0, 2], i=[2]), "dynamic_partition: 1 of ids out of range"),
    (call("dynamic_partition_bp", M, [0, 0], M, i=[2]), "must hold 2 upstream gradients"),
    (call("strided_slice", M, i=[0, 0, 0, 0, 1, 2, 3, 1]), "along a shrunk axis, begin must lie within"),
    (call("unsorted_segment_sum", M, [0, 0, 0], i=[1]), "^unsorted_segment_sum: segment_sum: "),
]


@pytest.mark.slow
@cases(CORNERS)
def test_corners(arguments, expected):
    assert_outputs(arguments, expected, 1e-5)


@cases(REFUSALS)
def test_refusals(arguments, expected):
    with pytest.raises((ValueError, TypeError, IndexError), match=expected):
        jaxops.execute(**arguments)


def test_lengths_may_be_traced_but_axes_may_not():
    reverse = jax.jit(lambda lengths: jaxops.execute("reverse_sequence", [M, lengths], [1])[0])
    assert reverse(np.array([2, 3])).tolist() == [[2, 1, 3], [6, 5, 4]]
    with pytest.raises(IndexError, match="lengths out of range"), jaxops.checking():
        reverse(np.array([2, 4])).block_until_ready()
    with pytest.raises(TypeError, match="reverse: axes decides the shape"):
        jax.jit(lambda axes: jaxops.execute("reverse", [M, axes]))(np.array([0]))


def test_a_repeated_call_is_traced_once(caplog):
    jaxops.execute("reverse", [M, [1]])
    with jax.log_compiles():
        assert jaxops.execute("reverse", [-M, [1]])[0].tolist() == [[-3, -2, -1], [-6, -5, -4]]
    assert not caplog.records
    assert jaxops.execute("reverse", [M, [0]])[0].tolist() == M[::-1].tolist()


def test_the_families_load_with_the_first_use_of_the_table():
    script = (
        "import sys, jaxops; jaxops.execute; assert 'jaxops.libnd4j.layers.lstm' not in sys.modules; jaxops.list_ops()"
    )
    subprocess.run([sys.executable, "-c", f"{script}; assert 'jaxops.libnd4j.layers.lstm' in sys.modules"], check=True)


def test_stop_gradient_stops_it():
    value, gradient = jax.value_and_grad(lambda x: x * jaxops.execute("StopGradient", [x])[0])(3.0)
    assert (value, gradient) == (9, 3)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
class TestGradientsThatAreNoPlainVjp:
    rng = np.random.default_rng(0)

    def test_ctc_loss_grad(self):
        logits, others = self.rng.normal(size=(2, 5, 3)), ([2, 1], [5, 3])

        def run(name, logits):
            return np.asarray(jaxops.execute(name, [[[1, 1], [0, 2]], logits, *others], [2])[0])

        expected = by_differences(lambda x: run("ctc_loss", x).sum(), logits)
        np.testing.assert_allclose(run("ctc_loss_grad", logits), expected, atol=1e-7)

    def test_batchnorm_bp_is_the_gradient_in_training(self):
        (x, grad), affine = self.rng.normal(size=(2, 4, 3, 2)), list(self.rng.normal(size=(2, 3)))

        def run(name, x, *others):
            return jaxops.execute(name, [x, x.mean((0, 2)), x.var((0, 2)), *others], [1, 1, 1], [0.1])

        of_x, _, _, *of_affine = run("batchnorm_bp", x, *affine, grad)
        expected = by_differences(lambda x: (np.asarray(run("batchnorm", x, *affine)[0]) * grad).sum(), x)
        np.testing.assert_allclose(of_x, expected, atol=1e-7)
        expected = by_differences(lambda v: (np.asarray(run("batchnorm", x, *v)[0]) * grad).sum(), np.array(affine))
        np.testing.assert_allclose(of_affine, expected, atol=1e-7)

    def test_betainc_along_large_parameters_and_at_the_ends(self):
        a, b, x = np.array([[1e5, 2, 2], [1e5, 3, 3], [0.5003, 0, 1]])
        gradient = jax.grad(lambda a: jaxops.execute("betainc", [a, b, x])[0].sum())(a)
        expected = (special.betainc(a + 0.1, b, x) - special.betainc(a - 0.1, b, x)) / 0.2
        np.testing.assert_allclose(gradient, expected, rtol=1e-6)

    def test_a_full_svd_stays_orthogonal_along_its_derivative(self):
        x, direction = self.rng.normal(size=(2, 5, 2))
        (s, u, v), (_, du, _) = jax.jvp(lambda x: jaxops.execute("svd", [x], [1, 1]), (x,), (direction,))
        np.testing.assert_allclose(u[:, :2] * s[None] @ v.T, x, atol=1e-12)
        np.testing.assert_allclose([u.T @ u, du.T @ u + u.T @ du], [np.eye(5), np.zeros((5, 5))], atol=1e-12)

    def test_nan_beyond_the_lengths_reaches_nothing(self):
        sample = recurrent.layer_sample(0, 3, (2, 0, 0), (0, 1, 0, 0, 0), (1, 0, 0))
        x, [every] = sample.inputs[0].copy(), sample.run()
        x[np.c_[: len(x)] >= recurrent.LENGTHS] = nan
        rule = Sample("lstmLayer_bp", [*sample.inputs, every], i=sample.i, t=sample.t, b=sample.b)
        for each in (sample, rule):
            jax.tree.map(np.testing.assert_array_equal, each.run(each.replaced({0: x})), each.run())


@pytest.mark.usefixtures("x64")
@seeds(1, 12)
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    rank, last, form = 2 + seed % 2, *rng.integers([2, 3])
    block = [*(n for low in (1, 1, 0, 1) for n in rng.integers(low, 3 + low, rank)), rng.integers(2)]
    lengths = rng.integers(7, 10, rank)
    x, w = rng.normal(size=(1, *lengths, 2)), rng.normal(size=(*block[:rank], 2, 3))
    name = "conv2d" if rank == 2 else "conv3dnew"
    sample = windows.in_layout(name, lambda x, w: windows.convolve(block, x, w), x, [w], block, last, form)
    np.testing.assert_allclose(sample.run()[0], sample.reference(), atol=1e-12, strict=True)


@seeds(1, 10)
def test_random_strided_slices(seed):
    rng = np.random.default_rng(seed)
    x, (begin, end), strides = (
        rng.integers(99, size=(4, 5, 4, 6)),
        rng.integers(-4, 4, (2, 4)),
        rng.choice([-2, -1, 1, 3], 4),
    )
    ellipsis, (open_start, open_end, new, shrink) = np.arange(4) == rng.integers(6), rng.random((4, 4)) < 0.3
    index = [slice(None if open_start[k] else begin[k], None if open_end[k] else end[k], strides[k]) for k in range(4)]
    index = [... if ellipsis[k] else None if new[k] else begin[k] if shrink[k] else index[k] for k in range(4)]
    masks = np.array([open_start, ellipsis, open_end, new, shrink]) @ 2 ** np.arange(4)
    assert jaxops.execute("strided_slice", [x, begin, end, strides], masks)[0].tolist() == x[tuple(index)].tolist()
