"""GRUs, simple recurrent units and plain RNNs."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from jaxops._core.convert import Data
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.layers._unroll import in_use, unroll
from jaxops.ops.scan import linear_recurrence


def _gru_cell(call: Call) -> list[Array]:
    sizes = call.sizes(x="batch inputs", h="batch units", bias="2*units", bias_c="units")
    call.sizes(sizes, w="inputs+units 2*units", wc="inputs+units units")
    x, h = call["x"], call["h"]
    reset, update = jnp.split(sigmoid(jnp.hstack([x, h]) @ call["w"] + call["bias"]), 2, -1)
    candidate = jnp.tanh(jnp.hstack([x, reset * h]) @ call["wc"] + call["bias_c"])
    return [reset, update, candidate, update * h + (1 - update) * candidate]


def _gru(call: Call) -> Array:
    call.sizes(x="time batch inputs", h0="batch units", wx="inputs 3*units", wh="units 3*units", bias="3*units")

    def step(h: Data, projected: Array) -> tuple[Array, Array]:
        (xr, xz, xc), (hr, hz, hc) = jnp.split(projected, 3, -1), jnp.split(h @ call["wh"], 3, -1)
        update = sigmoid(xz + hz)
        h = update * h + (1 - update) * jnp.tanh(xc + sigmoid(xr + hr) * hc)
        return h, h

    return lax.scan(step, call["h0"], jnp.matmul(call["x"], call["wx"]) + call["bias"])[1]


def _simple_units(
    x: Data, sums: Sequence[Array], bias: Data, c0: Data, mask: Data | int = 1, reverse: bool = False
) -> tuple[Array, Array, Array]:
    """Every h, every c and the last c, along the first axis. `sums` reach the candidate and the two gates."""
    forget, reset = sigmoid(sums[1] + bias[0]), sigmoid(sums[2] + bias[1])
    c = linear_recurrence(forget, (1 - forget) * sums[0], initial=c0, reverse=reverse)
    last = c[0 if reverse else -1] if len(c) else jnp.asarray(c0)
    return reset * jnp.tanh(c) * mask + (1 - reset) * x, c, last


def _sru_cell(call: Call) -> list[Array]:
    units = call.sizes(x="batch units", c="batch units", w="units 3*units")["units"]
    x, bias = call["x"][None], call.flat("bias", 2 * units).reshape(2, units)
    h, _, c = _simple_units(x, jnp.split(x @ call["w"], 3, -1), bias, call["c"])
    return [h[0], c]


def _sru(call: Call) -> list[Array]:
    pattern, state = "batch units time", "batch units"
    units = call.sizes(x=pattern, w="3*units units", c0=state, mask=state, c=pattern)["units"]
    x, bias = jnp.moveaxis(call["x"], -1, 0) * call.inputs.get("mask", 1), call.flat("bias", 2 * units)
    h, c, last = _simple_units(x, jnp.split(x @ call["w"].T, 3, -1), bias.reshape(2, units), call["c0"])
    return [last, jnp.moveaxis(h, 0, -1)] if call.is_bp else [jnp.moveaxis(y, 0, -1) for y in (h, c)]


def _sru_both_ways(call: Call) -> list[Array]:
    pattern, state = "time batch 2*units", "batch 2*units"
    units = call.sizes(x=pattern, w="2*units 6*units", c0=state, mask=state, c=pattern)["units"]
    bias = call.flat("bias", 4 * units).reshape(2, 2 * units)
    mask = call.inputs.get("mask", jnp.ones_like(call["c0"]))
    x = call["x"] * mask
    sums = jnp.moveaxis((x @ call["w"]).reshape(*x.shape, 3), -1, 0)
    forward, backward = (
        _simple_units(x[half], list(sums[half]), bias[half], call["c0"][half], mask[half], reverse)
        for reverse, half in ((False, (..., slice(units))), (True, (..., slice(units, None))))
    )
    h, c, last = (jnp.concatenate(halves, -1) for halves in zip(forward, backward, strict=True))
    return [last, h] if call.is_bp else [h, c]


def _rnn(call: Call, suffixes: Sequence[str], static: bool) -> list[Array]:
    """A direction for each suffix of the inputs' names, of which the second runs backward."""
    time_major = static or call.choice(0, "timeMajor")
    sizes = call.sizes(x="time batch inputs" if time_major else "batch time inputs")
    x, used = call["x"] if time_major else call["x"].swapaxes(0, 1), in_use(call, sizes["time"], sizes["batch"])
    shapes = {"wx": "inputs units", "wh": "units units", "bias": "2*units", "h0": "batch units"}

    def run(suffix: str, reverse: bool) -> tuple[Data, Array]:
        units = call.sizes(sizes, **{name + suffix: pattern for name, pattern in shapes.items()})["units"]
        wx, wh, bias = (call[name + suffix] for name in ("wx", "wh", "bias"))

        def step(h: Data, projected: Array) -> tuple[Data, Array]:
            h = jnp.tanh(projected + h @ wh + bias[:units] + bias[units:])
            return h, h

        h0 = call.inputs.get(f"h0{suffix}", jnp.zeros((sizes["batch"], units), x.dtype))
        last, every = unroll(step, h0, x, wx, used, reverse)
        return last, every if time_major else every.swapaxes(0, 1)

    last, every = zip(*map(run, suffixes, (False, True)), strict=True)
    return [jnp.concatenate(every, -1), *last] if static else [*every, *last]


def _lone_lengths(slots: list[str], arrays: Sequence[Data], _: Sequence[bool]) -> list[str]:
    """One optional input is the lengths, unless there is one direction and it has rank 2."""
    others = [slot for slot in slots if not slot.startswith("[h0")]
    return others if len(arrays) == len(others) and (arrays[-1].ndim != 2 or "[h0]" not in slots) else slots


def _rnn_row(kind: str, both: bool) -> Composite:
    static, suffixes = kind == "static", ("_forward", "_backward") if both else ("",)
    weights = [f"{name}{suffix}" for suffix in suffixes for name in ("wx", "wh", "bias")]
    outputs = f"every h, {'joined' if static else 'for each'}, and the two last" if both else "every h, and the last"
    return Composite(
        f"{kind}_{'bidirectional_' * both}rnn",
        f"Run a tanh RNN{' in both directions' * both}, adding both halves of the bias, and return {outputs}.",
        functools.partial(_rnn, suffixes=suffixes, static=static),
        ", ".join(["x", *weights, *(f"[h0{suffix}]" for suffix in suffixes), "[lengths]"]),
        "" if static else "iargs: [timeMajor = 0]",
        floats=True,
        discrete=("lengths",),
        arrange=_lone_lengths,
    )


ENTRIES = (
    *Composite(
        "gruCell",
        "Return the reset and update gates, the candidate and the new h.\n"
        "w is (inputs + units, 2 units), and wc (inputs + units, units). The reset comes before the product with wc.",
        _gru_cell,
        "x, h, w, wc, bias, bias_c",
        floats=True,
    ).with_vjp("x, h, w, wc, bias, bias_c, grad_reset, grad_update, grad_candidate, grad_h"),
    *Composite(
        "gru",
        "Return every h of a GRU over (time, batch, inputs).\n"
        "The columns of wx and wh go reset, update, candidate. The reset comes after the product with wh.",
        _gru,
        "x, h0, wx, wh, bias",
        floats=True,
    ).with_vjp(),
    Composite(
        "sruCell",
        "Return h and c after one step of an SRU.\n"
        "w is (units, 3 units): candidate, forget, reset; the bias is forget, reset.",
        _sru_cell,
        "x, c, w, bias",
        floats=True,
    ),
    *(
        entry
        for name, about, decode in (
            (
                "sru",
                "Return every h and c of an SRU over (batch, units, time).\n"
                "w is the transpose of sruCell's. The mask multiplies x.",
                _sru,
            ),
            (
                "sru_bi",
                "Return every h and c of an SRU over (time, batch, units), half of them backward.\n"
                "w interleaves the candidate, forget and reset of each unit. The mask multiplies x and tanh(c).",
                _sru_both_ways,
            ),
        )
        for entry in Composite(name, about, decode, "x, w, bias, c0, [mask]", floats=True).with_vjp(
            "x, w, bias, c0, c, grad_last_c, grad_h, [mask]", of=("x", "w", "bias", "c0")
        )
    ),
    *(_rnn_row(kind, both) for kind in ("static", "dynamic") for both in (False, True)),
)
