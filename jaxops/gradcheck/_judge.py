"""Decides whether one element of a gradient is right."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._precision import DRAWS
from jaxops.gradcheck._slopes import NOISE_MARGIN, Ladder, Site, Slope
from jaxops.gradcheck._solvers import may_be_the_solver
from jaxops.gradcheck._subject import EPS64, ByPrecision

SLACK = 5e-5  # of the leaf's largest element: a float32 rule's constants are no better, and terms may cancel
_CANCELLATION = 40  # An element gets that slack on at most this many times its own size.
_REQUIRED = ByPrecision(1e-3, 1e-2, 0.15)  # the share of the gradient's scale that a slope's error must stay under
_RULE_ULPS = ByPrecision(0, 16, 2)  # what a rule loses where it cannot be widened; half precision adds up in float32
_FLAT = 1e-3  # of the cotangent: the scale of a gradient that is 0, so that float64 must find it flat to 1e-6
_SHARP, _NIL = 0.1, 1e-6  # a glance's error: as a share of what is required, or for no slope, of the largest
_BLURRED = 1e-4  # A slope with more noise than this share is worth longer steps.
_CHAOTIC = 0.03  # With noise of this share of the value, neighbouring floats give unrelated values.
_LONG_STEP = 0.01  # of the element; beyond it, the noise at the step's end may differ
_RESCALING = ByPrecision(64, 64, 2)  # units in the last place: enough for fresh rounding, too few for curvature
_RESCALING_BESIDE = ByPrecision(64, 64, 16)  # A reference's gradient takes out the curvature, so coarser steps show.
_RESCALINGS = 6  # Twice their range covers the rounding. Beside a reference, the range of more draws is sharper.
_MAGNIFICATION = 1e3  # the most by which cancellation is taken to magnify a constant's rounding
_SHAKES, _SHAKE_MARGIN, _HOPELESS = 3, 1.5, 100  # compilations to try, their margin, and an excess that none will reach


@dataclass(frozen=True)
class Reading:
    """The measured slope along one input element, and whether the rule contradicts it."""

    position: int
    slope: Slope
    wrong: bool = False
    doubtful: bool = False  # beyond the tolerance, but perhaps by rounding or a solver's tolerance


class Judge:
    """Holds a site's gradients against finite differences, and looks for an innocent explanation before it condemns."""

    def __init__(self, site: Site) -> None:
        self.site, self.subject = site, site.subject
        self.readings: dict[int, Reading] = {}
        self._shifts: dict[int, np.ndarray] = {}
        self.peaks = np.stack([self.subject.inputs.per_leaf(row, peak) for row in site.gradients])
        self.required = _REQUIRED.at(self.subject.eps)
        # The share of the largest term that a rule may lose if it could not be run in float64.
        self.rounding = _RULE_ULPS.at(self.subject.rule_eps) * self.subject.rule_eps
        # Where a reference's own gradient is as good as the rule's, projections can be held to its many more digits.
        self.claims, self.vouched = site.gradients, np.zeros(site.point.size, bool)
        if reference := self.subject.reference:
            self.rounding = self.subject.rtol
            exact = np.stack([reference.gradient(site.point, row) for row in site.cotangents])
            allowed = self.subject.rtol * np.abs(exact) + self.rounding * self.peaks
            self.vouched = np.all(np.abs(site.gradients - exact) <= allowed, axis=0) & np.isfinite(exact).all(axis=0)
            self.claims = np.where(self.vouched, exact, site.gradients)
            self.disputes = np.nan_to_num(np.abs(self.claims - exact)[0])

    def read(self, position: int) -> Reading:
        if position not in self.readings:
            self.readings[position] = self._read(position)
        return self.readings[position]

    def tolerance(self, magnitude: np.ndarray, largest: np.ndarray) -> np.ndarray:
        """Relative to the element, and looser for one that is far below the leaf's largest, perhaps by chance."""
        magnitude = np.minimum(magnitude, largest) if self.subject.reference else magnitude
        slack = min(self.subject.rtol, SLACK) * np.minimum(largest, _CANCELLATION * magnitude)
        return self.subject.rtol * magnitude + slack + self.rounding * largest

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
                scale = np.maximum(scale, _FLAT * np.abs(self.site.cotangents).max(axis=1))
        return bool(np.all(slope.error <= self.required * scale))

    def _read(self, position: int) -> Reading:
        ladder = Ladder(self.site, np.array([position]), np.ones(1))
        claimed, largest = self.site.gradients[:, position], self.peaks[:, position]
        slope = ladder.glance()
        sharp = slope.error <= (_SHARP * self.required * slope.magnitude if ladder.moved.any() else _NIL * largest)
        close = np.abs(claimed - slope.value) <= self.tolerance(slope.magnitude, largest)
        if not slope.kinked and np.all(sharp & close):
            return Reading(position, slope)

        slope = ladder.climb()
        if slope.noise_limited and np.any(slope.error > _BLURRED * np.where(claimed == 0, largest, np.abs(claimed))):
            further = ladder.climb_further()
            if not further.kinked and (not claimed.any() or np.all(np.abs(further.value) > further.error)):
                slope = further
        if self.subject.eps > EPS64 and np.any(self.site.noise[ladder.moved] > _CHAOTIC * peak(self.site.value)):
            return Reading(position, replace(slope, error=slope.error + np.inf))  # Long steps would only average.
        excess = self._excess(claimed, slope, position)
        if slope.kinked or not np.any(excess > 0):
            return Reading(position, slope)
        if np.all(excess <= self.rule_noise[:, position]):
            return Reading(position, slope, doubtful=self.subject.reference is not None)
        if self._excused(ladder, slope, excess):
            return Reading(position, slope)
        if not self.subject.may_iterate or any(reading.wrong for reading in self.readings.values()):
            return Reading(position, slope, wrong=True)
        row = int(np.argmax(excess / np.abs(self.site.cotangents).max(axis=1)))
        gap, tolerance = abs(claimed - slope.value)[row], self.tolerance(slope.magnitude, largest)[row]
        doubtful = may_be_the_solver(self.site, position, row, gap, tolerance)
        return Reading(position, slope, wrong=not doubtful, doubtful=doubtful)

    def _excess(self, claimed: np.ndarray, slope: Slope, position: int) -> np.ndarray:
        # Without float64 the error estimates have little margin of their own.
        error = slope.error * (1 if self.subject.eps == EPS64 else 2)
        return np.abs(claimed - slope.value) - error - self.tolerance(slope.magnitude, self.peaks[:, position])

    def _excused(self, ladder: Ladder, slope: Slope, excess: np.ndarray) -> bool:
        site, position = self.site, int(ladder.positions[0])
        # Outputs that never moved may still depend on the element, by less than their last bit.
        unmoved = site.finite & ~ladder.moved
        if ladder.moved.any() and np.all(excess <= site.weighted_noise(unmoved) / slope.step):
            visible = [self.subject.gradient(site.point, row * ladder.moved)[position] for row in site.cotangents]
            if np.all(self._excess(np.array(visible), slope, position) <= self.rule_noise[:, position]):
                return True

        # Where the step dwarfs the element, as at 0, the noise can be larger at the step's end than at the point.
        if slope.step > _LONG_STEP * abs(site.point[position]):
            point = site.point.copy()
            point[position] += slope.step
            noise = Site(self.subject, point).noise * ladder.moved
            if np.all(excess <= NOISE_MARGIN * np.abs(site.cotangents) @ noise / slope.step):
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
        draws = DRAWS if subject.reference else _RESCALINGS
        rescaling = _RESCALING_BESIDE if subject.reference and subject.reference.mode != "none" else _RESCALING
        factors = 1 + subject.rule_eps * subject.rng.uniform(1, rescaling.at(subject.rule_eps), draws)

        def sample(point: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
            if not subject.reference:
                return subject.gradient(point, cotangent)
            point, cotangent = subject.inputs.round(point), subject.outputs.round(cotangent)
            return subject.gradient(point, cotangent) - np.nan_to_num(subject.reference.gradient(point, cotangent))

        scatter = [np.ptp([sample(site.point * k, row * k) / k for k in factors], axis=0) for row in site.cotangents]
        return np.nan_to_num(np.stack(scatter) * (1 if subject.reference else 2), posinf=0)

    def _explained_by_constants(self, position: int, excess: np.ndarray) -> bool:
        """Constants were rounded to the given precision, and cancellation can magnify that."""
        if not self.subject.replayed:
            return False
        site, weight = self.site, np.abs(self.site.cotangents).max(axis=1)
        natural = self.peaks[:, position] + (weight * peak(site.value) / site.scales[position])
        if np.any(excess > _MAGNIFICATION * self.subject.given_eps * np.maximum(natural, self.peaks.max(axis=1))):
            return False  # too large to be worth a compilation
        for draw in range(_SHAKES):
            if draw not in self._shifts:
                shaken = [self.subject.rounded_pullback(draw)(site.point, row)[1] for row in site.cotangents]
                self._shifts[draw] = np.nan_to_num(np.abs(shaken - site.gradients), posinf=0)
            if np.all(excess <= _SHAKE_MARGIN * self._shifts[draw][:, position]):
                return True
            if np.any(excess > _HOPELESS * self._shifts[draw].max(axis=1)):
                break
        return False
