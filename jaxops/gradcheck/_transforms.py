"""Checks that other ways of running the function agree with the reverse-mode rule, once that has been verified."""

from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np

from jaxops.gradcheck._diagnose import failure_at, raised, weighted
from jaxops.gradcheck._judge import Judge
from jaxops.gradcheck._layout import descend, join, peak
from jaxops.gradcheck._precision import Rounding
from jaxops.gradcheck._report import Failure
from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import Subject


def check_forward_rule(rounding: Rounding) -> Failure | None:
    """Under differentiation, the value comes from a custom rule and not from the function's body."""
    site, subject = rounding.site, rounding.subject
    tolerance = subject.rtol * np.abs(site.value) + 6 * site.noise * subject.given_eps / subject.eps
    same = (rounding.value == site.value) | (np.isnan(rounding.value) & np.isnan(site.value))
    wrong = ~same & ~(np.abs(rounding.value - site.value) <= np.where(site.finite, tolerance, 0))
    if not wrong.any():
        return None
    output = int(np.argmax(np.where(wrong, np.abs(rounding.value - site.value), -1)))
    message = "under differentiation the function returns another value; a custom rule's forward pass differs from it"
    return _value_failure(site, "forward rule", message, output, rounding.value, site.value)


class ForwardMode:
    """Compares `jvp` with the verified gradient: w . (J v) must equal (w J) . v."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    @cached_property
    def _jvp(self) -> Callable[..., np.ndarray]:
        subject, count = self._subject, len(self._subject.inputs.leaves)

        def jvp(*arrays: jax.Array) -> list[jax.Array]:
            return jax.jvp(subject.function, arrays[:count], arrays[count:])[1]

        return subject.lift(jvp, [subject.inputs, subject.inputs])

    def check(self, judge: Judge, elementwise: bool) -> Failure | None:
        site, subject = judge.site, self._subject
        cotangent, gradient = site.cotangents[0], site.gradients[0]
        signs = subject.rng.choice([-1.0, 1.0], site.point.size)
        tangent = subject.inputs.round(signs * subject.rng.uniform(0.5, 2, site.point.size))

        def push(positions: np.ndarray) -> np.ndarray:
            chosen = np.zeros_like(tangent)
            chosen[positions] = tangent[positions]
            return np.where(site.finite, self._jvp(site.point, chosen), 0)

        def discrepancy(positions: np.ndarray) -> float:
            return float(cotangent @ push(positions) - gradient[positions] @ tangent[positions])

        everything = np.flatnonzero(np.isfinite(gradient))
        try:
            total = discrepancy(everything)
        except Exception as error:
            return raised("forward mode", "jax.jvp", error)
        floor = site.total_noise[0] * subject.given_eps / subject.eps / np.maximum(site.scales, peak(site.point))
        for position in everything.tolist() if elementwise else [descend(everything, total, discrepancy)]:
            column = push(np.array([position])) / tangent[position]
            tolerance = judge.tolerance(np.abs(cotangent) @ np.abs(column), judge.peaks[0, position])
            tolerance += min(floor[position], 1e-6 * peak(gradient) or np.inf) + 1e-13 * peak(cotangent) * (
                not peak(column)
            )
            if not abs(cotangent @ column - gradient[position]) <= tolerance + judge.rule_noise[0, position]:
                values = weighted(site, actual=cotangent @ column, expected=gradient[position])
                pattern = None if np.isfinite(column).all() else "nan"
                return failure_at(site, position, "forward mode", pattern, "jvp disagrees with the gradient", **values)
        # A rule that mixes its tangent's elements non-linearly can be right for each of them alone.
        allowed = subject.rtol * (
            np.abs(cotangent) @ np.abs(push(everything)) + np.abs(gradient * tangent)[everything].sum()
        )
        if not abs(total) <= 4 * allowed + floor.sum() + 2 * judge.rule_noise[0].sum():
            return Failure("forward mode", "nonlinear", "jvp is not linear in its tangent", where=site.where)
        return None


def check_jit(rounding: Rounding) -> Failure | None:
    subject = rounding.subject
    runs = {
        "without jit": subject.as_pullback(subject.value_and_vjp, None),
        "under jit": subject.as_pullback(jax.jit(subject.value_and_vjp), None),
        "for a jitted function": subject.as_pullback(subject.with_vjp(jax.jit(lambda *x: subject.function(*x))), None),
    }
    for how, run in runs.items():
        try:
            result = run(rounding.site.point, rounding.site.cotangents[0])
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
        "for a vmapped function": subject.with_vjp(jax.vmap(subject.function)),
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


def _value_failure(
    site: Site, check: str, message: str, output: int, actual: np.ndarray, expected: np.ndarray
) -> Failure:
    name = site.subject.outputs.name(output)
    return Failure(
        check,
        None,
        message,
        output=name,
        actual=float(actual[output]),
        expected=float(expected[output]),
        where=site.where,
    )
