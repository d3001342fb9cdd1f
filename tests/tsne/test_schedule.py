"""An option of the schedule that is not given keeps its automatic value."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from jaxops import tsne
from jaxops.tsne import TSNE, Schedule
from tests.tsne.support import BLOBS, embed, slow

# Each differs from every automatic value.
OPTIONS = {
    "early_iterations": 7,
    "early_exaggeration": 5.0,
    "iterations": 9,
    "exaggeration": 0.9,
    "late_iterations": 3,
    "late_exaggeration": 2.0,
    "learning_rate": 20.0,
    "momentum": 0.5,
    "max_step": 1.0,
    "inflation": 0.01,
}


def begun(**options):
    return embed(callback=lambda _: True, callback_every=1, **options)


def test_the_options_are_all_the_fields():
    assert dataclasses.asdict(Schedule()) == dict.fromkeys(OPTIONS)


@pytest.mark.parametrize("init", ["auto", "random", pytest.param(BLOBS[:, :2], id="array"), slow("pca")])
def test_one_option_leaves_the_others_automatic(init):
    automatic = begun(init=init).schedule
    assert None not in dataclasses.astuple(automatic)
    for name, value in OPTIONS.items():
        followed = begun(init=init, schedule=Schedule(**{name: value})).schedule
        assert followed == dataclasses.replace(automatic, **{name: value}) != automatic


def test_one_option_leaves_the_others_as_the_resumed_run_has_them():
    own = Schedule(**{name: type(value)(1.5 * value) for name, value in OPTIONS.items()})
    stopped = begun(schedule=own)
    for change in [{name: value} for name, value in OPTIONS.items()] + [{}, {"learning_rate": "auto", "inflation": 0}]:
        assert stopped.resume(Schedule(**change)).schedule == dataclasses.replace(own, **change)


@pytest.mark.parametrize(
    ("options", "inflation"),
    [
        ({"exaggeration": 1.5}, 0.015),
        ({"exaggeration": 4}, 0),
        ({"early_iterations": 360}, 0.01),
        ({"exaggeration": 4, "early_iterations": 360, "inflation": 0.02}, 0.02),
    ],
)
def test_more_exaggeration_lowers_an_inflation_that_is_not_given_and_only_once(options, inflation):
    given, stop = Schedule(**options), {"callback": lambda _: True, "callback_every": 1}
    for result in (begun(schedule=given), begun().resume(given, **stop), begun(schedule=given).resume(given, **stop)):
        assert result.schedule.inflation == pytest.approx(inflation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"early_iterations": 250}, {"early_iterations": 1000}, {"exaggeration": 4}, {"late_iterations": 250}]
)
def test_more_exaggeration_does_not_drive_groups_apart(options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1100, 20)) + rng.uniform(-10, 10, (6, 20))[np.arange(1100) % 6]
    usual, changed = (tsne.embed(x, schedule=given).embedding for given in (None, Schedule(**options)))
    assert abs(changed).max() < 1.5 * abs(usual).max()


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable")
def test_an_option_at_its_automatic_value_changes_no_bit():
    usual = embed()
    for name, value in vars(usual.schedule).items():
        np.testing.assert_array_equal(embed(schedule=Schedule(**{name: value})).embedding, usual.embedding)


@pytest.mark.slow
@pytest.mark.usefixtures("repeatable")
def test_optimize_fills_a_schedule_as_embed_does_for_an_array(fitted):
    start, given = BLOBS[:, :2], Schedule(iterations=30)
    run = jax.jit(tsne.optimize, static_argnums=2)
    complete = begun(init=start, schedule=given).schedule
    np.testing.assert_array_equal(run(fitted.affinities, start, given), run(fitted.affinities, start, complete))


def test_what_is_left_out_stays_so_in_a_copy():
    given = Schedule(iterations=5)
    assert pickle.loads(pickle.dumps(given)) == jax.tree.map(lambda value: value, given) == given
    assert dataclasses.replace(given, momentum=0.5) == Schedule(iterations=5, momentum=0.5)


def test_the_total_needs_both_lengths():
    assert Schedule(early_iterations=3, iterations=5).total == 8
    with pytest.raises(ValueError, match=r"Schedule.total: .* result.schedule.total"):
        _ = Schedule(iterations=5).total


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"early_exaggeration": 12}, {"early_exaggeration": 12}),
        ({"learning_rate": 200}, {"learning_rate": 200}),
        ({"exaggeration": 2}, {"exaggeration": 2, "inflation": 0}),
        ({"max_iter": 400}, {"iterations": 280}),
        ({"max_iter": 250}, {"iterations": 130}),
        ({"max_iter": 100}, {"early_iterations": 50, "iterations": 50}),
    ],
)
def test_the_estimator_changes_only_what_it_is_given(fitted, options, changes):
    assert TSNE(perplexity=10, **options).fit(BLOBS).result_.schedule == dataclasses.replace(fitted.schedule, **changes)


def test_the_estimator_keeps_most_of_a_long_early_phase():
    schedule = TSNE(perplexity=10, init="random", max_iter=440).fit(BLOBS).result_.schedule
    assert (schedule.early_iterations, schedule.iterations) == (340, 100)


@pytest.mark.slow
def test_a_longer_run_does_not_bend_a_swiss_roll():
    rng = np.random.default_rng(0)
    t, across = rng.uniform(1.5 * np.pi, 4.5 * np.pi, 1100), rng.uniform(0, 21, 1100)
    x = np.stack([t * np.cos(t), across, t * np.sin(t)], 1)
    on_the_sheet = pdist(np.stack([(t * np.hypot(1, t) + np.arcsinh(t)) / 2, across], 1))

    def fidelity(y):
        return spearmanr(on_the_sheet, pdist(y)).statistic

    for init in ("pca", "auto"):
        usual, longer = (tsne.embed(x, init=init, schedule=given) for given in (None, Schedule(iterations=1000)))
        assert fidelity(longer.embedding) > fidelity(usual.embedding) - 0.01
    assert fidelity(longer.embedding) > 0.97
    for options in ({}, {"max_iter": 1000}, {"learning_rate": 200}):
        assert fidelity(TSNE(random_state=0, **options).fit_transform(x)) > 0.97
