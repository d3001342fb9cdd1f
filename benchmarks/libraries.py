"""The other libraries, and their layers that cases and models share. Each is imported only when a form calls it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def torch():
    import torch  # a statement, since `torch.compile` ends its graph at `importlib`

    return torch


def functional():
    return torch().nn.functional


def optax():
    import optax

    return optax


def linen():
    from flax import linen

    return linen


def tokamax():
    import tokamax

    return tokamax


def flax_norm(name: str, *options: object, **more: object) -> Callable:
    """One of Flax's normalisation layers, as a function of its input and its parameters."""

    def apply(x, *given):
        parameters = {"params": dict(zip(("scale", "bias"), given, strict=False))}
        return getattr(linen(), name)(*options, **more).apply(parameters, x, mutable="batch_stats")[0]

    return apply


def plain_losses(logits, labels):
    return optax().softmax_cross_entropy_with_integer_labels(logits, labels)


def peer_losses(logits, labels):
    return functional().cross_entropy(logits, labels, reduction="none")


def peer_attention(*arrays, **options):
    return functional().scaled_dot_product_attention(*(x.transpose(1, 2) for x in arrays), **options).transpose(1, 2)


def peer_reduce(x, index, updates, how, include_self=True):
    return x.scatter_reduce(0, index[:, None].expand_as(updates), updates, how, include_self=include_self)


def channels_first(function, x, *more, **options):
    """Call one of PyTorch's functions on a view, which keeps the channels last in memory."""
    return function(x.permute(0, 3, 1, 2), *more, **options).permute(0, 2, 3, 1)


def plain_conv(x, kernel, strides=1, padding="SAME", groups=1):
    strides = np.broadcast_to(1 if strides is None else strides, 2).tolist()
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, None, ("NHWC", "HWIO", "NHWC"), groups)


def peer_conv(x, kernel, strides=1, padding=None, groups=1):
    """For a padding of half the kernel."""
    options = {"stride": strides, "padding": len(kernel) // 2, "groups": groups}
    return channels_first(functional().conv2d, x, kernel.permute(3, 2, 0, 1), **options)


def plain_aggregate(x, senders, receivers, weights=None, *, num_nodes, reduce="sum"):
    messages = x[senders] if weights is None else x[senders] * weights[..., None]
    total = getattr(jax.ops, f"segment_{reduce.replace('mean', 'sum')}")(messages, receivers, num_nodes)
    if reduce == "sum":
        return total
    degrees = jax.ops.segment_sum(jnp.ones((len(senders), 1)), receivers, num_nodes)
    return total / jnp.maximum(degrees, 1) if reduce == "mean" else jnp.where(degrees == 0, 0, total)


def peer_aggregate(x, senders, receivers, weights=None, *, num_nodes, reduce="sum"):
    messages, zeros = x.index_select(0, senders), x.new_zeros(num_nodes, *x.shape[1:])
    messages = messages if weights is None else messages * weights[..., None]
    if reduce in ("max", "min"):
        return peer_reduce(zeros, receivers, messages, f"a{reduce}", include_self=False)
    total = zeros.index_add(0, receivers, messages)
    if reduce == "sum":
        return total
    return total / x.new_zeros(num_nodes).index_add(0, receivers, x.new_ones(len(receivers))).clamp(min=1)[:, None]


def plain_dot(a, b, senders, receivers):
    return (a[senders] * b[receivers]).sum(-1)


def peer_dot(a, b, senders, receivers):
    return (a.index_select(0, senders) * b.index_select(0, receivers)).sum(-1)


def sparse_aggregate(*arrays, **options):
    from benchmarks import sparse_peer

    return sparse_peer.aggregate(*arrays, **options)


def sparse_dot(*arrays):
    from benchmarks import sparse_peer

    return sparse_peer.edge_dot(*arrays)
