"""Checks that other ways of running the function agree with its value, and with its rule once that is verified."""

import jax
import numpy as np

from jaxops.gradcheck._diagnose import failure_at, raised, weighted
from jaxops.gradcheck._function import ArrayFunction, value_and_vjp
from jaxops.gradcheck._judge import Judge
from jaxops.gradcheck._layout import descend, join, peak
from jaxops.gradcheck._precision import Rounding
from jaxops.gradcheck._report import Failure
from jaxops.gradcheck._slopes import NOISE_MARGIN, ULPS, Site

_NOISE_SHARE, _RESIDUE = 1e-6, 1e-13  # what cancellation may leave: of the gradient, and of the cotangent beside a 0
_COMPLAINTS = {
    "value": "the function differs from its reference",
    "forward rule": "under differentiation the function returns another value; a custom rule's forward pass differs",
}


def check_value(judge: Judge, value: np.ndarray, check: str, *, noise: bool = True) -> Failure | None:
    """Holds another way to the value against the site's. `noise` allows for rounding and a solver's tolerance."""
    site, subject = judge.site, judge.subject
    expected = np.where(np.isnan(site.value), value, site.value) if subject.reference else site.value
    tolerance = subject.rtol * np.abs(expected) + noise * NOISE_MARGIN * site.given_noise
    share = judge.rounding + ULPS * subject.eps + noise * subject.solver_error
    tolerance += share * subject.outputs.per_leaf(expected, peak)
    same = (value == expected) | (np.isnan(value) & np.isnan(expected))
    wrong = ~same & ~(np.abs(value - expected) <= np.where(site.finite, tolerance, 0))
    if not wrong.any():
        return None
    output = int(np.argmax(np.where(wrong, np.abs(value - expected), -1)))
    return _value_failure(site, check, _COMPLAINTS[check], output, value, expected)


def check_forward_mode(judge: Judge, elementwise: bool) -> Failure | None:
    """Compares `jvp` with the verified gradient: w . (J v) must equal (w J) . v."""
    site, subject = judge.site, judge.subject
    cotangent, gradient = site.cotangents[0], site.gradients[0]
    signs = subject.rng.choice([-1.0, 1.0], site.point.size)
    tangent = subject.inputs.round(signs * subject.rng.uniform(0.5, 2, site.point.size))

    def push(positions: np.ndarray) -> np.ndarray:
        chosen = np.bincount(positions, tangent[positions], tangent.size)
        return np.where(site.finite, join(subject.pushforward(site.point, chosen)), 0)

    def discrepancy(positions: np.ndarray) -> float:
        return float(cotangent @ push(positions) - gradient[positions] @ tangent[positions])

    everything = np.flatnonzero(np.isfinite(gradient))
    try:
        total = discrepancy(everything)
    except Exception as error:
        return raised("forward mode", "jax.jvp", error)
    floor = site.weighted_noise(site.finite)[0] * subject.given_eps / subject.eps
    floor, residue = floor / np.maximum(site.scales, peak(site.point)), _RESIDUE * peak(cotangent)
    for position in everything.tolist() if elementwise else [descend(everything, total, discrepancy)]:
        column = push(np.array([position])) / tangent[position]
        tolerance = judge.tolerance(np.abs(cotangent) @ np.abs(column), judge.peaks[0, position])
        tolerance += subject.solver_error * judge.peaks[0, position]
        tolerance += min(floor[position], _NOISE_SHARE * peak(gradient) or np.inf)
        tolerance += judge.rule_noise[0, position] + (0 if column.any() and gradient[position] else residue)
        if not abs(cotangent @ column - gradient[position]) <= tolerance:
            values = weighted(site, actual=cotangent @ column, expected=gradient[position])
            pattern = None if np.isfinite(column).all() else "nan"
            return failure_at(site, position, "forward mode", pattern, "jvp disagrees with the gradient", **values)
    # A rule that mixes its tangent's elements non-linearly can be right for each of them alone.
    size = np.abs(cotangent) @ np.abs(push(everything)) + np.abs(gradient * tangent)[everything].sum()
    share = ULPS * subject.rtol + subject.solver_error
    if not abs(total) <= share * size + np.sum(floor + residue) + 2 * judge.rule_noise[0].sum():
        return Failure("forward mode", "nonlinear", "jvp is not linear in its tangent", where=site.where)
    return None


def check_jit(rounding: Rounding) -> Failure | None:
    subject, count = rounding.subject, len(rounding.subject.inputs.leaves)
    runs: dict[str, ArrayFunction] = {
        "without jit": subject.value_and_vjp,
        "under jit": jax.jit(subject.value_and_vjp),
        "for a jitted function": value_and_vjp(jax.jit(lambda *x: subject.function(*x)), count, subject.mode),
    }
    for how, run in runs.items():
        try:
            result = subject.as_pullback(run, None)(rounding.site.point, rounding.site.cotangents[0])
        except Exception as error:
            return raised("jit", f"differentiating {how}", error)
        if failure := _compare(rounding, "jit", how, *result):
            return failure
    return None


def check_vmap(roundings: list[Rounding]) -> Failure | None:
    """Runs the sites as one batch, with vmap outside the derivative and inside it."""
    subject, count = roundings[0].subject, len(roundings[0].subject.outputs.leaves)
    rows = [subject.inputs.split(r.site.point) + subject.outputs.split(r.site.cotangents[0]) for r in roundings]
    batch = [np.stack(column) for column in zip(*rows, strict=True)]
    runs = {
        "under vmap": jax.vmap(subject.value_and_vjp),
        "for a vmapped function": value_and_vjp(jax.vmap(subject.function), len(subject.inputs.leaves), subject.mode),
    }
    for how, run in runs.items():
        try:
            results = [np.asarray(result) for result in (jax.jit(run) if subject.traceable else run)(*batch)]
        except Exception as error:
            return raised("vmap", f"differentiating {how}", error)
        for row, rounding in enumerate(roundings):
            arrays = [result[row] for result in results]
            if failure := _compare(rounding, "vmap", how, join(arrays[:count]), join(arrays[count:])):
                return failure
    return None


def _compare(rounding: Rounding, check: str, how: str, value: np.ndarray, gradient: np.ndarray) -> Failure | None:
    site = rounding.site
    if (output := rounding.worst_value(value)) is not None:
        return _value_failure(site, check, f"the value is different {how}", output, value, rounding.value)
    if (position := rounding.worst_gradient(gradient)) is not None:
        values = weighted(site, actual=gradient[position], expected=rounding.gradient[position])
        return failure_at(site, position, check, None, f"the gradient is different {how}", **values)
    return None


def _value_failure(site: Site, check: str, message: str, output: int, *rows: np.ndarray) -> Failure:
    name, (got, wanted) = site.subject.outputs.name(output), (float(row[output]) for row in rows)
    return Failure(check, None, message, output=name, actual=got, expected=wanted, where=site.where)
