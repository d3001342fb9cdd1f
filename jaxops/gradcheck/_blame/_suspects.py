"""Gathers a model's calls by the rule that they belong to, and keeps those of each rule that look worst."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxops._core.source import JAX
from jaxops.gradcheck._blame._confirm import confirm
from jaxops.gradcheck._blame._mend import Repairs
from jaxops.gradcheck._blame._model import Model
from jaxops.gradcheck._blame._names import Identity, identify, kind_of, line_of, operand_names
from jaxops.gradcheck._blame._screen import AGREED, Look, Screen
from jaxops.gradcheck._blame._visits import Tour, Visit, suspects_in
from jaxops.gradcheck._report import Failure
from jaxops.gradcheck._run import Options

_WORSE = 2  # A later call stands for its rule only if it looks this many times worse, so that the first of equals does.


@dataclass(eq=False)
class Suspect:
    """A rule, or one line's `stop_gradient`, with all its calls.

    Attributes:
        visit: The call to quote: the first, or the one at which the rule was found wrong.
        shield: The rule around it, if that does not just pass on the derivative of its body.
        around: All the rules around it.
        doubt: The largest that any call raised.
        failures: What finite differences found.
        undecided: Why they could not tell, if they could not.
        leaks: Whether it closes over a tracer, and so cannot run once the model has been traced.
    """

    identity: Identity
    visit: Visit
    shield: "Suspect | None"
    around: set["Suspect"] = field(default_factory=set)
    calls: int = 0
    doubt: float = 0.0
    failures: tuple[Failure, ...] = ()
    undecided: str = ""
    leaks: bool = False
    _sites: dict[int, Visit] = field(default_factory=dict)
    _worst: dict[str, tuple[float, Visit, Look]] = field(default_factory=dict)

    @property
    def is_rule(self) -> bool:
        return self.identity.kind != "stop_gradient"

    @property
    def source(self) -> str:
        """Where `f` is itself the rule, no line of the model calls it."""
        return source if (source := _source(self.visit)) != "unknown" else self.identity.defined

    @property
    def is_blamed_alone(self) -> bool:
        """Whether it has a fault of its own, if a rule inside it is wrong too. JAX's solvers call the rules inside."""
        differs = any(look.gap and look.gap > AGREED for _, _, look in self._worst.values())
        return differs and not self.identity.defined.startswith(JAX)

    def add(self, visit: Visit, look: Look | None) -> None:
        self.calls += 1
        self._sites.setdefault(id(visit.equation), Visit(visit.equation, visit.place, (), visit.moving))
        if look is not None:
            self.doubt = max(self.doubt, look.doubt)
            # JAX's own derivative may be off in every call, and a single difference is blunt, so each has a say.
            for measure, size in (("rough", look.rough), ("doubt", look.doubt)):
                if measure not in self._worst or size > _WORSE * self._worst[measure][0]:
                    self._worst[measure] = size, visit, look

    def examine(self, options: Options) -> None:
        """Holds the worst calls against finite differences."""
        for visit, look in {visit: look for _, visit, look in reversed(self._worst.values())}.items():
            try:
                report = confirm(visit, look, options)
            except Exception as error:
                self.undecided = f"checking it alone raised {type(error).__name__}"
                continue
            if any("UnexpectedTracerError" in failure.message for failure in report.failures):
                self.leaks, self.undecided = True, "it closes over an array that depends on the leaves"
                return
            self.undecided = self.undecided or "".join(report.unresolved[:1])
            if report.failures:
                self.visit, self.failures, self.undecided = visit, report.failures, ""
                return

    def removed(self) -> Repairs:
        """JAX differentiates the bodies of its calls, and through any `stop_gradient` in them."""
        inside = (each for visit in self._sites.values() for each in suspects_in(visit.equation))
        return dict.fromkeys([*self._sites, *(id(each) for each in inside if kind_of(each) == "stop_gradient")], ())

    def cut_off(self) -> Repairs:
        """Its wrong gradients are dropped. That mends nothing, but shows which leaves they reach."""
        wrong, cuts = {failure.path for failure in self.failures}, dict[int, list[int]]()
        for visit in self._sites.values():
            outermost, *inner = filter(kind_of, (*visit.place.calls, visit.equation))
            cuts[id(outermost)] = [i for i, x in enumerate(operand_names(outermost)) if inner or wrong & {x, None}]
        return {key: operands for key, operands in cuts.items() if operands}


def gather(model: Model, rng: np.random.Generator, show: Callable[[str], None]) -> tuple[list[Suspect], Tour]:
    """The suspects in the order of their first calls, and the tour that found them."""
    screen, suspects = Screen(rng), dict[tuple[Identity, Suspect | None], Suspect]()
    identities: dict[int, Identity] = {}
    entered: dict[int, tuple[Suspect, bool]] = {}  # for each equation, whether its latest call hides its body

    def meet(visit: Visit) -> None:
        equation, outer = visit.equation, [entered[id(call)] for call in visit.place.calls if kind_of(call)]
        if id(equation) not in identities:
            identities[id(equation)] = identify(equation, _source(visit))
        identity, shield = identities[id(equation)], next((rule for rule, hides in reversed(outer) if hides), None)
        suspect = suspects.setdefault((identity, shield), Suspect(identity, visit, shield))
        suspect.around.update(rule for rule, _ in outer if rule is not suspect)
        show(f"{identity.name}, call {suspect.calls + 1:,}")
        suspect.add(visit, look := screen.look(visit) if suspect.is_rule else None)
        entered[id(equation)] = suspect, look is None or look.doubt > AGREED

    tour = Tour(meet)
    tour.run(model.trace, model.arrays)
    return list(suspects.values()), tour


def _source(visit: Visit) -> str:
    return line_of([*visit.place.calls, visit.equation])
