"""Fused linear loss.

The last layer of a classifier or a language model, computed together with its loss.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import check
from jaxops._core.checking import Classes
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Class, Values, Weights
from jaxops._core.shapes import Batch, Joins, Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import linear_loss as backward
from jaxops.forward import linear_loss as forward
from jaxops.forward._logits import Options
from jaxops.ops import _head
from jaxops.tangent import linear_loss as tangent

_LOSS = Method(
    forward.linear_cross_entropy,
    backward.linear_cross_entropy_bp,
    argnums=(0, 1, 3, 4),
    tangent=tangent.linear_cross_entropy,
    residuals=forward.summary,
    precision="own",
    batch=Batch((Joins.MAPPED, Joins.FIXED, Joins.REPEATED, Joins.FIXED, Joins.REPEATED)),
    by_shard=True,
)


@op(x=Values(FLOAT), w=Values(FLOAT), labels=Class(), bias=Values(FLOAT), weights=Weights())
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduce: Literal["sum", "mean"] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
    transposed: bool = False,
    precision: lax.PrecisionLike = None,
    check_indices: bool = False,
) -> Array:
    """Return `cross_entropy(x @ w + bias, labels)` without ever holding the logits of all the classes.

    The logits are computed a tile at a time (Wijmans et al., 2024), in float32 even if the inputs are half precision.
    With `reduce`, the loss and its gradients take three matrix products, as in plain JAX. A loss for each row takes a
    fourth, unless `w` is frozen. The arrays may be sharded in any way. For the entropy or several labels a row, see
    `linear_log_probs`; for a teacher's whole distribution, `linear_divergence`.

    Args:
        x: Floats of shape (..., features).
        w: Floats of shape (features, classes).
        labels: Integers of shape (...). A negative one is padding: its loss and gradient are 0, even if its row of `x`
            holds NaN. One of `classes` or more is a mistake: its loss and the gradients are NaN.
        bias: A term for each class. One at -inf rules its class out, even if its weights hold NaN.
        weights: A factor for the loss of each row, of the shape of `labels`. A row of weight 0 adds nothing, even if it
            holds NaN.
        reduce: "sum" adds the losses up. "mean" also divides by the sum of the weights of the rows that are not
            padding, or by their number; it gives 0 if there are none.
        label_smoothing: The share of the probability that is taken from the label, and spread over the classes that
            are not ruled out.
        z_loss: The factor of the squared log-sum-exp of its logits that is added to each loss (Chowdhery et al., 2022).
        logit_cap: Bounds the logits, bias included, as `cap * tanh(logit / cap)`.
        transposed: Whether `w` has shape (classes, features), as a tied embedding has. Passing `w.T` would copy it.
        precision: That of the matrix products, as in `jnp.dot`.
        check_indices: Whether a label of `classes` or more raises IndexError.

    Returns:
        An array of shape (...), or () with `reduce`, in float32 or wider.

    Gradient:
        Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given.

        Autodiff gives that of `weights` too.

    Kinks:
        A label whose class is ruled out has loss inf and a finite gradient. If all are ruled out, both are 0.

    Examples:
        >>> linear_cross_entropy([[1.0, 1.0], [float("nan"), 0.0]], [[256.0, 256.0], [1.0, 0.0]], [0, -1])
        Array([0.3132..., 0.  ...], dtype=float32)
        >>> linear_cross_entropy([[1.0], [2.0], [3.0]], [[0.0, 0.0]], [0, 1, -1], reduce="mean")
        Array(0.6931..., dtype=float32)
        >>> linear_cross_entropy_bp([[2.0]], [[1.0, 1.0]], [0], [1.0])[1].tolist()
        [[-1.0, 1.0]]
    """
    check.choice("reduce", reduce, (None, "sum", "mean"))
    options = Options(
        check.flag("transposed", transposed),
        check.precision(precision),
        reduce,
        reduced=labels.ndim if reduce else 0,
        smoothing=check.fraction("label_smoothing", label_smoothing),
        cap=check.cap("logit_cap", logit_cap),
        z_loss=check.tolerance("z_loss", z_loss),
    )
    classes = _head.classes(x, w, bias, options)
    check.shape("labels", labels, x.shape[:-1], "a class for each row of x")
    if weights is not None:
        check.shape("weights", weights, labels.shape, "a factor for each row of x")
    check.in_range(labels=Classes(classes))
    shape, own_axes = ((), ()) if reduce else (labels.shape, mesh_axes(x)[:-1])
    out = Output(shape, own_axes, dtype=wide_dtype(jnp.result_type(x, w)))
    return _LOSS(x, w, labels, bias, weights, options=options, out=out)
