"""Message passing and bags of embeddings.

None of these ops holds a row for each edge, except on a mesh of CPU devices.

An edge whose sender or receiver is out of range, or negative, is padding. It is dropped and has gradient 0, even if its
weight or its rows hold NaN. With `check_indices=True`, or inside `jaxops.checking()`, it raises IndexError instead.
"""

import math
from typing import get_args

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Index, Values
from jaxops._core.shapes import Batch, Joins, Output, Reshaped
from jaxops._core.sharding import MeshAxes, mesh_axes
from jaxops.backward import graph as backward
from jaxops.forward import graph as forward
from jaxops.forward.graph import Reduce
from jaxops.tangent import graph as tangent

_AGGREGATE = Method(
    forward.aggregate, backward.aggregate_bp, argnums=(0, 3), tangent=tangent.aggregate, linear=(0, 3), precision="own"
)
_EDGE_DOT = Method(
    forward.edge_dot, backward.edge_dot_bp, argnums=(0, 1), tangent=tangent.edge_dot, linear=(0, 1), precision="own"
)
_BAG = Method(
    forward.embedding_bag,
    backward.embedding_bag_bp,
    argnums=(0, 2),
    tangent=tangent.embedding_bag,
    linear=(0, 2),
    precision="own",
    batch=Batch((Joins.FIXED, Joins.MAPPED, Joins.MAPPED)),
)


def _check_edges(senders: Array, receivers: Array) -> None:
    if senders.ndim != 1:
        raise ValueError(f"senders must be a vector (use vmap for a batch of graphs), got shape {senders.shape}")
    check.shape("receivers", receivers, senders.shape, "one for each sender")


def _reducing(method: Method, reduce: Reduce) -> Method:
    if reduce not in get_args(Reduce):
        raise ValueError(f"reduce must be 'sum', 'mean', 'max' or 'min', got {reduce!r}")
    return method.but(uses_output=True, linear=False) if reduce in ("max", "min") else method


def _messages(name: str, x: Array, weights: Array | None, edges: tuple[int, ...]) -> tuple[Reshaped, Reshaped]:
    """`x` as flat rows, and the weights with one axis of heads."""
    check.rank(name, x, 1)
    allowed = [edges + x.shape[1:end] for end in range(1, x.ndim + 1)]
    if weights is not None and weights.shape not in allowed:
        expected = " or ".join(map(str, allowed))
        raise ValueError(f"weights must have shape {expected} for {name}'s shape {x.shape}, got {weights.shape}")
    heads = 1 if weights is None else math.prod(weights.shape[len(edges) :])
    return Reshaped(x, (x.shape[0], math.prod(x.shape[1:]))), Reshaped(weights, (*edges, heads))


def _rows_like(x: Array, weights: Array | None, shape: tuple[int, ...], sharded: MeshAxes) -> Output:
    dtype = x.dtype if weights is None else jnp.result_type(x, weights)
    flat = (*shape, math.prod(x.shape[1:]))
    return Output(shape + x.shape[1:], sharded + mesh_axes(x)[1:], dtype=dtype, kernel_shape=flat)


@op(x=Values(FLOAT), senders=Index(), receivers=Index(), weights=Values(FLOAT))
def aggregate(
    x: ArrayLike,
    senders: ArrayLike,
    receivers: ArrayLike,
    num_nodes: int,
    *,
    weights: ArrayLike | None = None,
    reduce: Reduce = "sum",
    check_indices: bool = False,
) -> Array:
    """Send `weights * x[senders]` along the edges, and combine what each node receives.

    Args:
        x: Floats of shape (nodes, features...). Half precision is added in float32.
        senders: For each edge, the row of `x` that it sends.
        receivers: For each edge, the row of the result that receives it. An edge with either out of range is dropped.
        num_nodes: The rows of the result. It is static, and need not be the number of rows of `x`.
        weights: Of shape (edges,); or (edges, heads) if `x` has shape (nodes, heads, features).
        reduce: "sum", "mean", "max" or "min". The mean divides by the number of edges, whatever their weights. A node
            that receives nothing gets 0.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of shape (num_nodes, features...), in the common dtype of `x` and `weights`.

    Gradient:
        Return the gradients of `x` and `weights`, with None for weights that are not given.

    Kinks:
        With "max" or "min", the edges that tie share the gradient evenly. It is 0 at a maximum of -inf or a minimum of
        +inf.

    Examples:
        >>> aggregate([1.0, 10.0], [0, 1, -1], [1, 1, 0], 2, weights=[2.0, 3.0, float("nan")]).tolist()
        [0.0, 32.0]
        >>> [g.tolist() for g in aggregate_bp([1.0, 10.0], [0, 1], [0, 0], [1.0], weights=[2.0, 3.0])]
        [[2.0, 3.0], [1.0, 10.0]]
    """
    _check_edges(senders, receivers)
    count = check.size("num_nodes", num_nodes)
    rows, factors = _messages("x", x, weights, senders.shape)
    check.in_range(senders=x.shape[0], receivers=count)
    out = _rows_like(x, weights, (count,), (None,))
    return _reducing(_AGGREGATE, reduce)(rows, senders, receivers, factors, count=count, reduce=reduce, out=out)


@op(a=Values(FLOAT), b=Values(FLOAT), senders=Index(), receivers=Index())
def edge_dot(
    a: ArrayLike, b: ArrayLike, senders: ArrayLike, receivers: ArrayLike, *, check_indices: bool = False
) -> Array:
    """Return `(a[senders] * b[receivers]).sum(-1)`: a score for each edge, as in graph attention.

    Args:
        a: Floats of shape (nodes, features), or (nodes, heads, features).
        b: The same, perhaps for another number of nodes.
        senders: For each edge, its row of `a`.
        receivers: For each edge, its row of `b`. An edge with either out of range scores 0.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of shape (edges,) or (edges, heads), in the common dtype of `a` and `b`.

    Gradient:
        Return the gradients of `a` and `b`.

    Examples:
        >>> edge_dot([[1.0, 2.0]], [[3.0, 4.0], [1.0, 0.0]], [0, 0, -1], [0, 1, 0]).tolist()
        [11.0, 1.0, 0.0]
        >>> [g.tolist() for g in edge_dot_bp([[1.0, 2.0]], [[3.0, 4.0]], [0, 0], [0, 0], [1.0, 1.0])]
        [[[6.0, 8.0]], [[2.0, 4.0]]]
    """
    check.rank("a", a, 2)
    check.shape("b", b, b.shape[:1] + a.shape[1:], f"rows like those of a's shape {a.shape}")
    _check_edges(senders, receivers)
    heads = math.prod(a.shape[1:-1])
    check.in_range(senders=a.shape[0], receivers=b.shape[0])
    out = Output(
        senders.shape + a.shape[1:-1],
        mesh_axes(senders) + mesh_axes(a)[1:-1],
        dtype=jnp.result_type(a, b),
        kernel_shape=(*senders.shape, heads),
    )
    rows = (Reshaped(x, (x.shape[0], heads * a.shape[-1])) for x in (a, b))
    return _EDGE_DOT(*rows, senders, receivers, heads=heads, out=out)


@op(table=Values(FLOAT), ids=Index(), weights=Values(FLOAT))
def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduce: Reduce = "sum",
    check_indices: bool = False,
) -> Array:
    """Combine `weights * table[ids]` over the last axis of `ids`.

    Args:
        table: Floats of shape (rows, features...). Half precision is added in float32, forward and backward.
        ids: Integers of shape (bags..., length). Fill a shorter bag with -1, which is dropped.
        weights: Floats of the shape of `ids`.
        reduce: As in `aggregate`. An empty bag gives 0.
        check_indices: Whether padding raises IndexError.

    Returns:
        An array of shape (bags..., features...), in the common dtype of `table` and `weights`.

    Gradient:
        Return the gradients of `table` and `weights`, with None for weights that are not given.

    Kinks:
        With "max" or "min", the entries that tie share the gradient evenly, as in `aggregate`.

    Examples:
        >>> embedding_bag([[1.0], [3.0]], [[0, 1], [1, -1], [-1, -1]], reduce="mean").tolist()
        [[2.0], [3.0], [0.0]]
        >>> embedding_bag_bp([[0.0], [0.0]], [[1, 1, -1]], [[1.0]])[0].tolist()
        [[0.0], [2.0]]
    """
    check.rank("ids", ids, 1)
    rows, factors = _messages("table", table, weights, ids.shape)
    check.in_range(ids=table.shape[0])
    out = _rows_like(table, weights, ids.shape[:-1], mesh_axes(ids)[:-1])
    return _reducing(_BAG, reduce)(rows, ids, factors, reduce=reduce, out=out)
