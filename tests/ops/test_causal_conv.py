"""What is particular to `causal_conv`. `test_sequences.py` holds the convention that it shares with the scans."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.records import mamba
from tests.ops.support import assert_close, pulled, run, seeds, slope, temporary_bytes


def _op(x, kernel, bias, initial, segment_ids=None, initial_id=None):
    return jaxops.causal_conv(x, kernel, bias, initial=initial, segment_ids=segment_ids, initial_id=initial_id)


@seeds(3, 16)
def test_random_calls_follow_the_definition(seed, tuning):
    rng = np.random.default_rng(seed)
    batch, length, taps = [(), (3,), (2, 3)][seed % 3], [30, 8, 3, 0, 1, 7, 9][seed % 7], [4, 5, 2, 1, 3][seed % 5]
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

    def moved(step, only):
        return [x + step * directions[j] if x is not None and only in (None, j) else x for j, x in enumerate(arrays)]

    def slopes(only=None):
        return [slope(lambda h, i=i: mamba.causal_conv(*moved(h, only), *documents)[i], 0, 1) for i in range(2)]

    results, tangents, gradients = run(ours, arrays, directions, grads)
    for pair in zip((*results, *tangents), (*mamba.causal_conv(*arrays, *documents), *slopes()), strict=True):
        assert_close(*pair, 1e-5)
    for i, gradient in enumerate(gradients):
        if arrays[i] is not None:
            assert_close(np.vdot(gradient, directions[i]), sum(map(np.vdot, grads, slopes(i))), 1e-4, f"gradient {i}")


def test_the_taps_pass_over_padding_and_stop_at_a_document():
    x, ids = np.float32([1, np.nan, np.nan, 2, 3, np.nan, 4, 5, np.nan])[:, None], [0, -1, -1, 0, 0, -1, 1, 1, -1]
    y, final = _op(x, [[1000.0], [100.0], [10.0], [1.0]], [0.5], [[7.0], [8.0], [9.0]], ids)
    assert y.ravel().tolist() == [7891.5, 0, 0, 8912.5, 9123.5, 0, 4.5, 45.5, 0]
    assert final.ravel().tolist() == [0, 4, 5]


@pytest.mark.slow
def test_nan_in_padding_and_in_the_state_of_another_document_reaches_no_gradient(tuning):
    rng, ids = np.random.default_rng(0), np.array([[-1, 1, 1, -1, 1, 2, 2, 2, 2, 2, -1]] * 2)
    clean = [np.float32(rng.normal(size=shape)) for shape in [(2, 11, 3), (4, 3), (3,), (2, 3, 3)]]
    dirty = np.where(ids[..., None] < 0, np.nan, clean[0]), *clean[1:3], clean[3] * np.nan
    both = jax.jit(lambda *arrays: pulled(lambda *arrays: _op(*arrays, ids, 0)[0], *arrays))
    for found, expected in zip(both(*dirty), both(*clean), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_half_precision_is_summed_in_float32_and_the_state_keeps_its_dtype(tuning):
    x, kernel = jnp.ones((2, 3000, 1), jnp.bfloat16), jnp.array([[256], [1], [1], [-256]], jnp.bfloat16)
    y, final = jaxops.causal_conv(x, kernel)
    assert (y[:, 3:] == 2).all()
    assert (y.dtype, final.dtype) == (x.dtype, x.dtype)
    assert [z.dtype for z in jaxops.causal_conv(x, kernel, initial=np.float32(final))] == [x.dtype, np.float32]
    of_kernel = jaxops.causal_conv_bp(x, np.float32(kernel), None, x)[1]
    assert of_kernel.ravel().tolist() == [5994, 5996, 5998, 6000]


@pytest.mark.slow
@pytest.mark.parametrize("length", [1024, 1021])
def test_no_tap_is_stored(length):
    x, kernel, ids = map(jax.ShapeDtypeStruct, [(2, length, 256), (4, 256), (2, length)], ["f4", "f4", "i4"])
    assert temporary_bytes(lambda x, kernel, ids: _op(x, kernel, None, None, ids)[0], x, kernel, ids) < 4 * x.size
