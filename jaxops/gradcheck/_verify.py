"""Verifies a reverse-mode rule at one point."""

from dataclasses import dataclass, field

import numpy as np

from jaxops.gradcheck._bias import Survey
from jaxops.gradcheck._diagnose import diagnose, failure_at, measured, weighted
from jaxops.gradcheck._exact import exact_gradient
from jaxops.gradcheck._judge import Judge, Reading
from jaxops.gradcheck._kinks import Neighbourhood, check_subgradient
from jaxops.gradcheck._layout import Leaf, peak
from jaxops.gradcheck._precision import Rounding
from jaxops.gradcheck._probes import nudge
from jaxops.gradcheck._report import Failure, count, some
from jaxops.gradcheck._slopes import Ladder, Site
from jaxops.gradcheck._subject import EPS32
from jaxops.gradcheck._sweep import Sweep, sweep_blocks, sweep_elements

_NEARBY = 1e-3  # a relative move: far beyond float64's steps, and too short to reach another kind of point
_EXAMINED = 12  # elements with a NaN gradient, whose slopes are measured
_JUMP = 1e6  # Where the noise is this many times that nearby, rounding picks among far-apart values.
_FEW = 4  # elements, which cost no more to read singly than to project


@dataclass
class Findings:
    failures: list[Failure] = field(default_factory=list)
    unresolved: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sweeps: dict[Leaf, Sweep] = field(default_factory=dict)
    kinked: bool = False

    @property
    def clean(self) -> bool:
        return not self.failures and not self.unresolved


def verify(judge: Judge, *, elementwise: bool, interior_only: bool) -> Findings:
    """Holds the rule against finite differences, and against the subdifferential if the point is a kink.

    Args:
        elementwise: measure each element, instead of projections.
        interior_only: demand nothing of the rule at the edge of the function's domain.
    """
    site, findings, around = judge.site, Findings(), Neighbourhood(judge.site)
    _check_finite_value(site, findings)
    if not site.finite.any():
        return findings
    _check_finite_gradient(judge, findings, interior_only)
    if not findings.failures:
        _sweep(judge, findings, elementwise=elementwise, around=around)
    _excuse_if_singular(site, findings)
    if findings.failures:
        return findings
    singular = bool(findings.unresolved) and not interior_only
    if findings.kinked or singular or (elementwise and not findings.unresolved and _disagrees_jointly(judge)):
        _verify_nearby(site, findings, elementwise)
    if findings.kinked and findings.clean and (failure := check_subgradient(around)):
        findings.failures.append(failure)
        _excuse_if_singular(site, findings, torn=around.tears())
    if not findings.failures and not interior_only:
        _check_bias(judge, findings)
    return findings


def verify_precision(rounding: Rounding, findings: Findings) -> None:
    """Holds the rule in the given dtypes against its verified float64 self."""
    site, subject = rounding.site, rounding.subject
    if subject.wide is None:
        return
    value, gradient = subject.given_pullback(site.point, site.cotangents[0])
    if (lost := np.flatnonzero(site.finite & ~np.isfinite(value))).size:
        name = subject.outputs.name(lost[0])
        findings.unresolved.append(f"{name} is {value[lost[0]]} in {subject.dtype}, though finite in {subject.wide}")
    elif (position := rounding.worst_gradient(gradient)) is not None:
        dtype = subject.inputs.leaf_at(position).dtype
        pattern, what = "precision", f"wrong in {dtype}, by more than rounding"
        if not np.isfinite(gradient[position]):
            pattern, what = "nan", f"{'NaN' if np.isnan(gradient[position]) else 'infinite'} in {dtype}"
        message = f"the rule is right in {subject.wide} but {what}"
        values = weighted(site, actual=gradient[position], expected=rounding.gradient[position])
        findings.failures.append(failure_at(site, position, "precision", pattern, message, **values))
        _excuse_if_singular(site, findings)
    elif (lost := np.flatnonzero(~np.isfinite(gradient))).size:
        dtype = subject.inputs.leaf_at(lost[0]).dtype
        findings.unresolved.append(f"the gradient for {subject.inputs.name(lost[0])} is too large for {dtype}")


def _check_bias(judge: Judge, findings: Findings) -> None:
    """So far, half precision and references had room for rounding, in which a small factor or a term can hide."""
    site, subject = judge.site, judge.subject
    half = subject.given_eps > EPS32
    if not (half or subject.reference) or subject.eps > EPS32 or (exact := exact_gradient(site)) is None:
        return
    survey = Survey(site, exact)
    for bias in survey.biases():
        if subject.solver_error:
            where = subject.inputs.name(bias.position)
            findings.unresolved.append(f"at {where}, {bias.message}; the solver's tolerance may be the cause")
        else:
            values, pattern = measured(site, judge.read(bias.position)), "factor" if bias.factor else None
            findings.failures.append(failure_at(site, bias.position, "gradient", pattern, bias.message, **values))
    if findings.failures:
        findings.unresolved.clear()
    elif half and findings.clean and not exact.known.all():
        why = "to look for a small error in so large an input, the checker needs a reference that JAX can differentiate"
        findings.unresolved.append(f"{why}; or try a smaller input")
    elif half and findings.clean and (blurred := survey.blurred()):
        noisy = f"the gradient for {some([leaf.path for leaf in blurred])} is too noisy"
        findings.unresolved.append(f"{noisy} to show an error of {subject.bias_tolerance:.1%}; raise rtol to accept it")


def _excuse_if_singular(site: Site, findings: Findings, *, torn: bool = False) -> None:
    """No rule is wrong where the function jumps, as eigenvectors do at equal eigenvalues, even if no axis shows it."""
    if findings.failures and (point := nudge(site, _NEARBY)) is not None:
        direction = _direction(site) * np.where(point < site.point, -1, 1)
        chaotic = peak(site.noise) > _JUMP * peak(Site(site.subject, point).noise)
        if torn or chaotic or not Ladder(site, np.arange(site.point.size), direction).climb().converged:
            findings.failures.clear()
            findings.unresolved.append("the function jumps or is infinitely steep when its inputs move together")


def _direction(site: Site) -> np.ndarray:
    return site.scales / site.scales.max() * site.subject.rng.uniform(0.5, 1, site.point.size)


def _check_finite_value(site: Site, findings: Findings) -> None:
    """An output that stays infinite as the input moves, such as a masked logit, has no derivative to get wrong."""
    if site.finite.all():
        return
    subject = site.subject
    step = _NEARBY * site.scales * subject.rng.uniform(0.5, 1, site.point.size)
    masked = np.isinf(site.value) & site.finite.any()
    for sign in (1, -1):
        masked &= subject.value(site.point + sign * step) == site.value
    if (bad := np.flatnonzero(~site.finite & ~masked)).size:
        what = "NaN" if np.isnan(site.value[bad[0]]) else site.value[bad[0]]
        others = f", one of {bad.size:,} values that are not finite" if bad.size > 1 else ""
        findings.unresolved.append(f"{subject.outputs.name(bad[0])} is {what}{others}; try an input inside the domain")
    if masked.any():
        findings.notes.append(f"{count(int(masked.sum()), 'constant, infinite output')} got a cotangent of 0")


def _check_finite_gradient(judge: Judge, findings: Findings, interior_only: bool) -> None:
    """A NaN or an infinity is the rule's fault, unless the function lacks a finite slope at one such element."""
    site = judge.site
    if not (bad := np.flatnonzero(~np.isfinite(site.gradients).all(axis=0))).size:
        return
    likeliest = np.lexsort((site.point[bad] != 0, ~np.isinf(site.gradients[0, bad])))
    examined = bad[likeliest[:_EXAMINED]].tolist()
    readings = [Reading(p, Ladder(site, np.array([p]), np.ones(1)).climb()) for p in examined]
    for reading in readings:
        slope = reading.slope
        at_edge = not np.isfinite(slope.left + slope.right).all()
        if not (slope.converged or judge.resolved(slope, 0.0)) or (at_edge and interior_only):
            findings.unresolved.append(_why_unresolved(site, reading))
            return
    position = readings[0].position
    row = int(np.isfinite(site.gradients[0, position]))
    what = "NaN" if np.isnan(site.gradients[row, position]) else "an infinity"
    if not site.finite.all():
        name = site.subject.inputs.name(position)
        findings.unresolved.append(f"the rule gives {what} for {name}, perhaps because some outputs are not finite")
        return
    message = f"the rule gives {what} in {count(bad.size, 'element')}, where the function and its slopes are finite"
    findings.failures.append(failure_at(site, position, "gradient", "nan", message, **measured(site, readings[0], row)))


def _sweep(judge: Judge, findings: Findings, *, elementwise: bool, around: Neighbourhood | None) -> None:
    """Covers every leaf. Given a neighbourhood, elements at a kink are left for the subgradient check."""
    site = judge.site
    usable = np.isfinite(site.gradients).all(axis=0)
    jumps = around.jumps() if around else np.zeros(site.point.size, bool)
    for leaf in judge.subject.inputs.leaves:
        if not (positions := leaf.span.start + np.flatnonzero(usable[leaf.span])).size:
            continue
        if elementwise or positions.size <= _FEW:
            sweep = sweep_elements(judge, positions)
        else:
            sweep = sweep_blocks(judge, positions, kinks_expected=bool(jumps[leaf.span].any()), split_kinks=not around)
        if around and sweep.wrong:
            jumps |= around.jumps(thorough=True)
        findings.sweeps[leaf] = sweep
        findings.kinked |= sweep.kinked or bool(jumps.any())
        if wrong := [reading for reading in sweep.wrong if not jumps[reading.position]]:
            findings.failures.append(diagnose(judge, leaf, wrong))
        elif sweep.unresolved:
            others = len(sweep.unresolved) - 1
            likewise = f" (and {count(others, 'other element')})" if others else ""
            findings.unresolved.append(_why_unresolved(site, sweep.unresolved[0]) + likewise)
        elif sweep.abandoned:
            noisy = f"projections over {count(sweep.abandoned, 'element')} of {leaf.path} stayed too noisy"
            findings.unresolved.append(f"{noisy} to vouch for each of them; try a smaller input")


def _disagrees_jointly(judge: Judge) -> bool:
    """Some kinks, like a median's at a tie, show only when several elements move together."""
    site, direction = judge.site, _direction(judge.site)
    slope = Ladder(site, np.arange(site.point.size), direction).glance()
    terms = site.gradients * direction
    allowed = slope.error + judge.tolerance(np.abs(terms).sum(axis=1), np.abs(terms).max(axis=1))
    return slope.kinked or bool(np.any(np.abs(terms.sum(axis=1) - slope.value) > allowed))


def _verify_nearby(site: Site, findings: Findings, elementwise: bool) -> None:
    """Verifies the rule on the smooth pieces around a kink or a singular point."""
    where = f"{site.where}, then moved off its kinks" if site.where else "near the given input, off its kinks"
    for _ in range(2):
        if (point := nudge(site, _NEARBY)) is None:
            findings.unresolved.append("no point near this one is inside the function's domain")
            return
        nearby, judge = Findings(), Judge(Site(site.subject, point, where))
        _check_finite_gradient(judge, nearby, interior_only=True)
        if not nearby.failures:
            _sweep(judge, nearby, elementwise=elementwise and not site.where, around=None)
        findings.failures += nearby.failures
        if findings.failures or findings.unresolved:
            return
        findings.unresolved += [f"{where}: {reason}" for reason in nearby.unresolved]


def _why_unresolved(site: Site, reading: Reading) -> str:
    slope, at = reading.slope, f"{site.subject.inputs.name(reading.position)} = {site.point[reading.position]:.9g}"
    figures = "{expected:.6g} +/- {error:.2g}, and the rule gives {actual:.6g}".format(**measured(site, reading))
    if reading.doubtful:
        solves = site.subject.iterative or not site.subject.reference
        cause = "rounding or a solver's tolerance" if solves else "rounding"
        return f"at {at}, the slope is {figures}; {cause} may explain that, so raise rtol if it is expected"
    if slope.noise_limited and np.isfinite(slope.error).all():
        return f"at {at}, rounding of values as large as {peak(site.value):.3g} hides the slope: it is {figures}"
    return f"at {at}, finite differences do not converge; the function jumps, is infinitely steep or is not defined"
