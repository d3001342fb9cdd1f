"""Turns wrong elements into a failure that says where the fault is and what kind it is."""

from typing import Any

import numpy as np

from jaxops.gradcheck._judge import Judge, Reading
from jaxops.gradcheck._layout import Leaf, descend, peak
from jaxops.gradcheck._report import Failure
from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import Subject
from jaxops.gradcheck._sweep import sweep_blocks

# These choose the words for a fault, and never the verdict.
_SAME = 1e-3  # the relative distance within which two numbers count as one
_NONLINEAR = 0.01  # the share of the error that non-linearity must explain
_VAGUEST_FACTOR = 0.05  # the relative uncertainty up to which a factor is named
_EXAMINED, _CANDIDATES = 8, 4  # elements read to find a pattern, and to find where gradient went
_QUOTED_VALUES, _DIGITS, _QUOTED_CHARACTERS = 24, 9, 600  # of a point, enough for float32, and of an exception


def failure_at(site: Site, position: int, check: str, pattern: str | None, message: str, **values: Any) -> Failure:
    """A failure at an input element. `values` are `output`, `actual`, `expected` and `error`."""
    (path, index, part), leaf = site.subject.inputs.locate(position), site.subject.inputs.leaf_at(position)
    with np.printoptions(threshold=_QUOTED_VALUES, precision=_DIGITS):
        point = f"{path} = " + " ".join(str(site.point[leaf.span].reshape(leaf.shape)).split()) if site.where else ""
    values["input"] = site.point[position]
    values = {key: value if isinstance(value, str | None) else float(value) + 0.0 for key, value in values.items()}
    return Failure(check, pattern, message, path, index, part, where=site.where, point=point, **values)


def weighted(site: Site, row: int = 0, **values: float) -> dict[str, Any]:
    """Values for one of a site's cotangents; for a scalar function, those that `jax.grad` would show."""
    if site.value.size > 1:
        return values
    weight = site.cotangents[row, 0]
    plain = {key: abs(value / weight) if key == "error" else value / weight for key, value in values.items()}
    return {"output": site.subject.outputs.name(0), **plain}


def measured(site: Site, reading: Reading, row: int = 0) -> dict[str, Any]:
    """The rule's value and the slope at an element, to be quoted."""
    slope, actual = reading.slope, site.gradients[row, reading.position]
    error = slope.error[row] + (abs(slope.right[row] - slope.left[row]) / 2 if slope.kinked else 0)
    return weighted(site, row, actual=actual, expected=slope.value[row], error=error)


def raised(check: str, what: str, error: BaseException) -> Failure:
    text = " ".join(str(error).split())[:_QUOTED_CHARACTERS]
    return Failure(check, "error", f"{what} raised {type(error).__name__}: {text}")


def only(subject: Subject, outputs: np.ndarray | int, weights: np.ndarray | None = None) -> np.ndarray:
    """A cotangent that is 0 except at the chosen outputs, where it is `weights` or 1."""
    cotangent = np.zeros(subject.outputs.size)
    cotangent[outputs] = 1 if weights is None else weights[outputs]
    return cotangent


def diagnose(judge: Judge, leaf: Leaf, wrong: list[Reading]) -> Failure:
    site = judge.site
    weights = np.abs(site.cotangents).max(axis=1)

    def gaps(reading: Reading) -> np.ndarray:
        return np.abs(site.gradients[:, reading.position] - reading.slope.value) / weights

    worst = max(wrong, key=lambda reading: gaps(reading).max())
    position, slope = worst.position, worst.slope
    row = 0 if gaps(worst)[0] > _SAME * gaps(worst)[1] else 1
    values = measured(site, worst, row)
    if complaint := _nonlinearity(judge, position, float(gaps(worst).max())):
        return failure_at(site, position, "gradient", "nonlinear", complaint, **values)

    # The rule is linear, so the fault can be pinned on one entry of the Jacobian.
    column = site.central(np.array([position]), np.ones(1), slope.step)

    def discrepancy(outputs: np.ndarray) -> float:
        cotangent = only(site.subject, outputs, site.cotangents[row])
        return float(site.subject.gradient(site.point, cotangent)[position] - cotangent @ column)

    outputs = np.flatnonzero(site.finite)
    output = descend(outputs, discrepancy(outputs), discrepancy)
    if site.value.size > 1:
        rough = abs(site.cotangents[row] @ column - slope.value[row])
        actual = site.subject.gradient(site.point, only(site.subject, output))[position]
        error = (slope.error[row] + rough) / abs(site.cotangents[row, output])
        if abs(actual - column[output]) > error:
            name = site.subject.outputs.name(output)
            values = {"output": name, "actual": actual, "expected": column[output], "error": error}
    pattern, message = _pattern(judge, leaf, worst, column)
    return failure_at(site, position, "gradient", pattern, message, **values)


def _nonlinearity(judge: Judge, position: int, gap: float) -> str | None:
    site, (first, second) = judge.site, judge.site.cotangents
    gradients = site.gradients[:, position]
    if gradients[0] == gradients[1] != 0:
        return "the rule ignores its cotangent"
    mixed = site.subject.gradient(site.point, 2 * first - second / 2)[position]
    if abs(mixed - (2 * gradients[0] - gradients[1] / 2)) > _NONLINEAR * gap + judge.tolerance(abs(mixed), abs(mixed)):
        return "the rule is not linear in its cotangent"
    return None


def _pattern(judge: Judge, leaf: Leaf, worst: Reading, column: np.ndarray) -> tuple[str | None, str]:
    site, size = judge.site, leaf.span.stop - leaf.span.start
    positions = np.arange(leaf.span.start, leaf.span.stop)
    known = [p for p in judge.readings if leaf.span.start <= p < leaf.span.stop]
    for candidate in judge.subject.rng.choice(positions, min(size, _EXAMINED), replace=False).tolist():
        if candidate not in known and len(known) < _EXAMINED:
            known.append(candidate)
            if len(known) > 2 and not judge.read(candidate).wrong:
                break  # The fault is not everywhere, so more samples would show no factor.
    readings = [reading for reading in map(judge.read, known) if not reading.slope.kinked]
    wrong = sum(reading.wrong for reading in readings)
    actual = site.gradients[0, [reading.position for reading in readings]]
    expected, error = np.array([(reading.slope.value[0], reading.slope.error[0]) for reading in readings]).T
    ratio = site.gradients[0, worst.position] / worst.slope.value[0]

    def fits(model: np.ndarray, gain: float = 1) -> bool:
        allowed = 2 * gain * error + 2 * judge.tolerance(np.abs(model), np.asarray(peak(model)))
        return bool(np.all(np.abs(actual - model) <= allowed + np.abs(model) * uncertainty))

    uncertainty = min(abs(worst.slope.error[0] / worst.slope.value[0]), _VAGUEST_FACTOR)
    if not site.gradients[:, leaf.span].any():
        return "zero", "the rule returns zero, but the function depends on this argument"
    if fits(-expected):
        return "sign", "the rule has the wrong sign"
    if (wrong > 1 or size == 1) and np.isfinite(ratio) and ratio != 0 and fits(ratio * expected, abs(ratio)):
        return "factor", f"the rule is off by a constant factor of {ratio:.5g}"
    if message := _misrouting(judge, worst.position, column):
        return "misrouted", message
    if wrong == 1 and (len(known) == size or _rest_agrees(judge, positions[positions != worst.position])):
        by = f", by a factor of {ratio:.5g}" if np.isfinite(ratio) and ratio != 0 else ""
        return "one element", f"one element of {size:,} is wrong{by}"
    offset = site.gradients[0, worst.position] - worst.slope.value[0]
    if wrong > 2 and fits(expected + offset):
        return "offset", "the rule is off by the same amount in every element"
    among = f"the {len(known):,} examined singly, out of {size:,}," if len(known) < size else f"{size:,} elements"
    return None, f"{wrong:,} of {among} {'is' if wrong == 1 else 'are'} wrong"


def _rest_agrees(judge: Judge, positions: np.ndarray) -> bool:
    rest = sweep_blocks(judge, positions, kinks_expected=False, split_kinks=False)
    return not (rest.wrong or rest.unresolved or rest.abandoned)


def _misrouting(judge: Judge, position: int, column: np.ndarray) -> str | None:
    """Whether gradient that one element lacks, or should not have, turns up at or is missing from another."""
    site, subject = judge.site, judge.subject
    if not peak(column):  # The element deserves nothing; see whether another deserves what it got.
        got = site.gradients[0, position]
        for other in judge.readings.values():
            if other.wrong and abs(other.slope.value[0] - got) <= _SAME * abs(got):
                return f"misrouted: it gets the gradient that belongs to {subject.inputs.name(other.position)}"
        return None
    output = int(np.nanargmax(np.abs(column)))
    row, owed = subject.gradient(site.point, only(subject, output)), column[output]
    if abs(row[position] - owed) <= _SAME * abs(owed):
        return None
    for other in np.argsort(np.where(row == 0, np.inf, np.abs(row - owed)))[:_CANDIDATES].tolist():
        if other == position or row[other] == 0 or not judge.read(other).wrong:
            continue
        deserved = site.central(np.array([other]), np.ones(1), judge.read(other).slope.step)[output]
        swapped = abs(row[other] - owed) <= _SAME * abs(owed) < abs(row[other] - deserved)
        if swapped or row[position] == deserved == 0:
            source, target = subject.outputs.name(output), subject.inputs.name(other)
            return f"misrouted: the cotangent of {source} goes to {target} instead"
    return None
