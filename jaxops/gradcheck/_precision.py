"""Judges a run in the given precision by the same rule's run in float64."""

from functools import cached_property

import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._slopes import Site, norm

_DRAWS = 24


class Rounding:
    """How far rounding may take a value and a gradient in the given precision from the reference's.

    Most runs are within a few units in the last place of the leaf's largest element, and cost nothing more. For the
    rest, the rounding is imitated. That explains cancellation and kinks crossed by a hair, but not overflow or
    underflow, which are faults of the rule.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.subject = site, site.subject
        self.value, self.gradient = self.subject.pullback(site.point, site.cotangents[0])
        self._rtol = max(2 * self.subject.rtol, 4 * self.subject.given_eps)

    def worst_gradient(self, gradient: np.ndarray) -> int | None:
        """The element that is most clearly beyond rounding, if any is."""
        inputs = self.subject.inputs
        largest = inputs.per_leaf(self.gradient, peak)
        tolerance = self._rtol * largest + inputs.limit("tiny")
        judged = np.abs(self.gradient) < inputs.limit("max")
        if _worst(gradient, self.gradient, tolerance, judged) is None:
            return None
        value_error, rule_error, conditioning = self._errors
        tolerance += 1e-3 * conditioning
        if (position := _worst(gradient, self.gradient, tolerance + 3 * rule_error, judged)) is not None:
            return position

        # Imitation also excuses an unstable formula or a sum that stalls. So a large error must further be one that
        # the function's conditioning, or the rounding of the outputs that the element moves, makes unavoidable.
        site, gap = self.site, np.abs(gradient - self.gradient)
        beyond = gap - tolerance - 6 * conditioning - min(10 * self._rtol, 0.1) * largest
        beyond = np.where(judged, beyond, 0)
        for position in np.argsort(-beyond * site.scales)[:8].tolist():
            if not beyond[position] > 0:
                break
            moved = site.changes(np.array([position]), np.array([[-0.01 * site.scales[position]]]))[0] != 0
            outputs = moved if moved.any() else site.finite
            # The function's own length scale is the element's size, or less if its gradient changes faster than that,
            # as where tanh saturates.
            size = max(abs(self.gradient[position]), 1e-3 * largest[position])
            bend = np.fmax(conditioning[position] / (2 * self.subject.given_eps * size), 1)
            rounding = norm(site.cotangents[0, outputs] * value_error[outputs])
            if beyond[position] > 6 * rounding * bend / site.scales[position]:
                return position
        return None

    def worst_value(self, value: np.ndarray) -> int | None:
        outputs = self.subject.outputs
        tolerance = self._rtol * outputs.per_leaf(self.value, peak) + outputs.limit("tiny")
        judged = np.abs(self.value) < outputs.limit("max")
        if _worst(value, self.value, tolerance, judged) is None:
            return None
        return _worst(value, self.value, tolerance + 3 * self._errors[0], judged)

    @cached_property
    def _errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The largest changes of the value and the gradient under imitation, and of the gradient with its input."""
        subject, site = self.subject, self.site
        eps, cotangent = subject.given_eps, site.cotangents[0]
        value_error = np.where(site.finite, 2 * eps / subject.eps * site.noise, 0)
        rule_error, conditioning = np.zeros((2, site.point.size))
        for _ in range(_DRAWS):
            jitter = 1 + 2 * eps * subject.rng.uniform(-1, 1, site.point.size)
            conditioning = np.fmax(
                conditioning, np.abs(subject.gradient(site.point * jitter, cotangent) - self.gradient)
            )
            if subject.replayed:
                # One factor for all the elements draws fresh rounding errors and keeps ties.
                stretch, weight = 1 + 3 * eps * subject.rng.uniform(-1, 1), subject.rng.uniform(0.7, 1.4)
                value, gradient = subject.rounded_pullback(site.point * stretch, cotangent * weight)
                value_error = np.fmax(value_error, np.where(site.finite, np.abs(value - self.value), 0))
                rule_error = np.fmax(rule_error, np.abs(gradient / weight - self.gradient))
        return value_error, rule_error if subject.replayed else np.full_like(rule_error, np.inf), conditioning


def _worst(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray, judged: np.ndarray) -> int | None:
    excess = np.where(np.isfinite(actual), np.abs(actual - expected) / tolerance, np.inf)
    excess = np.where(judged & ~np.isnan(excess), excess, 0)
    return int(excess.argmax()) if excess.max() > 1 else None
