"""cuDNN's attention kernels, as `jax.nn` reaches them: one for the result, and one for the gradients.

The axes are B for the batch, t for the queries, s for the keys, n and m for their heads, and h for the features.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.sealed import calling_back
from jaxops._core.sharding import MeshAxes
from jaxops._core.shards import Axes, by_shard

# The first NVIDIA GPUs that have the kernels are of this compute capability.
_AMPERE = 8.0
# JAX tests a bias that the heads share, but not the sequences, only from this one on.
_HOPPER = 9.0


class Operands(NamedTuple):
    """The arrays of a call, with one batch axis. The first four have gradients."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    query_seq_lengths: Array | None = None
    key_value_seq_lengths: Array | None = None


_LETTERS = Operands._make(("Btnh", "Bsmh", "Bsmh", "Bn__", "Bn__", "B", "B"))
# A sharded sequence becomes sharded heads, by an exchange between the devices, so that no work is repeated.
_SPLITS = ("nm", "B")


def _by_head(statistic: Array) -> str:
    return "Bn".ljust(statistic.ndim, "_")[: statistic.ndim]


def _with_pullback(operands: Operands, options: dict[str, Any]) -> tuple[Array, Callable[[Array], tuple[Array, ...]]]:
    others = dict(list(operands._asdict().items())[4:])
    attend = partial(jax.nn.dot_product_attention, **others, **options, implementation="cudnn")
    return jax.vjp(attend, *operands[:4])


def _sources(pullback: object, *known: Tree) -> list[int | None]:
    """For each array in a pullback, its place among those that are `known`; or None, if it has to be saved."""
    places = {id(x): i for i, x in enumerate(jax.tree.leaves(known))}
    return [places.get(id(x)) for x in jax.tree.leaves(pullback)]


def _without_shard(kernel: Callable[..., Tree]) -> Callable[..., Tree]:
    """A kernel for `by_shard`. JAX's own vmap of cuDNN takes only some cases, so the members join the batch here."""
    mapped = jax.custom_batching.custom_vmap(calling_back(kernel))

    @mapped.def_vmap
    def rule(size: int, batched: Tree, *arrays: Tree) -> tuple[Tree, Tree]:
        def each(function: Callable[[Array, bool], Array]) -> Tree:
            return jax.tree.map(function, arrays, tuple(batched))

        operands = batched[0]
        if operands.bias is None and operands.mask is None and all(operands[:3]):
            joined = each(lambda x, is_so: lax.collapse(x if is_so else lax.broadcast(x, (size,)), 0, 2))
            results = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), mapped(*joined))
        else:  # they take turns, since a large array would have to be repeated
            results = lax.map(lambda i: mapped(*each(lambda x, is_so: x[i] if is_so else x)), jnp.arange(size))
        return results, jax.tree.map(lambda _: True, results)

    return lambda shard, *arrays: mapped(*arrays)


def forward(operands: Operands, mesh_axes: list[MeshAxes] | None, **options: object) -> tuple[Array, list[Array]]:
    """The result, and the statistics that the gradients need beside it and the operands."""

    def kernel(operands: Operands) -> tuple[Array, list[Array]]:
        out, pullback = _with_pullback(operands, options)
        pairs = zip(jax.tree.leaves(pullback), _sources(pullback, operands, out), strict=True)
        return out, [jnp.asarray(x) for x, source in pairs if source is None and jnp.size(x)]

    axes = Axes((_LETTERS,), ("Btnh", list(map(_by_head, jax.eval_shape(kernel, operands)[1]))), _SPLITS)
    return by_shard(_without_shard(kernel), axes, operands, mesh_axes=mesh_axes)


def backward(
    operands: Operands,
    out: Array,
    statistics: list[Array],
    grad: Array,
    mesh_axes: list[MeshAxes] | None,
    **options: object,
) -> tuple[Array, ...]:
    """The gradients of the floats. JAX's pullback is put together again, with no second forward pass."""

    def kernel(operands: Operands, out: Array, statistics: list[Array], grad: Array) -> tuple[Array, ...]:
        sources, known, saved = [], jax.tree.leaves((operands, out)), iter(statistics)

        def outline(operands: Operands) -> object:
            out, pullback = _with_pullback(operands, options)
            sources.extend(_sources(pullback, operands, out))
            return pullback

        types, structure = jax.tree.flatten(jax.eval_shape(outline, operands))
        held = [
            known[source] if source is not None else next(saved) if x.size else jnp.zeros(x.shape, x.dtype)
            for x, source in zip(types, sources, strict=True)
        ]
        return jax.tree.unflatten(structure, held)(grad)

    axes = Axes((_LETTERS, "Btnh", list(map(_by_head, statistics)), "Btnh"), _LETTERS[:4], _SPLITS, summed=True)
    return by_shard(_without_shard(kernel), axes, operands, out, statistics, grad, mesh_axes=mesh_axes)


def refusal(features: int) -> str | None:
    """Why this machine cannot run the kernels on heads of this size, if it cannot."""
    x = jax.ShapeDtypeStruct((1, 2, 1, features), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: _with_pullback(Operands(x, x, x), {}), x)
    except RuntimeError as error:  # NotImplementedError is one
        return str(error)
    return f"{old[0].device_kind} is older than Ampere" if (old := _older_than(_AMPERE)) else None


def takes_any_bias() -> bool:
    """Whether JAX tests the kernels on this machine's GPUs with a bias of every shape. A mask becomes a bias too."""
    return not _older_than(_HOPPER)


def _older_than(capability: float) -> list[Any]:
    return [d for d in jax.local_devices() if d.platform == "gpu" and float(d.compute_capability) < capability]
