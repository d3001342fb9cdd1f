"""The cross-entropies, with and without the linear layer before them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy import inf, log, nan

import jaxops
from tests.ops.support import (
    PRECISIONS,
    assert_close,
    assert_like,
    check,
    run,
    summed,
)

RNG = np.random.default_rng(0)
LOGITS, LABELS = 3 * RNG.standard_normal((3, 7, 37)), RNG.integers(0, 37, (3, 7))
WHERE = (RNG.random(LOGITS.shape) < 0.7) | (np.arange(37) == LABELS[..., None])
slow = partial(pytest.param, marks=pytest.mark.slow)


def _optax(logits, labels, label_smoothing=0.0, where=None):
    if labels.ndim < logits.ndim:
        labels = jax.nn.one_hot(labels, logits.shape[-1])
    labels = labels if where is None else jnp.where(where, labels, 0)  # or Optax's gradient there is NaN
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, label_smoothing, where=where), where=where)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("labels", [LABELS, RNG.random(LOGITS.shape) / 18], ids=["integers", "probabilities"])
@pytest.mark.parametrize("options", [slow({}), {"label_smoothing": 0.1, "where": WHERE}], ids=["plain", "options"])
def test_it_gives_the_values_and_gradients_of_optax(labels, options, dtype):
    assert_like(partial(jaxops.cross_entropy, **options), partial(_optax, **options), [LOGITS, labels], dtype)


def _through_a_head(logits, labels, **options):
    """Row by row, since a logit that is not finite can only be a bias."""

    def row(bias, label):
        return jaxops.linear_cross_entropy(jnp.ones(1), jnp.zeros((1, len(bias))), label, bias=bias, **options)

    return jax.vmap(row)(logits, labels)


@pytest.mark.parametrize("loss", [jaxops.cross_entropy, _through_a_head])
def test_extreme_logits_and_padding(loss, tuning):
    rows = [
        ([1e8, 1e8, -inf], 0, log(2), [-0.5, 0.5, 0]),
        ([20, 0, -inf], 0, np.exp(-20), [-np.exp(-20), np.exp(-20), 0]),
        ([inf, 0, 0], 0, 0, [0, 0, 0]),
        ([-inf, 0, 0], 0, inf, [-1, 0.5, 0.5]),
        ([-inf, -inf, -inf], 0, 0, [0, 0, 0]),
        ([nan, 0, 0], 1, nan, [nan, nan, nan]),
        ([nan, inf, 3], -100, 0, [0, 0, 0]),
        *(([1, 2, 3], label, 0, [0, 0, 0]) for label in (-1, -100)),
        *(([1, 2, 3], label, nan, [nan] * 3) for label in (3, 2**31 - 1)),
        ([-inf, -inf, -inf], 3, nan, [nan] * 3),
    ]
    logits, labels, losses, gradients = zip(*rows, strict=True)
    check(lambda logits: loss(logits, np.array(labels)), logits, losses, gradients)


def test_half_precision_and_labels_of_any_width():
    check(lambda x: jaxops.cross_entropy(x, 0), [20, 16], 0.01815, [-0.01799, 0.01799], dtype="bfloat16", rtol=4e-3)
    padded = [np.array([1 - 2**32, 1]), np.int8([-128, 1])]
    too_large = [np.array([2**32 + 1, 1]), np.uint32([2**32 - 1, 1]), np.uint64([2**64 - 1, 1])]
    found = [jaxops.cross_entropy(np.zeros((2, 300)), x) for x in padded + too_large]
    assert_close(found, [[0, log(300)]] * 2 + [[nan, log(300)]] * 3, 1e-6)


@pytest.mark.parametrize("loss", [jaxops.cross_entropy, lambda x, labels: jaxops.linear_cross_entropy(x, x, labels)])
def test_checking_refuses_a_label_that_is_too_large_and_passes_padding(loss):
    def check(labels):
        with jaxops.checking():
            jax.eval_shape(partial(loss, labels=np.array(labels)), np.eye(3, dtype=np.float32))

    check([-1, -100, 2])
    with pytest.raises(IndexError, match=r"1 of labels out of range \[0, 3\); the first is 3, at position \(1,\)"):
        check([-1, 3, 2])


@pytest.mark.parametrize("loss", [jaxops.cross_entropy, _through_a_head])
def test_a_label_that_is_too_large_has_a_tangent_of_nan(loss):
    tangent = run(lambda x: jax.jvp(partial(loss, labels=np.array([2, -1, 0])), [x], [x])[1], np.eye(3, 2, dtype="f4"))
    assert_close(tangent, [nan, 0, 0], 0)


def _one_hot(logits, labels, **options):
    return jaxops.cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]), **options)


@pytest.mark.usefixtures("small_head_tiles")
@pytest.mark.parametrize("loss", [jaxops.cross_entropy, _one_hot, _through_a_head])
def test_smoothing_covers_the_classes_that_are_left(loss):
    """Two classes stand in different tiles, among 68 that are masked in some way."""
    least, pair = float(np.finfo(np.float32).min), np.isin(np.arange(70), [35, 69])
    rows = [
        (0, -inf, 35, log(2), [-0.45, 0.45, 0]),
        (1e8, -inf, 35, log(2), [-0.45, 0.45, 0]),
        (0, least, 35, -0.1 * least * 68 / 70, [-0.4 - 0.1 / 70, 0.5 - 0.1 / 70, -0.1 / 70]),
        (-inf, -inf, 35, 0, [0, 0, 0]),
    ]
    kept, masked, labels, losses, gradients = map(np.array, zip(*rows, strict=True))
    logits, gradients = (
        np.where(pair, kept[:, None], masked[:, None]),
        gradients[:, np.where(pair, np.arange(70) // 69, 2)],
    )
    check(lambda logits: loss(logits, labels, label_smoothing=0.1), logits, losses, gradients, rtol=2e-6)


def test_the_mean_over_a_batch_of_padding_is_zero():
    def mean(logits, labels=-np.ones(2, int)):  # noqa: B008
        return jaxops.cross_entropy(logits, labels, label_smoothing=0.1).sum() / jnp.maximum((labels >= 0).sum(), 1)

    check(mean, [[1, 2], [nan, inf]], 0, 0)


def test_a_masked_class_is_absent_and_so_is_a_row_whose_label_it_is():
    loss = partial(
        jaxops.cross_entropy, labels=np.array([0, 2]), where=np.array([True, True, False]), label_smoothing=0.5
    )
    check(loss, [[1, 1, nan]] * 2, [log(2), 0], [[-0.25, 0.25, 0], [0, 0, 0]])


def test_a_probability_of_zero_cancels_a_logit_that_is_not_finite():
    logits, labels = np.float32([[-inf, 0], [-inf, -inf], [nan, 0]]), np.float32([[0, 1], [0, 1], [0, 0]])
    out, of_logits, of_labels = summed(jaxops.cross_entropy, logits, labels)
    assert not np.any([*out, *of_logits.ravel(), *of_labels[:2].ravel()])


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_the_sigmoid_loss_is_a_drop_in_for_optax(dtype):
    arrays = LOGITS, np.random.default_rng(1).random(LOGITS.shape)
    assert_like(jaxops.sigmoid_cross_entropy, optax.sigmoid_binary_cross_entropy, arrays, dtype)


def test_the_sigmoid_loss_in_the_tails():
    small, loss = np.exp(-20), partial(jaxops.sigmoid_cross_entropy, labels=np.array([1, 0, 0, 1, 0], bool))
    check(loss, [inf, -inf, -20, 20, inf], [0, 0, small, small, inf], [0, 0, small, -small, 1])
