"""Turns the end of a trail into an `Origin`."""

import cmath
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxops._core import source, walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._origin import remedies
from jaxops.gradcheck._origin.elements import Place, as_number
from jaxops.gradcheck._origin.follow import End, Hop, Trail
from jaxops.gradcheck._origin.report import Origin, number
from jaxops.gradcheck._origin.subject import Subject

_RULES = ("custom_jvp_call", "custom_vjp_call")
_COMPILED_ONLY = "It appears only in compiled code, where XLA fuses ops and may skip a rounding"


def origin_of(subject: Subject, end: Place | End, trail: Trail, reaches: str, notes: Sequence[str]) -> Origin:
    hop, turn, notes = trail.last, trail.turn, list(notes)
    if trail.is_fused:
        notes.append(f"{_COMPILED_ONLY}. The operands shown are rounded, and may differ from those that it used.")
    if isinstance(end, Place):
        name, array = subject.paths[end.position], np.asarray(subject.arrays[end.position])
    elif end.kind == "array":
        name, array = subject.name_of(np.asarray(end.array)), np.asarray(end.array)
    else:
        name, array = None, None

    # An infinity that was put there on purpose is no fault. The op that makes NaN of it is.
    is_mask = array is not None and array[end.element] == -np.inf
    if isinstance(end, End) and end.kind == "constant" and hop is not None:
        notes.append(f"The {number(_held(hop))} is a constant, which enters at {_line(hop.calls)}.")
        hop, turn = turn or hop, None
    elif turn is not None and is_mask and (isinstance(end, End) or remedies.is_empty_softmax(turn)):
        notes.append(f"The -inf comes from {name}{list(end.element) or ''}.")
        hop, turn, array = turn, None, None
    if turn is not None:
        operands = ", ".join(map(number, turn.operands))
        notes.append(f"It becomes NaN at {_line(turn.calls)}, in {_name(turn.step.equation)}({operands}).")

    if array is not None or hop is None:
        value = np.float32("nan") if array is None else array[end.element]
        return Origin(
            primitive="constant" if array is None else "argument",
            direction="forward",
            argument=name,
            index=end.element,
            value=as_number(value),
            dtype=value.dtype.name,
            reaches=reaches,
            notes=tuple(notes),
            remedy=remedies.ARGUMENT,
            **_place(hop),
        )
    if isinstance(end, End) and end.kind == "call":
        notes.append(f"{_COMPILED_ONLY}. No op inside this call makes it on its own.")
    is_backward, primal = _derivative(subject, hop)
    within = _within(hop, primal)
    derivative_of = None if primal is None else _name(primal)
    return Origin(
        primitive=_name(hop.step.equation),
        direction="backward" if is_backward else "forward",
        within=within,
        derivative_of=derivative_of,
        index=hop.element,
        value=as_number(hop.result),
        dtype=hop.result.dtype.name,
        operands=hop.operands,
        reaches=reaches,
        notes=tuple(notes),
        remedy=remedies.remedy_for(hop, trail, derivative_of, within, reaches.startswith("gradient")),
        **_place(hop),
    )


def _held(hop: Hop) -> Any:
    return next((x for x in hop.operands if x is not None and not cmath.isfinite(x)), as_number(hop.result))


def _place(hop: Hop | None) -> dict[str, Any]:
    if hop is None:
        return {"source": "unknown"}
    calls = hop.calls
    lines = source.lines_of(calls) or ["unknown"]
    # The loops over tiles inside an op are none of the user's.
    loops = [(depth, i) for depth, i in hop.scope.iterations if depth <= len(_outside_ops(calls))]
    return {
        "source": lines[0],
        "library": lines[1] if len(lines) > 1 else None,
        "iterations": tuple(i for _, i in loops),
        "loops": tuple(_line(calls[:depth]) for depth, _ in loops),
    }


def _line(calls: Sequence[Equation]) -> str:
    return (source.lines_of(calls) or ["an unknown line"])[0]


def _outside_ops(calls: Sequence[Equation]) -> Sequence[Equation]:
    """The calls up to the first jaxops op, and with it."""
    return calls[: next((i + 1 for i, x in enumerate(calls) if x.primitive.name == "jaxops"), None)]


def _name(equation: Equation) -> str:
    if equation.primitive.name == "jaxops":
        return f"jaxops.{equation.params['sealed'].name}"
    if equation.primitive.name in _RULES:
        return walk.opened(walk.callee(equation))[0].debug_info.func_name
    return equation.primitive.name


def _within(hop: Hop, primal: Equation | None) -> str | None:
    """The outermost function around a step that the user did not write, or else the custom rule or the kernel."""
    calls = hop.calls
    if (op := _outside_ops(calls)[-1]).primitive.name == "jaxops":
        return None if op is calls[-1] else _name(op)
    for equation in calls:
        frames = source.own_frames(equation)
        outermost = next((i for i, x in enumerate(frames) if not x.file_name.startswith(source.JAX)), len(frames))
        for frame in reversed(frames[:outermost]):
            if any(folder in frame.file_name for folder in ("/nn/", "/scipy/")):
                return f"JAX's {frame.function_name}"
        if source.is_of_jax(equation):
            return f"JAX's {equation.params['name'].lstrip('_')}"
    if rule := next((x for x in (primal, *calls) if x is not None and x.primitive.name in _RULES), None):
        return f"the {rule.primitive.name.removesuffix('_call')} {_name(rule)}"
    return None


def _derivative(subject: Subject, hop: Hop) -> tuple[bool, Equation | None]:
    """Whether a step is part of a derivative, and of which equation's.

    JAX computes some factors of a derivative early, beside the value. So a step is forward only if the value needs it,
    or needs the step that a checkpoint repeats in it.
    """
    calls = _outside_ops(hop.calls)
    equation, names = calls[-1], "/".join(str(x.source_info.name_stack) for x in calls)
    is_transposed = "transpose(" in names.rpartition("rematted_computation")[2]
    primals = _written_with(equation, subject.value)
    needed = _written_with(equation, walk.pruned(subject.step, range(len(subject.value.out_avals))))
    if not is_transposed and _signature(equation) in map(_signature, primals + needed):
        return False, None
    rules = [x for x in primals if x.primitive.name in _RULES]
    # One call of `jax.numpy` may be several equations. Those that have singular points matter.
    likely = rules or [x for x in primals if x.primitive.name in remedies.SINGULAR] or primals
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
