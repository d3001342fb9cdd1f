"""Turns the end of a trail into an `Origin`."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core import source, walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._origin import remedies, rules
from jaxops.gradcheck._origin.elements import Place, as_number
from jaxops.gradcheck._origin.follow import End, Hop, Trail
from jaxops.gradcheck._origin.report import Origin, number
from jaxops.gradcheck._origin.subject import Subject

NOT_REPEATED = (
    "No op inside this call makes it when the call is replayed. Either it needs the call to be compiled whole, or the "
    "function does not give the same result each time."
)
_FUSED = (
    "It appears only in compiled code, where XLA fuses ops and may skip a rounding. The operands shown may differ from "
    "those that the op used in their last bits."
)
_OPAQUE = dict.fromkeys(("pure_callback", "io_callback", "buffer_callback"), "a callback")
_OPAQUE |= dict.fromkeys(("get", "swap", "freeze"), "a jax.Ref") | {"ffi_call": "a foreign function"}


def origin_of(subject: Subject, end: Place | End, trail: Trail, reaches: str, notes: Sequence[str]) -> Origin:
    hop, turn, notes = trail.last, trail.turn, list(notes)
    kind = "argument" if isinstance(end, Place) else end.kind
    if kind == "call" or trail.is_fused:
        notes.append(NOT_REPEATED if kind == "call" else _FUSED)
    name, value = None, None
    if kind not in ("op", "call"):
        array = np.asarray(subject.arrays[end.position] if isinstance(end, Place) else end.array)
        value = array[end.element]
        if kind != "constant":
            name = subject.paths[end.position] if isinstance(end, Place) else subject.name_of(array)

    # An infinity that was put there on purpose is no fault. The op that makes NaN of it is.
    if kind == "constant" and hop is not None:
        notes.append(f"The {number(as_number(value))} is a constant, which enters at {_line(_calls(subject, hop))}.")
        hop, turn, value = turn or hop, None, None
    elif turn is not None and value == -np.inf and (kind == "array" or remedies.is_empty_softmax(turn)):
        notes.append(f"The -inf comes from {name}{list(end.element) or ''}.")
        hop, turn, value = turn, None, None
    if turn is not None:
        op = f"{_name(turn.step.equation)}({', '.join(map(number, turn.operands))})"
        notes.append(f"It becomes NaN at {_line(_calls(subject, turn))}, in {op}.")

    what: dict[str, Any]
    if value is not None:
        what = {"primitive": "argument" if name else "constant", "direction": "forward", "argument": name}
        element, remedy = end.element, remedies.ARGUMENT if name else None
    else:
        assert hop is not None
        what, element, value = _op(subject, hop), hop.element, hop.result
        if hop.reads_many:
            notes.insert(0, "The op reads many elements of an operand. The one shown is the largest in magnitude.")
        remedy = remedies.remedy_for(hop, trail, what["derivative_of"], what["within"], reaches.startswith("gradient"))
    what |= {"index": element, "value": as_number(value), "dtype": value.dtype.name}
    return Origin(**what, **_place(subject, hop), reaches=reaches, notes=tuple(notes), remedy=remedy)


def _op(subject: Subject, hop: Hop) -> dict[str, Any]:
    calls = _calls(subject, hop)
    is_backward, primal = _derivative(subject, _outside_ops(calls))
    return {
        "primitive": _name(hop.step.equation),
        "direction": "backward" if is_backward else "forward",
        "derivative_of": None if primal is None else _name(primal),
        "within": _within(calls, primal),
        "operands": hop.operands,
    }


def _place(subject: Subject, hop: Hop | None) -> dict[str, Any]:
    if hop is None:
        return {"source": subject.defined}
    lines, around = source.lines_of(_calls(subject, hop)) or [subject.defined], hop.scope.calls
    # The loops over tiles inside an op are none of the user's.
    loops = [(depth, i) for depth, i in hop.scope.iterations if depth <= len(_outside_ops(around))]
    return {
        "source": lines[0],
        "library": lines[1] if len(lines) > 1 else None,
        "iterations": tuple(i for _, i in loops),
        "loops": tuple(_line(around[:depth]) for depth, _ in loops),
    }


def _calls(subject: Subject, hop: Hop) -> list[Equation]:
    """A step's equation, after all that hold it."""
    return list(subject.rules.with_calls(hop.scope.calls + hop.step.calls))


def _line(calls: Sequence[Equation]) -> str:
    return (source.lines_of(calls) or ["an unknown line"])[0]


def _outside_ops(calls: Sequence[Equation]) -> Sequence[Equation]:
    """The calls up to the first jaxops op, and with it."""
    return calls[: next((i + 1 for i, x in enumerate(calls) if x.primitive.name == "jaxops"), None)]


def _name(equation: Equation) -> str:
    if equation.primitive.name == "jaxops":
        return f"jaxops.{equation.params['sealed'].name}"
    if equation.primitive.name in rules.CALLS:
        return walk.opened(walk.callee(equation))[0].debug_info.func_name.lstrip("_")
    return equation.primitive.name


def _within(calls: Sequence[Equation], primal: Equation | None) -> str | None:
    """The jaxops op around a step, or the kernel, or the user's custom rule, or the outermost function of JAX's."""
    if (op := _outside_ops(calls)[-1]).primitive.name == "jaxops":
        return None if op is calls[-1] else _name(op)
    if op.primitive.name == "pallas_call":
        return f"the kernel {op.params['jaxpr'].debug_info.func_src_info}, which cannot be looked into"
    if (opaque := _OPAQUE.get(op.primitive.name)) is not None:
        return f"{opaque}, which cannot be looked into"
    customs = [x for x in (*calls, primal) if x is not None and x.primitive.name in rules.CALLS]
    if own := [x for x in customs if not rules.function_file(x).startswith((source.JAX, source.JAXOPS))]:
        site = _line(calls[: next((i + 1 for i, x in enumerate(calls) if x is own[-1]), None)])
        return f"the {own[-1].primitive.name.removesuffix('_call')} {_name(own[-1])}, which is called at {site}"
    for equation in calls:
        if source.is_of_jax(equation):
            return f"JAX's {equation.params['name'].lstrip('_')}"
        frames = source.own_frames(equation)
        ofjax = frames[: next((i for i, x in enumerate(frames) if not x.file_name.startswith(source.JAX)), None)]
        if named := [x for x in ofjax if {"nn", "scipy"} & set(Path(x.file_name).parts[-3:-1])]:
            return f"JAX's {named[-1].function_name.lstrip('_')}"
    return next((f"JAX's {_name(x)}" for x in customs if rules.function_file(x).startswith(source.JAX)), None)


def _derivative(subject: Subject, calls: Sequence[Equation]) -> tuple[bool, Equation | None]:
    """Whether the last of `calls` is part of a derivative, and of which equation's.

    JAX computes some factors of a derivative early, beside the value. So a step is forward only if the value needs it,
    or needs the step that a checkpoint repeats in it.
    """
    equation, names = calls[-1], "/".join(str(x.source_info.name_stack) for x in calls)
    is_transposed = "transpose(" in names.rpartition("rematted_computation")[2]
    primals = _written_with(equation, subject.value)
    needed = _written_with(equation, walk.pruned(subject.step, range(len(subject.value.out_avals))))
    if not is_transposed and _signature(equation) in map(_signature, primals + needed):
        return False, None
    if equation.primitive.name == "jaxops":
        return True, None
    # One call of `jax.numpy` may be several equations. Those that have singular points matter.
    likely = [x for x in primals if x.primitive.name in rules.CALLS]
    likely = likely or [x for x in primals if x.primitive.name in remedies.SINGULAR] or primals
    return True, likely[0] if len({x.primitive.name for x in likely}) == 1 else None


def _written_with(equation: Equation, trace: Trace) -> list[Equation]:
    """The equations of a jaxpr that the same call in the source made."""
    return [x for x in _equations(trace, set()) if x.source_info.traceback == equation.source_info.traceback]


def _equations(trace: Trace, seen: set[int]) -> Iterator[Equation]:
    jaxpr = walk.opened(trace)[0]
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        for equation in jaxpr.eqns:
            yield equation
            for inner in walk.traces_in(tuple(equation.params.values())):
                yield from _equations(inner, seen)


def _signature(equation: Equation) -> Hashable:
    """Enough to tell `x**y` from the `x**(y - 1)` in its derivative."""
    literals = tuple(str(getattr(atom, "val", None)) for atom in equation.invars)
    return _name(equation), equation.params.get("y"), literals if equation.primitive.name in ("pow", "div") else ()
