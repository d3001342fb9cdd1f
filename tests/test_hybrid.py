"""The forms of the benchmarks' hybrid model do the same work."""

from functools import partial

import jax
import numpy as np
import pytest

from benchmarks import tuned
from benchmarks.measure import difference
from benchmarks.models import hybrid, stack

SIZES = hybrid.Sizes(words=50, width=32, head=8, experts=5, hidden=12, top=2)


def _step(layers):
    """In float64, where rounding sends no token to another expert. The length spans several chunks."""
    weights, *batch = hybrid.arguments(np.random.default_rng(0), 2, 96, SIZES)
    return jax.jit(jax.value_and_grad(partial(hybrid.loss, layers, SIZES)))(jax.tree.map(np.float64, weights), *batch)


@pytest.mark.slow
def test_the_forms_have_the_loss_and_the_gradients_of_the_naive_one(x64, monkeypatch):
    """`jax.nn`'s attention takes its softmax in float32 even so."""
    for name in ("QUERIES", "ROWS"):
        monkeypatch.setattr(tuned, name, 40)
    expected = _step(hybrid.PLAIN)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(expected))
    for layers in (hybrid.OURS._replace(stack=stack.checkpointed), hybrid.TUNED):
        difference(_step(layers), expected, 1e-5)
