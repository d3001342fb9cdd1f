"""Joins a kernel to its explicit backward rule without giving up any JAX transform.

`jax.custom_vjp` alone refuses forward mode. So the op is a `jax.custom_jvp` whose tangent is one linear primitive: the
transpose of the `custom_vjp`'s pullback. Reverse mode transposes it back and so runs the rule as written; forward mode
evaluates it, so both modes agree at every kink. This is the only module that touches JAX's extension API.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wide_dtype(dtype: Any) -> Any:
    """The dtype to compute in: float32 for float16 and bfloat16, and any other as it is."""
    return jnp.dtype(jnp.float32) if dtype in (jnp.float16, jnp.bfloat16) else dtype


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype))


def vary_like(x: Array, *others: Any) -> Array:
    """Inside `shard_map`, mark `x` as varying over every mesh axis that one of `others` varies over."""
    missing = frozenset().union(*map(_varying_axes, others)) - _varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _varying_axes(x: Any) -> frozenset[Any]:
    return (jax.typeof(x) if isinstance(x, Array) else x).manual_axis_type.varying


def differentiable(
    kernel: Callable[..., Array], rule: Callable[..., Any], *, uses_inputs: bool = True, uses_output: bool = False
) -> Callable[..., Array]:
    """Return `op(*arrays, **options)`, which computes `kernel` and is differentiated, in both modes, by `rule`.

    Call it under jit. The kernel is never differentiated; higher derivatives differentiate the rule.

    Args:
        kernel: `kernel(*arrays, **options)` returns one array. The options are static.
        rule: `rule(*arrays, grad, **options)` returns the gradient of the one float array, or a tuple with one for
            each. It must be linear in `grad`. Its results are cast to the dtypes of the arrays.
        uses_inputs: False if the rule needs only the shapes of the float arrays. They are then not kept for the
            backward pass, and the rule receives their types in their place.
        uses_output: True if the rule takes the kernel's result as the keyword `out`.
    """

    def op(*arrays: Array, **options: Any) -> Array:
        arrays = tuple(vary_like(x, *arrays) for x in map(jnp.asarray, arrays))
        types = [jax.typeof(x) for x in arrays]
        floats = [i for i, x in enumerate(arrays) if is_float(x)]

        @partial(jax.jit, inline=True)  # differentiating calls it three times, and this traces it once
        def evaluate(*arrays: Array) -> Array:
            return vary_like(kernel(*arrays, **options), *arrays)

        def forward(*arrays: Array) -> tuple[Array, Any]:
            out = both_modes(*arrays)
            inputs = [x if uses_inputs or not is_float(x) else None for x in arrays]
            return out, (inputs, {"out": out} if uses_output else {})

        def backward(saved: Any, grad: Array) -> tuple[Array | None, ...]:
            inputs = [aval if x is None else x for x, aval in zip(saved[0], types, strict=True)]
            results = rule(*inputs, grad, **saved[1], **options)
            gradients = dict(zip(floats, results if isinstance(results, tuple) else (results,), strict=True))
            return tuple(_cast_like(gradients[i], aval) if i in floats else None for i, aval in enumerate(types))

        reverse_mode = jax.custom_vjp(evaluate)
        reverse_mode.defvjp(forward, backward)
        both_modes = jax.custom_jvp(evaluate)
        both_modes.defjvp(partial(_jvp_from_vjp, reverse_mode), symbolic_zeros=True)
        return both_modes(*arrays) if floats else evaluate(*arrays)

    return op


def with_derivatives_of(reference: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with the derivatives of `reference`, a slower way to write the same function.

    A rule can then use bit tricks and branches, and still be differentiated exactly to any order.
    """
    joined = jax.custom_jvp(function)
    joined.defjvp(lambda primals, tangents: (joined(*primals), jax.jvp(reference, primals, tangents)[1]))
    return joined


def _cast_like(gradient: Array, aval: Any) -> Array:
    """Give a gradient the dtype, the varying axes and, under an explicit mesh, the sharding of its primal."""
    gradient = vary_like(gradient.astype(aval.dtype), aval)
    if aval.sharding.mesh.explicit_axes and jax.typeof(gradient).sharding != aval.sharding:
        return jax.sharding.reshard(gradient, aval.sharding)
    return gradient


def _jvp_from_vjp(function: Callable[..., Array], primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and is_float(t)]
    out, vjp = jax.vjp(_of_only(moving, function, primals), *(primals[i] for i in moving))
    residuals, tree = jax.tree.flatten(vjp)
    return out, _pushforward_p.bind(
        *residuals,
        *(tangents[i] for i in moving),
        pullback=lambda residuals, grad: jax.tree.unflatten(tree, residuals)(grad),
        num_residuals=len(residuals),
        out_type=jax.typeof(out),
    )


def _of_only(positions: Sequence[int], function: Callable[..., Array], args: Sequence[Array]) -> Callable[..., Array]:
    """`function` of the arguments at `positions`, with the others fixed."""

    def restricted(*values: Array) -> Array:
        given = dict(zip(positions, values, strict=True))
        return function(*(given.get(i, arg) for i, arg in enumerate(args)))

    return restricted


def _pushforward(*args: Array, pullback: Callable[..., Any], num_residuals: int, out_type: Any) -> Array:
    # The pullback is linear, so its own pullback, at any point, is its transpose. Unlike `jax.linear_transpose`, this
    # accepts a rule that does non-linear work on the residuals inside a branch or a loop.
    _, transpose = jax.vjp(partial(pullback, args[:num_residuals]), ad.zeros_like_aval(out_type))
    return transpose(args[num_residuals:])[0]


def _transpose(grad: Any, *args: Any, pullback: Callable[..., Any], num_residuals: int, out_type: Any) -> list[Any]:
    if isinstance(grad, ad.Zero):
        return [None] * len(args)
    gradients = [None] * num_residuals + list(pullback(args[:num_residuals], grad))
    return [g if ad.is_undefined_primal(arg) else None for g, arg in zip(gradients, args, strict=True)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]
    function = _of_only(moving, partial(_pushforward, **params), primals)
    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    axis: Any, args: Sequence[Array], dims: Sequence[Any], *, pullback: Any, num_residuals: int, out_type: Any
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _pushforward_p.bind(*args, pullback=pullback, num_residuals=num_residuals, out_type=out_type), None
    # The batched pullback returns a gradient for every member of the batch, so every tangent needs the batch axis.
    tangents = [
        batching.bdim_at_front(t, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for t, dim in zip(args[num_residuals:], dims[num_residuals:], strict=True)
    ]
    spec = PartitionSpec(jax.typeof(tangents[0]).sharding.spec[0], *out_type.sharding.spec)
    mesh = jax.typeof(tangents[0]).sharding.mesh
    out = _pushforward_p.bind(
        *args[:num_residuals],
        *tangents,
        pullback=jax.vmap(pullback, in_axes=(tuple(dims[:num_residuals]), 0)),
        num_residuals=num_residuals,
        out_type=out_type.update(shape=(axis.size, *out_type.shape), sharding=NamedSharding(mesh, spec)),
    )
    return out, 0


_pushforward_p = core.Primitive("jaxops_pushforward")
_pushforward_p.def_impl(_pushforward)
_pushforward_p.def_abstract_eval(lambda *args, out_type, **params: out_type)
mlir.register_lowering(_pushforward_p, mlir.lower_fun(_pushforward, multiple_results=False))
ad.primitive_transposes[_pushforward_p] = _transpose
ad.primitive_jvps[_pushforward_p] = _jvp
batching.fancy_primitive_batchers[_pushforward_p] = _batch
