"""Covers every element of an input: one by one if it is small, by projections and bisection if it is large."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from jaxops.gradcheck._judge import Judge, Reading
from jaxops.gradcheck._layout import descend
from jaxops.gradcheck._slopes import Ladder, Site, Slope, norm

_ENOUGH_WRONG = 24  # elements of one leaf; more would not sharpen the diagnosis
_SPLITS = 160  # projections that one leaf may spend beyond its first ones
_BRANCHES = 4  # parts into which a block is split
_SIZE_BITS, _SLOPE_BITS = 8, 10  # the powers of 2 that a block's elements and slopes may span
_SLOPE_CLASSES = 8  # Tinier slopes than these classes reach share the last one.
_HIDDEN = 0.125  # the share of one typical element that the rule's rounding may hide in a projection
_ACCUMULATED = 0.05  # the share of the largest element that many tolerable differences may add up to
_FAINT = 10  # A slope of fewer times its error has no second digit.


@dataclass
class Sweep:
    """What covering one leaf found."""

    wrong: list[Reading] = field(default_factory=list)
    kinked: bool = False
    unresolved: list[Reading] = field(default_factory=list)
    abandoned: int = 0  # elements in projections that stayed unresolved
    faint: int = 0  # elements that were resolved only beside the largest ones
    elementwise: bool = False
    projections: int = 0
    error: float = 0.0  # the reference's largest, for the first cotangent
    scale: float = 0.0


def sweep_elements(judge: Judge, positions: np.ndarray) -> Sweep:
    readings: list[Reading] = []
    for reading in map(judge.read, positions.tolist()):
        readings.append(reading)
        if reading.wrong and sum(each.wrong for each in readings) == _ENOUGH_WRONG:
            break
    # The scale comes from the reference, so that a wild rule cannot lower the bar.
    scale = np.fmax.reduce([np.abs(r.slope.value) - r.slope.error for r in readings], initial=0)
    result = Sweep(elementwise=True, scale=float(scale[0]))
    for reading in readings:
        _record(judge, result, reading, scale)
    return result


def sweep_blocks(judge: Judge, positions: np.ndarray, *, kinks_expected: bool, split_kinks: bool) -> Sweep:
    """Projects the gradient on a random direction within each block, and subdivides the blocks that do not agree.

    Args:
        kinks_expected: the rule jumps here, so a projection that disagrees is no evidence against it.
        split_kinks: subdivide a block that crosses a kink, instead of leaving it for a check at a nearby point.
    """
    site, rng = judge.site, judge.subject.rng
    scale = judge.peaks[:, positions[0]]
    result = Sweep(scale=float(scale[0]))
    queue = deque(blocks(site, positions, judge.vouched[positions]))
    if judge.subject.reference and judge.disputes[positions].any():
        queue.appendleft(positions[[judge.disputes[positions].argmax()]])
    budget = len(queue) + _SPLITS
    while queue and not result.wrong and not result.unresolved and result.projections < budget:
        block = queue.popleft()
        if block.size == 1:
            _record(judge, result, judge.read(int(block[0])), scale)
            continue
        result.projections += 1
        signs = np.where(site.point[block] == 0, 1, rng.choice([-1.0, 1.0], block.size))  # 0 may be a domain's edge
        ladder = Ladder(site, block, signs * rng.uniform(1, 2, block.size))
        terms = judge.claims[:, block] * ladder.direction
        claimed, length = terms.sum(axis=1), norm(terms)
        # As tight as for one typical element, or a single wrong one would be lost among the rest.
        rounding = 0 if judge.vouched[block[0]] else judge.rounding
        tolerance = (judge.subject.rtol / np.sqrt(block.size) + rounding) * length

        slope = ladder.glance()
        if slope.kinked or not np.all(slope.error <= judge.required * length / np.sqrt(block.size)):
            slope = ladder.climb()
            if slope.noise_limited and not judge.resolved(slope, scale):
                slope = ladder.climb_further()
        gap = np.abs(claimed - slope.value)
        resolved = judge.resolved(slope, scale, strict=True)
        if slope.kinked:
            # A clean kink is left for the caller. A blurred one may hide a jump.
            clean = resolved or bool(np.all(slope.error <= judge.required * np.abs(slope.right - slope.left)))
            cleared = clean and not split_kinks
            result.kinked |= cleared
        elif np.any(gap > slope.error + tolerance) and not kinks_expected:
            _record(judge, result, judge.read(_culprit(judge, ladder, slope, claimed)), scale)
            # With no culprit, this is the sum of many differences that are each within tolerance.
            cleared = resolved and bool(np.all(gap <= np.minimum(judge.subject.rtol * length, _ACCUMULATED * scale)))
            result.error = max(result.error, gap[0] * cleared)
        else:
            cleared = resolved
        if cleared and (slope.kinked or rounding * np.sqrt(block.size) <= _HIDDEN):
            result.error = max(result.error, slope.error[0])
        else:  # Depth first: an element without a derivative is reached in a few steps.
            queue.extendleft(np.array_split(block, min(_BRANCHES, block.size)))
    if not result.wrong and not result.unresolved:
        result.abandoned = sum(block.size for block in queue)
    return result


def _record(judge: Judge, result: Sweep, reading: Reading, scale: np.ndarray) -> None:
    slope = reading.slope
    resolved = judge.resolved(slope, scale)
    if reading.wrong and (resolved or slope.converged):
        result.wrong.append(reading)
    elif reading.doubtful or not resolved:
        result.unresolved.append(reading)
    else:
        claimed = judge.site.gradients[0, reading.position]
        result.kinked |= slope.kinked
        result.faint += bool(0 < abs(claimed) < _FAINT * slope.error[0] and not slope.kinked)
        result.error = max(result.error, slope.error[0])


def blocks(site: Site, positions: np.ndarray, apart: np.ndarray | bool = False) -> list[np.ndarray]:
    """Groups of elements that are alike in size, to share a step, and in gradient, so that none drowns the others."""

    def classes(values: np.ndarray, bits: int) -> np.ndarray:
        exponents = np.frexp(values)[1]
        return np.where(values == 0, 0, 1 + (exponents.max() - exponents) // bits)

    sizes = np.where(site.point[positions] == 0, 0, site.scales[positions])
    slopes = np.abs(site.gradients[0, positions])
    keys = classes(sizes, _SIZE_BITS) * _SLOPE_CLASSES + np.minimum(classes(slopes, _SLOPE_BITS), _SLOPE_CLASSES - 1)
    keys = 2 * keys + apart
    return [positions[keys == key] for key in np.flatnonzero(np.bincount(keys))]


def _culprit(judge: Judge, ladder: Ladder, slope: Slope, claimed: np.ndarray) -> int:
    """Bisects with the step that suited the whole block, at two evaluations a level."""
    site = ladder.site
    row = int(np.argmax(np.abs(claimed - slope.value) / np.abs(site.cotangents).max(axis=1)))

    def discrepancy(part: np.ndarray) -> float:
        positions, direction = ladder.positions[part], ladder.direction[part]
        measured = site.cotangents[row] @ site.central(positions, direction, slope.step)
        return float(judge.claims[row, positions] @ direction - measured)

    everything = np.arange(ladder.positions.size)
    return int(ladder.positions[descend(everything, discrepancy(everything), discrepancy)])
