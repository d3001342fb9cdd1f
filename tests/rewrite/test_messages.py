"""Message passing in many spellings keeps its values and derivatives, with indices in range and out of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.support import seeds, temporary_bytes
from tests.rewrite.support import assert_close, assert_same, derivatives, findings, replaced

NODES, TARGETS, EDGES, HEADS, WIDTH = 7, 5, 23, 2, 4
GATHERS = [
    lambda x, ids: x[ids],
    lambda x, ids: jnp.take(x, ids, 0),
    lambda x, ids: jnp.take(x, ids, 0, mode="clip"),
    lambda x, ids: jnp.take(x, ids, 0, mode="wrap"),
    lambda x, ids: x.at[ids].get(mode="fill", fill_value=0.5),
    lambda x, ids: x.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False),
    lambda x, ids: jnp.take_along_axis(x, ids[:, None, None], 0, mode="clip"),
    lambda x, ids: x.T[..., ids].T,
    lambda x, ids: x.reshape(len(x), -1)[ids].reshape(len(ids), *x.shape[1:]),
    lambda x, ids: jax.vmap(lambda i: x[i])(ids),
]
SCATTERS = [
    lambda start, rows, ids: jax.ops.segment_sum(rows, ids, len(start)),
    lambda start, rows, ids: jax.ops.segment_sum(rows.reshape(len(ids), -1), ids, len(start), mode="clip"),
    lambda start, rows, ids: start.at[ids].add(rows),
    lambda start, rows, ids: start.at[ids].add(rows, mode="promise_in_bounds"),
    lambda start, rows, ids: start.T.at[..., ids].add(rows.T, mode="clip"),
]
# Each keeps the messages a weight times the rows of a table.
FACTORS = [
    lambda rows, a: rows * a["edges"][:, None, None],
    lambda rows, a: a["heads"][..., None] * rows,
    lambda rows, a: jnp.einsum("eh,ehd->ehd", a["heads"], rows),
    lambda rows, a: rows / (1 + a["edges"] ** 2)[:, None, None],
    lambda rows, a: rows * a["nodes"][a["senders"], None, None] * a["nodes"][a["receivers"], None, None],
    lambda rows, a: rows * a["matrix"][0] / 3,
    lambda rows, a: rows * a["mask"][:, None, None],
    lambda rows, a: jnp.where(a["mask"][:, None, None], rows, 0),
    lambda rows, a: jnp.where(a["mask"][:, None, None], 0, rows),
    lambda rows, a: rows * a["wide"],
]
# These come straight after the gather.
MAPS = [
    lambda rows, a: rows,
    lambda rows, a: rows,
    lambda rows, a: rows @ a["matrix"] + a["matrix"][0],
    lambda rows, a: jnp.tanh(-rows) - rows.sum(-1, keepdims=True),
]
NEAR_MISSES = [
    lambda rows, a: rows + a["edges"][:, None, None],
    lambda rows, a: rows - a["x"][a["receivers"]],
    lambda rows, a: jnp.where(a["mask"][:, None, None], rows, 1),
    lambda rows, a: jnp.where(a["wide"] > 0, rows, 0),
    lambda rows, a: rows - jnp.nansum(rows, 0),
    lambda rows, a: rows[::-1],
    lambda rows, a: a["edges"][:, None, None] / (1 + rows * rows),
    lambda rows, a: rows.reshape(HEADS, EDGES, WIDTH).swapaxes(0, 1),
]


def arrays(rng, *, in_range=False):
    shapes = {
        "x": (NODES, HEADS, WIDTH),
        "y": (TARGETS, HEADS, WIDTH),
        "nodes": (NODES,),
        "edges": (EDGES,),
        "heads": (EDGES, HEADS),
        "wide": (EDGES, HEADS, WIDTH),
        "matrix": (WIDTH, WIDTH),
        "tall": (3 * WIDTH, 3),
    }
    counts = {"senders": NODES, "receivers": TARGETS}
    ids = {key: rng.integers(*(0, n) if in_range else (-n - 1, n + 1), EDGES, np.int32) for key, n in counts.items()}
    floats = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    return floats | ids | {"mask": rng.random(EDGES) < 0.7}


def one_of(rng, options):
    return options[rng.integers(len(options))]


def perhaps_mapped(rng, layer):
    """The layer for one graph, or for a batch that differs in some or all of its arrays."""
    first, second = (arrays(rng, in_range=not rng.integers(3)) for _ in range(2))
    mapped = one_of(rng, [(), (), ("x", "y"), ("receivers",), ("senders", "x"), set(first) - {"matrix", "tall"}])
    axes = {key: 0 if key in mapped else None for key in first}
    given = {key: np.stack([x, second[key]]) if key in mapped else x for key, x in first.items()}
    return jax.vmap(lambda a, _: layer(a), (axes, 0)) if mapped else lambda a, _: layer(a), given, np.arange(2)


@seeds(1, 60)
def test_random_sums_of_messages(seed):
    rng = np.random.default_rng(seed)
    gather, scatter = GATHERS[seed % len(GATHERS)], one_of(rng, SCATTERS)
    steps = [one_of(rng, MAPS), *(one_of(rng, FACTORS) for _ in range(rng.integers(3)))]

    def layer(a):
        rows = gather(a["x"], a["senders"])
        for step in steps:
            rows = step(rows, a)
        return jnp.nan_to_num(scatter(a["y"], rows, a["receivers"]), nan=1), a["y"]

    call = perhaps_mapped(rng, layer)
    assert "message passing" in replaced(*call)
    assert_same(*call)


@seeds(1, 16)
def test_near_misses_keep_their_meaning(seed):
    rng = np.random.default_rng(seed)
    scatter = one_of(rng, SCATTERS)

    def layer(a):
        return scatter(a["y"], NEAR_MISSES[seed % len(NEAR_MISSES)](a["x"][a["senders"]], a), a["receivers"])

    given = arrays(rng)
    assert "message passing" not in replaced(layer, given)
    assert_same(layer, given)


@seeds(0, 16)
def test_random_extremes_with_ties_infinities_and_nan(seed):
    rng = np.random.default_rng(seed)
    gather, scatter = one_of(rng, GATHERS), [jax.ops.segment_max, jax.ops.segment_min][seed % 2]

    def layer(a):
        return scatter(gather(a["x"], a["senders"]), a["receivers"], 2 * TARGETS)

    given = arrays(rng, in_range=seed % 3 == 0)
    levels = [0, 1, 2, -np.inf, np.inf, np.nan] if seed % 4 < 2 else [0, 1, 2]
    given["x"] = np.float32(rng.choice(levels, given["x"].shape))
    if seed >= 8:
        layer, given = jax.vmap(layer), jax.tree.map(lambda x: np.stack([x, x[::-1]]), given)
    assert replaced(layer, given) == ["message passing"]
    ours, theirs = (derivatives(f, (given,)) for f in (jaxops.optimize(layer, always=True), layer))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


def test_an_extreme_with_a_start_of_its_own_is_left_alone():
    (found,) = findings(lambda a: a["y"].at[a["receivers"]].max(a["x"][a["senders"]]), arrays(np.random.default_rng(0)))
    assert "start of their own" in found.detail


SCORES = [
    ("edge scores", lambda s, r, a: (s * r).sum(-1)),
    ("edge projection", lambda s, r, a: jnp.concatenate([s, a["wide"], r], -1) @ a["tall"]),
    ("edge scores", lambda s, r, a: jnp.einsum("ehd,ehd->he", s, r) / 2),
    ("edge scores", lambda s, r, a: (r * a["matrix"][0] * s / 2).sum((1, 2))),
    ("edge scores", lambda s, r, a: (s @ a["matrix"] * r).mean(-1, keepdims=True)),
    ("edge projection", lambda s, r, a: jnp.einsum("do,ehd->oeh", a["tall"], jnp.concatenate([s, r, s], -1))),
    ("edge projection", lambda s, r, a: (s * a["matrix"][:2]).sum(-1) + r @ a["matrix"][2]),
    (None, lambda s, r, a: (s * r).sum(0)),
    (None, lambda s, r, a: (s * r * a["wide"]).sum(-1)),
    (None, lambda s, r, a: jnp.einsum("ehd,fhd->ef", s, r)),
    (None, lambda s, r, a: jnp.concatenate([s, r]) @ a["matrix"]),
]


@seeds(1, 44)
def test_random_scores_of_edges(seed):
    rng = np.random.default_rng(seed)
    (kind, score), gather = SCORES[seed % len(SCORES)], one_of(rng, GATHERS)

    def layer(a):
        scores = score(gather(a["x"], a["senders"]), gather(a["y"], a["receivers"]), a)
        return scores, a["nodes"].at[a["senders"]].add(a["edges"])

    call = perhaps_mapped(rng, layer)
    assert kind in replaced(*call) if kind else not replaced(*call)
    assert_same(*call)


def attention(a):
    """One gather feeds both the logits and the messages, whose weights follow from those logits."""
    sent, received = a["x"][a["senders"]], a["x"][a["receivers"]]
    logits = jnp.concatenate([sent, received], -1) @ a["tall"][: 2 * WIDTH, :1]
    return jax.ops.segment_sum(sent * jnp.exp(jax.nn.leaky_relu(logits) / 4), a["receivers"], TARGETS)


def test_a_node_without_edges_spreads_no_nan():
    given = arrays(np.random.default_rng(0), in_range=True)
    given["senders"] %= NODES - 1
    given["x"][-1] = np.nan
    assert sorted(replaced(attention, given)) == ["edge projection", "message passing"]
    ours, theirs = (
        derivatives(f, (given,), tangents=False) for f in (jaxops.optimize(attention, always=True), attention)
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(theirs))
    assert_close(ours, theirs)


def test_rows_that_are_needed_anyway_are_left_alone():
    def layer(a):
        return attention(a), jnp.sin(rows := a["x"][a["senders"]]), jax.ops.segment_sum(rows, a["receivers"], TARGETS)

    *others, last = findings(layer, arrays(np.random.default_rng(0)))
    assert all(x.replaced for x in others)
    assert "also used at test_messages.py" in last.detail


def mean(x, senders, receivers):
    rows = x[senders]
    total, count = (jax.ops.segment_sum(terms, receivers, len(x)) for terms in (rows, jnp.ones_like(rows)))
    return total / jnp.maximum(count, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_a_mean_with_narrow_and_unsigned_indices(dtype):
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((100, 3), np.float32), rng.integers(-128, 128, (2, 400)).astype(dtype)
    assert replaced(mean, x, *ids) == ["message passing"] * 2
    assert_same(mean, x, *ids)


@pytest.mark.slow
def test_half_precision_rows_are_summed_in_the_dtype_of_the_original():
    def layer(x, weights, ids):
        return jax.ops.segment_sum((x[ids] * weights[:, None]).astype(jnp.float32), ids, 1)

    call = jnp.ones((1, 2), "bfloat16"), jnp.ones(257, "bfloat16"), jnp.zeros(257, int)
    assert replaced(layer, *call) == ["message passing"]
    assert jaxops.optimize(layer, always=True)(*call).tolist() == [[257, 257]]


@pytest.mark.usefixtures("repeatable")  # it pays only on a CPU
def test_a_small_graph_is_left_alone_and_a_large_one_is_not():
    def call(nodes):
        return mean, jax.ShapeDtypeStruct((nodes, 128), "float32"), *[jax.ShapeDtypeStruct((20 * nodes,), "int32")] * 2

    assert [len(replaced(*call(nodes), always=False)) for nodes in (100, 10_000)] == [0, 2]


@pytest.mark.usefixtures("repeatable")
def test_a_sum_of_narrow_rows_is_replaced_only_if_it_has_weights():
    def plain(x, senders, receivers):
        return jax.ops.segment_sum(x[senders], receivers, len(x))

    def weighted(x, senders, receivers):
        return jax.ops.segment_sum(x[senders] * (senders % 3)[:, None], receivers, len(x))

    x, ids = jax.ShapeDtypeStruct((10_000, 64), "float32"), jax.ShapeDtypeStruct((200_000,), "int32")
    assert [len(replaced(f, x, ids, ids, always=False)) for f in (plain, weighted)] == [0, 1]


@pytest.mark.slow
def test_a_large_graph_holds_no_row_for_each_edge():
    x, ids = jax.ShapeDtypeStruct((10_000, 128), "float32"), jax.ShapeDtypeStruct((10**6,), "int32")
    assert temporary_bytes(jaxops.optimize(mean), x, ids, ids) < 4 * 128 * 10**6 / 5
