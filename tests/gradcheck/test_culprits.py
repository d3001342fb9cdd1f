"""A failed check names the custom rule or the `stop_gradient` that is to blame, and no other."""

import functools
import inspect
import io
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import _progress, _run, check_gradients
from jaxops.gradcheck._blame import _confirm, _guard, _search, _visits

slow = pytest.mark.slow
X, W = np.float32([0.3, -1.2, 0.8]), np.float32([0.9, 0.4, -0.7])


def line(function, text):
    """The place of the first line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, each in enumerate(lines) if text in each)}"


def named(report):
    assert report.status == "fail"
    return [culprit.name for culprit in report.culprits]


def paths(failures):
    return [failure.path for failure in failures]


@jax.custom_vjp
def halved(x):
    return jnp.sin(x)


def halved_backward(x, grad):
    return (grad * jnp.cos(x) / 2,)


halved.defvjp(lambda x: (halved(x), x), halved_backward)


@jax.custom_jvp
def wrong_when_large(x):
    return jnp.sin(x)


@wrong_when_large.defjvp
def _(primals, tangents):
    return wrong_when_large(*primals), tangents[0] * jnp.cos(primals[0]) * jnp.where(primals[0] > 5, 1.1, 1)


def softmax(x):
    weights = jnp.exp(x - lax.stop_gradient(x.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def layers(a, b, c):
    h = jax.nn.relu(a * X * np.float32([1, 0, 1]))  # at a kink
    for _ in range(2):
        h = halved(h + b)
    return (softmax(h * c) * W).sum()


@pytest.fixture
def large(monkeypatch):
    """Every model counts as large."""
    monkeypatch.setattr(_guard, "_LARGE", 0)


def test_the_rule_is_named_once_and_its_leaves_take_one_line():
    report = check_gradients(layers, W, X, W)
    (culprit,) = report.culprits
    assert (culprit.kind, culprit.name, culprit.calls) == ("custom_vjp", "halved", 2)
    assert (culprit.source, culprit.defined) == (line(layers, "halved("), line(halved_backward, "def"))
    assert culprit.message == "the rule is off by a constant factor of 0.5"
    assert paths(report.failures) == paths(culprit.explains) == ["a", "b"]
    (own,) = culprit.failures
    assert (own.path, own.expected) == ("x", pytest.approx(np.cos(own.input)))
    text = str(report)
    assert text.splitlines()[2].startswith(f"  custom_vjp halved at {culprit.source}")
    assert "the failure of a, b\n" in text
    assert "gradient, a" not in text


def test_a_rule_that_is_checked_directly_is_reported_as_before():
    report = check_gradients(halved, X)
    assert named(report) == ["halved"]
    assert str(report).splitlines()[2].startswith("  gradient, x[")


@slow
def test_a_rule_that_is_wrong_in_one_iteration_only():
    def model(w):
        return lax.scan(lambda h, shift: (w * wrong_when_large(h + shift), None), X, np.float32([0, 1, 7, 0]))[0]

    (culprit,) = check_gradients(model, W).culprits
    assert (culprit.kind, culprit.iterations, culprit.calls) == ("custom_jvp", (2,), 3)  # The first call is constant.
    assert culprit.failures[0].input > 5


def test_a_fault_in_the_search_keeps_the_verdict(monkeypatch):
    monkeypatch.setattr(_search, "gather", lambda *_: 1 / 0)
    report = check_gradients(lambda x: 2 * halved(x), X)
    assert (named(report), paths(report.failures)) == ([], ["x"])
    assert "ZeroDivisionError" in report.notes[-1]


def test_a_passing_check_makes_no_search(monkeypatch):
    searches = []
    monkeypatch.setattr(_guard, "Model", lambda *args: searches.append(args))
    assert check_gradients(jax.nn.softplus, X).culprits == ()
    assert not searches


def _counted(body, x):
    return lax.while_loop(lambda s: s[0] < 2 + (x.sum() > 0), lambda s: (s[0] + 1, body(s[1])), (0, x))[1]


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.cos, x),
    "switch under vmap": lambda f: jax.vmap(lambda x: lax.switch((x > 0).astype(int), [jnp.cos, f], x)),
    "fori_loop": lambda f: lambda x: lax.fori_loop(0, 2, lambda _, h: f(h), x),
    "reverse scan": lambda f: lambda x: lax.scan(lambda h, y: (h + y, f(h * y)), x[0], x, reverse=True)[1],
    "map": lambda f: lambda x: lax.map(f, x),
}


@slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_through_transforms(wrap):
    def inner(x):
        return halved(2 * x)

    report = check_gradients(lambda x, c: wrap(inner)(x) * c, X, W)
    (culprit,) = report.culprits
    assert (culprit.name, culprit.source, paths(culprit.explains)) == ("halved", line(inner, "halved"), ["x"])


@slow
@pytest.mark.parametrize("seed", range(6))
def test_one_wrong_layer_among_right_ones_under_random_transforms(seed):
    rng = np.random.default_rng(seed)
    steps = [jax.nn.softplus, jax.nn.relu, jaxops.silu, with_rule(jnp.tanh, lambda x, g: g / jnp.cosh(x) ** 2)]
    steps = [steps[i] for i in rng.integers(len(steps), size=3)]
    steps.insert(place := int(rng.integers(4)), halved)
    wrappers = [WRAPPERS[name] for name in rng.choice(["jit", "checkpoint", "vmap", "fori_loop", "map"], 4)]

    def model(weights):
        h = jnp.abs(X)
        for step, wrap, w in zip(steps, wrappers, weights, strict=True):
            h = wrap(step)(h * w)
        return h

    report = check_gradients(model, list(rng.uniform(0.5, 1, (4, 3)).astype(np.float32)), seed=seed)
    assert named(report) == ["halved"]
    assert paths(report.culprits[0].explains) == paths(report.failures) == [f"weights[{i}]" for i in range(place + 1)]


@slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap])
def test_in_a_while_loop_in_forward_mode(wrap):
    model = wrap(functools.partial(_counted, lambda h: wrong_when_large(h) + 6))
    (culprit,) = check_gradients(model, X, reverse=False).culprits
    assert (culprit.name, culprit.iterations, len(culprit.explains)) == ("wrong_when_large", (1,), 1)


def around(body, factor=1.0, backward=None):
    @jax.custom_vjp
    def outer(x):
        return body(x)

    outer.defvjp(lambda x: (outer(x), x), lambda x, g: (factor * jax.vjp(backward or body, x)[1](g)[0],))
    return outer


@slow
@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        (around(halved), ["halved"]),
        (around(halved, 3.0), ["halved", "outer"]),
        (around(softmax, 3.0), ["outer"]),
        (around(jax.nn.softplus, 3.0), ["outer"]),
        (around(lambda x: x * lax.stop_gradient(x)), ["stop_gradient"]),
        (lambda x: around(halved, backward=jnp.sin)(x) * wrong_when_large(x + 7), ["wrong_when_large"]),
    ],
    ids=["passes it on", "both", "harmless stop", "right inside", "harmful stop", "hidden by a right rule"],
)
def test_nested_rules(outer, expected):
    report = check_gradients(lambda x: outer(x) * W, X)
    assert named(report) == expected
    assert report.culprits[0].explains == report.failures


@slow
def test_a_forward_half_that_differs():
    rule = with_rule(jnp.sin, lambda x, g: g * jnp.cos(x), forward=lambda x: jnp.sin(x) + 0.1)
    report = check_gradients(lambda x: rule(2 * x) * jax.nn.softplus(x), X)
    (culprit,) = report.culprits
    assert (culprit.failures[0].check, culprit.explains) == ("forward rule", report.failures)


@slow
@pytest.mark.parametrize(
    ("backward", "pattern", "options"),
    [
        (lambda x, g: g.sum(), "error", {}),
        (lambda x, g: g * jnp.cos(x) * (x - 2 * X[0]) / (x - 2 * X[0]), "nan", {}),
        (lambda x, g: jnp.clip(g, -20, 20) * jnp.cos(x), "nonlinear", {}),
        (lambda x, g: np.asarray(g) * np.cos(np.asarray(x)) * -1, "sign", {}),
        (lambda x, g: g * jnp.cos(x) * (x != 0), "ties", {"probe": True}),
        (lambda x, g: g * lax.stop_gradient(jnp.cos(x)), "zero", {"order": 2}),
    ],
    ids=["raises", "NaN", "clips", "NumPy", "at zero", "second order"],
)
def test_kinds_of_fault(backward, pattern, options):
    rule = with_rule(jnp.sin, backward)
    report = check_gradients(lambda x: rule(2 * x) + jax.nn.softplus(x), X, **options)
    (culprit,) = report.culprits
    assert (culprit.kind, culprit.failures[0].pattern) == ("custom_vjp", pattern)
    assert culprit.explains


@slow
def test_a_wrong_rule_that_reaches_no_gradient_is_not_blamed():
    def model(x, scale):
        unused = jnp.where(x > 100, halved(x), 0)
        return unused + wrong_when_large(x + 7) * scale

    assert named(check_gradients(model, X, W)) == ["wrong_when_large"]


@slow
def test_two_faults_in_a_row_are_both_named_though_one_passes_nothing_on():
    blocked = with_rule(jnp.sin, lambda x, g: 0 * g)
    assert sorted(named(check_gradients(lambda x: blocked(halved(x)), X))) == ["<lambda>", "halved"]


@slow
def test_a_leaf_that_also_fails_for_another_reason_keeps_its_own_line():
    wrong = jax.extend.core.Primitive("wrong")
    wrong.def_impl(lambda x: x)
    wrong.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(wrong, lambda _, x: [x])
    jax.interpreters.ad.defjvp(wrong, lambda t, x: 3 * t)
    report = check_gradients(lambda a, b, c: halved(a + wrong.bind(b)) + wrong.bind(c), X, W, W)
    assert (paths(report.failures), paths(report.culprits[0].explains)) == (["a", "b", "c"], ["a"])
    assert [f"gradient, {leaf}" in str(report) for leaf in "abc"] == [False, True, True]


def stopped(a, b):
    scale = lax.stop_gradient(a.std())
    return softmax(a / scale * b) * jax.nn.log_softmax(b)


@slow
def test_only_the_stop_gradient_that_matters_is_named():
    (culprit,) = check_gradients(stopped, X, W).culprits
    assert (culprit.kind, culprit.source, paths(culprit.explains)) == ("stop_gradient", line(stopped, "std"), ["a"])


@slow
def test_rules_come_before_stop_gradients():
    assert named(check_gradients(lambda a, b: halved(b) + stopped(a, b), X, W)) == ["halved", "stop_gradient"]


def _called_back(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@slow
def test_a_rule_whose_function_jax_cannot_differentiate():
    rule = with_rule(_called_back, lambda x, g: g * jnp.cos(x) * jnp.where(x > 5, 2, 1))

    def model(a, b):
        return sum(rule(a + shift) for shift in (0, 7, 1)) * b

    (culprit,) = check_gradients(model, X, W).culprits
    assert (culprit.calls, paths(culprit.explains)) == (3, ["a"])
    assert culprit.failures[0].input > 5


@slow
def test_a_rule_that_closes_over_an_array():
    def model(x):
        mask = jnp.arange(3) + 1.0
        return with_rule(lambda x: x * mask, lambda x, g: -g * mask)(2 * x)

    assert check_gradients(model, X).culprits[0].message == "the rule has the wrong sign"


@slow
def test_custom_gradient_is_named_by_the_callers_function():
    @jax.custom_gradient
    def cube(x):
        return x**3, lambda g: g * x**2

    (culprit,) = check_gradients(lambda x: cube(2 * x), X).culprits
    assert (culprit.name, culprit.defined.rpartition(":")[0]) == ("cube", __file__)


@slow
def test_a_long_loop_is_sampled_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(_visits.Place.__new__, "__defaults__", ((), (), 4))

    def model(x):
        return lax.scan(lambda h, shift: (h + wrong_when_large(x + shift), None), x, 7.0 * (jnp.arange(12) == 4))[0]

    report = check_gradients(model, X)
    assert named(report) == []
    assert "not examined in 8 iterations" in report.notes[-1]


@slow
def test_a_large_call_is_checked_where_it_looks_worst(monkeypatch):
    monkeypatch.setattr(_confirm, "_WHOLE", 0)
    x = np.linspace(-1, 1, 60, dtype=np.float32).reshape(6, 10)
    x[4, 7] = 6
    (own,) = check_gradients(lambda w: wrong_when_large(w * x).sum(), 1.0).culprits[0].failures
    assert (own.index, own.input) == ((4, 7), 6)
    assert (own.actual, own.expected) == pytest.approx((1.1 * np.cos(6), np.cos(6)), 1e-5)


@slow
def test_a_large_model_stops_at_its_culprit_and_lists_each_wrong_leaf(large):
    report = check_gradients(layers, W, X, W)
    assert (named(report), paths(report.failures), report.reference_dtype) == (["halved"], ["a", "b"], None)
    assert "before any finite differences of the whole" in report.notes[0]
    failure = report.failures[1]
    step = 1e-2 * (np.arange(3) == failure.index[0]).astype(np.float32)
    assert failure.expected == pytest.approx(float(layers(W, X + step, W) - layers(W, X - step, W)) / 2e-2, 1e-2)
    assert failure.actual == pytest.approx(float(jax.grad(layers, 1)(W, X, W)[failure.index]), 1e-4)


@slow
@pytest.mark.parametrize(
    "model",
    [
        lambda x: softmax(jax.nn.relu(x * (x > 0))) * jaxops.silu(x),
        lambda x: halved(with_rule(lambda x: x, lambda x, g: 2 * g)(x)),
        lambda x: x + jnp.where(x > 100, halved(x), 0),
        lambda x: jnp.log(x**2 * np.float32([1, 1, 1])) + np.float32([0, -np.inf, 0]),
    ],
    ids=["right", "faults that cancel", "masked fault", "masked logits"],
)
def test_a_large_model_whose_gradient_is_right_gets_the_whole_check(large, model):
    report = check_gradients(model, X)
    assert (report.status, report.reference_dtype) == ("pass", "float64")


@slow
def test_a_large_model_with_a_wrong_forward_half_or_a_stop_gradient(large):
    rule = with_rule(jnp.sin, lambda x, g: g * jnp.cos(x), forward=lambda x: jnp.sin(x) + 0.1)
    assert [failure.check for failure in check_gradients(lambda x: rule(2 * x), X).failures] == ["forward rule"]
    report = check_gradients(stopped, X, W)
    assert (named(report), paths(report.failures)) == (["stop_gradient"], ["a"])


def masked_root(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0)


@slow
def test_a_gradient_that_is_not_finite_has_an_origin():
    report = check_gradients(lambda x, *, shift: (masked_root(x + shift), None), X, has_aux=True, kwargs={"shift": 0.1})
    assert (named(report), report.failures[0].pattern) == ([], "nan")
    assert (report.origin.primitive, report.origin.source) == ("sqrt", line(masked_root, "where"))
    assert str(report).index(report.origin.source) < str(report).index("gradient, x")


@slow
def test_a_value_that_is_not_finite_has_an_origin_unless_it_is_a_mask():
    report = check_gradients(lambda x: jnp.log(x).sum(), X)
    assert (report.status, report.origin.primitive, report.origin.index) == ("inconclusive", "log", (1,))
    report = check_gradients(lambda x: jnp.where(x > 0, halved(x), -jnp.inf), X)
    assert (named(report), report.origin) == (["halved"], None)


@slow
def test_a_large_model_stops_at_a_nan(large):
    report = check_gradients(masked_root, X)
    assert (report.status, report.origin.source) == ("inconclusive", line(masked_root, "where"))


@slow
def test_a_function_that_cannot_be_traced_keeps_its_verdict():
    report = check_gradients(lambda x: halved(x) + masked_root(x) if x[0] > 0 else x, X)
    assert (named(report), report.origin) == ([], None)
    assert "f cannot be traced" in report.notes[-2]


@slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rounding_does_not_convict_the_maximum_of_a_softmax(dtype):
    def model(logits, shift, gain):  # The shift has no gradient but for rounding.
        return (softmax(logits * gain + shift) * jnp.cos(jnp.arange(40)).astype(dtype)).sum()

    options = _run.Options(0, False, 1, "reverse", False, False, False, True, None, 1024, True)
    for logits in np.random.default_rng(0).normal(size=(12, 3, 40)):
        args = [jnp.asarray(x, dtype) for x in (logits, 0.3, 2.0)]
        assert _search.Search(_guard.Model(model, args, "abc", [True] * 3), options, len).before(None) is None


@slow
def test_a_model_too_large_for_finite_differences_is_inconclusive(large, monkeypatch):
    monkeypatch.setattr(_guard, "_memory", lambda: 100)
    report = check_gradients(lambda x: jax.nn.softplus(2 * x), X)
    assert (report.status, report.origin) == ("inconclusive", None)
    assert "pick some with wrt" in report.unresolved[0]
    assert report.covered[0].startswith("1 call of 1 custom rule")
    assert named(check_gradients(lambda x: halved(2 * x), X)) == ["halved"]


@slow
def test_a_rule_made_by_equinox_is_named_by_the_callers_function():
    @eqx.filter_custom_vjp
    def cube(x):
        return x**3

    cube.def_fwd(lambda _, x: (cube(x), x))
    cube.def_bwd(lambda saved, grad, *_: grad * saved**2)
    (culprit,) = check_gradients(lambda x: cube(2 * x), X).culprits
    assert (culprit.name, culprit.defined.rpartition(":")[0], culprit.failures[0].pattern) == (
        "cube",
        __file__,
        "factor",
    )


@jax.custom_vjp
def normalised(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True))


normalised.defvjp(lambda x: (normalised(x), x), lambda x, grad: (grad * lax.rsqrt((x * x).mean(-1, keepdims=True)),))


def transformer(weights, x):
    for query, value, up, down in weights:
        x = x + jax.nn.softmax(x @ query @ x.T) @ x @ value
        x = x + jax.nn.relu(normalised(x) @ up) @ down
    return (x**2).mean()


@slow
def test_a_two_layer_transformer():
    rng = np.random.default_rng(0)
    weights = [list(layer) for layer in rng.normal(0, 0.3, (2, 4, 4, 4)).astype(np.float32)]
    report = check_gradients(transformer, weights, rng.normal(size=(3, 4)), argnums=0)
    (culprit,) = report.culprits
    assert (culprit.name, culprit.source) == ("normalised", line(transformer, "normalised"))
    assert culprit.explains == report.failures
    assert len(report.failures) == 6
    assert "the failure of weights[0][0], weights[0][1] and 4 more\n" in str(report)


@slow
def test_progress_shows_at_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def backward(x, grad):
        time.sleep(0.05)
        return -grad

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(_progress, "_PATIENCE", 0)
    monkeypatch.setattr(_progress, "_PERIOD", 0.01)
    check_gradients(lambda x: with_rule(lambda x: x, backward)(2 * x), X)
    assert "check_gradients [" in sys.stderr.getvalue()
    assert "finite differences of <lambda>" in sys.stderr.getvalue()


@slow
def test_a_rule_that_reads_from_a_ref():
    def model(x):
        ref = jax.new_ref(jnp.zeros(3))
        ref[...] = 2 * x
        return halved(ref[...])

    assert named(check_gradients(model, X)) == ["halved"]


@slow
def test_a_right_rule_that_cannot_run_alone_is_not_blamed_and_hides_no_other():
    def model(x):
        mask = x > 0
        return halved(with_rule(lambda x: x * mask, lambda x, g: g * mask)(x))

    (culprit,) = check_gradients(model, X).culprits
    assert (culprit.name, paths(culprit.explains)) == ("halved", ["x"])


@slow
@pytest.mark.parametrize("whole", [0, 100])
def test_on_an_explicit_mesh(monkeypatch, whole):
    monkeypatch.setattr(_confirm, "_WHOLE", whole)
    size = min(2, jax.device_count())
    mesh = jax.make_mesh((size,), ("i",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:size])
    x = jax.device_put(np.float32([0.3, -1.2, 0.8, 0.5]), jax.NamedSharding(mesh, jax.P("i")))
    (culprit,) = check_gradients(lambda x: halved(2 * x) * x, x).culprits
    assert (culprit.name, paths(culprit.explains)) == ("halved", ["x"])


@slow
def test_the_report_says_that_it_did_not_look_into_a_shard_map():
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])
    report = check_gradients(jax.shard_map(halved, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")), X)
    assert (named(report), report.notes) == ([], ("custom rules inside shard_map were not examined singly",))


@slow
@pytest.mark.parametrize(("dtype", "factor"), [(jnp.bfloat16, 1.05), (jnp.float16, 1.02), (jnp.float32, 1.001)])
def test_a_slightly_wrong_rule_in_each_precision(dtype, factor):
    rule = with_rule(jnp.sin, lambda x, g: (factor * g * jnp.cos(x.astype(jnp.float32))).astype(dtype))
    x = jnp.asarray(np.random.default_rng(0).normal(size=(8, 16)), dtype)
    (culprit,) = check_gradients(lambda x: softmax(rule(jax.nn.softplus(x))), x).culprits
    assert (culprit.kind, paths(culprit.explains)) == ("custom_vjp", ["x"])


@slow
def test_the_only_kernel_of_a_model_is_judged_by_the_models_reference():
    kernel = with_rule(_called_back, lambda x, g: (1.05 * g * jnp.cos(x.astype(jnp.float32))).astype(x.dtype))

    def model(x):
        return 2 * kernel(x)

    x = jnp.linspace(-1, 1, 64, dtype=jnp.bfloat16)
    report = check_gradients(model, x, reference=lambda x: 2 * jnp.sin(x))
    (culprit,) = report.culprits
    assert (culprit.source, culprit.explains) == (line(model, "kernel"), report.failures)
    assert culprit.source in str(report)
