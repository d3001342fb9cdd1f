"""Joins a kernel to its explicit backward rule without giving up any JAX transform.

`jax.custom_vjp` alone refuses forward mode. So the op is a `jax.custom_jvp` whose tangent is one linear primitive: the
transpose of the `custom_vjp`'s pullback. Reverse mode transposes it back and so runs the rule as written; forward mode
evaluates it, so both modes agree at every kink. Where JAX's transpose of a rule would be slow, a tangent rule stands in
for it. The kernel is never differentiated; higher derivatives differentiate the rule.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, zero_from_primal
from jax.extend.core import primitives
from jax.interpreters import ad

from jaxops._core.dtypes import is_float, standard_promotion
from jaxops._core.linear import with_pullback
from jaxops._core.sealed import Flat, Mapped, Sealed, of_only, seal
from jaxops._core.sharding import vary_like

R = TypeVar("R")
Optionals = Sequence[Array | None]
# The inputs and the kernel's results, with None for those that are not kept.
Saved = tuple[Optionals, Optionals]
# Takes the inputs, the kernel's results, an operand in which it is linear, and the positions of the results to give.
Rule = Callable[[Sequence[Array | ShapedArray], Optionals, Optionals, Collection[int]], Optionals]


def present_settings() -> contextlib.ContextDecorator:
    """A decorator for a rule, which JAX traces only after the caller's `with` blocks have ended."""
    return _settings(jax.default_matmul_precision.value)


@contextlib.contextmanager
def _settings(precision: str | None) -> Iterator[None]:
    with standard_promotion(), jax.default_matmul_precision(precision or jax.default_matmul_precision.value):
        yield


@dataclasses.dataclass
class Joined:
    """A kernel and its rule on flat lists of arrays, for one call. It outlives the call's trace, and so holds no array.

    Attributes:
        types: Those of the inputs.
        kernel: Takes the inputs, and gives the outputs followed by the residuals.
        rule: Takes the inputs, the kernel's results and a cotangent for each output; gives a gradient for each input.
            It is linear in the cotangents. None stands for a zero, and for a result that was not kept.
            Without a rule, JAX differentiates the kernel.
        tangent: The transpose of the rule, if it is written out. It takes a tangent for each input in place of the
            cotangents, and gives one for each output.
        residuals: Takes the inputs and gives the residuals, in a form that JAX can differentiate.
        outputs: How many outputs there are.
        kept: For each input, whether the rule reads its values. If not, it receives the type in their place.
        linear: For each input, whether the outputs are linear in it.
        uses_outputs: Whether the rule reads the outputs.
        uses_kernel: Whether it reads those or the residuals.
        plain: The same function in JAX's own operations, if this is a vendor's kernel that stands in for it.
    """

    name: str
    types: Sequence[ShapedArray]
    kernel: Flat
    rule: Rule | None
    tangent: Rule | None
    residuals: Flat | None
    outputs: int
    kept: Sequence[bool]
    linear: Sequence[bool]
    uses_outputs: bool
    uses_kernel: bool
    plain: "Joined | None" = None
    settings: contextlib.ContextDecorator = dataclasses.field(default_factory=present_settings)

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, which the rule differentiates in both modes."""
        kernel = self._kernel
        return _shown((self._differentiable(with_residuals=False) if self.rule else kernel)(*inputs))

    def backward(self, inputs: Sequence[Array], grads: Optionals) -> Optionals:
        """The gradients of the float inputs, given those of the outputs."""
        results = self._differentiable(with_residuals=True)(*inputs) if self.uses_kernel else []
        return self._pull(self._saved(inputs, results), grads, range(len(inputs)))

    def standing_in_for(self, plain: "Joined") -> "Joined":
        """This kernel and rule for values and gradients, and `plain`, the same function, for all other derivatives."""

        def own(saved: Saved, grads: Optionals) -> Optionals:
            assert self.rule is not None
            found = zip(
                self.rule(cast(Sequence[Array], saved[0]), saved[1], grads, range(len(self.types))),
                self.types,
                strict=True,
            )
            return [cast_like(gradient, aval) if is_float(aval) else None for gradient, aval in found]

        def rule(inputs: Sequence[Any], results: Optionals, grads: Optionals, _: object) -> Optionals:
            return with_derivatives_of(lambda saved, grads: plain.backward(saved[0], grads), own)(
                (inputs, results), grads
            )

        def tangent(inputs: Sequence[Any], results: Optionals, directions: Optionals, _: object) -> Optionals:
            return _along(directions, lambda *inputs: plain.forward(inputs), inputs)

        kept = [True] * len(self.types)
        return dataclasses.replace(self, rule=rule, tangent=tangent, residuals=None, kept=kept, plain=plain)

    @functools.cached_property
    def _kernel(self) -> Sealed:
        twin = self._differentiable(with_residuals=True) if self.rule else None
        sealed = seal(self.name, self.kernel, self.types, self.linear, twin)
        if (plain := self.plain) is None:
            return sealed

        def portable(*inputs: Array) -> list[Array]:
            """The portable rule reads no residuals."""
            outputs = map(cast_like, plain.forward(inputs), sealed.types)
            return [*outputs, *map(zeros_of, sealed.types[self.outputs :])]

        return sealed.exported_as(self.settings(portable))

    def _differentiable(self, *, with_residuals: bool) -> Flat:
        """Residuals are left out where no one reads them, so that a first derivative does not differentiate them."""
        end = None if with_residuals else self.outputs

        def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and is_float(t)]
            points, directions = ([side[i] for i in moving] for side in (primals, tangents))
            results, linearized = jax.linearize(of_only(moving, self._reverse_mode(moving), primals), *points)
            slopes = [zero_from_primal(x, symbolic_zeros=True) for x in results]
            floats = [i for i in range(self.outputs) if is_float(results[i])]
            types = tuple(jax.typeof(results[i]) for i in floats)
            pushed = _push(linearized, directions, floats, types, self._kernel)
            for i, slope in zip(floats, pushed, strict=True):
                slopes[i] = slope
            if with_residuals and self.residuals is not None:
                _, moved = jax.jvp(of_only(moving, self.residuals, primals), points, directions)
                slopes[self.outputs :] = (vary_like(t, *primals) if is_float(t) else t for t in moved)
            return results[:end], slopes[:end]

        function = jax.custom_jvp(lambda *inputs: self._kernel(*inputs)[:end])
        function.defjvp(self.settings(jvp), symbolic_zeros=True)
        return function

    def _reverse_mode(self, moving: Collection[int]) -> Flat:
        def forward(*primals: CustomVJPPrimal) -> tuple[Sequence[Array], Saved]:
            inputs = [primal.value for primal in primals]
            results = list(self._differentiable(with_residuals=True)(*inputs))
            first = 0 if self.uses_outputs else self.outputs
            results[first:] = (checkpoint_name(x, self.name) for x in results[first:])
            return results, self._saved(inputs, results)

        def backward(saved: Saved, grads: Sequence[Array]) -> tuple[Array | None, ...]:
            live = [None if isinstance(g, SymbolicZero) else g for g in grads[: self.outputs]]
            return tuple(self._pull(saved, live, moving))

        function = jax.custom_vjp[Sequence[Array]](lambda *inputs: self._kernel(*inputs))
        function.defvjp(forward, backward, symbolic_zeros=True)
        return function

    def _saved(self, inputs: Sequence[Array], results: Sequence[Array]) -> Saved:
        return (
            [x if kept else None for x, kept in zip(inputs, self.kept, strict=True)],
            [x if self.uses_outputs or i >= self.outputs else None for i, x in enumerate(results)],
        )

    def _pull(self, saved: Saved, grads: Optionals, wanted: Collection[int]) -> Optionals:
        floats = {i: aval for i, aval in enumerate(self.types) if is_float(aval) and i in wanted}
        gradients = dict(zip(floats, _shown(self._apply(saved, grads, floats, reverse=True)), strict=True))
        return [gradients.get(i) for i in range(len(self.types))]

    def _apply(
        self, saved: Saved, operand: Optionals, wanted: Mapping[int, ShapedArray], *, reverse: bool
    ) -> list[Array]:
        """Run the rule or else the tangent rule as one equation, for the results that are wanted and in their types."""
        operands, tree = jax.tree.flatten((saved, operand))
        suffix, rule, count = ("bp", self.rule, len(self.types)) if reverse else ("jvp", self.tangent, self.outputs)
        fixed, structure = len(jax.tree.leaves(saved)), jax.tree.structure(saved)
        live = {i: jax.typeof(x) for i, x in enumerate(operand) if x is not None}

        @self.settings
        def run(rule: Rule | None, *operands: Array) -> list[Array]:
            (inputs, results), operand = jax.tree.unflatten(tree, operands)
            inputs = [aval if x is None else x for x, aval in zip(inputs, self.types, strict=True)]
            assert rule is not None
            found = rule(inputs, results, operand, wanted)
            return [cast_like(found[i], aval) for i, aval in wanted.items()]

        def placed(cotangents: Optionals) -> Optionals:
            return list(map(dict(zip(wanted, cotangents, strict=True)).get, range(count)))

        def transpose(given: Sequence[Array], cotangents: Optionals) -> list[Array]:
            return self._apply(jax.tree.unflatten(structure, given), placed(cotangents), live, reverse=not reverse)

        def pullback(operands: Sequence[Array], cotangents: Optionals) -> Optionals:
            (inputs, results), operand = jax.tree.unflatten(tree, operands)
            pair = (operand, placed(cotangents)) if reverse else (placed(cotangents), operand)
            # The results follow from the inputs, whose cotangents therefore take in theirs.
            of_results = [None] * len(jax.tree.leaves(results))
            return [*self._curvature(inputs, *pair), *of_results, *transpose(operands[:fixed], cotangents)]

        linear = [i >= fixed for i in range(len(operands))]
        name, plain = f"{self.name}_{suffix}", self.plain if reverse else None
        sealed = seal(name, lambda *xs: run(rule, *xs), operands, linear)
        if plain is not None:

            def portable(inputs: Sequence[Any], results: Optionals, grads: Optionals, _: object) -> Optionals:
                return plain.backward(inputs, grads)

            sealed = sealed.exported_as(functools.partial(run, portable))
        if self.tangent is None:
            return sealed(*operands)
        twin = with_pullback(sealed, pullback) if all(self.kept) else sealed.twin
        return dataclasses.replace(sealed, twin=twin, transpose=transpose)(*operands)

    def _curvature(self, inputs: Sequence[Array], grads: Optionals, directions: Optionals) -> Optionals:
        """How the gradients change along `directions`.

        A Hessian is symmetric, so that is also the second derivative in reverse mode. JAX would get it by transposing
        the loops that made a tangent rule worth writing.
        """
        return _along(directions, lambda *inputs: self.backward(inputs, grads), inputs)


def _along(directions: Optionals, function: Callable[..., Optionals], inputs: Sequence[Array]) -> Optionals:
    """The tangents of `function`. An input whose direction is None stays still."""
    moving = {i: t for i, t in enumerate(directions) if t is not None}
    return jax.jvp(of_only(list(moving), function, inputs), [inputs[i] for i in moving], list(moving.values()))[1]


def _push(
    linearized: Flat,
    tangents: Sequence[Array],
    outputs: Sequence[int],
    types: tuple[ShapedArray, ...],
    kernel: Sealed,
) -> list[Array]:
    """Apply the linearisation of a `custom_vjp`, which JAX can transpose but not evaluate, for some of its outputs."""
    residuals, tree = jax.tree.flatten(linearized)
    fixed, tangent_types = len(residuals), [jax.typeof(t) for t in tangents]

    def pull(residuals: Sequence[Array], grads: Optionals) -> list[Array]:
        # An output that is left out of the transpose reaches the rule as a symbolic zero.
        live = {i: grad for i, grad in zip(outputs, grads, strict=True) if grad is not None}

        def function(*tangents: Array) -> dict[int, Array]:
            return {i: t for i, t in enumerate(jax.tree.unflatten(tree, residuals)(*tangents)) if i in live}

        return list(jax.linear_transpose(function, *map(ad.zeros_like_aval, tangent_types))(live))

    def push(*operands: Array) -> list[Array]:
        transpose = jax.linear_transpose(functools.partial(pull, operands[:fixed]), list(map(zeros_of, types)))
        return transpose(list(operands[fixed:]))[0]

    linear = (False,) * fixed + (True,) * len(tangents)
    # The rules are not traced yet, so the kernel's effects stand for theirs.
    pushed = Sealed(f"{kernel.name}_jvp", push, types, linear, push, pull, None, kernel.effects)
    return _shown(pushed(*residuals, *tangents))


def mapped_by(
    mapped: Mapped, name: str, function: Flat, operands: Sequence[Array], linear: Sequence[bool]
) -> list[Array]:
    """Call a differentiable `function`, so that a vmap meets `mapped` before it meets the rule."""
    return _shown(dataclasses.replace(seal(name, function, operands, linear), mapped=mapped)(*operands))


def _shown(results: Sequence[Array]) -> list[Array]:
    """Pass sealed results through a primitive that JAX's NaN checks watch, and that XLA removes."""
    return [lax.mul(x, x.dtype.type(1)) if is_float(x) else x for x in results]


def cast_like(gradient: Array | None, aval: ShapedArray) -> Array:
    """Give a gradient the dtype, the varying axes and, under an explicit mesh, the sharding of its primal."""
    if gradient is None:
        return ad.zeros_like_aval(aval)
    gradient = vary_like(gradient.astype(aval.dtype), aval)
    if aval.sharding.mesh.explicit_axes and jax.typeof(gradient).sharding != aval.sharding:
        return jax.sharding.reshard(gradient, aval.sharding)
    return gradient


def zeros_of(aval: ShapedArray) -> Array:
    """Zeros with this type's sharding and varying axes too."""
    return ad.zeros_like_aval(aval)


def weakened(x: Array) -> Array:
    """`x` with the weak type of a Python number, which takes the dtype of the array that it meets."""
    return primitives.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def with_derivatives_of(
    reference: Callable[..., R], function: Callable[..., R], *, own_tangents: bool = False
) -> Callable[..., R]:
    """Return `function` with the derivatives of `reference`, a slower way to write the same function of arrays.

    A rule can then use bit tricks and branches, and still be differentiated exactly to any order. With `own_tangents`,
    forward mode differentiates `function` itself, as it can a loop with a traced number of steps.
    """
    settings = present_settings()

    @settings
    def jvp(primals: tuple[object, ...], tangents: tuple[object, ...]) -> tuple[R, R]:
        (points, tree), directions = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = [i for i, t in enumerate(directions) if not isinstance(t, SymbolicZero)]
        results, count, operands = joined(*primals), len(points), [*points, *(directions[i] for i in moving)]

        def slopes(form: Callable[..., R], *operands: Array) -> list[Array]:
            restricted = of_only(moving, lambda *leaves: form(*jax.tree.unflatten(tree, leaves)), operands[:count])
            return jax.tree.leaves(jax.jvp(restricted, [operands[i] for i in moving], list(operands[count:]))[1])

        run: Flat = functools.partial(slopes, reference)
        if own_tangents:
            linear = [i >= count for i in range(len(operands))]
            run = seal("tangents", functools.partial(slopes, function), operands, linear, twin=settings(run))
        return results, jax.tree.unflatten(jax.tree.structure(results), run(*operands))

    def joined(*operands: object) -> R:
        # JAX skips some work on empty arrays. A vmap may then map the tangent and not the result, which breaks a rule.
        empty = any(0 in jax.typeof(x).shape for x in jax.tree.leaves(operands))
        return reference(*operands) if empty else custom(*operands)

    custom = jax.custom_jvp(function)
    custom.defjvp(jvp, symbolic_zeros=True)
    return joined


# A checkpoint name is the identity, but JAX has no transpose for it. Without one, a linear op would have none either.
ad.primitive_transposes.setdefault(primitives.name_p, lambda cotangent, x, **params: [cotangent])
