"""The ops inside real models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops

GRAPHS, NODES, EDGES, WIDTH = 32, 8, 16, 8


def _padded_graphs(rng):
    """Graphs of 3 to 8 nodes. The label says whether an edge leaves a node whose first feature is high."""
    sizes = rng.integers(3, NODES + 1, (GRAPHS, 1))
    real = np.arange(NODES) < sizes
    features = rng.standard_normal((GRAPHS, NODES, WIDTH)) * real[..., None]
    used = np.arange(EDGES) < rng.integers(1, EDGES, (GRAPHS, 1))
    senders, receivers = np.where(used, rng.integers(0, sizes, (2, GRAPHS, EDGES)), -1)
    labels = (used & (np.take_along_axis(features[..., 0], senders, 1) > 0.7)).any(1)
    return (jnp.asarray(features, jnp.bfloat16), senders, receivers, np.where(real, 0, -1)), labels


def _attention_network(params, features, senders, receivers, graph_ids):
    """No epsilon and no mask: padding edges, isolated nodes and all-zero rows are left to the ops."""
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    hidden = features @ params["embed"]
    sent, received = jaxops.gather(hidden, senders), jaxops.gather(hidden, receivers)
    scores = jax.nn.leaky_relu(sent @ params["send"] + received @ params["receive"])
    attention = jaxops.segment_softmax(scores, receivers, NODES)
    hidden = jaxops.segment_sum(attention[:, None] * sent, receivers, NODES)
    spread = [op(hidden, 1, keepdims=True) for op in (jaxops.reduce_norm2, jaxops.reduce_stdev)]
    hidden = jnp.concatenate([hidden, *spread], 1)
    pooled = [op(hidden, graph_ids, 2)[0] for op in (jaxops.segment_max, jaxops.segment_mean)]
    return jnp.concatenate(pooled) @ params["read"] + params["bias"]


@pytest.mark.slow
def test_a_graph_attention_network_trains_on_padded_bfloat16_batches():
    rng = np.random.default_rng(0)
    graphs, labels = _padded_graphs(rng)
    shapes = {"embed": (WIDTH, WIDTH), "send": WIDTH, "receive": WIDTH, "read": 2 * WIDTH + 4, "bias": ()}
    params = {name: jnp.asarray(0.3 * rng.standard_normal(shape)) for name, shape in shapes.items()}
    optimiser = optax.adam(0.03)

    def loss(params):
        logits = jax.vmap(_attention_network, (None, 0, 0, 0, 0))(params, *graphs)
        assert logits.dtype == jnp.bfloat16
        return optax.sigmoid_binary_cross_entropy(logits.astype(jnp.float32), labels).mean()

    def step(carry, _):
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradients, state)
        return (optax.apply_updates(params, updates), state), value

    (trained, _), losses = jax.jit(lambda params: jax.lax.scan(step, (params, optimiser.init(params)), length=100))(
        params
    )
    assert losses[0] > 0.5
    assert losses[-1] < 0.05
    _, product = jax.jit(lambda p, v: jax.jvp(jax.grad(loss), (p,), (v,)))(trained, params)
    assert all(np.isfinite(part).all() and np.any(part != 0) for part in product.values())


class _Bag(eqx.Module):
    table: jax.Array
    bags: int = eqx.field(static=True)

    def __call__(self, tokens, bag_ids):
        return jaxops.segment_mean(jaxops.gather(self.table, tokens), bag_ids, self.bags)


def test_the_ops_work_inside_an_equinox_module():
    gradient = eqx.filter_jit(eqx.filter_grad(lambda bag, tokens, ids: bag(tokens, ids).sum()))
    result = gradient(_Bag(jnp.ones((3, 1)), bags=3), jnp.array([0, 2, 2, 1]), jnp.array([0, 0, 1, -1]))
    assert result.table.tolist() == [[0.5], [0], [1.5]]
