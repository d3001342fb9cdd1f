"""A jaxpr as a graph of nodes, with its calls inlined."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core import walk
from jaxops._core.dtypes import ANY
from jaxops._core.walk import Equation, Trace
from jaxops.rewrite._known import FOLDS

_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_SCATTER = "dimension_numbers indices_are_sorted unique_indices mode update_jaxpr update_consts"
# The parameters whose meaning the finders know. A primitive with any other, unless it is None, stays as it is.
_PARAMETERS = {
    "argmax": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "shape broadcast_dimensions",
    "concatenate": "dimension",
    "conv_general_dilated": "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
    "batch_group_count precision preferred_element_type",
    "convert_element_type": "new_dtype weak_type",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers slice_sizes unique_indices indices_are_sorted mode fill_value",
    "integer_pow": "y",
    "iota": "dtype shape dimension",
    "name": "name",
    "pad": "padding_config",
    "pvary": "axes",
    "random_bits": "bit_width shape",
    "reshape": "new_sizes",
    "reshard": "dst_sharding concrete_mesh",
    "rev": "dimensions",
    "sharding_constraint": "layout context_mesh unconstrained_dims",
    "slice": "start_indices limit_indices strides",
    "squeeze": "dimensions",
    "tile": "reps",
    "transpose": "permutation",
}
_PARAMETERS |= dict.fromkeys(("reduce_sum", "reduce_max"), "axes")
_PARAMETERS |= dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _WINDOW)
# Beside those that are folded, the primitives of which a model may compute the same one twice in a pattern.
_COMPARED = {"dot_general", "gather", "reduce_sum", "reduce_max", "exp", "tanh"}
_PARAMETERS |= dict.fromkeys(("scatter-add", "scatter-max", "scatter-min"), _SCATTER)
_DEFAULTS = {"num_streams": 1}

# Functions whose custom rule is just the derivative of their code, by package and name.
_PLAIN_RULES = {("jax", "_softmax"), ("jax", "_logsumexp_impl"), ("optax", "weighted_logsoftmax")}
# The name of the `jit` in which each replacement stands.
REPLACEMENT = "jaxops_replacement"


class Scope(NamedTuple):
    """Where an equation stands.

    Attributes:
        calls: The equations around it, the outermost first.
        names: JAX's stack of names, from the start of the graph's own jaxpr.
        is_differentiated: Whether JAX had taken a derivative of it when it was traced, other than for a replacement.
    """

    calls: tuple[Equation, ...] = ()
    names: Any = None
    is_differentiated: bool = False

    def of(self, equation: Equation) -> "Scope":
        own = equation.source_info.name_stack
        transforms = {entry.name for entry in own.stack if type(entry).__name__ == "Transform"}
        is_ours = any(call.params.get("name") == REPLACEMENT for call in self.calls)
        return Scope(
            (*self.calls, equation),
            own if self.names is None else self.names + own,
            self.is_differentiated or not (is_ours or transforms.isdisjoint(("jvp", "transpose"))),
        )


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value, or one equation with several results.

    Attributes:
        op: The primitive's name, or "unknown" if a parameter or a size is not understood. A value that no equation of
            its own gives is a "constant", an "argument" or a "result".
        value: That of a constant; for a result, its position; for an argument that is known, the node outside.
        index: Its place in the graph's order.
        twin: The first node that computes the same, in this graph or in another of the same function.
        is_known: Whether `_known.folded` can give its value.
        products: A bit for each `dot_general` that it depends on, itself included.
        last_effect: The index of the last node with an effect that it depends on, or -1.
        memo: What has been worked out about its value, if that is known.
    """

    op: str
    aval: Any
    inputs: tuple["Node", ...] = ()
    scope: Scope = dataclasses.field(default_factory=Scope)
    value: Any = None
    index: int = -1
    is_known: bool = False
    products: int = 0
    last_effect: int = -1
    users: list["Node"] = dataclasses.field(default_factory=list)
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.twin = self
        self.shape: tuple[int, ...] = getattr(self.aval, "shape", ())
        self.dtype: Any = getattr(self.aval, "dtype", None)

    def __repr__(self) -> str:
        return f"{self.op}#{self.index}:{self.aval}"

    @property
    def equation(self) -> Equation:
        return self.scope.calls[-1]

    @property
    def primitive(self) -> str:
        """Its name, even if it is not understood."""
        return self.equation.primitive.name if self.scope.calls else self.op

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def size(self) -> int:
        """It is 0 if it is symbolic."""
        return math.prod(self.shape) if _is_static(self.aval) else 0


class Region:
    """Says whether a node depends on any of these `dot_general`s, or is one."""

    def __init__(self, products: Sequence[Node]) -> None:
        self.products = products
        self._bits = sum(1 << (node.products.bit_length() - 1) for node in products)

    def __call__(self, node: Node) -> bool:
        return bool(node.products & self._bits)


class Call(NamedTuple):
    """A call that was inlined. If nothing in it changes, it runs as it was written."""

    scope: Scope
    inputs: Sequence[Node]
    members: range
    outputs: Sequence[Node]


class Graph:
    """The nodes of one jaxpr in their order.

    Args:
        outer: The nodes that the first arguments are given, if this is the body of another graph's node.
        twins: What all the graphs of one function share.
    """

    def __init__(self, trace: Trace, twins: dict[Hashable, Node], scope: Scope, outer: Sequence[Node] = ()) -> None:
        self.nodes: list[Node] = []
        self.calls: list[Call] = []
        self._twins, self._products = twins, itertools.count()
        self.arguments = [Node("argument", variable.aval) for variable in walk.opened(trace)[0].invars]
        for argument, given in zip(self.arguments, outer, strict=False):
            if given.is_known:
                argument.is_known, argument.value, argument.twin = True, given, given.twin
        self.results = self._inlined(trace, self.arguments, scope._replace(names=None))
        self.effects = [node for node in self.nodes if node.last_effect == node.index]
        self.live = ancestors([*self.results, *self.effects])
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs) if node in self.live else ():
                operand.users.append(node)

    def _inlined(self, trace: Trace, arguments: Sequence[Node], scope: Scope) -> list[Node]:
        jaxpr, consts = walk.opened(trace)
        constants = [self._constant(x, variable.aval) for x, variable in zip(consts, jaxpr.constvars, strict=True)]
        return walk.walk(
            jaxpr,
            [*constants, *arguments],
            lambda equation, inputs: self._applied(scope.of(equation), inputs),
            lambda literal, _: self._constant(literal.val, literal.aval),
        )

    def _constant(self, value: Any, aval: Any) -> Node:
        is_read = not isinstance(value, jax.core.Tracer | jax.Ref) and getattr(value, "is_fully_addressable", True)
        node = Node("constant", aval, value=value, is_known=is_read and _is_plain(aval))
        is_number = node.is_known and not node.shape
        node.twin = self._twins.setdefault((aval, np.asarray(value).tobytes()) if is_number else id(value), node)
        return node

    def _applied(self, scope: Scope, inputs: list[Node]) -> Sequence[Node]:
        equation, start = scope.calls[-1], len(self.nodes)
        if (inner := _to_inline(equation)) is not None:
            outputs = self._inlined(inner, inputs, scope)
            self.calls.append(Call(scope, inputs, range(start, len(self.nodes)), outputs))
            return outputs
        if not equation.primitive.multiple_results:
            return [self._added(Node(_op(equation), equation.outvars[0].aval, tuple(inputs), scope))]
        call = self._added(Node(equation.primitive.name, None, tuple(inputs), scope))
        return [self._added(Node("result", x.aval, (call,), scope, i)) for i, x in enumerate(equation.outvars)]

    def _added(self, node: Node) -> Node:
        node.index = len(self.nodes)
        self.nodes.append(node)
        for x in node.inputs:
            node.products, node.last_effect = node.products | x.products, max(node.last_effect, x.last_effect)
        if node.op == "dot_general":
            node.products |= 1 << next(self._products)
        if node.op != "result" and _has_effects(node.equation):
            node.last_effect = node.index
        elif node.op in FOLDS or node.op in _COMPARED:
            node.is_known = node.op in FOLDS and _is_plain(node.aval) and all(x.is_known for x in node.inputs)
            key = node.op, node.aval, repr(node.params), *(x.twin for x in node.inputs)
            node.twin = self._twins.setdefault(key, node)
        return node


def ancestors(nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = lambda x: x.inputs) -> set[Node]:
    """These nodes, and all that `inputs` leads to from them."""
    found, todo = set[Node](), list(nodes)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += inputs(node)
    return found


def _is_static(aval: Any) -> bool:
    return all(isinstance(size, int | np.integer) for size in getattr(aval, "shape", ()))


def _is_plain(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype in ANY.members and _is_static(aval)


def _has_effects(equation: Equation) -> bool:
    """The use of a named axis counts as one in JAX, but it has no order and may be dropped."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def _op(equation: Equation) -> str:
    name = equation.primitive.name
    known = {*_PARAMETERS.get(name, "").split(), *walk.PLACEMENTS}
    given = (
        key for key, x in equation.params.items() if x is not None and (key not in _DEFAULTS or x != _DEFAULTS[key])
    )
    types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    is_usual = all(_is_static(aval) and 0 not in getattr(aval, "shape", ()) for aval in types)
    return name if is_usual and known.issuperset(given) else "unknown"


def _to_inline(equation: Equation) -> Trace | None:
    """The jaxpr of a call that means no more than its equations."""
    name, params, inner = equation.primitive.name, equation.params, walk.callee(equation)
    if name == "jit":
        placed = (*params["in_shardings"], *params["out_shardings"], *params["in_layouts"], *params["out_layouts"])
        is_plain = all(x is None or type(x).__name__ == "UnspecifiedValue" for x in placed)
        return inner if is_plain and not any((*params["donated_invars"], *params["compiler_options_kvs"])) else None
    if name == "custom_jvp_call" and inner is not None:
        source = walk.opened(inner)[0].debug_info
        folders = Path(source.func_filename or "").parts[-4:]
        return inner if any(source.func_name == own and package in folders for package, own in _PLAIN_RULES) else None
    return inner if name == "closed_call" else None
