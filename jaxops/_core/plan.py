"""The parts of an op's declaration: how it computes, and what it makes of one call."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from jax import Array
from jax.typing import DTypeLike

from jaxops._core.checking import Bounds
from jaxops._core.sharding import MeshAxes, mesh_axes

# Arrays, perhaps in tuples or other containers, where None is an array that is absent.
Tree = Any


class Fast(NamedTuple):
    """A kernel, a rule or both for one platform, with the arguments and results of the plain ones.

    Nothing here is differentiated: forward mode and higher derivatives come from the plain rule.
    """

    kernel: Callable[..., Tree] | None = None
    rule: Callable[..., Tree] | None = None


@dataclasses.dataclass(frozen=True)
class Method:
    """A kernel and its rule. Both take the op's arrays in the declared order, and the plan's options by keyword.

    Attributes:
        kernel: `kernel(*arrays)` gives the outputs or, if there are `residuals`, the pair of both.
        rule: `rule(*arrays, grad)` gives the gradient of the one `Values`, or a tuple with one for each. `grad` is a
            tree like the outputs. There and in the result None is a zero. A gradient may have any shape
            with the elements of its input in their order. The rule is linear in `grad`, and JAX must be able
            to differentiate it. None if the op has no gradient.
        tangent: `tangent(*arrays, directions)` gives the tangents of the outputs, and takes all else as the rule does.
            `directions` is like the rule's result. It is the rule's transpose, for where JAX's would be slow.
        residuals: `residuals(*arrays)` gives what the kernel saves for the rule, which takes it as `saved=`. They are
            only a cache: a higher derivative differentiates this function.
        uses_inputs: False if the rule needs only the shapes of the floats. It then receives their types.
        uses_output: True if the rule takes the outputs as `out=`.
        linear: True if the op is linear in all its floats together, so that it keeps none of them; or the names of
            those in which it is linear one at a time. `jax.linear_transpose` then runs the rule.
        precision: With "wide", the kernel and the rule receive all `Values` in the dtype of the first, and that as
            float32 if it is half precision. With "wide rule" only the rule does, and with "own" neither.
        fast: Replacements by the name of a platform, such as "cuda".
    """

    kernel: Callable[..., Tree]
    rule: Callable[..., Tree] | None = None
    _: dataclasses.KW_ONLY
    tangent: Callable[..., Tree] | None = None
    residuals: Callable[..., Tree] | None = None
    uses_inputs: bool = True
    uses_output: bool = False
    linear: bool | tuple[str, ...] = False
    precision: Literal["wide", "wide rule", "own"] = "wide"
    fast: Mapping[str, Fast] = dataclasses.field(default_factory=dict)

    def given(self, **options: object) -> Self:
        """The same method with some of its options fixed."""
        rule, tangent, residuals = (f and partial(f, **options) for f in (self.rule, self.tangent, self.residuals))
        kernel = partial(self.kernel, **options)
        return dataclasses.replace(self, kernel=kernel, rule=rule, tangent=tangent, residuals=residuals)


@dataclasses.dataclass(frozen=True)
class Output:
    """One result of a call.

    Attributes:
        mesh_axes: How it is sharded under an explicit mesh; not at all by default.
        dtype: By default, that of the first `Values`. The kernel may give a wider one.
        kernel_shape: The shape in which the kernel gives it and the rule takes its gradient, if not `shape`.
        weak: Whether it is weakly typed when all the `Values` are, as the result of `jnp.tile` is and a sum is not.
        shared: Whether it is the same for all the members of the plan's named axis.
        discrete: Whether it is a float without a gradient, such as a sign. A lone `grad` is that of another output.
    """

    shape: tuple[int, ...]
    mesh_axes: MeshAxes = ()
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    kernel_shape: tuple[int, ...] | None = None
    weak: bool = False
    shared: bool = False
    discrete: bool = False

    @classmethod
    def like(cls, x: Array, *, weak: bool = False) -> Self:
        return cls(x.shape, mesh_axes(x), dtype=x.dtype, weak=weak)


class Batch(NamedTuple):
    """The arrays of an op that may all take one more leading axis, while the others stay as they are.

    A vmap of just those becomes one larger call. Otherwise the rule would give each member its own gradient of the
    others, such as a table or a kernel, only for JAX to add them up.

    Attributes:
        axis: Where the results have the new axis.
        options: What the plan of the larger call takes beside the op's options.
        broadcast: Further arrays that may be mapped or not, since they broadcast. They take the axis before the shape
            that the plan gives them.
        repeated: The same for small arrays that do not broadcast. One that is not mapped is repeated for each member.
    """

    inputs: tuple[str, ...]
    axis: int = 0
    options: tuple[tuple[str, Hashable], ...] = ()
    broadcast: tuple[str, ...] = ()
    repeated: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a family makes of one call, from its shapes, dtypes and options alone.

    Attributes:
        outputs: An `Output`, or a pytree of them.
        options: The normalised options, for the kernel and the rule.
        bounds: For each `Index` by name, its limit, or one limit for each entry along its last axis.
        shapes: For an array by name, the shape in which the kernel takes it, if not its own.
        dtype: That in which the `Values` are taken, and so that of the outputs, if not that of the first.
        method: The method for this call, if not the declared one.
        batch: How a vmap joins the op's own batch, if it can.
        axis_name: The named axis, of a vmap or a `shard_map`, along which the kernel and the rule communicate.
        replicated: Whether there is no axis to shard by, so that every device of a mesh does all the work.
        verbatim: The arrays that a trace of the caller's code takes, and whose types must stay as they are. The kernel
            and the rule then meet JAX's own sharding rules under an explicit mesh.
    """

    outputs: Tree
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    bounds: Mapping[str, Bounds] = dataclasses.field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    dtype: DTypeLike | None = None
    method: Method | None = None
    batch: Batch | None = None
    axis_name: Hashable | None = None
    replicated: bool = False
    verbatim: tuple[str, ...] = ()

    def with_options(self, **options: object) -> Self:
        return dataclasses.replace(self, options={**self.options, **options})
