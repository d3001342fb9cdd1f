"""Decides whether one element of a gradient is right."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._slopes import Ladder, Site, Slope
from jaxops.gradcheck._subject import EPS64


@dataclass(frozen=True)
class Reading:
    """The measured slope along one input element, and whether the rule contradicts it."""

    position: int
    slope: Slope
    wrong: bool = False


class Judge:
    """Holds a site's gradients against finite differences, and looks for an innocent explanation before it condemns."""

    def __init__(self, site: Site) -> None:
        self.site, self.subject = site, site.subject
        self.readings: dict[int, Reading] = {}
        self._shifts: dict[int, np.ndarray] = {}
        self.peaks = np.stack([self.subject.inputs.per_leaf(row, peak) for row in site.gradients])
        # The share of the gradient's scale that the reference's error must stay under.
        self.required = 1e-3 if self.subject.eps == EPS64 else 1e-2 if self.subject.eps < 1e-6 else 0.15

    def read(self, position: int) -> Reading:
        if position not in self.readings:
            self.readings[position] = self._read(position)
        return self.readings[position]

    def tolerance(self, magnitude: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """Relative to the element, and looser for one that is far below the leaf's largest, perhaps by chance."""
        rtol, slack = self.subject.rtol, min(self.subject.rtol, 5e-5)
        return rtol * magnitude + slack * np.minimum(largest, 40 * magnitude) + self.rounding(largest)

    def rounding(self, size: np.ndarray) -> np.ndarray:
        """What a rule that could not be run in float64 may lose on numbers of this size."""
        eps = self.subject.rule_eps
        return size * eps * (0 if eps == EPS64 else 16 if eps < 1e-6 else 2)

    def resolved(self, slope: Slope, scale: np.ndarray | float, *, strict: bool = False) -> bool:
        """Whether the slope is known well enough, beside a gradient of the given scale, to vouch for a rule.

        Unless `strict`, as for a sum over many elements, the function's steepness nearby also counts as a scale.
        """
        if not np.isfinite(slope.error).all():
            return False
        if self.subject.eps == EPS64 and not (strict and np.all(scale)):
            scale = np.fmax(scale, slope.secant)
        if not strict:
            scale = np.fmax(scale, np.fmax(np.abs(slope.left), np.abs(slope.right)))
        if slope.noise_limited:
            # A gradient of zero has no scale of its own. It is judged beside the other leaves, or else beside 1.
            scale = np.maximum(scale, self.peaks.max(axis=1))
            if self.subject.eps == EPS64:
                scale = np.maximum(scale, 1e-3 * np.abs(self.site.cotangents).max(axis=1))
        return bool(np.all(slope.error <= self.required * scale))

    def _read(self, position: int) -> Reading:
        ladder = Ladder(self.site, np.array([position]), np.ones(1))
        claimed, largest = self.site.gradients[:, position], self.peaks[:, position]
        slope = ladder.glance()
        sharp = slope.error <= (0.1 * self.required * slope.magnitude if ladder.moved.any() else 1e-6 * largest)
        close = np.abs(claimed - slope.value) <= self.tolerance(slope.magnitude, largest)
        if not slope.kinked and np.all(sharp & close):
            return Reading(position, slope)

        slope = ladder.climb()
        if slope.noise_limited and np.any(slope.error > 1e-4 * np.where(claimed == 0, largest, np.abs(claimed))):
            further = ladder.climb_further()
            if not further.kinked and (not claimed.any() or np.all(np.abs(further.value) > further.error)):
                slope = further
        if self.subject.eps > EPS64 and np.any(self.site.noise[ladder.moved] > 0.03 * peak(self.site.value)):
            # Neighbouring floats give unrelated values, so long steps can only average the function away.
            return Reading(position, replace(slope, error=slope.error + np.inf))
        excess = self._excess(claimed, slope, position)
        wrong = not slope.kinked and np.any(excess > 0) and not self._excused(ladder, slope, excess)
        return Reading(position, slope, bool(wrong))

    def _excess(self, claimed: np.ndarray, slope: Slope, position: int) -> np.ndarray:
        # Without float64 the error estimates have little margin of their own.
        error = slope.error * (1 if self.subject.eps == EPS64 else 2)
        return np.abs(claimed - slope.value) - error - self.tolerance(slope.magnitude, self.peaks[:, position])

    def _excused(self, ladder: Ladder, slope: Slope, excess: np.ndarray) -> bool:
        site, position = self.site, int(ladder.positions[0])
        if np.all(excess <= self.rule_noise[:, position]):
            return True

        # Outputs that never moved may still depend on the element, by less than their last bit.
        unmoved = site.finite & ~ladder.moved
        if ladder.moved.any() and np.all(excess <= site.weighted_noise(unmoved) / slope.step):
            visible = [self.subject.gradient(site.point, row * ladder.moved)[position] for row in site.cotangents]
            if np.all(self._excess(np.array(visible), slope, position) <= self.rule_noise[:, position]):
                return True

        # Where the step dwarfs the element, as at 0, the noise can be larger at the step's end than at the point.
        if slope.step > 0.01 * abs(site.point[position]):
            point = site.point.copy()
            point[position] += slope.step
            noise = Site(self.subject, point).noise * ladder.moved
            if np.all(excess <= 6 * np.abs(site.cotangents) @ noise / slope.step):
                return True

        coarse = ladder.climb_coarsely()
        sharp = not coarse.kinked and np.all(coarse.error <= self.required * coarse.magnitude)
        differs = np.any(np.abs(coarse.value - slope.value) > coarse.error + slope.error)
        if sharp and differs and np.all(self._excess(site.gradients[:, position], coarse, position) <= 0):
            return True
        return self._explained_by_constants(position, excess)

    @cached_property
    def rule_noise(self) -> np.ndarray:
        """The rule's own rounding error: its scatter when everything is scaled in the last bits, which keeps ties."""
        subject, site = self.subject, self.site
        factors = 1 + subject.rule_eps * subject.rng.uniform(1, 64 if subject.rule_eps < 1e-6 else 2, 6)
        scatter = [
            np.ptp([subject.gradient(site.point * factor, row * factor) / factor for factor in factors], axis=0)
            for row in site.cotangents
        ]
        return np.nan_to_num(2 * np.stack(scatter), posinf=0)

    def _explained_by_constants(self, position: int, excess: np.ndarray) -> bool:
        """Constants were rounded to the given precision, and cancellation can magnify that."""
        if not self.subject.replayed:
            return False
        site, weight = self.site, np.abs(self.site.cotangents).max(axis=1)
        natural = self.peaks[:, position] + (weight * peak(site.value) / site.scales[position])
        if np.any(excess > 1e3 * self.subject.given_eps * np.maximum(natural, self.peaks.max(axis=1))):
            return False  # too large to be worth a compilation
        for draw in range(3):
            shift = self._shift(draw)
            if np.all(excess <= 1.5 * shift[:, position]):
                return True
            if np.any(excess > 100 * shift.max(axis=1)):
                break
        return False

    def _shift(self, draw: int) -> np.ndarray:
        if draw not in self._shifts:
            shaken = [self.subject.shaken_pullback(draw)(self.site.point, row)[1] for row in self.site.cotangents]
            self._shifts[draw] = np.nan_to_num(np.abs(shaken - self.site.gradients), posinf=0)
        return self._shifts[draw]
