"""Fused linear loss.

The last layer of a classifier or a language model, computed together with its loss.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.checking import Classes
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Class, Values
from jaxops._core.shapes import Batch, Joins, Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import linear_loss as backward
from jaxops.forward import linear_loss as forward
from jaxops.tangent import linear_loss as tangent

_LOSS = Method(
    forward.linear_cross_entropy,
    backward.linear_cross_entropy_bp,
    argnums=(0, 1, 3),
    tangent=tangent.linear_cross_entropy,
    residuals=forward.summary,
    precision="own",
    batch=Batch((Joins.MAPPED, Joins.FIXED, Joins.MAPPED, Joins.FIXED)),
)


@op(x=Values(FLOAT), w=Values(FLOAT), labels=Class(), bias=Values(FLOAT))
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    logit_cap: float | None = None,
    transposed: bool = False,
    check_indices: bool = False,
) -> Array:
    """Return `cross_entropy(x @ w + bias, labels)` without ever holding the logits of all the classes.

    The logits are computed a few classes at a time, and again for the gradient (Wijmans et al., 2024), in float32 even
    if the inputs are half precision. The rows, the classes or both may be sharded.

    Args:
        x: Floats of shape (..., features).
        w: Floats of shape (features, classes).
        labels: Integers of shape (...). A negative one is padding: its loss and gradient are 0, even if its row of `x`
            holds NaN. One of `classes` or more is a mistake: its loss and the gradients are NaN.
        bias: A term for each class. One at -inf rules its class out, even if its weights hold NaN.
        label_smoothing: The share of the probability that is taken from the label, and spread over the classes that
            are not ruled out.
        logit_cap: Bounds the logits, bias included, as `cap * tanh(logit / cap)`.
        transposed: Whether `w` has shape (classes, features), as a tied embedding has. Passing `w.T` would copy it.
        check_indices: Whether a label of `classes` or more raises IndexError.

    Returns:
        An array of shape (...), in float32 or wider.

    Gradient:
        Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given.

    Kinks:
        A label whose class is ruled out has loss inf and a finite gradient. If all are ruled out, both are 0.

    Examples:
        >>> linear_cross_entropy([[1.0, 1.0], [float("nan"), 0.0]], [[256.0, 256.0], [1.0, 0.0]], [0, -1])
        Array([0.3132..., 0.  ...], dtype=float32)
        >>> linear_cross_entropy_bp([[2.0]], [[1.0, 1.0]], [0], [1.0])[1].tolist()
        [[-1.0, 1.0]]
    """
    options = forward.Options(
        check.fraction("label_smoothing", label_smoothing),
        check.cap("logit_cap", logit_cap),
        check.flag("transposed", transposed),
    )
    check.rank("x", x, 1)
    if w.ndim != 2 or w.shape[options.transposed] != x.shape[-1]:
        expected = f"(classes, {x.shape[-1]})" if transposed else f"({x.shape[-1]}, classes)"
        raise ValueError(f"w must have shape {expected} for x's shape {x.shape}, got {w.shape}")
    classes = check.classes("w", w, 0 if transposed else 1)
    check.shape("labels", labels, x.shape[:-1], "a class for each row of x")
    if bias is not None:
        check.shape("bias", bias, (classes,), "a term for each class")
    check.in_range(labels=Classes(classes))
    out = Output(labels.shape, mesh_axes(x)[:-1], dtype=wide_dtype(jnp.result_type(x, w)))
    return _LOSS(x, w, labels, bias, options=options, out=out)
