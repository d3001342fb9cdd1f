"""What a check found, as data and as text."""

import html
import textwrap
from dataclasses import dataclass
from typing import Literal

from jaxops.gradcheck._layout import element_name

Status = Literal["pass", "fail", "inconclusive"]
LISTED = 6  # names in one message
_WIDTH, _LABEL_WIDTH = 110, 12


@dataclass(frozen=True)
class Failure:
    """One fault in a derivative: an item of `GradientReport.failures`. `str(failure)` explains it.

    Fields that do not apply, such as the index when a rule raises, are None or empty.

    Attributes:
        check: Which check found it: "gradient", "subgradient", "precision", "value", "forward rule", "second order",
            "forward mode", "jit" or "vmap".
        pattern: "factor", "sign", "zero", "offset", "one element", "misrouted", "nonlinear", "ties", "nan",
            "precision", "error", or None where the wrong values have no pattern.
        message: The fault in words.
        path: The name of the argument, and the path to the leaf in it.
        index: The element of that leaf.
        part: "real" or "imag" if the element is complex.
        input: That element's value at the point where the fault shows.
        output: The output element whose derivative is quoted. None means a randomly weighted sum of the outputs.
        actual: What the rule gave.
        expected: What it should have given.
        error: How far `expected` may be from the truth. At a kink, the valid values are within this of it.
        where: How the point differs from the given input, if it does.
        point: The leaf's values there, as text.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxops.gradcheck import check_gradients
        >>> [failure] = check_gradients(lambda x: jax.lax.stop_gradient(x), jnp.array([1.0, 2.0, 3.0])).failures
        >>> failure.path, failure.pattern, failure.actual
        ('x', 'zero', 0.0)
    """

    check: str
    pattern: str | None
    message: str
    path: str | None = None
    index: tuple[int, ...] | None = None
    part: str = ""
    input: float | None = None
    output: str | None = None
    actual: float | None = None
    expected: float | None = None
    error: float | None = None
    where: str = ""
    point: str = ""

    def __str__(self) -> str:
        element = None if self.path is None else element_name(self.path, self.index or (), self.part)
        rows = []
        if element is not None:
            rows.append(("derivative", f"d {self.output or '(randomly weighted outputs)'} / d {element}"))
            rows.append(("input", f"{element} = {self.input:.9g}"))
        elif self.output is not None:
            rows.append(("value", self.output))
        if self.actual is not None:
            rows.append(("got", f"{self.actual:.9g}"))
            rows.append(("expected", f"{self.expected:.9g}" + (f" +/- {self.error:.2g}" if self.error else "")))
        if self.where:
            rows.append(("found", self.where))
        if self.point:
            rows.append(("point", self.point))
        heading = self.check + (f", {element}" if element else "")
        return "\n".join([_wrap(f"{heading}: {self.message}", "", "  "), *(_row(*row) for row in rows)])


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `check_gradients`. It is true only if the check passed, and `str(report)` explains it.

    Attributes:
        status: "pass", "fail" or "inconclusive".
        failures: A `Failure` for each fault that was found.
        unresolved: What could not be decided, and why.
        covered: What was checked, and how.
        notes: What else was noticed, such as kinks and skipped leaves.
        reference_dtype: The precision of the finite differences, or None if it did not come to that.
        resolution: The reference's largest error at the given input, relative to the gradient's largest element; None
            if there is no such ratio, as for a gradient of zero.
        kinks: How many of the points that were checked lie on a kink.
        seed: The seed that reproduces this run.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxops.gradcheck import check_gradients
        >>> report = check_gradients(jnp.max, jnp.array([2.0, 2.0, 1.0]))
        >>> bool(report), report.status, report.failures
        (True, 'pass', ())
    """

    status: Status
    failures: tuple[Failure, ...]
    unresolved: tuple[str, ...]
    covered: tuple[str, ...]
    notes: tuple[str, ...]
    reference_dtype: str | None
    resolution: float | None
    kinks: int
    seed: int

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        blocks = [f"Gradient check: {self.status.upper()} (seed {self.seed})"]
        blocks += [textwrap.indent(str(failure), "  ") for failure in self.failures]
        groups = {"unresolved": self.unresolved, "covered": self.covered, "note": self.notes}
        rows = [_row(label, line) for label, lines in groups.items() for line in lines]
        return ("\n\n" if self.failures else "\n").join([*blocks, "\n".join(rows)]).rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        colour = {"pass": "#2e8540", "fail": "#d1242f", "inconclusive": "#bf8700"}[self.status]
        return f'<pre style="border-left: 4px solid {colour}; padding-left: 1em">{html.escape(str(self))}</pre>'


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: list[str]) -> str:
    return ", ".join(names[:LISTED]) + (f" and {len(names) - LISTED:,} more" if len(names) > LISTED else "")


def _row(label: str, text: str) -> str:
    return _wrap(text, "  " + label.ljust(_LABEL_WIDTH), "  " + " " * _LABEL_WIDTH)


def _wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False)
