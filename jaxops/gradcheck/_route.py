"""Finds the best precision in which a subject can be measured, and is still the function that the user ran."""

import contextlib
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._layout import peak
from jaxops.gradcheck._precision import Rounding
from jaxops.gradcheck._slopes import Site
from jaxops.gradcheck._subject import EPS32, FLOAT32, FLOAT64, Subject

# Relative steps: one that only float64 can see, one that float32 can, one for float16, and one for every dtype.
_STEP64, _STEP32, _STEP16, _ANY_STEP = 1e-10, 2e-5, 6e-4, 5e-3
_SAME_SLOPE, _SLOPE_NOISE = 1e-2, 1e-5  # of the slope and of the value; rounding to float32 would be far beyond both
_OFF_TIES = 1e-2  # how far from the input these slopes are taken: further than any step


def settle(subject: Subject, *, float64: bool, jvp: bool = False) -> tuple[Site, str | None]:
    """Puts the subject on the first route that runs and reproduces its value.

    1. The traced computation is replayed in float64.
    2. The function is called with float64 arguments. This suits callbacks and code that cannot be traced.
    3. A computation in half precision is replayed in float32.
    4. Everything runs in the dtypes that it was given.

    Returns:
        The site at the given input, and how float64 gave another value, if that is why it is not used.
    """
    routes: list[tuple[np.dtype, bool]] = [(FLOAT64, True), (FLOAT64, False)] if float64 else []
    routes += [(FLOAT32, True)] if subject.given_eps > EPS32 and FLOAT64 not in subject.dtypes else []
    slope, doubts = _slopes(subject), list[str]()
    for wide, replayed in (route for route in routes if subject.traceable or not route[1]):
        with contextlib.suppress(Exception):  # Whatever a primitive or the user's code objects to, the next avoids it.
            subject.use(wide, replayed=replayed, jvp=jvp)
            if (replayed and not subject.opaque) or (wide == FLOAT64 and _resolves_float64(subject, slope)):
                site = Site(subject, subject.function.point)
                if (doubt := Rounding(site).mismatch()) is None:
                    return site, doubts[0] if doubts and wide != FLOAT64 else None
                if subject.batch > 1:  # XLA has been seen to miscompile a function only inside a loop.
                    subject.batch = 1
                    return settle(subject, float64=float64, jvp=jvp)
                doubts.append(doubt)

    def moves_with(step: float) -> bool:
        """Whether at least half of the outputs that move at all move for this step."""
        fine, coarse = slope(step) != 0, slope(_ANY_STEP) != 0
        return bool(np.sum(fine & coarse) >= 0.5 * np.sum(coarse))

    subject.batch = 1
    subject.use(None)
    # Something out of sight may round more coarsely than any dtype that shows.
    if subject.dtype == FLOAT64 and not _resolves_float64(subject, slope):
        subject.dtype = FLOAT32
    if subject.dtype == FLOAT32 and subject.opaque and not moves_with(_STEP32):
        subject.dtype = np.dtype(np.float16 if moves_with(_STEP16) else jnp.bfloat16)
    subject.eps = subject.rule_eps = subject.given_eps
    return Site(subject, subject.function.point), doubts[0] if doubts else None


def _slopes(subject: Subject) -> Callable[[float], np.ndarray]:
    """The difference quotient for a relative step, along a line that is off any tie."""
    point, rng = subject.function.point, subject.rng
    direction = np.where(np.isfinite(point), np.abs(point), 0) * rng.uniform(0.5, 1, point.size)
    direction += direction.max() == 0
    centre = point - _OFF_TIES * direction * rng.uniform(0.5, 1, point.size) * np.where(point > 0, 1, -1)
    return lambda step: np.subtract(*subject.values(centre + np.outer([step, -step], direction))) / (2 * step)


def _resolves_float64(subject: Subject, slope: Callable[[float], np.ndarray]) -> bool:
    """Whether the function follows steps so small that only float64 can see them."""
    fine, coarse = slope(_STEP64), slope(_STEP32)
    if not peak(coarse):
        return not peak(slope(_ANY_STEP))
    noise = _SLOPE_NOISE * peak(subject.value(subject.function.point))
    return peak(fine - coarse) <= _SAME_SLOPE * peak(coarse) + noise
