"""Runs ops by their libnd4j names."""

import difflib
import functools
import importlib
import numbers
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxops._core import check, convert, tracing
from jaxops.libnd4j._entry import Call, Row

# The modules that hold rows, by subpackage. They are imported when the table is first used.
_MODULES = {
    "elementwise": ("arithmetic", "special", "activations"),
    "reductions": ("reduce", "statistics", "normalise"),
    "layers": ("attention", "lstm", "recurrent", "losses", "public"),
    "vision": ("convolutions", "pools", "patches", "resize", "public"),
    "linalg": ("products", "matrices"),
    "arrays": ("tiling", "layout", "slices", "lookups", "indexed"),
    "graphs": ("messages", "barnes"),
}


def entries() -> list[Row]:
    """Return all the rows."""
    names = (f"{__package__}.{subject}.{module}" for subject, modules in _MODULES.items() for module in modules)
    return [entry for name in names for entry in importlib.import_module(name).ENTRIES]


@functools.cache
def _by_name() -> dict[str, Row]:
    return {name: entry for entry in entries() for name in (entry.name, *entry.synonyms)}


def lookup(name: str) -> Row:
    """Return the entry for a name or synonym. Case matters, as it does in libnd4j."""
    if not isinstance(name, str):
        raise TypeError(f"the name of an op must be a string, got {name!r}")
    if name not in _by_name():
        folded = {known.lower(): known for known in _by_name()}
        nearest = " or ".join(repr(folded[match]) for match in difflib.get_close_matches(name.lower(), folded))
        raise ValueError(f"no op is named {name!r}; " + (f"did you mean {nearest}?" if nearest else "see list_ops()"))
    return _by_name()[name]


def list_ops() -> list[str]:
    """Return every name that `execute` accepts.

    Returns:
        A sorted list of the ops, their `_bp` rules and their synonyms.

    Examples:
        >>> [name for name in list_ops() if name.lower().replace("_", "").startswith("scatteradd")]
        ['ScatterAdd', 'scatter_add', 'scatter_add_bp']
    """
    return sorted(_by_name())


def execute(
    name: str,
    inputs: Sequence[Any],
    iargs: Sequence[int] = (),
    targs: Sequence[float] = (),
    bargs: Sequence[bool] = (),
    op_num: int | None = None,
) -> list[Array]:
    """Run an op with libnd4j's name, argument lists, sentinels, fills and refusals, and return its outputs.

    It is differentiable, and can be jitted as long as the inputs that decide a shape (axes, sizes, and the ids of a
    sorted segment op) are concrete.

    Args:
        name: One of `list_ops()`. The command `jaxops ops NAME` prints what its inputs and arguments mean.
        inputs: A list of the input arrays.
        iargs: The integer arguments.
        targs: The float arguments.
        bargs: The boolean arguments.
        op_num: For `reduce_same`, the number of the reduction.

    Returns:
        A list of the outputs, even if there is only one.

    Raises:
        ValueError: If no op has that name, or the op refuses the shapes or the arguments.
        TypeError: If an input or an argument has the wrong type.

    Examples:
        >>> execute("reduce_sum", [[[1, 2], [3, 4]]], iargs=[1], bargs=[True])[0].tolist()
        [[3], [7]]
    """
    entry = lookup(name)
    with check.named(name):
        arrays = [convert.as_numbers(f"inputs[{i}]", x) for i, x in enumerate(_input_list(name, inputs))]
        integers = tuple(check.integer("each of iargs", value) for value in _arguments("iargs", iargs))
        floats = tuple(map(float, _arguments("targs", targs)))
        flags = tuple(check.flag("each of bargs", value) for value in _arguments("bargs", bargs))
    # A public op names itself, and the caller may know it only by the table's name.
    with check.named(entry.name):
        named = entry.bind(arrays, flags)
        if entry.dtypes:
            entry.dtypes.check(next(iter(named)), arrays[0].dtype)
        return entry.run(Call(entry, named, integers, floats, flags, op_num))


def output_shapes(
    name: str,
    inputs: Sequence[Any],
    iargs: Sequence[int] = (),
    targs: Sequence[float] = (),
    bargs: Sequence[bool] = (),
    op_num: int | None = None,
) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes and dtypes that `execute` would, computing nothing unless a shape depends on data.

    Args:
        name, iargs, targs, bargs, op_num: As in `execute`.
        inputs: A list of the input arrays. One that decides no shape may be a `jax.ShapeDtypeStruct`.

    Returns:
        A list with a `jax.ShapeDtypeStruct` for each output.

    Examples:
        >>> output_shapes("tile", [jax.ShapeDtypeStruct((2, 3), "float32")], iargs=[10**5, 2])
        [ShapeDtypeStruct(shape=(200000, 6), dtype=float32)]
    """
    given = _input_list(lookup(name).name, inputs)
    abstract = {i: x for i, x in enumerate(given) if isinstance(x, jax.ShapeDtypeStruct)}

    def run(traced: dict[int, Array]) -> list[Array]:
        return execute(name, [traced.get(i, x) for i, x in enumerate(given)], iargs, targs, bargs, op_num)

    with tracing.paused():
        return [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in jax.eval_shape(run, abstract)]


def _input_list(op: str, inputs: Any) -> Sequence[Any]:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"{op}: inputs must be a list of arrays, got {type(inputs).__name__}")
    return inputs


def _arguments(name: str, values: Any) -> tuple[Any, ...]:
    values = convert.as_static(name, values)
    if not isinstance(values, tuple) or not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"{name} must be a list of numbers, got {values!r}")
    return values
