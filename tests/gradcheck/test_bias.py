"""Faults that are no larger than half precision's rounding in one run, and right rules that round a lot."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxops
from benchmarks.gradcheck import kernels
from benchmarks.gradcheck.cases import with_rule
from benchmarks.gradcheck.kernels import LAYERS, check, one_row_scaled, pallas, scaled, without_second
from jaxops.gradcheck import assert_gradients, check_gradients

slow = pytest.mark.slow
RMS_NORM, CROSS_ENTROPY, SILU = LAYERS["RMS norm"], LAYERS["cross-entropy"], LAYERS["SiLU"]


def draw(*shape, scale=1.0, dtype=jnp.bfloat16, seed=0):
    return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape), dtype)


def in_its_dtype(f):
    """A kernel pair that does all of its arithmetic in the dtype of its input."""

    def call(body, x, *others):
        def kernel(*refs):
            refs[-1][...] = body(*(ref[...] for ref in refs[:-1]))

        return pl.pallas_call(kernel, jax.eval_shape(body, x, *others), interpret=True)(x, *others)

    return with_rule(partial(call, f), partial(call, lambda x, g: jax.vjp(f, x)[1](g)[0]))


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (1000, {}),
        pytest.param(32_000, {"rtol": 0.005}, marks=slow),
        pytest.param(32_000, {"plain": True}, marks=slow),
        pytest.param(32_000, {"dtype": jnp.float16}, marks=slow),
        pytest.param(64_000, {"dtype": jnp.float32, "scale": 0.02}, marks=slow),
    ],
    ids=str,
)
def test_a_cross_entropy_without_its_softmax_fails(width, options):
    (failure,) = check(CROSS_ENTROPY, width, without_second, **options).failures
    assert failure.actual == 0 != failure.expected


def test_one_percent_fails_and_is_measured():
    (failure,) = check(RMS_NORM, 512, partial(scaled, 0.01), rounds=True).failures
    assert failure.pattern == "factor"
    assert float(failure.message.split()[-1]) == pytest.approx(1.01, abs=1e-3)


def test_a_statistic_that_is_rounded_for_a_whole_row_passes():
    assert check(RMS_NORM, 512, rounds=True).status == "pass"


@slow
@pytest.mark.parametrize("plain", [False, True], ids=["kernel", "plain"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_passes_when_right_and_fails_when_slightly_wrong(name, plain):
    rng = np.random.default_rng([plain, *name.encode()])
    width, seed = int(rng.integers(*LAYERS[name].widths[:2])), int(rng.integers(100))
    run = partial(check, LAYERS[name], width, seed=seed, plain=plain, rounds=not plain)
    assert (report := run()), report
    assert run(partial(scaled, -0.01)).status == "fail"
    assert run(partial(one_row_scaled, 0.01)).failures[0].index[-2] == 1


@slow
@pytest.mark.parametrize("name", ["RMS norm", "layer norm", "softmax"])
def test_a_term_that_shrinks_with_the_width_may_not_be_left_out(name):
    assert check(LAYERS[name], 100_000, without_second).status == "fail"


@slow
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, g: g.at[:, -20:].multiply(1.01),
        lambda x, g: jnp.where(x < 0, 1.01 * g, g),
        lambda x, g: g.at[:, ::2].multiply(1.01).at[:, 1::2].multiply(0.99),
    ],
    ids=["the last tile", "one branch", "errors that cancel"],
)
def test_one_percent_in_a_part_fails(spoil):
    kernel = with_rule(pallas(SILU.f), pallas(lambda x, g: spoil(x, sum(SILU.terms(x, g, kernels.same)))))
    assert check_gradients(kernel, draw(16, 500), reference=SILU.f).status == "fail"


@slow
def test_small_elements_are_judged_by_their_own_size():
    def leaky(slope):
        return with_rule(pallas(reference), pallas(lambda x, g: g * jnp.where(x > 0, 1, slope)))

    reference = partial(jax.nn.leaky_relu, negative_slope=1e-4)
    assert_gradients(leaky(1e-4), draw(2000), reference=reference)
    assert check_gradients(leaky(1.02e-4), draw(2000), reference=reference).failures[0].input < 0


@slow
def test_a_reference_cannot_vouch_for_a_fault_that_it_shares():
    wrong = with_rule(SILU.f, lambda x, g: 1.01 * sum(SILU.terms(x, g, kernels.same)))
    assert check(SILU, 1000, partial(scaled, 0.01), reference=wrong).status == "fail"


@slow
def test_a_numpy_reference_finds_one_percent_but_vouches_only_for_small_inputs():
    def reference(x):
        return np.asarray(x) / (1 + np.exp(-np.asarray(x)))

    assert check(SILU, 16, reference=reference).status == "pass"
    assert check(SILU, 16, partial(scaled, 0.01), reference=reference).status == "fail"
    assert check(SILU, 300, partial(scaled, 0.01), reference=reference).status == "fail"
    assert "JAX can differentiate" in check(SILU, 300, reference=reference).unresolved[0]


@slow
def test_one_percent_fails_between_two_edges_of_the_domain():
    def f(x):
        return jnp.log(x - 1) + jnp.log(1.25 - x)

    def rule(factor):
        return with_rule(pallas(f), pallas(lambda x, g: factor * g * (1 / (x - 1) - 1 / (1.25 - x))))

    x = jnp.linspace(1.03, 1.22, 200).astype(jnp.bfloat16)
    assert check_gradients(rule(1), x, reference=f).status != "fail"
    assert check_gradients(rule(1.01), x, reference=f).status == "fail"


@slow
def test_rtol_accepts_a_known_error():
    assert check(RMS_NORM, 64, partial(scaled, 0.01), rtol=0.02).status == "pass"


@slow
@pytest.mark.parametrize(
    "f",
    [jnp.tanh, jax.nn.silu, jax.nn.softplus, jax.nn.elu, lambda x: jnp.exp(0.3 * x)],
    ids=["tanh", "silu", "softplus", "elu", "a rounded constant"],
)
def test_saturation_and_constants_in_bfloat16_arithmetic_raise_no_alarm(f):
    report = check_gradients(in_its_dtype(f), jnp.linspace(-9, 9, 4096).astype(jnp.bfloat16), reference=f)
    assert report, report


@slow
def test_a_rule_with_coarse_steps_is_not_condemned():
    x = jnp.linspace(-9, 9, 4096).astype(jnp.bfloat16)
    assert check_gradients(in_its_dtype(jax.nn.gelu), x, reference=jax.nn.gelu).status != "fail"


@slow
def test_a_log_sum_exp_that_is_kept_in_bfloat16_passes():
    def rule(x, g):
        total = jax.lax.reduce_precision(jax.nn.logsumexp(x, -1, keepdims=True), 8, 7)
        return g * (jnp.exp(x - total) - kernels.labels(x))

    assert_gradients(with_rule(pallas(CROSS_ENTROPY.f), pallas(rule)), draw(2, 32_000), reference=CROSS_ENTROPY.f)


@slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_kernels_that_come_with_jax_pass(dtype):
    attention, layer_norm, rms_norm = (
        pytest.importorskip(f"jax.experimental.pallas.ops.gpu.{name}", reason="this JAX does not ship the kernel")
        for name in ("attention", "layer_norm", "rms_norm")
    )
    x, weight, bias = draw(2, 4, 1024, dtype=dtype), 1 + draw(1024, scale=0.2, dtype=dtype), draw(1024, dtype=dtype)
    assert_gradients(partial(rms_norm.rms_norm, interpret=True), x, weight, bias, reference=rms_norm.rms_norm_reference)
    kernel = partial(layer_norm.layer_norm, interpret=True)
    assert_gradients(kernel, x, weight, bias, reference=layer_norm.layer_norm_reference)
    qkv = [draw(1, 128, 2, 32, dtype=dtype, seed=seed) for seed in range(3)]
    options = {"segment_ids": None, "sm_scale": 32**-0.5, "causal": True}
    kernel, reference = partial(attention.mha, interpret=True), attention.mha_reference
    assert_gradients(kernel, *qkv, reference=reference, kwargs=options)


@slow
@pytest.mark.parametrize(("width", "reference"), [(512, None), (4096, kernels.rms_norm)], ids=["alone", "reference"])
def test_an_op_in_half_precision_passes(width, reference):
    assert_gradients(jaxops.rms_norm, draw(4, width), reference=reference)
