"""Fused linear loss.

The last layer of a classifier or a language model, computed together with its loss.
"""

from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax

from jaxops._core import check
from jaxops._core.checking import Classes
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Class, Values, Weights
from jaxops._core.shapes import Batch, Joins, Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import linear_loss as backward
from jaxops.forward import linear_loss as forward
from jaxops.forward._logits import Options
from jaxops.forward.linear_loss import RowStatistics, Terms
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


class _Terms(Weights):
    """A dict with the factors of further terms."""

    def accept(self, name: str, value: object) -> Tree:
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict of factors, got {type(value).__name__}")
        for key in value:
            check.choice(f"each key of {name}", key, Terms._fields[1:])
        return {key: Weights.accept(self, f"{name}[{key!r}]", factors) for key, factors in value.items()}


@op(x=Values(FLOAT), w=Values(FLOAT), labels=Class(), bias=Values(FLOAT), weights=Weights(), terms=_Terms())
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    terms: Mapping[str, ArrayLike] | None = None,
    reduce: Literal["sum", "mean"] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
    transposed: bool = False,
    precision: lax.PrecisionLike = None,
    check_indices: bool = False,
    return_residual: bool = False,
) -> Any:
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
        terms: Further terms of each row's loss, as a dict of factors of the shape of `labels`. "uniform" multiplies
            minus the mean log-probability of the classes that are not ruled out, "logsumexp" the log-sum-exp of the
            logits, and "z_loss" its square. `weights` does not multiply them, and padding has none. A factor of 0 adds
            nothing, and a row that holds NaN is absent only if its weight and all its factors are 0.
        reduce: "sum" adds the losses up. "mean" also divides by the sum of the weights of the rows that are not
            padding, or by their number; it gives 0 if there are none.
        label_smoothing: The share of the probability that is taken from the label, and spread over the classes that
            are not ruled out.
        z_loss: The factor of the squared log-sum-exp of its logits that is added to each loss (Chowdhery et al., 2022).
        logit_cap: Bounds the logits, bias included, as `cap * tanh(logit / cap)`.
        transposed: Whether `w` has shape (classes, features), as a tied embedding has. Passing `w.T` would copy it.
        precision: That of the matrix products, as in `jnp.dot`.
        check_indices: Whether a label of `classes` or more raises IndexError.
        return_residual: Whether to return statistics of the rows too. Under `jax.jit`, one that you do not use costs
            nothing, and a reduced loss takes a fourth product only if you differentiate one.

    Returns:
        An array of shape (...), or () with `reduce`, in float32 or wider. With `return_residual`, that and a named
        tuple of arrays of shape (...), which no weight multiplies: the `log_probs` of the labels, the `uniform` term,
        the `logsumexp`, and the `argmax` as int32. All four are 0 for padding.

    Gradient:
        Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given.

        `grad` is that of the loss. Autodiff gives those of `weights` and `terms` too, and follows the statistics.

    Kinks:
        A label whose class is ruled out has loss inf and a finite gradient. If all are ruled out, both are 0.

    Examples:
        >>> linear_cross_entropy([[1.0, 1.0], [float("nan"), 0.0]], [[256.0, 256.0], [1.0, 0.0]], [0, -1])
        Array([0.3132..., 0.  ...], dtype=float32)
        >>> linear_cross_entropy([[1.0], [2.0], [3.0]], [[0.0, 0.0]], [0, 1, -1], reduce="mean")
        Array(0.6931..., dtype=float32)
        >>> _, rows = linear_cross_entropy([[1.0], [-1.0]], [[0.0, 2.0]], [0, 0], reduce="sum", return_residual=True)
        >>> rows.argmax.tolist()
        [1, 0]
        >>> linear_cross_entropy_bp([[2.0]], [[1.0, 1.0]], [0], [1.0])[1].tolist()
        [[-1.0, 1.0]]
    """
    check.choice("reduce", reduce, (None, "sum", "mean"))
    terms, smoothing = terms or {}, check.fraction("label_smoothing", label_smoothing)
    options = Options(
        check.flag("transposed", transposed),
        check.precision(precision),
        reduce,
        reduced=labels.ndim if reduce else 0,
        smoothing=smoothing,
        cap=check.cap("logit_cap", logit_cap),
        z_loss=check.tolerance("z_loss", z_loss),
        with_statistics=check.flag("return_residual", return_residual),
        with_mean=bool(smoothing) or "uniform" in terms or return_residual,
    )
    classes = _head.classes(x, w, bias, options)
    check.shape("labels", labels, x.shape[:-1], "a class for each row of x")
    for name, factors in {"weights": weights, **{f"terms[{key!r}]": terms[key] for key in terms}}.items():
        if factors is not None:
            check.shape(name, factors, labels.shape, "a factor for each row of x")
    check.in_range(labels=Classes(classes))
    dtype, own_axes = wide_dtype(jnp.result_type(x, w)), mesh_axes(x)[:-1]
    of_rows = Output(labels.shape, own_axes, dtype=dtype)
    out: Tree = Output((), dtype=dtype) if reduce else of_rows
    if return_residual:
        best = Output(labels.shape, own_axes, dtype=jnp.int32, discrete=True)
        out = out, RowStatistics._make([of_rows, of_rows, of_rows, best])
    return _LOSS(x, w, labels, bias, Terms(weights, **terms), options=options, out=out)
