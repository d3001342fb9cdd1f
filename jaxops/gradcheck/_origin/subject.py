"""A function's value and gradient at given arguments, traced once."""

import cmath
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import sealed, source, walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._origin import elements
from jaxops.gradcheck._origin.rules import CALLS, Rules

# JAX has no reverse mode for these, unless a custom rule is around them.
_WITHOUT_GRADIENT = {"while", "pure_callback", "io_callback", "buffer_callback", "ffi_call", "pallas_call"}
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Subject:
    """The jaxprs of a call. Both take `arrays`: the floating-point arrays among the arguments.

    Attributes:
        paths: The name of each of `arrays`.
        value: Gives the floating-point leaves of the result.
        step: Gives those, and then the gradient of their sum by each chosen leaf, if JAX has one.
        rules: The calls of the user's custom rules.
        results: The name of each result of `step`.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        paths: Sequence[str],
        chosen: Sequence[bool],
        has_aux: bool,
    ) -> None:
        self._f = f
        leaves, tree = jax.tree.flatten((args, dict(kwargs)))
        paths = [*paths, *(name for key in sorted(kwargs) for name, _ in _named(key, kwargs[key]))]
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError(f"locate_nan: {path} is a tracer; call it outside jit, vmap and grad")
        wanted = {i for i, is_chosen in enumerate(chosen) if is_chosen}
        slots = [i for i, x in enumerate(leaves) if _is_float(x) and (i in wanted or not _is_option(x))]
        self.arrays, self.paths = [jnp.asarray(leaves[i]) for i in slots], [paths[i] for i in slots]
        self.results: list[str] = []

        def value(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(slots, arrays, strict=True))
            args, kwargs = jax.tree.unflatten(tree, [given.get(i, _indexable(x)) for i, x in enumerate(leaves)])
            result = f(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("locate_nan: with has_aux, f must return a pair (value, aux)")
            floats = {name: x for name, x in _named("value", result[0] if has_aux else result) if _is_float(x)}
            if not floats:
                raise ValueError("locate_nan: f must return at least one floating-point array")
            self.results = self.results or list(floats)
            return list(map(jnp.asarray, floats.values()))

        try:
            self.value: Trace = jax.make_jaxpr(value)(*self.arrays)
        except _NEEDS_VALUES as error:
            raise TypeError(
                "locate_nan: f must work under jax.jit, but it needs the value of a traced array. If that is an "
                "option, pass it in kwargs as a Python number"
            ) from error
        self.rules = Rules()
        moving = [at for at, i in enumerate(slots) if i in wanted]
        # Differentiating the jaxpr gives each equation of a derivative the traceback of the one that it comes from.
        marked = functools.partial(walk.evaluated, self.rules.marked(self.value), self.value.consts)
        self._eagerly: Callable[..., list[jax.Array]] = functools.partial(_with_gradient, value, moving)
        try:
            self.step: Trace = jax.make_jaxpr(functools.partial(_with_gradient, marked, moving))(*self.arrays)
            self.results += [f"gradient of {self.paths[at]}" for at in moving]
        except (ValueError, NotImplementedError, AssertionError):
            if self.rules.error or not _WITHOUT_GRADIENT & {x.primitive.name for x in _differentiated(self.value)}:
                raise
            self.step, self._eagerly = self.value, value

    def first_fault(self, *, compiled: bool) -> tuple[int, elements.Index, Any] | None:
        """Run the step. Give the position of the first result that is not finite, with such an index and element."""
        if compiled:
            results = jax.jit(functools.partial(walk.evaluated, self.step))(self.step.consts, *self.arrays)
        else:
            results = self._eagerly(*self.arrays)
        for position, result in enumerate(results):
            if (index := elements.first_fault(result)) is not None:
                return position, index, np.asarray(result)[index]
        return None

    @property
    def defined(self) -> str:
        """The line of `f` itself, for what has no line of its own."""
        code = getattr(inspect.unwrap(getattr(self._f, "func", self._f)), "__code__", None)
        return "unknown" if code is None else source.place(code.co_filename, code.co_firstlineno)

    def name_of(self, array: np.ndarray) -> str:
        """What `f` calls an array that it closes over, as far as Python can tell."""
        for name, leaf in _closed_over(self._f):
            if _is_float(leaf) and np.shape(leaf) == array.shape:
                with np.errstate(all="ignore"):
                    if np.asarray(leaf).astype(array.dtype).tobytes() == array.tobytes():
                        return name
        return f"(a closed-over array of shape {array.shape})"


def _with_gradient(value: sealed.Flat, moving: Sequence[int], *arrays: jax.Array) -> list[jax.Array]:
    results, pullback = jax.vjp(sealed.of_only(moving, value, arrays), *(arrays[i] for i in moving))
    return [*results, *pullback([jnp.ones_like(x) for x in results])]


def _differentiated(trace: Trace) -> Iterator[Equation]:
    """The equations at any depth that no custom rule stands in for."""
    for equation in walk.opened(trace)[0].eqns:
        yield equation
        if equation.primitive.name not in CALLS:
            for inner in walk.traces_in(tuple(equation.params.values())):
                yield from _differentiated(inner)


def _closed_over(f: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(f, functools.partial):
        names = list(inspect.signature(f.func).parameters) if inspect.isfunction(f.func) else []
        for name, value in (*zip(names, f.args, strict=False), *f.keywords.items()):
            yield from _named(name, value)
        f = f.func
    yield from _named("self", getattr(f, "__self__", f))
    with contextlib.suppress(TypeError, ValueError):  # It is no Python function, or a cell is empty.
        found = inspect.getclosurevars(inspect.unwrap(f))
        for name, value in (*found.nonlocals.items(), *found.globals.items()):
            yield from _named(name, value)


def _named(name: str, tree: Any) -> list[tuple[str, Any]]:
    return [(name + jax.tree_util.keystr(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]


def _is_float(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def _is_option(leaf: Any) -> bool:
    """A Python number that is not differentiated stays one, so that `f` may branch on it. A NaN is data."""
    return not hasattr(leaf, "dtype") and not cmath.isnan(leaf)


def _indexable(leaf: Any) -> Any:
    """NumPy's integers become JAX's, so that `.at` works, unless that would wrap one around."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biu":
        return leaf
    with jax.ensure_compile_time_eval():
        array = jnp.asarray(leaf)
    return array if np.array_equal(array, leaf) else leaf
