"""The rotary position embedding at far positions, in each layout, and by its angles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.records.rope import rope as reference
from tests.ops.support import assert_close, differences, run

slow = partial(pytest.param, marks=pytest.mark.slow)
FAR = np.array([0, 1, -7, 65_535, 65_536, 10**6, 2**24 + 1, -(10**9), 2**31 - 1, -(2**31)], np.int32)
X = np.random.default_rng(0).uniform(-1, 1, (2, len(FAR), 3, 16)).astype(np.float32)
SCALED = np.array([1 / 3, -2e-4 / 7, np.pi])
# At 2**31 radians, the reference's own product is rounded by 2.4e-7.
TOLERANCE = 1e-6


@pytest.mark.parametrize("options", [{"base": 5e5}, {"frequencies": SCALED, "interleaved": True}], ids=["all", "some"])
def test_far_positions_are_as_exact_as_near_ones(options):
    def both(x, positions):
        return jaxops.rope(x, positions, **options), jaxops.rope_bp(x, positions, x, **options)

    out, back = run(both, X, FAR)
    assert_close(out, reference(X, FAR, **options), TOLERANCE)
    assert_close(back, reference(X, -np.int64(FAR), **options), TOLERANCE)
    assert np.array_equal(out[:, 0], X[:, 0])


@pytest.mark.parametrize(
    "positions",
    [
        np.stack([FAR, FAR[::-1]]),
        slow(np.uint32([[2**32 - 1], [2**31]])),
        slow(np.int8(-100)),
        slow(np.float32([*FAR[:-2], 2**20 + 0.125, -0.5])),
    ],
    ids=["for each sequence", "unsigned", "one", "floats"],
)
def test_traced_frequencies_are_taken_at_their_own_digits(positions):
    frequencies = np.float32(SCALED / 4)
    out = run(lambda x, positions, f: jaxops.rope(x, positions, frequencies=f), X, positions, frequencies)
    assert_close(out, reference(X, positions, frequencies), TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_rounded_once(dtype):
    x = X.astype(jnp.dtype(dtype))
    out, exact = jaxops.rope(x, FAR), reference(x, FAR)
    assert out.dtype == dtype
    np.testing.assert_allclose(np.float64(out), exact, float(jnp.finfo(dtype).eps) / 2, TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "interleaved"), [("float32", False), ("float64", True)])
def test_two_derivatives_by_the_frequencies_and_by_float_positions(dtype, interleaved):
    x, point = X[:, :3], np.array([0.5, 3.0, -9.25, 0.75, 0.125])

    def loss(rope, point):
        return (rope(x.astype(point.dtype), point[:3], frequencies=point[3:], interleaved=interleaved) * x[::-1]).sum()

    with jax.enable_x64(dtype == "float64"):
        ours = partial(loss, jaxops.rope)
        found = run(lambda p: [f(ours)(p) for f in (jax.grad, jax.jacfwd, jax.hessian)], point.astype(dtype))
    gradient = partial(differences, partial(loss, reference), step=1e-4)
    for actual, expected in zip(found, [gradient(point)] * 2 + [differences(gradient, point, 1e-4)], strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.slow
def test_an_angle_that_cannot_be_known_gives_nan_and_spares_the_features_that_do_not_turn():
    out = jaxops.rope(np.ones((3, 1, 5), np.float32), [0.0, np.nan, 2.0**31], frequencies=jnp.array([1.0, np.inf]))
    np.testing.assert_array_equal(out[:, 0], [[1, np.nan, 1, np.nan, 1], *[[np.nan] * 4 + [1]] * 2])


def test_it_keeps_only_the_positions_and_refuses_bools():
    kept = jax.eval_shape(lambda x: jax.vjp(lambda x: jaxops.rope(x, FAR), x)[1], X)
    assert sum(leaf.size for leaf in jax.tree.leaves(kept)) <= FAR.size
    with pytest.raises(TypeError, match=r"rope: positions must have an integer or float dtype.*got bool"):
        jaxops.rope(X, FAR > 0)
