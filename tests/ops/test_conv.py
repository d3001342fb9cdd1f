"""The convolutions beside lax, SciPy and Flax, and the forms that XLA is given."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from scipy import signal

import jaxops
from benchmarks.libraries import plain_conv as plain
from tests.ops.records._record import normal
from tests.ops.records.conv import NHWC
from tests.ops.support import assert_close, assert_like, mesh, pulled, run, seeds, summed, temporary_bytes

# The groups, and the inputs and outputs of each.
FORMS = {"dense": (1, 3, 2), "grouped": (2, 2, 3), "depthwise": (3, 1, 1), "multiplied": (2, 1, 2)}


def layouts(rng, rank):
    places = "HWD"[:rank]
    return tuple("".join(rng.permutation(list(axes + places))) for axes in ("NC", "IO", "NC"))


def laid_out(rng, layout, places, **sizes):
    sizes |= dict(zip("HWD", places, strict=False))
    return normal(rng, *(sizes[axis] for axis in layout))


def in_order_of(kernel_layout, **by_axis):
    """lax takes what belongs to each spatial axis in the order in which the kernel has them."""
    order = ["HWD".index(axis) for axis in kernel_layout if axis not in "IO"]
    return {key: x if isinstance(x, str) else tuple(x[i] for i in order) for key, x in by_axis.items()}


@seeds(1, 10)
@pytest.mark.parametrize("form", FORMS)
def test_random_convolutions_beside_lax(form, seed):
    rng, (groups, inputs, outputs) = np.random.default_rng([seed, len(form)]), FORMS[form]
    rank = rng.integers(1, 4)
    sizes = rng.integers(1, [24, 10, 4][rank - 1] if rng.random() < 0.8 else 2, rank)
    strides, gaps, spread = rng.integers(1, [[4], [3], [rng.choice([2, 4])]], (3, rank)).tolist()
    padding = [tuple(pair) for pair in rng.integers(-1, 4, (rank, 2)).tolist()]
    padding = rng.choice(["SAME", "VALID", "SAME_LOWER"]).item() if max(spread) == 1 and seed % 2 else padding
    numbers, lengths = layouts(rng, rank), (sizes - 1) * gaps + rng.integers(3, 7, rank)
    x = laid_out(rng, numbers[0], lengths, N=2, C=groups * inputs)
    kernel = laid_out(rng, numbers[1], sizes, I=inputs, O=groups * outputs)
    options = in_order_of(numbers[1], window_strides=strides, padding=padding, lhs_dilation=spread, rhs_dilation=gaps)
    options |= {"dimension_numbers": numbers, "feature_group_count": groups, "precision": "highest"}
    assert_like(*(partial(library.conv_general_dilated, **options) for library in (jaxops, lax)), [x, kernel])


@seeds(3, 16)
def test_random_transposed_convolutions_beside_lax(seed):
    rng = np.random.default_rng(seed)
    rank, flipped = rng.integers(1, 4), bool(seed % 2)
    sizes, strides, gaps, lengths = rng.integers([[1], [1], [1], [3]], [[5], [5], [3], [6]], (4, rank)).tolist()
    numbers, pairs = layouts(rng, rank), [tuple(pair) for pair in rng.integers(0, 2, (rank, 2)).tolist()]
    x = laid_out(rng, numbers[0], np.add(lengths, 4), N=2, C=3)
    kernel = laid_out(rng, numbers[1], sizes, **dict(zip("OI" if flipped else "IO", (3, 2), strict=True)))
    options = in_order_of(numbers[1], strides=strides, padding=["SAME", "VALID", pairs][seed % 3], rhs_dilation=gaps)
    options |= {"dimension_numbers": numbers, "transpose_kernel": flipped, "use_consistent_padding": seed % 4 < 2}
    assert_like(
        *(partial(library.conv_transpose, **options, precision="highest") for library in (jaxops, lax)), [x, kernel]
    )


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_transposed_convolution_has_the_shape_of_laxs(padding):
    for size, stride in np.ndindex(5, 5):
        types = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1, 4, 1), (size + 1, 1, 1)])
        both = jax.eval_shape(
            lambda *arrays, s=stride: [f.conv_transpose(*arrays, (s + 1,), padding) for f in (jaxops, lax)], *types
        )
        assert both[0] == both[1]


def test_beside_scipy_with_any_batch_axes_and_causal_padding():
    rng = np.random.default_rng(0)
    x, kernel = normal(rng, 9, 8), normal(rng, 3, 5)
    found = partial(jaxops.conv, kernel=kernel[..., None, None], precision="highest")
    assert_close(found(x[..., None])[..., 0], signal.correlate2d(x, kernel, "same"), 1e-5)
    assert_close(
        found(x[None, None, ..., None], padding="CAUSAL")[0, 0, ..., 0], signal.correlate2d(x, kernel)[:9, :8], 1e-5
    )


def test_the_kernel_of_a_transposed_convolution_is_reversed_only_on_request():
    x, kernel = np.float32([1, 10]).reshape(1, 2, 1), np.float32([1, 2, 3]).reshape(3, 1, 1)
    found = [jaxops.conv_transpose(x, kernel, 2, "VALID", transpose_kernel=flag).ravel().tolist() for flag in (0, 1)]
    assert found == [[3, 2, 31, 20, 10], [1, 2, 13, 20, 30]]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((4, 3, 5), (6, 3, 2)), {"window_strides": (1,), "padding": "SAME", "batch_group_count": 2}),
        (((4, 3), (2, 3)), {"window_strides": (), "padding": "VALID"}),
        (((0, 3, 5), (2, 3, 2)), {"window_strides": (1,), "padding": "VALID"}),
        (((1, 3, 2), (2, 3, 3)), {"window_strides": (1,), "padding": "VALID"}),
        (((1, 2, 5, 5), (2, 1, 5, 5)), {"window_strides": (1, 2), "padding": "VALID", "feature_group_count": 2}),
    ],
    ids=["batch groups", "no spatial axis", "no batch", "no results", "one result"],
)
def test_rare_calls_beside_lax(shapes, options):
    arrays = [normal(np.random.default_rng(0), *shape) for shape in shapes]
    assert_like(
        *(partial(library.conv_general_dilated, **options, precision="highest") for library in (jaxops, lax)), arrays
    )


@pytest.mark.parametrize("kernel", [(3, 3, 2, 2), (1, 1, 2, 2), (3, 3, 1, 2)], ids=["dense", "pointwise", "depthwise"])
def test_half_precision_is_added_in_float32_and_may_stay_so(kernel):
    x, weights = jnp.ones((10, 10, 10, 2), jnp.bfloat16), jnp.ones(kernel, jnp.bfloat16)
    options = {"dimension_numbers": NHWC, "feature_group_count": 2 // kernel[2], "preferred_element_type": jnp.float32}
    out, _, gradient = summed(lambda *arrays: jaxops.conv_general_dilated(*arrays, 1, "SAME", **options), x, weights)
    assert (out.dtype, gradient.dtype, gradient.max()) == (jnp.float32, jnp.bfloat16, 1000)
    assert jax.eval_shape(partial(jaxops.conv, groups=2 // kernel[2]), x, np.float32(weights)).dtype == jnp.float32


@pytest.mark.parametrize("options", [{"strides": 2}, {"feature_group_count": 4, "padding": "CIRCULAR"}])
def test_as_the_hook_of_linens_conv(options):
    layers = [
        linen.Conv(4, (3, 3), conv_general_dilated=hook, precision="highest", **options)
        for hook in (jaxops.conv_general_dilated, None)
    ]
    x = normal(np.random.default_rng(0), 2, 6, 6, 4)
    parameters = run(layers[0].init, jax.random.key(0), x)["params"]
    functions = (
        lambda x, kernel, layer=layer: layer.apply({"params": parameters | {"kernel": kernel}}, x) for layer in layers
    )
    assert_like(*functions, [x, parameters["kernel"]])


@pytest.mark.slow
def test_as_the_hook_of_nnxs_conv():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    x = normal(np.random.default_rng(0), 2, 6, 4)
    layers = (
        nnx.Conv(4, 4, 3, feature_group_count=4, conv_general_dilated=library.conv_general_dilated, rngs=nnx.Rngs(0))
        for library in (jaxops, lax)
    )
    assert_like(*layers, [x])


def test_out_sharding():
    with jax.set_mesh(mesh(AxisType.Explicit, batch=4)):
        x = jax.device_put(np.ones((4, 1, 4), np.float32), P("batch"))
        out = jaxops.conv_general_dilated(x, np.ones((4, 1, 1), np.float32), 1, "SAME", out_sharding=P(None, "batch"))
    assert out.sharding.spec[:2] == (None, "batch")


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (jaxops.conv, (3, 3, 4, 4)),
        (partial(jaxops.conv, groups=2), (3, 3, 2, 4)),
        (lambda x, kernel: jaxops.conv_transpose(jaxops.conv(x, kernel, 2), kernel, 2, "SAME"), (4, 4, 4, 4)),
    ],
    ids=["dense", "grouped", "strided and transposed"],
)
def test_inside_a_scan_a_cpu_meets_only_convolutions_that_it_runs_fast(function, kernel):
    def layers(x, kernels):
        return lax.scan(lambda x, kernel: (function(x, kernel), None), x, kernels)[0]

    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 8, 8, 4), (3, *kernel)])
    with jax.default_device(jax.devices("cpu")[0]):
        found = re.findall(r" convolution\(.*", jax.jit(partial(pulled, layers)).lower(*types).compile().as_text())
    assert len(found) >= 3
    assert [line for line in found if "b01f_01io->b01f" not in line or re.search("reversal|group_count", line)] == []


@pytest.mark.parametrize("groups", [1, 4])
def test_a_gpu_meets_the_convolutions_of_lax(groups):
    def convolutions(function):
        types = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 8, 8, 4), (3, 3, 4 // groups, 4)])
        exported = jax.export.export(
            jax.jit(partial(pulled, partial(function, strides=2, groups=groups))), platforms=["cuda"]
        )
        return sorted(re.findall(r"stablehlo.convolution\(.*?\) (.*) loc", exported(*types).mlir_module()))

    assert convolutions(jaxops.conv) == convolutions(plain) != []


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
def test_memory(stride):
    x, dense, depthwise = (
        jax.ShapeDtypeStruct(s, "float32") for s in [(16, 56, 56, 64), (3, 3, 64, 64), (3, 3, 1, 64)]
    )
    ours, theirs = (partial(function, strides=stride) for function in (jaxops.conv, plain))
    assert temporary_bytes(ours, x, dense) <= 1.02 * temporary_bytes(theirs, x, dense)
    assert temporary_bytes(partial(ours, groups=64), x, depthwise) < 2 * 4 * x.size * (1 + stride**-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gpu_multiplies_half_precision_as_it_is(dtype):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2, 8, 8, 4), (3, 3, 4, 4)]]
    text = jax.export.export(jax.jit(partial(pulled, jaxops.conv)), platforms=["cuda"])(*arrays).mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) == 3
    assert not any("f32" in line for line in convolutions)
