import cProfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from numpy import inf, nan

import jaxops
from tests.ops.records import BY_NAME
from tests.ops.support import PRECISIONS, assert_close, assert_like, check, pulled, run, summed

RNG = np.random.default_rng(0)
X, WHERE = RNG.standard_normal((3, 5, 7, 6)), RNG.random((3, 5, 7, 6)) < 0.8
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    ("op", "layer", "shapes", "where"),
    [
        (jaxops.layer_norm, linen.LayerNorm(), [6, 6], None),
        (jaxops.rms_norm, linen.RMSNorm(), [6], WHERE),
        (partial(jaxops.group_norm, groups=3), linen.GroupNorm(3), [6, 6], None),
        slow(
            partial(jaxops.group_norm, groups=6, eps=0.1), linen.GroupNorm(6, epsilon=0.1, use_bias=False), [6], WHERE
        ),
        slow(partial(jaxops.layer_norm, axis=(1, 2, 3)), linen.LayerNorm(reduction_axes=(1, 2, 3)), [6, 6], WHERE),
        slow(partial(jaxops.layer_norm, axis=1), linen.LayerNorm(reduction_axes=1, feature_axes=1), [5, 5], None),
        slow(
            partial(jaxops.rms_norm, axis=(2, 3)),
            linen.RMSNorm(reduction_axes=(2, 3), feature_axes=(2, 3)),
            [(7, 6)],
            None,
        ),
    ],
)
def test_they_give_the_values_and_gradients_of_flax(op, layer, shapes, where, dtype):
    def flax(x, *parameters):
        y = layer.apply({"params": dict(zip(("scale", "bias"), parameters, strict=False))}, x, mask=where)
        return y if where is None else jnp.where(where, y, 0)

    assert_like(partial(op, where=where), flax, [X, *map(np.random.default_rng(1).standard_normal, shapes)], dtype)


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("op", [jaxops.layer_norm, partial(jaxops.group_norm, groups=1)], ids=["layer", "group"])
def test_no_cancellation_and_no_overflow(op):
    rows = {
        (1e4, 1e4 + 1, 1e4 + 2): [-(1.5**0.5), 0, 1.5**0.5],
        (1e7, 1e7 + 1, 1e7 + 1): [-(2**0.5), 0.5**0.5, 0.5**0.5],
        (1000.1,) * 7: [0] * 7,
        (3e20, 3e20): [0, 0],
        (-1e20, 1e20): [-1, 1],
        (1, 3): [-1, 1],
    }
    x = np.float32([[*row, *[nan] * (7 - len(row))] for row in rows])
    out, gradient = run(partial(pulled, partial(op, where=~np.isnan(x))), x)
    np.testing.assert_allclose(out, [[*row, *[0] * (7 - len(row))] for row in rows.values()], rtol=1e-5, atol=2e-7)
    assert np.isfinite(gradient).all()
    assert not gradient[np.isnan(x)].any()


@pytest.mark.slow
@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("places", [3, 20])
@pytest.mark.parametrize("mask", [None, (), (8,), (2, 1, 1), (0, 1), (2, 0, 8)], ids=str)
def test_groups_at_any_scale_under_any_mask(places, mask):
    """Few places and many take different layouts. In a mask's shape, 0 stands for the places."""
    rng = np.random.default_rng(0)
    x = np.float32(
        rng.integers(-9, 9, (2, places, 8)) * np.repeat([1, 1e20, 1e-25, 1], 2) + np.repeat([1e7, 0, 0, 0], 2)
    )
    where = None if mask is None else rng.random([size or places for size in mask]) < 0.7
    with np.errstate(divide="ignore", invalid="ignore"):
        expected = BY_NAME["group_norm"].reference(np.float64(x), groups=4, eps=0, where=mask is None or where)
    x = x if where is None else np.where(where, x, np.float32(nan))
    out, gradient = run(partial(pulled, partial(jaxops.group_norm, groups=4, eps=0, where=where)), x)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.slow
def test_the_derivatives_of_groups_over_many_places():
    op = partial(jaxops.group_norm, groups=2, where=WHERE[:1])
    jaxops.assert_gradients(op, X[:1], *X[1, 0, :2], order=2)


def test_without_a_mask_too():
    x = np.float32([[1000.1] * 7, [3e20] * 7, 1e7 + np.arange(7)])
    np.testing.assert_allclose(
        run(jaxops.layer_norm, x), [[0] * 7, [0] * 7, np.arange(-3, 4) / 2], rtol=1e-5, atol=2e-7
    )
    np.testing.assert_allclose(run(jaxops.rms_norm, np.float32([3e20, 4e20])), [0.72**0.5, 1.28**0.5], rtol=1e-6)


def test_the_gradient_of_a_half_precision_bias_is_summed_in_float32():
    *_, of_bias = summed(jaxops.layer_norm, jnp.ones((1000, 2), jnp.bfloat16), None, jnp.zeros(2, jnp.bfloat16))
    assert of_bias.tolist() == [1000, 1000]


def test_a_unit_vector_at_any_scale():
    scales = np.array([[0], [1e-25], [1e20]])
    slopes = [[0, 0], *(np.array([0.032, -0.024]) / scales[1:])]
    check(jaxops.l2_normalize, scales * [3, 4], (scales > 0) * [0.6, 0.8], slopes, rtol=1e-5)
    check(jaxops.l2_normalize, [0, 0], 0, 0, dtype="float16")


@pytest.mark.parametrize("max_norm", [1.0, 100.0])
def test_clipping_gives_the_values_and_gradients_of_optax(max_norm):
    def flat(clip, a, b):
        tree, norm = clip({"a": a, "rest": (None, b)})
        return jnp.concatenate([tree["a"].ravel(), tree["rest"][1], norm[None]])

    def theirs(tree):
        return optax.clip_by_global_norm(max_norm).update(tree, ())[0], optax.tree.norm(tree)

    ours = partial(jaxops.clip_by_global_norm, max_norm=max_norm)
    assert_like(partial(flat, ours), partial(flat, theirs), [X[0, 0], X[1, 1, 1]])


@pytest.mark.usefixtures("tuning")
def test_clipping_at_any_scale():
    for x, max_norm, expected, norm in [
        ([3e20, 4e20], 1, [0.6, 0.8], 5e20),
        ([3e38, 3e38], 1, [0.5**0.5] * 2, inf),
        ([3e-30, 4e-30], 1, [3e-30, 4e-30], 5e-30),
        ([nan, 1], 1, [nan, nan], nan),
        ([0, 0], 0, [0, 0], 0),
        ([3e20, 4e20], inf, [3e20, 4e20], 5e20),
    ]:
        clipped, found = jaxops.clip_by_global_norm(tuple(np.float32(x)), max_norm)
        np.testing.assert_allclose([*clipped, found], [*expected, norm], rtol=1e-6)
    assert jaxops.clip_by_global_norm_bp([0.0, 0.0], [1.0, 1.0], 0).tolist() == [0, 0]


def test_the_limit_may_be_traced_and_has_a_gradient():
    def total(limit):
        return jaxops.clip_by_global_norm([3.0, 4.0], limit)[0].sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(np.float32([1, 10, -1]))
    assert_close([values, slopes], [[1.4, 7, nan], [1.4, 0, nan]], 1e-6)
    for bad in (-1, nan, jnp.float32(-1)):
        with pytest.raises(ValueError, match="max_norm must be finite and 0 or more"):
            total(bad)
    with pytest.raises(ValueError, match=r"max_norm must have shape \(\)"):
        jax.jit(total)(np.ones(2))


@pytest.mark.slow
def test_the_work_of_tracing_grows_as_the_leaves_do():
    def calls(leaves):
        tree = [jax.ShapeDtypeStruct((3,), "float32")] * leaves
        with cProfile.Profile() as profile:
            jax.eval_shape(lambda tree: jax.vjp(partial(jaxops.clip_by_global_norm, max_norm=1.0), tree)[0], tree)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(400) < 4 * calls(100)


def test_clipping_keeps_each_dtype_and_any_structure():
    tree = {"half": np.float16([300, 400]), "none": None, "single": [np.zeros(1, np.float32)]}
    clipped, norm = jaxops.clip_by_global_norm(tree, 1.0)
    assert jax.tree.map(lambda x: x.dtype, clipped) == jax.tree.map(lambda x: x.dtype, tree)
    assert (clipped["half"].tolist(), norm.dtype, norm) == (np.float16([0.6, 0.8]).tolist(), jnp.float32, 500)
    assert_close(
        jaxops.clip_by_global_norm_bp(tree, (jax.tree.map(np.zeros_like, tree), 1.0), 1.0)["half"], [0.6, 0.8], 1e-3
    )
    assert jaxops.clip_by_global_norm({}, 1.0) == ({}, 0)
    with pytest.raises(ValueError, match="clip_by_global_norm_bp: grad must be one array or have the structure"):
        jaxops.clip_by_global_norm_bp(tree, {"other": 1.0}, 1.0)
    with pytest.raises(ValueError, match="clip_by_global_norm_bp: grad must be one array or have the structure"):
        jaxops.clip_by_global_norm_bp(tree, tree["half"], 1.0)


def test_the_gradient_of_a_long_row_keeps_its_digits():
    """The upstream gradient lies along x, so that of x is 0."""
    x, scale = np.ones((3, 2**18), np.float32), np.ones(2**18, np.float32)
    assert abs(run(lambda x, scale: jaxops.rms_norm_bp(x, scale, 0.1 * x, eps=0)[0], x, scale)).max() < 0.1 * 2e-5


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("centred", [False, True], ids=["rms", "layer"])
def test_the_gradient_at_any_scale_of_the_input_and_of_the_upstream_gradient(centred):
    """Their product may leave the range of floats, though the gradient does not."""
    sizes = np.array([[1, 1], [1e18, 1e25], [1e35, 1e35], [1e-10, 1e-32], [1e-30, 1e-30], [1e30, 1], [1e-30, 1]])
    x, grad = np.float32(sizes.T[..., None] * np.random.default_rng(0).standard_normal((2, len(sizes), 37)))
    deviations, change = (np.float64(y) - centred * np.float64(y).mean(1, keepdims=True) for y in (x, grad))
    root = np.sqrt((deviations**2).mean(1, keepdims=True))
    z = deviations / root
    expected = (change - z * (change * z).mean(1, keepdims=True)) / root
    op = partial(jaxops.layer_norm if centred else jaxops.rms_norm, eps=0)
    [found] = run(lambda x, grad: jax.vjp(op, x)[1](grad), x, grad)
    units = abs(expected).max(1, keepdims=True)
    np.testing.assert_allclose(found / units, expected / units, atol=1e-6)


@pytest.mark.usefixtures("tuning")
def test_equal_values_of_any_size_have_the_gradient_that_eps_gives():
    x, grad = np.float32([[0], [1e-30], [5], [3e38]]).repeat(2, 1), np.float32([[1, -1]] * 4)
    assert_close(run(lambda x: jaxops.layer_norm_bp(x, None, None, grad, eps=1e-6)[0], x), 1000 * grad, 1e-6)


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("value", [0, 1e-30, 1e30])
def test_an_array_that_is_a_constant_of_the_program(value):
    """XLA regroups products with constants, which must not take a scale out of range."""

    def results():
        x = jnp.full(4, value, jnp.float32)
        units = jaxops.l2_normalize(x)[0], jaxops.rms_norm(x, eps=0)[0], jaxops.cosine_similarity(x, x)
        return *units, jaxops.reduce_norm2(x), jaxops.clip_by_global_norm(x, 1.0)[1]

    np.testing.assert_allclose(jax.jit(results)(), [0.5, 1, 1, 2 * value, 2 * value] if value else 0, rtol=1e-6)
