"""What the tests of attention share: small tiles, a count of those visited, and the whole matrix in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.forward import _grid, _scores
from tests.ops.support import assert_close, pulled, run


@pytest.fixture
def small_tiles(monkeypatch):
    """The lengths that these tests use are theirs alone, so no compiled program has other tiles."""
    for kind in ("cpu", "accelerator"):
        tiling = getattr(_grid.TILING, kind)._replace(side=(8, 8), scores=(64, 64))
        monkeypatch.setitem(vars(_grid.TILING), kind, tiling)
    monkeypatch.setattr(_grid, "_LARGE_CACHE", 0)


@pytest.fixture
def visits(monkeypatch):
    """`visits(function, *arrays)` lists the first query of each tile whose scores the call computes."""
    calls, logits = [], _scores.Scores._logits

    def counted(self, tile, *arrays):
        jax.debug.callback(calls.append, tile["T"].start + self.sight.first_query)
        return logits(self, tile, *arrays)

    def count(function, *arrays):
        calls.clear()
        jax.block_until_ready(run(function, *arrays))
        jax.effects_barrier()
        return list(map(int, calls))

    monkeypatch.setattr(_scores.Scores, "_logits", counted)
    return count


def dense(query, key, value, bias=None, mask=None, *, is_causal=False, query_offset=0, scale=None, **options):
    """Attention from the whole matrix of scores. The functions get whole arrays."""
    *batch, queries, heads, features = query.shape
    key, value = (jnp.repeat(x.astype(query.dtype), heads // x.shape[-2], -2) for x in (key, value))
    b, n = np.arange(math.prod(batch)).reshape(*batch, 1, 1, 1), np.arange(heads)[:, None, None]
    i, k = np.ogrid[:queries, : key.shape[-3]]
    q = i + jnp.asarray(query_offset)[..., None, None, None]
    scores = jnp.einsum("...tnh,...snh->...nts", query, key) * (features**-0.5 if scale is None else scale)
    if cap := options.pop("logit_cap", None):
        scores = cap * jnp.tanh(scores / cap)
    scores = options.pop("score_mod", lambda score, *_: score)(scores + (0 if bias is None else bias), b, n, q, k)
    seen = (scores != -jnp.inf) & (True if mask is None else mask) & ((k <= q) | (not is_causal))
    seen &= options.pop("mask_mod", lambda *_: True)(b, n, q, k)
    if (window := options.pop("local_window_size", None)) is not None:
        left, right = window if isinstance(window, tuple) else (window, window)
        seen &= (q - left <= k) & (k <= q + right)
    for place, name in ((i, "query_seq_lengths"), (k, "key_value_seq_lengths")):
        seen &= place < jnp.asarray(options.pop(name, 2**30))[..., None, None, None]
    if (ids := options.pop("segment_ids", None)) is not None:
        own, theirs = ids if isinstance(ids, tuple) else (ids, ids)
        seen &= (own[..., None, :, None] == theirs[..., None, None, :]) & (theirs[..., None, None, :] >= 0)
    sinks = jnp.broadcast_to(options.pop("sinks", np.full(heads, -1e4))[:, None, None], (*scores.shape[:-1], 1))
    scores = jnp.concatenate([jnp.where(seen, scores, -jnp.inf), sinks], -1)
    kept = options.pop("dropout_mask", True)
    weights = jax.nn.softmax(scores)[..., :-1] * (kept(b, n, q, k) if callable(kept) else kept)
    out = jnp.einsum("...nts,...snh->...tnh", weights / (1 - options.pop("dropout_rate", 0)), value)
    residual = options.pop("return_residual", False)
    assert not options, options
    return (out, jax.nn.logsumexp(scores, -1).mT) if residual else out


def tangent(function, *arrays):
    return [jax.jvp(function, arrays, tuple(jnp.cos(3 * x) for x in arrays))[1]]


def curvature(function, *arrays):
    return tangent(lambda *xs: pulled(function, *xs), *arrays)[0]


def assert_as_in_float64(ours, exact, arrays, results=pulled, dtype="float32", tolerance=2e-5):
    """Compare the value and the gradients, or other `results`, on numbers that `dtype` holds."""
    arrays = [np.asarray(x).astype(jnp.dtype(dtype)) for x in arrays]
    with jax.enable_x64():
        expected = jax.device_get(run(lambda *xs: results(exact, *xs), *(x.astype(float) for x in arrays)))
    found = run(lambda *xs: results(ours, *xs), *arrays)
    for i, pair in enumerate(zip(found, expected, strict=True)):
        assert np.isfinite(pair[1]).all()
        assert_close(*pair, tolerance, f"result {i}")
