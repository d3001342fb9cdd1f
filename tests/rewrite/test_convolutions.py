"""Convolutions in every layout keep their values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops._core import backend
from tests.ops.support import seeds
from tests.rewrite.support import assert_same, findings, replaced

FORMS = ["depthwise", "grouped", "pointwise", "transposed", "dense"]


def drawn(rng, form):
    """A convolution, and its input and kernel."""
    rank = int(rng.integers(1, 4))
    groups, inputs = {"depthwise": (3, 1), "grouped": (2, 2)}.get(form, (1, 3))
    taps = [1] * rank if form == "pointwise" else [3, *rng.integers(1, 4, rank - 1)]
    strides, gaps = rng.integers(1, 3, (2, rank)).tolist()
    spread = [2 if form == "transposed" else int(rng.integers(1, 3)) if groups > 1 else 1] * rank
    causal = [((size - 1) * gap, 0) for size, gap in zip(taps, gaps, strict=True)]
    padding = causal if rng.integers(2) else rng.integers(-1, 3, (rank, 2)).tolist()
    orders = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    sizes = [rng.integers(1, 3), groups * inputs, *[7] * rank], [groups * rng.integers(1, 3), inputs, *taps]
    shapes = [np.take(shape, np.argsort(order)) for shape, order in zip(sizes, orders, strict=False)]

    def convolution(x, kernel):
        numbers = lax.ConvDimensionNumbers(*orders)
        return lax.conv_general_dilated(x, kernel, strides, padding, spread, gaps, numbers, groups, precision="highest")

    if rng.integers(2):
        convolution, shapes[0] = jax.vmap(convolution, (0, None)), (2, *shapes[0])
    return convolution, *(rng.standard_normal(shape, np.float32) for shape in shapes)


@seeds(1, 30)
@pytest.mark.usefixtures("repeatable")  # XLA's GPU backend fails on some of the originals
def test_random_convolutions(seed):
    form = FORMS[seed % 5]
    call = drawn(np.random.default_rng(seed), form)
    assert replaced(*call) == [f"{form} convolution"]
    assert_same(*call)


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable")
def test_half_precision_keeps_its_dtype():
    convolution, *arrays = drawn(np.random.default_rng(0), "depthwise")
    assert_same(convolution, *(jnp.asarray(x, "bfloat16") for x in arrays), tolerance=2e-2)


@pytest.mark.slow
def test_a_map_over_kernels_is_a_grouped_convolution():
    layers = jax.vmap(lambda x, kernel: lax.conv(x, kernel, (1,), "SAME"))
    x, kernel = np.random.default_rng(0).standard_normal((2, 3, 2, 4, 5), np.float32)
    assert replaced(layers, x, kernel) == ["grouped convolution"]
    assert_same(layers, x, kernel)


def test_integers_and_groups_of_the_batch_are_left_alone():
    def convolution(x, kernel, **options):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", **options)

    x, kernel = np.ones((2, 2, 5), np.float32), np.ones((2, 2, 3), np.float32)
    assert not findings(convolution, np.int32(x), np.int32(kernel))
    (found,) = findings(lambda *arrays: convolution(*arrays, batch_group_count=2), x, kernel)
    assert not found.replaced
    assert "batch" in found.detail


@pytest.mark.parametrize(("kind", "expected"), [("cpu", ["dense convolution"]), ("accelerator", [])])
def test_only_a_cpu_gains(kind, expected):
    with backend.forced(kind):
        assert replaced(*drawn(np.random.default_rng(0), "dense"), always=False) == expected
