"""Finds an error that is no larger than rounding in any one run, but does not average away.

The rule and an exact gradient are run on many inputs and cotangents close to the given ones. Each draw rounds afresh,
even in a statistic that a whole row shares, whereas a wrong factor or a missing term is there every time. So the mean
error of each element, and of each group of elements, is held against its own size and its own scatter.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._exact import Exact
from jaxops.gradcheck._layout import Leaf, peak
from jaxops.gradcheck._slopes import ULPS, Site
from jaxops.gradcheck._subject import EPS32, Pullback

_DRAWS, _MOST_ROUNDS = 32, 8  # in a round, and the rounds that a noisy rule gets
_JITTER = 0.1  # moves even a logarithm by a few of bfloat16's steps, and leaves a faulty term much as it was
_WIDER = 3  # times as far, a whole leaf is scaled to confirm a bias: beyond a stretch of inputs that all round one way
_INEXCUSABLE = 1.5  # times the tolerance: a factor on a whole leaf that fails even if rounded constants cause it
_OFF_ZERO = 0.01  # of a typical element: a zero may be a kink, where two right gradients differ
_SURE = 5  # standard errors
_SCATTERS = 1.3  # A mean of this many standard deviations is 7 standard errors in one round.
_ONE_CONSTANT = 2 / 3  # of the tolerance: the most that rounding one constant to bfloat16 changes a product
_CONDITIONING = 1 / 3  # of the tolerance: the usual rounding of a constant, which acts like a change of the input
_RUN = 16  # neighbouring elements that form a group; fewer than half as many are judged singly
_STEEP, _GROSS = 2.5, 0.1  # A saturating gradient falls faster than this power of the input, and errs by this share.
_SATURATED_MASS = 0.25  # of the largest element: what saturation may take from a row


@dataclass(frozen=True)
class Bias:
    """An error that persists in a leaf. `factor` is given if that is all there is to it."""

    position: int
    message: str
    factor: float | None = None


class _Moments:
    """Running means of errors and sizes, by element or by group."""

    def __init__(self) -> None:
        self.draws = 0
        self._sums: list[np.ndarray] = []

    def add(self, error: np.ndarray, size: np.ndarray) -> None:
        terms = [error, size, error**2, error * size, size**2]
        self._sums = [a + b for a, b in zip(self._sums, terms, strict=True)] if self.draws else terms
        self.draws += 1

    @property
    def error(self) -> np.ndarray:
        return self._sums[0] / self.draws

    @property
    def size(self) -> np.ndarray:
        return self._sums[1] / self.draws

    def scatter(self, factor: np.ndarray | float = 0) -> np.ndarray:
        """The standard deviation of the error, once `factor` times the size is taken off."""
        squares = (self._sums[2] - 2 * factor * self._sums[3] + factor**2 * self._sums[4]) / self.draws
        return np.sqrt(np.fmax(squares - (self.error - factor * self.size) ** 2, 0))

    @property
    def own_scatter(self) -> np.ndarray:
        """The scatter that is not a constant factor on a changing size."""
        return self.scatter(np.nan_to_num(self.error / self.size, posinf=0, neginf=0))

    @property
    def spread(self) -> np.ndarray:
        """The standard deviation of the size. Terms that cancel each add to it."""
        return np.sqrt(np.fmax(self._sums[4] / self.draws - self.size**2, 0))


class _Tally:
    """The errors of one leaf over the draws, in units of its largest exact element."""

    def __init__(self, survey: "Survey", reach: float, leaf: Leaf) -> None:
        subject, centre = survey.site.subject, survey.centre[leaf.span]
        self.leaf, self._tolerance, self._absorbed = leaf, subject.bias_tolerance, 2 * subject.given_eps
        self._unit, self._steep = peak(centre) or 1.0, survey.steep[leaf.span]
        self._move = reach * _JITTER / np.sqrt(3)  # the standard deviation of the relative change in the input
        # Underflow, and the float32 arithmetic beneath half precision, leave errors that do not shrink with an element.
        info = jnp.finfo(subject.dtype)
        least = float(info.smallest_subnormal if subject.dtype == np.float16 else info.tiny)
        floor = ULPS * (least / self._unit + min(subject.given_eps, EPS32))
        exposed = self._steep | (np.abs(centre) <= floor * self._unit) | (subject.given_eps <= EPS32)
        known = survey.exact.known[leaf.span]
        self._floor = (floor * exposed + survey.exact.error) * known + np.finfo(float).tiny
        self.labels = dict(_groupings(leaf.shape, survey.site.point[leaf.span]))
        self._floors = {name: np.bincount(labels, self._floor) for name, labels in self.labels.items()}
        self._few = {name: np.bincount(labels, known) < _RUN / 2 for name, labels in self.labels.items()}
        self.elements, self.groups = _Moments(), {name: _Moments() for name in self.labels}
        self.saturated = {name: _Moments() for name in self.labels if name in ("leaf", "row")}

    def add(self, actual: np.ndarray, exact: np.ndarray) -> None:
        error, exact = (actual - exact) / self._unit, exact / self._unit
        error, exact = (np.where(np.isfinite(error), each, 0) for each in (error, exact))
        # Where tanh rounds to 1, a right rule loses all of 1 - tanh**2. Such elements count only by their sum.
        saturated = self._steep & (np.abs(error) > _GROSS * np.abs(exact)) & (np.abs(error) < self._absorbed)
        kept = np.where(saturated, 0, error)
        self.elements.add(kept, exact)
        outward, lost, size = kept * np.sign(exact), (error - kept) * np.sign(exact), np.abs(exact)
        for name, labels in self.labels.items():
            sizes = np.bincount(labels, size)
            self.groups[name].add(np.bincount(labels, outward), sizes)
            if name in self.saturated:
                self.saturated[name].add(np.bincount(labels, lost), sizes)

    @property
    def blur(self) -> float:
        """The smallest factor on the whole leaf that the draws so far would show, as a share of the tolerance."""
        whole = self.groups["leaf"]
        allowed = self._tolerance * whole.size + self._floors["leaf"]
        return float(np.nan_to_num(_SURE * whole.own_scatter / np.sqrt(whole.draws) / allowed)[0])

    def scores(self) -> dict[str, np.ndarray]:
        """Each mean error as a multiple of what rounding can explain, from the largest groups to single elements."""
        tolerance, scores = self._tolerance, {}
        for name, group in self.groups.items():
            allowed = tolerance * group.size
            if name == "leaf":
                allowed *= max(self.blur, 1)
            else:
                rounding = _ONE_CONSTANT * allowed + _SCATTERS * group.own_scatter
                conditioning = _CONDITIONING * tolerance * group.spread / self._move
                allowed = np.maximum.reduce([allowed, rounding, conditioning])
                allowed[self._few[name]] = np.inf
            scores[name] = np.abs(group.error) / (allowed + self._floors[name])
            if lost := self.saturated.get(name):
                allowed = tolerance * lost.size + _SCATTERS * lost.own_scatter + _SATURATED_MASS
                scores[name] = np.fmax(scores[name], np.abs(lost.error) / allowed)
        each = self.elements
        allowed = tolerance * np.maximum(np.abs(each.size), _ONE_CONSTANT * each.spread / self._move)
        return scores | {"element": np.abs(each.error) / (allowed + _SCATTERS * each.scatter() + self._floor)}

    def lower(self, scores: dict[str, np.ndarray], margin: float = 1) -> None:
        """Lowers the scores from other draws to these, so that only what shows in both remains."""
        for name, own in self.scores().items():
            scores[name] = np.minimum(scores[name], margin * own)


class Survey:
    """Compares a site's rule with an exact gradient, over draws around the site."""

    def __init__(self, site: Site, exact: Exact) -> None:
        self.site, self.exact = site, exact
        # Random signs cancel in a sum over a wide row, and hide the term that holds it. So the cotangent also leans
        # towards a constant and towards the output, which are what normalisations and softmaxes project out.
        lean = np.abs(site.cotangents[1]) / (peak(site.cotangents[1]) or 1) * (1 + np.sign(np.nan_to_num(site.value)))
        self._cotangent = site.cotangents[0] + lean
        shrunk, self.centre = (self._exact_at(site.point * k) for k in (1 - _JITTER / 2, 1))
        self.steep = ~(np.abs(shrunk - self.centre) <= _STEEP * _JITTER / 2 * np.abs(self.centre))
        self._tallies = self._tally(exact.pullback)

    def blurred(self) -> list[Leaf]:
        """The leaves in which the rule is too noisy to show a factor just above the tolerance."""
        return [tally.leaf for tally in self._tallies if tally.blur > 1 / _ONE_CONSTANT]

    def biases(self) -> list[Bias]:
        """The errors that show again in fresh draws, and that rounding the function's constants does not explain."""
        scores = [tally.scores() for tally in self._tallies]
        if _any_above_one(scores):
            for leaf, tally in zip(scores, self._tally(self.exact.pullback, _WIDER), strict=True):
                tally.lower(leaf)
        if _any_above_one(scores) and (narrowed := self.exact.with_rounded_constants()):
            for leaf, tally in zip(scores, self._tally(narrowed), strict=True):
                if leaf["leaf"] <= _INEXCUSABLE:
                    tally.lower(leaf, margin=1 / _ONE_CONSTANT)
        return list(filter(None, map(_described, self._tallies, scores)))

    def _exact_at(self, point: np.ndarray) -> np.ndarray:
        with contextlib.suppress(Exception):  # The function may guard its domain by raising.
            return self.exact.pullback(point, self._cotangent)[1]
        return np.full(point.size, np.nan)

    def _tally(self, exact: Pullback, reach: float = 1) -> list[_Tally]:
        tallies = list(map(partial(_Tally, self, reach), self.site.subject.inputs.leaves))
        for _ in range(_MOST_ROUNDS):
            for _ in range(_DRAWS):
                gradients = self._draw(exact, reach)
                for tally in tallies:
                    tally.add(*gradients[:, tally.leaf.span])
            if self.site.subject.given_eps <= EPS32 or all(tally.blur <= 1 for tally in tallies):
                break
        return tallies

    def _draw(self, exact: Pullback, reach: float) -> np.ndarray:
        """The rule's gradient and the exact one, for an input and a cotangent that the given dtypes can hold."""
        site, subject, rng = self.site, self.site.subject, self.site.subject.rng
        shared = subject.inputs.per_leaf(site.point, lambda _: rng.uniform(-reach, reach))
        move, weight = _JITTER * (shared + rng.uniform(-1, 1, shared.size)), 2 ** rng.uniform(-1, 0)
        cotangent = weight * self._cotangent * (1 + _JITTER * rng.uniform(-1, 1, site.value.size))
        cotangent = subject.outputs.round(cotangent)
        start = np.where(site.point == 0, _OFF_ZERO * site.scales, site.point)
        # Near the edge of the domain, only one side may exist, or only a short move.
        for stretch in (move, -np.abs(move), np.abs(move), _JITTER * move, 0):
            with contextlib.suppress(Exception):
                value, gradient = exact(point := subject.inputs.round(start * (1 + stretch)), cotangent)
                if np.isfinite(value[site.finite]).all():
                    return np.stack([subject.gradient(point, cotangent), gradient]) / weight
        return np.full((2, site.point.size), np.nan)


def _any_above_one(scores: list[dict[str, np.ndarray]]) -> bool:
    return any(np.any(score > 1) for leaf in scores for score in leaf.values())


def _groupings(shape: tuple[int, ...], values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Ways to label the elements, by what a fault tends to follow: rows, axes, tiles and branches."""
    index = np.arange(values.size)
    yield "leaf", 0 * index
    if len(shape) > 1:
        yield "row", index // shape[-1]
        for axis in range(len(shape) == 2, len(shape)):
            yield f"axis {axis}", index // int(np.prod(shape[axis + 1 :])) % shape[axis]
    yield "sign", (values > 0).astype(int)
    yield "run", index // _RUN


def _described(tally: _Tally, scores: dict[str, np.ndarray]) -> Bias | None:
    if (name := next((name for name, score in scores.items() if np.any(score > 1)), None)) is None:
        return None
    each, start = tally.elements, tally.leaf.span.start
    if name == "element":
        wrong = f"{np.sum(scores[name] > 1):,} of {scores[name].size:,} elements"
        return Bias(
            start + int(scores[name].argmax()), f"an error that does not average away like rounding, in {wrong}"
        )
    # A fault in a part also moves the mean of the whole, so the words come from the part that is furthest off.
    shares = {key: np.where(scores[key] > 1, group.error / group.size, 0) for key, group in tally.groups.items()}
    whole = float(shares["leaf"][0])
    rest = np.abs(each.error - whole * each.size) - _SCATTERS * each.own_scatter
    if whole and np.fmax(rest, 0).sum() < _GROSS * abs(whole) * np.abs(each.size).sum():
        position = start + int(np.abs(each.size).argmax())
        return Bias(position, f"the rule is off by a constant factor of {1 + whole:.4g}", 1 + whole)
    name = next(key for key in ("row", *shares) if key in shares and np.any(scores[key] > 1))
    group = int(scores[name].argmax())
    members = np.flatnonzero(tally.labels[name] == group)
    position = start + int(members[np.abs(each.error[members]).argmax()])
    error = tally.groups[name].error[group] + (tally.saturated[name].error[group] if name in tally.saturated else 0)
    share = error / tally.groups[name].size[group]
    where = {"leaf": "over the whole array", "row": "in this row", "run": "around this element"}
    where["sign"] = f"where the input is {'positive' if group else 'negative'}"
    how = f"{abs(share):.1%} too {'large' if share > 0 else 'small'} on average"
    place = where.get(name, f"at index {group} of {name}")
    return Bias(position, f"the gradient is {how} {place}, which rounding does not explain")
