"""The input of a softmax as a matrix product that is scaled, capped, biased and masked."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import FLOAT, wide_dtype, widen
from jaxops.rewrite._flags import Flags, chosen, levels
from jaxops.rewrite._forms import Form, Reader
from jaxops.rewrite._graph import Node
from jaxops.rewrite._match import Decline, need
from jaxops.rewrite._source import line_of
from jaxops.rewrite._views import Dims, Get, Labels, View

# A term that is 0 or else this low is a mask. One that is less deep is only a bias.
MASKED = -1e3

# Arrays that multiply (1) or divide (-1).
Gains = tuple[tuple[View, int], ...]


def with_gains(x: Array, gains: Gains, get: Get, groups: Dims) -> Array:
    for view, power in gains:
        x = x * view.array(get, groups, full=False) if power > 0 else x / view.array(get, groups, full=False)
    return x


class Term(NamedTuple):
    """An array from outside that is added to the scores."""

    view: View
    factor: float = 1.0
    gains: Gains = ()

    @property
    def views(self) -> list[View]:
        return [self.view, *(view for view, _ in self.gains)]


def added(terms: Sequence[Term], get: Get, groups: Dims) -> Array:
    """The sum of the terms in float32 or wider, with size 1 along the axes that they all lack."""
    parts = [with_gains(widen(x.view.array(get, groups, full=False)), x.gains, get, groups) * x.factor for x in terms]
    return functools.reduce(jnp.add, parts) if parts else jnp.asarray(0.0)


class Product(NamedTuple):
    """A matrix product. The softmax runs along an axis of its `columns`."""

    view: View
    rows: View
    columns: View
    features: Labels
    factor: float


class Fill(NamedTuple):
    """A mask. Where one of its flags fails, `level` is added to the score, or replaces it.

    Attributes:
        later: The terms that are added after it has replaced the score.
    """

    flags: Flags
    level: float
    adds: bool = False
    later: tuple[Term, ...] = ()


@dataclasses.dataclass
class Scores:
    """`cap * tanh((gains * products + capped) / cap) + biases`, and then each of the fills in turn."""

    products: list[Product]
    gains: Gains = ()
    capped: list[Term] = dataclasses.field(default_factory=list)
    cap: float | None = None
    biases: list[Term] = dataclasses.field(default_factory=list)
    fills: list[Fill] = dataclasses.field(default_factory=list)

    def scale(self, factor: float) -> None:
        def each(terms: Any) -> Iterator[Any]:
            return (term._replace(factor=term.factor * factor) for term in terms)

        need(factor > 0 or not self.fills, "masked scores are negated")
        self.products, self.capped, self.biases = (list(each(x)) for x in (self.products, self.capped, self.biases))
        self.fills = [fill._replace(level=fill.level * factor, later=tuple(each(fill.later))) for fill in self.fills]
        self.cap = self.cap and self.cap * abs(factor)

    def add(self, view: View, factor: float) -> None:
        if view.op == "convert_element_type" and wide_dtype(view.node.inputs[0].dtype) == view.node.dtype:
            (view,) = view.operands()
        if fill := _as_fill(view, factor):
            last = self.fills[-1] if self.fills else None
            if last and not last.adds and set(last.flags) == set(fill.flags):  # as in `s * mask - 1e9 * (1 - mask)`
                self.fills[-1] = last._replace(level=last.level + fill.level)
            elif fill.flags:
                self.fills.append(fill)
        elif view.op == "add" and any(_as_fill(x, factor) for x in view.operands()):
            for part in view.operands():
                self.add(part, factor)
        else:
            self.biases.append(term := Term(view, factor))
            self.fills = [fill if fill.adds else fill._replace(later=(*fill.later, term)) for fill in self.fills]

    def multiply(self, view: View, power: int) -> None:
        if power == 1 and (mask := levels(view)) and {float(mask.where), float(mask.elsewhere)} == {0, 1}:
            self.fills.append(Fill(mask.flags_for(1), 0.0))
            return
        need(not (self.cap or self.fills), "the scores are multiplied by an array after a cap or a mask")
        self.gains += ((view, power),)
        self.biases = [term._replace(gains=(*term.gains, (view, power))) for term in self.biases]

    def bend(self) -> None:
        need(not (self.cap or self.fills), "the scores are capped after a cap or a mask")
        self.cap, self.capped, self.biases = 1.0, self.biases, []

    def views(self) -> list[View]:
        """All that it reads, but for the flags."""
        operands = [view for product in self.products for view in (product.rows, product.columns)]
        return [*operands, *(x for x, _ in self.gains), *(x for term in self.capped + self.biases for x in term.views)]


def _as_fill(view: View, factor: float) -> Fill | None:
    """A term that is 0 or very low. If it is 0 everywhere, the fill has no flags."""
    if (found := levels(view)) is None:
        return None
    low, high = sorted(float(x) * factor for x in (found.where, found.elsewhere))
    return Fill(found.flags_for(0), low, adds=True) if high == 0 and (low <= MASKED or not found.flags) else None


def product(view: View, axis: Labels, factor: float = 1.0) -> Product:
    *dims, features = view.factors()
    a, b = map(view.of, view.node.inputs, dims)
    rows, columns = (b, a) if a.has(axis) else (a, b)
    is_float = {x.dtype for x in (view.node, *view.node.inputs)} <= FLOAT.members
    need(
        is_float and not (rows.has(axis) or a.is_inside or b.is_inside), "its input is not a product of float matrices"
    )
    return Product(view, rows, columns, features, factor)


def scores_of(form: Form, reader: Reader) -> Scores:
    """Raises `Decline` if they are anything else."""
    need(all(isinstance(term, View) for term in form.terms), "its exponentials are multiplied by an array")
    inside = {view: factor for view, factor in form.terms.items() if view.is_inside}
    if inside and all(view.op == "dot_general" for view in inside):
        scores = Scores([product(view, reader.axis, factor) for view, factor in inside.items()])
    else:
        need(len(inside) == 1, "its product enters the softmax more than once")
        ((view, factor),) = inside.items()
        scores = _behind(view, reader)
        scores.scale(factor)
    for view, factor in form.terms.items():
        if not view.is_inside:
            scores.add(view, factor)
    scores.fills += [Fill(form.flags, -math.inf)] if form.flags else []
    return scores


def _behind(view: View, reader: Reader) -> Scores:
    if choice := chosen(view):
        scores = scores_of(reader.sum(choice[0]), reader)
        scores.fills += [Fill(*choice[1:])] if choice[1] else []
        return scores
    operands = view.operands() if view.op in ("tanh", "mul", "div") else []
    if view.op == "mul":
        operands.sort(key=lambda x: not x.is_inside)
    if [x.is_inside for x in operands] not in ([True], [True, False]):
        raise Decline(f"its input passes through {view.node.primitive} at {line_of(view.node)}")
    scores = scores_of(reader.sum(operands[0]), reader)
    if view.op == "tanh":
        scores.bend()
    else:
        scores.multiply(operands[1], 1 if view.op == "mul" else -1)
    return scores


def precision_of(products: Sequence[Node]) -> lax.Precision | None:
    """The highest that any of these asks for. `jax.nn` names the algorithm that half precision has anyway."""
    usual = None, lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32
    asked: list[lax.Precision] = []
    for node in products:
        given = node.params["precision"]
        is_half = all(x.dtype.itemsize == 2 for x in node.inputs)
        need(isinstance(given, tuple) or given in usual[: 3 if is_half else 1], f"its product asks for {given}")
        asked += given if isinstance(given, tuple) else ()
    return max(asked, key=[lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST].index, default=None)
