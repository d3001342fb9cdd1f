"""Decoders of the activations, attention, the losses and the recurrence."""

import jax.numpy as jnp
from jax import Array

from jaxops._core import validate
from jaxops._core.dtypes import FLOAT, INTEGER, widen
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import activation, attention, ctc, head, loss, scan
from jaxops.ops.softmax import softmax


def _given(call: Call) -> list[validate.Data]:
    return [x for name, x in call.inputs.items() if name != "grad"]


def _plain(call: Call) -> list[Array]:
    return call.run(*_given(call))


def _gelu(call: Call) -> list[Array]:
    return call.run(call["x"], approximate=call.flag(0, default=True))


def _attention(call: Call) -> list[Array]:
    """libnd4j has the features before the places, and may have no axis of heads."""
    name, query = call.entry.name, call["query"]
    call.require(len(call.iargs) >= 2 - call.is_bp, "iargs must begin with the flags scale and withWeights", call.iargs)
    for key in call.inputs.keys() - {"mask"}:
        call.require(call[key].ndim == query.ndim in (3, 4), f"{key} must have query's rank, 3 or 4", call[key].shape)

    def ours(x: validate.Data) -> Array:
        return jnp.moveaxis(x if x.ndim == 4 else x[:, None], -1, 1)

    def theirs(x: Array) -> Array:
        return jnp.moveaxis(x, 1, -1) if query.ndim == 4 else x[:, :, 0].mT

    arrays, mask = [ours(call[key]) for key in ("query", "key", "value")], None
    if "mask" in call:
        validate.check_shape(name, "mask", call["mask"], arrays[1].shape[:2], "one for each key")
        mask = call["mask"][:, None, None].astype(bool)
    scale = max(query.shape[-2], 1) ** -0.5 if call.iargs[0] else 1.0
    results = call.run(*arrays, None, mask, grad=ours(call["grad"]) if call.is_bp else None, scale=scale)
    if call.is_bp or not call.iargs[1]:
        return [theirs(x) for x in results]
    scores = jnp.einsum("bqhf,bkhf->bhkq", *map(widen, arrays[:2])) * scale
    weights = softmax(scores, -2, None if mask is None else mask.mT).astype(results[0].dtype)
    return [theirs(results[0]), weights if query.ndim == 4 else weights[:, 0]]


def _flax_attention(call: Call) -> list[Array]:
    return call.run(call["query"], call["key"], call["value"], None, call.inputs.get("mask"))


def _cross_entropy(call: Call) -> list[Array]:
    return call.run(call["logits"], call["labels"], label_smoothing=sum(call.targs[:1]))


def _linear_cross_entropy(call: Call) -> list[Array]:
    arrays = call["x"], call["w"], call["labels"]
    return call.run(*arrays, bias=call.inputs.get("bias"), label_smoothing=sum(call.targs[:1]))


def _ctc_loss(call: Call) -> list[Array]:
    name, logits, labels = call.entry.name, call["logits"], call["labels"]
    call.require(call.iargs, "iargs must hold the blank", call.iargs)

    def beyond(key: str, x: validate.Data, of: str, rank: int) -> Array:
        call.require(x.ndim == rank, f"{of} must have rank {rank}", f"shape {x.shape}")
        validate.check_dtype(name, key, call[key].dtype, INTEGER)
        validate.check_shape(name, key, call[key], x.shape[:1], "one for each sequence")
        return jnp.arange(x.shape[1])[None] >= call[key][:, None]

    paddings = beyond("frame_counts", logits, "logits", 3), beyond("label_lengths", labels, "labels", 2)
    return call.run(logits, paddings[0], labels, paddings[1], blank_id=call.iargs[0])


def _linear_recurrence(call: Call) -> list[Array]:
    initial = call.inputs.get("initial")
    return call.run(call["a"], call["b"], initial=initial, axis=sum(call.iargs[:1]), reverse=call.flag(0))


_SMOOTHING = "targs: [label smoothing]"
_FORWARD = (
    Entry("gelu", activation.gelu, _gelu, "x", "bargs: [approximate = true]"),
    *(Entry(f.__name__, f, _plain, "x") for f in (activation.silu, activation.softplus, activation.log_sigmoid)),
    Entry("mish", activation.mish, _plain, "x"),
    Entry("flax_attention", attention.flax_attention, _flax_attention, "query, key, value, [mask]"),
    Entry("cross_entropy", loss.cross_entropy, _cross_entropy, "logits, labels", _SMOOTHING),
    Entry("sigmoid_cross_entropy", loss.sigmoid_cross_entropy, _plain, "logits, labels"),
    Entry("linear_cross_entropy", head.linear_cross_entropy, _linear_cross_entropy, "x, w, labels, [bias]", _SMOOTHING),
    Entry(
        "ctc_loss",
        ctc.ctc_loss,
        _ctc_loss,
        "labels, logits, label_lengths, frame_counts",
        "iargs: blank",
        differences="The labels come first, and lengths stand in for the paddings.",
    ),
    Entry(
        "linear_recurrence",
        scan.linear_recurrence,
        _linear_recurrence,
        "a, b, [initial]",
        "iargs: [axis]; bargs: [reverse]",
    ),
)

ENTRIES = (
    *(entry for forward in _FORWARD for entry in forward.with_bp()),
    *Entry(
        "dot_product_attention",
        attention.dot_product_attention,
        _attention,
        "query, key, value, [mask]",
        "iargs: scale, withWeights",
        dtypes=FLOAT,
        differences="The shapes are (batch, [heads], features, places), and the mask is (batch, keys).",
    ).with_bp("query, key, value, grad, [mask]"),
)
