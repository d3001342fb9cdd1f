"""libnd4j's three generations of LSTM, around one cell."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Data
from jaxops.libnd4j._composite import Composite, flagged
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.elementwise import activations
from jaxops.libnd4j.elementwise.arithmetic import clip
from jaxops.libnd4j.layers._unroll import in_use, unroll
from jaxops.ops.activation import softplus

Activation = Callable[[Array], Array]

# By libnd4j's number: the name, the function, and how many targs it takes.
_ACTIVATIONS: tuple[tuple[str, Callable[..., Array], int], ...] = (
    ("tanh", jnp.tanh, 0),
    ("relu", activations.relu, 0),
    ("sigmoid", jax.nn.sigmoid, 0),
    ("alpha * x + beta", lambda x, alpha, beta: alpha * x + beta, 2),
    ("lrelu", activations.leaky, 1),
    ("thresholdedrelu", activations.thresholded, 1),
    ("alpha * tanh(beta * x)", lambda x, alpha, beta: alpha * jnp.tanh(beta * x), 2),
    ("hardsigmoid", activations.hard_sigmoid, 0),
    ("elu", activations.elu, 1),
    ("softsign", activations.softsign, 0),
    ("softplus", softplus, 0),
)
# Where time and the batch lie, by the number of the format.
_LAYER_FORMATS = "time batch inputs", "batch time inputs", "batch inputs time", "time batch inputs"
_BLOCK_FORMATS = "time batch inputs", "batch inputs time", "batch time inputs"


class _Step(NamedTuple):
    """All that a cell works out, in the order of the block ops' outputs."""

    input_gate: Array
    c: Array
    forget_gate: Array
    output_gate: Array
    candidate: Array
    squashed: Array
    h: Array


def _clipped(x: Array, bound: float) -> Array:
    return clip(x, -bound, bound) if bound > 0 else x


class _Cell(NamedTuple):
    bound: float
    forget_bias: float = 0.0
    gate: Activation = jax.nn.sigmoid
    cell: Activation = jnp.tanh
    out: Activation = jnp.tanh

    def __call__(self, sums: list[Array], c: Data, peepholes: Data | None) -> _Step:
        """`sums` are what reaches the input gate, the forget gate, the candidate and the output gate."""

        def gate(which: int, total: Array, c: Data) -> Array:
            return self.gate(total if peepholes is None else total + c * peepholes.reshape(3, c.shape[-1])[which])

        i, f, candidate = gate(0, sums[0], c), gate(1, sums[1] + self.forget_bias, c), self.cell(sums[2])
        c = _clipped(f * c + i * candidate, self.bound)
        o = gate(2, sums[3], c)
        return _Step(i, c, f, o, candidate, self.out(c), o * self.out(c))


def _chosen_cell(call: Call, start: int) -> _Cell:
    """iargs number three activations, and after the clip targs hold the parameters of those that have any."""
    positions = itertools.count(1)

    def activation(position: int, name: str) -> Activation:
        _, function, count = _ACTIVATIONS[call.choice(position, name, len(_ACTIVATIONS), None)]
        parameters = [call.targ(next(positions), f"{word} of {name}") for word in ("alpha", "beta")[:count]]
        return lambda x: function(x, *parameters)

    bound = call.targ(0, "the clip")
    call.require(bound >= 0, "targs[0], the clip, must be 0 or more", bound)
    return _Cell(bound, 0.0, *itertools.starmap(activation, enumerate(("gateAct", "cellAct", "outAct"), start)))


def _advance(cell: _Cell, weights: dict[str, Data], projected: Data, h: Data, c: Data) -> _Step:
    return cell(jnp.split(projected + h @ weights["wr"] + weights.get("bias", 0), 4, -1), c, weights.get("peepholes"))


_WEIGHTS = {"wr": "units 4*units", "wx": "inputs 4*units", "bias": "4*units", "peepholes": "3*units"}


def _layer_cell(call: Call) -> list[Array]:
    call.require(call["x"].ndim in (1, 2), "x must have shape ([batch], inputs)", call["x"].shape)
    call.sizes(x="... inputs", **_WEIGHTS, h="... units", c="... units")
    step = _advance(_chosen_cell(call, 0), call.inputs, call["x"] @ call["wx"], call["h"], call["c"])
    return [step.h] if call.is_bp else [step.h, step.c]


def _time_major(x: Data, pattern: str) -> Array:
    return jnp.moveaxis(x, [pattern.split().index(axis) for axis in ("time", "batch")], (0, 1))


def _laid_out(y: Array, pattern: str) -> Array:
    return jnp.moveaxis(y, (0, 1), [pattern.split().index(axis) for axis in ("time", "batch")])


def _layer(call: Call) -> Iterator[Array]:
    form, direction = call.choice(0, "the format", 4, None), call.choice(1, "the direction", 5, None)
    call.require((form == 3) == (direction == 4), "format 3 and direction 4 must go together", call.iargs[:2])
    call.require(any(call.bargs[5:8]), "bargs[5:8] must choose an output", call.bargs)
    cell, both, pattern = _chosen_cell(call, 2), direction > 1, _LAYER_FORMATS[form]
    shapes = {name: "2 " * both + of for name, of in (_WEIGHTS | dict.fromkeys(("h0", "c0"), "batch units")).items()}
    sizes = call.sizes(x=pattern, **shapes)
    x, used = _time_major(call["x"], pattern), in_use(call, sizes["time"], sizes["batch"])

    def run(which: Any, used: Array, reverse: bool) -> list[Array]:
        given = {name: call[name][which] for name in shapes if name in call}
        start = [given.get(name, jnp.zeros((sizes["batch"], sizes["units"]), x.dtype)) for name in ("h0", "c0")]

        def step(state: list[Any], projected: Array) -> tuple[list[Any], Array]:
            new = _advance(cell, given, projected, *state)
            return [new.h, new.c], new.h

        last, every = unroll(step, start, x, given["wx"], used, reverse)
        return [every, *(jnp.where(used.any(0), state, 0) for state in last)]

    if both:
        every, *last = map(jnp.stack, zip(run(0, used, False), run(1, used, True), strict=True))
        every = (every.sum(0), jnp.concatenate(every, -1), every.swapaxes(0, 1))[direction - 2]
    else:  # on its own, the backward direction takes the last steps of each sequence
        every, *last = run(..., used[::-1] if direction else used, bool(direction))
    return itertools.compress([_laid_out(every, pattern), *last], call.bargs[5:8])


def _projected(call: Call, sequence: bool) -> tuple[Array, Array]:
    peep, project = call.choice(0, "usePeepholes", default=None), call.choice(1, "useProjection", default=None)
    cell, bound = _Cell(call.targ(0, "cellClip"), call.targ(2, "forgetBias")), abs(call.targ(1, "projectionClip"))
    width = "projected" if project else "units"
    call.sizes(
        x="time " * sequence + "batch inputs",
        c="batch units",
        h=f"batch {width}",
        wx="inputs 4*units",
        wh=f"{width} 4*units",
        peepholes="3*units",
        projection="units projected",
        bias="4*units",
    )
    weights = {"wr": call["wh"], "bias": call["bias"]} | ({"peepholes": call["peepholes"]} if peep else {})

    def step(state: tuple[Any, Any], projected: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        new = _advance(cell, weights, projected, *state)
        state = _clipped(new.h @ call["projection"], bound) if project else new.h, new.c
        return state, state

    arguments = (call["h"], call["c"]), jnp.matmul(call["x"], call["wx"])
    return (lax.scan(step, *arguments) if sequence else step(*arguments))[1]


def _block(call: Call, sequence: bool) -> list[Array]:
    pattern = _BLOCK_FORMATS[call.choice(1, "the format", 3, None)] if sequence else "batch inputs"
    names = "peephole_i", "peephole_f", "peephole_o"
    sizes = call.sizes(x=pattern, c="batch units", y="batch units", w="inputs+units 4*units", bias="4*units")
    call.sizes(sizes, **dict.fromkeys(names, "units"))
    peepholes = jnp.stack([call[name] for name in names]) if call.choice(0, "usePeepholes", default=None) else None
    cell = _Cell(call.targ(1, "the clip"), call.targ(0, "forgetBias"))

    def step(state: tuple[Any, Any], x: Data) -> tuple[tuple[Array, Array], _Step]:
        i, candidate, f, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ call["w"] + call["bias"], 4, -1)
        new = cell([i, f, candidate, o], state[1], peepholes)
        return (new.h, new.c), new

    if not sequence:
        return list(step((call["y"], call["c"]), call["x"])[1])
    return [_laid_out(y, pattern) for y in lax.scan(step, (call["y"], call["c"]), _time_major(call["x"], pattern))[1]]


_ACTS = f"gateAct, cellAct, outAct ({', '.join(f'{i} {row[0]}' for i, row in enumerate(_ACTIVATIONS))})"
_TARGS = "targs: clip (0 for none), [each alpha and beta in use]"
_LAYER = "x, wx, wr, [bias], [lengths], [h0], [c0], [peepholes]"
_OPTIONAL = "bias", "lengths", "h0", "c0", "peepholes"
_PROJECTED = (
    "x, h, c, wx, wh, peepholes, projection, bias",
    "iargs: usePeepholes, useProjection; targs: cellClip, projectionClip, forgetBias",
)
_BLOCK = "x, c, y, w, peephole_i, peephole_f, peephole_o, bias"
_GATES = "the input gate, c, the forget and output gates, the candidate, tanh(c) and y"

ENTRIES = (
    *Composite(
        "lstmLayer",
        "Run an LSTM in one direction or both, and return those chosen of every h, the last h and the last c.\n"
        "wx is (inputs, 4 units) and wr (units, 4 units), in the order input, forget, candidate, output;\n"
        "the peepholes go input, forget, output. With both directions, all but x and lengths have a first\n"
        "axis of 2. An unused step gives 0, and so does a length of 0. Direction 1 takes the last steps of\n"
        "a sequence, and the others the first.",
        lambda call: list(_layer(call)),
        _LAYER,
        "iargs: format (0 time, batch, inputs; 1 batch first; 2 time last; 3 as 0, for direction 4), "
        f"direction (0 forward, 1 backward; both: 2 summed, 3 joined, 4 stacked), {_ACTS}; {_TARGS}; "
        "bargs: whether each optional input is given, then whether each output is wanted",
        floats=True,
        discrete=("lengths",),
        arrange=flagged(*_OPTIONAL),
    ).with_vjp(
        f"{_LAYER}, [grad_all], [grad_h], [grad_c]",
        of=("x", "wx", "wr", *_OPTIONAL),
        arrange=flagged(*_OPTIONAL, "grad_all", "grad_h", "grad_c"),
    ),
    *Composite(
        "lstmLayerCell",
        "Return h and c after one step of lstmLayer.",
        _layer_cell,
        "x, wx, wr, [bias], h, c, [peepholes]",
        f"iargs: {_ACTS}; {_TARGS}; bargs: hasBias, hasPeepholes",
        floats=True,
        arrange=flagged("bias", "peepholes"),
    ).with_vjp("x, wx, wr, [bias], h, c, [peepholes], grad_h", name="lstmLayerCellBp"),
    Composite(
        "lstmCell",
        "Return h and c after one step of an LSTM with peepholes and a projection.\n"
        "The columns of wx and wh go input, forget, candidate, output; the projection is (units, projected).",
        lambda call: _projected(call, sequence=False),
        *_PROJECTED,
        floats=True,
    ),
    Composite(
        "lstm",
        "Return h and c after every step of lstmCell over (time, batch, inputs).",
        lambda call: _projected(call, sequence=True),
        *_PROJECTED,
        floats=True,
    ),
    Composite(
        "lstmBlockCell",
        f"Return {_GATES} of one step.\nw is (inputs + units, 4 units), in the order input, candidate, forget, output.",
        lambda call: _block(call, sequence=False),
        _BLOCK,
        "iargs: usePeepholes; targs: forgetBias, clip",
        floats=True,
    ),
    Composite(
        "lstmBlock",
        f"Return {_GATES} of every step of lstmBlockCell.",
        lambda call: _block(call, sequence=True),
        f"unused, {_BLOCK}",
        "iargs: usePeepholes, format (0 time, batch, inputs; 1 time last; 2 batch first); targs: forgetBias, clip",
        floats=True,
        discrete=("unused",),
    ),
)
