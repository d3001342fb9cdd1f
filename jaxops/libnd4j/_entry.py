"""One row of the op table, and one call on its way through that row's decoder."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxops._core import validate
from jaxops._core.declare import FUNCTIONS
from jaxops._core.dtypes import INTEGER, Dtypes
from jaxops._core.validate import Data


@dataclasses.dataclass(frozen=True)
class Entry:
    """An op as libnd4j names and calls it.

    Attributes:
        function: The public function that does the work.
        decode: Turns a `Call` into a call of `function`, and returns the outputs.
        inputs: The input arrays, separated by commas; optional ones are in brackets.
        arguments: What `iargs`, `targs`, `bargs` and `op_num` mean.
        dtypes: The dtypes that libnd4j allows for the first input, where they are fewer than `function` allows.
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
    is_bp: bool = False

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def with_bp(self, inputs: str | None = None) -> tuple["Entry", "Entry"]:
        """This entry and that of its `_bp`, which shares its decoder. `grad` comes last unless `inputs` moves it."""
        rule = FUNCTIONS[f"{self.function.__name__}_bp"]
        inputs = inputs or f"{self.inputs}, grad"
        return self, dataclasses.replace(
            self, name=f"{self.name}_bp", function=rule, inputs=inputs, synonyms=(), differences="", is_bp=True
        )

    def bind(self, arrays: list[Data]) -> dict[str, Data]:
        """Name the input arrays. Optional ones are filled from the left; a last "..." takes any number."""
        slots = self.inputs.split(", ") if self.inputs else []
        if slots and slots[-1].endswith("...]"):
            return {f"{slots[-1].strip('[.]')}[{i}]": x for i, x in enumerate(arrays)}
        optional = [slot for slot in slots if slot.startswith("[")]
        missing = len(slots) - len(arrays)
        if not 0 <= missing <= len(optional):
            raise ValueError(f"{self.name}: inputs must be ({self.inputs}), got {len(arrays)} arrays")
        names = [slot.strip("[]") for slot in slots if slot not in optional[len(optional) - missing :]]
        return dict(zip(names, arrays, strict=True))


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one `execute`, with the inputs by name."""

    entry: Entry
    inputs: dict[str, Data]
    iargs: tuple[int, ...]
    targs: tuple[float, ...]
    bargs: tuple[bool, ...]
    op_num: int | None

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
        validate.check_dtype(self.entry.name, name, self[name].dtype, dtypes)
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

    def run(self, *arrays: object, grad: Data | None = None, **options: object) -> list[Array]:
        """Call the public function. A `_bp` also gets the gradient, whose shape replaces a `shape` option."""
        function = self.entry.function
        if self.is_bp:
            arrays += (self["grad"] if grad is None else grad,)
            options.pop("shape", None)
        result = function(*arrays, **options)
        return jax.tree.leaves(result)
