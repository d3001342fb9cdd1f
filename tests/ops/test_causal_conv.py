"""What is particular to `causal_conv`. `test_sequences.py` holds the convention that it shares with the scans."""

import jax
import numpy as np

import jaxops
from tests.ops.records import mamba
from tests.ops.support import assert_close, run, seeds, slope


def _op(x, kernel, bias, initial, segment_ids=None, initial_id=None):
    return jaxops.causal_conv(x, kernel, bias, initial=initial, segment_ids=segment_ids, initial_id=initial_id)


@seeds(4, 40)
def test_random_calls_follow_the_definition(seed):
    rng = np.random.default_rng(seed)
    batch, length, taps = [(), (3,), (2, 3)][seed % 3], rng.choice([0, 1, 2, 3, 9, 30]), rng.choice([1, 2, 4, 5])
    shapes = (*batch, length, 5), (taps, 5), (5,), (*batch, taps - 1, 5)
    arrays, directions = ([rng.normal(size=shape) for shape in shapes] for _ in range(2))
    for optional in (2, 3):
        if rng.random() < 0.3:
            arrays[optional] = directions[optional] = None
    ids = np.where(rng.random((*batch, length)) < 0.3, -1, (rng.random((*batch, length)) < 0.2).cumsum(-1))
    documents = [(ids, rng.integers(-1, 2, batch)), (None, None), (ids, None), (None, None)][seed % 4]
    grads = rng.normal(size=shapes[0]), rng.normal(size=shapes[3])

    def ours(arrays, directions, grads):
        function = lambda *arrays: _op(*arrays, *documents)  # noqa: E731
        return *jax.jvp(function, arrays, directions), jax.vjp(function, *arrays)[1](grads)

    def moved(step, i, only):
        return [x + step * directions[j] if x is not None and only in (None, j) else x for j, x in enumerate(arrays)]

    def slopes(only=None):
        return [slope(lambda h, i=i: mamba.causal_conv(*moved(h, i, only), *documents)[i], 0, 1) for i in range(2)]

    results, tangents, gradients = run(ours, arrays, directions, grads)
    for pair in zip((*results, *tangents), (*mamba.causal_conv(*arrays, *documents), *slopes()), strict=True):
        assert_close(*pair, 1e-5)
    for i, gradient in enumerate(gradients):
        if arrays[i] is not None:
            assert_close(np.vdot(gradient, directions[i]), sum(map(np.vdot, grads, slopes(i))), 1e-4, f"gradient {i}")
