"""Checks that a rule gives a valid subgradient at a kink.

The valid answers are the convex hull of the gradients of the smooth pieces that meet at the point (Clarke's
subdifferential). Those gradients are sampled from the rule itself, a hair's breadth away; the caller has verified the
rule off the kink. A claim is refuted by a direction along which it is steeper than every piece. Each output is judged
alone, so a rule may break a tie one way for one output and another way for the next.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from jaxops.gradcheck._diagnose import failure_at, only
from jaxops.gradcheck._judge import SLACK
from jaxops.gradcheck._layout import descend, peak
from jaxops.gradcheck._report import LISTED, Failure
from jaxops.gradcheck._slopes import ULPS, Site

_RADIUS, _WIDEST = 0.55, 0.03  # the power of eps that is far beyond rounding yet nearly free of curvature, and its cap
_FURTHER, _DRIFT_MARGIN = 3, 4  # radii at which one piece's drift is measured, and the margin on it
_CURVATURE, _VANISHING = 1e-3, 1e-5  # the share by which a slope may drift, unless it is this small and all drift
_NOISES = 10  # in an output's second difference, before it counts as a kink
_ROUNDS, _DIMENSIONS = 10, 256  # of the search for a separating direction, whose cost grows with their cube
_SETTLED = 0.25  # If this share of fresh samples finds the steepest piece, a steeper one is unlikely.
_NEGLIGIBLE, _LEVEL = 1e-3, 1e-6  # shares: of a direction's largest component, and of the pieces' largest height
_TEAR = 0.05  # the share of a whole step's change that a negligible step must make to count as a jump
_LARGE = 20_000  # Inputs beyond this get the second, smaller number of each of these:
_FIRST_PAIRS, _LAST_PAIRS = (6, 3), (48, 4)  # samples that raise a suspicion, and that confirm it
_MORE_SAMPLES = (32, 8)  # in which to look for a jump before an element is called wrong
_SUSPECTS, _KINKED_OUTPUTS = (3, 1), (4, 0)  # directions to follow up, and outputs to try without a suspicion


class Neighbourhood:
    """The points just around a site."""

    def __init__(self, site: Site) -> None:
        self.site, self.subject, self.size = site, site.subject, site.point.size
        self.radius = site.scales * min(self.subject.rule_eps**_RADIUS, _WIDEST)
        self.large = self.size > _LARGE

    def gradient(self, offset: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """The rule's gradient at an offset in radii; NaN outside the domain."""
        point = self.site.point
        for move in (offset, np.where(point == 0, np.abs(offset), offset)):
            try:
                value, gradient = self.subject.pullback(point + self.radius * move, cotangent)
            except Exception:  # The function may guard its domain by raising.
                continue
            if np.isfinite(value[self.site.finite]).all():
                return gradient
        return np.full(self.size, np.nan)

    def random_offset(self) -> np.ndarray:
        return self.subject.rng.uniform(-1, 1, self.size)

    def tolerance(self, cotangent: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """How far one piece's gradient drifts over these distances, and the gradients that showed it."""
        subject, offset = self.subject, self.random_offset()
        near, far = ([self.gradient(k * offset, cotangent) for k in pair] for pair in ((1, -1), (_FURTHER, -_FURTHER)))
        drift = np.nan_to_num(np.fmax.reduce(np.abs(np.subtract(far, near))), posinf=0)
        size = np.nan_to_num(np.fmax.reduce(np.abs(near)), posinf=0)
        # Another offset may drift more, so the leaf's worst is allowed too, up to what curvature can plausibly do.
        largest = subject.inputs.per_leaf(size, peak)
        plausible = _CURVATURE * largest + (largest < _VANISHING)
        drift = np.maximum(drift, np.minimum(subject.inputs.per_leaf(drift, peak), plausible))
        rounding = (min(subject.rtol, SLACK) + ULPS * subject.rule_eps) * largest
        noise = np.abs(cotangent) @ self.site.noise * subject.rule_eps / subject.eps / np.maximum(self.site.scales, 1)
        return subject.rtol * size + rounding + _DRIFT_MARGIN * drift + noise, near

    def jumps(self, *, thorough: bool = False) -> np.ndarray:
        """Which elements of the rule's gradient are seen to be discontinuous here."""
        cotangent, claim = self.site.cotangents[0], self.site.gradients[0]
        tolerance, near = self.tolerance(cotangent)
        jumps = np.any(np.abs(near - claim) > tolerance, axis=0)
        for _ in range(_MORE_SAMPLES[self.large] if thorough else 0):
            jumps |= np.abs(self.gradient(self.random_offset(), cotangent) - claim) > tolerance
        return jumps

    def kinked_outputs(self) -> np.ndarray:
        everything, step = np.arange(self.size), self.radius * self.random_offset()
        up, down = self.site.changes(everything, np.stack([step, -step]))
        return np.flatnonzero(np.abs(up + down) > _CURVATURE * np.abs(up - down) + _NOISES * self.site.noise)

    def tears(self) -> bool:
        """Whether the function jumps as soon as a tie is broken, as a set operation does, so that no hull binds it."""
        labels, signs = self.ties
        along, across = signs * np.abs(self.random_offset())[labels], self.random_offset()
        steps = self.radius.min() * np.stack([along, along + _NEGLIGIBLE * across, across, -across])
        tied, untied, *others = self.site.changes(np.arange(self.size), steps)
        return bool(np.any(np.abs(tied - untied) > _TEAR * peak(np.array(others)) + _NOISES * self.site.noise))

    @cached_property
    def ties(self) -> tuple[np.ndarray, np.ndarray]:
        """A label for each magnitude in the input, and the signs in which equal magnitudes grow together."""
        point = self.site.point
        return np.unique(np.abs(point), return_inverse=True)[1], np.where(point < 0, -1.0, 1.0)


class _Hull:
    """Sampled gradients of the pieces around a site, for one cotangent, beside the rule's claim at the site."""

    def __init__(self, around: Neighbourhood, cotangent: np.ndarray) -> None:
        self.around, self.cotangent = around, cotangent
        self.claim = around.subject.gradient(around.site.point, cotangent)
        self.tolerance = around.tolerance(cotangent)[0]
        self.offsets: list[np.ndarray] = []
        self.pieces: list[np.ndarray] = []
        # Rules often break ties by position, or take the same side of every kink. Chance would not find those pieces.
        ramp = np.linspace(0.5, 1, around.size)
        self.sample(ramp)
        self.sample(ramp[::-1])
        self.sample_randomly(_FIRST_PAIRS[around.large])

    def sample(self, offset: np.ndarray) -> list[np.ndarray]:
        """Adds the pieces on both sides of the site along `offset`."""
        found = [(side, self.around.gradient(side, self.cotangent)) for side in (offset, -offset)]
        self.offsets += [side for side, piece in found if np.isfinite(piece).all()]
        self.pieces += (pieces := [piece for _, piece in found if np.isfinite(piece).all()])
        return pieces

    def sample_randomly(self, pairs: int) -> list[np.ndarray]:
        return [piece for _ in range(pairs) for piece in self.sample(self.around.random_offset())]

    def suspicious_directions(self) -> Iterator[np.ndarray]:
        """Single elements, then groups of tied ones, whose claim is outside the range of the samples."""
        labels, signs = self.around.ties
        for groups, weights in ((np.arange(labels.size), np.ones(labels.size)), (labels, signs)):
            sums = np.stack([np.bincount(groups, weights * piece) for piece in self.pieces])
            claim, tolerance = np.bincount(groups, weights * self.claim), np.bincount(groups, self.tolerance)
            above, below = claim - sums.max(axis=0), sums.min(axis=0) - claim
            outside = np.flatnonzero(np.maximum(above, below) > tolerance)
            severity = np.maximum(above, below)[outside] / (np.ptp(sums, axis=0) + tolerance)[outside]
            for group in outside[np.argsort(-severity)[: _SUSPECTS[self.around.large]]]:
                yield (groups == group) * weights * (1 if above[group] > 0 else -1)

    def separating_directions(self) -> Iterator[np.ndarray]:
        """From the nearest point of the sampled hull to the claim, for as long as the claim stays outside."""
        from scipy.optimize import nnls

        for _ in range(_ROUNDS):
            pieces = np.stack(self.pieces)
            varying = np.flatnonzero(np.ptp(pieces, axis=0) > self.tolerance)
            if not 1 < varying.size <= _DIMENSIONS:
                return
            columns = (pieces[:, varying] - self.claim[varying]).T
            system = np.vstack([columns / peak(columns), np.ones(len(pieces))])
            try:
                weights = nnls(system, np.eye(len(system))[-1])[0]
            except RuntimeError:  # no convergence; the cheaper directions have had their say
                return
            direction = np.zeros(self.claim.size)
            direction[varying] = -columns @ weights / weights.sum()
            if np.all(np.abs(direction) <= self.tolerance):
                return
            yield direction / peak(direction)

    def gap(self, direction: np.ndarray) -> float:
        """By how much the claim is steeper along `direction` than any piece, or 0 if that cannot be established."""
        around, slack = self.around, float(np.abs(direction) @ self.tolerance)

        def excess() -> float:
            return float(self.claim @ direction - max(piece @ direction for piece in self.pieces))

        aim = direction / around.radius
        self.sample(aim / peak(aim) + _NEGLIGIBLE * around.random_offset())
        if not excess() > slack:
            return 0.0
        fresh = np.array([piece @ direction for piece in self.sample_randomly(_LAST_PAIRS[around.large])])
        gap, slopes = excess(), np.array([piece @ direction for piece in self.pieces])
        if not gap > slack:
            return 0.0
        if self._curves_one_way():  # Then the steepest piece lies along the direction, and was sampled above.
            return gap
        # Otherwise a steeper piece may have been missed, unless the samples keep finding the same one or none is near.
        settled = np.mean(fresh >= slopes.max() - slack) >= _SETTLED or gap > 2 * np.ptp(slopes)
        return gap if settled and not self._could_be_a_twin(direction) else 0.0

    def _curves_one_way(self) -> bool:
        """Whether the output is convex here, each piece being the highest in its own region, or else concave."""
        offsets = np.stack(self.offsets) * self.around.radius
        heights = offsets @ np.stack(self.pieces).T
        lead = np.diag(heights)[:, None] - heights
        slack = (np.abs(offsets) * (np.ptp(self.pieces, axis=0) > self.tolerance)) @ self.tolerance
        slack = np.maximum(slack, _LEVEL * peak(heights))[:, None]
        return bool(np.all(lead >= -slack) or np.all(lead <= slack))

    def _could_be_a_twin(self, direction: np.ndarray) -> bool:
        """In a large tie, as for a median, an element's own piece may never be sampled, though its twins' are."""
        if np.count_nonzero(direction) > 1:
            return False
        position, labels = int(np.flatnonzero(direction)[0]), self.around.ties[0]
        twins = labels == labels[position]
        pieces = np.stack([piece[twins] for piece in self.pieces])
        varying = pieces[:, np.ptp(pieces, axis=0) > self.tolerance[twins]]
        return bool(varying.size and varying.min() <= self.claim[position] <= varying.max())


def check_subgradient(around: Neighbourhood) -> Failure | None:
    suspects = list(_suspect_outputs(around))
    suspects += around.subject.rng.permutation(around.kinked_outputs())[: _KINKED_OUTPUTS[around.large]].tolist()
    for output in dict.fromkeys(suspects):
        hull = _Hull(around, only(around.subject, output))
        for direction in chain(hull.suspicious_directions(), hull.separating_directions()) if hull.pieces else ():
            if gap := hull.gap(direction):
                return _failure(hull, output, direction, gap)
    return None


def _suspect_outputs(around: Neighbourhood) -> Iterator[int]:
    """Screens all outputs at once with a random cotangent, and bisects for those behind anything suspicious."""
    site, subject = around.site, around.subject
    outputs = np.flatnonzero(site.finite)
    if outputs.size == 1:
        yield int(outputs[0])
        return
    hull = _Hull(around, site.cotangents[0])
    for direction in hull.suspicious_directions() if hull.pieces else ():
        steepest = hull.offsets[int(np.argmax([piece @ direction for piece in hull.pieces]))]

        def excess(part: np.ndarray, direction: np.ndarray = direction, steepest: np.ndarray = steepest) -> float:
            cotangent = only(subject, part, site.cotangents[0])
            return float((subject.gradient(site.point, cotangent) - around.gradient(steepest, cotangent)) @ direction)

        yield descend(outputs, excess(outputs), excess)


def _failure(hull: _Hull, output: int, direction: np.ndarray, gap: float) -> Failure:
    site, inputs = hull.around.site, hull.around.subject.inputs
    involved = np.flatnonzero(np.abs(direction) > _NEGLIGIBLE)
    position = int(involved[np.argmax((direction * hull.claim)[involved])])
    if involved.size == 1:
        low, high = (extreme(piece[position] for piece in hull.pieces) + 0.0 for extreme in (min, max))
        if high - low > hull.tolerance[position]:
            message = f"not a valid subgradient: at this kink it must lie between {low:.6g} and {high:.6g}"
        else:
            message = "wrong at exactly this point, though right all around it"
        right = {"expected": (low + high) / 2, "error": (high - low) / 2}
    else:
        # Ties come first in the text, ahead of the elements that share the direction but have nothing to do.
        involved = involved[np.argsort(hull.claim[involved] == 0, kind="stable")]
        shown, more = involved[:LISTED], ", ..." if involved.size > LISTED else ""
        sign = np.sign(direction[involved[0]])
        rows = [(inputs.name(int(p)), f"{hull.claim[p] + 0.0:.6g}", f"{sign * direction[p]:.3g}") for p in shown]
        names, claims, steps = (", ".join(column) + more for column in zip(*rows, strict=True))
        rate, bound = hull.claim @ direction, "at most" if sign > 0 else "at least"
        message = (
            f"not a valid subgradient: {names} get [{claims}]. Along [{steps}] that makes a slope of "
            f"{sign * rate + 0.0:.6g}, but the function's is {bound} {sign * (rate - gap) + 0.0:.6g}"
        )
        right = {"expected": hull.claim[position] - gap * direction[position] / (direction @ direction)}
    name, message = site.subject.outputs.name(output), f"only at ties or kinks; {message}"
    return failure_at(site, position, "subgradient", "ties", message, output=name, actual=hull.claim[position], **right)
