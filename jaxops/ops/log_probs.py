"""Fused log-probabilities.

What reinforcement learning and preference tuning need of a language model's last layer, without its logits.
"""

import jax.numpy as jnp
from jax import lax

from jaxops._core import check
from jaxops._core.checking import Classes
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Class, Values
from jaxops._core.shapes import Batch, Joins, Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import log_probs as backward
from jaxops.forward import log_probs as forward
from jaxops.forward._logits import Options
from jaxops.forward.log_probs import LogProbs
from jaxops.ops import _head
from jaxops.tangent import log_probs as tangent

_LOG_PROBS = Method(
    forward.linear_log_probs,
    backward.linear_log_probs_bp,
    argnums=(0, 1, 3),
    tangent=tangent.linear_log_probs,
    residuals=forward.summary,
    precision="own",
    batch=Batch((Joins.MAPPED, Joins.FIXED, Joins.REPEATED, Joins.FIXED)),
    by_shard=True,
)


def _naming_the_gradients(call: Call, run: Run) -> Tree:
    """The `_bp` takes a plain tuple for the first few fields."""
    if isinstance(call.grad, tuple) and len(call.grad) <= len(LogProbs._fields):
        call.grad = LogProbs._make((*call.grad, None, None, None, None)[:4])
    return run(call)


@op(_naming_the_gradients, x=Values(FLOAT), w=Values(FLOAT), labels=Class(), bias=Values(FLOAT))
def linear_log_probs(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: float = 1.0,
    logit_cap: float | None = None,
    transposed: bool = False,
    precision: lax.PrecisionLike = None,
    check_indices: bool = False,
) -> LogProbs:
    """Return the labels' log-probabilities under `softmax(x @ w + bias)`, with each row's entropy, without the logits.

    All four results come from one pass over tiles of the logits, which are float32 even if the inputs are half
    precision. Under `jax.jit`, a result that you do not use costs nothing. The arrays may be sharded in any way. For a
    mean or a sum of the log-probabilities with fixed weights, `linear_cross_entropy` with `reduce` is faster.

    Args:
        x: Floats of shape (..., features).
        w: Floats of shape (features, classes).
        labels: Integers of shape (...), or (..., k) for several classes a row. A negative one is padding, and has
            log-probability 0. A row with no other label gives 0 in all four results and has no gradient, even if it
            holds NaN. One of `classes` or more is a mistake: the floats of its row and the gradients are NaN.
        bias: A term for each class. One at -inf rules its class out, even if its weights hold NaN.
        temperature: It divides the logits, after the bias and the cap, for all the results.
        logit_cap: Bounds the logits, bias included, as `cap * tanh(logit / cap)`.
        transposed: Whether `w` has shape (classes, features), as a tied embedding has. Passing `w.T` would copy it.
        precision: That of the matrix products, as in `jnp.dot`.
        check_indices: Whether a label of `classes` or more raises IndexError.

    Returns:
        A named tuple. `log_probs` has the shape of `labels`. `entropy`, in nats, and `logsumexp` have shape (...).
        These three are float32 or wider. `argmax` is the first of each row's most probable classes, as int32.

    Gradient:
        Return the gradients of `x`, `w` and `bias`, with None for a bias that is not given.

        `grad` is that of `log_probs`, or a tuple of those of `log_probs`, `entropy` and `logsumexp`, with None for any
        that has none.

    Kinks:
        A label whose class is ruled out has log-probability -inf and a finite gradient. If all classes are ruled out,
        the results and the gradients are 0.

    Examples:
        >>> found = linear_log_probs([[1.0], [float("nan")]], [[0.0, 0.0, 1.0]], [0, -1])
        >>> found.log_probs, found.argmax.tolist()
        (Array([-1.5514...,  0.  ...], dtype=float32), [2, 0])
        >>> linear_log_probs([1.0], [[0.0, 0.0, 0.0, 0.0]], [1, 3]).entropy
        Array(1.3862..., dtype=float32)
        >>> linear_log_probs_bp([[2.0]], [[1.0, 1.0]], [0], ([1.0], None, [2.0]))[1].tolist()
        [[3.0, 1.0]]
    """
    options = Options(
        check.flag("transposed", transposed),
        check.precision(precision),
        cap=check.cap("logit_cap", logit_cap),
        temperature=_head.temperature(temperature),
    )
    classes, rows = _head.classes(x, w, bias, options), x.shape[:-1]
    if rows not in (labels.shape, labels.shape[:-1]):
        raise ValueError(f"labels must have shape {rows} or one more axis, for x's shape {x.shape}, got {labels.shape}")
    check.in_range(labels=Classes(classes))
    dtype, own_axes = wide_dtype(jnp.result_type(x, w)), mesh_axes(x)[:-1]
    of_labels, of_rows = (
        Output(labels.shape, (*own_axes, None)[: labels.ndim], dtype=dtype),
        Output(rows, own_axes, dtype=dtype),
    )
    out = LogProbs._make([of_labels, of_rows, of_rows, Output(rows, own_axes, dtype=jnp.int32, discrete=True)])
    return _LOG_PROBS(x, w, labels, bias, options=options, out=out)
