"""Whether XLA may give a finite result for a step that gives NaN when JAX runs it op by op."""

import jax.numpy as jnp

from jaxops._core import source
from jaxops._core.walk import Trace
from jaxops.gradcheck._origin.program import Program, Step

# XLA cancels the first of each pair against the second: log(exp(x)) is x, and y / exp(x) is y * exp(-x).
_CANCELLED = {("log", "exp"), ("log", "pow"), ("log", "sqrt"), ("pow", "exp"), ("div", "exp")}


def may_hide(value: Trace, step: Trace) -> bool:
    """It takes the jaxprs of a function and of its step. One that the user compiled whole never runs op by op."""
    if [equation.primitive.name for equation in value.eqns] == ["jit"] and not source.is_of_jax(value.eqns[0]):
        return False
    program = Program(step, range(len(step.out_avals)))
    return program.has_masks or any(_is_narrow(step) or _is_cancelled(program, step) for step in program.steps)


def _is_narrow(step: Step) -> bool:
    """XLA may keep half precision in float32 from one op to the next."""
    dtypes = [getattr(x.aval, "dtype", int) for x in step.equation.outvars]
    return any(jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32 for dtype in dtypes)


def _is_cancelled(program: Program, step: Step) -> bool:
    makers = [maker and maker.name for maker in map(program.maker, step.reads)]
    if step.name == "mul":
        return makers == ["exp", "exp"]
    return bool(makers) and (step.name, makers[-1 if step.name == "div" else 0]) in _CANCELLED
