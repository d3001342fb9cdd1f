"""libnd4j's calling conventions, and the bugs of libnd4j that the table does not copy."""

from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import jaxops
from jaxops.libnd4j import table
from tests.libnd4j.support import assert_outputs, call, cases

INT_MAX = 2**31 - 1
BIG = float(np.finfo(np.float32).max)
M = np.float32([[1, 2, 3], [4, 5, 6]])
F = np.float32
ROW = F([[[1], [2], [4]]])


CONVENTIONS = [
    (call("tile_to_shape", [[1], [2]], i=[2, 2]), [[[1, 1], [2, 2]]]),
    (call("tile", [1, 2], [3], i=[2]), [[1, 2, 1, 2]]),
    (call("tile_bp", F([0, 0]), [[2]], F([1, 2, 3, 4])), [[4, 6]]),
    (call("broadcast_to", 7, 2.0), [[7, 7]]),
    (call("repeat", [[1, 2]], i=[2, 1, -1]), [[[1, 1, 2]]]),
    (call("eye", i=[-102, 1, 2, 3], t=[9]), [[[[1, 0]]] * 3]),
    (call("eye", [1], [2, 3], i=[9]), [[[[1, 0]]] * 3]),
    (call("MatrixDiag", [[1, 2]]), [[[1, 0], [0, 2]]]),
    (call("diag_bp", F([[0], [0]]), M[:, :2]), [[[1], [5]]]),
    (call("band_part", M, 0, 1), [[[1, 2, 0], [0, 5, 6]]]),
    (call("reduce_sum", M, [[-1.0]], i=[0], t=[1]), [[[6], [15]]]),
    (call("reduce_sum", M, i=[1], t=[1], b=[False]), [[6, 15]]),
    (call("reduce_sum_bp", M, F([[1, 2]]), [1]), [[[1, 1, 1], [2, 2, 2]]]),
    (call("reduce_variance", M, i=[1], t=[0, 1]), [[1, 1]]),
    (call("reduce_logsumexp", F([[5]]), i=[1], b=[True]), [[5]]),
    (call("argmax", M, i=[INT_MAX], b=[True]), [5]),
    (call("argmin", M, i=[0], b=[True]), [[[0, 0, 0]]]),
    (call("reduce_same", M, i=[0], op=0), [21]),
    (call("reduce_same", M, np.int32([]), i=[INT_MAX], op=1), [6]),
    (call("reduce_same", -M, [-1], b=[False, False], op=6), [[[1], [4]]]),
    (call("reduce_same_bp", M, F([[1, 1, 1]]), [0], b=[False, False], op=2), [[[1, 1, 1], [0, 0, 0]]]),
    (call("cumsum", M, i=[2, 0]), [[[1, 3, 6], [10, 15, 21]]]),
    (call("cumsum_bp", M, [1], M, i=[1, 0, 0]), [[[5, 3, 0], [11, 6, 0]], [1]]),
    (call("softmax", F([[1, 7], [1, 7]]), i=[0]), [[[0.5, 0.5]] * 2]),
    (call("softmax_bp", F([3, 3]), F([1, 0])), [[0.25, -0.25]]),
    (call("batchnorm", M, F([1, 4]), F([0, 3]), F([5, 0]), i=[0, 1, 0], t=[1]), [[[5, 6, 7], [0, 0.5, 1]]]),
    (call("batchnorm", M[None], M[None], M[None] * 0, i=[0, 0, 1, 2], t=[1]), [np.zeros((1, 2, 3))]),
    (
        call("batchnorm_bp", F([[1], [3]]), F([0]), F([1]), F([1]), F([[1], [1]]), i=[1, 0], t=[0]),
        [[[2], [-2]], [0], [0], [4]],
    ),
    (call("log_softmax_bp", F([0, np.log(3)]), F([1, 0])), [[0.75, -0.75]]),
    (call("softplus_bp", F([100]), F([1])), [[1]]),
    (call("max_pool", ROW, i=[2, 2, 0, 1, 1]), [[[[2], [4]]]]),
    (call("avg_pool", ROW, i=[2, 2, 1, 1, 0, 0]), [[[[1], [3]]]]),
    (call("pnorm_pool_bp", ROW, F([[[1]]]), i=[2, 1, 0, 2, 0, 1]), [[[[1], [0], [1]]]]),
    (call("conv", ROW, F([[[1]], [[10]]]), i=[-1, 1, 0, 1, 2]), [[[[10], [21], [42]]]]),
    (call("conv_transpose", ROW[:, :2], ROW[0, :, None], i=[3, 2, 1, 1, 0]), [[[[2], [6], [4]]]]),
    (call("conv_general_dilated", ROW.mT, F([[[1, 10]]]), i=[2, 1, 0, 1, 1]), [[[[10, 42]]]]),
    (call("aggregate", F([1, 4]), [0, 1], [1, 1], F([9, 2]), i=[2, 2]), [[0, 9]]),
    (call("aggregate_bp", F([1, 4]), [0, 1], [1, 1], F([0, 2]), i=[2, 1]), [[1, 1]]),
    (call("edge_dot", M, M, [0], [1]), [[32]]),
    (call("embedding_bag", M, [[0, 1]], i=[3]), [M[:1]]),
    (call("pairwise_distances", M, i=[2]), [[[0, 9], [9, 0]]]),
    (call("cosine_similarity", M, -M, i=[0]), [[-1, -1, -1]]),
    (call("take_along_axis", M, [[1, 0, 1]], i=[0]), [[[4, 2, 6]]]),
    (call("reduce_norm", M, i=[1], t=[inf]), [[3, 6]]),
    (call("unsorted_segment_variance", M, [0, 0], i=[1]), [[[2.25] * 3]]),
    (call("gelu", F([-1]), b=[False]), [[-0.15865525]]),
    (call("layer_norm", F([[[1, 3], [5, 9]]]), F([1, 2]), F([0, 1]), i=[2]), [[[[-1, 1], [-1, 3]]]]),
    (call("layer_norm_bp", F([[[1, 3]]]), F([1, 2]), F([[[1, 4]]]), i=[2], b=[False]), [[[[0, 0]]], [-1, 4]]),
    (call("rms_norm", F([[2], [-2]]), F([3, 4]), i=[0], t=[0]), [[[3], [-4]]]),
    (call("group_norm", F([[1, 3, 9, 5]]), i=[2], t=[0]), [[[-1, 1, 1, -1]]]),
    (call("l2_normalize", F([[3], [4]]), i=[0]), [[[0.6], [0.8]]]),
    (call("clip_by_global_norm", F([3]), F([[4]]), t=[1]), [[0.6], [[0.8]], 5]),
    (call("clip_by_global_norm_bp", F([0]), F([2]), F([1]), F([1]), t=[1]), [[0.5], [0]]),
    (
        call("dot_product_attention", F([[[0]]]), F([[[1, 2, 3]]]), M[None], [[1, 0, 1]], i=[1, 1]),
        [[[[2], [5]]], [[[0.5], [0], [0.5]]]],
    ),
    (
        call("dot_product_attention_bp", F([[[[0]]]]), F([[[[1, 2]]]]), F([[[[0, 4]]]]), F([[[[1]]]]), i=[0]),
        [[[[[1]]]], [[[[0, 0]]]], [[[[0.5, 0.5]]]]],
    ),
    (call("flax_attention", F([[[0]]]), F([[[1]], [[2]]]), F([[[3]], [[4]]]), [0, 1]), [[[[4]]]]),
    (call("cross_entropy_bp", F([0, 0]), 0, 1.0, t=[0.5]), [[-0.25, 0.25]]),
    (call("sigmoid_cross_entropy", F([0]), [1]), [[np.log(2)]]),
    (call("linear_cross_entropy", F([1]), F([[1, 0]]), 0, F([0, 1])), [np.log(2)]),
    (call("ctc_loss", [[0, 1]], np.log(F([[[0.5, 0.3, 0.2]] * 2])), [1], [1], i=[2]), [[np.log(2)]]),
    (call("linear_recurrence", F(0.5), F([[1, 1]]), F([4]), i=[1], b=[True]), [[[2.5, 3]]]),
    (call("ScatterUpdate", [0, 0], [1, 1], [1.5, 2.5]), [[0, 2]]),
    (call("scatter_add", [1, 2], [], [], b=[True, True]), [[1, 2]]),
    (call("scatter_add_bp", F([0, 0]), [1], F([0]), F([1, 2])), [[1, 2], [2]]),
    (call("scatter_nd", [[1]], [5], [3], i=[0, 1]), [[0, 5, 0]]),
    (call("gather", M, i=[1, 2]), [[3, 6]]),
    (call("gather", M, i=[1, 2, 0]), [[[3, 1], [6, 4]]]),
    (call("gather", M, [1], -1, i=[0]), [[[2], [5]]]),
    (call("segment_max", [-1, -2], [[0, 2]]), [[-1, 0, -2]]),
    (call("segment_sum", [1, 2], [0.0, 1.0]), [[1, 2]]),
    (call("segment_mean", np.int8([100, 101, -3, -4]), [0, 0, 2, 2]), [[100, 0, -3]]),
    (call("unsorted_segment_max", F([1]), [1], 2, i=[9]), [[-BIG, 1]]),
    (call("unsorted_segment_max", np.int8([1]), [1], i=[2]), [[-127, 1]]),
    (call("unsorted_segment_min", [1.0], [1], i=[2]), [[BIG, 1]]),
    (call("unsorted_segment_sqrt_n_bp", F([0] * 4), [1] * 4, F([1, 2]), i=[2]), [[1] * 4, [1] * 4]),
    (
        call("barnes_symmetrized", [0, 1, 2, 3], [2, 0, 1], F([2, 4, 6])),
        [[[0, 2, 4, 6]], [[2, 1, 0, 2, 0, 1]], [[1, 2, 2, 3, 1, 3]]],
    ),
    (call("barnes_symmetrized_bp", [0, 1, 1], [1], F([[4, 9]]), F([[1, 5]])), [[[3, 0]]]),
    (call("barnes_row_count", [0, 1, 1], [1]), [[1, 1]]),
    (call("barnes_edge_forces_bp", [0, 1], [1], F([2]), F([[0], [0]]), F([[1], [0]]), i=[1]), [[0], [[2], [-2]]]),
    (call("barnes_gains", F([1]), F([1]), F([0])), [[1.2]]),
    (call("cell_contains", [0, 0], [1, 1], [1, 9], i=[1]), [True]),
]

BUGS = [
    (call("tile_to_shape_bp", F([0, 0]), F([1, 2, 3, 4]), i=[4]), [[4, 6]]),
    (call("tile_to_shape_bp", np.zeros((2, 2)), np.arange(1.0, 9).reshape(4, 2), i=[1]), [[[6, 8], [10, 12]]]),
    (call("cumprod_bp", M[0], F([1, 1, 1]), i=[0, 0, 0]), [[9, 4, 2]]),
    (call("cumprod_bp", M[0], F([1, 1, 1]), i=[0, 1]), [[6, 6, 5]]),
    (call("reduce_prod_bp", F([2, 0, 3]), 1.0), [[0, 6, 0]]),
    (call("reduce_norm2_bp", F([0, 0]), 1.0), [[0, 0]]),
    (call("reduce_stdev_bp", F([2, 2]), 1.0), [[0, 0]]),
    (call("reduce_variance_bp", F([5]), 1.0, b=[False, True]), [[0]]),
    (call("reduce_logsumexp", F([[0, 0], [1000, 1000]]), i=[1]), [np.log(2) + np.array([0, 1000])]),
    (call("softplus", F([100])), [[100]]),
    (call("log_softmax", F([[0, -200]])), [[[0, -200]]]),
    (call("argamin", [-5, 1]), [1]),
    (call("reduce_max", np.uint8([0, 0])), [0]),
    (call("reduce_same", np.int8([-128]), op=1), [-128]),
    (call("reduce_max", np.array([False])), [False]),
    (call("matrix_band_part", np.ones((2, 4)), i=[0, 0]), [np.eye(2, 4)]),
    (call("matrix_band_part", [[1, 2]], i=[-1, 0]), [[[1, 0]]]),
    (call("matrix_diag", [7]), [[[7]]]),
    (call("reduce_sum", [1, 2], b=[True]), [[3]]),
    (call("reduce_sum", np.zeros((0, 3))), [0]),
    (call("trace", np.asfortranarray(M)), [6]),
    (call("segment_max", [5, 1, 2], [0, 1, 1]), [[5, 2]]),
    (call("segment_min", [5, 1, 2], [0, 1, 1]), [[5, 1]]),
    (call("segment_prod", [5, 1, 2], [0, 1, 1]), [[5, 2]]),
    (call("segment_sum", [[1, 2, 3]], [0]), [[[1, 2, 3]]]),
    (call("segment_max_bp", F([2, 2]), [0, 0], F([1])), [[0.5, 0.5], [0, 0]]),
    (call("segment_max_bp", F([1e-7, 5e-7]), [0, 0], F([1])), [[0, 1], [0, 0]]),
    (call("segment_prod_bp", F([0, 3]), [0, 0], F([1])), [[3, 0], [0, 0]]),
    (call("unsorted_segment_max", np.uint8([7]), [0], i=[2]), [[7, 0]]),
    (call("scatter_add", [0], [0, 0], [1, 1]), [[2]]),
    (call("barnes_symmetrized", [0, 2, 3], [1, 1, 0], F([2, 4, 6])), [[[0, 1, 2]], [[1, 0]], [[6, 6]]]),
    (call("barnes_symmetrized", [0, 1], [0], np.int8([100])), [[[0, 1]], [[0]], [[100]]]),
    (
        call("barnes_edge_forces", [0, 1], [1], F([2]), np.asfortranarray(F([[0, 0], [1, 0]])), i=[1]),
        [[[-1, 0], [0, 0]]],
    ),
    (call("cell_contains", [0.0], [1.0], [nan], i=[1]), [False]),
    # Where libnd4j's ties and NaN differ from the rules of every op, the rules win.
    (call("reduce_max_bp", F([2, 2]), 1.0), [[0.5, 0.5]]),
    (call("reduce_max", F([nan, inf])), [nan]),
]

REFUSALS = [
    (call("max_pool", ROW, i=[2, 2, 0, 1]), "iargs must hold 4 numbers"),
    (call("max_pool", ROW, i=[2, 2, 0, 1, 3]), "padding mode must be"),
    (call("conv", ROW, F([[[1]], [[10]]]), i=[3, 1, 0, 1, 0]), "must be the kernel's"),
    (call("embedding_bag", M, [0], i=[4]), "must be one of 0 sum"),
    (call("tile_to_shape", [1, 2], i=[4]), "only broadcasts"),
    (call("tile_to_shape", [1, 2, 3], i=[1]), "only broadcasts"),
    (call("tile_to_shape_bp", F([0]), F([0])), "iargs must hold the target"),
    (call("tile", [1], i=[0]), "positive count"),
    (call("tile_bp", F([0]), F([0, 0, 0]), i=[2]), r"grad must have shape \(2,\)"),
    (call("broadcast_to", [1], [-1]), "0 or more"),
    (call("repeat", [1], i=[2]), "counts and then the axis"),
    (call("eye", i=[-99]), "number of rows"),
    (call("eye", 3), "rank 1"),
    (call("eye", i=[2], t=[2]), "dtype codes"),
    (call("diag", np.ones((1, 1, 1, 1))), "rank 3 or less"),
    (call("diag_part", np.ones((2, 3, 2, 3))), "of one size"),
    (call("matrix_set_diag", M, [1, 2]), "x's dtype"),
    (call("matrix_band_part", M, i=[2, 0]), "smaller in magnitude"),
    (call("trace", [[1]]), "float dtype"),
    (call("reduce_norm1", [1]), "float dtype"),
    (call("reduce_sum", M, i=[INT_MAX]), "axis must be in"),
    (call("reduce_sum", M, i=[0, 1, 0]), "at most the 2"),
    (call("reduce_sum_bp", M, M, i=[0]), "one value for each slice"),
    (call("reduce_sum", M, M, M), r"inputs must be \(x, \[axes\]\), got 3"),
    (call("reduce_sum", M, i=[0.5]), "must be an integer"),
    (call("reduce_sum", M, i=0), "iargs must be a list"),
    (call("reduce_same", M), "op_num"),
    (call("reduce_same", M, op=7), "op must be one of"),
    (call("reduce_same", M, np.int32([]), op=0), "may be empty only"),
    (call("reduce_same", M, [INT_MAX], op=0), "axis must be in"),
    (call("reduce_same", M, [0], i=[INT_MAX], op=0), "empty or name every axis"),
    (call("argmax", np.zeros((1, 0)), 1), "size 0"),
    (call("cumsum", M, i=[0]), "exclusive and reverse"),
    (call("batchnorm", M, M[0], M[0], i=[1, 0], t=[0]), "ask for 1 of gamma and beta"),
    (call("batchnorm", M, M[0], M[0], i=[0, 0, 0], t=[0]), r"mean must have shape \(2,\)"),
    (call("batchnorm", M, M[0], M[0], i=[0, 0]), "targs must hold epsilon"),
    (call("layer_norm", M, M[0]), "reduced axes"),
    (call("clip_by_global_norm_bp", M, t=[1]), "a gradient for each"),
    (call("dot_product_attention", M, M, M, i=[1, 0]), "rank, 3 or 4"),
    (call("ctc_loss", [[0]], M[None], [1, 1], [1], i=[0]), "label_lengths must have shape"),
    (call("scatter_add", [0, 0], [-1], [1], b=[True, True]), "out of range"),
    (call("scatter_add", np.zeros((2, 2, 3)), [0], np.zeros((1, 3, 2))), "updates must have shape"),
    (call("scatter_add", [0], [0.0], [1]), "integer dtype"),
    (call("gather", M, i=[0]), "indices must be an input"),
    (call("gather_nd", M, [[2, 0]], b=[True]), "out of range"),
    (call("segment_sum", [1, 2], [1, 0]), "must not decrease"),
    (call("segment_sum", [], []), "must be a vector"),
    (call("segment_max", [1], [0.0]), "integer dtype"),
    (call("unsorted_segment_sum", [1], [0]), "number of segments"),
    (call("unsorted_segment_sum", [1], [-1], i=[1]), "out of range"),
    (call("unsorted_segment_prod_bp", F([1]), [1], F([1]), 1), "out of range"),
    (call("barnes_symmetrized", [0, 1, 1], [1], F([2]), i=[1]), "col_p must lie in"),
    (call("barnes_symmetrized", [0, 0], [0], F([2])), "must have an entry"),
    (call("barnes_edge_forces", [0, 1], [1], F([2]), M), "number of rows"),
    (call("cell_contains", [0], [1], [0], i=[2]), "size of the inputs"),
]


@pytest.mark.slow
@cases(CONVENTIONS + BUGS)
def test_outputs_and_their_shapes(arguments, expected):
    assert_outputs(arguments, expected)


@cases(REFUSALS)
def test_refusals(arguments, expected):
    with pytest.raises((ValueError, TypeError, IndexError), match=expected):
        jaxops.execute(**arguments)


def test_eye_dtype_codes():
    codes = {1: "bool", 3: "float16", 5: "float32", 6: "float64", 7: "int8", 10: "int64", 12: "uint16", 17: "bfloat16"}
    with jax.enable_x64():
        assert {code: jaxops.output_shapes("eye", [], [1], [code])[0].dtype.name for code in codes} == codes


def test_execute_is_differentiable_under_jit():
    def total(values, ids):
        _, _, symmetric = jaxops.execute("barnes_symmetrized", [[0, 1, 2, 3], [2, 0, 1], values])
        [largest] = jaxops.execute("unsorted_segment_max", [symmetric[0], ids], [1])
        return jaxops.execute("reduce_sqnorm", [largest, [0]])[0]

    assert jax.jit(jax.grad(total))(F([2, 4, 6]), jnp.zeros(6, int)).tolist() == [0, 0, 3]


def test_an_input_that_decides_a_shape_must_be_concrete():
    with pytest.raises(TypeError, match="reduce_sum: axes decides the shape"):
        jax.jit(lambda axes: jaxops.execute("reduce_sum", [M, axes]))(jnp.array([0]))
    with pytest.raises(TypeError, match="segment_sum: ids decides the shape"):
        jaxops.output_shapes("segment_sum", [M, jax.ShapeDtypeStruct((2,), "int32")])


def test_output_shapes_computes_nothing():
    [shape] = jaxops.output_shapes("diag", [jax.ShapeDtypeStruct((10**3, 10**3), "bfloat16")])
    assert shape == jax.ShapeDtypeStruct((10**3,) * 4, "bfloat16")


def test_the_table_keeps_every_documented_row():
    """The file lists the names and synonyms that users may rely on. A public op need not be among them."""
    documented = Path(__file__).with_name("documented.txt").read_text("utf-8").split()
    assert jaxops.list_ops() == documented


def test_the_table_reads_every_module_of_rows():
    modules = Path(table.__file__).parent.glob("*/[!_]*.py")
    rows = (import_module(f"jaxops.libnd4j.{path.parent.name}.{path.stem}").ENTRIES for path in modules)
    assert {row.name for family in rows for row in family} == {row.name for row in table.entries()}


def test_every_row_has_a_summary():
    assert all(entry.summary.endswith(".") for entry in table.entries())


@pytest.mark.parametrize(
    ("name", "hint"), [("reduce_stddev", "'reduce_stdev'"), ("scatteradd", "'ScatterAdd'"), ("zzz", "list_ops")]
)
def test_an_unknown_name_suggests_the_nearest(name, hint):
    with pytest.raises(ValueError, match=f"no op is named '{name}'; (did you mean|see) {hint}"):
        jaxops.execute(name, [])
