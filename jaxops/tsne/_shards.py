"""Runs a stage on one device or, by rows, on all the devices of a mesh."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import ceil_div, iota, pad_rows
from jaxops.tsne import _host
from jaxops.tsne._programs import COPIER, compiled
from jaxops.tsne._progress import Report, silent
from jaxops.tsne._types import Dense

# Roughly how many edges or pairs one compiled call handles before the host has its turn.
STEP_WORK = ByBackend(cpu=2**26, accelerator=2**32)
# Whether to issue independent calls from several threads. XLA's CPU `top_k` uses one core.
_HOST_THREADS = ByBackend(cpu=True, accelerator=False)
AXIS = "rows"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()

# A pytree of arrays, and a function of such.
Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., object])
Specs = PartitionSpec | tuple[PartitionSpec, ...]


@dataclasses.dataclass(frozen=True)
class Shards:
    """The devices that share the work. Without a mesh every collective is the identity, so a stage is written once."""

    mesh: Mesh | None = None

    @classmethod
    def over(cls, mesh: Mesh | None) -> "Shards":
        """All the devices of `mesh`, whatever its axes."""
        return cls() if mesh is None else cls(Mesh(mesh.devices.ravel(), (AXIS,)))

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def leaves_to_host(self, rows: int) -> bool:
        """Whether NumPy is to prepare the descent of so many rows."""
        return self.mesh is None and _host.takes(rows)

    # Inside a stage.

    def map(self, function: Function, in_specs: Specs, out_specs: Specs) -> Function:
        if self.mesh is None:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def index(self) -> int | Array:
        return 0 if self.mesh is None else lax.axis_index(AXIS)

    def sum(self, x: Tree) -> Tree:
        return x if self.mesh is None else lax.psum(x, AXIS)

    def max(self, x: Array) -> Array:
        return x if self.mesh is None else lax.pmax(x, AXIS)

    def from_next(self, x: Tree) -> Tree:
        return lax.ppermute(x, AXIS, [((i + 1) % self.count, i) for i in range(self.count)])

    def share(self, x: Array) -> Array:
        """This device's rows of `x`. The last shares are filled up with zeros."""
        if self.mesh is None:
            return x
        rows = ceil_div(len(x), self.count)
        return lax.dynamic_slice_in_dim(pad_rows(x, rows * self.count, "constant"), self.index() * rows, rows)

    def join(self, x: Array, rows: int) -> Array:
        """Undo `share`."""
        return x if self.mesh is None else lax.all_gather(x, AXIS, tiled=True)[:rows]

    # On the host.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Tune for the mesh's backend, and do the work that is not split on this process's first device of it."""
        if self.mesh is None:
            yield
            return
        device = self.mesh.local_devices[0]
        with jax.set_mesh(None), jax.default_device(device):
            yield

    def agree(self, tree: Tree) -> Tree:
        """The first process's values. GPU sums are not repeatable, so processes must not each trust their own."""
        return multihost_utils.broadcast_one_to_all(tree) if self.spans_processes else tree

    def any(self, flag: bool) -> bool:
        return bool(multihost_utils.process_allgather(np.bool_(flag)).any()) if self.spans_processes else flag

    @overload
    def put(self, tree: Dense, spec: PartitionSpec = WHOLE) -> Array: ...
    @overload
    def put(self, tree: Tree, spec: PartitionSpec = WHOLE) -> Tree: ...
    def put(self, tree: object, spec: PartitionSpec = WHOLE) -> object:
        """Place arrays that every process holds alike."""
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, spec)

        def place(x: Dense) -> Array:
            if isinstance(x, Array) and (x.sharding == sharding or not self.spans_processes):
                return jax.device_put(x, sharding)
            host = to_host(x)
            return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)

        return jax.tree.map(place, tree)


def local(x: Array) -> Array:
    """This process's copy of a replicated array."""
    return x.addressable_data(0) if isinstance(x, Array) else x


def to_host(x: Dense) -> np.ndarray:
    """All of an array. If it is split between processes, each of them must call this."""
    if isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def map_rows(
    shards: Shards,
    kernel: Callable[..., Tree],
    operands: object,
    *,
    rows: int,
    block: int,
    row_work: int,
    unit: int | None = None,
    report: Report = silent,
    **options: Hashable,
) -> Tree:
    """Run `kernel(start, operands, block=block, **options)` over `rows` rows, `block` at a time, split between devices.

    The rows go in slabs of one compiled call each, so that the host can show progress and answer Ctrl-C. On a mesh the
    results run on past `rows`, to a whole number of slabs on every device. Given a `unit`, the block shrinks to a
    multiple of it that leaves the least such padding, which would otherwise starve the last devices.
    """
    share = ceil_div(rows, shards.count)
    blocks = ceil_div(share, block)
    slabs = ceil_div(blocks, max(STEP_WORK.now() // (block * row_work), 1))
    blocks = ceil_div(blocks, slabs)
    if unit is not None:
        block = unit * ceil_div(share, slabs * blocks * unit)
    static = {"shards": shards, "kernel": kernel, "blocks": blocks, "block": block, "options": tuple(options.items())}
    operands, stride = shards.put(operands), np.int32(slabs * blocks * block)
    program = compiled(_slab, np.int32(0), stride, operands, **static)

    def run(slab: int) -> Tree:
        return jax.block_until_ready(program(np.int32(slab * blocks * block), stride, operands))

    threads = _host.threads() if _HOST_THREADS.now() and shards.mesh is None else 1
    parts = _host.in_threads(run, range(slabs), threads, report)
    if shards.mesh is None:
        return jax.tree.map(lambda *x: COPIER.now().concatenate(x)[:rows], *parts)
    return parts[0] if slabs == 1 else _concatenate(parts, shards)


@functools.partial(jax.jit, static_argnames=("shards", "kernel", "blocks", "block", "options"))
def _slab(
    start: Array,
    stride: Array,
    operands: object,
    *,
    shards: Shards,
    kernel: Callable[..., Tree],
    blocks: int,
    block: int,
    options: tuple[tuple[str, Hashable], ...],
) -> Tree:
    def run(start: Array, stride: Array, operands: object) -> Tree:
        firsts = shards.index() * stride + start + block * iota(blocks)
        results = lax.map(lambda first: kernel(first, operands, block=block, **dict(options)), firsts)
        return jax.tree.map(lambda x: x.reshape(blocks * block, *x.shape[2:]), results)

    return shards.map(run, WHOLE, SPLIT)(start, stride, operands)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate(parts: list[Tree], shards: Shards) -> Tree:
    return shards.map(lambda parts: jax.tree.map(lambda *x: jnp.concatenate(x), *parts), SPLIT, SPLIT)(parts)
