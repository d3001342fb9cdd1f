"""The layers of five real models, written with the ops, beside their plain PyTorch forms in Hugging Face transformers.

Each layer is a function of the original's parameters, under their own names. `docs/migrating.md` gives the same calls.
"""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

pytestmark = pytest.mark.slow

# The length spans several chunks on both sides, and ends inside one. Sizes differ, so that no two axes can be swapped.
BATCH, LENGTH, WIDTH = 2, 150, 24
GROUPS, HEADS, KEY, VALUE, RANK = 3, 6, 5, 8, 7
EXPERTS, TOP = 7, 2
EPS = 1e-5


def _dense(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _heads(x, count):
    return x.reshape(*x.shape[:2], count, -1)


def _flat(x):
    return x.reshape(*x.shape[:2], -1)


def _unit(x):
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _conv(w, x, initial, ids):
    kernel = w["conv1d.weight"][:, 0].T
    x, final = jaxops.causal_conv(x, kernel, w.get("conv1d.bias"), initial=initial, segment_ids=ids)
    return jaxops.silu(x), final


def mamba(w, x, taps=None, state=None, ids=None):
    x, gate = jnp.split(_dense(w, "in_proj", x), 2, -1)
    x, taps = _conv(w, x, taps, ids)
    dt, b, c = jnp.split(_dense(w, "x_proj", x), [RANK, RANK + KEY], -1)
    dt = jaxops.softplus(_dense(w, "dt_proj", dt))
    y, state = jaxops.selective_scan(x, dt, -jnp.exp(w["A_log"]), b, c, initial=state, segment_ids=ids)
    return _dense(w, "out_proj", (y + w["D"] * x) * jaxops.silu(gate)), taps, state


def mamba2(w, x, taps=None, state=None, ids=None):
    gate, x, dt = jnp.split(_dense(w, "in_proj", x), [HEADS * VALUE, 2 * (HEADS * VALUE + GROUPS * KEY)], -1)
    x, taps = _conv(w, x, taps, ids)
    x, b, c = jnp.split(x, [HEADS * VALUE, HEADS * VALUE + GROUPS * KEY], -1)
    x, b, c, dt = _heads(x, HEADS), _heads(b, GROUPS), _heads(c, GROUPS), jaxops.softplus(dt + w["dt_bias"])
    log_decay = -jnp.exp(w["A_log"]) * dt
    y, state = jaxops.linear_attention(c, b, dt[..., None] * x, log_decay, scale=1, initial=state, segment_ids=ids)
    y = _flat(y + w["D"][:, None] * x) * jaxops.silu(gate)
    return _dense(w, "out_proj", w["norm.weight"] * _flat(jaxops.rms_norm(_heads(y, GROUPS), eps=EPS))), taps, state


def qwen3_next(w, x, taps=None, state=None, ids=None):
    """Its projections lay the features out group by group."""
    cuts = [KEY, 2 * KEY, 2 * KEY + HEADS // GROUPS * VALUE]
    *qkv, gate = map(_flat, jnp.split(_heads(_dense(w, "in_proj_qkvz", x), GROUPS), cuts, -1))
    b, a = map(_flat, jnp.split(_heads(_dense(w, "in_proj_ba", x), GROUPS), 2, -1))
    qkv, taps = _conv(w, jnp.concatenate(qkv, -1), taps, ids)
    q, k, v = map(_heads, jnp.split(qkv, [GROUPS * KEY, 2 * GROUPS * KEY], -1), (GROUPS, GROUPS, HEADS))
    beta, g = jax.nn.sigmoid(b), -jnp.exp(w["A_log"]) * jaxops.softplus(a + w["dt_bias"])
    y, state = jaxops.delta_rule(_unit(q), _unit(k), v, beta, g, initial=state, segment_ids=ids)
    return _dense(w, "out_proj", _flat(jaxops.rms_norm(y, w["norm.weight"], eps=EPS)) * jaxops.silu(gate)), taps, state


def kimi_linear(w, x, taps=None, state=None, ids=None):
    qkv, taps = _conv(w, jnp.concatenate([_dense(w, f"{name}_proj", x) for name in "qkv"], -1), taps, ids)
    q, k, v = jnp.split(_heads(qkv, 3 * HEADS), 3, 2)
    dt = _dense(w, "forget_gate.f_b_proj", _dense(w, "forget_gate.f_a_proj", x)) + w["forget_gate.dt_bias"]
    g = -jnp.exp(w["forget_gate.A_log"]) * _heads(jaxops.softplus(dt), HEADS)
    beta, gate = jax.nn.sigmoid(_dense(w, "b_proj", x)), _dense(w, "g_b_proj", _dense(w, "g_a_proj", x))
    y, state = jaxops.delta_rule(_unit(q), _unit(k), v, beta, g, initial=state, segment_ids=ids)
    y = _flat(jaxops.rms_norm(y, w["o_norm.weight"], eps=EPS)) * jax.nn.sigmoid(gate)
    return _dense(w, "o_proj", y), taps, state


def _route(w, x):
    scores, experts = jax.lax.top_k(_dense(w, "gate", x), TOP)
    return experts, jaxops.softmax(scores)


def mixtral(w, x):
    gate, up = jnp.split(w["experts.gate_up_proj"].mT, 2, -1)
    return jaxops.mixture_of_experts(x, *_route(w, x), gate, up, w["experts.down_proj"].mT)


def mixtral_by_groups(w, x):
    experts, weights = _route(w, x)
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=EXPERTS)
    rows = x.reshape(-1, WIDTH)[order // TOP]
    gate, up = jnp.split(jaxops.grouped_matmul(rows, w["experts.gate_up_proj"].mT, sizes), 2, -1)
    rows = jaxops.grouped_matmul(jaxops.silu(gate) * up, w["experts.down_proj"].mT, sizes)
    return (weights[..., None] * rows[jnp.argsort(order).reshape(experts.shape)]).sum(-2)


# For each mixer, the name of the original's class and its configuration.
MIXERS = {
    mamba: ("MambaMixer", {"state_size": KEY, "time_step_rank": RANK}),
    mamba2: (
        "Mamba2Mixer",
        {"n_groups": GROUPS, "num_heads": HEADS, "state_size": KEY, "head_dim": VALUE, "chunk_size": 64},
    ),
    qwen3_next: (
        "Qwen3NextGatedDeltaNet",
        {"linear_num_key_heads": GROUPS, "linear_num_value_heads": HEADS, "rms_norm_eps": EPS}
        | {"linear_key_head_dim": KEY, "linear_value_head_dim": VALUE},
    ),
    kimi_linear: ("KimiLinearDeltaAttention", {"linear_num_heads": HEADS, "linear_head_dim": VALUE}),
}
each_mixer = pytest.mark.parametrize("mixer", MIXERS, ids=lambda mixer: mixer.__name__)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", minversion="5.27")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with jax.default_matmul_precision("highest"):
        yield torch


def _source(model):
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def _randomised(module):
    """Its parameters, in NumPy. The rates of decay are spread, so that some heads remember across several chunks."""
    rng, weights = np.random.default_rng(0), {}
    for name, parameter in module.eval().named_parameters():
        shape, values = parameter.shape, parameter.detach().numpy()
        values[...] = rng.standard_normal(shape) / (shape[-1] ** 0.5 if len(shape) > 1 else 1)
        if name.endswith("A_log"):
            values[...] = np.linspace(-5, 1, values.size).reshape(shape)
        weights[name] = values
    return weights


def _original(transformers, mixer):
    """The module, its configuration and its parameters."""
    name, options = MIXERS[mixer]
    config = transformers.AutoConfig.for_model(mixer.__name__, hidden_size=WIDTH, num_hidden_layers=1, **options)
    module = getattr(_source(mixer.__name__), name)(config, layer_idx=0)
    return module, config, _randomised(module)


def _assert_close(ours, theirs, name):
    theirs = theirs.detach().numpy()
    assert np.isfinite(theirs).all(), name
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max(), err_msg=name, strict=True)


def _assert_same_layer(torch, layer, weights, module, real=1, **options):
    """The outputs at the `real` steps, and the gradients that they give the input and every parameter."""
    x, grad = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True), torch.randn(BATCH, LENGTH, WIDTH) * real
    expected = module(x, **options)
    expected.backward(grad)

    @jax.jit
    def ours(weights, x, grad):
        y, pullback = jax.vjp(layer, weights, x)
        return y, *pullback(grad)

    y, of_weights, of_x = ours(weights, x.detach().numpy(), grad.numpy())
    _assert_close(y * np.float32(np.asarray(real)), expected * real, "the output")
    _assert_close(of_x, x.grad, "the input's gradient")
    for name, parameter in module.named_parameters():
        _assert_close(of_weights[name], parameter.grad, name)


@each_mixer
def test_a_mixer_has_the_values_and_gradients_of_the_original(torch, transformers, mixer):
    module, _, weights = _original(transformers, mixer)
    _assert_same_layer(torch, lambda w, x: mixer(w, x)[0], weights, module)


@each_mixer
def test_negative_ids_do_what_a_mask_of_padding_on_the_left_does(torch, transformers, mixer):
    module, _, weights = _original(transformers, mixer)
    mask = (torch.arange(LENGTH) >= torch.tensor([[2], [70]])).long()
    layer = partial(mixer, ids=mask.numpy() - 1)
    _assert_same_layer(torch, lambda w, x: layer(w, x)[0], weights, module, mask[..., None], attention_mask=mask)


@each_mixer
def test_the_states_are_those_of_the_cache_after_a_prompt_and_after_each_token(torch, transformers, mixer):
    module, config, weights = _original(transformers, mixer)
    cache, step, taps, state = transformers.DynamicCache(config=config), jax.jit(mixer), None, None
    for x in torch.randn(BATCH, LENGTH, WIDTH).split([LENGTH - 3, 1, 1, 1], 1):
        with torch.no_grad():
            expected = module(x, cache)
        y, taps, state = step(weights, x.numpy(), taps, state)
        _assert_close(y, expected, "the output")
        _assert_close(taps, cache.get_conv_state(0)[..., 1:].mT, "the convolution's state")
        _assert_close(state.mT if mixer is mamba2 else state, cache.get_recurrent_state(0), "the recurrent state")


@pytest.mark.parametrize("log_decay", [-1e9, -np.inf])
@pytest.mark.parametrize(
    ("model", "recurrence", "features"),
    [("qwen3_next", "torch_recurrent_gated_delta_rule", ()), ("kimi_linear", "recurrent_kimi_delta_attention", (KEY,))],
    ids=["qwen3_next", "kimi_linear"],
)
def test_a_step_that_forgets_all_gives_what_their_recurrence_does(
    torch, transformers, model, recurrence, features, log_decay
):
    """Their chunked forms lose the other decays of that step's chunk."""
    q, k = torch.nn.functional.normalize(torch.randn(2, BATCH, LENGTH, HEADS, KEY), dim=-1)
    v, beta = torch.randn(BATCH, LENGTH, HEADS, VALUE), torch.rand(BATCH, LENGTH, HEADS)
    g = -torch.rand(BATCH, LENGTH, HEADS, *features)
    g[:, 70] = log_decay
    expected, _ = getattr(_source(model), recurrence)(q, k, v, g, beta, initial_state=None, output_final_state=False)
    _assert_close(jaxops.delta_rule(*(x.numpy() for x in (q, k, v, beta, g)))[0], expected, "the output")


@pytest.mark.parametrize("layer", [mixtral, mixtral_by_groups], ids=lambda layer: layer.__name__)
def test_routed_experts_have_the_values_and_gradients_of_the_original(torch, transformers, layer):
    sizes = {"intermediate_size": 20, "num_local_experts": EXPERTS, "num_experts_per_tok": TOP}
    module = _source("mixtral").MixtralSparseMoeBlock(transformers.MixtralConfig(hidden_size=WIDTH, **sizes))
    _assert_same_layer(torch, layer, _randomised(module), module)
