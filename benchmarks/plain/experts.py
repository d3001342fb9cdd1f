"""Mixtures of experts and grouped products in plain JAX, under autodiff. None drops a token, and none takes padding.

The mixtures take the arguments of `jaxops.mixture_of_experts`, and the products those of `jaxops.grouped_matmul`.
"""

import jax
import jax.numpy as jnp
from jax import lax


def gathered(x, experts, weights, gate, up, down):
    """The formula itself, which copies three matrices for each token and expert. It suits decoding."""
    gates, ups = (jnp.einsum("...d,...kdf->...kf", x, w[experts]) for w in (gate, up))
    return _weighted(jnp.einsum("...kf,...kfd->...kd", jax.nn.silu(gates) * ups, down[experts]), weights)


def dense(x, experts, weights, gate, up, down):
    """Every expert on every token."""
    shares = (jax.nn.one_hot(experts, len(up), dtype=x.dtype) * weights[..., None].astype(x.dtype)).sum(-2)
    gates, ups = (jnp.einsum("...d,edf->...ef", x, w) for w in (gate, up))
    return jnp.einsum("...ef,efd->...d", jax.nn.silu(gates) * ups * shares[..., None], down)


def _weighted(outputs, weights):
    return (outputs * weights[..., None]).sum(-2).astype(outputs.dtype)


def _sorted(experts, count):
    """The slots in the order of their experts, the place of each in that order, and how many each expert has."""
    order = jnp.argsort(experts.ravel())
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    return order, places.reshape(experts.shape), jnp.bincount(experts.ravel(), length=count)


def ragged(x, experts, weights, gate, up, down):
    """The usual form: a sort, and then `lax.ragged_dot`."""
    order, places, sizes = _sorted(experts, len(up))
    rows = x.reshape(-1, x.shape[-1])[order // experts.shape[-1]]
    hidden = jax.nn.silu(lax.ragged_dot(rows, gate, sizes)) * lax.ragged_dot(rows, up, sizes)
    return _weighted(lax.ragged_dot(hidden, down, sizes)[places], weights)


def _in_blocks(function, rows, sources, groups, places, sizes, block, scan):
    """Pad each group to whole blocks, as in MegaBlocks (Gale et al., 2022), and call `function(rows, group)` on those.

    Slot i reads row `sources[i]`, belongs to `groups[i]`, and has `places[i]` among the sorted slots.
    """
    count, blocks = (groups.size + len(sizes) * (block - 1)) // block, -(-sizes // block)
    ends = jnp.cumsum(blocks)
    places += ((ends - blocks) * block - (jnp.cumsum(sizes) - sizes))[groups]
    owners = jnp.minimum((jnp.arange(count)[:, None] >= ends).sum(1), len(sizes) - 1)
    padded = rows[jnp.zeros(count * block, int).at[places].set(sources)].reshape(count, block, -1)
    results = lax.map(lambda pair: function(*pair), (padded, owners)) if scan else function(padded, owners)
    return results.reshape(count * block, -1)[places]


def padded(x, experts, weights, gate, up, down, *, block=128, scan=False):
    """Blocks of one expert each, in one batched product or, with `scan`, one after another."""

    def layer(rows, owners):
        return (jax.nn.silu(rows @ gate[owners]) * (rows @ up[owners])) @ down[owners]

    _, places, sizes = _sorted(experts, len(up))
    tokens = jnp.arange(experts.size).reshape(experts.shape) // experts.shape[-1]
    return _weighted(
        _in_blocks(layer, x.reshape(-1, x.shape[-1]), tokens, experts, places, sizes, block, scan), weights
    )


def padded_product(x, w, sizes, *, block=128, scan=False):
    """The sizes must add up to the number of rows."""
    rows = jnp.arange(len(x))
    groups = jnp.searchsorted(jnp.cumsum(sizes), rows, side="right", method="compare_all")
    return _in_blocks(lambda rows, owners: rows @ w[owners], x, rows, groups, rows, sizes, block, scan)
