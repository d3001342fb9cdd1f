"""One line that puts ops into a model which nobody has edited."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxops._core import check
from jaxops.rewrite._budget import keep_what_pays
from jaxops.rewrite._plan import TOO_LATE, Context, Plan
from jaxops.rewrite._run import run
from jaxops.rewrite._source import line_of
from jaxops.rewrite._tracing import traced

P = ParamSpec("P")
R = TypeVar("R")


def optimize(f: Callable[P, R], *, strict: bool = False, always: bool = False) -> Callable[P, R]:
    """Return `f` with jaxops' ops in the place of the attention, heads, pools and other patterns that it holds.

    Put it inside the gradient, and the gradient inside `jax.jit`: `jax.jit(jax.value_and_grad(optimize(loss)))`. Each
    call traces `f`, so `f` must be a function that `jax.jit` could trace. Its values and all its derivatives stay the
    same up to rounding, except that some which its masking made NaN become finite. A pattern for which that cannot be
    shown is left alone, and so is one that would run more slowly on the device. `explain` lists them all.

    Args:
        f: Any function of arrays. Its other arguments and results pass through, and Flax NNX objects among its
            arguments are updated as it updates them.
        strict: Whether a large softmax that is left alone on the default device raises ValueError.
        always: Whether to replace a pattern even where that costs time, as when it must fit into memory.

    Returns:
        A function with the arguments and the results of `f`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> def loss(q, k, v):
        ...     return (jax.nn.softmax(q @ k.T / 4) @ v).sum()
        >>> x = jnp.ones((512, 16))
        >>> value, gradient = jax.jit(jax.value_and_grad(optimize(loss, strict=True)))(x, x, x)
        >>> value.item(), gradient.shape
        (8192.0, (512, 16))
    """
    with check.named("optimize"):
        if not callable(f):
            raise TypeError(f"f must be a function, got {f!r:.60}")
        strict, always = check.flag("strict", strict), check.flag("always", always)

    @functools.wraps(f, updated=())
    def optimized(*args: P.args, **kwargs: P.kwargs) -> R:
        result, plan = rewritten(f, args, kwargs, always=always)
        if plan.comes_too_late():
            warnings.warn(TOO_LATE, stacklevel=2)
        missed = [x for x in plan.verdicts() if x.pattern.is_large_softmax and x.reasons.now()] if strict else []
        if missed:
            rows = (f"\n  {x.pattern.kind} at {line_of(x.pattern.node)}: {x.reasons.now()}" for x in missed)
            raise ValueError(f"optimize: with strict=True no large softmax may be left alone, got{''.join(rows)}")
        return result

    vars(optimized)["optimized_from"] = f, always
    return optimized


def rewritten(f: Callable[..., R], args: Any, kwargs: Any, *, always: bool) -> tuple[R, Plan]:
    """The result of a call with its patterns replaced, and what became of them."""
    trace, finish = traced(f, args, kwargs)
    plan = Plan(trace, Context())
    if not always:
        keep_what_pays(plan)
    return finish(run(plan)), plan
