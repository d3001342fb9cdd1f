import itertools
from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy import inf, log, nan
from scipy import special

import jaxops
from tests.ops.records.ctc import paths
from tests.ops.support import PRECISIONS, assert_close, assert_like, summed


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_it_gives_the_values_and_gradients_of_optax(dtype, tuning):
    rng = np.random.default_rng(0)
    frames, places = np.arange(13) >= np.c_[[13, 9, 11]], np.arange(5) >= np.c_[[5, 0, 3]]
    given = {
        "logit_paddings": np.float32(frames),
        "labels": rng.integers(0, 3, (3, 5)),
        "label_paddings": np.float32(places),
    }
    ours, theirs = (partial(loss, **given, blank_id=3) for loss in (jaxops.ctc_loss, optax.ctc_loss))
    assert_like(ours, theirs, [rng.standard_normal((3, 13, 4))], dtype)


def test_it_adds_up_every_alignment():
    logits, labels = np.random.default_rng(0).standard_normal((5, 3)), np.array([[1, 1, 2], [2, 1, 2]])
    totals = dict.fromkeys(map(tuple, labels), 0)
    for path in itertools.product(range(3), repeat=5):
        if (text := tuple(c for c, _ in itertools.groupby(path) if c)) in totals:
            totals[text] += special.softmax(logits, 1)[range(5), path].prod()
    found = jaxops.ctc_loss(np.stack([logits] * 2), np.zeros((2, 5)), labels, np.zeros((2, 3)))
    assert_close(found, -log([*totals.values()]), 1e-6)


def test_impossible_alignments_infinities_and_padding():
    """A frame of NaN is padding here, and a class that an example lacks has a logit of -inf."""
    none, zero, even = [nan] * 3, [0, 0, 0], [0, 0, -inf]
    rows = [
        ([even, even, none], [1, 1], inf, [zero] * 3),
        ([[0, -inf, 0]] * 2 + [none], [2, -1], -log(0.75), [[1 / 6, 0, -1 / 6]] * 2 + [zero]),
        ([even, none, even], [-1, 1], -log(0.75), [[1 / 6, -1 / 6, 0], zero, [1 / 6, -1 / 6, 0]]),
        ([[0, -2e5, -inf], none, none], [1, -1], 2e5, [[1, -1, 0], zero, zero]),
        ([even, none, none], [-5, -1], log(2), [[-0.5, 0.5, 0], zero, zero]),
        ([even, [-inf] * 3, none], [1, -1], inf, [zero] * 3),
        ([none] * 3, [-1, -1], 0, [zero] * 3),
    ]
    logits, labels, losses, gradients = map(np.array, zip(*rows, strict=True))
    out, gradient = summed(lambda x: jaxops.ctc_loss(x, np.isnan(logits[..., 0]), labels, 0 * labels), logits)
    np.testing.assert_allclose(out, losses, rtol=1e-6)
    assert_close(gradient, gradients, 1e-6)


def test_a_label_that_is_no_class_or_the_blank_gives_nan_unless_it_is_padded():
    labels = np.array([[1, 7], [3, 3], [1, 0], [1, 2**32 + 1], [1, 7], [1, 0], [1, -(2**32) + 1]])
    paddings = (np.c_[[0, 0, 0, 0, 1, 1, 0]] * [0, 1]).astype(bool)
    logits, frames = np.zeros((7, 2, 3), np.float32), np.tile([False, True], (7, 1))
    out, gradient = summed(lambda x: jaxops.ctc_loss(x, frames, labels, paddings), logits)
    assert_close(out, [nan] * 4 + [log(3)] * 3, 1e-6)
    assert_close(gradient, [[[nan] * 3, [0] * 3]] * 4 + [[[1 / 3, -2 / 3, 1 / 3], [0] * 3]] * 3, 1e-6)

    def check(paddings):
        jax.eval_shape(lambda x: jaxops.ctc_loss(x, frames, labels, paddings, check_indices=True), logits)

    check(paddings | (np.arange(7) < 4)[:, None])
    message = r"ctc_loss: 5 of labels out of range \[0, 3\) without the blank, 0; the first is 7, at position \(0, 1\)"
    for given in (paddings, jax.device_put(paddings)):
        with pytest.raises(IndexError, match=message):
            check(given)
    with pytest.raises(IndexError, match=message), jaxops.checking():
        jax.jit(lambda paddings: jaxops.ctc_loss(logits, frames, labels, paddings))(paddings).block_until_ready()


def test_nan_in_a_real_frame_is_not_hidden():
    out, gradient = summed(lambda x: jaxops.ctc_loss(x, [[0, 0]], [[1]], [[0]]), np.float32([[[0, nan], [0, 0]]]))
    assert np.isnan([*out, *gradient[0, 0]]).all()


@pytest.mark.parametrize(("length", "spread"), [(3, 0), pytest.param(600, 3, marks=pytest.mark.slow)])
def test_4000_frames_are_as_exact_as_a_few(length, spread):
    rng = np.random.default_rng(0)
    logits = np.float32(spread * rng.standard_normal((4000, 30)))
    labels, logarithms = (
        rng.integers(1, 30, length) if spread else np.array([1, 2, 3]),
        special.log_softmax(np.float64(logits), 1),
    )
    (before, states), (after, _) = paths(logarithms, labels, 0), paths(logarithms[::-1], labels[::-1], 0)
    total = np.logaddexp.reduce(before[-1, -2:])
    chances = np.exp(before[1:] + after[:0:-1, ::-1] - logarithms[:, states] - total)
    out, gradient = summed(lambda x: jaxops.ctc_loss(x[None], np.zeros((1, 4000)), [labels], [0 * labels]), logits)
    assert_close(out, [-total], 1e-6)
    assert_close(gradient, np.exp(logarithms) - chances @ np.eye(30)[states], 1e-4)
