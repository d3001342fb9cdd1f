"""A row of the op table that has no public op of its own, and its gradient op, which is its VJP."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check, checking, convert, tracing
from jaxops._core.cache import jit_for_each
from jaxops._core.convert import Data
from jaxops._core.dtypes import Dtypes, is_float, standard_promotion, wide_dtype
from jaxops.libnd4j._entry import Call, Row

Decoder = Callable[[Call], Data | Sequence[Data]]


class _Static(NamedTuple):
    """All of a call but its traced arrays. Floats are text or bytes, in which NaN equals itself and -0.0 is not 0.0."""

    names: tuple[str, ...]
    concrete: tuple[tuple[str, bytes, np.dtype, tuple[int, ...]], ...]
    iargs: tuple[int, ...]
    targs: tuple[str, ...]
    bargs: tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Composite(Row):
    """An op that its decoder composes of public ops and JAX's, and that is compiled whole.

    The decoder gets its values, which are the inputs that are neither `concrete` nor `discrete`, in their common dtype.

    Attributes:
        about: What it computes, in a line; further lines give details.
        floats: Whether that dtype is always a float. Half precision then comes as float32, and the results are rounded.
        concrete: The inputs that decide a shape, and come as NumPy arrays.
        discrete: The indices, lengths and masks, which may be traced but have no gradient.
        arrange: Amends the slots, for an op whose flags or shapes say which inputs it has.
        of: The inputs for which a gradient op has an output, if not just the values.
    """

    name: str
    about: str
    decode: Decoder
    inputs: str
    arguments: str = ""
    synonyms: tuple[str, ...] = ()
    dtypes: Dtypes | None = None
    floats: bool = False
    concrete: tuple[str, ...] = ()
    discrete: tuple[str, ...] = ()
    arrange: Callable[[list[str], Sequence[Data], Sequence[bool]], list[str]] | None = None
    gradient: str = ""
    is_bp: bool = False
    of: tuple[str, ...] | None = None

    @property
    def summary(self) -> str:
        return self.about.partition("\n")[0]

    def slots(self, arrays: Sequence[Data], bargs: Sequence[bool]) -> list[str]:
        slots = super().slots(arrays, bargs)
        return self.arrange(slots, arrays, bargs) if self.arrange else slots

    def with_vjp(self, inputs: str = "", **changes: Any) -> tuple["Composite", "Composite"]:
        """This row and that of its gradient op, by default `NAME_bp` with `grad` as a last input.

        The inputs whose names begin with "grad" are the upstream gradients of the outputs, in order. Without any, it
        is the gradient of the output's sum. `changes` are the other fields that differ.
        """
        inputs = inputs or f"{self.inputs}, grad"
        summed = "" if "grad" in inputs else "the sum of "
        about = f"Return the gradients of {summed}{self.name} for {', '.join(changes.get('of', ['its inputs']))}."
        about = f"{changes.pop('about', about)}\n\n{self.name}: {self.about}"
        fields: dict[str, Any] = {"name": f"{self.name}_bp", "about": about, "synonyms": (), **changes}
        rule = dataclasses.replace(self, inputs=inputs, floats=True, is_bp=True, **fields)
        return dataclasses.replace(self, gradient=rule.name), rule

    def run(self, call: Call) -> list[Array]:
        concrete, traced = [], {}
        for name, x in call.inputs.items():
            if _slot(name) in self.concrete:
                concrete.append((name, call.concrete(name).tobytes(), x.dtype, x.shape))
            else:
                traced[name] = convert.as_array(name, x)
        static = _Static(tuple(call.inputs), tuple(concrete), call.iargs, tuple(map(float.hex, call.targs)), call.bargs)
        with tracing.paused():
            outputs, bounds = self._compiled(static, traced)
        for name, bound in bounds:
            with jax.ensure_compile_time_eval():  # so that concrete indices are refused at once, under jit too
                indices = call[name] if call[name].dtype.kind in "iu" else _truncated(call[name])
            checking.check_indices(self.name, name, indices, bound)
        arrays = list(call.inputs.values())
        tracing.record(self.name, arrays, outputs)
        if tracing.is_recording() and self.gradient:
            return tracing.recording_the_rule(self.name, list(map(jnp.asarray, arrays)), outputs, self.gradient)
        return outputs

    @functools.cached_property
    def _compiled(self) -> Callable[[_Static, dict[str, Data]], tuple[list[Array], dict[tuple[str, int], None]]]:
        """Gives the outputs, and the bounds of the indices as the keys of a dict, which jit keeps static."""

        def function(static: _Static, traced: dict[str, Data]) -> tuple[list[Array], dict[tuple[str, int], None]]:
            given = traced | {name: np.frombuffer(data, kind).reshape(of) for name, data, kind, of in static.concrete}
            inputs, targs = {name: given[name] for name in static.names}, tuple(map(float.fromhex, static.targs))
            call = Call(self, inputs, static.iargs, targs, static.bargs)
            with standard_promotion():
                outputs = self._pull_back(call) if self.is_bp else self._compute(call)
            for output in outputs:
                check.fits("the result", output.shape)
            return outputs, dict.fromkeys(call.bounds.items())

        return jit_for_each(self.name, function, lambda static: bool(static.targs))

    def _values(self, call: Call) -> dict[str, Data]:
        others = {*self.concrete, *self.discrete, *map(_slot, _upstream(call))}
        return {name: x for name, x in call.inputs.items() if _slot(name) not in others}

    def _compute(self, call: Call) -> list[Array]:
        values = self._values(call)
        dtype = jnp.result_type(*values.values(), float if self.floats else bool)
        inner = wide_dtype(dtype) if self.floats else dtype
        inputs = call.inputs | {name: x.astype(inner) for name, x in values.items()}
        outputs = [jnp.asarray(y) for y in jax.tree.leaves(self.decode(dataclasses.replace(call, inputs=inputs)))]
        return [y.astype(dtype) if y.dtype == inner else y for y in outputs]

    def _pull_back(self, call: Call) -> list[Array]:
        values, names = self._values(call), _upstream(call)
        dtype = jnp.result_type(*values.values(), float)
        values = {name: x if is_float(x) else x.astype(dtype) for name, x in values.items()}
        outputs, pull = jax.vjp(lambda xs: self._compute(dataclasses.replace(call, inputs=call.inputs | xs)), values)
        if names:
            call.require(len(names) == len(outputs), f"inputs must hold {len(outputs)} upstream gradients", len(names))
            [gradients] = pull([_fitted(call, name, y) for name, y in zip(names, outputs, strict=True)])
        else:
            [gradients] = pull([jnp.ones_like(y) for y in outputs])

        def output(name: str) -> Array:
            """Where libnd4j has an output for what has no gradient, it copies ids and leaves lengths unwritten."""
            if name in values:
                return gradients[name]
            return jnp.asarray(call[name]) if name in self.concrete else jnp.zeros_like(call[name])

        return [output(name) for name in call.inputs if (_slot(name) in self.of if self.of else name in values)]


def _slot(name: str) -> str:
    return name.partition("[")[0]


def _upstream(call: Call) -> list[str]:
    return [name for name in call.inputs if call.is_bp and name.startswith("grad")]


def _truncated(x: Data) -> Array:
    """Floats as indices, among which NaN is out of range."""
    return jnp.where(jnp.isnan(x), -1, x).astype(int)


def _fitted(call: Call, name: str, output: Array) -> Data:
    """An upstream gradient as the output's cotangent. It may differ in axes of size 1, as libnd4j's scalars do."""
    grad = call[name]
    fits = [size for size in grad.shape if size != 1] == [size for size in output.shape if size != 1]
    call.require(fits, f"{name} must have the shape of the result, {output.shape}", grad.shape)
    return grad.reshape(output.shape).astype(output.dtype)


def flagged(*names: str) -> Callable[[list[str], Sequence[Data], Sequence[bool]], list[str]]:
    """An `arrange` for optional inputs that are given exactly if their flag is set, in the order of bargs."""

    def arrange(slots: list[str], arrays: Sequence[Data], bargs: Sequence[bool]) -> list[str]:
        chosen = {name for name, flag in zip(names, bargs, strict=False) if flag}
        return [slot.strip("[]") for slot in slots if not slot.startswith("[") or slot.strip("[]") in chosen]

    return arrange
