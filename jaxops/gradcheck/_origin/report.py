"""Where a NaN or an infinity was born, as data and as text."""

import html
from dataclasses import dataclass
from typing import Literal

from jaxops.gradcheck._text import labelled


@dataclass(frozen=True, repr=False)
class Origin:
    """The birth of the NaN or infinity that reaches a value or a gradient. `str(origin)` explains it.

    Attributes:
        primitive: The JAX primitive that made it, such as "exp". It is "argument" if an array already held it.
        direction: "forward" if the op computes the value, and "backward" if it computes a derivative.
        source: Your own `path/file.py:line`. For a backward op, it is the line whose derivative that is.
        library: The line in Flax, Equinox, jaxops or another library that `source` called, or None.
        within: The jaxops op, custom rule, kernel or JAX function that holds the primitive, or None.
        derivative_of: For a backward op, the primitive whose derivative it is part of, or None if that is not known.
        iterations: The iteration of each loop around the op, the outermost first. For a `scan` it is the index into
            the scanned arrays, in the backward pass too.
        loops: The `path/file.py:line` of each of those loops.
        argument: The path of the leaf, if an argument or a closed-over array already held it; otherwise None.
        index: The element of the op's result, or of that leaf. The axes of a `vmap` are among its axes.
        value: That element.
        dtype: The name of its dtype.
        operands: For each operand of the op, the element that it read. Of many, it is the largest in magnitude. It is
            None for an operand that holds no numbers.
        reaches: The element of the value or of the gradient that was followed back to here.
        notes: What else happened on the way, such as where an infinity became NaN.
        remedy: What to do about it if the cause is a common one, and otherwise None.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops.gradcheck import locate_nan
        >>> origin = locate_nan(lambda x: jnp.log(x).sum(), jnp.array([1.0, -2.0]))
        >>> origin.primitive, origin.direction, origin.index, origin.operands
        ('log', 'forward', (1,), (-2.0,))
    """

    primitive: str
    direction: Literal["forward", "backward"]
    source: str
    index: tuple[int, ...]
    value: float | complex
    dtype: str
    reaches: str
    operands: tuple[float | complex | None, ...] = ()
    iterations: tuple[int, ...] = ()
    loops: tuple[str, ...] = ()
    library: str | None = None
    within: str | None = None
    derivative_of: str | None = None
    argument: str | None = None
    notes: tuple[str, ...] = ()
    remedy: str | None = None

    def __str__(self) -> str:
        element = str(list(self.index)) if self.index else ""
        if self.argument is not None:
            heading = f"{self.argument}{element} is already {number(self.value)} ({self.dtype})"
            rows = [("first used", self.source)]
        else:
            op = f"the derivative of {self.derivative_of}" if self.derivative_of else self.primitive
            heading = f"{number(self.value)} is born in the {self.direction} pass, in {op}, at {self.source}"
            result = f"{self.primitive}({', '.join(map(number, self.operands))}) = {number(self.value)}"
            rows = [("op", f"{result} in {self.dtype}" + (f", at element {element}" if element else ""))]
        rows += [(label, text) for label, text in (("within", self.within), ("library", self.library)) if text]
        rows += [("iteration", f"{i} of the loop at {at}") for i, at in zip(self.iterations, self.loops, strict=True)]
        rows += [("note", note) for note in self.notes]
        rows += [("reaches", self.reaches), *([("remedy", self.remedy)] if self.remedy else [])]
        return "\n".join([heading, *(labelled(*row) for row in rows)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f'<pre style="border-left: 4px solid #d1242f; padding-left: 1em">{html.escape(str(self))}</pre>'


def number(value: float | complex | None) -> str:
    return "..." if value is None else f"{value:.6g}".replace("nan", "NaN")
