"""Message passing and bags of embeddings.

None of these ops holds a row for each edge.

An edge whose sender or receiver is out of range, or negative, is padding. It is dropped and has gradient 0, even if its
weight or its rows hold NaN. With `check_indices=True`, or inside `jaxops.checking()`, it raises IndexError instead.
"""

import dataclasses
import math
from typing import get_args

import jax.numpy as jnp
from jax import Array

from jaxops._core import validate
from jaxops._core.declare import op
from jaxops._core.dtypes import FLOAT
from jaxops._core.plan import Batch, Method, Output, Plan
from jaxops._core.roles import Index, Values
from jaxops._core.sharding import MeshAxes, mesh_axes
from jaxops._core.validate import ArrayLike
from jaxops._numerics.tiles import by_device
from jaxops.backward import graph as backward
from jaxops.forward import graph as forward
from jaxops.forward.graph import Reduce
from jaxops.tangent import graph as tangent

_AGGREGATE = Method(
    forward.aggregate, backward.aggregate_bp, tangent=tangent.aggregate, linear=("x", "weights"), precision="own"
)
_BAG = Method(
    forward.embedding_bag,
    backward.embedding_bag_bp,
    tangent=tangent.embedding_bag,
    linear=("table", "weights"),
    precision="own",
)


def _edge_list(name: str, senders: Array, receivers: Array) -> dict[str, tuple[int, ...]]:
    if senders.ndim != 1:
        raise ValueError(
            f"{name}: senders must be a vector (use vmap for a batch of graphs), got shape {senders.shape}"
        )
    validate.check_shape(name, "receivers", receivers, senders.shape, "one for each sender")
    return dict.fromkeys(("senders", "receivers"), by_device(senders.shape[0]))


def _messages(
    name: str,
    method: Method,
    rows: tuple[str, Array],
    edges: tuple[tuple[int, ...], tuple[int, ...]],
    weights: Array | None,
    targets: tuple[tuple[int, ...], MeshAxes],
    reduce: Reduce,
) -> Plan:
    """`rows` comes with its name, and `targets` with their sharding. `edges` is their shape, and that in the kernel."""
    (key, x), (given, split) = rows, edges
    validate.check_rank(name, key, x, 1)
    if reduce not in get_args(Reduce):
        raise ValueError(f"{name}: reduce must be 'sum', 'mean', 'max' or 'min', got {reduce!r}")
    allowed = [given + x.shape[1:end] for end in range(1, x.ndim + 1)]
    if weights is not None and weights.shape not in allowed:
        expected = " or ".join(map(str, allowed))
        raise ValueError(f"{name}: weights must have shape {expected} for {key}'s shape {x.shape}, got {weights.shape}")
    width, heads = math.prod(x.shape[1:]), 1 if weights is None else math.prod(weights.shape[len(given) :])
    dtype = x.dtype if weights is None else jnp.result_type(x, weights)
    output = Output(
        targets[0] + x.shape[1:], targets[1] + mesh_axes(x)[1:], dtype=dtype, kernel_shape=(*targets[0], width)
    )
    method = dataclasses.replace(method, uses_output=True, linear=False) if reduce in ("max", "min") else method
    return Plan(
        output, {"reduce": reduce}, shapes={key: (x.shape[0], width), "weights": (*split, heads)}, method=method
    )


def _plan_aggregate(
    name: str, x: Array, senders: Array, receivers: Array, weights: Array | None, *, num_nodes: int, reduce: Reduce
) -> Plan:
    shapes, count = _edge_list(name, senders, receivers), validate.as_size(name, "num_nodes", num_nodes)
    plan = _messages(
        name, _AGGREGATE, ("x", x), (senders.shape, shapes["senders"]), weights, ((count,), (None,)), reduce
    )
    bounds = {"senders": x.shape[0], "receivers": count}
    return dataclasses.replace(plan.with_options(count=count), bounds=bounds, shapes={**plan.shapes, **shapes})


def _plan_bag(name: str, table: Array, ids: Array, weights: Array | None, *, reduce: Reduce) -> Plan:
    validate.check_rank(name, "ids", ids, 1)
    bags = ids.shape[:-1], mesh_axes(ids)[:-1]
    plan = _messages(name, _BAG, ("table", table), (ids.shape, ids.shape), weights, bags, reduce)
    return dataclasses.replace(plan, bounds={"ids": table.shape[0]}, batch=Batch(("ids", "weights")))


def _plan_dot(name: str, a: Array, b: Array, senders: Array, receivers: Array) -> Plan:
    validate.check_rank(name, "a", a, 2)
    validate.check_shape(name, "b", b, b.shape[:1] + a.shape[1:], f"rows like those of a's shape {a.shape}")
    shapes, heads = _edge_list(name, senders, receivers), math.prod(a.shape[1:-1])
    output = Output(
        senders.shape + a.shape[1:-1],
        mesh_axes(senders) + mesh_axes(a)[1:-1],
        dtype=jnp.result_type(a, b),
        kernel_shape=(*shapes["senders"], heads),
    )
    shapes |= {"a": (a.shape[0], heads * a.shape[-1]), "b": (b.shape[0], heads * a.shape[-1])}
    return Plan(output, {"heads": heads}, bounds={"senders": a.shape[0], "receivers": b.shape[0]}, shapes=shapes)


_ENDS = {"senders": Index(), "receivers": Index()}
_WEIGHTS = {"weights": Values(FLOAT, optional=True)}


@op(
    _plan_aggregate,
    _AGGREGATE,
    {"x": Values(FLOAT), **_ENDS, **_WEIGHTS},
    implied={"num_nodes": lambda call: (*call.shape_of_grad(), 0)[0]},
)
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


@op(
    _plan_dot,
    Method(forward.edge_dot, backward.edge_dot_bp, tangent=tangent.edge_dot, linear=("a", "b"), precision="own"),
    {"a": Values(FLOAT), "b": Values(FLOAT), **_ENDS},
)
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


@op(_plan_bag, _BAG, {"table": Values(FLOAT), "ids": Index(), **_WEIGHTS})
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
