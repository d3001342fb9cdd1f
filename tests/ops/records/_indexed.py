"""What the records of the ops that take indices share."""

import numpy as np

from tests.ops.records._record import normal

# Duplicates, a slot that nothing addresses, and padding on both sides.
IDS = np.array([2, 0, 2, -1, 0, 2, 9, 3])
PAIRS = np.array([[1, 0], [0, 1], [1, 0], [0, 2], [-1, 1], [1, 1], [1, 0], [2, 0]])
PADDED_IDS, PADDED_PAIRS = (2, -1), (3, 2)
WIDTH = 32  # of the rows that are timed


def many_ids(count, slots):
    return np.random.default_rng(count).integers(-1, slots + 1, count)


def addresses(tuples, shape):
    """Each position in the batch of `tuples` that is not padding, with its tuple."""
    for position in np.ndindex(tuples.shape[:-1]):
        address = tuple(int(i) for i in tuples[position])
        if all(0 <= i < size for i, size in zip(address, shape, strict=False)):
            yield position, address


def groups(tuples, updates, shape):
    found = {}
    for position, address in addresses(tuples, shape):
        found.setdefault(address, []).append(updates[position])
    return found


def rows(rng, elements, fill=normal):
    """A table, and updates with ids that send ten of them to each of its rows, on average."""
    n = elements // WIDTH // 10
    return normal(rng, n, WIDTH), rng.integers(0, n, 10 * n, np.int32), fill(rng, 10 * n, WIDTH)


def cells(rng, elements):
    """The same for a grid and pairs of indices."""
    table, ids, updates = rows(rng, elements)
    grid = normal(rng, len(table) // 16, 16, WIDTH)
    return grid, np.stack([ids % len(grid), rng.integers(0, 16, len(ids), np.int32)], 1), updates


def peer_reduce(x, index, updates, how, include_self=True):
    return x.scatter_reduce(0, index[:, None].expand_as(updates), updates, how, include_self=include_self)
