"""One primitive that holds a whole kernel or rule, so that JAX's tools treat an op as they treat JAX's own.

NaN checks see its results, and not the branches that it computes and discards. `jax.linear_transpose` can transpose
it whatever it is made of. It is inlined when the program is lowered, so it costs nothing at run time.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._core.dtypes import is_float, standard_promotion

R = TypeVar("R")
Flat = Callable[..., Sequence[Array]]
# Takes the operands that are not linear and a cotangent, or None, for each result. Gives one for each linear operand.
Transpose = Callable[[Sequence[Array], Sequence[Array | None]], Sequence[Array | None]]
# Takes the operands of a vmap and the mapped axis of each. Gives the results and theirs, or None to be mapped as usual.
Mapped = Callable[[Sequence[Array], Sequence[int | None]], tuple[list[Array], list[int | None]] | None]


class Target(NamedTuple):
    """What a program is lowered for.

    Attributes:
        devices: How many the compiler partitions it over.
    """

    platforms: Sequence[str]
    devices: int
    is_exported: bool


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sealed:
    """A function from arrays to a list of arrays, which a call stages as one equation.

    Attributes:
        types: Those of the results.
        linear: For each operand, whether the function is linear in it.
        twin: The same function in the form to differentiate.
        transpose: The transpose, if it is not to come from the twin.
        mapped: A better way to run some vmaps.
        lowered: Gives the form of the function to lower, once it is known for what.
        calls_back: Whether it holds a `custom_partitioning`. See `calling_back`.
        effects: Those of the function, such as the callbacks through which Pallas simulates a kernel.
    """

    name: str
    function: Flat
    types: tuple[ShapedArray, ...]
    linear: tuple[bool, ...]
    twin: Flat
    transpose: Transpose | None = None
    mapped: Mapped | None = None
    effects: frozenset[Any] = frozenset()
    lowered: Callable[[Target], Flat] | None = None
    calls_back: bool = False

    def __call__(self, *operands: Array) -> list[Array]:
        return _sealed_p.bind(*operands, sealed=self)

    def __repr__(self) -> str:
        return self.name

    def exported_as(self, portable: Flat) -> "Sealed":
        """The same, but for an exported program, which may not hold a vendor's kernel."""
        own = self.function
        return dataclasses.replace(self, lowered=lambda target: portable if target.is_exported else own)


def seal(
    name: str,
    function: Flat,
    operands: Sequence[Array | ShapedArray],
    linear: Sequence[bool],
    twin: Flat | None = None,
) -> Sealed:
    """Trace `function` now, under the caller's settings, for operands of these types."""
    with standard_promotion():
        # Behind a jit it is one equation, so that lowering and batching do not replay it equation by equation.
        traced = jax.make_jaxpr(jax.jit(function))(*operands)
    replay = core.jaxpr_as_fun(traced)
    types, effects = tuple(traced.out_avals), frozenset(traced.effects)
    return Sealed(name, replay, types, tuple(linear), twin or replay, effects=effects)


def contents(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """What an equation stands for, if it is a sealed one."""
    if equation.primitive is not _sealed_p:
        return None
    operands: list[Any] = [atom.aval for atom in equation.invars]
    return jax.make_jaxpr(lambda *operands: _evaluate(*operands, **equation.params))(*operands)


def of_only(positions: Sequence[int], function: Callable[..., R], operands: Sequence[Array]) -> Callable[..., R]:
    """`function` of the operands at `positions`, with the others fixed."""

    def restricted(*values: Array) -> R:
        given = dict(zip(positions, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(operands)))

    return restricted


def calling_back(function: Callable[..., R]) -> Callable[..., R]:
    """`function`, which holds a `custom_partitioning`, in a form that any program may hold.

    JAX would hand that its devices only if it saw it in the program, and would then refuse one with two meshes or an
    abstract one. But the devices serve only to name shardings, and so this lowers it beside placeholders.
    """

    def call(*arrays: Any) -> R:
        (leaves, tree), structures = jax.tree.flatten(arrays), []

        def flat(*leaves: Array) -> list[Array]:
            results, structure = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
            structures.append(structure)
            return results

        sealed = dataclasses.replace(seal("partitioned", flat, leaves, [False] * len(leaves)), calls_back=True)
        return jax.tree.unflatten(structures[0], sealed(*leaves))

    return call


def at_this_line(function: Flat) -> Flat:
    """`function`, all of whose code has the present line for its source."""
    here = source_info_util.current().traceback

    def traced(*operands: Array) -> Sequence[Array]:
        with source_info_util.user_context(here):
            return function(*operands)

    return traced


def _evaluate(*operands: Array, sealed: Sealed) -> Sequence[Array]:
    with standard_promotion(), jax.debug_nans(False), jax.debug_infs(False):
        return sealed.function(*operands)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, sealed: Sealed) -> Any:
    module: Any = context.module_context
    devices = getattr(module.axis_context, "num_devices", None)  # None inside a `shard_map`
    if sealed.lowered:
        target = Target(module.platforms, devices or 1, module.lowering_parameters.for_export)
        sealed = dataclasses.replace(sealed, function=sealed.lowered(target))
    if sealed.calls_back and devices:
        mesh = _finest_mesh(context.avals_in, devices)
        placed = dataclasses.replace(
            module.axis_context, device_assignment=(jax.devices()[0],) * devices, abstract_mesh=mesh
        )
        context = context.replace(module_context=module.replace(axis_context=placed))
    return mlir.lower_fun(_evaluate, multiple_results=True)(context, *operands, sealed=sealed)


def _finest_mesh(types: Sequence[Any], devices: int) -> AbstractMesh:
    """That of the operands, with each axis in its prime factors. It can name the shardings of other meshes too."""
    meshes = (aval.sharding.mesh for aval in types)
    factors = []
    for size in next((mesh.axis_sizes for mesh in meshes if mesh.size == devices), (devices,)):
        for factor in range(2, size + 1):
            while size % factor == 0:
                factors.append(factor)
                size //= factor
    return AbstractMesh(tuple(factors or [1]), tuple(f"factor{i}" for i in range(len(factors) or 1)))


@standard_promotion()
def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, sealed: Sealed) -> tuple[list[Array], list[object]]:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]
    function = of_only(moving, sealed.twin, primals)
    results, slopes = jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
    return results, [
        t if is_float(aval) else ad.Zero(aval.to_tangent_aval()) for t, aval in zip(slopes, sealed.types, strict=True)
    ]


@standard_promotion()
def _transpose(cotangents: Sequence[Array], *operands: Any, sealed: Sealed) -> list[Array | None]:
    unknown = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if not all(sealed.linear[i] for i in unknown):
        raise ValueError(f"{sealed.name}: only a linear function can be transposed, and this op is not linear")
    live = [i for i, grad in enumerate(cotangents) if not isinstance(grad, ad.Zero)]
    if not live:
        return [None] * len(operands)
    if sealed.transpose is None:
        # A linear function's pullback, at any point, is its transpose.
        function = of_only(unknown, lambda *xs: [x for i, x in enumerate(sealed.twin(*xs)) if i in live], operands)
        _, pullback = jax.vjp(function, *(ad.zeros_like_aval(operands[i].aval) for i in unknown))
        gradients = dict(zip(unknown, pullback([cotangents[i] for i in live]), strict=True))
    else:
        fixed = [x for x, linear in zip(operands, sealed.linear, strict=True) if not linear]
        results = sealed.transpose(fixed, [grad if i in live else None for i, grad in enumerate(cotangents)])
        gradients = dict(zip((i for i, linear in enumerate(sealed.linear) if linear), results, strict=True))
    return [gradients[i] if i in unknown else None for i in range(len(operands))]


def _batch(
    axis: Any, given: Sequence[Array], dims: Sequence[int | None], *, sealed: Sealed
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return sealed(*given), [None] * len(sealed.types)
    if sealed.mapped and (found := sealed.mapped(given, dims)):
        return found

    def vmap(function: Callable[..., Any], in_axes: Sequence[object], out_axes: object = 0) -> Callable[..., Any]:
        return jax.vmap(function, in_axes, out_axes, axis.name, axis.size, axis.spmd_name)

    # A given transpose returns a gradient for every member of the batch, so its operands all need the batch axis.
    spread = [bool(sealed.transpose) and linear for linear in sealed.linear]
    in_axes = tuple(None if dim is None and not must else 0 for dim, must in zip(dims, spread, strict=True))
    operands = [
        x if wanted is None else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, dim, wanted in zip(given, dims, in_axes, strict=True)
    ]
    # Floats are always batched, because a result and its tangent have to agree. Integers are only if they vary.
    out_axes: list[int | None] = [0] * len(sealed.types)
    if not all(map(is_float, sealed.types)):

        def probe(*members: Array) -> None:
            out_axes[:] = (0 if is_float(x) or _is_batched(x) else None for x in sealed.function(*members))

        jax.eval_shape(vmap(probe, in_axes), *operands)

    leading = jax.typeof(operands[in_axes.index(0)]).sharding

    def with_batch_axis(aval: ShapedArray) -> ShapedArray:
        mesh = aval.sharding.mesh if leading.mesh.empty else leading.mesh
        sharding = NamedSharding(mesh, PartitionSpec(leading.spec[0], *aval.sharding.spec))
        return aval.update(shape=(axis.size, *aval.shape), sharding=sharding)

    lowered = sealed.lowered
    fixed_axes = [dim for dim, linear in zip(in_axes, sealed.linear, strict=True) if not linear]
    batched = dataclasses.replace(
        sealed,
        function=vmap(sealed.function, in_axes, out_axes),
        twin=vmap(sealed.twin, in_axes, out_axes),
        transpose=sealed.transpose and vmap(sealed.transpose, (fixed_axes, 0)),
        mapped=None,
        lowered=None if lowered is None else lambda target: vmap(lowered(target), in_axes, out_axes),
        types=tuple(t if dim is None else with_batch_axis(t) for t, dim in zip(sealed.types, out_axes, strict=True)),
    )
    return batched(*operands), out_axes


def _is_batched(x: Array) -> bool:
    """Whether the enclosing vmap maps `x`: only then does JAX call a custom rule."""
    calls = []
    identity = jax.custom_batching.custom_vmap(lambda x: x)

    @identity.def_vmap
    def note(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
        calls.append(batched[0])
        return x, batched[0]

    identity(x)
    return any(calls)


_sealed_p = core.Primitive("jaxops")
_sealed_p.multiple_results = True
_sealed_p.def_impl(_evaluate)
_sealed_p.def_effectful_abstract_eval(lambda *operands, sealed, **_: (sealed.types, sealed.effects))
mlir.register_lowering(_sealed_p, _lower)
ad.primitive_jvps[_sealed_p] = _jvp
ad.primitive_transposes[_sealed_p] = _transpose
batching.fancy_primitive_batchers[_sealed_p] = _batch
