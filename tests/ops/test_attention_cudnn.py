"""What attention does around cuDNN. A stand-in for the kernel gives rubbish wherever that promises nothing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

import jaxops
from jaxops._numerics import cudnn
from jaxops.ops import _cudnn
from tests.ops.support import TOLERANCE, assert_close, mesh, pulled, run, summed

attend = jaxops.dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)
LENGTH = 10
LENGTHS = {"query_seq_lengths": np.int32([10, 0, 7, 9]), "key_value_seq_lengths": np.int32([4, 5, 0, 12])}
MASK = (np.random.default_rng(0).random((4, 1, LENGTH, LENGTH)) < 0.3) & (np.arange(LENGTH) != 2)[:, None]


def _kernel(scale, is_causal, window):
    """It saves what JAX saves for cuDNN, and rounds where cuDNN rounds."""

    def scores_of(q, k, bias, lengths):
        t, s = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        seen = (s <= t if is_causal else True) & (True if window is None else s >= t - window[0])
        for places, n in zip((t, s), lengths, strict=False):
            seen = seen & (places < n[:, None, None, None])
        scores = jnp.einsum("btnh,bsnh->bnts", q.astype("f4"), spread(k, q)) * scale
        return jnp.where(seen, scores if bias is None else scores + bias, -inf)

    def spread(x, q):
        return x.astype("f4").repeat(q.shape[2] // x.shape[2], 2)

    def spoil(x, arrays, lengths, n):
        """Finite rubbish for a number that is not finite, or a length of 0. NaN in the padding."""
        broken = sum((~jnp.isfinite(y)).sum() for y in arrays if y is not None) + sum((y < 1).sum() for y in lengths)
        x = jnp.where(jnp.arange(x.shape[1])[:, None, None] < lengths[n][:, None, None, None], x, nan) if lengths else x
        return jnp.where(broken > 0, 777, x).astype(arrays[0].dtype)

    def forward(q, k, v, bias, lengths):
        scores = scores_of(q, k, bias, lengths)
        logsumexp = jax.nn.logsumexp(scores, -1)
        out = jnp.einsum("bnts,bsnh->btnh", jnp.exp(scores - logsumexp[..., None]), spread(v, q))
        out = spoil(jnp.where(logsumexp.mT[..., None] < -3e4, nan, out), (q, k, v, bias), lengths, 0)
        return out, (q, k, v, bias, lengths, logsumexp, out)

    def backward(saved, grad):
        q, k, v, bias, lengths, logsumexp, out = saved
        weights, grad = jnp.exp(scores_of(q, k, bias, lengths) - logsumexp[..., None]), grad.astype("f4")
        if lengths:
            weights = jnp.where(jnp.arange(q.shape[1])[:, None] < lengths[0][:, None, None, None], weights, 0)
        excess = jnp.einsum("btnh,bsnh->bnts", grad, spread(v, q)) - (grad * out).sum(-1).mT[..., None]
        slopes = (weights * excess).astype(q.dtype).astype("f4")
        of_q = jnp.einsum("bnts,bsnh->btnh", slopes, spread(k, q)) * scale
        of_k, of_v = (
            jnp.einsum("bnts,btnh->bsnh", a, b).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
            for a, b in ((slopes * scale, q.astype("f4")), (weights, grad))
        )
        found = (spoil(x, (q, k, v, bias), lengths, n) for x, n in ((of_q, 0), (of_k, 1), (of_v, 1)))
        if bias is not None:
            bias = slopes.sum([axis for axis in (0, 1) if bias.shape[axis] == 1], keepdims=True).astype(bias.dtype)
        return *found, bias, None

    kernel = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    kernel.defvjp(forward, backward)
    return kernel


@pytest.fixture
def calls(monkeypatch):
    """Puts the stand-in in place, on this platform, and lists the shapes of the queries that it gets."""
    real, calls = jax.nn.dot_product_attention, []

    def stand_in(q, k, v, bias, *, mask, implementation, scale=1, is_causal=False, local_window_size=None, **lengths):
        assert implementation == "cudnn"
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0  # JAX refuses others under a gradient, even without a bias
        assert all(x is None or x.shape[2:] == (q.shape[1], k.shape[1]) for x in (bias, mask))
        assert local_window_size is None or (is_causal and bias is None and mask is None)
        calls.extend([q.shape] * (q.shape[1] > 2))
        if mask is not None:
            fill = jnp.where(mask, 0, -(2.0**15 if q.dtype == "float16" else 2.0**41)).astype(q.dtype)
            bias = fill if bias is None else bias + fill
        return _kernel(scale, is_causal, local_window_size)(q, k, v, bias, jax.tree.leaves(list(lengths.values())))

    def dispatch(*arrays, **options):
        return (stand_in if "implementation" in options else real)(*arrays, **options)

    platform = getattr(jax.default_device.value, "platform", jax.default_backend())
    here = {"gpu": "cuda"}.get(platform, platform)
    monkeypatch.setattr(jax.nn, "dot_product_attention", dispatch)
    monkeypatch.setattr(_cudnn, "_CUDNN", _cudnn._CUDNN._replace(platform=here))
    return calls


def _arrays(dtype="bfloat16", keys=LENGTH, key_heads=2, batch=(4,), queries=LENGTH, features=8):
    shapes = [(*batch, queries, 4, features), *[(*batch, keys, key_heads, features)] * 2]
    return [x.astype(jnp.dtype(dtype)) for x in map(np.random.default_rng(0).standard_normal, shapes)]


def _assert_like_the_tiles(found, expected):
    for i, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, TOLERANCE[pair[0].dtype.name], f"result {i}")


CASES = {
    "causal": ({}, {"is_causal": True}),
    "window and lengths": ({}, {"is_causal": True, "local_window_size": 2, **LENGTHS}),
    "plain": ({"keys": 13, "key_heads": 4, "batch": (2, 2)}, {"scale": 0.3}),
    "window": ({"key_heads": 1}, {"local_window_size": (3, 0)}),
    "lengths": ({"keys": 13}, LENGTHS),
    "causal and key lengths": ({}, {"is_causal": True, "key_value_seq_lengths": np.int32([3, 0, 10, 6])}),
    "more keys": ({"keys": 14}, {"is_causal": True, "implementation": "cudnn"}),
    "more queries": ({"keys": 6}, {"is_causal": True, "local_window_size": 1, "implementation": "cudnn"}),
    "mask": ({}, {"mask": MASK, "local_window_size": (5, 0), **LENGTHS}),
    "causal and a mask of keys": ({}, {"mask": MASK[:, :, :1], "is_causal": True}),
    "bias": ({}, {"mask": MASK}),
    "odd": ({"queries": 9, "keys": 9}, {"is_causal": True}),
    "odd queries and a mask": ({"queries": 9}, {"mask": MASK[:, :, :1]}),
    "odd keys and a bias": ({"queries": 11, "keys": 9}, {}),
    "bias alone": ({"batch": (2, 2)}, {"is_causal": True}),
}


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16")])
@pytest.mark.parametrize("case", [*list(CASES)[1:2], *map(slow, [*list(CASES)[:1], *list(CASES)[2:]])])
def test_it_gives_what_the_tiles_give_wherever_nan_and_infinity_stand(calls, case, dtype):
    shapes, options = CASES[case]
    rng, arrays = np.random.default_rng(1), _arrays(dtype, **shapes)
    if "bias" in case:
        shape = 4, 1, arrays[1].shape[-3]
        bias = np.where(rng.random(shape) < 0.2, -inf, rng.standard_normal(shape))
        arrays.append(bias.astype(jnp.dtype(dtype)))
    forms = [partial(attend, **options | how) for how in ({}, {"implementation": "xla"})]
    both = jax.jit(lambda *arrays: [pulled(form, *arrays) for form in forms])
    for count in (0, *[1] * 8, *[3] * 8):
        dirty = [x.copy() for x in arrays]
        for x in dirty[: 3 if count < 3 else None]:
            x.flat[rng.integers(0, x.size, count)] = rng.choice([nan, inf, -inf], count)
        _assert_like_the_tiles(*both(*dirty))
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_key_at_the_lowest_bias_still_outweighs_a_hidden_one(calls, dtype):
    bias = np.where(np.arange(LENGTH) == 0, jnp.finfo(dtype).min, 0).astype(jnp.dtype(dtype))
    q, k, v = _arrays(dtype, key_heads=4, batch=())
    out = attend(q, k, v, bias, np.arange(LENGTH) == 0, implementation="cudnn")
    np.testing.assert_array_equal(out, np.broadcast_to(v[0], v.shape))
    assert calls


@pytest.mark.slow
def test_an_offset_of_the_keys_costs_no_more_digits_than_in_jax_nn(calls):
    arrays = [(x + offset).astype(x.dtype) for x, offset in zip(_arrays(queries=12), (0, -30, 30), strict=True)]
    exact = run(partial(pulled, jax.nn.dot_product_attention), *(np.float32(x) for x in arrays))
    ours, theirs = (
        np.array(
            [np.linalg.norm(np.float32(x) - y) for x, y in zip(run(partial(pulled, f), *arrays), exact, strict=True)]
        )
        for f in (attend, jax.nn.dot_product_attention)
    )
    assert calls
    assert (ours < 3 * theirs).all(), ours / theirs
    keys, values = (np.broadcast_to(np.array(x, jnp.bfloat16)[:, None, None], (2, 1, 8)) for x in ([8, 8], [256, 258]))
    assert not summed(attend, np.zeros((8, 1, 8), jnp.bfloat16), keys, values)[1].any()


def _takes_cudnn(calls, function, *arrays):
    calls.clear()
    jax.eval_shape(function, *arrays)
    return bool(calls)


def test_which_calls_take_it_by_default(calls):
    arrays = _arrays(queries=18, keys=18)
    for function in (attend, jaxops.flax_attention):
        for options in ({"is_causal": True}, {"mask": np.ones(18, bool)}, {"bias": np.ones(18, jnp.bfloat16)}):
            assert _takes_cudnn(calls, partial(function, **options), *arrays), options
        for options in ({"implementation": "xla"}, {"bias": np.ones(18, "f4")}, {"precision": "highest"}):
            assert not _takes_cudnn(calls, partial(function, **options), *arrays), options


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "mask", "expected"),
    [
        (8192, (2, 1, 1, 8192), True),
        (8194, (2, 1, 1, 8194), False),
        (8194, (2, 1, 8194, 8194), True),
        (4096, (1, 4, 1, 4096), True),
        (4096, (2, 4, 1, 4096), False),
    ],
)
def test_by_default_a_mask_is_broadcast_only_in_proportion_to_the_inputs(calls, length, mask, expected):
    x = jax.ShapeDtypeStruct((2, length, 4, 128), jnp.bfloat16)
    assert _takes_cudnn(calls, attend, x, x, x, None, jax.ShapeDtypeStruct(mask, bool)) == expected


@pytest.mark.slow
def test_other_calls_take_the_tiles_without_an_error(calls):
    q, k, v = arrays = _arrays(queries=20, keys=20)
    for options in [
        {"bias": np.zeros(20, np.float32), "implementation": "cudnn"},
        {"precision": "highest", "implementation": "cudnn"},
        {"scale": -1},
        {"local_window_size": 2},
        {"logit_cap": 5},
        {"return_residual": True},
        {"segment_ids": np.zeros((4, 20), int)},
        {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
        {"dropout_mask": np.ones(20, bool)},
        {"dropout_mask": lambda b, h, q, k: q != k},
    ]:
        assert not _takes_cudnn(calls, partial(attend, **options), *arrays), options
    for others in (_arrays(features=20), _arrays("float32"), _arrays(queries=1), (q, k, v[..., :4])):
        assert not _takes_cudnn(calls, attend, *others)
    assert not _takes_cudnn(calls, lambda scale: attend(*arrays, scale=scale), 0.5)
    with jax.default_matmul_precision("highest"):
        assert not _takes_cudnn(calls, attend, *arrays)
    assert _takes_cudnn(calls, partial(jaxops.flax_attention, dtype="bfloat16"), *_arrays("float32"))


def test_asked_for_past_its_limits_it_names_the_limit(calls):
    q, k, v = arrays = _arrays(queries=197, keys=197, batch=(1,))
    for given, options, need in [
        (_arrays(features=20), {}, "heads whose size is a multiple of 8, got 20"),
        ((q, k, v[..., :4]), {}, "values of the keys' size 8, got 4"),
        (arrays, {"logit_cap": 1}, "no logit_cap"),
        (arrays, {"local_window_size": 2}, "a window that ends at the query"),
    ]:
        with pytest.raises(ValueError, match=f"dot_product_attention: implementation 'cudnn' needs {need}"):
            attend(*given, implementation="cudnn", **options)
    with pytest.raises(ValueError, match="'cudnn' needs a vmap to map all of query, key, value, got only query"):
        jax.vmap(lambda q: attend(q, k, v, implementation="cudnn"))(q[None])


def test_without_cudnn_it_takes_the_tiles_or_says_what_is_missing(monkeypatch):
    def missing(*arrays, **options):
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(jax.nn, "dot_product_attention", missing)
    arrays = _arrays(queries=22)
    assert "cudnn" not in jax.jit(attend).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(ValueError, match=r"flax_attention: .* needs an NVIDIA GPU .* cuDNN is not detected"):
        jaxops.flax_attention(*arrays, implementation="cudnn")


def test_a_gpu_before_ampere_is_refused_and_one_before_hopper_gets_no_mask(calls, monkeypatch):
    card = type("Card", (), {"platform": "gpu", "compute_capability": "7.5", "device_kind": "Tesla T4"})
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert cudnn.refusal(8) == "Tesla T4 is older than Ampere"
    for card.compute_capability, keys, expected in [("8.0", 24, False), ("10.0", 26, True)]:
        assert cudnn.refusal(8) is None
        assert _takes_cudnn(calls, partial(attend, mask=True), *_arrays(keys=keys)) == expected


def _gradient(function):
    return jax.grad(lambda *arrays: jnp.sin(function(*arrays).astype("f4")).sum(), (0, 1, 2))


def _exported(function):
    return lambda *arrays: jax.export.export(jax.jit(_gradient(function)))(*arrays).call(*arrays)


TRANSFORMS = {
    "value": lambda f: lambda *arrays: [f(*arrays), jax.vmap(f)(*arrays)],
    "vmap": lambda f: _gradient(jax.vmap(f)),
    "vmap over the query": lambda f: lambda q, k, v: _gradient(jax.vmap(f, (0, None, None)))(q, k[0], v[0]),
    "vmap of the gradient": lambda f: jax.vmap(_gradient(f)),
    "that over the query": lambda f: lambda q, k, v: jax.vmap(_gradient(f), (0, None, None))(q, k[0], v[0]),
    "tangent": lambda f: lambda *arrays: jax.jvp(f, arrays, arrays),
    "second derivative": lambda f: _gradient(lambda *arrays: _gradient(f)(*arrays)[0] / 8),
    "checkpoint": lambda f: _gradient(jax.checkpoint(f, policy=jaxops.products_saveable)),
    "export": _exported,
}


@pytest.mark.slow
@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transforms(name):
    def call(q, k, v, **options):
        return attend(q, k, v, is_causal=True, key_value_seq_lengths=np.full(q.shape[:-3], 9), **options)

    forms = call, partial(call, implementation="xla")
    _assert_like_the_tiles(*(run(TRANSFORMS[name](form), *_arrays()) for form in forms))


@pytest.mark.slow
@pytest.mark.usefixtures("calls")
def test_the_forward_kernel_runs_once_under_a_scan():
    def loss(x):
        return jax.lax.scan(lambda x, _: (attend(x, x, x), None), x, length=2)[0].sum()

    program = jax.jit(jax.grad(loss)).lower(jnp.ones((1, LENGTH, 2, 8), jnp.bfloat16)).as_text()
    assert program.count("stablehlo.log ") == 1  # the stand-in's log-sum-exp


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize(
    ("of_queries", "of_keys", "local"),
    [
        (P(("x", "y")), P(("x", "y")), (1, LENGTH, 4, 8)),
        (P("x", None, "y"), P("x", None, "y"), (2, LENGTH, 2, 8)),
        (P("x", "y"), P("x", "y"), (2, LENGTH, 2, 8)),
        (P(None, None, ("x", "y")), P(), (2, LENGTH, 2, 8)),
    ],
    ids=["batch", "heads", "sequence", "more devices than key heads"],
)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.usefixtures("repeatable")
def test_each_device_runs_it_on_a_part_of_the_batch_and_the_heads(calls, of_queries, of_keys, local, axis_type, biased):
    """The lengths and the bias are not sharded, and JAX's own rule would hand every device the first of them."""
    arrays = [*_arrays(), *[np.random.default_rng(2).standard_normal((4, 1, LENGTH)).astype(jnp.bfloat16)] * biased]

    def step(implementation, *arrays):
        function = partial(attend, is_causal=True, implementation=implementation, **LENGTHS)
        return jax.grad(lambda xs: jnp.sin(function(*xs).astype("f4")).sum())(arrays)

    jax.clear_caches()  # or an earlier case may have traced the kernel for these local shapes
    with jax.set_mesh(mesh(axis_type, x=2, y=2)):
        found = run(partial(step, "cudnn"), *jax.device_put(arrays, [of_queries, of_keys, of_keys, P()][: len(arrays)]))
    assert calls[-1] == local
    _assert_like_the_tiles(found, run(partial(step, "xla"), *arrays))


@pytest.mark.slow
def test_inside_a_shard_map(calls):
    arrays, devices = _arrays(), mesh(x=4)
    found = run(_gradient(jax.shard_map(attend, mesh=devices, in_specs=P("x"), out_specs=P("x"))), *arrays)
    assert calls
    _assert_like_the_tiles(found, run(_gradient(partial(attend, implementation="xla")), *arrays))
