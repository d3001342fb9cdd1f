"""How a loss takes each row's own class: by an index, or by a product with one-hot targets."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.rewrite._flags import Flag, Flags, chosen, levels
from jaxops.rewrite._formulas import compact
from jaxops.rewrite._scores import Gains
from jaxops.rewrite._views import Dims, Get, Labels, View, arranged, atoms, joined, size

_MODES: dict[object, Literal["fill", "clip", "promise"]] = {
    lax.GatherScatterMode.FILL_OR_DROP: "fill",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "promise",
}


class Label(NamedTuple):
    """A class for each row, and what one that is out of range gives.

    Attributes:
        mode: With "fill" it gives `fill`, and with "clip" the nearest class. With "promise" it has the value of the
            nearest class but no gradient, as in plain indexing.
    """

    view: View
    mode: Literal["fill", "clip", "promise"] = "fill"
    fill: float = 0.0

    def array(self, get: Get, rows: Dims, classes: int) -> tuple[Array, Array]:
        """The nearest classes, and whether they are the labels."""
        given = self.view.array(get, rows)
        last = min(classes - 1, jnp.iinfo(given.dtype).max) if jnp.issubdtype(given.dtype, jnp.integer) else classes - 1
        nearest = jnp.clip(jnp.clip(given, 0, last).astype(jnp.int32), 0, classes - 1)
        return nearest, nearest.astype(given.dtype) == given


def _counts(view: View, length: int) -> Labels | None:
    """The labels along which a view counts from 0 to `length`, if that is all it does."""
    if not view.node.is_known:
        return None
    x, labels = compact(view)
    own = atoms(labels)
    return own if size(own) == length and np.array_equal(arranged(x, labels, [own]), np.arange(length)) else None


def indexed(view: View, classes: Labels) -> tuple[View, Label] | None:
    """For `take_along_axis(x, labels)` or `x[arange(n), labels]`: `x`, and the label."""
    if view.op != "gather" or view.node.params["mode"] not in _MODES:
        return None
    (x, index), params = view.node.inputs, view.node.params
    numbers, dims = params["dimension_numbers"], dict[int, Labels]()
    outer = [labels for axis, labels in enumerate(view.dims) if axis not in numbers.offset_dims]
    kept = [
        axis
        for axis in range(len(x.shape))
        if axis not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    ]
    for axis, place in zip(kept, numbers.offset_dims, strict=True):
        if params["slice_sizes"][axis] == x.shape[axis]:
            dims[axis] = view.dims[place]
    for axis, place in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        dims[axis] = outer[place]
    along = numbers.start_index_map
    parts = index.inputs if index.op == "concatenate" and len(along) > 1 else [index]
    if len(parts) != len(along) or any(part.shape[-1] != 1 for part in parts):
        return None
    columns = {axis: view.of(part, [*outer, []]) for axis, part in zip(along, parts, strict=True)}
    counted = {axis: [] if x.shape[axis] == 1 else _counts(column, x.shape[axis]) for axis, column in columns.items()}
    axis = next((axis for axis in reversed(along) if counted[axis] is None), along[-1])
    dims |= {other: labels for other, labels in counted.items() if labels is not None} | {axis: classes}
    is_whole = all(other in dims or length == 1 for other, length in enumerate(x.shape))
    if not is_whole or x.shape[axis] != size(classes) or params["slice_sizes"][axis] != 1:
        return None
    labels = atoms(joined(dims.values()))
    if len(set(labels)) != len(labels) or any(x.shape[other] == 1 and other != axis for other in along):
        return None
    fill = math.nan if params["fill_value"] is None else float(params["fill_value"])
    label = Label(columns[axis], _MODES[params["mode"]], math.nan if math.isnan(fill) else fill)
    return view.of(x, [dims.get(other, []) for other in range(len(x.shape))]), label


class Targets(NamedTuple):
    """`where(flags, gains * where(class == label, on, off) * x, 0)`, where the flags and the gains have no classes.

    Attributes:
        marks: How many of the factors held the label.
    """

    x: View
    label: Label | None = None
    on: float = 1.0
    off: float = 1.0
    gains: Gains = ()
    flags: Flags = ()
    marks: int = 0

    def times(self, view: View, classes: Labels, power: int = 1) -> "Targets | None":
        """With one more factor, unless that is soft."""
        found = levels(view)
        if found and not found.flags:
            return self._replace(on=self.on * float(found.where) ** power, off=self.off * float(found.where) ** power)
        if not view.has(classes):
            return None if view.is_inside else self._replace(gains=(*self.gains, (view, power)))
        if found and power == 1:
            return self.chosen(found.flags, float(found.where), float(found.elsewhere), classes)
        if view.op == "mul" and power == 1:
            a, b = view.operands()
            return (first := self.times(a, classes)) and first.times(b, classes)
        return None

    def chosen(self, flags: Flags, where: float, elsewhere: float, classes: Labels) -> "Targets | None":
        """With the factor `where` if all the flags hold, and else `elsewhere`."""
        own = [flag for flag in flags if flag.view.has(classes)]
        rest = tuple(flag for flag in flags if flag not in own)
        if len(own) > 1 or (rest and elsewhere):
            return None
        label, on, off = self.label, where, where
        if own:
            if (found := _one_hot(own[0], classes)) is None or label not in (None, found[0]):
                return None
            label, (on, off) = found[0], (where, elsewhere) if found[1] else (elsewhere, where)
        return self._replace(
            label=label, on=self.on * on, off=self.off * off, flags=self.flags + rest, marks=self.marks + len(own)
        )

    def peeled(self, classes: Labels) -> "Targets | None":
        """With the outermost factor of `x` among its own."""
        if self.x.op == "neg":
            return self._replace(x=self.x.operands()[0], on=-self.on, off=-self.off)
        if (choice := chosen(self.x)) and choice[2] == 0:
            return self._replace(x=choice[0]).chosen(choice[1], 1.0, 0.0, classes)
        a, b = self.x.operands() if self.x.op in ("mul", "div") else (self.x, self.x)
        x, other = (b, a) if self.x.op == "mul" and not a.is_inside else (a, b)
        return None if other.is_inside else self._replace(x=x).times(other, classes, 1 if self.x.op == "mul" else -1)


def _one_hot(flag: Flag, classes: Labels) -> tuple[Label, bool] | None:
    """For a comparison of a label with the classes: the label, and whether the flag holds at it."""
    if flag.view.op not in ("eq", "ne"):
        return None
    a, b = flag.view.operands()
    for label, count in ((a, b), (b, a)):
        if not label.has(classes) and _counts(count, size(classes)) == atoms(classes):
            return Label(label), (flag.view.op == "eq") == (flag.value == flag.holds)
    return None


def with_targets(start: Targets, classes: Labels) -> Targets:
    """Peel the factors of a sum's terms as far as the last one that holds a label. The rest belong to the logits."""
    found, step = start, start.peeled(classes)
    while step is not None:
        found = step if step.marks > found.marks else found
        step = step.peeled(classes)
    return found
