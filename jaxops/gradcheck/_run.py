"""One run of the checker: the checks that the options ask for, at the given input and at its probes."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxops.gradcheck._diagnose import raised
from jaxops.gradcheck._judge import Judge
from jaxops.gradcheck._layout import FlatFunction
from jaxops.gradcheck._precision import Rounding
from jaxops.gradcheck._probes import nudge, probes
from jaxops.gradcheck._report import Failure, GradientReport, Status, count
from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import EPS64, RuleError, Subject
from jaxops.gradcheck._transforms import ForwardMode, check_forward_rule, check_jit, check_vmap
from jaxops.gradcheck._verify import Findings, verify, verify_precision


@dataclass(frozen=True)
class Options:
    """See `check_gradients`."""

    seed: int
    probe: bool
    order: int
    forward: bool
    jit: bool
    vmap: bool
    forward_rule: bool
    rtol: float | None
    max_elements: int
    float64: bool


class Run:
    """Later checks rely on the earlier ones, so the run ends with the first stage that finds a fault."""

    def __init__(self, function: FlatFunction, options: Options) -> None:
        self._function, self._options = function, options
        self._rng = np.random.default_rng(options.seed)
        self._failures: list[Failure] = []
        self._unresolved: list[str] = []
        self._covered: list[str] = []
        self._notes: list[str] = []
        self._reference_dtype: str | None = None
        self._resolution: float | None = None
        self._kinks = 0

    def report(self) -> GradientReport:
        if self._function.skipped:
            self._notes.append(f"skipped, being empty or not floating point: {_some(self._function.skipped)}")
        if subject := self._prepare(self._function, "gradient", "jax.vjp"):
            self._check(subject)
        status: Status = "fail" if self._failures else "inconclusive" if self._unresolved else "pass"
        return GradientReport(
            status=status,
            failures=tuple(self._failures),
            unresolved=tuple(self._unresolved),
            covered=tuple(self._covered),
            notes=tuple(self._notes),
            reference_dtype=self._reference_dtype,
            resolution=self._resolution,
            kinks=self._kinks,
            seed=self._options.seed,
        )

    def _prepare(self, function: FlatFunction, check: str, what: str) -> Subject | None:
        if not function.inputs.size:
            if not function.inputs.has_empty:
                raise ValueError(
                    "check_gradients: the selected arguments hold no floating-point array to differentiate by"
                    + (f"; skipped {_some(function.skipped)}" if function.skipped else "")
                )
            self._covered.append("nothing: the floating-point arguments are empty, and so is their gradient")
            return None
        try:
            subject = Subject(function, self._rng, float64=self._options.float64, rtol=self._options.rtol)
        except RuleError as error:
            self._failures.append(raised(check, what, error.__cause__ or error))
            return None
        if not subject.outputs.size:
            if not subject.outputs.has_empty:
                raise ValueError("check_gradients: f returns no floating-point array, so it has no derivative")
            self._covered.append("nothing: the floating-point outputs are empty")
            return None
        return subject

    def _check(self, subject: Subject) -> None:
        options = self._options
        self._forward_mode = ForwardMode(subject)
        site = Site(subject, self._function.point)
        findings = self._at(site)
        self._adopt(findings)
        self._describe(subject, findings)
        if not findings.clean:
            return
        checked = [site]
        if options.probe:
            checked += self._probe(site)
        if options.jit and not self._failures:
            self._add(check_jit(Rounding(site)), "agreement with and without jit")
        if options.vmap and not self._failures:
            # The rows differ, so that a rule which mixes them is caught.
            others = [Site(subject, subject.inputs.round(p), "in a batch") for p in [nudge(site, 0.2)] if p is not None]
            self._add(check_vmap([Rounding(row) for row in [site, *(others or [site])]]), "agreement under vmap")
        if options.order == 2 and not self._failures:
            self._second_order(subject, checked)

    def _at(self, site: Site, *, first_order: bool = True) -> Findings:
        options, is_probe = self._options, bool(site.where)
        elementwise = (
            site.point.size <= options.max_elements and not is_probe
        )  # Probes are many; projections are cheaper.
        judge, rounding = Judge(site), Rounding(site)
        if first_order and options.forward_rule and (failure := check_forward_rule(rounding)):
            return Findings([failure])
        findings = verify(judge, elementwise=elementwise, interior_only=is_probe)
        if findings.clean:
            verify_precision(rounding, findings)
        if findings.clean and first_order and options.forward:
            findings.failures += filter(None, [self._forward_mode.check(judge, elementwise)])
        return findings

    def _adopt(self, findings: Findings) -> None:
        self._failures += findings.failures
        self._unresolved += findings.unresolved
        self._notes += findings.notes
        self._kinks += findings.kinked

    def _add(self, failure: Failure | None, description: str) -> None:
        self._covered.append(description)
        self._failures += filter(None, [failure])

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
            self._failures += [_only_when_probed(failure) for failure in findings.failures]
            if self._failures:
                break
            passed.append(variant)
        self._covered.append(f"probes: {', '.join(tried) or 'none'}")
        if outside:
            self._notes.append(f"probes left out, being outside the domain: {', '.join(outside)}")
        if singular:
            self._notes.append(f"probes left out, having no derivative that can be measured: {', '.join(singular)}")
        return passed

    def _second_order(self, first: Subject, sites: list[Site]) -> None:
        """The gradient is checked like any other function, of the input and of the cotangent."""
        paths, outputs = [leaf.path for leaf in first.inputs.leaves], first.outputs.leaves

        def gradient(*arrays: jax.Array) -> dict[str, jax.Array]:
            return dict(zip(paths, first.value_and_vjp(*arrays)[len(outputs) :], strict=True))

        arrays = first.inputs.split(sites[0].point) + first.outputs.split(sites[0].cotangents[0])
        names = paths + [f"cotangent of {leaf.path}" for leaf in outputs]
        function = FlatFunction(gradient, arrays, range(len(arrays)), names, result_name="gradient")
        self._covered.append("second order, reverse over reverse")
        subject = self._prepare(function, "second order", "differentiating the gradient")
        if subject is None:
            return
        for site in sites:
            point = np.concatenate([site.point, site.cotangents[0]])
            findings = self._at(Site(subject, point, site.where), first_order=False)
            self._failures += [replace(failure, check="second order") for failure in findings.failures]
            if not site.where:
                self._unresolved += [f"second order: {reason}" for reason in findings.unresolved]
            if self._failures:
                return

    def _describe(self, subject: Subject, findings: Findings) -> None:
        sweeps = findings.sweeps
        if not sweeps:
            return
        projections = count(sum(sweep.projections for sweep in sweeps.values()), "random projection")
        for elementwise, how in ((True, "element by element"), (False, f"by {projections} and bisection")):
            if leaves := [leaf for leaf, sweep in sweeps.items() if sweep.elementwise == elementwise]:
                size = count(sum(leaf.span.stop - leaf.span.start for leaf in leaves), "element")
                until = "" if findings.clean else ", until the verdict was clear"
                self._covered.append(
                    f"{_some([leaf.path for leaf in leaves])}: {size}, {how}, for 2 random cotangents{until}"
                )

        self._reference_dtype = subject.reference_dtype.name
        error, scale = (max(getattr(sweep, name) for sweep in sweeps.values()) for name in ("error", "scale"))
        reference = f"finite differences in {self._reference_dtype}"
        if scale > error > 0:
            self._resolution = float(error / scale)
            reference += f", good to {self._resolution:.1e} of the largest gradient"
        elif findings.clean and not findings.kinked:
            reference += f", which find the function flat to within {error:.1e}"
        self._covered.append(f"{reference}; relative tolerance {subject.rtol:.2g}")
        if subject.eps != EPS64:
            self._notes.append("float64 was not available for this function, so smaller errors would go unseen")
        if findings.clean and subject.dtype != subject.reference_dtype:
            self._covered.append(f"the rule in {subject.reference_dtype} and in {subject.dtype}")
        if subject.dtype not in [leaf.dtype for leaf in subject.inputs.leaves]:
            self._notes.append(f"the function works in {subject.dtype} inside, which sets the tolerance")
        if findings.clean:
            extras = {"the forward rule's value": self._options.forward_rule, "forward mode": self._options.forward}
            self._covered += [name for name, done in extras.items() if done]
            if findings.kinked:
                self._notes.append(
                    "the input is at a kink; the rule gives a valid subgradient there, and is right nearby"
                )
            if faint := sum(sweep.faint for sweep in sweeps.values()):
                self._notes.append(
                    f"{count(faint, 'element')} of the gradient can only be confirmed as too small to measure"
                )


def _only_when_probed(failure: Failure) -> Failure:
    if failure.check != "gradient":
        return failure
    pattern = "nan" if failure.pattern == "nan" else "ties"
    return replace(failure, pattern=pattern, message=f"only at ties or zeros; {failure.message}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")
