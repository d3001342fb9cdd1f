"""Losses.

Classes come last, and each example has its own loss: nothing is averaged.
"""

from jax import Array

from jaxops._core import check
from jaxops._core.checking import Classes
from jaxops._core.convert import ArrayLike
from jaxops._core.dtypes import FLOAT, is_float
from jaxops._core.method import Method
from jaxops._core.op import op
from jaxops._core.roles import Labels, Mask, Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import loss as backward
from jaxops.forward import loss as forward
from jaxops.tangent import loss as tangent

_HARD = Method(
    forward.cross_entropy, backward.cross_entropy_bp, tangent=tangent.cross_entropy, residuals=forward.summary
)
_SOFT = Method(
    forward.soft_cross_entropy, backward.soft_cross_entropy_bp, argnums=(0, 1), residuals=forward.soft_summary
)
_SIGMOID = Method(forward.sigmoid_cross_entropy, backward.sigmoid_cross_entropy_bp, argnums=(0, 1))


@op(logits=Values(FLOAT), labels=Labels(), where=Mask())
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    where: ArrayLike | None = None,
    check_indices: bool = False,
) -> Array:
    """Return the cross-entropy of the softmax of each row of `logits`, as Optax's `softmax_cross_entropy` functions do.

    A row whose label is padding or masked, or whose logits are all masked, has loss 0 and gradient 0, even if it holds
    NaN. To average, divide the sum by `jnp.maximum(count, 1)`, which is 0 and not NaN for a batch of padding.

    Args:
        logits: Floats of shape (..., classes). Half precision is computed in float32.
        labels: Integers of shape (...), of which a negative one is padding, and one of `classes` or more is a mistake
            that makes its row's loss and gradient NaN. Or floats with the shape of `logits`, the probabilities of the
            classes; one that is 0 adds nothing, even at a logit of -inf.
        label_smoothing: The share of the probability that is taken from the labels, and spread over the classes that
            are neither masked nor at a logit of -inf.
        where: Bools that broadcast to the shape of `logits`. A class where it is False is absent.
        check_indices: Whether a label of `classes` or more raises IndexError.

    Returns:
        An array of shape (...) in the dtype of `logits`.

    Gradient:
        Return the gradients of `logits` and `labels`, with None for integer labels.

        The first is `grad` times the softmax less the labels.

    Kinks:
        A row of logits that are all -inf has loss 0 and gradient 0. Otherwise a label at a logit of -inf has loss inf
        and a finite gradient. A probability has gradient 0 at such a logit.

    Examples:
        >>> cross_entropy([[1e8, 1e8], [20.0, 0.0], [float("nan"), 0.0]], [0, 0, -100])
        Array([6.931...e-01, 2.061...e-09, 0.0...e+00], dtype=float32)
        >>> cross_entropy_bp([3.0, 3.0], 0, 1.0)[0].tolist()
        [-0.5, 0.5]
    """
    classes = check.classes("logits", logits, -1)
    check.broadcasts("where", where, logits.shape)
    smoothing, out = (
        check.fraction("label_smoothing", label_smoothing),
        Output(logits.shape[:-1], mesh_axes(logits)[:-1]),
    )
    if is_float(labels):
        check.shape("labels", labels, logits.shape, "a probability for each logit, unless they are integers")
        return _SOFT(logits, labels, where, smoothing=smoothing, out=out)
    check.shape("labels", labels, out.shape, "a class for each row, unless they are floats")
    check.in_range(labels=Classes(classes))
    return _HARD(logits, labels, where, smoothing=smoothing, out=out)


@op(logits=Values(FLOAT), labels=Values())
def sigmoid_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """Return the cross-entropy of the sigmoid of each logit, as `optax.sigmoid_binary_cross_entropy` does.

    An infinite logit with the right label has loss 0, and small losses and gradients keep their digits.

    Args:
        logits: Floats. Half precision is computed in float32.
        labels: The probabilities of "yes", as floats, integers or bools that broadcast to the shape of `logits`.

    Returns:
        An array with the shape and dtype of `logits`.

    Gradient:
        Return the gradients of `logits` and of float `labels`.

        They are `grad * (sigmoid(logits) - labels)` and `-grad * logits`.

    Kinks:
        It is smooth at a logit of 0. At an infinite logit, the gradient of the label is 0.

    Examples:
        >>> sigmoid_cross_entropy([float("inf"), -20.0], [1, 0])
        Array([0.0...e+00, 2.061...e-09], dtype=float32)
        >>> sigmoid_cross_entropy_bp([0.0], [1.0], [1.0])[0].tolist()
        [-0.5]
    """
    check.broadcasts("labels", labels, logits.shape)
    return _SIGMOID(logits, labels, out=Output.like(logits))
