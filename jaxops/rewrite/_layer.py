"""One call of a head's op, and the nodes of a loss as they follow from its statistics."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import vary_like
from jaxops.ops.linear_loss import linear_cross_entropy
from jaxops.ops.log_probs import linear_log_probs
from jaxops.rewrite._flags import all_hold, scalar, together
from jaxops.rewrite._forms import ONE, Form
from jaxops.rewrite._formulas import applied
from jaxops.rewrite._graph import Node
from jaxops.rewrite._match import need
from jaxops.rewrite._rows import ARGMAX, ENTROPY, LOG_PROB, LOGSUMEXP, SQUARE, UNIFORM, Row
from jaxops.rewrite._scores import added, precision_of, with_gains
from jaxops.rewrite._views import Axis, Dims, Get, Sliced, arranged, atoms, joined, layout, size

Statistics = dict[str, Array]


def _dims(row: Row) -> Dims:
    """The rows of the logits in the product's own order, after one axis for those that have weights of their own."""
    scores, classes = row.scores, atoms(row.classes)
    dims = [[axis for axis in atoms(labels) if axis not in classes] for labels in scores.products[0].view.dims]
    members = [axis for axis in atoms(joined(dims)) if scores.products[0].columns.has([axis])]
    return [members, *(own for labels in dims if (own := [axis for axis in labels if axis not in members]))]


def _identity(row: Row) -> tuple[Hashable, Hashable]:
    """What is equal for rows of the same logits, and for those with the same labels, whatever their own axes are."""
    classes, rows = atoms(row.classes), atoms(joined(_dims(row)))

    def place(axis: Axis) -> Hashable:
        among = classes if axis in classes else rows
        return axis.size, among is classes, size(among[among.index(axis) :])

    def is_special(labels: Any) -> bool:
        return any(isinstance(x, Sliced) for x in labels) or not set(classes).isdisjoint(atoms(labels))

    cuts = tuple(layout(x, place) if is_special(x) else None for x in row.scores.products[0].view.dims)
    terms = frozenset((view.node.twin, factor) for view, factor in row.logits.terms.items())
    flags = frozenset((flag.view.node.twin, *flag[1:]) for flag in row.logits.flags)
    return (terms, flags, cuts), row.label and (row.label.view.node.twin, layout(joined(row.label.view.dims), place))


@dataclasses.dataclass
class Layer:
    """One call of an op, and the rows that it serves."""

    first: Row
    rows: list[Row] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        scores, self.dims = self.first.scores, _dims(self.first)
        need(len(scores.products) == 1, "its logits are a sum of products")
        own = [*self.dims[0], *self.first.classes]
        views = [x for term in scores.biases + scores.capped for x in term.views]
        views += [flag.view for fill in scores.fills for flag in fill.flags]
        need(all(view.within(own) for view in views), "each row of its logits has a bias or a mask of its own")
        is_whole = all(x.within(own) or not x.has(self.first.classes) for x, _ in scores.gains)
        need(is_whole, "each of its logits has a factor of its own")
        is_finite = any(fill.level != -jnp.inf for fill in scores.fills)
        need(not (scores.cap and (scores.biases or is_finite)), "a bias or a finite mask follows the cap")
        self.precision = precision_of([scores.products[0].view.node])

    def serves(self, row: Row) -> bool:
        (logits, label), (own_logits, own_label) = _identity(row), _identity(self.first)
        return logits == own_logits and label in (None, own_label)

    @property
    def statistics(self) -> set[str]:
        return {name for row in self.rows for name in (*row.valid.terms, *row.invalid.terms)} - {ONE}

    def inputs(self) -> list[Node]:
        scores = self.first.scores
        views = [*scores.views(), *(flag.view for fill in scores.fills for flag in fill.flags)]
        for row in self.rows:
            views += [view for view, _ in row.gains] + ([row.label.view] if row.label else [])
            views += [flag.view for flag in together(row.flags, *(fill.flags for fill in row.blanks))]
        return [view.node for view in views]

    def zeros(self, dtype: Any, like: Any) -> Statistics:
        zeros = vary_like(jnp.zeros(list(map(size, self.dims)), dtype), like)
        return dict.fromkeys(sorted(self.statistics - {ARGMAX}), zeros)

    def __call__(self, get: Get, weights: Statistics | None) -> tuple[Array | float, Statistics]:
        """The sum of the statistics by these weights, and the statistics."""
        scores, label = self.first.scores, self.first.label
        x, w, bias, transposed = self._arrays(get)
        labels = label.array(get, self.dims, size(self.first.classes))[0] if label else jnp.zeros(x.shape[:-1], int)
        options: dict[str, Any] = {"logit_cap": scores.cap, "transposed": transposed, "precision": self.precision}

        def member(x: Array, w: Array, bias: Array | None, labels: Array, weights: Statistics | None) -> Any:
            if self.statistics & {ENTROPY, UNIFORM} == {ENTROPY}:
                return 0.0, linear_log_probs(x, w, labels, bias=bias, **options)._asdict()
            names = {UNIFORM: "uniform", LOGSUMEXP: "logsumexp", SQUARE: "z_loss"}
            own: dict[str, Any] = {}
            if weights is not None:
                terms = {names[name]: weight for name, weight in weights.items() if name != LOG_PROB}
                factors = -weights[LOG_PROB] if LOG_PROB in weights else jnp.zeros(labels.shape, x.dtype)
                own = {"weights": factors, "terms": terms or None, "reduce": "sum"}
            total, rows = linear_cross_entropy(x, w, labels, bias=bias, return_residual=True, **own, **options)
            found = rows._asdict()
            if ENTROPY in self.statistics:
                found[ENTROPY] = linear_log_probs(x, w, labels, bias=bias, **options).entropy
            return total if own else 0.0, found

        arrays = x, w, bias, labels, weights
        total, found = jax.vmap(member)(*arrays) if self.dims[0] else member(*jax.tree.map(lambda x: x[0], arrays))
        return jnp.sum(total), found | {SQUARE: jnp.square(found[LOGSUMEXP])}

    def _arrays(self, get: Get) -> tuple[Array, Array, Array | None, bool]:
        scores, classes, members = self.first.scores, self.first.classes, self.dims[0]
        (product,) = scores.products
        order = [axis for axis in product.columns.labels if axis not in members]
        transposed = order[:1] == atoms(classes)[:1]
        of_x, of_bias = [*self.dims, product.features], [members, classes]
        of_w = [members, classes, product.features] if transposed else [members, product.features, classes]
        gains = (tuple(gain for gain in scores.gains if gain[0].has(classes) == flag) for flag in (False, True))
        x, w = (
            with_gains(view.array(get, dims), own, get, dims).astype(view.node.dtype)
            for view, dims, own in zip((product.rows, product.columns), (of_x, of_w), gains, strict=True)
        )
        terms = scores.capped + scores.biases
        if not terms and not scores.fills:
            return x * product.factor, w, None, transposed
        dtype = wide_dtype(jnp.result_type(x, w))
        bias = jnp.zeros(list(map(size, of_bias)), dtype) + added(terms, get, of_bias)
        if scores.cap:  # under which -inf does not rule a class out
            bias = jnp.where(bias == -jnp.inf, jnp.finfo(dtype).min, bias)
        for fill in scores.fills:
            seen = all_hold(fill.flags, get, of_bias)
            level = fill.level + (bias if fill.adds else added(fill.later, get, of_bias))
            bias = jnp.where(seen, bias, level)
            if not fill.adds and fill.level != -jnp.inf:
                w = jnp.where(jnp.expand_dims(seen, -1 if transposed else -2), w, 0)
        return x * product.factor, w, bias, transposed


def layers_for(rows: Iterable[Row]) -> list[Layer]:
    """One for each set of logits and labels. A row without a label joins any that has its logits."""
    layers: list[Layer] = []
    for row in sorted(rows, key=lambda row: row.label is None):
        need(not (row.label and row.label.view.is_inside), "its labels are made from its logits")
        need(not row.label or row.label.view.within(joined(_dims(row))), "it takes several classes from each row")
        if not any(layer.serves(row) for layer in layers):
            layers.append(Layer(row))
        next(layer for layer in layers if layer.serves(row)).rows.append(row)
    return layers


def value_of(row: Row, statistics: Statistics, constants: Statistics, get: Get) -> Array:
    """A row's node, from the statistics. The `constants` are the same, for where they must have no gradient."""
    dims = _dims(row)
    labels, groups = joined(dims), [*row.view.dims, row.summed]

    def statistic(name: str, statistics: Statistics) -> Array:
        x, even = arranged(statistics[name], labels, groups), math.log(size(row.classes))
        for flags, level, *_ in row.blanks:
            blank = {LOG_PROB: -even, LOGSUMEXP: level + even, SQUARE: (level + even) ** 2, ARGMAX: 0}.get(name, even)
            x = jnp.where(all_hold(flags, get, groups), x, blank)
        return x

    def of(form: Form, statistics: Statistics) -> Any:
        parts = [c if name == ONE else c * statistic(name, statistics) for name, c in form.terms.items()]
        return sum(parts, jnp.zeros(list(map(size, groups)), next(iter(statistics.values())).dtype))

    def stepped(x: Array) -> Array:
        for step in row.steps:
            if step is None:
                x = jnp.exp(x)
            else:
                x = applied(step, [x if (c := scalar(y)) is None else c for y in step.operands()]).astype(x.dtype)
        return x

    if ARGMAX in row.valid.terms:
        return statistic(ARGMAX, statistics)
    x = stepped(of(row.valid, statistics))
    if (label := row.label) and label.mode != "clip":
        nearest = lax.stop_gradient(stepped(of(row.valid - row.invalid, constants)))
        other = of(row.invalid, statistics) + (row.picks * label.fill if label.mode == "fill" else nearest)
        x = jnp.where(label.array(get, groups, size(row.classes))[1], x, other)
    x = with_gains(x * row.factor, row.gains, get, groups)
    return (jnp.where(all_hold(row.flags, get, groups), x, 0) if row.flags else x).sum(-1)
