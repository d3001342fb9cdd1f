"""One run of the checker: the checks that the options ask for, at the given input and at its probes."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxops.gradcheck._diagnose import raised
from jaxops.gradcheck._function import FlatFunction, Mode
from jaxops.gradcheck._judge import Judge
from jaxops.gradcheck._precision import Rounding
from jaxops.gradcheck._probes import nudge, probes
from jaxops.gradcheck._report import Failure, GradientReport, Status, count, some
from jaxops.gradcheck._route import settle
from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import EPS64, RuleError, Subject
from jaxops.gradcheck._transforms import check_forward_mode, check_jit, check_value, check_vmap
from jaxops.gradcheck._verify import Findings, verify, verify_precision

_OTHER_ROW = 0.2  # how far the second row of a batch is from the first, so that a rule which mixes them is caught


@dataclass(frozen=True)
class Options:
    """See `check_gradients`."""

    seed: int
    probe: bool
    order: int
    mode: Mode
    forward: bool
    jit: bool
    vmap: bool
    forward_rule: bool
    rtol: float | None
    max_elements: int
    float64: bool


class Run:
    """Later checks rely on the earlier ones, so the run ends with the first stage that finds a fault."""

    def __init__(self, options: Options) -> None:
        self._options, self._rng = options, np.random.default_rng(options.seed)
        self._found, self._kinks = Findings(), 0
        self._covered: list[str] = []
        self._reference_dtype: str | None = None
        self._resolution: float | None = None
        self._site: Site | None = None

    @property
    def met_non_finite(self) -> bool:
        """Whether a NaN or an infinity at the given input may be why the check did not pass."""
        if (site := self._site) is None or self._found.clean:
            return False
        value, gradient = site.subject.given_pullback(site.point, site.cotangents[0])
        is_masked = not self._found.unresolved and not np.isnan(value).any()  # Infinite logits hinder no verdict.
        return not (np.isfinite(gradient).all() and (is_masked or np.isfinite(value).all()))

    def report(self, function: FlatFunction, references: Sequence[FlatFunction]) -> GradientReport:
        """`references` are forms of one reference, of which the first that runs is used."""
        found = self._found
        if function.skipped:
            found.notes.append(f"skipped, being empty or not floating point: {some(function.skipped)}")
        if site := self._prepare(function, references, "gradient"):
            self._site = site
            self._check(site)
        status: Status = "fail" if found.failures else "inconclusive" if found.unresolved else "pass"
        lists = tuple(found.failures), tuple(found.unresolved), tuple(self._covered), tuple(found.notes)
        return GradientReport(status, *lists, self._reference_dtype, self._resolution, self._kinks, self._options.seed)

    def _prepare(self, function: FlatFunction, references: Sequence[FlatFunction], check: str) -> Site | None:
        options, first_order = self._options, check == "gradient"
        if not function.inputs.size:
            if not function.inputs.has_empty:
                why = "the selected arguments hold no floating-point array to differentiate by"
                hint = f"; skipped {some(function.skipped)}" if function.skipped else ""
                raise ValueError(f"check_gradients: {why}{hint}")
            self._covered.append("nothing: the floating-point arguments are empty, and so is their gradient")
            return None
        try:
            subject = Subject(function, self._rng, options.mode, options.rtol)
        except RuleError as error:
            what = "jax.vjp" if options.mode == "reverse" else "jax.jvp"
            failure = raised(check, what if first_order else "differentiating the gradient", error.__cause__ or error)
            self._found.failures.append(failure)
            if "Reverse-mode differentiation does not work" in failure.message:
                self._found.notes.append("reverse=False checks a function that has forward mode only")
            return None
        if not subject.outputs.size:
            if not subject.outputs.has_empty:
                raise ValueError("check_gradients: f returns no floating-point array, so it has no derivative")
            self._covered.append("nothing: the floating-point outputs are empty")
            return None
        measured = self._reference(references, subject) if references else subject
        site, doubt = settle(measured, float64=options.float64, jvp=options.forward and first_order and not references)
        self._doubt = f"{doubt}, so it was measured in {measured.reference_dtype} instead" if doubt else None
        if references:
            subject.use(None)
            subject.reference, subject.eps = measured, measured.eps
        return Site(subject, function.point) if references else site

    def _reference(self, forms: Sequence[FlatFunction], subject: Subject) -> Subject:
        """The reference needs no derivative; where it has one, that speeds the check."""
        for form, mode in [(form, mode) for form in forms for mode in (subject.mode, "none")]:
            with contextlib.suppress(Exception):
                reference = Subject(form, self._rng, mode)
                break
        else:
            reference = Subject(forms[-1], self._rng, "none")  # Its exception belongs to the caller.
        ours, theirs = ([leaf.shape for leaf in each.outputs.leaves] for each in (subject, reference))
        if ours != theirs:
            raise ValueError(f"check_gradients: f returns floats of shapes {ours}, but the reference of {theirs}")
        return reference

    def _check(self, site: Site) -> None:
        options, subject, failures = self._options, site.subject, self._found.failures
        self._adopt(findings := self._at(site))
        self._kinks += findings.kinked
        if findings.sweeps:
            self._describe(subject, findings)
        if not findings.clean:
            return
        checked = [site, *self._probe(site)] if options.probe else [site]
        if options.jit and not failures:
            self._add(check_jit(Rounding(site)), "agreement with and without jit")
        if options.vmap and not failures:
            point = nudge(site, _OTHER_ROW)
            other = site if point is None else Site(subject, subject.inputs.round(point), "in a batch")
            rows = [site, site if Rounding(other).mismatch() else other]
            self._add(check_vmap([Rounding(row) for row in rows]), "agreement under vmap")
        if options.order == 2 and not failures:
            self._second_order(subject, checked)

    def _at(self, site: Site, *, first_order: bool = True) -> Findings:
        options, subject, is_probe = self._options, site.subject, bool(site.where)
        elementwise = site.point.size <= options.max_elements and not is_probe  # Probes are many, projections cheap.
        judge, rounding, doubt = Judge(site), Rounding(site), None
        if is_probe and (mismatch := rounding.mismatch()):
            return Findings(unresolved=[mismatch])
        if first_order and subject.reference:
            value = subject.given_value(site.point)
            if failure := check_value(judge, value, "value"):
                return Findings([failure])
            doubt = check_value(judge, value, "value", noise=False)
        if first_order and options.forward_rule and (failure := check_value(judge, rounding.value, "forward rule")):
            return Findings([failure])
        findings = verify(judge, elementwise=elementwise, interior_only=is_probe)
        if doubt:
            values = f"{doubt.output} is {doubt.actual:.7g}, and {doubt.expected:.7g} in the reference"
            findings.unresolved.append(f"{values}; rounding may explain that, so raise rtol if it is expected")
        if findings.clean:
            verify_precision(rounding, findings)
        if findings.clean and first_order and options.forward:
            findings.failures += filter(None, [check_forward_mode(judge, elementwise)])
        return findings

    def _adopt(self, findings: Findings, prefix: str = "") -> None:
        self._found.failures += findings.failures
        self._found.notes += findings.notes
        self._found.unresolved += [prefix + reason for reason in findings.unresolved]
        if self._doubt:
            (self._found.unresolved if findings.unresolved else self._found.notes).append(prefix + self._doubt)

    def _add(self, failure: Failure | None, description: str) -> None:
        self._covered.append(description)
        self._found.failures += filter(None, [failure])

    def _probe(self, site: Site) -> list[Site]:
        passed, tried, outside, singular = [], [], [], []
        for description, point in probes(site):
            if point is None:
                outside.append(description)
                continue
            variant = Site(site.subject, point, f"by probing with {description}")
            findings = self._at(variant)
            if findings.unresolved and not findings.failures:
                singular.append(description)
                continue
            tried.append(description + " (a kink)" * findings.kinked)
            self._kinks += findings.kinked
            self._found.failures += [_only_when_probed(f) if f.check == "gradient" else f for f in findings.failures]
            if self._found.failures:
                break
            passed.append(variant)
        self._covered.append(f"probes: {', '.join(tried) or 'none'}")
        reasons = {"being outside the domain": outside, "having no derivative that can be measured": singular}
        for why, names in reasons.items():
            self._found.notes += [f"probes left out, {why}: {', '.join(names)}"] if names else []
        return passed

    def _second_order(self, first: Subject, sites: list[Site]) -> None:
        """The gradient is checked like any other function, of the input and of the cotangent."""
        paths, outputs = [leaf.path for leaf in first.inputs.leaves], first.outputs.leaves
        names = paths + [f"cotangent of {leaf.path}" for leaf in outputs]

        def gradient_of(subject: Subject) -> FlatFunction:
            def gradient(*arrays: jax.Array) -> dict[str, jax.Array]:
                return dict(zip(paths, subject.value_and_vjp(*arrays)[len(outputs) :], strict=True))

            arrays = subject.inputs.split(sites[0].point) + subject.outputs.split(sites[0].cotangents[0])
            return FlatFunction(gradient, arrays, names, [True] * len(names), "gradient")

        if first.reference and first.reference.mode == "none":
            self._found.unresolved.append("second order: it needs a reference that JAX can differentiate")
            return
        self._covered.append(f"second order, {first.mode} over {first.mode}")
        references = [gradient_of(first.reference)] if first.reference else []
        if (given := self._prepare(gradient_of(first), references, "second order")) is None:
            return
        for site in sites:
            point = np.concatenate([site.point, site.cotangents[0]])
            findings = self._at(Site(given.subject, point, site.where) if site.where else given, first_order=False)
            self._found.failures += [replace(failure, check="second order") for failure in findings.failures]
            if not site.where:
                self._adopt(Findings(unresolved=findings.unresolved), "second order: ")
            if findings.failures:
                return

    def _describe(self, subject: Subject, findings: Findings) -> None:
        sweeps, notes = findings.sweeps, self._found.notes
        projections = count(sum(sweep.projections for sweep in sweeps.values()), "random projection")
        for elementwise, how in ((True, "element by element"), (False, f"by {projections} and bisection")):
            if leaves := [leaf for leaf, sweep in sweeps.items() if sweep.elementwise == elementwise]:
                size = count(sum(leaf.span.stop - leaf.span.start for leaf in leaves), "element")
                until = "" if findings.clean else ", until the verdict was clear"
                paths = some([leaf.path for leaf in leaves])
                self._covered.append(f"{paths}: {size}, {how}, for 2 random cotangents{until}")

        self._reference_dtype = subject.reference_dtype.name
        error, scale = (max(getattr(sweep, name) for sweep in sweeps.values()) for name in ("error", "scale"))
        reference = f"finite differences{' of the reference' * bool(subject.reference)} in {self._reference_dtype}"
        if scale > error > 0:
            self._resolution = float(error / scale)
            reference += f", good to {self._resolution:.1e} of the largest gradient"
        elif findings.clean and not findings.kinked:
            reference += f", which find the function flat to within {error:.1e}"
        self._covered.append(f"{reference}; relative tolerance {subject.rtol:.2g}")
        if subject.eps != EPS64:
            notes.append("float64 was not available for this function, so smaller errors would go unseen")
        if findings.clean and subject.wide is not None and subject.dtype != subject.wide:
            self._covered.append(f"the rule in {subject.reference_dtype} and in {subject.dtype}")
        if subject.dtype not in [leaf.dtype for leaf in subject.inputs.leaves]:
            notes.append(f"the function works in {subject.dtype} inside, which sets the tolerance")
        if findings.clean:
            extras = {"the forward rule's value": self._options.forward_rule, "forward mode": self._options.forward}
            extras["the value, against the reference's"] = subject.reference is not None
            self._covered += [name for name, done in extras.items() if done]
            if findings.kinked:
                notes.append("the input is at a kink; the rule gives a valid subgradient there, and is right nearby")
            if faint := sum(sweep.faint for sweep in sweeps.values()):
                notes.append(f"{count(faint, 'element')} of the gradient can only be confirmed as too small to measure")


def _only_when_probed(failure: Failure) -> Failure:
    pattern = "nan" if failure.pattern == "nan" else "ties"
    return replace(failure, pattern=pattern, message=f"only at ties or zeros; {failure.message}")
