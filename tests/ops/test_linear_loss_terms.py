"""A linear layer's cross-entropy with further terms, and with the statistics of its rows."""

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
from tests.ops.support import TOLERANCE, assert_close, mesh, run

slow = partial(pytest.param, marks=pytest.mark.slow)
NAMES = "uniform", "logsumexp", "z_loss"
CLASSES = 52
LABELS = np.append(np.random.default_rng(0).integers(0, CLASSES, 20), [0, CLASSES - 1, -1, -100]).reshape(4, 6)


def _floats(dtype="float32"):
    """`x`, `w`, the bias, the weights and the three factors, of which some are 0."""
    rng = np.random.default_rng(1)
    layer = map(rng.standard_normal, [(4, 6, 4), (4, CLASSES), CLASSES])
    factors = rng.choice([0, 0, -0.5, 0.25], (3, 4, 6))
    return [x.astype(jnp.dtype(dtype)) for x in (*layer, rng.choice([0, 0.5, 3], (4, 6)), *factors)]


def _ours(labels, x, w, bias, weights, *factors, **options):
    terms = dict(zip(NAMES, factors, strict=False))
    return jaxops.linear_cross_entropy(
        x, w, labels, bias=bias, weights=weights, terms=terms, return_residual=True, **options
    )


def _plain(labels, x, w, bias, weights, *factors, reduce=None, logit_cap=None, label_smoothing=0, z_loss=0):
    logits = logit_cap * jnp.tanh((x @ w + bias) / logit_cap) if logit_cap else x @ w + bias
    logs, level = jax.nn.log_softmax(logits), jax.nn.logsumexp(logits, -1)
    own, uniform = (logs * jax.nn.one_hot(labels, CLASSES)).sum(-1), -logs.mean(-1)
    usual = label_smoothing * uniform - (1 - label_smoothing) * own + z_loss * level**2
    losses = weights * usual + sum(map(jnp.multiply, factors, (uniform, level, level**2)))
    losses, weights, *rows = (
        jnp.where(labels >= 0, x, 0) for x in (losses, weights, own, uniform, level, logits.argmax(-1))
    )
    return losses if reduce is None else losses.sum() / (weights.sum() if reduce == "mean" else 1), rows


# The options, and which of the loss and the three float statistics are differentiated.
CALLS = {
    "sum": ({"reduce": "sum"}, [0]),
    "mean of everything": ({"reduce": "mean", "logit_cap": 3.0, "label_smoothing": 0.1, "z_loss": 0.1}, [0, 1, 2, 3]),
    "each row": ({"label_smoothing": 0.2}, [0]),
    "each row and its statistics": ({}, [0, 1, 2, 3]),
    "statistics alone": ({}, [1, 3]),
    "statistics under a cap": ({"logit_cap": 3.0}, [2, 3]),
}


def _derivatives(function, name, labels, floats, *, second=False, mapped=False):
    options, used = CALLS[name]
    call = partial(function, **options)

    def value(floats):
        loss, rows = (jax.vmap(call, (0, 0, None, None, 0, 0, 0, 0)) if mapped else call)(labels, *floats)
        return sum((x * (1 + x / 8)).sum() for i, x in enumerate((loss, *rows)) if i in used), (loss, *rows)

    gradient = jax.grad(value, has_aux=True)
    found = [gradient(floats), jax.jvp(lambda floats: value(floats)[1][:4], [floats], [floats])[1]]
    if second:
        found += [jax.jvp(lambda floats: gradient(floats)[0], [floats], [list(map(jnp.cos, floats))])[1]]
        found += [jax.grad(lambda floats: sum((x**2).sum() for x in gradient(floats)[0]))(floats)]
    return found


def _assert_right(name, floats, tolerance, place=lambda arrays: arrays, **how):
    found = jax.device_get(run(partial(_derivatives, _ours, name, **how), *place([LABELS, floats])))
    with jax.enable_x64():
        expected = run(partial(_derivatives, _plain, name, **how), LABELS, [x.astype(float) for x in floats])
        jax.tree.map(partial(assert_close, tolerance=tolerance), found, jax.device_get(expected))


@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize(
    ("name", "dtype", "kind"),
    [
        ("sum", "float32", "cpu"),
        *(slow(name, "float32", "cpu") for name in list(CALLS)[1:]),
        slow("sum", "bfloat16", "cpu"),
        slow("sum", "float16", "accelerator"),
        slow("each row and its statistics", "bfloat16", "accelerator"),
    ],
)
def test_values_gradients_and_tangents(name, dtype, kind):
    with backend.forced(kind):
        _assert_right(name, _floats(dtype), TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles", "x64")
@pytest.mark.parametrize("name", ["sum", "each row and its statistics"])
def test_second_derivatives_in_both_modes(name):
    _assert_right(name, _floats("float64"), 1e-10, second=True)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
def test_under_a_vmap():
    _assert_right("mean of everything", _floats(), 2e-5, mapped=True)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize(("axis_type", "name"), [(AxisType.Auto, "sum"), (AxisType.Explicit, "statistics alone")])
def test_with_rows_and_classes_on_a_mesh(axis_type, name):
    devices = mesh(axis_type, a=2, b=2)
    specs = [P("a"), [P("a"), P(None, "b"), P("b"), *[P("a")] * 4]]
    shardings = jax.tree.map(partial(jax.NamedSharding, devices), specs)
    _assert_right(name, _floats(), 2e-5, partial(jax.device_put, device=shardings))


@pytest.mark.parametrize("reduce", [slow("sum"), slow(None)])
def test_a_factor_of_zero_adds_nothing_and_leaves_the_statistics(reduce):
    """The rows hold NaN, have a label that is ruled out, have one that is too large, and are padding."""
    x, w, bias = np.float32([[nan], [1], [1], [nan]]), np.float32([[nan, 0, np.log(3)]]), np.float32([-inf, 0, 0])

    def loss(x, w):
        factors = np.float32([[0, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, nan]])
        found, rows = _ours(np.array([1, 0, 3, -1]), x, w, bias, *factors, reduce=reduce)
        return found.sum(), rows

    (found, rows), (of_x, of_w) = run(jax.value_and_grad(loss, (0, 1), has_aux=True), x, w)
    uniform, level = np.log(16 / 3) / 2, np.log(4)
    assert_close(found, uniform + level, 1e-6)
    np.testing.assert_allclose(
        rows[:3], [[nan, -inf, nan, 0], [nan, uniform, uniform, 0], [nan, level, level, 0]], 1e-6
    )
    assert rows.argmax.tolist() == [0, 2, 2, 0]
    assert_close([*of_x.ravel() / np.log(3), *of_w.ravel()], [0, 0.25, 0.75, 0, 0, 0, 1], 1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("tuning")
def test_the_column_of_a_label_that_is_ruled_out_stays_out_of_the_gradient_of_its_row():
    w, bias = np.float32([[5, 1, 3]]), np.float32([-inf, 0, 0])
    of_x = run(jax.grad(lambda x: _ours(np.array([0]), x, w, bias, None, reduce="sum")[0]), np.float32([[0]]))
    assert_close(of_x, [[2]], 1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("reduce", ["sum", None])
def test_the_argmax_is_that_of_numpy_at_ties_nan_and_infinity(reduce):
    x, w, *_ = _floats()
    biases = np.zeros((3, CLASSES), np.float32)
    biases[0, [20, 50]], biases[1, [3, 21, 22, 45]], biases[2, [30, 49]] = 1, [inf, nan, nan, nan], inf
    for bias in biases:
        rows = _ours(abs(LABELS) % CLASSES, x, 0 * w, bias, None, reduce=reduce)[1]
        assert (rows.argmax == bias.argmax()).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "used", "argnums", "count"),
    [
        ({"reduce": "sum", "logit_cap": 3.0}, [0], (0, 1, 2, 3, 4), 3),
        ({"reduce": "sum", "logit_cap": 3.0}, [0], 0, 2),
        ({"reduce": "sum"}, [0, 1], (0, 1), 4),
        ({}, [1, 2, 3], (0, 1), 4),
        ({}, [1, 2, 3], 0, 2),
    ],
)
def test_the_number_of_products_and_that_an_unused_statistic_is_not_computed(options, used, argnums, count):
    def loss(*floats):
        found, rows = _ours(np.zeros(8192, int), *floats, **options)
        return sum(x.sum() for i, x in enumerate((found, *rows)) if i in used), rows if count == 3 else None

    types = (jax.ShapeDtypeStruct(shape, "f4") for shape in [(8192, 24), (24, 8192), *[(8192,)] * 5])
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(jax.value_and_grad(loss, argnums, has_aux=True)).lower(*types).compile().as_text()
    assert text.count(" dot(") == count
    assert ("constant(2147483647)" in text) == (count == 3)  # the argmax before any class is met


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ([1.0], TypeError, "terms must be a dict of factors, got list"),
        ({"entropy": [1.0]}, ValueError, "each key of terms must be"),
        ({"uniform": 1.0}, ValueError, r"terms\['uniform'\] must have shape \(1,\)"),
    ],
)
def test_wrong_terms_are_named(terms, error, message):
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        jaxops.linear_cross_entropy([[1.0]], [[1.0, 2.0]], [0], terms=terms)
