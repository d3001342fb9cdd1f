"""Losses. Their gradient ops are named `_grad`, take no upstream gradient, and differentiate the sum."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops._core.dtypes import INTEGER
from jaxops.libnd4j._composite import Composite, Decoder
from jaxops.libnd4j._entry import Call, Entry
from jaxops.libnd4j.elementwise.activations import relu
from jaxops.libnd4j.elementwise.arithmetic import is_scalar
from jaxops.ops import ctc
from jaxops.ops.activation import softplus
from jaxops.ops.loss import cross_entropy, sigmoid_cross_entropy
from jaxops.ops.magnitude import reduce_variance

_MODE = "iargs: mode (0 each, 1 sum, 2 over the weights' sum, 3 over the count of those that are not 0)"


def _reduced(call: Call, losses: Data, weights: Data) -> Data:
    mode = call.choice(0, "the mode", 4, default=None)
    if is_scalar(weights):
        weights = weights.reshape(())
    else:
        call.require(weights.ndim == losses.ndim, f"weights must be a scalar or of rank {losses.ndim}", weights.shape)
        check.broadcasts("weights", weights, losses.shape)
    weights = jnp.broadcast_to(weights, losses.shape)
    if mode < 2:
        return (losses * weights).sum() if mode else losses * weights
    divisor = weights.sum() if mode == 2 else (weights != 0).sum(dtype=losses.dtype)
    return jnp.where(divisor == 0, 0, (losses * (weights / jnp.where(divisor == 0, 1, divisor))).sum())


def _huber(call: Call, p: Data, labels: Data) -> Array:
    delta, d = call.targ(0, "delta"), jnp.subtract(p, labels)
    call.require(delta >= 0, "targs[0], delta, must be 0 or more", delta)
    far = abs(d) > delta
    return jnp.where(far, delta * (jnp.where(far, abs(d), 0) - delta / 2), jnp.where(far, 0, d) ** 2 / 2)


def _log_loss(call: Call, p: Data, labels: Data) -> Data:
    def term(share: Data, chance: Data) -> Data:
        return share * jnp.log(jnp.where((share == 0) & (chance == 0), 1, chance))

    epsilon = call.targ(0, "epsilon")
    return -term(labels, p + epsilon) - term(1 - labels, 1 - p + epsilon)


def _poisson(call: Call, p: Data, labels: Data) -> Array:
    losses = jnp.exp(p) - labels * p
    if not call.choice(1, "full"):
        return losses
    counts = jnp.where(labels == 0, 1, labels)
    return losses + jnp.where(labels == 0, 0, counts * jnp.log(counts) - counts + jnp.log(2 * math.pi * counts) / 2)


def _smoothed(call: Call, labels: Data, classes: int) -> Data:
    smoothing = call.targ(0, "the label smoothing")
    return labels * (1 - smoothing) + smoothing / classes


def _softmax(call: Call, p: Data, labels: Data) -> Array:
    classes = check.classes("predictions", p, -1)
    smoothing = call.targ(0, "the label smoothing")
    if 0 <= smoothing <= 1:
        losses = cross_entropy(p, labels, label_smoothing=smoothing)
    else:  # libnd4j takes any number
        losses = cross_entropy(p, _smoothed(call, labels, classes))
    return losses[:, None] if p.ndim == 2 else losses


def _cosine(call: Call, p: Data, labels: Data) -> Array:
    axis = check.axis(call.iarg(1, "the axis"), p.shape)
    return 1 - jnp.sum(p * labels, axis, keepdims=True)


def _pairwise(call: Call, p: Data, labels: Data) -> Array:
    """The mean of the squared differences between pairs is twice the unbiased variance."""
    check.rank("predictions", p, 1)
    return 4 * reduce_variance(p - labels, tuple(range(1, p.ndim)), keepdims=True, ddof=int(math.prod(p.shape[1:]) > 1))


def _weighted(
    name: str, value: str, loss: Callable[[Call, Data, Data], Data], arguments: str = "", *, column: bool = False
) -> tuple[Composite, ...]:
    """`column` says that the losses of a matrix are a column, for which the weights may be a vector."""

    def decode(call: Call) -> Data:
        p, weights, labels = call["predictions"], call["weights"], call["labels"]
        check.shape("labels", labels, p.shape, "that of predictions")
        if column and (p.ndim, weights.ndim) == (2, 1):
            weights = weights[:, None]
        return _reduced(call, loss(call, p, labels), weights)

    about = f"Return the weighted loss {value}, of predictions p and labels l."
    return _with_grad(name, about, decode, "predictions, weights, labels", _MODE + arguments)


def _with_grad(
    name: str, about: str, decode: Decoder, inputs: str, arguments: str = "", **fields: Any
) -> tuple[Composite, ...]:
    forward = Composite(name, about, decode, inputs, arguments, floats=True, **fields)
    return forward.with_vjp(inputs, name=f"{name}_grad")


def _with_logits(call: Call) -> Array:
    logits, labels = call["logits"], call["labels"]
    check.shape("labels", labels, logits.shape, "that of logits")
    axis = check.axis(call.iarg(0, "the axis", -1), logits.shape)
    return cross_entropy(jnp.moveaxis(logits, axis, -1), jnp.moveaxis(labels, axis, -1))


def _sparse(call: Call) -> Array:
    return cross_entropy(call["logits"], call.indices("labels", call.sizes(logits="... k", labels="...")["k"]))


def _weighted_positives(call: Call) -> Array:
    targets, logits = call["targets"], call["logits"]
    check.shape("targets", targets, logits.shape, "that of logits")
    per_class = call["weight"].size != 1 and logits.ndim
    weight = call.flat("weight", logits.shape[-1]) if per_class else call.flat("weight", 1)[0]
    return (1 - targets) * softplus(logits) + weight * targets * softplus(-logits)


def _ctc_arguments(call: Call) -> tuple[Data, ...]:
    logits, labels = call["logits"], call["labels"]
    call.require(call.iargs, "iargs must hold the blank", call.iargs)

    def beyond(key: str, x: Data, of: str, rank: int) -> Array:
        call.require(x.ndim == rank, f"{of} must have rank {rank}", f"shape {x.shape}")
        INTEGER.check(key, call[key].dtype)
        check.shape(key, call[key], x.shape[:1], "one for each sequence")
        return jnp.arange(x.shape[1])[None] >= call[key][:, None]

    return logits, beyond("frame_counts", logits, "logits", 3), labels, beyond("label_lengths", labels, "labels", 2)


_CTC = "labels, logits, label_lengths, frame_counts"
_SMOOTHING = "; targs: label smoothing"

ENTRIES = (
    *_weighted("absolute_difference_loss", "abs(p - l)", lambda _, p, y: (p - y) * jnp.sign(p - y)),
    *_weighted("mean_sqerr_loss", "(p - l) ** 2", lambda _, p, y: jnp.square(p - y)),
    *_weighted("huber_loss", "(p - l) ** 2 / 2, continued straight beyond delta", _huber, "; targs: delta"),
    *_weighted("hinge_loss", "max(1 - (2 * l - 1) * p, 0)", lambda _, p, y: relu(1 - (2 * y - 1) * p)),
    *_weighted("log_loss", "-l * log(p + epsilon) - (1 - l) * log(1 - p + epsilon)", _log_loss, "; targs: epsilon"),
    *_weighted("log_poisson_loss", "exp(p) - l * p, plus Stirling's log(l!) if full", _poisson, ", [full = 0]"),
    *_weighted(
        "sigm_cross_entropy_loss",
        "softplus(p) - p * l",
        lambda call, p, y: sigmoid_cross_entropy(p, _smoothed(call, y, 2)),
        _SMOOTHING,
    ),
    *_weighted("softmax_cross_entropy_loss", "-sum(l * log_softmax(p), -1)", _softmax, _SMOOTHING, column=True),
    *_weighted("cosine_distance_loss", "1 - sum(p * l, axis)", _cosine, ", axis"),
    *_weighted("mean_pairwssqerr_loss", "4 * var(p - l, ddof=1) for each example", _pairwise),
    *_with_grad(
        "softmax_cross_entropy_loss_with_logits",
        "Return -sum(labels * log_softmax(logits)) over an axis.",
        _with_logits,
        "logits, labels",
        "iargs: [axis = last]",
    ),
    *_with_grad(
        "sparse_softmax_cross_entropy_loss_with_logits",
        "Return -log_softmax(logits) at each label, over the last axis.",
        _sparse,
        "labels, logits",
        discrete=("labels",),
    ),
    *Entry(
        "ctc_loss",
        ctc.ctc_loss,
        lambda call: call.run(*_ctc_arguments(call), blank_id=call.iargs[0]),
        _CTC,
        "iargs: blank",
        differences="The labels come first, and lengths stand in for the paddings.",
    ).with_bp(),
    Composite(
        "ctc_loss_grad",
        "Return the gradient of the sum of ctc_loss for logits.",
        lambda call: ctc.ctc_loss(*_ctc_arguments(call), blank_id=call.iargs[0]),
        _CTC,
        "iargs: blank",
        floats=True,
        discrete=("labels", "label_lengths", "frame_counts"),
        is_bp=True,
    ),
    Composite(
        "weighted_cross_entropy_with_logits",
        "Return the sigmoid cross-entropy, with a weight on the positive term: one, or one for each class.",
        _weighted_positives,
        "targets, logits, weight",
        floats=True,
    ),
    Composite("l2_loss", "Return sum(x ** 2) / 2.", lambda call: jnp.square(call["x"]).sum() / 2, "x", floats=True),
)
