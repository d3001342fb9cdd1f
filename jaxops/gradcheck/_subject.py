"""The function under test and its rule, as host functions of float64 vectors, in the best precision to be had."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._layout import ArrayFunction, FlatFunction, Layout, join, peak
from jaxops.gradcheck._widen import Replay, RoundedReplay, ShakenReplay, narrowest, narrowest_float, widens_fully

# (point, cotangent) -> (value, gradient)
Pullback = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
EPS64 = float(np.finfo(np.float64).eps)


class RuleError(Exception):
    """The function runs but cannot be differentiated. The cause is chained."""


class Subject:
    """Evaluates a function and its reverse-mode rule.

    There are three routes, tried in this order:

    - "replay": the traced computation is replayed in float64.
    - "call": the function is called with float64 arguments. This suits callbacks and code that cannot be traced.
    - "given": everything runs in the dtypes that it was given.

    Attributes:
        value, pullback: the function and the rule by the chosen route.
        given_pullback: the rule in the dtypes that it was given.
        dtype: the narrowest float in the function, which sets the tolerance.
        eps, rule_eps: the relative rounding of `value` and of `pullback`.
    """

    route: Literal["replay", "call", "given"]
    value: Callable[[np.ndarray], np.ndarray]
    pullback: Pullback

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

        self.value_and_vjp = self.with_vjp(function)
        arrays += self.outputs.split(np.ones(self.outputs.size))
        self._backward = _trace(self.value_and_vjp, arrays)
        self.traceable = self._forward is not None and self._backward is not None
        self.given_pullback = self.as_pullback(self._compile(self.value_and_vjp), wide=False)
        try:
            value = self.given_pullback(function.point, np.ones(self.outputs.size))[0]
        except Exception as error:
            raise RuleError from error
        if not (float64 and (self._use_replay() or self._use_call(value))):
            self._use_given(float64)
        self.rtol = _default_rtol(self.dtype) if rtol is None else rtol
        self._shaken: list[Pullback] = []

    @property
    def given_eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    def with_vjp(self, function: ArrayFunction) -> ArrayFunction:
        """A function from inputs then cotangents to outputs then gradients."""
        count = len(self.inputs.leaves)

        def value_and_vjp(*arrays: jax.Array) -> list[jax.Array]:
            outputs, vjp = jax.vjp(function, *map(jnp.asarray, arrays[:count]))
            return [*outputs, *vjp([jnp.asarray(c, y.dtype) for c, y in zip(arrays[count:], outputs, strict=True)])]

        return value_and_vjp

    def gradient(self, point: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        return self.pullback(point, cotangent)[1]

    def as_pullback(self, function: ArrayFunction, *, wide: bool) -> Pullback:
        """A function with the signature of `value_and_vjp`, on vectors."""
        run, count = _on_vectors(function, [self.inputs, self.outputs], wide=wide), len(self.outputs.leaves)

        def pullback(point: np.ndarray, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            results = run(point, cotangent)
            return join(results[:count]), join(results[count:])

        return pullback

    def lift(self, function: ArrayFunction, layouts: Sequence[Layout]) -> Callable[..., np.ndarray]:
        """Another function of arrays, run by the chosen route, on one vector for each of `layouts`."""
        if self.route == "replay":
            arrays = [array for layout in layouts for array in layout.split(np.zeros(layout.size))]
            function = _replay(Replay(), jax.make_jaxpr(function)(*arrays))
        else:
            function = self._compile(function)
        run = _on_vectors(function, layouts, wide=self.route != "given")
        return lambda *vectors: join(run(*vectors))

    @cached_property
    def rounded_pullback(self) -> Pullback:
        """The replayed rule with a pessimistic imitation of the given precision."""
        replay = RoundedReplay(int(jnp.finfo(self.dtype).nmant))
        return self.as_pullback(_replay(replay, self._backward), wide=True)

    def shaken_pullback(self, draw: int) -> Pullback:
        """The replayed rule with its constants rounded differently; each `draw` costs a compilation."""
        while len(self._shaken) <= draw:
            replay = ShakenReplay(self.rng.spawn(1)[0])
            self._shaken.append(self.as_pullback(_replay(replay, self._backward), wide=True))
        return self._shaken[draw]

    def _compile(self, function: ArrayFunction) -> ArrayFunction:
        return jax.jit(lambda *arrays: function(*arrays)) if self.traceable else function

    def _adopt(self, forward: ArrayFunction, backward: ArrayFunction, *, wide: bool) -> None:
        run = _on_vectors(forward, [self.inputs], wide=wide)
        self.value = lambda point: join(run(point))
        self.pullback = self.as_pullback(backward, wide=wide)

    def _runs(self) -> bool:
        try:
            self.value(self.function.point)
            self.pullback(self.function.point, np.ones(self.outputs.size))
        except Exception:  # Whatever a primitive or the user's code objects to, the next route avoids it.
            return False
        return True

    def _use_replay(self) -> bool:
        if not self.traceable:
            return False
        self._adopt(_replay(Replay(), self._forward), _replay(Replay(), self._backward), wide=True)
        self.route, self.eps = "replay", EPS64
        self.rule_eps = EPS64 if widens_fully(self._backward) else self.given_eps
        return self._runs() and (widens_fully(self._forward) or self._resolves(EPS64))

    def _use_call(self, given_value: np.ndarray) -> bool:
        self._adopt(self._compile(self.function), self._compile(self.value_and_vjp), wide=True)
        self.route, self.eps, self.rule_eps = "call", EPS64, self.given_eps
        if not self._runs():
            return False
        value = self.pullback(self.function.point, np.ones(self.outputs.size))[0]
        same_function = peak(value - given_value) <= self.given_eps**0.5 * peak(given_value)
        return same_function and self._resolves(EPS64)

    def _use_given(self, tried_float64: bool) -> None:
        self._adopt(self._compile(self.function), self.value_and_vjp, wide=False)
        self.pullback = self.given_pullback
        # Something out of sight may round more coarsely than any dtype that shows.
        if self.dtype == np.float64 and (tried_float64 or not self._resolves(EPS64)):
            self.dtype = np.dtype(np.float32)
        if self.dtype == np.float32 and not self._resolves(self.given_eps):
            self.dtype = np.dtype(jnp.bfloat16)
        self.route, self.eps, self.rule_eps = "given", self.given_eps, self.given_eps

    def _resolves(self, eps: float) -> bool:
        """Whether `value` follows steps so small that only arithmetic with this rounding can see them."""
        point = self.function.point
        direction = np.where(np.isfinite(point), np.abs(point), 0) * self.rng.uniform(0.5, 1, point.size)
        centre = point + 1e-3 * direction * self.rng.uniform(size=point.size)  # off any tie

        def slope(step: float) -> np.ndarray:
            return (self.value(centre + step * direction) - self.value(centre - step * direction)) / (2 * step)

        if eps > EPS64:  # Half precision inside leaves most outputs unmoved, or moves them in leaps.
            fine, coarse = slope(2e-5), slope(1e-2)
            return bool(np.sum((fine == 0) & (coarse != 0)) <= 0.75 * np.sum(coarse != 0))
        fine, coarse = slope(1e-10), slope(1e-5)
        if not peak(coarse):
            return not peak(slope(1e-2))
        return peak(fine - coarse) <= 1e-2 * peak(coarse) + 1e-5 * peak(self.value(centre))


def _default_rtol(dtype: np.dtype) -> float:
    """Well above the rounding of a rule's constants, and as low as an iterative solver's answer allows."""
    return 1e-6 if dtype == np.float64 else min(max(2 * float(jnp.finfo(dtype).eps), 5e-5), 2.0**-6)


def _trace(function: ArrayFunction, arrays: Sequence[np.ndarray]) -> Any:
    try:
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*arrays)
    except Exception:  # Python branches and NumPy calls still work on concrete values.
        return None


def _replay(replay: Replay, traced: Any) -> ArrayFunction:
    with jax.enable_x64(True):
        return replay.compile(traced)


def _on_vectors(function: ArrayFunction, layouts: Sequence[Layout], *, wide: bool) -> Callable[..., list[jax.Array]]:
    dtype = np.float64 if wide else None

    def run(*vectors: np.ndarray) -> list[jax.Array]:
        arrays = [a for layout, vector in zip(layouts, vectors, strict=True) for a in layout.split(vector, dtype)]
        if not wide:
            return function(*arrays)
        with jax.enable_x64(True):
            return function(*arrays)

    return run
