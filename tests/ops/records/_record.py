"""What a record holds, and what follows from it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

FLOAT = ("float16", "bfloat16", "float32", "float64")
NUMERIC = (*FLOAT, "int8", "uint32")
ANY = (*NUMERIC, "bool")


@dataclasses.dataclass(frozen=True)
class Record:
    """A small call of an op, and what is right for it.

    A *change* is a dict in which an integer key replaces an array, and any other an option.

    Attributes:
        reference: The op in plain NumPy, written for clarity.
        arrays: Float64 arrays are the values; the others are indices and masks.
        options: One that is a function is called with the arrays.
        label: Tells several records of one op apart.
        keywords: The names of the last arrays, if they are passed by keyword.
        output: Which one the generic tests judge, if there are several.
        smooth: A reference whose slopes are right at ties too, if `reference` has kinks.
        dtypes: The dtypes that the values may have.
        result: The dtype of the result, if not that of the values.
        widens: Whether half precision values give a float32 result.
        floats_only: Whether integers and bools do.
        namesake: A sum or a product of `jax.numpy` whose dtype the result has, for integers and bools.
        bad: Changes that make the call invalid, each with words from the ValueError.
        edges: Changes that put a size on each side of every block size and threshold of the op.
        padding: How many indices are out of range, and the first of them.
        split: The arrays that share a leading batch axis, which can be sharded without any gather.
        fixed_sizes: The sizes that cannot be symbolic.
        smooth_at_zero: Whether second derivatives exist where some values are 0.
        exempt: The reason why a generic test does not apply, by the test's name. It is reported as skipped.
    """

    name: str
    reference: Callable
    arrays: tuple[np.ndarray, ...]
    options: dict = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    label: str = ""
    keywords: tuple[str, ...] = ()
    output: int | None = None
    smooth: Callable | None = None
    dtypes: tuple[str, ...] = ANY
    result: type | str | None = None
    widens: bool = False
    floats_only: bool = False
    namesake: Callable | None = None
    bad: tuple[tuple[dict, str], ...] = ()
    edges: tuple[dict, ...] = ()
    padding: tuple[int, int] | None = None
    split: tuple[int, ...] = (0,)
    fixed_sizes: tuple[int, ...] = ()
    smooth_at_zero: bool = False
    exempt: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def title(self):
        return f"{self.name} {self.label}".strip()

    @property
    def differentiable(self):
        return f"{self.name}_bp" in jaxops.__all__

    def enlarged(self, case, elements, rng=None):
        """The same op with the arguments of a timed case."""
        arrays, options = case.inputs(rng or np.random.default_rng(0), elements)
        return self.called(arrays, {key: (lambda *_, x=x: x) if callable(x) else x for key, x in options.items()})

    def changed(self, changes):
        arrays = tuple(changes.get(i, x) for i, x in enumerate(self.arrays))
        return self.called(arrays, self.options | {key: x for key, x in changes.items() if isinstance(key, str)})

    def called(self, arrays, options):
        """The same op with other arguments."""
        return dataclasses.replace(self, arrays=tuple(arrays), options=options)

    def _call(self, function, arrays, *grad, **more):
        options = {key: x(*arrays) if callable(x) else x for key, x in (self.options | more).items()}
        count = len(arrays) - len(self.keywords)
        return function(*arrays[:count], *grad, **dict(zip(self.keywords, arrays[count:], strict=True)), **options)

    def using(self, function):
        """A function of the arrays that calls `function` as the op is called."""
        return lambda *arrays: self._call(function, arrays)

    def op(self, *arrays, **options):
        result = self._call(getattr(jaxops, self.name), arrays, **options)
        return result if self.output is None else result[self.output]

    def bp(self, *arrays_and_grad):
        *arrays, grad = arrays_and_grad
        rule = getattr(jaxops, f"{self.name}_bp")
        absent = list(inspect.signature(rule).parameters).index("grad") - (len(arrays) - len(self.keywords))
        return self._call(rule, arrays, *[None] * absent, grad)

    @property
    def floats(self):
        return [i for i, x in enumerate(self.arrays) if x.dtype.kind == "f"]

    @property
    def point(self):
        """All the values, as one vector."""
        return np.concatenate([np.zeros(0), *(self.arrays[i].ravel() for i in self.floats)])

    def at(self, point):
        """The arrays, with their values taken from the vector `point`."""
        arrays, start = list(self.arrays), 0
        for i in self.floats:
            arrays[i] = point[start : start + arrays[i].size].reshape(arrays[i].shape)
            start += arrays[i].size
        return arrays

    def point_in(self, dtype):
        """The nearest thing to `point` that `dtype` holds."""
        dtype = jnp.dtype(dtype)
        return (self.point > 0 if dtype.kind == "b" else abs(self.point) if dtype.kind == "u" else self.point).astype(
            dtype
        )

    def promoted(self, dtype):
        """What becomes of values of `dtype` in a sum or a product."""
        return (
            jax.eval_shape(self.namesake, jax.ShapeDtypeStruct((1, 1), dtype)).dtype
            if self.namesake
            else jnp.dtype(dtype)
        )

    @property
    def narrow(self):
        """The arrays in 32 bits."""
        return [x.astype({"f": np.float32, "i": np.int32, "b": bool}[x.dtype.kind]) for x in self.arrays]

    def expected(self, point, smooth=False):
        """The reference's result, computed in 64 bits."""
        wide = np.float64 if jnp.issubdtype(point.dtype, jnp.floating) else np.int64
        with np.errstate(all="ignore"):
            return np.asarray(self._call((smooth and self.smooth) or self.reference, self.at(point.astype(wide))))

    @functools.cached_property
    def weights(self):
        """An upstream gradient that every float dtype holds exactly."""
        shape = self.expected(self.point).shape
        return np.random.default_rng(1).choice([-1.5, -1.0, -0.5, 0.75, 1.0, 2.0], shape)

    def loss(self, point):
        """The weighted sum of the op's finite results."""
        out = self.op(*self.at(point))
        return (jnp.where(jnp.isfinite(out), out, 0) * self.weights.astype(out.dtype)).sum()

    def expected_loss(self, point):
        return (np.nan_to_num(self.expected(point, smooth=True), posinf=0, neginf=0) * self.weights).sum()


def values(*shape):
    """Values of both signs whose magnitudes are distinct and away from 0. Up to 240 of them are exact in bfloat16."""
    rng, size = np.random.default_rng(shape), int(np.prod(shape))
    return ((rng.permutation(size) + 16) / 16 * rng.choice([-1, 1], size)).reshape(shape)


def factors(*shape):
    """Values of both signs, whose products stay in range."""
    rng = np.random.default_rng(shape)
    return np.exp(0.05 * rng.standard_normal(shape)) * rng.choice([-1, 1], shape)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
