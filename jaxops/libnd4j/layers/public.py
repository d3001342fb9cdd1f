"""Decoders of the public activations, losses and recurrence."""

from jax import Array

from jaxops._core import convert
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import activation, linear_loss, loss, scan


def _given(call: Call) -> list[convert.Data]:
    return [x for name, x in call.inputs.items() if name != "grad"]


def _plain(call: Call) -> list[Array]:
    return call.run(*_given(call))


def _gelu(call: Call) -> list[Array]:
    return call.run(call["x"], approximate=call.flag(0, default=True))


def _cross_entropy(call: Call) -> list[Array]:
    return call.run(call["logits"], call["labels"], label_smoothing=sum(call.targs[:1]))


def _linear_cross_entropy(call: Call) -> list[Array]:
    arrays = call["x"], call["w"], call["labels"]
    return call.run(*arrays, bias=call.inputs.get("bias"), label_smoothing=sum(call.targs[:1]))


def _linear_recurrence(call: Call) -> list[Array]:
    initial = call.inputs.get("initial")
    return call.run(call["a"], call["b"], initial=initial, axis=sum(call.iargs[:1]), reverse=call.flag(0))


_SMOOTHING = "targs: [label smoothing]"
_FORWARD = (
    Entry("gelu", activation.gelu, _gelu, "x", "bargs: [approximate = true]"),
    *(Entry(f.__name__, f, _plain, "x") for f in (activation.silu, activation.log_sigmoid, activation.mish)),
    Entry("cross_entropy", loss.cross_entropy, _cross_entropy, "logits, labels", _SMOOTHING),
    Entry("sigmoid_cross_entropy", loss.sigmoid_cross_entropy, _plain, "logits, labels"),
    Entry(
        "linear_cross_entropy",
        linear_loss.linear_cross_entropy,
        _linear_cross_entropy,
        "x, w, labels, [bias]",
        _SMOOTHING,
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
    *Entry("softplus", activation.softplus, _plain, "x").with_bp(synonyms=("SoftplusGrad",)),
)
