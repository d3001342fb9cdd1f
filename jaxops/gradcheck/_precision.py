"""Judges a run in the given precision by the same rule's run in float64."""

from functools import cached_property

import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._slopes import NOISE_MARGIN, ULPS, Site, norm
from jaxops.gradcheck._subject import ByPrecision

DRAWS = 24  # of rounding errors; the largest of them is about two standard deviations
_MARGIN = 3  # on that largest error
_VALUE_ULPS = ByPrecision(64, 64, 2)  # what JAX's special functions lose; half precision computes them in float32
_STRETCH = 0.1  # moves a small term by some last places of the sum that absorbs it, up to 100,000 times its size
_HARMLESS_RTOLS, _HARMLESS = 10, 0.1  # An error under both, as shares of the largest, needs only to be imitated.
_SLIGHT = 1e-3  # a share of a gradient, or of its sensitivity, that is too small to matter
_SUSPECTS = 8  # elements whose error is traced to the outputs that they move
_VISIBLE_STEP = 0.01  # a relative step that shows which outputs those are


class Rounding:
    """How far rounding may take a value and a gradient in the given precision from the reference's.

    Most runs are within a few units in the last place of the leaf's largest element, and cost nothing more. For the
    rest, the rounding is imitated. That explains cancellation and kinks crossed by a hair, but not overflow or
    underflow, which are faults of the rule.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.subject = site, site.subject
        self.value, self.gradient = self.subject.pullback(site.point, site.cotangents[0])
        self._rtol = max(2 * self.subject.rtol, ULPS * self.subject.given_eps, self.subject.solver_error)

    def mismatch(self) -> str | None:
        """How the value that the user gets differs from the one that is measured, if rounding does not explain it."""
        site, subject = self.site, self.subject
        if subject.wide is None:
            return None
        given = subject.given_value(site.point)
        tolerance = _VALUE_ULPS.at(subject.given_eps) * subject.given_eps * np.abs(given)
        tolerance += NOISE_MARGIN * site.given_noise + subject.outputs.limit("tiny")
        if _worst(site.value, given, tolerance, np.isfinite(given)) is None:
            return None
        # Rounding may also flip a branch or a sign, but that makes another function.
        tolerance += np.minimum(_MARGIN * self._errors[0], _HARMLESS * subject.outputs.per_leaf(given, peak))
        if (output := _worst(site.value, given, tolerance, np.isfinite(given))) is None:
            return None
        values = f"{given[output]:.7g} in {subject.dtype} but {site.value[output]:.7g} in {subject.wide}"
        return f"{subject.outputs.name(output)} is {values}, by more than rounding"

    def worst_gradient(self, gradient: np.ndarray) -> int | None:
        """The element that is most clearly beyond rounding, if any is."""
        inputs = self.subject.inputs
        largest = inputs.per_leaf(self.gradient, peak)
        tolerance = self._rtol * largest + inputs.limit("tiny")
        judged = np.abs(self.gradient) < inputs.limit("max")
        if _worst(gradient, self.gradient, tolerance, judged) is None:
            return None
        value_error, rule_error, conditioning = self._errors
        residue = ULPS * self.subject.given_eps * peak(self.site.cotangents[0])  # of terms that should cancel
        tolerance += np.maximum(_SLIGHT * conditioning, np.minimum(conditioning, residue))
        if (position := _worst(gradient, self.gradient, tolerance + _MARGIN * rule_error, judged)) is not None:
            return position

        # Imitation also excuses an unstable formula or a sum that stalls. So a large error must further be one that
        # the function's conditioning, or the rounding of the outputs that the element moves, makes unavoidable.
        site, gap = self.site, np.abs(gradient - self.gradient)
        beyond = gap - tolerance - NOISE_MARGIN * conditioning - min(_HARMLESS_RTOLS * self._rtol, _HARMLESS) * largest
        suspects = np.flatnonzero(judged & (beyond > 0))
        for position in suspects[np.argsort(-(beyond * site.scales)[suspects])][:_SUSPECTS].tolist():
            moved = site.changes(np.array([position]), np.array([[-_VISIBLE_STEP * site.scales[position]]]))[0] != 0
            outputs = moved if moved.any() else site.finite
            # The function's own length scale is the element's size, or less if its gradient changes faster than that,
            # as where tanh saturates.
            size = max(abs(self.gradient[position]), _SLIGHT * largest[position])
            bend = np.fmax(conditioning[position] / (2 * self.subject.given_eps * size), 1)
            rounding = norm(site.cotangents[0, outputs] * value_error[outputs])
            if beyond[position] > NOISE_MARGIN * rounding * bend / site.scales[position]:
                return position
        return None

    def worst_value(self, value: np.ndarray) -> int | None:
        outputs = self.subject.outputs
        tolerance = self._rtol * outputs.per_leaf(self.value, peak) + outputs.limit("tiny")
        judged = np.abs(self.value) < outputs.limit("max")
        if _worst(value, self.value, tolerance, judged) is None:
            return None
        return _worst(value, self.value, tolerance + _MARGIN * self._errors[0], judged)

    @cached_property
    def _errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The largest changes of the value and the gradient under imitation, and of the gradient with its input."""
        subject, site = self.subject, self.site
        eps, cotangent = subject.given_eps, site.cotangents[0]
        value_error = np.where(site.finite, 2 * site.given_noise, 0)
        rule_error, conditioning = np.full(site.point.size, 0 if subject.replayed else np.inf), 0 * site.scales
        for draw in range(DRAWS):
            jittered = site.point + 2 * eps * site.scales * subject.rng.uniform(-1, 1, site.point.size)
            conditioning = np.fmax(conditioning, np.abs(subject.gradient(jittered, cotangent) - self.gradient))
            if subject.replayed:
                # One factor for all the elements draws fresh rounding errors and keeps ties.
                far, weight = draw % 2, subject.rng.uniform(0.5, 2)
                point = site.point * (1 + (_STRETCH if far else ULPS * eps) * subject.rng.uniform(-1, 1))
                exact = subject.pullback(point, cotangent) if far else (self.value, self.gradient)
                value, gradient = subject.rounded_pullback()(point, cotangent * weight)
                value_error = np.fmax(value_error, np.where(site.finite, np.abs(value - exact[0]), 0))
                rule_error = np.fmax(rule_error, np.abs(gradient / weight - exact[1]))
        # Ties can fix the error of an element in every draw, so each gets the worst of its leaf.
        return value_error, subject.inputs.per_leaf(rule_error, np.max), conditioning


def _worst(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray, judged: np.ndarray) -> int | None:
    excess = np.where(np.isfinite(actual), np.abs(actual - expected) / tolerance, np.inf)
    excess = np.where(judged & ~np.isnan(excess), excess, 0)
    return int(excess.argmax()) if excess.max() > 1 else None
