"""A function's value and gradient at given arguments, traced once."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import walk
from jaxops._core.walk import Equation, Trace
from jaxops.gradcheck._origin import elements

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
        slots = [i for i, x in enumerate(leaves) if _is_float(x) and (i in wanted or hasattr(x, "dtype"))]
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
            self.results += floats
            return list(map(jnp.asarray, floats.values()))

        try:
            self.value: Trace = jax.make_jaxpr(value)(*self.arrays)
        except _NEEDS_VALUES as error:
            raise TypeError(
                "locate_nan: f must work under jax.jit, but it needs the value of a traced array. If that is an "
                "option, pass it in kwargs as a Python number"
            ) from error
        moving = [at for at, i in enumerate(slots) if i in wanted]
        try:
            self.step: Trace = jax.make_jaxpr(functools.partial(self._with_gradient, moving))(*self.arrays)
            self.results += [f"gradient of {self.paths[at]}" for at in moving]
        except (ValueError, NotImplementedError, AssertionError):
            if not any(equation.primitive.name in _WITHOUT_GRADIENT for equation in _differentiated(self.value)):
                raise
            self.step = self.value

    def first_fault(self, *, compiled: bool) -> tuple[int, elements.Index, Any] | None:
        """Run the step. Give the position of the first result that is not finite, with such an index and element."""
        run = functools.partial(walk.evaluated, self.step)
        for position, result in enumerate((jax.jit(run) if compiled else run)(self.step.consts, *self.arrays)):
            if (index := elements.first_fault(result)) is not None:
                return position, index, np.asarray(result)[index]
        return None

    def name_of(self, array: np.ndarray) -> str:
        """What `f` calls an array that it closes over, as far as Python can tell."""
        for name, leaf in _closed_over(self._f):
            if _is_float(leaf) and np.shape(leaf) == array.shape:
                with np.errstate(all="ignore"):
                    if np.asarray(leaf).astype(array.dtype).tobytes() == array.tobytes():
                        return name
        return f"(a closed-over array of shape {array.shape})"

    def _with_gradient(self, moving: Sequence[int], *arrays: jax.Array) -> list[jax.Array]:
        # Differentiating the jaxpr gives each equation of a derivative the traceback of the one that it comes from.
        def value(*values: jax.Array) -> list[jax.Array]:
            given = dict(zip(moving, values, strict=True))
            return walk.evaluated(self.value, self.value.consts, *(given.get(i, x) for i, x in enumerate(arrays)))

        results, pullback = jax.vjp(value, *(arrays[i] for i in moving))
        return [*results, *pullback([jnp.ones_like(x) for x in results])]


def _differentiated(trace: Trace) -> Iterator[Equation]:
    """The equations at any depth that no custom rule stands in for."""
    for equation in walk.opened(trace)[0].eqns:
        yield equation
        if not equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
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


def _indexable(leaf: Any) -> Any:
    """NumPy's integers become JAX's, so that `.at` works, unless that would wrap one around."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biu":
        return leaf
    with jax.ensure_compile_time_eval():
        array = jnp.asarray(leaf)
    return array if np.array_equal(array, leaf) else leaf
