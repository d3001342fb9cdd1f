"""One normal form for every spelling of a softmax.

A view is read as a sum of terms, or its logarithm is. Then `exp(z - max) / sum`, `exp(log_softmax(z))` and
`exp(z - logsumexp(z))` all come to `z - Total(z)`, since the shifts cancel. A mask is a term of 0 or -inf, and so
counts once however often it is applied.
"""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

from jaxops.rewrite._flags import Flags, chosen, levels, scalar, together
from jaxops.rewrite._views import Labels, Sliced, View, regrouped, size

ONE = "one"
# Factors agree if they were rounded alike, as in `x / 3 * 3`.
_CLOSE = 1e-9


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """The sum of the terms, each times its factor; and -inf where one of the flags fails.

    A term is a `View`, `ONE`, or one of the classes that follow.
    """

    terms: dict[Any, float] = dataclasses.field(default_factory=dict)
    flags: Flags = ()

    @staticmethod
    def of(term: Hashable, factor: float = 1.0) -> "Form":
        return Form({term: factor} if factor else {})

    def __add__(self, other: "Form") -> "Form":
        pairs = {term: (self.terms.get(term, 0.0), other.terms.get(term, 0.0)) for term in self.terms | other.terms}
        terms = {term: a + b for term, (a, b) in pairs.items() if not math.isclose(a, -b, rel_tol=_CLOSE)}
        return Form(terms, together(self.flags, other.flags))

    def __mul__(self, factor: float) -> "Form":
        """The flags stay, which is right for a positive factor."""
        return Form({term: own * factor for term, own in self.terms.items() if factor}, self.flags)

    def __sub__(self, other: "Form") -> "Form":
        return self + other * -1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and not (self - other).terms and set(self.flags) == set(other.flags)

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def is_real(self) -> bool:
        """Whether it takes no logarithm of an array that may be negative."""
        return not any(isinstance(term, Log) for term in self.terms)


@dataclasses.dataclass(frozen=True)
class Log:
    """A factor that is not understood, in the logarithm of a product."""

    view: View


@dataclasses.dataclass(frozen=True)
class Total:
    """The log-sum-exp of `scores` along the axis, and of one more score if there is a `sink`."""

    scores: Form
    sink: Form | None = None


class Reader:
    """Reads the views inside a pattern whose softmax runs along `axis`. What is outside stays a term of its own."""

    def __init__(self, axis: Labels) -> None:
        self.axis = axis

    def sum(self, view: View) -> Form:
        return (self._sum(view) if view.is_inside else None) or Form.of(view)

    def logarithm(self, view: View) -> Form:
        return (self._logarithm(view) if view.is_inside else _of_outside(view)) or Form.of(Log(view))

    def _sum(self, view: View) -> Form | None:
        if view.op in ("add", "sub"):
            a, b = map(self.sum, view.operands())
            return a + b if view.op == "add" else None if b.flags else a - b
        if view.op == "log":
            return form if (form := self.logarithm(view.operands()[0])).is_real() else None
        if (choice := chosen(view)) and choice[2] == -math.inf:
            return self.sum(choice[0]) + Form(flags=choice[1])
        if scaling := scaled(view):
            return None if (form := self.sum(scaling[0])).flags and scaling[1] < 0 else form * scaling[1]
        return None

    def _logarithm(self, view: View) -> Form | None:
        if view.op == "exp":
            return self.sum(view.operands()[0])
        if view.op in ("mul", "div"):
            a, b = map(self.logarithm, view.operands())
            return a + b if view.op == "mul" else None if b.flags else a - b
        if view.op in ("abs", "integer_pow") and (form := self.logarithm(view.operands()[0])).is_real():
            return None if form.flags else form * view.node.params.get("y", 1)
        if (choice := chosen(view)) and choice[2] == 0:
            return self.logarithm(choice[0]) + Form(flags=choice[1])
        if view.op == "reduce_sum" and not view.has(self.axis):
            return self._of_reduction(view)
        if view.op == "add" and not view.has(self.axis):
            a, b = map(self.logarithm, view.operands())
            return _with_sink(a, b) or _with_sink(b, a)
        return None

    def _of_reduction(self, view: View) -> Form | None:
        keys = size(self.axis)
        if view.reduced == [keys + 1]:  # a sink was joined to the scores, at one end
            for first, place in ((0, keys), (1, 0)):
                scores, sink = (view.summand([[Sliced(keys + 1, *run)]]) for run in ((first, self.axis), (place, [])))
                if found := _with_sink(self._total(self.logarithm(scores)), self.logarithm(sink)):
                    return found
        dims = regrouped(self.axis, view.reduced) if math.prod(view.reduced) == keys else None
        return None if dims is None else self._total(self.logarithm(view.summand(dims)))

    def _total(self, form: Form) -> Form:
        scores, shift = self.split(form)
        return Form.of(Total(scores)) + shift

    def split(self, form: Form) -> tuple[Form, Form]:
        """The scores, and the shift that is the same along the axis.

        A term from outside stays with the scores even then, since a large one rounds them away.
        """

        def is_score(term: object) -> bool:
            if isinstance(term, View):
                return term.has(self.axis) or not term.is_inside
            return isinstance(term, Log) and term.view.has(self.axis)

        scores, shift = ({x: c for x, c in form.terms.items() if is_score(x) == flag} for flag in (True, False))
        return Form(scores, form.flags), Form(shift)


def scaled(view: View) -> tuple[View, float] | None:
    """For a view that is another times a known number: that other, and the number."""
    if view.op == "neg":
        return view.operands()[0], -1.0
    if view.op in ("mul", "div"):
        a, b = view.operands()
        for x, other in ((a, b), (b, a))[: 2 if view.op == "mul" else 1]:
            if (factor := scalar(other)) and math.isfinite(factor):
                return x, factor if view.op == "mul" else 1 / factor
    return None


def _of_outside(view: View) -> Form | None:
    """The logarithm of a positive number, or of one that is masked to 0."""
    if (found := levels(view)) is None:
        return None
    low, high = sorted((found.where, found.elsewhere))
    is_plain = 0 < high < math.inf and (low == 0 or not found.flags)
    return Form.of(ONE, math.log(high)) + Form(flags=found.flags_for(high)) if is_plain else None


def _with_sink(total: Form, other: Form) -> Form | None:
    """The logarithm of the sum of a total and one more exponential."""
    totals = [x for x, factor in total.terms.items() if isinstance(x, Total) and x.sink is None and factor == 1]
    if len(totals) != 1 or total.flags or other.flags:
        return None
    shift = total - Form.of(totals[0])
    sink = other - shift
    for term, factor in sink.terms.items():  # with no shift, the whole exponential is outside
        if isinstance(term, Log) and term.view.op == "exp":
            sink += Form.of(term.view.operands()[0], factor) - Form.of(term, factor)
    if all(term == ONE or (isinstance(term, View) and not term.is_inside) for term in sink.terms):
        return Form.of(Total(totals[0].scores, sink)) + shift
    return None
