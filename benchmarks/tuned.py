"""The layers of the tuned steps: the best plain JAX that is known for each, as a skilled user would write it."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from benchmarks.libraries import plain_conv

# The most that one pass takes: queries, rows of logits and edges.
QUERIES, ROWS, EDGES = 256, 256, 8192
# A long sequence takes larger blocks of queries instead, since each block is compiled by itself.
_MOST_BLOCKS = 16
# For `jax.checkpoint`: it saves the products with weights and attention's result, but no scores.
POLICY = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable, jax.checkpoint_policies.save_only_these_names("attention")
)


def normalising(norm):
    """`norm` without a batch axis of size 1, beside which XLA's CPU backend sums a weight's gradient very slowly."""
    return lambda x, *weights: norm(x[0], *weights)[None] if len(x) == 1 else norm(x, *weights)


def _runs(most: int, *arrays):
    """The arrays cut into equal runs along a new first axis."""
    size = next(size for size in range(most, 0, -1) if len(arrays[0]) % size == 0)
    return [x.reshape(-1, size, *x.shape[1:]) for x in arrays]


def attention(query, key, value, *, is_causal=True):
    """Causal attention by checkpointed blocks of queries. A block reads no key after its last query."""
    assert is_causal
    batch, length, heads, features = query.shape
    group, size = heads // key.shape[2], max(QUERIES, -(-length // _MOST_BLOCKS))

    @jax.checkpoint
    def block(query, key, value):
        """The heads that share a key head are further rows of one product."""
        wide, keys = jnp.promote_types(query.dtype, jnp.float32), jnp.arange(key.shape[2])
        rows = query.reshape(*query.shape[:2], -1, features)
        scores = jnp.matmul(rows, key.mT, preferred_element_type=wide)
        scores = jnp.where(keys <= keys[-query.shape[2] :].repeat(group)[:, None], scores, -1e30)
        terms = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = terms.astype(value.dtype) @ value / terms.sum(-1, keepdims=True)
        return mixed.astype(value.dtype).reshape(query.shape)

    query = (query * features**-0.5).reshape(batch, length, -1, group, features)
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    blocks = [block(q[:, :, i : i + size], k[:, :, : i + size], v[:, :, : i + size]) for i in range(0, length, size)]
    return checkpoint_name(jnp.concatenate(blocks, 2).swapaxes(1, 2).reshape(batch, length, heads, -1), "attention")


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _head_loss(x, w, labels, transposed):
    return _head_forward(x, w, labels, transposed)[0]


def _head_forward(x, w, labels, transposed):
    wide, axes = jnp.promote_types(x.dtype, jnp.float32), "cd" if transposed else "dc"

    def run(carry, rows):
        x, labels = rows
        logits = jnp.einsum(f"rd,{axes}->rc", x, w, preferred_element_type=wide)
        totals = jax.nn.logsumexp(logits, 1, keepdims=True)
        loss = (totals - jnp.take_along_axis(logits, labels[:, None], 1)).sum()
        slopes = (jnp.exp(logits - totals) - jax.nn.one_hot(labels, logits.shape[1], dtype=wide)).astype(x.dtype)
        dw = jnp.einsum(f"rd,rc->{axes}", x, slopes, preferred_element_type=wide)
        return (carry[0] + loss, carry[1] + dw), jnp.einsum(f"rc,{axes}->rd", slopes, w)

    (loss, dw), dx = lax.scan(run, (jnp.zeros((), wide), jnp.zeros(w.shape, wide)), _runs(ROWS, x, labels))
    return loss, (dx.reshape(x.shape), dw.astype(w.dtype))


_head_loss.defvjp(_head_forward, lambda _, slopes, grad: (*((grad * s).astype(s.dtype) for s in slopes), None))


def head_loss(x, w, labels, transposed=False):
    """The mean cross-entropy of `x @ w`, by runs of rows. The forward pass makes the gradients, so no logit is kept."""
    return _head_loss(x.reshape(-1, x.shape[-1]), w, labels.ravel(), transposed) / labels.size


def by_rows(function, *arrays):
    """`function` of runs of rows, each of which the backward pass computes again."""
    found = lax.map(jax.checkpoint(lambda rows: function(*rows)), _runs(ROWS, *arrays))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), found)


def _taps(x, size: int, stride: int):
    """For each place in a square window, what it meets in all the windows. The padding is half a window."""
    height, width = ((n - 1) // stride * stride + 1 for n in x.shape[1:3])
    x = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
    for i, j in itertools.product(range(size), repeat=2):
        yield lax.slice(x, (0, i, j, 0), (len(x), i + height, j + width, x.shape[3]), (1, stride, stride, 1))


def conv(x, kernel, strides, padding, groups):
    """A pointwise convolution as a matrix product, and a depthwise one as a sum of shifted images."""
    if len(kernel) == 1:
        return x @ kernel[0, 0]
    if groups == 1:
        return plain_conv(x, kernel, strides, padding)
    return sum(map(jnp.multiply, _taps(x, len(kernel), strides), kernel.reshape(-1, groups)))


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def weighted_sum(x, senders, receivers, weights, nodes):
    """What each node receives, by runs of edges. Its gradients are runs too, so no message is kept."""

    def run(total, edges):
        senders, receivers, weights = edges
        return total.at[receivers].add(x[senders] * weights[:, None]), None

    return lax.scan(run, jnp.zeros((nodes, x.shape[1]), x.dtype), _runs(EDGES, senders, receivers, weights))[0]


@jax.custom_vjp
def edge_dot(a, b, senders, receivers):
    return lax.map(lambda ends: (a[ends[0]] * b[ends[1]]).sum(1), _runs(EDGES, senders, receivers)).ravel()


def _weighted_sum_rule(nodes, saved, grad):
    x, senders, receivers, weights = saved
    return weighted_sum(grad, receivers, senders, weights, len(x)), None, None, edge_dot(x, grad, senders, receivers)


def _edge_dot_rule(saved, grad):
    a, b, senders, receivers = saved
    to_a, to_b = weighted_sum(b, receivers, senders, grad, len(a)), weighted_sum(a, senders, receivers, grad, len(b))
    return to_a, to_b, None, None


weighted_sum.defvjp(lambda *arguments: (weighted_sum(*arguments), arguments[:4]), _weighted_sum_rule)
edge_dot.defvjp(lambda *arrays: (edge_dot(*arrays), arrays), _edge_dot_rule)


def aggregate(x, senders, receivers, *, weights, num_nodes, reduce="sum"):
    total = weighted_sum(x, senders, receivers, weights, num_nodes)
    return total if reduce == "sum" else total / jnp.bincount(receivers, length=num_nodes).clip(1)[:, None]
