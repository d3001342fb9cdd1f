"""Attention with offsets, traced windows, sinks and the caller's functions, beside the whole matrix in float64."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

import jaxops
from jaxops._core import backend
from jaxops._core.method import Method
from tests.ops.attention_support import (  # noqa: F401
    assert_as_in_float64,
    curvature,
    dense,
    small_tiles,
    tangent,
    visits,
)
from tests.ops.support import assert_close, mesh, pulled, run, seeds, summed, temporary_bytes

attend = jaxops.dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)
RNG = np.random.default_rng(0)
QUERIES, KEYS = 19, 30
OFFSETS, PREFIXES = np.int32([11, 0, -3, 7]), np.int32([5, 0, 17, 30])
BLOCKS = RNG.random((4, 5, 5)) < 0.4
SEED = jax.random.key(2**30)
KEPT = RNG.random((4, 4, QUERIES, KEYS)) < 0.7


def _arrays(*more, batch=(4,), queries=QUERIES, keys=KEYS):
    shapes = [(*batch, queries, 4, 5), *[(*batch, keys, 2, 5)] * 2, *more]
    return [*map(np.random.default_rng(0).standard_normal, shapes)]


def _alibi(slopes):
    return {"score_mod": lambda score, b, h, q, k: score - slopes[h] ** 2 * abs(q - k) / 8}


def _relative(table):
    return {"score_mod": lambda score, b, h, q, k: score + table[jnp.clip(k - q, -3, 3) + 3, h]}


def _bent(gains, bias, scale):
    def score_mod(score, b, h, q, k):
        return jnp.where(k == q + 1, -inf, jax.nn.softplus(score * gains[b]) + jnp.sin(score))

    return {"score_mod": score_mod, "bias": bias, "scale": scale, "logit_cap": 3.0, "query_offset": OFFSETS}


def _hashed(b, h, q, k):
    """It closes over a key."""
    seed = jax.random.key_data(SEED)[1]
    return (jnp.uint32(((b * 4 + h) * QUERIES + q) * KEYS + k) * np.uint32(0x9E3779B1) + seed) >> 30 > 0


# The shapes of further floats, and the options as a function of them.
CASES = {
    "relative bias": ([(7, 4)], lambda table: _relative(table) | {"is_causal": True, "query_offset": OFFSETS}),
    "alibi": ([(4,)], _alibi),
    "bent": ([(4,), (4, 1, KEYS), ()], _bent),
    "prefix": ([], lambda: {"mask_mod": lambda b, h, q, k: (k <= q) | (k < jnp.asarray(PREFIXES)[b])}),
    "blocks": ([], lambda: {"mask_mod": lambda b, h, q, k: jnp.asarray(BLOCKS)[h, q // 7, k // 7], "query_offset": 9}),
    "gaps in a window": (
        [],
        lambda: {
            "mask_mod": lambda b, h, q, k: (q - k) % 17 < 3,
            "local_window_size": (20, 1),
            "query_offset": OFFSETS,
        },
    ),
    "traced window": ([], lambda: {"local_window_size": (jnp.int32(4) + 1, 2), "query_offset": OFFSETS}),
    "lengths": (
        [],
        lambda: {"query_seq_lengths": 12, "key_value_seq_lengths": 21, "is_causal": True, "query_offset": 11},
    ),
    "ids": ([], lambda: {"segment_ids": tuple(np.tile(np.arange(n) // 9 - 1, (4, 1)) for n in (QUERIES, KEYS))}),
    "sinks": ([(4,)], lambda sinks: {"sinks": 2 * sinks, "is_causal": True, "query_offset": OFFSETS}),
    "dropout mask": ([], lambda: {"dropout_mask": KEPT, "dropout_rate": 0.3, "is_causal": True}),
    "shared dropout mask": ([(4,)], lambda sinks: {"dropout_mask": KEPT[0, 0], "sinks": sinks}),
    "dropout function": ([], lambda: {"dropout_mask": _hashed, "dropout_rate": 0.25, "is_causal": True}),
}


def _forms(case):
    def call(function, q, k, v, *more):
        return function(q, k, v, **CASES[case][1](*more))

    return partial(call, attend), partial(call, dense), _arrays(*CASES[case][0])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("case", [*list(CASES)[:1], *map(slow, list(CASES)[1:])])
def test_values_and_gradients(case):
    assert_as_in_float64(*_forms(case))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "tuning")
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 1.6e-2), ("float16", 2e-3)])
@pytest.mark.parametrize("case", ["bent", "sinks", "shared dropout mask", "dropout function"])
def test_in_half_precision(case, dtype, tolerance):
    assert_as_in_float64(*_forms(case), dtype=dtype, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("results", [tangent, curvature])
@pytest.mark.parametrize("case", ["bent", "blocks", "sinks", "dropout mask", "dropout function"])
def test_tangents_and_second_derivatives(case, results):
    assert_as_in_float64(*_forms(case), results, tolerance=5e-5)


@pytest.mark.slow
def test_across_the_real_tiles():
    def call(function, q, k, v, table):
        def mask_mod(b, h, q, k):
            return (k // 300 + q // 400) % 3 != 1

        return function(q, k, v, mask_mod=mask_mod, query_offset=450, is_causal=True, **_relative(table))

    arrays = _arrays((7, 4), batch=(), queries=1100, keys=1601)
    assert_as_in_float64(partial(call, attend), partial(call, dense), arrays)


@seeds(1, 6)
@pytest.mark.usefixtures("small_tiles")
def test_any_run_of_queries_at_its_offset_gives_those_rows_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    (q, k, v), (start, stop) = _arrays(batch=(), queries=KEYS), np.sort(rng.choice(KEYS + 1, 2, replace=False))
    options = {"is_causal": rng.random() < 0.5, "local_window_size": tuple(rng.integers(0, 12, 2))}
    found = run(lambda q, offset: attend(q, k, v, query_offset=offset, **options), q[start:stop], start)
    assert_close(found, run(partial(dense, **options), q, k, v)[start:stop], 2e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
def test_the_batch_counts_through_its_axes_but_not_through_a_vmap():
    options = {"score_mod": lambda s, b, h, q, k: s * (b - 2), "mask_mod": lambda b, h, q, k: k // 8 != b % 4}
    forms = (partial(f, **options) for f in (attend, dense))
    assert_as_in_float64(*map(jax.vmap, forms), _arrays(batch=(2, 3, 2)))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
def test_each_member_of_a_vmap_may_have_its_own_offset_window_and_captured_arrays():
    def call(function, q, k, v, slopes):
        def member(q, k, v, slopes, n):
            options = {"query_offset": n, "local_window_size": n + 6, "mask_mod": lambda b, h, q, k: k // 8 != n % 4}
            return function(q, k, v, **options, **_alibi(slopes))

        return jax.vmap(member)(q, k, v, slopes, OFFSETS)

    assert_as_in_float64(partial(call, attend), partial(call, dense), _arrays((4, 4)))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "kept", [lambda n: jnp.asarray(KEPT)[n], lambda n: KEPT[0], lambda n: lambda b, h, q, k: _hashed(b + n, h, q, k)]
)
def test_the_members_of_a_vmap_may_share_their_dropout_or_not(kept):
    def call(function, *arrays):
        return jax.vmap(lambda n, *arrays: function(*arrays, dropout_mask=kept(n)))(np.int32([3, 1]), *arrays)

    assert_as_in_float64(partial(call, attend), partial(call, dense), _arrays(batch=(2, 3)))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("kept", [KEPT, _hashed], ids=["mask", "function"])
def test_on_a_mesh_the_callers_dropout_drops_the_same_weights(kept, axis_type):
    def gradient(function):
        return jax.grad(lambda *arrays: jnp.sin(function(*arrays, dropout_mask=kept)).sum(), range(3))

    with jax.set_mesh(mesh(axis_type, x=2, y=2)):
        found = run(gradient(attend), *jax.device_put(_arrays(), P("x", None, "y")))
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, run(gradient(dense), *_arrays()))


def test_a_dropout_mask_must_fit_and_stands_in_for_the_key():
    arrays = np.ones((3, 3, 1, 2))
    with pytest.raises(ValueError, match="dropout_key must be None with a dropout_mask, got both"):
        attend(*arrays, dropout_mask=True, dropout_key=SEED)
    with pytest.raises(ValueError, match="dropout_mask must"):
        attend(*arrays, dropout_mask=[True, False])


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "repeatable")
@pytest.mark.parametrize(
    ("options", "count"),
    [
        (lambda n: {"mask_mod": lambda b, h, q, k: k <= q}, 36),
        (lambda n: {"mask_mod": lambda b, h, q, k: (k // n + 3 * (q // n)) % 4 == 0}, 16),
        (lambda n: {"mask_mod": lambda b, h, q, k: (k < n) | (q // n == k // n)}, 15),
        (lambda n: {"mask": (np.arange(64) < n) | (np.arange(64) >= 7 * n)}, 16),
        (lambda n: {"local_window_size": n, "is_causal": True}, 15),
        (lambda n: {"query_offset": -5 * n, "is_causal": True}, 6),
    ],
)
def test_hidden_tiles_are_skipped_with_the_gaps_between_them(options, count, visits):  # noqa: F811
    def step(n, *arrays):
        return pulled(partial(attend, **options(n)), *arrays)

    assert len(visits(step, 8, *np.ones((3, 64, 1, 6)))) == 2 * count


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
def test_a_scan_over_layers_takes_a_window_for_each():
    def layers(function, x):
        def layer(x, window):
            return x + function(x, x, x, is_causal=True, local_window_size=window), None

        return jax.lax.scan(jax.checkpoint(layer), x, np.uint32([3, 2**32 - 1 if function is attend else 99, 0]))[0]

    assert_as_in_float64(partial(layers, attend), partial(layers, dense), _arrays()[:1], tolerance=5e-5)


@pytest.mark.slow
def test_it_exports_for_any_length_and_backend():
    def call(function, x, offset):
        options = {"mask_mod": lambda b, h, q, k: k != b, **_alibi(jnp.arange(4.0))}
        return function(x[:, :2], x, x, is_causal=True, query_offset=offset, **options)

    x, program = np.float32(_arrays()[0]), jax.jit(partial(call, attend))
    for shape in (jax.export.symbolic_shape("b, n + 2, 4, 5"), (4, 4096, 4, 5)):
        exported = jax.export.export(program, platforms=["cpu", "cuda"])(jax.ShapeDtypeStruct(shape, x.dtype), 9)
        given = np.resize(x, shape if shape[1] == 4096 else x.shape)
        assert_close(exported.call(given, 9), run(partial(call, dense), given, 9), 2e-5)


def test_a_tuple_of_ids_may_also_be_a_batch_of_two():
    x = np.float32([1, 3, 1, 3]).reshape(2, 2, 1, 1)
    assert attend(0 * x, x, x, segment_ids=((0, 0), (0, 1))).ravel().tolist() == [2, 2, 1, 3]


def test_a_traced_window_with_a_negative_side_gives_nan():
    x = np.ones((3, 1, 2))
    assert np.isnan(run(lambda size: attend(x, x, x, local_window_size=size), -1)).all()


@pytest.mark.slow
def test_a_function_that_is_nan_where_no_key_is_seen_spoils_no_gradient():
    def call(function, q, k, v, rates):
        def score_mod(score, b, h, q, k):
            distance = q - k if function is attend else abs(q - k)
            return score - jax.nn.softplus(rates)[h] * jnp.log1p(rates[0] ** 2 * distance) + rates[1] / (distance + 1)

        return function(q, k, v, is_causal=True, score_mod=score_mod)

    assert_as_in_float64(partial(call, attend), partial(call, dense), _arrays((4,), batch=(), queries=7, keys=7))


def test_a_function_hides_a_nan_at_minus_infinity_and_cannot_swallow_one_that_is_seen():
    q, k, v = (np.float32(x).reshape(-1, 1, 1) for x in ([1, 1], [1, nan], [10, 20]))
    out = run(partial(attend, score_mod=lambda s, b, h, q, k: jnp.where(k <= q, 0, -inf)), q, k, v)
    np.testing.assert_array_equal(out.ravel(), [10, nan])


@pytest.mark.slow
def test_a_table_in_half_precision_adds_up_its_gradient_in_float32():
    def loss(table):
        x, v = jnp.zeros((600, 1, 1), table.dtype), (jnp.arange(600) % 2).astype(table.dtype).reshape(600, 1, 1)
        return attend(x, x, v, score_mod=lambda s, b, h, q, k: s + table[k % 2] * 1.0).sum()

    assert run(jax.grad(loss), jnp.zeros(2, jnp.bfloat16)).tolist() == [-150, 150]


@pytest.mark.slow
def test_a_table_whose_gradient_is_not_asked_for_costs_no_scatter():
    def loss(x, table):
        return attend(x, x, x, is_causal=True, **_relative(table)).sum()

    def has_scatter(argnums):
        program = jax.jit(jax.grad(loss, argnums)).lower(np.ones((1100, 1, 8), np.float32), np.ones((7, 1), np.float32))
        return "scatter-add" in program.compile().as_text()

    assert [has_scatter(0), has_scatter(1)] == [False, True]


@pytest.mark.slow
def test_only_the_gradients_that_are_asked_for_take_products():
    def products(argnums):
        loss = jax.value_and_grad(lambda *arrays: attend(*arrays, is_causal=True).sum(), argnums)
        with backend.forced("cpu"):
            lowered = jax.jit(loss).lower(*np.ones((3, 1030, 1, 8), np.float32))
        return len(set(re.findall(r"%(dot[\w.]*) = ", lowered.compile().as_text())))

    assert [products(argnums) for argnums in (0, 2, (0, 1, 2))] == [5, 4, 7]


@pytest.mark.slow
def test_memory_is_linear_with_a_table_and_a_pattern():
    def call(x, table):
        return attend(x, x, x, mask_mod=lambda b, h, q, k: (q // 512 + k // 512) % 8 == 0, **_relative(table))

    table = jax.ShapeDtypeStruct((7, 4), np.float32)
    short, long = (temporary_bytes(call, jax.ShapeDtypeStruct((n, 4, 64), np.float32), table) for n in (4096, 16384))
    assert long < min(4 * short, 100e6)


@pytest.mark.slow
def test_sinks_at_the_edges():
    def call(q, k, v, sinks):
        out, logsumexp = attend(q, k, v, sinks=sinks, query_seq_lengths=1, return_residual=True)
        return out[..., 0] + logsumexp[:1]

    q, k, v = np.float32([[[0] * 3, [nan] * 3], [[0] * 3] * 2, [[6] * 3] * 2])[..., None]
    out, of_query, _, of_value, of_sinks = summed(call, q, k, v, np.float32([0, -inf, 1e4]))
    assert_close(out, [[4 + np.log(3), 6 + np.log(2), 1e4], [np.log(3), np.log(2), 1e4]], 1e-6)
    assert_close(of_value[0, :, 0], [1 / 3, 1 / 2, 0], 1e-6)
    assert_close(of_sinks, [2 / 3 - 4 / 3, 0, 2], 1e-6)
    assert not of_query.any()


@pytest.mark.slow
def test_the_bp_takes_every_option():
    q, k, v, sinks, slopes = map(np.float32, _arrays((4,), (4,), batch=(), queries=3, keys=5))
    options = {"sinks": sinks, "query_offset": 2, "is_causal": True, **_alibi(jnp.asarray(slopes))}
    expected = jax.vjp(partial(dense, **options), q, k, v)[1](q)
    for function in (jaxops.dot_product_attention_bp, jaxops.flax_attention_bp):
        *found, of_bias = function(q, k, v, None, None, q, **options)
        jax.tree.map(partial(assert_close, tolerance=2e-5), found, list(expected))
        assert of_bias is None


def test_functions_with_equal_traces_share_a_program_and_read_their_arrays_anew():
    x = np.float32([1, 2]).reshape(2, 1, 1)

    def call(shown):
        return attend(x, x, x, mask_mod=lambda b, h, q, k: jnp.asarray(shown)[k]).ravel().tolist()

    assert call([True, False]) == [1, 1]
    with mock.patch.object(Method, "__call__", side_effect=AssertionError("traced again")):
        assert call([False, True]) == [2, 2]


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, ("x", "y"))], ids=["batch and heads", "sequence"])
def test_on_a_mesh_the_functions_count_through_the_whole_call(spec, axis_type):
    def step(function, q, k, v, gains, sinks):
        def score_mod(score, b, h, q, k):
            return jax.nn.softplus(score * gains[b, h]) + (q - k) / 9 * jax.lax.cond(
                gains[0, 0] > 0, lambda: 1, lambda: 2
            )

        options = {"mask_mod": lambda b, h, q, k: (q + k // 8 + b + h) % 3 > 0, "query_offset": 4}
        return jnp.sin(function(q, k, v, score_mod=score_mod, sinks=sinks, **options)).sum()

    arrays = _arrays((2, 4), (4,), batch=(2,), queries=24, keys=28)
    expected = run(jax.grad(partial(step, dense), range(5)), *arrays)
    with jax.set_mesh(mesh(axis_type, x=2, y=2)):
        found = run(jax.grad(partial(step, attend), range(5)), *jax.device_put(arrays, [spec] * 3 + [P()] * 2))
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_offset": 0.5}, "query_offset must have an integer dtype"),
        ({"score_mod": lambda score: score}, r"score_mod must be a function of \(score, batch, head, query, key"),
        ({"mask_mod": lambda b, h, q, k: q - k}, "the result of mask_mod must have dtype bool"),
        ({"mask_mod": np.ones(3, bool)}, "mask_mod must be a function"),
        ({"mask_mod": lambda b, h, q, k: q > 0 and k > 0}, "mask_mod must be a function that JAX can trace"),
        ({"score_mod": lambda score, b, h, q, k: np.ones(3)[k]}, "jnp.asarray on a NumPy array"),
        ({"dropout_mask": np.ones(3)}, "dropout_mask must have dtype bool"),
        ({"dropout_mask": lambda b, h, q, k: q - k}, "the result of dropout_mask must have dtype bool"),
        ({"local_window_size": 1.5}, "local_window_size must be an integer"),
    ],
)
def test_an_option_of_the_wrong_type_is_named(options, message):
    with pytest.raises(TypeError, match=f"dot_product_attention: .*{message}"):
        attend(*np.ones((3, 3, 1, 2)), **options)
