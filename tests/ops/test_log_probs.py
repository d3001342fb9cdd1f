"""A linear layer's log-probabilities, entropy, log-sum-exp and argmax, across tiles and across devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

import jaxops
from jaxops._core import backend
from tests.ops.records.log_probs import linear_log_probs as reference
from tests.ops.support import TOLERANCE, assert_close, mesh, run, slope, temporary_bytes

slow = partial(pytest.param, marks=pytest.mark.slow)


def _head(classes, several, transposed=False):
    """Labels are repeated and padded, and a class is ruled out."""
    rng = np.random.default_rng(0)
    labels = rng.integers(4, classes, (4, 6, 3))
    labels[0] = [[0, 0, 1], [-1, 2, classes - 1], [-1, -100, -1], [classes - 1, -1, 5], [7, 8, 8], [-1, -1, 0]]
    w, bias = rng.standard_normal((4, classes)), np.where(np.arange(classes) == 3, -inf, rng.standard_normal(classes))
    return [rng.standard_normal((4, 6, 4)), w.T if transposed else w, bias], labels if several else labels[..., 0]


def _total(function, labels, fields, options, x, w, bias):
    """A sum that is not linear in any of the `fields`."""
    found = function(x, w, labels, bias=bias, **options)
    return sum((found[i] * (found[i] + 1)).sum() for i in fields) / 16


def _assert_right(floats, labels, fields, options, tolerance, place=lambda arrays: arrays):
    """The results, and the slope in both modes along a direction of each array, beside float64 NumPy."""
    rng = np.random.default_rng(1)
    directions = [rng.standard_normal(x.shape).astype(x.dtype) for x in floats]

    def results(floats, directions, labels):
        loss = partial(_total, jaxops.linear_log_probs, labels, fields, options)
        found = jaxops.linear_log_probs(*floats[:2], labels, bias=floats[2], **options)
        return found, jax.jvp(loss, floats, directions)[1], jax.grad(loss, (0, 1, 2))(*floats)

    found, tangent, gradients = jax.device_get(run(results, *place([floats, directions, labels])))
    floats, directions, gradients = ([np.float64(x) for x in own] for own in (floats, directions, gradients))
    for actual, expected in zip(found, reference(*floats[:2], labels, floats[2], **options), strict=True):
        assert_close(actual, expected, 2e-5)

    def along(i):
        exact = partial(_total, reference, labels, fields, options)
        return slope(lambda x: exact(*floats[:i], x, *floats[i + 1 :]), floats[i], directions[i])

    slopes = [along(i) for i in range(3)]
    assert_close([tangent, *map(np.vdot, gradients, directions)], [sum(slopes), *slopes], tolerance)


CALLS = {
    "several labels": (True, (0, 1, 2), {"temperature": 0.7}),
    "one label": (False, (0, 2), {"temperature": 2.0, "logit_cap": 3.0, "transposed": True}),
    "entropy": (False, (0, 1), {"logit_cap": 4.0}),
    "only the log-sum-exp": (False, (2,), {}),
}


@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize(
    ("name", "dtype", "kind"),
    [
        ("several labels", "float32", "cpu"),
        slow("several labels", "float16", "accelerator"),
        slow("one label", "float32", "accelerator"),
        slow("one label", "bfloat16", "cpu"),
        slow("entropy", "float32", "accelerator"),
    ],
)
def test_values_and_derivatives_across_tiles(name, dtype, kind):
    several, fields, options = CALLS[name]
    floats, labels = _head(61, several, options.get("transposed"))
    with backend.forced(kind):
        _assert_right([x.astype(jnp.dtype(dtype)) for x in floats], labels, fields, options, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize(
    ("axis_type", "weight", "name"),
    [(AxisType.Auto, P(None, "b"), "several labels"), (AxisType.Explicit, P("a", "b"), "only the log-sum-exp")],
)
def test_with_rows_and_classes_on_a_mesh(axis_type, weight, name):
    several, fields, options = CALLS[name]
    (floats, labels), specs = _head(72, several), [P("a"), weight, P("b")]
    with jax.set_mesh(mesh(axis_type, a=2, b=2)):
        place = partial(jax.device_put, device=[specs, specs, P("a")])
        _assert_right(list(map(np.float32, floats)), labels, fields, options, 2e-5, place)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles", "x64")
def test_second_derivatives_of_all_the_results_in_both_modes():
    ((x, w, bias), labels), options = _head(44, several=True), {"logit_cap": 3.0, "temperature": 0.7}
    ours, exact = (
        partial(_total, f, labels, (0, 1, 2), options, bias=bias) for f in (jaxops.linear_log_probs, reference)
    )

    def curvatures(x, w):
        forward = jax.jvp(partial(jax.grad(ours), x), [w], [jnp.cos(w)])[1]
        reverse = jax.grad(lambda w: jnp.vdot(jax.grad(ours)(x, w), jnp.sin(x)))(w)
        return jnp.vdot(forward, jnp.sin(x)), jnp.vdot(reverse, jnp.cos(w))

    expected = slope(lambda v: slope(lambda y: exact(y, v), x, np.sin(x), 1e-4), w, np.cos(w), 1e-4)
    assert_close(run(curvatures, x, w), [expected] * 2, 1e-6)


@pytest.mark.usefixtures("small_head_tiles")
def test_ties_sure_rows_padding_and_mistakes():
    w = np.zeros((3, 35), np.float32)
    w[0, [17, 20, 33]], w[1, 5] = 1, 30
    x, labels = np.float32([*np.eye(3), [nan, inf, 0], [1, 1, 1]]), np.array([0, 5, 0, -1, 35])
    found, rest = run(jaxops.linear_log_probs, x, w, labels), 34 * np.exp(-30)
    assert found.argmax[:4].tolist() == [17, 5, 0, 0]
    np.testing.assert_allclose([found.log_probs[1], found.entropy[1]], [-rest, 31 * rest], 1e-5)
    np.testing.assert_array_equal(np.array(found[:3])[:, 3:], [[0, nan]] * 3)


@pytest.mark.slow
def test_what_is_absent_reaches_no_gradient_of_any_result():
    x, w, labels = np.float32([[1], [nan]]), np.float32([[0, 0, nan]]), np.array([[0, -1], [-1, -1]])
    grads = np.float32([[1, nan], [nan, nan]]), np.float32([1, nan]), np.float32([2, nan])
    pull = jax.jit(lambda bias: jaxops.linear_log_probs_bp(x, w, labels, grads, bias=bias))
    assert_close(np.concatenate(pull(np.float32([0, 0, -inf])), None), [0, 0, *[1.5, 0.5, 0] * 2], 1e-6)
    assert not np.concatenate(pull(np.full(3, -inf, np.float32)), None).any()


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "argnums", "count"), [((0,), (0, 1), 4), ((0, 2), 0, 2), ((0, 1), (0, 1), 4)])
def test_the_number_of_products_and_that_an_unused_result_is_not_computed(fields, argnums, count):
    loss = partial(_total, jaxops.linear_log_probs, np.zeros(8192, int), fields, {}, bias=None)
    shapes = jax.ShapeDtypeStruct((8192, 24), "f4"), jax.ShapeDtypeStruct((24, 8192), "f4")
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(jax.value_and_grad(loss, argnums)).lower(*shapes).compile().as_text()
    assert text.count(" dot(") == count
    assert "constant(2147483647)" not in text  # the argmax before any class is met
    assert ("constant(-1000)" in text) == (1 in fields)  # the floor of a logit in the entropy


@pytest.mark.slow
def test_sixty_four_labels_a_row_hold_no_logits_and_no_columns():
    def both(x, w, labels):
        found = jaxops.linear_log_probs(x, w, labels)
        return found.log_probs.sum(-1) + found.entropy + found.argmax

    types = map(jax.ShapeDtypeStruct, [(4096, 256), (256, 32_000), (4096, 64)], ["f4", "f4", "i4"])
    assert temporary_bytes(both, *types) < 4096 * 32_000 * 4 / 8
