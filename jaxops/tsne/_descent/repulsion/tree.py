"""Repulsion by the Barnes-Hut method (Barnes and Hut, 1986; van der Maaten, 2014), with static shapes.

The points are sorted along a Hilbert curve, and node i of level l holds the points from i * 4**l up to (i + 1) * 4**l.
Such a tree is balanced whatever the map and needs no pointers, and a walk over it needs no stack: after a node comes
the largest one that starts where it ends. The order only affects speed, since each node's extent is measured.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._numerics import similarity
from jaxops._numerics.basics import add_at, ceil_div, iota, map_blocks, pad_rows, take_clamped
from jaxops.tsne._shards import Shards

# Groups of points that walk the tree in lockstep.
_TREE_LANES = ByBackend(cpu=2**9, accelerator=2**20)
# Neighbours on the curve open nearly the same nodes, so they walk together and share each look-up.
_GROUP = 8


class Tree(NamedTuple):
    """`nodes` has a row for each node, level after level: its centre of mass, its mass and its longest side squared."""

    order: Array
    nodes: Array


def _hilbert_keys(y: Array) -> Array:
    """Skilling's transform (2004), on coordinates compressed so that a stray point cannot crowd the rest together."""
    dimensions = y.shape[1]
    bits = min(31 // dimensions, 20)
    centered = (y - y.mean(0)).T
    warped = jnp.arcsinh(centered / (4 * jnp.abs(centered).mean() + 1e-30))
    cells = ((warped / (jnp.abs(warped).max() + 1e-30) + 1) * (2 ** (bits - 1) - 1)).astype(jnp.int32)

    def digit(step: Array, state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        (x, key), bit = state, bits - 1 - step.astype(jnp.int32)
        x, lower = list(x), (1 << bit) - 1
        for i in range(dimensions):
            on = (x[i] >> bit) & 1
            key = (key << 1) | (on ^ (key & 1))
            swap = jnp.where(on, 0, (x[0] ^ x[i]) & lower)
            x[i] ^= swap
            x[0] ^= jnp.where(on, lower, swap)
        return x, key

    return lax.fori_loop(0, bits, digit, (list(cells), jnp.zeros(len(y), jnp.int32)))[1]


def _level_sizes(n: int) -> list[int]:
    return [ceil_div(n, 4**level) for level in range(ceil_div((n - 1).bit_length(), 2) + 1)]


def build(y: Array, real: Array) -> Tree:
    n, sizes = len(y), _level_sizes(len(y))
    order = lax.sort((_hilbert_keys(y), iota(n)), num_keys=1)[1]
    points, mass = take_clamped(y, order), take_clamped(real, order).astype(y.dtype)[:, None]
    levels = [jnp.concatenate([points, mass, jnp.zeros_like(mass)], 1)]
    # One maximum over the coordinates and their negatives gives both corners of a box.
    box, total = jnp.concatenate([points, -points], 1), jnp.concatenate([mass * points, mass], 1)
    for size in sizes[1:]:
        box = pad_rows(box, 4 * size).reshape(size, 4, -1).max(1)
        total = pad_rows(total, 4 * size, "constant").reshape(size, 4, -1).sum(1)
        side, mass = box.reshape(size, 2, -1).sum(1).max(1, keepdims=True), total[:, -1:]
        levels.append(jnp.concatenate([total[:, :-1] / jnp.maximum(mass, 1), mass, side * side], 1))
    return Tree(order, jnp.concatenate(levels))


def field(tree: Tree, targets: Array, dof: float, angle: float, group: int = 1) -> tuple[Array, Array]:
    """The sum of w and the force at each target. Each `group` consecutive targets open the same nodes."""
    n, (count, dimensions) = len(tree.order), targets.shape
    sizes = _level_sizes(n)
    offsets = jnp.asarray(np.cumsum([0, *sizes[:-1]]), jnp.int32)

    def walk(groups: Array) -> tuple[Array, Array]:
        points = list(groups.transpose(2, 1, 0))

        def visit(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
            start, level, sums = state
            *center, mass, side = take_clamped(tree.nodes, take_clamped(offsets, level) + (start >> 2 * level)).T
            offset = [p - c for p, c in zip(points, center, strict=True)]
            squared = similarity.squared_length(offset)
            # w is smooth on the scale of its peak, so a node much smaller than that is far even from its own points.
            opens = (side > angle**2 * (squared.min(0) + min(dof, 1) / 16)) & (start < n)
            w = jnp.where(opens | (start >= n), 0, mass) * similarity.similarity(squared, dof)
            push = w * similarity.slope(squared, dof)
            sums = [total + term for total, term in zip(sums, [w, *(push * d for d in offset)], strict=True)]
            end = jnp.minimum(start + (1 << 2 * level), n)
            aligned = (31 - lax.clz(end & -end)) >> 1
            return jnp.where(opens, start, end), jnp.where(opens, level - 1, aligned), sums

        start = jnp.zeros(len(groups), jnp.int32)
        state = start, start + len(sizes) - 1, [jnp.zeros_like(points[0])] * (dimensions + 1)
        potential, *force = lax.while_loop(lambda state: state[0].min() < n, visit, state)[2]
        return potential.T, jnp.stack(force).T

    groups = pad_rows(targets, ceil_div(count, group) * group).reshape(-1, group, dimensions)
    potential, force = map_blocks(walk, _TREE_LANES.now() * _GROUP // group, groups)
    return potential.ravel()[:count], force.reshape(-1, dimensions)[:count]


def repulsion(y: Array, real: Array, dof: float, shards: Shards, angle: float) -> tuple[Array, Array]:
    n, tree = len(y), build(y, real)
    leaves = shards.share(tree.nodes[:n])
    potential, force = field(tree, leaves[:, :-2], dof, angle, _GROUP)
    # Each point feels itself with w = 1.
    z, numbers = (leaves[:, -2] * (potential - 1)).sum(), jnp.where(leaves[:, -2] > 0, shards.share(tree.order), -1)
    return shards.sum((z, add_at(n, numbers, force)))
