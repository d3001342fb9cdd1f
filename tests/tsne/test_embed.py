import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from jaxops import tsne
from jaxops._core import backend
from tests.tsne import support
from tests.tsne.support import BLOBS, LABELS, assert_intact, blobs, distances, divergence, embed, slow


def test_reports_its_true_divergence(fitted):
    assert_intact(fitted.embedding)
    assert fitted.iteration == fitted.schedule.total
    want = divergence(support.joint(distances(BLOBS), 10, 30), fitted.embedding)
    np.testing.assert_allclose(fitted.kl_divergence, want, rtol=1e-4)


@pytest.mark.slow
def test_digits_keep_their_neighbourhoods():
    x = load_digits().data
    result = tsne.embed(x, method="fft")
    assert divergence(result.affinities.to_scipy().toarray(), result.embedding) < 0.77
    assert trustworthiness(x, np.asarray(result.embedding), n_neighbors=10) > 0.99


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(BLOBS * np.float32(1e-30), id="tiny"),
        pytest.param(BLOBS * np.float32(1e20), id="huge"),
        pytest.param(blobs() + 1e9, id="float64 offset"),
        pytest.param(blobs() * 1e-200, id="beyond float32"),
        pytest.param(BLOBS.tolist(), id="list"),
        slow(scipy.sparse.csc_matrix(BLOBS), id="sparse"),
    ],
)
@pytest.mark.usefixtures("stages")
def test_blobs_stay_intact(x):
    assert_intact(embed(x).embedding)


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_a_jax_array_in_half_precision():
    assert_intact(embed(jnp.asarray(BLOBS * 1e20, jnp.bfloat16)).embedding)


@pytest.mark.usefixtures("stages")
def test_a_far_outlier_leaves_the_rest_intact():
    x = BLOBS.copy()
    x[0] = 1e10
    assert_intact(embed(x).embedding[1:], LABELS[1:])


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_equal_rows():
    assert np.isfinite(embed(np.ones_like(BLOBS)).embedding).all()
    assert_intact(embed(np.repeat(BLOBS[:3], 40, 0)).embedding)


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 5])
@pytest.mark.usefixtures("stages")
def test_a_few_rows_of_one_column(n):
    with pytest.warns(UserWarning, match="perplexity 30 is too high"):
        result = tsne.embed([[float(i * i)] for i in range(n)])
    assert result.embedding.shape == (n, 2)
    assert 0 < distances(result.embedding).min() < np.inf
    p = result.affinities.to_scipy().toarray()
    np.testing.assert_allclose(result.kl_divergence, divergence(p, result.embedding), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        slow({"n_components": 1}),
        slow({"n_components": 3, "method": "barnes_hut"}),
        slow({"n_components": 5, "dof": 0.6}),
        {"init": "random"},
        {"reduce_to": 4},
    ],
    ids=str,
)
def test_options(options):
    y = embed(**options).embedding
    assert y.shape == (120, options.get("n_components", 2))
    assert_intact(y)


def test_precomputed_input(fitted):
    assert_intact(embed(fitted.affinities).embedding)
    assert_intact(embed(tsne.nearest_neighbors(BLOBS, 30)).embedding)


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_the_other_backends_formulations():
    with backend.forced("accelerator" if jax.default_backend() == "cpu" else "cpu"):
        assert_intact(embed().embedding)


@pytest.mark.slow
@pytest.mark.usefixtures("stages")
def test_with_x64():
    with jax.enable_x64():
        result = embed(jnp.asarray(blobs()), method="fft", search="approximate")
        assert result.embedding.dtype == np.float32
        assert_intact(result.embedding)


@pytest.mark.slow
def test_a_map_that_outgrows_the_usual_grids(fitted):
    start = np.array(fitted.embedding)
    start[0] = 1e4
    result = embed(init=start, method="fft", schedule=tsne.Schedule(early_iterations=0, iterations=30))
    assert_intact(result.embedding[1:], LABELS[1:])
    want = divergence(result.affinities.to_scipy().toarray(), result.embedding)
    np.testing.assert_allclose(result.kl_divergence, want, atol=0.02)


def test_late_exaggeration_tightens_clusters(fitted):
    def looseness(y):
        y = np.asarray(y).reshape(3, 40, 2)
        return y.std(1).mean() / y.mean(1).std(0).mean()

    tight = embed(schedule=tsne.Schedule(late_iterations=100)).embedding
    assert looseness(tight) < 0.7 * looseness(fitted.embedding)


@pytest.mark.usefixtures("repeatable")
@pytest.mark.usefixtures("stages")
def test_the_same_seed_gives_the_same_bits_at_any_binary_scale():
    first = embed().embedding
    np.testing.assert_array_equal(embed(BLOBS * np.float32(2**-40)).embedding, first)
    assert not np.array_equal(embed(seed=1).embedding, first)


def test_a_callback_sees_the_run_and_can_stop_it():
    seen = []
    result = embed(callback=lambda r: seen.append(r) or r.iteration >= 140, callback_every=70)
    assert [r.iteration for r in seen] == [70, 140]
    assert seen[0].kl_divergence > seen[1].kl_divergence
    np.testing.assert_array_equal(result.embedding, seen[1].embedding)


def test_progress(capsys, monkeypatch):
    embed(progress=True)
    assert "descent: 100%" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="'cli' extra"):
        embed(progress=True)


def test_overflow_is_an_error_not_a_map_of_nan():
    with pytest.raises(FloatingPointError, match="not finite"):
        embed(init=BLOBS[:, :2] * 1e3, schedule=tsne.Schedule(early_exaggeration=1e300))


@pytest.mark.parametrize(("exaggeration", "most"), [(2, 15), (4, 10)])
def test_exaggerated_groups_do_not_fly_apart(exaggeration, most):
    """openTSNE's farthest points lie at 10 and 7."""
    y = embed(schedule=tsne.Schedule(exaggeration=exaggeration)).embedding
    assert_intact(y)
    assert np.linalg.norm(y, axis=1).max() < most


@pytest.mark.usefixtures("repeatable")
def test_an_explicit_schedule_is_followed():
    schedule = tsne.Schedule(early_iterations=20, iterations=60, momentum=0.96, inflation=0)
    before, after = (embed(schedule=schedule, callback=lambda _: True, callback_every=n) for n in (40, 43))
    assert after.resume().iteration == 80
    p, state = before.affinities.to_scipy().toarray(), before._run.state.resized(120)
    want = support.descent(p, *state[:3], exaggeration=1, momentum=0.96, steps=3)
    np.testing.assert_allclose(after.embedding, want, atol=1e-3)


def test_finished_affinities_refuse_options_that_they_do_not_follow(fitted):
    with pytest.raises(ValueError, match="perplexity, metric, n_neighbors, reduce_to cannot change"):
        tsne.embed(fitted.affinities, perplexity=5, metric="nonsense", n_neighbors=3, reduce_to=2)
    with pytest.raises(ValueError, match="embed: perplexity cannot change"):
        tsne.embed(fitted.affinities, perplexity=5)
    with pytest.warns(UserWarning, match="embed: perplexity cannot change"):
        assert_intact(tsne.embed(jax.tree.map(lambda x: x, fitted.affinities), perplexity=5).embedding)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"reduce_to": 4}], ids=str)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_an_empty_document(form, options, tmp_path):
    x = BLOBS * (np.arange(120) != 7)[:, None]
    with pytest.warns(UserWarning, match="row 7 of x is all zeros"):
        embed(form(x), metric="cosine", **options).save(tmp_path / "run")
    result = tsne.load(tmp_path / "run")
    assert support.kept(result.embedding, x).mean() > 0.25
    with pytest.warns(UserWarning, match="row 7 of x is all zeros"):
        np.testing.assert_allclose(result.transform(form(x)), result.embedding, atol=1 if options else 0)


@pytest.mark.slow
def test_hundreds_of_components_are_not_unrolled():
    result = embed(n_components=300)
    assert_intact(result.embedding)
    want = divergence(result.affinities.to_scipy().toarray(), result.embedding)
    np.testing.assert_allclose(result.kl_divergence, want, atol=1e-3)
    loss = jax.jit(jax.grad(tsne.kl_divergence, 1))
    assert len(loss.lower(result.affinities, result.embedding).as_text().splitlines()) < 1000
