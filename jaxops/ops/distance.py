"""Distances and angles.

They are right for points that are close, equal or far from the origin.
"""

from typing import get_args

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops.backward import distance as backward
from jaxops.forward import distance as forward
from jaxops.forward.distance import Metric
from jaxops.tangent import distance as tangent

_PAIRWISE = Method(
    forward.pairwise_distances,
    backward.pairwise_distances_bp,
    argnums=(0, 1),
    tangent=tangent.pairwise_distances,
    uses_output=True,
)
_COSINE = Method(forward.cosine_similarity, backward.cosine_similarity_bp, argnums=(0, 1), residuals=forward.angle)


@op(x=Values(FLOAT), y=Values(FLOAT))
def pairwise_distances(x: ArrayLike, y: ArrayLike | None = None, metric: Metric = "euclidean") -> Array:
    """Return the distance from each point of `x` to each of `y`, without holding their differences.

    Args:
        x: Floats of shape (..., n, features).
        y: Floats of shape (..., m, features); by default `x`.
        metric: "euclidean", "sqeuclidean", "manhattan" or "cosine", which is `1 - cosine_similarity`.

    Returns:
        An array of shape (..., n, m), in the common dtype of `x` and `y`.

    Gradient:
        Return the gradients of `x` and `y`, with None for a `y` that is not given.

    Kinks:
        Equal points are at a distance of exactly 0, with gradient 0. So is each equal feature in the Manhattan
        distance. But a point of zeros is at a cosine distance of 1 from every point, itself included, with gradient 0.

    Examples:
        >>> pairwise_distances([[1e4, 0.0], [1e4 + 3, 4.0]]).tolist()
        [[0.0, 5.0], [5.0, 0.0]]
        >>> pairwise_distances_bp([[1.0, 2.0]], [[1.0, 5.0]], [[1.0]], "manhattan")[0].tolist()
        [[0.0, -1.0]]
    """
    check.choice("metric", metric, get_args(Metric))
    check.rank("x", x, 2)
    others = x if y is None else y
    check.rank("y", others, 2)
    expected = (*x.shape[:-2], others.shape[-2], x.shape[-1])
    check.shape("y", others, expected, f"the batch and the features of x's shape {x.shape}")
    sharded = (*mesh_axes(x)[:-1], mesh_axes(others)[-2])
    out = Output((*x.shape[:-1], others.shape[-2]), sharded, dtype=jnp.result_type(x, others))
    return _PAIRWISE(x, y, metric=metric, out=out)


@op(x=Values(FLOAT), y=Values(FLOAT))
def cosine_similarity(x: ArrayLike, y: ArrayLike, axis: int = -1) -> Array:
    """Return the cosine of the angle between the vectors along `axis`.

    The result is right at any scale, needs no epsilon, and never leaves [-1, 1].

    Args:
        x: Floats.
        y: Floats with the size of `x` along `axis`. The other axes broadcast.
        axis: That of the vectors, in the broadcast shape.

    Returns:
        An array of the broadcast shape without `axis`, in the common dtype of `x` and `y`.

    Gradient:
        Return the gradients of `x` and `y`.

    Kinks:
        If either vector is 0, so are the result and both gradients.

    Examples:
        >>> cosine_similarity([2.0, 3.0], [[2.0, 3.0], [-2e30, -3e30], [0.0, 0.0]]).tolist()
        [1.0, -1.0, 0.0]
        >>> [g.tolist() for g in cosine_similarity_bp([2.0, 0.0], [0.0, 4.0], 1.0)]
        [[0.0, 0.5], [0.25, 0.0]]
    """
    rank = max(x.ndim, y.ndim)
    a, b = ((1,) * (rank - array.ndim) + array.shape for array in (x, y))
    axis = check.axis(axis, a)
    if a[axis] != b[axis] or any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(a, b, strict=True)):
        raise ValueError(f"y must match x's shape {x.shape} along axis, and else broadcast, got {y.shape}")
    shape = jnp.broadcast_shapes(a, b)
    of_x, of_y = ((None,) * (rank - array.ndim) + mesh_axes(array) for array in (x, y))
    kept = [i for i in range(rank) if i != axis]
    out = Output(
        tuple(shape[i] for i in kept),
        tuple(of_x[i] or of_y[i] for i in kept),
        dtype=jnp.result_type(x, y),
        kernel_shape=(*shape[:axis], 1, *shape[axis + 1 :]),
    )
    return _COSINE(Reshaped(x, a), Reshaped(y, b), axis=axis, out=out)
