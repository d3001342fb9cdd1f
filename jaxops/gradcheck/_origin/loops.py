"""The arguments that the body of a `scan` or a `while_loop` had in each iteration, from the last to the first."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core import walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._origin.elements import Index


class Loop:
    """A loop with its operands, which are: those of the condition, those that stay fixed, the carries, and the scanned.

    Attributes:
        skipped: How many operands only the condition reads.
        carries: The positions of the carries among the arguments of the body.
    """

    def __init__(self, equation: Equation, operands: Sequence[Any]) -> None:
        options, self._is_scan = equation.params, equation.primitive.name == "scan"
        self.body: Trace = options["jaxpr" if self._is_scan else "body_jaxpr"]
        self.skipped: int = options.get("cond_nconsts", 0)
        self._condition, self._length = options.get("cond_jaxpr"), options.get("length", 0)
        self._is_reversed = options.get("reverse", False)
        scanned = _stacked(equation.invars[self.skipped :], self.body.in_avals)
        carried = len(equation.outvars) - _stacked(equation.outvars, self.body.out_avals)
        self.carries = range(len(self.body.in_avals) - scanned - carried, len(self.body.in_avals) - scanned)
        cuts = [0, self.skipped, self.skipped + self.carries.start, self.skipped + self.carries.stop, len(operands)]
        tested, fixed, self._start, stacks = (list(operands[a:b]) for a, b in zip(cuts, cuts[1:], strict=False))  # noqa: RUF007
        self._given = tested, fixed, stacks
        self._carrying = walk.pruned(self.body, range(carried))
        self._advance, self._goes_on = jax.jit(self._advanced), jax.jit(self._tested)
        self._slices = jax.jit(self._sliced)

    def count(self) -> int:
        """How many iterations there are."""
        if self._is_scan:
            return self._length

        def run(given: Any, start: list[Any]) -> Any:
            return lax.while_loop(
                lambda state: self._tested(given, state[1]).any(),
                lambda state: (state[0] + 1, self._next(given, state[0], state[1])),
                (0, start),
            )[0]

        return int(jax.jit(run)(self._given, self._start))

    def row(self, turn: Any) -> Any:
        """The index into the scanned arrays at a turn of the loop, or the reverse."""
        return self._length - 1 - turn if self._is_reversed else turn

    def backwards(self, count: int) -> Iterator[tuple[int, list[Any]]]:
        """Each of the first `count` turns, with its carries. By halving, only log(count) are held at once."""
        held = [(0, self._start)]
        for turn in reversed(range(count)):
            while (last := held[-1][0]) < turn:
                middle = (last + turn + 1) // 2
                held.append((middle, self._advance(self._given, held[-1][1], last, middle)))
            yield held.pop()

    def arguments(self, turn: int, carries: list[Any]) -> list[Any]:
        _, fixed, stacks = self._given
        return [*fixed, *carries, *(self._slices(stacks, turn) if stacks else ())]

    def is_idle(self, carries: list[Any], index: Index) -> bool:
        """Whether an element belongs to a member of a `vmap` that has finished while others go on."""
        if self._condition is None or not (rank := self._condition.out_avals[0].ndim):
            return False
        return not np.asarray(self._goes_on(self._given, carries))[index[:rank]]

    def _advanced(self, given: Any, carries: list[Any], start: Any, stop: Any) -> list[Any]:
        return lax.fori_loop(start, stop, lambda turn, carries: self._next(given, turn, carries), carries)

    def _next(self, given: Any, turn: Any, carries: list[Any]) -> list[Any]:
        _, fixed, stacks = given
        new = walk.evaluated(self._carrying, self._carrying.consts, *fixed, *carries, *self._sliced(stacks, turn))
        if self._is_scan or not (goes_on := self._tested(given, carries)).ndim:
            return new
        flags = (lax.broadcast_in_dim(goes_on, jnp.shape(x), tuple(range(goes_on.ndim))) for x in new)
        return list(map(lax.select, flags, new, carries))

    def _tested(self, given: Any, carries: list[Any]) -> jax.Array:
        condition: Trace = self._condition
        return jnp.asarray(walk.evaluated(condition, condition.consts, *given[0], *carries)[0])

    def _sliced(self, stacks: list[Any], turn: Any) -> list[Any]:
        return [lax.dynamic_index_in_dim(x, self.row(turn), keepdims=False) for x in stacks]


def _stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a loop's variables have one more axis than the body's."""
    return sum(getattr(x.aval, "ndim", 0) > getattr(aval, "ndim", 0) for x, aval in zip(outer, inner, strict=True))
