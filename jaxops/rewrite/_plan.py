"""Finds the patterns of a jaxpr and of the bodies in it, and which of them can be replaced."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from jaxops._core import walk
from jaxops._core.backend import ByBackend
from jaxops._core.walk import Trace
from jaxops.rewrite import _convolutions, _messages, _pools, _softmax
from jaxops.rewrite._graph import Graph, Node, Scope, ancestors
from jaxops.rewrite._match import Decline, Match, Pattern, need
from jaxops.rewrite._source import line_of

# Each is given the graph, and yields the patterns among its live nodes.
_FINDERS: tuple[Callable[[Graph], Iterable[Pattern]], ...] = (
    _softmax.patterns,
    _pools.patterns,
    _convolutions.patterns,
    _messages.patterns,
)

TOO_LATE = "optimize must go inside the gradient, as in jax.grad(optimize(f)), and not around it"
_DIFFERENTIATED = "it is already differentiated"
# The primitives whose bodies can be changed. Any other keeps its own, as a custom rule must.
_OPEN = {"scan", "while", "cond", "remat2", "checkpoint", "jit", "shard_map"}


@dataclasses.dataclass(eq=False)
class Verdict:
    """A pattern and its fate.

    Attributes:
        reasons: For each kind of backend, why it is left alone there; or None, if it is replaced.
        is_settled: Whether the program runs on the default device, so that only its reason counts.
    """

    pattern: Pattern
    match: Match | None
    reasons: ByBackend[str | None]
    is_settled: bool = False

    @property
    def uses(self) -> set[bool]:
        """Whether it is replaced, on each backend that the program might be compiled for."""
        reasons = [self.reasons.now()] if self.is_settled else [self.reasons.cpu, self.reasons.accelerator]
        return {reason is None for reason in reasons}

    @property
    def is_used(self) -> bool:
        return True in self.uses

    def decline(self, error: Exception) -> None:
        """Anything but a `Decline` is a spelling that was not foreseen. The model still runs, as it was written."""
        reason = str(error) if isinstance(error, Decline) else f"it could not be rewritten: {error!r:.200}"
        self.reasons = ByBackend(reason, reason)


@dataclasses.dataclass(frozen=True)
class Context:
    """What the plans of one function share.

    Attributes:
        barred: Why nothing here may be replaced, if that is so.
    """

    barred: str | None = None
    twins: dict[Hashable, Node] = dataclasses.field(default_factory=dict)


class Plan:
    """The graph of one jaxpr, the verdicts on its patterns, and the plans of its bodies.

    Attributes:
        bodies: For each node that has any, a plan for each jaxpr in its parameters, in their order.
    """

    def __init__(self, trace: Trace, context: Context, scope: Scope | None = None, outer: Sequence[Node] = ()) -> None:
        self.trace, self.context = trace, context
        self.graph = Graph(trace, context.twins, scope or Scope(), outer)
        self.own = [self._judged(pattern) for find in _FINDERS for pattern in find(self.graph)]
        self.bodies = {node: plans for node in self.graph.nodes if (plans := list(self._plans_in(node)))}

    def verdicts(self) -> list[Verdict]:
        """Its own and those of its bodies, in the order of the program."""
        placed = [(verdict.pattern.node.index, verdict) for verdict in self.own]
        placed += [(node.index, x) for node, plans in self.bodies.items() for plan in plans for x in plan.verdicts()]
        return [verdict for _, verdict in sorted(placed, key=lambda pair: pair[0])]

    def nodes(self) -> Iterator[Node]:
        """The live ones, with those of its bodies."""
        yield from self.graph.live
        for plans in self.bodies.values():
            for plan in plans:
                yield from plan.nodes()

    def is_changed(self) -> bool:
        return any(verdict.is_used for verdict in self.verdicts())

    def comes_too_late(self) -> bool:
        """Whether the function holds a derivative with a pattern in it, or one outside which nothing is replaced."""
        nodes = (x.pattern.node for x in self.verdicts()) if self.is_changed() else self.nodes()
        return any(node.scope.is_differentiated for node in nodes)

    def _judged(self, pattern: Pattern) -> Verdict:
        verdict = Verdict(pattern, None, ByBackend(None, None))
        try:
            need(not pattern.node.scope.is_differentiated, _DIFFERENTIATED)
            need(not self.context.barred, self.context.barred or "")
            verdict.match = pattern.match()
            self._check(verdict.match)
        except Exception as error:
            verdict.decline(error)
        return verdict

    def _check(self, match: Match) -> None:
        first, spared = min(root.index for root in match.roots), vanishing(match)
        need(all(x.last_effect < first for x in match.inputs), "an effect stands between its parts")
        between = ancestors(match.inputs, lambda x: x.inputs if x.index > first else ())
        need(between.isdisjoint(match.roots) and spared.isdisjoint(match.inputs), "one of its inputs is made from it")
        if not spared.isdisjoint((*self.graph.results, *self.graph.effects)):
            used = ancestors(match.roots, lambda x: spared.intersection(x.inputs))
            other = min(spared - used, key=lambda x: x.index, default=None)
            raise Decline(
                f"its large array is also used at {line_of(other)}" if other else "its large array is returned"
            )

    def _plans_in(self, node: Node) -> Iterator["Plan"]:
        if node.aval is not None or node not in self.graph.live:
            return
        context = self.context
        if node.op not in _OPEN:
            holder = "a function with a custom rule" if node.op.startswith("custom_") else f"a {node.op}"
            context = dataclasses.replace(context, barred=f"it is inside {holder}, which keeps its own code")
        for key, value in node.params.items():
            for trace in walk.traces_in(value):
                yield Plan(trace, context, node.scope, _fixed_arguments(node, key))


def vanishing(match: Match) -> set[Node]:
    """The nodes that follow from a match's large ones, other than through its roots."""
    return ancestors(match.gone, lambda node: (x for x in node.users if x not in match.roots))


def _fixed_arguments(node: Node, key: str) -> Sequence[Node]:
    """What the first arguments of a body are given in each of its runs."""
    params, inputs = node.params, node.inputs
    if node.op == "scan":
        return inputs[: params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])]
    if node.op == "while" and key == "body_jaxpr":
        return inputs[params["cond_nconsts"] :][: params["body_nconsts"]]
    return inputs[1:] if node.op == "cond" else inputs if node.op in ("remat2", "checkpoint", "jit") else ()
