"""The function under test and its rule, as host functions of float64 vectors."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._function import ArrayFunction, FlatFunction, Mode, value_and_vjp
from jaxops.gradcheck._layout import Layout, join
from jaxops.gradcheck._widen import NarrowedReplay, Program, Replay, RoundedReplay, ShakenReplay, narrowest, trace

# (point, cotangent) -> (value, gradient)
Pullback = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
EPS32, EPS64 = float(np.finfo(FLOAT32).eps), float(np.finfo(FLOAT64).eps)


class ByPrecision(NamedTuple):
    """A threshold with a value for float64, for float32, and for anything narrower."""

    double: float
    single: float
    half: float

    def at(self, eps: float) -> float:
        return self.double if eps == EPS64 else self.single if eps == EPS32 else self.half


_RTOL = ByPrecision(1e-6, 5e-5, 2**-6)  # well above the rounding of a rule's constants, as low as a solver allows
_BIAS = 0.75 * 2**-7  # between half a step of bfloat16, which a constant may be off, and the whole step to 1.01
LOOSEST = ByPrecision(3e-4, 1.5e-3, 2e-2)  # relative error of a solver; a slow one stops at many times its tolerance
_SMALL, _BATCH = 4096, 8  # Calling so small a function costs more than running it, so one call takes several points.


class RuleError(Exception):
    """The function runs but cannot be differentiated. The cause is chained."""


class Subject:
    """Evaluates a function and its rule, in the way that `use` has chosen.

    Attributes:
        dtype: the narrowest float in the function, which sets the tolerance.
        wide, replayed: the dtype that the rule runs in, or None for those it was given, and whether by a replay.
        reference: the subject that supplies `values`, if it is another.
        eps, rule_eps: the relative rounding of `values` and of `pullback`.
        pullback, given_pullback: the rule as chosen, and in the dtypes that it was given.
        iterative, may_iterate: whether the function or its rule runs until it converges, and whether it might.
        batch: how many points the function is evaluated at in one call.
    """

    reference: "Subject | None" = None

    def __init__(self, function: FlatFunction, rng: np.random.Generator, mode: Mode, rtol: float | None = None) -> None:
        self.function, self.inputs, self.rng, self.mode, self._rtol = function, function.inputs, rng, mode, rtol
        arrays, count = self.inputs.split(function.point), len(self.inputs.leaves)
        self._forward = trace(function, arrays)
        if self._forward is None:
            function(*arrays)  # If the function is simply broken, its own exception belongs to the caller.
        self.outputs = function.outputs
        if not self.outputs.size:
            return
        self.dtypes = [leaf.dtype for leaf in (*self.inputs.leaves, *self.outputs.leaves)]
        self.dtype = narrowest(self._forward.dtypes if self._forward else self.dtypes)
        self.opaque = self._forward is None or self._forward.opaque

        self._ones = np.ones(self.outputs.size)
        self.value_and_vjp = value_and_vjp(function, count, mode)
        self._backward = trace(self.value_and_vjp, arrays + self.outputs.split(self._ones))
        self.traceable = self._forward is not None and self._backward is not None
        programs = (self._forward, self._backward)
        self.iterative = any(program is None or program.iterative for program in programs)
        self.may_iterate = self.iterative or any(p and (p.selective or p.opaque) for p in programs)
        self.batch = _BATCH if self.traceable and self.inputs.size + self.outputs.size <= _SMALL else 1
        # One program gives the plain value too, which saves a compilation.
        self._given = self._compile(lambda *arrays: [*self.value_and_vjp(*arrays), *function(*arrays[:count])])
        self.given_pullback = self.as_pullback(lambda *arrays: self._given(*arrays)[: len(arrays)], None)
        try:
            self.given_pullback(function.point, self._ones)
        except Exception as error:
            raise RuleError from error

    def use(self, wide: np.dtype | None, *, replayed: bool = False, jvp: bool = False) -> None:
        """Computes in `wide` from now on. Raises if the function, its rule, or a `jvp` that it has cannot run so."""
        self.wide, self.replayed = wide, replayed
        self.eps = float(jnp.finfo(self.reference_dtype).eps)
        self.rule_eps = self.eps if replayed and self._backward and not self._backward.opaque else self.given_eps
        self._variants: dict[int | None, Pullback] = {}
        point, count = self.function.point, len(self.inputs.leaves)

        def push(*arrays: jax.Array) -> list[jax.Array]:
            return jax.jvp(self.function, arrays[:count], arrays[count:])[1]

        def prepare(function: ArrayFunction, program: Program | None, *adapt: Any) -> ArrayFunction:
            if replayed and program:
                return self._replay(Replay(self.reference_dtype), program, *adapt)
            return self._compile(adapt[0](function) if adapt else function)

        pushed = trace(push, 2 * self.inputs.split(point)) if jvp else None
        self._run = _on_vectors(prepare(self.function, self._forward, self._in_batches), [self.inputs], wide)
        self.pushforward = _on_vectors(prepare(push, pushed), [self.inputs, self.inputs], wide)
        self.pullback = self.given_pullback
        if wide is not None:
            self.pullback = self.as_pullback(prepare(self.value_and_vjp, self._backward), wide)
            self._values(point[None])
            self.pullback(point, self._ones)
            if pushed:
                self.pushforward(point, np.ones_like(point))

    @property
    def rtol(self) -> float:
        usual = _RTOL.at(self.given_eps)
        return self._rtol or (usual if self.given_eps <= EPS32 else min(usual, 2 * self.given_eps))

    @property
    def bias_tolerance(self) -> float:
        """The relative error that may remain once rounding has been averaged away."""
        return self._rtol or min(self.rtol, _BIAS)

    @property
    def solver_error(self) -> float:
        """How far two runs may differ because a loop is seen to stop at a tolerance, or else 0."""
        return LOOSEST.at(self.given_eps) if self.iterative and self.traceable else 0.0

    @property
    def given_eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    @property
    def reference_dtype(self) -> np.dtype:
        return self.reference.reference_dtype if self.reference else self.dtype if self.wide is None else self.wide

    def values(self, points: np.ndarray) -> np.ndarray:
        """The function of each row; NaN where it raises, as it may to guard its domain."""
        try:
            return (self.reference or self)._values(points)
        except Exception:
            if len(points) == 1:
                return np.full((1, self.outputs.size), np.nan)
            return np.stack([self.value(point) for point in points])

    def _values(self, points: np.ndarray) -> np.ndarray:
        if self.batch == 1:
            return join([array for point in points for array in self._run(point)]).reshape(len(points), -1)
        padded = points[np.minimum(np.arange(len(points) + -len(points) % self.batch), len(points) - 1)]
        batches = [self._run(padded[start : start + self.batch]) for start in range(0, len(padded), self.batch)]
        rows = np.block([[np.asarray(y, np.float64).reshape(self.batch, -1) for y in batch] for batch in batches])
        return rows[: len(points)]

    def value(self, point: np.ndarray) -> np.ndarray:
        return self.values(point[None])[0]

    def given_value(self, point: np.ndarray) -> np.ndarray:
        """The value as the user gets it."""
        arrays = self.inputs.split(point) + self.outputs.split(self._ones)
        return join(self._given(*arrays)[len(arrays) :])

    def gradient(self, point: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        return self.pullback(point, cotangent)[1]

    def as_pullback(self, function: ArrayFunction, wide: np.dtype | None) -> Pullback:
        """A function with the signature of `value_and_vjp`, on vectors."""
        run, count = _on_vectors(function, [self.inputs, self.outputs], wide), len(self.outputs.leaves)

        def pullback(point: np.ndarray, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            results = run(point, cotangent)
            return join(results[:count]), join(results[count:])

        return pullback

    def rounded_pullback(self, draw: int | None = None) -> Pullback:
        """The replayed rule with the given precision imitated: in its results, or for a `draw`, in its constants."""
        if draw not in self._variants:
            dtype, rng, bits = self.reference_dtype, self.rng.spawn(1)[0], int(jnp.finfo(self.dtype).nmant)
            replay = RoundedReplay(dtype, rng, bits) if draw is None else ShakenReplay(dtype, rng)
            self._variants[draw] = self.as_pullback(self._replay(replay, self._backward), self.wide)
        return self._variants[draw]

    def narrowed_pullback(self, narrow: np.dtype) -> Pullback:
        """The replayed rule, with its constants rounded to `narrow`."""
        return self.as_pullback(self._replay(NarrowedReplay(self.reference_dtype, narrow), self._backward), self.wide)

    def in_float32(self) -> ArrayFunction:
        """The replayed function, which has no custom rules left."""
        assert self._forward
        return Replay(FLOAT32).compile(self._forward.traced)

    def _in_batches(self, function: ArrayFunction) -> ArrayFunction:
        # A loop, unlike vmap, works for every primitive and gives every row the same rounding.
        return function if self.batch == 1 else lambda *arrays: jax.lax.map(lambda row: function(*row), arrays)

    def _compile(self, function: ArrayFunction) -> ArrayFunction:
        return jax.jit(lambda *arrays: function(*arrays)) if self.traceable else function

    def _replay(self, replay: Replay, program: Any, *adapt: Callable[..., ArrayFunction]) -> ArrayFunction:
        with _allowing(self.wide):
            return replay.compile(program.traced, *adapt)


def _allowing(dtype: np.dtype | None) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if dtype is not None and dtype == FLOAT64 else contextlib.nullcontext()


def _on_vectors(function: ArrayFunction, layouts: Sequence[Layout], wide: np.dtype | None) -> ArrayFunction:
    def run(*vectors: np.ndarray) -> list[jax.Array]:
        arrays = [array for layout, row in zip(layouts, vectors, strict=True) for array in layout.split(row, wide)]
        with _allowing(wide):
            return function(*arrays)

    return run
