"""The convention that all the ops with a state share: cuts, documents, padding, NaN and meshes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

from tests.ops.sequence_support import KINDS, assert_follows_the_recurrence, attention, pulled, upstream
from tests.ops.support import assert_close, mesh, run, run_without_gathers, slope, temporary_bytes

pytestmark = pytest.mark.usefixtures("x64")

# Longer than a span on a CPU, and no multiple of a chunk.
BATCH, LENGTH = (2,), 150
IN_ONE = {"segment_ids": np.zeros((2, LENGTH), int), "initial_id": np.zeros(2, int)}


def every_kind(quick=()):
    cases = [
        pytest.param(kind, id=name, marks=[pytest.mark.slow] * (name not in quick)) for name, kind in KINDS.items()
    ]
    return pytest.mark.parametrize("kind", cases)


def _documents(rng, length=LENGTH):
    """Ids come back, and padding stands anywhere, also inside a document."""
    ids = (rng.random((2, length)) < rng.choice([0.02, 0.1, 0.7])).cumsum(1) % 3
    padding = rng.random((2, length)) < rng.choice([0, 0.1, 0.8])
    return {"segment_ids": np.where(padding, -1, ids), "initial_id": rng.integers(-1, 2, 2)}


def _assert_same(found, expected, tolerance=1e-11):
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    jax.tree.map(lambda x, y: assert_close(x, y, tolerance), found, expected)


@every_kind(["linear_attention"])
def test_random_documents_follow_the_recurrence(kind, tuning):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        assert_follows_the_recurrence(kind, kind.arrays(rng, BATCH, LENGTH), **_documents(rng))


@every_kind(["linear_attention"])
def test_boundaries_on_and_beside_the_edges_of_chunks(kind, tuning):
    """Three in a row make documents of one token. The last span is moved back, and starts at step 22, 54, 86 or 118."""
    arrays, steps = kind.arrays(np.random.default_rng(0), BATCH, LENGTH), np.arange(LENGTH)
    for edges in [(0, 1, 149), (31, 32, 33), (63, 64, 65), (127, 128, 129), (22, 54, 86, 118)]:
        ids = np.stack([np.isin(steps, edges).cumsum(), steps >= edges[1]])
        assert_follows_the_recurrence(kind, arrays, **IN_ONE | {"segment_ids": ids})


@every_kind(["linear_attention"])
def test_padding_is_absent_whatever_it_holds(kind, tuning):
    rng = np.random.default_rng(0)
    arrays, ids = kind.arrays(rng, BATCH, LENGTH), np.where(rng.random((2, LENGTH)) < [[0.3], [1]], -1, 0)
    documents, grads = IN_ONE | {"segment_ids": ids}, upstream(kind.reference(**arrays))
    clean = pulled(kind.op, arrays, documents, grads)
    for x in (*map(arrays.get, kind.steps), grads[0]):
        x[ids < 0] = rng.choice([np.nan, np.inf, -np.inf], x[ids < 0].shape)
    (out, final), gradients = spoilt = pulled(kind.op, arrays, documents, grads)
    _assert_same(spoilt, clean, 0)
    assert not any(x[ids < 0].any() for x in (out, *map(gradients.get, kind.steps)))
    np.testing.assert_array_equal(final[1], arrays["initial"][1])


@every_kind(["linear_attention"])
def test_a_nan_reaches_no_earlier_step_and_no_other_document(kind, tuning):
    arrays, steps = kind.arrays(np.random.default_rng(0), BATCH, LENGTH), np.arange(LENGTH)
    documents, spared = IN_ONE | {"segment_ids": np.tile(steps >= 50, (2, 1)).astype(int)}, (steps < 40) | (steps >= 50)
    grads = upstream(kind.reference(**arrays))
    grads[0][0, ~spared] = 0
    (out, final), gradients = pulled(kind.op, arrays, documents, grads)
    for name in kind.steps:
        spoilt = arrays | {name: arrays[name].copy()}
        spoilt[name][0, 40] = np.nan
        (own_out, own_final), own_gradients = pulled(kind.op, spoilt, documents, grads)
        assert np.isnan(own_out[0, 40]).all(), name
        _assert_same((own_out[:, spared], own_out[1], own_final), (out[:, spared], out[1], final))
        _assert_same(*([own[key] for key in (*kind.steps, "initial")] for own in (own_gradients, gradients)))


@every_kind()
def test_a_nan_that_reaches_the_loss_reaches_the_gradients(kind):
    arrays = kind.arrays(np.random.default_rng(0), BATCH, LENGTH)
    grads = upstream(kind.reference(**arrays))
    arrays[next(iter(kind.steps))][0, 40] = np.nan
    gradients = pulled(kind.op, arrays, IN_ONE, grads)[1]
    assert any(np.isnan(x).any() for x in gradients.values())
    assert all(np.isfinite(gradients[name][1]).all() for name in kind.steps)


@every_kind()
@pytest.mark.parametrize("cuts", [(0, 70), (1, 149)])
def test_a_sequence_may_be_cut_anywhere(kind, cuts):
    rng = np.random.default_rng(cuts)
    arrays, documents = kind.arrays(rng, BATCH, LENGTH), _documents(rng)
    documents["segment_ids"][0, cuts[1] :] = 7

    def in_parts(segment_ids, initial_id, initial, **arrays):
        outs = []
        for steps in map(slice, (0, *cuts), (*cuts, LENGTH)):
            ids = segment_ids[:, steps]
            out, initial = kind.op(**kind.part(arrays, steps), initial=initial, segment_ids=ids, initial_id=initial_id)
            initial_id = jax.lax.scan(lambda last, id_: (jnp.where(id_ < 0, last, id_), None), initial_id, ids.T)[0]
            outs.append(out)
        return jnp.concatenate(outs, 1), initial

    grads = upstream(kind.reference(**arrays))
    _assert_same(*(pulled(op, arrays, documents, grads) for op in (in_parts, kind.op)))


@every_kind(KINDS)
def test_decoding_token_by_token(kind):
    arrays = kind.arrays(np.random.default_rng(0), BATCH, 9)
    expected, state = kind.reference(**arrays), arrays["initial"]
    for t in range(9):
        out, state = kind.op(**kind.part(arrays, slice(t, t + 1)) | {"initial": state})
        _assert_same(out[:, 0], expected[0][:, t])
    _assert_same(state, expected[1])


@every_kind()
@pytest.mark.parametrize("batch", [(), (2, 1, 3), (0,)], ids=str)
def test_any_batch_shares_one_row_of_ids(kind, batch):
    arrays = kind.arrays(np.random.default_rng(0), batch, 7)
    assert_follows_the_recurrence(kind, arrays, segment_ids=np.array([0, 0, 1, -1, 1, 2, 2]))


@every_kind()
def test_tangents_and_second_derivatives_across_spans(kind):
    rng = np.random.default_rng(0)
    arrays, documents = kind.arrays(rng, BATCH, LENGTH), _documents(np.random.default_rng(1))
    directions, grads = kind.arrays(rng, BATCH, LENGTH), upstream(kind.reference(**arrays))

    def both(arrays):
        return pulled.__wrapped__(kind.op, arrays, documents, grads)

    def at(step):
        moved = jax.tree.map(lambda x, direction: x + step * direction, arrays, directions)
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(pulled(kind.op, moved, documents, grads))])

    tangents = run(lambda *given: jax.jvp(both, given[:1], given[1:])[1], arrays, directions)
    assert_close(np.concatenate([np.ravel(x) for x in jax.tree.leaves(tangents)]), slope(at, 0, 1), 1e-6)


@every_kind()
def test_memory_is_linear_in_the_length(kind):
    def needed(length):
        arrays = kind.arrays(np.random.default_rng(0), BATCH, length)
        types = [jax.ShapeDtypeStruct(x.shape, "float32") for x in arrays.values()]
        return temporary_bytes(lambda *given: kind.op(**dict(zip(arrays, given, strict=True)))[0], *types)

    assert needed(20_480) <= 12 * max(needed(2048), 1024)


@every_kind(KINDS)
def test_ids_that_do_not_fit_are_refused(kind):
    arrays = kind.arrays(np.random.default_rng(0), BATCH, 5)
    for documents, message in [
        ({"segment_ids": np.zeros((2, 1), int)}, "segment_ids must have an id for each of 5 steps"),
        ({"segment_ids": np.zeros((3, 5), int)}, r"segment_ids must broadcast to shape \(2, 5\)"),
        ({"initial_id": 0}, "initial_id must come with segment_ids"),
        ({"segment_ids": np.zeros(5, int), "initial_id": [0, 0, 0]}, r"initial_id must broadcast to shape \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=f"{kind.op.__name__}: {message}"):
            kind.op(**arrays, **documents)


_SHARDED = {
    name: KINDS[name] for name in ("causal_conv", "selective_scan", "delta_rule", "linear_attention by feature")
}
_SHARDED["linear_attention in one group"] = attention(delta=False, decay="head", groups=1)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("name", _SHARDED)
def test_the_batch_and_the_heads_or_channels_shard_with_no_gather(name, axis_type):
    kind, rng, devices = _SHARDED[name], np.random.default_rng(0), mesh(axis_type, data=2, model=2)
    arrays, documents = kind.arrays(rng, BATCH, LENGTH), _documents(rng)
    grads = upstream(kind.reference(**arrays))
    shared = ("b", "c", *("query", "key") * name.endswith("group"))
    specs = {key: P("data") if key in shared else P("data", None, "model") for key in kind.steps}
    specs |= {"a": P("model"), "bias": P("model"), "kernel": P(None, "model"), "segment_ids": P("data")}
    specs |= {"initial": P("data", *[None] * (name == "causal_conv"), "model"), "initial_id": P("data")}

    def placed(arrays):
        return {key: jax.device_put(x, NamedSharding(devices, specs[key])) for key, x in arrays.items()}

    of_results = (
        placed({"initial": grads[1]})["initial"],
        jax.device_put(grads[0], NamedSharding(devices, P("data", None, "model"))),
    )
    given = placed(arrays), placed(documents), of_results[::-1]
    with jax.set_mesh(devices) if devices.explicit_axes else contextlib.nullcontext():
        found = run_without_gathers(lambda *given: pulled.__wrapped__(kind.op, *given), *given)
    _assert_same(found, pulled(kind.op, arrays, documents, grads))
