"""Names the suspects that are wrong and that reach the gradient, and the failures that each of them explains."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from jaxops._core import walk
from jaxops._core.source import is_of_jax
from jaxops.gradcheck._blame._mend import Workshop, mended
from jaxops.gradcheck._blame._model import Model
from jaxops.gradcheck._blame._names import identify, kind_of, line_of
from jaxops.gradcheck._blame._screen import AGREED
from jaxops.gradcheck._blame._suspects import Suspect, gather
from jaxops.gradcheck._blame._visits import suspects_in
from jaxops.gradcheck._function import FlatFunction
from jaxops.gradcheck._report import Culprit, Failure, GradientReport, Status, count, some
from jaxops.gradcheck._run import Options, Run

NOT_FINITE = "the value or the gradient is not finite"
_KERNELS = ("pallas_call", "ffi_call", "pure_callback")
_STOPPED = "it hides a dependence that finite differences see; if that is intended, leave its leaves out with wrt"


class Search:
    """One search of one model. `show` is told of each step."""

    def __init__(self, model: Model, options: Options, show: Callable[[str], None]) -> None:
        self._model, self._options, self._show = model, options, show
        self._rng = np.random.default_rng(options.seed)
        self._reached: dict[Suspect, Collection[str]] = {}  # the leaves that each culprit changes
        self._unmended: set[str] = set()  # those that a rule reaches which JAX cannot stand in for

    def after(self, report: GradientReport, *, has_reference: bool) -> GradientReport:
        """The report of a failed check, with its culprits."""
        failures, rule = report.failures, self._only_rule()
        is_slope = all(failure.check == "gradient" and failure.pattern not in ("nan", "error") for failure in failures)
        if only := rule or (self._only_rule(of_kernel=True) if has_reference and is_slope else None):
            kind, name, defined = identify(only, source := line_of([only]))
            culprit = Culprit(kind, name, defined if source == "unknown" else source, defined, failures[0].message)
            return replace(report, culprits=(replace(culprit, failures=failures, explains=() if rule else failures),))
        self._start(loud=True)
        doubted = [x for x in self._suspects if x.doubt > AGREED or not x.is_rule]
        self._convict(doubted, report.failures)
        if not self._reached:  # The screen sees only the first derivative, and only at the given input.
            self._convict([x for x in self._suspects if x not in doubted], report.failures)
        explained = self._explained(report.failures)
        notes = self._gaps() if len(set().union(*explained.values())) < len(report.failures) else []
        return replace(report, culprits=self._culprits(explained), notes=(*report.notes, *notes))

    def before(self, obstacle: str | None) -> GradientReport | None:
        """A verdict without finite differences of the whole model, or None if those are to follow.

        Args:
            obstacle: Why they cannot follow, if so.
        """
        if obstacle is None and self._only_rule() is not None:
            return None
        self._start(loud=False)
        self._convict([x for x in self._suspects if x.doubt > AGREED or not x.is_rule], None)
        unresolved = [] if self._workshop.is_finite() else [NOT_FINITE]
        if not (self._reached or unresolved):
            if obstacle is None:
                return None
            unresolved = [f"no culprit was found, but {obstacle}"]

        leaves = self._leaf_failures()
        explained = {x: [f for f in x.failures if f.check == "forward rule"] for x in self._reached}
        failures = [*(failure for found in explained.values() for failure in found), *leaves]
        for suspect, paths in self._reached.items():
            explained[suspect] += [failure for failure in leaves if failure.path in paths]
        covered = []
        if rules := [x for x in self._suspects if x.is_rule]:
            calls = f"{count(sum(x.calls for x in rules), 'call')} of {count(len(rules), 'custom rule')}"
            how = (
                "against JAX's own derivative of each function; where they differ, the worst against finite differences"
            )
            covered.append(f"{calls}, {how}")
        if self._workshop.repairs:
            covered.append("the gradient of each leaf, with and without each wrong rule and each stop_gradient")
        notes = "the model is large, so the check ended before any finite differences of the whole", *self._gaps()
        lists = tuple(failures), tuple(unresolved), tuple(covered), notes
        status: Status = "fail" if failures else "inconclusive"
        return GradientReport(status, *lists, None, None, 0, self._options.seed, self._culprits(explained))

    def _only_rule(self, *, of_kernel: bool = False) -> walk.Equation | None:
        """The rule that the check has examined already, if nothing else can be to blame.

        Args:
            of_kernel: It need not be all of `f`, if it is around a kernel. Only a reference can judge that sharply.
        """
        equations = walk.opened(self._model.trace)[0].eqns
        holders = [each for each in equations if suspects_in(each) and not is_of_jax(each)]
        if len(holders) != 1 or not kind_of(rule := holders[0]) or (body := walk.callee(rule)) is None:
            return None
        if any(each.primitive.name in _KERNELS for each in walk.equations(body)):
            return rule if of_kernel or len(equations) == 1 else None
        has_inner = any(suspects_in(each) and not is_of_jax(each) for each in walk.opened(body)[0].eqns)
        return rule if len(equations) == 1 and not has_inner else None

    def _start(self, *, loud: bool) -> None:
        self._suspects: list[Suspect] = []
        self._tour = None
        if any(map(suspects_in, walk.opened(self._model.trace)[0].eqns)):
            self._suspects, self._tour = gather(self._model, self._rng, self._show)
        self._workshop = Workshop(self._model, self._options.mode, self._rng, loud=loud)

    def _convict(self, suspects: Sequence[Suspect], failures: Sequence[Failure] | None) -> None:
        """Examines these suspects, and keeps what matters. `failures` are the model's, if it was checked."""
        for suspect in suspects:
            if suspect.is_rule and (suspect.shield is None or suspect.shield.failures):
                self._show(f"finite differences of {suspect.identity.name}")
                suspect.examine(self._options_for(failures or ()))
            if suspect.leaks:  # No copy of the model can run this rule, so JAX's derivative stands in for it.
                self._workshop.repairs.update(suspect.removed())
        wrong = [x for x in suspects if x.failures]
        wrong = [x for x in wrong if x.is_blamed_alone or not any(x in other.around for other in wrong)]
        stops = [x for x in suspects if not x.is_rule and x.shield is None]
        # In the order of the backward pass, so that one which passes nothing on does not hide those before it.
        ordered = sorted((x for x in reversed(suspects) if x in wrong or x in stops), key=lambda x: len(x.around))
        changed = {suspect: self._repair(suspect) for suspect in ordered}
        self._changes = self._workshop.changes()
        for suspect, leaves in changed.items():
            leaves = [path for path in leaves if path in self._changes]
            if failures is None:
                shows = any(own.check == "forward rule" for own in suspect.failures)
                counts = [path for path in leaves if not self._changes[path].is_faint]
            else:
                shows = any(_alike(own, failure) for own in suspect.failures for failure in failures)
                counts = [path for path in leaves if suspect.is_rule or any(f.path == path for f in failures)]
            if shows or counts:
                self._reached[suspect] = leaves
        if failures and wrong and not self._reached and (cured := self._cured(failures, proven=True)):
            self._reached = {x: [f.path for f in cured if f.path] for x in wrong}  # by less than rounding can show

    def _options_for(self, failures: Sequence[Failure]) -> Options:
        """A rule gets those further checks that the model failed."""
        checks, probe = {failure.check for failure in failures}, any("prob" in failure.where for failure in failures)
        options, order = self._options, 1 + ("second order" in checks)
        forward = options.mode == "forward" or "forward mode" in checks
        return replace(options, probe=probe, order=order, forward=forward, jit="jit" in checks, vmap="vmap" in checks)

    def _repair(self, suspect: Suspect) -> Collection[str]:
        self._show(f"the gradient without {suspect.identity.name}")
        with contextlib.suppress(Exception):  # The model's own gradient raises, so there is nothing to compare.
            if (leaves := self._workshop.try_out(suspect.removed())) is not None:
                return leaves
            if suspect.is_rule:
                self._unmended.update(leaves := self._workshop.try_out(suspect.cut_off()) or [])
                return leaves
            suspect.undecided = "the model has no finite gradient without it"
        return ()

    def _cured(self, failures: Sequence[Failure], *, proven: bool = False) -> list[Failure]:
        """The failures that a check of the repaired model does not repeat. `proven` wants a verdict on every leaf."""
        paths, model = {failure.path for failure in failures}, self._model
        if not any(chosen := [path in paths for path in model.paths]):
            return []
        self._show("the model without its culprits")
        function = FlatFunction(mended(model.trace, self._workshop.repairs), model.arrays, model.paths, chosen)
        again = Run(self._options_for(failures)).report(function, [])
        left = {failure.path for failure in again.failures}
        return [] if None in left or (proven and again.unresolved) else [f for f in failures if f.path not in left]

    def _explained(self, failures: Sequence[Failure]) -> dict[Suspect, list[Failure]]:
        touched = {
            suspect: [f for f in failures if f.path in leaves or any(_alike(own, f) for own in suspect.failures)]
            for suspect, leaves in self._reached.items()
        }
        testable = [f for f in failures if f.path and f.path not in self._unmended]
        testable = [f for f in testable if any(f in found for found in touched.values())]
        left = set(testable) - set(self._cured(testable))
        return {suspect: [f for f in found if f not in left] for suspect, found in touched.items()}

    def _leaf_failures(self) -> list[Failure]:
        failures = []
        for path, array in zip(self._model.paths, self._model.arrays, strict=True):
            if not any(path in leaves for leaves in self._reached.values()):
                continue
            position, before, after, _ = self._changes[path]
            index = tuple(map(int, np.unravel_index(position, array.shape)))
            part = "imag" if abs((before - after).imag) > abs((before - after).real) else "real"
            value, actual, expected = (getattr(x, part) for x in (np.asarray(array)[index].item(), before, after))
            output = "output" if sum(y.size for y in self._model.trace.out_avals) == 1 else None
            message, pattern = (
                "the gradient differs from the one without the culprits",
                None if np.isfinite(actual) else "nan",
            )
            failure = Failure("gradient", pattern, message, path, index, part * np.iscomplexobj(array), value, output)
            if path in self._unmended:
                failures.append(replace(failure, message="a wrong rule's result reaches this gradient"))
            else:
                failures.append(replace(failure, actual=actual, expected=expected))
        return failures

    def _culprits(self, explained: dict[Suspect, list[Failure]]) -> tuple[Culprit, ...]:
        """Rules first, and among them the innermost, and then those that explain most."""
        ranked = sorted(explained, key=lambda x: (not x.is_rule, -len(x.around), -len(explained[x])))
        culprits: dict[object, Culprit] = {}
        for x in ranked:
            (kind, name, defined), message = x.identity, x.failures[0].message if x.is_rule else _STOPPED
            found = Culprit(
                kind, name, x.source, defined, message, x.failures, x.visit.place.iterations * x.is_rule, x.calls
            )
            first = culprits.get(x.identity, found)  # One rule may be met both inside another and outside it.
            culprits[x.identity] = replace(first, explains=tuple(dict.fromkeys((*first.explains, *explained[x]))))
        return tuple(culprits.values())

    def _gaps(self) -> list[str]:
        """What the search could not examine."""
        notes = [
            f"{x.identity.name} at {x.source} could not be judged alone: {x.undecided}"
            for x in self._suspects
            if x.undecided
        ]
        if self._tour and self._tour.closed:
            notes.append(f"custom rules inside {some(sorted(self._tour.closed))} were not examined singly")
        if self._tour and self._tour.skipped:
            notes.append(f"custom rules were not examined in {count(self._tour.skipped, 'iteration')} of long loops")
        return notes


def _alike(own: Failure, failure: Failure) -> bool:
    """Whether a rule fails as the model does, in a way that need not show in the gradient at the given input."""
    if "error" in (own.pattern, failure.pattern):
        return own.message.partition(":")[0] == failure.message.partition(":")[0]
    if own.check != failure.check:
        return False
    return own.check in ("forward rule", "second order", "forward mode", "jit", "vmap") or "prob" in failure.where
