"""Continuous data, which a map may tear: curves, sheets and trees. Each is a function of a size and a generator."""

import numpy as np


def _noisy(x, noise, rng, columns=None):
    """Turn `x` into a random subspace of so many columns, and add Gaussian noise to each."""
    if columns is not None:
        x = x @ np.linalg.qr(rng.normal(size=(columns, x.shape[1])))[0].T
    return (x + noise * rng.normal(size=x.shape)).astype(np.float32)


def _waves(t, columns, frequency, rng):
    """A smooth random image of the coordinates `t`."""
    return np.sin(t @ rng.normal(0, frequency, (t.shape[1], columns)) + rng.uniform(0, 2 * np.pi, columns))


def _branches(n, count, columns, rng):
    """Straight branches of uneven length and density, each of which grows from somewhere on an earlier one."""
    steps = rng.normal(size=(count, columns)) * rng.uniform(0.5, 1.5, (count, 1)) / np.sqrt(columns)
    roots = np.zeros_like(steps)
    for child in range(1, count):
        parent = rng.integers(child)
        roots[child] = roots[parent] + rng.uniform(0.4, 1) * steps[parent]
    branch = rng.choice(count, n, p=rng.dirichlet(np.full(count, 8)))
    return roots[branch] + rng.random((n, 1)) * steps[branch]


def helix(n, rng):
    t = rng.uniform(0, 8 * np.pi, n)
    return _noisy(np.stack([np.cos(t), np.sin(t), t / 8], 1), 0.05, rng)


def knot(n, rng):
    t = rng.uniform(0, 2 * np.pi, n)
    return _noisy(np.stack([np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), np.sin(3 * t)], 1), 0.08, rng)


def path(n, rng):
    """A winding curve in 50 columns, denser in the middle."""
    return _noisy(_waves(rng.beta(1.5, 1.5, (n, 1)), 50, 12, rng), 0.3, rng)


def roll(n, rng):
    t = rng.uniform(1.5 * np.pi, 4.5 * np.pi, n)
    return _noisy(np.stack([t * np.cos(t), rng.uniform(0, 21, n), t * np.sin(t)], 1), 0.2, rng)


def holed(n, rng):
    """An S-shaped sheet with a hole, in 30 columns."""
    t, across = rng.uniform(-1.5 * np.pi, 1.5 * np.pi, 2 * n), rng.uniform(-1.5, 1.5, 2 * n)
    x = np.stack([np.sin(t), across, np.sign(t) * (np.cos(t) - 1)], 1)[np.hypot(t, across) > 0.9][:n]
    return _noisy(x, 0.03, rng, 30)


def cloth(n, rng):
    """A crumpled rectangle in 100 columns."""
    return _noisy(_waves(rng.random((n, 2)) * [3, 1], 100, 3, rng), 0.3, rng)


def twigs(n, rng):
    """A tree of 6 branches in 4 columns."""
    return _noisy(_branches(n, 6, 4, rng), 0.015, rng)


def tree(n, rng):
    """A tree of 12 branches in 50 columns."""
    return _noisy(_branches(n, 12, 50, rng), 0.03, rng)


def cells(n, rng):
    """Cells that develop along 5 branches: the logarithms of Poisson counts of 200 genes."""
    rates = 5 * np.exp(_branches(n, 5, 10, rng) @ rng.normal(size=(10, 200)))
    return np.log1p(rng.poisson(rates)).astype(np.float32)


def pieces(n, rng):
    """A roll, a helix, a tree and a ball, which do not touch, in 12 columns."""
    parts = roll(n // 2, rng) / 8, helix(n // 5, rng), twigs(n // 5, rng), 0.3 * rng.normal(size=(n // 10, 5))
    return np.concatenate([_noisy(part, 0.01, rng, 12) + 3 * rng.normal(size=12) for part in parts], dtype=np.float32)


def spiral(n, rng):
    t = 6 * np.pi * np.sqrt(rng.uniform(0.05, 1, n))
    return _noisy(np.stack([t * np.cos(t), t * np.sin(t)], 1), 0.4, rng)


def band(n, rng):
    """A Möbius band in 20 columns."""
    t, across = rng.uniform(0, 2 * np.pi, n), rng.uniform(-0.4, 0.4, n)
    radius = 1 + across * np.cos(t / 2)
    return _noisy(np.stack([radius * np.cos(t), radius * np.sin(t), across * np.sin(t / 2)], 1), 0.02, rng, 20)


def bowl(n, rng):
    """A sphere without its cap."""
    height, t = rng.uniform(-1, 0.7, n), rng.uniform(0, 2 * np.pi, n)
    return _noisy(np.stack([*np.sqrt(1 - height**2) * [np.cos(t), np.sin(t)], height], 1), 0.02, rng)


def walk(n, rng):
    """The steps of a random walk in 30 columns, in the order of time."""
    return _noisy(rng.normal(size=(n, 30)).cumsum(0), 2, rng)


def comb(n, rng):
    """Five teeth on a bent spine, in 10 columns."""
    tooth, t = rng.integers(-2, 5, n), rng.random(n)
    flat = np.where(tooth[:, None] < 0, np.stack([4 * t, 0 * t], 1), np.stack([tooth, 2 * t], 1))
    return _noisy(_waves(flat, 10, 0.6, rng), 0.04, rng)


# The default start and schedule were chosen on the first list and on `walk`.
TUNED = [
    (helix, 1000),
    (knot, 2000),
    (path, 5000),
    (roll, 2000),
    (roll, 20_000),
    (holed, 10_000),
    (cloth, 4000),
    (twigs, 1500),
    (tree, 12_000),
    (cells, 3000),
    (pieces, 4000),
]
FURTHER = [(spiral, 3000), (band, 2500), (bowl, 1500), (walk, 6000), (comb, 4000)]
