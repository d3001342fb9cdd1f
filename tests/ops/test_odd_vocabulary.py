"""On an accelerator the heads pad a vocabulary to a size that its products want, and the padding shows in no result."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import backend
from tests.ops.support import assert_close, run

CLASSES = 61
LABELS = np.append(np.random.default_rng(0).integers(0, CLASSES, 22), [0, CLASSES - 1])


def _floats():
    """The logits all lie near -150, so that a class of zeros would take all the probability."""
    rng = np.random.default_rng(1)
    x, w = rng.standard_normal((2, 24, 6)), rng.standard_normal((2, 6, CLASSES))
    x[..., 0], w[:, 0] = 10, -15
    return [x[0], w[0], rng.standard_normal(CLASSES), x[1], w[1]]


def _log_softmax(x, w, bias=0):
    return jax.nn.log_softmax(x @ w + bias)


def _picked(logs):
    return logs[np.arange(24), LABELS]


def _loss(x, w, bias, *_, **options):
    return jaxops.linear_cross_entropy(x, w.T, LABELS, bias=bias, transposed=True, **options)


def _plain_loss(x, w, bias, *_, label_smoothing=0.0):
    logs = _log_softmax(x, w, bias)
    return (label_smoothing - 1) * _picked(logs) - label_smoothing * logs.mean(-1)


def _log_probs(x, w, bias, *_):
    found = jaxops.linear_log_probs(x, w, LABELS, bias=bias)
    return found.log_probs + found.entropy


def _plain_log_probs(x, w, bias, *_):
    logs = _log_softmax(x, w, bias)
    return _picked(logs) - (jnp.exp(logs) * logs).sum(-1)


def _divergence(x, w, _, *teacher, **options):
    return jaxops.linear_divergence(x, w, *teacher, **options)


def _plain_divergence(x, w, _, *teacher):
    student, teacher = _log_softmax(x, w), _log_softmax(*teacher)
    return (jnp.exp(teacher) * (teacher - student)).sum(-1)


slow = partial(pytest.param, marks=pytest.mark.slow)
_for_each_head = pytest.mark.parametrize(
    ("ours", "plain"),
    [
        pytest.param(partial(_loss, reduce="sum"), _plain_loss, id="sum"),
        slow(partial(_loss, reduce="sum", label_smoothing=0.2), partial(_plain_loss, label_smoothing=0.2), id="smooth"),
        slow(partial(_loss, label_smoothing=0.2), partial(_plain_loss, label_smoothing=0.2), id="each row"),
        slow(_log_probs, _plain_log_probs, id="log-probabilities"),
        slow(partial(_divergence, reduce="sum"), _plain_divergence, id="summed divergence"),
        slow(_divergence, _plain_divergence, id="divergence"),
    ],
)


def _derivatives(head, *floats):
    def total(*floats):
        return head(*floats).sum()

    return jax.jvp(total, floats, tuple(map(jnp.cos, floats))), jax.grad(total, range(5))(*floats)


@pytest.mark.usefixtures("small_head_tiles", "x64")
@_for_each_head
def test_values_and_derivatives_are_those_of_all_the_logits(ours, plain):
    with backend.forced("accelerator"):
        found = run(partial(_derivatives, ours), *_floats())
    expected = run(partial(_derivatives, plain), *_floats())
    for actual, right in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_close(actual, right, 1e-9)


@_for_each_head
def test_no_product_has_an_odd_number_of_classes(ours, plain):
    shapes = [jax.ShapeDtypeStruct([4099 if n == CLASSES else n for n in x.shape], "bfloat16") for x in _floats()]

    def sizes(head):
        text = jax.jit(jax.grad(lambda *floats: head(*floats).sum(), range(5))).lower(*shapes).as_text()
        return {size for line in text.splitlines() if "dot_general" in line for size in re.findall(r"(\d+)x", line)}

    with backend.forced("accelerator"):
        assert "4099" in sizes(plain) - sizes(ours)
