"""The linear layer with its cross-entropy, across tiles, reduced, and across devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

import jaxops
from jaxops._core import backend
from jaxops.forward import _guess
from tests.ops.support import (
    PRECISIONS,
    assert_close,
    assert_like,
    mesh,
    pulled,
    run,
    run_without_gathers,
    summed,
    temporary_bytes,
)

slow = partial(pytest.param, marks=pytest.mark.slow)
WEIGHTS = np.random.default_rng(1).choice([0, 0.5, 1, 3], (4, 6))


def _head(classes, transposed=False):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((classes, 5) if transposed else (5, classes))
    labels = np.append(rng.integers(0, classes, 20), [0, classes - 1, -1, -100]).reshape(4, 6)
    return [rng.standard_normal((4, 6, 5)), w, labels, rng.standard_normal(classes)]


def _ours(x, w, labels, bias, weights=None, **options):
    return jaxops.linear_cross_entropy(x, w, labels, bias=bias, weights=weights, **options)


def _plain(x, w, labels, bias, weights=1, logit_cap=None, transposed=False, label_smoothing=0.0, z_loss=0, reduce=None):
    logits = x @ (w.T if transposed else w) + bias
    logits = logit_cap * jnp.tanh(logits / logit_cap) if logit_cap else logits
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
    weights = jnp.where(labels >= 0, weights, 0)
    losses = weights * (optax.softmax_cross_entropy(logits, targets) + z_loss * jax.nn.logsumexp(logits, -1) ** 2)
    return losses if reduce is None else losses.sum() / (weights.sum() if reduce == "mean" else 1)


OPTIONS = {
    "mean": {"reduce": "mean", "z_loss": 0.1, "label_smoothing": 0.1},
    "plain mean": {"reduce": "mean"},
    "each row": {"z_loss": 0.1, "label_smoothing": 0.2, "transposed": True},
    "sum under a cap": {"reduce": "sum", "logit_cap": 3.0, "label_smoothing": 0.1, "transposed": True},
    "each row under a cap": {"z_loss": 0.1, "logit_cap": 3.0},
}
_for_each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=list(OPTIONS))


@pytest.mark.usefixtures("small_head_tiles", "tuning")
@pytest.mark.parametrize("dtype", [*PRECISIONS, slow("float16")])
@pytest.mark.parametrize("name", ["mean", *map(slow, list(OPTIONS)[1:])])
def test_weights_a_z_loss_and_each_reduction(name, dtype):
    options = OPTIONS[name]
    arrays = [*_head(59, options.get("transposed")), WEIGHTS]
    assert_like(partial(_ours, **options), partial(_plain, **options), arrays, dtype)


@pytest.mark.usefixtures("small_head_tiles", "tuning")
@pytest.mark.parametrize("transposed", [False, slow(True)])
def test_a_plain_sum_without_a_bias(transposed):
    def ours(x, w, labels, weights):
        return _ours(x, w, labels, None, weights, reduce="sum", transposed=transposed)

    def plain(x, w, labels, weights):
        return _plain(x, w, labels, 0, weights, reduce="sum", transposed=transposed)

    x, w, labels, _ = _head(57, transposed)
    assert_like(ours, plain, [x, w, labels, WEIGHTS])
    labels[0, 0] = 57
    out, of_x, of_w, *_ = summed(ours, x, w, labels, WEIGHTS + 1)
    assert np.isnan([out, *of_x[0, 0], *of_w.ravel()]).all()
    assert np.isfinite(of_x[1:]).all()


def _lifted(classes, lift, offset=0):
    """A head in which the classes past the sample that guesses the peak lie higher by `lift`."""
    x, w, labels, bias = _head(classes)
    return [
        x,
        w,
        np.where(labels >= 0, np.maximum(labels, 4), labels),
        bias + offset + lift * (np.arange(classes) >= 4),
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("lift", "offset"), [(-200, 0), (0, -100), (0, 100), (25, 0), (38, 0), (80, 0), (200, -200)])
def test_an_accelerator_is_right_wherever_the_peak_lies_from_its_guess(lift, offset, dtype):
    with backend.forced("accelerator"):
        assert_like(partial(_ours, reduce="mean"), partial(_plain, reduce="mean"), _lifted(61, lift, offset), dtype)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("offset", [0, -200])
def test_an_accelerator_is_right_if_all_that_it_guesses_from_is_ruled_out(offset):
    x, w, labels, bias = _lifted(61, 0, offset)
    bias[:4] = -inf
    with backend.forced("accelerator"):
        out, of_x, of_w, _ = summed(partial(_ours, reduce="sum"), x, w, labels, bias)[:4]
    expected = summed(partial(_plain, reduce="sum"), x, w[:, 4:], labels - 4, bias[4:] - offset)
    jax.tree.map(partial(assert_close, tolerance=1e-4), [out, of_x, of_w[:, 4:]], list(expected[:3]))


@pytest.mark.usefixtures("small_head_tiles")
def test_an_accelerator_looks_for_the_true_peak_only_if_it_is_far_above_the_guess(monkeypatch):
    exact = _guess.exact
    monkeypatch.setattr(_guess, "exact", lambda head: exact(head.but(x=head.x * nan)))
    with backend.forced("accelerator"):
        near, far = (_ours(*_lifted(63, lift), reduce="mean") for lift in (20, 60))
    assert_close(near, _plain(*_lifted(63, 20), reduce="mean"), 1e-5)
    assert np.isnan(far)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
def test_a_small_loss_keeps_its_digits_beside_a_guessed_peak():
    x, w, labels = np.ones((24, 1), np.float32), np.float32(30 * (np.arange(65) == 9))[None], np.full(24, 9)
    with backend.forced("accelerator"):
        out, of_x, *_ = summed(partial(_ours, bias=None, reduce="mean"), x, w, labels)
    np.testing.assert_allclose([out, *of_x[0]], 64 * np.exp(-30) * np.array([1, -30 / 24]), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [None, "sum"])
def test_a_sum_over_a_large_vocabulary_keeps_four_digits(reduce):
    w, x = np.full((8, 2**18), 0.1, np.float32), np.zeros((64, 8), np.float32)
    w[:, 0] = 0
    of_x = run(jax.grad(lambda x, w: _ours(x, w, np.zeros(64, int), None, reduce=reduce).sum()), x, w)
    np.testing.assert_allclose(of_x, 0.1, rtol=2e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles", "tuning", "x64")
@_for_each_option
def test_tangents_and_second_derivatives_in_both_modes(options):
    x, w, labels, bias = _head(43, options.get("transposed"))

    def derivatives(loss, *floats):
        def value(x, w, bias, weights):
            return jnp.sin(loss(x, w, labels, bias, weights, **options)).sum()

        def along_cosines(function):
            return jax.jvp(function, floats, tuple(map(jnp.cos, floats)))[1]

        gradient = jax.grad(value, (0, 1, 2, 3))
        twice = jax.grad(lambda xs: sum((g**2).sum() for g in gradient(*xs)))(floats)
        return along_cosines(value), along_cosines(gradient), twice

    found, expected = (run(partial(derivatives, loss), x, w, bias, WEIGHTS) for loss in (_ours, _plain))
    jax.tree.map(partial(assert_close, tolerance=1e-10), found, expected)


@pytest.mark.parametrize("reduce", ["mean", slow("sum"), slow(None)])
def test_a_row_of_weight_zero_is_absent_and_so_is_a_batch_without_rows(reduce):
    def loss(x, w, labels, weights):
        return _ours(x, w, labels, np.float32([0, 0, -inf]), weights, reduce=reduce)

    x, w = np.float32([[1], [nan], [1], [1], [inf]]), np.float32([[2, 2, nan]])
    out, of_x, of_w, _, _ = summed(loss, x, w, np.array([0, 0, 2, 7, -1]), np.float32([1, 0, 0, 0, nan]))
    assert_close(out.sum(), np.log(2), 1e-6)
    assert_close([*of_x.ravel(), *of_w.ravel()], [0] * 5 + [-0.5, 0.5, 0], 1e-6)
    out, of_x, of_w, _, of_weights = summed(loss, x, w, -np.ones(5, int), np.ones(5, np.float32))
    assert not any(part.any() for part in (out, of_x, of_w, of_weights))
    assert not _ours(x[:0], w, np.zeros(0, int), None, np.ones(0, bool), reduce=reduce).any()


@pytest.mark.slow
def test_under_a_vmap_each_member_has_its_own_mean_but_not_its_own_gradient_of_the_weight():
    ours, plain = (jax.vmap(partial(f, reduce="mean"), (0, None, 0, None, 0)) for f in (_ours, _plain))
    arrays = [*_head(47), WEIGHTS]
    assert_like(ours, plain, arrays)
    assert "4x5x47" not in jax.jit(partial(pulled, ours)).lower(*arrays).as_text()
    each = (jax.vmap(jax.grad(partial(f, reduce="mean"), 1), (0, None, 0, None, 0)) for f in (_ours, _plain))
    assert_close(*(run(function, *arrays) for function in each), 2e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize(
    ("reduce", "argnums", "count"),
    [("mean", (0, 1), 3), (None, (0, 1), 4), ("mean", 0, 2), (None, 0, 2), ("sum", (), 1)],
)
def test_the_number_of_products_and_their_precision(reduce, argnums, count):
    """There are several tiles, since XLA would keep the logits of a single one rather than compute them again."""

    def loss(x, w, labels):
        return _ours(x, w, labels, None, reduce=reduce, precision="highest").sum()

    function = jax.value_and_grad(loss, argnums) if argnums != () else loss
    shapes = jax.ShapeDtypeStruct((8192, 24), "f4"), jax.ShapeDtypeStruct((24, 8192), "f4"), np.zeros(8192, int)
    lowered = jax.jit(function).lower(*shapes)
    assert all("HIGHEST" in line for line in lowered.as_text().splitlines() if "dot_general" in line)
    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(function).lower(*shapes).compile().as_text().count(" dot(") == count


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [None, "mean"])
def test_on_a_cpu_bfloat16_takes_at_most_twice_the_temporaries_and_neither_holds_the_logits(reduce):
    def memory(dtype):
        x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(1536, 512), (512, 50_257)])
        return temporary_bytes(partial(jaxops.linear_cross_entropy, reduce=reduce), x, w, np.zeros(1536, np.int32))

    assert memory("bfloat16") < 2 * (wide := memory("float32"))
    assert wide < 1536 * 50_257 * 4 / 4


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [None, "mean"])
def test_products_in_float16_lose_no_small_probability_before_a_loss_scale(reduce):
    """Every slope here is far below the smallest float16."""
    rng, count = np.random.default_rng(0), 4096
    x, w = np.float16(rng.standard_normal((count, 4)) / 8), np.float16(rng.standard_normal((4, 61)))
    labels, bias = np.zeros(count, int), np.float16(16 * (np.arange(61) == 0))

    def gradients(loss, *floats):
        return jax.grad(lambda xs: 2.0**26 * loss(*xs, labels, bias, reduce=reduce).mean())(floats)

    with backend.forced("accelerator"):
        found = run(partial(gradients, _ours), x, w)
    with jax.enable_x64():
        expected = run(partial(gradients, _plain), np.float64(x), np.float64(w))
    for ours, exact in zip(found, map(np.asarray, expected), strict=True):
        assert np.linalg.norm(np.float64(ours) - exact) < 3e-3 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles", "tuning")
@pytest.mark.parametrize("name", ["mean", "each row", "sum under a cap"])
@pytest.mark.parametrize(
    ("axis_type", "rows", "weight"),
    [
        (AxisType.Auto, P("a"), P(None, "b")),
        (AxisType.Explicit, P("a", "b"), P("a")),
        (AxisType.Auto, P(), P(("a", "b"))),
    ],
    ids=["rows and classes", "batch, sequence and features", "features alone"],
)
def test_on_a_mesh_it_gives_what_plain_jax_gives_on_one_device(axis_type, rows, weight, name):
    options = OPTIONS[name] | {"transposed": False}
    x, w, labels, bias = _head(68)
    arrays = [x[..., :4], w[:4], labels, np.where(np.arange(68) == 40, -30, bias), WEIGHTS]

    def step(loss, x, w, labels, *others):
        def value(floats):
            return loss(*floats[:2], labels, *floats[2:], **options).sum()

        return jax.grad(value)(floats := (x, w, *others)), jax.jvp(value, [floats], [floats])

    with jax.set_mesh(mesh(axis_type, a=2, b=2)):
        found = run(partial(step, _ours), *jax.device_put(arrays, [rows, weight, rows, P(), rows]))
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, run(partial(step, _plain), *arrays))


@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (53, {}),
        (76, {"label_smoothing": 0.1, "logit_cap": 3.0, "transposed": True}),
        slow(64, {"label_smoothing": 1.0}),
    ],
)
def test_the_head_gives_the_values_and_gradients_of_a_product_and_optax(classes, options, dtype):
    arrays = _head(classes, options.get("transposed"))
    assert_like(partial(_ours, **options), partial(_plain, **options), arrays, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [1024, 1025])
def test_the_head_with_its_real_tiles(classes):
    x, w, labels, bias = _head(classes)
    assert_like(_ours, _plain, [np.tile(x, (43, 1, 1)), w, np.tile(labels, (43, 1)), bias])


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
def test_second_derivatives_across_tiles():
    x, w, labels, bias = _head(41)

    def gradient(loss, x, w):
        return jnp.concatenate([g.ravel() for g in pulled(partial(loss, logit_cap=3.0), x, w, labels, bias)])

    assert_like(partial(gradient, _ours), partial(gradient, _plain), [x, w])


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tied_half_precision_embedding(transposed):
    """A transpose next to a bfloat16 product is a trap on a CPU."""
    x, table, labels, bias = _head(12, transposed=True)

    def ours(x, table, bias):
        return _ours(x, table if transposed else table.T, labels, bias, transposed=transposed)

    assert_like(ours, lambda x, table, bias: _plain(x, table.T, labels, bias), [x, table, bias], "bfloat16")


def test_the_logits_of_a_half_precision_head_are_float32():
    x, w = jnp.array([[1, 1], [nan, inf]], jnp.bfloat16), jnp.array([[256, 256], [1, 0]], jnp.bfloat16)
    out, of_x, of_w = summed(partial(jaxops.linear_cross_entropy, labels=np.array([0, -1])), x, w)
    assert_close(out, [np.log1p(np.exp(-1)), 0], 1e-6)
    assert_close([of_x, of_w], np.array([[[0, -1], [0, 0]], [[-1, 1], [-1, 1]]]) / (1 + np.e), 4e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize(("rows", "classes"), [(1, 4), (2, 2)])
def test_sharded_classes_and_rows_are_not_gathered(rows, classes, axis_type):
    arrays = _head(92)
    with jax.set_mesh(mesh(axis_type, rows=rows, classes=classes)):
        sharded = jax.device_put(arrays, [P("rows"), P(None, "classes"), P("rows"), P("classes")])
        found = run_without_gathers(jax.value_and_grad(lambda *arrays: _ours(*arrays).sum(), (0, 1, 3)), *sharded)
    expected = run(jax.value_and_grad(lambda *arrays: _plain(*arrays).sum(), (0, 1, 3)), *arrays)
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_a_sum_in_float16_takes_weights_of_any_size(size):
    """A loss scale undoes the size. The smoothing gives a slope its largest value."""
    x, w, labels, bias = _head(47)

    def scaled(loss, x, w, bias):
        return loss(x, w, labels, bias, np.float32(size * WEIGHTS), label_smoothing=0.9, reduce="sum") / (size or 1)

    with backend.forced("accelerator"), jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "one")):
        assert_like(partial(scaled, _ours), partial(scaled, _plain), [x, w, bias], "float16")
