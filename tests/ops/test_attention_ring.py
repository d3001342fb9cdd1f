"""Attention over a sequence that is split among devices."""

import os
import socket
import subprocess
import sys
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests.ops.attention_support import (  # noqa: F401
    assert_as_in_float64,
    curvature,
    dense,
    small_tiles,
    tangent,
    visits,
)
from tests.ops.support import assert_close, mesh, pulled, run, run_without_gathers, temporary_bytes

attend = jaxops.dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)
LENGTH, SPLIT = 52, P(None, "ring")
IDS = np.int32([[0] * 5 + [1] * 30 + [2] * 11 + [-1] * 6, [0] * 13 + [1] * 39])


def _arrays(*more, length=LENGTH):
    return [*map(np.random.default_rng(0).standard_normal, [(2, length, 4, 3), *[(2, length, 2, 3)] * 2, *more])]


def _ring(q, k, v, *, segment_ids=None, bias=None, kept=None, devices=4, **options):
    def local(q, k, v, ids, bias, kept):
        own = options if kept is None else options | {"dropout_mask": kept}
        return attend(q, k, v, bias, segment_ids=ids, axis_name="ring", **own)

    ring = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("ring",))
    return jax.shard_map(local, mesh=ring, in_specs=SPLIT, out_specs=SPLIT)(q, k, v, segment_ids, bias, kept)


def _everything(bias, scale, table, sinks):
    def score_mod(score, b, h, q, k):
        return jax.nn.softplus(score) + table[(q - k) % 5, h]

    lengths = {"query_seq_lengths": np.int32([30, 52]), "key_value_seq_lengths": np.int32([52, 17])}
    return {"bias": bias, "scale": scale, "score_mod": score_mod, "sinks": sinks, "logit_cap": 4.0, **lengths}


CASES = {
    "documents": ([], lambda: {"is_causal": True, "segment_ids": IDS}),
    "whole": ([], dict),
    "near window": ([], lambda: {"is_causal": True, "local_window_size": 14}),
    "window and offset": ([], lambda: {"local_window_size": (9, 20), "query_offset": 3}),
    "pattern": ([], lambda: {"mask_mod": lambda b, h, q, k: (q // 6 + k // 9 + b) % 3 == 0}),
    "dropout function": ([], lambda: {"dropout_mask": lambda b, h, q, k: (q * k + b + h) % 3 > 0}),
    "everything": ([(4, LENGTH, LENGTH), (), (5, 4), (4,)], _everything),
}


def _forms(case):
    def call(function, q, k, v, *more):
        return function(q, k, v, **CASES[case][1](*more))

    return partial(call, _ring), partial(call, dense), _arrays(*CASES[case][0])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("case", [*list(CASES)[:1], *map(slow, list(CASES)[1:])])
def test_values_and_gradients_are_those_of_the_whole_sequence(case):
    assert_as_in_float64(*_forms(case))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(("case", "results"), [("everything", tangent), ("near window", curvature)])
def test_tangents_and_second_derivatives(case, results):
    assert_as_in_float64(*_forms(case), results, tolerance=5e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "tuning")
def test_an_offset_of_the_keys_costs_half_precision_no_more_than_on_one_device():
    q, k, v = _arrays()
    arrays = [x.astype(jnp.bfloat16) for x in (q / 8, k + 60, v)]
    with jax.enable_x64():
        exact = np.asarray(run(partial(pulled, dense), *(x.astype(float) for x in arrays))[1])
    ring, alone = (np.linalg.norm(np.float64(run(partial(pulled, f), *arrays)[1]) - exact) for f in (_ring, attend))
    assert ring < 1.5 * alone


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
def test_dropout_and_nan_are_as_on_one_device():
    q, k, v = _arrays()
    k[0, 7], v[1, 40], q[0, -1], v[0, -2] = np.nan, np.inf, np.nan, np.nan
    options = {"is_causal": True, "segment_ids": IDS, "dropout_rate": 0.3, "dropout_key": jax.random.key(0)}
    found, expected = (run(partial(pulled, partial(f, **options)), q, k, v) for f in (_ring, attend))
    assert 0.3 < np.isnan(expected[0]).mean() < 0.5
    jax.tree.map(partial(assert_close, tolerance=2e-5), found, expected)


@pytest.mark.slow
def test_a_dropout_mask_has_the_keys_of_all_the_devices():
    kept = np.random.default_rng(0).random((4, LENGTH, LENGTH)) < 0.6
    assert_as_in_float64(partial(_ring, kept=kept), partial(dense, dropout_mask=kept), _arrays())


@pytest.mark.slow
def test_a_vmap_can_be_the_ring():
    def ring(*arrays):
        members = jax.vmap(partial(attend, is_causal=True, axis_name="i"), 1, 1, axis_name="i")
        return members(*(x.reshape(2, 3, 4, -1, 3) for x in arrays)).reshape(arrays[0].shape)

    assert_as_in_float64(ring, partial(dense, is_causal=True), _arrays(length=12))


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("manual", [{"ring"}, {"batch", "ring"}], ids=len)
def test_beside_a_sharded_batch_in_checkpointed_layers(manual):
    def layers(function, x, slopes):
        def layer(x, slopes):
            return function(x, x, x, is_causal=True, score_mod=lambda s, b, h, q, k: s + slopes[h] * (k - q)), None

        return jax.lax.scan(jax.checkpoint(layer), x, slopes)[0]

    spec = P("batch" if "batch" in manual else None, "ring")
    ring = jax.shard_map(
        partial(layers, partial(attend, axis_name="ring")),
        mesh=mesh(batch=2, ring=2),
        in_specs=(spec, P()),
        out_specs=spec,
        axis_names=manual,
    )
    x, *_, slopes = _arrays((2, 4))
    assert_as_in_float64(ring, partial(layers, dense), [x, abs(slopes) / 4], tolerance=5e-5)


@pytest.mark.slow
def test_nothing_is_gathered_and_memory_falls_with_the_devices():
    sharded = jax.device_put(_arrays(), jax.NamedSharding(mesh(ring=4), SPLIT))
    run_without_gathers(partial(pulled, partial(_ring, is_causal=True, segment_ids=IDS)), *sharded)
    x = jax.ShapeDtypeStruct((1, 32768, 4, 64), np.float32)
    two, four = (temporary_bytes(partial(_ring, is_causal=True, devices=n), x, x, x) for n in (2, 4))
    assert four < 0.55 * two


@pytest.mark.slow
@pytest.mark.usefixtures("small_tiles", "repeatable")
def test_tokens_in_zigzag_order_balance_a_causal_ring(visits):  # noqa: F811
    order = np.arange(64).reshape(8, 8)[[0, 7, 1, 6, 2, 5, 3, 4]].ravel()
    arrays = [x[:1, :, :1] for x in _arrays(length=64)]

    def zigzag(*arrays):
        place = jnp.asarray(order)
        out = _ring(*(x[:, order] for x in arrays), mask_mod=lambda b, h, q, k: place[k] <= place[q])
        return out[:, np.argsort(order)]

    loads = [Counter(query // 16 for query in visits(f, *arrays)) for f in (partial(_ring, is_causal=True), zigzag)]
    assert [[load[device] for device in range(4)] for load in loads] == [[3, 7, 11, 15], [9, 9, 9, 9]]
    assert_close(run(zigzag, *arrays), dense(*arrays, is_causal=True), 2e-5)


def test_a_mask_of_only_this_device_s_keys_is_refused():
    with pytest.raises(ValueError, match=r"the keys of all devices, must broadcast to shape \(2, 4, 13, 52\)"):
        jax.eval_shape(partial(_ring, mask=np.ones(13, bool)), *_arrays())


_PROCESS = """
import sys
import jax, numpy as np, jaxops

jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{sys.argv[1]}"
alone = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, int(sys.argv[2]), **alone)
arrays = list(np.random.default_rng(0).standard_normal((3, 40, 2, 4), np.float32))
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("ring",)), jax.P("ring"))

def step(attend):
    return jax.jit(jax.grad(lambda arrays: jax.numpy.sin(attend(*arrays)).sum()))

local = lambda *arrays: jaxops.dot_product_attention(*arrays, is_causal=True, axis_name="ring")
ring = jax.shard_map(local, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec)
found = step(ring)([jax.make_array_from_callback(x.shape, split, x.__getitem__) for x in arrays])
for ours, theirs in zip(found, step(lambda *arrays: jax.nn.dot_product_attention(*arrays, is_causal=True))(arrays)):
    for shard in ours.addressable_shards:
        np.testing.assert_allclose(shard.data, np.asarray(theirs)[shard.index], atol=1e-5)
        print("matches", shard.index[0].start)
"""


@pytest.mark.slow
def test_across_two_processes():
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's collectives would listen on the address of this host's name, which is not a local one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {key: x for key, x in os.environ.items() if key != "XLA_FLAGS" and "proxy" not in key.lower()}
    start = partial(subprocess.Popen, stdout=subprocess.PIPE, text=True, env=environment | {"JAX_PLATFORMS": "cpu"})
    processes = [start([sys.executable, "-c", _PROCESS, str(port), str(number)]) for number in range(2)]
    try:
        lines = [line for process in processes for line in process.communicate(timeout=120)[0].splitlines()]
    finally:
        for process in processes:
            process.kill()
    assert Counter(line for line in lines if "matches" in line) == {f"matches {start}": 3 for start in (0, 10, 20, 30)}
