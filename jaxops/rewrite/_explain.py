"""Says what `optimize` does to a function, and what that saves."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import check
from jaxops._core.dtypes import is_float
from jaxops.rewrite._optimize import rewritten
from jaxops.rewrite._plan import TOO_LATE, Plan, Verdict
from jaxops.rewrite._source import line_of


class Finding(NamedTuple):
    """A pattern that `explain` has found.

    Attributes:
        kind: Such as "attention", "head", "max pool" or, for one that is part of no pattern, "softmax".
        line: The caller's `file.py:line`, and after "via" that of the library which called JAX.
        array: The dtype and the shape of its large array.
        replaced: Whether it is replaced on the default device.
        detail: What is particular to it, or why it is left alone.
    """

    kind: str
    line: str
    array: str
    replaced: bool
    detail: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` has found. Its `str` is the table that was printed.

    Attributes:
        findings: In the order of the program. A pattern in the body of a loop stands once.
        before, after: The bytes of temporary memory that XLA needs on the default device.
        measured: What they are for: "the value and its gradients" or, if `f` has none, "the value".
        advice: Why `optimize` is in the wrong place, if it is.

    Examples:
        >>> found = explain(jnp.sin, jnp.zeros(3))
        No pattern was found.
        Temporary memory for the value and its gradients: 0.0 MB before, 0.0 MB after.
        >>> found
        <Explanation: 0 of 0 patterns replaced>
    """

    findings: tuple[Finding, ...]
    before: int
    after: int
    measured: str
    advice: str = ""

    def __repr__(self) -> str:
        return f"<Explanation: {sum(x.replaced for x in self.findings)} of {len(self.findings)} patterns replaced>"

    def __str__(self) -> str:
        rows = [("Pattern", "Line", "Array", "Result")] * bool(self.findings)
        for x, count in collections.Counter(self.findings).items():
            result = ": ".join(filter(None, ("replaced" if x.replaced else "left alone", x.detail)))
            rows.append((x.kind if count == 1 else f"{x.kind} x {count}", x.line, x.array, result))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] or ["No pattern was found."]
        sizes = f"{self.before / 1e6:,.1f} MB before, {self.after / 1e6:,.1f} MB after"
        memory = f"Temporary memory for {self.measured}: {sizes}."
        return "\n".join(filter(None, (*lines, memory, self.advice)))


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Print what `optimize` replaces in `f`, what it leaves alone and why, and the memory before and after.

    The function is traced and compiled for the default device, but never run. The memory is that of its first result
    and of the gradients of all its float arguments.

    Args:
        f: The function, as you would give it to `optimize`, or as that has returned it.
        args, kwargs: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        An `Explanation`, with the rows of the table as its `findings`.

    Examples:
        >>> def loss(q, k, v):
        ...     return (jax.nn.softmax(q @ k.T / 4) @ v).sum()
        >>> x = jax.ShapeDtypeStruct((1024, 16), jnp.float32)
        >>> found = explain(loss, x, x, x)
        Pattern    Line...Array               Result
        attention  ...         float32[1024,1024]  ...
        Temporary memory for the value and its gradients: ... MB before, ... MB after.
        >>> found.findings[0].kind, found.after <= found.before
        ('attention', True)
    """
    with check.named("explain"):
        if not callable(f):
            raise TypeError(f"f must be a function, got {f!r:.60}")
    f, always = getattr(f, "optimized_from", (f, False))
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays: dict[int, Any] = {
        i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }
    floats, others = ({i: x for i, x in arrays.items() if is_float(x) == flag} for flag in (True, False))
    plans: list[Plan] = []

    def call(floats: dict[int, Any], others: dict[int, Any], *, optimized: bool) -> list[jax.Array]:
        given = floats | others
        args, kwargs = jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)])
        if optimized:
            result, plan = rewritten(f, args, kwargs, always=always)
            plans.append(plan)
        else:
            result = f(*args, **kwargs)
        return [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]

    values = [jax.jit(functools.partial(call, optimized=flag)) for flag in (False, True)]
    programs, measured = [value.trace(floats, others) for value in values], "the value"
    plan = plans[0]
    if floats and any(map(is_float, programs[0].out_info[:1])) and not plan.comes_too_late():
        try:
            programs = [jax.jit(functools.partial(_with_gradients, value)).trace(floats, others) for value in values]
            measured = "the value and its gradients"
        except (ValueError, NotImplementedError):  # as for a `while_loop`, which has no reverse mode
            pass
    before, after = (program.lower().compile().memory_analysis().temp_size_in_bytes for program in programs)
    advice = f"{TOO_LATE}." * plan.comes_too_late()
    found = Explanation(tuple(map(finding, plan.verdicts())), before, after, measured, advice)
    print(found)
    return found


def finding(verdict: Verdict) -> Finding:
    node, reasons = verdict.pattern.node, verdict.reasons
    detail = reasons.now() or (verdict.match.detail if verdict.match else "")
    if reasons.now() is None and (other := reasons.cpu or reasons.accelerator):
        elsewhere = f"not on {'a CPU' if reasons.cpu else 'an accelerator'}, where {other}"
        detail = "; ".join(filter(None, (detail, elsewhere)))
    array = f"{node.dtype}[{','.join(map(str, node.shape))}]"
    return Finding(verdict.pattern.kind, line_of(node), array, reasons.now() is None, detail)


def _with_gradients(function: Callable[..., list[jax.Array]], floats: Any, others: Any) -> Any:
    def first(floats: Any) -> tuple[jax.Array, list[jax.Array]]:
        value, *rest = function(floats, others)
        return jnp.sum(value), rest

    return jax.value_and_grad(first, has_aux=True)(floats)
