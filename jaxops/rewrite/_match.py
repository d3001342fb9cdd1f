"""What a finder gives: a pattern, and the calls of ops that compute the same."""

import dataclasses
from collections.abc import Callable, Sequence

from jax import Array

from jaxops._core.backend import ByBackend
from jaxops.rewrite._graph import Node
from jaxops.rewrite._views import Get


class Decline(Exception):
    """The pattern is there, but it cannot be replaced. The message completes "left alone: ..."."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Decline(reason)


@dataclasses.dataclass(eq=False)
class Match:
    """One replacement.

    Attributes:
        op: The name of the op that it calls, under which a checkpoint saves the result.
        roots: The nodes that it gives.
        inputs: The nodes that `build` reads. None may depend on a root.
        build: Gives an array with the elements of each root in their order, in any shape and dtype.
        gone: The large nodes that it spares. If anything but the roots needs them, it is declined.
        detail: What is particular to it, such as "causal, grouped heads".
        unpaid: For each kind of backend, why the original is better there; or None, if it is not.
        cost: The seconds that it adds, by estimate. If that is why it is unpaid, other gains may still pay for it.
    """

    op: str
    roots: Sequence[Node]
    inputs: Sequence[Node]
    build: Callable[[Get], Sequence[Array]]
    gone: Sequence[Node] = ()
    detail: str = ""
    unpaid: ByBackend[str | None] = dataclasses.field(default_factory=lambda: ByBackend(None, None))
    cost: ByBackend[float] = dataclasses.field(default_factory=lambda: ByBackend(0.0, 0.0))


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Something that a finder has recognised, before it is known whether it can be replaced.

    Attributes:
        kind: Its name in `explain`'s table, such as "attention" or "max pool".
        node: Its large array, whose shape and source line the table shows.
        match: Gives the replacement, or raises `Decline`.
        is_large_softmax: Whether `strict` raises if it is left alone.
    """

    kind: str
    node: Node
    match: Callable[[], Match]
    is_large_softmax: bool = False
