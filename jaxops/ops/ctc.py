"""Connectionist temporal classification."""

from jax import Array

from jaxops._core import check
from jaxops._core.checking import Classes
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import ANY, FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Class, Mask, Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops._numerics.blocks import is_known
from jaxops.backward import ctc as backward
from jaxops.forward import ctc as forward

_CTC = Method(forward.ctc_loss, backward.ctc_loss_bp, residuals=forward.shares)


@op(logits=Values(FLOAT), logit_paddings=Mask(ANY), labels=Class(), label_paddings=Mask(ANY))
def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: float = -1e5,
    check_indices: bool = False,
) -> Array:
    """Return the negative log-probability of each sequence of labels over all its alignments, as `optax.ctc_loss` does.

    This is connectionist temporal classification (Graves et al., 2006). The gradient stays accurate over thousands of
    frames.

    Args:
        logits: Floats of shape (batch, frames, classes), which may hold -inf. Half precision is computed in float32.
        logit_paddings: Shape (batch, frames); True or 1 for a frame that is absent, even if it holds NaN.
        labels: Integers of shape (batch, length). A negative one is padding. One that is the blank, or `classes` or
            more, is a mistake that makes its sequence's loss and gradient NaN.
        label_paddings: Shape (batch, length); True or 1 for a label that is absent, whatever it holds. Padding may
            stand anywhere.
        blank_id: The class of the blank.
        log_epsilon: Optax's stand-in for log(0). It has no effect, since none is needed.
        check_indices: Whether a label that would give NaN raises IndexError.

    Returns:
        An array of shape (batch,), in float32 or wider.

    Gradient:
        Return `grad` times the softmax of `logits`, less the chance that each frame emits each class.

    Kinks:
        A sequence with no alignment has loss inf and gradient 0.

    Examples:
        >>> ctc_loss([[[0.0, 0.0]] * 2] * 2, [[0, 0]] * 2, [[1, 1]] * 2, [[0, 1], [0, 0]])
        Array([0.2876...,        inf], dtype=float32)
        >>> ctc_loss_bp([[[0.0, -2e5]]], [[0]], [[1]], [[0]], [1.0]).tolist()
        [[[1.0, -1.0]]]
    """
    if logits.ndim != 3:
        raise ValueError(f"logits must have shape (batch, frames, classes), got {logits.shape}")
    batch, _, classes = logits.shape
    check.shape("logit_paddings", logit_paddings, logits.shape[:2], "one for each frame")
    if labels.ndim != 2 or labels.shape[0] != batch:
        raise ValueError(f"labels must have shape ({batch}, length) as logits do, got {labels.shape}")
    check.shape("label_paddings", label_paddings, labels.shape, "one for each label")
    blank_id = check.size("blank_id", blank_id)
    if is_known(classes) and blank_id >= classes:
        raise ValueError(f"blank_id must be one of the {classes} classes, got {blank_id}")
    check.in_range(labels=Classes(classes, blank_id, "label_paddings"))
    out = Output((batch,), mesh_axes(logits)[:1], dtype=wide_dtype(logits.dtype))
    return _CTC(logits, logit_paddings, labels, label_paddings, blank_id=blank_id, out=out)
