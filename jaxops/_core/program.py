"""What one call of a method traces: its kernel or its rule on its arrays, converted, sharded and differentiated."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from jaxops._core import check, sharding
from jaxops._core.autodiff import Joined, Optionals, mapped_by, present_settings, weakened
from jaxops._core.convert import Tree
from jaxops._core.dtypes import is_float, wide_dtype
from jaxops._core.sealed import Flat
from jaxops._core.shapes import Joins, Output, Reshaped

if TYPE_CHECKING:
    from jaxops._core.method import Method

# The inputs as a rule takes them: one that was not kept is just its type.
Kept = Sequence[Array | ShapedArray]


def taken_apart(arrays: Sequence[Tree]) -> tuple[list[Array], list[tuple[int, ...]], PyTreeDef]:
    """The leaves of a method's arrays, the shapes in which the kernel takes them, and their structure."""
    present = jax.tree.map(lambda x: None if isinstance(x, Reshaped) and x.array is None else x, tuple(arrays))
    given, tree = jax.tree.flatten(present)
    leaves = jax.tree.leaves([x.array if isinstance(x, Reshaped) else x for x in given])
    return leaves, [x.shape for x in given], tree


class Program:
    """Kernels and rules see the arrays as trees, and autodiff and sharding as flat lists. This translates.

    JAX keeps the rules after their trace has ended, so this holds only the types of the arrays: a tracer would leak.
    """

    def __init__(
        self,
        name: str,
        method: "Method",
        tree: PyTreeDef,
        leaves: Sequence[Array],
        shapes: Sequence[tuple[int, ...]],
        out: Tree,
        options: Mapping[str, Any],
    ) -> None:
        self.name, self.method, self.tree, self.shapes, self.out, self.options = (
            name,
            method,
            tree,
            shapes,
            out,
            options,
        )
        self.types = [jax.typeof(x) for x in leaves]
        self.paths = [path for path, _ in jax.tree.leaves_with_path(jax.tree.unflatten(tree, self.types))]
        self.positions = [path[0].idx for path in self.paths]
        self.values = {i for i, position in enumerate(self.positions) if position in method.argnums}
        self.outputs, self.out_tree = jax.tree.flatten(out)
        given = next((output.dtype for output in self.outputs if not output.discrete), None)
        first = leaves[min(self.values)].dtype if self.values else np.float32
        self.dtype = np.dtype(first if given is None else given)
        self.dtypes = [jax.dtypes.canonicalize_dtype(self.dtype if o.dtype is None else o.dtype) for o in self.outputs]
        linear = self.positions if method.linear is True else method.linear or ()
        self.linear = [is_float(x) and at in linear for x, at in zip(self.types, self.positions, strict=True)]
        mesh = sharding.mesh_of(self.types)
        known = method.by_shard and mesh.explicit_axes and not mesh.auto_axes
        self.mesh_axes = list(map(sharding.mesh_axes, leaves)) if known else None

    def forward(self, leaves: Sequence[Array]) -> Tree:
        for output in self.outputs:
            check.fits("the result", output.shape)
        function = self._on_mesh(self._results, leaves, self.outputs)
        if self.method.batch is None:
            results = function(*leaves)
        else:
            results = mapped_by(present_settings()(self._as_batch), self.name, function, leaves, self.linear)
        if not self.method.uses_output:  # or it has its name already, as a residual, and would be saved twice
            results = [checkpoint_name(x, self.name) for x in results]
        if self.values and all(self.types[i].weak_type for i in self.values):
            results = [weakened(x) if output.weak else x for x, output in zip(results, self.outputs, strict=True)]
        return jax.tree.unflatten(self.out_tree, results)

    def zeros(self) -> Tree:
        return jax.tree.unflatten(self.out_tree, map(jnp.zeros, (o.shape for o in self.outputs), self.dtypes))

    def backward(self, leaves: Sequence[Array], grads: Optionals) -> Sequence[Array]:
        """The gradient of each float among the leaves, given that of each output, or None."""
        operands, tree = jax.tree.flatten((leaves, grads))

        def run(*operands: Array) -> list[Array]:
            leaves, grads = jax.tree.unflatten(tree, self._alike(operands))
            return jax.tree.leaves(self._by_platform(lambda joined: joined.backward(leaves, grads), leaves))

        return self._on_mesh(run, operands, [Output.like(x) for x in leaves if is_float(x)])(*operands)

    def _results(self, *leaves: Array) -> list[Array]:
        inputs = self._alike(leaves)
        if self.method.implementations:
            return self._by_platform(lambda joined: self._finished(joined.forward(inputs)), inputs)
        return self._finished(self._joined(self.method, inputs).forward(inputs))

    def _finished(self, results: Sequence[Array]) -> list[Array]:
        return [
            (sharding.shared_by(self.options["axis_name"], x) if output.shared else x).astype(dtype)
            for x, output, dtype in zip(results, self.outputs, self.dtypes, strict=True)
        ]

    def _by_platform(self, run: Callable[[Joined], Tree], leaves: Sequence[Array]) -> Tree:
        """Run the implementation for the platform that the program is compiled for, or else the method itself."""
        plain = self._joined(self.method, leaves)
        branches = {
            platform: partial(run, self._joined(method, leaves).standing_in_for(plain))
            for platform, method, _ in reversed(self.method.implementations)
        }
        return lax.platform_dependent(default=partial(run, plain), **branches) if branches else run(plain)

    def _as_batch(
        self, given: Sequence[Array], axes: Sequence[int | None]
    ) -> tuple[list[Array], list[int | None]] | None:
        """A vmap as one larger call, if it maps the right arrays."""
        batch = self.method.batch
        assert batch is not None
        joins = jax.tree.leaves(jax.tree.broadcast(batch.arrays, jax.tree.unflatten(self.tree, given)))
        if any(how is (Joins.MAPPED if axis is None else Joins.FIXED) for how, axis in zip(joins, axes, strict=True)):
            return self._member_by_member(given, axes, joins) if self.method.implementations else None
        leaves = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(given, axes, strict=True)]
        mapped, shapes = leaves[joins.index(Joins.MAPPED)], list(self.shapes)
        for i, (how, axis) in enumerate(zip(joins, axes, strict=True)):
            if axis is None and how is Joins.REPEATED:
                leaves[i] = lax.broadcast(leaves[i], mapped.shape[:1])
            if how is not Joins.FIXED:
                shapes[i] = batch.for_kernel(
                    shapes[i], 1 if axis is None and how is Joins.BROADCAST else mapped.shape[0]
                )
        outputs = [batch.of_output(output, mapped) for output in self.outputs]
        out = jax.tree.unflatten(self.out_tree, outputs)
        results = Program(self.name, self.method, self.tree, leaves, shapes, out, self.options).forward(leaves)
        return [x.astype(x.dtype) for x in jax.tree.leaves(results)], [batch.axis] * len(outputs)

    def _member_by_member(
        self, given: Sequence[Array], axes: Sequence[int | None], joins: Sequence[Joins]
    ) -> tuple[list[Array], list[int | None]]:
        """An ordinary vmap of the plain method. A vendor's kernel would repeat the arrays that the members share."""
        for implementation in self.method.implementations:
            if implementation.asked_as:
                names = [jax.tree_util.keystr(path[-1:], simple=True) for path in self.paths]
                needed = ", ".join(name for name, how in zip(names, joins, strict=True) if how is Joins.MAPPED)
                mapped = ", ".join(name for name, axis in zip(names, axes, strict=True) if axis is not None)
                wanted = f"implementation {implementation.asked_as!r} needs a vmap to map all of {needed}"
                raise ValueError(f"{self.name}: {wanted}, got only {mapped}")
        method = self.method.but(implementations=(), batch=None)

        def member(*leaves: Array) -> list[Array]:
            program = Program(self.name, method, self.tree, leaves, self.shapes, self.out, self.options)
            return jax.tree.leaves(program.forward(leaves))

        return jax.vmap(member, tuple(axes))(*given), [0] * len(self.outputs)

    def _on_mesh(self, function: Flat, arrays: Sequence[Array], outputs: Sequence[Output]) -> Flat:
        if self.method.verbatim:
            return function
        replicated = self.method.replicated
        wanted = [(() if replicated else output.mesh_axes, output.shape) for output in outputs]
        return sharding.partitioned(sharding.replicated(function) if replicated else function, arrays, wanted)

    def _alike(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays with strong types, all varying along the same named axes."""
        arrays = [x.astype(x.dtype) if jax.typeof(x).weak_type else x for x in arrays]
        if (axis_name := self.options.get("axis_name")) is not None:
            arrays = [sharding.member_of(axis_name, x) if is_float(x) else x for x in arrays]
        kept = [i for i, position in enumerate(self.positions) if position in self.method.verbatim]
        vary = sharding.varying_like(arrays)
        return [x if i in kept else vary(x) for i, x in enumerate(arrays)]

    def _joined(self, method: "Method", leaves: Sequence[Array]) -> Joined:
        """`method` on flat lists. The kernel's results are its outputs, followed by its residuals."""
        options = {**self.options, "mesh_axes": self.mesh_axes} if method.by_shard else self.options
        wide, several = method.precision != "own", len(method.argnums) > 1
        saved_trees = []  # known once the kernel is traced, which is before a rule that reads residuals is

        def kernel(*leaves: Array) -> list[Array]:
            result = method.kernel(*self._arrays(leaves, wide=method.precision == "wide"), **options)
            out, saved = result if method.residuals else (result, None)
            saved_trees.append(jax.tree.structure(saved))
            shaped = (x.reshape(o.shape) for x, o in zip(jax.tree.leaves(out), self.outputs, strict=True))
            return list(map(sharding.varying_like(leaves), (*shaped, *jax.tree.leaves(saved))))

        def residuals(*leaves: Array) -> list[Array]:
            assert callable(method.residuals)
            return jax.tree.leaves(method.residuals(*self._arrays(leaves, wide=method.precision == "wide"), **options))

        def apply(
            rule: Callable[..., Tree] | None, leaves: Kept, results: Optionals, operand: Tree, **more: Tree
        ) -> Tree:
            assert rule is not None
            count = len(self.outputs)
            out = {"out": self._as_outputs(results[:count], wide=False)} if method.uses_output else {}
            saved = {"saved": jax.tree.unflatten(saved_trees[-1], results[count:])} if method.residuals else {}
            return rule(*self._arrays(leaves, wide=wide), operand, **out, **saved, **more, **options)

        def rule(leaves: Kept, results: Optionals, grads: Optionals, wanted: Collection[int]) -> Optionals:
            flags = jax.tree.unflatten(self.tree, [i in wanted for i in range(len(leaves))])
            more = {"wanted": flags} if method.selective else {}
            found = apply(method.rule, leaves, results, self._as_outputs(grads, wide=wide), **more)
            by_position = dict(zip(method.argnums, found if several else (found,), strict=True))
            by_path = dict(jax.tree.leaves_with_path(tuple(map(by_position.get, range(max(method.argnums) + 1)))))
            pairs = zip(map(by_path.get, self.paths), self.types, strict=True)
            return [g.reshape(x.shape).astype(x.dtype) if g is not None and is_float(x) else None for g, x in pairs]

        def tangent(leaves: Kept, results: Optionals, tangents: Optionals, _: object) -> Optionals:
            moved = tuple(map(self._arrays(tangents, wide=wide).__getitem__, method.argnums))
            found = apply(method.tangent, leaves, results, moved if several else moved[0])
            slopes = jax.tree.leaves(found, is_leaf=lambda x: x is None)
            return [None if x is None else x.reshape(o.shape) for x, o in zip(slopes, self.outputs, strict=True)]

        return Joined(
            self.name,
            [jax.typeof(x) for x in leaves],
            kernel,
            rule if method.rule else None,
            tangent if method.tangent else None,
            residuals if callable(method.residuals) else None,
            outputs=len(self.outputs),
            kept=[not is_float(x) or (method.uses_inputs and method.linear is not True) for x in leaves],
            linear=self.linear,
            uses_outputs=method.uses_output,
            uses_kernel=method.uses_output or bool(method.residuals),
        )

    def _arrays(self, leaves: Sequence[Array | ShapedArray | None], *, wide: bool) -> Tree:
        """The arrays as kernels and rules take them: in their shapes and, if `wide`, the values in one dtype."""

        def prepared(i: int, x: Array | ShapedArray | None) -> Array | ShapedArray | None:
            if x is None or isinstance(x, ShapedArray):
                return x
            x = x.reshape(self.shapes[i])
            return x.astype(wide_dtype(self.dtype)) if wide and i in self.values else x

        return jax.tree.unflatten(self.tree, [prepared(i, x) for i, x in enumerate(leaves)])

    def _as_outputs(self, leaves: Optionals, *, wide: bool) -> Tree:
        def prepared(x: Array, output: Output) -> Array:
            x = x.reshape(output.shape if output.kernel_shape is None else output.kernel_shape)
            return x.astype(wide_dtype(self.dtype)) if wide else x

        shaped = (None if x is None else prepared(x, output) for x, output in zip(leaves, self.outputs, strict=True))
        return jax.tree.unflatten(self.out_tree, shaped)
