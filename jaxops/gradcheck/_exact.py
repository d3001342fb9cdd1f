"""Finds a gradient without rounding, for every element at once, to hold a rule against."""

import contextlib
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxops.gradcheck._function import FlatFunction
from jaxops.gradcheck._probes import nudge
from jaxops.gradcheck._route import settle
from jaxops.gradcheck._slopes import Ladder, Site, norm
from jaxops.gradcheck._subject import EPS32, EPS64, FLOAT32, Pullback, Subject
from jaxops.gradcheck._sweep import blocks

_OFF_KINKS = 1e-3  # a relative move, far beyond float64's steps
_EXACT = 1e-5  # of a projection's length: above float32's rounding, below 1% of one element in a million
_STEP, _STEP_ERROR = 1e-6, 1e-5  # of a one-sided difference in float64, and its error beside the largest element
_ALL, _SAMPLE = 1024, 64  # Differences cover this many elements in half precision, or else a sample of this size.


@dataclass(frozen=True)
class Exact:
    """A gradient that is right to within `error` of its largest element where it is `known`, and NaN elsewhere."""

    pullback: Pullback
    known: np.ndarray
    error: float = 0.0
    source: Subject | None = None
    dtype: np.dtype = FLOAT32

    def with_rounded_constants(self) -> Pullback | None:
        """The same with the function's constants rounded to the rule's dtype, as a right rule may have them."""
        return self.source.narrowed_pullback(self.dtype) if self.source and self.source.replayed else None


def exact_gradient(site: Site) -> Exact | None:
    """JAX's gradient of the plain function, if differences confirm it, or else the differences themselves.

    Returns:
        None if the rule is itself exact, or if nothing more exact can be had.
    """
    subject, size = site.subject, site.point.size
    point = site.point if (nudged := nudge(site, _OFF_KINKS)) is None else nudged
    if not subject.reference and _is_exact(subject, point):
        return None
    plain = subject.reference
    if plain is None or not _is_exact(plain, point):
        plain = _without_rules(plain or subject)
        plain = plain if plain and _is_exact(plain, point) else None
    if plain:
        return Exact(plain.pullback, np.ones(size, bool), 0.0, plain, subject.dtype)
    if subject.eps != EPS64:
        return None
    known = np.ones(size, bool)
    if size > (_ALL if subject.given_eps > EPS32 else _SAMPLE):
        known = subject.rng.permutation(size) < _SAMPLE
    return Exact(partial(_differences, site, np.flatnonzero(known)), known, _STEP_ERROR)


def _is_exact(subject: Subject, point: np.ndarray) -> bool:
    """Whether no random projection tells the subject's gradient from its slopes."""
    site = Site(subject, point)
    if not np.isfinite(site.gradients).all():
        return False
    for leaf in subject.inputs.leaves:
        residue = EPS32 * np.abs(site.gradients[:, leaf.span]).max(axis=1)  # of float32 constants, where terms cancel
        for block in blocks(site, np.arange(leaf.span.start, leaf.span.stop)):
            if _refuted(site, block, residue):
                return False
    return True


def _refuted(site: Site, block: np.ndarray, residue: np.ndarray) -> bool:
    rng = site.subject.rng
    ladder = Ladder(site, block, rng.choice([-1, 1], block.size) * rng.uniform(1, 2, block.size))
    terms = site.gradients[:, block] * ladder.direction
    claimed, allowed = terms.sum(axis=1), _EXACT * norm(terms) + residue * norm(ladder.direction)
    if np.all(np.abs(claimed - ladder.glance().value) <= allowed):
        return False
    slope = ladder.climb()
    return not slope.kinked and bool(np.any(np.abs(claimed - slope.value) > slope.error + allowed))


def _without_rules(subject: Subject) -> Subject | None:
    """The function in float32 with its custom rules taken out, so that JAX differentiates what it computes."""
    if subject.replayed and not subject.opaque:
        with contextlib.suppress(Exception):  # A loop or a bit trick may be the reason for the rule.
            arrays, paths = subject.inputs.split(subject.function.point, FLOAT32), subject.inputs.leaves
            function = FlatFunction(subject.in_float32(), arrays, [leaf.path for leaf in paths], [True] * len(paths))
            plain = Subject(function, subject.rng, "reverse")
            return settle(plain, float64=subject.eps == EPS64)[0].subject
    return None


def _differences(
    site: Site, positions: np.ndarray, point: np.ndarray, cotangent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    subject, gradient = site.subject, np.full(point.size, np.nan)
    value, steps = subject.value(point), _STEP * np.maximum(site.scales, np.median(site.scales) * _OFF_KINKS)
    for chosen in np.array_split(positions, -(-positions.size // (subject.reference or subject).batch)):
        points = np.tile(point, (chosen.size, 1))
        points[np.arange(chosen.size), chosen] += steps[chosen]
        gradient[chosen] = np.where(site.finite, subject.values(points) - value, 0) @ cotangent / steps[chosen]
    return value, gradient
