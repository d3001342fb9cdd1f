"""Patterns inside JAX's transforms, and `optimize` under them."""

import functools

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.rewrite.models import arguments, attend, causal, layer, loss, model, normal
from tests.rewrite.support import assert_close, assert_same, findings, replaced

always = functools.partial(jaxops.optimize, always=True)
slow = pytest.mark.slow
BOTH = ["attention", "head"]
policies = jax.checkpoint_policies


def _scanned(x, w, table, y):
    mask = causal(x.shape[1])
    x, _ = lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w, mask), None), x, jnp.stack([w, w.T]) / 4)
    return lax.scan(lambda total, rows: (total + loss(rows[0], table, rows[1]), None), 0.0, (x.mean(-2), y))[0]


WRAPPED = {
    "jit": jax.jit(model),
    "donating jit": jax.jit(model, donate_argnums=1),
    "checkpoint": jax.checkpoint(model),
    "vmap": lambda *a: jax.vmap(model, (0, None, None, 0))(*a).mean(),
    "cond": lambda *a: lax.cond(a[3][0, 0] >= 0, model, lambda x, *_: x.sum(), *a),
    "scan": _scanned,
}


@pytest.mark.parametrize("name", WRAPPED)
def test_patterns_are_found_inside(name):
    assert replaced(WRAPPED[name], *arguments()) == BOTH


@slow
@pytest.mark.parametrize("name", WRAPPED)
def test_they_keep_their_meaning_there(name):
    assert_same(WRAPPED[name], *arguments())


def test_a_constant_mask_stays_one_in_a_body():
    assert findings(_scanned, *arguments())[0].detail == "causal"


@slow
def test_a_while_loop_keeps_its_values_and_tangents():
    def f(x, w):
        mask = causal(x.shape[1])
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w, mask) / 2), (0, x))[1]

    x, w, *_ = arguments()
    assert [(x.replaced, x.detail) for x in findings(f, x, w)] == [(True, "causal")]
    assert_close(*(jax.jit(functools.partial(jax.jvp, g))((x, w), (x, w)) for g in (always(f), f)))


OUTSIDE = {
    "eager": lambda f: jax.grad(f, (0, 1, 2)),
    "examples": lambda f: jax.jit(jax.vmap(jax.grad(f, (1, 2)), (0, None, None, 0))),
    "hessian": lambda f: jax.jit(jax.hessian(f, 1)),
    "reverse twice": lambda f: jax.jit(jax.grad(lambda *a: (jax.grad(f, 2)(*a) ** 2).sum(), (0, 1, 2))),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f), 1)),
    "twice": lambda f: jax.jit(jax.grad(always(f), 1)),
}


@slow
@pytest.mark.parametrize("name", OUTSIDE)
def test_it_composes_with(name):
    assert_close(*(OUTSIDE[name](f)(*arguments()) for f in (always(model), model)))


@slow
def test_the_weights_of_a_mean_have_second_derivatives():
    x, _, table, y = arguments()

    def f(weights, scale):
        rows = -jnp.take_along_axis(jax.nn.log_softmax(scale * x[..., 0, :] @ table), y[..., None], -1)[..., 0]
        return jnp.average(rows, weights=jnp.exp(weights))

    assert_close(*(jax.jit(jax.hessian(g, (0, 1)))(normal(*y.shape), 0.7) for g in (always(f), f)))


def _mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


def _placed(mesh):
    specs = P("data", None, "model"), P(), P(), P("data")
    return jax.device_put(arguments(), tuple(NamedSharding(mesh, spec) for spec in specs))


@slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_shard_map(check_vma):
    def own(x, w, table, y):
        x = x + attend(x @ w, x, x, causal(6) & (y > 1)[:, None, None], -1e4)
        return lax.pmean(loss(lax.psum(x.sum(-2), "model"), table, y), "data")

    specs = P("data", None, "model"), P(), P(), P("data")
    f = jax.shard_map(own, mesh=_mesh(AxisType.Auto), in_specs=specs, out_specs=P(), check_vma=check_vma)
    assert replaced(f, *arguments()) == BOTH
    assert_same(f, *arguments(), tangents=False)


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_stay(kind):
    def f(x, w, table, y):
        x = x + attend(x @ w, x, x, causal(6) & (y > 1)[:, None, None], -1e4)
        logits = x.mean(-2) @ table
        logits = lax.with_sharding_constraint(logits, P("data")) if kind == AxisType.Auto else logits
        return -(jax.nn.one_hot(y, 9) * jax.nn.log_softmax(logits)).sum(-1).mean(), (x, logits.argmax(-1))

    with jax.set_mesh(mesh := _mesh(kind)):
        args = _placed(mesh)
        assert replaced(f, *args) == BOTH
        ours, theirs = (
            jax.jit(jax.value_and_grad(g, (0, 1, 2), has_aux=True))(*args) for g in (always(f, strict=True), f)
        )
    assert_close(ours, theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


def _saved(f, *args):
    """The shapes of what reverse mode keeps, beside the arguments."""
    pullback = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], *args)
    return sorted(x.shape for x in jax.tree.leaves(pullback) if x.shape not in [a.shape for a in args])


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, set()),
        (policies.save_only_these_names("query"), {(7, 2, 4)}),
        (policies.dots_with_no_batch_dims_saveable, {(7, 8)}),
        (policies.dots_saveable, {(7, 8), (7, 2, 4), (2, 7)}),
    ],
)
def test_a_checkpoint_saves_what_it_saved(policy, expected):
    """Where it saved the products of attention, it saves the op's result and statistics."""

    @functools.partial(jax.checkpoint, policy=policy)
    def f(x, w):
        q = jax.ad_checkpoint.checkpoint_name(jnp.tanh(x @ w).reshape(7, 2, 4), "query")
        return jnp.sin(attend(q, q, q)).sum()

    assert set(_saved(always(f), normal(7, 3), normal(3, 8))) == expected


def test_a_custom_rule_stays_and_its_pattern_is_listed():
    @jax.custom_vjp
    def f(x):
        return attend(x, x, x).sum()

    f.defvjp(lambda x: (f(x), x), lambda x, g: (7 * x,))
    x = normal(5, 1, 2)
    ((kind, *_, is_replaced, detail),) = findings(f, x)
    assert (kind, is_replaced) == ("attention", False)
    assert "custom rule" in detail
    np.testing.assert_array_equal(jax.grad(always(f))(x), 7 * x)


def test_effects_keep_their_order_and_dead_ones_run():
    log = []

    def f(x, w, y):
        jax.debug.callback(lambda: log.append("first"), ordered=True)
        total = jax.new_ref(jnp.zeros(()))
        total[...] += (value := loss(x, w, y))
        jax.debug.callback(lambda value: log.append(float(value)), value, ordered=True)
        total[...] *= 2
        return total[...]

    x, _, table, y = arguments()
    assert replaced(f, x[:, :, 0], table, y) == ["head"]
    result = jax.jit(always(f))(x[:, :, 0], table, y)
    jax.effects_barrier()
    assert log == ["first", result / 2]
    np.testing.assert_allclose(result, 2 * loss(x[:, :, 0], table, y), rtol=1e-6)


def test_scores_that_an_effect_reads_stay():
    def f(x):
        weights = jax.nn.softmax(x @ x.T)
        jax.debug.print("{}", weights.max())
        return weights @ x

    assert replaced(f, normal(5, 2)) == []


def test_an_unknown_primitive_or_parameter_is_left_alone():
    primitive = core.Primitive("twice")
    primitive.def_abstract_eval(lambda x: x)
    x = normal(5, 2)
    assert replaced(lambda x: jax.nn.softmax(primitive.bind(x @ x.T)) @ x, x) == []
    assert replaced(lambda x: primitive.bind(jax.nn.softmax(x @ primitive.bind(x).T) @ x), x) == ["attention"]

    def approximate(x):
        e = lax.exp(x @ x.T, accuracy=lax.Tolerance(rtol=0.1))
        return e / e.sum(-1, keepdims=True) @ x

    assert replaced(approximate, x) == []
    algorithm = lax.DotAlgorithmPreset.BF16_BF16_F32_X3
    (found,) = findings(lambda x: jax.nn.softmax(jnp.dot(x, x.T, precision=algorithm)) @ x, x)
    assert "asks for" in found.detail


def test_symbolic_sizes_are_left_alone():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), jnp.float32)
    exported = jax.export.export(jax.jit(always(lambda x: jax.nn.softmax(x @ x.T) @ x)))(x)
    x = normal(5, 2)
    assert_close(exported.call(x), jax.nn.softmax(x @ x.T) @ x)


def test_calls_that_hold_no_pattern_stay_calls():
    def f(x):
        with jax.named_scope("block"):
            return jax.jit(jnp.cos)(attend(x, x, x))

    *_, last = jax.make_jaxpr(always(f))(normal(5, 1, 2)).eqns
    assert (last.primitive.name, str(last.source_info.name_stack)) == ("jit", "block")


def test_a_precision_reaches_the_op():
    def f(x):
        with jax.default_matmul_precision("highest"):
            return attend(x, x, x)

    text = jax.jit(always(f)).lower(normal(5, 1, 2)).as_text()
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0
