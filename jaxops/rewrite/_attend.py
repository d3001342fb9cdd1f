"""Attention in its normal form, and the call of the op that computes it.

A finite fill such as -1e9 does not hide a key: it gives it a low score. Real scores may be as low, and a query whose
keys are all filled averages them. So the op skips such keys only while a bound on the scores shows that their weight
is 0. Otherwise it visits them, with the fill as their score.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import wide_dtype, widen
from jaxops.forward._attention_call import Inputs, Options
from jaxops.ops import _cudnn
from jaxops.ops.attention import dot_product_attention
from jaxops.rewrite._flags import Flags
from jaxops.rewrite._forms import ONE, Form
from jaxops.rewrite._formulas import Formula, Grid, Places
from jaxops.rewrite._graph import Node
from jaxops.rewrite._scores import MASKED, Fill, Gains, Scores, Term, added, with_gains
from jaxops.rewrite._sight import Sight
from jaxops.rewrite._views import Dims, Get, Labels, View, arranged, atoms, joined, size

# No product of queries and keys comes near a fill that is this low, though a bias might.
_OUT_OF_REACH = -0.99e30
# Dropout that this many heads or sequences share is cheaper to store than to draw again for each.
_SHARED_DROPOUT = 4


class Layout(NamedTuple):
    """The labels of each of the op's axes. The heads of a `group` share a key head, and `width` is the values'."""

    batch: Dims
    key_heads: Labels
    group: Labels
    queries: Labels
    keys: Labels
    width: Labels

    @property
    def heads(self) -> Labels:
        return [*self.key_heads, *self.group]

    @property
    def grid(self) -> Grid:
        return Grid(joined(self.batch), self.heads, self.queries, self.keys)

    @property
    def scores(self) -> Dims:
        return [*self.batch, self.heads, self.queries, self.keys]

    def of_queries(self, features: Labels) -> Dims:
        return [*self.batch, self.queries, self.heads, features]

    def of_keys(self, features: Labels) -> Dims:
        return [*self.batch, self.keys, self.key_heads, features]


@dataclasses.dataclass
class Attention:
    """`gain * gains * where(kept, softmax(scores, sink), 0) @ value`.

    Attributes:
        general: The scores as a function of the product, if `scores` is only that product.
        hard: What a score of -inf hides.
        soft: The other fills, each with its own sight.
        filled: What those hide together.
        formulas: The terms that a `score_mod` computes, since their arrays would be as large as the scores.
    """

    layout: Layout
    out: View
    scores: Scores
    general: Form | None
    value: View
    sink: Form | None
    kept: Flags
    gain: float
    gains: Gains
    precision: lax.Precision | None

    def __post_init__(self) -> None:
        grid, fills = self.layout.grid, self.scores.fills
        # A -inf that a later fill replaces hides nothing for good.
        last = max((i for i, fill in enumerate(fills) if not fill.adds and fill.level != -math.inf), default=0)
        self.hard, self.filled, self.soft = Sight(grid), Sight(grid), list[tuple[Fill, Sight]]()
        for i, fill in enumerate(fills):
            sight = Sight.of(grid, fill.flags)
            if fill.level == -math.inf and i >= last:
                self.hard &= sight
            elif sight:
                self.filled &= sight
                self.soft.append((fill, sight))
        flags = {flag for fill in fills for flag in fill.flags}
        self.dropout = Sight(grid, flags=tuple(flag for flag in self.kept if flag not in flags))
        # Some libraries mask the weights again, and then a query that sees nothing gives 0.
        self.again = Sight.of(grid, (flag for flag in self.kept if flag in flags))
        operands = [x.node.dtype for product in self.scores.products for x in (product.rows, product.columns)]
        with jax.numpy_dtype_promotion("standard"):
            self.dtype = jnp.result_type(*operands, self.value.node.dtype)
        views = [*(self.general.terms if self.general else ()), *(x.view for x in self.scores.biases)]
        self.formulas = {view: Formula(view, grid) for view in views}
        self.computed = [x for x in self.scores.biases if self._is_computed(x)]
        self.biases = [x for x in self.scores.biases if not self._is_computed(x)]

    def _is_computed(self, term: Term) -> bool:
        is_large = self.layout.grid.is_spanned_by(term.view)
        return is_large and not (self.is_half or term.gains) and self.formulas[term.view].is_light

    def _draws_again(self, kept: Sight) -> bool:
        """Whether each tile computes its own dropout."""
        grid = self.layout.grid
        shared = [x for x in atoms([*grid.batch, *grid.heads]) if not any(flag.view.has([x]) for flag in kept.flags)]
        return kept.is_light and size(shared) < _SHARED_DROPOUT

    @property
    def is_half(self) -> bool:
        """NVIDIA's kernel may then run, which takes arrays but no functions."""
        return self.dtype.itemsize == 2

    @property
    def may_blind(self) -> bool:
        """Whether finite fills might be all that a query has, and it might then give something."""
        is_zeroed = all(set(fill.flags) <= set(self.kept) for fill, _ in self.soft)
        return not is_zeroed and (self.hard & self.filled).may_blind

    @property
    def averages(self) -> bool:
        """Whether such a query gives the mean of the values."""
        is_even = len({fill.level for fill, _ in self.soft}) == 1 and not any(x.adds or x.later for x, _ in self.soft)
        return self.may_blind and is_even and not (self.hard or self.kept or self.sink)

    @property
    def needs_a_bound(self) -> bool:
        is_reached = bool(self.scores.biases) or any(not fill.level <= _OUT_OF_REACH for fill, _ in self.soft)
        return bool(self.soft) and (is_reached or (self.may_blind and not self.averages))

    @functools.cached_property
    def suits_cudnn(self) -> bool:
        """Whether the op gives the call to NVIDIA's kernel, as long as no fill is reached."""
        layout, products, sight = self.layout, self.scores.products, self.hard & self.filled
        needs_functions = self.general or self.dropout or any(not fill.level <= MASKED for fill, _ in self.soft)
        has_plain_bias = [x.view.node.dtype == self.dtype and not x.gains for x in self.biases] in ([], [True])
        if needs_functions or not has_plain_bias:
            return False

        def like(dims: Dims) -> Any:
            return jax.ShapeDtypeStruct(tuple(map(size, dims)), self.dtype)

        def like_scores(views: list[View]) -> Any:
            return like([axis if any(x.has(axis) for x in views) else [] for axis in layout.scores]) if views else None

        features = joined(product.features for product in products)
        query, key, value = map(like, (layout.of_queries(features), *map(layout.of_keys, (features, layout.width))))
        bias, mask = (like_scores([x.view for x in terms]) for terms in (self.biases, sight.flags))
        options = Options(self.dtype, products[0].factor, self.scores.cap, 0, False, self.precision, bool(self.sink))
        return _cudnn.is_expected(Inputs(query, key, value, bias, mask), options)

    def __str__(self) -> str:
        sight = self.hard & self.filled
        notes = {
            "causal": sight.right == 0,
            "a window": sight.left is not None or bool(sight.right),
            "a mask": sight.flags,
            "a bias": self.scores.biases,
            "a cap": self.scores.cap,
            "a function of the scores": self.general,
            "sinks": self.sink,
            "grouped heads": self.layout.group,
            "dropout": self.dropout,
        }
        return ", ".join(note for note, is_so in notes.items() if is_so)

    def inputs(self) -> list[Node]:
        sinks = [term for term in self.sink.terms if term != ONE] if self.sink else []
        views = [*self.scores.views(), self.value, *sinks, *(view for view, _ in self.gains)]
        kept = self.dropout & self.again
        return [
            *(view.node for view in views),
            *(node for formula in self.formulas.values() for node in formula.inputs),
            *(self.hard & self.filled).inputs(array=True, function=True),
            *kept.inputs(array=not all(map(self._draws_again, (kept, self.dropout))), function=True),
        ]

    def build(self, get: Get) -> list[Array]:
        layout, (query, key, scale) = self.layout, self._operands(get)
        on_values = tuple((view, power) for view, power in self.gains if view.has(layout.keys))
        value = with_gains(self.value.array(get, dims := layout.of_keys(layout.width)), on_values, get, dims)
        bias = added(self.biases, get, layout.scores) if self.biases else None
        bias = bias.astype(self.dtype) if bias is not None and self.suits_cudnn else bias
        arrays = query, key, value.astype(self.dtype), bias
        sight = self.hard & self.filled
        blind = _is_blind(sight.array(get, layout.scores, window=True)) if self.may_blind else None
        if not self.needs_a_bound:
            out = self._skipping(get, scale, *arrays)
        else:
            is_safe = max(fill.level for fill, _ in self.soft) < -self._gap(get, query, key, scale, self.scores.biases)
            is_safe &= True if blind is None or self.averages else ~blind.any()
            out = self._within_the_bound(get, scale, is_safe, arrays)
        if blind is not None and self.averages:
            mean = jnp.repeat(widen(value).mean(-3, keepdims=True), size(layout.group), -2).astype(out.dtype)
            out = jnp.where(blind.mT[..., None], mean, out)
        dims = layout.of_queries(layout.width)
        out = with_gains(out, tuple(gain for gain in self.gains if gain not in on_values), get, dims)
        return [arranged(out if self.gain == 1 else widen(out) * self.gain, joined(dims), self.out.dims)]

    def _operands(self, get: Get) -> tuple[Array, Array, float]:
        """A sum of products is one product of longer vectors."""
        queries, keys, scale = [], [], self.scores.products[0].factor
        for product in self.scores.products:
            query = product.rows.array(get, dims := self.layout.of_queries(product.features))
            queries.append(with_gains(query, self.scores.gains, get, dims) * (product.factor / scale))
            keys.append(product.columns.array(get, self.layout.of_keys(product.features)))
        return jnp.concatenate(queries, -1, self.dtype), jnp.concatenate(keys, -1, self.dtype), scale

    def _gap(self, get: Get, query: Array, key: Array, scale: float, biases: list[Term]) -> Array:
        """How far a fill must lie below 0 for its weight to be 0, beside any real score."""

        def longest(x: Array) -> Array:
            squares = jnp.square(widen(lax.stop_gradient(x)))
            return jnp.sqrt(jnp.where(jnp.isnan(squares), 0, squares).sum(-1).max())

        bound = self.scores.cap or abs(scale) * longest(query) * longest(key)
        for term in biases:
            bound += abs(lax.stop_gradient(added([term], get, self.layout.scores))).max()
        return 2 * jnp.asarray(bound) - math.log(jnp.finfo(wide_dtype(self.dtype)).tiny)

    def _within_the_bound(self, get: Get, scale: float, is_safe: Array, arrays: tuple[Any, ...]) -> Array:
        careful = functools.partial(self._careful, get, scale, is_safe)
        skipping = functools.partial(self._skipping, get, scale)
        if not self.suits_cudnn:
            return careful(*arrays)
        # NVIDIA's kernel cannot visit the fills. The checkpoint keeps the other branch from saving anything.
        by_branch = functools.partial(lax.cond, is_safe, skipping, jax.checkpoint(careful))
        return lax.platform_dependent(*arrays, cuda=by_branch, default=careful)

    def _skipping(self, get: Get, scale: float, query: Array, key: Array, value: Array, bias: Array | None) -> Array:
        """With every fill taken for -inf."""
        sight, scores = self.hard & self.filled, self.layout.scores
        is_causal = sight.right == 0
        options: dict[str, Any] = {"is_causal": is_causal}
        if self.suits_cudnn and sight.has_window and not (is_causal and query.shape[-3] == key.shape[-3]):
            options = {"mask": sight.array(get, scores, window=True)}
        elif sight.flags:
            options |= self._masks(get, sight, Sight(sight.grid), True)
        if "is_causal" in options and (sight.left is not None or sight.right):
            options["local_window_size"] = sight.sides
        if not (sight or self.is_half or self.computed) and bias is not None and bias.shape[-3] == 1 < bias.shape[-2]:
            # It may be a mask that was made elsewhere. The keys that lie far below a row's best can be skipped.
            options["mask"] = ~(bias < bias.max(-1, keepdims=True) - self._gap(get, query, key, scale, []))
        return self._call(get, (query, key, value, bias), self.dropout, [], scale=scale, **options)

    def _careful(self, get: Get, scale: float, is_safe: Array, *arrays: Any) -> Array:
        """With the fills as scores, whose keys are skipped if that is safe."""
        both = self.hard & self.filled
        options = self._masks(get, self.hard, self.filled, is_safe) if both.flags else {}
        if both.has_window:
            pairs = zip(both.sides, self.hard.sides, strict=True)
            options["local_window_size"] = tuple(jnp.where(is_safe, *pair) for pair in pairs)
        return self._call(get, arrays, self.dropout & self.again, self.soft, scale=scale, **options)

    def _masks(self, get: Get, always: Sight, if_safe: Sight, is_safe: Array | bool) -> dict[str, Any]:
        is_unsafe = jnp.logical_not(is_safe)
        if (always & if_safe).is_light and not (self.suits_cudnn and is_safe is True):
            first, second = always.function(get), if_safe.function(get)
            return {"mask_mod": lambda *places: first(places) & (second(places) | is_unsafe)}
        first, second = (sight.array(get, self.layout.scores) for sight in (always, if_safe))
        return {"mask": first & (second | is_unsafe) if if_safe.flags else first}

    def _call(self, get: Get, arrays: Any, kept: Sight, fills: list[tuple[Fill, Sight]], **options: Any) -> Array:
        if self._draws_again(kept):
            keeps = kept.function(get, window=True)
            options["dropout_mask"] = lambda *places: keeps(places)
        elif kept:
            options["dropout_mask"] = kept.array(get, self.layout.scores, window=True)
        if self.general or self.computed or fills:
            options["score_mod"] = self._score_mod(get, fills)
        options |= {"logit_cap": self.scores.cap, "precision": self.precision, "return_residual": bool(self.sink)}
        found = dot_product_attention(*arrays, **options)
        if not self.sink:
            return found
        (out, logsumexp), dims = found, self.layout.of_queries([])
        sink = sum(c if x == ONE else c * widen(x.array(get, dims, full=False)) for x, c in self.sink.terms.items())
        is_blind = (logsumexp == -jnp.inf)[..., None]
        return out * lax.logistic(jnp.where(is_blind, 0, logsumexp[..., None]) - sink)

    def _score_mod(self, get: Get, fills: list[tuple[Fill, Sight]]) -> Callable[..., Array]:
        product = self.scores.products[0].view
        used = [*(self.general.terms if self.general else ()), *(x.view for x in self.computed)]
        later = (term.view for fill, _ in fills for term in fill.later)
        at = {view: self.formulas[view].function(get) for view in (*used, *later)}
        sees = [(fill, sight.function(get, window=True)) for fill, sight in fills]

        def value(term: Term, places: Places) -> Array:
            return term.factor * widen(jnp.asarray(at[term.view](places, {})))

        def score_mod(score: Array, *places: Array) -> Array:
            if self.general:
                parts = (c * at[view](places, {product: score}) for view, c in self.general.terms.items())
                score = functools.reduce(jnp.add, parts)
            for term in self.computed:
                score += value(term, places)
            for fill, seen in sees:
                is_seen = seen(places)
                if fill.adds:
                    score += jnp.where(is_seen, 0, fill.level)
                else:
                    score = jnp.where(is_seen, score, sum((value(x, places) for x in fill.later), fill.level))
            return score

        return score_mod


def _is_blind(seen: Array) -> Array:
    return seen.astype(jnp.int8).max(-1) == 0  # `any` is slow on a CPU
