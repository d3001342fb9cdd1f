import re

import jax
import numpy as np
import pytest

from jaxops import tsne
from jaxops.tsne import _descent
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._shards import WHOLE, Shards
from tests.tsne import support
from tests.tsne.support import BLOBS, clumps, distances, divergence, joint, relative_error, slow

# Not a multiple of the number of devices.
X = clumps(1501, 3, 1)
SHORT = tsne.Schedule(early_iterations=40, iterations=50)


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))


@pytest.fixture(scope="module")
def sharded(mesh):
    with jax.set_mesh(mesh):
        return tsne.embed(X, perplexity=5, search="approximate", method="fft", schedule=SHORT, mesh=mesh)


@pytest.mark.slow
def test_the_graph_is_right_and_split(sharded):
    p = sharded.affinities.to_scipy().toarray()
    np.testing.assert_allclose(p, p.T, atol=1e-9)
    assert abs(p - joint(distances(X), 5, 15)).sum() < 0.01
    shares = [np.count_nonzero(shard.data) for shard in sharded.affinities._graph.values.addressable_shards]
    assert len(shares) == 4
    assert sum(shares) == np.count_nonzero(p)
    assert max(shares) < 0.35 * sum(shares)


@pytest.mark.slow
def test_quality_equals_one_devices_and_a_run_moves_between_them(sharded, tmp_path):
    p = sharded.affinities.to_scipy().toarray()
    np.testing.assert_allclose(sharded.kl_divergence, divergence(p, sharded.embedding), atol=0.01)
    sharded.save(tmp_path / "run")
    loaded = tsne.load(tmp_path / "run")
    np.testing.assert_array_equal(loaded.embedding, sharded.embedding)
    left, sizes, _ = np.linalg.svd(X - X.mean(0), full_matrices=False)
    start = left[:, :2] * sizes[:2] / sizes[0] * 1e-4 * np.sqrt(len(X))
    alone = tsne.embed(loaded.affinities, init=start, method="fft", schedule=SHORT)
    assert sharded.kl_divergence < alone.kl_divergence + 0.05


@pytest.mark.slow
def test_an_iteration_exchanges_only_the_map_and_the_grid(sharded):
    run = sharded._run
    graph, repulsion = run.affinities._graph, run.repulsion.tiers(run.state.y.shape)[0]
    operands = graph, run.course, run.state, np.int32(1)
    with run.shards.active():
        lowered = _descent.advance.lower(
            *operands, _descent.as_operand(run.schedule), repulsion=repulsion, shards=run.shards
        )
        program = lowered.compile().as_text()
    results = re.findall(r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(", program)
    shapes = {tuple(map(int, re.findall(r"\d+", s))) for result in results for s in re.findall(r"\[(.*?)\]", result)}
    grids = {(repulsion._grids(run.state.y)[-1].size,) * 2}
    assert grids <= shapes
    assert all(np.prod(shape) <= 2 * len(run.state.y) for shape in shapes - grids)


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), slow("barnes_hut", 0.025)])
def test_sharded_repulsion(mesh, method, tolerance):
    shards, y = Shards.over(mesh), clumps(201, 2, 10)
    z, force = jax.jit(shards.map(lambda y: Repulsion(method, 1.0, 0.5)(y, shards), WHOLE, WHOLE))(y)
    np.testing.assert_allclose(z, support.repulsion(y)[0], rtol=tolerance)
    assert relative_error(force, support.repulsion(y)[1]) < tolerance


@pytest.mark.slow
def test_given_neighbours_are_dealt_out(mesh):
    d = distances(BLOBS[:119])
    near = d.argsort(1)[:, :30]
    p = tsne.affinities((near, np.take_along_axis(d, near, 1)), 10, mesh=mesh)
    assert len(p._graph.values.addressable_shards) == 4
    np.testing.assert_allclose(p.to_scipy().toarray(), joint(d, 10, 30), atol=2e-7)
