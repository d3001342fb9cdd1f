"""Masks, however they are spelt, as conditions that must all hold.

`mask == 0`, `(1 - mask) * -1e9` and a product of two masks each take only two values. Which conditions choose between
those follows from trying each step on the values of its operands.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxops.rewrite._known import ELEMENTWISE, computed, folded
from jaxops.rewrite._views import Dims, Get, View


class Flag(NamedTuple):
    """The condition `(view == value) == holds`."""

    view: View
    value: Any = True
    holds: bool = True

    def of(self, x: Any) -> Any:
        """Whether it holds for these elements of the view."""
        if x.dtype == bool:
            return x if self.value == self.holds else ~x
        return x == self.value if self.holds else x != self.value


Flags = tuple[Flag, ...]


def together(*flags: Iterable[Flag]) -> Flags:
    return tuple(dict.fromkeys(itertools.chain(*flags)))


def all_hold(flags: Flags, get: Get, groups: Dims) -> Any:
    """True, or bools with an axis for each group that broadcast."""
    arrays = [flag.of(flag.view.array(get, groups, full=False)) for flag in flags]
    return functools.reduce(operator.and_, arrays) if arrays else True


class Levels(NamedTuple):
    """A view that is `where` if all the flags hold, and else `elsewhere`. Without flags it is one number."""

    view: View
    flags: Flags
    where: Any
    elsewhere: Any

    def flags_for(self, value: object) -> Flags:
        """Those that all hold just where the view has this value."""
        if value == self.where:
            return self.flags
        if value == self.elsewhere and len(self.flags) == 1:
            return (self.flags[0]._replace(holds=not self.flags[0].holds),)
        return (Flag(self.view, value),)


def levels(view: View) -> Levels | None:
    """Those of a view that takes at most two values. Every view of bools has them, unless it is inside the pattern."""
    if view.is_inside:
        return None
    found = _of_operands(view) if view.op in ELEMENTWISE else _of_values(view) if view.node.is_known else None
    if found is None and view.node.dtype == bool:
        return Levels(view, (Flag(view),), np.True_, np.False_)
    return found


def scalar(view: View) -> float | None:
    """The number that a view is everywhere, if that is known."""
    found = levels(view) if view.node.is_known else None
    return None if found is None or found.flags else float(found.where)


def _of_values(view: View) -> Levels | None:
    memo = view.node.twin.memo
    if "levels" not in memo:
        low, high = (x := folded(view.node)).min(), x.max()
        memo["levels"] = (low, high) if x.dtype == bool or x.size == 1 or ((x == low) | (x == high)).all() else None
    if memo["levels"] is None:
        return None
    low, high = memo["levels"]
    return Levels(view, (Flag(view, high),) if low < high else (), high, low)


def _of_operands(view: View) -> Levels | None:
    parts = []
    for operand in view.operands():
        if (part := levels(operand)) is None:
            return None
        parts.append(part)
    causes = {frozenset(part.flags): part for part in parts if part.flags}

    def value(states: tuple[bool, ...]) -> Any:
        holds = dict(zip(causes, states, strict=True))
        operands = [np.asarray(x.where if holds.get(frozenset(x.flags), True) else x.elsewhere) for x in parts]
        return computed(view.op, operands, view.node.dtype)[()]

    table = {states: value(states) for states in itertools.product((True, False), repeat=len(causes))}
    values = list(table.values())
    if len(distinct := list(dict.fromkeys(values))) > 2 or (causes and any(x != x for x in values)):
        return None
    if len(distinct) == 1:
        return Levels(view, (), values[0], values[0])
    for states, own in table.items():
        if values.count(own) == 1:
            pairs = zip(causes.values(), states, strict=True)
            flags = together(*(x.flags_for(x.where if holds else x.elsewhere) for x, holds in pairs))
            return Levels(view, flags, own, next(x for x in distinct if x != own))
    return Levels(view, (Flag(view, distinct[0]),), *distinct)


def chosen(view: View) -> tuple[View, Flags, float] | None:
    """For `where(mask, x, number)` or its mirror image, with `x` inside: `x`, its flags, and the number."""
    if view.op != "select_n" or view.node.inputs[0].dtype != bool:
        return None
    which, *cases = view.operands()
    for holds in (True, False):
        if cases[holds].is_inside and (other := scalar(cases[not holds])) is not None and (mask := levels(which)):
            return cases[holds], mask.flags_for(holds), other
    return None
