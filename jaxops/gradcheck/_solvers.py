"""Tells a wrong rule from a solver that stopped a little short.

A solver's value is within its tolerance of the solution, but its slope need not be: that of bisection is 0. Over a long
step, however, a right rule adds up to the change of the value to within that tolerance, while the error of a wrong one
grows with the step.
"""

from collections.abc import Iterator

import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import LOOSEST

_STEPS = 0.3 / 3.0 ** np.arange(7)[::-1]  # as shares of the element, or of a typical one if that is larger
_AGREEING, _SPREAD = 3, 2  # A fault shows at this many steps in a row, with sizes within this factor.
_QUADRATURE_MARGIN = 3  # on the distance between two Gauss rules, which kinks on the way make large
_VANISHED = 0.25  # the share of a gap that may remain over a long step, if a solver is to explain it
_NODES = (3, 5)


def may_be_the_solver(site: Site, position: int, row: int, gap: float, tolerance: float) -> bool:
    """Whether stopping short can explain that the rule, for one of the site's cotangents, is `gap` from the slope."""
    subject, leaf = site.subject, site.subject.inputs.leaf_at(position)
    reach = max(float(site.scales[position]), float(np.median(site.scales[leaf.span])))
    # A rule gives 0 for a starting guess, which is then judged beside the value.
    largest = peak(site.gradients[row, leaf.span]) or peak(site.cotangents[row]) * peak(site.value) / reach
    loosest = LOOSEST.at(subject.given_eps) * largest
    gaps: list[float] = []
    best = np.inf
    steps = _STEPS if subject.iterative else _STEPS[-_AGREEING:]
    for step, (mean, error) in zip(steps, _mean_gaps(site, position, row, steps * reach), strict=True):
        gaps.append(mean if abs(mean) > error else np.nan)
        best = np.fmin(best, abs(mean) + error)
        last = np.array(gaps[-_AGREEING:]) / mean
        persists = len(last) == _AGREEING and last.max() <= _SPREAD * last.min()
        if persists and abs(mean) > tolerance + loosest / step:
            return False
    # With no test for convergence in sight, only a rule that long steps confirm gets the benefit of the doubt.
    return subject.iterative or bool(best <= min(tolerance + _VANISHED * loosest, _VANISHED * gap))


def _mean_gaps(site: Site, position: int, row: int, steps: np.ndarray) -> Iterator[tuple[float, float]]:
    """For each step, the rule's mean along it less the difference quotient, and the error of that mean."""
    cotangent = site.cotangents[row]

    def rule(offset: float) -> float:
        point = site.point.copy()
        point[position] += offset
        try:
            return float(site.subject.gradient(point, cotangent)[position] if offset else site.gradients[row, position])
        except Exception:  # The function may guard its domain by raising.
            return np.nan

    quadratures = [np.polynomial.legendre.leggauss(count) for count in _NODES]
    for step in steps:
        coarse, fine = (weights @ [rule(step * node) for node in nodes] / 2 for nodes, weights in quadratures)
        up, down = site.changes(np.array([position]), np.array([[step], [-step]])) @ cotangent
        yield float(fine - (up - down) / (2 * step)), _QUADRATURE_MARGIN * float(abs(fine - coarse))
