"""Padding changes no result, and similar tables compile nothing new."""

import jax
import numpy as np
import pytest

from jaxops import tsne
from jaxops.tsne import _programs
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._shards import Shards
from tests.tsne import support
from tests.tsne.support import BLOBS, LABELS, assert_intact, clumps, distances, embed, joint, relative_error, slow


@pytest.fixture
def compiled():
    names = []

    def record(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


def test_a_table_of_another_size_compiles_nothing(compiled, stages):
    if stages == "compiled" and jax.default_backend() != "cpu":
        pytest.skip("An accelerator pads its arrays with a program.")
    embed()
    compiled.clear()
    x = BLOBS[:111, :19].astype(float)
    result = embed(x)
    assert_intact(result.embedding, LABELS[:111])
    np.testing.assert_allclose(result.affinities.to_scipy().toarray(), joint(distances(x), 10, 30), atol=2e-7)
    assert compiled == []


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU compiles ahead.")
def test_what_is_compiled_ahead_is_not_compiled_again(compiled, stages):
    jax.clear_caches()
    embed()
    names = ("advance", "course") if stages == "NumPy" else ("_coarsened", "_slab", "advance", "course", "roomy")
    assert sorted(compiled) == [f"jit({name})" for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_small_jax_array_compiles_only_the_descent(compiled, metric):
    x = jax.device_put(BLOBS)
    jax.clear_caches()
    assert_intact(embed(x, metric=metric).embedding)
    assert sorted(compiled) == ["jit(advance)", "jit(course)"]


def test_capacities_waste_little():
    sizes = np.unique(np.geomspace(2, 1e7, 2000).astype(int))
    capacities = np.array([_programs.capacity(n) for n in sizes.tolist()])
    assert (capacities >= sizes).all()
    assert (capacities[sizes > 5000] <= 1.125 * sizes[sizes > 5000]).all()
    assert [_programs.capacity(c) for c in capacities.tolist()] == capacities.tolist()


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), slow("fft", 0.025), slow("barnes_hut", 0.03)])
def test_padding_exerts_no_force(method, tolerance):
    y, repulsion = clumps(700, 2, 20), Repulsion(method, 1.0, 0.5, reach=80)
    z, force = jax.jit(lambda y, n: repulsion(y, Shards(), n))(np.concatenate([y, np.repeat(y[:1], 452, 0)]), 700)
    np.testing.assert_allclose(z, support.repulsion(y)[0], rtol=tolerance)
    assert relative_error(force[:700], support.repulsion(y)[1]) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("n", [144, 145])
def test_on_both_sides_of_a_capacity(n):
    x = clumps(n, 20, 1).astype(float)
    result = embed(x)
    want = support.divergence(joint(distances(x), 10, 30), result.embedding)
    np.testing.assert_allclose(result.kl_divergence, want, rtol=1e-3)


def test_the_library_changes_no_setting():
    before = dict(jax.config.values)
    tsne.embed(BLOBS, perplexity=10)
    assert jax.config.values == before
