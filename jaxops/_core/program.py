"""What one call of an op traces: its method on its arrays, converted, sharded and differentiated as planned."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding

from jaxops._core import sharding, validate
from jaxops._core.autodiff import Joined, Optionals, mapped_by, weakened, with_derivatives_of
from jaxops._core.dtypes import is_float, wide_dtype
from jaxops._core.plan import Method, Output, Plan, Tree
from jaxops._core.roles import Captured, Labels, Role, Values
from jaxops._core.sealed import Flat


class Program:
    """Kernels and rules see an op's arrays as trees, and autodiff and sharding as flat lists. This translates.

    JAX keeps the rules after their trace has ended, so this holds only the types of the arrays: a tracer would leak.
    """

    def __init__(self, name: str, roles: Mapping[str, Role], method: Method, plan: Plan, arrays: Sequence[Tree]):
        self.name, self.roles, self.method, self.plan = name, roles, plan.method or method, plan
        leaves, self.inputs_tree = jax.tree.flatten(list(arrays))
        self.types = [jax.typeof(x) for x in leaves]
        self.owners = [owner for owner, x in zip(roles, arrays, strict=True) for _ in jax.tree.leaves(x)]
        self.values = [i for i, owner in enumerate(self.owners) if _are_values(roles[owner], leaves[i])]
        first = leaves[self.values[0]].dtype if self.values else np.float32
        self.dtype = np.dtype(first if plan.dtype is None else plan.dtype)
        self.outputs, self.outputs_tree = jax.tree.flatten(plan.outputs)
        self.dtypes = [jax.dtypes.canonicalize_dtype(self.dtype if o.dtype is None else o.dtype) for o in self.outputs]

    def forward(self, arrays: Sequence[Tree], again: Callable[..., Array]) -> Tree:
        """`again(*arrays)` calls the op on a larger batch."""
        for output in self.outputs:
            validate.check_size(self.name, "the result", output.shape)

        def finish(x: Array, output: Output, dtype: np.dtype) -> Array:
            return (sharding.shared_by(self.plan.axis_name, x) if output.shared else x).astype(dtype)

        def run(*leaves: Array) -> list[Array]:
            inputs = self._alike(leaves)
            return list(map(finish, self._joined(inputs).forward(inputs), self.outputs, self.dtypes))

        def whole(*leaves: Array) -> Sequence[Array]:
            return self._on_mesh(run, leaves, self.outputs)

        leaves = jax.tree.leaves(arrays)
        if self.plan.batch is None:
            results = whole(*leaves)
        else:
            results = mapped_by(partial(self._as_batch, again), self.name, whole, leaves, self._linear())
        if self.values and all(self.types[i].weak_type for i in self.values):
            results = [weakened(x) if output.weak else x for x, output in zip(results, self.outputs, strict=True)]
        return jax.tree.unflatten(self.outputs_tree, results)

    def _as_batch(
        self, again: Callable[..., Array], leaves: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple[list[Array], list[int | None]] | None:
        batch = self.plan.batch
        assert batch is not None
        free, required = {*batch.broadcast, *batch.repeated}, {*batch.inputs} & {*self.owners}
        if {owner for owner, axis in zip(self.owners, axes, strict=True) if axis is not None} - free != required:
            return None
        size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)

        def joined(x: Array, axis: int | None, owner: str) -> Array:
            if axis is None and owner not in batch.repeated:
                return x
            x = lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
            return x.reshape(size, *self.plan.shapes.get(owner, x.shape[1:])) if owner in free else x

        results = jax.tree.leaves(again(*jax.tree.unflatten(self.inputs_tree, map(joined, leaves, axes, self.owners))))
        return [x.astype(x.dtype) for x in results], [batch.axis] * len(results)

    def _linear(self) -> list[bool]:
        names = self.roles if self.method.linear is True else self.method.linear or ()
        return [is_float(x) and owner in names for x, owner in zip(self.types, self.owners, strict=True)]

    def backward(self, arrays: Sequence[Tree], grad: Tree) -> Tree:
        """The gradient of the one `Values`, or a tuple with one for each."""
        operands, tree = jax.tree.flatten((jax.tree.leaves(arrays), self._upstream(grad)))

        def run(*operands: Array) -> list[Array]:
            leaves, grads = jax.tree.unflatten(tree, self._alike(operands))
            return jax.tree.leaves(self._joined(leaves).backward(leaves, grads))

        results = self._on_mesh(run, operands, [Output.like(operands[i]) for i in self.values])
        by_leaf = dict(zip(self.values, results, strict=True))
        by_array = jax.tree.unflatten(self.inputs_tree, map(by_leaf.get, range(len(self.types))))
        pairs = zip(by_array, self.roles.values(), strict=True)
        gradients = tuple(x for x, role in pairs if isinstance(role, Values) and not isinstance(role, Captured))
        return gradients if len(gradients) > 1 else gradients[0]

    def _upstream(self, grad: Tree) -> Optionals:
        """A gradient, or None, for each output. `grad` is a tree like the outputs, or like the first of them."""
        op, pairs = f"{self.name}_bp", zip(self.outputs, self.dtypes, strict=True)
        floats = [jax.dtypes.issubdtype(dtype, np.floating) and not output.discrete for output, dtype in pairs]
        grads: list[Array | None] | None
        first = self.plan.outputs[0] if isinstance(self.plan.outputs, tuple) else self.plan.outputs
        if isinstance(grad, Array) and (isinstance(first, Output) or first is self.plan.outputs):
            grads = [grad if i == floats.index(True) else None for i in range(len(floats))]
        else:
            grads = _matched(self.plan.outputs, grad) or _matched(first, grad)
            if grads is None:
                got = jax.tree.structure(grad)
                raise ValueError(f"{op}: grad must be one array or have the structure {self.outputs_tree}, got {got}")
            grads += [None] * (len(floats) - len(grads))
        for x, output in zip(grads, self.outputs, strict=True):
            if x is not None and x.shape != output.kernel_shape:
                validate.check_shape(op, "grad", x, output.shape, f"that of the result of {self.name}")
        return grads

    def _on_mesh(self, function: Flat, arrays: Sequence[Array], outputs: Sequence[Output]) -> Sequence[Array]:
        def shardings(mesh: AbstractMesh) -> list[NamedSharding]:
            return [sharding.sharding_for(mesh, () if self.plan.replicated else o.mesh_axes, o.shape) for o in outputs]

        if self.plan.verbatim:
            return function(*arrays)
        return sharding.partitioned(
            sharding.replicated(function) if self.plan.replicated else function, arrays, shardings
        )

    def _alike(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays with strong types, all varying along the same named axes."""
        arrays = [x.astype(x.dtype) if jax.typeof(x).weak_type else x for x in arrays]
        if self.plan.axis_name is not None:
            arrays = [sharding.member_of(self.plan.axis_name, x) if is_float(x) else x for x in arrays]
        kept = [i for i, owner in enumerate(self.owners) if owner in self.plan.verbatim]
        vary = sharding.varying_like(arrays)
        return [x if i in kept else vary(x) for i, x in enumerate(arrays)]

    def _joined(self, leaves: Sequence[Array]) -> Joined:
        method, options, wide = self.method, self.plan.options, self.method.precision != "own"
        saved_trees = []  # known once the kernel is traced, which is before a rule that reads residuals is

        def kernel(*leaves: Array) -> list[Array]:
            def run(kernel: Callable[..., Tree]) -> Tree:
                return kernel(*self._arrays(leaves, wide=method.precision == "wide"), **options)

            result = _by_platform(run, method.kernel, {key: fast.kernel for key, fast in method.fast.items()})
            out, saved = result if method.residuals else (result, None)
            saved_trees.append(jax.tree.structure(saved))
            shaped = (x.reshape(o.shape) for x, o in zip(jax.tree.leaves(out), self.outputs, strict=True))
            return [*shaped, *jax.tree.leaves(saved)]

        def residuals(*leaves: Array) -> list[Array]:
            assert method.residuals is not None
            return jax.tree.leaves(method.residuals(*self._arrays(leaves, wide=method.precision == "wide"), **options))

        def extras(results: Optionals) -> dict[str, Tree]:
            count = len(self.outputs)
            out = {"out": self._as_outputs(results[:count], wide=False)} if method.uses_output else {}
            return out | ({"saved": jax.tree.unflatten(saved_trees[-1], results[count:])} if method.residuals else {})

        def rule(leaves: Sequence[Array | ShapedArray], results: Optionals, grads: Optionals) -> Optionals:
            return self._run_rule(self._arrays(leaves, wide=wide), self._as_outputs(grads, wide=wide), extras(results))

        def tangent(leaves: Sequence[Array | ShapedArray], results: Optionals, tangents: Optionals) -> Optionals:
            assert method.tangent is not None
            pairs = zip(self._arrays(tangents, wide=wide), self.roles.values(), strict=True)
            moved = tuple(x for x, role in pairs if isinstance(role, Values))
            arrays, directions = self._arrays(leaves, wide=wide), moved if len(moved) > 1 else moved[0]
            found = method.tangent(*arrays, directions, **extras(results), **options)
            slopes = jax.tree.leaves(found, is_leaf=lambda x: x is None)
            return [None if x is None else x.reshape(o.shape) for x, o in zip(slopes, self.outputs, strict=True)]

        return Joined(
            self.name,
            [jax.typeof(x) for x in leaves],
            kernel,
            rule if method.rule else None,
            tangent if method.tangent else None,
            residuals if method.residuals else None,
            outputs=len(self.outputs),
            kept=[not is_float(x) or (method.uses_inputs and method.linear is not True) for x in leaves],
            linear=self._linear(),
            uses_outputs=method.uses_output,
            exposed=bool(method.fast),
        )

    def _run_rule(self, arrays: list[Tree], grad: Tree, extras: Mapping[str, Tree]) -> Optionals:
        """A gradient, or None, for each leaf."""
        method = self.method
        operands, tree = jax.tree.flatten((arrays, grad, extras))
        types = {i: x for i, x in enumerate(operands) if isinstance(x, ShapedArray)}

        def run(rule: Callable[..., Tree] | None, operands: Optionals) -> Optionals:
            assert rule is not None
            arrays, grad, extras = jax.tree.unflatten(tree, (types.get(i, x) for i, x in enumerate(operands)))
            result = rule(*arrays, grad, **extras, **self.plan.options)
            several = sum(isinstance(role, Values) for role in self.roles.values()) > 1
            given, gradients = iter(result if several else (result,)), list[Array | None]()
            for x, role in zip(arrays, self.roles.values(), strict=True):
                gradient, count = next(given) if isinstance(role, Values) else None, len(jax.tree.leaves(x))
                gradients += jax.tree.leaves(gradient) if count and gradient is not None else [None] * count
            pairs = zip(gradients, self.types, strict=True)
            return [g.reshape(x.shape).astype(x.dtype) if g is not None and is_float(x) else None for g, x in pairs]

        def fastest(operands: Optionals) -> Optionals:
            rules = {platform: fast.rule for platform, fast in method.fast.items()}
            return _by_platform(partial(run, operands=operands), method.rule, rules)

        plain = partial(run, method.rule)
        function = with_derivatives_of(plain, fastest) if method.fast else plain
        return function([None if i in types else x for i, x in enumerate(operands)])

    def _arrays(self, leaves: Sequence[Array | ShapedArray | None], *, wide: bool) -> list[Tree]:
        """The arrays as kernels and rules take them: in the plan's shapes and, if `wide`, the values in one dtype."""

        def prepared(i: int, x: Array | ShapedArray | None) -> Array | ShapedArray | None:
            if x is None or isinstance(x, ShapedArray):
                return x
            x = x.reshape(self.plan.shapes.get(self.owners[i], x.shape))
            return x.astype(wide_dtype(self.dtype)) if wide and i in self.values else x

        return jax.tree.unflatten(self.inputs_tree, [prepared(i, x) for i, x in enumerate(leaves)])

    def _as_outputs(self, leaves: Optionals, *, wide: bool) -> Tree:
        def prepared(x: Array, output: Output) -> Array:
            x = x.reshape(output.shape if output.kernel_shape is None else output.kernel_shape)
            return x.astype(wide_dtype(self.dtype)) if wide else x

        shaped = (None if x is None else prepared(x, output) for x, output in zip(leaves, self.outputs, strict=True))
        return jax.tree.unflatten(self.outputs_tree, shaped)


def _matched(outputs: Tree, grad: Tree) -> list[Array | None] | None:
    """The leaves of `grad`, each an array or None, if it has the structure of `outputs`."""
    leaves: list[Array | None] = []
    try:
        jax.tree.map(lambda _, x: leaves.append(x), outputs, grad)
    except ValueError:
        return None
    return leaves if all(x is None or isinstance(x, Array) for x in leaves) else None


def _are_values(role: Role, x: Array) -> bool:
    return is_float(x) if isinstance(role, Labels) else isinstance(role, Values)


def _by_platform(
    run: Callable[..., Tree], plain: Callable[..., Tree] | None, fast: Mapping[str, Callable[..., Tree] | None]
) -> Tree:
    branches = {platform: partial(run, function) for platform, function in fast.items() if function}
    return lax.platform_dependent(default=partial(run, plain), **branches) if branches else run(plain)
