"""The divergence between two linear layers, across tiles and runs, near 0, and across devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy import nan

import jaxops
from jaxops._core import backend
from tests.ops.records.divergence import linear_divergence as reference
from tests.ops.support import TOLERANCE, assert_close, mesh, run, slope, summed, temporary_bytes

slow = partial(pytest.param, marks=pytest.mark.slow)
KINDS = ("kl", "reverse_kl", "js")
WHERE = np.arange(24).reshape(4, 6) % 7 != 2


def _layers(classes, dtypes=("float32",) * 4):
    rng = np.random.default_rng(0)
    shapes = [(4, 6, 4), (4, classes), (4, 6, 5), (5, classes)]
    return [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _curved(function, *floats, **options):
    out = function(*floats, where=WHERE, **options)
    return (out * (out + 1)).sum() / 4


def _assert_right(floats, tolerance, place=lambda arrays: arrays, transposed=(False, False), **options):
    """The result, and the slope in both modes along a direction of each array, beside float64 NumPy."""
    rng = np.random.default_rng(1)
    directions = [rng.standard_normal(x.shape).astype(x.dtype) for x in floats]
    dirty = [np.where(WHERE[..., None], x, nan).astype(x.dtype) if x.ndim == 3 else x for x in floats]

    def ours(x, w, teacher_x, teacher_w, **options):
        w, teacher_w = (x.T if own else x for x, own in zip((w, teacher_w), transposed, strict=True))
        return jaxops.linear_divergence(x, w, teacher_x, teacher_w, transposed=transposed, **options)

    def results(floats, directions):
        loss = partial(_curved, ours, **options)
        return jax.jvp(loss, floats, directions), jax.grad(loss, range(4))(*floats)

    (value, tangent), gradients = jax.device_get(run(results, *place([dirty, directions])))
    floats, directions, gradients = ([np.float64(x) for x in own] for own in (floats, directions, gradients))
    exact = partial(_curved, reference, **options)
    slopes = [slope(lambda x, i=i: exact(*floats[:i], x, *floats[i + 1 :]), floats[i], directions[i]) for i in range(4)]
    assert_close(value, exact(*floats), 2e-5)
    assert_close([tangent, *map(np.vdot, gradients, directions)], [sum(slopes), *slopes], tolerance)


@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize(
    ("form", "dtypes", "options"),
    [
        ("cpu", ["float32"] * 4, {"kind": "js", "reduce": "mean", "temperature": 2.0}),
        slow("cpu", ["bfloat16"] * 4, {"kind": "reverse_kl", "transposed": (True, False)}),
        slow("accelerator", ["bfloat16"] * 4, {"reduce": "sum", "transposed": (False, True)}),
        slow("accelerator", ["float16", "float16", "float32", "bfloat16"], {"kind": "js", "reduce": "mean"}),
    ],
    ids=["js", "each row", "bfloat16", "mixed"],
)
def test_values_and_derivatives_across_tiles_and_runs(form, dtypes, options):
    with backend.forced(form):
        _assert_right(_layers(63, dtypes), max(map(TOLERANCE.get, dtypes)), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "small", "options"),
    [
        (AxisType.Auto, False, {"kind": "js", "reduce": "mean"}),
        (AxisType.Explicit, True, {"reduce": "sum"}),
        (AxisType.Auto, True, {"kind": "reverse_kl"}),
    ],
    ids=["in runs", "too large for runs", "each row"],
)
def test_with_rows_and_classes_on_a_mesh(axis_type, small, options, request):
    if small:
        request.getfixturevalue("small_head_tiles")
    specs = [P("a"), P(None, "b"), P("a"), P()]
    with jax.set_mesh(mesh(axis_type, a=2, b=2)):
        _assert_right(_layers(74), 2e-5, partial(jax.device_put, device=[specs, specs]), **options)


@pytest.mark.parametrize("kind", [KINDS[0], *map(slow, KINDS[1:])])
def test_close_layers_keep_their_digits_and_equal_ones_give_zero(kind):
    """The products are exact. The usual sum is wrong by about 1e-7, whatever the divergence is."""
    rng, gaps = np.random.default_rng(0), 2.0 ** -np.arange(0, 16, 3)
    w = np.float32(rng.integers(-32, 32, (2, 500)) / 8)
    x, teacher_x = np.float32([[1, 0]] * 7), np.float32([[1, gap] for gap in (*gaps, 0)])
    found = run(partial(jaxops.linear_divergence, kind=kind, temperature=1.3), x, w, teacher_x, w)
    expected = reference(*map(np.float64, (x, w, teacher_x, w)), kind=kind, temperature=1.3)
    np.testing.assert_allclose(found, expected, 1e-4)
    assert 0 < expected[-2] < 1e-8


def test_an_offset_of_one_layers_logits_costs_no_digits():
    w, teacher_w = np.float32([[0.3, -0.7, 0.1]]), np.float32([[1, 0, 2]])
    found = run(jaxops.linear_divergence, np.ones(1), w, np.ones(1), teacher_w + 2**20)
    assert_close(found, reference(np.ones(1), w, np.ones(1), teacher_w), 1e-6)


@pytest.mark.slow
def test_on_a_cpu_an_offset_of_bfloat16_weights_spares_the_gradient_of_x():
    """It moves all the logits of a row alike."""
    x, w, *teacher = _layers(40, ["bfloat16"] * 4)
    w = (w * 2).round() / 2
    gradient = jax.grad(lambda x, w: jaxops.linear_divergence(x, w, *teacher, reduce="sum"))
    with backend.forced("cpu"):
        assert_close(*(run(gradient, x, (w + offset).astype(x.dtype)) for offset in (100, 0)), 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_far_apart_nothing_overflows(kind):
    x, w = np.float32([[1e4]]), np.float32([[1, 0, 0]])
    out, *gradients = summed(partial(jaxops.linear_divergence, kind=kind), x, w, x, w[:, ::-1])
    assert_close(out, [np.log(2) if kind == "js" else 1e4], 1e-6)
    pull = np.array([[1, 0, -1]]) * 1e4 * (kind != "js")  # only the reference has a slope
    expected = [[[pull[0, 0] / 1e4]], pull, [[0]], 0 * pull]
    expected = [*expected[2:], expected[0], -pull] if kind == "reverse_kl" else expected
    assert_close(np.concatenate(gradients, None), np.concatenate(expected, None), 1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("kind", "share"), [("reverse_kl", 1), ("js", 0.25)])
def test_the_hessian_at_equal_layers_is_the_fisher_information(kind, share):
    logits = np.array([[0.5, -1.0, 2.0]])
    p = np.exp(logits[0]) / np.exp(logits).sum()
    found = run(jax.hessian(lambda w: jaxops.linear_divergence([1.0], w, [1.0], logits, kind=kind)), logits)
    assert_close(found.reshape(3, 3), share * (np.diag(p) - np.outer(p, p)), 1e-12)


@pytest.mark.slow
def test_a_mean_of_no_rows_is_zero():
    floats = _layers(3)
    for arrays, where in [(floats, False), ([x[:0] if x.ndim == 3 else x for x in floats], None)]:
        assert not np.concatenate(
            summed(partial(jaxops.linear_divergence, where=where, reduce="mean"), *arrays), None
        ).any()


@pytest.mark.slow
def test_under_a_vmap_each_member_has_its_own_mean():
    x, w, teacher_x, teacher_w = _layers(3)

    def mean(function, x, teacher_x):
        return function(x, w, teacher_x, teacher_w, where=WHERE[0], reduce="mean")

    found = run(jax.vmap(partial(mean, jaxops.linear_divergence)), x, teacher_x)
    assert_close(found, list(map(partial(mean, reference), x, teacher_x)), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("reduce", "argnums", "count"), [("mean", (0, 1), 4), (None, 0, 3), (None, (0, 1), 6)])
def test_a_frozen_layer_costs_no_product(reduce, argnums, count):
    def loss(*floats):
        return jaxops.linear_divergence(*floats, reduce=reduce).sum()

    shapes = [jax.ShapeDtypeStruct((8192, 24), "f4"), jax.ShapeDtypeStruct((24, 8192), "f4")] * 2
    with jax.default_device(jax.devices("cpu")[0]), backend.forced("accelerator"):
        assert jax.jit(jax.value_and_grad(loss, argnums)).lower(*shapes).compile().as_text().count(" dot(") == count


@pytest.mark.slow
def test_a_mean_takes_an_eighth_of_the_five_arrays_of_logits_that_autodiff_holds():
    def loss(x, w, *teacher):
        return jaxops.linear_divergence(x, w, *jax.lax.stop_gradient(teacher), reduce="mean")

    shapes = [jax.ShapeDtypeStruct((1024, 768), "f4"), jax.ShapeDtypeStruct((768, 32_000), "f4")] * 2
    assert temporary_bytes(loss, *shapes) < 5 * 1024 * 32_000 * 4 / 8
