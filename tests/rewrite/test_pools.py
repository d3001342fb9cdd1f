"""Pools in every layout keep their values and derivatives, and so do the windows that are left alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jaxops
from jaxops._core import backend
from tests.ops.support import seeds
from tests.rewrite.support import assert_same, findings, replaced

REDUCERS = {"max pool": (-np.inf, lax.max), "min pool": (np.inf, lax.min), "sum pool": (0.0, lax.add)}


def drawn(rng, kind):
    """A pool, its input, and whether it can be replaced."""
    before, rank, after = rng.integers([0, 1, 0], [3, 4, 2])
    flaw = rng.choice(["", "crop", "spread"], p=[0.8, 0.1, 0.1])

    def spatial(values, other):
        return [other] * before + list(values) + [other] * after

    sizes = spatial([int(rng.integers(2, 4)), *rng.integers(1, 4, rank - 1).tolist()], 1)
    strides = spatial(rng.integers(1, 4, rank).tolist(), 1)
    padding = spatial(rng.integers(0, 5, (rank, 2)).tolist(), [0, 0])
    # lax has no gradient for a dilated maximum.
    gaps = spatial(rng.integers(1, 3 if kind == "sum pool" else 2, rank).tolist(), 1)
    spread = spatial([1 + (flaw == "spread")] * rank, 1)
    padding[before][0] = -1 if flaw == "crop" else padding[before][0]

    def pool(x):
        return lax.reduce_window(x, *REDUCERS[kind], sizes, strides, padding, spread, gaps)

    shape = [*rng.integers(1, 4, before), *rng.integers(6, 9, rank), *rng.integers(1, 4, after)]
    if rng.integers(2):
        shape.insert(axis := int(rng.integers(len(shape) + 1)), 2)
        pool = jax.vmap(pool, axis)
    return pool, np.float32(rng.permutation(int(np.prod(shape))).reshape(shape)) / 8, not flaw


@seeds(1, 48)
def test_random_pools(seed):
    kind = list(REDUCERS)[seed % 3]
    pool, x, is_replaced = drawn(np.random.default_rng(seed), kind)
    assert replaced(pool, x) == [kind] * is_replaced
    if is_replaced:
        assert_same(pool, x)
    else:
        np.testing.assert_array_equal(jaxops.optimize(pool, always=True)(x), pool(x))


@pytest.mark.parametrize("kind", ["max pool", pytest.param("min pool", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_the_first_of_tied_extremes_takes_the_gradient(kind, dtype):
    def pool(x):
        return lax.reduce_window(x, *REDUCERS[kind], (1, 3, 3), (1, 2, 2), "SAME")

    x = jnp.asarray(np.random.default_rng(0).choice([-np.inf, 0, 1, np.inf], (2, 8, 9), p=[0.1, 0.4, 0.4, 0.1]), dtype)
    ours, theirs = (jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x) for f in (jaxops.optimize(pool, always=True), pool))
    np.testing.assert_array_equal(ours, theirs)


def test_a_count_stays_a_whole_number():
    def counts(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 49), (1, 1), "VALID")

    x = np.float32(np.tri(50, 49, -1))
    assert replaced(counts, x) == ["sum pool"]
    assert jaxops.optimize(counts, always=True)(x).ravel().tolist() == list(range(50))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "kind"),
    [
        (lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"), "max pool"),
        (lambda x: linen.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False), "sum pool"),
        (jax.vmap(eqx.nn.MaxPool2d(3, 2, 1, use_ceil=True)), "max pool"),
        (jax.vmap(eqx.nn.AvgPool2d(2, 2)), "sum pool"),
    ],
)
def test_the_pools_of_libraries(pool, kind):
    x = np.random.default_rng(0).standard_normal((2, 6, 7, 8), np.float32)
    assert replaced(pool, x) == [kind]
    assert_same(pool, x)


def test_another_reducer_is_left_alone_with_advice():
    def pool(x):
        return lax.reduce_window(x, 0.0, lax.max, (2,), (2,), "VALID")

    (found,) = findings(pool, x := np.float32([-1, -2, 3, 4]))
    assert not found.replaced
    assert "lax.max with -inf" in found.detail
    assert jaxops.optimize(pool)(x).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("kind", "size", "pays"),
    [("max pool", 16, True), ("max pool", 17, False), ("sum pool", 39, True), ("sum pool", 40, False)],
)
def test_a_long_maximum_and_a_sum_of_everything_do_not_pay(kind, size, pays):
    def pool(x):
        return lax.reduce_window(x, *REDUCERS[kind], (size,), (1,), "VALID")

    for device, is_paid in {"cpu": pays, "accelerator": pays and kind == "max pool"}.items():
        with backend.forced(device):
            assert replaced(pool, np.ones(40, np.float32), always=False) == [kind] * is_paid
