"""Attention over a cache of keys and values, as in generation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import backend
from tests.ops.attention_support import dense, small_tiles, visits  # noqa: F401
from tests.ops.support import TOLERANCE, assert_close, mesh, run, run_without_gathers

attend = jaxops.dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)
FILLED = np.int32([0, 7, 8, 30])


def _arrays(queries, keys=37):
    return [*map(np.random.default_rng(0).standard_normal, [(4, queries, 4, 5), *[(4, keys, 2, 5)] * 2])]


@pytest.mark.usefixtures("small_tiles", "tuning")
@pytest.mark.parametrize(
    ("queries", "dtype", "cache"),
    [
        (1, "float32", "float8_e4m3fn"),
        slow(3, "float32", "bfloat16"),
        slow(1, "bfloat16", "float8_e5m2"),
        slow(3, "float16", "float8_e4m3fn"),
    ],
)
def test_a_narrow_cache_whose_unfilled_part_holds_nan(queries, dtype, cache):
    q, k, v = (x.astype(jnp.dtype(own)) for x, own in zip(_arrays(queries), (dtype, cache, cache), strict=True))
    with jax.enable_x64():
        expected = np.asarray(run(partial(dense, is_causal=True, query_offset=FILLED), *map(np.float64, (q, k, v))))
    for x in (k, v):
        x[np.arange(37) >= FILLED[:, None] + queries] = np.nan
    for function in (attend, jaxops.flax_attention):
        found = run(lambda *xs, f=function: f(*xs[:3], is_causal=True, query_offset=xs[3]), q, k, v, FILLED)
        assert found.dtype == dtype
        assert_close(found, expected, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize(
    ("dtype", "cache"), [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float8_e4m3fn")]
)
def test_a_cache_that_is_read_at_once_keeps_each_nan_to_those_who_see_it(key_heads, dtype, cache):
    rng, group = np.random.default_rng(key_heads), 4 // key_heads
    q = rng.standard_normal((4, 1, 4, 5)).astype(jnp.dtype(dtype))
    k, v = (rng.standard_normal((4, 37, key_heads, width)).astype(jnp.dtype(cache)) for width in (5, 3))
    step = jax.jit(lambda offset, *arrays: attend(*arrays, is_causal=True, query_offset=offset))
    for filled in (FILLED, FILLED // 3):  # on both sides of half the cache
        with jax.enable_x64():
            exact = np.asarray(run(partial(dense, is_causal=True, query_offset=filled), *map(np.float64, (q, k, v))))
        for index, place in [(None, 0), (0, 1), (1, 1), (0, 33), (1, 33)]:
            arrays, expected = [k.copy(), v.copy()], exact.copy()
            if index is not None:
                arrays[index][3, place, 0, 2] = np.nan
                expected[3, :, : group * (place == 1)] = np.nan
            with backend.forced("accelerator"):
                assert_close(step(filled, q, *arrays), expected, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "repeatable")
@pytest.mark.parametrize(("heads", "counts"), [(4, [1, 1, 1, 4]), (2, [2, 1, 2, 4])])
def test_the_tiles_read_a_half_precision_cache_only_to_skip_or_to_repair(heads, counts, visits):  # noqa: F811
    def step(offset, *arrays):
        return attend(*arrays, is_causal=True, query_offset=offset)

    query, (clean, spoilt) = np.ones((1, heads, 3), jnp.bfloat16), np.ones((2, 64, 2, 3), jnp.bfloat16)
    spoilt[45] = np.nan
    calls = [(20, clean, clean), (40, clean, clean), (20, spoilt, clean), (40, clean, spoilt)]
    with backend.forced("accelerator"):
        assert [len(visits(step, offset, query, *cache)) for offset, *cache in calls] == counts


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axis", [0, None])
def test_under_a_vmap_with_one_offset_or_many(axis):
    offsets = FILLED if axis == 0 else FILLED[1]
    members = jax.vmap(lambda *xs: attend(*xs[:3], is_causal=True, query_offset=xs[3]), (0, 0, 0, axis))
    expected = run(partial(dense, is_causal=True, query_offset=offsets), *_arrays(2))
    assert_close(run(members, *_arrays(2), offsets), expected, 2e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("spec", [P("x", None, "y"), P("x", "y")], ids=["heads", "sequence"])
def test_an_accelerator_leaves_a_sharded_cache_where_it_is(spec, axis_type):
    step, (q, k, v) = partial(attend, is_causal=True, query_offset=FILLED), _arrays(1, 36)
    with jax.set_mesh(mesh(axis_type, x=2, y=2)), backend.forced("accelerator"):
        arrays = jax.device_put([q, k, v], [P("x", None, *spec[2:]), spec, spec])
        found = run_without_gathers(step, *arrays)
    assert_close(found, run(partial(dense, is_causal=True, query_offset=FILLED), q, k, v), 2e-5)


@pytest.mark.slow
def test_the_gradients_of_a_narrow_cache_have_its_dtype():
    q, k, v = (
        x.astype(dtype) for x, dtype in zip(_arrays(2), (np.float32, jnp.float8_e4m3fn, jnp.bfloat16), strict=True)
    )
    expected = run(lambda *xs: jax.vjp(dense, *xs)[1](q), *map(np.float32, (q, k, v)))
    for found in (jax.vjp(attend, q, k, v)[1](q), jaxops.dot_product_attention_bp(q, k, v, None, None, q)):
        for x, gradient, exact, tolerance in zip((q, k, v), found, expected, (2e-5, 0.06, 4e-3), strict=False):
            assert gradient.dtype == x.dtype
            assert_close(gradient, exact, tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "repeatable")
@pytest.mark.parametrize(
    ("kind", "queries", "counts"), [("cpu", 1, [1, 3]), ("cpu", 4, [2, 3]), ("accelerator", 1, [1, 2])]
)
def test_work_follows_the_filled_part(kind, queries, counts, visits):  # noqa: F811
    def step(offset, *arrays):
        return attend(*arrays, is_causal=True, query_offset=offset)

    with backend.forced(kind):
        found = [len(visits(step, offset, np.ones((queries, 1, 3)), *np.ones((2, 64, 1, 3)))) for offset in (5, 17)]
    assert found == counts


@pytest.mark.parametrize("queries", [1, slow(8)])
@pytest.mark.parametrize("dtype", [slow("float32"), "bfloat16", slow("float16"), slow("float8_e4m3fn")])
def test_no_copy_of_the_cache_is_made(dtype, queries):
    cache, query = jax.ShapeDtypeStruct((8, 8192, 4, 64), dtype), jax.ShapeDtypeStruct((8, queries, 8, 64), "float32")
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(lambda offset, *arrays: attend(*arrays, is_causal=True, query_offset=offset))
        temporaries = program.lower(0, query, cache, cache).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < cache.size / 2  # half of the keys in float8


_PLACED = {"local_window_size": 3, "score_mod": lambda score, b, h, q, k: score - (h + 1) * (q - k) / 4}


def test_a_linen_layer_that_decodes_gives_what_the_whole_sequence_gives():
    x = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)
    layer = partial(linen.MultiHeadDotProductAttention, 2)
    ours = layer(decode=True, attention_fn=partial(jaxops.flax_attention, is_causal=True, **_PLACED))
    theirs = layer(attention_fn=lambda query, key, value: dense(query, key, value, is_causal=True, **_PLACED))

    def both(x):
        state = layer(decode=True).init(jax.random.key(0), x)

        def step(cache, token):
            out, new = ours.apply({**state, **cache}, token[:, None], mutable="cache")
            return new, out[:, 0]

        decoded = jax.lax.scan(step, {"cache": state["cache"]}, x.swapaxes(0, 1))[1].swapaxes(0, 1)
        return decoded, theirs.apply({"params": state["params"]}, x)

    assert_close(*run(both, x), 2e-5)


@pytest.mark.slow
def test_an_nnx_layer_that_decodes_may_keep_its_causal_flag():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it may lag behind the newest JAX
    x = np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)
    layer = nnx.MultiHeadAttention(2, 8, attention_fn=jaxops.flax_attention, rngs=nnx.Rngs(0))
    layer.init_cache(x.shape)
    decoded = [layer(x[:, i : i + 1], decode=True, is_causal=True) for i in range(5)]
    expected = nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))(x, decode=False, is_causal=True)
    assert_close(np.concatenate(decoded, 1), expected, 2e-5)


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (1, {"is_causal": True}),
        (2, {"is_causal": True, "mask": np.ones(37)}),
        (1, {"local_window_size": 3, "mask": np.ones(37)}),
        (1, {"score_mod": _PLACED["score_mod"], "mask": np.ones(37)}),
    ],
)
def test_flax_attention_refuses_fewer_queries_whose_places_it_cannot_know(queries, options):
    with pytest.raises(ValueError, match=f"query_offset must say where .*: {37 - queries} for the end, or 0"):
        jax.eval_shape(partial(jaxops.flax_attention, **options), *_arrays(queries))
    assert (
        jax.eval_shape(partial(jaxops.flax_attention, query_offset=0, **options), *_arrays(queries)).shape[1] == queries
    )
