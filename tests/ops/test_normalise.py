import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import nan

import jaxops
from tests.ops.support import assert_close, differences, run, slope

RNG = np.random.default_rng(0)
X, GRAD = RNG.standard_normal((2, 4, 5, 3), np.float32)
SCALE, BIAS = RNG.standard_normal((2, 3), np.float32)
WHERE = RNG.random((4, 5, 1)) < 0.7


def _loss(outputs, grad=GRAD):
    """It uses all three outputs."""
    y, mean, variance = outputs
    return (y * grad).sum() + (mean**3).sum() + (variance**2).sum()


def _reference(x):
    mean, variance = x.mean((0, 1)), x.var((0, 1))
    return _loss(((x - mean) / np.sqrt(variance + 1e-5) * SCALE + BIAS, mean, variance))


@pytest.mark.parametrize("where", [None, WHERE], ids=["whole", "masked"])
def test_it_gives_the_values_and_gradients_of_flax(where):
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)
    present = True if where is None else where

    def flax(x, scale, bias):
        state = {"params": {"scale": scale, "bias": bias}, "batch_stats": {"mean": 0 * bias, "var": 0 * bias}}
        layer = linen.BatchNorm(use_running_average=False, momentum=0)
        y, state = layer.apply(state, x, mask=None if where is None else np.broadcast_to(where, x.shape), mutable=True)
        return y * present, state["batch_stats"]["mean"], state["batch_stats"]["var"]

    def results(f):
        return [*f(X, SCALE, BIAS), *jax.grad(lambda *arrays: _loss(f(*arrays)), (0, 1, 2))(X, SCALE, BIAS)]

    found = run(lambda: (results(lambda *arrays: jaxops.batch_norm(*arrays, where=where)), results(flax)))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.slow
def test_the_statistics_have_derivatives_of_their_own(x64):
    def loss(x):
        return _loss(jaxops.batch_norm(x.reshape(X.shape), SCALE, BIAS))

    def bp(x):
        _, mean, variance = jaxops.batch_norm(x := x.reshape(X.shape))
        return jaxops.batch_norm_bp(x, SCALE, None, (GRAD, 3 * mean**2, 2 * variance))[0].ravel()

    def expected(x):
        return differences(lambda x: _reference(x.reshape(X.shape)), x, 1e-4)

    x, direction = np.float64(X).ravel(), np.float64(GRAD).ravel()
    for gradient, curve in run(lambda x: [jax.jvp(f, (x,), (direction,)) for f in (jax.grad(loss), bp)], x):
        assert_close(gradient, expected(x), 1e-6)
        assert_close(curve, slope(expected, x, direction, 1e-4), 1e-5)


def test_no_cancellation_or_overflow(tuning):
    columns = {
        (1e4, 1e4 + 1, 1e4 + 2): [-(1.5**0.5), 0, 1.5**0.5],
        (1e7, 1e7 + 1, 1e7 + 1): [-(2**0.5), 0.5**0.5, 0.5**0.5],
        (1000.1,) * 3: [0] * 3,
        (3e20,) * 3: [0] * 3,
        (-1e20, 0, 1e20): [-(1.5**0.5), 0, 1.5**0.5],
    }
    y, pullback = run(lambda x: jax.vjp(lambda x: jaxops.batch_norm(x)[0], x), np.float32(list(columns)).T)
    np.testing.assert_allclose(y.T, list(columns.values()), rtol=1e-4)
    assert np.isfinite(run(lambda pullback: pullback(y + 1), pullback)).all()


def test_what_is_masked_is_absent():
    x, where = np.float32([[1, nan], [3, 5], [nan, 7]]), np.array([[1, 0], [1, 0], [0, 0]], bool)

    def results(x):
        outputs, pullback = jax.vjp(lambda x: jaxops.batch_norm(x, bias=[9.0, 9.0], eps=0, where=where), x)
        return outputs, pullback((x, jnp.ones(2), jnp.ones(2)))[0]

    (y, mean, variance), gradient = run(results, x)
    assert (y.tolist(), mean.tolist(), variance.tolist()) == ([[8, 0], [10, 0], [0, 0]], [2, 0], [1, 0])
    assert gradient.tolist() == [[-0.5, 0], [1.5, 0], [0, 0]]


def test_half_precision_has_float32_statistics_and_sums():
    x, bias = jnp.ones((1000, 1), jnp.bfloat16), jnp.zeros(1, jnp.bfloat16)
    assert [part.dtype for part in jax.eval_shape(jaxops.batch_norm, x)] == ["bfloat16", "float32", "float32"]
    _, of_scale, of_bias, *_ = jaxops.batch_norm_bp(x, None, bias, x)
    assert (of_scale, of_bias.dtype, of_bias) == (None, jnp.bfloat16, 1000)


@pytest.mark.parametrize("across", ["vmap", "shard_map"])
def test_the_members_of_a_named_axis_form_one_batch(across):
    def member(x, scale, where):
        return jaxops.batch_norm(x, scale, BIAS, where=where, axis_name="members")

    mesh = jax.make_mesh((4,), ("members",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    split, whole = jax.P("members"), jax.P()
    together = {
        "vmap": jax.vmap(member, (0, None, 0), (0, None, None), "members"),
        "shard_map": jax.shard_map(member, mesh=mesh, in_specs=(split, whole, split), out_specs=(split, whole, whole)),
    }[across]

    def results(f):
        gradient = jax.grad(lambda x, scale: _loss(f(x, scale, WHERE)), (0, 1))
        point, direction = jax.tree.map(jnp.array, ((X, SCALE), (GRAD, BIAS)))  # shard_map takes no NumPy primal
        return jax.tree.leaves((f(X, SCALE, WHERE), jax.jvp(gradient, point, direction)))

    expected = run(lambda: results(lambda x, scale, where: jaxops.batch_norm(x, scale, BIAS, where=where)))
    for actual, wanted in zip(run(lambda: results(together)), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


def test_statistics_and_axes_that_make_no_sense():
    with pytest.raises(ValueError, match="batch_norm: mean and variance must be given together, got only mean"):
        jaxops.batch_norm(X, mean=BIAS)
    with pytest.raises(ValueError, match=r"batch_norm: axis_name must name an axis .* got 'members'"):
        jaxops.batch_norm(X, axis_name="members")


def test_a_mean_whose_sum_would_overflow():
    x = np.float32([[3e38], [3e38], [2e38], [-1e38]])
    np.testing.assert_allclose(run(lambda x: jaxops.batch_norm(x)[1], x), [1.75e38], rtol=1e-6)
    [loss] = jaxops.execute("absolute_difference_loss", [x, np.float32(1), 0 * x], [3])
    np.testing.assert_allclose(loss, 2.25e38, rtol=1e-6)
