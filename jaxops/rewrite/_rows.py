"""What a loss takes from each row of its logits, in terms of the statistics that the heads give."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxops.rewrite._flags import Flags, scalar
from jaxops.rewrite._forms import Form, Reader, Total
from jaxops.rewrite._formulas import POINTWISE
from jaxops.rewrite._graph import Node, Region
from jaxops.rewrite._labels import Label, Targets, indexed, with_targets
from jaxops.rewrite._match import Decline
from jaxops.rewrite._scores import Fill, Gains, Scores, scores_of
from jaxops.rewrite._views import Axis, Labels, View, fresh, joined, size

# `uniform` is the cross-entropy with the uniform distribution, and `square` that of the log-sum-exp.
LOG_PROB, UNIFORM, LOGSUMEXP, SQUARE, ENTROPY, ARGMAX = (
    "log_probs",
    "uniform",
    "logsumexp",
    "square",
    "entropy",
    "argmax",
)


@dataclasses.dataclass(frozen=True)
class _Picked:
    form: Form
    label: Label


@dataclasses.dataclass(frozen=True)
class _Summed:
    """The sum along the classes; or the mean under the softmax of `weights`."""

    form: Form
    weights: Form | None = None


@dataclasses.dataclass(frozen=True)
class _Squared:
    form: Form


class Row(NamedTuple):
    """A node that is made from a row's statistics.

    It is `valid` where the label is in range, and else `invalid` plus `picks` times what such a label gives. That goes
    through the `steps`, is multiplied by the `factor`, the `gains` and the `flags`, and is summed over `summed`.

    Attributes:
        blanks: The last masks of the logits, which replace whole rows by one number.
        steps: None for an exponential, or an elementwise view whose other operands are numbers.
    """

    view: View
    classes: Labels
    logits: Form
    scores: Scores
    blanks: list[Fill]
    valid: Form
    invalid: Form = Form()
    picks: float = 0.0
    label: Label | None = None
    steps: tuple[View | None, ...] = ()
    factor: float = 1.0
    gains: Gains = ()
    flags: Flags = ()
    summed: Labels = ()

    @property
    def is_linear(self) -> bool:
        return not self.steps and ARGMAX not in self.valid.terms


class _Reader(Reader):
    """Also reads what picks from the classes or sums over them."""

    def _sum(self, view: View) -> Form | None:
        if found := indexed(view, self.axis):
            return Form.of(_Picked(self.sum(found[0]), found[1]))
        for targets, summed in self.contractions(view):
            if not (summed or targets.gains or targets.flags):
                return self.contracted(targets)
        operands = view.operands() if view.op in ("square", "integer_pow", "pow", "mul") else []
        if operands and not view.has(self.axis) and _power(view, operands) == 2:
            return Form.of(_Squared(self.sum(operands[0])))
        return super()._sum(view)

    def _logarithm(self, view: View) -> Form | None:
        for x, label in self.picked(view):
            with np.errstate(divide="ignore", invalid="ignore"):
                fill = float(np.log(label.fill))
            return Form.of(_Picked(self.logarithm(x), label._replace(fill=math.nan if math.isnan(fill) else fill)))
        return super()._logarithm(view)

    def picked(self, view: View) -> Iterator[tuple[View, Label]]:
        if found := indexed(view, self.axis):
            yield found
        for x, summed in self.contractions(view):
            if x.label and (x.on, x.off) == (1, 0) and not (summed or x.gains or x.flags):
                yield x.x, x.label

    def contractions(self, view: View) -> Iterator[tuple[Targets, Labels]]:
        """Each way to read a view as a sum over the classes, with the other labels that it sums over."""
        if view.op not in ("reduce_sum", "dot_general") or view.has(self.axis):
            return
        x = view.node.inputs[0]
        sizes = (
            view.reduced
            if view.op == "reduce_sum"
            else [x.shape[i] for i in view.node.params["dimension_numbers"][0][0]]
        )
        for place in reversed([place for place, length in enumerate(sizes) if length == size(self.axis)]):
            dims = fresh(sizes)
            others, dims[place] = joined(dims[:place] + dims[place + 1 :]), self.axis
            if view.op == "reduce_sum":
                start: Targets | None = Targets(view.summand(dims))
            else:
                a, b = sorted(map(view.of, view.node.inputs, view.factors(dims)[:2]), key=lambda x: not x.is_inside)
                start = Targets(a).times(b, self.axis)
            if start is not None and start.x.has(self.axis):
                yield with_targets(start, self.axis), others

    def contracted(self, targets: Targets) -> Form:
        x, label, on, off = targets[:4]
        if label:
            return Form.of(_Picked(self.sum(x), label), on - off) + Form.of(_Summed(self.sum(x)), off)
        for a, b in itertools.permutations(x.operands() if x.op == "mul" else (), 2):
            scores, shift = self.split(self.logarithm(a))
            if shift == Form.of(Total(scores), -1):
                return Form.of(_Summed(self.sum(b), scores), on)
        return Form.of(_Summed(self.sum(x)), on)


def _power(view: View, operands: list[View]) -> float | None:
    if view.op in ("pow", "mul"):
        return scalar(operands[1]) if view.op == "pow" else 2 if operands[0] == operands[1] else None
    return view.node.params.get("y", 2)


class _Statistics:
    """Rewrites forms in the statistics of one set of logits, which is the first that it meets in a total."""

    def __init__(self, reader: _Reader, form: Form) -> None:
        *_, innermost = _inner_forms(form)
        self.reader, self.logits = reader, next(_totals(form), None) or reader.split(innermost)[0]
        self.labels: dict[Label, float] = {}

    def of(self, form: Form, *, valid: bool) -> Form:
        """A term that is no statistic stays, and spoils the row unless it cancels."""
        parts = (self._of_term(term, factor, valid=valid) * factor for term, factor in form.terms.items())
        return sum(parts, Form(flags=form.flags))

    def _of_term(self, term: object, factor: float, *, valid: bool) -> Form:
        logsumexp, classes = Form.of(LOGSUMEXP), size(self.reader.axis)
        if term == Total(self.logits):
            return logsumexp
        if isinstance(term, _Squared) and list((inner := self.of(term.form, valid=True)).terms) == [LOGSUMEXP]:
            return Form.of(SQUARE, inner.terms[LOGSUMEXP] ** 2)
        if isinstance(term, _Picked | _Summed):
            logits, shift = self.reader.split(term.form)
            first = next(iter(self.logits.terms), None)
            ratio = logits.terms.get(first, 0) / self.logits.terms.get(first, 1)
            if logits != self.logits * ratio or any(isinstance(x, _Picked) for x in shift.terms):
                return Form.of(term)
            shift = self.of(shift, valid=True)
            if isinstance(term, _Picked):
                self.labels[term.label] = self.labels.get(term.label, 0) + factor * valid
                return (Form.of(LOG_PROB) + logsumexp) * ratio + shift if valid else Form()
            if term.weights == self.logits:
                return (logsumexp - Form.of(ENTROPY)) * ratio + shift
            if term.weights is None and not logits.flags:
                return ((logsumexp - Form.of(UNIFORM)) * ratio + shift) * classes
        return Form.of(term)


def _inner_forms(form: Form) -> Iterator[Form]:
    yield form
    for term in form.terms:
        if isinstance(term, _Picked | _Summed | _Squared):
            yield from _inner_forms(term.form)


def _totals(form: Form) -> Iterator[Form]:
    """The scores of each total in it."""
    return (term.scores for inner in _inner_forms(form) for term in inner.terms if isinstance(term, Total))


def _resolved(view: View, reader: _Reader, form: Form) -> Row | None:
    statistics = _Statistics(reader, form)
    valid, invalid = (statistics.of(form, valid=flag) for flag in (True, False))
    if valid.flags or not all(isinstance(term, str) for term in valid.terms) or len(statistics.labels) > 1:
        return None
    label, picks = next(iter(statistics.labels.items()), (None, 0.0))
    own = Form({term: factor for term, factor in invalid.terms.items() if isinstance(term, str)})
    # A shift by the maximum may cancel only against the label's logit. That matters unless the row is NaN anyway.
    if own != invalid and label and label.mode == "fill" and not math.isnan(label.fill):
        return None
    if not any(isinstance(term, View) and term.is_inside for term in statistics.logits.terms):
        return None
    scores, blanks = scores_of(statistics.logits, reader), list[Fill]()
    while scores.fills and _is_blank(scores.fills[-1], reader.axis):
        blanks.insert(0, scores.fills.pop())
    return Row(view, reader.axis, statistics.logits, scores, blanks, valid, own, picks, label)


def _is_blank(fill: Fill, classes: Labels) -> bool:
    is_even = math.isfinite(fill.level) and not (fill.adds or fill.later)
    return is_even and not any(flag.view.has(classes) for flag in fill.flags)


def _readings(view: View, reader: _Reader) -> Iterator[tuple[Form, dict[str, Any]]]:
    """The forms that a view might have, the simplest first, each with what else its `Row` needs."""
    if view.op == "argmax" and view.reduced == [size(reader.axis)]:
        x = _without_signed_zeros(view.summand([reader.axis]))
        for form in (reader.sum(x), reader.logarithm(x)):
            yield Form.of(Total(reader.split(form)[0])), {"valid": Form.of(ARGMAX), "invalid": Form()}
    yield reader.sum(view), {}
    picks = [(Targets(x, label, 1, 0), ()) for x, label in filter(None, [indexed(view, reader.axis)])]
    for targets, summed in [*picks, *reader.contractions(view)]:
        rest = {"gains": targets.gains, "flags": targets.flags, "summed": summed}
        yield reader.contracted(targets), rest
        x, steps = targets.x, tuple[View | None, ...]()
        while targets.label and targets.off == 0:  # a function of each class, such as a clipped probability
            for form, own in ((reader.sum(x), steps), (reader.logarithm(x), (None, *steps))):
                yield Form.of(_Picked(form, targets.label)), rest | {"steps": own, "factor": targets.on}
            inside = [y for y in x.operands() if scalar(y) is None] if x.op in POINTWISE else []
            if len(inside) != 1:
                break
            x, steps = inside[0], (x, *steps)
    yield reader.logarithm(view), {"steps": (None,)}


def _without_signed_zeros(view: View) -> View:
    """Keras moves a logit of -0 by the least amount, before it takes an argmax."""
    if view.op == "select_n" and (operands := view.operands())[0].op == "and":
        which, x, moved = operands
        tests = [part.operands() for part in which.operands() if part.op == "eq"]
        is_zero = any(a == x and scalar(b) == 0 for a, b in tests)
        if is_zero and abs(scalar(moved) or math.inf) <= np.finfo(np.float32).tiny:
            return x
    return view


def row_of(node: Node, region: Region, classes: int, declines: list[Decline]) -> Row | None:
    """What a node is, if it follows from the statistics of each row. Logits that cannot be read add to `declines`."""
    view, reader = View(node, vanishes=region), _Reader([Axis(classes)])
    if view.node is not node:
        return None
    for form, rest in _readings(view, reader):
        try:
            if (row := _resolved(view, reader, form)) and not (rest.get("steps") and row.label and row.invalid.terms):
                return row._replace(**rest)
        except Decline as decline:
            declines += [decline] if any(_totals(form)) else []
    return None
