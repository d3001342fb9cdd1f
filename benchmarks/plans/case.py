"""What a planned case is: abstract arrays, jaxops' form and its rivals in plain JAX, and a budget."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.plans import draws, h100
from benchmarks.plans.plan import Assumptions, Plan

LEVEL = 1.15  # the most time that is still level with plain JAX's


@dataclasses.dataclass(frozen=True)
class Like:
    """An abstract array. Each device holds all of it, unless one of its axes is named.

    Attributes:
        batch: An axis of which each device has this much, so that it grows with their number.
        split: An axis that is divided among the devices.
        draw: What gives its values on a real card.
    """

    shape: tuple[int, ...]
    dtype: object = "bfloat16"
    _: dataclasses.KW_ONLY
    batch: int | None = None
    split: int | None = None
    draw: draws.Draw = draws.normal

    def on(self, devices: int) -> jax.ShapeDtypeStruct:
        shape = [size * devices if axis == self.batch else size for axis, size in enumerate(self.shape)]
        spec = jax.P(*(h100.AXIS if axis in (self.batch, self.split) else None for axis in range(len(shape))))
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=jax.NamedSharding(h100.mesh(devices), spec))


@dataclasses.dataclass(frozen=True)
class Budget:
    """The most that jaxops may plan.

    Attributes:
        time, memory: Its time and temporaries over those of the fastest rival. None sets no limit.
        depth: The loops around a collective. Only a scan over layers earns one.
        reason: Why the time is not level with plain JAX's.
    """

    time: float = LEVEL
    reason: str = ""
    _: dataclasses.KW_ONLY
    memory: float | None = None
    depth: int = 0

    def __post_init__(self) -> None:
        if self.time > LEVEL and not self.reason:
            raise ValueError(f"a budget over {LEVEL} must give its reason, got {self.time} and none")


class Comparison(NamedTuple):
    """The plan of jaxops, and the name and plan of its fastest rival, if it has one."""

    ours: Plan
    rival: str = ""
    best: Plan | None = None

    def excesses(self, budget: Budget) -> list[str]:
        """Each way in which jaxops goes beyond a budget."""
        ours, rival, best = self
        found = ["a collective stands inside a loop"] if ours.depth > budget.depth else []
        if best and ours.ms > budget.time * best.ms:
            found.append(f"{ours.ms / best.ms:.3f} times the time of {rival}, not {budget.time:g}")
        if best and budget.memory is not None and ours.temporaries > budget.memory * best.temporaries:
            found.append(f"{ours.temporaries:,} bytes, over {budget.memory:g} times {rival}'s {best.temporaries:,}")
        return found


@dataclasses.dataclass(frozen=True)
class Planned:
    """Functions of the same arrays, which are planned with their gradients.

    A gradient is sharded like its array. A result is sharded along an axis that grows with the devices, or else whole.

    Attributes:
        name: The ops that it calls, by which a change to one of them finds it.
        arrays: Trees of `Like`. Without them, they are those of `values`.
        rivals: The forms in plain JAX, by name.
        values: Gives the arrays for a real card, if they are not drawn there.
        exact: The same work in float32, which decides there if the forms disagree in half precision.
        gradients: The arguments whose floats get one; by default, all. With none, the value alone is planned.
        steps: Whether the forms take their own gradients, and are planned as they are.
        budget: One for any number of devices, or one for each.
    """

    title: str
    name: str
    arrays: Sequence | None
    ours: Callable
    rivals: Mapping[str, Callable]
    _: dataclasses.KW_ONLY
    values: Callable[[], Sequence] | None = None
    exact: Callable | None = None
    gradients: Sequence[int] | None = None
    steps: bool = False
    devices: Sequence[int] = (1, 8)
    budget: Budget | Mapping[int, Budget] = dataclasses.field(default_factory=Budget)
    assumed: Assumptions = dataclasses.field(default_factory=Assumptions)

    def budget_on(self, devices: int) -> Budget:
        return self.budget if isinstance(self.budget, Budget) else self.budget.get(devices, Budget())

    def plan(self, form: Callable, devices: int = 1) -> Plan:
        arrays, results = self._on(devices), self._results(form, devices)
        floats = self.differentiated(arrays)
        given, outputs = ([results, *arrays], (results, floats)) if floats else (arrays, results)
        shardings = jax.tree.map(lambda x: x.sharding, outputs)
        return h100.plan(self.with_gradients(form, arrays), *given, assumed=self.assumed, out_shardings=shardings)

    def differentiated(self, arrays: Sequence) -> dict[int, object]:
        """Those that get a gradient, by their places."""
        wanted = () if self.steps else range(len(arrays)) if self.gradients is None else self.gradients
        return {i: arrays[i] for i in wanted if all(map(_is_float, jax.tree.leaves(arrays[i])))}

    def with_gradients(self, form: Callable, arrays: Sequence) -> Callable:
        return _with_gradients(form, list(floats)) if (floats := self.differentiated(arrays)) else form

    def likes(self, values: Sequence | None = None) -> list:
        if self.arrays is not None:
            return list(self.arrays)
        return jax.tree.map(lambda x: Like(x.shape, x.dtype), list(values or self.values()))

    def compare(self, devices: int = 1) -> Comparison:
        plans = {name: self.plan(form, devices) for name, form in self.rivals.items()}
        best = min(plans.items(), key=lambda pair: pair[1].ms, default=())
        return Comparison(self.plan(self.ours, devices), *best)

    def _on(self, devices: int) -> list:
        return jax.tree.map(lambda like: like.on(devices), self.likes())

    def _results(self, form: Callable, devices: int) -> object:
        def placed(one: jax.ShapeDtypeStruct, all_: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            grown = (axis for axis, size in enumerate(one.shape) if size != all_.shape[axis])
            return Like(all_.shape, all_.dtype, split=next(grown, None)).on(devices)

        shapes = {count: h100.results(form, *self._on(count)) for count in {1, devices}}
        return jax.tree.map(placed, shapes[1], shapes[devices])


def _is_float(x: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _with_gradients(form: Callable, argnums: Sequence[int]) -> Callable:
    """A function of the upstream gradient and the arrays, which gives the result and the gradients of some."""

    def run(grad, *arrays):
        def of_some(some):
            return form(*(some.get(i, x) for i, x in enumerate(arrays)))

        result, pullback = jax.vjp(of_some, {i: arrays[i] for i in argnums})
        return result, *pullback(jax.tree.map(lambda g, y: g.astype(y.dtype), grad, result))

    return run
