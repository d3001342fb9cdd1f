"""The pools beside Flax and NumPy, and where other libraries' pools go wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from numpy import inf, nan
from scipy import ndimage

import jaxops
from tests.ops.records._windows import windows
from tests.ops.records.pool import REFERENCES
from tests.ops.support import assert_close, assert_like, check, pulled, run, seeds, summed, temporary_bytes

POOLS = list(REFERENCES)


def along(name, size, *args, **options):
    """A pool of a vector."""
    return lambda x: getattr(jaxops, name)(x[:, None], (size,), *args, **options)[:, 0]


def random_window(rng):
    """An input's shape, and options under which each window holds some of it."""
    rank = rng.integers(1, 4)
    sizes = rng.integers(1, [20, 9, 4][rank - 1], rank)
    padding = [*["VALID", "SAME", "SAME_LOWER"], rng.integers(0, sizes, (2, rank)).T.tolist()][rng.integers(4)]
    batch = rng.integers(1, 3, rng.integers(3 if isinstance(padding, str) else 2))  # Flax pads only one batch axis
    shape = (*batch, *(sizes + rng.integers(0, 6, rank)), rng.integers(1, 4))
    return shape, {
        "window_shape": (*sizes.tolist(),),
        "strides": (*rng.integers(1, 5, rank).tolist(),),
        "padding": padding,
    }


@seeds(1, 16)
def test_random_windows_beside_flax(seed, tuning):
    rng = np.random.default_rng(seed)
    shape, options = random_window(rng)
    x, padded = rng.standard_normal(shape, np.float32), {"count_include_pad": bool(seed % 2)}

    def pools(library, norm, x):
        return jnp.stack([library.max_pool(x, **options), library.avg_pool(x, **options, **padded), norm(x)])

    def cubic(x):
        return jnp.cbrt(linen.avg_pool(abs(x) ** 3, **options) * float(np.prod(options["window_shape"])))

    assert_like(partial(pools, jaxops, partial(jaxops.pnorm_pool, p=3, **options)), partial(pools, linen, cubic), [x])


@seeds(1, 16)
def test_ties_nan_dilation_and_empty_windows_beside_numpy(seed):
    rng = np.random.default_rng(seed)
    sizes, strides, gaps = rng.integers(1, [[10], [4], [3]], (3, 2)).tolist()
    padding = rng.integers(0, 5, (2, 2)).tolist()
    x = np.float32(rng.choice([-inf, 0, 1, 2, nan], (14, 15, 2), p=[0.4, 0.3, 0.25, 0.045, 0.005]))
    options = {"window_shape": sizes, "strides": strides, "padding": padding, "dilation": gaps}
    out, gradient = summed(partial(jaxops.max_pool, **options), x)
    expected = np.zeros_like(x)
    for position, taps in windows(x.shape[:2], sizes, strides, padding, gaps)[1]:
        places = tuple(np.int32([place for _, place in taps]).reshape(-1, 2).T)
        tied = (x[places] == np.asarray(out)[position]) & (x[places] > -inf)
        expected[places] += np.where(np.isnan(x[places]).any(0), nan, tied / np.maximum(tied.sum(0), 1))
    np.testing.assert_array_equal(out, REFERENCES["max_pool"](x, **options))
    assert_close(gradient, expected, 1e-5)
    finite = np.float32(rng.standard_normal(x.shape))
    for name, more in [("avg_pool", {"count_include_pad": False}), ("pnorm_pool", {"p": 2.5})]:
        found = run(partial(getattr(jaxops, name), **options, **more), finite)
        assert_close(found, REFERENCES[name](finite, **options, **more), 1e-5)


@seeds(1, 16)
def test_the_first_maximum_has_the_gradient_of_lax_at_ties_nan_and_minus_infinity(seed, tuning):
    """XLA's own tangent takes the taps in no fixed order, so ours is held to the place that gets the gradient."""
    rng = np.random.default_rng(seed)
    sizes, strides = rng.integers(1, [[14 if seed % 2 else 5], [4]], (2, 2)).tolist()
    padding = rng.integers(0, 5, (2, 2)).tolist()
    x = np.float32(rng.choice([-inf, 0, 1, 2, nan], (14, 15, 2), p=[0.5, 0.25, 0.2, 0.03, 0.02]))
    ours = partial(jaxops.max_pool, window_shape=sizes, strides=strides, padding=padding, ties="first")
    direction = np.float32(rng.integers(1, 50, x.shape))
    out, tangent = run(lambda x: jax.jvp(ours, (x,), (direction,)), x)
    grad = np.float32(rng.integers(1, 50, out.shape))

    def plain(x):
        return lax.reduce_window(x, -inf, lax.max, (*sizes, 1), (*strides, 1), (*padding, (0, 0)))

    found, expected = (jax.jit(lambda grad, pool=pool: jax.vjp(pool, x)[1](grad)[0]) for pool in (ours, plain))
    np.testing.assert_array_equal(found(grad), expected(grad))
    moved = np.float64(expected(np.where(out == -inf, 0, grad))) * direction
    assert (np.float64(tangent) * grad).sum() == moved.sum()


def test_the_first_maximum_of_a_dilated_window():
    check(along("max_pool", 2, padding=1, dilation=2, ties="first"), [5, 7, 5, 7], [7, 5, 7, 5], [1, 2, 1, 0])


def test_sums_of_whole_numbers_are_exact():
    counts = np.float32(np.tri(50, 49, -1))[..., None]
    assert jaxops.avg_pool(counts, (49,), divisor=1).ravel().tolist() == list(range(50))


def test_beside_scipys_filters():
    x = np.random.default_rng(0).standard_normal((12, 11, 1), np.float32)
    assert_close(jaxops.max_pool(x, (3, 5), 1, "SAME"), ndimage.maximum_filter(x, (3, 5, 1), mode="nearest"), 0)
    assert_close(jaxops.avg_pool(x, (3, 5), 1, "SAME"), ndimage.uniform_filter(x, (3, 5, 1), mode="constant"), 1e-6)


@pytest.mark.parametrize(("x", "value", "gradient"), [([5, 5, 5], 5, 1 / 3), ([1, nan, 2], nan, nan)])
def test_ties_share_the_gradient_and_nan_reaches_it(x, value, gradient):
    check(along("max_pool", 3), x, value, gradient)


def test_windows_of_minus_infinity_have_no_derivative_in_either_mode():
    pool, x = along("max_pool", 2, padding=1), np.float32([-inf, -inf])
    check(pool, x, -inf, 0)
    assert not np.any(jax.jacfwd(pool)(x))


def test_a_large_window_finds_nan():
    """XLA's own `reduce_window` overlooks it on a CPU."""
    x = np.zeros((16, 96, 96, 16), np.float32)
    x[:, 5, 5] = nan
    assert np.isnan(jaxops.max_pool(x, (48, 48), 48)).all((0, 3)).tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize(("dtype", "side", "value"), [("bfloat16", 32, 1), ("float16", 7, 2000), ("uint8", 2, 200)])
def test_an_average_is_not_added_in_a_narrow_dtype(dtype, side, value):
    assert jaxops.avg_pool(jnp.full((side, side, 1), value, dtype), (side, side)).item() == value


@pytest.mark.parametrize(
    ("name", "more"), [("max_pool", {}), ("avg_pool", {"count_include_pad": False}), ("pnorm_pool", {})]
)
def test_a_window_of_padding_alone_gives_zero(name, more):
    check(along(name, 1, padding=1, **more), [3], [0, 3, 0], 1)


@pytest.mark.parametrize(
    ("p", "x", "value", "gradient"),
    [
        (2, [0, 0], 0, 0),
        (3, [-3, -4], 91 ** (1 / 3), np.array([-9, -16]) / 91 ** (2 / 3)),
        (64, [3, 5], 5, [0.6**63, 1]),
        (2, [3e20, 4e20], 5e20, [0.6, 0.8]),
        (2, [3e-25, 4e-25], 5e-25, [0.6, 0.8]),
        (1, [0, -2], 2, [0, -1]),
        (2, [inf, 1], inf, [1, 0]),
    ],
)
def test_a_norm_at_zeros_negatives_and_beyond_the_range(p, x, value, gradient, tuning):
    check(along("pnorm_pool", 2, p=p), x, value, gradient, rtol=1e-5)


@pytest.mark.parametrize("name", POOLS)
def test_nan_that_no_window_covers_reaches_nothing(name):
    out, gradient = summed(along(name, 1, 2), np.float32([1, nan, 2, inf]))
    assert (out.tolist(), gradient.tolist()) == ([1, 2], [1, 0, 1, 0])


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize(("shape", "result"), [((2, 1), (0, 1)), ((0, 4, 1), (0, 2, 1)), ((4, 0), (2, 0))])
def test_an_input_that_is_too_short_or_empty_has_no_results(name, shape, result):
    out, gradient = summed(lambda x: getattr(jaxops, name)(x, (3,)), np.ones(shape, np.float32))
    assert (out.shape, gradient.shape, np.any(gradient)) == (result, shape, False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_gradient_is_lost_when_the_input_is_fused_into_the_rule(dtype):
    """The rule finds the winners by equality, so it must see the very numbers that the kernel saw."""

    def total(shift, a, b):
        return jaxops.max_pool(a * b + b * jnp.tanh(a) + shift, (3, 3), 2, "SAME").sum(dtype=jnp.float32)

    a, b = np.random.default_rng(0).standard_normal((2, 4, 32, 32, 32)).astype(jnp.dtype(dtype))
    gradient = jax.jit(jax.grad(total))(np.zeros_like(a), a, b)
    assert np.float64(gradient).sum() == pytest.approx(a.size / 4, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLS)
def test_a_program_does_not_grow_with_a_large_window(name):
    def size(side):
        pool = partial(pulled, lambda x: getattr(jaxops, name)(x, (side, side)))
        return jax.jit(pool).lower(jax.ShapeDtypeStruct((2, 100, 100, 1), "float32")).as_text().count("\n")

    assert size(48) < 1.5 * size(7)


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLS)
def test_a_strided_pool_needs_less_than_twice_its_input(name):
    x = jax.ShapeDtypeStruct((16, 56, 56, 64), "float32")
    assert temporary_bytes(lambda x: getattr(jaxops, name)(x, (3, 3), 2, "SAME"), x) < 2 * 4 * x.size
