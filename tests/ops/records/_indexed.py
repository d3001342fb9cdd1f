"""What the records of the ops that take indices share."""

import numpy as np

# Duplicates, a slot that nothing addresses, and padding on both sides.
IDS = np.array([2, 0, 2, -1, 0, 2, 9, 3])
PAIRS = np.array([[1, 0], [0, 1], [1, 0], [0, 2], [-1, 1], [1, 1], [1, 0], [2, 0]])
PADDED_IDS, PADDED_PAIRS = (2, -1), (3, 2)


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
