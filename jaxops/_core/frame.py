"""What the body of an op shares, while it is traced, with the checks and the methods that it calls."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxops._core.checking import Bounds
from jaxops._core.dtypes import standard_promotion


@dataclasses.dataclass
class Frame:
    """One run of a body.

    Attributes:
        name: That of the op. Traces, profiles and checkpoint policies know its methods by it.
        held: If it is a list, a method notes its call there and gives zeros, in place of running its kernel.
        bounds: Those of the op's indices, by name.
        has_rule: Whether a method with a rule has been called.
    """

    name: str
    held: list[Any] | None = None
    bounds: dict[str, Bounds] = dataclasses.field(default_factory=dict)
    has_rule: bool = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with standard_promotion():
                yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Frame]("frame")
current = _current.get
