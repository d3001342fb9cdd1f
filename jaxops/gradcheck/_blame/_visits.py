"""Runs a model one equation at a time, and stops at each custom rule and `stop_gradient` that a derivative meets."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._blame._model import floats_in
from jaxops.gradcheck._blame._names import is_ours, kind_of
from jaxops.gradcheck._function import replicated
from jaxops.gradcheck._origin.loops import Loop

_STEPS = 2048  # iterations that are examined in a nest of loops; each takes milliseconds, and the others run compiled


class Place(NamedTuple):
    """The equations around one, the iteration of each loop among them, and how many more may be examined inside."""

    calls: tuple[Equation, ...] = ()
    iterations: tuple[int, ...] = ()
    steps: int = _STEPS


@dataclass(frozen=True, eq=False)
class Visit:
    """One call of a rule or of `stop_gradient`. The operands at `moving` depend on the leaves that are checked."""

    equation: Equation
    place: Place
    operands: Sequence[Any]
    moving: tuple[int, ...]

    @property
    def arrays(self) -> list[jax.Array]:
        return [replicated(self.operands[i]) for i in self.moving]

    @property
    def types(self) -> tuple[Any, ...]:
        """Those of the results that hold floats."""
        types: list[Any] = [variable.aval for variable in self.equation.outvars]
        return tuple(x for x in types if jnp.issubdtype(x.dtype, jnp.inexact) and x.size)


def as_function(
    equation: Equation, operands: Sequence[Any], moving: Sequence[int], *, with_rule: bool = True
) -> Callable[..., list[jax.Array]]:
    """A call, from the operands at `moving` to its floats. Without its rule, JAX differentiates its body."""

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(moving, arrays, strict=True))
        inputs = [_placed_like(given[i], x) if i in given else x for i, x in enumerate(operands)]
        if with_rule:
            results = walk.bound(equation.primitive, equation.params, *inputs)
        else:
            results = walk.evaluated(*walk.opened(walk.callee(equation)), *inputs)
        return [replicated(jnp.asarray(y)) for y in results if floats_in(y)]

    return function


def _placed_like(array: jax.Array, operand: jax.Array) -> jax.Array:
    sharding = jax.typeof(operand).sharding
    return jax.reshard(array, sharding) if any(sharding.spec) else array


def suspects_in(equation: Equation) -> list[Equation]:
    """The rules and `stop_gradient`s in an equation, itself among them. Those of jaxops' ops are tested elsewhere."""
    if is_ours(equation):
        return []
    bodies = (walk.opened(body)[0] for body in walk.traces_in(tuple(equation.params.values())))
    inner = [found for body in bodies for each in body.eqns for found in suspects_in(each)]
    return [equation, *inner] if kind_of(equation) else inner


class _Value(NamedTuple):
    array: Any
    moves: bool = False


@dataclass
class Tour:
    """Hands each visit to `meet`, in the order of the forward pass, and an inner rule after the one around it.

    Attributes:
        closed: The primitives that hold a suspect, and that could not be entered.
        skipped: How many iterations of long loops were not examined.
    """

    meet: Callable[[Visit], None]
    closed: set[str] = field(default_factory=set)
    skipped: int = 0
    _holds: dict[int, bool] = field(default_factory=dict)
    _compiled: dict[int, Callable[..., Any]] = field(default_factory=dict)

    def run(self, trace: Trace, arrays: Sequence[jax.Array]) -> None:
        self._call(trace, [_Value(x, moves=True) for x in arrays], Place())

    def _call(self, trace: Trace, inputs: Sequence[_Value], place: Place) -> list[_Value]:
        jaxpr, consts = walk.opened(trace)

        def apply(equation: Equation, operands: list[_Value]) -> Sequence[_Value]:
            return self._apply(equation, operands, place)

        return walk.walk(jaxpr, [*map(_Value, consts), *inputs], apply, lambda atom, _: _Value(atom.val))

    def _apply(self, equation: Equation, operands: list[_Value], place: Place) -> Sequence[_Value]:
        name, moving = equation.primitive.name, tuple(i for i, x in enumerate(operands) if x.moves)
        if id(equation) not in self._holds:
            self._holds[id(equation)] = bool(suspects_in(equation))
        if moving and self._holds[id(equation)]:
            inside = place._replace(calls=(*place.calls, equation))
            if kind_of(equation):
                self.meet(Visit(equation, place, [x.array for x in operands], moving))
            if (body := walk.callee(equation)) is not None:
                return self._call(body, operands, inside)
            if name == "cond":
                return self._call(equation.params["branches"][int(operands[0].array)], operands[1:], inside)
            if name == "scan" and equation.params["length"]:
                return self._scan(equation, operands, inside)
            if name == "while":
                return self._while(equation, operands, inside)
            if name not in ("stop_gradient", "scan"):
                self.closed.add(name)
        return _made_from(operands, walk.bound(equation.primitive, equation.params, *(x.array for x in operands)))

    def _step(self, body: Trace, inputs: list[_Value], place: Place, iteration: int, examined: bool) -> list[_Value]:
        if examined:
            return self._call(body, inputs, place._replace(iterations=(*place.iterations, iteration)))
        self.skipped += 1
        return _made_from(inputs, self._whole(body, inputs))

    def _whole(self, trace: Trace, inputs: Sequence[_Value]) -> Sequence[jax.Array]:
        if id(trace) not in self._compiled:
            self._compiled[id(trace)] = jax.jit(functools.partial(walk.evaluated, *walk.opened(trace)))
        return self._compiled[id(trace)](*(x.array for x in inputs))

    def _scan(self, equation: Equation, operands: list[_Value], place: Place) -> list[_Value]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        carries = Loop(equation, operands).carries
        fixed, carried = carries.start, len(carries)
        carry, stacks, rows = operands[fixed : fixed + carried], operands[fixed + carried :], {}
        stride, inside = math.ceil(length / place.steps), place._replace(steps=max(1, place.steps // length))
        for i in reversed(range(length)) if equation.params["reverse"] else range(length):
            inputs = [*operands[:fixed], *carry, *(x._replace(array=x.array[i]) for x in stacks)]
            results = self._step(body, inputs, inside, i, examined=(length - 1 - i) % stride == 0)
            carry, rows[i] = results[:carried], results[carried:]
        columns = zip(*(rows[i] for i in range(length)), strict=True)
        return [*carry, *(_Value(jnp.stack([y.array for y in ys]), any(y.moves for y in ys)) for ys in columns)]

    def _while(self, equation: Equation, operands: list[_Value], place: Place) -> list[_Value]:
        params, iteration = equation.params, 0
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[second:]
        while jnp.any(going := jnp.asarray(self._whole(params["cond_jaxpr"], [*operands[:first], *carry])[0])):
            inside = place._replace(steps=max(1, place.steps // (iteration + 1) ** 2))
            inputs = [*operands[first:second], *carry]
            results = self._step(params["body_jaxpr"], inputs, inside, iteration, examined=iteration < place.steps)
            carry, iteration = [_advanced(going, *pair) for pair in zip(carry, results, strict=True)], iteration + 1
        return carry


def _advanced(going: jax.Array, old: _Value, new: _Value) -> _Value:
    """Under a vmap, the members that have finished keep their state."""
    if not going.ndim:
        return new
    going = jax.lax.broadcast_in_dim(going, jnp.shape(new.array), range(going.ndim))
    return _Value(jax.lax.select(going, new.array, old.array), old.moves or new.moves)


def _made_from(operands: Sequence[_Value], results: Sequence[Any]) -> list[_Value]:
    """What is read from a ref may have been written by anything."""
    moves = any(x.moves or isinstance(x.array, jax.Ref) for x in operands)
    return [_Value(y, moves and floats_in(y) > 0) for y in results]
