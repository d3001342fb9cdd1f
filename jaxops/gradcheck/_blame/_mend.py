"""Takes suspects out of a model, one after another, and sees which leaves' gradients change."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._blame._model import Model, gaps, largest, weights_like
from jaxops.gradcheck._blame._names import kind_of
from jaxops.gradcheck._blame._screen import LOUD
from jaxops.gradcheck._blame._visits import suspects_in
from jaxops.gradcheck._function import ArrayFunction, Mode, replicated, value_and_vjp

# For the `id` of an equation, the operands to which it passes no gradient. With none, JAX differentiates its body.
Repairs = Mapping[int, Collection[int]]

_CHANGED = 5e-5  # of a leaf's largest element; the check's own tolerance in float32
_REDRAWN = 1.37  # times the cotangent: not a power of 2, so that every product of the backward pass rounds afresh
_MARGIN = 8  # on the largest rounding error that one such draw shows
_FEW, _DRAWS = 32, 4  # A leaf of so few elements may round well by chance, so it gets this many draws.
_FAINT = 1e-5  # of the model's largest gradient. A leaf that has no true gradient may change this much by rounding.
_COMPILED = 1000  # equations; a longer program is unrolled, and its layers run sooner than they would compile


def mended(trace: Trace, repairs: Repairs) -> Callable[..., list[jax.Array]]:
    """The same values, but other derivatives."""

    def call(trace: Trace, *arrays: Any) -> list[jax.Array]:
        jaxpr, consts = walk.opened(trace)
        return list(map(jnp.asarray, walk.walk(jaxpr, [*consts, *arrays], apply, lambda atom, _: atom.val)))

    def parameter(value: Any) -> Any:
        if not any(walk.traces_in(value)):
            return value
        if isinstance(value, tuple):
            return tuple(map(parameter, value))
        return walk.retraced(value, functools.partial(call, value))

    def apply(equation: Equation, operands: list[Any]) -> Sequence[Any]:
        params = equation.params
        if cut := repairs.get(id(equation)):
            operands = [jax.lax.stop_gradient(x) if i in cut else x for i, x in enumerate(operands)]
        elif any(id(each) in repairs for each in suspects_in(equation)):
            if kind_of(equation) == "stop_gradient":
                return operands
            if kind_of(equation) or equation.primitive.name == "jit":
                return call(walk.callee(equation), *operands)
            params = {key: parameter(value) for key, value in params.items()}
        return walk.bound(equation.primitive, params, *operands)

    return functools.partial(call, trace)


class Change(NamedTuple):
    """The element of a leaf's gradient that a repair changed most, and whether the change is tiny for the model."""

    position: int
    before: complex
    after: complex
    is_faint: bool


class _State(NamedTuple):
    values: list[jax.Array]
    gradients: list[jax.Array]


class Workshop:
    """A model with the repairs so far. It holds at most four gradients, all in the model's own dtypes."""

    def __init__(self, model: Model, mode: Mode, rng: np.random.Generator, *, loud: bool) -> None:
        self._model, self._mode = model, mode
        self._weights = [w if w.size > 1 else np.ones_like(w) for w in weights_like(model.trace.out_avals, rng)]
        equations = list(walk.equations(model.trace))
        overflows = any(getattr(x.aval, "dtype", None) == jnp.float16 for each in equations for x in each.outvars)
        self._gain, self._is_short = LOUD if loud and not overflows else 1.0, len(equations) <= _COMPILED
        self.repairs: dict[int, Collection[int]] = {}
        self._latest: _State | None = None
        self._total: dict[str, Change] = {}

    @functools.cached_property
    def _original(self) -> _State:
        state = (run := self._differentiated(self.repairs))(self._gain)
        finite = [np.isfinite(y) for y in state.values]
        if all(map(np.all, finite)):
            return state
        self._weights = [w * kept for w, kept in zip(self._weights, finite, strict=True)]  # as for masked logits
        del state
        return run(self._gain)

    def is_finite(self) -> bool:
        """Outputs may be infinite beside finite ones, as masked logits are."""
        values, gradients = self._original
        sound = not any(jnp.isnan(y).any() for y in values) and any(jnp.isfinite(y).any() for y in values)
        return sound and all(jnp.isfinite(gradient).all() for gradient in gradients)

    def try_out(self, repairs: Repairs) -> list[str] | None:
        """Makes more repairs, and gives the leaves that they change; None if they fail or bring in a NaN."""
        before = self._latest or self._original
        try:
            run = self._differentiated({**self.repairs, **repairs})
            after = run(self._gain)
        except Exception:
            return None
        if any(map(_spoiled, before.gradients, after.gradients)):
            return None
        changed = self._changes(before, after, run)
        self.repairs.update(repairs)
        if changed:
            self._total = changed if self._latest is None else self._changes(self._original, after, run)
            self._latest = after
        return list(changed)

    def changes(self) -> dict[str, Change]:
        """What all the repairs do together, which may be nothing: two faults can be made to cancel."""
        return self._total

    def _changes(self, before: _State, after: _State, run: Callable[[float], _State]) -> dict[str, Change]:
        found = [jax.device_get(_worst(*pair, 1.0)) for pair in zip(before.gradients, after.gradients, strict=True)]
        changed = {i: gap for i, (gap, size, *_) in enumerate(found) if gap > _CHANGED * size}
        for draw in range(_DRAWS):
            if any(draw == 0 or after.gradients[i].size < _FEW for i in changed):
                gain = _REDRAWN ** (draw + 1)
                pairs = zip(run(self._gain * gain).gradients, after.gradients, strict=True)
                noise = [_worst(*pair, gain)[0] for pair in pairs]
                changed = {i: gap for i, gap in changed.items() if gap > _MARGIN * noise[i]}
        faint = _FAINT * max(size for _, size, *_ in found)
        return {
            self._model.paths[i]: Change(int(found[i][2]), found[i][3].item(), found[i][4].item(), gap <= faint)
            for i, gap in changed.items()
        }

    def _differentiated(self, repairs: Repairs) -> Callable[[float], _State]:
        arrays, function = self._model.arrays, mended(self._model.trace, repairs)
        count, eager = len(self._weights), value_and_vjp(function, len(arrays), self._mode)
        forms: list[ArrayFunction] = [jax.jit(eager), eager] if self._is_short else [eager]

        def run(gain: float) -> _State:
            weights = [np.asarray(gain * w, w.dtype) for w in self._weights]
            try:
                results = forms[0](*arrays, *weights)
            except jax.errors.JAXTypeError:  # A rule in NumPy runs only on concrete arrays.
                results = forms[-1](*arrays, *weights)
            return _State(results[:count], results[count:])

        return run


@jax.jit
def _spoiled(before: jax.Array, after: jax.Array) -> jax.Array:
    return jnp.any(jnp.isfinite(before) & ~jnp.isfinite(after))


@jax.jit
def _worst(got: jax.Array, expected: jax.Array, gain: float) -> tuple[jax.Array, ...]:
    """The largest gap, the largest element, and the place and the two sides of that gap."""
    got, expected = (replicated(x).astype(jnp.result_type(x.dtype, jnp.float32)).ravel() for x in (got, expected))
    position = gaps(got / gain, expected).argmax()
    return (
        gaps(got[position] / gain, expected[position])[0],
        largest(expected),
        position,
        got[position],
        expected[position],
    )
