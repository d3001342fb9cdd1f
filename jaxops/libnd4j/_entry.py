"""One row of the op table, and one call on its way through that row's decoder."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.convert import Data
from jaxops._core.dtypes import INTEGER, NUMERIC, Dtypes
from jaxops.libnd4j import _patterns
from jaxops.ops import _bp

T = TypeVar("T", int, float)


class Row(abc.ABC):
    """An op as libnd4j names and calls it.

    Attributes:
        inputs: The input arrays, separated by commas. Optional ones are in brackets; one with "..." takes several.
        arguments: What `iargs`, `targs`, `bargs` and `op_num` mean.
        dtypes: The dtypes that the first input may have, if not all that the decoder takes.
        gradient: The name of its gradient op, if it has one.
    """

    name: str
    inputs: str
    arguments: str
    synonyms: tuple[str, ...]
    dtypes: Dtypes | None
    gradient: str
    is_bp: bool

    @property
    @abc.abstractmethod
    def summary(self) -> str: ...

    @abc.abstractmethod
    def run(self, call: "Call") -> list[Array]: ...

    def slots(self, arrays: Sequence[Data], bargs: Sequence[bool]) -> list[str]:
        """What `inputs` comes to in one call."""
        return self.inputs.split(", ") if self.inputs else []

    def bind(self, arrays: Sequence[Data], bargs: Sequence[bool]) -> dict[str, Data]:
        """Name the input arrays. Optional ones are filled from the left, and several are numbered, as in "x[0]"."""
        slots, names = self.slots(arrays, bargs), []
        spare = len(arrays) - sum(not slot.startswith("[") for slot in slots)
        for slot in slots:
            required = not slot.startswith("[")
            name = (slot if required else slot[1:-1]).removesuffix("...")
            extra = max(spare, 0) if "..." in slot else int(not required and spare > 0)
            names += [f"{name}[{i}]" if "..." in slot else name for i in range(required + extra)]
            spare -= extra
        if spare:
            raise ValueError(f"{self.name}: inputs must be ({', '.join(slots)}), got {len(arrays)} arrays")
        return dict(zip(names, arrays, strict=True))


@dataclasses.dataclass(frozen=True)
class Entry(Row):
    """A row that is a public op under other arguments.

    Attributes:
        function: The public function that does the work.
        decode: Turns a `Call` into a call of `function`, and returns the outputs.
        differences: How the entry departs from what the docstring of `function` says.
    """

    name: str
    function: Callable[..., Array | tuple[Array, ...]]
    decode: Callable[["Call"], list[Array]]
    inputs: str
    arguments: str = ""
    synonyms: tuple[str, ...] = ()
    dtypes: Dtypes | None = None
    differences: str = ""
    gradient: str = ""
    is_bp: bool = False

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def run(self, call: "Call") -> list[Array]:
        return self.decode(call)

    def with_bp(self, inputs: str | None = None, synonyms: tuple[str, ...] = ()) -> tuple["Entry", "Entry"]:
        """This entry and that of its `_bp`, which shares its decoder. `grad` comes last unless `inputs` moves it."""
        rule = getattr(_bp, f"{self.function.__name__}_bp")
        name, inputs = f"{self.name}_bp", inputs or f"{self.inputs}, grad"
        return dataclasses.replace(self, gradient=name), dataclasses.replace(
            self, name=name, function=rule, inputs=inputs, synonyms=synonyms, differences="", is_bp=True
        )


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one `execute`, with the inputs by name.

    Attributes:
        bounds: For each input that `indices` has read, the bound that its values are to be checked against.
    """

    entry: Row
    inputs: dict[str, Data]
    iargs: tuple[int, ...]
    targs: tuple[float, ...]
    bargs: tuple[bool, ...]
    op_num: int | None = None
    bounds: dict[str, int] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Data:
        return self.inputs[name]

    def __contains__(self, name: str) -> bool:
        return name in self.inputs

    @property
    def is_bp(self) -> bool:
        return self.entry.is_bp

    def require(self, condition: object, expected: str, got: object) -> None:
        if not condition:
            raise ValueError(f"{self.entry.name}: {expected}, got {got}")

    def flag(self, position: int, default: bool = False) -> bool:
        return self.bargs[position] if position < len(self.bargs) else default

    def iarg(self, position: int, name: str, default: int | None = None) -> int:
        return self._argument("iargs", self.iargs, position, name, default)

    def targ(self, position: int, name: str, default: float | None = None) -> float:
        value = self._argument("targs", self.targs, position, name, default)
        self.require(value == value, f"targs[{position}], {name}, must be a number", value)
        return value

    def _argument(self, kind: str, values: tuple[T, ...], position: int, name: str, default: T | None) -> T:
        if position < len(values):
            return values[position]
        if default is None:
            raise ValueError(f"{self.entry.name}: {kind}[{position}] must give {name}, got {kind} {list(values)}")
        return default

    def choice(self, position: int, name: str, count: int = 2, default: int | None = 0) -> int:
        """An integer argument that picks one of `count` meanings."""
        value = self.iarg(position, name, default)
        allowed = "0 or 1" if count == 2 else f"from 0 to {count - 1}"
        self.require(0 <= value < count, f"iargs[{position}], {name}, must be {allowed}", value)
        return value

    def count(self, position: int, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.iarg(position, name, default)
        self.require(least <= value < 2**31, f"iargs[{position}], {name}, must be from {least} to 2**31 - 1", value)
        return value

    def listed(self, name: str, start: int = 0) -> tuple[int, ...]:
        """The numbers in an input or, without it, the iargs from `start` on."""
        return self.integers(name, NUMERIC) if name in self else self.iargs[start:]

    def single(self, name: str) -> int:
        values = self.integers(name, NUMERIC)
        self.require(len(values) == 1, f"{name} must hold one number", values)
        return values[0]

    def group(self, name: str) -> list[Data]:
        """The inputs of a slot that takes several."""
        return [x for key, x in self.inputs.items() if key.startswith(f"{name}[")]

    def sizes(self, known: dict[str, Any] | None = None, /, **patterns: str) -> dict[str, Any]:
        """Check the shapes of those inputs that were given, and return the size for each word of the patterns."""
        sizes = dict(known or {})
        for name, pattern in patterns.items():
            if name in self:
                _patterns.match(self.entry.name, name, self[name].shape, pattern, sizes)
        return sizes

    def flat(self, name: str, size: int) -> Data:
        """An input of `size` numbers, which may have further axes of size 1."""
        x = self[name]
        self.require(x.size == size and size in (*x.shape, 1), f"{name} must be a vector of {size}", f"shape {x.shape}")
        return x.ravel()

    def indices(self, name: str, bound: int) -> Array:
        """An input of whole numbers from 0 to below `bound`. It may be traced, and may have a float dtype."""
        self.bounds[name] = bound
        return jnp.asarray(self[name]).astype(int)

    def concrete(self, name: str) -> np.ndarray:
        """An input that decides a shape, read flat."""
        if isinstance(self[name], jax.core.Tracer):
            raise TypeError(
                f"{self.entry.name}: {name} decides the shape of the result, so it must be a concrete array, "
                "got a traced or abstract one; under jit, close over it instead of passing it as an argument"
            )
        return np.asarray(self[name]).ravel()

    def integers(self, name: str, dtypes: Dtypes = INTEGER) -> tuple[int, ...]:
        """An input that holds options. Floats, where `dtypes` allows them, are truncated."""
        dtypes.check(name, self[name].dtype)
        values = self.concrete(name).tolist()
        self.require(np.isfinite(values).all(), f"{name} must be finite", values)
        return tuple(map(int, values))

    def vector(self, name: str) -> Data:
        """An input of shape (n,), (1, n) or (n, 1), flattened."""
        x = self[name]
        self.require(
            x.size and (x.ndim == 1 or (x.ndim == 2 and 1 in x.shape)), f"{name} must be a vector", f"shape {x.shape}"
        )
        with jax.ensure_compile_time_eval():  # so that a concrete array stays concrete under jit
            return x.ravel()

    def like_x(self, outputs: list[Array]) -> list[Array]:
        """Sums or products in the dtype of x, as libnd4j's are: integers wrap around, and a sum of bools is an "or"."""
        return [y.astype(jnp.result_type(self["x"])) for y in outputs]

    def run(self, *arrays: object, grad: object = None, **options: object) -> list[Array]:
        """Call the public function. A `_bp` also gets the gradient, whose shape replaces a `shape` option."""
        assert isinstance(self.entry, Entry)
        if self.is_bp:
            arrays += (self["grad"] if grad is None else grad,)
            options.pop("shape", None)
        return jax.tree.leaves(self.entry.function(*arrays, **options))
