"""Replays a graph under the caller's transforms, with the ops of its matches."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import sharding, walk
from jaxops._core.dtypes import standard_promotion
from jaxops.rewrite._graph import REPLACEMENT, Call, Node, ancestors
from jaxops.rewrite._match import Match
from jaxops.rewrite._plan import Plan, Verdict, vanishing

Values = MutableMapping[Node, Any]


def run(plan: Plan, *arguments: Array) -> list[Array]:
    replay = _Replay(plan)
    values: Values = dict(zip(plan.graph.arguments, arguments, strict=True))
    # Effects keep their order. With the roots among them, each match finds those before it computed.
    for node in sorted([*plan.graph.effects, *replay.needed_roots()], key=lambda node: node.index):
        replay.evaluate([node], values)
    return replay.evaluate(plan.graph.results, values)


class _Replay:
    """Computes only the nodes that are asked for, so what a match has made needless is never staged.

    Attributes:
        verdicts: That of each root.
        calls: For each output of a call in which nothing changes, that call.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.verdicts = {root: x for x in plan.own if x.match and x.is_used for root in x.match.roots}
        self.bodies = {node: plans for node, plans in plan.bodies.items() if any(map(Plan.is_changed, plans))}
        matches = {verdict.match for verdict in self.verdicts.values() if verdict.match}
        changed = {*self.verdicts, *self.bodies, *plan.graph.effects}.union(*map(vanishing, matches))
        read, self.calls = {node for match in matches for node in match.inputs}, dict[Node, Call]()
        for call in plan.graph.calls:  # an outer one comes after those within it
            members = plan.graph.nodes[call.members.start : call.members.stop]
            if changed.isdisjoint(members) and read.intersection(members) <= set(call.outputs):
                self.calls |= {node: call for node in call.outputs if node.index in call.members}

    def needed_roots(self) -> set[Node]:
        graph = self.plan.graph
        return ancestors([*graph.results, *graph.effects], self._inputs).intersection(self.verdicts)

    def _inputs(self, node: Node) -> Sequence[Node]:
        if (verdict := self.verdicts.get(node)) and verdict.match:
            return verdict.match.inputs
        return self.calls[node].inputs if node in self.calls else node.inputs

    def evaluate(self, wanted: Sequence[Node], values: Values) -> list[Any]:
        def read(node: Node) -> Any:
            return node.value if node.op == "constant" else values[node]

        needed = ancestors(wanted, lambda node: () if node in values else self._inputs(node))
        for node in sorted(needed, key=lambda node: node.index):
            if node in values or node.op == "constant":
                continue
            if node in self.verdicts:
                values.update(self._replaced(self.verdicts[node], values))
            elif call := self.calls.get(node):
                bind = functools.partial(_bound, call.scope.calls[-1], list(map(read, call.inputs)))
                results = zip(call.outputs, walk.as_written(call.scope.calls[-1], call.scope.names, bind), strict=True)
                values.update((x, result) for x, result in results if x.index in call.members and x not in values)
            elif node.op == "result":
                values[node] = read(node.inputs[0])[node.value]
            else:
                apply = functools.partial(self._applied, node, list(map(read, node.inputs)))
                found = walk.as_written(node.equation, node.scope.names, apply)
                values[node] = found if node.aval is None else found[0]
        return list(map(read, wanted))

    def _replaced(self, verdict: Verdict, values: Values) -> Iterator[tuple[Node, Array]]:
        match = verdict.match
        assert match is not None
        inputs = list(dict.fromkeys(match.inputs))
        arrays = list(map(_as_array, inputs, self.evaluate(inputs, values)))
        for root in match.roots:
            del self.verdicts[root]

        def original() -> list[Array]:
            return self.evaluate(match.roots, ChainMap({}, values))

        def replaced() -> list[Array]:
            try:
                return walk.as_written(last.equation, last.scope.names, lambda: _built(match, inputs, arrays))
            except Exception as error:
                verdict.decline(error)
                return original()

        last = match.roots[-1]
        if verdict.uses == {True}:
            return zip(match.roots, replaced(), strict=True)
        return zip(match.roots, verdict.reasons.apply(lambda reason: original() if reason else replaced()), strict=True)

    def _applied(self, node: Node, operands: list[Array]) -> Sequence[Array]:
        if (plans := self.bodies.get(node)) is None:
            return _bound(node.equation, operands)
        if node.op == "shard_map":
            return walk.mapped_like(node.equation, functools.partial(run, plans[0]))(*operands)
        changed = {id(plan.trace): plan for plan in plans if plan.is_changed()}

        def rewritten(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(rewritten, value))
            return walk.retraced(value, functools.partial(run, changed[id(value)])) if id(value) in changed else value

        params = {key: rewritten(value) for key, value in node.params.items()}
        if params.get("policy") is not None:
            params["policy"] = _saving_the_ops(params["policy"], plans[0])
        return walk.bound(node.equation.primitive, params, *operands)


def _bound(equation: walk.Equation, operands: Sequence[Array]) -> list[Array]:
    return walk.bound(equation.primitive, equation.params, *operands)


def _as_array(node: Node, value: Any) -> Array:
    return jnp.asarray(value, node.dtype) if node.op == "constant" and not isinstance(value, Array) else value


def _built(match: Match, inputs: Sequence[Node], arrays: Sequence[Array]) -> list[Array]:
    """The roots in their own types. Nothing is staged if this fails."""

    def build(*arrays: Array) -> list[Array]:
        with standard_promotion():
            results = match.build(dict(zip(inputs, arrays, strict=True)).__getitem__)
        return [
            sharding.vary_like(lax.convert_element_type(x, root.dtype).reshape(root.shape), root.aval)
            for x, root in zip(results, match.roots, strict=True)
        ]

    def optimized(*arrays: Array) -> Sequence[Array]:
        placed = [(tuple(root.aval.sharding.spec), root.shape) for root in match.roots]
        return sharding.partitioned(build, arrays, placed)(*arrays)

    optimized.__name__ = REPLACEMENT
    return list(jax.jit(optimized)(*arrays))


def _saving_the_ops(policy: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    """A checkpoint policy that also saves the results of each op, if `policy` saved any step that it stands for."""
    saved = {}
    for match in (verdict.match for verdict in plan.verdicts() if verdict.match and verdict.is_used):
        for node in sorted({*vanishing(match), *match.roots}, key=lambda node: node.index):
            equation = node.equation
            answer = policy(equation.primitive, *(atom.aval for atom in equation.invars), **equation.params)
            if answer and answer is not jax.ad_checkpoint.Recompute:
                saved[match.op] = answer

    def with_ops(primitive: Any, *types: Any, **params: Any) -> Any:
        is_ours = primitive.name == "name" and params["name"] in saved
        return saved[params["name"]] if is_ours else policy(primitive, *types, **params)

    return with_ops if saved else policy
