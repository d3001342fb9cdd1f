"""How the arrays of a call are shaped: for the caller, for the kernel, and under a vmap."""

import dataclasses
import enum
from typing import NamedTuple, Self

from jax import Array
from jax.typing import DTypeLike

from jaxops._core.convert import Tree
from jaxops._core.sharding import MeshAxes, mesh_axes


@dataclasses.dataclass(frozen=True)
class Reshaped:
    """An array that the kernel and the rule take in another shape, or None if the array is.

    The method reshapes it, where no sharding rule of JAX can refuse that, and gives the gradient its shape back.
    """

    array: Array | None
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DTypeLike | None:
        return None if self.array is None else self.array.dtype


@dataclasses.dataclass(frozen=True)
class Output:
    """One result of a method.

    Attributes:
        mesh_axes: How it is sharded under an explicit mesh; not at all by default.
        dtype: By default, that of the first array that has a gradient. The kernel may give a wider one.
        kernel_shape: The shape in which the kernel gives it and the rule takes its gradient, if not `shape`.
        weak: Whether it is weakly typed when all the values are, as the result of `jnp.tile` is and a sum is not.
        shared: Whether it is the same for all the members of the named axis in the option `axis_name`.
        discrete: Whether it has no gradient, as a position or a sign has not.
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


class Joins(enum.Enum):
    """What a vmap must do with an array for its members to run as one call."""

    FIXED = "It is not mapped."
    MAPPED = "It is mapped."
    BROADCAST = "It is mapped, or else takes an axis of size 1."
    REPEATED = "It is mapped, or else is repeated for each member."


class Batch(NamedTuple):
    """How a kernel takes the members of a vmap as one more leading axis.

    Otherwise the rule would give each member its own gradient of a fixed array, such as a table, only for JAX to add
    them up.

    Attributes:
        arrays: A `Joins` for each array, in a tree like that of `in_axes`.
        axis: Where the results have the new axis.
        merges: Whether the kernel has just one batch axis, which then takes in the new one.
    """

    arrays: Tree
    axis: int = 0
    merges: bool = False

    def for_kernel(self, shape: tuple[int, ...], size: int, axis: int = 0) -> tuple[int, ...]:
        return (size * shape[0], *shape[1:]) if self.merges else _inserted(shape, axis, size)

    def of_output(self, output: Output, mapped: Array) -> Output:
        """`output` with the first axis of `mapped`."""
        size, own = mapped.shape[0], output.shape if output.kernel_shape is None else output.kernel_shape
        return dataclasses.replace(
            output,
            shape=_inserted(output.shape, self.axis, size),
            mesh_axes=_inserted(output.mesh_axes or (None,) * len(output.shape), self.axis, mesh_axes(mapped)[0]),
            kernel_shape=self.for_kernel(own, size, self.axis),
        )


def _inserted(entries: tuple, position: int, entry: object) -> tuple:
    return (*entries[:position], entry, *entries[position:])
