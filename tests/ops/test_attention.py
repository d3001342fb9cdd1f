"""Attention beside `jax.nn` and Flax, at the edges of floats, across tiles and across devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

import jaxops
from jaxops._core import backend
from jaxops._numerics import tile_products
from jaxops.forward import _grid
from tests.ops.attention_support import small_tiles, visits  # noqa: F401
from tests.ops.support import (
    HURRY,
    PRECISIONS,
    assert_close,
    assert_like,
    mesh,
    pulled,
    run,
    run_without_gathers,
    summed,
)

attend = jaxops.dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)
RNG = np.random.default_rng(0)
LENGTH = 23
MASK = (RNG.random((8, 1, LENGTH, LENGTH)) < 0.5) | np.eye(LENGTH, dtype=bool)
IDS = np.sort(RNG.integers(0, 4, (8, LENGTH)))
LENGTHS = np.int32([23, 1, 8, 9, 16, 20, 7, 22])


def _arrays(keys=LENGTH, key_heads=2, bias=None):
    shapes = [(8, LENGTH, 4, 5), *[(8, keys, key_heads, 5)] * 2, *([bias] if bias else [])]
    return [*map(np.random.default_rng(0).standard_normal, shapes)]


def _jax(*arrays, segment_ids=None, **options):
    if segment_ids is None:
        return jax.nn.dot_product_attention(*arrays, **options)
    same = segment_ids[:, None, :, None] == segment_ids[:, None, None]
    return jax.nn.dot_product_attention(*arrays, mask=same, **options) * (segment_ids >= 0)[..., None, None]


CASES = {
    "causal with a bias": ({"bias": (1, 4, 1, LENGTH)}, {"is_causal": True}),
    "packed": ({"key_heads": 4}, {"segment_ids": np.where(IDS == 1, -1, IDS)}),
    "no mask": ({"keys": 19, "key_heads": 1}, {"scale": 0.3}),
    "more keys": ({"keys": 29, "bias": (8, 4, LENGTH, 29)}, {"is_causal": True}),
    "mask": ({"bias": (8, 1, 1, LENGTH)}, {"mask": MASK}),
    "window": ({}, {"local_window_size": (3, 9)}),
    "causal window": ({}, {"local_window_size": 4, "is_causal": True}),
    "lengths": ({}, {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS[::-1]}),
    "ids in any order": ({}, {"segment_ids": RNG.permutation(IDS, axis=1), "is_causal": True}),
}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("case", [*list(CASES)[:2], *map(slow, list(CASES)[2:])])
def test_it_gives_the_values_and_gradients_of_jax_nn(case, dtype):
    shapes, options = CASES[case]
    assert_like(partial(attend, **options), partial(_jax, **options), _arrays(**shapes), dtype)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
def test_second_derivatives_across_tiles_with_a_cap_and_the_logsumexp():
    def plain(q, k, v):
        scores = jnp.where(np.tri(LENGTH, dtype=bool), 2 * jnp.tanh(jnp.einsum("btnh,bsnh->bnts", q, k) / 2), -inf)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, -1).mT

    def gradients(function, *arrays):
        return jnp.stack(pulled(lambda *arrays: (pair := function(*arrays))[0] + pair[1][..., None], *arrays))

    ours = partial(attend, is_causal=True, scale=1, logit_cap=2, return_residual=True)
    assert_like(partial(gradients, ours), partial(gradients, plain), _arrays(key_heads=4))


def test_no_batch_axis_a_traced_scale_and_the_residual_of_jax_nn():
    def call(function, q, k, v, scale):
        out, residual = function(q, k, v, None, np.tri(3, dtype=bool)[None, None], scale=scale, return_residual=True)
        return out + jax.lax.stop_gradient(residual)[..., None]

    arrays = *np.random.default_rng(0).standard_normal((3, 3, 2, 4)), np.array(0.7)
    assert_like(partial(call, attend), partial(call, jax.nn.dot_product_attention), arrays)


def _heads(*rows, dtype="float32"):
    """One head of size 1 for each row."""
    return [jnp.array(row, dtype)[..., None, None] for row in rows]


def test_what_a_query_does_not_see_is_absent():
    low = np.finfo(np.float32).min
    rows = [  # keys, values, bias, mask and the number of keys; then the result and the values' gradient
        ([1, 2], [10, 20], [0, 0], [0, 0], 2, 0, [0, 0]),
        ([1, 2], [10, 20], [0, 0], [1, 1], 0, 0, [0, 0]),
        ([1, 2], [10, 20], [-inf, -inf], [1, 1], 2, 0, [0, 0]),
        ([1, nan], [10, 20], [0, nan], [1, 0], 2, 10, [1, 0]),
        ([1, 2], [10, nan], [0, 0], [1, 0], 2, 10, [1, 0]),
        ([1, inf], [10, inf], [0, -inf], [1, 1], 2, 10, [1, 0]),
        ([1, nan], [10, inf], [0, 0], [1, 1], 1, 10, [1, 0]),
        ([1, 2], [10, 20], [low, 0], [1, 0], 2, 10, [1, 0]),
    ]
    keys, values, bias, mask, lengths, expected, of_values = map(np.array, zip(*rows, strict=True))
    function = partial(attend, mask=mask[:, None, None] == 1, key_value_seq_lengths=lengths)
    out, *gradients = summed(function, *_heads([[nan]] * 3 + [[1]] * 5, keys, values), bias[:, None, None])
    np.testing.assert_array_equal(out.ravel(), expected)
    np.testing.assert_array_equal(gradients.pop(2).squeeze(), of_values)
    assert not any(gradient.any() for gradient in gradients)


def test_the_future_is_absent_but_a_nan_that_is_seen_is_not():
    bias = np.float32([np.finfo(np.float32).min, 0])
    arrays = _heads(
        [[1, 1], [1, 1], [1, 1], [1, inf]],
        [[1, 2], [1, 2], [1, -inf], [1, 2]],
        [[10, 20], [10, nan], [10, 20], [10, 20]],
    )
    out = run(partial(attend, bias=bias, is_causal=True), *arrays)
    np.testing.assert_array_equal(out.squeeze(), [[10, 20], [10, nan], [10, nan], [10, nan]])


def test_a_nan_in_one_packed_sequence_stays_there():
    out, *gradients = summed(partial(attend, segment_ids=[0, 1, 1]), *_heads([1, 1, 1], [1, nan, 1], [10, 20, nan]))
    np.testing.assert_array_equal(np.stack([out, *gradients]).squeeze(), [[x, nan, nan] for x in (10, 0, 0, 1)])


@pytest.mark.slow
def test_nan_is_found_in_arrays_large_enough_for_the_vector_library():
    q, k, v = np.ones((3, 700, 3, 64), np.float32)
    q[5, 0, 7], k[600, 1, 9], v[650, 2, 63] = inf, -inf, nan
    spoilt = np.isnan(run(partial(attend, is_causal=True), q, k, v)).all(-1)
    assert [np.flatnonzero(head).tolist() for head in spoilt.T] == [[5], [*range(600, 700)], [*range(650, 700)]]


def test_large_scores_and_small_differences():
    for scale in (1, 0.3):
        *_, of_values = summed(partial(attend, scale=scale), *_heads([1e4], [1e4, 1e4], [10, 20]))
        assert of_values.ravel().tolist() == [0.5, 0.5]
    assert run(attend, *_heads([300], [300, 299], [10, 20], dtype="float16")).item() == 10
    with jax.enable_x64():
        assert run(attend, *_heads([1], [0, 1e-9], [-1, 1], dtype="float64")).item() == pytest.approx(5e-10, rel=1e-6)


def test_half_precision_loses_nothing_to_an_offset():
    _, of_query, *_ = summed(attend, *_heads([0], [8, 8], [256, 258], dtype="bfloat16"))
    assert of_query.item() == 0
    _, logsumexp = run(partial(attend, return_residual=True), *_heads([16], [16] * 3, [1] * 3, dtype="bfloat16"))
    assert logsumexp.dtype == jnp.float32
    assert logsumexp.item() == pytest.approx(256 + np.log(3), rel=1e-7)


def _errors(function, arrays, exact):
    """Of the value, the gradients and a tangent."""

    def results(function, *arrays):
        return *pulled(function, *arrays), jax.jvp(function, arrays, tuple(map(jnp.sin, map(jnp.sign, arrays))))[1]

    with jax.enable_x64():
        expected = run(partial(results, exact), *(np.float64(x) for x in arrays))
    found = run(partial(results, function), *arrays)
    return np.array([np.linalg.norm(np.float64(x) - np.asarray(y)) for x, y in zip(found, expected, strict=True)])


def _in_float64(q, k, v, scale=5**-0.5):
    """`jax.nn` takes its softmax in float32."""
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k) * scale), v)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "tuning")
@pytest.mark.parametrize("offsets", [(0, 100, 0), (0, 0, 100), (0, 100, 100)], ids=str)
def test_across_tiles_it_is_as_exact_as_jax_nn_at_any_offset(offsets):
    """The last array is the scale."""
    arrays = [(x + offset).astype(jnp.bfloat16) for x, offset in zip(_arrays(key_heads=4), offsets, strict=True)]
    ours, theirs = (
        _errors(lambda q, k, v, scale, f=f: f(q, k, v, scale=scale), [*arrays, np.float32(0.1)], _in_float64)
        for f in (attend, jax.nn.dot_product_attention)
    )
    assert (ours < 3 * theirs).all(), ours / theirs


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_products_that_round_unasked_cost_no_more_than_they_do_in_plain_jax(dtype, monkeypatch):
    """As a GPU's do, which keep 10 bits. The offsets would multiply an error that only one side of a difference has."""

    def rounding(axes, a, b, *more, product=tile_products._product):
        return product(axes, *(jax.lax.reduce_precision(x.astype("float32"), 8, 10) for x in (a, b)), *more)

    monkeypatch.setattr(tile_products, "_product", rounding)
    monkeypatch.setitem(vars(_grid.TILING), "cpu", _grid.TILING.accelerator._replace(side=(8, 8), scores=(64, 64)))
    q, k, v, grad = np.random.default_rng(0).standard_normal((4, 2, 25, 2, 5))
    arrays = [np.float16(x).astype(dtype) for x in (q, k + 30, v + 30)]
    with jax.enable_x64():
        grad = np.float64(grad.astype(dtype))
        expected = np.asarray(jax.vjp(_in_float64, *map(np.float64, arrays))[1](grad)[0])
    found = jaxops.dot_product_attention_bp(*arrays, None, None, grad.astype(dtype))[0]
    assert np.linalg.norm(np.float64(found) - expected) < 30 * 2**-11 * np.linalg.norm(expected)


def test_a_key_that_takes_all_the_weight_leaves_no_noise_in_the_gradients_but_passes_nan_on():
    query, key, value, grad = np.random.default_rng(0).standard_normal((4, 1, 8, 2, 64), np.float32)
    bias = 1000 * np.eye(8, dtype=np.float32)[None, None]
    _, pullback = jax.vjp(lambda query, key: attend(query, key, value + 100, bias), query, key + 100)
    grad[0, 0] = nan
    for gradient in pullback(grad):
        assert np.isnan(gradient[0, 0]).all()
    grad[0, 0] = 1
    for gradient in pullback(grad):
        np.testing.assert_array_equal(gradient, 0)


def test_a_traced_scale_is_as_exact_as_a_static_one():
    arrays = [(4 * x[0, :5]).astype(jnp.bfloat16) for x in _arrays()]
    traced, static = run(lambda scale: [attend(*arrays, scale=x) for x in (scale, 0.1)], 0.1)
    np.testing.assert_array_equal(traced, static)


@pytest.mark.parametrize("cap", [slow(None), 3.0])
def test_padding_reaches_no_derivative_of_a_traced_scale(cap):
    def loss(scale, *arrays):
        lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), np.array(2))
        return jnp.sin(attend(*arrays, scale=scale, logit_cap=cap, **lengths)).sum()

    def derivatives(*arrays):
        return jax.jvp(jax.value_and_grad(loss, (0, 1, 2, 3)), arrays, arrays)

    program = jax.jit(derivatives, compiler_options=HURRY)
    dirty, clean = (program(0.5, *_heads([1, 2, *x], [3, 1, *x], [2, 5, *x])) for x in ([nan, 3e38], [0, 0]))
    assert clean[0][1][0] != 0
    jax.tree.map(partial(np.testing.assert_allclose, equal_nan=False), dirty, clean)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("case", ["causal with a bias", "packed", "lengths", "window"])
def test_tangents_of_the_value_and_of_the_gradients_across_tiles(case):
    def results(function, *arrays):
        function = partial(function, **CASES[case][1])
        return jax.jvp(lambda *xs: pulled(function, *xs), arrays, tuple(map(jnp.cos, arrays)))[1]

    arrays = _arrays(**CASES[case][0])
    for pair in zip(*(run(partial(results, f), *arrays) for f in (attend, _jax)), strict=True):
        assert_close(*pair, 2e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
def test_a_bias_and_a_mask_may_each_leave_out_any_batch_axis():
    rng = np.random.default_rng(0)
    arrays = *rng.normal(size=(3, 2, 3, 4, 9, 2, 3)), rng.normal(size=(2, 1, 4, 2, 9, 9))
    mask = (rng.random((3, 1, 1, 1, 9)) < 0.5) | (np.arange(9) == 4)
    assert_like(*(partial(f, mask=mask) for f in (jaxops.flax_attention, linen.dot_product_attention)), arrays)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axes", [(0, 0, 0, None, 0), (0, 0, 0, 0, None), (0, None, None, None, 0)], ids=str)
def test_under_vmap_with_lengths_and_a_bias(axes):
    def call(function, q, k, v, bias, length):
        return function(q, k, v, bias, key_value_seq_lengths=length[None])

    arrays = *_arrays(bias=(8, LENGTH, LENGTH)), LENGTHS
    arrays = [x[2] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    ours, theirs = (jax.vmap(partial(call, f), axes) for f in (attend, _jax))
    assert_like(ours, theirs, arrays)
    if axes[1] == 0:  # one larger call, in which a bias that is shared has one gradient
        assert ("8,23,23]" in str(jax.make_jaxpr(partial(pulled, ours))(*arrays))) == (axes[3] == 0)


def _weights(function, rate, seed=0, length=200, **options):
    """With equal scores and the identity for values, the result shows what dropout kept."""
    zeros, values = np.zeros((2, length, 2, 1)), np.broadcast_to(np.eye(length)[:, None], (2, length, 2, length))
    key = {"dropout_key" if function is attend else "dropout_rng": jax.random.key(seed)}
    return np.asarray(function(zeros, zeros, values, dropout_rate=rate, **key, **options)) * length


@pytest.mark.slow
def test_dropout_is_unbiased_and_independent():
    first, second = (_weights(attend, 0.25, seed) for seed in (0, 1))
    assert_close(np.unique(first), [0, 4 / 3], 1e-6)
    noise = (first - 1) * 3**0.5  # of mean 0 and variance 1
    products = [
        noise,
        noise * (second - 1) * 3**0.5,
        *(np.delete(noise * np.roll(noise, 1, i), 0, i) for i in range(4)),
    ]
    assert all(abs(x.mean()) < 4 / x.size**0.5 for x in products)
    assert not _weights(attend, 1.0).any()


@pytest.mark.slow
def test_flax_shares_its_dropout_between_heads_unless_told_otherwise():
    shared, own = (_weights(jaxops.flax_attention, 0.5, length=6, broadcast_dropout=flag) for flag in (True, False))
    assert (shared == shared[:1, :, :1]).all()
    assert (own != own[:1, :, :1]).any()
    assert_close(_weights(jaxops.flax_attention, 0.5, length=6, deterministic=True), np.ones(own.shape), 1e-6)


@pytest.mark.slow
def test_the_gradient_drops_the_same_weights_whatever_the_tiles(request):
    kept = _weights(attend, 0.5, length=21).swapaxes(1, 2)
    request.getfixturevalue("small_tiles")

    def plain(q, k, v):
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k)) * kept, v)

    ours = partial(attend, scale=1, dropout_rate=0.5, dropout_key=jax.random.key(0))
    assert_like(ours, plain, np.random.default_rng(0).standard_normal((3, 2, 21, 2, 3)))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "repeatable")
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 64),
        ({"is_causal": True}, 36),
        ({"mask": np.tri(64, dtype=bool)}, 36),
        ({"local_window_size": (8, 0)}, 15),
        ({"segment_ids": np.arange(64) // 16}, 16),
        ({"key_value_seq_lengths": np.array(16), "query_seq_lengths": np.array(24)}, 6),
    ],
)
def test_tiles_that_are_all_masked_are_skipped_in_both_modes(options, count, visits):  # noqa: F811
    function, arrays = partial(attend, **options), np.ones((3, 64, 1, 7))
    assert len(visits(partial(pulled, function), *arrays)) == 2 * count
    assert len(visits(lambda *xs: jax.jvp(function, xs, xs), *arrays)) == 2 * count


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(4, 1, 2), (1, 4, 4), (2, 2, 2), (2, 2, 1)])
def test_a_sharded_batch_and_sharded_heads_are_not_gathered(batch, heads, key_heads, axis_type):
    def step(function, ids, *arrays):
        return jax.value_and_grad(lambda xs: jnp.sin(function(*xs, segment_ids=ids, is_causal=True)).sum())(arrays)

    arrays, of_keys = [IDS, *_arrays(key_heads=key_heads)], P("batch", None, "heads" if key_heads > 1 else None)
    with jax.set_mesh(mesh(axis_type, batch=batch, heads=heads)):
        sharded = jax.device_put(arrays, [P("batch"), P("batch", None, "heads"), of_keys, of_keys])
        found = run_without_gathers(partial(step, attend), *sharded)
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, run(partial(step, _jax), *arrays))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "tuning")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("heads", [4, 3], ids=["heads take the devices", "the queries keep them"])
def test_a_sharded_sequence_gives_what_one_device_gives(heads, axis_type):
    rng = np.random.default_rng(0)
    arrays = [*rng.standard_normal((3, 1, 40, heads, 5)), rng.standard_normal((heads, 40, 40))]
    options = {
        "segment_ids": np.sort(rng.integers(0, 3, (1, 40))),
        "local_window_size": (17, 2),
        "query_seq_lengths": np.array([33]),
        "dropout_rate": 0.25,
        "dropout_key": jax.random.key(0),
    }

    def step(*arrays):
        function = partial(attend, **options)
        return jax.grad(lambda xs: jnp.sin(function(*xs)).sum())(arrays), jax.jvp(function, arrays, arrays)

    expected = run(step, *arrays)
    with jax.set_mesh(mesh(axis_type, sequence=4)):
        found = run(step, *jax.device_put(arrays, [P(None, "sequence")] * 3 + [P()]))
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "tuning")
@pytest.mark.parametrize("key_heads", [1, 4])
def test_one_query_reads_its_cache_uncleaned_and_gives_the_same(key_heads):
    """A second query sends the call down the usual path."""
    rng, (q, k, v) = np.random.default_rng(0), _arrays(keys=27, key_heads=key_heads)
    function = partial(attend, mask=MASK[:, :, :1, np.arange(27) % LENGTH], key_value_seq_lengths=LENGTHS)
    forms = function, lambda q, k, v: function(jnp.concatenate([q, 0 * jnp.isnan(q)], 1), k, v)[:, :1]
    both = jax.jit(lambda *arrays: [pulled(form, *arrays) for form in forms], compiler_options=HURRY)
    for count in range(8):
        dirty = [q[:, :1].copy(), k.copy(), v.copy()]
        for x in dirty:
            x.flat[rng.integers(0, x.size, count)] = rng.choice([nan, inf, -inf], count)
        jax.tree.map(partial(assert_close, tolerance=2e-5), *both(*dirty))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("size", [2.0**-40, 1.0, 2.0**40])
def test_products_in_float16_take_an_upstream_gradient_of_any_size(size):
    """Flax's arrays stay float32 here, so that their gradients have the range."""
    q, k, v = (np.float32(np.float16(x)) for x in _arrays(keys=26))
    v[:, -1], grad, mask = 60000, np.float32(np.float16(np.cos(q))), np.arange(26) < 25
    expected = jaxops.flax_attention_bp(q, k, v, None, mask, grad)
    with backend.forced("accelerator"):
        found = jaxops.flax_attention_bp(q, k, v, None, mask, size * grad, dtype="float16")
    for x, y in zip(found[:3], expected, strict=False):
        assert_close(x / size, y, 2e-3)


@pytest.mark.slow
def test_a_sharded_vmap_with_lengths_that_it_does_not_map_gathers_nothing():
    def call(function, *arrays):
        out, logsumexp = function(*arrays, key_value_seq_lengths=LENGTHS[3:5], return_residual=True)
        return out + jax.lax.stop_gradient(logsumexp)[..., None]

    def step(function, *arrays):
        return jax.value_and_grad(lambda xs: jnp.sin(jax.vmap(partial(call, function))(*xs)).sum())(arrays)

    arrays = [x.reshape(4, 2, *x.shape[1:]) for x in _arrays()]
    with jax.set_mesh(mesh(AxisType.Explicit, batch=4)):
        found = run_without_gathers(partial(step, attend), *jax.device_put(arrays, P("batch")))
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, run(partial(step, _jax), *arrays))


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_in_a_linen_layer_with_two_batch_axes(dtype):
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 8))
    layer = partial(linen.MultiHeadDotProductAttention, 2, dropout_rate=0.5, deterministic=True)
    weights, mask = run(layer().init, jax.random.key(0), x), linen.make_causal_mask(x[:, :1, :, 0])
    ours, theirs = (
        partial(m.apply, weights, mask=mask) for m in (layer(dtype, attention_fn=jaxops.flax_attention), layer())
    )
    assert_like(ours, theirs, [x], dtype)


@pytest.mark.slow
def test_in_an_nnx_layer_with_grouped_heads():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it may lag behind the newest JAX
    layer = partial(nnx.MultiHeadAttention, 4, 8, num_kv_heads=2, decode=False)

    def call(x, **options):
        return layer(rngs=nnx.Rngs(0), **options)(x, is_causal=True)

    assert_like(
        partial(call, attention_fn=jaxops.flax_attention), call, [np.random.default_rng(0).normal(size=(2, 7, 8))]
    )


def test_mixed_dtypes_are_refused_as_jax_nn_does_and_promoted_as_flax_does():
    arrays = *_heads([1], dtype="bfloat16"), *_heads([1], [1])
    with pytest.raises(TypeError, match="dot_product_attention: key and value must have query's dtype bfloat16"):
        attend(*arrays)
    assert jax.eval_shape(jaxops.flax_attention, *arrays).dtype == jnp.float32
