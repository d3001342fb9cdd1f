import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import tsne
from jaxops._core import backend
from jaxops._numerics import chunking
from jaxops.forward import kl
from tests.tsne.support import (
    BLOBS,
    TUNINGS,
    assert_intact,
    clumps,
    distances,
    divergence,
    joint,
    relative_error,
    slope,
    slow,
)


@pytest.mark.parametrize(
    ("method", "dimensions", "dof", "tolerance"),
    [("exact", 2, 1.0, 1e-4), slow("exact", 5, 0.5, 1e-4), slow("fft", 1, 1.0, 0.02), slow("barnes_hut", 3, 1.0, 0.02)],
)
def test_value_and_gradient_match_a_dense_reference(fitted, method, dimensions, dof, tolerance):
    y, p = clumps(120, dimensions, 3), fitted.affinities.to_scipy().toarray().astype(float)
    loss = jax.value_and_grad(lambda p, y: 3 * tsne.kl_divergence(p, y, method=method, dof=dof), 1)
    value, gradient = jax.jit(loss)(fitted.affinities, y)
    want = [slope(lambda y: divergence(p, y, dof), y, e.reshape(y.shape)) for e in np.eye(y.size)]
    np.testing.assert_allclose(value, 3 * divergence(p, y, dof), rtol=tolerance)
    assert relative_error(gradient.ravel() / 3, want) < tolerance


@pytest.mark.parametrize("tuning", TUNINGS)
def test_attraction_is_barnes_edge_forces(fitted, tuning, monkeypatch):
    y, p = clumps(120, 2, 3), fitted.affinities.to_scipy()
    monkeypatch.setattr(chunking, "TILE", backend.ByBackend(cpu=100, accelerator=2**28))
    with backend.forced(tuning):
        pull = jax.jit(lambda graph, y: kl.attraction(graph, y, 1.0))(fitted.affinities._graph, y)
    np.testing.assert_allclose(pull, jaxops.barnes_edge_forces(p.indptr, p.indices, p.data, y), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_gradient_flows_through_the_affinities(metric):
    near, y = distances(BLOBS, metric).argsort(1)[:, :30], clumps(120, 2, 3)

    def loss(x):
        return tsne.kl_divergence(tsne.affinities(x, 10, metric=metric, neighbors=near), y)

    def reference(x):
        return divergence(joint(distances(x, metric), 10, indices=near), y)

    differentiate = jax.jit(jax.grad(loss))
    gradient = np.asarray(differentiate(BLOBS))
    for direction in (np.random.default_rng(5).normal(size=BLOBS.shape), gradient / np.linalg.norm(gradient)):
        np.testing.assert_allclose(np.vdot(gradient, direction), slope(reference, BLOBS, direction, 1e-4), rtol=2e-3)
    assert np.isfinite(differentiate(BLOBS[near[:, 0] % 7])).all()


def test_the_loss_holds_no_square_array(fitted):
    n = 300_000
    graph = jax.tree.map(lambda x: jax.ShapeDtypeStruct((300, *x.shape[1:-1], 8192), x.dtype), fitted.affinities._graph)
    p, y = tsne.Affinities(graph, jax.ShapeDtypeStruct((n,), np.int32)), jax.ShapeDtypeStruct((n, 2), np.float32)
    types = jax.jit(jax.grad(tsne.kl_divergence, 1)).lower(p, y).as_text().split("tensor<")[1:]
    sizes = [np.prod([int(size) for size in t.split(">")[0].split("x") if size.isdigit()]) for t in types]
    assert graph.values.size <= max(sizes) < n * n / 1000


@pytest.mark.slow
def test_a_parametric_network_learns_the_map(fitted):
    rng, optimizer = np.random.default_rng(0), optax.adam(0.02)
    weights = [jnp.float32(0.1 * rng.normal(size=shape)) for shape in [(20, 32), (32, 2)]]

    def network(weights):
        return jax.nn.relu(BLOBS @ weights[0]) @ weights[1]

    def step(state, _):
        loss, gradient = jax.value_and_grad(lambda w: tsne.kl_divergence(fitted.affinities, network(w)))(state[0])
        updates, moments = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    (weights, _), losses = jax.lax.scan(step, (weights, optimizer.init(weights)), length=200)
    assert losses[-1] < 0.6 * losses[0]
    assert_intact(network(weights))


@pytest.mark.parametrize("method", ["exact", slow("fft")])
def test_several_seeds_inside_jit_and_vmap(fitted, method):
    starts = np.float32(1e-4 * np.random.default_rng(0).normal(size=(2, 120, 2)))
    maps = jax.jit(jax.vmap(lambda y: tsne.optimize(fitted.affinities, y, method=method)))(starts)
    assert not np.allclose(maps[0], maps[1])
    for y in maps:
        assert_intact(y)
        assert divergence(fitted.affinities.to_scipy().toarray(), y) < fitted.kl_divergence + 0.1


def test_bad_arguments(fitted):
    with pytest.raises(ValueError, match=r"kl_divergence: y must have shape \(120, 2\)"):
        tsne.kl_divergence(fitted.affinities, np.zeros((5, 2)))
    with pytest.raises(TypeError, match="optimize: p must come from affinities"):
        tsne.optimize(np.eye(3), np.zeros((3, 2)))
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(tsne.affinities)(BLOBS)


@pytest.mark.parametrize("method", ["exact", slow("fft"), slow("barnes_hut")])
def test_forward_mode_agrees_with_reverse_mode(fitted, method):
    y, direction = clumps(120, 2, 3), clumps(120, 2, 1, seed=1)

    def loss(y):
        return tsne.kl_divergence(fitted.affinities, y, method=method)

    forward, gradient = jax.jit(lambda y: (jax.jvp(loss, (y,), (direction,))[1], jax.grad(loss)(y)))(y)
    np.testing.assert_allclose(forward, np.vdot(gradient, direction), rtol=1e-4)


@pytest.mark.slow
def test_the_second_derivative_of_the_exact_loss(fitted):
    y, u, v = (clumps(120, 2, 3, seed) for seed in range(3))
    p, gradient = fitted.affinities.to_scipy().toarray(), jax.grad(lambda y: tsne.kl_divergence(fitted.affinities, y))
    want = slope(lambda y: slope(lambda y: divergence(p.astype(float), y), y, u, 1e-4), y, v, 1e-4)
    both = jax.jit(lambda y: (jax.jvp(gradient, (y,), (u,))[1], jax.vjp(gradient, y)[1](u)[0]))(y)
    np.testing.assert_allclose([np.vdot(curve, v) for curve in both], want, rtol=1e-3)


@pytest.mark.slow
def test_equal_rows_have_a_gradient_outside_jit_too():
    neighbors = (np.arange(12)[:, None] + np.arange(1, 10)) % 12

    def loss(x):
        return tsne.kl_divergence(tsne.affinities(x, 3, neighbors=neighbors), np.eye(12, 2, dtype=np.float32))

    np.testing.assert_array_equal(jax.grad(loss)(np.ones((12, 3), np.float32)), 0)
