"""Variants of an input that random data never produces: ties, zeros and whole numbers."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import EPS32, EPS64

_COARSE_NUDGE = 0.1  # the least that survives half precision, and outruns the steps that float32 needs
_SHORTEST_NUDGE = 0.2  # as a share of the longest, so that every element leaves its kink
_SHARED_VALUES = 3  # few enough for arrays of a few elements to tie

# Maps a leaf's values, one row for each real or complex number, to new ones.
_Variant = Callable[[np.ndarray], np.ndarray]


def probes(site: Site) -> Iterator[tuple[str, np.ndarray | None]]:
    """Each variant's description and point, or None for a point if the variant lies outside the function's domain."""
    seen = [site.point]
    for description, variant in _variants(site):
        point = _inside_domain(site, variant)
        if point is None or not any(np.array_equal(point, other, equal_nan=True) for other in seen):
            seen += [] if point is None else [point]
            yield description, point


def nudge(site: Site, size: float) -> np.ndarray | None:
    """A point near the site that is off its ties and zeros, or None if none was found in the domain."""
    subject, point = site.subject, site.point
    size = size if subject.eps == EPS64 and subject.rule_eps <= EPS32 else max(size, _COARSE_NUDGE)
    # A rule may rightly soften a singularity with a small constant, so zeros are left further behind.
    step = site.scales * np.where(point == 0, 0.5, size) * subject.rng.uniform(_SHORTEST_NUDGE, 1, point.size)
    signs = subject.rng.choice([-1.0, 1.0], point.size)
    for direction in (signs, np.where(point == 0, 1, signs), np.where(point > 0, -1, 1)):
        moved = point + step * direction
        moved = subject.inputs.round(moved) if subject.wide is None else moved
        if _is_inside(site, moved):
            return moved
    return None


def _variants(site: Site) -> Iterator[tuple[str, _Variant]]:
    rng = site.subject.rng
    finite = site.point[np.isfinite(site.point)]
    shared = rng.choice(finite, min(finite.size, _SHARED_VALUES), replace=False) if finite.size else np.ones(1)

    def zeros(values: np.ndarray, number: int) -> np.ndarray:
        return np.where(rng.permutation(len(values))[:, None] < number, 0, values)

    yield "ties within each array", lambda values: rng.choice(rng.permutation(values)[:2], len(values))
    yield "ties between arrays", lambda values: rng.choice(shared, values.shape)
    yield "all elements equal", lambda values: np.full_like(values, shared[0])
    yield "equal magnitudes", lambda values: np.where(values < 0, -1, 1) * np.abs(values).max()
    yield "one zero", lambda values: zeros(values, 1)
    yield "many zeros", lambda values: zeros(values, (len(values) + 1) // 2)
    yield "all zeros", np.zeros_like
    yield "whole numbers", lambda values: np.round(values) + 0.0


def _inside_domain(site: Site, variant: _Variant) -> np.ndarray | None:
    """The variant applied to every leaf, or else to as many as the domain allows."""
    inputs = site.subject.inputs
    changed = site.point.copy()
    for leaf in inputs.leaves:
        values = site.point[leaf.span].reshape(-1, 2 if leaf.is_complex else 1)
        changed[leaf.span] = variant(np.nan_to_num(values, posinf=0, neginf=0)).ravel()
    changed = inputs.round(np.where(np.isfinite(site.point), changed, site.point))  # Masks of -inf stay.
    if _is_inside(site, changed):
        return changed
    point = None
    for leaf in inputs.leaves if len(inputs.leaves) > 1 else ():
        trial = (site.point if point is None else point).copy()
        trial[leaf.span] = changed[leaf.span]
        if _is_inside(site, trial):
            point = trial
    return point


def _is_inside(site: Site, point: np.ndarray) -> bool:
    value = site.subject.value(point)
    return bool(np.all(np.abs(value[site.finite]) <= site.subject.outputs.limit("max")[site.finite]))
