"""Finite differences that know their own error.

No single step suits every function, so a slope is read from a geometric ladder of steps. Each rung gives Richardson
estimates of several orders. An estimate's error is the function's rounding noise, which is measured, divided by the
step, plus a multiple of its distance from the next rung's estimate. Small steps have the last word (Lepski's rule): a
large step may look converged and yet have stepped over a kink or a ripple, so it counts only while it agrees with all
the smaller ones.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._subject import EPS32, EPS64, ByPrecision, Subject

NOISE_MARGIN = 6  # standard deviations
ULPS = 4  # what a short computation loses to rounding
_TINY = 1e-307  # keeps a divisor from being 0
_SECOND_COTANGENT = ByPrecision(-256, -256, -2)  # large enough to expose clipping, but not to overflow half precision
_NOISE_LINES = ((8, 1), (8, 0.7), (1, 0.45))  # spacings a * eps**b: too short for any curvature to look like noise
_NOISE_POINTS = 12  # on a line; they give the noise to within a factor of 2
_DEVIATION = 0.3  # over the mean third difference, sqrt(pi / 2) / sqrt(20); and of one rounding, in units of eps
_RATIO = ByPrecision(3.7, 1.9, 1.45)  # of steps; not round, so that they resonate with no period and no float grid
_FIRST_STEP, _COARSE_FIRST_STEP = 1e-6, 0.3  # near the best for a central difference: in float64, and in eps**(1/3)
_SHORTEST = ByPrecision(16, 16, 1)  # step, in units in the last place
_LONGEST = ByPrecision(2**-8, 1, 1)  # step, as a share of the input; float64 needs no long ones
_NINE_PLACES = 0.57  # the power of eps to which a sum such as 1 + x rounds a small x
_RUNGS = 4  # the fewest that give Richardson estimates of every order that helps
_MARGIN = ByPrecision(8, 1, 1)  # on the distance between estimates; only float64 has digits to spare
_GAIN = np.array([1.5, 1.5, 0.75])[:, None]  # on the noise, for a left, a right and a central difference
_MOSTLY_NOISE = 3  # An error within this many times its noise would not shrink with other steps.
_EDGE_MARGIN = 4  # on the error at a domain's edge, where fractional powers are common and converge slowly
_SLIGHTEST_KINK = 1e-7  # as a share of the slope; below any tolerance
_CONVERGED = 0.05  # the error as a share of the slope; at a jump or a pole it stays near 1
_TURNED = 30  # An error of this many times the best so far does not come down again.
_SAMPLED = 999  # elements of a direction, whose median sets the step


class Site:
    """A point at which the rule is checked, with the cotangents to check it for.

    The two cotangents differ in every sign and in size, which exposes a rule that is not linear. No weight is near
    0, so no output is overlooked; outputs that are not finite get none.
    """

    def __init__(self, subject: Subject, point: np.ndarray, where: str = "") -> None:
        self.subject, self.point, self.where = subject, point, where
        self.value = subject.value(point)
        self.finite = np.isfinite(self.value)
        rng, size = subject.rng, self.value.size
        weights = rng.uniform(0.5, 2, (2, size)) * rng.choice([-1.0, 1.0], size) * self.finite
        weights[1] *= _SECOND_COTANGENT.at(subject.rule_eps)
        self.cotangents = np.stack([subject.outputs.round(row) for row in weights])

    @cached_property
    def gradients(self) -> np.ndarray:
        return np.stack([self.subject.gradient(self.point, cotangent) for cotangent in self.cotangents])

    @cached_property
    def scales(self) -> np.ndarray:
        """The size of each element. Zeros and infinities take that of their neighbours."""
        sizes = np.where(np.isfinite(self.point), np.abs(self.point), 0)
        typical = self.subject.inputs.per_leaf(sizes, lambda leaf: np.median(leaf[leaf > 0]) if leaf.any() else 1.0)
        return np.where(sizes > 0, sizes, typical)

    @cached_property
    def noise(self) -> np.ndarray:
        """The rounding error of each output, from third differences along short lines (after Moré and Wild).

        An output that does not move along one line is measured along a longer one. If it never moves it may have
        been absorbed, like the loss log(1 + 1e-20), so it is given the noise that numbers near 1 have.
        """
        subject, eps = self.subject, self.subject.eps
        noise, moved = np.zeros(self.value.size), np.zeros(self.value.size, bool)
        for spacing in [a * eps**b for a, b in _NOISE_LINES] if eps <= EPS32 else [eps]:
            if np.all(moved | ~self.finite):
                break
            step = spacing * self.scales * subject.rng.uniform(0.5, 2, self.point.size)
            step *= np.where(self.point > 0, -1, 1)  # towards 0, and up from it: the likelier side of a domain's edge
            line = subject.values(self.point + (1 + np.arange(_NOISE_POINTS))[:, None] * step)
            deviation = _DEVIATION * np.abs(np.diff(line, n=3, axis=0)).mean(axis=0)
            fresh = ~moved & np.isfinite(deviation) & (line != line[0]).any(axis=0)
            noise[fresh] = deviation[fresh]
            moved |= fresh
        noise = np.maximum(noise, _DEVIATION * eps * np.abs(np.where(self.finite, self.value, 0)))
        absorbed = min(eps, peak(noise[moved])) if moved.any() else eps
        return np.where(moved, noise, np.maximum(noise, absorbed)) + _TINY

    @property
    def given_noise(self) -> np.ndarray:
        """The same in the given precision."""
        return self.noise * self.subject.given_eps / self.subject.eps

    def weighted_noise(self, outputs: np.ndarray) -> np.ndarray:
        """A bound, for each cotangent, on the noise that the chosen outputs add to a difference."""
        return NOISE_MARGIN * norm(self.cotangents[:, outputs] * self.noise[outputs])

    def changes(self, positions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """How each output moves for each row of `steps`.

        Subtracting before weighting keeps the noise of the unmoved outputs out of the sum.
        """
        points = np.tile(self.point, (len(steps), 1))
        for point, step in zip(points, steps, strict=True):
            point[positions] += step
        changes = self.subject.values(points) - self.value
        return changes if self.finite.all() else np.where(self.finite, changes, 0)

    def central(self, positions: np.ndarray, direction: np.ndarray, step: float) -> np.ndarray:
        """A plain difference quotient for each output; central unless one side is outside the domain."""
        up, down = self.changes(positions, np.outer([step, -step], direction))
        return np.where(np.isfinite(up - down), (up - down) / 2, np.where(np.isfinite(up), up, -down)) / step


@dataclass(frozen=True)
class Slope:
    """A directional derivative. The arrays hold one entry for each cotangent."""

    value: np.ndarray
    error: np.ndarray
    left: np.ndarray
    right: np.ndarray
    magnitude: np.ndarray  # what the value would be if the outputs did not cancel
    secant: np.ndarray  # the steeper side at the longest step, a scale for points where the derivative vanishes
    step: float
    kinked: bool
    noise_limited: bool  # as opposed to limited by slow or no convergence

    @property
    def converged(self) -> bool:
        """False at a jump or where the slope is infinite."""
        size = np.fmax(np.abs(self.left), np.abs(self.right))
        return bool(np.isfinite(self.error).all() and (self.noise_limited or np.all(self.error <= _CONVERGED * size)))


class _Estimates(NamedTuple):
    value: np.ndarray
    error: np.ndarray
    noise: np.ndarray
    rung: np.ndarray


class Ladder:
    """Differences of a function along one direction; `direction` holds the components at `positions`."""

    def __init__(self, site: Site, positions: np.ndarray, direction: np.ndarray) -> None:
        self.site, self.positions, self.direction = site, positions, direction
        self.moved = np.zeros(site.value.size, bool)
        self._rungs: dict[int, np.ndarray] = {}
        eps, scales = site.subject.eps, site.scales[positions] / np.abs(direction)
        self._log_ratio, self._margin = math.log(_RATIO.at(eps)), _MARGIN.at(eps)
        first = _FIRST_STEP if eps == EPS64 else _COARSE_FIRST_STEP * np.cbrt(eps)
        self._base = first * float(np.median(scales[:: 1 + scales.size // _SAMPLED]))
        self._ulp = float(scales.min()) * eps  # A step is rounded by up to half of it, which the noise may not show.
        self._lowest = self._ulp * _SHORTEST.at(eps)
        self._reach = max(float(scales.max()), 1 / peak(direction))
        self._highest = self._reach * _LONGEST.at(eps)

    def glance(self) -> Slope:
        """Four steps that suit most functions. Good enough to confirm a rule, but not to condemn one."""
        return self._read(range(_RUNGS))

    def climb(self) -> Slope:
        """Every step from the last bits of the input up to a small fraction of its size, or of 1."""
        return self._between(self._lowest, self._highest)

    def climb_further(self) -> Slope:
        """Longer steps too, for a slope that is small beside the function's value."""
        return self._between(self._lowest, self._reach * 2)

    def climb_coarsely(self) -> Slope:
        """As if the input were rounded to nine places, which part of a function like x + log(1 + x) may do to it."""
        grain = self._reach * self.site.subject.eps**_NINE_PLACES
        return self._between(grain, self._highest, grain)

    def _between(self, low: float, high: float, grain: float = 0) -> Slope:
        first, last = (round((math.log(max(h, _TINY)) - math.log(self._base)) / self._log_ratio) for h in (low, high))
        return self._read(range(min(first, last - _RUNGS), last + 1), grain)

    def _step(self, rung: int) -> float:
        return math.exp(min(math.log(self._base) + rung * self._log_ratio, -math.log(_TINY)))

    def _measure(self, rungs: list[int]) -> None:
        """Records the weighted change forwards and backwards, then its size without cancellation."""
        steps = np.array([self._step(rung) for rung in rungs])
        changes = self.site.changes(self.positions, np.outer([steps, -steps], self.direction))
        (up, down), weights = np.split(changes, 2), self.site.cotangents.T
        size = np.fmax(np.abs(up), np.abs(down))
        self.moved |= (size > 0).any(axis=0)
        rows = np.stack([up @ weights, -(down @ weights), size @ np.abs(weights)], 1)
        self._rungs.update(zip(rungs, rows, strict=True))

    def _read(self, rungs: range, grain: float = 0) -> Slope:
        site = self.site
        missing = [rung for rung in rungs if rung not in self._rungs]
        for group in [missing] if missing and site.subject.batch > 1 else ([rung] for rung in missing):
            self._measure(group)
        steps = np.array([self._step(rung) for rung in rungs])[:, None]
        right, left, size = np.array([self._rungs[rung] for rung in rungs]).swapaxes(0, 1) / steps
        noise = site.weighted_noise(self.moved if self.moved.any() else site.finite)
        noise = noise / steps + (ULPS * site.subject.eps + max(grain, self._ulp / 2) / steps) * size
        quotients = np.stack([left, right, (left + right) / 2], axis=1)
        growth = _RATIO.at(site.subject.eps) ** np.array([[1], [1], [2]])
        found = _extrapolate(quotients, noise[:, None] * _GAIN, growth, self._margin)
        floor = _MOSTLY_NOISE * self._margin * found.noise
        # At the edge of the domain, only one side exists.
        sides = [side for side in (0, 1) if np.isfinite(found.error[side]).all()]
        best = sides[0] if len(sides) == 1 else 2
        value, error = found.value[best], found.error[best]
        kinked, noise_limited = False, bool(np.all(error <= floor[best]))
        if len(sides) == 1:
            error = _EDGE_MARGIN * error
        elif len(sides) == 2:
            # A central difference converges beautifully to the wrong number at a kink, so it must answer to the sides.
            gap = np.abs(found.value[:2] - value).max(axis=0)
            one_sided = found.error[:2].sum(axis=0)
            kinked = bool(np.any(np.abs(found.value[0] - found.value[1]) > one_sided + _SLIGHTEST_KINK * np.abs(value)))
            noise_limited &= bool(np.all(gap <= floor[:2].sum(axis=0)))
            error = one_sided if kinked else error + gap
        (left_limit, right_limit, _), rung = found.value, found.rung[best, 0]
        magnitude, secant = np.nan_to_num([size[rung], np.fmax(np.abs(left[-1]), np.abs(right[-1]))], posinf=0)
        return Slope(value, error, left_limit, right_limit, magnitude, secant, steps[rung, 0], kinked, noise_limited)


def _extrapolate(quotients: np.ndarray, noise: np.ndarray, growth: np.ndarray, margin: float) -> _Estimates:
    """The best estimate of the limit of each column, whose rows are quotients at growing steps.

    A column's leading error term grows by `growth` from row to row, the next term by its square, and so on.
    """
    rungs = len(quotients) - 1
    orders = min(_RUNGS, rungs)
    values, errors, noises = np.full((3, orders, rungs, *quotients.shape[1:]), np.nan)
    for order in range(orders):
        rows = slice(rungs - order)
        values[order, rows], noises[order, rows] = quotients[:-1], noise[:-1]
        errors[order, rows] = noise[:-1] + margin * np.abs(np.diff(quotients, axis=0))
        factor = growth ** (order + 1)
        quotients = (factor * quotients[:-1] - quotients[1:]) / (factor - 1)
        noise = (factor * noise[:-1] + noise[1:]) / (factor - 1)
    errors[~np.isfinite(errors)] = np.inf
    best = errors.argmin(axis=0)[None]
    value, error, noise = (np.take_along_axis(table, best, axis=0)[0] for table in (values, errors, noises))

    # Stop climbing where a rung contradicts the ones below it, or where the error has turned upwards for good.
    low, high = np.fmax.accumulate(value - 2 * error), np.fmin.accumulate(value + 2 * error)
    spoiled = (low > high) | (error > _TURNED * np.minimum.accumulate(error))
    rung = np.where(np.logical_or.accumulate(spoiled), np.inf, error).argmin(axis=0)
    value, error, noise = (np.take_along_axis(table, rung[None], axis=0)[0] for table in (value, error, noise))
    return _Estimates(value, error, noise, rung)


def norm(rows: np.ndarray) -> np.ndarray:
    """Euclidean norms along the last axis, safe from overflow and underflow."""
    unit = np.abs(rows).max(axis=-1, initial=_TINY)
    return unit * np.sqrt(np.sum((rows / unit[..., None]) ** 2, axis=-1))
