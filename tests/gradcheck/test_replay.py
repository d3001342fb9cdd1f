"""The function that is measured is the one that the user ran, whatever it holds and whatever JAX's settings are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.scipy import special
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import _slopes, _widen, assert_gradients, check_gradients

X = np.array([0.3, -1.2, 0.8], np.float32)
slow = pytest.mark.slow


def accumulated(x):
    total = jax.new_ref(jnp.zeros_like(x))
    jax.ref.addupdate(total, ..., x**2)
    return total[...] + x


def accumulated_in_a_loop(x):
    total = jax.new_ref(jnp.zeros_like(x))
    jax.lax.fori_loop(0, 2, lambda i, _: jax.ref.addupdate(total, ..., x**2 / 2), None)
    return total[...] + x


def accumulated_in_a_branch(x):
    total = jax.new_ref(jnp.zeros_like(x))
    jax.lax.cond(x[0] < 5, jax.jit(lambda: jax.ref.addupdate(total, ..., x**2)), lambda: None)
    return total[...] + x


@pytest.mark.parametrize(
    "f",
    [accumulated, pytest.param(accumulated_in_a_loop, marks=slow), pytest.param(accumulated_in_a_branch, marks=slow)],
)
def test_effects_are_replayed(f):
    (failure,) = check_gradients(with_rule(f, lambda x, g: g), X).failures
    assert (failure.actual, failure.expected) == (1, pytest.approx(1 + 2 * failure.input))
    assert assert_gradients(f, X).reference_dtype == "float64"


@pytest.mark.parametrize("offset", [0, pytest.param(1e4, marks=slow)])
def test_a_replay_that_loses_part_of_the_function_is_not_trusted(monkeypatch, offset):
    monkeypatch.setattr(_widen, "OBSERVERS", {"addupdate"})
    assert check_gradients(with_rule(lambda x: accumulated(x) + offset, lambda x, g: g), X).status == "fail"


def test_prints_do_not_fire_for_each_difference():
    calls = []

    def f(x):
        jax.debug.callback(calls.append, x)
        return jnp.sin(x)

    assert assert_gradients(f, X).reference_dtype == "float64"
    assert 0 < len(calls) < 10


def float32_only(x):
    if x.dtype != np.float32:
        raise TypeError("float32 only")
    return x


def test_a_primitive_that_refuses_float64_in_forward_mode_alone_is_no_failure():
    tangent = Primitive("tangent_in_float32")
    tangent.def_impl(float32_only)
    tangent.def_abstract_eval(float32_only)
    mlir.register_lowering(tangent, lambda context, x: [x])
    ad.deflinear2(tangent, lambda cotangent, x: [cotangent])
    sin = jax.custom_jvp(jnp.sin)
    sin.defjvps(lambda t, _, x: tangent.bind(t) * jnp.cos(x))
    assert "forward mode" in assert_gradients(sin, X, forward=True).covered


@pytest.mark.slow
def test_an_op_passes_in_forward_mode():
    report = assert_gradients(jaxops.reduce_prod, jnp.array([1.0, 2.0, 3.0]), forward=True)
    assert report.reference_dtype == "float64"


def test_a_value_that_depends_on_the_precision_is_measured_as_given_and_named():
    def sign(x):
        return jnp.where(x[0] + 1e-9 * x[2] > x[0], -1, 1)

    report = assert_gradients(lambda x: sign(x) * jnp.sin(x), X)
    assert report.reference_dtype == "float32"
    assert "output[1] is -0.9320391 in float32 but 0.9320391 in float64" in str(report.notes)
    assert check_gradients(with_rule(lambda x: sign(x) * jnp.sin(x), lambda x, g: -g * jnp.cos(x)), X).status == "fail"


@slow
@pytest.mark.parametrize("f", [lambda a: jnp.linalg.eigh(a + a.T), jnp.linalg.svd], ids=["eigh", "svd"])
def test_the_signs_of_eigenvectors_raise_no_false_alarm(f):
    for seed in range(12):
        report = check_gradients(f, np.random.default_rng(seed).normal(size=(5, 5)))
        assert report.status != "fail", report
        assert report.reference_dtype == "float64" or "in float32 but" in " ".join(report.notes + report.unresolved)


@slow
@pytest.mark.parametrize(
    ("f", "args", "order"),
    [
        (optax.sigmoid_binary_cross_entropy, ([0.5, -1, 2], [1, 0, 1]), 1),
        (jnp.tanh, (X,), 2),
        (jnp.quantile, (X, [0.3, 0.6]), 1),
        (jnp.linalg.svdvals, (np.outer(X, X) + np.eye(3),), 1),
    ],
    ids=["cross entropy", "tanh", "quantile", "svdvals"],
)
def test_probes_raise_no_alarm_at_exact_cancellations_or_singular_matrices(f, args, order):
    assert_gradients(f, *map(np.float32, args), probe=True, order=order)


@slow
@pytest.mark.parametrize("seed", range(6))
def test_what_cancellation_leaves_of_a_gradient_of_zero_is_no_fault(seed):
    assert_gradients(optax.sigmoid_binary_cross_entropy, 0 * X, 0 * X, seed=seed)
    x = np.full((4, 3), 1.2542771, np.float32)
    assert_gradients(lambda x, y: jaxops.pairwise_distances(x, y, metric="cosine"), x, x[:3], forward=True, seed=seed)


@slow
@pytest.mark.parametrize("f", [jnp.linalg.qr, jnp.linalg.eigh, jnp.linalg.svd], ids=lambda f: f.__name__)
def test_a_factor_that_jumps_at_a_singular_matrix_is_inconclusive(f):
    assert check_gradients(f, np.full((3, 3), 1.5365)).status == "inconclusive"


@slow
@pytest.mark.parametrize(
    ("f", "args"),
    [
        (jnp.linalg.cond, (2.28 * np.outer([1, -1, 1], [1, -1, 1]) + np.diag([0, 0, 1]),)),
        (lambda x, y: jnp.setdiff1d(x, y, size=3), ([0, 0, -0.77], [0, 0.4, 0])),
        (special.hyp2f1, (2.2869666, 2.213958, 2.2874176, 0.1266)),
    ],
    ids=["a value that is all rounding", "a jump beside a tie", "a series that stops at float32's precision"],
)
def test_a_slope_that_no_rule_could_match_is_inconclusive(f, args):
    assert check_gradients(f, *map(np.float32, args)).status == "inconclusive"


def test_the_rounding_of_a_tiny_step_counts_as_error_though_no_noise_is_seen(monkeypatch):
    monkeypatch.setattr(_slopes.Site, "noise", property(lambda site: np.full(site.value.size, 1e-16)))
    assert_gradients(jnp.arcsin, np.float32(0.9999996))


def test_a_batched_evaluation_that_is_miscompiled_is_not_trusted(monkeypatch):
    """XLA does that to the gradient of `jnp.polydiv` in JAX 0.10.2."""
    right = jax.lax.map
    monkeypatch.setattr(jax.lax, "map", lambda f, rows: [2 * y for y in right(f, rows)])
    assert assert_gradients(jnp.sin, X).reference_dtype == "float64"
    assert check_gradients(with_rule(jnp.sin, lambda x, g: 2 * g * jnp.cos(x)), X, float64=False).status == "fail"


@slow
def test_rounding_that_ties_keep_constant_is_no_fault():
    def alphas(logits):
        return optax.ctc_loss_with_forward_probs(logits, np.zeros((1, 3)), np.array([[1, 2]]), np.zeros((1, 2)))

    for seed in range(4):
        assert_gradients(alphas, np.float32([[[-1, 0, -1], [0, 0, 0], [0, 1, -1]]]), seed=seed)


@pytest.mark.parametrize(
    ("kind", "enter"),
    [
        (AxisType.Explicit, True),
        pytest.param(AxisType.Explicit, False, marks=slow),
        pytest.param(AxisType.Auto, False, marks=slow),
    ],
)
def test_arguments_keep_their_shardings(kind, enter):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    x, w, bias = (jax.device_put(np.float32([0.3, -1.2, 0.8, 2]) + i, NamedSharding(mesh, P("d"))) for i in range(3))

    def sharded(sin):
        def body(x, w, bias):
            return sin(x) * jax.lax.psum(w.sum(), "d") + bias

        return lambda x, w: jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x, w, bias)

    with jax.set_mesh(mesh if enter else None):
        report = assert_gradients(sharded(jnp.sin), x, w, forward=True, jit=True, vmap=True)
        (failure,) = check_gradients(sharded(with_rule(jnp.sin, lambda x, g: 1.001 * g * jnp.cos(x))), x, w).failures
    assert report.reference_dtype == "float64"
    assert (failure.path, failure.pattern) == ("x", "factor")


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.debug_key_reuse(True),
        pytest.param(lambda: jax.numpy_dtype_promotion("strict"), marks=slow),
        pytest.param(lambda: jax.numpy_rank_promotion("raise"), marks=slow),
        pytest.param(lambda: jax.checking_leaks(), marks=slow),
        pytest.param(lambda: jax.disable_jit(), marks=slow),
    ],
    ids=["transfers", "key reuse", "dtype promotion", "rank promotion", "leaks", "no jit"],
)
def test_settings_do_not_change_the_verdict(setting):
    def noisy(sin):
        return lambda x, key: sin(x) * jax.random.normal(key, x.shape)

    x, key = jnp.asarray(X), jax.random.key(0)
    with setting():
        report = assert_gradients(noisy(jnp.sin), x, key, forward=True)
        (failure,) = check_gradients(noisy(with_rule(jnp.sin, lambda x, g: g * jnp.cos(x) / 2)), x, key).failures
    assert (report.reference_dtype, failure.pattern) == ("float64", "factor")
