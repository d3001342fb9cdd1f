"""A method: a kernel with its explicit rule. The body of an op calls one or more of them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Self

from jaxops._core import frame
from jaxops._core.convert import Tree
from jaxops._core.program import Program, taken_apart
from jaxops._core.shapes import Batch


@dataclasses.dataclass(frozen=True)
class Method:
    """A kernel and its rule. Both take the arrays of a call by position, and its options by keyword.

    Attributes:
        kernel: `kernel(*arrays)` gives the outputs or, if there are `residuals`, the pair of both.
        rule: `rule(*arrays, grad)` gives the gradient of the one array in `argnums`, or a tuple with one for each.
            `grad` is a tree like the outputs. There and in the result None is a zero. A gradient may have any shape
            with the elements of its input in their order. The rule is linear in `grad`, and JAX must be able
            to differentiate it. Without a rule, JAX differentiates the kernel.
        argnums: The positions of the values: the arrays, or trees of arrays, that have gradients if they are floats.
        tangent: `tangent(*arrays, directions)` gives the tangents of the outputs, and takes all else as the rule does.
            `directions` is like the rule's result. It is the rule's transpose, for where JAX's would be slow.
        residuals: `residuals(*arrays)` gives what the kernel saves for the rule, which takes it as `saved=`. They are
            only a cache: a higher derivative differentiates this function. For an `Implementation`, True is enough.
        uses_inputs: False if the rule needs only the shapes of the floats. It then receives their types.
        uses_output: True if the rule takes the outputs as `out=`.
        selective: True if the rule takes `wanted=`, a tuple like the arrays that says whose gradients are asked for.
            XLA drops any other from straight code, but not from a loop within a loop.
        linear: True if the kernel is linear in all its floats together, so that none of them is kept; or the positions
            of those in which it is linear one at a time. `jax.linear_transpose` then runs the rule.
        precision: With "wide", the kernel and the rule receive the values in the dtype of the first output, and that as
            float32 if it is half precision. With "wide rule" only the rule does, and with "own" neither.
        batch: How a vmap joins the kernel's own batch, if it can.
        implementations: Other methods for the same function. The first for the platform runs in its place.
        by_shard: Whether the kernel and the rules call `shards.by_shard`. They then take `mesh_axes=`, which lists
            those of each array under an explicit mesh, and is otherwise None.
        replicated: Whether there is no axis to shard by, so that every device of a mesh does all the work.
        verbatim: The positions of the arrays that a trace of the caller's code takes, and whose types must stay as they
            are. The kernel and the rule then meet JAX's own sharding rules under an explicit mesh.
    """

    kernel: Callable[..., Tree]
    rule: Callable[..., Tree] | None = None
    _: dataclasses.KW_ONLY
    argnums: tuple[int, ...] = (0,)
    tangent: Callable[..., Tree] | None = None
    residuals: Callable[..., Tree] | bool = False
    uses_inputs: bool = True
    uses_output: bool = False
    selective: bool = False
    linear: bool | tuple[int, ...] = False
    precision: Literal["wide", "wide rule", "own"] = "wide"
    batch: Batch | None = None
    implementations: tuple["Implementation", ...] = ()
    by_shard: bool = False
    replicated: bool = False
    verbatim: tuple[int, ...] = ()

    def __call__(self, *arrays: Tree, out: Tree, **options: object) -> Tree:
        """Give a result for each `Output` in the tree `out`. An array may be None, or `Reshaped`."""
        caller, (leaves, shapes, tree) = frame.current(), taken_apart(arrays)
        program = Program(caller.name, self, tree, leaves, shapes, out, options)
        caller.has_rule |= self.rule is not None
        if caller.held is None:
            return program.forward(leaves)
        caller.held.append((program, leaves, zeros := program.zeros()))
        return zeros

    def given(self, **options: object) -> Self:
        """The same method with some of its options fixed."""
        parts = {key: getattr(self, key) for key in ("kernel", "rule", "tangent", "residuals")}
        return self.but(**{key: partial(part, **options) for key, part in parts.items() if callable(part)})

    def but(self, **changes: Tree) -> Self:
        return dataclasses.replace(self, **changes)


class Implementation(NamedTuple):
    """A whole method, with its own kernel, rule and residuals, for the calls that one platform runs faster.

    Nothing in it is differentiated: forward mode and higher derivatives come from the method that it stands in for.

    Attributes:
        platform: That for which the program is compiled, such as "cuda".
        asked_as: The name by which the caller chose it. A vmap that it cannot join is then an error, and otherwise
            takes the plain method. An exported program always does.
    """

    platform: str
    method: Method
    asked_as: str | None = None
