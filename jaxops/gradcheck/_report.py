"""What a check found, as data and as text."""

import html
import textwrap
from dataclasses import dataclass
from typing import Literal

from jaxops.gradcheck._layout import element_name
from jaxops.gradcheck._origin.report import Origin
from jaxops.gradcheck._text import labelled, wrapped

Status = Literal["pass", "fail", "inconclusive"]
LISTED = 6  # names in one message
_NAMED = 2  # leaves on the one line that a culprit gives to all that it explains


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
        heading = self.check + (f", {self._element}" if self._element else "")
        return "\n".join([wrapped(f"{heading}: {self.message}", "", "  "), *(labelled(*row) for row in self._rows())])

    @property
    def _element(self) -> str | None:
        return None if self.path is None else element_name(self.path, self.index or (), self.part)

    @property
    def _derivative(self) -> str:
        return f"d {self.output or '(randomly weighted outputs)'} / d {self._element}"

    def _rows(self) -> list[tuple[str, str]]:
        rows = []
        if (element := self._element) is not None:
            rows.append(("derivative", self._derivative))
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
        return rows


@dataclass(frozen=True)
class Culprit:
    """A wrong rule in a model, or a `stop_gradient` that explains a failure: an item of `GradientReport.culprits`.

    A rule that the model calls in many layers is one culprit. `str(culprit)` explains it.

    Attributes:
        kind: "custom_vjp", "custom_jvp" or "stop_gradient".
        name: The name of the rule's function, or "stop_gradient".
        source: Where the model calls it, as "path/file.py:line". For a rule, this is a call at which it is wrong.
        defined: Where the backward or the tangent rule is written. For a `stop_gradient`, this is `source`.
        message: The fault in words.
        failures: What a check of the rule alone found, at the inputs of that call. Their paths name its arguments.
            If `f` is the rule, or has a `reference` and one kernel for its only rule, they are the report's own.
        iterations: The iteration of each loop around that call, outermost first. In a scan, it is the index into `xs`.
        calls: How many calls of it were examined, in all layers and iterations.
        explains: Those of the report's failures that only culprits cause, and this one among them.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxops.gradcheck import check_gradients
        >>> @jax.custom_jvp
        ... def square(x):
        ...     return x**2
        >>> _ = square.defjvp(lambda primals, tangents: (square(*primals), primals[0] * tangents[0]))
        >>> [culprit] = check_gradients(lambda w, b: square(w + b).sum(), jnp.array([1.0, 2.0]), 0.5).culprits
        >>> culprit.kind, culprit.name, culprit.message
        ('custom_jvp', 'square', 'the rule is off by a constant factor of 0.5')
        >>> [failure.path for failure in culprit.explains]
        ['w', 'b']
    """

    kind: str
    name: str
    source: str
    defined: str
    message: str
    failures: tuple[Failure, ...] = ()
    iterations: tuple[int, ...] = ()
    calls: int = 1
    explains: tuple[Failure, ...] = ()

    def __str__(self) -> str:
        rows = [("defined", self.defined)] if self.failures else []
        if self.failures and self.calls > 1:
            loops = f", in iteration {' > '.join(map(str, self.iterations))}" if self.iterations else ""
            rows.append(("call", f"the worst of {self.calls:,}{loops}"))
        for number, failure in enumerate(self.failures):
            rows += [("also", f"{failure.path}: {failure.message}")] if number else failure._rows()
        leaves = [failure.path for failure in self.explains if failure.path]
        if len(leaves) == len(self.explains) == 1 and (only := self.explains[0]).actual is not None:
            rows.append(("explains", f"{only._derivative}, which is {only.actual:.7g} and not {only.expected:.7g}"))
        elif leaves:
            more = f" and {len(leaves) - _NAMED:,} more" if len(leaves) > _NAMED else ""
            rows.append(("explains", f"the failure of {', '.join(leaves[:_NAMED])}{more}"))
        check = self.failures[0].check if self.failures else "gradient"
        heading = f"{self.kind} {self.name}" if self.failures else self.kind
        heading += f" at {self.source}: " + ("" if check == "gradient" else f"{check}: ") + self.message
        return "\n".join([wrapped(heading, "", "  "), *(labelled(*row) for row in rows)])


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
        culprits: A `Culprit` for each wrong custom rule inside `f`, and then for each `stop_gradient` that explains a
            failure. When printed, they come first, and stand for the failures that they explain.
        origin: Where the NaN or infinity was born, as `locate_nan` finds it, if one in the value or the gradient kept
            the check from passing. Otherwise it is None.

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
    culprits: tuple[Culprit, ...] = ()
    origin: Origin | None = None

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        blocks = [f"Gradient check: {self.status.upper()} (seed {self.seed})"]
        # Where `f` is itself the rule, its failures say all.
        culprits = [culprit for culprit in self.culprits if culprit.explains or culprit.failures != self.failures]
        rest = [failure for failure in self.failures if not any(failure in culprit.explains for culprit in culprits)]
        blocks += [textwrap.indent(str(item), "  ") for item in (*culprits, self.origin, *rest) if item]
        groups = {"unresolved": self.unresolved, "covered": self.covered, "note": self.notes}
        rows = [labelled(label, line) for label, lines in groups.items() for line in lines]
        return ("\n\n" if blocks[1:] else "\n").join([*blocks, "\n".join(rows)]).rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        colour = {"pass": "#2e8540", "fail": "#d1242f", "inconclusive": "#bf8700"}[self.status]
        return f'<pre style="border-left: 4px solid {colour}; padding-left: 1em">{html.escape(str(self))}</pre>'


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: list[str]) -> str:
    return ", ".join(names[:LISTED]) + (f" and {len(names) - LISTED:,} more" if len(names) > LISTED else "")
