"""What `optimize` and `explain` promise of a call: arguments, state, memory, costs and reports."""

import functools
import re
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops._core import backend
from jaxops.rewrite import _attend, _budget
from tests.rewrite import models
from tests.rewrite.models import arguments, attend, causal, loss, model, normal
from tests.rewrite.support import assert_close, assert_same, findings, replaced

always = functools.partial(jaxops.optimize, always=True)
slow = pytest.mark.slow


def _type(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def _self_attention(x, mask=None, fill=-jnp.inf):
    return attend(x, x, x, mask, fill).sum()


def test_other_arguments_and_results_pass_through():
    marker, x = object(), normal(5, 1, 2)

    def f(x, order, times, *, name):
        assert (list(order), times) == (["b", "a"], 2)
        return sum(_self_attention(x) for _ in range(times)), {"name": name, "marker": marker, "x": x, "none": None}

    def step(g):
        return jax.value_and_grad(g, has_aux=True)(x, {"b": 0, "a": 1}, 2, name="text")

    seen = []
    jax.eval_shape(lambda: seen.append(step(always(f))[0][1]))
    assert (seen[0]["name"], seen[0]["marker"], seen[0]["none"]) == ("text", marker, None)
    assert always(f).__name__ == "f"


def test_a_function_without_patterns_is_the_same_program():
    def f(x, key):
        return jax.nn.softmax(jax.lax.scan(lambda c, x: (c + x, c), x[0], x)[1]) * jax.random.normal(key)

    args = normal(3, 4), jax.random.key(0)
    ours, theirs = (jax.jit(g).lower(*args).as_text() for g in (jaxops.optimize(f), f))
    assert ours == theirs


@pytest.mark.parametrize("whole", [False, True])
def test_nnx_state_is_updated(whole):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.dropout = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.tied = self.norm

        def __call__(self, x):
            self.mean = nnx.Intermediate(x.mean())
            return self.dropout(self.tied(self.norm(x))).sum()

    def run(wrap):
        model, x = Model(nnx.Rngs(0)), normal(5, 2)
        f = (lambda model, x: wrap(model)(x)) if whole else wrap(lambda model, x: model(x))
        step = nnx.jit(nnx.value_and_grad(f))
        return [step(model, x)[0] for _ in range(2)], model.norm.mean[...], model.mean.get_value()

    ours, theirs = run(jaxops.optimize), run(lambda f: f)
    assert theirs[0][0] != theirs[0][1]
    assert_close(ours, theirs)


def test_an_argument_that_is_no_function_is_refused():
    with pytest.raises(TypeError, match="optimize: f must be a function, got 3"):
        jaxops.optimize(3)
    with pytest.raises(TypeError, match="explain: f must be a function, got 3"):
        jaxops.explain(3)
    with pytest.raises((TypeError, ValueError), match="strict"):
        jaxops.optimize(abs, strict="yes")


@slow
def test_masking_makes_no_nan():
    """A query that sees nothing, a NaN in a hidden value, and one in a row whose loss is masked."""
    x, _, table, y = arguments()
    real = jnp.arange(6) < 4

    def f(x, table):
        out = attend(x, x, x, real & real[:, None]).mean(-2)
        return (optax.softmax_cross_entropy_with_integer_labels(out @ table, y) * real).sum()

    def short(x, table):
        return 16 * loss(attend(*[x[:, :4]] * 3, True).mean(-2), table, y[:, :4])

    spoilt = x.at[:, 5].set(jnp.nan)
    assert jnp.isnan(jax.grad(f, 1)(x, table)).all()
    assert_close(*(jax.jit(jax.value_and_grad(g, (0, 1)))(x, table) for g, x in ((always(f), spoilt), (short, x))))


@slow
@pytest.mark.parametrize("fill", [-1e9, -1e4])
@pytest.mark.parametrize("size", [1, 3e4])
def test_a_fill_is_skipped_only_while_it_is_out_of_reach(fill, size, x64):
    """In several tiles. With the larger size the hidden keys of the first queries take all the weight."""
    q, k, v = (normal(1100, 1, 2, dtype=jnp.float64, seed=seed) for seed in range(3))
    q, k = size * (2 + abs(q)), -size * (2 + abs(k))

    def f(v):
        return attend(q, k, v, fill=fill)

    assert np.allclose(f(v)[0], v[0]) == (size == 1)
    assert_same(f, v, tolerance=1e-8)


@slow
@pytest.mark.parametrize("size", [1, 64])
def test_the_branch_around_cudnn_is_right_on_both_sides(size, monkeypatch):
    """The GPU's form, with the tiles in the place of its kernel. The inputs are exact in half precision."""
    taken = []
    branch = {"platform_dependent": lambda *arrays, cuda, default: taken.append(cuda) or cuda(*arrays)}
    monkeypatch.setattr(_attend, "lax", types.SimpleNamespace(**vars(jax.lax) | branch))
    q, k = jnp.full((9, 1, 16), size, jnp.bfloat16), -size * (1 + (normal(9, 1, 16) > 1)).astype(jnp.bfloat16)

    def f(v):
        return attend(q.astype(v.dtype), k.astype(v.dtype), v, fill=-1024.0)

    v = normal(9, 1, 16, dtype=jnp.bfloat16)
    ours, theirs = jax.jit(always(f))(v), f(v.astype(jnp.float32))
    assert taken
    assert np.allclose(theirs[0], v[0].astype(jnp.float32)) == (size == 1)
    np.testing.assert_allclose(ours.astype(jnp.float32), theirs, atol=0.03)


@slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_as_exact_as_it_was(dtype):
    args = arguments(length=40, classes=300)
    half = [x.astype(dtype) for x in args[:3]]

    def gradients(f, *floats):
        return jax.jit(jax.grad(f, (0, 1, 2)))(*floats, args[3])

    exact = gradients(model, *(x.astype(jnp.float32) for x in half))
    for ours, theirs, right in zip(gradients(always(model), *half), gradients(model, *half), exact, strict=True):
        assert ours.dtype == dtype
        assert jnp.linalg.norm(ours - right) <= 1.5 * jnp.linalg.norm(theirs - right)


@slow
def test_a_half_precision_mean_over_many_rows_keeps_its_value():
    """One row's share is below the normal numbers of float16."""
    x, w = normal(70_001, 2, dtype=jnp.float16), normal(2, 3, dtype=jnp.float16)

    def f(x, w):
        return -jax.nn.log_softmax(x @ w)[jnp.arange(len(x)), jnp.arange(len(x)) % 3].astype(jnp.float32).mean()

    np.testing.assert_allclose(jax.jit(always(f))(x, w), jax.jit(f)(x, w), rtol=1e-4)


@pytest.mark.parametrize(
    ("mask", "detail"),
    [
        (lambda i, j: j <= i, "causal"),
        (lambda i, j: (j <= i) & (j > i - 3), "causal, a window"),
        (lambda i, j: abs(i - j) < 3, "a window"),
        (lambda i, j: (j <= i) | (j < 2), "a mask"),
        (lambda i, j: (j <= i) & (j != 1), "causal, a mask"),
        (lambda i, j: j < i, "a mask"),
        (lambda i, j: j >= 0 * i, ""),
    ],
)
def test_a_constant_mask_becomes_a_flag_or_a_window(mask, detail):
    for xp in (jnp, np):
        seen = functools.partial(mask, xp.arange(9)[:, None], xp.arange(9))
        (found,) = findings(lambda x, seen=seen: _self_attention(x, seen()), _type(9, 1, 2))
        assert found.detail == detail or (xp is np and detail == "causal, a mask" and found.detail == "a mask")


@pytest.mark.parametrize("options", [{"is_causal": True}, {"local_window_size": (3, 0), "is_causal": True}, {}])
def test_the_attention_of_jax_nn_is_found(options):
    def f(q, k, lengths):
        return jax.nn.dot_product_attention(q, k, k, key_value_seq_lengths=lengths, **options)

    given = _type(2, 9, 4, 8, dtype=jnp.bfloat16), _type(2, 9, 2, 8, dtype=jnp.bfloat16), _type(2, dtype=jnp.int32)
    (found,) = findings(f, *given)
    assert found.replaced
    assert "grouped heads" in found.detail


def _products(f, *args):
    """How many stand in the compiled step of a CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(jax.value_and_grad(always(f), (0, 1), has_aux=True))
        return step.lower(*args).compile().as_text().count(" dot(")


@slow
def test_a_masked_mean_with_metrics_takes_three_products():
    def rows(x, w, y):
        logits = x @ w
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y) + jax.nn.logsumexp(logits, -1) ** 2
        return losses, ((logits.argmax(-1) == y).mean(), losses.max())

    def mean(x, w, y):
        losses, metrics = rows(x, w, y)
        return (losses * (y > 0)).sum() / (y > 0).sum(), metrics

    def squared(x, w, y):
        losses, metrics = rows(x, w, y)
        return (losses**2).mean(), metrics

    given = _type(1024, 32), _type(32, 8192), _type(1024, dtype=jnp.int32)
    assert (_products(mean, *given), _products(squared, *given)) == (3, 4)


def _deep(length, width, classes, dtype=jnp.float32, total=jnp.mean):
    def f(x, w, y):
        logits = attend(x, x, x).reshape(length, width) @ w
        return total(optax.softmax_cross_entropy_with_integer_labels(logits, y))

    return (
        f,
        _type(length, width // 64, 64, dtype=dtype),
        _type(width, classes, dtype=dtype),
        _type(length, dtype=jnp.int32),
    )


@pytest.mark.parametrize(
    ("kind", "case", "expected"),
    [
        ("cpu", _deep(1024, 256, 8192), ["attention", "head"]),
        ("cpu", _deep(32, 256, 100), []),
        ("cpu", _deep(1024, 1024, 50_000, total=jnp.std), ["attention"]),
        ("cpu", _deep(8192, 1024, 4096, total=jnp.std), ["attention", "head"]),
        ("accelerator", _deep(1024, 1024, 8192), []),
        ("accelerator", _deep(1024, 256, 8192, jnp.bfloat16), []),
        ("accelerator", _deep(4096, 256, 8192, jnp.bfloat16), ["attention", "head"]),
        ("accelerator", _deep(4096, 256, 50_000, jnp.bfloat16), ["attention"]),
    ],
)
def test_a_pattern_is_replaced_where_the_function_can_afford_it(kind, case, expected):
    with backend.forced(kind):
        assert replaced(*case, always=False) == expected


@pytest.mark.parametrize(("rows", "is_taken"), [(1, True), (32, False)])
def test_attention_is_left_alone_on_an_accelerator_where_the_op_would_keep_it_from_cudnn(rows, is_taken):
    """A bias for each head and a mask for each sequence make one array, which is too large for many sequences."""

    def f(x, bias, mask):
        scores = jnp.where(mask, jnp.einsum("btnh,bsnh->bnts", x, x) + bias, -jnp.inf)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), x)

    x, bias = _type(rows, 2048, 8, 64, dtype=jnp.bfloat16), _type(8, 2048, 2048, dtype=jnp.bfloat16)
    with backend.forced("accelerator"):
        assert replaced(f, x, bias, _type(rows, 1, 1, 2048, dtype=bool), always=False) == ["attention"] * is_taken


@slow
def test_the_choice_waits_for_the_device_that_is_compiled_for(monkeypatch):
    monkeypatch.setattr(_budget, "_is_settled", lambda: False)
    x = normal(512, 1, 8)
    step = jax.jit(jax.grad(jaxops.optimize(_self_attention)))
    cpu, gpu = (step.trace(x).lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert "@dot_product_attention" in cpu
    assert "@dot_product_attention" not in gpu
    assert_close(step(x), jax.grad(_self_attention)(x))


def test_a_contrastive_loss_pays_for_both_its_directions():
    def f(x, y):
        logits, labels = x @ y.T, jnp.arange(len(x))
        return sum(optax.softmax_cross_entropy_with_integer_labels(z, labels).mean() for z in (logits, logits.T))

    with backend.forced("cpu"):
        (found,) = findings(f, _type(4096, 128), _type(4096, 128), always=False)
    assert (found.replaced, found.detail) == (False, "it would be slower, since its logits are used in several ways")


@pytest.mark.parametrize(
    ("classes", "dtype", "replaced"), [(50_257, "bfloat16", True), (50_304, "bfloat16", False), (50_257, "f4", False)]
)
def test_on_an_accelerator_a_head_pays_by_itself_if_padding_speeds_up_its_products(classes, dtype, replaced):
    arrays = _type(16_384, 768, dtype=dtype), _type(768, classes, dtype=dtype), _type(16_384, dtype=jnp.int32)
    with backend.forced("accelerator"):
        (found,) = findings(loss, *arrays, always=False)
    assert found.replaced == replaced


def test_a_scan_over_short_chunks_of_a_loss_is_left_alone():
    def f(x, w, y):
        return jax.lax.map(lambda rows: loss(rows[0], w, rows[1]), (x, y)).sum()

    (found,) = findings(f, _type(8, 128, 512), _type(512, 32_000), _type(8, 128, dtype=jnp.int32), always=False)
    assert not found.replaced
    assert "fewer rows than features" in found.detail


def _line(text):
    return next(i for i, line in enumerate(Path(models.__file__).read_text().splitlines(), 1) if text in line)


@slow
def test_explain_prints_the_lines_the_reasons_and_the_memory(capsys):
    def f(x, w, y, label):
        small = attend(x[:8], x[:8], x[:8]).sum()
        return small + loss(attend(x, x, x).mean(1), w, y), label

    with jax.default_device(jax.devices("cpu")[0]):
        args = _type(2048, 2, 16), _type(16, 8192), _type(2048, dtype=jnp.int32)
        found = jaxops.explain(f, *args, label="text")
        step = jax.jit(lambda *args: jax.value_and_grad(f, (0, 1), has_aux=True)(*args, None))
        before = step.lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert found.before == pytest.approx(before, abs=1024)
    assert found.after < found.before / 4
    assert capsys.readouterr().out == f"{found}\n"
    assert repr(found) == "<Explanation: 2 of 3 patterns replaced>"
    softmax, optax_line = _line("jax.nn.softmax"), _line("optax.softmax")
    assert re.search(rf"attention +models.py:{softmax} +float32\[2,8,8\] +left alone: 8 queries and 8 keys", str(found))
    assert re.search(rf"attention +models.py:{softmax} +float32\[2,2048,2048\] +replaced: causal", str(found))
    assert re.search(rf"head +models.py:{optax_line} via \w+.py:\d+ .* replaced: one weighted sum", str(found))


def _weights(x):
    return jax.nn.softmax(x @ x.T)


MISSES = {
    "is returned": lambda x: (lambda p: (p @ x, p))(_weights(x)),
    "also used at test_optimize.py": lambda x: (lambda p: p @ x + p[0, 0])(_weights(x)),
    "pass through sin at test_optimize.py": lambda x: jnp.sin(_weights(x)) @ x,
    "not a matrix product": lambda x: jax.nn.softmax(x[:, :1] - x[:, 0]) @ x,
    "no values and no loss": lambda x: jax.checkpoint(_weights)(x) @ x,
    "one_hot has not made": lambda x: optax.softmax_cross_entropy(x @ x.T, jnp.outer(x[:, 0], x[:, 1])).mean(),
    "probabilities are returned": lambda x: jax.nn.log_softmax(x @ x.T),
}


@pytest.mark.parametrize("reason", MISSES)
def test_a_large_softmax_is_never_missed_in_silence(reason):
    (found,) = findings(MISSES[reason], x := _type(512, 4))
    assert not found.replaced
    assert reason in found.detail
    with pytest.raises(ValueError, match=rf"(?s)optimize: with strict=True .* at test_optimize.py:\d+.*{reason}"):
        jax.eval_shape(jaxops.optimize(MISSES[reason], strict=True), x)
    jax.eval_shape(jaxops.optimize(MISSES[reason], strict=True), _type(8, 4))


@pytest.mark.parametrize("f", [jax.grad(_self_attention), jax.jit(jax.grad(_self_attention)), jax.grad(jnp.std)])
def test_it_says_that_it_must_go_inside_the_gradient(f):
    with pytest.warns(UserWarning, match="optimize must go inside the gradient"):
        jax.eval_shape(jaxops.optimize(f), _type(8, 1, 2))


def test_explain_says_so_too_and_the_right_order_is_quiet():
    assert "must go inside the gradient" in str(jaxops.explain(jax.grad(_self_attention), _type(8, 1, 2)))
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(jax.grad(jaxops.optimize(_self_attention)), _type(8, 1, 2), causal(8))


@slow
def test_a_function_that_is_optimized_twice_is_quiet_and_right():
    """The replacement of a head takes a derivative of its own."""
    inner, arrays = always(loss), (normal(8, 4), normal(4, 16), np.arange(8))
    with warnings.catch_warnings(action="error"):
        for f in (inner, lambda *arrays: inner(*arrays) + 0):
            assert_close(jax.jit(jax.grad(jaxops.optimize(f)))(*arrays), jax.grad(loss)(*arrays))
    with pytest.warns(UserWarning, match="optimize must go inside the gradient"):
        jax.eval_shape(jaxops.optimize(jax.grad(inner)), *arrays)
