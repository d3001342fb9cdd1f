"""The worker behind every public op: it converts arguments, checks indices, compiles, shards and records."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jaxops._core import tracing, validate
from jaxops._core.autodiff import differentiable, is_float, vary_like, wide_dtype
from jaxops._core.sharding import mesh_axes, partitioned, sharding_for

_INDEX_ARGUMENTS = ("indices", "segment_ids")

Options = tuple[tuple[str, Any], ...]


class Plan(NamedTuple):
    """What a family makes of one call, from shapes and dtypes alone.

    Attributes:
        options: The normalised options, for the kernel and the rule.
        shape: The shape of the result.
        mesh_axes: For each axis of the result, the mesh axes that shard it under an explicit mesh.
        bounds: The limit of the indices, or one limit for each entry along their last axis.
        index_shape: The shape in which the kernel takes the indices, if not their own.
        kernel_shape: The shape in which the kernel gives its result and the rule takes `grad`, if not `shape`.
    """

    options: dict[str, Any]
    shape: tuple[int, ...]
    mesh_axes: tuple[Any, ...]
    bounds: int | tuple[int, ...] = 0
    index_shape: tuple[int, ...] | None = None
    kernel_shape: tuple[int, ...] | None = None


class Op:
    """A kernel and its rule, made into a compiled op and its `_bp`.

    The kernel and the rule receive float16 and bfloat16 as float32, and their results are cast back. The first array
    that is not an index gives the result its dtype; the others are converted to match.

    Args:
        name: The public name, for errors and traces.
        plan: `plan(name, *arrays, **options)` checks a call and returns its `Plan`. Its positional parameters name the
            arrays; one called `indices` or `segment_ids` holds indices.
        kernel: The function from `jaxops.forward`.
        rule: The function from `jaxops.backward`, or None if the op has no gradient.
        dtypes: The dtypes of the arrays that are not indices.
        uses_inputs, uses_output: What the rule reads, as for `differentiable`.
        only_moves: True if the kernel does no arithmetic, so that half precision need not be widened for it.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Plan],
        kernel: Callable[..., Array],
        rule: Callable[..., Any] | None,
        dtypes: validate.Dtypes = validate.ANY,
        *,
        uses_inputs: bool = True,
        uses_output: bool = False,
        only_moves: bool = False,
    ) -> None:
        self.name, self.plan, self.kernel, self.rule, self.dtypes = name, plan, kernel, rule, dtypes
        self.uses_inputs, self.uses_output, self.only_moves = uses_inputs, uses_output, only_moves
        parameters = list(inspect.signature(plan).parameters.values())[1:]
        self.arguments = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        self._index = next((i for i, argument in enumerate(self.arguments) if argument in _INDEX_ARGUMENTS), None)
        self._values = [i for i in range(len(self.arguments)) if i != self._index]
        self._compiled_forward = _jit(name, self._forward)
        self._compiled_backward = _jit(f"{name}_bp", self._backward)

    def renamed(self, name: str, plan: Callable[..., Plan] | None = None) -> "Op":
        """The same op under another name, and perhaps with other options."""
        flags = {"uses_inputs": self.uses_inputs, "uses_output": self.uses_output, "only_moves": self.only_moves}
        return Op(name, plan or self.plan, self.kernel, self.rule, self.dtypes, **flags)

    def __call__(self, *arrays: Any, check_indices: bool = False, **options: Any) -> Array:
        return self._dispatch(self.name, self._compiled_forward, self.dtypes, arrays, options, check_indices)

    def bp(self, *arrays: Any, check_indices: bool = False, **options: Any) -> Any:
        """Run the rule on the op's arrays and, last, the upstream gradient."""
        name = f"{self.name}_bp"
        return self._dispatch(name, self._compiled_backward, validate.FLOAT, arrays, options, check_indices)

    def _dispatch(
        self, name: str, compiled: Any, dtypes: validate.Dtypes, given: Sequence[Any], options: Any, check: bool
    ) -> Any:
        """The part of a call that runs every time. Whatever depends only on the signature waits for `compiled`."""
        arrays = list(given)
        for i, x in enumerate(given):
            if i == self._index:
                arrays[i] = validate.as_indices(name, self.arguments[i], x)
            elif not (isinstance(x, Array) and x.dtype in dtypes.members):
                arrays[i] = validate.as_array(name, (*self.arguments, "grad")[i], x, dtypes)
        static = tuple(options.items())
        if not validate.PLAIN_OPTIONS.issuperset(map(type, options.values())):
            static = tuple((key, validate.as_static(name, key, value)) for key, value in static)
        if (index := self._index) is not None:
            if check or validate.is_checking():
                bounds = self.plan(name, *arrays[: len(self.arguments)], **dict(static)).bounds
                validate.check_indices(name, self.arguments[index], arrays[index], bounds)
            arrays[index] = validate.narrow_indices(arrays[index])
        if not tracing.is_recording():
            return compiled(static, *arrays)
        inline = tracing.must_inline(arrays)
        with tracing.paused():
            result = compiled.__wrapped__(static, *map(jnp.asarray, arrays)) if inline else compiled(static, *arrays)
        tracing.record(name, arrays, result)
        return result

    def _forward(self, options: Options, *arrays: Array) -> Array:
        plan = self.plan(self.name, *arrays, **dict(options))

        def run(*arrays: Array) -> Array:
            if self.rule is None:
                return self._run_kernel(plan, *arrays)
            first = arrays[self._values[0]]
            # Integer updates of a float array have no gradient of their own, but the rule returns one.
            arrays = tuple(
                x.astype(wide_dtype(first.dtype)) if i in self._values and not is_float(x) else x
                for i, x in enumerate(arrays)
            )
            return self._differentiable(plan)(*arrays).astype(first.dtype)

        return partitioned(run, arrays, lambda mesh: sharding_for(mesh, plan.mesh_axes, plan.shape))

    def _backward(self, options: Options, *arrays_and_grad: Array) -> Any:
        name, (*arrays, grad) = f"{self.name}_bp", arrays_and_grad
        plan = self.plan(name, *arrays, **dict(options))
        if grad.shape != plan.kernel_shape:
            validate.check_shape(name, "grad", grad, plan.shape, f"that of the result of {self.name}")

        def run(*operands: Array) -> tuple[Array, ...]:
            operands = tuple(vary_like(x, *operands) for x in operands)
            out = {"out": self._differentiable(plan)(*operands[:-1])} if self.uses_output else {}
            gradients = self._run_rule(plan, *operands, **out)
            return tuple(g.astype(arrays[i].dtype) for g, i in zip(gradients, self._values, strict=True))

        def shardings(mesh: Any) -> tuple[NamedSharding, ...]:
            return tuple(sharding_for(mesh, mesh_axes(arrays[i]), arrays[i].shape) for i in self._values)

        gradients = partitioned(run, arrays_and_grad, shardings)
        return gradients if len(gradients) > 1 else gradients[0]

    def _differentiable(self, plan: Plan) -> Callable[..., Array]:
        kernel = partial(self._run_kernel, plan)
        rule = tracing.recorded(f"{self.name}_bp", partial(self._run_rule, plan))
        return differentiable(kernel, rule, uses_inputs=self.uses_inputs, uses_output=self.uses_output)

    def _run_kernel(self, plan: Plan, *arrays: Array) -> Array:
        operands = self._operands(plan, arrays, wide=not self.only_moves)
        return self.kernel(*operands, **plan.options).reshape(plan.shape)

    def _run_rule(self, plan: Plan, *arrays: Any, **out: Array) -> tuple[Array, ...]:
        assert self.rule is not None
        *operands, grad = self._operands(plan, arrays, wide=True)
        grad = grad if plan.kernel_shape is None else grad.reshape(plan.kernel_shape)
        gradients = self.rule(*operands, grad, **out, **plan.options)
        return gradients if isinstance(gradients, tuple) else (gradients,)

    def _operands(self, plan: Plan, arrays: Sequence[Any], *, wide: bool) -> list[Any]:
        """The arrays as kernels and rules take them: values in one dtype, and indices in the plan's shape."""
        operands = list(arrays)
        for i, x in enumerate(arrays):
            if i == self._index:
                operands[i] = x if plan.index_shape is None else x.reshape(plan.index_shape)
            elif isinstance(x, Array):
                dtype = arrays[self._values[0]].dtype
                operands[i] = x.astype(wide_dtype(dtype) if wide else dtype)
        return operands


def _jit(name: str, method: Callable[..., Any]) -> Any:
    """Compile `method` under the op's name, which is what jaxprs and profiles then show."""

    def function(options: Options, *arrays: Array) -> Any:
        return method(options, *arrays)

    function.__name__ = function.__qualname__ = name
    return jax.jit(function, static_argnums=0)
