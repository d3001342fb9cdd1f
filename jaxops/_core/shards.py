"""Runs a kernel on each device's shard of its arrays, so that it sizes its own tiles and places its own collectives.

Left to the compiler, a loop over a sharded axis would exchange data in every step. Under an explicit mesh the shardings
are known while tracing, and `shard_map` does the job. Under an automatic one only the compiler knows them, and it calls
back through `custom_partitioning`.

The axes of each array are letters, as in `einsum`. An axis of size 1 broadcasts, and "_" is one that is never split.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxops._core import backend, sharding
from jaxops._core.autodiff import present_settings
from jaxops._core.convert import Tree
from jaxops._core.sealed import Flat, Target, at_this_line, calling_back, seal
from jaxops._core.sharding import MeshAxes

Shapes = Sequence[tuple[int, ...]]

# The platforms whose compilers are known to call back.
_CALLING_BACK = {"cpu", "cuda", "rocm"}


class Shard(NamedTuple):
    """Which part of the work a kernel has.

    Attributes:
        layout: For each letter that is split, the names of the mesh axes that split it.
        devices: Those over which the compiler may yet spread the arrays. It is 1 unless the kernel has them whole.
    """

    layout: Mapping[str, tuple[str, ...]] = {}
    devices: int = 1

    def names(self, letters: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for letter in letters for name in self.layout.get(letter, ())))

    def parts(self, letter: str) -> int:
        """Into how many this axis is split."""
        return lax.axis_size(names) if (names := self.names(letter)) else 1

    def part(self, letter: str) -> Array | int:
        """Which of them this device has."""
        return lax.axis_index(names) if (names := self.names(letter)) else 0

    def sum(self, x: Tree, letters: str) -> Tree:
        return lax.psum(x, names) if (names := self.names(letters)) else x


class Axes(NamedTuple):
    """The letters of a kernel's arrays.

    Attributes:
        inputs, outputs: Trees like the arguments and the result, or prefixes of them.
        splits: What the kernel can have in parts. Each is one letter, or several that are split alike. A mesh axis that
            shards anything else moves to the first of them that it divides. If there are none, nothing moves, and the
            kernel only learns whether the program has several devices.
        summed: Whether a result that lacks one of those is a sum over it, as a gradient is.
        firm: Letters that keep their mesh axes even if an earlier array has those elsewhere.
    """

    inputs: Tree
    outputs: Tree
    splits: Sequence[str]
    summed: bool = False
    firm: str = ""


def batch_letters(count: int) -> str:
    """Letters for any number of leading axes. All other axes have lower-case ones."""
    return string.ascii_uppercase[:count]


def by_shard(kernel: Callable[..., Tree], axes: Axes, *arrays: Tree, mesh_axes: Sequence[MeshAxes] | None) -> Tree:
    """Return `kernel(shard, *arrays)`, put together from the result for each `Shard`.

    The kernel has the whole arrays in its own derivatives, in an exported program, inside a `shard_map` over part of a
    mesh, and on an automatic mesh of TPUs or with the older partitioner, GSPMD.

    Args:
        mesh_axes: Under an explicit mesh, those of the first few arrays, which settle how the work is split.
    """
    leaves, tree = jax.tree.flatten(arrays)
    devices = sharding.devices(sharding.mesh_of(leaves))
    if devices == 1 or not all(isinstance(size, int) for x in leaves for size in x.shape):
        return kernel(Shard(devices=devices), *arrays)
    kind, x64, structures = backend.kind(), jax.enable_x64.value, []

    @present_settings()
    def flat(shard: Shard, *leaves: Array) -> list[Array]:
        """It is traced late, even while the program is compiled, and so brings the caller's settings along."""
        with backend.forced(kind), jax.enable_x64(x64):
            results, structure = jax.tree.flatten(kernel(shard, *jax.tree.unflatten(tree, leaves)))
        structures.append(structure)
        return results

    def letters(prefix: Tree, structure: Any) -> list[str]:
        return jax.tree.leaves(jax.tree.broadcast(prefix, jax.tree.unflatten(structure, range(structure.num_leaves))))

    call = _Call(flat, letters(axes.inputs, tree), lambda: letters(axes.outputs, structures[0]), *axes[2:])
    results = call(leaves, mesh_axes)
    return jax.tree.unflatten(structures[0], results)


@dataclasses.dataclass(frozen=True)
class _Call:
    """A kernel on flat lists of arrays. The letters of its results are known once it has been traced."""

    kernel: Callable[..., list[Array]]
    inputs: Sequence[str]
    outputs: Callable[[], Sequence[str]]
    splits: Sequence[str]
    summed: bool
    firm: str

    @property
    def is_split(self) -> bool:
        return not all(split in string.digits for split in self.splits)

    def __call__(self, arrays: Sequence[Array], specs: Sequence[MeshAxes] | None) -> list[Array]:
        mesh = sharding.mesh_of(arrays)
        whole = functools.partial(self.kernel, Shard(devices=sharding.devices(mesh)))
        alone = seal("shards", functools.partial(self.kernel, Shard()), arrays, [False] * len(arrays), whole)
        shapes = [x.shape for x in arrays], [x.shape for x in alone.types]

        def lowered(target: Target) -> Flat:
            if mesh.manual_axes or target.is_exported:
                return whole
            if target.devices == 1:
                return alone.function
            if not self.is_split:
                return whole
            if specs is not None:
                local, inputs, outputs = self._parted(mesh, specs, *shapes)
                return jax.shard_map(local, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
            if {*target.platforms} <= _CALLING_BACK and jax.config.values.get("jax_use_shardy_partitioner", True):
                return self._partitioned(alone.function, *shapes)
            return whole

        return dataclasses.replace(alone, lowered=lowered, mapped=self._mapped)(*arrays)

    def _mapped(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[list[Array], list[int | None]]:
        """The axis of a vmap is one more that the kernel can have in parts."""
        letter = next(digit for digit in string.digits if digit not in self.splits)
        in_axes = tuple(None if axis is None else 0 for axis in axes)
        call = _Call(
            lambda shard, *xs: jax.vmap(functools.partial(self.kernel, shard), in_axes)(*xs),
            [own if axis is None else letter + own for own, axis in zip(self.inputs, axes, strict=True)],
            lambda: [letter + own for own in self.outputs()],
            (*self.splits, letter),
            self.summed,
            self.firm,
        )
        moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        results = call(moved, None)
        return results, [0] * len(results)

    def _letters(self, given: Shapes, results: Shapes) -> tuple[list[str], list[str]]:
        """Those of the arguments and of the results, with "_" for each axis that broadcasts or is empty."""

        def of(letters: str, shape: tuple[int, ...]) -> str:
            return "".join(letter if size > 1 else "_" for letter, size in zip(letters, shape, strict=True))

        return list(map(of, self.inputs, given)), list(map(of, self.outputs(), results))

    def _layout(self, mesh: Mesh | AbstractMesh, specs: Sequence[Any], shapes: Shapes) -> dict[str, tuple[str, ...]]:
        """Each mesh axis stays where the first array that uses it has it, if it can, and else moves where it fits."""
        homes: dict[str, str] = {}
        for letters, spec in zip(self.inputs, specs, strict=False):
            for letter, entry in zip(letters, spec, strict=False):
                homes |= {name: letter for name in jax.tree.leaves(entry) if name not in homes or letter in self.firm}
        sizes = [pair for both in zip(self.inputs, shapes, strict=True) for pair in zip(*both, strict=True)]
        room = {split: math.gcd(*(n for letter, n in sizes if letter in split and n > 1)) or 1 for split in self.splits}
        taken: dict[str, tuple[str, ...]] = dict.fromkeys(self.splits, ())
        for moving, split, name in itertools.product((False, True), self.splits, list(homes)):
            if name in homes and (moving or homes[name] in split) and room[split] % mesh.shape[name] == 0:
                taken[split], room[split] = (*taken[split], name), room[split] // mesh.shape[name]
                del homes[name]
        return {letter: names for split, names in taken.items() for letter in split if names}

    def _parted(
        self, mesh: Mesh | AbstractMesh, specs: Sequence[Any], given: Shapes, results: Shapes
    ) -> tuple[Flat, tuple[PartitionSpec, ...], tuple[PartitionSpec, ...]]:
        """What each device runs, and the shardings of its arguments and its results."""
        shard, (inputs, outputs) = Shard(self._layout(mesh, specs, given)), self._letters(given, results)
        lacked = ["".join(split for split in self.splits if self.summed and not {*split} & {*own}) for own in outputs]

        def spec(letters: str) -> PartitionSpec:
            return PartitionSpec(*map(shard.layout.get, letters))

        def local(*arrays: Array) -> tuple[Array, ...]:
            return tuple(map(shard.sum, self.kernel(shard, *arrays), lacked))

        return local, tuple(map(spec, inputs)), tuple(map(spec, outputs))

    def _partitioned(self, outline: Flat, given: Shapes, results: Shapes) -> Flat:
        @functools.cache  # the layers of a model share one trace
        def parted(mesh: Mesh, specs: tuple[PartitionSpec, ...]) -> tuple[object, ...]:
            local, *both = self._parted(mesh, specs, given, results)
            inputs, outputs = (tuple(NamedSharding(mesh, spec) for spec in own) for own in both)
            # XLA looks up the source lines of this late code among those of the program, and warns if it has fewer.
            traced = jax.jit(at_this_line(local))

            def without_mesh(*arrays: Array) -> Sequence[Array]:
                """The caller's mesh may still be set, and says nothing about one device's arrays."""
                with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                    return traced(*arrays)

            return mesh, without_mesh, outputs, inputs

        unique = map("free{}".format, itertools.count())
        inputs, outputs = (
            tuple(ArrayMapping(*(next(unique) if letter == "_" else f"axis{letter}" for letter in own)) for own in side)
            for side in self._letters(given, results)
        )
        function = custom_partitioning(lambda *arrays: tuple(outline(*arrays)))
        function.def_partition(
            lambda mesh, arrays, _: parted(mesh, tuple(x.sharding.spec for x in arrays)),
            sharding_rule=SdyShardingRule(inputs, outputs),
        )

        def labelled(*arrays: Array) -> Sequence[Array]:
            """The program does not show the kernel. Its digest keeps different ones apart in a compilation cache."""
            text = str(jax.make_jaxpr(outline)(*arrays))
            with set_xla_metadata(jaxops=hashlib.sha256(text.encode()).hexdigest()):
                return function(*arrays)

        return calling_back(labelled)
