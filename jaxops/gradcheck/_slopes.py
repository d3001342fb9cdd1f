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
from jaxops.gradcheck._subject import EPS64, Subject

_NOISE_MARGIN = 6  # standard deviations
_ORDERS = 4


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
        weights[1] *= -256 if subject.rule_eps < 1e-6 else -2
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
        for spacing in (8 * eps, 8 * eps**0.7, eps**0.45) if eps < 1e-6 else (eps,):
            if np.all(moved | ~self.finite):
                break
            step = spacing * self.scales * subject.rng.uniform(0.5, 1.5, self.point.size)
            step *= np.where(self.point > 0, -1, 1)  # towards 0, and up from it: the likelier side of a domain's edge
            line = subject.values(self.point + np.arange(1, 13)[:, None] * step)
            deviation = 0.3 * np.abs(np.diff(line, 3, axis=0)).mean(axis=0)  # sqrt(pi / 2) / sqrt(20), rounded up
            fresh = ~moved & np.isfinite(deviation) & (line != line[0]).any(axis=0)
            noise[fresh] = deviation[fresh]
            moved |= fresh
        noise = np.maximum(noise, 0.3 * eps * np.abs(np.where(self.finite, self.value, 0)))
        absorbed = min(eps, peak(noise[moved])) if moved.any() else eps
        return np.where(moved, noise, np.maximum(noise, absorbed)) + 1e-307

    @cached_property
    def total_noise(self) -> np.ndarray:
        return self.weighted_noise(self.finite)

    def weighted_noise(self, outputs: np.ndarray) -> np.ndarray:
        """A bound, for each cotangent, on the noise that the chosen outputs add to a difference."""
        return _NOISE_MARGIN * norm(self.cotangents[:, outputs] * self.noise[outputs])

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
        down = -down
        return np.where(np.isfinite(up + down), (up + down) / 2, np.where(np.isfinite(up), up, down)) / step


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
        return bool(np.isfinite(self.error).all() and (self.noise_limited or np.all(self.error <= 0.05 * size)))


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
        self._exact = eps == EPS64
        # The ratios are not round numbers, so that the steps do not resonate with a period or with the float grid.
        self._ratio = 3.7 if self._exact else 1.9 if eps < 1e-6 else 1.45
        self._base = float(np.median(scales[:: 1 + scales.size // 999]) if scales.size > 1 else scales[0]) * (
            1e-6 if self._exact else 0.3 * eps ** (1 / 3)
        )
        self._lowest = float(scales.min()) * (16 if eps < 1e-6 else 1) * eps
        self._reach = max(float(scales.max()), 1 / peak(direction))

    def glance(self) -> Slope:
        """Four steps that suit most functions. Good enough to confirm a rule, but not to condemn one."""
        return self._read(range(4))

    def climb(self) -> Slope:
        """Every step from the last bits of the input up to a small fraction of its size, or of 1."""
        return self._between(self._lowest, self._reach * (2**-8 if self._exact else 1))

    def climb_further(self) -> Slope:
        """Longer steps too, for a slope that is small beside the function's value."""
        return self._between(self._lowest, self._reach * 2)

    def climb_coarsely(self) -> Slope:
        """As if the input were rounded to nine places, which part of a function like x + log(1 + x) may do to it."""
        grain = self._reach * self.site.subject.eps**0.57
        return self._between(grain, self._reach * (2**-8 if self._exact else 1), grain)

    def _between(self, low: float, high: float, grain: float = 0) -> Slope:
        first, last = (
            round((math.log(max(h, 1e-305)) - math.log(self._base)) / math.log(self._ratio)) for h in (low, high)
        )
        return self._read(range(min(first, last - 4), last + 1), grain)

    def _step(self, rung: int) -> float:
        return math.exp(min(math.log(self._base) + rung * math.log(self._ratio), 709))

    def _measure(self, rungs: list[int]) -> None:
        """Records the weighted change forwards and backwards, then its size without cancellation."""
        steps = np.array([self._step(rung) for rung in rungs])
        changes = self.site.changes(self.positions, np.outer([steps, -steps], self.direction))
        up, down = changes[: len(rungs)], changes[len(rungs) :]
        size = np.fmax(np.abs(up), np.abs(down))
        self.moved |= (size > 0).any(axis=0)
        weights = self.site.cotangents.T
        self._rungs.update(
            zip(rungs, np.stack([up @ weights, -(down @ weights), size @ np.abs(weights)], 1), strict=True)
        )

    def _read(self, rungs: range, grain: float = 0) -> Slope:
        site = self.site
        missing = [rung for rung in rungs if rung not in self._rungs]
        chunk = len(rungs) if site.subject.batch > 1 else 1
        for start in range(0, len(missing), chunk):
            self._measure(missing[start : start + chunk])
        steps = np.array([self._step(rung) for rung in rungs])[:, None]
        right, left, size = np.array([self._rungs[rung] for rung in rungs]).swapaxes(0, 1) / steps
        noise = site.weighted_noise(self.moved) if self.moved.any() else site.total_noise
        noise = noise / steps + (4 * site.subject.eps + grain / steps) * size
        margin = 8 if self._exact else 1
        found = _extrapolate(
            np.stack([left, right, (left + right) / 2], axis=1),
            noise[:, None] * np.array([1.5, 1.5, 0.75])[:, None],
            self._ratio ** np.array([1, 1, 2])[:, None],
            margin=margin,
        )
        # At the edge of the domain, only one side exists.
        sides = [side for side in (0, 1) if np.isfinite(found.error[side]).all()]
        best = sides[0] if len(sides) == 1 else 2
        value, error = found.value[best], found.error[best]
        kinked, noise_limited = False, bool(np.all(error <= 3 * margin * found.noise[best]))
        if len(sides) == 1:  # Fractional powers are common there, and converge slowly.
            error = 4 * error
        elif len(sides) == 2:
            # A central difference converges beautifully to the wrong number at a kink, so it must answer to the sides.
            gap = np.abs(found.value[:2] - value).max(axis=0)
            one_sided = found.error[:2].sum(axis=0)
            kinked = bool(np.any(np.abs(found.value[0] - found.value[1]) > one_sided + 1e-7 * np.abs(value)))
            noise_limited &= bool(np.all(gap <= 3 * margin * found.noise[:2].sum(axis=0)))
            error = one_sided if kinked else error + gap
        rung = found.rung[best, 0]
        secant = np.nan_to_num(np.fmax(np.abs(left[-1]), np.abs(right[-1])), posinf=0)
        magnitude = np.nan_to_num(size[rung], posinf=0)
        return Slope(
            value, error, found.value[0], found.value[1], magnitude, secant, steps[rung, 0], kinked, noise_limited
        )


def _extrapolate(quotients: np.ndarray, noise: np.ndarray, growth: np.ndarray, margin: float) -> _Estimates:
    """The best estimate of the limit of each column, whose rows are quotients at growing steps.

    A column's leading error term grows by `growth` from row to row, the next term by its square, and so on.
    """
    rungs = len(quotients) - 1
    orders = min(_ORDERS, rungs)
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
    spoiled = (low > high) | (error > 30 * np.minimum.accumulate(error))
    rung = np.where(np.logical_or.accumulate(spoiled), np.inf, error).argmin(axis=0)
    value, error, noise = (np.take_along_axis(table, rung[None], axis=0)[0] for table in (value, error, noise))
    return _Estimates(value, error, noise, rung)


def norm(rows: np.ndarray) -> np.ndarray:
    """Euclidean norms along the last axis, safe from overflow and underflow."""
    unit = np.abs(rows).max(axis=-1, initial=1e-307)
    return unit * np.sqrt(np.sum((rows / unit[..., None]) ** 2, axis=-1))
