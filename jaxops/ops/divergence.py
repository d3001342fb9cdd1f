"""Fused distillation loss.

The divergence between the last layers of a student and a teacher, without the logits of either.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import check
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Mask, Values
from jaxops._core.shapes import Batch, Joins, Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops.backward import divergence as backward
from jaxops.forward import divergence as forward
from jaxops.forward._logits import Options
from jaxops.forward._pair import SHARES, Sides
from jaxops.ops import _head
from jaxops.tangent import divergence as tangent

_DIVERGENCE = Method(
    forward.linear_divergence,
    backward.linear_divergence_bp,
    argnums=(0, 1, 2, 3),
    tangent=tangent.linear_divergence,
    residuals=forward.summary,
    precision="own",
    batch=Batch((Joins.MAPPED, Joins.FIXED, Joins.REPEATED, Joins.FIXED, Joins.BROADCAST)),
    by_shard=True,
)


@op(x=Values(FLOAT), w=Values(FLOAT), teacher_x=Values(FLOAT), teacher_w=Values(FLOAT), where=Mask())
def linear_divergence(
    x: ArrayLike,
    w: ArrayLike,
    teacher_x: ArrayLike,
    teacher_w: ArrayLike,
    *,
    kind: Literal["kl", "reverse_kl", "js"] = "kl",
    temperature: float = 1.0,
    where: ArrayLike | None = None,
    reduce: Literal["sum", "mean"] | None = None,
    transposed: bool | tuple[bool, bool] = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Return the divergence between `softmax(teacher_x @ teacher_w)` and `softmax(x @ w)`, without all their logits.

    It holds the logits of one run of rows at a time, in float32 even if the inputs are half precision. With `reduce`
    and a frozen teacher, the divergence and its gradients take four matrix products, as in plain JAX. The result is
    never negative, and keeps its digits as the student nears the teacher. The arrays may be sharded in any way. For a
    teacher of which you have only a few classes a row, see `linear_log_probs`.

    Args:
        x: The student's floats, of shape (..., features).
        w: Its weights, of shape (features, classes).
        teacher_x, teacher_w: The same for the teacher, which may have another number of features, and another dtype.
        kind: "kl" is KL(teacher ‖ student), and "reverse_kl" is KL(student ‖ teacher). "js" is the Jensen-Shannon
            divergence, the mean of the KL divergences from each to the mean of both.
        temperature: It divides the logits of both. The result is not multiplied by its square.
        where: Bools that broadcast to (...). A row where it is False gives 0 and has no gradient, even if it holds NaN.
        reduce: "sum" adds the rows up. "mean" also divides by the number of those that are present; it gives 0 if there
            are none.
        transposed: Whether the weights have shape (classes, features), as a tied embedding has. A pair says so for the
            student and for the teacher.
        precision: That of the matrix products, as in `jnp.dot`.

    Returns:
        An array of shape (...), or () with `reduce`, in nats, in float32 or wider.

    Gradient:
        Return the gradients of all four arrays. Under `jax.jit`, one that you do not use costs nothing.

    Examples:
        >>> linear_divergence([[1.0], [1.0]], [[0.0, 0.0]], [[0.0], [100.0]], [[1.0, 0.0]])
        Array([0.    , 0.6931...], dtype=float32)
        >>> linear_divergence_bp([[2.0]], [[0.0, 0.0]], [[200.0]], [[1.0, 0.0]], 1.0, reduce="mean")[1].tolist()
        [[-1.0, 1.0]]
    """
    check.choice("kind", kind, tuple(SHARES))
    check.choice("reduce", reduce, (None, "sum", "mean"))
    layouts = transposed if isinstance(transposed, tuple) and len(transposed) == 2 else (transposed, transposed)
    shared = check.precision(precision), reduce, x.ndim - 1 if reduce else 0
    options = Sides(
        *(
            Options(check.flag("transposed", own), *shared, temperature=_head.temperature(temperature))
            for own in layouts
        )
    )
    classes, rows = _head.classes(x, w, None, options.student), x.shape[:-1]
    if _head.classes(teacher_x, teacher_w, None, options.teacher, "teacher_") != classes:
        raise ValueError(f"teacher_w must have the {classes} classes of w, got shape {teacher_w.shape}")
    check.shape("teacher_x", teacher_x, (*rows, teacher_x.shape[-1]), "a row for each of x")
    check.broadcasts("where", where, rows)
    mask = None if where is None else Reshaped(where, (1,) * (len(rows) - where.ndim) + where.shape)
    shape, own_axes = ((), ()) if reduce else (rows, mesh_axes(x)[:-1])
    out = Output(shape, own_axes, dtype=wide_dtype(jnp.result_type(x, w, teacher_x, teacher_w)))
    return _DIVERGENCE(x, w, teacher_x, teacher_w, mask, setting=forward.Setting(options, kind), out=out)
