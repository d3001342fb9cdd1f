"""Tells cheaply how far a call of a rule looks from right, so that only the worst calls need finite differences.

The rule is held against JAX's own derivative of its function. A difference proves nothing: that derivative may be the
reason for the rule, or another subgradient. But where the two agree, any fault lies further inside.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import walk
from jaxops._core.fingerprint import fingerprint
from jaxops.gradcheck._blame._model import floats_in, gaps, largest, weights_like
from jaxops.gradcheck._blame._visits import Visit, as_function

AGREED = 1e-5  # of the largest element: two float32 forms of a derivative are closer, and a check's tolerance is wider
LOUD = -256.0  # times the first cotangent, for a second that exposes clipping
_UNSEEN = 2 * AGREED  # the gap of a call that could not be compared: it is suspect, but less so than any other


class Look(NamedTuple):
    """How one call compares. Gaps are relative to the largest element.

    Attributes:
        gap: From JAX's own derivative, or in the forward half's value; None if there is no such derivative.
        rough: From one finite difference in the call's own dtypes. It is measured only where the gap leaves a doubt.
        inputs: For each moving operand that is in doubt, its element that looks worst.
        outputs: For each result, the element at which the forward half differs most.
    """

    gap: float | None
    rough: float
    inputs: dict[int, int]
    outputs: Sequence[int]

    @property
    def doubt(self) -> float:
        return max(self.rough, _UNSEEN) if self.gap is None else self.gap


class Screen:
    """Each layer of an unrolled model has its own equation, so calls that trace alike share their compiled code."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._programs: dict[Hashable, Callable[..., Any] | None] = {}
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._weights: dict[Hashable, list[np.ndarray]] = {}

    def look(self, visit: Visit) -> Look | None:
        """None if the call says nothing of the rule, because it is handed a NaN or returns no floats."""
        types = visit.types
        if not types or any(floats_in(x) and _has_nan(x) for x in visit.operands):
            return None
        weights, everywhere = self._drawn(types), dict.fromkeys(range(len(visit.moving)), 0)
        is_half = any(jnp.finfo(x.dtype).bits < 32 for x in (*types, *visit.arrays))
        gap, inputs, outputs = None, everywhere, [0] * len(types)
        if first := self._run(_compare, visit, weights, np.float32(1)):
            second = first if is_half else self._run(_compare, visit, weights, np.float32(LOUD)) or first
            sizes, worst = (np.where(second[0] > 2 * first[0], second[i], first[i]).tolist() for i in range(2))
            gap, outputs = max(sizes), worst[len(visit.moving) :]
            if gap <= AGREED:
                return Look(gap, 0.0, everywhere, outputs)
            inputs = {i: worst[i] for i in everywhere if sizes[i] > AGREED} or everywhere
        rough = self._run(_difference, visit, weights, self._drawn(tuple(map(jax.typeof, visit.arrays)), "steps"))
        return Look(gap, float(rough[0]) if rough else 0.0, inputs, outputs)

    def _drawn(self, types: tuple[Any, ...], use: str = "") -> list[np.ndarray]:
        if (key := (use, *((x.shape, x.dtype) for x in types))) not in self._weights:
            self._weights[key] = weights_like(types, self._rng)
        return self._weights[key]

    def _run(self, measure: Callable[..., Any], visit: Visit, *more: Any) -> list[np.ndarray] | None:
        """None if JAX cannot run this measure of the call."""
        key, arguments = (measure, id(visit.equation), visit.moving), (list(visit.operands), *more)
        if key not in self._programs:
            try:
                traced = jax.make_jaxpr(functools.partial(measure, visit.equation, visit.moving))(*arguments)
            except Exception:
                self._programs[key] = None
            else:
                jaxpr, consts = walk.opened(traced)
                run = jax.jit(functools.partial(walk.evaluated, jaxpr))
                self._programs[key] = functools.partial(self._compiled.setdefault(fingerprint(jaxpr)[0], run), consts)
        if program := self._programs[key]:
            with contextlib.suppress(Exception):
                return jax.device_get(program(*jax.tree.leaves(arguments)))
        self._programs[key] = None
        return None


@jax.jit
def _has_nan(x: jax.Array) -> jax.Array:
    return jnp.isnan(x).any()


def _pulled(function: Callable[..., Any], arrays: Sequence[jax.Array], weights: Sequence[jax.Array]) -> list[jax.Array]:
    """The gradients, and then the results."""
    results, pullback = jax.vjp(function, *arrays)
    return [
        *pullback([jnp.where(jnp.isfinite(y), w, 0).astype(y.dtype) for y, w in zip(results, weights, strict=True)]),
        *results,
    ]


def _compare(
    equation: walk.Equation, moving: Sequence[int], operands: list[jax.Array], weights: list[jax.Array], gain: jax.Array
) -> tuple[jax.Array, jax.Array]:
    arrays, weights = [operands[i] for i in moving], [gain * w for w in weights]
    ruled, plain = (
        _pulled(as_function(equation, operands, moving, with_rule=x), arrays, weights) for x in (True, False)
    )
    sizes, worst = [], []
    for i, (got, expected) in enumerate(zip(ruled, plain, strict=True)):
        off = gaps(got, expected)
        size = jnp.where(off.max() > 0, off.max() / jnp.maximum(largest(got), largest(expected)), 0).astype(jnp.float32)
        if i < len(moving):
            size = jnp.maximum(size, _UNSEEN * ~jnp.isfinite(expected).all())
        sizes.append(size)
        worst.append(off.argmax())
    return jnp.stack(sizes), jnp.stack(worst)


def _difference(
    equation: walk.Equation,
    moving: Sequence[int],
    operands: list[jax.Array],
    weights: list[jax.Array],
    steps: list[jax.Array],
) -> jax.Array:
    function, arrays = as_function(equation, operands, moving), [operands[i] for i in moving]
    shifts = [
        jnp.where(jnp.isfinite(x), x, 0) * step * float(jnp.finfo(x.dtype).eps) ** (1 / 3)
        for x, step in zip(arrays, steps, strict=True)
    ]
    up, down = ([x + sign * shift for x, shift in zip(arrays, shifts, strict=True)] for sign in (1, -1))

    def terms(factors: Sequence[jax.Array], ups: Sequence[jax.Array], downs: Sequence[jax.Array]) -> jax.Array:
        products = [(w * (a - b)).real.astype(jnp.float32).ravel() for w, a, b in zip(factors, ups, downs, strict=True)]
        return jnp.nan_to_num(jnp.concatenate(products), posinf=0, neginf=0)

    measured = terms(weights, function(*up), function(*down))
    claimed = terms(_pulled(function, arrays, weights)[: len(arrays)], up, down)
    return jnp.nan_to_num(
        jnp.abs(measured.sum() - claimed.sum()) / jnp.linalg.norm(jnp.concatenate([measured, claimed]))
    )
