"""The right answer for each bug in libnd4j's layers and losses."""

import numpy as np
import pytest

import jaxops
from tests.libnd4j.support import assert_outputs, call, cases

F = np.float32
LOG_2 = np.log(2)


def zeros(*shapes):
    return [np.zeros(shape, F) for shape in shapes]


def row(*values):
    return F([[[values]]])


ONE_BY_THREE = [1, 3, 1, 1, 0, 0, 1, 1, 1]
LOG_CHANCES = np.log(F([[[0.5, 0.3, 0.2]]]))

BUGS = [
    (call("divide_bp", F([1, 2]), F(1), F([1, 1])), [[1, 1], -3]),
    (call("realdiv_bp", F([1, 2]), F(1), F([1, 1])), [[1, 1], -3]),
    (call("reversedivide_bp", F([1, 2]), F(1), F([1, 1])), [[-1, -0.25], 1.5]),
    (call("squaredsubtract_bp", F([1, 2]), F(1), F([1, 1])), [[0, 2], -2]),
    (call("maximum_bp", F([1]), F([1]), F([1])), [[0.5], [0.5]]),
    (call("minimum_bp", F([1]), F([1]), F([1])), [[0.5], [0.5]]),
    (call("maximum_bp", F([[5, 5]]), F([3, 3]), F([[1, 1]])), [[[1, 1]], [0, 0]]),
    (call("mod_bp", F(5), F(3), F(1)), [1, -1]),
    (call("reversemod_bp", F(3), F(5), F(1)), [-1, 1]),
    (call("floormod_bp", F([5, -1, 7]), F(3), F([1, 1, 1])), [[1, 1, 1], -2]),
    (call("reversemod", F(2), F(5.5)), [1.5]),
    (call("truncatediv", F([3, -4]), F(1.5)), [[2, -2]]),
    (call("relu_bp", F(1), F(1), t=[2]), [0]),
    (call("relu6_bp", F(1), F(1), t=[2]), [0]),
    (call("SoftplusGrad", F([100]), F([1])), [[1]]),
    (call("dropout_bp", F([0, 1]), F([1, 1]), i=[7], t=[1]), [[1, 1]]),
    (call("alpha_dropout_bp", F([2]), F([1]), i=[7], t=[1, 1, 0, 9]), [[1]]),
    (call("log_poisson_loss", F([0]), F(1), F([0]), i=[0, 1]), [[1]]),
    (call("log_poisson_loss_grad", F([0]), F(1), F([0]), i=[0, 1]), [[1], 1, [0]]),
    (call("softmax_cross_entropy_loss", F([[[0, 0]]]), F(1), F([[[1, 0]]]), i=[1], t=[1]), [LOG_2]),
    (call("cosine_distance_loss", F([[1], [0]]), F([[1], [1]]), F([[1], [1]]), i=[3, 1]), [0.5]),
    (call("mean_pairwssqerr_loss", np.ones((1, 2, 2), F), F(1), *zeros((1, 2, 2)), i=[1]), [0]),
    (call("softmax_cross_entropy_loss_with_logits_grad", F([0, 0]), F([1, 0])), [[-0.5, 0.5], [LOG_2, LOG_2]]),
    (call("ctc_loss", [[0], [0]], LOG_CHANCES.repeat(2, 0), [1, 0], [1, 1], i=[2]), [[LOG_2, np.log(5)]]),
    (call("lrn_bp", row(1, 1), row(1, 0), i=[1], t=[1, 1, 1]), [row(1 / 9, -2 / 9)]),
    (call("clipbynorm_bp", F([3, 4]), F([1, 0]), t=[1]), [[0.128, -0.096]]),
    (call("clipbyavgnorm_bp", F([3, 4]), F([1, 1]), t=[1]), [[0.064, -0.048]]),
    (call("conv2d", row(1, 2, 3, 4), row(1), i=[1, 1, 1, 4, 0, 0, 1, 1, 1]), [row(1)]),
    (call("maxpool2d", row(1, 2, 3, 4), i=[1, 1, 1, 4, 0, 0, 1, 1, 1]), [row(1)]),
    (call("sconv2d", row(1), row(2), row(3), i=[1, 1, 1, 1, 0, 0, 1, 1, 0]), [row(6)]),
    (call("im2col", row(1, 2, 3), i=ONE_BY_THREE), [[[[[[[0, 1, 2]], [[1, 2, 3]], [[2, 3, 0]]]]]]]),
    (call("im2col_bp", row(1, 2, 3), np.ones((1, 1, 1, 3, 1, 3), F), i=ONE_BY_THREE), [row(2, 3, 2)]),
    (call("pnormpool2d_bp", row(3, 4, 9), row(1, 0, 0), i=[*ONE_BY_THREE, 2], t=[0]), [row(0.6, 0.8, 0)]),
    (call("max_pool_with_argmax", row(1, 2), i=[1, 2, 1, 1, 0, 0, 1, 1, 0]), [row(2), row(1)]),
    (
        call("tensormmul_bp", *zeros((2, 2)), [[1, 2], [3, 4]], 1, i=[2, 0, 1, 2, 1, 0]),
        [[[1, 3], [2, 4]], *zeros((2, 2))],
    ),
    (call("triu_bp", F([[0, 1], [1, 1]]), np.ones((2, 2), F)), [[[1, 1], [0, 1]]]),
    (call("triu_bp", F([0, 0]), np.ones((2, 2), F)), [[1, 2]]),
]


@cases(BUGS)
def test_the_right_answer(arguments, expected):
    assert_outputs(arguments, expected, 1e-5, 1e-7)


def test_dropout_with_a_noise_shape_drops_whole_rows_and_its_gradient_the_same():
    x = np.ones((400, 3), F)
    [y] = jaxops.execute("dropout", [x, [400, 1]], [2**40], [0.25])
    assert set(map(tuple, y.tolist())) == {(0, 0, 0), (4, 4, 4)}
    assert y.mean() == pytest.approx(1, abs=0.25)
    np.testing.assert_array_equal(jaxops.execute("dropout_bp", [0 * x, x, [400, 1]], [2**40], [0.25])[0], y)
    assert (jaxops.execute("dropout", [x, [400, 1]], [0], [0.25])[0] != y).any()


@pytest.mark.parametrize("name", ["maxpool2d_bp", "avgpool2d_bp", "pnormpool2d_bp"])
def test_a_pool_refuses_a_gradient_of_another_size(name):
    with pytest.raises(ValueError, match=rf"{name}: grad must have the shape of the result, \(1, 1, 4, 4\)"):
        jaxops.execute(name, zeros((1, 1, 4, 4), (1, 1, 3, 3)), [2, 2, 1, 1, 0, 0, 1, 1, 1, 1, 0])


def test_gru_cell_bp_passes_the_gradient_of_h_to_the_gates():
    x, h, w, bias, bias_c, *others = zeros((1, 1), (1, 1), (2, 2), 2, 1, (1, 1), (1, 1), (1, 1))
    assert jaxops.execute("gruCell_bp", [x, h, w, F([[1], [0]]), bias, bias_c, *others, F([[1]])])[0] == 0.5


def test_gru_bp_takes_wh_on_the_right_side():
    x, wx, wh, bias = zeros((1, 1, 1), (1, 6), (2, 6), 6)
    wh[0, 5] = 1
    of_bias = jaxops.execute("gru_bp", [x, F([[1, 0]]), wx, wh, bias, F([[[0, 1]]])])[4]
    assert of_bias[1] == pytest.approx(0.5 * 0.25 / np.cosh(0.5) ** 2)


@pytest.mark.slow
def test_the_sru_gradients_have_the_shapes_of_their_inputs_and_follow_every_path():
    x, w, bias, c0 = zeros((2, 1, 3), (3, 1), (1, 2), (2, 1))
    shapes = jaxops.output_shapes("sru_bp", [x, w, bias, c0, x, c0, x, c0])
    assert [y.shape for y in shapes] == [x.shape, w.shape, bias.shape, c0.shape]
    x, w, bias, c0 = zeros((1, 1, 2), (2, 6), 4, (1, 2))
    w[[0, 1], [0, 3]] = 1
    of_x, of_w, *_ = jaxops.execute("sru_bi_bp", [x, w, bias, c0, x, c0, x + 1, c0 + 1])
    assert (of_x.tolist(), of_w.shape) == ([[[0.75, 0.75]]], w.shape)
