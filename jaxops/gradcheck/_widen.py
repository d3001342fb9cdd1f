"""Replays a traced computation in float64, or in float32 where there is no float64.

Calling a function with float64 arguments is not enough. A scan with a float32 carry refuses them, a cast inside
discards them, and random draws and `finfo` constants change with the dtype, so that another function is measured.
Replaying the jaxpr gives the computation that the user ran, with only its rounding taken away. The same replay can put
chosen rounding back, to show how much of an error that rounding explains.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import NamedSharding

from jaxops._core import sealed, walk

# Primitives that accept their own jaxprs in another dtype, by the start of their names.
_RETRACEABLE = ("scan", "while", "cond", "custom_linear_solve", "scatter", "reduce", "select_and_", "shard_map")
# Primitives whose meaning is tied to their dtypes.
_FIXED = {"pure_callback", "io_callback", "buffer_callback", "ffi_call", "bitcast_convert_type", "random_gamma"}
# Primitives that XLA approximates to within a few units in the last place, even where they saturate.
_APPROXIMATED = {"tanh", "logistic", "erf", "erfc", "exp", "expm1", "sin", "cos", "pow", "rsqrt"}
# Primitives that give the exact answer for a matrix within rounding of theirs, which may break its ties.
_FACTORIZATIONS = {"svd", "eigh", "eig", "qr", "geqrf", "geqp3", "lu", "cholesky", "schur"}
_TESTS = {"eq", "ne", "lt", "le", "gt", "ge"}
_COMPARISONS = _TESTS | {"max", "min", "clamp", "select_n"}
# Primitives that only print or assert, and should not do so again in a replay. All other effects are replayed.
OBSERVERS = {"debug_callback", "debug_print", "check", "inspect_sharding"}
_EXPONENT_BITS = 11  # those of float64, so that imitated rounding keeps the whole range
_LOOSEST_TOLERANCE = 1e-3  # A loop that compares a float with a larger constant is taken to be no solver.
_ROUND_NUMBERS = 8  # A constant whose mantissa is a multiple of 1/8, such as 1, 0.5 or 6, was not rounded.


class Program(NamedTuple):
    """A traced computation, and what its results depend on."""

    traced: ClosedJaxpr
    dtypes: list[np.dtype]  # of floats
    iterative: bool  # whether a loop stops when floats have converged
    selective: bool  # whether a loop compares floats at all, as bisection with a fixed count does
    opaque: bool  # whether a float passes through code that the replay cannot see into, such as a callback or a kernel


def trace(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Program | None:
    try:
        traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(*arrays)
    except Exception:  # Python branches and NumPy calls still work on concrete values.
        return None
    needed = list(walk.equations(dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)[0]))
    atoms = [*traced.jaxpr.invars, *(atom for eqn in needed for atom in (*eqn.invars, *eqn.outvars))]
    opaque = any(_is_float(_dtype(atom.aval)) for eqn in filter(_is_fixed, needed) for atom in eqn.invars)
    dtypes = list(filter(_is_float, {_dtype(atom.aval) for atom in atoms}))
    loops = [eqn for eqn in needed if eqn.primitive.name in ("while", "scan")]
    selective = any(_float_tests(*walk.traces_in(tuple(loop.params.values()))) for loop in loops)
    return Program(traced, dtypes, any(map(_converges, loops)), selective, opaque)


class Replay:
    """Evaluates jaxprs with every float widened to `dtype`. For float64, use it with x64 enabled."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype

    def compile(self, traced: ClosedJaxpr, adapt: Callable[..., Any] = lambda function: function) -> Callable[..., Any]:
        """The jitted replay, after `adapt` has wrapped it. Closed-over arrays are passed in, not compiled in."""
        consts = [jax.device_put(self.constant(const)) for const in traced.consts]
        run = jax.jit(lambda consts, *args: adapt(lambda *arrays: self._run(traced.jaxpr, consts, arrays))(*args))
        return lambda *args: run(consts, *args)

    def constant(self, value: Any) -> Any:
        """The value to use for a literal or a closed-over array."""
        if not _is_float(dtype := _dtype(value)):
            return value
        wide = self.recall(np.asarray(value, dtype).astype(self._wide(dtype)), dtype)
        sharding = getattr(value, "sharding", None)
        return jax.device_put(wide, sharding) if isinstance(sharding, NamedSharding) else wide

    def recall(self, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The value to keep for a floating-point constant that was traced as `dtype`."""
        return value

    def store(self, value: jax.Array, dtype: np.dtype, primitive: str) -> jax.Array:
        """The value to keep for a floating-point result that was traced as `dtype`."""
        return value

    def _wide(self, dtype: Any) -> Any:
        if not _is_float(dtype):
            return dtype
        return np.result_type(self._dtype, np.complex64) if jnp.issubdtype(dtype, jnp.complexfloating) else self._dtype

    def _wide_type(self, aval: Any) -> Any:
        if isinstance(aval, jax.ref.AbstractRef):
            return aval.update(inner_aval=self._wide_type(aval.inner_aval))
        return aval.update(dtype=self._wide(aval.dtype), weak_type=False)

    def _run(self, jaxpr: Any, consts: Sequence[Any], args: Sequence[Any]) -> list[jax.Array]:
        def literal(atom: Any, eqn: Any) -> Any:
            value, is_compared = np.asarray(atom.val, _dtype(atom.aval)), eqn and eqn.primitive.name in _COMPARISONS
            return value.astype(self._wide(value.dtype)) if is_compared else self.constant(value)

        def stored(variable: Any, value: Any, primitive: str = "") -> Any:
            if not _is_float(dtype := _dtype(variable.aval)) or isinstance(variable.aval, jax.ref.AbstractRef):
                return value
            return self.store(_cast(value, self._wide(dtype)), dtype, primitive)

        def apply(eqn: Any, operands: list[Any]) -> Sequence[Any]:
            if (name := eqn.primitive.name) in OBSERVERS:
                return []
            return [stored(*pair, name) for pair in zip(eqn.outvars, self._apply(eqn, operands), strict=True)]

        return walk.walk(jaxpr, [*consts, *map(stored, jaxpr.invars, args)], apply, literal)

    def _call(self, trace: Any, args: Sequence[Any]) -> list[jax.Array]:
        jaxpr, consts = walk.opened(trace)
        return self._run(jaxpr, list(map(self.constant, consts)), args)

    def _apply(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        # Derivatives were taken before the replay, so custom rules have nothing more to say.
        if (inside := walk.callee(eqn) or sealed.contents(eqn)) is not None:
            return self._call(inside, args)
        if name == "reduce_precision":
            return args
        if name == "shard_map":
            return walk.mapped_like(eqn, lambda *x: self._call(params["jaxpr"], x))(*args)
        if _is_fixed(eqn):
            args = [_cast(arg, _dtype(atom.aval)) for arg, atom in zip(args, eqn.invars, strict=True)]
        else:
            params = {key: None if key == "precision" else self._parameter(value) for key, value in params.items()}
        return walk.bound(eqn.primitive, params, *args)

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return self._wide(value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            avals = [self._wide_type(variable.aval) for variable in walk.opened(value)[0].invars]
            return walk.retraced(value, lambda *args: self._call(value, args), avals)
        if isinstance(value, tuple) and any(walk.traces_in(value)):
            items = [self._parameter(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value


class RoundedReplay(Replay):
    """Rounds each result one bit more coarsely than its dtype would, but never overflows or underflows.

    No dtype counts as narrower than `bits`, so a rule gets no allowance for precision that it throws away itself.
    """

    def __init__(self, dtype: np.dtype, rng: np.random.Generator, bits: int) -> None:
        super().__init__(dtype)
        self._rng, self._bits = rng, bits

    def store(self, value: jax.Array, dtype: np.dtype, primitive: str) -> jax.Array:
        bits = max(int(jnp.finfo(dtype).nmant), self._bits) - 1
        if primitive in _APPROXIMATED:
            value = value * (1 - 2.0**-bits)
        elif primitive == "mul":  # A fused multiply-add rounds one of two equal products, and they fail to cancel.
            value = value * (1 + 2.0**-bits * self._rng.uniform(-0.5, 0.5))
        parts = [value.real, value.imag] if jnp.iscomplexobj(value) else [value]
        parts = [jax.lax.reduce_precision(part, _EXPONENT_BITS, bits) for part in parts]
        return jax.lax.complex(*parts) if len(parts) == 2 else parts[0]

    def _apply(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name in _FACTORIZATIONS:
            shift = 1 + 2.0**-self._bits * self._rng.uniform(-1, 1, args[0].shape)
            args = [self.store(args[0] * shift.astype(args[0].dtype), _dtype(eqn.invars[0].aval), ""), *args[1:]]
        return super()._apply(eqn, args)


class ShakenReplay(Replay):
    """Moves each constant by about as much as it was rounded when it was traced; 1/3 is not 1/3 in float32."""

    def __init__(self, dtype: np.dtype, rng: np.random.Generator) -> None:
        super().__init__(dtype)
        self._rng = rng

    def recall(self, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
        shift = self._rng.choice([-1, 1], value.shape) * self._rng.uniform(0.5, 1, value.shape)
        was_exact = np.frexp(np.abs(value))[0] * _ROUND_NUMBERS % 1 == 0
        return np.where(was_exact, value, value * (1 + shift * float(jnp.finfo(dtype).eps))).astype(value.dtype)


class NarrowedReplay(Replay):
    """Rounds each constant to `narrow`, as tracing the function in that dtype would have."""

    def __init__(self, dtype: np.dtype, narrow: np.dtype) -> None:
        super().__init__(dtype)
        self._narrow = narrow

    def recall(self, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if np.iscomplexobj(value):
            return value
        rounded = value.astype(self._narrow).astype(value.dtype)
        return np.where(np.isfinite(rounded) & (rounded != 0), rounded, value)


def narrowest(dtypes: Sequence[np.dtype]) -> np.dtype:
    return np.dtype(max((jnp.finfo(dtype) for dtype in dtypes), key=lambda info: float(info.eps)).dtype)


def _converges(loop: Any) -> bool:
    """Whether a `while` ends on a comparison of floats, or a `scan` compares one with a tolerance."""
    if loop.primitive.name == "scan":
        atoms = (atom for test in _float_tests(loop.params["jaxpr"]) for atom in test.invars)
        return any(isinstance(atom, Literal) and 0 < atom.val <= _LOOSEST_TOLERANCE for atom in atoms)
    condition, read = dce_jaxpr(walk.opened(loop.params["cond_jaxpr"])[0], [True])
    carried = read[loop.params["cond_nconsts"] :]
    while True:  # The condition depends on what it reads, and on what that was computed from in earlier steps.
        body, read = dce_jaxpr(walk.opened(loop.params["body_jaxpr"])[0], carried)
        wider = [a or b for a, b in zip(carried, read[loop.params["body_nconsts"] :], strict=True)]
        if wider == carried:
            return bool(_float_tests(condition, body))
        carried = wider


def _float_tests(*traces: Any) -> list[Any]:
    tests = (eqn for trace in traces for eqn in walk.equations(trace) if eqn.primitive.name in _TESTS)
    return [eqn for eqn in tests if _is_float(_dtype(eqn.invars[0].aval))]


def _is_fixed(eqn: Any) -> bool:
    name = eqn.primitive.name
    if walk.callee(eqn) is not None or name.startswith(_RETRACEABLE):
        return False
    return name in _FIXED or any(walk.traces_in(tuple(eqn.params.values())))


def _dtype(value: Any) -> Any:
    return getattr(value, "dtype", None)


def _is_float(dtype: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def _cast(value: Any, dtype: Any) -> Any:
    return jax.lax.convert_element_type(value, dtype) if _is_float(dtype) and value.dtype != dtype else value
