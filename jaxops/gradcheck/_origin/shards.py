"""A `shard_map` as a program for one device, in which each array has a leading axis for each axis of the mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core import sealed, walk
from jaxops._core.walk import Equation, Trace

# These only say where an array is, or along which axes it may vary.
_MARKERS = {"pvary", "reshard", "sharding_constraint", "device_put"}


def unmapped(equation: Equation) -> Trace:
    """A jaxpr of the same function of whole arrays, in which `vmap` stands for the mesh. Call it outside any mesh."""
    options = equation.params
    sizes = {name: size for name, size in options["mesh"].shape.items() if name in options["newly_manual_axes"]}
    body: Any = functools.partial(_run, options["jaxpr"])
    for name in reversed(sizes):
        body = jax.vmap(body, axis_name=name, axis_size=sizes[name])

    def whole(*arrays: jax.Array) -> list[jax.Array]:
        results = body(*(_split(x, spec, sizes) for x, spec in zip(arrays, options["in_specs"], strict=True)))
        return [_joined(x, spec, sizes) for x, spec in zip(results, options["out_specs"], strict=True)]

    return jax.make_jaxpr(whole)(*_plain(equation.invars))


def gathered(array: Any) -> Any:
    """The whole of an array on the default device."""
    if jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(gathered(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    return np.asarray(array)


def _run(trace: Trace, *arrays: Any) -> list[Any]:
    jaxpr, consts = walk.opened(trace)
    return walk.walk(jaxpr, [*map(gathered, consts), *arrays], _apply, lambda atom, _: gathered(atom.val))


def _apply(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    name, options = equation.primitive.name, equation.params
    if name in _MARKERS:
        return operands
    with walk.at_line_of(equation):
        if name == "psum_invariant":
            return lax.psum(operands, options["axes"])
        if name == "all_gather_invariant":
            axis, tiled = options["all_gather_dimension"], options["tiled"]
            return lax.all_gather(operands, options["axis_name"], axis=axis, tiled=tiled)
        if name != "jit" and (inner := walk.callee(equation) or sealed.contents(equation)) is not None:
            return jax.jit(functools.partial(_run, inner))(*operands)
        options = {key: None if key in walk.PLACEMENTS else _parameter(value) for key, value in options.items()}
        return walk.bound(equation.primitive, options, *operands)


def _parameter(value: Any) -> Any:
    if not any(walk.traces_in(value)):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_parameter, value))
    return walk.retraced(value, functools.partial(_run, value), _plain(walk.opened(value)[0].invars))


def _plain(variables: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in variables]


def _labels(spec: Any, rank: int, sizes: dict[Any, int]) -> list[list[Any]]:
    """For each axis of an array, the mesh's axes that split it, and then its own position."""
    entries = [*spec, *[None] * (rank - len(spec))]
    names = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
    return [[*(name for name in own if name in sizes), axis] for axis, own in enumerate(names)]


def _split(x: jax.Array, spec: Any, sizes: dict[Any, int]) -> jax.Array:
    groups = _labels(spec, x.ndim, sizes)
    lengths = sizes | {own[-1]: x.shape[own[-1]] // int(np.prod([sizes[a] for a in own[:-1]])) for own in groups}
    labels = [label for own in groups for label in own]
    labels += [name for name in sizes if name not in labels]
    present = {label for own in groups for label in own}
    x = x.reshape([lengths[label] if label in present else 1 for label in labels])
    return jnp.broadcast_to(x.transpose([labels.index(label) for label in lengths]), list(lengths.values()))


def _joined(x: jax.Array, spec: Any, sizes: dict[Any, int]) -> jax.Array:
    groups = _labels(spec, x.ndim - len(sizes), sizes)
    lengths = dict(zip([*sizes, *range(len(groups))], x.shape, strict=True))
    labels = [label for own in groups for label in own]
    copies = [name for name in sizes if name not in labels]
    x = x.transpose([list(lengths).index(label) for label in (*copies, *labels)])[(0,) * len(copies)]
    return x.reshape([int(np.prod([lengths[label] for label in own])) for own in groups])
