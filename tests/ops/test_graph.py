"""Message passing beside `jax.ops` and SciPy, with padding, ties and long sums."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from scipy import sparse

import jaxops
from benchmarks.cases.graphs import plain_bag
from benchmarks.libraries import plain_aggregate, plain_dot
from tests.ops.records import graph
from tests.ops.records._record import normal
from tests.ops.support import assert_close, assert_like, check, run, seeds, summed, temporary_bytes

REDUCTIONS = ["sum", "mean", "max", "min"]


@seeds(0, 4)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_random_graphs_of_several_runs_beside_jax_ops(reduce, seed):
    rng = np.random.default_rng([seed, REDUCTIONS.index(reduce)])
    (sources, targets), count, width = rng.integers(1, 900, 2).tolist(), rng.integers(1500, 2500), rng.integers(40, 90)
    senders, receivers = rng.integers(-1, [[sources + 1], [targets + 1]], (2, count))
    kept = (senders >= 0) & (senders < sources) & (receivers >= 0) & (receivers < targets)
    options = {"num_nodes": targets, "reduce": reduce}
    assert_like(
        lambda x, weights: jaxops.aggregate(x, senders, receivers, weights=weights, **options),
        lambda x, weights: plain_aggregate(x, senders[kept], receivers[kept], weights[kept], **options),
        [normal(rng, sources, width), normal(rng, count)],
    )


@seeds(1, 4)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_random_bags_beside_jax_numpy(reduce, seed):
    """Ids repeat, so without weights there are ties."""
    rng = np.random.default_rng([seed, REDUCTIONS.index(reduce)])
    ids = rng.integers(0, 50, (*rng.integers(1, 9, seed % 3), rng.integers(1, 200)))
    arrays = [normal(rng, 50, 70), *normal(rng, seed % 2, *ids.shape)]
    assert_like(
        lambda table, weights=None: jaxops.embedding_bag(table, ids, weights=weights, reduce=reduce),
        lambda table, weights=None: plain_bag(table, ids, weights, reduce),
        arrays,
    )


def test_heads_beside_scipys_sparse_products():
    rng = np.random.default_rng(0)
    x, weights, (senders, receivers) = normal(rng, 30, 4, 32), normal(rng, 1500, 4), rng.integers(0, 30, (2, 1500))
    expected = [sparse.coo_array((weights[:, h], (receivers, senders)), (30, 30)) @ x[:, h] for h in range(4)]
    assert_close(jaxops.aggregate(x, senders, receivers, 30, weights=weights), np.stack(expected, 1), 1e-5)
    assert_like(
        *(partial(f, senders=senders, receivers=receivers) for f in (jaxops.edge_dot, plain_dot)), [x, -x[::-1]]
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("sender", "receiver"), [(-1, 0), (2, 0), (1, -1), (1, 1)])
def test_a_dropped_edge_counts_for_nothing_whatever_it_holds(reduce, sender, receiver):
    def received(x, weights, senders, receivers):
        return jaxops.aggregate(x, senders, receivers, 1, weights=weights, reduce=reduce)

    found = summed(received, np.float32([3, nan]), np.float32([2, nan]), np.int32([0, sender]), np.int32([0, receiver]))
    assert [x.tolist() for x in found[:3]] == [[6], [2, 0], [3, 0]]


def test_a_dropped_edge_has_no_score_and_ignores_its_upstream_gradient():
    a, ends = np.float32([[2], [nan]]), ([0, 1, -1], [0, 2, 1])
    assert jaxops.edge_dot(a, a, *ends).tolist() == [4, 0, 0]
    assert [g.tolist() for g in jaxops.edge_dot_bp(a, a, *ends, [1, nan, inf])] == [[[2], [0]]] * 2


def test_nan_in_one_head_stays_there():
    a = np.float32([[[1, 2], [nan, 1]]])
    np.testing.assert_array_equal(jaxops.edge_dot(a, a, [0], [0]), [[5, nan]])


@pytest.mark.parametrize(
    "largest",
    [
        lambda x: jaxops.aggregate(x, [0, 1, 2], [0, 0, 0], 1, reduce="max")[0],
        lambda x: jaxops.embedding_bag(x, [0, 1, 2], reduce="max"),
    ],
    ids=["aggregate", "embedding_bag"],
)
def test_the_largest_message_at_ties_nan_and_minus_infinity(largest):
    check(largest, [5, -inf, 5], 5, [0.5, 0, 0.5])
    check(largest, [1, nan, 2], nan, nan)
    check(largest, [-inf] * 3, -inf, 0)


def test_a_large_bag_finds_nan():
    table = np.zeros((4096, 16), np.float32)
    table[1234] = nan
    assert np.isnan(jaxops.embedding_bag(table, np.arange(4096), reduce="max")).all()


@pytest.mark.slow
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_edges_and_no_nodes(reduce):
    x, none = np.ones((2, 3), np.float32), np.zeros(0, int)
    for function, shape in [
        (lambda x: jaxops.aggregate(x, none, none, 4, reduce=reduce), (4, 3)),
        (lambda x: jaxops.aggregate(x, [0], [0], 0, reduce=reduce), (0, 3)),
        (lambda x: jaxops.aggregate(x[:0], [0], [0], 1, weights=x[:1, 0], reduce=reduce), (1, 3)),
        (lambda x: jaxops.embedding_bag(x, none.reshape(2, 0), reduce=reduce), (2, 3)),
    ]:
        assert [y.tolist() for y in summed(function, x)] == [np.zeros(shape).tolist(), np.zeros_like(x).tolist()]


def test_a_half_precision_row_that_is_used_a_thousand_times():
    ids = np.zeros(1000, int)
    check(lambda table: jaxops.embedding_bag(table, ids), [1], 1000, 1000, dtype="bfloat16")
    check(lambda x: jaxops.aggregate(x, ids, ids, 1), [1], 1000, 1000, dtype="bfloat16")


def test_millions_of_edges_into_one_node_keep_their_digits():
    ids = jnp.zeros(4_000_000, int)
    assert run(lambda ids: jaxops.aggregate(np.float32([0.1]), ids, ids, 1), ids).item() == pytest.approx(4e5, rel=1e-5)


def test_a_padded_batch_of_graphs_under_vmap():
    rng = np.random.default_rng(0)
    x, (senders, receivers) = normal(rng, 3, 5, 2), rng.integers(-1, 5, (2, 3, 9))
    found = run(jax.vmap(lambda *arrays: jaxops.aggregate(*arrays, 5, reduce="max")), x, senders, receivers)
    expected = [graph.aggregated(*one, num_nodes=5, reduce="max") for one in zip(x, senders, receivers, strict=True)]
    assert_close(found, expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*REDUCTIONS, "edge_dot", "embedding_bag"])
def test_three_million_edges_of_64_features_fit_in_150_mb(name):
    x, ids, weights = map(
        jax.ShapeDtypeStruct, [(150_000, 64), (3_000_000,), (3_000_000,)], ["float32", "int32", "float32"]
    )

    def function(x, senders, receivers, weights):
        if name == "edge_dot":
            return jaxops.edge_dot(x, x, senders, receivers)
        if name == "embedding_bag":
            return jaxops.embedding_bag(x, senders.reshape(-1, 60), weights=weights.reshape(-1, 60))
        return jaxops.aggregate(x, senders, receivers, len(x), weights=weights, reduce=name)

    assert temporary_bytes(function, x, ids, ids, weights) < 150e6


@pytest.mark.slow
def test_a_hessian_product_holds_no_row_for_each_edge():
    def gradient(x, ids):
        def loss(x):
            return jnp.sin(jaxops.aggregate(x, ids, ids, len(x), weights=jaxops.edge_dot(x, x, ids, ids[::-1]))).sum()

        return jax.grad(loss)(x)

    x, ids = jax.ShapeDtypeStruct((5000, 64), "float32"), jax.ShapeDtypeStruct((10**6,), "int32")
    assert temporary_bytes(gradient, x, ids) < 4 * 64 * 10**6 / 3
