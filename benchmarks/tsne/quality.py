"""Scores a map with NumPy and SciPy alone, so that no library is its own judge."""

import numpy as np
from scipy.optimize import elementwise
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import KDTree
from scipy.special import entr, softmax
from scipy.stats import spearmanr

PERPLEXITY = 30
SAMPLE = 3000


def exact_neighbors(x, rows, k):
    """The indices and squared distances of the `k` nearest other points of the given rows, nearest first."""
    x = x - x.mean(0, dtype=np.float64)
    lengths, indices = np.einsum("ij,ij->i", x, x), np.empty((len(rows), k), int)
    for start in range(0, len(rows), 64):
        block = rows[start : start + 64]
        ranking = lengths - 2 * x[block] @ x.T
        ranking[range(len(block)), block] = np.inf
        indices[start : start + 64] = ranking.argpartition(k - 1)[:, :k]
    squared = np.stack([((x[row] - x[others]) ** 2).sum(1) for row, others in zip(rows, indices, strict=True)])
    return np.take_along_axis(indices, squared.argsort(), 1), np.sort(squared)


def paths(x):
    """Pairs of rows, and their distances through the graph of 8 neighbours among at most 10,000 rows."""
    kept = np.random.default_rng(1).permutation(len(x))[:10_000]
    near, squared = exact_neighbors(x[kept], np.arange(len(kept)), 8)
    edges = np.repeat(np.arange(len(kept)), 8), near.ravel()
    graph = csr_array((np.sqrt(squared.ravel()) + 1e-15, edges), (len(kept),) * 2)
    lengths = shortest_path(graph, directed=False, indices=np.arange(200))[:, :1000]
    ends = np.nonzero(lengths < np.inf)
    return kept[ends[0]], kept[ends[1]], lengths[ends]


class Judge:
    """Holds the true neighbours of a fixed sample of rows, and their probabilities at perplexity 30."""

    def __init__(self, x):
        self.paths = paths(x)
        self.rows = np.random.default_rng(0).permutation(len(x))[:SAMPLE]
        self.neighbors, squared = exact_neighbors(x, self.rows, 3 * PERPLEXITY)
        gaps = (squared - squared[:, :1]) / np.maximum(np.ptp(squared, axis=1, keepdims=True), 1e-300)

        def distribution(log_beta, rows):
            return softmax(-np.exp(log_beta)[:, None] * gaps[rows.astype(int)], axis=1)

        def excess(log_beta, rows):
            return entr(distribution(log_beta, rows)).sum(1) - np.log(PERPLEXITY)

        rows = np.arange(len(gaps))
        # A row with over 30 equally near neighbours has no root, and is uniform over those.
        self.p = distribution(np.nan_to_num(elementwise.find_root(excess, (-5, 25), args=(rows,)).x, nan=25), rows)

    def score(self, y, dof=1.0):
        """The cross-entropy (the KL divergence plus a constant), the recall of 10 neighbours and the geodesic score."""
        y = np.asarray(y, np.float64)

        def similarity(squared):
            return (1 + squared / dof) ** -dof

        columns = np.ascontiguousarray(y.T)
        sums = [similarity(sum((c - v) ** 2 for c, v in zip(columns, y[row], strict=True))).sum() for row in self.rows]
        edges = similarity(((y[self.neighbors] - y[self.rows, None]) ** 2).sum(-1))
        cross_entropy = np.log(len(y) * (np.mean(sums) - 1)) - (self.p * np.log(edges)).sum(1).mean()
        mapped = KDTree(y).query(y[self.rows], 11)[1]
        first, second, lengths = self.paths
        geodesic = spearmanr(lengths, np.linalg.norm(y[first] - y[second], axis=1)).statistic
        return cross_entropy, (self.neighbors[:, :10, None] == mapped[:, None]).any(-1).mean(), geodesic
