"""The function under test and its rule, as host functions of float64 vectors, in the best precision to be had."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._layout import ArrayFunction, FlatFunction, Layout, join, join_rows, peak
from jaxops.gradcheck._widen import Replay, RoundedReplay, ShakenReplay, narrowest, narrowest_float, widens_fully

# (point, cotangent) -> (value, gradient)
Pullback = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
EPS64 = float(np.finfo(np.float64).eps)
# Calling a small function costs more than running it, so it is evaluated at several points in one call.
_SMALL, _BATCH = 4096, 8


class RuleError(Exception):
    """The function runs but cannot be differentiated. The cause is chained."""


class Subject:
    """Evaluates a function and its reverse-mode rule, by the first of these routes that works:

    1. The traced computation is replayed in float64.
    2. The function is called with float64 arguments. This suits callbacks and code that cannot be traced.
    3. A computation in half precision is replayed in float32.
    4. Everything runs in the dtypes that it was given.

    Attributes:
        dtype: the narrowest float in the function, which sets the tolerance.
        wide: the dtype that the route computes in, or None for the last route.
        replayed: whether the route is a replay.
        eps, rule_eps: the relative rounding of `values` and of `pullback`.
        pullback, given_pullback: the rule by the chosen route, and in the dtypes that it was given.
        batch: how many points the function is evaluated at in one call.
    """

    def __init__(self, function: FlatFunction, rng: np.random.Generator, *, float64: bool, rtol: float | None) -> None:
        self.function, self.inputs, self.rng = function, function.inputs, rng
        arrays = self.inputs.split(function.point)
        self._forward = _trace(function, arrays)
        if self._forward is None:
            function(*arrays)  # If the function is simply broken, its own exception belongs to the caller.
        self.outputs = function.outputs
        if not self.outputs.size:
            return
        dtypes = [leaf.dtype for leaf in (*self.inputs.leaves, *self.outputs.leaves)]
        self.dtype = narrowest_float(self._forward) if self._forward else narrowest(dtypes)

        ones = np.ones(self.outputs.size)
        self.value_and_vjp = self.with_vjp(function)
        self._backward = _trace(self.value_and_vjp, arrays + self.outputs.split(ones))
        self.traceable = self._forward is not None and self._backward is not None
        self.batch = _BATCH if self.traceable and self.inputs.size + self.outputs.size <= _SMALL else 1
        self.given_pullback = self.as_pullback(self._compile(self.value_and_vjp), None)
        try:
            value = self.given_pullback(function.point, ones)[0]
        except Exception as error:
            raise RuleError from error

        if not (float64 and (self._try_replay(FLOAT64) or self._try_float64_arguments(value))):
            half = self.dtype.itemsize < 4 and FLOAT64 not in dtypes
            if not (half and self._try_replay(FLOAT32)):
                self._use_given_dtypes(float64)
        self.rtol = _default_rtol(self.dtype) if rtol is None else rtol
        self._shaken: list[Pullback] = []

    @property
    def given_eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    @property
    def reference_dtype(self) -> np.dtype:
        return self.dtype if self.wide is None else self.wide

    def values(self, points: np.ndarray) -> np.ndarray:
        """The function of each row; NaN where it raises, as it may to guard its domain."""
        try:
            return self._values(points)
        except Exception:
            if len(points) == 1:
                return np.full((1, self.outputs.size), np.nan)
            return np.stack([self.value(point) for point in points])

    def _values(self, points: np.ndarray) -> np.ndarray:
        if self.batch == 1:
            return join([array for point in points for array in self._run(point)]).reshape(len(points), -1)
        padded = points[np.minimum(np.arange(len(points) + -len(points) % self.batch), len(points) - 1)]
        batches = [self._run(padded[start : start + self.batch]) for start in range(0, len(padded), self.batch)]
        return np.concatenate([join_rows(batch) for batch in batches])[: len(points)]

    def value(self, point: np.ndarray) -> np.ndarray:
        return self.values(point[None])[0]

    def gradient(self, point: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        return self.pullback(point, cotangent)[1]

    def with_vjp(self, function: ArrayFunction) -> ArrayFunction:
        """A function from inputs then cotangents to outputs then gradients."""
        count = len(self.inputs.leaves)

        def value_and_vjp(*arrays: jax.Array) -> list[jax.Array]:
            outputs, vjp = jax.vjp(function, *map(jnp.asarray, arrays[:count]))
            return [*outputs, *vjp([jnp.asarray(c, y.dtype) for c, y in zip(arrays[count:], outputs, strict=True)])]

        return value_and_vjp

    def as_pullback(self, function: ArrayFunction, wide: np.dtype | None) -> Pullback:
        """A function with the signature of `value_and_vjp`, on vectors."""
        run, count = _on_vectors(function, [self.inputs, self.outputs], wide), len(self.outputs.leaves)

        def pullback(point: np.ndarray, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            results = run(point, cotangent)
            return join(results[:count]), join(results[count:])

        return pullback

    def lift(self, function: ArrayFunction, layouts: Sequence[Layout]) -> Callable[..., np.ndarray]:
        """Another function of arrays, run by the chosen route, on one vector for each of `layouts`."""
        if self.replayed:
            arrays = [array for layout in layouts for array in layout.split(np.zeros(layout.size))]
            function = self._replay(Replay(self.reference_dtype), jax.make_jaxpr(function)(*arrays))
        else:
            function = self._compile(function)
        run = _on_vectors(function, layouts, self.wide)
        return lambda *vectors: join(run(*vectors))

    @cached_property
    def rounded_pullback(self) -> Pullback:
        """The replayed rule with a pessimistic imitation of the given precision."""
        replay = RoundedReplay(self.reference_dtype, int(jnp.finfo(self.dtype).nmant))
        return self.as_pullback(self._replay(replay, self._backward), self.wide)

    def shaken_pullback(self, draw: int) -> Pullback:
        """The replayed rule with its constants rounded differently; each `draw` costs a compilation."""
        while len(self._shaken) <= draw:
            replay = ShakenReplay(self.reference_dtype, self.rng.spawn(1)[0])
            self._shaken.append(self.as_pullback(self._replay(replay, self._backward), self.wide))
        return self._shaken[draw]

    def _try_replay(self, dtype: np.dtype) -> bool:
        if not self.traceable:
            return False
        self.wide: np.dtype | None = dtype
        self.replayed, self.eps = True, float(jnp.finfo(dtype).eps)
        self.rule_eps = self.eps if widens_fully(self._backward) else self.given_eps
        self._run = _on_vectors(self._replay(Replay(dtype), self._forward, self._in_batches), [self.inputs], dtype)
        self.pullback = self.as_pullback(self._replay(Replay(dtype), self._backward), dtype)
        return self._runs() and (widens_fully(self._forward) or (dtype == FLOAT64 and self._resolves_float64()))

    def _try_float64_arguments(self, given_value: np.ndarray) -> bool:
        self._call_with(FLOAT64)
        self.pullback = self.as_pullback(self._compile(self.value_and_vjp), FLOAT64)
        self.eps, self.rule_eps = EPS64, self.given_eps
        if not self._runs():
            return False
        value = self.pullback(self.function.point, np.ones(self.outputs.size))[0]
        same_function = peak(value - given_value) <= self.given_eps**0.5 * peak(given_value)
        return same_function and self._resolves_float64()

    def _use_given_dtypes(self, tried_float64: bool) -> None:
        self._call_with(None)
        self.pullback = self.given_pullback
        # Something out of sight may round more coarsely than any dtype that shows.
        if self.dtype == FLOAT64 and (tried_float64 or not self._resolves_float64()):
            self.dtype = FLOAT32
        opaque = self._forward is None or not widens_fully(self._forward)
        if self.dtype == FLOAT32 and opaque and not self._moves_with(2e-5):
            self.dtype = np.dtype(np.float16) if self._moves_with(6e-4) else np.dtype(jnp.bfloat16)
        self.eps = self.rule_eps = self.given_eps

    def _call_with(self, wide: np.dtype | None) -> None:
        self.wide, self.replayed = wide, False
        self._run = _on_vectors(self._compile(self._in_batches(self.function)), [self.inputs], wide)

    def _in_batches(self, function: ArrayFunction) -> ArrayFunction:
        if self.batch == 1:
            return function
        # A loop, unlike vmap, works for every primitive and gives every row the same rounding.
        return lambda *arrays: jax.lax.map(lambda row: function(*row), arrays)

    def _compile(self, function: ArrayFunction) -> ArrayFunction:
        return jax.jit(lambda *arrays: function(*arrays)) if self.traceable else function

    def _replay(self, replay: Replay, traced: Any, *adapt: Callable[..., ArrayFunction]) -> ArrayFunction:
        with _allowing(self.wide):
            return replay.compile(traced, *adapt)

    def _runs(self) -> bool:
        try:
            self._values(self.function.point[None])
            self.pullback(self.function.point, np.ones(self.outputs.size))
        except Exception:  # Whatever a primitive or the user's code objects to, the next route avoids it.
            return False
        return True

    @cached_property
    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        """A point that is off any tie, and a direction."""
        point = self.function.point
        direction = np.where(np.isfinite(point), np.abs(point), 0) * self.rng.uniform(0.5, 1, point.size)
        direction += direction.max() == 0
        return point - 1e-2 * direction * self.rng.uniform(0.5, 1, point.size) * np.where(point > 0, 1, -1), direction

    def _slope(self, step: float) -> np.ndarray:
        centre, direction = self._line
        up, down = self.values(centre + np.outer([step, -step], direction))
        return (up - down) / (2 * step)

    def _resolves_float64(self) -> bool:
        """Whether the function follows steps so small that only float64 can see them."""
        fine, coarse = self._slope(1e-10), self._slope(1e-5)
        if not peak(coarse):
            return not peak(self._slope(5e-3))
        return peak(fine - coarse) <= 1e-2 * peak(coarse) + 1e-5 * peak(self.value(self._line[0]))

    def _moves_with(self, step: float) -> bool:
        """Whether a fair share of the outputs that move at all move for this relative step."""
        fine, coarse = self._slope(step) != 0, self._slope(5e-3) != 0
        return bool(np.sum(fine & coarse) >= 0.5 * np.sum(coarse))


def _default_rtol(dtype: np.dtype) -> float:
    """Well above the rounding of a rule's constants, and as low as an iterative solver's answer allows."""
    return 1e-6 if dtype == FLOAT64 else min(max(2 * float(jnp.finfo(dtype).eps), 5e-5), 2.0**-6)


def _trace(function: ArrayFunction, arrays: Sequence[np.ndarray]) -> Any:
    try:
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*arrays)
    except Exception:  # Python branches and NumPy calls still work on concrete values.
        return None


def _allowing(dtype: np.dtype | None) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if dtype is not None and dtype == FLOAT64 else contextlib.nullcontext()


def _on_vectors(function: ArrayFunction, layouts: Sequence[Layout], wide: np.dtype | None) -> ArrayFunction:
    def run(*vectors: np.ndarray) -> list[jax.Array]:
        arrays = [array for layout, row in zip(layouts, vectors, strict=True) for array in layout.split(row, wide)]
        with _allowing(wide):
            return function(*arrays)

    return run
