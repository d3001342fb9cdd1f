"""The third stage: the joint probabilities P that a map reproduces.

`calibration` turns each row's neighbours into probabilities, and `joint` makes one symmetric graph of them,
or has `small` make it in NumPy.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxops._numerics import chunking
from jaxops.ops.sparse import barnes_symmetrized
from jaxops.tsne import _neighbors
from jaxops.tsne._affinities import joint, small
from jaxops.tsne._input import checks, graph, options, source
from jaxops.tsne._input.graph import GraphLike
from jaxops.tsne._input.options import Recipe
from jaxops.tsne._input.source import Source
from jaxops.tsne._neighbors.search import Found
from jaxops.tsne._programs import Ahead, capacity, shaped
from jaxops.tsne._shards import Shards, to_host
from jaxops.tsne._types import Dense, DenseLike, SparseMatrix, TableLike

# The neighbours that a search misses first are the farthest, which carry the least weight.
RECALL = 0.97


@partial(jax.tree_util.register_dataclass, data_fields=["_graph", "_order"], meta_fields=[], drop_fields=["_recipe"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Affinities:
    """A symmetric sparse matrix that sums to 1, as a pytree. Get one from `affinities` or `from_matrix`.

    Examples:
        >>> p = Affinities.from_matrix([[0, 1, 0], [1, 0, 2], [0, 4, 0]])
        >>> p.shape
        (3, 3)
    """

    _graph: chunking.Chunks
    # Row i of the graph is point `_order[i]`. Neighbours then lie close in memory, and mostly on one device.
    _order: Array
    # How they were made, as long as that is known.
    _recipe: Recipe | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """(n, n), for n points."""
        return (self._order.shape[-1],) * 2

    def __repr__(self) -> str:
        return f"Affinities(shape={self.shape})"

    @classmethod
    def from_matrix(cls, matrix: TableLike) -> "Affinities":
        """Symmetrise and normalise a matrix of similarities.

        Args:
            matrix: A dense or SciPy sparse matrix of shape (n, n), with finite values of 0 or more. Its diagonal is
                ignored.

        Returns:
            `Affinities` that are proportional to `matrix + matrix.T`.

        Examples:
            >>> p = Affinities.from_matrix([[0, 1, 0], [1, 0, 2], [0, 4, 0]])
            >>> p.to_scipy().toarray()[1].tolist()
            [0.125, 0.0, 0.375]
        """
        csr = graph.similarities("Affinities.from_matrix", matrix)
        values = csr.data / csr.data.max()
        row_p, col_p, val_p = barnes_symmetrized(csr.indptr, csr.indices, np.float32(values / values.sum()))
        chunks = chunking.from_csr(row_p, col_p, val_p, chunking.shape_for(int(chunking.count(row_p))))
        return cls(chunks, jnp.arange(csr.shape[0], dtype=jnp.int32))

    def to_scipy(self) -> SparseMatrix:
        """Copy the matrix to the host.

        Returns:
            A `scipy.sparse.csr_array` of shape (n, n), in the order of the input's rows.

        Examples:
            >>> p = Affinities.from_matrix([[0, 1, 0], [1, 0, 2], [0, 4, 0]])
            >>> p.to_scipy().nnz
            4
        """
        import scipy.sparse

        (rows, columns, values), order = map(to_host, self._graph), to_host(self._order)
        stored = values != 0
        rows = np.broadcast_to(rows[:, None], values.shape)
        return scipy.sparse.csr_array((values[stored], (order[rows[stored]], order[columns[stored]])), self.shape)


def affinities(
    x: TableLike | GraphLike,
    perplexity: float | Sequence[float] = 30.0,
    *,
    metric: str = "euclidean",
    n_neighbors: int | None = None,
    neighbors: DenseLike | GraphLike | None = None,
    search: str = "auto",
    mesh: Mesh | None = None,
) -> Affinities:
    """Return the affinities of the rows of `x`: a Gaussian over each row's neighbours, symmetrised.

    Args:
        x: An array, a list or a SciPy sparse matrix of shape (n, columns); or a `Neighbors` graph; or, with
            `metric="precomputed"`, a dense or sparse (n, n) matrix of distances, such as scanpy's `obsp["distances"]`.
        perplexity: The effective number of neighbours, 1 or more. With several, their distributions are averaged. It is
            lowered, with a warning, where there are too few neighbours for it.
        metric: As for `nearest_neighbors`, or "precomputed".
        n_neighbors: How many neighbours each row has; 3 times the largest perplexity by default.
        neighbors: Fixed neighbours of a dense `x`: (n, k) indices, or a `Neighbors`. Nothing is searched, so the call
            works under jit and is differentiable in `x`. The same holds for the distances of a graph given as `x`.
        search: As for `nearest_neighbors`.
        mesh: Search and build by rows on all the devices of this mesh, and leave each its share of the edges.

    Returns:
        The `Affinities`, of shape (n, n).

    Kinks:
        A row whose nearest neighbours tie, as many as the perplexity or more, is uniform over them and passes no
        gradient. Nor does any reach a row that has no cosine or correlation distance. Under "manhattan", an equal
        feature takes the slope of one side.

    Examples:
        >>> blobs = np.random.default_rng(0).normal(size=(120, 20)) + 7 * np.eye(20)[np.arange(120) // 40]
        >>> p = affinities(blobs, perplexity=10)
        >>> round(float(p.to_scipy().sum()), 5)
        1.0
    """
    op, shards = "affinities", options.shards(mesh)
    search = checks.choice(op, "search", search, options.SEARCHES)
    perplexities, metric = options.perplexities(op, perplexity), source.checked_metric(op, metric)
    with shards.active():
        data = source.converted(op, x, metric)[0]
        rows = source.for_affinities(
            op, data, perplexities, metric=metric, n_neighbors=n_neighbors, neighbors=neighbors, devices=shards.count
        )
        return trimmed(build(rows, _neighbors.find(rows, search, RECALL, shards), shards))


def build(rows: Source, found: Found, shards: Shards) -> Affinities:
    chunks = joint.build(found.spreads, found.indices, rows.n, rows.power, rows.perplexities, shards)
    return Affinities(chunks, shards.put(found.order), rows.recipe)


def trimmed(p: Affinities) -> Affinities:
    """As users get them. The descent skips the room that `build` leaves, but `kl_divergence` could not."""
    return dataclasses.replace(p, _graph=joint.trimmed(p._graph))


def rehearse(ahead: Ahead, rows: Source) -> chunking.Chunks:
    """Have the program of a roomy `build` compiled, if it needs one, and return the shapes of its graph."""
    shape = capacity(rows.n), rows.k
    if small.suits(rows.n, rows.k, Shards()):
        blocks, length = joint.roomy_shape(*shape)
        entries = blocks, chunking.WIDTH, length
        return chunking.Chunks(
            shaped(blocks, length, dtype=np.int32), shaped(*entries, dtype=np.int32), shaped(*entries)
        )
    return ahead(
        joint.roomy,
        shaped(*shape),
        shaped(*shape, dtype=np.int32),
        np.int32(rows.n),
        power=rows.power,
        perplexities=rows.perplexities,
    )


def placed(chunks: chunking.Chunks, order: Dense, shards: Shards) -> Affinities:
    """Finished affinities, dealt out to these devices."""
    return Affinities(joint.split(chunks, shards), shards.put(order))
