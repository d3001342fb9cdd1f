"""What is particular to the Barnes-Hut ops."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops._core import backend
from tests.ops.records.sparse import COL_P, ROW_P, edge_forces, symmetrized
from tests.ops.support import slope

VAL_P = np.array([np.nan, 1, 2, 3, 4, 5, 6, np.nan], np.float32)
Y = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "accelerator"])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    row_p=st.lists(st.integers(0, 70), min_size=9, max_size=9).map(sorted),
    col_p=st.lists(st.integers(0, 7), min_size=70, max_size=70),
)
def test_any_matrix_is_symmetrized_in_libnd4j_order(kind, row_p, col_p):
    val_p = np.random.default_rng(0).integers(-3, 4, 70).astype(np.float32)
    with backend.forced(kind):
        rows, cols, values = map(np.asarray, jaxops.barnes_symmetrized(row_p, col_p, val_p, size=140))
        counts = jaxops.barnes_row_count(row_p, col_p)
    want = symmetrized(row_p, col_p, val_p)
    np.testing.assert_array_equal(rows, want[0])
    np.testing.assert_array_equal(counts, np.diff(want[0]))
    np.testing.assert_array_equal(cols, np.pad(want[1], (0, 140 - rows[-1])))
    np.testing.assert_array_equal(values, np.pad(want[2], (0, 140 - rows[-1])))


@pytest.mark.slow
def test_a_large_matrix_with_a_hub_matches_scipy():
    matrix = scipy.sparse.random_array((3000, 3000), density=0.003, rng=0, dtype=np.float32).tolil()
    matrix[:, 7] = 1
    matrix = matrix.tocsr()
    row_p, col_p, val_p = jaxops.barnes_symmetrized(matrix.indptr, matrix.indices, matrix.data)
    want = (matrix + matrix.T) / 2
    assert len(col_p) == want.nnz
    assert abs(scipy.sparse.csr_array((val_p, col_p, row_p)) - want).max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        pytest.param(([0, 2, 3], [1, 1, 0], [2.0, 4.0, 6.0]), [6, 6], id="repeated column"),
        pytest.param(([0, 1], [0], np.int8([100])), [100], id="int8 loop"),
        pytest.param(([0, 2, 3], [0, 1, 0], np.int8([-128, -3, 0])), [-128, -1, -1], id="toward zero"),
        pytest.param(([0, 2, 3], [0, 1, 0], np.float16([1, 6e4, 6e4])), [1, 6e4, 6e4], id="no overflow"),
        pytest.param(([0, 500], [0] * 500, jnp.ones(500, jnp.bfloat16)), [500], id="bfloat16 sum"),
        pytest.param(([0, 1, 9], [0], [3.0], 1), [3], id="first rows"),
        pytest.param(([0, 0], [], np.float32([])), [], id="no entries"),
    ],
)
def test_edge_cases(arguments, values):
    result = jaxops.barnes_symmetrized(*arguments)[2]
    assert result.tolist() == values
    assert result.dtype == jnp.asarray(arguments[2]).dtype


def test_concurrent_calls_are_independent():
    def run(shift):
        col_p = (COL_P + shift) % 4
        return jaxops.barnes_symmetrized(ROW_P, col_p, VAL_P, size=16)[0].tolist(), symmetrized(ROW_P, col_p, VAL_P)[0]

    with ThreadPoolExecutor(4) as pool:
        for got, want in pool.map(run, range(16)):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 1, 1], [1], [2.0], 1), ValueError, r"col_p must lie in \[0, 1\), got 1 at position 0"),
        (([0, 1], [-1], [2.0]), ValueError, "col_p must lie in"),
        (([0, 1], np.array([2**32]), [2.0]), ValueError, "got 4294967296"),
        (([0, 2, 1], [0, 1], [1.0, 1.0]), ValueError, "row_p must not decrease"),
        (([0, 3], [0], [1.0]), ValueError, r"row_p must lie in \[0, 1\]"),
        (([0, 1], [0], [1.0, 2.0]), ValueError, r"val_p must have shape \(1,\)"),
        (([0, 1], [0], [1.0], 2), ValueError, "at least n . 1 = 3 offsets"),
        (([[0, 1]], [0], [1.0]), ValueError, "row_p must be a vector"),
        (([0, 1], [0.0], [1.0]), TypeError, "col_p must have an integer dtype"),
        (([0, 1], [0], [1j]), TypeError, "val_p must have"),
    ],
)
def test_malformed_matrices_are_refused(arguments, error, message):
    with pytest.raises(error, match=f"barnes_symmetrized: .*{message}"):
        jaxops.barnes_symmetrized(*arguments)


@pytest.mark.slow
def test_faults_under_jit_are_never_silent():
    with pytest.raises(ValueError, match="size must be at least 9"):
        jaxops.barnes_symmetrized(ROW_P, COL_P, VAL_P, size=8)
    tight = jax.jit(functools.partial(jaxops.barnes_symmetrized, size=9))
    np.testing.assert_array_equal(tight(ROW_P, COL_P, VAL_P)[2], symmetrized(ROW_P, COL_P, VAL_P)[2])
    stray, crowded = COL_P + (np.arange(8) == 2) * 9, np.array([0, 2, 1, 1, 2, 3, 0, 0])
    assert symmetrized(ROW_P, crowded, VAL_P)[0][-1] > 9
    for col_p in (stray, crowded):
        assert np.isnan(tight(ROW_P, col_p, VAL_P)[2]).any()
        with pytest.raises(IndexError, match="barnes_symmetrized"), jaxops.checking():
            jax.block_until_ready(tight(ROW_P, col_p, VAL_P))
    assert np.isnan(jax.jit(jaxops.barnes_edge_forces)(ROW_P, stray, VAL_P, Y)).all()


def test_edge_forces():
    want = edge_forces(ROW_P, COL_P, VAL_P, Y)
    np.testing.assert_allclose(jaxops.barnes_edge_forces(ROW_P, COL_P, VAL_P, np.asfortranarray(Y)), want, atol=1e-5)
    many = jaxops.barnes_edge_forces([0, 1000], [1] * 1000, jnp.ones(1000, jnp.bfloat16), jnp.bfloat16([[1], [0]]))
    assert many.dtype == jnp.bfloat16
    assert many.tolist() == [[500], [0]]


# Both as functions of one vector: the values, then the map.
DIFFERENTIABLE = {
    "barnes_symmetrized": (
        lambda v: jaxops.barnes_symmetrized(ROW_P, COL_P, v[:8], size=9)[2] * v[8:17],
        lambda v: symmetrized(ROW_P, COL_P, v[:8])[2] * v[8:17],
    ),
    "barnes_edge_forces": (
        lambda v: jaxops.barnes_edge_forces(ROW_P, COL_P, v[:8], v[8:].reshape(5, 2)).ravel()[:9],
        lambda v: edge_forces(ROW_P, COL_P, v[:8], v[8:].reshape(5, 2)).ravel()[:9],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_under_every_transform(name):
    op, reference = DIFFERENTIABLE[name]
    rng = np.random.default_rng(0)
    v, weights = rng.normal(size=18), rng.normal(size=9)

    def jacobian(v):
        return np.stack([slope(reference, v, e, 1e-4) for e in np.eye(18)], 1)

    def loss(v):
        return jax.lax.scan(lambda total, _: (total + jax.checkpoint(op)(v) @ weights, None), 0.0, length=1)[0]

    with jax.enable_x64():
        run = jax.jit(lambda v: (jax.jacrev(op)(v), jax.jacfwd(op)(v), jax.hessian(loss)(v), jax.vmap(op)(v[None])))
        reverse, forward, hessian, batched = run(v)
    np.testing.assert_allclose(reverse, jacobian(v), atol=1e-6)
    np.testing.assert_allclose(forward, jacobian(v), atol=1e-6)
    np.testing.assert_allclose(hessian, [weights @ slope(jacobian, v, e, 1e-4) for e in np.eye(18)], atol=1e-5)
    np.testing.assert_allclose(batched[0], reference(v), atol=1e-12)
    with jaxops.record_ops() as log:
        jax.eval_shape(jax.grad(lambda v: op(v).sum()), np.float32(v))
    assert {name, f"{name}_bp"} <= {entry.name for entry in log}


def test_public_rules_match_finite_differences():
    rng, values = np.random.default_rng(0), np.nan_to_num(VAL_P)
    grad, dv, dy = rng.normal(size=9), rng.normal(size=8), rng.normal(size=Y.shape)
    want = grad @ slope(lambda v: np.array(symmetrized(ROW_P, COL_P, v)[2]), values, dv)
    np.testing.assert_allclose(np.vdot(jaxops.barnes_symmetrized_bp(ROW_P, COL_P, VAL_P, grad), dv), want, rtol=1e-5)
    with pytest.raises(ValueError, match="grad must have a value for each of the 9 entries"):
        jaxops.barnes_symmetrized_bp(ROW_P, COL_P, VAL_P, grad[:8])
    grad = rng.normal(size=Y.shape)
    d_values, d_y = jaxops.barnes_edge_forces_bp(ROW_P, COL_P, VAL_P, Y, grad)
    want = np.vdot(grad, slope(lambda t: edge_forces(ROW_P, COL_P, values + t * dv, Y + t * dy), 0, 1))
    np.testing.assert_allclose(np.vdot(d_values, dv) + np.vdot(d_y, dy), want, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    values = np.nan_to_num(np.stack([VAL_P, 2 * VAL_P]))

    def loss(val_p):
        forces = jaxops.barnes_edge_forces(*jaxops.barnes_symmetrized(ROW_P, COL_P, val_p, size=9), Y)
        return (forces**2).sum()

    gradients = jax.vmap(jax.grad(loss))
    want = [
        [
            slope(lambda v: (edge_forces(*symmetrized(ROW_P, COL_P, v), np.float64(Y)) ** 2).sum(), row, e)
            for e in np.eye(8)
        ]
        for row in values
    ]
    with jax.set_mesh(mesh):
        if kind == "manual":
            gradients = jax.shard_map(gradients, out_specs=jax.P("d"))
        np.testing.assert_allclose(jax.jit(gradients)(jax.device_put(values, jax.P("d"))), want, atol=1e-4)


def test_a_column_that_is_repeated_very_often_keeps_its_digits_in_both_halves():
    n, tenth = 200_000, np.float32(0.1)
    _, _, values = jaxops.barnes_symmetrized([0, n, n], np.ones(n, np.int32), np.full(n, tenth))
    assert values[0] == values[1]
    np.testing.assert_allclose(values, [n * float(tenth) / 2] * 2, rtol=1e-5)


def steps_of_long_loops(program):
    """The text of all that runs in a loop, but for one that is as short as a bisection."""
    computations = {text.split()[0]: text for text in program.split("\n\n") if text.startswith("%")}

    def with_callees(name):
        callees = set(re.findall(r"%[\w.-]+", computations[name])) & computations.keys() - {name}
        return computations[name] + "".join(map(with_callees, callees))

    loops = re.findall(r' while\(.*body=(%[\w.-]+)(?:.*"known_trip_count":\{"n":"(\d+)")?', program)
    return "".join(with_callees(body) for body, trips in loops if not trips or int(trips) > 16)


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("sharded", [False, True])
def test_no_step_of_a_loop_copies_or_gathers_an_array(sharded):
    """Either would make the time quadratic."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    entries = np.random.default_rng(0).integers(200, size=2000, dtype=np.int32), np.ones(2000, np.float32)
    arrays = np.arange(0, 2001, 10), *jax.device_put(entries, jax.NamedSharding(mesh, jax.P("d")) if sharded else None)
    program = jax.jit(jaxops.barnes_symmetrized).lower(*arrays).compile().as_text()
    loops = steps_of_long_loops(program)
    assert " dynamic-update-slice(" in loops
    assert not re.findall(r"\[\d{3,}\]\S* (?:copy|all-gather|all-reduce)\(", loops)


def test_vmap_over_the_columns():
    batch = np.stack([COL_P, (COL_P + 1) % 4])
    got = jax.vmap(functools.partial(jaxops.barnes_symmetrized, size=16), (None, 0, None))(ROW_P, batch, VAL_P)
    for i, col_p in enumerate(batch):
        for part, want in zip(got, symmetrized(ROW_P, col_p, VAL_P), strict=True):
            np.testing.assert_array_equal(part[i, : len(want)], want)


def test_gains():
    gains, grad, step = [1, 1, 1, 1, 0.011, 1], [1, 1, 1, 0, 1, np.nan], [-1, 1, 0, 0, 1, 1]
    np.testing.assert_allclose(jaxops.barnes_gains(gains, grad, step), [1.2, 0.8, 1.2, 0.8, 0.01, np.nan], rtol=1e-6)
    with pytest.raises(ValueError, match=r"barnes_gains: step must have shape \(6,\)"):
        jaxops.barnes_gains(gains, grad, [1.0])


@pytest.mark.parametrize(
    ("center", "half_width", "point", "inside"),
    [
        ([0.0], [1.0], [-1.0], True),
        ([0.0], [1.0], [1.001], False),
        ([0.0], [1.0], [np.nan], False),
        (np.uint8([1]), np.uint8([5]), np.uint8([0]), True),
        (np.int32([2**31 - 1]), np.int32([5]), np.int32([-(2**31)]), False),
    ],
)
def test_cell_contains(center, half_width, point, inside):
    assert jaxops.cell_contains(center, half_width, point) == inside
