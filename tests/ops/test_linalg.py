"""Determinants at every rank and scale, and functions of matrices at equal and nearly equal eigenvalues."""

import decimal
import re
from decimal import Decimal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.cases.linalg import definite, regular
from jaxops._numerics import differences
from tests.ops.records import linalg
from tests.ops.records.linalg import symmetric
from tests.ops.support import (
    HURRY,
    assert_close,
    for_each,
    mesh,
    run,
    run_without_gathers,
    slope,
    temporary_bytes,
    value_and_gradients,
)

slow = pytest.mark.slow
OPS = {
    "det": jaxops.det,
    "slogdet": lambda a: jaxops.slogdet(a).logabsdet,
    "matrix_function": partial(jaxops.matrix_function, f=jnp.tanh),
    "sqrtm": jaxops.sqrtm,
    "polar": lambda a: jaxops.polar(a)[0],
}


def _summed(function, a):
    out, pullback = jax.vjp(function, a)
    return out, *pullback(jnp.ones_like(out))


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def _with_spectra(spectra, seed=0):
    """Each spectrum on the diagonal, where ties are exact, and in a random basis, where rounding splits them."""
    diagonal = np.array([np.diag(w) for w in spectra], float)
    q = np.linalg.qr(_normal(seed, *diagonal.shape))[0]
    return np.concatenate([diagonal, q @ diagonal @ q.mT])


def _of_every_rank(n):
    """Whole numbers, whose rank is exact; and the same with a little noise."""
    rng = np.random.default_rng(n)
    exact = np.array([rng.integers(-2, 3, (n, k)) @ rng.integers(-2, 3, (k, n)) for k in [*range(n + 1)] * 8], float)
    return np.concatenate([exact, exact + 1e-6 * rng.standard_normal(exact.shape)])


def _cofactors(a):
    result = np.empty_like(a)
    for i, j in np.ndindex(a.shape[-2:]):
        result[..., i, j] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, -2), j, -1))
    return result


def _second(function, x, u, v, step=1e-4):
    return slope(lambda x: slope(function, x, u, step), x, v, step)


def _in_every_nesting(function, x, u, v, weights):
    """The second derivative of the weighted sum along `u` and `v`, by each pair of modes."""

    def forward(f, direction):
        return lambda x: jax.jvp(f, (x,), (direction,))[1]

    def reverse(f, direction):
        return lambda x: jnp.vdot(jax.grad(f)(x), direction)

    def total(x):
        return jnp.vdot(function(x), weights)

    return [outer(inner(total, u), v)(x) for outer in (forward, reverse) for inner in (forward, reverse)]


# Determinants


@pytest.mark.parametrize("n", [2, pytest.param(3, marks=slow), pytest.param(5, marks=slow)])
def test_det_and_its_two_derivatives_at_every_rank(n, x64):
    a = _of_every_rank(n)
    direction = _normal(0, *a.shape)
    (value, gradient), (_, curve) = run(
        lambda a: jax.jvp(jax.vmap(jax.value_and_grad(jaxops.det)), (a,), (direction,)), a
    )
    assert_close(value, np.linalg.det(a), 1e-12)
    assert_close(gradient, _cofactors(a), 1e-12)
    assert_close(curve, slope(_cofactors, a, direction, 1e-5), 1e-8)


@slow
@pytest.mark.parametrize("n", [2, 3, 4])
def test_determinants_at_any_scale(n):
    """Rows and columns are scaled by powers of two, so the reference is that of the ordinary matrix."""
    rng = np.random.default_rng(n)
    plain = np.float64(np.float32(regular(rng, 400, n)[:, ::-1]))
    rows, columns = (2.0 ** rng.integers(-55, 56, shape) for shape in [(400, n, 1), (400, 1, n)])
    total = rows.prod(1, keepdims=True) * columns.prod(2, keepdims=True)
    (value, gradient), (logarithm, inverse), sign = run(
        lambda a: (_summed(jaxops.det, a), _summed(OPS["slogdet"], a), jaxops.slogdet(a).sign),
        np.float32(rows * plain * columns),
    )
    expected = np.linalg.det(plain) * total.ravel()
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(value, np.float32(expected), rtol=2e-5, atol=2e-38)
    np.testing.assert_array_equal(sign, np.sign(expected))
    np.testing.assert_allclose(logarithm, np.log(abs(expected)), rtol=1e-6, atol=2e-5)
    assert_close(np.asarray(inverse) * rows * columns, np.linalg.inv(plain).mT, 1e-4)
    scale = total / rows / columns
    fits = (scale > 1e-30) & (scale < 1e37)
    assert_close(np.asarray(gradient)[fits] / scale[fits], _cofactors(plain)[fits], 2e-3)


@slow
def test_det_of_a_large_matrix_whose_pivots_leave_the_range_and_return():
    pivots = np.repeat([1.4, 1 / 1.4], 300)
    value, gradient = run(partial(_summed, jaxops.det), np.float32(np.diag(pivots)))
    assert_close(value, 1, 1e-4)
    assert_close(gradient, np.diag(1 / pivots), 1e-4)


@slow
def test_a_cofactor_may_fit_where_its_products_do_not():
    plain = np.array([[1, 0, 0], [0, 2**10, 2**10 - 1], [0, 2**10 + 1, 2**10]])
    scale = np.array([1, 2.0**60, 2.0**60])[:, None]
    expected = np.round(_cofactors(np.float64(plain))) * scale.prod() / scale
    assert_close(run(jax.grad(jaxops.det), np.float32(plain * scale)) / scale.prod(), expected / scale.prod(), 1e-6)


@slow
@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_the_tangents_of_the_determinants(n):
    a, direction = regular(np.random.default_rng(n), 8, n), np.float32(_normal(n, 8, n, n))
    found = run(lambda a: [jax.jvp(OPS[name], (a,), (direction,))[1] for name in ("det", "slogdet")], a)
    expected = slope(np.linalg.det, np.float64(a), np.float64(direction))
    assert_close(found, [expected, expected / np.linalg.det(a)], 1e-5)


@slow
def test_solvers_wait_for_each_other():
    """Two large batched calls at once can hang a machine with two cores, so each must depend on the one before."""
    gradient = jax.grad(lambda a: jnp.sin(jaxops.det(a)).sum())
    a = jax.ShapeDtypeStruct((2, 4, 4), "float32")
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(lambda a: jax.jvp(gradient, (a,), (a,))).lower(a).compile().as_text()
    needs, solvers = {}, set()
    for name, rest in re.findall(r"(%\S+) = (.*)", text.partition("ENTRY")[2]):
        needs[name] = {name}.union(*(needs.get(operand, ()) for operand in re.findall(r"%[\w.-]+", rest)))
        if re.search(r'"lapack_| conditional\(', rest):
            solvers.add(name)
            assert solvers <= needs[name], name
    assert len(solvers) > 4


@slow
def test_slogdet_of_a_singular_matrix_has_no_derivatives_and_spares_its_batch():
    for n in (1, 2, 3, 4):
        a = np.float32([np.full((n, n), 0.1 * (n > 1)), np.eye(n) + 0.25])
        (value, gradient), (_, curve) = run(lambda a: jax.jvp(partial(_summed, OPS["slogdet"]), (a,), (a,)), a)
        inverse = np.linalg.inv(a[1])
        assert_close(value, [-np.inf, np.log(1 + n / 4)], 1e-6)
        assert_close(gradient, [0 * inverse, inverse], 1e-6)
        assert_close(curve, [0 * inverse, -inverse], 1e-6)


# Functions of a symmetric matrix

# The function, the same for decimals, and where the smaller eigenvalue lies.
_TINY_TO_HUGE = [1e-12, 1e-4, 1, 100, 1e12]
SWEEPS = {
    "log": (jnp.log, Decimal.ln, _TINY_TO_HUGE),
    "exp": (jnp.exp, Decimal.exp, [-20, -1, 1e-20, 1, 30]),
    "sqrt": (jnp.sqrt, Decimal.sqrt, _TINY_TO_HUGE),
    "inverse square": (lambda w: w**-2, lambda w: w**-2, [-1e-3, 1e-6, 1, 1e6]),
    "a hidden 1": (lambda w: jnp.log(1 + w), lambda w: (1 + w).ln(), [1e-20, 1e-5, 1]),
    "relu": (jax.nn.relu, lambda w: max(w, Decimal(0)), [-w for w in _TINY_TO_HUGE]),
    "abs": (jnp.abs, abs, [-w for w in _TINY_TO_HUGE]),
    "a step": (jnp.sign, lambda w: Decimal(1).copy_sign(w), [-w for w in _TINY_TO_HUGE]),
    "a narrow dead zone": (
        lambda w: w - jnp.clip(w, -(2**-10), 2**-10),
        lambda w: w - min(max(w * 1024, -1), Decimal(1)) / Decimal(1024),
        [-0.3],
    ),
}


def _divided(f, x, y):
    """`f[x, y]` and `f[x, x, y]`, by brute force."""
    with decimal.localcontext(prec=150):
        x, y = Decimal(float(x)), Decimal(float(y))
        near, y = x * (1 + Decimal("1e-30")), y * (1 - Decimal("1e-30"))
        first = (f(y) - f(x)) / (y - x)
        return float(first), float((first - (f(near) - f(x)) / (near - x)) / (y - near))


def _sweep(name, dtype):
    _, exact, bases = SWEEPS[name]
    gaps = [0, *1.1 * np.logspace(-12, 0, 37)]
    pairs = np.array([(w, w + gap * size) for w in bases for size in {abs(w), 1} for gap in gaps], dtype)
    return pairs[:, None] * np.eye(2, dtype=dtype), *np.transpose([_divided(exact, *pair) for pair in pairs])


def test_the_gradient_of_log_at_every_gap():
    a, first, _ = _sweep("log", np.float32)
    np.testing.assert_allclose(run(partial(jaxops.matrix_function_bp, f=jnp.log), a, a * 0 + 1)[:, 0, 1], first, 1e-5)


@slow
@pytest.mark.parametrize(("dtype", "tolerances"), [(np.float32, (1e-5, 1e-4)), (np.float64, (1e-12, 1e-10))])
@pytest.mark.parametrize("name", SWEEPS)
def test_divided_differences_at_every_gap_and_scale(name, dtype, tolerances, x64):
    a, *expected = _sweep(name, dtype)
    found = run(partial(_tables, SWEEPS[name][0]), np.diagonal(a, 0, 1, 2))
    for table, exact, tolerance in zip(found, expected, tolerances, strict=True):
        np.testing.assert_allclose(table[:, 0, 1], exact, tolerance, atol=1e-35)


def _tables(f, points):
    return differences.first(f, points), differences.repeated(f, points)


@slow
def test_a_function_that_cancels_in_its_tail():
    rng = np.random.default_rng(0)
    w = np.float32(np.cumsum([rng.uniform(-6, -3, 1000), 10 ** rng.uniform(-7, 0, 1000)], 0).T)
    with jax.enable_x64():
        exact = np.asarray(run(partial(differences.first, jax.nn.gelu), np.float64(w)))
    assert_close(run(partial(differences.first, jax.nn.gelu), w), exact, 2e-5)


_TIES = _with_spectra(
    [[1, 1, 1, 1], [0.5, 0.5, 2, 2], [0.2, 1, 1, 1], [1, 1 + 1e-9, 1 + 1e-5, 1.01], [0.1, 0.6, 1.5, 3]]
)


@slow
def test_second_derivatives_of_the_exponential_in_every_nesting(x64):
    """Those of `expm` are corners of the exponential of a block matrix."""
    a, (u, v, weights) = _TIES - 1, _normal(1, 3, *_TIES.shape)

    def corner(u, v):
        return scipy.linalg.expm(np.block([[a, u, 0 * a], [0 * a, a, v], [0 * a, 0 * a, a]]))[:, :4, 8:]

    expected = np.vdot(corner(symmetric(u), symmetric(v)) + corner(symmetric(v), symmetric(u)), weights)
    found = run(partial(_in_every_nesting, partial(jaxops.matrix_function, f=jnp.exp)), a, u, v, weights)
    assert_close(found, [expected] * 4, 1e-12)


@slow
def test_what_the_function_closes_over_has_two_derivatives(x64):
    """The coefficient of the logarithm starts at 0, where the function is far smoother than its derivative by that."""

    def loss(library, function, x, whole=2):
        a, t = x[:-2].reshape(_TIES.shape), x[-2:]
        return library.sin(function(a, f=lambda w: library.exp(t[0] * w) / whole + t[1] * library.log(w))).sum()

    x = np.append(_TIES, [0.0, 0.0])
    (u, v), expected = _normal(2, 2, len(x)), partial(loss, np, linalg.spectral)
    ours = jax.grad(lambda x, whole: loss(jnp, jaxops.matrix_function, x, whole))
    gradient, curve = run(lambda x, whole: jax.jvp(partial(ours, whole=whole), (x,), (u,)), x, 2)
    assert_close(gradient @ v, slope(expected, x, v), 1e-8)
    assert_close(curve @ v, _second(expected, x, u, v, 1e-5), 1e-5)


@slow
def test_a_function_is_read_anew_at_each_call_and_may_differ_along_a_vmap():
    a, settings = np.float32([[2]]), {}

    def f(w):
        return w ** settings["power"]

    for power in (2, 3, jnp.float32(4), jnp.float32(5)):
        settings["power"] = power
        assert_close(jaxops.matrix_function(a, f), a**power, 1e-6)
    slopes = run(jax.vmap(jax.grad(lambda t: jaxops.matrix_function(a, lambda w: w**t).sum())), jnp.arange(3.0))
    assert_close(slopes, np.log(2) * 2 ** np.arange(3), 1e-6)


@slow
def test_a_function_with_weights_on_a_mesh():
    def loss(a, t):
        return jaxops.matrix_function(a, lambda w: jax.nn.softplus(t * w).sum()).sum()

    def both(a, t):
        each = jax.shard_map(lambda a, t: jax.lax.psum(loss(a, t), "batch"), out_specs=P())
        return jax.grad(loss, 1)(a, t), jax.grad(each, 1)(a, t)

    a, t = np.float32(_TIES[:8]), np.float32([0.5, -1])
    expected = slope(lambda t: linalg.spectral(a, f=lambda w: np.logaddexp(0, t * np.float64(w))).sum(), 0.5, 1)
    with jax.set_mesh(mesh(AxisType.Explicit, batch=4)):
        for gradient in run_without_gathers(both, jax.device_put(a, P("batch")), jax.device_put(t, P())):
            assert_close(np.asarray(gradient)[0], expected, 1e-5)
        assert jax.eval_shape(loss, jax.device_put(a, P(None, "batch")), t).shape == ()


@slow
def test_a_second_derivative_holds_no_array_with_three_indices():
    n = 128
    gradient = jax.grad(lambda a: jaxops.matrix_function(a, jnp.exp)[0, 1])
    assert temporary_bytes(gradient, jax.ShapeDtypeStruct((n, n), "float32")) < 4 * n**3 / 3


def test_a_bad_function_is_named():
    for f, error, words in [
        ("exp", TypeError, "be a function, got 'exp'"),
        (lambda w: w * jnp.ones(3), ValueError, r"map a number to a number, got shape \(3,\); .* jax.vmap"),
        (lambda w: 1j * w, TypeError, "give a real number, got complex64"),
    ]:
        with pytest.raises(error, match=f"^matrix_function: f must {words}"):
            jaxops.matrix_function(np.eye(3), f)


@slow
@pytest.mark.parametrize("name", ["det", "matrix_function"])
def test_a_third_derivative_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"^{name}: derivatives above the second"):
        jax.eval_shape(jax.grad(jax.grad(jax.grad(lambda t: OPS[name](t * jnp.eye(4)).sum()))), 1.0)


# Square roots and polar factors


@slow
def test_sqrtm_to_third_order_at_repeated_eigenvalues(x64):
    """The square of the root is linear, so its higher derivatives vanish only if all those of the root are right."""
    u = symmetric(_normal(3, *_TIES.shape))

    def along(f):
        return lambda a: jax.jvp(f, (a,), (u,))[1]

    def square(a):
        return (root := jaxops.sqrtm(a)) @ root

    first, third = run(lambda a: (along(jaxops.sqrtm)(a), along(along(along(square)))(a)), _TIES)
    assert_close(first, slope(partial(linalg.spectral, f=np.sqrt), _TIES, u), 1e-8)
    assert_close(third, 0 * u, 1e-9)


@slow
@pytest.mark.parametrize("name", ["sqrtm", "polar"])
def test_reverse_mode_over_forward_mode(name, x64):
    u, v, weights = _normal(9, 3, *_TIES.shape)
    exact = next(record.reference for record in linalg.RECORDS if record.name == name)
    gradient = run(jax.grad(lambda a: jnp.vdot(jax.jvp(OPS[name], (a,), (u,))[1], weights)), _TIES)
    assert_close(np.vdot(gradient, v), _second(lambda a: np.vdot(exact(a), weights), _TIES, u, v), 1e-5)


@slow
def test_the_root_of_a_covariance_of_too_few_samples_has_the_derivatives_of_its_rank(x64):
    def exact(x):
        u, s, _ = np.linalg.svd(x, full_matrices=False)
        return np.vdot(u * s[:, None] @ u.mT, weights)

    (x, u, v), weights = _normal(4, 3, 20, 5, 2), _normal(5, 20, 5, 5)
    loss = jax.grad(lambda x: jnp.vdot(jaxops.sqrtm(x @ x.mT), weights))
    gradient, curve = run(lambda x: jax.jvp(loss, (x,), (u,)), x)
    assert_close(np.vdot(gradient, v), slope(exact, x, v), 1e-7)
    assert_close(np.vdot(curve, v), _second(exact, x, u, v), 1e-5)


def test_sqrtm_tells_rounding_from_small_and_from_negative_eigenvalues():
    spectra = [[1, 1e-20, 4], [1, -1e-7, 0], [0, 0, 0], [1, -1e-3, 1], [-1, -1, -1]]
    roots, gradients = run(partial(_summed, jaxops.sqrtm), np.float32([*map(np.diag, spectra), np.ones((3, 3))]))
    np.testing.assert_allclose(roots[:3], [np.diag([1, 1e-10, 2]), np.diag([1, 0, 0]), np.zeros((3, 3))], rtol=1e-6)
    assert_close(roots[5], np.full((3, 3), 3**-0.5), 1e-6)
    assert np.isnan([roots[3:5], gradients[3:5]]).all()
    assert np.isfinite(gradients[np.array([0, 1, 2, 5])]).all()


@slow
@pytest.mark.parametrize(("shape", "side"), [((4, 4), "right"), ((6, 4), "left"), ((4, 6), "left")])
def test_both_polar_factors_to_second_order_at_repeated_singular_values(shape, side, x64):
    a = np.linalg.qr(_normal(6, len(_TIES), max(shape), 4))[0] @ _TIES
    a = a if a.shape[1:] == shape else a.mT
    u, v = _normal(7, 2, *a.shape)

    def exact(a):
        return [np.array(x) for x in zip(*(scipy.linalg.polar(x, side) for x in a), strict=True)]

    def loss(factors):
        return sum((x * _normal(8, *x.shape)).sum() for x in factors)

    gradient = jax.grad(lambda a: loss(jaxops.polar(a, side)))
    program = jax.jit(lambda a: (jaxops.polar(a, side), *jax.jvp(gradient, (a,), (u,))), compiler_options=HURRY)
    factors, first, second = program(a)
    for pair in zip(factors, exact(a), strict=True):
        assert_close(*pair, 1e-12)
    assert_close(np.vdot(first, v), slope(lambda a: loss(exact(a)), a, v), 1e-7)
    assert_close(second, slope(lambda a: program(a)[1], a, u), 1e-7)


@slow
def test_polar_below_full_rank():
    a = np.float32([np.zeros((3, 2)), np.ones((3, 2)), np.eye(3, 2) * [1, 0]])
    (u, p), gradient = run(lambda a: (factors := jaxops.polar(a), jaxops.polar_bp(a, (a + 1, factors[1] + 1))), a)
    assert_close(u @ p, a, 1e-6)
    assert_close(u.mT @ u, [np.eye(2)] * 3, 1e-6)
    assert abs(gradient).max() < 10


@slow
@pytest.mark.parametrize(("dtype", "negative"), [("bfloat16", -0.1), ("float16", -0.01), ("float32", -1e-4)])
def test_what_sqrtm_takes_for_rounding_does_not_grow_with_the_matrix(dtype, negative):
    x = _normal(0, 256, 64)
    indefinite = _with_spectra([[1] * 255 + [negative]])
    beside_large_entries = scipy.linalg.block_diag(np.ones((255, 255)), 100 * negative)
    singular = [x @ x.T / 64, (x + 3) @ (x + 3).T / 64, np.eye(256) - x @ np.linalg.pinv(x)]
    a = jnp.asarray(np.array([*indefinite, beside_large_entries, *singular]), dtype)
    roots = np.float64(run(jaxops.sqrtm, a))
    assert np.isnan(roots[:3]).all()
    assert_close(roots[3:] @ roots[3:], singular, 1e-2)


# All of them

_OF_SYMMETRIC = {"sqrtm": jaxops.sqrtm, "matrix_function": partial(jaxops.matrix_function, f=jnp.sqrt)}


@pytest.mark.parametrize("name", ["sqrtm", pytest.param("matrix_function", marks=slow)])
def test_an_asymmetric_matrix_gives_nan_at_any_scale_and_spares_its_batch(name):
    scales = np.float32([1e-30, 1, 1e38])[:, None, None, None]
    a = scales * np.float32([[[1, 1], [0, 1]], [[1, 0.1], [0, 1]], [[1, 1e-2], [0, 1]]])
    roots, gradients = map(np.asarray, run(partial(_summed, _OF_SYMMETRIC[name]), a))
    assert np.isnan([roots[:, :2], gradients[:, :2]]).all()
    assert_close((roots / scales**0.5)[:, 2], [scipy.linalg.sqrtm([[1, 5e-3], [5e-3, 1]])] * 3, 1e-5)
    assert np.isfinite(gradients[:, 2]).all()


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_matrix_hides_no_asymmetry_and_may_come_from_bfloat16_products(dtype):
    n = 256
    q = np.linalg.qr(_normal(0, n, n))[0]
    left, right = (np.float64(x.astype(jnp.bfloat16)) for x in (q * np.linspace(0.1, 2, n), q.T))
    one_pair, many_small = np.eye(n) + 1, np.eye(n) + np.tri(n) / 100
    one_pair[0, 1] += 0.5
    roots = np.float64(run(jaxops.sqrtm, jnp.asarray(np.array([one_pair, many_small, left @ right]), dtype)))
    assert np.isnan(roots[:2]).all()
    assert_close(roots[2] @ roots[2], left @ right, 1e-2)


@slow
def test_the_exponential_takes_a_finite_difference_from_zero_but_no_rotation():
    exponential, turn = partial(jaxops.matrix_function, f=jnp.exp), np.float32([[0, 1], [-1, 0]])
    assert np.isnan(run(exponential, np.array([turn, turn / 100]))).all()
    assert np.isnan(run(partial(jaxops.matrix_function, f=lambda w: jnp.exp(1e6 * w)), turn / 1e6)).all()
    jaxops.assert_gradients(exponential, jnp.zeros((2, 2)))


@slow
@pytest.mark.parametrize("name", OPS)
def test_what_is_not_finite_stays_in_its_matrix(name):
    program = jax.jit(partial(_summed, OPS[name]), compiler_options=HURRY)
    for n in (2, 4) if "det" in name else (3,):
        clean = definite(np.random.default_rng(0), 4, n)
        dirty = clean.copy()
        dirty[1, 0, 1], dirty[2, 0, 0] = np.nan, np.inf
        for found, expected in zip(program(dirty), program(clean), strict=True):
            assert_close(found[::3], expected[::3], 1e-6)
            assert not np.isfinite(found[1:3]).reshape(2, -1).all(-1).any()


@slow
@pytest.mark.parametrize("name", OPS)
def test_empty_matrices_and_batches_and_single_numbers(name):
    one = {"det": (4, 1), "slogdet": (np.log(4), 0.25), "sqrtm": (2, 0.25), "polar": (1, 0)}
    arrays = [np.full(shape, 4, np.float32) for shape in [(2, 0, 0), (0, 4, 4), (1, 1)]]
    found = run(lambda arrays: [_summed(OPS[name], a) for a in arrays], arrays)
    assert [gradient.shape for _, gradient in found] == [a.shape for a in arrays]
    assert_close(found[0][0], np.full(2, name == "det") if "det" in name else arrays[0], 0)
    assert_close([x.item() for x in found[2]], one.get(name, (np.tanh(4), np.cosh(4) ** -2)), 1e-6)


@slow
@for_each(linalg.RECORDS)
def test_lowers_for_accelerators_with_only_solvers_and_products_at_full_precision(record, x64):
    export = partial(jax.export.export, jax.jit(value_and_gradients(record)))
    assert "callback" not in export(platforms=["rocm", "tpu"])(*record.narrow).mlir_module()
    # For a TPU, JAX writes its solvers out, with doubles and precisions of their own.
    text = export(platforms=["cuda"])(*record.narrow).mlir_module()
    assert not re.findall(r"callback|xf64>|complex<", text)
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line and "tensor<" in line)
